//! The record that describes one buffer, and the raw pointer to it that rings hold.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::AtomicI32;

use crate::pool::Shared;

/// Bits of [`Frame::requests`]: whatever makes a packet more than one plain segment.
pub mod request {
    /// Other records may point at this segment's bytes. As the lowest bit, it lets one range of
    /// values hold a packet both shared and not.
    pub const SHARED: u8 = 1 << 0;
    /// Fill in the IPv4 header checksum and the TCP or UDP checksum.
    pub const CHECKSUMS: u8 = 1 << 1;
    /// [`Record::next`](super::Record::next) is the following segment.
    pub const CHAINED: u8 = 1 << 2;
    /// Cut the TCP payload into pieces of [`Record::segment_size`](super::Record::segment_size).
    pub const SEGMENTATION: u8 = 1 << 3;
    /// Insert the tag [`Record::insert_vlan`](super::Record::insert_vlan).
    pub const INSERT_VLAN: u8 = 1 << 4;
    /// Fill in the checksums of the packet in a tunnel, or of the one that was prepended to.
    pub const INNER_CHECKSUMS: u8 = 1 << 5;
    /// [`Record::prepended`](super::Record::prepended) bytes came after a request was made.
    pub const PREPENDED: u8 = 1 << 6;
    /// The bits that describe one segment, and ask nothing of a port.
    pub const OF_SEGMENT: u8 = SHARED | CHAINED;
}

/// Bits of [`Frame::status`]. Those that a ConnectX reports lie where it puts them, so that
/// receiving needs a mask and no translation.
pub mod status {
    /// The IPv4 header checksum is right.
    pub const IP_OK: u16 = 1 << 1;
    /// The TCP or UDP checksum is right.
    pub const L4_OK: u16 = 1 << 2;
    /// `IP_OK` and `L4_OK` are verdicts, for the headers that the type bits name.
    pub const CHECKED: u16 = 1 << 3;
    /// `Frame::hash` is valid if the frame is IP.
    pub const HASHED: u16 = 1 << 4;
    /// `Record::mark` is valid.
    pub const MARKED: u16 = 1 << 5;
    /// `Record::timestamp` is valid.
    pub const STAMPED: u16 = 1 << 6;
    /// `Frame::hash` is valid whatever the frame is.
    pub const OWN_HASH: u16 = 1 << 7;
    /// `Frame::vlan` was taken out of the frame.
    pub const VLAN_STRIPPED: u16 = 1 << 8;
    /// `Frame::hash` holds the number of bytes that a capture cut off.
    pub const CUT: u16 = 1 << 9;
    /// The frame is IPv6.
    pub const IPV6: u16 = 1 << 10;
    /// The frame is IPv4.
    pub const IPV4: u16 = 2 << 10;
    /// From 1 to 4 for TCP and UDP. The higher values are reserved.
    pub const L4_TYPE: u16 = 7 << 12;
    /// The frame is an IP fragment.
    pub const FRAGMENT: u16 = 1 << 15;
}

/// The part of a record that is rewritten, in one store, each time its buffer is handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Frame {
    /// Bytes in this segment. `offset + len` never exceeds [`Record::capacity`].
    pub len: u16,
    /// Where they begin in the buffer.
    pub offset: u16,
    /// One more than the number of the port that it came from, or 0.
    pub port: u8,
    /// Bits from [`request`].
    pub requests: u8,
    /// The pool's number, unique among live pools.
    pub pool_id: u16,
    /// The RSS hash.
    pub hash: u32,
    /// Bits from [`status`].
    pub status: u16,
    /// The stripped tag, in network order.
    pub vlan: [u8; 2],
}

impl Frame {
    /// The port, the requests and the pool's number in one word, from the lowest byte up.
    #[inline(always)]
    pub fn class(&self) -> u32 {
        if cfg!(target_endian = "little") {
            // SAFETY: the three fields lie there. As one load, it is much quicker.
            return unsafe {
                (&raw const *self).byte_add(offset_of!(Self, port)).cast::<u32>().read_unaligned()
            };
        }
        let [low, high] = self.pool_id.to_le_bytes();
        u32::from_le_bytes([self.port, self.requests, low, high])
    }

