//! The loops that write packets from heads which were made beforehand.

use std::sync::atomic::{Ordering, compiler_fence};

use ringport::{Burst, Pool};

use crate::checksum;
use crate::ethernet::put;
use crate::flows::{Flow, Flows, Stretch};
use crate::frame::{LONGEST_HEAD, PATTERN, Places, Template};
use crate::layers::Kind;
use crate::signature::{self, COUNTER, TIME};
use crate::values::Field;

/// The pattern is copied in blocks of this size, so the last can run past the frame's end.
pub const BLOCK: usize = 192;
/// Enough for any frame at the usual MTU.
const USUAL_BLOCKS: usize = 8;

/// Packets to write: one for each length.
pub struct Job<'a> {
    pub pool: &'a Pool,
    pub template: &'a Template,
    pub lengths: &'a [u16],
    /// For each length, the first bytes of its frame.
    pub heads: &'a [u8],
    /// The first packet's.
    pub counter: u64,
    pub time: u32,
    /// For heads whose addresses and ports are zero: the flows, the first one's number, and the step.
    pub flows: Option<(&'a Flows, u64, u64)>,
}

/// Appends as many of a job's packets as it can at once, and returns how many.
pub type Fill = fn(&Job<'_>, &mut Burst) -> usize;

/// Whether nothing but the addresses and ports of a lone IP header changes with the flow.
pub fn can_patch(template: &Template, flows: &Flows) -> bool {
    template.implied_mac.is_none()
        && template.layers.iter().filter(|layer| layer.kind.is_ip()).count() == 1
        && template.network().addresses().end == template.transport().at
        && [Field::Vlan, Field::Dscp].iter().all(|&field| !flows.varies(field))
}

/// The length of a template's heads, and the loop for them. Short frames are all head.
pub fn choose(template: &Template, longest: usize) -> (usize, Fill) {
    fn of<const N: usize>(template: &Template, longest: usize) -> (usize, Fill) {
        let fill = match (template.network().kind == Kind::Ipv6, longest > N) {
            (false, false) => fastest::<N, false, false>,
            (false, true) => fastest::<N, false, true>,
            (true, false) => fastest::<N, true, false>,
            (true, true) => fastest::<N, true, true>,
        };
        (N, fill)
    }
    match if longest <= 128 { longest } else { template.head.len() } {
        0..=64 => of::<64>(template, longest),
        65..=96 => of::<96>(template, longest),
        97..=128 => of::<128>(template, longest),
        _ => of::<LONGEST_HEAD>(template, longest),
    }
}

/// `LONG` says that some frames have more than their heads.
#[allow(unsafe_code)]
fn fastest<const N: usize, const IPV6: bool, const LONG: bool>(
    job: &Job<'_>,
    burst: &mut Burst,
) -> usize {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("movbe") {
        #[target_feature(enable = "avx2,movbe")]
        fn wide<const N: usize, const IPV6: bool, const LONG: bool>(
            job: &Job<'_>,
            burst: &mut Burst,
        ) -> usize {
            fill::<N, IPV6, LONG>(job, burst)
        }
        // SAFETY: the processor has just been seen to have those instructions.
        return unsafe { wide::<N, IPV6, LONG>(job, burst) };
    }
    fill::<N, IPV6, LONG>(job, burst)
}

#[inline(always)]
fn fill<const N: usize, const IPV6: bool, const LONG: bool>(
    job: &Job<'_>,
    burst: &mut Burst,
) -> usize {
    let Some((flows, mut next, stride)) = job.flows else {
        return write::<N, LONG>(job, burst, job.lengths.len(), |_| {});
    };
    let places = FlowPlaces::<N, IPV6>::new(job.template);
    if flows.is_random() {
        let nth = flows.by_index();
        return write::<N, LONG>(
            job,
            burst,
            job.lengths.len(),
            #[inline(always)]
            |frame| {
                places.put(frame, &Patch::of(&nth(next)));
                next = (next + stride) % flows.count;
            },
        );
    }
    let Stretch { first, step, len } = flows.stretch(next, stride);
    let (mut patch, step) = (Patch::of(&first), Patch::of(&step));
    write::<N, LONG>(
        job,
        burst,
        job.lengths.len().min(len as usize),
        #[inline(always)]
        |frame| {
            places.put(frame, &patch);
            patch.add(&step);
        },
    )
}

/// `change` may put a flow into each copy of a head.
#[inline(always)]
fn write<const N: usize, const LONG: bool>(
    job: &Job<'_>,
    burst: &mut Burst,
    count: usize,
    mut change: impl FnMut(&mut [u8; N]),
) -> usize {
    let Job { mut counter, time, .. } = *job;
    // The limits change nothing, and spare each store a check.
    let places = Places::after(job.template.transport());
    let places =
        Places { counter: places.counter.min(N - COUNTER), stamp: places.stamp.min(N - TIME) };
    let pattern = PATTERN[N.saturating_sub(job.template.head.len())..].as_chunks::<BLOCK>().0;
    let heads = job.heads.as_chunks::<N>().0[..count].iter().zip(&job.lengths[..count]);
    job.pool.alloc_each(
        burst,
        heads,
        #[inline(always)]
        |(head, &len), room| {
            let Some((frame, rest)) = room.split_first_chunk_mut() else { return 0 };
            *frame = *head;
            change(frame);
            places.sign(frame, counter, time);
            counter = counter.wrapping_add(signature::STEP);
            if LONG && let Some(last) = usize::from(len).checked_sub(N + 1) {
                let rest = rest.as_chunks_mut().0;
                // With a known count the loop is unrolled.
                match rest.get_mut(..USUAL_BLOCKS).filter(|_| last < USUAL_BLOCKS * BLOCK) {
                    Some(usual) => copy_blocks(usual, pattern, last),
                    None => copy_blocks(rest, pattern, last),
                }
            }
            len.into()
        },
    )
}

/// Copies blocks up to the one that holds the byte at `last`.
#[inline(always)]
fn copy_blocks(to: &mut [[u8; BLOCK]], from: &[[u8; BLOCK]], last: usize) {
    for (block, (to, from)) in to.iter_mut().zip(from).enumerate() {
        *to = *from;
        // Or this would become a call of memcpy, which costs half as much again.
        compiler_fence(Ordering::Release);
        if last < (block + 1) * BLOCK {
            break;
        }
    }
}

/// A flow's fields, and their sums in the byte order of [`checksum`].
struct Patch {
    ipv6: [u128; 2],
    /// The source in the upper half.
    ipv4: u64,
    ports: u32,
    of_addresses: u16,
    of_all: u16,
}

impl Patch {
    #[inline(always)]
    fn of(flow: &Flow) -> Self {
        let ipv6 = [flow[Field::Source], flow[Field::Destination]];
        let sum = checksum::sum(ipv6.map(u128::to_be_bytes).as_flattened());
        Self {
            ipv6,
            ipv4: (ipv6[0] as u64) << 32 | ipv6[1] as u64,
            ports: flow.ports(),
            of_addresses: checksum::fold(sum),
            of_all: checksum::fold(sum + u64::from(flow.ports().swap_bytes())),
        }
    }

    #[inline(always)]
    fn add(&mut self, step: &Self) {
        let add = |sum: u16, step: u16| {
            let (sum, carry) = sum.overflowing_add(step);
            sum + u16::from(carry)
        };
        self.ipv6 = [0, 1].map(|end| self.ipv6[end].wrapping_add(step.ipv6[end]));
        self.ipv4 = self.ipv4.wrapping_add(step.ipv4);
        self.ports = self.ports.wrapping_add(step.ports);
        self.of_addresses = add(self.of_addresses, step.of_addresses);
        self.of_all = add(self.of_all, step.of_all);
    }
}

/// Offsets that are known to lie within `N` bytes.
struct FlowPlaces<const N: usize, const IPV6: bool> {
    network: usize,
    checksum: usize,
    /// 1 for UDP, whose checksum is never zero.
    least: u16,
}

impl<const N: usize, const IPV6: bool> FlowPlaces<N, IPV6> {
    const HEADER: usize = if IPV6 { 40 } else { 20 };

    #[inline(always)]
    fn new(template: &Template) -> Self {
        let (network, is_udp) = (template.network().at, template.transport().kind == Kind::Udp);
        let checksum = (network + Self::HEADER + if is_udp { 6 } else { 16 }).min(N - 2);
        Self { network: network.min(N - Self::HEADER - 4), checksum, least: is_udp.into() }
    }

    #[inline(always)]
    fn put(&self, frame: &mut [u8; N], patch: &Patch) {
        let cover = |frame: &mut [u8; N], at: usize, sum: u16, least: u16| {
            let old = u16::from_le_bytes([frame[at], frame[at + 1]]).wrapping_sub(least);
            let (new, borrow) = old.overflowing_sub(sum);
            put(frame, at, new.wrapping_sub(borrow.into()).wrapping_add(least).to_le_bytes());
        };
        if IPV6 {
            put(frame, self.network + 8, patch.ipv6[0].to_be_bytes());
            put(frame, self.network + 24, patch.ipv6[1].to_be_bytes());
        } else {
            put(frame, self.network + 12, patch.ipv4.to_be_bytes());
            cover(frame, self.network + 10, patch.of_addresses, 0);
        }
        put(frame, self.network + Self::HEADER, patch.ports.to_be_bytes());
        cover(frame, self.checksum, patch.of_all, self.least);
    }
}
