//! Copying what a port receives to a send queue, which is usually a file's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringport::{Burst, Features, Filter, Packet, Pool, PortInfo, RxQueue, TxQueue};

use crate::clock::Idle;
use crate::error::{Error, Result};
use crate::ring::{self, BURST};
use crate::selection::Selection;
use crate::supervisor::Supervisor;
use crate::threads;

/// A file is never further than this behind a quiet port.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);
/// How long the end of a run waits for a pipe's reader to take more, and how long in all.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_FRAME: usize = 262_144;

/// Copies what a port receives to a send queue, on one worker.
///
/// It ends at its count, when the receive queues have finished, or when the supervisor says so.
/// What had reached the rings by then is still written.
///
/// ```
/// use ringport::{Pool, Port};
/// use ringport_traffic::{Capture, Unpinned};
///
/// let pool = Pool::builder(8192).build()?;
/// let (port, queues) = Port::builder("null:").open(&pool)?;
/// let (_file, mut file) = Port::builder("pcap:out=/dev/null").open(&pool)?;
/// let capture = Capture::new(&pool, port.info(), queues.rx, file.tx.remove(0))?;
/// let report = capture.count(1000).run(&mut Unpinned)?;
/// assert!(report.packets == 1000 && report.error.is_none());
/// # Ok::<(), ringport_traffic::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Capture {
    pool: Pool,
    queues: Vec<RxQueue>,
    file: TxQueue,
    /// The most frames that one of the receive rings holds.
    capacity: u64,
    selection: Option<Selection>,
    /// For a frame of several buffers, which a filter needs whole.
    scratch: Vec<u8>,
    watcher: Option<Watcher>,
    idle: Idle,
    burst: Burst,
    /// How many more packets to keep.
    wanted: u64,
    report: CaptureReport,
}

/// Sees each burst that is kept, and returns whether to go on.
struct Watcher(Box<Watch>);
type Watch = dyn FnMut(&[Packet]) -> bool + Send;

impl std::fmt::Debug for Watcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Watcher")
    }
}

/// What a [`Capture`] did with the packets that it received. The ports count their own drops.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CaptureReport {
    /// Confirmed by the send queue.
    pub packets: u64,
    /// Left out by the filter.
    pub filtered: u64,
    /// Kept or left out otherwise than by tcpdump; see [`Selection::parse`].
    pub unlike_tcpdump: u64,
    /// Left out because the count was reached.
    pub over_count: u64,
    /// Not taken by the send queue when the run ended.
    pub unwritten: u64,
    /// The failure of a queue that ended the run.
    pub error: Option<Error>,
}

impl Capture {
    /// The buffers to allow for it in the pool, beside those of the rings and a thread's cache.
    pub const BUFFERS: usize = 2 * BURST;

    /// From the `queues` of `port` to `file`, all on `pool`. It refuses a port that strips tags.
    pub fn new(pool: &Pool, port: &PortInfo, queues: Vec<RxQueue>, file: TxQueue) -> Result<Self> {
        if port.features.contains(Features::RX_VLAN_STRIP) {
            let cause = "a capture would lack the tags that the port strips";
            return Err(Error::config(cause, "leave rx-vlan-strip out of the port"));
        }
        Ok(Self {
            pool: pool.clone(),
            queues,
            file,
            capacity: ring::capacity(port),
            selection: None,
            scratch: vec![0; LONGEST_FRAME],
            watcher: None,
            idle: Idle::default(),
            burst: Burst::with_capacity(BURST),
            wanted: u64::MAX,
            report: CaptureReport::default(),
        })
    }

    /// Keeps only the frames that match.
    pub fn filter(self, filter: impl Into<Option<Filter>>) -> Self {
        self.select(filter.into().map(Selection::from))
    }

    /// The same for any kind of filter, in place of that one.
    pub fn select(self, selection: impl Into<Option<Selection>>) -> Self {
        Self { selection: selection.into(), ..self }
    }

    /// Has the worker show `watch` each burst that it keeps. The capture waits for that, and ends
    /// when it returns false.
    pub fn watch(self, watch: impl FnMut(&[Packet]) -> bool + Send + 'static) -> Self {
        Self { watcher: Some(Watcher(Box::new(watch))), ..self }
    }

    /// Ends when exactly this many packets have been kept.
    pub fn count(self, packets: impl Into<Option<u64>>) -> Self {
        Self { wanted: packets.into().unwrap_or(u64::MAX), ..self }
    }

