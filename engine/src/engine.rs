//! A running engine's state. What is done with it is in `control`.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use ringport::forwarding::Reader;
use ringport::{Pool, PortBuilder, Receive, Rule, RuleHits, RxQueue, TxQueue};

use crate::broker::program::Scope;
use crate::broker::set::PrefixSet;
use crate::datapath::capture::Selection;
use crate::datapath::quota::Quota;
use crate::datapath::stage::{StageFactory, Stages};
use crate::datapath::tally::Dropped;
use crate::error::{Error, Result};
use crate::event::{CapturedFrame, Event, EventKind, Listener, TraceRecord};
use crate::port::book::RuleBook;
use crate::port::link_loss::LinkLoss;
use crate::port::recovery::Recovery;
use crate::port::rules::{Change, Request};
use crate::port::slot::Slot;
use crate::route::running::RunningRouter;
use crate::settings::Settings;
use crate::status::{PortStatus, WorkerStatus};
use crate::worker::handle::WorkerHandle;

/// Workers that forward between ports. Start one with [`Engine::builder`].
///
/// Ports go by their numbers, from 0 in the order given. Call [`poll`](Self::poll) in a loop, and
/// then [`stop`](Self::stop). Dropping the engine stops it too, but tells of no error.
pub struct Engine {
    pub(crate) settings: Arc<Settings>,
    /// Before the ports, so that their queues are dropped first.
    pub(crate) workers: Vec<WorkerHandle>,
    pub(crate) ports: Vec<PortState>,
    pub(crate) pool: Pool,
    pub(crate) quota: Option<Arc<Quota>>,
    pub(crate) stages: StageFactory,
    pub(crate) listener: Listener,
    /// From workers that could not be pinned.
    pub(crate) warnings: mpsc::Receiver<String>,
    pub(crate) last_heartbeat: Instant,
    pub(crate) last_card_read: Instant,
    /// Whether every worker can send on every port, and a port's failure stops no other.
    pub(crate) is_switched: bool,
    pub(crate) router: Option<RunningRouter>,
    pub(crate) scope: Scope,
    /// Who reads the ports, as their rules were last divided.
    pub(crate) reader: Reader,
    /// The change of rules that is under way, and those that wait for it.
    pub(crate) change: Option<Change>,
    pub(crate) waiting_changes: VecDeque<Request>,
    /// When no frame can be left that came in under earlier rules.
    pub(crate) settled_at: Option<Instant>,
    /// Whether a queue's trace from the start is yet to be reported.
    pub(crate) is_tracing: bool,
    pub(crate) inspection: Option<Inspection>,
    /// What the workers came to. `None` while they run.
    pub(crate) stopped: Option<Vec<WorkerStatus>>,
}

pub(crate) struct PortState {
    /// Before the slot, so that the queues are dropped before their port.
    pub unassigned: Unassigned,
    pub slot: Slot,
    pub recovery: Recovery,
    /// The port with no rules at all.
    pub builder: PortBuilder,
    pub book: RuleBook,
    pub link_loss: LinkLoss,
    /// The stages of the receive queues that no worker has, by index.
    pub stages: BTreeMap<usize, Box<Stages>>,
    /// The worker that gets the first of its outputs, counted round and round.
    pub first_worker: usize,
    /// Whether the run waits for its receive queues to finish.
    pub is_input: bool,
    pub receive: Receive,
}

/// The queues of a port that no worker has.
#[derive(Default)]
pub(crate) struct Unassigned {
    pub rx: Vec<RxQueue>,
    pub tx: Vec<TxQueue>,
}

/// A trace or a capture, until its results are taken.
#[derive(Default)]
pub(crate) struct Inspection {
    /// Empty once the workers have handed in all that they had.
    pub ports: Arc<[usize]>,
    pub packets: usize,
    /// A trace has none.
    pub selection: Option<Arc<Selection>>,
    pub frames: Vec<CapturedFrame>,
    pub records: Vec<TraceRecord>,
}

impl Engine {
    /// The pool that all ports share.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Each port's counters and health. The stages' drops are up to a second old, unless
    /// [`refresh`](Self::refresh) or [`stop`](Self::stop) came just before.
    pub fn ports(&self) -> Vec<PortStatus> {
        let status = |PortState { slot, recovery, .. }: &PortState| PortStatus {
            is_connected: recovery.is_open(),
            is_flapping: recovery.is_flapping(),
            ..slot.status()
        };
        self.ports.iter().map(status).collect()
    }

    /// Each worker's counters and health. The counters are as old as the stages' drops.
    pub fn workers(&self) -> Vec<WorkerStatus> {
        let running = || self.workers.iter().map(WorkerHandle::status).collect();
        self.stopped.clone().unwrap_or_else(running)
    }

    /// The rules that a port has, or will have when it is open again.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn rules(&self, port: usize) -> Arc<[Rule]> {
        self.ports[port].book.rules.clone()
    }

    /// What each of those has matched, or `None` where a card does not count it. The counts are as old
    /// as the stages' drops, and go on over reconnects and changes to other rules.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn rule_hits(&self, port: usize) -> Vec<Option<RuleHits>> {
        self.ports[port].book.hits()
    }

    /// The sets in force, in order of name.
    pub fn sets(&self) -> impl ExactSizeIterator<Item = (&str, &PrefixSet)> {
        self.scope.sets.0.iter().map(|(name, set)| (name.as_str(), set))
    }

    pub(crate) fn spec(&self, port: usize) -> &str {
        &self.ports[port].slot.info().spec
    }

    /// Refuses a request for a port that is not there, or one that comes after the stop.
    pub(crate) fn check_request(&self, mut ports: impl Iterator<Item = usize>) -> Result<()> {
        if self.stopped.is_some() {
            return Err(Error::config("the engine has stopped", "start a new one"));
        }
        ports.find(|&port| port >= self.ports.len()).map_or(Ok(()), |port| {
            let remedy = format!("give one from 0 to {}", self.ports.len() - 1);
            Err(Error::config(format!("there is no port {port}"), remedy))
        })
    }

    pub(crate) fn emit(&mut self, port: usize, kind: EventKind) {
        (self.listener)(&self.ports[port].slot.event(kind));
    }

    pub(crate) fn emit_general(&mut self, kind: EventKind) {
        (self.listener)(&Event::general(kind));
    }

    pub(crate) fn announce(&mut self, port: usize) {
        self.ports[port].slot.announcement().for_each(|event| (self.listener)(&event));
    }

    pub(crate) fn count_drops(&mut self, drops: impl IntoIterator<Item = Dropped>) {
        for Dropped { port, reason, packets } in drops {
            self.ports[port].slot.count_drops(reason, packets);
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<_> = (0..self.ports.len()).map(|port| self.spec(port)).collect();
        let workers = self.workers();
        f.debug_struct("Engine").field("ports", &ports).field("workers", &workers).finish()
    }
}
