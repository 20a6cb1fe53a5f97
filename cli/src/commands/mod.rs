//! One module a command.

mod capture;
mod ctl;
mod doctor;
mod extcap;
mod fwd;
mod generate;
mod list;
mod manuals;
mod replay;
mod rfc2544;
mod selftest;
mod sink;
mod top;

use clap::{CommandFactory, Parser};

use crate::failure::{Failure, Result};
use crate::session::RunSettings;
use crate::{output, report, signals};

/// Poll-mode packet I/O: a forwarder and tools.
///
/// A port is KIND:TARGET[,key=value...], such as rdma:mlx5_0,queues=2. The exit status is 0 when
/// done, 1 when the run failed, and 2 for wrong usage or configuration.
#[derive(Parser)]
#[command(name = "ringport", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, for the whole run")]
enum Command {
    /// Show the RDMA devices and whether each can be used
    List(list::Settings),
    /// Check that the host and a port are ready, and print the command that mends what is not
    Doctor(doctor::Settings),
    /// Prove each data path and feature of two ports that a cable joins
    Selftest(selftest::Settings),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manuals(manuals::Settings),
    /// Forward packets between ports, which pair up in order, and filter, mirror or balance them
    Fwd(fwd::Fwd),
    /// Route packets by the kernel's own tables, and leave it its addresses and the exceptions
    Route(fwd::Route),
    /// Inspect and change a running forwarder
    Ctl(ctl::Settings),
    /// Watch a running forwarder's rates, drops, queues and cores
    Top(top::Settings),
    /// Send test traffic, and measure what comes back
    Gen(generate::Settings),
    /// Measure the loss, order and latency of gen's traffic
    Sink(sink::Settings),
    /// Find a device's throughput, latency and frame loss, as in RFC 2544
    Rfc2544(rfc2544::Settings),
    /// Write a port's traffic to a pcapng or pcap file
    Capture(capture::Settings),
    /// Send the packets of a capture file
    Replay(replay::Settings),
    /// List ports and capture from them for Wireshark, which runs this through a link to ringport
    Extcap(extcap::Settings),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match &self.command {
            Command::List(_)
            | Command::Doctor(_)
            | Command::Selftest(_)
            | Command::Manuals(_)
            | Command::Ctl(_)
            | Command::Top(_) => signals::end_at_once(),
            _ => {}
        }
        match self.command {
            Command::List(settings) => list::run(&settings),
            Command::Doctor(settings) => doctor::run(&settings),
            Command::Selftest(settings) => selftest::run(&settings),
            Command::Manuals(settings) => manuals::run(&settings, &Self::command()),
            Command::Fwd(flags) => forward(&flags.into()),
            Command::Route(flags) => forward(&flags.into()),
            Command::Ctl(settings) => ctl::run(settings),
            Command::Top(settings) => top::run(&settings),
            // A test that did not run has not passed.
            Command::Gen(settings) if settings.is_a_test() => generate::run(&settings),
            Command::Sink(settings) if settings.thresholds.are_set() => sink::run(&settings),
            Command::Extcap(settings) => extcap::run(&settings),
            Command::Rfc2544(settings) => rfc2544::run(&settings),
            Command::Gen(settings) => allow_stop(generate::run(&settings), &settings.run),
            Command::Sink(settings) => allow_stop(sink::run(&settings), &settings.run),
            Command::Capture(settings) => allow_stop(capture::run(&settings), &settings.run),
            Command::Replay(settings) => allow_stop(replay::run(&settings), &settings.run),
        }
    }
}

fn forward(settings: &fwd::Settings) -> Result<()> {
    if settings.check {
        signals::end_at_once();
    } else if settings.has_files() {
        signals::reload_on_hang_up();
    }
    allow_stop(fwd::run(settings), &settings.run)
}

/// A signal during start-up ends a run as cleanly as a later one, with a summary of no ports.
fn allow_stop(outcome: Result<()>, run: &RunSettings) -> Result<()> {
    let Err(stopped @ Failure::Stopped) = outcome else { return outcome };
    output::note(stopped);
    if !run.json {
        return Ok(());
    }
    output::print_json(&serde_json::json!({
        "version": report::JSON_VERSION,
        "seconds": 0.0,
        "ports": [],
        "pool": { "buffers": 0, "buffer_size": 0, "page_size": 0, "free": 0 },
        "dropped_log_lines": 0,
    }))
}
