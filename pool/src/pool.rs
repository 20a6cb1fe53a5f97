//! The pool, and the rule for when its memory may go.
//!
//! Packets carry no reference count. When the last handle goes while buffers are in use, the pool
//! keeps a reference to itself, and the last buffer to be freed drops it.

use std::collections::BTreeSet;
use std::fmt;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::MmapRaw;

use crate::cache::{Cache, Level};
use crate::free_list::FreeList;
use crate::host::WITH_HOST;
use crate::loans::Loans;
use crate::poison::{poison, unpoison};
use crate::record::{Buffer, Frame, Record};
use crate::region::{self, Memory};
use crate::{Burst, Packet, PoolBuilder, PoolError, PoolErrorKind, ThreadCache, raw};

/// What a pool turned out to be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolInfo {
    /// The number of buffers.
    pub buffers: usize,
    /// Bytes of frame that each holds after its headroom.
    pub buffer_size: usize,
    /// Bytes kept free before each frame.
    pub headroom: usize,
    /// Bytes of the user's own metadata for each packet.
    pub user_data: usize,
    /// The most buffers that one thread's cache keeps.
    pub cache_size: usize,
    /// The size of the region that devices are given.
    pub bytes: usize,
    /// The size of its pages.
    pub page_size: usize,
    /// Whether those are huge pages.
    pub huge_pages: bool,
    /// The NUMA node that it was placed on, if one was asked for and granted.
    pub numa_node: Option<u32>,
    /// Whether the memory is a host's, from [`PoolBuilder::build_on`]. Its pages and node are then
    /// unknown, and given as ordinary and none.
    pub host_memory: bool,
    /// Each preference that could not be met, with its remedy, for showing to the user.
    pub warnings: Vec<String>,
}

/// Where a pool's buffers are. Exact while no other thread is allocating or freeing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Free buffers, those in thread caches included. A double free can make it more than the
    /// pool has; [`Pool::audit`] finds one for certain.
    pub free: usize,
    /// Free buffers in thread caches.
    pub cached: usize,
    /// Buffers in packets or rings.
    pub in_use: usize,
    /// Buffers that the host has, in a pool on its memory.
    pub with_host: usize,
    /// Allocations and frees that took a lock because their thread had no cache.
    pub uncached_calls: u64,
}

/// A number that no other live pool has, so that queues can check a packet's pool cheaply.
struct PoolId(u16);

static POOL_IDS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

impl PoolId {
    fn new() -> Result<Self, PoolError> {
        let mut used = lock(&POOL_IDS);
        (1..=u16::MAX).find(|&id| used.insert(id)).map(Self).ok_or_else(|| {
            PoolError::new(PoolErrorKind::Config, "65,535 pools exist already", "share them")
        })
    }
}

impl Drop for PoolId {
    fn drop(&mut self) {
        lock(&POOL_IDS).remove(&self.0);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Accounting {
    caches: Vec<Level>,
    uncached_calls: u64,
    /// The pool itself, while buffers are in use after its last handle has gone.
    keep_alive: Option<Arc<Shared>>,
}

pub(crate) struct Shared {
    pub free: FreeList<Buffer>,
    /// The state of a buffer that holds an empty frame.
    pub blank: Frame,
    pub info: PoolInfo,
    pub stride: usize,
    /// Records lie two to this power apart.
    pub record_shift: u32,
    /// A record's buffer is this far into the region for each byte that the record is into its own.
    scale: usize,
    /// Where the buffer of a record at address 0 would be.
    origin: usize,
    pub memory: Memory,
    pub records: MmapRaw,
    pub loans: OnceLock<Loans>,
    accounting: Mutex<Accounting>,
    _id: PoolId,
}

impl Shared {
    /// The index is below the number of buffers.
    #[inline(always)]
    pub fn buffer(&self, index: usize) -> Buffer {
        let record = self.records.as_mut_ptr().wrapping_add(index << self.record_shift);
        NonNull::new(record.cast()).map_or(Buffer::DANGLING, Buffer)
    }

    #[inline(always)]
    pub fn index_of(&self, buffer: Buffer) -> usize {
        (buffer.as_ptr().addr() - self.records.as_ptr().addr()) >> self.record_shift
    }

    /// The first byte of a record's own buffer, whichever it points at.
    #[inline(always)]
    pub fn home(&self, buffer: Buffer) -> NonNull<u8> {
        if self.scale == 0 {
            return self.home_with_host(buffer);
        }
        let address = buffer.as_ptr().addr().wrapping_mul(self.scale).wrapping_add(self.origin);
        // SAFETY: it lies in the region, whose address was exposed when the pool was made.
        unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(address)) }
    }

