//! When to try again for a device that has gone.

use std::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

pub struct Outage {
    since: Instant,
    next_try: Instant,
    delay: Duration,
    /// Why the last try failed, so that each reason is printed once.
    pub reason: String,
}

impl Outage {
    pub fn new(now: Instant) -> Self {
        Self { since: now, next_try: now + FIRST_DELAY, delay: FIRST_DELAY, reason: String::new() }
    }

    pub fn length(&self, now: Instant) -> Duration {
        now - self.since
    }

    /// Whether to try now. Each try puts the next one further off, up to a bound.
    pub fn take_turn(&mut self, now: Instant) -> bool {
        let due = now >= self.next_try;
        if due {
            self.delay = (2 * self.delay).min(LONGEST_DELAY);
            self.next_try = now + self.delay;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tries_back_off_to_a_bound() {
        let start = Instant::now();
        let mut outage = Outage::new(start);
        let tries = (0..8000).filter(|&ms| outage.take_turn(start + Duration::from_millis(ms)));
        assert_eq!(tries.collect::<Vec<_>>(), [50, 150, 350, 750, 1550, 3150, 5150, 7150]);
    }
}
