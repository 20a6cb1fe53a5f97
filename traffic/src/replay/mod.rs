//! Sending a file's packets. They go `source` -> `player`, at `timeline`'s times.

pub mod fcs;
mod player;
pub mod report;
pub mod rewrite;
mod sides;
pub mod source;
mod timeline;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ringport::{Event, Features, Pool, Port, PortBuilder, TxQueue};

use self::fcs::{Fcs, Stripper};
use self::player::{Edits, Limits, Player, READ_AHEAD};
use self::report::ReplayReport;
use self::rewrite::Rewrite;
use self::sides::Sides;
use self::source::Source;
use self::timeline::Timing;
use crate::clock::{Clock, Idle, saturating_nanos};
use crate::error::{Error, Result};
use crate::limit::Flaw;
use crate::rate::Rate;
use crate::ring::BURST;
use crate::supervisor::{Notice, Supervisor};
use crate::values::Addresses;
use crate::{links, threads};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_ROUNDS: usize = 5;

/// Sends a capture file's packets on one worker, by default once and with the file's timing.
///
/// ```
/// use ringport::{Pool, Port};
/// use ringport_traffic::{Replay, Unpinned};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # std::env::set_current_dir(&folder).unwrap();
/// # let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1, 0, 0, 60, 60].into_iter();
/// # let file = Vec::from_iter(header.chain([0; 15]).flat_map(u32::to_le_bytes));
/// # std::fs::write("one.pcap", file).unwrap();
/// let pool = Pool::builder(8192).build()?;
/// let replay = Replay::open(&pool, Port::builder("pcap:in=one.pcap"))?.speed(2.0).loops(3);
/// let (port, mut queues) = Port::builder("null:").open(&pool)?;
/// let report = replay.run(&port, queues.tx.remove(0), &mut Unpinned)?;
/// assert!(report.packets == 3 && report.error.is_none());
/// # Ok::<(), ringport_traffic::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Replay {
    source: Source,
    speed: f64,
    rate: Option<Rate>,
    loops: u64,
    max_gap: Option<Duration>,
    count: Option<u64>,
    duration: Option<Duration>,
    idle: Idle,
    fcs: Fcs,
    rewrite: Rewrite,
    clients: Vec<Addresses>,
}

impl Replay {
    /// The buffers to allow for it in the pool, beside those of the rings and a thread's cache.
    pub const BUFFERS: usize = 4 * (BURST + READ_AHEAD);

    /// Opens `file`, a port such as `pcap:in=a.pcap`, on the pool of the port that will send.
    pub fn open(pool: &Pool, file: PortBuilder) -> Result<Self> {
        Ok(Self {
            source: Source::open(file.require(Features::RX_TIMESTAMP), pool)?,
            speed: 1.0,
            rate: None,
            loops: 1,
            max_gap: None,
            count: None,
            duration: None,
            idle: Idle::default(),
            fcs: Fcs::default(),
            rewrite: Rewrite::new(),
            clients: Vec::new(),
        })
    }

    /// Plays the file's timing so many times faster. [`f64::INFINITY`] is flat out.
    pub fn speed(self, factor: f64) -> Self {
        Self { speed: factor, ..self }
    }

    /// Sends at a fixed rate, in place of the file's timing.
    pub fn rate(self, rate: impl Into<Option<Rate>>) -> Self {
        Self { rate: rate.into(), ..self }
    }

    /// Plays the file this many times; 0 is for ever. One over 16 MiB is opened again each time.
    pub fn loops(self, loops: u64) -> Self {
        Self { loops, ..self }
    }

    /// Shortens any longer gap in the file to this.
    pub fn max_gap(self, gap: impl Into<Option<Duration>>) -> Self {
        Self { max_gap: gap.into(), ..self }
    }

    /// Ends after exactly this many packets.
    pub fn count(self, packets: impl Into<Option<u64>>) -> Self {
        Self { count: packets.into(), ..self }
    }

    /// Ends after sending for this long.
    pub fn duration(self, duration: impl Into<Option<Duration>>) -> Self {
        Self { duration: duration.into(), ..self }
    }

