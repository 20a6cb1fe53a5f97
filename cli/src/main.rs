//! The `ringport` command.

mod commands;
mod control;
mod cores;
mod failure;
mod host;
mod output;
mod ports;
mod report;
mod session;
mod traffic;
mod units;

use std::process::ExitCode;

use clap::Parser;

/// Poll-mode packet I/O: a forwarder and tools.
///
/// A port is KIND:TARGET[,key=value...], such as rdma:mlx5_0,queues=2. The exit status is 0 when
/// done, 1 when the run failed, and 2 for wrong usage or configuration.
#[derive(Parser)]
#[command(name = "ringport", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    allow_closing_removed_devices();
    match Cli::parse().command.run() {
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
