//! Capture files as a port: it receives from one pcap or pcapng file, and sends to another.
//!
//! Receiving goes `input` (bytes) -> `reader` (records) -> `link` (Ethernet frames) -> `rx`.
//! Sending goes `tx` -> `format` (records) -> `output` (files).

mod file;
mod format;
mod input;
mod link;
mod output;
mod reader;
mod rx;
mod tx;
mod unpack;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};

use self::format::{ETHERNET_HEADER, Format, LONGEST_RECORD};
use self::rx::Truncated;
use crate::backend::{Backend, Config, Control, KeyHelp, Keys, Opened, Opener};
use crate::common::count;
use crate::common::error::quotable;
use crate::{Error, Event, Features, Link, Medium, Pool, PortInfo, PortKind, PortProbe, Result};

const SMALLEST_ROTATION: u64 = 1000;
const FORM: &str = "write pcap:in=FILE, pcap:out=FILE, or both keys";

struct Pcap {
    input: Option<PathBuf>,
    truncated: Truncated,
    output: Option<output::Settings>,
    mtu: Option<usize>,
    /// How a setting that could be read two ways was taken.
    meaning: Option<String>,
}

pub(crate) struct PcapBackend;

const KEYS: &[KeyHelp] = &[
    KeyHelp::new("in", "a path, or -", "none", "The file or pipe to read"),
    KeyHelp::new("out", "a path, or -", "none", "The file or pipe to write"),
    KeyHelp::new(
        "truncated",
        "drop, keep, pad",
        "drop",
        "What to do with records that were cut short",
    ),
    KeyHelp::new(
        "format",
        "pcap, pcapng",
        "pcap for .pcap and .cap, else pcapng",
        "The output's format",
    ),
    KeyHelp::new("snaplen", "14 to 262,144", "262,144", "The most bytes written of each frame"),
    KeyHelp::new(
        "rotate",
        "1k or more, such as 100MB",
        "never",
        "The size at which to start a new file",
    ),
    KeyHelp::new(
        "rotate-ms",
        "1 to 4,000,000,000",
        "never",
        "The time after which to start one, by the packets' times",
    ),
    KeyHelp::new("files", "1 to 1,000,000", "all", "How many of this run's newest files to keep"),
    KeyHelp::new("mtu", "68 to 262,126", "none", "Longer frames are dropped, both ways"),
];

impl Backend for PcapBackend {
    fn kind(&self) -> PortKind {
        let features = Features::SLEEP | Features::RX_TIMESTAMP;
        PortKind { features, keys: KEYS, ..PortKind::new("pcap", Medium::File) }
    }

    fn parse(&self, config: &Config, keys: &mut Keys) -> Result<Box<dyn Opener>> {
        let (input, output) = (path(keys, "in")?, path(keys, "out")?);
        let truncated = keys.choice("truncated", &Truncated::WORDS)?;
        let format = keys.choice("format", &Format::WORDS)?;
        let snap_len = keys.number("snaplen", ETHERNET_HEADER..=LONGEST_RECORD)?;
        let size = keys.text("rotate")?;
        let rotation = output::Rotation {
            bytes: size.as_deref().map(file_size).transpose()?,
            nanos: keys
                .number("rotate-ms", 1..=4_000_000_000usize)?
                .map(|it| it as u64 * 1_000_000),
            files: keys.number("files", 1..=1_000_000)?,
        };
        // To some, 5m is five minutes.
        let meaning = size.filter(|text| text.trim().ends_with(['m', 'M'])).zip(rotation.bytes);
        let meaning = meaning.map(|(text, bytes)| {
            format!(
                "rotating at {} means every {} megabytes, and is not a time",
                quotable(&text),
                bytes as f64 / 1e6
            )
        });
        let mtu = keys.number("mtu", 68..=LONGEST_RECORD - ETHERNET_HEADER - 4)?;
        keys.clone().finish()?;
        if !config.target.is_empty() || (input.is_none() && output.is_none()) {
            return Err(Error::config("a pcap port names its files with keys", FORM));
        }
        if input.is_none() && truncated.is_some() {
            return Err(Error::config("`truncated` is about reading, and there is no `in`", FORM));
        }
        if output.is_none()
            && (format.is_some() || snap_len.is_some() || rotation != Default::default())
        {
            let reason =
                "`format`, `snaplen` and `rotate` are about writing, and there is no `out`";
            return Err(Error::config(reason, FORM));
        }
        if (input.is_some() && config.rx_total() == 0)
            || (output.is_some() && config.tx_total() == 0)
        {
            let reason = "a file is named for a direction that has no queue";
            return Err(Error::config(reason, "leave out that file, or use queues=1"));
        }
        let output = output.map(|path| output::Settings::new(path, format, snap_len, rotation));
        let truncated = truncated.unwrap_or(Truncated::Drop);
        Ok(Box::new(Pcap { input, truncated, output: output.transpose()?, mtu, meaning }))
    }
}

