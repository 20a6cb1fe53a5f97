//! Receiving on the direct path.
//!
//! A compressed session of N packets takes N slots of the CQ: a title, then arrays of eight mini
//! completions in slots 1, 8, 16 and so on. It can outlast a burst and wrap the ring, so the CQ's
//! index stays at the title until all of it is read.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use ringport_pool::raw::{self, Buffer, Frame, status};

use super::cq::CompletionRing;
use super::cqe::{COMPRESSED, Cqe, MINIS_IN_A_SLOT, Mini, RECEIVED, strided};
use super::extras::Extras;
use super::kernel::{Kernel, Posting, Reading};
use super::wqe::Data;
use super::{barrier, expose, unexpected};
use crate::rdma::objects::{Cq, CqShape, WorkQueue};
use crate::rdma::rx::{Polled, Receiver, RxEngine, Unsteered};
use crate::rdma::rx_ring::RxRing;
use crate::rdma::{QueueSetup, sys};
use crate::{Fault, Features, Result};

/// `CHAINS` is set where a frame may take several buffers, and `EXTRAS` for marks or timestamps.
struct DirectRx<K, const CHAINS: bool, const EXTRAS: bool> {
    cq: CompletionRing,
    /// How much of the session at the CQ's index is read, and its length; both 0 if there is none.
    read: u32,
    session: u32,
    /// The session's frames but for length and hash.
    template: Frame,
    reading: Reading,
    segments: *mut Data,
    record: *mut u32,
    posting: Posting,
    extras: Extras,
    wq: Arc<WorkQueue>,
    kernel: PhantomData<K>,
}

// SAFETY: the pointers are into a WQ that the engine keeps alive.
unsafe impl<K: Send, const C: bool, const E: bool> Send for DirectRx<K, C, E> {}

pub(super) fn open<K: Kernel>(setup: &QueueSetup<'_>, index: usize) -> Result<Box<dyn Unsteered>> {
    let extras = setup.plan.features.intersects(Features::RX_MARK | Features::RX_TIMESTAMP);
    match (setup.plan.geometry.group > 1, extras) {
        (false, false) => DirectRx::<K, false, false>::open(setup, index),
        (false, true) => DirectRx::<K, false, true>::open(setup, index),
        (true, false) => DirectRx::<K, true, false>::open(setup, index),
        (true, true) => DirectRx::<K, true, true>::open(setup, index),
    }
}

fn reading(blank: Frame, features: Features) -> Reading {
    let when = |feature, bits| if features.contains(feature) { bits } else { 0 };
    let ip = status::IPV4 | status::IPV6;
    let verdicts = ip | status::IP_OK | status::L4_OK | status::L4_TYPE | status::FRAGMENT;
    let status =
        when(Features::RX_HASH, status::HASHED) | when(Features::RX_CHECKSUM, status::CHECKED);
    let status_mask = when(Features::RX_HASH, ip)
        | when(Features::RX_CHECKSUM, verdicts)
        | when(Features::RX_VLAN_STRIP, status::VLAN_STRIPPED);
    Reading { blank: Frame { status, ..blank }, status_mask }
}

/// What the card says of one frame. The entry is a title if the frame is part of a session.
struct Arrival<'a> {
    entry: &'a Cqe,
    mini: Mini,
}

impl<K: Kernel, const CHAINS: bool, const EXTRAS: bool> DirectRx<K, CHAINS, EXTRAS> {
    fn open(setup: &QueueSetup<'_>, index: usize) -> Result<Box<dyn Unsteered>> {
        let (geometry, features, domain) = (setup.plan.geometry, setup.plan.features, setup.domain);
        let stamps = features.contains(Features::RX_TIMESTAMP);
        let shape = CqShape {
            // A half-read session keeps its slots while its buffers are posted again.
            entries: 2 * geometry.completions(),
            fields: sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP * u32::from(stamps),
            direct: true,
            compressed: features.contains(Features::COMPRESSION),
            wakes: Some(index),
        };
        let wq = WorkQueue::new(
            Cq::new(domain, shape)?,
            geometry.descriptors(),
            geometry.group,
            geometry.striding.then_some((geometry.segment, geometry.group)),
            features.contains(Features::RX_VLAN_STRIP),
        )?;
        let (mut object, mut found) = (sys::mlx5dv_obj::default(), sys::mlx5dv_rwq::default());
        (object.rwq.in_, object.rwq.out) = (wq.raw(), &mut found);
        // SAFETY: both were just set.
        unsafe { expose(&domain.context, object, sys::MLX5DV_OBJ_RWQ)? };
        // A striding descriptor has a header too, and is rounded up to a power of two.
        let units = geometry.group as usize * if geometry.striding { 2 } else { 1 };
        if (found.wqe_cnt, found.stride as usize)
            != (geometry.descriptors(), units * size_of::<Data>())
        {
            return Err(unexpected("receive ring"));
        }
        let segments: *mut Data = found.buf.cast();
        if geometry.striding {
            for descriptor in 0..found.wqe_cnt as usize {
                // SAFETY: the place is in the ring, which the card does not read in its reset state.
                unsafe {
                    let end = segments.add(descriptor * units + 1 + geometry.group as usize);
                    end.write(Data::END_OF_LIST);
                }
            }
        }
        let layout = raw::layout(&domain.pool);
        let engine = Self {
            cq: CompletionRing::new(&wq.cq, shape.entries)?,
            read: 0,
            session: 0,
            template: layout.blank,
            reading: reading(layout.blank, features),
            segments,
            record: found.dbrec,
            posting: Posting::new(&layout, geometry.segment, domain.lkey),
            extras: Extras::new(&domain.context, features),
            wq: wq.clone(),
            kernel: PhantomData,
        };
        Receiver::start(wq, RxRing::new(geometry, &domain.pool), engine, setup.health)
    }

