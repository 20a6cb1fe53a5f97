//! One module a command.

mod fwd;
mod list;

use crate::failure::Result;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, for the whole run")]
pub enum Command {
    /// Show the RDMA devices and whether each can be used
    List(list::Settings),
    /// Forward packets between pairs of ports
    Fwd(fwd::Settings),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::List(settings) => list::run(&settings),
            Self::Fwd(settings) => fwd::run(&settings),
        }
    }
}