    #[inline(never)]
    fn home_with_host(&self, buffer: Buffer) -> NonNull<u8> {
        let start = self.memory.host().and_then(|host| host.starts.get(self.index_of(buffer)));
        start.copied().unwrap_or(NonNull::dangling())
    }

    /// # Safety
    /// The caller owns the buffer, which is of this pool, and another that keeps the pool alive.
    pub unsafe fn free_one(&self, buffer: Buffer) {
        // SAFETY: the caller's promise, and a record's pointer to its pool never changes.
        unsafe { Self::put((*buffer.as_ptr()).pool.as_ptr(), &[buffer]) }
    }

    pub fn register_cache(&self) -> Level {
        let level = Level::default();
        lock(&self.accounting).caches.push(level.clone());
        level
    }

    pub fn forget_cache(&self, level: &Level) {
        lock(&self.accounting).caches.retain(|other| !Arc::ptr_eq(other, level));
    }

    /// Exact once no cache is left. A packet on another thread may still be allocating.
    fn all_free(&self) -> bool {
        self.free.len_under_lock() + self.memory.with_host() == self.info.buffers
    }

    /// Fills as much of `out` as it can with free buffers, whose records are stale.
    pub fn take(&self, out: &mut [Buffer]) -> usize {
        let count = match Cache::find(self) {
            Some(cache) => cache.take(out),
            None => {
                lock(&self.accounting).uncached_calls += 1;
                self.free.take_loose(out)
            }
        };
        // SAFETY: they are ours now.
        unsafe { unpoison(out.get_unchecked(..count)) };
        count
    }

    /// An empty packet.
    #[inline]
    pub fn alloc(&self) -> Option<Packet> {
        let mut buffer = Buffer::DANGLING;
        match Cache::find(self).and_then(|cache| cache.pop(1)) {
            Some(top) => buffer = top[0],
            None if self.take(slice::from_mut(&mut buffer)) == 1 => {}
            None => return None,
        }
        // SAFETY: the buffer was free and is now ours, and a blank frame is a valid one.
        unsafe {
            unpoison(&[buffer]);
            buffer.record_mut().frame = self.blank;
            Some(raw::into_packet(buffer))
        }
    }

    /// Frees single buffers; links between them are ignored.
    ///
    /// # Safety
    /// The caller owns at least one buffer, all of this pool, and gives them up. `this` comes
    /// from `Arc::as_ptr`.
    #[inline(never)]
    pub unsafe fn put(this: *const Self, buffers: &[Buffer]) {
        // SAFETY: the caller's promise.
        unsafe { poison(buffers) };
        if let Some(cache) = Cache::find(this) {
            return cache.put(buffers);
        }
        // SAFETY: our buffers are in use, so the pool is alive. The extra reference keeps it so
        // until we have let go of its lock.
        let shared = unsafe {
            Arc::increment_strong_count(this);
            Arc::from_raw(this)
        };
        let mut accounting = lock(&shared.accounting);
        accounting.uncached_calls += 1;
        shared.free.put_loose(buffers);
        if accounting.keep_alive.is_some() && shared.all_free() {
            accounting.keep_alive = None;
        }
    }
}

/// The one owner behind all clones of a `Pool`.
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        // Caches hold handles, so none is left and every later free takes this lock.
        let mut accounting = lock(&self.0.accounting);
        if !self.0.all_free() {
            accounting.keep_alive = Some(self.0.clone());
        }
    }
}

