//! What becomes of a run's intervals: lines of JSON, and the points of its plots.

use ringport_traffic::{Interval, StreamInterval};
use serde_json::json;

use crate::failure::Failure;
use crate::output;
use crate::report::JSON_VERSION;

/// With more streams than a plot has colours, it shows each direction's sum.
const MOST_LINES: usize = 7;
/// Beyond this, neighbouring points are merged.
const MOST_POINTS: usize = 400;

/// One line's part in a stretch of time.
#[derive(Clone, Copy, Default)]
pub struct Point {
    pub end: f64,
    pub seconds: f64,
    pub sent_bits: f64,
    pub received_bits: f64,
    /// Sent less received.
    pub missing: f64,
    pub timed: f64,
    /// The sum, in nanoseconds.
    pub latency: f64,
    pub worst_latency: f64,
}

impl Point {
    fn add(&mut self, other: &Self) {
        self.sent_bits += other.sent_bits;
        self.received_bits += other.received_bits;
        self.missing += other.missing;
        self.timed += other.timed;
        self.latency += other.latency;
        self.worst_latency = self.worst_latency.max(other.worst_latency);
    }

    fn of(stream: &StreamInterval, seconds: f64) -> Self {
        let received = stream.received.unwrap_or(0) as f64;
        Self {
            sent_bits: stream.sent_bits_per_second * seconds,
            received_bits: stream.received_bits_per_second.unwrap_or(0.0) * seconds,
            missing: stream.sent as f64 - received,
            timed: stream.latency_mean_ns.map_or(0.0, |_| received),
            latency: stream.latency_mean_ns.unwrap_or(0) as f64 * received,
            worst_latency: stream.latency_max_ns.unwrap_or(0) as f64,
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Intervals {
    pub prints: bool,
    /// Why a line could not be printed.
    pub failure: Option<Failure>,
    /// Each with its name.
    pub lines: Vec<(String, Vec<Point>)>,
    seen: usize,
    /// A point has two to the power of this many intervals.
    merges: u32,
}

impl Intervals {
    pub fn take(&mut self, interval: &Interval) {
        if self.prints && self.failure.is_none() {
            self.failure =
                output::print_json(&json!({ "version": JSON_VERSION, "interval": interval })).err();
        }
        let Interval { start_seconds, seconds, streams, .. } = interval;
        let begins_point = self.seen.trailing_zeros() >= self.merges;
        let mut counted = Vec::new();
        for stream in streams {
            let direction = stream.direction.name();
            let name = if streams.len() > MOST_LINES {
                direction.into()
            } else {
                format!("{}, {direction}", stream.name)
            };
            let line = self.lines.iter().position(|line| line.0 == name).unwrap_or_else(|| {
                self.lines.push((name, Vec::new()));
                self.lines.len() - 1
            });
            let (points, is_first) = (&mut self.lines[line].1, !counted.contains(&line));
            if is_first {
                counted.push(line);
                points.extend(begins_point.then(Point::default));
            }
            if let Some(last) = points.last_mut() {
                last.add(&Point::of(stream, *seconds));
                (last.end, last.seconds) =
                    (start_seconds + seconds, last.seconds + if is_first { *seconds } else { 0.0 });
            }
        }
        self.seen += 1;
        if self.seen == MOST_POINTS << self.merges {
            self.merges += 1;
            self.lines.iter_mut().for_each(|(_, points)| {
                *points = points.as_chunks().0.iter().map(merged).collect()
            });
        }
    }
}

fn merged([first, second]: &[Point; 2]) -> Point {
    let mut both = Point { seconds: first.seconds + second.seconds, ..*second };
    both.add(first);
    both
}
