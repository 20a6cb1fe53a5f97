//! What passes over `fwd`'s control socket: on each connection a line of JSON, and a line for each
//! [`Reply`]. Any further byte from the client ends a trace or capture early.

mod client;
mod request;
pub mod view;

use serde::{Deserialize, Serialize};

pub use self::client::Socket;
pub use self::request::{Frames, LONGEST_REQUEST, Probe, Request};
use crate::failure::{Failure, Result};
use crate::report::RuleReport;

/// The socket's name in a service's runtime folder.
pub const SOCKET_NAME: &str = "control.sock";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    /// A part of the answer, which is not the last.
    More(T),
    Done(T),
    Refused(String),
    Failed(String),
}

impl<T> From<Result<T>> for Reply<T> {
    fn from(outcome: Result<T>) -> Self {
        match outcome {
            Ok(answer) => Self::Done(answer),
            Err(Failure::Usage(message)) => Self::Refused(message),
            Err(failure) => Self::Failed(failure.to_string()),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct PortRules {
    pub name: String,
    pub rules: Vec<String>,
    pub hits: Vec<RuleReport>,
}

#[derive(Serialize, Deserialize)]
pub struct Captured {
    /// Since 1970, on the host's clock.
    pub nanoseconds: u64,
    pub bytes: Vec<u8>,
    pub port: String,
    pub frames: Frames,
    /// Of a drop.
    pub reason: Option<String>,
}
