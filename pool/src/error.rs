use std::fmt;

/// Why a pool could not be built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolErrorKind {
    /// A setting is out of range.
    Config,
    /// Huge pages were required and could not be had.
    HugePages,
    /// The host could not supply the memory.
    Memory,
}

/// A failure to build a pool, with its cause and remedy.
#[derive(Clone)]
pub struct PoolError {
    kind: PoolErrorKind,
    cause: String,
    remedy: String,
}

impl PoolError {
    pub(crate) fn new(
        kind: PoolErrorKind,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { kind, cause: cause.into(), remedy: remedy.into() }
    }

    /// The class of failure.
    pub fn kind(&self) -> PoolErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn reason(&self) -> &str {
        &self.cause
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }
}

impl fmt::Display for PoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

/// As `Display`, so that `?` in `main` prints the remedy readably.
impl fmt::Debug for PoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for PoolError {}

/// A packet could not grow or shrink as asked. It is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NoRoom;

impl fmt::Display for NoRoom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the packet has no room for that change")
    }
}

impl std::error::Error for NoRoom {}