/// A fixed number of equal buffers in one region of memory. Clones share it.
///
/// The memory is released once no clone remains and every buffer is free, so packets may outlive
/// the pool's handles. It is not inherited across `fork`.
#[derive(Clone)]
pub struct Pool {
    /// A copy of the handle's pointer, which saves the packet path a load.
    shared: Arc<Shared>,
    _handle: Arc<Handle>,
}

impl Pool {
    /// The default of [`PoolBuilder::buffer_size`].
    pub const DEFAULT_BUFFER_SIZE: usize = 2048;
    /// The default of [`PoolBuilder::cache_size`] in all but small pools.
    pub const DEFAULT_CACHE_SIZE: usize = 1024;

    /// Starts a pool of 1 to 16,777,216 buffers.
    pub fn builder(buffers: usize) -> PoolBuilder {
        PoolBuilder::new(buffers)
    }

    pub(crate) fn create(config: &PoolBuilder, memory: Memory) -> Result<Self, PoolError> {
        let id = PoolId::new()?;
        let (count, own, (base, bytes)) = (config.buffers, memory.own(), memory.extent());
        let own_memory = own.is_some();
        let stride = own.map_or(0, |_| config.stride());
        let numa_node = own.and_then(|region| region.numa_node);
        let record_stride = config.record_stride();
        let records = region::private_mapping(count * record_stride, numa_node)?;
        let (first_record, scale) = (records.as_mut_ptr().cast::<Record>(), stride / record_stride);
        // SAFETY: each index is inside the mapping, whose address is not null.
        let at =
            |index| unsafe { NonNull::new_unchecked(first_record.byte_add(index * record_stride)) };
        let mut buffers: Vec<Buffer> = (0..count).map(at).map(Buffer).collect();
        let shared = Arc::new(Shared {
            free: FreeList::new(&buffers, (config.cache_size / 4).clamp(1, 256)),
            blank: Frame { offset: config.headroom as u16, pool_id: id.0, ..Frame::default() },
            info: PoolInfo {
                buffers: count,
                buffer_size: config.buffer_size,
                headroom: config.headroom,
                user_data: config.user_data,
                cache_size: config.cache_size,
                bytes,
                page_size: own.map_or_else(rustix::param::page_size, |region| region.page_size),
                huge_pages: own.is_some_and(|region| region.huge),
                numa_node,
                host_memory: own.is_none(),
                warnings: own.map(|region| region.warnings.clone()).unwrap_or_default(),
            },
            stride,
            record_shift: record_stride.ilog2(),
            scale,
            origin: base.expose_provenance().wrapping_sub(first_record.addr().wrapping_mul(scale)),
            memory,
            records,
            loans: OnceLock::new(),
            accounting: Mutex::default(),
            _id: id,
        });
        let pool_id = if own_memory { shared.blank.pool_id } else { WITH_HOST };
        for &buffer in &buffers {
            // SAFETY: the record and its buffer are inside their mappings, which no one else has.
            unsafe {
                buffer.as_ptr().write(Record {
                    start: shared.home(buffer),
                    frame: Frame { pool_id, ..shared.blank },
                    mark: 0,
                    segment_size: 0,
                    insert_vlan: 0,
                    timestamp: 0,
                    next: None,
                    pool: NonNull::new_unchecked(Arc::as_ptr(&shared).cast_mut()),
                    capacity: (config.headroom + config.buffer_size) as u16,
                    prepended: 0,
                });
            }
        }
        // SAFETY: no one else has the pool yet.
        unsafe { poison(&buffers[shared.memory.with_host()..]) };
        // The list has room for them all, but a host's buffers start as the host's.
        shared.free.take_loose(&mut buffers[..shared.memory.with_host()]);
        Ok(Self { _handle: Arc::new(Handle(shared.clone())), shared })
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Shared {
        &self.shared
    }

    #[inline(always)]
    pub(crate) fn shared_ptr(&self) -> *const Shared {
        Arc::as_ptr(&self.shared)
    }

    /// Gives this thread a cache until the guard is dropped. Call it in each thread that handles
    /// packets: without one all still works, but each allocation and free takes a lock.
    pub fn thread_cache(&self) -> ThreadCache {
        ThreadCache::new(self)
    }

    /// An empty packet, or `None` if the pool has no free buffer.
    #[inline]
    pub fn alloc(&self) -> Option<Packet> {
        self.shared.alloc()
    }

    /// A packet that holds a copy of `frame`, chained if one buffer is too small, or `None` if
    /// the pool has too few free buffers.
    pub fn alloc_from(&self, frame: &[u8]) -> Option<Packet> {
        let mut packet = self.alloc()?;
        packet.extend_from_slice(frame).ok()?;
        Some(packet)
    }

    /// A copy of `packet`, which may be of another pool, with [its metadata](Packet::copy_metadata),
    /// or `None` if the pool has too few free buffers.
    pub fn alloc_copy(&self, packet: &Packet) -> Option<Packet> {
        let mut copy = self.alloc()?;
        packet.segments().try_for_each(|segment| copy.extend_from_slice(segment)).ok()?;
        copy.copy_metadata(Some(packet));
        Some(copy)
    }

    /// Appends up to `count` empty packets to `burst`, and returns how many.
    pub fn alloc_burst(&self, burst: &mut Burst, count: usize) -> usize {
        let spare = raw::spare(burst);
        let count = count.min(spare.len());
        let taken = self.shared.take(&mut spare[..count]);
        for buffer in &spare[..taken] {
            // SAFETY: the buffer was free and is now ours.
            unsafe { buffer.record_mut().frame = self.shared.blank };
        }
        // SAFETY: that many spare slots now hold valid packets.
        unsafe { raw::appended(burst, taken) };
        taken
    }

    /// Appends a packet for each of `items`, as far as `burst` and the pool allow, and returns how
    /// many. `write` gets an item and all of a new buffer's room, and returns the frame's length.
    #[inline(always)]
    pub fn alloc_each<I: ExactSizeIterator>(
        &self,
        burst: &mut Burst,
        items: I,
        mut write: impl FnMut(I::Item, &mut [u8]) -> usize,
    ) -> usize {
        let (before, room) = (burst.len(), self.info().buffer_size);
        let headroom = usize::from(self.shared.blank.offset);
        let taken = self.alloc_burst(burst, items.len());
        for (packet, item) in burst[before..].iter_mut().zip(items) {
            let record = packet.record_mut();
            // SAFETY: a new packet is alone in its buffer, which has this much after the headroom.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(record.start.as_ptr().add(headroom), room)
            };
            record.frame.len = write(item, bytes).min(room) as u16;
        }
        taken
    }

