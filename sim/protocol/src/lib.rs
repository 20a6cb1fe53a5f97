//! What the ConnectX model, its launcher and its test harness say to each other.
//!
//! This crate is internal. `ringport-sim` re-exports the parts that are meant for use.

pub mod checksum;
pub mod config;
pub mod control;
pub mod fault;
pub mod frames;
pub mod machine;
pub mod random;
pub mod report;
pub mod text;
