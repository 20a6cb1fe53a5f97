//! The control thread's side of a worker. No wait for a worker is without a bound.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ringport::Pool;

use super::thread::{Command, Signals, Worker};
use crate::datapath::quota::Quota;
use crate::datapath::stream::Stream;
use crate::datapath::tally::Dropped;
use crate::error::{Error, ErrorKind, Result};
use crate::host::cores;
use crate::settings::IdleMode;
use crate::status::{LATE_AFTER, WorkerStatus};

/// A worker that leaves a ping unanswered for this long is given up.
const HUNG_AFTER: Duration = Duration::from_secs(10);
/// How long [`WorkerHandle::ask`] waits for a worker that was well, and for one that is late already.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_WHEN_LATE: Duration = Duration::from_millis(100);
/// A longer gap between two looks means that the whole process stood still, the worker included.
const LONGEST_GAP: Duration = Duration::from_millis(500);

struct Ping {
    answer: Receiver<(WorkerStatus, Vec<Dropped>)>,
    unanswered_for: Duration,
    last_look: Instant,
}

/// The worker stops when this is dropped.
pub struct WorkerHandle {
    commands: mpsc::Sender<Command>,
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
    status: WorkerStatus,
    ping: Option<Ping>,
    /// Whether the last question went unanswered.
    is_unresponsive: Cell<bool>,
}

impl WorkerHandle {
    /// Starts a worker that has no streams yet.
    pub fn start(
        core: usize,
        pool: &Pool,
        burst: usize,
        idle: IdleMode,
        quota: Option<Arc<Quota>>,
        warn: impl FnOnce(String) + Send + 'static,
    ) -> Result<Self> {
        let signals = Arc::new(Signals::new()?);
        let worker = Worker::new(core, burst, idle, quota, signals.clone())?;
        let ((commands, inbox), status, own) = (mpsc::channel(), worker.status, pool.clone());
        let thread = Some(cores::spawn(core, warn, move || {
            let _cache = own.thread_cache();
            worker.run(own, &inbox)
        })?);
        Ok(Self { commands, signals, thread, status, ping: None, is_unresponsive: false.into() })
    }

    fn command<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        // A worker that has died drops the command, and with it the way to answer.
        let _ = self.commands.send(Box::new(move |worker| drop(reply.send(command(worker)))));
        self.signals.has_commands.store(true, Release);
        self.signals.waker.wake();
        self.thread.iter().for_each(|thread| thread.thread().unpark());
        answer
    }

    fn failure(&self, error: RecvTimeoutError) -> Error {
        let state = match error {
            RecvTimeoutError::Timeout => {
                "hangs; see whether another task has its core, or a file of its ports has stalled"
            }
            RecvTimeoutError::Disconnected => "has died; please report this",
        };
        Error::new(ErrorKind::Worker, format!("the worker on core {} {state}", self.status.core))
    }

    /// Has the worker run `question` between two batches, and waits for the answer.
    pub fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T> {
        let patience = if self.is_late() { PATIENCE_WHEN_LATE } else { PATIENCE };
        let answer = self.command(question).recv_timeout(patience);
        self.is_unresponsive.set(matches!(answer, Err(RecvTimeoutError::Timeout)));
        answer.map_err(|error| self.failure(error))
    }

    /// Calls for a sign of life and a report, unless an earlier call is still unanswered.
    pub fn ping(&mut self) {
        if self.ping.is_none() {
            let answer = self.command(|worker| {
                let drops = worker.all_streams().flat_map(Stream::take_drops).collect();
                // A switch that has sent its last packets may no longer be needed.
                worker.streams.choose_loop();
                (worker.status, drops)
            });
            let (unanswered_for, last_look) = (Duration::ZERO, Instant::now());
            self.ping = Some(Ping { answer, unanswered_for, last_look });
        }
    }

    /// Takes the answer to a ping if it comes by `deadline`. Call it several times a second.
    pub fn poll_ping(&mut self, deadline: Instant) -> Result<Vec<Dropped>> {
        let is_late = self.is_late();
        let Some(ping) = &mut self.ping else { return Ok(Vec::new()) };
        let wait = deadline.saturating_duration_since(Instant::now());
        match ping.answer.recv_timeout(if is_late { Duration::ZERO } else { wait }) {
            Ok((status, drops)) => {
                (self.status, self.ping, self.is_unresponsive) = (status, None, false.into());
                Ok(drops)
            }
            Err(RecvTimeoutError::Timeout) if ping.unanswered_for < HUNG_AFTER => {
                let last_look = std::mem::replace(&mut ping.last_look, Instant::now());
                ping.unanswered_for += last_look.elapsed().min(LONGEST_GAP);
                Ok(Vec::new())
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    pub fn has_answered(&self) -> bool {
        self.ping.is_none()
    }

    /// As of the last ping that was answered.
    pub fn status(&self) -> WorkerStatus {
        WorkerStatus { is_late: self.is_late(), ..self.status }
    }

    pub fn is_late(&self) -> bool {
        self.is_unresponsive.get()
            || self.ping.as_ref().is_some_and(|ping| ping.unanswered_for >= LATE_AFTER)
    }

    /// Whether the count is reached, or all of the worker's inputs have ended.
    pub fn is_finished(&self) -> bool {
        self.signals.finished.load(Relaxed)
    }

    /// Whether [`Worker::take_errors`] has news, or the thread is gone.
    pub fn has_errors(&self) -> bool {
        self.signals.has_errors.load(Relaxed) || self.thread.iter().any(JoinHandle::is_finished)
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        // One that hangs ends with the process. A panic has been printed already.
        if self.ask(Worker::stop).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

#[cfg(test)]
mod tests {
    use ringport::HugePages;

    use super::*;

    fn start() -> WorkerHandle {
        let pool = Pool::builder(64).huge_pages(HugePages::Off).build().unwrap();
        WorkerHandle::start(cores::allowed().unwrap().0[0], &pool, 8, IdleMode::Sleep, None, drop)
            .unwrap()
    }

    #[test]
    fn a_worker_that_has_died_fails_the_next_ping() {
        let mut worker = start();
        assert!(worker.ask(|_| -> () { panic!("planted") }).is_err());
        worker.ping();
        let failure = worker.poll_ping(Instant::now() + Duration::from_secs(60)).unwrap_err();
        assert!(failure.to_string().contains("has died"), "{failure}");
    }

    #[test]
    fn a_worker_that_hangs_is_late_and_then_given_up_but_not_for_a_pause_of_the_process() {
        let mut worker = start();
        let (_release, stuck) = mpsc::channel::<()>();
        worker.command(move |_| stuck.recv());
        worker.ping();
        let mut look_after = |gap: Duration| {
            worker.ping.as_mut().unwrap().last_look = Instant::now() - gap;
            worker.poll_ping(Instant::now()).map(|_| worker.is_late())
        };
        assert!(!look_after(HUNG_AFTER).unwrap());
        let late: Vec<bool> = (1..20).map(|_| look_after(LONGEST_GAP).unwrap()).collect();
        assert_eq!(late.iter().position(|&late| late), Some(2));
        assert!(look_after(LONGEST_GAP).unwrap_err().to_string().contains("hangs"));
    }
}
