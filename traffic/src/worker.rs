//! The loop on one core, which serves any number of send and receive queues.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::Receiver;
use std::thread::Thread;

use ringport::{Burst, Pool, RxQueue, TxQueue};

use crate::checker::Checker;
use crate::clock::{Clock, Idle};
use crate::error::Result;
use crate::neighbour::Neighbour;
use crate::ring::BURST;
use crate::sender::Sender;
use crate::sizes;

/// What the workers of one run and the calling thread tell each other.
pub struct Shared {
    pub clock: Clock,
    pub idle: Idle,
    pub main: Thread,
    /// Workers that have not yet polled their queues once.
    pub unready: AtomicUsize,
    /// When the last of them had; 0 until then.
    pub start: AtomicU64,
    /// Senders that are not done, and measured inputs that have not ended.
    pub senders: AtomicUsize,
    pub inputs: AtomicUsize,
    /// Test frames that the ports took from senders that are done.
    pub taken: AtomicU64,
    /// Test frames that arrived intact.
    pub received: AtomicU64,
    pub quota: Option<Quota>,
    pub stop_sending: AtomicBool,
    pub stop: AtomicBool,
}

/// An exact count of frames to receive, over all workers.
pub struct Quota {
    unclaimed: AtomicU64,
    unspent: AtomicU64,
    workers: u64,
}

impl Quota {
    pub fn new(frames: u64, workers: usize) -> Self {
        Self { unclaimed: frames.into(), unspent: frames.into(), workers: workers as u64 }
    }

    pub fn is_spent(&self) -> bool {
        self.unspent.load(Relaxed) == 0
    }

    /// Receives by the burst while there is one left for each worker, and then through `one`.
    fn recv(&self, rx: &mut RxQueue, burst: &mut Burst, one: &mut Burst) -> Result<usize> {
        let whole = BURST as u64;
        let share = |left: u64| if left / self.workers >= whole { whole } else { left.min(1) };
        let claim = self.unclaimed.fetch_update(Relaxed, Relaxed, |left| Some(left - share(left)));
        let claimed = claim.map_or(0, share);
        let count = match claimed {
            0 => 0,
            1 => rx.recv(one).map(|_| burst.append(one))?,
            _ => rx.recv(burst)?,
        };
        self.unclaimed.fetch_add(claimed - count as u64, Relaxed);
        self.unspent.fetch_sub(count as u64, Relaxed);
        Ok(count)
    }
}

pub struct Output {
    pub tx: TxQueue,
    /// The number of its port in the tester.
    pub end: usize,
    /// Whether test traffic leaves by it.
    pub carries_traffic: bool,
    /// ARP, discovery and announcements that it has taken.
    pub control_frames: u64,
    pub sender: Option<Sender>,
    /// The port's ARP and discovery frames, if they leave by this queue.
    outbox: Option<Receiver<Vec<u8>>>,
    control: Burst,
}

impl Output {
    pub fn new(
        tx: TxQueue,
        end: usize,
        carries_traffic: bool,
        outbox: Option<Receiver<Vec<u8>>>,
    ) -> Self {
        let control = Burst::with_capacity(1);
        Self { tx, end, carries_traffic, control_frames: 0, sender: None, outbox, control }
    }

    /// Returns how many frames the queue took.
    #[inline]
    fn send_control(&mut self, pool: &Pool) -> Result<usize> {
        let Some(outbox) = &self.outbox else { return Ok(0) };
        if self.control.is_empty()
            && let Some(packet) = outbox.try_recv().ok().and_then(|frame| pool.alloc_from(&frame))
        {
            drop(self.control.push(packet));
        }
        // A sender collects the queue's completions itself.
        let idle = self.control.is_empty() && self.sender.as_ref().is_some_and(|it| !it.is_done());
        Ok(if idle { 0 } else { self.tx.send(&mut self.control)? })
    }
}

pub struct Input {
    pub rx: RxQueue,
    /// Whether test traffic is expected on it.
    pub is_measured: bool,
    pub checker: Option<Checker>,
    /// The number of its port in the tester.
    pub end: usize,
    pub neighbour: Neighbour,
    has_ended: bool,
    /// The most frames that its ring holds.
    capacity: u64,
}

impl Input {
    pub fn new(
        rx: RxQueue,
        end: usize,
        is_measured: bool,
        neighbour: &Neighbour,
        capacity: u64,
    ) -> Self {
        let neighbour = neighbour.clone();
        Self { rx, end, is_measured, checker: None, neighbour, has_ended: false, capacity }
    }

