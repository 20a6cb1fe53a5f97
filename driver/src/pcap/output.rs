//! The file or pipe that is written: opening it without harm to any input, and rotating it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::PollFlags;

use super::format::Format;
use super::input::Identity;
use super::{LONGEST_RECORD, Locked, is_ready, is_standard};
use crate::error::quotable;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Settings {
    path: PathBuf,
    pub format: Format,
    pub snap_len: usize,
    pub rotate: Option<u64>,
}

impl Settings {
    pub fn new(
        path: PathBuf,
        format: Option<Format>,
        snap_len: Option<usize>,
        rotate: Option<u64>,
    ) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "gz" {
            let remedy = "leave off .gz, or use out=- and pipe that through gzip";
            return Err(Error::unsupported("a pcap port lacks gzipped output", remedy));
        }
        let classic = extension == "pcap" || extension == "cap";
        let format = format.unwrap_or(if classic { Format::Pcap } else { Format::Pcapng });
        if rotate.is_some() && is_standard(&path) {
            return Err(cannot_rotate());
        }
        Ok(Self { path, format, snap_len: snap_len.unwrap_or(LONGEST_RECORD), rotate })
    }

    /// `a.pcap`, then `a_00001.pcap` and so on, which sort in order.
    fn path_of(&self, number: u64) -> PathBuf {
        let mut name = self.path.file_stem().unwrap_or_default().to_owned();
        name.push(format!("_{number:05}"));
        if let Some(extension) = self.path.extension() {
            name.push(".");
            name.push(extension);
        }
        self.path.with_file_name(name)
    }
}

fn cannot_rotate() -> Error {
    Error::config("only a regular file can be rotated", "name one in `out`, or leave out `rotate`")
}

pub struct Output {
    pub settings: Settings,
    input: Option<Identity>,
    target: Target,
    rotations: u64,
}

struct Target {
    file: Locked,
    /// A regular file that was named, and so is ours to empty and to cut back.
    is_ours: bool,
    /// Whether a write could block.
    is_pipe: bool,
    /// The size of the file's header, or 0 before it is written.
    header: u64,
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
            Ok((file.metadata()?, Locked(file)))
        };
        let name = quotable(&path.to_string_lossy());
        let (about, file) = open().map_err(|cause: io::Error| {
            let remedy = format!("check that the folder of {name} exists and can be written to");
            Error::os("create the output file", &cause).with_remedy(remedy)
        })?;
        let is_input = about.is_file() && input == Some((about.dev(), about.ino()));
        let is_ours = about.is_file() && !is_standard(path);
        if is_input || (is_ours && matches!(file.0.try_lock(), Err(TryLockError::WouldBlock))) {
            let reason = format!("{name} is being read or written, and would be overwritten");
            return Err(Error::config(reason, "write to a different file"));
        }
        let is_pipe = about.file_type().is_fifo() || about.file_type().is_socket();
        Ok(Self { file, is_ours, is_pipe, header: 0, written: 0 })
    }
}

fn cannot_write(cause: &io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::EPIPE) => "the program that was reading it has gone",
        _ => "make room on the disk, or write elsewhere",
    };
    Error::os("write the output file", cause).with_remedy(remedy)
}

impl Output {
    pub fn open(settings: Settings, input: Option<Identity>) -> Result<Self> {
        let target = Target::open(&settings.path, input)?;
        if settings.rotate.is_some() && !target.is_ours {
            return Err(cannot_rotate());
        }
        let holds_data = target.is_ours && target.file.0.metadata().is_ok_and(|it| it.len() > 0);
        let mut output = Self { settings, input, target, rotations: 0 };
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
        let file = &mut self.target.file.0;
        if self.target.is_ours {
            file.set_len(0).map_err(|cause| cannot_write(&cause))?;
            // From here on others may read it, but still not write it.
            let _ = file.try_lock_shared();
        }
        file.write_all(&header).map_err(|cause| cannot_write(&cause))?;
        self.target.header = header.len() as u64;
        self.target.written = self.target.header;
        Ok(())
    }

    pub fn is_pipe(&self) -> bool {
        self.target.is_pipe
    }

    /// Whether a record of `size` belongs in the next file, with `waiting` bytes yet to write.
    #[inline]
    pub fn is_full(&self, waiting: usize, size: usize) -> bool {
        let used = self.target.written + waiting as u64;
        let limit = self.settings.rotate.unwrap_or(u64::MAX);
        used + size as u64 > limit && used > self.target.header
    }

    #[cold]
    pub fn rotate(&mut self) -> Result<()> {
        self.rotations += 1;
        self.target = Target::open(&self.settings.path_of(self.rotations), self.input)?;
        self.begin()
    }

    /// Writes some of `bytes`. Returns 0 if a pipe had no room within `patience`.
    pub fn write(&mut self, mut bytes: &[u8], patience: Duration) -> Result<usize> {
        let target = &mut self.target;
        let mut write = || -> io::Result<usize> {
            if target.is_pipe {
                // Standard output's flags are not ours to change, and this much never blocks.
                bytes = &bytes[..bytes.len().min(libc::PIPE_BUF)];
                if !is_ready(target.file.0.as_fd(), PollFlags::OUT, patience)? {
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
    pub fn retract(&mut self, count: usize) {
        if self.target.is_ours && count > 0 {
            // The failure that led here is already being reported.
            let _ = self.target.file.0.set_len(self.target.written - count as u64);
        }
    }

    pub fn dump(&self) -> String {
        format!("{} bytes written to file {}", self.target.written, self.rotations + 1)
    }
}
