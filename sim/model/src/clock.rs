//! The card's time, and the pages through which a program reads it.

use crate::dma::Region;
use std::time::{Instant, SystemTime};

/// The counter does not start at zero, so that nobody mistakes it for elapsed time.
const FIRST_CYCLE: u64 = 0x12_3456_789a;
const SHIFT: u32 = 23;
/// Where the counter lies in its page.
pub const COUNTER_OFFSET: usize = 0x10;

pub struct Clock {
    /// Nanoseconds since the card started.
    pub now: u64,
    /// The counter's value at `now`.
    pub cycles: u64,
    /// Nanoseconds from 1970 to the card's start.
    pub started: u64,
    khz: u64,
    /// The real moment that `now` stands for, while the card follows real time.
    followed: Option<Instant>,
}

impl Clock {
    pub fn new(khz: u64) -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Self { now: 0, cycles: FIRST_CYCLE, khz, started, followed: None }
    }

    pub fn follow_real_time(&mut self, follow: bool) {
        self.followed = follow.then(Instant::now);
    }

    pub fn advance(&mut self, nanoseconds: u64) {
        self.now += nanoseconds;
        self.cycles = FIRST_CYCLE
            + self.now / 1_000_000 * self.khz
            + self.now % 1_000_000 * self.khz / 1_000_000;
    }

    pub fn catch_up(&mut self) {
        if let Some(before) = self.followed {
            let present = Instant::now();
            self.followed = Some(present);
            self.advance((present - before).as_nanos() as u64);
        }
    }

    /// Rewrites the page that converts cycles to wall time, under its sequence lock.
    pub fn write_conversion(&self, page: Region) {
        let sequence = u32::from_ne_bytes(page.array(0));
        // `swap` writes big-endian, and this page is in host order.
        page.swap(0, (sequence | 1).to_be());
        let multiplier = ((1_000_000 << SHIFT) / self.khz) as u32;
        page.write(8, &(self.started + self.now).to_ne_bytes());
        page.write(16, &self.cycles.to_ne_bytes());
        page.write(32, &multiplier.to_ne_bytes());
        page.write(36, &SHIFT.to_ne_bytes());
        page.write(40, &((1u64 << 41) - 1).to_ne_bytes());
        page.swap(0, sequence.wrapping_add(2).to_be());
    }
}
