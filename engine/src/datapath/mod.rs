//! A packet's way from a receive queue to a send queue. Start at `stream`.

pub mod capture;
pub mod drain;
pub mod edit;
pub mod exit;
pub mod hash;
pub mod limit;
#[cfg(test)]
mod priority_test;
pub mod quota;
pub mod reason;
pub mod stage;
pub mod stream;
pub mod streams;
pub mod switch;
pub mod tally;
