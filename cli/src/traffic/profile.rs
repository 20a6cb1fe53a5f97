//! The streams of a run: one from the flags, or those of a profile, whose keys are the same flags.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as _;
use std::path::Path;
use std::time::Duration;

use clap::error::ContextKind;
use clap::{Args, FromArgMatches};
use ringport_traffic::{Direction, Profile, Stream};
use serde::Deserialize;
use toml::Spanned;

use super::settings::{Captures, FrameSettings, LoadSettings, with};
use super::verdict::ThresholdSettings;
use crate::document::{self, Document, Format, Text};
use crate::failure::{Failure, Result};
use crate::files::{self, Use};
use crate::spelling::{normal, suggest};
use crate::units::{parse_count, parse_duration};

const LONGEST_NAME: usize = 64;
/// A stream may have only one key of each pair.
const RIVALS: [[&str; 2]; 4] = [
    ["gateway", "dst-mac"],
    ["inner-gateway", "inner-dst-mac"],
    ["duration", "end"],
    ["direction", "both-ways"],
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<Text>,
    #[serde(default)]
    stream: Vec<Spanned<Table>>,
}

type Table = BTreeMap<Text, Vec<Scalar>>;

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string")]
enum Scalar {
    Text(String),
    Switch(bool),
}

impl Format for File {
    const VERSION: &str = "1";

