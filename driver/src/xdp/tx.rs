//! A send queue. A packet is held from when its descriptors go on the send ring until they have
//! come back on the completion ring.

use std::sync::Arc;

use ringport_pool::raw::{self, Buffer};

use super::Mode;
use super::device::{Device, TxRings};
use super::in_flight::InFlight;
use crate::backend::TxPath;
use crate::counters::Counters;
use crate::netdev::{Attachment, hand_over};
use crate::{Burst, DropReason, Packet, Pool, Result};

pub(super) struct Sender {
    queue: Queue,
    pool: Pool,
}

struct Queue {
    rings: TxRings,
    in_flight: InFlight,
    most_pieces: usize,
    /// Frames that the driver turned away. The kernel completes them like the rest.
    refused: usize,
    /// Whether the interface was disabled at the last try.
    is_down: bool,
    counters: Arc<Counters>,
    attachment: Arc<Attachment>,
    device: Arc<Device>,
}

impl Sender {
    pub fn new(device: &Arc<Device>, attachment: &Arc<Attachment>, rings: TxRings) -> Self {
        let queue = Queue {
            in_flight: InFlight::new(rings.send.size()),
            most_pieces: device.most_pieces.min(rings.send.size()),
            refused: 0,
            is_down: false,
            rings,
            counters: Counters::new(),
            attachment: attachment.clone(),
            device: device.clone(),
        };
        Self { queue, pool: device.pool.clone() }
    }
}

impl Queue {
    /// Descriptors whose completions we have not collected.
    #[inline(always)]
    fn outstanding(&self) -> usize {
        self.rings.send.position.wrapping_sub(self.rings.completed.position) as usize
    }

    #[inline(always)]
    fn has_room(&self, descriptors: usize) -> bool {
        self.outstanding() + descriptors <= self.rings.send.size()
    }

    /// Posts or drops a packet, or hands it back if the ring is full.
    #[inline(always)]
    fn offer(&mut self, packet: Packet) -> Result<(), Packet> {
        let len = match self.attachment.sendable(&packet) {
            Ok(_) if self.is_down => return self.discard(DropReason::TxLinkDown),
            Ok(len) => len,
            Err(reason) => return self.discard(reason),
        };
        let whole = self.device.umem.pieces(packet.data()).next().filter(|it| it.len() == len);
        let Some(whole) = whole.filter(|_| !packet.is_chained() && self.has_room(1)) else {
            return self.offer_pieces(packet, len);
        };
        let addr = whole.start as u64;
        // SAFETY: the ring has room, and the packet is held until this entry has completed.
        unsafe { self.rings.send.push(libc::xdp_desc { addr, len: len as u32, options: 0 }) };
        self.in_flight.hold(packet, addr, 1, len);
        Ok(())
    }

    #[inline(never)]
    fn offer_pieces(&mut self, packet: Packet, len: usize) -> Result<(), Packet> {
        let descriptors = self.descriptors_for(&packet);
        // Drivers expect the Ethernet header in one piece, and empty segments would let the ring
        // hold more buffers than it has entries.
        let is_odd_chain = packet.data().len() < libc::ETH_HLEN as usize
            || raw::chain(&packet).count() > descriptors;
        if descriptors <= self.most_pieces && !is_odd_chain {
            return self.post(packet, descriptors, len);
        }
        match self.compact_copy(&packet) {
            Some((descriptors, copy)) => self.post(copy, descriptors, len).map_err(|_| packet),
            None => self.discard(DropReason::TxTooManySegments),
        }
    }

    fn descriptors_for(&self, packet: &Packet) -> usize {
        packet.segments().map(|segment| self.device.umem.pieces(segment).count()).sum()
    }

    /// Writes the descriptors of a packet whose first segment is not empty, if there is room.
    fn post(&mut self, packet: Packet, descriptors: usize, len: usize) -> Result<(), Packet> {
        if !self.has_room(descriptors) {
            return Err(packet);
        }
        let umem = &self.device.umem;
        let pieces = packet.segments().flat_map(|segment| umem.pieces(segment));
        for (piece, left) in pieces.zip((0..descriptors).rev()) {
            let options = if left > 0 { libc::XDP_PKT_CONTD } else { 0 };
            let (addr, len) = (piece.start as u64, piece.len() as u32);
            // SAFETY: the ring has room, and the packet is held until this entry has completed.
            unsafe { self.rings.send.push(libc::xdp_desc { addr, len, options }) };
        }
        let first = umem.address_of(packet.data());
        self.in_flight.hold(packet, first as u64, descriptors, len);
        Ok(())
    }

