//! Capture files as ports.

use std::path::Path;

use crate::failure::{Failure, Result};
use crate::output;
use crate::report::Summary;
use crate::session::RunSettings;

/// `text` as the value of a key in a port spec.
pub fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace(',', "\\,")
}

/// The spec of a port that reads (`in`) or writes (`out`) a file.
pub fn spec(direction: &str, path: &Path) -> Result<String> {
    // A spec's values are trimmed, which would make this the name of another file.
    match path.to_str().filter(|name| name.trim() == *name) {
        Some(name) => Ok(format!("pcap:{direction}={}", escaped(name))),
        None => Err(Failure::usage(
            format!("the name {path:?} is not UTF-8, or has a space at one end"),
            "use another name, or - with a redirection",
        )),
    }
}

/// Where the summary goes, which must not be into a capture on standard output.
pub struct Screen {
    json: bool,
    stdout_is_taken: bool,
}

impl Screen {
    /// For a command that sends to the port `spec`.
    pub fn beside(spec: &str, run: &RunSettings) -> Result<Self> {
        let clash = RunSettings { json: true, ..run.clone() }.check_output(&[spec.into()]);
        match clash {
            Err(failure) if run.json => Err(failure),
            _ => Ok(Self { json: run.json, stdout_is_taken: clash.is_err() }),
        }
    }

    pub fn print(&self, summary: Summary, outcome: Result<()>) -> Result<()> {
        if !self.stdout_is_taken {
            return summary.print(self.json, outcome);
        }
        output::note(summary);
        outcome.map_err(|failure| Failure::Run(failure.to_string()))
    }
}
