//! Each stream's counts while a run goes on, and what they came to in each interval.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;

use crate::clock::{saturating_nanos, seconds};
use crate::rate::per_second;
use crate::stream::Direction;

/// One queue's counts of one stream. Only its worker adds to them.
#[derive(Default)]
pub struct Meter {
    pub packets: AtomicU64,
    pub wire_bits: AtomicU64,
    pub timed: AtomicU64,
    /// The sum, which may wrap.
    pub latency: AtomicU64,
    /// Since the reader last cleared it.
    pub worst_latency: AtomicU64,
}

/// One queue's, by stream.
pub type Meters = Arc<[Meter]>;

#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Meter {
    #[inline]
    pub fn count(&self, wire_bits: u64, latency: Option<u64>) {
        add(&self.packets, 1);
        add(&self.wire_bits, wire_bits);
        let Some(latency) = latency else { return };
        add(&self.timed, 1);
        add(&self.latency, latency);
        if latency > self.worst_latency.load(Relaxed) {
            self.worst_latency.store(latency, Relaxed);
        }
    }
}

/// A stretch of a run. Packets in flight at its end are received in a later one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Interval {
    /// From the start of the run.
    pub start_seconds: f64,
    /// Its length.
    pub seconds: f64,
    /// In the order of [`Report::streams`](crate::Report::streams).
    pub streams: Vec<StreamInterval>,
}

/// What one stream did in one direction during an [`Interval`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StreamInterval {
    /// The stream's.
    pub name: String,
    /// Which way.
    pub direction: Direction,
    /// Packets that the port took.
    pub sent: u64,
    /// Packets that arrived intact; `None` if nothing is measured.
    pub received: Option<u64>,
    /// On the wire, by the stream's mean size.
    pub sent_bits_per_second: f64,
    /// On the wire.
    pub received_bits_per_second: Option<f64>,
    /// Of those that arrived.
    pub latency_mean_ns: Option<u64>,
    /// Likewise.
    pub latency_max_ns: Option<u64>,
}

pub struct Watched {
    pub name: String,
    pub direction: Direction,
    pub mean_wire_bits: f64,
    /// Sent, and then the sums of the receivers' meters, at the last reading.
    pub totals: [u64; 5],
}

/// The calling thread's side.
pub struct Watch {
    period: u64,
    /// When the interval began, in nanoseconds of the run.
    began: u64,
    streams: Vec<Watched>,
    senders: Vec<Meters>,
    receivers: Vec<Meters>,
}

impl Watch {
    pub fn new(period: Duration, streams: Vec<Watched>) -> Self {
        let period = saturating_nanos(period).max(1);
        Self { period, began: 0, streams, senders: Vec::new(), receivers: Vec::new() }
    }

    /// For one more queue.
    pub fn meters(&mut self, receives: bool) -> Meters {
        let meters: Meters = self.streams.iter().map(|_| Meter::default()).collect();
        if receives { &mut self.receivers } else { &mut self.senders }.push(meters.clone());
        meters
    }

    /// How long the interval has yet to run.
    pub fn left(&self, elapsed: u64) -> Duration {
        Duration::from_nanos(((self.began / self.period + 1) * self.period).saturating_sub(elapsed))
    }

    pub fn close(&mut self, elapsed: u64) -> Interval {
        let began = std::mem::replace(&mut self.began, elapsed);
        let (length, measures) =
            (seconds(elapsed.saturating_sub(began)), !self.receivers.is_empty());
        let read = |(number, stream): (usize, &mut Watched)| {
            let sum = |queues: &[Meters], counter: fn(&Meter) -> &AtomicU64| {
                queues
                    .iter()
                    .map(|it| counter(&it[number]).load(Relaxed))
                    .fold(0, u64::wrapping_add)
            };
            let totals = [
                sum(&self.senders, |it| &it.packets),
                sum(&self.receivers, |it| &it.packets),
                sum(&self.receivers, |it| &it.wire_bits),
                sum(&self.receivers, |it| &it.timed),
                sum(&self.receivers, |it| &it.latency),
            ];
            let before = std::mem::replace(&mut stream.totals, totals);
            let [sent, received, bits, timed, latency] =
                std::array::from_fn(|at| totals[at].wrapping_sub(before[at]));
            let worst = self.receivers.iter().map(|it| it[number].worst_latency.swap(0, Relaxed));
            StreamInterval {
                name: stream.name.clone(),
                direction: stream.direction,
                sent,
                received: measures.then_some(received),
                sent_bits_per_second: per_second(sent as f64 * stream.mean_wire_bits, length),
                received_bits_per_second: measures.then(|| per_second(bits as f64, length)),
                latency_mean_ns: latency.checked_div(timed),
                latency_max_ns: worst.max().filter(|_| timed > 0),
            }
        };
        let streams = self.streams.iter_mut().enumerate().map(read).collect();
        Interval { start_seconds: seconds(began), seconds: length, streams }
    }
}
