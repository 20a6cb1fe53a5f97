//! A send queue. A packet is held from when its descriptors go on the send ring until as many have
//! come back on the completion ring.

use std::collections::VecDeque;
use std::sync::Arc;

use ringport_pool::raw::{self, Buffer};

use super::Mode;
use super::device::{Device, TxRings};
use crate::backend::TxPath;
use crate::counters::Counters;
use crate::netdev::Attachment;
use crate::{Burst, DropReason, Error, Packet, Result};

struct InFlight {
    packet: Packet,
    len: u32,
    descriptors: u16,
    buffers: u16,
}

/// What became of a packet that was offered.
enum Offer {
    /// Its descriptors are on the ring; the numbers are theirs and its length.
    Posted(usize, usize),
    /// It has been dropped, or a copy has been posted in its place.
    Done,
    RingFull,
}

pub(super) struct Sender {
    rings: TxRings,
    in_flight: VecDeque<InFlight>,
    buffers: usize,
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
        Self {
            in_flight: VecDeque::with_capacity(rings.send.size()),
            buffers: 0,
            most_pieces: device.most_pieces.min(rings.send.size()),
            refused: 0,
            is_down: false,
            rings,
            counters: Counters::new(),
            attachment: attachment.clone(),
            device: device.clone(),
        }
    }

    /// Descriptors whose completions we have not collected.
    #[inline(always)]
    fn outstanding(&self) -> usize {
        self.rings.send.position.wrapping_sub(self.rings.completed.position) as usize
    }

    #[inline(always)]
    fn descriptors_for(&self, packet: &Packet) -> usize {
        packet.segments().map(|segment| self.device.umem.pieces(segment).count()).sum()
    }

    /// Writes a packet's descriptors, if there is room. The caller then holds the packet.
    #[inline(always)]
    fn post(&mut self, packet: &Packet, descriptors: usize) -> bool {
        if self.outstanding() + descriptors > self.rings.send.size() {
            return false;
        }
        let mut left = descriptors;
        for segment in packet.segments() {
            for piece in self.device.umem.pieces(segment) {
                left -= 1;
                let options = if left > 0 { libc::XDP_PKT_CONTD } else { 0 };
                let (addr, len) = (piece.start as u64, piece.len() as u32);
                // SAFETY: the old entry has completed, and the packet is held until this one has.
                unsafe { self.rings.send.push(libc::xdp_desc { addr, len, options }) };
            }
        }
        true
    }

    #[inline(always)]
    fn hold(&mut self, packet: Packet, descriptors: usize, len: usize) {
        let buffers = raw::chain(&packet).count();
        self.buffers += buffers;
        let (len, descriptors, buffers) = (len as u32, descriptors as u16, buffers as u16);
        self.in_flight.push_back(InFlight { packet, len, descriptors, buffers });
    }

    #[inline(always)]
    fn offer(&mut self, packet: &Packet) -> Offer {
        let len = match self.attachment.sendable(packet) {
            Ok(_) if self.is_down => return self.discard(DropReason::TxLinkDown),
            Ok(len) => len,
            Err(reason) => return self.discard(reason),
        };
        let descriptors = self.descriptors_for(packet);
        let is_odd_chain = packet.is_chained() && self.is_odd_chain(packet, descriptors);
        if descriptors > self.most_pieces || is_odd_chain {
            self.offer_copy(packet, len)
        } else if self.post(packet, descriptors) {
            Offer::Posted(descriptors, len)
        } else {
            Offer::RingFull
        }
    }

    /// Drivers expect the Ethernet header in one piece, and empty segments would let the ring
    /// hold more buffers than it has entries.
    fn is_odd_chain(&self, packet: &Packet, descriptors: usize) -> bool {
        packet.data().len() < libc::ETH_HLEN as usize || raw::chain(packet).count() > descriptors
    }

    #[cold]
    fn discard(&self, reason: DropReason) -> Offer {
        self.counters.dropped(reason, 1);
        Offer::Done
    }

    /// Sends a frame in the wrong pieces as a copy in as few buffers as it can have.
    #[cold]
    fn offer_copy(&mut self, packet: &Packet, len: usize) -> Offer {
        let copy = || {
            let mut copy = self.device.pool.alloc()?;
            packet.segments().try_for_each(|bytes| copy.extend_from_slice(bytes)).ok()?;
            Some((self.descriptors_for(&copy), copy))
        };
        // The first copy may lie across two huge pages; it is held so that the second does not.
        let fits = |(descriptors, _): &(usize, Packet)| *descriptors <= self.most_pieces;
        let first = copy();
        let chosen = if first.as_ref().is_some_and(fits) { first } else { copy().filter(fits) };
        match chosen {
            None => self.discard(DropReason::TxTooManySegments),
            Some((descriptors, copy)) if self.post(&copy, descriptors) => {
                self.hold(copy, descriptors, len);
                Offer::Done
            }
            Some(_) => Offer::RingFull,
        }
    }

    /// Has the kernel send what is on the ring, and collects what it has finished with.
    fn flush(&mut self) {
        self.collect();
        if self.device.mode == Mode::ZeroCopy && !self.rings.send.needs_wakeup() {
            return;
        }
        // Without zero-copy, one call may send only 32 frames, and stops at one that is refused.
        while !self.in_flight.is_empty() {
            let sent = self.device.sockets[self.rings.socket].send(&[]);
            let errno = sent.err().and_then(|cause| cause.raw_os_error());
            self.is_down = errno == Some(libc::ENETDOWN);
            let copies = self.device.mode != Mode::ZeroCopy;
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
        let (mut left, mut packets, mut bytes) = (ready, 0, 0);
        while let Some(oldest) = self.in_flight.front()
            && usize::from(oldest.descriptors) <= left
        {
            left -= usize::from(oldest.descriptors);
            self.buffers -= usize::from(oldest.buffers);
            // The kernel stops at a refused frame, so that is the last to complete.
            if left == 0 && self.refused > 0 {
                self.refused -= 1;
                self.counters.dropped(self.attachment.refusal(), 1);
            } else {
                (packets, bytes) = (packets + 1, bytes + u64::from(oldest.len));
            }
            self.in_flight.pop_front();
        }
        let completed = &mut self.rings.completed;
        completed.position = completed.position.wrapping_add((ready - left) as u32);
        completed.release();
        self.counters.passed(packets, bytes);
    }

    #[cold]
    fn abandon(&mut self) {
        self.collect();
        self.counters.dropped(DropReason::TxClosed, self.in_flight.len() as u64);
        let mut buffers: Vec<Buffer> = Vec::new();
        for InFlight { packet, .. } in self.in_flight.drain(..) {
            buffers.extend(raw::chain(&packet));
            raw::into_buffer(packet);
        }
        self.buffers = 0;
        // SAFETY: the packets were ours, and the kernel only ever reads what it sends.
        unsafe { self.device.retire(&buffers) };
    }

    #[inline(always)]
    fn check(&mut self) -> Result<()> {
        self.attachment.check().inspect_err(|_| self.abandon())
    }
}

