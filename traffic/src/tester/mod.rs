//! The ports of a test and the workers on them, kept from one run to the next.

mod connect;
pub mod listen;
pub mod send;
pub mod setup;
pub mod trial;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use ringport::{BitRate, MacAddr, Pool, Port};

use crate::checker::Checker;
use crate::clock::{Clock, Idle};
use crate::error::{Error, Result};
use crate::ethernet::Tags;
use crate::headers::Headers;
use crate::limit::Flaw;
use crate::links;
use crate::meter::Watch;
use crate::neighbour::{self, Hop, Neighbour};
use crate::report::Report;
use crate::stream::Direction;
use crate::supervisor::Supervisor;
use crate::threads::Thread;
use crate::traffic::Arrivals;
use crate::values::Addresses;
use crate::worker::{Input, Output, Quota, Shared, Worker};

/// Well within the time for which a switch remembers an address.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(10);

/// A port of the test.
struct End {
    port: Arc<Port>,
    /// Those that send test traffic.
    queues: usize,
    measures: bool,
    neighbour: Neighbour,
    /// Its receive drops, as last read.
    missed: u64,
    /// The frames by which switches learn where it is.
    announcements: Vec<Vec<u8>>,
}

impl End {
    /// The frames that it has dropped since the last call.
    fn take_missed(&mut self) -> u64 {
        let total = self.port.stats().rx.drops.total();
        total.saturating_sub(mem::replace(&mut self.missed, total))
    }

    /// A file or a program at the other end is no switch, and would count the frames.
    fn announce_on(&mut self, vlans: impl IntoIterator<Item = Tags>) {
        let is_network = self.port.info().kind.medium.is_network();
        let frames =
            vlans.into_iter().map(|tags| neighbour::announcement(self.neighbour.mac, tags));
        self.announcements = frames.filter(|_| is_network).collect();
    }
}

/// What has been found out about the way through the device.
#[derive(Default)]
struct Paths {
    /// The streams that it was found for, and whether each goes in reverse.
    streams: Vec<(Headers, bool)>,
    gateways: HashMap<Hop, MacAddr>,
    /// The device's own addresses.
    skipped: BTreeSet<IpAddr>,
    /// By stream.
    arrivals: Vec<Arrivals>,
    /// By stream and direction, the packets sent for this that no report has yet counted.
    warm_ups: Vec<[u64; 2]>,
    last_used: Option<Instant>,
}

/// What one run of the workers has beside their queues.
#[derive(Default)]
struct Run {
    /// The frames to receive.
    quota: Option<u64>,
    watch: Option<Watch>,
    /// For a run whose end no worker announces.
    longest_tick: Option<Duration>,
}

#[derive(Clone, Debug)]
struct Settings {
    idle: Idle,
    link_speed: Option<BitRate>,
    wait: Duration,
    /// What the measuring port answers for, beyond a stream's destinations.
    addresses: Vec<Addresses>,
    paced_class: Option<usize>,
    interval: Option<Duration>,
}

/// Sends [`Stream`](crate::Stream)s on one port, and measures them on another or the same.
///
/// It has threads only within a call, and gets them from that call's [`Supervisor`].
pub struct Tester {
    // Queues are dropped before their ports.
    workers: Vec<Worker>,
    /// The sending port comes first.
    ends: Vec<End>,
    pool: Pool,
    settings: Settings,
    next_id: u16,
    paths: Paths,
    announced: Option<Instant>,
    /// Whether the links have been waited for.
    is_connected: bool,
    /// Whether the supervisor has said stop since the last report.
    is_interrupted: bool,
    /// Whether a worker's queues went with a thread that crashed or never started.
    is_broken: bool,
    /// The spec of a port whose link went down while the workers last ran.
    fallen_link: Option<String>,
    partial_report: Option<Report>,
}

impl fmt::Debug for Tester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tester").field("ports", &self.ports()).finish_non_exhaustive()
    }
}

impl Tester {
    /// The speed that was set, or else that of the first port's link.
    pub fn link_speed(&self) -> Option<BitRate> {
        self.settings.link_speed.or_else(|| self.ends[0].port.link().ok()?.speed)
    }

