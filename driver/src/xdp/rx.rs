//! A receive queue: one or more of the interface's queues, each with its own socket.
//!
//! A buffer is the kernel's from when it goes on the fill ring until it comes back on the receive
//! ring, in any order. One bit a buffer says which those are, so that all come home in the end.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ringport_pool::raw::{self, Buffer, Frame};

use super::Mode;
use super::device::{Device, RxRings};
use super::umem::Umem;
use crate::backend::RxPath;
use crate::counters::Counters;
use crate::netdev::sys::During;
use crate::netdev::{Attachment, Capture, Waker};
use crate::{Burst, DropReason, Packet, Pool, Result};

const REFILL_BATCH: usize = 64;

/// The set of buffers that the kernel has.
struct Lent {
    bits: Box<[u64]>,
    count: usize,
}

impl Lent {
    #[inline(always)]
    fn insert(&mut self, index: usize) {
        if let Some(word) = self.bits.get_mut(index / 64) {
            *word |= 1 << (index % 64);
            self.count += 1;
        }
    }

    /// Whether it was there.
    #[inline(always)]
    fn remove(&mut self, index: usize) -> bool {
        let Some(word) = self.bits.get_mut(index / 64) else { return false };
        let was_lent = *word & 1 << (index % 64) != 0;
        *word &= !(1 << (index % 64));
        self.count -= usize::from(was_lent);
        was_lent
    }
}

struct Source {
    rings: RxRings,
    /// The first segments of a frame whose last has not been read.
    partial: Option<Packet>,
    /// Whether that frame had a descriptor that made no sense.
    is_spoilt: bool,
}

impl Source {
    /// Buffers on the way from the fill ring to us.
    #[inline(always)]
    fn posted(&self) -> usize {
        self.rings.fill.position.wrapping_sub(self.rings.received.position) as usize
    }

    /// Tops up the fill ring; false if the pool ran out.
    #[inline]
    fn refill(&mut self, pool: &Pool, umem: &Umem, lent: &mut Lent) -> bool {
        let mut batch = [Buffer::DANGLING; REFILL_BATCH];
        loop {
            let wanted = self.rings.fill.size().saturating_sub(self.posted()).min(REFILL_BATCH);
            if wanted == 0 {
                return true;
            }
            let got = raw::take(pool, &mut batch[..wanted]);
            for &buffer in &batch[..got] {
                let index = umem.index_of(buffer);
                lent.insert(index);
                // The few that straddle two huge pages stay here unused until the queue closes.
                if umem.is_usable(index * umem.layout.stride) {
                    // SAFETY: the buffer is ours to lend, and less than a ringful is outstanding.
                    unsafe { self.rings.fill.push((index * umem.layout.stride) as u64) };
                }
            }
            self.rings.fill.submit();
            if got < wanted {
                return false;
            }
        }
    }

    #[inline]
    fn read(&mut self, burst: &mut Burst, umem: &Umem, lent: &mut Lent, counters: &Counters) {
        let ready = self.rings.received.ready();
        if ready == 0 {
            return;
        }
        let (earlier, mut bytes) = (burst.len(), 0);
        for _ in 0..ready {
            if burst.room() == 0 {
                break;
            }
            // SAFETY: that many are ready.
            let descriptor = unsafe { self.rings.received.pop() };
            let is_last = descriptor.options & libc::XDP_PKT_CONTD == 0;
            let frame = match claim(&descriptor, umem, lent) {
                Some(packet) if is_last && self.partial.is_none() && !self.is_spoilt => {
                    Some(packet)
                }
                segment => self.assemble(segment, is_last, counters),
            };
            if let Some(packet) = frame {
                bytes += packet.len();
                let _ = burst.push(packet);
            }
        }
        self.rings.received.release();
        counters.passed((burst.len() - earlier) as u64, bytes as u64);
    }

    #[inline(never)]
    fn assemble(
        &mut self,
        segment: Option<Packet>,
        last: bool,
        counters: &Counters,
    ) -> Option<Packet> {
        match (&mut self.partial, segment) {
            (_, None) => self.is_spoilt = true,
            (None, first) => self.partial = first,
            (Some(head), Some(tail)) => self.is_spoilt |= head.chain(tail).is_err(),
        }
        if !last {
            return None;
        }
        let is_spoilt = std::mem::take(&mut self.is_spoilt);
        counters.dropped(DropReason::RxError, is_spoilt.into());
        self.partial.take().filter(|_| !is_spoilt)
    }

    /// Reads the ring to its end, and returns how many frames were on it.
    fn count_unread(&mut self) -> usize {
        let ring = &mut self.rings.received;
        // SAFETY: that many are ready.
        let descriptors = (0..ring.ready()).map(|_| unsafe { ring.pop() });
        descriptors.filter(|descriptor| descriptor.options & libc::XDP_PKT_CONTD == 0).count()
    }
}

/// Takes back the buffer that a descriptor names, if it lies within one that was lent.
#[inline(always)]
fn claim(descriptor: &libc::xdp_desc, umem: &Umem, lent: &mut Lent) -> Option<Packet> {
    let base = descriptor.addr & libc::XSK_UNALIGNED_BUF_ADDR_MASK;
    let address = (base + (descriptor.addr >> libc::XSK_UNALIGNED_BUF_OFFSET_SHIFT)) as usize;
    let (index, offset) = (address / umem.layout.stride, address % umem.layout.stride);
    let buffer = umem.layout.buffer(index)?;
    if offset + descriptor.len as usize > umem.chunk || !lent.remove(index) {
        return None;
    }
    let frame = Frame { len: descriptor.len as u16, offset: offset as u16, ..umem.layout.blank };
    // SAFETY: the kernel has handed the buffer back, and a chunk is no larger than its buffer.
    unsafe {
        buffer.record_mut().frame = frame;
        Some(raw::into_packet(buffer))
    }
}

