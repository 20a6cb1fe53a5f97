//! One module a command.

mod capture;
mod ctl;
mod doctor;
mod fwd;
mod generate;
mod list;
mod manuals;
mod replay;
mod rfc2544;
mod selftest;
mod sink;
mod top;

use crate::failure::Result;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, for the whole run")]
pub enum Command {
    /// Show the RDMA devices and whether each can be used
    List(list::Settings),
    /// Check that the host and a port are ready, and print the command that mends what is not
    Doctor(doctor::Settings),
    /// Prove each data path and feature of two ports that a cable joins
    Selftest(selftest::Settings),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manuals(manuals::Settings),
    /// Forward packets between pairs of ports
    Fwd(fwd::Settings),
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
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::List(settings) => list::run(&settings),
            Self::Doctor(settings) => doctor::run(&settings),
            Self::Selftest(settings) => selftest::run(&settings),
            Self::Manuals(settings) => manuals::run(&settings),
            Self::Fwd(settings) => fwd::run(&settings),
            Self::Ctl(settings) => ctl::run(settings),
            Self::Top(settings) => top::run(&settings),
            Self::Gen(settings) => generate::run(&settings),
            Self::Sink(settings) => sink::run(&settings),
            Self::Rfc2544(settings) => rfc2544::run(&settings),
            Self::Capture(settings) => capture::run(&settings),
            Self::Replay(settings) => replay::run(&settings),
        }
    }
}
