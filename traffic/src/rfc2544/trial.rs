//! One trial, and what it is evidence for.

use serde::Serialize;

use crate::latency::Percentiles;
use crate::limit::{Limit, TOLERANCE};
use crate::rate::{FCS, wire_bits};
use crate::report::StreamReport;
use crate::thresholds::is_within;

/// One trial. Rates are in packets a second each way, and counts are those of both ways.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Trial {
    /// Of the frames, with the FCS.
    #[serde(skip)]
    pub size: usize,
    /// `None` is flat out.
    #[serde(rename = "asked_packets_per_second")]
    pub asked: Option<f64>,
    /// The rate at which the sending port took packets.
    #[serde(rename = "offered_packets_per_second")]
    pub offered: f64,
    /// How many it took.
    pub packets: u64,
    /// With those that the tester's own ports dropped, which are also counted apart.
    pub lost: u64,
    /// Dropped by the sending port.
    pub unsent: u64,
    /// Dropped by the measuring port.
    pub missed: u64,
    /// Sent late, and so faster than the rate.
    pub delayed: u64,
    /// Why the sender fell short, if it did.
    pub limited_by: Option<Limit>,
    /// From sending to arrival.
    pub latency_ns: Option<Percentiles>,
    /// The change in latency from each packet to the next.
    pub jitter_ns: Option<Percentiles>,
    /// What it was made for: `throughput`, `loss_curve` or `back_to_back`.
    pub test: &'static str,
    /// Whether the tester spoiled it, so that the next one counts in its place.
    pub repeated: bool,
    /// Each direction's own figures.
    pub directions: Vec<StreamReport>,
    /// Each stream's.
    pub streams: Vec<StreamReport>,
    /// What a packet takes on the wire, if the sizes are mixed.
    #[serde(skip)]
    pub(super) mean_wire_bits: Option<f64>,
}

impl Trial {
    pub(super) fn is_short(&self) -> bool {
        self.asked.is_none_or(|asked| self.offered < asked * (1.0 - TOLERANCE))
    }

    /// The rate that the trial is evidence for.
    pub fn rate(&self) -> f64 {
        self.asked.filter(|_| !self.is_short()).unwrap_or(self.offered)
    }

    /// That rate on the wire.
    pub fn bits_per_second(&self) -> f64 {
        self.rate() * self.mean_wire_bits.unwrap_or(wire_bits(self.size.saturating_sub(FCS)) as f64)
    }

    /// The share that was lost, from 0 to 1.
    pub fn loss(&self) -> f64 {
        self.lost as f64 / self.packets.max(1) as f64
    }

    pub(super) fn passes(&self, tolerance: f64) -> bool {
        let passes = |StreamReport { sent, received, .. }: &StreamReport| {
            let lost = received.as_ref().map_or(0, |received| received.lost);
            is_within(lost + sent.unsent, sent.packets + sent.unsent, tolerance)
        };
        self.packets > 0
            && is_within(self.lost, self.packets, tolerance)
            && self.directions.iter().all(passes)
    }

    /// Whether it would pass but for the bursts in which the sender caught up after stalls.
    pub(super) fn is_explained_by_lag(&self, tolerance: f64) -> bool {
        is_within(self.lost.saturating_sub(self.delayed), self.packets, tolerance)
    }

    /// What of the tester's kept it from going faster or from passing, if anything did.
    pub(super) fn own_fault(&self, tolerance: f64) -> Option<Limit> {
        let device_passes =
            is_within(self.lost.saturating_sub(self.unsent + self.missed), self.packets, tolerance);
        match self.passes(tolerance) {
            true => self.limited_by.filter(|_| self.is_short()),
            // One direction alone can fail, while the two together are within the tolerance.
            false if !device_passes || self.unsent + self.missed == 0 => {
                self.is_explained_by_lag(tolerance).then_some(Limit::Generator)
            }
            false if self.missed > self.unsent => Some(Limit::Receiver),
            false => Some(Limit::Port),
        }
    }
}
