//! The files of the sets that rules test.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use encoding_rs::UTF_8;
use ringport::Filter;
use ringport_engine::PrefixSet;

use crate::document::text;
use crate::failure::{Failure, Result};

const MOST_SETS: usize = 64;
const LARGEST_FILE: u64 = 1 << 30;

pub type NamedSets = Vec<(String, PrefixSet)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetFile {
    pub name: String,
    pub path: PathBuf,
}

impl SetFile {
    pub fn new(name: &str, path: &str) -> std::result::Result<Self, &'static str> {
        let name = name.trim().trim_start_matches('@');
        if !format!("net @{name}").parse::<Filter>().is_ok_and(|filter| filter.sets() == [name]) {
            return Err("a set's name is one word, such as blocked");
        }
        (!path.is_empty())
            .then(|| Self { name: name.into(), path: path.into() })
            .ok_or("give the set's file")
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

impl FromStr for SetFile {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (name, path) = text.split_once('=').ok_or("write it like blocked=drop.txt")?;
        Self::new(name, path)
    }
}

/// Reads them all, or none. A file that is a pipe must end within `timeout`.
pub fn read(files: &[SetFile], timeout: Option<Duration>) -> Result<NamedSets> {
    if files.len() > MOST_SETS {
        return Err(Failure::usage(
            format!("{} sets are too many", files.len()),
            format!("use at most {MOST_SETS}"),
        ));
    }
    let read = |(place, SetFile { name, path }): (usize, &SetFile)| {
        if files[..place].iter().any(|other| other.has_name(name)) {
            return Err(Failure::usage(
                format!("two sets are named `{name}`"),
                "give each its own name",
            ));
        }
        let bytes = text::read_bytes(path, &format!("the set `{name}`"), LARGEST_FILE, timeout)?;
        let set = UTF_8.decode(&bytes).0.parse();
        Ok((
            name.clone(),
            set.map_err(|error| Failure::Usage(format!("{}, {error}", path.display())))?,
        ))
    };
    files.iter().enumerate().map(read).collect()
}