    /// What the worker does while nothing comes.
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle, ..self }
    }

    /// Captures, and drops the queues. A queue's failure is in [`CaptureReport::error`].
    pub fn run(mut self, supervisor: &mut dyn Supervisor) -> Result<CaptureReport> {
        threads::run_one(supervisor, &self.pool.clone(), move |stop| {
            let before = self.written();
            let error = self.record(stop).err();
            self.report.unwritten += self.burst.drain().count() as u64;
            CaptureReport { packets: self.written() - before, error, ..self.report.clone() }
        })
    }

    fn record(&mut self, stop: &AtomicBool) -> Result<()> {
        let wanted = self.wanted;
        let outcome = self.copy(stop);
        // A run that fails before its first packet leaves an earlier capture as it is.
        if outcome.is_err() && self.wanted == wanted {
            return outcome;
        }
        let drained = self.drain(if outcome.is_ok() { self.capacity } else { 0 });
        outcome.and(drained)
    }

    fn written(&self) -> u64 {
        self.file.stats().totals.packets
    }

    /// Fills the empty burst with what is to be kept, and returns how many frames came.
    #[inline]
    fn receive(&mut self, queue: usize) -> Result<usize> {
        if self.wanted == 0 {
            return Ok(0);
        }
        let count = self.queues[queue].recv(&mut self.burst)?;
        if let Some(selection) = &mut self.selection {
            self.burst.retain(|packet| {
                let len = packet.len() + packet.cut_off() as usize;
                if !packet.is_chained() {
                    return selection.keeps(packet.data(), len);
                }
                let copied = packet.read_at(0, &mut self.scratch);
                selection.keeps(&self.scratch[..copied], len)
            });
            self.report.unlike_tcpdump = selection.differences;
        }
        let matched = self.burst.len();
        self.burst.truncate(self.wanted.min(BURST as u64) as usize);
        self.wanted -= self.burst.len() as u64;
        self.report.filtered += (count - matched) as u64;
        self.report.over_count += (matched - self.burst.len()) as u64;
        if self
            .watcher
            .as_mut()
            .is_some_and(|watcher| !self.burst.is_empty() && !watcher.0(&self.burst))
        {
            self.wanted = 0;
        }
        Ok(count)
    }

    /// Moves a burst from each queue, and returns whether anything moved.
    fn step(&mut self) -> Result<bool> {
        let mut busy = false;
        for queue in 0..self.queues.len() {
            busy |= self.burst.is_empty() && self.receive(queue)? > 0;
            busy |= !self.burst.is_empty() && self.file.send(&mut self.burst)? > 0;
        }
        Ok(busy)
    }

    fn is_finished(&self) -> bool {
        self.burst.is_empty() && (self.wanted == 0 || self.queues.iter().all(RxQueue::is_finished))
    }

    fn copy(&mut self, stop: &AtomicBool) -> Result<()> {
        let mut flushed = Instant::now();
        while !stop.load(Relaxed) && !self.is_finished() {
            if !self.step()? {
                if flushed.elapsed() >= FLUSH_INTERVAL {
                    self.file.reclaim()?;
                    flushed = Instant::now();
                }
                self.idle.wait(0);
            }
        }
        Ok(())
    }

    /// Writes what had reached the rings, each of which holds at most `capacity` frames.
    fn drain(&mut self, capacity: u64) -> Result<()> {
        let mut timer = DrainTimer { start: Instant::now(), moved: Instant::now() };
        self.write_burst(&mut timer)?;
        for queue in 0..self.queues.len() {
            let mut left = capacity;
            while left > 0
                && let count @ 1.. = self.receive(queue)?
            {
                left = left.saturating_sub(count as u64);
                self.write_burst(&mut timer)?;
            }
        }
        while timer.goes_on(self.file.reclaim()?, self.file.pending()) {}
        Ok(())
    }

    /// Empties the burst: into the file, or else into the count of what is missing from it.
    fn write_burst(&mut self, timer: &mut DrainTimer) -> Result<()> {
        while !self.burst.is_empty() {
            let before = self.written();
            let taken = self.file.send(&mut self.burst)?;
            let written = (self.written() - before) as usize;
            if !timer.goes_on(taken + written, self.burst.len()) {
                break;
            }
        }
        self.report.unwritten += self.burst.drain().count() as u64;
        Ok(())
    }
}

/// How long the end of a run has waited for the file.
struct DrainTimer {
    start: Instant,
    moved: Instant,
}

impl DrainTimer {
    /// Whether to try again, after a try in which `moved` packets did and `left` did not.
    fn goes_on(&mut self, moved: usize, left: usize) -> bool {
        if moved > 0 {
            self.moved = Instant::now();
        }
        let goes_on = left > 0
            && self.moved.elapsed() < STALL_TIMEOUT
            && self.start.elapsed() < DRAIN_TIMEOUT;
        if goes_on && moved == 0 {
            Idle::Sleep.wait(0);
        }
        goes_on
    }
}