    /// What the worker does between packets.
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle, ..self }
    }

    /// What to do about an FCS that the file does not declare.
    pub fn fcs(self, fcs: Fcs) -> Self {
        Self { fcs, ..self }
    }

    /// Changes each frame.
    pub fn rewrite(self, rewrite: Rewrite) -> Self {
        Self { rewrite, ..self }
    }

    /// The hosts, as the file has them, whose packets leave by the first port of a
    /// [split](Self::run_split). By default a client is a host that speaks first, or to a server.
    pub fn clients(self, clients: impl IntoIterator<Item = Addresses>) -> Self {
        Self { clients: clients.into_iter().collect(), ..self }
    }

    /// Has the worker pass on the file's events, such as a cut-off end, after the first loop.
    pub fn on_event(mut self, on_event: impl FnMut(Event) + Send + 'static) -> Self {
        self.source.on_event = Some(Box::new(on_event));
        self
    }

    /// Waits for the link of `port`, sends on its queue `tx`, and drops that. Frames over the MTU
    /// are skipped, never cut. A failure once sending has begun is in [`ReplayReport::error`].
    pub fn run(
        self,
        port: &Port,
        tx: TxQueue,
        supervisor: &mut dyn Supervisor,
    ) -> Result<ReplayReport> {
        self.run_on(&[port], vec![tx], supervisor)
    }

    /// The same over two ports: the [clients'](Self::clients) packets leave by the first, and all
    /// others by the second.
    pub fn run_split(
        self,
        ports: [&Port; 2],
        queues: [TxQueue; 2],
        supervisor: &mut dyn Supervisor,
    ) -> Result<ReplayReport> {
        self.run_on(&ports, queues.into(), supervisor)
    }

    fn run_on(
        self,
        ports: &[&Port],
        mut queues: Vec<TxQueue>,
        supervisor: &mut dyn Supervisor,
    ) -> Result<ReplayReport> {
        let is_up = links::await_up(supervisor, ports)?;
        links::fallen(supervisor, ports);
        let count = if is_up { self.count.unwrap_or(u64::MAX) } else { 0 };
        let mtus = [ports[0], ports[ports.len() - 1]].map(|port| port.info().mtu);
        let limits = Limits { mtus, loops: self.loops, count };
        let (timing, pool) = (self.timing(ports[0])?, self.source.pool.clone());
        let edits = Edits {
            fcs: Stripper::new(self.fcs),
            sides: (ports.len() > 1).then(|| Sides::new(self.clients)),
            rewrite: Some(self.rewrite).filter(|rewrite| *rewrite != Rewrite::new()),
        };
        let max_gap = self.max_gap.map(saturating_nanos);
        let mut player = Player::new(self.source, timing, max_gap, limits, edits);
        let (idle, duration) = (self.idle, self.duration.map_or(u64::MAX, saturating_nanos));
        supervisor.notify(Notice::Sending(self.duration));
        let mut report = threads::run_one(supervisor, &pool, move |stop| {
            let sent =
                |all: &[TxQueue]| all.iter().map(|tx| tx.stats().totals.packets).sum::<u64>();
            let before = sent(&queues);
            let (ran, outcome) = play(&mut player, &mut queues, idle, duration, stop);
            player.abandon();
            ReplayReport::new(&player, ran, sent(&queues) - before, outcome.err())
        })?;
        let fallen = links::fallen(supervisor, ports).filter(|_| is_up);
        report.error = report.error.or(fallen.map(|spec| Flaw::LinkWentDown(spec).into()));
        Ok(report)
    }

    fn timing(&self, port: &Port) -> Result<Timing> {
        match (self.rate, self.speed) {
            (Some(rate), _) => {
                let pace = rate.pace(port.link().ok().and_then(|link| link.speed))?;
                Ok(pace.map_or(Timing::FlatOut, Timing::Paced))
            }
            (None, f64::INFINITY) => Ok(Timing::FlatOut),
            (None, factor) if factor > 0.0 => Ok(Timing::Scaled(factor)),
            (None, factor) => {
                Err(Error::config(format!("{factor} is no speed"), "give a number above 0"))
            }
        }
    }
}

/// Returns the nanoseconds that it took, too.
fn play(
    player: &mut Player,
    queues: &mut [TxQueue],
    idle: Idle,
    duration: u64,
    stop: &AtomicBool,
) -> (u64, Result<()>) {
    let clock = Clock::new();
    player.read_ahead(0);
    if player.is_done() && player.damage.is_err() {
        // Using the queue would empty a file that it writes.
        return (0, player.damage.clone());
    }
    let start = clock.now();
    let ran = loop {
        let elapsed = clock.now() - start;
        if player.is_done() {
            break elapsed.max(player.end());
        } else if elapsed >= duration || stop.load(Relaxed) {
            break elapsed;
        }
        match player.step(queues, elapsed) {
            Ok(free) => free.into_iter().for_each(|free| idle.wait(free)),
            Err(error) => return (elapsed, Err(error)),
        }
    };
    (ran, queues.iter_mut().try_for_each(drain).and(player.damage.clone()))
}

/// Waits for as long as packets keep leaving, up to a limit.
fn drain(tx: &mut TxQueue) -> Result<()> {
    for _ in 0..DRAIN_ROUNDS {
        let before = tx.pending();
        if tx.drain(DRAIN_TIMEOUT)? || tx.pending() == before {
            break;
        }
    }
    Ok(())
}