    /// The array that holds the session's mini completion number `read`.
    #[inline(always)]
    fn array(&self, read: u32) -> *const Cqe {
        self.cq.slot(self.cq.index.wrapping_add((read & !(MINIS_IN_A_SLOT - 1)).max(1)))
    }

    #[inline(always)]
    fn next_mini(&self) -> *const Mini {
        self.array(self.read).cast::<Mini>().wrapping_add((self.read % MINIS_IN_A_SLOT) as usize)
    }

    /// Notes that `count` more of the session are read, and closes it if that is all.
    #[inline(always)]
    fn advance(&mut self, count: u32) {
        self.read += count;
        if self.read == self.session {
            self.cq.skip_session(self.session);
            (self.read, self.session) = (0, 0);
        }
    }

    /// Takes up to `most` packets from the session, and returns their number and bytes.
    ///
    /// # Safety
    /// `slots` and `out` have room for `most`, and `slots` is the ring's tail.
    #[inline(always)]
    unsafe fn read_session(
        &mut self,
        slots: *const Buffer,
        out: *mut Buffer,
        most: usize,
    ) -> (usize, u64) {
        const EACH: usize = MINIS_IN_A_SLOT as usize;
        let most = most.min((self.session - self.read) as usize);
        let within = self.read as usize % EACH;
        // SAFETY: the caller's promise, and the arrays that are read end before the CQ wraps.
        let (count, bytes) = unsafe {
            if within == 0 && most >= EACH {
                let second = self.cq.index.wrapping_add(self.read + MINIS_IN_A_SLOT);
                let arrays = (most / EACH).min(1 + self.cq.until_wrap(second).div_ceil(EACH));
                let starts = [self.array(self.read), self.cq.slot(second)];
                (arrays * EACH, K::read_arrays(starts, slots, out, arrays, &self.template))
            } else {
                let count = most.min(EACH - within);
                (count, K::read_minis(self.next_mini(), slots, out, count, &self.template))
            }
        };
        self.advance(count as u32);
        (count, bytes)
    }

    /// Takes up to `most` packets from full completions like the next one, under one barrier.
    ///
    /// # Safety
    /// As for `read_session`, and the next entry is ours, with `op_own`.
    #[inline(always)]
    unsafe fn read_run(
        &mut self,
        op_own: u8,
        slots: *const Buffer,
        out: *mut Buffer,
        most: usize,
    ) -> (usize, u64) {
        let (first, most) =
            (self.cq.slot(self.cq.index), most.min(self.cq.until_wrap(self.cq.index)));
        let mut count = 1;
        // SAFETY: the run ends before the CQ wraps, so one owner bit holds for all of it.
        unsafe {
            while count < most && (&raw const (*first.add(count)).op_own).read_volatile() == op_own
            {
                count += 1;
            }
            barrier::from_device();
            self.cq.index = self.cq.index.wrapping_add(count as u32);
            (count, K::read_full(first, slots, out, count, &self.reading))
        }
    }

