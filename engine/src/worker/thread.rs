//! A worker: the forwarding loop, and what is done between batches of its rounds.
//!
//! The control thread reaches a worker's queues only through `WorkerHandle`. The worker looks for
//! its commands between batches, at the cost of one load, and never waits for the control thread.

use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};

use ringport::{Burst, Pool};

use super::idle::{Sleeper, Waker};
use crate::datapath::exit::{PortError, Sender};
use crate::datapath::quota::Quota;
use crate::datapath::stream::{Stream, Work};
use crate::datapath::streams::{Streams, Wiring};
use crate::error::Result;
use crate::settings::IdleMode;
use crate::status::WorkerStatus;

/// Rounds in a batch: enough to make the housekeeping vanish, few enough to stop within moments.
const BATCH: u64 = 64;

pub type Command = Box<dyn FnOnce(&mut Worker) + Send>;

/// Written only when something happens, and on cache lines of its own.
#[repr(align(128))]
pub struct Signals {
    pub has_commands: AtomicBool,
    pub finished: AtomicBool,
    pub has_errors: AtomicBool,
    pub waker: Waker,
}

impl Signals {
    pub fn new() -> Result<Self> {
        let [has_commands, finished, has_errors] = [false; 3].map(AtomicBool::new);
        Ok(Self { has_commands, finished, has_errors, waker: Waker::new()? })
    }
}

pub struct Worker {
    pub streams: Streams,
    pub status: WorkerStatus,
    burst: u64,
    quota: Option<Arc<Quota>>,
    single: Burst,
    sleeper: Option<Sleeper>,
    /// What was taken out of the loop because a port broke, and why.
    parked: Wiring,
    errors: Vec<PortError>,
    signals: Arc<Signals>,
    control: Thread,
    running: bool,
}

impl Worker {
    /// It reports to the calling thread.
    pub fn new(
        core: usize,
        burst: usize,
        idle: IdleMode,
        quota: Option<Arc<Quota>>,
        signals: Arc<Signals>,
    ) -> Result<Self> {
        Ok(Self {
            streams: Streams::new(Wiring::default()),
            status: WorkerStatus { core, ..WorkerStatus::default() },
            burst: burst as u64,
            quota,
            single: Burst::with_capacity(1),
            sleeper: Sleeper::new(idle, &signals.waker)?,
            parked: Wiring::default(),
            errors: Vec::new(),
            signals,
            control: thread::current(),
            running: true,
        })
    }

    pub fn run(mut self, pool: Pool, commands: &mpsc::Receiver<Command>) {
        prefill_cache(&pool);
        drop(pool);
        while self.running {
            if let Err(failure) = self.batch() {
                self.park(failure);
            }
            if self.signals.has_commands.load(Relaxed)
                && self.signals.has_commands.swap(false, AcqRel)
            {
                commands.try_iter().for_each(|command| command(&mut self));
            }
        }
    }

    #[inline(always)]
    fn batch(&mut self) -> std::result::Result<(), PortError> {
        let streams = self.streams.streams.len() as u64;
        let per_round = streams * self.burst;
        let rounds = self.quota.as_ref().map_or(BATCH, |q| q.claim_rounds(per_round, BATCH));
        let ran = match &self.quota {
            Some(quota) if rounds == 0 => {
                self.streams.run_singly(&mut self.single, |receive| quota.one(receive))
            }
            _ => self.streams.run(rounds as usize),
        };
        let ran = ran.and_then(|()| self.streams.reclaim_idle());
        let Work { packets, busy_polls } = self.streams.take_work();
        self.status.packets += packets;
        self.status.busy_polls += busy_polls;
        self.status.polls += (rounds * streams).max(busy_polls);
        if let Some(quota) = self.quota.as_ref().filter(|_| rounds > 0) {
            quota.commit(rounds * per_round, packets);
        }
        ran?;
        if packets == 0 { self.idle() } else { Ok(()) }
    }

    fn idle(&mut self) -> std::result::Result<(), PortError> {
        let finished = self.quota.as_ref().is_some_and(|quota| quota.is_spent())
            || (self.parked.streams.is_empty() && self.streams.is_finished());
        if finished != self.signals.finished.load(Relaxed) {
            self.signals.finished.store(finished, Relaxed);
            self.control.unpark();
        }
        if let Some(sleeper) = &mut self.sleeper {
            self.status.sleeps += u64::from(sleeper.sleep(&mut self.streams, self.status.packets)?);
        } else if self.streams.streams.is_empty() {
            thread::park_timeout(std::time::Duration::from_millis(100));
        }
        Ok(())
    }

    #[cold]
    fn park(&mut self, failure: PortError) {
        let taken = self.detach(|port| port == failure.port);
        self.parked.add(taken);
        self.errors.push(failure);
        self.signals.has_errors.store(true, Relaxed);
        self.control.unpark();
    }

    fn rearrange<T>(&mut self, change: impl FnOnce(&mut Wiring) -> T) -> T {
        self.sleeper.iter_mut().for_each(|sleeper| sleeper.forget(&self.streams));
        let mut wiring = self.streams.take_wiring();
        let outcome = change(&mut wiring);
        self.streams = Streams::new(wiring);
        self.sleeper.iter_mut().for_each(|sleeper| sleeper.prepare(&self.streams));
        self.signals.finished.store(false, Relaxed);
        outcome
    }

    pub fn stop(&mut self) {
        self.running = false;
    }

    pub fn attach(&mut self, new: Wiring) {
        self.rearrange(|wiring| wiring.add(new));
    }

    /// Gives up the queues of the ports that `chosen` picks, and those that cannot do without them.
    pub fn detach(&mut self, chosen: impl Fn(usize) -> bool) -> Wiring {
        let mut taken = self.rearrange(|wiring| wiring.take(&chosen));
        taken.add(self.parked.take(chosen));
        taken
    }

    /// Its streams, the parked ones too.
    pub fn all_streams(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.streams.streams.iter_mut().chain(&mut self.parked.streams)
    }

    pub fn all_senders(&mut self) -> impl Iterator<Item = &mut Sender> {
        self.streams.senders.iter_mut().chain(&mut self.parked.senders)
    }

    /// The errors since the last call.
    pub fn take_errors(&mut self) -> Vec<PortError> {
        self.signals.has_errors.store(false, Relaxed);
        std::mem::take(&mut self.errors)
    }

    pub fn forget_errors(&mut self, port: usize) {
        self.errors.retain(|failure| failure.port != port);
    }
}

/// Allocates now the buffers that this thread's send rings and bursts can come to hold, so that it need
/// not go to the shared list when the load first rises. A default cache's worth is left for others.
fn prefill_cache(pool: &Pool) {
    let count = pool.info().cache_size.saturating_sub(Pool::DEFAULT_CACHE_SIZE);
    pool.alloc_burst(&mut Burst::with_capacity(count), count);
}
