//! Judges the frames that one receive queue gets.

use std::collections::BTreeMap;

use crate::latency::Times;
use crate::meter::Meters;
use crate::rate::wire_bits;
use crate::recognise::{Verdict, inspect};
use crate::signature::Signature;
use crate::window::{Arrival, Window};

/// Each can take 256 KiB. For a listener, packets of any further id count as foreign.
const MOST_UNKNOWN_IDS: usize = 4096;

/// The ids in the signatures of a run. They are consecutive, and may wrap. Each stream has one for
/// each send queue.
#[derive(Clone, Copy, Debug)]
pub struct Ids {
    pub first: u16,
    pub per_stream: usize,
}

impl Ids {
    /// Every id, as if of one stream.
    pub const ALL: Self = Self { first: 0, per_stream: 1 << 16 };

    pub fn of(self, stream: usize, queue: usize) -> u16 {
        self.first.wrapping_add((stream * self.per_stream + queue) as u16)
    }
}

/// What arrived of one stream or of several, on one queue or on all.
#[derive(Clone, Default)]
pub struct Tally {
    /// Intact, and not a duplicate.
    pub received: u64,
    pub wire_bits: u64,
    pub reordered: u64,
    pub duplicates: u64,
    pub late: u64,
    pub corrupt: u64,
    pub foreign: u64,
    /// Received before they were sent, by the clocks.
    pub untimed: u64,
    pub latency: Times,
    pub jitter: Times,
    /// The times of the first and the last arrival.
    pub period: Option<(u64, u64)>,
    /// The lowest and the highest number of each stream.
    pub spans: BTreeMap<u16, (u64, u64)>,
}

fn cover(one: (u64, u64), other: (u64, u64)) -> (u64, u64) {
    (one.0.min(other.0), one.1.max(other.1))
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.received += other.received;
        self.wire_bits += other.wire_bits;
        self.reordered += other.reordered;
        self.duplicates += other.duplicates;
        self.late += other.late;
        self.corrupt += other.corrupt;
        self.foreign += other.foreign;
        self.untimed += other.untimed;
        self.latency.add(&other.latency);
        self.jitter.add(&other.jitter);
        self.period = self.period.into_iter().chain(other.period).reduce(cover);
        for (&stream, &span) in &other.spans {
            self.spans.entry(stream).and_modify(|it| *it = cover(*it, span)).or_insert(span);
        }
    }

    /// Of several, of which there may be none.
    pub fn sum(parts: impl IntoIterator<Item = Self>) -> Self {
        let add = |mut sum: Self, part: Self| {
            sum.add(&part);
            sum
        };
        parts.into_iter().reduce(add).unwrap_or_default()
    }

    /// How many packets were sent from each stream's first that arrived to its last.
    pub fn spanned(&self) -> u64 {
        self.spans.values().map(|(lowest, highest)| highest - lowest + 1).sum()
    }
}

/// The packets with one id.
struct Sequence {
    stream: usize,
    window: Window,
    last_latency: Option<u64>,
}

/// A test frame that was kept.
pub struct Sample {
    pub stream: usize,
    pub queue: usize,
    pub sequence: u32,
    pub frame: Vec<u8>,
}

pub struct Checker {
    ids: Ids,
    /// By id, from the first.
    sequences: Vec<Option<Box<Sequence>>>,
    begun: usize,
    /// By stream; `None` for those that are not meant for this port.
    pub tallies: Vec<Option<Tally>>,
    pub received: u64,
    pub corrupt: u64,
    pub foreign: u64,
    pub meters: Option<Meters>,
    /// Only before a test, since this allocates.
    pub samples: Option<Vec<Sample>>,
}

impl Checker {
    /// `wanted` says of each stream whether it should arrive here.
    pub fn new(ids: Ids, wanted: &[bool]) -> Self {
        Self {
            ids,
            sequences: (0..wanted.len() * ids.per_stream).map(|_| None).collect(),
            begun: 0,
            tallies: wanted.iter().map(|wanted| wanted.then(Tally::default)).collect(),
            received: 0,
            corrupt: 0,
            foreign: 0,
            meters: None,
            samples: None,
        }
    }

    /// Counts a test frame. Returns false, having counted nothing, for any other.
    #[inline]
    pub fn check(&mut self, frame: &[u8], arrival: u64) -> bool {
        match inspect(frame) {
            Some(Verdict::Intact(signature)) => self.record(signature, frame, arrival).is_some(),
            Some(Verdict::Corrupt) => {
                self.corrupt += 1;
                true
            }
            None => false,
        }
    }

    /// The one allocation while packets flow, made once for each id.
    #[cold]
    fn begin(&mut self, place: usize, first: u32) {
        let stream = place / self.ids.per_stream;
        let is_listening = self.ids.per_stream == Ids::ALL.per_stream;
        if self.tallies[stream].is_some() && !(is_listening && self.begun == MOST_UNKNOWN_IDS) {
            let sequence = Sequence { stream, window: Window::new(first), last_latency: None };
            (self.sequences[place], self.begun) = (Some(Box::new(sequence)), self.begun + 1);
        }
    }

    /// `None` if it is not of a stream that is wanted.
    #[inline]
    fn record(&mut self, signature: Signature, frame: &[u8], arrival: u64) -> Option<()> {
        let place = usize::from(signature.stream.wrapping_sub(self.ids.first));
        if self.sequences.get(place)?.is_none() {
            self.begin(place, signature.sequence);
        }
        let own = self.sequences[place].as_mut()?;
        let tally = self.tallies[own.stream].as_mut()?;
        match own.window.record(signature.sequence) {
            Arrival::InOrder => {}
            Arrival::Reordered => tally.reordered += 1,
            Arrival::Duplicate => {
                tally.duplicates += 1;
                return Some(());
            }
            Arrival::Late => {
                tally.late += 1;
                return Some(());
            }
        }
        let (bits, latency, moment) =
            (wire_bits(frame.len()), signature.age(arrival), (arrival, arrival));
        (self.received, tally.received) = (self.received + 1, tally.received + 1);
        tally.wire_bits += bits;
        tally.period = Some(tally.period.map_or(moment, |period| cover(period, moment)));
        self.meters.iter().for_each(|meters| meters[own.stream].count(bits, latency));
        if let Some(samples) = &mut self.samples {
            let (stream, queue) = (own.stream, place % self.ids.per_stream);
            samples.push(Sample {
                stream,
                queue,
                sequence: signature.sequence,
                frame: frame.into(),
            });
        }
        let Some(latency) = latency else {
            tally.untimed += 1;
            return Some(());
        };
        tally.latency.record(latency);
        if let Some(last) = own.last_latency.replace(latency) {
            tally.jitter.record(latency.abs_diff(last));
        }
        Some(())
    }

    /// Gives each tally its spans.
    pub fn finish(mut self) -> Self {
        for (place, own) in self.sequences.drain(..).enumerate() {
            let Some(own) = own else { continue };
            let span = (own.window.lowest, own.window.highest);
            self.tallies[own.stream]
                .iter_mut()
                .for_each(|it| _ = it.spans.insert(place as u16, span));
        }
        self
    }
}
