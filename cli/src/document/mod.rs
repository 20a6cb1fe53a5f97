//! TOML read by serde, with every mistake laid on its line.

pub mod text;

use std::collections::BTreeMap;
use std::fmt::Display;

use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue, ValueDeserializer};

use crate::failure::{Failure, Result};
use crate::spelling::suggest;

/// A string or a number, as it would be typed after a flag.
pub type Text = Spanned<String>;

/// The struct of a whole file. Each struct within it has for `expecting` its table's header.
pub trait Format: DeserializeOwned {
    const VERSION: &str;

    /// How many lists lie around the values of a table's `key`. A list of one needs no brackets.
    fn list_depth(table: &str, key: &str) -> usize;
}

/// Reads one of a flag's words.
pub fn word<T: ValueEnum>(text: &str) -> std::result::Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
        let names: Vec<&str> = values.iter().map(|value| value.get_name()).collect();
        format!("no such value; {}", suggest(text, &names))
    })
}

pub struct Document {
    name: String,
    text: String,
    /// By their offsets, so that a value's key is the last one before it.
    keys: BTreeMap<usize, String>,
}

impl Document {
    pub fn parse<F: Format>(name: String, text: &str) -> Result<(Self, F)> {
        let mut document = Self { name, text: text.into(), keys: BTreeMap::new() };
        let table = DeTable::parse(text).map_err(|error| document.syntax_error(&error))?;
        let root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
        let root = document.normalize::<F>(root, "", 0);
        // Before the keys, since a later format may have others.
        let version = root.get_ref().get("version");
        if let Some(other) = version.filter(|it| it.get_ref().as_str() != Some(F::VERSION)) {
            let remedy = format!("this ringport reads only version {}; upgrade it", F::VERSION);
            return Err(document.blame(other, format_args!("`version`: {remedy}")));
        }
        match F::deserialize(ValueDeserializer::from(root)) {
            Ok(file) => Ok((document, file)),
            Err(error) => Err(document.shape_error::<F>(&error)),
        }
    }

    /// Turns numbers into text, since serde would read the name `1.10` as 1.1, and adds the
    /// brackets that were left out.
    fn normalize<'a, F: Format>(
        &mut self,
        value: Spanned<DeValue<'a>>,
        name: &str,
        depth: usize,
    ) -> Spanned<DeValue<'a>> {
        let span = value.span();
        let value = match value.into_inner() {
            list if depth > 0 => {
                let items = match list {
                    DeValue::Array(items) => items,
                    alone => DeArray::from_iter([Spanned::new(span.clone(), alone)]),
                };
                DeValue::Array(
                    items.into_iter().map(|it| self.normalize::<F>(it, name, depth - 1)).collect(),
                )
            }
            // Emptied, or serde would take it for a table's values in order.
            DeValue::Array(_) => DeValue::Array(DeArray::new()),
            DeValue::Table(table) => {
                let entries = table.into_iter().map(|(key, value)| {
                    self.keys.insert(key.span().start, key.get_ref().to_string());
                    let depth = F::list_depth(name, key.get_ref());
                    let value = self.normalize::<F>(value, key.get_ref(), depth);
                    (key, value)
                });
                DeValue::Table(entries.collect())
            }
            DeValue::Integer(number) => {
                let decimal = i128::from_str_radix(number.as_str(), number.radix());
                DeValue::String(decimal.map_or(number.to_string(), |it| it.to_string()).into())
            }
            DeValue::Float(number) => DeValue::String(number.to_string().into()),
            DeValue::Datetime(_) => DeValue::String(self.text[span.clone()].to_owned().into()),
            other => other,
        };
        Spanned::new(span, value)
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Failure {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.line_at(offset) - 1).unwrap_or_default();
        let remedy = if line.contains(['“', '”', '‘', '’', '„']) {
            "replace the curly quotes with straight ones"
        } else if line.contains(|c: char| !c.is_ascii() && c.is_whitespace()) {
            "replace the non-breaking spaces with plain ones"
        } else {
            "write TOML, such as key = \"text\", and give each key once"
        };
        let line = printable(line.trim(), 80);
        self.blame_offset(offset, format_args!("{} in `{line}`; {remedy}", error.message()))
    }

    /// Adds a remedy to serde's errors, whose parts can be had only from their text.
    fn shape_error<F: Format>(&self, error: &toml::de::Error) -> Failure {
        let (whole, message) = (error.to_string(), error.message());
        let key = whole[message.len()..].rsplit(['`', '.']).nth(1).unwrap_or("the file");
        let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
        let problem = if let Some(word) = found.strip_prefix("unknown field `") {
            let word = printable(word.strip_suffix('`').unwrap_or(word), 64);
            let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
            let remedy = match key != "the file" && is_key_of::<F>(&word) {
                true => "move it above the first [table]".into(),
                false => suggest(&word, &known),
            };
            format!("`{word}` is not a key of {key}; {remedy}")
        } else if expected == "a string" {
            let kind = match found.trim_start_matches("invalid type: ") {
                "sequence" => "a list",
                "map" => "a table",
                _ => "a boolean",
            };
            format!("`{key}` cannot be {kind}; give a number, or text in quotes")
        } else if expected == "a boolean" {
            format!("`{key}` must be true or false, with no quotes")
        } else if expected == "a map" {
            format!("`{key}` must be a table; write its keys under [{key}]")
        } else {
            format!("`{key}` must be a table; write its keys under {expected}")
        };
        self.blame_offset(error.span().map_or(0, |span| span.start), problem)
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    pub fn blame_offset(&self, offset: usize, problem: impl Display) -> Failure {
        Failure::Usage(format!("{}, line {}: {problem}", self.name, self.line_at(offset)))
    }

    pub fn blame<T>(&self, value: &Spanned<T>, problem: impl Display) -> Failure {
        self.blame_offset(value.span().start, problem)
    }

    pub fn value<T, E: Display>(
        &self,
        text: &Text,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<T> {
        parse(text.get_ref()).map_err(|error| {
            let key = self.keys.range(..text.span().start).next_back().map_or("", |(_, key)| key);
            self.blame(text, format_args!("`{key}`: {error}"))
        })
    }

    pub fn optional<T, E: Display>(
        &self,
        text: &Option<Text>,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        text.as_ref().map(|text| self.value(text, parse)).transpose()
    }
}

fn is_key_of<F: Format>(key: &str) -> bool {
    let tried = F::deserialize(MapDeserializer::<_, toml::de::Error>::new([(key, ())].into_iter()));
    !tried.is_err_and(|error| error.message().starts_with("unknown field"))
}

fn printable(text: &str, most: usize) -> String {
    text.chars().filter(|c| !c.is_control()).take(most).collect()
}
