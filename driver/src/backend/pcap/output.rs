//! The file or pipe that is written: opening it without harm to any input, and rotating it.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::PollFlags;

use super::file::{Locked, is_ready, is_standard};
use super::format::{Format, LONGEST_RECORD};
use super::input::Identity;
use super::unpack::Packing;
use crate::common::error::quotable;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Settings {
    path: PathBuf,
    pub format: Format,
    pub snap_len: usize,
    rotation: Rotation,
}

/// When to start a new file, and how many to keep.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Rotation {
    pub bytes: Option<u64>,
    pub nanos: Option<u64>,
    pub files: Option<usize>,
}

impl Rotation {
    pub fn is_on(self) -> bool {
        self.bytes.or(self.nanos).is_some()
    }
}

impl Settings {
    pub fn new(
        path: PathBuf,
        format: Option<Format>,
        snap_len: Option<usize>,
        rotation: Rotation,
    ) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if let Some((ending, packing)) = Packing::ENDINGS.into_iter().find(|it| extension == it.0) {
            let remedy = format!(
                "leave off .{ending}, or use out=- and pipe that through {}",
                packing.program()
            );
            return Err(Error::unsupported(
                "a pcap port lacks gzipped output, or any that is packed",
                remedy,
            ));
        }
        if rotation.files.is_some() && !rotation.is_on() {
            return Err(Error::config(
                "`files` keeps the last of several, and nothing starts a new one",
                "add a size or a time to rotate at",
            ));
        }
        let classic = extension == "pcap" || extension == "cap";
        let format = format.unwrap_or(if classic { Format::Pcap } else { Format::Pcapng });
        if rotation.is_on() && is_standard(&path) {
            return Err(cannot_rotate());
        }
        Ok(Self { path, format, snap_len: snap_len.unwrap_or(LONGEST_RECORD), rotation })
    }

    pub fn is_named_pipe(&self) -> bool {
        !is_standard(&self.path) && self.path.metadata().is_ok_and(|it| it.file_type().is_fifo())
    }

    /// `a.pcap`, then `a_00001.pcap` and so on, which sort in order.
    fn path_of(&self, number: u64) -> PathBuf {
        if number == 0 {
            return self.path.clone();
        }
        let mut name = self.path.file_stem().unwrap_or_default().to_owned();
        name.push(format!("_{number:05}"));
        if let Some(extension) = self.path.extension() {
            name.push(".");
            name.push(extension);
        }
        self.path.with_file_name(name)
    }

    /// The highest number that a file of this series has, with 0 for the first, if any holds data.
    fn last_number(&self) -> io::Result<Option<u64>> {
        let folder = self.path.parent().filter(|it| !it.as_os_str().is_empty());
        let mut last = self.path.metadata().is_ok_and(|it| it.len() > 0).then_some(0);
        for entry in fs::read_dir(folder.unwrap_or(Path::new(".")))? {
            last = last.max(self.number_of(&entry?.file_name()));
        }
        Ok(last)
    }

    /// Where this run starts. With rotation that is after every file of an earlier run.
    fn first_number(&self, warnings: &mut Vec<String>) -> Result<u64> {
        let name = |number| quotable(&self.path_of(number).to_string_lossy());
        if !self.rotation.is_on() {
            let stale = !is_standard(&self.path) && self.path_of(1).exists();
            warnings.extend(
                stale.then(|| format!("{} and any after it are from an earlier run", name(1))),
            );
            return Ok(0);
        }
        if self.path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(cannot_rotate());
        }
        let last = self.last_number().map_err(|cause| {
            let remedy = format!("check that the folder of {} exists and can be read", name(0));
            Error::os("look for rotated files", &cause).with_remedy(remedy)
        })?;
        let Some(last) = last else { return Ok(0) };
        let is_locked = |file: Locked| matches!(file.0.try_lock(), Err(TryLockError::WouldBlock));
        let newest =
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(self.path_of(last));
        // The files of two runs at once would alternate.
        if newest.map(Locked).is_ok_and(is_locked) {
            return Err(in_use(&self.path_of(last)));
        }
        warnings.push(format!(
            "an earlier run's files are kept, and this one starts at {}",
            name(last + 1)
        ));
        Ok(last + 1)
    }

    fn number_of(&self, name: &OsStr) -> Option<u64> {
        let stem = self.path.file_stem()?.as_encoded_bytes();
        let rest = str::from_utf8(name.as_encoded_bytes().strip_prefix(stem)?).ok()?;
        let number: u32 = rest.strip_prefix('_')?.split('.').next()?.parse().ok()?;
        (self.path_of(number.into()).file_name() == Some(name)).then_some(number.into())
    }
}

