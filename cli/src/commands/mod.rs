//! One module a command.

mod fwd;

use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Forward packets between pairs of ports
    Fwd(fwd::Settings),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Fwd(settings) => fwd::run(&settings),
        }
    }
}
