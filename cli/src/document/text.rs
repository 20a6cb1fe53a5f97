//! A file's text, however an editor saved it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::failure::{Failure, Result};
use crate::{output, signals};

const LARGEST_FILE: u64 = 4 << 20;
const MOST_LINES_LISTED: usize = 20;

/// Up to `largest` bytes of the file that `flag` names. One that is a pipe must end within `timeout`.
pub fn read_bytes(
    path: &Path,
    flag: &str,
    largest: u64,
    timeout: Option<Duration>,
) -> Result<Vec<u8>> {
    let name = path.display();
    let too_large = || {
        Failure::usage(
            format!("{name} is too large"),
            format!("keep it within {} MiB", largest >> 20),
        )
    };
    if path.metadata().is_ok_and(|file| file.len() > largest) {
        return Err(too_large());
    }
    let bytes = read_within(path, largest, timeout).map_err(|error| match error.kind() {
        ErrorKind::TimedOut if signals::is_stop_requested() => Failure::Stopped,
        ErrorKind::TimedOut => Failure::Run(format!(
            "cannot read {name} in time; have its writer finish, or use a regular file"
        )),
        _ => {
            let remedy = format!("give {flag} a file that this user may read");
            Failure::os_usage(&format!("read {name}"), error, remedy)
        }
    })?;
    if bytes.len() as u64 > largest { Err(too_large()) } else { Ok(bytes) }
}

/// The same for a document. Its lines end in `\n`.
pub fn read(path: &Path, flag: &str, timeout: Option<Duration>) -> Result<String> {
    let (name, bytes) = (path.display(), read_bytes(path, flag, LARGEST_FILE, timeout)?);
    let (encoding, _) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    let Some(text) = decode(encoding, &bytes).filter(|text| !text.contains('\0')) else {
        let cause = format!("{name} is not text in {}", encoding.name());
        return Err(Failure::usage(cause, "save it as UTF-8"));
    };
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    if encoding == UTF_8 && str::from_utf8(&bytes).is_err() {
        let remedy = names_to_check(&text) + "save it as UTF-8";
        output::warn(format_args!("{name}: what is not UTF-8 is read as Windows-1252; {remedy}"));
    }
    Ok(text)
}

/// A byte that is not UTF-8 stands for its letter in Windows-1252, and changes no other.
fn decode(encoding: &'static Encoding, bytes: &[u8]) -> Option<String> {
    if encoding != UTF_8 {
        return encoding.decode_without_bom_handling_and_without_replacement(bytes).map(Into::into);
    }
    let parts = bytes.utf8_chunks().flat_map(|chunk| {
        [chunk.valid().into(), WINDOWS_1252.decode_without_bom_handling(chunk.invalid()).0]
    });
    Some(parts.collect())
}

/// Some pairs of Windows-1252 letters are UTF-8 too, so any name beyond ASCII may be misread.
/// The lines are not quoted, since a spec may hold a secret.
fn names_to_check(text: &str) -> String {
    let is_in_doubt = |line: &str| !line.is_ascii() && !line.trim_start().starts_with('#');
    let lines = text.lines().zip(1..).filter(|(line, _)| is_in_doubt(line));
    let mut lines = lines.map(|(_, number)| format!("line {number}, "));
    let listed: String = lines.by_ref().take(MOST_LINES_LISTED).collect();
    let more = if lines.next().is_some() { "and later ones, " } else { "" };
    if listed.is_empty() { listed } else { format!("check the names on {listed}{more}and ") }
}

/// Reads a byte more than a file may have. A pipe may have no writer, or one that never ends.
fn read_within(path: &Path, largest: u64, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let (start, mut bytes, mut rest) = (Instant::now(), Vec::new(), (&file).take(largest + 1));
    let step = Timespec::try_from(signals::CHECK_INTERVAL).unwrap_or_default();
    loop {
        // Before its writer has come, a pipe would read as empty.
        if poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&step)) == Ok(1) {
            match rest.read_to_end(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return read.map(|_| bytes),
            }
        }
        if signals::is_stop_requested() || timeout.is_some_and(|limit| start.elapsed() > limit) {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}
