//! The files that a command reads and writes, and whether two of them are one.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{FileType, Stat};

use crate::failure::{Failure, Result};
use crate::spec;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// What all names of one file have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    device_and_inode: (u64, u64),
    /// For a file that is yet to be made, its name in the folder that has those numbers.
    name: Option<OsString>,
    is_regular: bool,
}

impl Identity {
    /// `None` for a device such as /dev/null or a terminal, which any number may share.
    fn of(stat: Stat) -> Option<Self> {
        let kind = FileType::from_raw_mode(stat.st_mode);
        (kind != FileType::CharacterDevice).then_some(Self {
            device_and_inode: (stat.st_dev, stat.st_ino),
            name: None,
            is_regular: kind == FileType::RegularFile,
        })
    }

    pub fn of_fd(fd: impl AsFd) -> Option<Self> {
        Self::of(rustix::fs::fstat(fd).ok()?)
    }

    pub fn of_path(path: &Path) -> Option<Self> {
        if let Ok(stat) = rustix::fs::stat(path) {
            return Self::of(stat);
        }
        let target = link_target(path);
        let folder = Self::of(rustix::fs::stat(folder_of(&target)).ok()?)?;
        Some(Self { name: Some(target.file_name()?.into()), is_regular: true, ..folder })
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where `path` leads if it is a symbolic link, whether or not a file is there.
pub fn link_target(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.into()), follow);
    chain.take(MOST_LINKS).last().unwrap_or_default()
}

/// One use of a file.
pub struct Use {
    /// What the user called it.
    name: String,
    identity: Option<Identity>,
    writes: bool,
}

impl Use {
    pub fn input(name: impl Into<String>, path: &Path) -> Self {
        Self { name: name.into(), identity: Identity::of_path(path), writes: false }
    }

    pub fn output(name: impl Into<String>, path: &Path) -> Self {
        Self { writes: true, ..Self::input(name, path) }
    }

    fn stream(name: &str, fd: impl AsFd, writes: bool) -> Self {
        Self { name: name.into(), identity: Identity::of_fd(fd), writes }
    }

    /// The files of a pcap port, and none for any other kind.
    pub fn of_port(spec: &str) -> impl Iterator<Item = Self> {
        let input = spec::file(spec, "in").map(|path| match path.to_str() {
            Some("-") => Self::stream("standard input", io::stdin(), false),
            _ => Self::input(format!("the input {}", path.display()), &path),
        });
        let output = spec::file(spec, "out").map(|path| match path.to_str() {
            Some("-") => Self::stream("the capture on standard output", io::stdout(), true),
            _ => Self::output(format!("the capture {}", path.display()), &path),
        });
        input.into_iter().chain(output)
    }

    /// The same for a tester's ports, of which the second may be the first.
    pub fn of_tester(tx: &str, rx: Option<&str>) -> Vec<Self> {
        [tx].into_iter().chain(rx.filter(|&rx| rx != tx)).flat_map(Self::of_port).collect()
    }

    fn harms(&self, other: &Self) -> bool {
        let Some(file) = self.identity.as_ref().filter(|_| self.identity == other.identity) else {
            return false;
        };
        // A pipe is there to be written at one end and read at the other.
        (self.writes && other.writes) || (file.is_regular && self.writes != other.writes)
    }
}

/// Refuses an output that is also another output, an input, the log or, with `json`, standard
/// output.
pub fn check_distinct(uses: &[Use], json: bool) -> Result<()> {
    let log = Use::stream("the log on standard error", io::stderr(), true);
    let streams =
        [json.then(|| Use::stream("--json on standard output", io::stdout(), true)), Some(log)];
    for (index, one) in uses.iter().enumerate() {
        let mut others = uses[index + 1..].iter().chain(streams.iter().flatten());
        if let Some(other) = others.find(|other| one.harms(other)) {
            let (one, other) = (&one.name, &other.name);
            return Err(Failure::usage(
                format!("{one} and {other} are one file, which would be overwritten"),
                "write to a different file",
            ));
        }
    }
    Ok(())
}
