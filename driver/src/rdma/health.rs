//! What the control side tells the queues, at the cost of one comparison a burst.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use super::plan::FRAME_OVERHEAD;
use crate::{Error, ErrorKind, Result};

/// Written only when something happens, so it stays in every worker's cache.
#[repr(align(128))]
pub(crate) struct Health {
    /// Rises after each change to the rest.
    version: AtomicU64,
    mtu: AtomicUsize,
    removed: AtomicBool,
    spec: String,
}

impl Health {
    pub fn new(spec: &str, mtu: usize) -> Arc<Self> {
        let spec = spec.into();
        Arc::new(Self { version: 1.into(), mtu: mtu.into(), removed: false.into(), spec })
    }

    pub fn longest_frame(&self) -> usize {
        self.mtu.load(Relaxed) + FRAME_OVERHEAD
    }

    /// Returns whether that is news.
    pub fn set_mtu(&self, mtu: usize) -> bool {
        let changed = self.mtu.swap(mtu, Relaxed) != mtu;
        if changed {
            self.version.fetch_add(1, Release);
        }
        changed
    }

    pub fn set_removed(&self) {
        self.removed.store(true, Relaxed);
        self.version.fetch_add(1, Release);
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }

    pub fn check(&self) -> Result<()> {
        if !self.is_removed() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Removed, "the device was removed or has failed")
            .with_remedy("drop the port and its queues, and open it again once the device is back")
            .on(&self.spec))
    }
}

/// A queue's note of the last news that it acted on, and of its own need for repair.
pub(crate) struct Watch {
    pub health: Arc<Health>,
    seen: u64,
    /// When a failed repair may next be tried, and the wait after that.
    retry: Option<(Instant, Duration)>,
}

impl Watch {
    const FIRST_WAIT: Duration = Duration::from_micros(100);
    const LONGEST_WAIT: Duration = Duration::from_millis(100);

    pub fn new(health: &Arc<Health>) -> Self {
        Self { health: health.clone(), seen: 0, retry: None }
    }

    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.health.version.load(Relaxed) != self.seen
    }

    /// Makes the queue's next call take its slow path.
    pub fn raise(&mut self) {
        self.seen = 0;
    }

    /// Call this before reading the news, so that a later change is not missed.
    pub fn acknowledge(&mut self) {
        self.seen = self.health.version.load(Acquire);
    }

    pub fn may_repair(&self) -> bool {
        self.retry.is_none_or(|(at, _)| Instant::now() >= at)
    }

    /// Backs off after a failure, so that a refusing card is not flooded with commands.
    pub fn repair_ended(&mut self, succeeded: bool) {
        let wait = self.retry.map_or(Self::FIRST_WAIT, |(_, wait)| wait);
        let next = || (Instant::now() + wait, (wait * 2).min(Self::LONGEST_WAIT));
        self.retry = (!succeeded).then(next);
    }
}
