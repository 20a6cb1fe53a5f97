//! Running a command that has one worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::cores;
use crate::failure::{Failure, Result};
use crate::session::Session;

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
