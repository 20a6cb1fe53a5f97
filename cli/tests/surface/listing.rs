//! The items that were found, beside those that are listed.

use std::collections::BTreeSet;

#[derive(Default)]
pub struct Surface {
    items: BTreeSet<String>,
    /// JSON fields that had no value, and so agree with any type.
    nulls: BTreeSet<String>,
}

impl Surface {
    pub fn add(&mut self, item: String) {
        self.items.insert(item);
    }

    pub fn add_null(&mut self, field: String) {
        self.nulls.insert(field);
    }

    /// The items that are only listed, and those that were only found.
    pub fn compare(&self, listed: &str) -> (Vec<String>, Vec<String>) {
        let is_of = |item: &str, field: &str| {
            item.strip_prefix(field).is_some_and(|rest| rest.starts_with([' ', '.']))
        };
        let listed: BTreeSet<String> = listed.lines().map(Into::into).collect();
        let is_null = |item: &str| self.nulls.iter().any(|field| is_of(item, field));
        let is_typed = |field: &str| listed.union(&self.items).any(|item| is_of(item, field));
        let gone = listed.difference(&self.items).filter(|item| !is_null(item));
        let untyped = self.nulls.iter().filter(|it| !is_typed(it)).map(|it| format!("{it} null"));
        (gone.cloned().collect(), self.items.difference(&listed).cloned().chain(untyped).collect())
    }
}

pub fn extended(listed: &str, new: &[String]) -> String {
    let lines: BTreeSet<&str> = listed.lines().chain(new.iter().map(String::as_str)).collect();
    lines.into_iter().flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn removals_changes_and_additions_are_told_apart() {
    let mut surface = Surface::default();
    ["kept", "json a text", "added"].into_iter().for_each(|item| surface.add(item.into()));
    ["json b", "json c"].into_iter().for_each(|field| surface.add_null(field.into()));
    let (gone, new) =
        surface.compare("kept\nremoved\njson a number\njson b.x number\njson bb text\n");
    assert_eq!(gone, ["json a number", "json bb text", "removed"]);
    assert_eq!(new, ["added", "json a text", "json c null"]);
}
