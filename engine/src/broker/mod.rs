//! The rules that no port can apply: sets of prefixes, and forwarding actions.
//!
//! `program` compiles a port's list on the control side, and `runner` applies it to one queue's bursts.

pub mod balance;
pub mod program;
pub mod runner;
pub mod set;
mod set_text;