    #[cold]
    fn discard(&self, reason: DropReason) -> Result<(), Packet> {
        self.counters.dropped(reason, 1);
        Ok(())
    }

    /// A copy in as few buffers as it can have, and its number of descriptors, if that will do.
    #[cold]
    fn compact_copy(&self, packet: &Packet) -> Option<(usize, Packet)> {
        let copy = || {
            let mut copy = self.device.pool.alloc()?;
            packet.segments().try_for_each(|bytes| copy.extend_from_slice(bytes)).ok()?;
            Some((self.descriptors_for(&copy), copy))
        };
        // The first copy may lie across two huge pages; it is held so that the second does not.
        let fits = |(descriptors, _): &(usize, Packet)| *descriptors <= self.most_pieces;
        let first = copy();
        if first.as_ref().is_some_and(fits) { first } else { copy().filter(fits) }
    }

    /// Has the kernel send what is on the ring, and collects what it has finished with.
    fn flush(&mut self) {
        self.collect();
        let copies = self.device.mode != Mode::ZeroCopy;
        if !copies && !self.rings.send.needs_wakeup_for_submitted() {
            return;
        }
        // Without zero-copy, one call may send only 32 frames, and stops at one that is refused.
        while self.in_flight.packets() > 0 {
            let sent = self.device.sockets[self.rings.socket].send(&[]);
            let errno = sent.err().and_then(|cause| cause.raw_os_error());
            self.is_down = errno == Some(libc::ENETDOWN);
            self.refused += usize::from(errno == Some(libc::EBUSY) && copies);
            let outstanding = self.outstanding();
            self.collect();
            match errno {
                Some(libc::EAGAIN | libc::EBUSY) if self.outstanding() < outstanding => {}
                Some(libc::ENXIO) => return self.attachment.mark_removed(),
                _ => return,
            }
        }
    }

    #[inline]
    fn collect(&mut self) {
        let ready = self.rings.completed.ready();
        if ready == 0 {
            return;
        }
        let (mut packets, mut bytes, mut last) = (0, 0, 0);
        for _ in 0..ready {
            // SAFETY: that many are ready.
            if let Some(len) = self.in_flight.complete(unsafe { self.rings.completed.pop() }) {
                last = u64::from(len);
                (packets, bytes) = (packets + 1, bytes + last);
            }
        }
        self.rings.completed.release();
        // The kernel stops at a refused frame, so that is the last to complete.
        if self.refused > 0 && packets > 0 {
            (self.refused, packets, bytes) = (self.refused - 1, packets - 1, bytes - last);
            self.counters.dropped(self.attachment.refusal(), 1);
        }
        self.counters.passed(packets, bytes);
    }

    #[cold]
    fn abandon(&mut self) {
        self.collect();
        self.counters.dropped(DropReason::TxClosed, self.in_flight.packets() as u64);
        let mut buffers: Vec<Buffer> = Vec::new();
        for packet in self.in_flight.drain() {
            buffers.extend(raw::chain(&packet));
            raw::into_buffer(packet);
        }
        // SAFETY: the packets were ours, and the kernel only ever reads what it sends.
        unsafe { self.device.retire(&buffers) };
    }

    #[inline(always)]
    fn check(&mut self) -> Result<()> {
        self.attachment.check().inspect_err(|_| self.abandon())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl TxPath for Sender {
    fn send(&mut self, burst: &mut Burst) -> Result<usize> {
        let Self { queue, pool } = self;
        queue.check()?;
        if queue.is_down || !queue.has_room(burst.len()) {
            queue.flush();
            // Only a frame on the ring can find out that the interface is back.
            queue.is_down &= queue.in_flight.packets() > 0;
        }
        let taken = hand_over(burst, pool, |packet| queue.offer(packet));
        if matches!(taken, Ok(1..)) {
            queue.rings.send.submit();
        }
        queue.flush();
        taken
    }

    fn reclaim(&mut self) -> Result<usize> {
        self.queue.check()?;
        let held = self.pending();
        self.queue.flush();
        Ok(held - self.pending())
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.queue.counters
    }

    fn dump(&self) -> String {
        let queue = &self.queue;
        let (size, posted) = (queue.rings.send.size(), queue.rings.send.position);
        let (outstanding, packets) = (queue.outstanding(), queue.in_flight.packets());
        format!(
            "{size} descriptors: {posted} posted, {outstanding} outstanding in {packets} packets"
        )
    }

    fn pending(&self) -> usize {
        self.queue.in_flight.buffers()
    }
}
