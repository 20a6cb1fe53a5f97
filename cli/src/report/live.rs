//! A line of rates for each port, now and then, on standard error.

use std::time::Duration;

use super::Counts;
use crate::output;
use crate::ports::Slot;
use crate::units::scaled;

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
            let mut line = format!(
                "{:6.1}s {:width$}  rx {:>11} {:>13}  tx {:>11} {:>13}",
                elapsed.as_secs_f64(),
                slot.info().spec,
                scaled(rate(now.rx_packets, last.rx_packets), "pps"),
                scaled(8.0 * rate(now.rx_bytes, last.rx_bytes), "bit/s"),
                scaled(rate(now.tx_packets, last.tx_packets), "pps"),
                scaled(8.0 * rate(now.tx_bytes, last.tx_bytes), "bit/s"),
            );
            if now.dropped() > last.dropped() {
                line += &format!("  drops {}", scaled(rate(now.dropped(), last.dropped()), "pps"));
            }
            output::note(line);
            *last = now;
        }
    }
}
