//! Asking a running forwarder.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::{Reply, Request};
use crate::failure::{Failure, Result};

/// A card can take this long over a change of many rules.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Socket {
    /// The forwarder's control socket
    #[arg(long, value_name = "PATH", global = true, default_value = "/run/ringport/control.sock")]
    pub control: PathBuf,
}

impl Socket {
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let path = self.control.display();
        let unreadable = |error| Failure::os("read the forwarder's answer", error);
        let line = serde_json::to_string(request).map_err(|e| Failure::os("write JSON", e))?;
        Request::parse(line.as_bytes())?;
        let answer = self.exchange(&line, PATIENCE + request.wait()).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => "run this as the forwarder's user, or as root",
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                    "start fwd with --control PATH, and give the same flag here"
                }
                _ => "it has stopped, hangs or has too many clients, so see its log",
            };
            Failure::Run(format!("no forwarder answers at {path}: {error}; {remedy}"))
        })?;
        match serde_json::from_str(&answer).map_err(unreadable)? {
            Reply::Done(answer) => Ok(answer),
            Reply::Refused(message) => Err(Failure::Usage(message)),
            Reply::Failed(message) => Err(Failure::Run(message)),
        }
    }

    fn exchange(&self, line: &str, patience: Duration) -> io::Result<String> {
        let mut stream = UnixStream::connect(&self.control)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(format!("{line}\n").as_bytes())?;
        let mut answer = String::new();
        BufReader::new(stream).read_line(&mut answer)?;
        if answer.ends_with('\n') { Ok(answer) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}