fn cannot_rotate() -> Error {
    Error::config("only a regular file can be rotated", "name one in `out`, or leave out `rotate`")
}

fn in_use(path: &Path) -> Error {
    let name = quotable(&path.to_string_lossy());
    let reason = format!("{name} is being read or written, and would be overwritten");
    Error::config(reason, "write to a different file")
}

pub struct Output {
    pub settings: Settings,
    input: Option<Identity>,
    target: Target,
    /// That of the file being written; 0 for the one that was named.
    number: u64,
    /// Those that this run has finished, while it keeps only some.
    finished: VecDeque<u64>,
    /// The time from which a record belongs in the next file.
    due: Option<u64>,
}

struct Target {
    file: Locked,
    /// A regular file that was named, and so is ours to empty and to cut back.
    is_ours: bool,
    /// Whether a write could block.
    is_pipe: bool,
    /// The size of the file's header, or 0 before the file is begun.
    header: u64,
    /// What a full pipe has yet to take of the header.
    unwritten_header: Vec<u8>,
    written: u64,
}

impl Target {
    /// Changes nothing in a file that exists.
    fn open(path: &Path, input: Option<Identity>) -> Result<Self> {
        let open = || {
            let file = if is_standard(path) {
                File::from(io::stdout().as_fd().try_clone_to_owned()?)
            } else {
                OpenOptions::new().write(true).create(true).truncate(false).open(path)?
            };
            let about = file.metadata()?;
            let file = reopen_terminal(&file, &about).unwrap_or(file);
            Ok((about, Locked(file)))
        };
        let name = quotable(&path.to_string_lossy());
        let (about, file) = open().map_err(|cause: io::Error| {
            let remedy = format!("check that the folder of {name} exists and can be written to");
            Error::os("create the output file", &cause).with_remedy(remedy)
        })?;
        let is_input = about.is_file() && input == Some((about.dev(), about.ino()));
        let is_ours = about.is_file() && !is_standard(path);
        if is_input || (is_ours && matches!(file.0.try_lock(), Err(TryLockError::WouldBlock))) {
            return Err(in_use(path));
        }
        let is_pipe =
            about.file_type().is_fifo() || about.file_type().is_socket() || file.0.is_terminal();
        Ok(Self { file, is_ours, is_pipe, header: 0, unwritten_header: Vec::new(), written: 0 })
    }
}

/// A terminal that is ready may have room for one byte, so it is opened again with flags of our
/// own. Not so the master of a pseudo-terminal, where that would make a new one.
fn reopen_terminal(file: &File, about: &fs::Metadata) -> Option<File> {
    if !file.is_terminal() || about.rdev() == libc::makedev(5, 2) {
        return None;
    }
    let (path, flags) =
        (format!("/proc/self/fd/{}", file.as_raw_fd()), libc::O_NONBLOCK | libc::O_NOCTTY);
    OpenOptions::new().write(true).custom_flags(flags).open(path).ok()
}

fn cannot_write(cause: &io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::EPIPE) => "the program that was reading it has gone",
        _ => "make room on the disk, or write elsewhere",
    };
    Error::os("write the output file", cause).with_remedy(remedy)
}

impl Output {
    pub fn open(
        settings: Settings,
        input: Option<Identity>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let number = settings.first_number(warnings)?;
        let target = Target::open(&settings.path_of(number), input)?;
        let holds_data = target.is_ours && target.file.0.metadata().is_ok_and(|it| it.len() > 0);
        let mut output =
            Self { settings, input, target, number, finished: VecDeque::new(), due: None };
        // What a file holds is kept until the queue is first used. By then the program's other
        // ports are open, and any that reads this file has been refused.
        if !holds_data {
            output.begin()?;
        }
        Ok(output)
    }

