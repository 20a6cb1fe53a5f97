//! The packets that the kernel is sending, matched to their completions by address.
//!
//! The order cannot be relied on. Without zero-copy a frame completes when its socket buffer is
//! freed, so one that is refused overtakes those that the driver still has; and virtio-net sends
//! straight from the pool even then. One frame's completions do come together, first piece first.

use std::collections::VecDeque;

use ringport_pool::raw;

use crate::Packet;

struct Frame {
    packet: Packet,
    /// That of its first descriptor.
    address: u64,
    len: u32,
    /// Descriptors that have not completed.
    descriptors: u16,
    buffers: u16,
}

pub(super) struct InFlight {
    frames: VecDeque<Frame>,
    buffers: usize,
    /// Which frame has had some of its completions.
    completing: Option<usize>,
}

impl InFlight {
    pub fn new(ring: usize) -> Self {
        Self { frames: VecDeque::with_capacity(ring), buffers: 0, completing: None }
    }

    #[inline(always)]
    pub fn packets(&self) -> usize {
        self.frames.len()
    }

    #[inline(always)]
    pub fn buffers(&self) -> usize {
        self.buffers
    }

    /// Keeps a packet of `len` bytes whose `descriptors` start with one for `address`.
    #[inline(always)]
    pub fn hold(&mut self, packet: Packet, address: u64, descriptors: usize, len: usize) {
        let buffers = raw::chain(&packet).count();
        self.buffers += buffers;
        let (len, descriptors, buffers) = (len as u32, descriptors as u16, buffers as u16);
        self.frames.push_back(Frame { packet, address, len, descriptors, buffers });
    }

    /// Takes one completion. If that is a frame's last, frees the packet and returns its length.
    #[inline(always)]
    pub fn complete(&mut self, address: u64) -> Option<u32> {
        let is_plain = |frame: &Frame| frame.address == address && frame.descriptors == 1;
        let frame = if self.completing.is_none() && self.frames.front().is_some_and(is_plain) {
            self.frames.pop_front()
        } else {
            self.complete_any(address)
        }?;
        self.buffers -= usize::from(frame.buffers);
        Some(frame.len)
    }

    #[inline(never)]
    fn complete_any(&mut self, address: u64) -> Option<Frame> {
        let starts_there = || self.frames.iter().position(|frame| frame.address == address);
        let index = self.completing.or_else(starts_there)?;
        let frame = self.frames.get_mut(index)?;
        frame.descriptors -= 1;
        self.completing = (frame.descriptors > 0).then_some(index);
        if self.completing.is_some() { None } else { self.frames.remove(index) }
    }

    /// Gives up every packet.
    pub fn drain(&mut self) -> impl Iterator<Item = Packet> {
        (self.buffers, self.completing) = (0, None);
        self.frames.drain(..).map(|frame| frame.packet)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pool;

    #[test]
    fn a_packet_is_freed_by_its_own_last_completion_in_any_order() {
        let pool = Pool::builder(8).build().unwrap();
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..200 {
            let mut in_flight = InFlight::new(8);
            let mut frames: Vec<_> = (0..8).map(|at| (at * 100, random.u64(1..4))).collect();
            let mut places = Vec::new();
            for &(address, pieces) in &frames {
                let packet = pool.alloc().unwrap();
                places.push(packet.data().as_ptr());
                in_flight.hold(packet, address, pieces as usize, address as usize + 60);
            }
            random.shuffle(&mut frames);
            let mut reused = Vec::new();
            for (address, pieces) in frames {
                assert_eq!(in_flight.complete(u64::MAX), None);
                for piece in 0..pieces {
                    assert!(pool.alloc().is_none(), "a packet was freed early");
                    let len = (piece + 1 == pieces).then_some(address as u32 + 60);
                    assert_eq!(in_flight.complete(address + piece), len);
                }
                let freed = pool.alloc().unwrap();
                assert_eq!(freed.data().as_ptr(), places[address as usize / 100]);
                reused.push(freed);
                assert_eq!(in_flight.buffers(), 8 - reused.len());
            }
        }
    }
}
