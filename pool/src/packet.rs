//! The owning pointer to a frame, and access to its bytes.

use std::{fmt, iter, slice};

use crate::NoRoom;
use crate::cache::Cache;
use crate::free::free_chain;
use crate::poison::poison;
use crate::pool::Shared;
use crate::record::{Buffer, Line, Record, request};

/// One frame, in one buffer or a chain of them. Dropping it frees them, on any thread.
///
/// It does not deref to a slice, which would hide later segments: [`data`](Self::data) is the
/// first segment and [`segments`](Self::segments) all of them. Bytes that a packet grows by hold
/// whatever the buffer held before.
#[repr(transparent)]
pub struct Packet(pub(crate) Buffer);

impl Packet {
    #[inline(always)]
    pub(crate) fn record(&self) -> &Record {
        // SAFETY: the packet owns its buffer, and `&self` bars changes.
        unsafe { self.0.record() }
    }

    /// Callers keep `offset + len` within the capacity, and links pointing at owned buffers.
    #[inline(always)]
    pub(crate) fn record_mut(&mut self) -> &mut Record {
        // SAFETY: the packet owns its buffer, and `&mut self` is the only way to it.
        unsafe { self.0.record_mut() }
    }

    #[inline(always)]
    pub(crate) fn buffers(&self) -> impl Iterator<Item = Buffer> {
        // SAFETY: the packet owns its whole chain.
        iter::successors(Some(self.0), |buffer| unsafe { buffer.record() }.following())
    }

    #[inline(always)]
    pub(crate) fn pool<'a>(&self) -> &'a Shared {
        // SAFETY: a pool lives while any of its buffers is in use, and callers keep one so.
        unsafe { &*self.record().pool.as_ptr() }
    }

    #[inline(always)]
    pub(crate) fn has_request(&self, any_of: u8) -> bool {
        self.record().frame.requests & any_of != 0
    }

    #[inline]
    pub(crate) fn last(&self) -> Buffer {
        self.buffers().last().unwrap_or(self.0)
    }

    /// The length of the whole frame, without its FCS.
    #[inline]
    pub fn len(&self) -> usize {
        if self.is_chained() { self.chain_len() } else { self.record().frame.len.into() }
    }

    #[inline(never)]
    fn chain_len(&self) -> usize {
        self.segments().map(<[u8]>::len).sum()
    }

    /// Whether the frame has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the frame goes on after its first segment.
    #[inline]
    pub fn is_chained(&self) -> bool {
        self.has_request(request::CHAINED)
    }

    /// The first segment, which is the whole frame unless it [is chained](Self::is_chained).
    #[inline]
    pub fn data(&self) -> &[u8] {
        let record = self.record();
        // SAFETY: the range is inside a buffer that we own, in initialised memory.
        unsafe { slice::from_raw_parts(record.data(), record.frame.len.into()) }
    }