    /// The clock of arrival times: the measuring port's, or `software`.
    pub fn clock(&self) -> &'static str {
        self.measured().and_then(|port| port.info().clock).unwrap_or("software")
    }

    /// What the last run had found when it failed, if it had begun.
    pub fn take_partial_report(&mut self) -> Option<Report> {
        self.partial_report.take()
    }

    fn ports(&self) -> Vec<&Port> {
        self.ends.iter().map(|end| &*end.port).collect()
    }

    fn measured(&self) -> Option<&Port> {
        self.ends.last().filter(|end| end.measures).map(|end| &*end.port)
    }

    /// The ports that packets leave by and arrive on, which may be the same.
    fn ends_of(&self, direction: Direction) -> (usize, usize) {
        let last = self.ends.len() - 1;
        if direction == Direction::Forward { (0, last) } else { (last, 0) }
    }

    fn inputs(&mut self) -> impl Iterator<Item = &mut Input> {
        self.workers.iter_mut().flat_map(|worker| &mut worker.inputs)
    }

    fn outputs(&mut self) -> impl Iterator<Item = &mut Output> {
        self.workers.iter_mut().flat_map(|worker| &mut worker.outputs)
    }

    fn start_checking(&mut self, end: usize, mut checker: impl FnMut() -> Checker) {
        let measured = self.inputs().filter(|input| input.is_measured && input.end == end);
        measured.for_each(|input| input.checker = Some(checker()));
    }

    fn take_checkers(&mut self, end: usize) -> Vec<Checker> {
        let own = self.inputs().filter(|input| input.end == end);
        own.filter_map(|input| input.checker.take()).map(Checker::finish).collect()
    }

    fn announce_if_due(&mut self) {
        if self.announced.is_none_or(|last| last.elapsed() >= ANNOUNCE_EVERY) {
            self.announced = Some(Instant::now());
            for End { neighbour, announcements, .. } in &self.ends {
                announcements.iter().for_each(|it| _ = neighbour.outbox.try_send(it.clone()));
            }
        }
    }

    /// What spoiled the last run. A stop does only if the run `has_end` other than a stop.
    fn take_flaw(&mut self, has_end: bool) -> Option<Flaw> {
        let interrupted = mem::take(&mut self.is_interrupted) && has_end;
        interrupted.then_some(Flaw::Interrupted).or(self.fallen_link.take().map(Flaw::LinkWentDown))
    }

    /// Keeps the report of a run that failed.
    fn conclude(&mut self, report: Report, outcome: Result<()>) -> Result<Report> {
        self.partial_report = outcome.is_err().then(|| report.clone());
        outcome.map(|()| report)
    }

    fn shared(&mut self, quota: Option<u64>) -> Shared {
        Shared {
            clock: Clock::new(),
            idle: self.settings.idle,
            main: thread::current(),
            unready: self.workers.len().into(),
            start: 0.into(),
            senders: self.outputs().filter(|output| output.sender.is_some()).count().into(),
            inputs: self.inputs().filter(|input| input.is_measured).count().into(),
            taken: 0.into(),
            received: 0.into(),
            quota: quota.map(|packets| Quota::new(packets, self.workers.len())),
            stop_sending: self.is_interrupted.into(),
            stop: false.into(),
        }
    }

    /// Runs the workers while `goes_on`. A stop ends the sending, and a run that has none.
    fn run_workers(
        &mut self,
        supervisor: &mut dyn Supervisor,
        Run { quota, mut watch, longest_tick }: Run,
        mut goes_on: impl FnMut(&Shared) -> bool,
    ) -> Result<()> {
        if self.is_broken {
            return Err(Error::failed("a worker was lost").with_remedy("open the ports again"));
        }
        let (shared, workers) = (Arc::new(self.shared(quota)), self.workers.len());
        let sends = shared.senders.load(Relaxed) > 0;
        // What the links did before the run is of no account.
        links::fallen(supervisor, &self.ports());
        let (mut threads, mut outcome) = (Vec::new(), Ok(()));
        // No worker touches its queues, and so empties a file, unless all of them could start.
        let gate = Arc::new(OnceLock::new());
        for (number, mut worker) in mem::take(&mut self.workers).into_iter().enumerate() {
            for input in &mut worker.inputs {
                input.neighbour = self.ends[input.end].neighbour.clone();
            }
            let (gate, pool, shared) = (gate.clone(), self.pool.clone(), shared.clone());
            let thread = Thread::spawn(supervisor, number, &self.pool, move || {
                let outcome = if *gate.wait() { worker.run(&pool, &shared) } else { Ok(()) };
                (worker, outcome)
            });
            outcome = outcome.and(thread.map(|thread| threads.push(thread)));
        }
        gate.get_or_init(|| outcome.is_ok());
        let elapsed = || match shared.start.load(Acquire) {
            0 => 0,
            start => shared.clock.now().saturating_sub(start),
        };
        while outcome.is_ok() && !threads.iter().any(Thread::is_finished) && goes_on(&shared) {
            self.announce_if_due();
            if let Some(watch) = watch.as_mut().filter(|it| it.left(elapsed()).is_zero()) {
                supervisor.interval(&watch.close(elapsed()));
            }
            let left = watch.as_ref().map(|watch| watch.left(elapsed())).or(longest_tick);
            if !supervisor.tick_within(left.unwrap_or(Duration::MAX)) {
                self.is_interrupted = true;
                shared.stop_sending.store(true, Relaxed);
                if !sends {
                    break;
                }
            }
        }
        shared.stop.store(true, Relaxed);
        for thread in threads {
            outcome = outcome.and(thread.join().and_then(|(worker, outcome)| {
                self.workers.push(worker);
                outcome
            }));
        }
        watch.iter_mut().for_each(|watch| supervisor.interval(&watch.close(elapsed())));
        self.is_broken = self.workers.len() < workers;
        self.fallen_link = links::fallen(supervisor, &self.ports());
        outcome
    }
}