    #[inline(always)]
    fn poll_singles(
        &mut self,
        ring: &mut RxRing,
        out: &mut [Buffer],
        polled: &mut Polled,
    ) -> Option<Fault> {
        while polled.packets < out.len() {
            let mut full = None;
            if self.session == 0 {
                let op_own = self.cq.peek()?;
                if op_own & COMPRESSED == COMPRESSED {
                    barrier::from_device();
                    // SAFETY: the entry is ours.
                    let title = unsafe { &*self.cq.slot(self.cq.index) };
                    (self.session, self.template) =
                        (u32::from_be(title.byte_cnt), self.reading.template(title));
                } else if op_own >> 4 == RECEIVED {
                    full = Some(op_own);
                } else if let halted @ Some(_) = self.take_error(ring) {
                    return halted;
                } else {
                    continue;
                }
            }
            // A card that claims more frames than it had buffers must not be handed stale slots.
            let (tail, most) =
                (ring.ring.tail, (out.len() - polled.packets).min(ring.ring.len() as usize));
            if most == 0 || full.is_none() && self.session == 0 {
                return Some(self.nonsense());
            }
            let slots = ring.ring.run(tail, most);
            // SAFETY: both arrays have room for the run, whose buffers the completions make ours.
            let (count, bytes) = unsafe {
                let (to, entry) =
                    (out.as_mut_ptr().add(polled.packets), self.cq.slot(self.cq.index));
                let (count, bytes) = match full {
                    None => self.read_session(slots.as_ptr(), to, slots.len()),
                    Some(op_own) => self.read_run(op_own, slots.as_ptr(), to, slots.len()),
                };
                if EXTRAS {
                    // The entries stay ours until they are published; a session's is its title.
                    let (extras, step) = (self.extras, usize::from(full.is_some()));
                    for place in 0..count {
                        extras.add(&*entry.add(place * step), (*to.add(place)).record_mut());
                    }
                }
                (count, bytes)
            };
            ring.ring.tail = tail.wrapping_add(count as u32);
            polled.packets += count;
            polled.bytes += bytes;
        }
        None
    }

    /// Steps over an error completion, and returns its fault if that halted the queue.
    #[cold]
    fn take_error(&mut self, ring: &mut RxRing) -> Option<Fault> {
        let fault = self.cq.next()?.0.fault();
        self.cq.index = self.cq.index.wrapping_add(1);
        ring.failed(fault)
    }

    /// The fault for a completion that cannot be true.
    #[cold]
    fn nonsense(&self) -> Fault {
        Fault::from_bits(0xff << 8)
    }

