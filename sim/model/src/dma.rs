//! The card's only way into the program's memory.
//!
//! The kernel would pin a region. The model cannot, so it checks that a region is mapped when it is
//! handed over, and drops it when the program destroys or unmaps it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

pub const PAGE: usize = 4096;

/// A range of mapped memory that the program may touch at any time.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    address: usize,
    length: usize,
}

impl Region {
    /// Takes the range if all of it is mapped.
    pub fn pin(address: u64, length: usize) -> Option<Self> {
        let address = address as usize;
        let start = address & !(PAGE - 1);
        let span = address.checked_add(length)? - start;
        // SAFETY: an asynchronous msync changes nothing; it fails if the range has a hole.
        let mapped = unsafe { libc::syscall(libc::SYS_msync, start, span, libc::MS_ASYNC) } == 0;
        (mapped && address != 0).then_some(Self { address, length })
    }

    pub fn address(self) -> usize {
        self.address
    }

    pub fn len(self) -> usize {
        self.length
    }

    /// The bytes that pinning it would lock.
    pub fn locked_bytes(self) -> u64 {
        ((self.address + self.length).next_multiple_of(PAGE) - (self.address & !(PAGE - 1))) as u64
    }

    pub fn overlaps(self, address: usize, length: usize) -> bool {
        self.address < address.saturating_add(length) && address < self.address + self.length
    }

    pub fn part(self, offset: usize, length: usize) -> Self {
        Self { address: self.pointer(offset, length) as usize, length }
    }

    pub fn read(self, offset: usize, into: &mut [u8]) {
        // SAFETY: `pointer` checks the range, which is mapped and is not the model's own memory.
        unsafe {
            self.pointer(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }

    pub fn array<const N: usize>(self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.length);
        // SAFETY: the region is mapped, and the reserved bytes are written before they are counted.
        unsafe {
            self.pointer(0, self.length)
                .copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), self.length);
            bytes.set_len(bytes.len() + self.length);
        }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe {
            self.pointer(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    /// Writes the byte that hands everything written before it to the program.
    pub fn publish(self, offset: usize, byte: u8) {
        // SAFETY: `pointer` checks the range.
        unsafe { AtomicU8::from_ptr(self.pointer(offset, 1)) }.store(byte, Ordering::Release);
    }

    /// A big-endian word of a doorbell record.
    pub fn load(self, offset: usize) -> u32 {
        u32::from_be(self.word(offset).load(Ordering::Acquire))
    }

    pub fn swap(self, offset: usize, value: u32) -> u32 {
        u32::from_be(self.word(offset).swap(value.to_be(), Ordering::AcqRel))
    }

    /// Writes a 64-bit register in one piece.
    pub fn store_register(self, offset: usize, bytes: [u8; 8]) {
        self.register(offset).store(u64::from_ne_bytes(bytes), Ordering::Release);
    }

    /// Takes what the program last wrote to a register, if it wrote since the last call.
    pub fn take_register(self, offset: usize) -> Option<[u8; 8]> {
        let register = self.register(offset);
        (register.load(Ordering::Relaxed) != 0)
            .then(|| register.swap(0, Ordering::AcqRel).to_ne_bytes())
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        let pointer = self.pointer(offset, 4).cast::<u32>();
        assert!(pointer.is_aligned());
        // SAFETY: the range is checked, mapped and aligned.
        unsafe { AtomicU32::from_ptr(pointer) }
    }

    fn register(&self, offset: usize) -> &AtomicU64 {
        let pointer = self.pointer(offset, 8).cast::<u64>();
        assert!(pointer.is_aligned());
        // SAFETY: the range is checked, mapped and aligned.
        unsafe { AtomicU64::from_ptr(pointer) }
    }

    fn pointer(self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.length && length <= self.length - offset);
        (self.address + offset) as *mut u8
    }
}