    /// Whether `packet` came from this pool.
    #[inline]
    pub fn owns(&self, packet: &Packet) -> bool {
        packet.record().frame.pool_id == self.shared.blank.pool_id
    }

    /// What the pool turned out to be.
    pub fn info(&self) -> &PoolInfo {
        &self.shared.info
    }

    /// Where its buffers are. Takes a lock, which threads with a cache never wait for.
    pub fn stats(&self) -> PoolStats {
        let accounting = lock(&self.shared.accounting);
        let cached: usize = accounting.caches.iter().map(|level| level.load(Relaxed)).sum();
        let with_host = self.shared.memory.with_host().min(self.info().buffers);
        let ours = self.info().buffers - with_host;
        let own = Cache::find(self.shared_ptr()).map(Cache::level);
        let alone =
            accounting.caches.iter().all(|level| own.is_some_and(|own| Arc::ptr_eq(own, level)));
        let free = if alone {
            self.shared.free.len_under_lock() + cached
        } else {
            // A batch that is passing from another thread's cache to the list can be counted twice.
            (self.shared.free.len() + cached).min(ours)
        };
        PoolStats {
            free,
            cached,
            in_use: ours.saturating_sub(free),
            with_host,
            uncached_calls: accounting.uncached_calls,
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(self.info()).finish()
    }
}
