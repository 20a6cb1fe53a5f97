//! Large tables of atomics that take memory only where they are written.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::error::{Error, Result};

/// # Safety
/// Zero bytes are a value of it, and it needs no drop and no more than a page's alignment.
pub unsafe trait Zeroable: Sync {}

// SAFETY: an atomic integer is its integer.
unsafe impl Zeroable for AtomicU32 {}
// SAFETY: as above.
unsafe impl Zeroable for AtomicU64 {}
// SAFETY: an array is only its items.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}

pub struct Zeroed<T>(MmapRaw, PhantomData<T>);

impl<T: Zeroable> Zeroed<T> {
    pub fn new() -> Result<Self> {
        let map = MmapOptions::new().len(size_of::<T>()).map_anon();
        let map = MmapRaw::from(map.map_err(|error| Error::os("map the route tables", error))?);
        // Lookups range over all of it. Without huge pages they are only slower.
        let _ = map.advise(Advice::HugePage);
        Ok(Self(map, PhantomData))
    }
}

impl<T: Zeroable> Deref for Zeroed<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as large as a `T`, began as one, and is changed only through it.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
