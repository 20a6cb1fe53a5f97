//! Why a command ends early, and with which exit status.

use std::fmt;
use std::process::ExitCode;

use ringport::{Error, ErrorKind, PoolError};

pub type Result<T> = std::result::Result<T, Failure>;

/// One message, with the cause and then the remedy.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The run, or a threshold, failed.
    Run(String),
    /// The command line or the configuration is wrong.
    Usage(String),
}

impl Failure {
    pub fn usage(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::Usage(format!("{cause}; {remedy}"))
    }

    /// A failed call. `operation` completes "cannot ...".
    pub fn os(operation: &str, cause: impl fmt::Display) -> Self {
        Self::Run(format!("cannot {operation}: {cause}"))
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Run(_) => 1,
            Self::Usage(_) => 2,
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Run(message) | Self::Usage(message)) = self;
        f.write_str(message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Config | ErrorKind::NotFound | ErrorKind::Unsupported => {
                Self::Usage(error.to_string())
            }
            _ => Self::Run(error.to_string()),
        }
    }
}

impl From<PoolError> for Failure {
    fn from(error: PoolError) -> Self {
        Error::from(error).into()
    }
}
