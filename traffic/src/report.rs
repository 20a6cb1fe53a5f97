//! What was sent and what arrived. Serialised names are public for good.

use serde::{Serialize, Serializer};

use crate::checker::Tally;
use crate::clock::seconds;
use crate::latency::Percentiles;
use crate::limit::{Flaw, Limit, TOLERANCE};
use crate::rate::{Pace, Rate, per_second};
use crate::schedule::Load;
use crate::sender::Sent;
use crate::stream::Direction;

/// What a run found. Bit rates are those on the wire.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// All zero if the tester only listened.
    pub sent: SendReport,
    /// `None` if the tester measures on no port.
    pub received: Option<ReceiveReport>,
    /// Each stream in each direction that it goes. Empty if the tester only listened.
    pub streams: Vec<StreamReport>,
    /// The sum of those for each direction, named `total`.
    pub directions: Vec<StreamReport>,
    /// Why the figures may not be those of the run that was meant.
    pub flaw: Option<Flaw>,
    pub(crate) basis: Basis,
}

/// What became of one stream in one direction.
///
/// Of several streams, each counts as sent what the port took. The frames that a port dropped or
/// that arrived corrupt are then only among its lost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamReport {
    /// The stream's.
    pub name: String,
    /// Which way.
    pub direction: Direction,
    /// What was sent.
    pub sent: SendReport,
    /// `None` if the tester measures on no port.
    pub received: Option<ReceiveReport>,
    /// Packets that were sent before the test, and are in no other count.
    pub warm_up: u64,
}

/// A [`StreamReport`] as JSON has it.
#[derive(Serialize)]
struct Figures<'a> {
    name: &'a str,
    direction: Direction,
    sent: u64,
    received: Option<u64>,
    lost: Option<u64>,
    reordered: Option<u64>,
    duplicates: Option<u64>,
    warm_up: u64,
    flows: u64,
    seconds: f64,
    sent_packets_per_second: f64,
    sent_bits_per_second: f64,
    received_packets_per_second: Option<f64>,
    received_bits_per_second: Option<f64>,
    latency_ns: Option<Percentiles>,
    jitter_ns: Option<Percentiles>,
    limited_by: Option<Limit>,
}

impl Serialize for StreamReport {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (sent, received) = (&self.sent, self.received.as_ref());
        let figures = Figures {
            name: &self.name,
            direction: self.direction,
            sent: sent.packets,
            received: received.map(|it| it.packets),
            lost: received.map(|it| it.lost),
            reordered: received.map(|it| it.reordered),
            duplicates: received.map(|it| it.duplicates),
            warm_up: self.warm_up,
            flows: sent.flows,
            seconds: sent.seconds,
            sent_packets_per_second: sent.packets_per_second,
            sent_bits_per_second: sent.bits_per_second,
            received_packets_per_second: received.map(|it| it.packets_per_second),
            received_bits_per_second: received.map(|it| it.bits_per_second),
            latency_ns: received.and_then(|it| it.latency_ns),
            jitter_ns: received.and_then(|it| it.jitter_ns),
            limited_by: sent.limited_by,
        };
        figures.serialize(out)
    }
}

/// How a receiver knows what to expect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Sent,
    /// The user gave the number.
    Count,
    /// From the sequence numbers that it saw.
    Gaps,
}

/// What the sending port did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SendReport {
    /// Confirmed by the port.
    pub packets: u64,
    /// Taken by the port, and then dropped or never confirmed.
    pub unsent: u64,
    /// The flows that packets were sent in.
    pub flows: u64,
    /// From the first packet to the end of the last one's turn.
    pub seconds: f64,
    /// Of those confirmed.
    pub packets_per_second: f64,
    /// Likewise.
    pub bits_per_second: f64,
    /// The most that a packet was behind its time.
    pub max_lateness_ns: u64,
    /// Sent in bursts that were a millisecond or more behind.
    pub delayed: u64,
    /// What held the rate down, if it was flat out or fell short.
    pub limited_by: Option<Limit>,
    /// Due in a paced run that fell short of its rate, and never taken by the port.
    #[serde(skip)]
    pub withheld: u64,
    /// The rate that was asked for, with a share turned into bits.
    #[serde(skip)]
    pub asked: Rate,
    /// Seconds into the run.
    #[serde(skip)]
    start: f64,
}

impl SendReport {
    pub(crate) fn new(queues: &[Sent], confirmed: u64, load: &Load, flows: u64) -> Self {
        let taken: u64 = queues.iter().map(|queue| queue.packets).sum();
        // A paced run lasts until its last packet's turn is over.
        let next_turn = queues.iter().map(|queue| queue.next_turn).min();
        let nanos = queues.iter().map(|queue| queue.nanos).chain(next_turn).max().unwrap_or(0);
        let bits: f64 = queues.iter().map(|queue| queue.wire_bits).sum();
        let mut report = Self {
            packets: taken,
            unsent: 0,
            flows: flows.min(taken),
            seconds: seconds(nanos),
            packets_per_second: per_second(taken as f64, seconds(nanos)),
            bits_per_second: per_second(bits, seconds(nanos)),
            max_lateness_ns: queues.iter().map(|queue| queue.worst_lag).max().unwrap_or(0),
            delayed: queues.iter().map(|queue| queue.delayed).sum(),
            limited_by: None,
            withheld: 0,
            asked: load.mean_pace(nanos).map_or(Rate::Max, Pace::rate),
            start: seconds(load.start),
        }
        .confirmed(confirmed);
        let blocked = queues.iter().map(|queue| queue.blocked).max().unwrap_or(0);
        let tried = nanos > 0 && taken + blocked > 0;
        let short = tried && report.reached().is_none_or(|share| share < 1.0 - TOLERANCE);
        if short {
            report.withheld = queues.iter().map(|queue| queue.withheld).sum();
        }
        report.limited_by = report.limited_by.or(short.then_some(Limit::of_sender(blocked, nanos)));
        report
    }

