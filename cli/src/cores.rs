//! The engine's choice of cores and its pinning, with their warnings in the log.

use std::io;
use std::thread::JoinHandle;

use ringport_engine::internal::cores;
pub use ringport_engine::internal::cores::{CoreList, allowed, on_node};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use crate::failure::{Failure, Result};
use crate::output;

/// Keeps this thread, those that it starts and the log's off `busy` if it has any other core.
pub fn avoid(busy: &[usize]) {
    cores::avoid(busy);
    let _ = sched_getaffinity(None).and_then(|set| sched_setaffinity(output::log_thread(), &set));
}

pub fn choose(given: Option<&CoreList>, wanted: usize, node: Option<u32>) -> Result<Vec<usize>> {
    Ok(cores::choose(given, wanted, node, output::warn)?)
}

/// Starts a worker of the traffic library, which gives it a cache.
pub fn spawn(core: usize, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    let thread = cores::spawn(core, output::warn, work);
    thread.map_err(|error| io::Error::other(Failure::from(error).to_string()))
}
