//! The array under a burst. A `Box` would not do, since a C caller can lend its own array.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::record::Buffer;

/// Owns its array unless it was made by `lent`.
pub(crate) struct Slots(NonNull<[Buffer]>);

// SAFETY: it has sole use of an array of `Send` and `Sync` items.
unsafe impl Send for Slots {}
// SAFETY: as above.
unsafe impl Sync for Slots {}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self(Box::leak(vec![Buffer::DANGLING; count].into_boxed_slice()).into())
    }

    /// # Safety
    /// Nothing else uses the array meanwhile, and the result is never dropped.
    #[inline(always)]
    pub unsafe fn lent(array: NonNull<[Buffer]>) -> Self {
        Self(array)
    }
}

impl Deref for Slots {
    type Target = [Buffer];

    #[inline(always)]
    fn deref(&self) -> &[Buffer] {
        // SAFETY: the array is ours alone.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Slots {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        // SAFETY: the array is ours alone.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: only an array from `new` is dropped, and that came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
