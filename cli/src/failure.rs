//! Why a command ends early, and with which exit status.

use std::process::ExitCode;
use std::{fmt, io};

use ringport::{Error, ErrorKind, PoolError};
use ringport_engine::internal::cores;

use crate::limits;

pub type Result<T> = std::result::Result<T, Failure>;

/// One message, with the cause and then the remedy.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The run, or a threshold, failed.
    Run(String),
    /// The command line or the configuration is wrong.
    Usage(String),
    /// A signal came before the run had begun.
    Stopped,
}

impl Failure {
    pub fn usage(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::Usage(format!("{cause}; {remedy}"))
    }

    /// A failed call. `operation` completes "cannot ...".
    pub fn os(operation: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = limits::remedy(&cause).map_or(String::new(), |remedy| format!("; {remedy}"));
        Self::Run(format!("cannot {operation}: {cause}{remedy}"))
    }

    /// A failed call that is the user's to mend with `remedy`, unless a resource limit caused it.
    pub fn os_usage(operation: &str, cause: io::Error, remedy: impl fmt::Display) -> Self {
        match limits::remedy(&cause) {
            Some(_) => Self::os(operation, cause),
            None => Self::usage(format!("cannot {operation}: {cause}"), remedy),
        }
    }

    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Run(_) | Self::Stopped => 1,
            Self::Usage(_) => 2,
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Run(message) | Self::Usage(message) => message,
            Self::Stopped => "a signal came before the run had begun",
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        ringport_engine::Error::from(error).into()
    }
}

/// The engine knows no flags, so the remedies that name one are given here.
impl From<ringport_engine::Error> for Failure {
    fn from(error: ringport_engine::Error) -> Self {
        use ringport_engine::ErrorKind::*;
        let with = |remedy: &str| Self::usage(error.reason(), remedy);
        match error.kind() {
            Config | Driver(ErrorKind::Config | ErrorKind::NotFound | ErrorKind::Unsupported) => {
                Self::Usage(error.to_string())
            }
            NoSuchCore => {
                with(&format!("choose --cores from {}", cores::allowed().unwrap_or_default()))
            }
            PoolTooSmall { suggested, .. } => {
                with(&format!("use --buffers {suggested}, or fewer queues or a smaller rx-ring"))
            }
            Bypass if error.remedy().is_some() => with(
                "change that, or go on with --bypass and its name (`bypass` under [route] in a file)",
            ),
            CannotSleep => with("use --idle poll"),
            ReconnectTimeout => Self::Run(format!("{error}, or raise --reconnect-timeout")),
            _ => Self::Run(error.to_string()),
        }
    }
}

impl From<PoolError> for Failure {
    fn from(error: PoolError) -> Self {
        Error::from(error).into()
    }
}
