//! A line of rates for each port, now and then, on standard error.

use std::time::Duration;

use super::Counts;
use crate::output;
use crate::ports::Slot;
use crate::units::scaled;

/// The FCS, the preamble and the gap between frames.
pub const WIRE_OVERHEAD: u64 = 24;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

pub struct Live {
    interval: Option<Duration>,
    due: Duration,
    last_shown: Duration,
    last: Vec<Counts>,
}

impl Live {
    /// An `interval` of zero shows nothing.
    pub fn new(interval: Duration) -> Self {
        let interval = (!interval.is_zero()).then_some(interval.max(SHORTEST_INTERVAL));
        let due = interval.unwrap_or_default();
        Self { interval, due, last_shown: Duration::ZERO, last: Vec::new() }
    }

    /// When the next lines are due, from the start of the run.
    pub fn next_due(&self) -> Option<Duration> {
        self.interval.map(|_| self.due)
    }

    pub fn show_if_due(&mut self, elapsed: Duration, ports: &[Slot]) {
        let Some(interval) = self.interval.filter(|_| elapsed >= self.due) else { return };
        let seconds = (elapsed - self.last_shown).as_secs_f64();
        self.due = (self.due + interval).max(elapsed + interval / 2);
        self.last_shown = elapsed;
        self.last.resize_with(ports.len(), Counts::default);
        let width = ports.iter().map(|slot| slot.info().spec.chars().count()).max().unwrap_or(0);
        for (slot, last) in ports.iter().zip(&mut self.last) {
            let now = slot.report().counts;
            let rate = |now: u64, last: u64| now.saturating_sub(last) as f64 / seconds;
            let on_wire = |packets: u64, bytes: u64| 8 * (bytes + WIRE_OVERHEAD * packets);
            let bits =
                |c: &Counts| [on_wire(c.rx_packets, c.rx_bytes), on_wire(c.tx_packets, c.tx_bytes)];
            let (bits_now, bits_last) = (bits(&now), bits(last));
            let mut line = format!(
                "{:6.1}s {:width$}  rx {:>11} {:>13}  tx {:>11} {:>13}",
                elapsed.as_secs_f64(),
                slot.info().spec,
                scaled(rate(now.rx_packets, last.rx_packets), "pps"),
                scaled(rate(bits_now[0], bits_last[0]), "bit/s"),
                scaled(rate(now.tx_packets, last.tx_packets), "pps"),
                scaled(rate(bits_now[1], bits_last[1]), "bit/s"),
            );
            if now.dropped() > last.dropped() {
                line += &format!("  drops {}", scaled(rate(now.dropped(), last.dropped()), "pps"));
            }
            output::note(line);
            *last = now;
        }
    }
}