pub(super) struct Receiver {
    sources: Vec<Source>,
    /// Copies of broadcast and multicast, which the program leaves to the kernel.
    copies: Option<Capture>,
    /// Which source goes first, so that a busy one cannot starve the rest.
    turn: usize,
    lent: Lent,
    busy_poll: bool,
    counters: Arc<Counters>,
    waker: Waker,
    attachment: Arc<Attachment>,
    device: Arc<Device>,
}

impl Receiver {
    /// Fills the rings and starts the flow.
    pub fn start(
        device: &Arc<Device>,
        attachment: &Arc<Attachment>,
        rings: Vec<RxRings>,
        copies: Option<Capture>,
        busy_poll: bool,
    ) -> Result<Self> {
        let source = |rings| Source { rings, partial: None, is_spoilt: false };
        let mut queue = Self {
            sources: rings.into_iter().map(source).collect(),
            copies,
            turn: 0,
            lent: Lent { bits: vec![0; device.umem.layout.buffers.div_ceil(64)].into(), count: 0 },
            busy_poll,
            counters: Counters::new(),
            waker: attachment.waker()?,
            attachment: attachment.clone(),
            device: device.clone(),
        };
        queue.tend();
        for (Source { rings, .. }, program) in
            queue.sources.iter().zip(device.program.iter().cycle())
        {
            let steered = program.steer(rings.queue, &device.sockets[rings.socket]);
            steered.during("steer a queue to its socket")?;
        }
        Ok(queue)
    }

    /// Refills the rings, and wakes the driver where it has asked for that.
    #[inline]
    fn tend(&mut self) {
        let device = &*self.device;
        for source in &mut self.sources {
            if source.posted() < source.rings.fill.size()
                && !source.refill(&device.pool, &device.umem, &mut self.lent)
            {
                self.counters.pool_was_empty();
            }
            let asked = device.mode == Mode::ZeroCopy && source.rings.fill.needs_wakeup();
            if (asked || self.busy_poll) && source.rings.received.ready() == 0 {
                let _ = device.sockets[source.rings.socket].receive(&mut []);
            }
        }
    }
}

impl RxPath for Receiver {
    fn recv(&mut self, burst: &mut Burst) -> Result<usize> {
        self.attachment.check()?;
        let earlier = burst.len();
        let inputs = self.sources.len() + usize::from(self.copies.is_some());
        self.turn = if self.turn + 1 < inputs { self.turn + 1 } else { 0 };
        for input in (self.turn..inputs).chain(0..self.turn) {
            match (self.sources.get_mut(input), &mut self.copies) {
                (Some(source), _) => {
                    source.read(burst, &self.device.umem, &mut self.lent, &self.counters)
                }
                (None, Some(copies)) => _ = copies.recv(burst, &self.counters),
                (None, None) => {}
            }
        }
        self.tend();
        Ok(burst.len() - earlier)
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn dump(&self) -> String {
        let line = |source @ Source { rings, .. }: &Source| {
            let (queue, size, read) = (rings.queue, rings.fill.size(), rings.received.position);
            let (posted, waiting) = (source.posted(), rings.received.ready());
            format!("queue {queue}: {posted} of {size} posted, {read} read, {waiting} waiting")
        };
        let copies = self.copies.iter().map(|copies| format!("multicast: {}", copies.dump()));
        self.sources.iter().map(line).chain(copies).collect::<Vec<_>>().join("\n")
    }

    fn buffers(&self) -> usize {
        let partial = self.sources.iter().filter_map(|source| source.partial.as_ref());
        self.lent.count + partial.flat_map(raw::chain).count()
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.waker.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        self.attachment.check()?;
        self.tend();
        let sockets = self.sources.iter().map(|s| self.device.sockets[s.rings.socket].as_fd());
        self.waker.watch(sockets.chain(self.copies.iter().map(Capture::as_fd)))?;
        // With too few buffers for a frame, none could arrive to end the sleep.
        let enough = |source: &Source| self.device.most_pieces.min(source.rings.fill.size());
        let is_idle = |s: &Source| s.rings.received.ready() == 0 && s.posted() >= enough(s);
        Ok(self.sources.iter().all(is_idle) && self.copies.as_ref().is_none_or(Capture::settle))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if let Some(copies) = &mut self.copies {
            copies.close(&self.counters);
        }
        let queues = self.sources.iter().map(|source| source.rings.queue);
        let has_stopped =
            self.device.program.as_ref().is_some_and(|p| p.stop_steering(queues).is_ok());
        let unread: usize = self.sources.iter_mut().map(Source::count_unread).sum();
        self.counters.dropped(DropReason::RxClosed, unread as u64);
        // If frames may still arrive, the buffers are leaked rather than reused.
        if has_stopped {
            let layout = self.device.umem.layout;
            let lent = (0..layout.buffers).filter(|&index| self.lent.remove(index));
            let buffers: Vec<Buffer> = lent.filter_map(|index| layout.buffer(index)).collect();
            // SAFETY: we lent these, and no frame is on its way to them.
            unsafe { self.device.retire(&buffers) };
        }
    }
}