fn path(keys: &mut Keys, key: &'static str) -> Result<Option<PathBuf>> {
    match keys.text(key)? {
        Some(text) if text.is_empty() => Err(Error::config(format!("`{key}` names no file"), FORM)),
        text => Ok(text.map(Into::into)),
    }
}

/// Reads `500k`, `100MB`, `1.5 GiB` or a plain number of bytes.
fn file_size(text: &str) -> Result<u64> {
    count::bytes(text)
        .filter(|bytes| (SMALLEST_ROTATION..10u64.pow(18)).contains(bytes))
        .ok_or_else(|| {
            Error::config(
                format!("rotate cannot be `{}`", quotable(text)),
                format!("give {SMALLEST_ROTATION} bytes or more, like 500k, 100MB or 1GiB; a time goes in rotate-ms"),
            )
        })
}

impl Opener for Pcap {
    fn probe(&self, config: &Config, buffer_size: usize) -> Result<PortProbe> {
        let mut probe = PortProbe::new(config, None);
        if let Some(path) = &self.input {
            input::check_exists(path)?;
            probe.rx_buffers = (LONGEST_RECORD + ETHERNET_HEADER).div_ceil(buffer_size);
        }
        probe.open_may_wait = self.output.as_ref().is_some_and(output::Settings::is_named_pipe);
        Ok(probe)
    }

    fn open(&self, config: &Config, pool: &Pool) -> Result<Opened> {
        let mut info = PortInfo::new(config, "file")?;
        info.mtu = self.mtu.unwrap_or(LONGEST_RECORD - ETHERNET_HEADER);
        let stamps = info.features.contains(Features::RX_TIMESTAMP);
        info.warnings.extend(self.meaning.clone());
        info.clock = stamps.then_some("file");

        // The input comes first, so that a bad one leaves the output alone.
        let (warnings, events) = mpsc::channel();
        let source = self.input.as_deref().map(input::Source::open).transpose()?;
        let identity = source.as_ref().map(|source| source.identity);
        let rx = rx::Queue::new(source, pool, self.truncated, stamps, warnings)?;
        let output = self
            .output
            .clone()
            .map(|settings| output::Output::open(settings, identity, &mut info.warnings));
        let tx = tx::Queue::new(output.transpose()?, pool);
        Ok(Opened {
            rx: std::iter::once(Box::new(rx) as _).take(config.rx_total()).collect(),
            tx: std::iter::once(Box::new(tx) as _).take(config.tx_total()).collect(),
            limits_frames: self.mtu.is_some(),
            ..Opened::new(info, Arc::new(Warnings(Mutex::new(events))))
        })
    }
}

struct Warnings(Mutex<mpsc::Receiver<Event>>);

impl Control for Warnings {
    fn link(&self) -> Result<Link> {
        Ok(Link { up: true, speed: None })
    }

    fn poll_event(&self) -> Option<Event> {
        self.0.lock().ok()?.try_recv().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::file_size;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let good = [
            ("1000", 1000),
            ("2000B", 2000),
            ("500k", 500_000),
            ("100MB", 100_000_000),
            ("1.5 GiB", 3 << 29),
            ("4kib", 4096),
        ];
        for (text, bytes) in good {
            assert_eq!(file_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "999", "-5M", "M", "5x", "2000i", "1e99", "1.2.3k", "9999999T"] {
            assert!(file_size(text).unwrap_err().to_string().contains("100MB"), "{text}");
        }
    }
}
