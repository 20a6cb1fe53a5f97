//! Running a command that has one worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use super::clock::Idle;
use crate::cores::{self, CoreList};
use crate::failure::{Failure, Result};
use crate::ports::{self, Found};
use crate::session::Session;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Worker")]
pub struct SoloSettings {
    /// The core of the one worker [default: the highest near the card]
    #[arg(long, value_name = "CORE")]
    cores: Option<CoreList>,
    /// What the worker does while it waits
    #[arg(long, value_name = "MODE", value_enum, default_value_t, ignore_case = true)]
    pub idle: Idle,
}

impl SoloSettings {
    pub fn core(&self, found: &[Found]) -> Result<usize> {
        if let Some(cores) = self.cores.as_ref().filter(|cores| cores.0.len() > 1) {
            let cause = format!("--cores is {cores}, but this command has one worker");
            return Err(Failure::usage(cause, "give one core"));
        }
        Ok(cores::choose(self.cores.as_ref(), 1, ports::numa_node(found))?[0])
    }
}

/// Runs `work` on `core` until it returns. Its argument turns true when the session is over.
pub fn run<T: Send + 'static>(
    session: &mut Session,
    core: usize,
    work: impl FnOnce(&AtomicBool) -> T + Send + 'static,
) -> Result<T> {
    let (stop, main) = (Arc::new(AtomicBool::new(false)), thread::current());
    let flag = stop.clone();
    let worker = cores::spawn(core, &session.pool, move || {
        let result = work(&flag);
        flag.store(true, Relaxed);
        main.unpark();
        result
    })?;
    while !stop.load(Relaxed) && !worker.is_finished() && session.tick(|_, _| {}) {}
    stop.store(true, Relaxed);
    session.stop_clock();
    worker.join().map_err(|_| Failure::Run("the worker crashed".into()))
}