    /// Whether it is of this pool, and has no request bit but those `allowed`.
    #[inline(always)]
    pub fn is_plain(&self, pool_id: u16, allowed: u8) -> bool {
        self.class() & !(u32::from(allowed) << 8 | 0xff) == u32::from(pool_id) << 16
    }
}

/// The cache line that a [`Buffer`] points at. The user's data, if any, follows it.
#[repr(C, align(64))]
pub(crate) struct Line {
    pub record: Record,
    /// Apart from the record, since other threads change it while that is borrowed.
    pub holders: AtomicI32,
}

/// One buffer's metadata. Fields after `frame` mean something only while a bit in `frame` says so,
/// and so need no reset.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct Record {
    /// The first byte of its own buffer or, while it is a view, of the one that it shares.
    pub start: NonNull<u8>,
    /// See [`Frame`].
    pub frame: Frame,
    /// The mark that a flow rule gave.
    pub mark: u32,
    /// TCP payload bytes in each piece.
    pub segment_size: u16,
    /// The tag to insert.
    pub insert_vlan: u16,
    /// Time of arrival in nanoseconds.
    pub timestamp: u64,
    /// The following segment.
    pub next: Option<Buffer>,
    pub(crate) pool: NonNull<Shared>,
    /// The buffer's size, headroom included. Never changes.
    pub capacity: u16,
    /// How far into the frame the headers lie that a request was made for.
    pub prepended: u16,
}

// Vector code loads the first 16 bytes to send, and stores `frame` whole to receive.
const _: () = assert!(size_of::<Line>() == 64 && size_of::<Frame>() == 16);
const _: () = assert!(offset_of!(Record, start) == 0 && offset_of!(Record, frame) == 8);

/// A pointer to a record that does not track ownership. It has the layout of a `Packet`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Buffer(pub(crate) NonNull<Record>);

// SAFETY: it is only an address; every access through it is unsafe and needs ownership.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// A filler for slots that hold no buffer.
    pub const DANGLING: Self = Self(NonNull::dangling());

    /// The record's address.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut Record {
        self.0.as_ptr()
    }

    /// The record.
    ///
    /// # Safety
    /// The caller owns the buffer, and does not change the record while the reference lives.
    #[inline(always)]
    pub unsafe fn record<'a>(self) -> &'a Record {
        // SAFETY: a pool stays mapped while any of its buffers is in use.
        unsafe { self.0.as_ref() }
    }

    /// The record, to change.
    ///
    /// # Safety
    /// The caller owns the buffer, holds no other reference to the record, and keeps the
    /// promises made on its fields.
    #[inline(always)]
    pub unsafe fn record_mut<'a>(mut self) -> &'a mut Record {
        // SAFETY: as in `record`, and the caller has sole access.
        unsafe { self.0.as_mut() }
    }
}

impl Record {
    /// The first byte of this segment.
    #[inline(always)]
    pub fn data(&self) -> *mut u8 {
        self.start.as_ptr().wrapping_add(self.frame.offset.into())
    }

    /// The following segment, if there is one.
    #[inline(always)]
    pub fn following(&self) -> Option<Buffer> {
        if self.frame.requests & request::CHAINED == 0 { None } else { self.next }
    }

    /// Makes `next` the following segment.
    #[inline(always)]
    pub fn link(&mut self, next: Buffer) {
        self.frame.requests |= request::CHAINED;
        self.next = Some(next);
    }

    /// Whether other records may point at its bytes.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.frame.requests & request::SHARED != 0
    }

    #[inline(always)]
    pub(crate) fn tailroom(&self) -> usize {
        let unused = self.capacity - self.frame.offset - self.frame.len;
        if self.is_shared() { 0 } else { unused.into() }
    }
}
