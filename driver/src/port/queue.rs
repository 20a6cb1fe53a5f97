//! The handles that move packets. Each costs one indirect call a burst.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::inbox::{Inbox, detour};
use super::shared_tx;
use super::software_rx::SoftwareRx;
use crate::backend::{RxPath, TxPath};
use crate::port::trace::{Trace, TracedPacket};
use crate::{Burst, DropReason, QueueStats, Result};

/// One receive queue. It is `Send` and not `Sync`: one thread polls it, with no lock.
///
/// Poll every queue of a port: where software spreads the frames, one queue may bring another its.
pub struct RxQueue {
    path: Box<dyn RxPath>,
    inbox: Arc<Inbox>,
    software: Box<SoftwareRx>,
    trace: Option<Box<Trace>>,
    index: usize,
    class: usize,
}

impl RxQueue {
    pub(super) fn new(
        path: Box<dyn RxPath>,
        inbox: Arc<Inbox>,
        software: SoftwareRx,
        index: usize,
        class: usize,
    ) -> Self {
        Self { path, inbox, software: software.into(), trace: None, index, class }
    }

    /// Appends the packets that have arrived to `burst`, up to its capacity, and returns how many.
    ///
    /// Never waits for traffic, though some ports [call the kernel](crate#waiting-and-system-calls).
    /// A queue that has failed resets itself here and returns 0 meanwhile; only a port that is
    /// beyond use gives an error.
    #[inline]
    pub fn recv(&mut self, burst: &mut Burst) -> Result<usize> {
        match self.inbox.detours.load(Relaxed) {
            0 => self.path.recv(burst),
            detours => self.recv_by_detour(burst, detours),
        }
    }

    #[cold]
    #[inline(never)]
    fn recv_by_detour(&mut self, burst: &mut Burst, detours: u8) -> Result<usize> {
        let earlier = burst.len();
        let result = match detours & detour::SOFTWARE {
            0 => self.path.recv(burst),
            _ => self.software.recv(&mut *self.path, burst),
        };
        if let Some(trace) = &mut self.trace {
            trace.record(burst.get(earlier..).unwrap_or_default());
        }
        result
    }

    /// The device's own queue, while software has no part in what it receives.
    #[inline(always)]
    pub(super) fn bare_path(&mut self) -> Option<&mut dyn RxPath> {
        (self.inbox.detours.load(Relaxed) == 0).then_some(&mut *self.path)
    }

    /// Its place among the port's receive queues.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its traffic class; 0 is the default one.
    pub fn class(&self) -> usize {
        self.class
    }

    /// Its counters now.
    pub fn stats(&self) -> QueueStats {
        self.inbox.stats(self.class)
    }

    /// How many of the pool's buffers it holds.
    pub fn buffers(&self) -> usize {
        self.path.buffers() + self.software.buffers()
    }

    /// Whether no packet will ever arrive again, as at the end of a file.
    pub fn is_finished(&self) -> bool {
        self.software.is_finished(&*self.path)
    }

    /// The descriptor that becomes readable after [`arm`](Self::arm), for `poll` or `epoll`. Never
    /// read it. `None` if the port lacks [`Features::SLEEP`](crate::Features::SLEEP).
    pub fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        self.software.wake_fd(&*self.path).ok()?
    }

    /// Clears [`wake_fd`](Self::wake_fd), and has the next packet make it readable.
    ///
    /// On `true` it is safe to sleep: no wake-up can be lost. On `false` the queue has work, so
    /// call [`recv`](Self::recv) instead. Arm before each sleep.
    pub fn arm(&mut self) -> Result<bool> {
        self.software.arm(&mut *self.path)
    }

    /// Delays each wake-up until `packets` have arrived or `delay`, up to 4,095 µs, has passed
    /// since the first. Zero for both turns that off.
    pub fn set_moderation(&mut self, packets: u16, delay: Duration) -> Result<()> {
        self.path.set_moderation(packets, delay)
    }

    /// The state of its rings, for a person to read. The format may change.
    pub fn dump(&self) -> String {
        self.path.dump()
    }

    /// Records the next `count` packets, up to 65,536, in place of any earlier trace.
    pub fn start_trace(&mut self, count: usize) -> Result<()> {
        self.trace = Some(Trace::new(count)?.into());
        self.inbox.detours.fetch_or(detour::TRACE, Relaxed);
        Ok(())
    }

    /// How many packets the trace still waits for.
    pub fn trace_remaining(&self) -> usize {
        self.trace.as_ref().map_or(0, |trace| trace.remaining())
    }

    /// Ends the trace and returns what it recorded.
    pub fn finish_trace(&mut self) -> Vec<TracedPacket> {
        self.inbox.detours.fetch_and(!detour::TRACE, Relaxed);
        self.trace.take().map(|trace| trace.packets).unwrap_or_default()
    }
}