    /// Of streams that may overlap, with the rates over the time from the first to the last.
    pub(crate) fn sum<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Self {
        if let (Some(only), None) = (parts.clone().next(), parts.clone().nth(1)) {
            return only.clone();
        }
        let count = |of: fn(&Self) -> u64| parts.clone().map(of).fold(0, u64::saturating_add);
        let start = parts.clone().map(|it| it.start).reduce(f64::min).unwrap_or(0.0);
        let seconds = parts.clone().map(|it| it.start + it.seconds).fold(start, f64::max) - start;
        let bits = parts.clone().map(|it| it.bits_per_second * it.seconds).sum();
        let due = parts
            .clone()
            .filter(|it| it.packets > 0)
            .map(|it| Some(it.packets as f64 / it.reached()?));
        let due = due.sum::<Option<f64>>().filter(|&due| due > 0.0);
        Self {
            packets: count(|it| it.packets),
            unsent: count(|it| it.unsent),
            flows: count(|it| it.flows),
            seconds,
            packets_per_second: per_second(count(|it| it.packets) as f64, seconds),
            bits_per_second: per_second(bits, seconds),
            max_lateness_ns: parts.clone().map(|it| it.max_lateness_ns).max().unwrap_or(0),
            delayed: count(|it| it.delayed),
            limited_by: parts.clone().find_map(|it| it.limited_by),
            withheld: count(|it| it.withheld),
            asked: due.map_or(Rate::Max, |due| Rate::Packets(per_second(due, seconds))),
            start,
        }
    }

    /// Less those that the port took and did not confirm.
    pub(crate) fn confirmed(mut self, confirmed: u64) -> Self {
        if confirmed < self.packets {
            let share = confirmed as f64 / self.packets as f64;
            (self.packets, self.unsent) = (confirmed, self.unsent + self.packets - confirmed);
            self.packets_per_second *= share;
            self.bits_per_second *= share;
            self.limited_by = Some(Limit::Port);
        }
        self
    }

    /// For a run that was flat out, but for the card's keeping it to `asked`.
    pub(crate) fn compare_with(&mut self, asked: Option<Pace>) {
        self.asked = asked.map_or(Rate::Max, Pace::rate);
        if self.unsent == 0 && self.reached().is_some_and(|reached| reached >= 1.0 - TOLERANCE) {
            self.limited_by = None;
        }
    }

    /// The share of the rate that was asked for, if one was.
    pub fn reached(&self) -> Option<f64> {
        match self.asked {
            Rate::Packets(rate) => Some(self.packets_per_second / rate),
            Rate::Bits(rate) => Some(self.bits_per_second / rate),
            _ => None,
        }
    }
}

/// What the measuring port got.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ReceiveReport {
    /// Intact, and each counted once.
    pub packets: u64,
    /// Those sent, or those that a listener knows of.
    pub expected: u64,
    /// Expected, and not received intact.
    pub lost: u64,
    /// Dropped by the receiving port itself.
    pub missed: u64,
    /// Received after one that was sent later by the same queue.
    pub reordered: u64,
    /// Received again.
    pub duplicates: u64,
    /// Too far behind to be told from duplicates. They count as lost.
    pub late: u64,
    /// Test frames with a wrong checksum or payload.
    pub corrupt: u64,
    /// Frames that were not of this test, nor ARP or neighbour discovery.
    pub foreign: u64,
    /// The send queues that packets came from, each with numbers of its own.
    pub streams: usize,
    /// Of those intact.
    pub packets_per_second: f64,
    /// Likewise.
    pub bits_per_second: f64,
    /// The clock of arrival times.
    pub clock: &'static str,
    /// Received before they were sent, by the clocks.
    pub untimed: u64,
    /// From sending to arrival.
    pub latency_ns: Option<Percentiles>,
    /// The change in latency from each packet to the next.
    pub jitter_ns: Option<Percentiles>,
    #[serde(skip)]
    wire_bits: u64,
}

impl ReceiveReport {
    /// With the rates from the first arrival to the last.
    pub(crate) fn new(tally: &Tally, expected: u64, missed: u64, clock: &'static str) -> Self {
        let report = Self {
            packets: tally.received,
            expected,
            lost: expected.saturating_sub(tally.received),
            missed,
            reordered: tally.reordered,
            duplicates: tally.duplicates,
            late: tally.late,
            corrupt: tally.corrupt,
            foreign: tally.foreign,
            streams: tally.spans.len(),
            clock,
            untimed: tally.untimed,
            latency_ns: tally.latency.percentiles(),
            jitter_ns: tally.jitter.percentiles(),
            wire_bits: tally.wire_bits,
            ..Self::default()
        };
        // That period is one gap short of the time that the packets took.
        let period = tally.period.map_or(0.0, |(first, last)| seconds(last - first));
        report.over(period * tally.received as f64 / (tally.received.max(2) - 1) as f64)
    }

    /// With the rates over this time instead.
    pub(crate) fn over(mut self, seconds: f64) -> Self {
        self.packets_per_second = per_second(self.packets as f64, seconds);
        self.bits_per_second = per_second(self.wire_bits as f64, seconds);
        self
    }

    /// The share that was lost, from 0 to 1.
    pub fn loss(&self) -> f64 {
        self.lost as f64 / self.expected.max(1) as f64
    }
}
