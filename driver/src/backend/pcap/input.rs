//! The bytes of a capture, from a file or a pipe, unzipped if need be, through one fixed buffer.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Cursor, ErrorKind::*, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;

use super::file::{Locked, is_ready, is_standard};
use super::format::LONGEST_RECORD;
use super::unpack::{Packing, Stream};
use crate::{Error, Result};

/// The longest block that must be seen whole: a record, and room for its options.
pub const LONGEST_BLOCK: usize = 2 * LONGEST_RECORD;
/// Small enough that what was read is still in the CPU's cache when it is parsed.
const READ_SIZE: usize = 128 << 10;

/// A file's device and inode.
pub type Identity = (u64, u64);

/// An open input. Reading a pipe gives `WouldBlock` rather than wait.
#[derive(Clone)]
pub struct Source {
    file: Arc<Locked>,
    pub identity: Identity,
    /// Where a regular file begins; `None` for a pipe.
    start: Option<u64>,
}

fn cannot_open(cause: &io::Error) -> Error {
    Error::os("open the input file", cause).with_remedy("check the path in `in`")
}

pub fn check_exists(path: &Path) -> Result<()> {
    if is_standard(path) { Ok(()) } else { fs::metadata(path).map(drop) }
        .map_err(|cause| cannot_open(&cause))
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let mut file = if is_standard(path) {
                File::from(io::stdin().as_fd().try_clone_to_owned()?)
            } else {
                // Without the flag, opening a named pipe would wait for its writer.
                OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?
            };
            let about = file.metadata()?;
            if about.is_dir() {
                return Err(io::Error::from_raw_os_error(libc::EISDIR));
            }
            let start = about.is_file().then(|| file.stream_position()).transpose()?;
            Ok(Self { file: Arc::new(Locked(file)), identity: (about.dev(), about.ino()), start })
        };
        let source = open().map_err(|cause| cannot_open(&cause))?;
        if !source.is_pipe()
            && let Err(TryLockError::WouldBlock) = source.file.0.try_lock_shared()
        {
            let reason = "the input file is the output of another port";
            return Err(Error::config(reason, "write to a different file"));
        }
        Ok(source)
    }

    pub fn is_pipe(&self) -> bool {
        self.start.is_none()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.0.as_fd()
    }

    pub fn rewind(&self) -> Result<()> {
        let sought = (&self.file.0).seek(SeekFrom::Start(self.start.unwrap_or(0)));
        sought.map(drop).map_err(|cause| cannot_open(&cause))
    }
}

impl Read for Source {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        // Standard input is shared with other processes, so its flags are not ours to change.
        if self.is_pipe() && !is_ready(self.fd(), PollFlags::IN, Duration::ZERO)? {
            return Err(WouldBlock.into());
        }
        (&self.file.0).read(out)
    }
}

/// Why there is nothing more to read just now.
#[derive(Debug)]
pub enum Stop {
    /// A pipe has no more yet.
    WouldBlock,
    End,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Input {
    stream: Stream,
    is_pipe: bool,
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    /// How many bytes were consumed, after unzipping.
    position: u64,
    zip_was_cut: bool,
}

impl Input {
    pub fn new(source: Source) -> Self {
        let (buffer, is_pipe, stream) =
            (vec![0; LONGEST_BLOCK].into(), source.is_pipe(), Box::new(source));
        Self { stream, is_pipe, buffer, start: 0, end: 0, position: 0, zip_was_cut: false }
    }

    /// Looks at the first bytes, and unpacks from here on if they are those of a compressed file.
    pub fn unpack(&mut self) -> Result<(), Stop> {
        let Some(packing) = Packing::of_magic(self.need(4)?) else { return Ok(()) };
        if self.is_pipe && !packing.can_wait() {
            let program = packing.program();
            let reason = format!("the input is a pipe that is packed with {program}");
            return Err(Error::unsupported(reason, format!("put `{program} -dc` before it")).into());
        }
        let seen = Cursor::new(self.unread().to_vec());
        let rest = std::mem::replace(&mut self.stream, Box::new(io::empty()));
        (self.stream, self.start) = (packing.unpack(seen.chain(rest)), self.end);
        Ok(())
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// After `Stop::End`: whether the end came in the middle of something.
    pub fn was_cut(&self) -> bool {
        self.zip_was_cut || self.start < self.end
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
        self.position += count as u64;
    }

    /// The next `count` bytes, up to `LONGEST_BLOCK`, which stay unread.
    #[inline]
    pub fn need(&mut self, count: usize) -> Result<&[u8], Stop> {
        if self.end - self.start < count {
            self.fill(count)?;
        }
        Ok(&self.unread()[..count])
    }

    #[cold]
    fn fill(&mut self, count: usize) -> Result<(), Stop> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        while self.end < count {
            match self.stream.read(&mut self.buffer[self.end..count.max(READ_SIZE)]) {
                Ok(0) => return Err(Stop::End),
                Ok(read) => self.end += read,
                Err(cause) if cause.kind() == Interrupted => {}
                Err(cause) if cause.kind() == WouldBlock => return Err(Stop::WouldBlock),
                Err(cause) if cause.kind() == UnexpectedEof => {
                    self.zip_was_cut = true;
                    return Err(Stop::End);
                }
                Err(cause) => {
                    let error = Error::os("read the input file", &cause);
                    return Err(error
                        .with_remedy("check the disk, or test it with gzip -t, zstd -t or lz4 -t")
                        .into());
                }
            }
        }
        Ok(())
    }
}