    fn list_depth(table: &str, key: &str) -> usize {
        usize::from(table == "stream" || key == "stream")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Ways {
    Forward,
    Reverse,
    Both,
}

/// All that is said of one stream.
#[derive(Clone, Debug, Default, Args)]
pub struct StreamSettings {
    #[arg(long, value_parser = parse_name)]
    pub name: Option<String>,
    #[arg(long, value_enum, ignore_case = true)]
    direction: Option<Ways>,
    #[arg(long, value_parser = parse_count::<u64>)]
    pub count: Option<u64>,
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    #[arg(long, value_parser = parse_duration)]
    end: Option<Duration>,
    #[command(flatten)]
    pub frames: FrameSettings,
    #[command(flatten)]
    pub load: LoadSettings,
    #[command(flatten)]
    pub thresholds: ThresholdSettings,
}

fn parse_name(text: &str) -> std::result::Result<String, String> {
    let name = normal(&text.replace('\u{a0}', " "));
    let is_fit =
        (1..=LONGEST_NAME).contains(&name.chars().count()) && !name.contains(char::is_control);
    is_fit.then_some(name).ok_or(format!("give 1 to {LONGEST_NAME} characters on one line"))
}

impl StreamSettings {
    /// What the command line says, which holds for every stream that does not say otherwise.
    pub fn of_flags(
        frames: &FrameSettings,
        load: &LoadSettings,
        thresholds: &ThresholdSettings,
    ) -> Self {
        Self {
            frames: frames.clone(),
            load: load.clone(),
            thresholds: thresholds.clone(),
            ..Self::default()
        }
    }

    /// No stream outlasts the run's `length`.
    fn stream(&self, length: Option<Duration>, captures: &mut Captures) -> Result<Stream> {
        let start = self.load.start.unwrap_or_default();
        let end = self.duration.map(|it| start + it).or(self.end).into_iter().chain(length).min();
        if end.is_some_and(|end| end <= start && !start.is_zero()) {
            return Err(Failure::usage(
                "it would end before its start",
                "start it earlier, or lengthen the run",
            ));
        }
        let mut stream = self.load.apply(self.frames.stream(captures)?)?;
        stream = with(stream, self.name.clone(), Stream::name);
        stream = with(stream, self.count, Stream::count);
        stream = with(stream, end.map(|end| end - start), Stream::duration);
        Ok(match self.direction {
            Some(Ways::Forward) => stream.direction(Direction::Forward),
            Some(Ways::Reverse) => stream.direction(Direction::Reverse),
            Some(Ways::Both) => stream.both_ways(),
            None => stream,
        })
    }

    /// Takes one key of a profile in `folder`.
    fn set(
        &mut self,
        flags: &mut clap::Command,
        key: &str,
        text: &str,
        folder: &Path,
    ) -> std::result::Result<(), String> {
        let switches = (self.frames.ipv6, self.frames.both_ways);
        let switch =
            || text.to_lowercase().parse::<bool>().map_err(|_| "give true or false".to_owned());
        match key {
            "ipv6" => return switch().map(|it| self.frames.ipv6 = it),
            "both-ways" => return switch().map(|it| self.frames.both_ways = it),
            "gateway" | "dst-mac" => (self.frames.gateway, self.frames.dst_mac) = (None, None),
            "inner-gateway" | "inner-dst-mac" => {
                (self.frames.inner_gateway, self.frames.inner_dst_mac) = (None, None)
            }
            _ => {}
        }
        let capture = self.frames.pcap.take();
        let found = flags.try_get_matches_from_mut([format!("--{key}={}", text.trim())]);
        found.and_then(|found| self.update_from_arg_matches(&found)).map_err(|error| {
            let words = error
                .get(ContextKind::ValidValue)
                .map(ToString::to_string)
                .filter(|it| !it.is_empty());
            let cause = error.source().map(ToString::to_string);
            cause
                .or(words.map(|words| format!("choose from {words}")))
                .unwrap_or("give it a value".into())
        })?;
        (self.frames.ipv6, self.frames.both_ways) = switches;
        self.frames.pcap = self.frames.pcap.take().map(|path| folder.join(path)).or(capture);
        Ok(())
    }
}

/// The streams of a run, each with what was said of it.
pub struct Streams {
    pub all: Vec<(Stream, StreamSettings)>,
    /// The files that they came from.
    pub inputs: Vec<Use>,
}

impl Streams {
    /// `length` is that of the run.
    pub fn new(
        profile: Option<&Path>,
        flags: StreamSettings,
        length: Option<Duration>,
    ) -> Result<Self> {
        let mut captures = Captures::new();
        let all = match profile {
            Some(path) => read(path, &flags, length, &mut captures)?,
            None => vec![(flags.stream(length, &mut captures)?, flags)],
        };
        let paths = profile.into_iter().chain(captures.keys().map(|path| &**path));
        let inputs =
            paths.map(|it| Use::input(format!("the input {}", it.display()), it)).collect();
        Ok(Self { all, inputs })
    }

    pub fn profile(&self) -> Result<Profile> {
        Ok(Profile::new(self.all.iter().map(|(stream, _)| stream.clone()))?)
    }
}

fn read(
    path: &Path,
    base: &StreamSettings,
    length: Option<Duration>,
    captures: &mut Captures,
) -> Result<Vec<(Stream, StreamSettings)>> {
    let text = document::text::read(path, "--profile", None)?;
    let (document, file) = Document::parse::<File>(path.display().to_string(), &text)?;
    if file.version.is_none() || file.stream.is_empty() {
        return Err(document.blame_offset(0, "a profile has `version = 1`, and then a [[stream]] for each stream; add what is missing"));
    }
    if let Some(extra) = file.stream.get(Profile::MOST_STREAMS) {
        return Err(document
            .blame(extra, "a profile may have 1,024 streams; give one stream several flows"));
    }
    let mut flags = StreamSettings::augment_args_for_update(clap::Command::new(""))
        .no_binary_name(true)
        .disable_help_flag(true);
    let known =
        Vec::from_iter(flags.get_arguments().filter_map(|it| Some(it.get_long()?.to_owned())));
    let (mut streams, mut names) = (Vec::new(), BTreeSet::new());
    for table in &file.stream {
        let (mut settings, mut keys) = (base.clone(), BTreeSet::new());
        for (written, items) in table.get_ref() {
            let key =
                written.get_ref().trim().trim_start_matches("--").to_lowercase().replace('_', "-");
            let refuse = |why: &str| {
                document
                    .blame(written, format_args!("`{}`: {why}", written.get_ref().escape_debug()))
            };
            if !known.contains(&key) {
                let remedy = suggest(&key, &Vec::from_iter(known.iter().map(String::as_str)));
                return Err(refuse(&format!("a stream has no such key; {remedy}")));
            }
            let rivals = RIVALS.iter().find(|pair| pair.contains(&&*key)).into_iter().flatten();
            if let Some(other) = rivals.copied().chain([&*key]).find(|&other| keys.contains(other))
            {
                return Err(refuse(&format!("the stream has `{other}` already; keep one")));
            }
            let words = items.iter().map(|item| match item {
                Scalar::Text(text) => text.clone(),
                Scalar::Switch(is_on) => is_on.to_string(),
            });
            settings
                .set(&mut flags, &key, &Vec::from_iter(words).join(", "), files::folder_of(path))
                .map_err(|why| refuse(&why))?;
            keys.insert(key);
        }
        let Some(name) = settings.name.clone() else {
            return Err(
                document.blame(table, "the stream has no `name`; add one, like name = \"voice\"")
            );
        };
        if !names.insert(name.clone()) {
            return Err(
                document.blame(table, format_args!("another stream is named `{name}`; rename one"))
            );
        }
        let stream =
            settings.stream(length, captures).and_then(|it| Ok(it.check().map(|()| it)?));
        let stream =
            stream.map_err(|it| document.blame(table, format_args!("stream `{name}`: {it}")))?;
        streams.push((stream, settings));
    }
    Ok(streams)
}
