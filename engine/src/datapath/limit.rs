//! A token bucket that several workers share without a lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const NANOS: u128 = 1_000_000_000;
/// A worker takes tokens this many times a second at most, and spends them on its own.
const CLAIMS_A_SECOND: u64 = 20_000;

#[repr(align(128))]
pub struct Bucket {
    rate: u64,
    depth: u64,
    epoch: Instant,
    /// The time up to which tokens have been handed out, in nanoseconds from `depth` before the epoch.
    spent_until: AtomicU64,
}

/// A clock that is read at most once, for one burst.
pub type Now = Option<Instant>;

impl Bucket {
    /// It gains `rate` tokens a second, and holds those of `depth`. It starts full.
    pub fn new(rate: u64, depth: Duration) -> Self {
        let (rate, depth) = (rate.max(1), depth.as_nanos() as u64);
        Self { rate, depth, epoch: Instant::now(), spent_until: AtomicU64::new(0) }
    }

    /// Whether `cost` tokens could be had. `credit` is what the caller has in hand.
    #[inline]
    pub fn spend(&self, cost: u64, credit: &mut u64, now: &mut Now) -> bool {
        if *credit < cost && !self.claim(cost, credit, *now.get_or_insert_with(Instant::now)) {
            return false;
        }
        *credit -= cost;
        true
    }

    /// A bucket that is not in debt gives any amount, so that no frame is too large for it.
    #[inline(never)]
    fn claim(&self, cost: u64, credit: &mut u64, now: Instant) -> bool {
        let oldest = now.saturating_duration_since(self.epoch).as_nanos() as u64;
        let tokens = cost.max(self.rate / CLAIMS_A_SECOND);
        let worth = || (u128::from(tokens) * NANOS / u128::from(self.rate)) as u64;
        let take = |until: u64| (until <= oldest + self.depth).then(|| until.max(oldest) + worth());
        self.spent_until.fetch_update(Relaxed, Relaxed, take).map(|_| *credit += tokens).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_workers_together_get_the_rate_and_one_depth() {
        for (rate, cost) in
            [(1, 1), (1000, 1), (300_000, 1), (1_000_000, 12_304), (100_000_000, 672)]
        {
            let bucket = Bucket::new(rate, Duration::from_millis(20));
            let (mut credits, mut spent) = ([0; 3], 0);
            for micros in 0..2_000_000 {
                let now = &mut Some(bucket.epoch + Duration::from_micros(micros));
                spent +=
                    cost * u64::from(bucket.spend(cost, &mut credits[micros as usize % 3], now));
            }
            let expected = rate as f64 * 2.02;
            assert!((spent as f64 - expected).abs() <= expected / 1000.0 + cost as f64, "{spent}");
        }
    }
}
