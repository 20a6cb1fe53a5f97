//! `gen`, `sink`, `rfc2544`, `capture` and `replay`, on files, memif, the model and namespaces.

mod capture;
mod device;
mod filters;
mod generate;
mod harness;
mod lab;
mod limits;
mod measure;
mod model;
mod outputs;
mod peers;
mod profiles;
mod replay;
mod reports;
mod rewrite;
mod rfc2544;
mod stopping;
mod streams;
mod verdicts;

const RINGPORT: &str = env!("CARGO_BIN_EXE_ringport");