    /// The first segment, to change.
    ///
    /// [Shared](Self::share) bytes are copied first. If the pool has no buffer for that, the slice
    /// is empty; [`unshare`](Self::unshare) tells beforehand.
    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        if self.record().is_shared() && self.unshare_first().is_err() {
            return &mut [];
        }
        let record = self.record();
        // SAFETY: as in `data`; the bytes are not shared, and `&mut self` makes the access unique.
        unsafe { slice::from_raw_parts_mut(record.data(), record.frame.len.into()) }
    }

    /// The first segment, to change, unless that would take a copy.
    #[inline]
    pub fn unshared_data(&mut self) -> Option<&mut [u8]> {
        (!self.record().is_shared()).then(|| self.data_mut())
    }

    /// Starts to fetch the frame's headers into the CPU's cache. Call it some packets ahead.
    #[inline]
    pub fn prefetch(&self) {
        crate::raw::prefetch(self.record().data(), false);
    }

    /// Every segment in order.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: as in `data`, for each buffer of the chain.
        self.buffers().map(|buffer| unsafe {
            let record = buffer.record();
            slice::from_raw_parts(record.data().cast_const(), record.frame.len.into())
        })
    }

    /// Every segment in order, to change. Shared ones are treated as by [`data_mut`](Self::data_mut).
    #[inline]
    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let _ = self.unshare();
        // SAFETY: as in `data_mut`; no unshared buffer is in a chain twice, so they are disjoint.
        self.buffers().map(|buffer| unsafe {
            let record = buffer.record();
            let len = if record.is_shared() { 0 } else { record.frame.len.into() };
            slice::from_raw_parts_mut(record.data(), len)
        })
    }

    /// Copies the frame from `offset` on into `out`, as far as both go, and returns the count.
    pub fn read_at(&self, mut offset: usize, out: &mut [u8]) -> usize {
        let mut done = 0;
        for segment in self.segments() {
            let piece = segment.get(offset..).unwrap_or_default();
            offset = offset.saturating_sub(segment.len());
            let count = piece.len().min(out.len() - done);
            out[done..done + count].copy_from_slice(&piece[..count]);
            done += count;
        }
        done
    }

    /// A copy of the whole frame on the heap.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut frame = vec![0; self.len()];
        self.read_at(0, &mut frame);
        frame
    }

    /// The index of its first buffer: below the pool's number of buffers, and no other packet's.
    #[inline]
    pub fn index(&self) -> usize {
        self.pool().index_of(self.0)
    }

    /// The bytes that [`PoolBuilder::user_data`](crate::PoolBuilder::user_data) sets aside for your
    /// own metadata. They hold what they last held, and no port reads or clears them.
    #[inline]
    pub fn user_data(&self) -> &[u8] {
        // SAFETY: that many initialised bytes follow the line, and belong to its owner.
        unsafe { slice::from_raw_parts(self.user_start(), self.pool().info.user_data) }
    }

    /// Your own metadata, to change. Each handle of a shared frame has its own.
    #[inline]
    pub fn user_data_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `user_data`, and `&mut self` makes the access unique.
        unsafe { slice::from_raw_parts_mut(self.user_start(), self.pool().info.user_data) }
    }

    #[inline(always)]
    fn user_start(&self) -> *mut u8 {
        // SAFETY: a buffer points at a line.
        unsafe { self.0.0.cast::<Line>().add(1) }.as_ptr().cast()
    }

    /// Free bytes before the frame. Shared bytes have none, before or after.
    #[inline]
    pub fn headroom(&self) -> usize {
        if self.record().is_shared() { 0 } else { self.record().frame.offset.into() }
    }

    /// Free bytes after the frame, in its last buffer.
    #[inline]
    pub fn tailroom(&self) -> usize {
        // SAFETY: the packet owns its whole chain.
        unsafe { self.last().record() }.tailroom()
    }

    /// Grows the frame at the front, into the headroom, and returns the new bytes. A
    /// [shared](Self::share) packet gets them in [a buffer of its own](Self::prepend_buffer).
    ///
    /// A request for checksums or TSO stays with the headers that it was made for.
    #[inline]
    pub fn prepend(&mut self, count: usize) -> Result<&mut [u8], NoRoom> {
        if self.has_request(request::SHARED | Self::TIED_TO_HEADERS) {
            return self.prepend_with_care(count);
        }
        self.grow_front(count)
    }

    #[inline(never)]
    fn prepend_with_care(&mut self, count: usize) -> Result<&mut [u8], NoRoom> {
        if self.record().is_shared() {
            return self.prepend_buffer(count);
        }
        self.grow_front(count)?;
        self.note_prepended(count);
        Ok(&mut self.data_mut()[..count])
    }

    /// The first segment is not shared.
    #[inline(always)]
    fn grow_front(&mut self, count: usize) -> Result<&mut [u8], NoRoom> {
        let record = self.record_mut();
        let offset = usize::from(record.frame.offset).checked_sub(count).ok_or(NoRoom)?;
        record.frame.offset = offset as u16;
        record.frame.len += count as u16;
        // SAFETY: the range was headroom of a buffer that we alone hold.
        Ok(unsafe { slice::from_raw_parts_mut(record.start.as_ptr().add(offset), count) })
    }

    /// Removes bytes from the front of the first segment.
    #[inline]
    pub fn trim_front(&mut self, count: usize) -> Result<(), NoRoom> {
        let frame = &mut self.record_mut().frame;
        if count > frame.len.into() {
            return Err(NoRoom);
        }
        frame.offset += count as u16;
        frame.len -= count as u16;
        if self.has_request(request::PREPENDED) {
            self.note_trimmed(count);
        }
        Ok(())
    }

    /// Grows the frame at the end, into the tailroom, and returns the new bytes.
    #[inline]
    pub fn append(&mut self, count: usize) -> Result<&mut [u8], NoRoom> {
        let is_plain = !self.has_request(request::OF_SEGMENT);
        // SAFETY: the packet owns its whole chain, and `&mut self` is the only way to it.
        let last = unsafe { if is_plain { self.0 } else { self.last() }.record_mut() };
        if count > last.tailroom() {
            return Err(NoRoom);
        }
        let end = last.data().wrapping_add(last.frame.len.into());
        last.frame.len += count as u16;
        // SAFETY: the range was tailroom of a buffer that we own.
        Ok(unsafe { slice::from_raw_parts_mut(end, count) })
    }
}

impl Drop for Packet {
    #[inline]
    fn drop(&mut self) {
        if !self.has_request(request::OF_SEGMENT)
            && let Some(room) = Cache::find(self.record().pool.as_ptr()).and_then(|c| c.grow(1))
        {
            // SAFETY: the packet owns its buffer.
            unsafe { poison(&[self.0]) };
            room[0] = self.0;
        } else {
            // SAFETY: the packet owns its chain.
            unsafe { free_chain(self.0) };
        }
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet")
            .field("len", &self.len())
            .field("segments", &self.segments().count())
            .finish_non_exhaustive()
    }
}