    /// Receives and examines a burst, and returns its size.
    #[inline(always)]
    fn poll(
        &mut self,
        burst: &mut Burst,
        one: &mut Burst,
        scratch: &mut [u8],
        shared: &Shared,
    ) -> Result<usize> {
        let count = match &shared.quota {
            Some(quota) => quota.recv(&mut self.rx, burst, one)?,
            None => self.rx.recv(burst)?,
        };
        if count > 0 {
            self.examine(burst, scratch, shared);
            burst.clear();
        }
        Ok(count)
    }

    fn examine(&mut self, burst: &Burst, scratch: &mut [u8], shared: &Shared) {
        let now = shared.clock.now();
        let before = self.checker.as_ref().map_or(0, |checker| checker.received);
        for packet in burst {
            let frame = if packet.is_chained() {
                let len = packet.read_at(0, scratch);
                &scratch[..len]
            } else {
                packet.data()
            };
            let arrival = packet.timestamp().unwrap_or(now);
            if !self.checker.as_mut().is_some_and(|checker| checker.check(frame, arrival))
                && !self.neighbour.handle(frame)
            {
                self.checker.iter_mut().for_each(|checker| checker.foreign += 1);
            }
        }
        if let Some(checker) = &self.checker {
            shared.received.fetch_add(checker.received - before, Relaxed);
        }
    }
}

pub struct Worker {
    pub outputs: Vec<Output>,
    pub inputs: Vec<Input>,
    burst: Burst,
    one: Burst,
    scratch: Vec<u8>,
}

impl Worker {
    pub fn new() -> Self {
        let (burst, one) = (Burst::with_capacity(BURST), Burst::with_capacity(1));
        let scratch = vec![0; sizes::LARGEST + 8];
        Self { outputs: Vec::new(), inputs: Vec::new(), burst, one, scratch }
    }

    pub fn run(&mut self, pool: &Pool, shared: &Shared) -> Result<()> {
        // Some ports offer their buffers only when polled, and must before anything is sent.
        self.receive(shared)?;
        if shared.unready.fetch_sub(1, AcqRel) == 1 {
            shared.start.store(shared.clock.now(), Release);
        }
        let measures = self.inputs.iter().any(|input| input.is_measured);
        while !shared.stop.load(Relaxed) {
            let free = self.send(pool, shared)?;
            if let (false, Some(free)) = (self.receive(shared)?, free) {
                shared.idle.wait(if measures { 0 } else { free });
            }
        }
        // What came while this thread was kept from its core is not lost.
        if measures { self.empty_rings(shared) } else { Ok(()) }
    }

    /// Receives until each ring has been empty once, or has given all that it can hold.
    #[cold]
    #[inline(never)]
    fn empty_rings(&mut self, shared: &Shared) -> Result<()> {
        for input in self.inputs.iter_mut().filter(|input| input.is_measured) {
            let mut left = input.capacity;
            while left > 0 {
                match input.poll(&mut self.burst, &mut self.one, &mut self.scratch, shared)? {
                    0 => break,
                    count => left = left.saturating_sub(count as u64),
                }
            }
        }
        Ok(())
    }

    /// Returns the nanoseconds until there is more to send, or `None` if it sent something.
    #[inline]
    fn send(&mut self, pool: &Pool, shared: &Shared) -> Result<Option<u64>> {
        let (start, mut free) = (shared.start.load(Acquire), Some(u64::MAX));
        for output in &mut self.outputs {
            if output.send_control(pool)? > 0 {
                output.control_frames += 1;
                free = None;
            }
            let Some(sender) = output.sender.as_mut().filter(|it| !it.is_done()) else { continue };
            if start == 0 {
                free = free.min(Some(0));
                continue;
            }
            let elapsed = shared.clock.now().saturating_sub(start);
            if shared.stop_sending.load(Relaxed) {
                sender.stop(elapsed);
            }
            free = free.min(sender.step(&mut output.tx, pool, start, elapsed)?);
            if sender.is_done() {
                shared.taken.fetch_add(sender.taken(), Relaxed);
                shared.senders.fetch_sub(1, Release);
                shared.main.unpark();
            }
        }
        Ok(free)
    }

    /// Returns whether anything came.
    #[inline]
    fn receive(&mut self, shared: &Shared) -> Result<bool> {
        let mut busy = false;
        for input in &mut self.inputs {
            if input.poll(&mut self.burst, &mut self.one, &mut self.scratch, shared)? > 0 {
                busy = true;
            } else if input.is_measured && !input.has_ended && input.rx.is_finished() {
                input.has_ended = true;
                shared.inputs.fetch_sub(1, Relaxed);
                shared.main.unpark();
            }
        }
        Ok(busy)
    }
}
