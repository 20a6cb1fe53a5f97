//! `ctl capture`: the frames that a forwarder sends over its socket, written to a file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::control::{Captured, Frames, Probe, Request, Socket};
use crate::failure::{Failure, Result};
use crate::files::{self, Use};
use crate::units::grouped;
use crate::{output, signals};

const STANDARD_OUTPUT: &str = "-";
const SNAPLEN: u32 = 262_144;
const ETHERNET: u32 = 1;
const END_OF_OPTIONS: (u32, &[u8]) = (0, &[]);

/// Writes packets as they come, so that a reader can follow them and a signal loses none. Returns how many.
pub fn run(socket: &Socket, path: &Path, probe: Probe) -> Result<usize> {
    // The packets may not come again, so a file is refused before they are taken.
    if path != Path::new(STANDARD_OUTPUT) {
        files::check_distinct(
            &[Use::output(format!("the capture {}", path.display()), path)],
            false,
        )?;
        output::check_writable(path)?;
    }
    signals::begin_run();
    let is_pcapng = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("pcapng"));
    let mut file =
        CaptureFile { path, file: None, has_begun: false, ports: is_pcapng.then(Vec::new) };
    let (mut packets, mut drops) = (0, BTreeMap::<_, u64>::new());
    let outcome = socket.stream(&Request::Capture(probe), |part: Vec<Captured>| {
        file.write(&part)?;
        packets += part.len();
        let dropped = part.into_iter().filter_map(|frame| Some((frame.port, frame.reason?)));
        dropped.for_each(|kind| *drops.entry(kind).or_default() += 1);
        Ok(())
    });
    if file.has_begun {
        output::note(format_args!("wrote {packets} packets to {}", path.display()));
    }
    for ((port, reason), count) in drops {
        output::note(format_args!("{port}: dropped {reason} {}", grouped(count)));
    }
    outcome.map(|()| packets)
}

/// Ethernet frames, with times in nanoseconds.
struct CaptureFile<'a> {
    path: &'a Path,
    /// Made by the first write, so that a refused capture leaves an old file alone.
    file: Option<File>,
    has_begun: bool,
    /// In pcapng, the ports that have been described as interfaces.
    ports: Option<Vec<String>>,
}

fn words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_le_bytes).as_flattened().into()
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; 3][..bytes.len().wrapping_neg() % 4]].concat()
}

fn block(kind: u32, fixed: &[u8], options: &[(u32, &[u8])]) -> Vec<u8> {
    let option =
        |&(code, value): &(u32, &[u8])| [words([code | (value.len() as u32) << 16]), padded(value)];
    let options = options.iter().chain([&END_OF_OPTIONS]).flat_map(option);
    let body = Vec::from_iter([padded(fixed)].into_iter().chain(options).flatten());
    let size = body.len() as u32 + 12;
    [words([kind, size]), body, words([size])].concat()
}

/// With the frame's direction, and for a drop its reason as a comment.
fn pcapng_record(frame: &Captured, ports: &mut Vec<String>) -> Vec<u8> {
    const NANOSECONDS: (u32, &[u8]) = (9, &[9]);
    let (known, mut record) = (ports.iter().position(|port| *port == frame.port), Vec::new());
    if known.is_none() {
        record = block(1, &words([ETHERNET, SNAPLEN]), &[(2, frame.port.as_bytes()), NANOSECONDS]);
        ports.push(frame.port.clone());
    }
    let (interface, time, len) =
        (known.unwrap_or(ports.len() - 1), frame.nanoseconds, frame.bytes.len() as u32);
    let head = words([interface as u32, (time >> 32) as u32, time as u32, len, len]);
    let option = match &frame.reason {
        Some(reason) => (1, format!("dropped: {reason}").into_bytes()),
        None => (2, words([if frame.frames == Frames::Sent { 2 } else { 1 }])),
    };
    [record, block(6, &[head, frame.bytes.clone()].concat(), &[(option.0, &option.1)])].concat()
}

fn pcap_record(Captured { nanoseconds, bytes, .. }: &Captured) -> Vec<u8> {
    const NANOS: u64 = 1_000_000_000;
    let len = bytes.len() as u32;
    [&words([(nanoseconds / NANOS) as u32, (nanoseconds % NANOS) as u32, len, len])[..], bytes]
        .concat()
}

impl CaptureFile<'_> {
    fn write(&mut self, frames: &[Captured]) -> Result<()> {
        let mut records = match self.ports {
            _ if self.has_begun => Vec::new(),
            Some(_) => block(0x0a0d_0d0a, &words([0x1a2b_3c4d, 1, u32::MAX, u32::MAX]), &[]),
            None => words([0xa1b2_3c4d, 2 | 4 << 16, 0, 0, SNAPLEN, ETHERNET]),
        };
        for frame in frames {
            records.extend(
                self.ports
                    .as_mut()
                    .map_or_else(|| pcap_record(frame), |it| pcapng_record(frame, it)),
            );
        }
        if self.path == Path::new(STANDARD_OUTPUT) {
            output::write_out(records)?;
        } else {
            let failed = |error| Failure::os(&format!("write {}", self.path.display()), error);
            let file = match &mut self.file {
                Some(file) => file,
                none => {
                    // A named pipe waits for its reader.
                    let path = self.path.to_owned();
                    let made = signals::interruptible(move || File::create(path), |_| Ok(()))?;
                    none.insert(made.map_err(failed)?)
                }
            };
            file.write_all(&records).map_err(failed)?;
        }
        self.has_begun = true;
        Ok(())
    }
}
