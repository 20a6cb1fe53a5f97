//! The user's stages, and running those of one receive queue.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};

use ringport::Burst;

use crate::error::{Error, ErrorKind};
use crate::status::UNSENT;

/// A function over a whole burst, between a receive queue and its send queue. A closure that takes
/// a `&mut Burst` is one.
///
/// Each receive queue has an instance of its own, which only one thread runs at a time, so it can
/// keep state with no lock. It lasts until the engine stops, across reconnects.
///
/// A stage that panics is not called again: its queue's packets are dropped under its reason, and
/// the run ends with [`ErrorKind::Stage`]. A stage that blocks holds up every queue of its worker.
pub trait Stage: Send + 'static {
    /// Takes packets that have just arrived, in order, each once and never none. It may change,
    /// reorder and remove them, and add packets of [the engine's pool](StageQueue::pool), but it
    /// must leave a burst of the same capacity.
    ///
    /// By however many the burst shrinks, that many are counted under the stage's reason. Added
    /// packets for which a full send queue leaves no room are counted under [`UNSENT`].
    fn process(&mut self, burst: &mut Burst);
}

impl<F: FnMut(&mut Burst) + Send + 'static> Stage for F {
    #[inline]
    fn process(&mut self, burst: &mut Burst) {
        self(burst);
    }
}

/// The receive queue that a [`Stage`] is made for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StageQueue {
    /// The number of its port.
    pub port: usize,
    /// Its index on that port.
    pub queue: usize,
    /// The number of its traffic class.
    pub class: usize,
    /// The number of its port's peer, or of the port itself if that has none.
    pub peer: usize,
    /// The pool that its packets come from.
    pub pool: ringport::Pool,
}

pub(crate) type MakeStage = Box<dyn FnMut(&StageQueue) -> Box<dyn Stage> + Send>;

/// Makes the stages of each queue, and learns of the first that panics.
#[derive(Default)]
pub(crate) struct StageFactory {
    makers: Vec<(&'static str, MakeStage)>,
    failure: Arc<OnceLock<Error>>,
}

impl StageFactory {
    pub fn add(&mut self, reason: &'static str, make: MakeStage) {
        self.makers.push((reason, make));
    }

    /// `None` if there are no stages. A panic among them unparks the calling thread.
    pub fn make(&mut self, queue: &StageQueue, spec: &str, burst: usize) -> Option<Box<Stages>> {
        let instance = |(reason, make): &mut (&'static str, MakeStage)| Instance {
            stage: make(queue),
            reason,
            dropped: 0,
            has_panicked: false,
        };
        let instances: Vec<_> = self.makers.iter_mut().map(instance).collect();
        (!instances.is_empty()).then(|| {
            let place = format!("{spec}: rx queue {}", queue.queue);
            let report =
                PanicReport { place, to: self.failure.clone(), control: thread::current() };
            Box::new(Stages { instances, fresh: Burst::with_capacity(burst), unsent: 0, report })
        })
    }

    pub fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// On cache lines of its own, since a worker writes it with each burst.
#[repr(align(128))]
struct Instance {
    stage: Box<dyn Stage>,
    reason: &'static str,
    dropped: u64,
    has_panicked: bool,
}

impl Instance {
    #[inline]
    fn run(&mut self, burst: &mut Burst, report: &PanicReport) {
        let (before, capacity) = (burst.len(), burst.capacity());
        if before > 0 && !self.has_panicked {
            let process = AssertUnwindSafe(|| {
                self.stage.process(burst);
                // The count limit and the size of the pool rest on it.
                assert!(burst.capacity() == capacity, "it changed the burst's capacity");
            });
            if let Err(payload) = panic::catch_unwind(process) {
                (self.has_panicked, *burst) = (true, Burst::with_capacity(capacity));
                report.send(self.reason, &*payload);
            }
        } else {
            // A filter that has failed must let nothing through.
            burst.clear();
        }
        self.dropped += before.saturating_sub(burst.len()) as u64;
    }
}

struct PanicReport {
    place: String,
    to: Arc<OnceLock<Error>>,
    control: Thread,
}

impl PanicReport {
    #[cold]
    fn send(&self, reason: &str, payload: &(dyn Any + Send)) {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let message = owned.or(payload.downcast_ref().copied()).unwrap_or("with no message");
        let cause = format!("{}: the stage `{reason}` panicked: {message}", self.place);
        self.to.get_or_init(|| Error::new(ErrorKind::Stage, cause));
        self.control.unpark();
    }
}

/// One receive queue's stages, in order.
#[repr(align(128))]
pub(crate) struct Stages {
    instances: Vec<Instance>,
    /// Empty between calls.
    fresh: Burst,
    unsent: u64,
    report: PanicReport,
}

impl Stages {
    /// Runs them on the packets from `first` on. Those before are waiting for the send queue, and
    /// have been through already.
    #[inline]
    pub fn apply(&mut self, burst: &mut Burst, first: usize) {
        if first == 0 {
            return self.instances.iter_mut().for_each(|stage| stage.run(burst, &self.report));
        }
        for packet in (first..burst.len()).filter_map(|_| burst.pop()) {
            // The two have the same capacity.
            let _ = self.fresh.push(packet);
        }
        self.fresh.reverse();
        self.instances.iter_mut().for_each(|stage| stage.run(&mut self.fresh, &self.report));
        burst.append(&mut self.fresh);
        self.unsent += self.fresh.len() as u64;
        self.fresh.clear();
    }

    /// The packets dropped since the last call, by reason.
    pub fn take_drops(&mut self) -> impl Iterator<Item = (&'static str, u64)> {
        let stages = self.instances.iter_mut().map(|stage| (stage.reason, &mut stage.dropped));
        let all = stages.chain([(UNSENT, &mut self.unsent)]);
        all.map(|(reason, packets)| (reason, std::mem::take(packets)))
    }
}
