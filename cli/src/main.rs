//! The `ringport` command.

mod commands;
mod control;
mod cores;
mod failure;
mod host;
mod output;
mod ports;
mod quota;
mod report;
mod session;
mod spec;
mod spelling;
mod traffic;
mod units;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    allow_closing_removed_devices();
    match commands::Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output::note(format_args!("ringport: {failure}"));
            failure.exit_code()
        }
    }
}

/// Without this variable libibverbs keeps its memory for the objects of a device that is gone.
#[allow(unsafe_code)]
fn allow_closing_removed_devices() {
    const NAME: &str = "RDMAV_ALLOW_DISASSOC_DESTROY";
    if std::env::var_os(NAME).is_none() {
        // SAFETY: the program has started no other thread yet.
        unsafe { std::env::set_var(NAME, "1") };
    }
}
