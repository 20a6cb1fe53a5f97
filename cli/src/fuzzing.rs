//! Ways in for the targets under fuzz/, which build this program as a library.

use std::path::Path;

use clap::{CommandFactory, FromArgMatches};

use crate::commands::Cli;
use crate::control::{LONGEST_REQUEST, Request};
use crate::failure::Failure;
use crate::traffic::profile::{StreamSettings, Streams};

/// Panics unless the line is refused briefly, or is a request that `ctl` could send as it is.
pub fn check_request(line: &[u8]) {
    match Request::parse(line) {
        Ok(request) => {
            assert!(line.len() <= LONGEST_REQUEST && request.wait().as_secs() <= 3600);
            let sent = serde_json::to_vec(&request).unwrap();
            assert!(!sent.contains(&b'\n'), "a request is one line");
            assert_eq!(Request::parse(&sent).unwrap(), request);
        }
        Err(Failure::Usage(message)) => assert!(message.chars().count() < 500, "{message}"),
        Err(other) => panic!("a bad request is the client's fault, not this: {other}"),
    }
}

/// Makes a function that runs `fwd --check` on the file as it is then, and gives the refusal if
/// there is one. It panics on any other failure.
pub fn config_checker(path: &Path) -> impl Fn() -> Result<(), String> + use<> {
    let line = ["ringport", "fwd", "--check", "--config", path.to_str().unwrap()];
    let flags = Cli::command().get_matches_from(line);
    move || match Cli::from_arg_matches(&flags).unwrap().run() {
        Ok(()) => Ok(()),
        Err(Failure::Usage(message)) => Err(message),
        Err(other) => panic!("a bad file is wrong usage, not this: {other}"),
    }
}

/// The streams of a profile as text, or its refusal. It panics on any other failure.
pub fn read_profile(path: &Path) -> Result<String, String> {
    match Streams::new(Some(path), StreamSettings::default(), None).and_then(|it| it.profile()) {
        Ok(profile) => Ok(format!("{profile:?}")),
        Err(Failure::Usage(message)) => Err(message),
        Err(other) => panic!("a bad file is wrong usage, not this: {other}"),
    }
}
