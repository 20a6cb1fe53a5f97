//! The `ringport` command.
// The fuzzers build it as a library, of which they use a part.
#![cfg_attr(fuzzing, allow(dead_code))]

mod commands;
mod control;
mod cores;
mod document;
mod failure;
mod files;
#[cfg(fuzzing)]
pub mod fuzzing;
mod host;
#[allow(unsafe_code)]
mod limits;
mod output;
mod ports;
mod report;
mod session;
#[allow(unsafe_code)]
mod signals;
mod spec;
mod spelling;
mod threads;
mod traffic;
mod units;
mod verbs_environment;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::{Failure, Result};

fn main() -> ExitCode {
    let outcome = signals::install().and_then(|()| {
        verbs_environment::set_defaults();
        if limits::allows_stack(threads::STACK) { run() } else { run_on_a_new_stack() }
    });
    if let Err(failure) = &outcome {
        output::note(format_args!("ringport: {failure}"));
    }
    output::flush_log(outcome.is_err());
    outcome.map_or_else(|failure| failure.exit_code(), |()| ExitCode::SUCCESS)
}

fn run() -> Result<()> {
    let mut words = Vec::from_iter(std::env::args_os());
    // Wireshark names no command.
    let first = words.get(1).and_then(|word| word.to_str());
    if first.is_some_and(|word| word.starts_with("--extcap-") || word == "--capture") {
        words.insert(1, "extcap".into());
    }
    commands::Cli::parse_from(words).run()
}

fn run_on_a_new_stack() -> Result<()> {
    let ended = threads::spawn("ringport", run)?.join();
    ended.map_err(|_| Failure::Run("the command crashed".into()))?
}
