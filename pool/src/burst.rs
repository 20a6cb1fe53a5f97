//! A batch of packets with a fixed capacity.

use std::ops::{Deref, DerefMut};
use std::{fmt, iter, slice};

use crate::Packet;
use crate::record::Buffer;
use crate::slots::Slots;

/// A batch of packets, in order. It derefs to a slice and never allocates after it is made.
pub struct Burst {
    /// The first `len` are owned packets; the rest mean nothing.
    pub(crate) slots: Slots<Buffer>,
    pub(crate) len: usize,
}

impl Burst {
    /// An empty burst with room for `capacity` packets.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { slots: Slots::new(Buffer::DANGLING, capacity), len: 0 }
    }

    /// The most packets that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// How many more it can take.
    #[inline]
    pub fn room(&self) -> usize {
        self.slots.len() - self.len
    }

    /// Appends a packet, or hands it back if the burst is full.
    #[inline]
    pub fn push(&mut self, packet: Packet) -> Result<(), Packet> {
        let Some(slot) = self.slots.get_mut(self.len) else { return Err(packet) };
        *slot = crate::raw::into_buffer(packet);
        self.len += 1;
        Ok(())
    }

    /// Removes the last packet.
    #[inline]
    pub fn pop(&mut self) -> Option<Packet> {
        self.len = self.len.checked_sub(1)?;
        self.slots.get(self.len).copied().map(Packet)
    }

    /// Frees the packets after the first `len`.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        while self.len > len {
            drop(self.pop());
        }
    }

    /// Frees every packet.
    #[inline]
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Frees the packets for which `keep` is false, and keeps the order of the rest.
    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Packet) -> bool) {
        // Swapping keeps every packet in the burst, should `keep` panic.
        let mut kept = 0;
        for index in 0..self.len {
            if keep(&mut self[index]) {
                self.swap(kept, index);
                kept += 1;
            }
        }
        self.truncate(kept);
    }

    /// Removes every packet, first to last. Those not taken from the iterator are freed with it.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Packet> {
        let len = std::mem::take(&mut self.len);
        Drain(self.slots[..len].iter().copied())
    }

    /// Moves as many packets as fit from the front of `other` to the end of this burst, and
    /// returns how many.
    pub fn append(&mut self, other: &mut Self) -> usize {
        let count = self.room().min(other.len);
        self.slots[self.len..self.len + count].copy_from_slice(&other.slots[..count]);
        self.len += count;
        // SAFETY: those packets are now owned by `self`.
        unsafe { crate::raw::consumed(other, count) };
        count
    }
}

struct Drain<'a>(iter::Copied<slice::Iter<'a, Buffer>>);

impl Iterator for Drain<'_> {
    type Item = Packet;

    #[inline]
    fn next(&mut self) -> Option<Packet> {
        self.0.next().map(Packet)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl ExactSizeIterator for Drain<'_> {}

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}

impl Deref for Burst {
    type Target = [Packet];

    #[inline]
    fn deref(&self) -> &[Packet] {
        // SAFETY: a packet is a transparent buffer, and the first `len` slots are owned packets.
        unsafe { slice::from_raw_parts(self.slots.as_ptr().cast(), self.len) }
    }
}

impl DerefMut for Burst {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Packet] {
        // SAFETY: as in `deref`; safe code can only replace a packet with another.
        unsafe { slice::from_raw_parts_mut(self.slots.as_mut_ptr().cast(), self.len) }
    }
}

impl<'a> IntoIterator for &'a Burst {
    type Item = &'a Packet;
    type IntoIter = slice::Iter<'a, Packet>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Burst {
    type Item = &'a mut Packet;
    type IntoIter = slice::IterMut<'a, Packet>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        self.clear();
    }
}

impl fmt::Debug for Burst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
