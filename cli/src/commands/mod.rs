//! One module a command.

mod doctor;
mod fwd;
mod list;
mod selftest;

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
    /// Forward packets between pairs of ports
    Fwd(fwd::Settings),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::List(settings) => list::run(&settings),
            Self::Doctor(settings) => doctor::run(&settings),
            Self::Selftest(settings) => selftest::run(&settings),
            Self::Fwd(settings) => fwd::run(&settings),
        }
    }
}
