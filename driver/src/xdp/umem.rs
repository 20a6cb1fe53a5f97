//! The pool as the kernel sees it: one region, in which each buffer is an unaligned chunk.

use std::ops::Range;

use ringport_pool::raw::{self, Buffer, Layout, Record};
use rustix::param::page_size;

use crate::{Error, Pool, Result};

/// The kernel keeps this much of a chunk free before the frame.
const KERNEL_HEADROOM: usize = 256;
const SMALLEST_CHUNK: usize = 2048;
const LEAST_ROOM: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Umem {
    pub layout: Layout,
    /// How much of a buffer the kernel may write, and the most that one descriptor sends.
    pub chunk: usize,
    /// Headroom on top of the kernel's own.
    extra_headroom: usize,
    /// A card cannot cross a multiple of this within one descriptor.
    pub contiguous: usize,
}

impl Umem {
    pub fn new(pool: &Pool, zero_copy: bool) -> Result<Self> {
        let info = pool.info();
        let umem = Self {
            layout: raw::layout(pool),
            chunk: (info.headroom + info.buffer_size).min(page_size()),
            extra_headroom: info.headroom.saturating_sub(KERNEL_HEADROOM),
            contiguous: if zero_copy { info.page_size } else { 1 << (usize::BITS - 1) },
        };
        if umem.chunk < SMALLEST_CHUNK || umem.frame_room() < LEAST_ROOM {
            return Err(unfit(info.buffer_size));
        }
        Ok(umem)
    }

    /// Refuses a buffer size that might not do, when the headroom is not yet known.
    pub fn check_buffer_size(buffer_size: usize) -> Result<()> {
        if buffer_size < SMALLEST_CHUNK { Err(unfit(buffer_size)) } else { Ok(()) }
    }

    /// The most that the kernel puts in one buffer.
    pub fn frame_room(&self) -> usize {
        self.chunk.saturating_sub(KERNEL_HEADROOM + self.extra_headroom)
    }

    pub fn registration(&self) -> libc::xdp_umem_reg {
        libc::xdp_umem_reg {
            addr: self.layout.base as u64,
            len: self.layout.bytes as u64,
            chunk_size: self.chunk as u32,
            headroom: self.extra_headroom as u32,
            flags: libc::XDP_UMEM_UNALIGNED_CHUNK_FLAG,
            tx_metadata_len: 0,
        }
    }

    #[inline(always)]
    pub fn index_of(&self, buffer: Buffer) -> usize {
        (buffer.as_ptr().addr() - self.layout.records.addr()) / size_of::<Record>()
    }

    /// Where these bytes of one of its buffers start.
    #[inline(always)]
    pub fn address_of(&self, bytes: &[u8]) -> usize {
        bytes.as_ptr().addr() - self.layout.base.addr()
    }

    /// Whether a card could write the whole chunk that starts at `address`.
    #[inline(always)]
    pub fn is_usable(&self, address: usize) -> bool {
        self.reach(address) >= self.chunk
    }

    #[inline(always)]
    fn reach(&self, address: usize) -> usize {
        self.contiguous - (address & (self.contiguous - 1))
    }

    /// The descriptors, as ranges of the region, that send these bytes of one of its buffers.
    #[inline(always)]
    pub fn pieces(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let mut start = self.address_of(bytes);
        let end = start + bytes.len();
        std::iter::from_fn(move || {
            let piece = start..start + (end - start).min(self.chunk).min(self.reach(start));
            start = piece.end;
            Some(piece).filter(|piece| !piece.is_empty())
        })
    }
}

fn unfit(buffer_size: usize) -> Error {
    Error::unsupported(
        format!("xdp cannot use this pool's buffers of {buffer_size} bytes"),
        format!("give them {SMALLEST_CHUNK} bytes or more, and no more headroom than that"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_descriptor_for_a_card_crosses_a_page_or_exceeds_a_chunk() {
        let pool = Pool::builder(64).buffer_size(9000).huge_pages(crate::HugePages::Off);
        let pool = pool.build().unwrap();
        let (umem, page) = (Umem::new(&pool, true).unwrap(), pool.info().page_size);
        let packets: Vec<_> =
            (0..64).map(|n| pool.alloc_from(&vec![0; n * 140]).unwrap()).collect();
        for packet in &packets {
            let mut next = packet.data().as_ptr().addr() - umem.layout.base.addr();
            let end = next + packet.len();
            for piece in umem.pieces(packet.data()) {
                assert_eq!((piece.start, piece.start / page), (next, (piece.end - 1) / page));
                assert!(piece.len() <= umem.chunk);
                next = piece.end;
            }
            assert_eq!(next, end);
        }
        assert!(umem.is_usable(page) && !umem.is_usable(2 * page - umem.chunk + 1));
    }
}
