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
    set_library_defaults();
    match commands::Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output::note(format_args!("ringport: {failure}"));
            failure.exit_code()
        }
    }
}

/// Sets what libibverbs and libmlx5 take only from the environment, unless the user has.
#[allow(unsafe_code)]
fn set_library_defaults() {
    let defaults = [
        // Without this libibverbs keeps its memory for the objects of a device that is gone.
        ("RDMAV_ALLOW_DISASSOC_DESTROY", "1"),
        // An uncached doorbell needs no store fence. DPDK makes the same choice for each processor.
        ("MLX5_SHUT_UP_BF", if cfg!(target_arch = "x86_64") { "1" } else { "0" }),
    ];
    for (name, value) in defaults {
        if std::env::var_os(name).is_none() {
            // SAFETY: the program has started no other thread yet.
            unsafe { std::env::set_var(name, value) };
        }
    }
}
