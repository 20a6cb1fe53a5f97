//! Why the engine refuses to start, or ends a run.

use std::{fmt, io};

use ringport::PoolError;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or a request is wrong. Nothing was changed.
    Config,
    /// A core that was asked for cannot be used.
    NoSuchCore,
    /// The number of buffers that was asked for would not fill the receive rings.
    #[non_exhaustive]
    PoolTooSmall {
        /// A number that would do.
        suggested: usize,
    },
    /// Workers were asked to sleep, and a port cannot wake them.
    CannotSleep,
    /// The driver refused or failed, with an error of this kind.
    Driver(ringport::ErrorKind),
    /// A port was not back, or did not stay open, within the reconnect timeout.
    ReconnectTimeout,
    /// The run ended while a port was closed, or was failing again and again.
    PortDown,
    /// A worker hangs, or one of the engine's threads has died.
    Worker,
    /// A [`Stage`](crate::Stage) panicked.
    Stage,
    /// A trace or a capture is running already.
    Busy,
    /// The system refused a call, such as one for a thread.
    System,
    /// A router would [bypass](crate::Bypass) a part of the kernel that is in use.
    Bypass,
}

/// A failure, with its cause and, where one is known, its remedy.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    reason: String,
    remedy: Option<String>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into(), remedy: None }
    }

    pub(crate) fn config(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, reason).with_remedy(remedy)
    }

    /// A failed call. `operation` completes "cannot ...".
    pub(crate) fn os(operation: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = ringport_pool::raw::limit_remedy(&cause).map(Into::into);
        Self { remedy, ..Self::new(ErrorKind::System, format!("cannot {operation}: {cause}")) }
    }

    /// The driver's `error`, which is laid on `spec` unless it names a device itself.
    pub(crate) fn of_port(spec: Option<&str>, error: &ringport::Error) -> Self {
        let device = error.device().or(spec).filter(|device| !device.is_empty());
        let reason = device.map_or(String::new(), |device| format!("{device}: ")) + error.reason();
        Self {
            kind: ErrorKind::Driver(error.kind()),
            reason,
            remedy: error.remedy().map(Into::into),
        }
    }

    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self { reason: format!("{subject}: {}", self.reason), ..self }
    }

    pub(crate) fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong, and on which port, without the remedy.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// What to do about it.
    pub fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.remedy().map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

/// As `Display`, so that `?` in `main` prints the remedy readably.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

impl From<ringport::Error> for Error {
    fn from(error: ringport::Error) -> Self {
        Self::of_port(None, &error)
    }
}

impl From<PoolError> for Error {
    fn from(error: PoolError) -> Self {
        ringport::Error::from(error).into()
    }
}
