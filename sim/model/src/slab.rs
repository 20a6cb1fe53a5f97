//! Objects found by a small handle.

use std::ops::{Index, IndexMut};

pub struct Slab<T> {
    slots: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Slab<T> {
    pub fn insert(&mut self, value: T) -> usize {
        let handle = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[handle] = Some(value);
        handle
    }

    pub fn remove(&mut self, handle: usize) -> T {
        self.free.push(handle);
        self.slots[handle].take().expect("a live handle")
    }

    pub fn retain(&mut self, kept: impl Fn(&T) -> bool) {
        for handle in self.handles_where(|value| !kept(value)) {
            self.remove(handle);
        }
    }

    pub fn get(&self, handle: usize) -> Option<&T> {
        self.slots.get(handle)?.as_ref()
    }

    /// One more than the highest handle ever used.
    pub fn limit(&self) -> usize {
        self.slots.len()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten()
    }

    pub fn handles_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        (0..self.limit()).filter(|handle| self.get(*handle).is_some_and(&wanted)).collect()
    }
}

impl<T> Index<usize> for Slab<T> {
    type Output = T;
    fn index(&self, handle: usize) -> &T {
        self.get(handle).expect("a live handle")
    }
}

impl<T> IndexMut<usize> for Slab<T> {
    fn index_mut(&mut self, handle: usize) -> &mut T {
        self.slots[handle].as_mut().expect("a live handle")
    }
}