    /// Hands the next frame's completion to `take` and steps over it; `None` if there is none.
    #[inline(always)]
    fn next<R>(&mut self, take: impl FnOnce(&Self, Result<Arrival<'_>, Fault>) -> R) -> Option<R> {
        if self.session == 0 {
            let (entry, op_own) = self.cq.next()?;
            if op_own & COMPRESSED != COMPRESSED {
                let mini = Mini { rx_hash_result: entry.rx_hash_result, byte_cnt: entry.byte_cnt };
                let arrival = if op_own >> 4 == RECEIVED {
                    Ok(Arrival { entry, mini })
                } else {
                    Err(entry.fault())
                };
                self.cq.index = self.cq.index.wrapping_add(1);
                return Some(take(self, arrival));
            }
            self.session = u32::from_be(entry.byte_cnt).max(1);
        }
        // SAFETY: a session's slots are ours until it is closed.
        let arrival =
            unsafe { Arrival { entry: &*self.cq.slot(self.cq.index), mini: *self.next_mini() } };
        let taken = take(self, Ok(arrival));
        self.advance(1);
        Some(taken)
    }

    /// Makes a packet of a frame, or `None` of the unused end of a striding descriptor.
    #[inline(always)]
    fn deliver(
        &self,
        ring: &mut RxRing,
        Arrival { entry, mini }: Arrival<'_>,
    ) -> Result<Option<(Buffer, u32)>, Fault> {
        let count = u32::from_be(mini.byte_cnt);
        let (len, used, filler) = match (ring.geometry.striding, count & strided::FILLER != 0) {
            (false, _) => (count, ring.geometry.group, false),
            (true, filler) => {
                let len = if filler { 0 } else { count & strided::LENGTH };
                (len, count >> strided::STRIDES_SHIFT & strided::STRIDES, filler)
            }
        };
        if !ring.can_hold(len, used) {
            return Err(self.nonsense());
        }
        // SAFETY: the completion has passed those buffers to us, and the frame was seen to fit.
        unsafe {
            if filler {
                ring.ring.release(ring.ring.tail.wrapping_add(used));
                return Ok(None);
            }
            let first =
                Frame { hash: u32::from_be(mini.rx_hash_result), ..self.reading.template(entry) };
            let buffer = ring.take_frame(len, used, first);
            if EXTRAS {
                self.extras.add(entry, buffer.record_mut());
            }
            Ok(Some((buffer, len)))
        }
    }

    #[inline(always)]
    fn poll_chains(
        &mut self,
        ring: &mut RxRing,
        out: &mut [Buffer],
        polled: &mut Polled,
    ) -> Option<Fault> {
        while let Some(place) = out.get_mut(polled.packets) {
            let outcome = self.next(
                #[inline(always)]
                |engine, arrival| match arrival {
                    Ok(arrival) => engine.deliver(ring, arrival),
                    Err(fault) => ring.failed(fault).map_or(Ok(None), Err),
                },
            );
            match outcome? {
                Ok(None) => {}
                Ok(Some((buffer, len))) => {
                    *place = buffer;
                    polled.packets += 1;
                    polled.bytes += u64::from(len);
                }
                Err(fault) => return Some(fault),
            }
        }
        None
    }

    /// Posts straight from the thread's cache, if that can fill the ring or reach its end.
    #[inline(always)]
    fn post_cached(&mut self, ring: &mut RxRing) -> bool {
        let (head, index) = (ring.ring.head, ring.ring.index(ring.ring.head));
        // Whole batches keep the runs aligned for the vector loop.
        let slots = ring.ring.run(head, (ring.ring.room() & !(ring.batch - 1)) as usize);
        let (slots, count) = (slots.as_mut_ptr(), slots.len());
        // SAFETY: the cached buffers are read at once, into free slots and their descriptors.
        unsafe {
            let Some(free) = raw::take_cached(&ring.ring.pool, count) else { return false };
            K::post(free.as_ptr(), slots, self.segments.add(index), count, &self.posting);
        }
        ring.ring.head = head.wrapping_add(count as u32);
        true
    }

    #[inline(never)]
    fn post_drawn(&mut self, ring: &mut RxRing) {
        let (group, striding) = (ring.geometry.group as usize, ring.geometry.striding);
        while let (first, count @ 1..) = ring.draw() {
            let step = if striding { group } else { count };
            for place in (first..first + count).step_by(step) {
                let slots = ring.ring.run(place as u32, step).as_mut_ptr();
                let unit = if striding { 2 * place + 1 } else { place };
                // SAFETY: the drawn slots are ours, and so are their descriptors until posted.
                K::enter(
                    #[inline(always)]
                    || unsafe {
                        K::post(slots, slots, self.segments.add(unit), step, &self.posting)
                    },
                );
            }
        }
    }
}

impl<K: Kernel, const CHAINS: bool, const EXTRAS: bool> RxEngine for DirectRx<K, CHAINS, EXTRAS> {
    #[inline(always)]
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        K::enter(body)
    }

    #[inline(always)]
    fn refill(&mut self, ring: &mut RxRing) -> Result<(), Fault> {
        if CHAINS || !self.post_cached(ring) || ring.ring.room() >= ring.batch {
            self.post_drawn(ring);
        }
        let head = ring.ring.head;
        let descriptors = if CHAINS { ring.geometry.descriptor(head) } else { head as u16 };
        barrier::to_device();
        // SAFETY: the record lives as long as the WQ.
        unsafe { self.record.write_volatile(u32::from(descriptors).to_be()) };
        Ok(())
    }

    #[inline(always)]
    fn poll(
        &mut self,
        ring: &mut RxRing,
        out: &mut [Buffer],
        polled: &mut Polled,
    ) -> Option<Fault> {
        if self.session == 0 {
            self.cq.peek()?;
        }
        if EXTRAS {
            self.extras.calibrate(&self.wq.cq.domain.context);
        }
        let fault = if CHAINS {
            self.poll_chains(ring, out, polled)
        } else {
            self.poll_singles(ring, out, polled)
        };
        self.cq.publish();
        fault
    }

    fn discard(&mut self, mut lost: impl FnMut(Option<Fault>)) {
        let mut tell = |_: &Self, arrival: Result<Arrival<'_>, Fault>| match arrival {
            Ok(arrival) if u32::from_be(arrival.mini.byte_cnt) & strided::FILLER != 0 => {}
            arrival => lost(arrival.err()),
        };
        while self.next(&mut tell).is_some() {}
        self.cq.publish();
    }

    fn arm(&mut self, wakeups: u32) -> io::Result<bool> {
        self.cq.arm(wakeups);
        Ok(self.session == 0 && self.cq.peek().is_none())
    }

    fn describe(&self) -> String {
        format!("{}\nsession: {} of {} read", self.cq.describe(), self.read, self.session)
    }
}
