//! Why a test could not be made, or failed.

use std::fmt;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong.
    Config,
    /// A setting is out of range. The reason begins with its name, such as `loss-tolerance`.
    OutOfRange,
    /// A rate is a share of the link's speed, which is not known.
    NoLinkSpeed,
    /// A stream's addresses and ports make fewer flows than it is to have.
    TooFewFlows,
    /// A port or its pool failed in this way.
    Port(ringport::ErrorKind),
    /// The gateway did not answer.
    NoGateway,
    /// A port took no packet for a long time.
    Stalled,
    /// Nothing came through the device under test.
    NothingReturned,
    /// The [`Supervisor`](crate::Supervisor) ended a test that is of no use unless it is whole.
    Interrupted,
    /// A filter needs libpcap, which is not installed.
    NoLibpcap,
    /// Any other failure of a run.
    Failed,
}

/// A failure, with its cause and, where one is known, its remedy.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    reason: Box<str>,
    remedy: Option<Box<str>>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, reason: impl fmt::Display) -> Self {
        Self { kind, reason: reason.to_string().into(), remedy: None }
    }

    pub(crate) fn config(reason: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, reason).with_remedy(remedy)
    }

    pub(crate) fn setting(reason: &str, remedy: &str) -> Self {
        Self::new(ErrorKind::OutOfRange, reason).with_remedy(remedy)
    }

    /// Refuses the first setting that is wrong, with its reason and remedy.
    pub(crate) fn first_setting<const N: usize>(checks: [(bool, &str, &str); N]) -> Result<()> {
        let wrong = checks.into_iter().find(|(is_wrong, ..)| *is_wrong);
        wrong.map_or(Ok(()), |(_, reason, remedy)| Err(Self::setting(reason, remedy)))
    }

    pub(crate) fn failed(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, reason)
    }

    pub(crate) fn with_remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: Some(remedy.to_string().into()), ..self }
    }

    /// Names the stream that it is about, if that has a name.
    pub(crate) fn in_stream(self, name: Option<&str>) -> Self {
        let Some(name) = name else { return self };
        let kind = if self.kind == ErrorKind::OutOfRange { ErrorKind::Config } else { self.kind };
        Self { kind, reason: format!("stream `{name}`: {}", self.reason).into(), ..self }
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong. A port's error is here whole, with its remedy.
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
        Self::new(ErrorKind::Port(error.kind()), error)
    }
}

impl From<ringport::PoolError> for Error {
    fn from(error: ringport::PoolError) -> Self {
        ringport::Error::from(error).into()
    }
}