/// One send queue. It is `Send` and not `Sync`: one thread polls it, with no lock.
///
/// Dropping it abandons what is still on its ring, so [`drain`](Self::drain) it first.
pub struct TxQueue {
    pub(super) path: Box<dyn TxPath>,
    shared: Option<Arc<Mutex<shared_tx::Device>>>,
    index: usize,
    class: usize,
}

impl TxQueue {
    pub(crate) fn new(path: Box<dyn TxPath>, index: usize, class: usize) -> Self {
        Self { path, shared: None, index, class }
    }

    /// Another handle to this queue, for another thread. From then on all its handles take turns, by
    /// a lock that none waits for: while one sends, the others find no room. Each one's
    /// [`stats`](Self::stats) has what was finished in its own turns, and the port's has the whole.
    pub fn share(&mut self) -> Self {
        let path = shared_tx::share(&mut self.path, &mut self.shared);
        Self { path, shared: self.shared.clone(), index: self.index, class: self.class }
    }

    /// Takes as many packets as fit from the front of `burst`, leaves the rest, and returns how
    /// many it took. With an empty burst it does what [`reclaim`](Self::reclaim) does.
    ///
    /// Never waits for room, though some ports [call the kernel](crate#waiting-and-system-calls).
    /// A frame that cannot be sent is taken, dropped and counted. A packet from a pool that the port
    /// was not given ends the burst, and gives an error once it is at the front.
    #[inline]
    pub fn send(&mut self, burst: &mut Burst) -> Result<usize> {
        self.path.send(burst)
    }

    /// Frees the buffers of packets that have left, and returns how many.
    ///
    /// Call it, or `send`, when idle too: it is what brings the last buffers back and notices a
    /// stalled queue.
    #[inline]
    pub fn reclaim(&mut self) -> Result<usize> {
        self.path.reclaim()
    }

    pub(super) fn count_drops(&mut self, reason: DropReason, packets: usize) {
        self.path.counters().dropped(reason, packets as u64);
    }

    /// How many buffers are on the ring, not yet known to have been sent.
    pub fn pending(&self) -> usize {
        self.path.pending()
    }

    /// Waits until nothing is pending or `timeout` has passed, and returns whether nothing is.
    pub fn drain(&mut self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            self.reclaim()?;
            if self.pending() == 0 || start.elapsed() >= timeout {
                return Ok(self.pending() == 0);
            }
            std::thread::yield_now();
        }
    }

    /// Its place among the port's send queues.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its traffic class; 0 is the default one.
    pub fn class(&self) -> usize {
        self.class
    }

    /// Its counters now.
    pub fn stats(&self) -> QueueStats {
        self.path.counters().read(self.class)
    }

    /// The state of its rings, for a person to read. The format may change.
    pub fn dump(&self) -> String {
        self.path.dump()
    }
}

impl fmt::Debug for RxQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RxQueue").field("index", &self.index).finish_non_exhaustive()
    }
}

impl fmt::Debug for TxQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TxQueue").field("index", &self.index).finish_non_exhaustive()
    }
}