    /// Empties the file and writes its header, unless that is done.
    #[inline]
    pub fn begin(&mut self) -> Result<()> {
        if self.target.header > 0 { Ok(()) } else { self.write_header() }
    }

    #[cold]
    fn write_header(&mut self) -> Result<()> {
        let mut header = Vec::new();
        self.settings.format.put_header(&mut header, self.settings.snap_len);
        let file = &self.target.file.0;
        if self.target.is_ours {
            file.set_len(0).map_err(|cause| cannot_write(&cause))?;
            // From here on others may read it, but still not write it.
            let _ = file.try_lock_shared();
        }
        self.target.header = header.len() as u64;
        self.target.unwritten_header = header;
        self.finish_header(Duration::ZERO).map(drop)
    }

    /// Returns whether all of the header has been written.
    pub fn finish_header(&mut self, timeout: Duration) -> Result<bool> {
        while !self.target.unwritten_header.is_empty() {
            let mut header = std::mem::take(&mut self.target.unwritten_header);
            let count = self.write(&header, timeout)?;
            self.target.unwritten_header = header.split_off(count);
            if count == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn is_pipe(&self) -> bool {
        self.target.is_pipe
    }

    /// Whether a record of `size` and `time` belongs in the next file, with `waiting` bytes yet to write.
    #[inline]
    pub fn is_full(&mut self, waiting: usize, size: usize, time: u64) -> bool {
        let (used, Rotation { bytes, nanos, .. }) =
            (self.target.written + waiting as u64, self.settings.rotation);
        let is_over = nanos
            .is_some_and(|period| time >= *self.due.get_or_insert(time.saturating_add(period)));
        (is_over || used + size as u64 > bytes.unwrap_or(u64::MAX)) && used > self.target.header
    }

    /// For a record of this `time`. Periods count from the first record, and an empty one has no file.
    #[cold]
    pub fn rotate(&mut self, time: u64) -> Result<()> {
        let Rotation { nanos, files, .. } = self.settings.rotation;
        if let Some((due, period)) = self.due.zip(nanos).filter(|(due, _)| time >= *due) {
            self.due = Some((time - (time - due) % period).saturating_add(period));
        }
        if let Some(files) = files {
            self.finished.push_back(self.number);
            for number in self.finished.drain(..(self.finished.len() + 1).saturating_sub(files)) {
                // Someone may have moved it away, which is as good.
                let _ = fs::remove_file(self.settings.path_of(number));
            }
        }
        self.number += 1;
        // A file that has appeared since is someone else's.
        while self.settings.path_of(self.number).symlink_metadata().is_ok() {
            self.number += 1;
        }
        self.target = Target::open(&self.settings.path_of(self.number), self.input)?;
        self.begin()
    }

    /// Writes some of `bytes`. Returns 0 if a pipe had no room within `timeout`.
    pub fn write(&mut self, mut bytes: &[u8], timeout: Duration) -> Result<usize> {
        let target = &mut self.target;
        let mut write = || -> io::Result<usize> {
            if target.is_pipe {
                // Standard output's flags are not ours to change, and this much never blocks.
                bytes = &bytes[..bytes.len().min(libc::PIPE_BUF)];
                if !is_ready(target.file.0.as_fd(), PollFlags::OUT, timeout)? {
                    return Ok(0);
                }
            }
            match rustix::io::retry_on_intr(|| rustix::io::write(&target.file.0, bytes)) {
                Err(rustix::io::Errno::AGAIN) => Ok(0),
                written => Ok(written?),
            }
        };
        let count = write().map_err(|cause| cannot_write(&cause))?;
        self.target.written += count as u64;
        Ok(count)
    }

    /// Takes back the last bytes written, so that the file ends with a whole record.
    #[cold]
    pub fn truncate_by(&mut self, count: usize) {
        if self.target.is_ours && count > 0 {
            // The failure that led here is already being reported.
            let _ = self.target.file.0.set_len(self.target.written - count as u64);
        }
    }

    pub fn dump(&self) -> String {
        format!("{} bytes written to file {}", self.target.written, self.number + 1)
    }
}