impl TxPath for Sender {
    fn send(&mut self, burst: &mut Burst) -> Result<usize> {
        self.check()?;
        if self.is_down || self.outstanding() + burst.len() > self.rings.send.size() {
            self.flush();
            // Only a frame on the ring can find out that the interface is back.
            self.is_down &= !self.in_flight.is_empty();
        }
        let mut taken = 0;
        for packet in burst.iter() {
            if !self.device.pool.owns(packet) {
                break;
            }
            let posted = match self.offer(packet) {
                Offer::Posted(descriptors, len) => Some((descriptors, len)),
                Offer::Done => None,
                Offer::RingFull => break,
            };
            // SAFETY: the burst lets go of the packet below, and nothing between can unwind.
            let packet = unsafe { std::ptr::read(packet) };
            if let Some((descriptors, len)) = posted {
                self.hold(packet, descriptors, len);
            }
            taken += 1;
        }
        // SAFETY: those packets have been moved out.
        unsafe { raw::consumed(burst, taken) };
        if taken > 0 {
            self.rings.send.submit();
        }
        self.flush();
        match burst.first() {
            Some(packet) if taken == 0 && !self.device.pool.owns(packet) => {
                Err(Error::foreign_packet())
            }
            _ => Ok(taken),
        }
    }

    fn reclaim(&mut self) -> Result<usize> {
        self.check()?;
        let held = self.buffers;
        self.flush();
        Ok(held - self.buffers)
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn dump(&self) -> String {
        let (size, posted) = (self.rings.send.size(), self.rings.send.position);
        let (outstanding, packets) = (self.outstanding(), self.in_flight.len());
        format!(
            "{size} descriptors: {posted} posted, {outstanding} outstanding in {packets} packets"
        )
    }

    fn pending(&self) -> usize {
        self.buffers
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.abandon();
    }
}
