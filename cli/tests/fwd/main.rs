//! `ringport list` and `ringport fwd`, run as a user runs them, on the model and on null ports.

mod appliance;
mod broker;
mod check;
mod faults;
mod forwarding;
mod guides;
mod hosts;
mod newest_rdma_core;
mod refusals;
mod replug;
mod route;
mod run;
mod soak;
mod steering;
mod stopping;

const RINGPORT: &str = env!("CARGO_BIN_EXE_ringport");
