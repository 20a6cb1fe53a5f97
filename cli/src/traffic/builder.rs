//! Makes one send queue's packets.
//!
//! Each packet is written whole from its number alone. Nothing is assumed of what a buffer held
//! before, so the pool's recycling cannot change which flows are sent.

use std::sync::Arc;

use ringport::{Burst, Packet, Pool};

use super::flows::Flows;
use super::frame::{HEAD, Layout, Template, put};
use super::signature::{self, Signature};
use super::sizes::gcd;

/// A cycle of up to this many heads is made once; a longer one is made piece by piece.
const LONGEST_TABLE: u64 = 65_536;
const PIECE: u64 = 256;

/// What a run sends.
pub struct Traffic {
    pub template: Template,
    pub flows: Flows,
    /// Without the FCS, in the order of sending.
    pub lengths: Vec<usize>,
}

/// One queue's part of a run: it sends packets `index`, `index + of`, and so on.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub index: u64,
    pub of: u64,
}

impl Share {
    pub fn part_of(self, total: u64) -> u64 {
        total / self.of + u64::from(self.index < total % self.of)
    }
}

#[repr(align(16))]
struct Head {
    bytes: [u8; HEAD],
    len: u16,
}

/// Fills empty packets from heads, with a first counter and a time.
type Fill = fn(&mut [Packet], &[Head], &[u8], u64, u32);

pub struct Builder {
    traffic: Arc<Traffic>,
    share: Share,
    stream: u16,
    heads: Vec<Head>,
    /// Whether `heads` is a whole number of cycles.
    repeats: bool,
    next_head: usize,
    built: u64,
    fill: Fill,
    /// For frames that take several buffers.
    scratch: Option<Vec<u8>>,
}

#[inline(always)]
fn write(frame: &mut [u8], layout: Layout, head: &Head, body: &[u8], counter: u64, time: u32) {
    let (shortest, len) = (layout.shortest(), frame.len());
    if len < shortest {
        return;
    }
    let copied = shortest.min(HEAD);
    frame[..copied].copy_from_slice(&head.bytes[..copied]);
    if len > copied
        && let Some(rest) = body.get(copied..len)
    {
        frame[copied..].copy_from_slice(rest);
    }
    put(frame, layout.counter(), counter.to_le_bytes());
    put(frame, layout.stamp(), time.to_le_bytes());
}

/// One copy for each layout makes every offset and the head's length a constant.
fn fill<const TAGGED: bool, const IPV6: bool, const TCP: bool>(
    packets: &mut [Packet],
    heads: &[Head],
    body: &[u8],
    mut counter: u64,
    time: u32,
) {
    let layout = Layout { tagged: TAGGED, ipv6: IPV6, tcp: TCP };
    for (packet, head) in packets.iter_mut().zip(heads) {
        if let Ok(frame) = packet.append(head.len.into()) {
            write(frame, layout, head, body, counter, time);
        }
        counter = counter.wrapping_add(signature::STEP);
    }
}

fn fill_for(layout: Layout) -> Fill {
    match (layout.tagged, layout.ipv6, layout.tcp) {
        (false, false, false) => fill::<false, false, false>,
        (false, false, true) => fill::<false, false, true>,
        (false, true, false) => fill::<false, true, false>,
        (false, true, true) => fill::<false, true, true>,
        (true, false, false) => fill::<true, false, false>,
        (true, false, true) => fill::<true, false, true>,
        (true, true, false) => fill::<true, true, false>,
        (true, true, true) => fill::<true, true, true>,
    }
}

impl Builder {
    pub fn new(traffic: Arc<Traffic>, share: Share, stream: u16, buffer_size: usize) -> Self {
        let flows = traffic.flows.count / gcd(traffic.flows.count, share.of);
        let sizes = traffic.lengths.len() as u64;
        let cycle = (flows / gcd(flows, sizes)).saturating_mul(sizes);
        let longest = traffic.lengths.iter().copied().max().unwrap_or(0);
        let mut builder = Self {
            fill: fill_for(traffic.template.layout),
            scratch: (longest > buffer_size).then(|| vec![0; longest]),
            repeats: cycle <= LONGEST_TABLE,
            heads: Vec::new(),
            next_head: 0,
            built: 0,
            traffic,
            share,
            stream,
        };
        builder.make_heads(if builder.repeats { PIECE.next_multiple_of(cycle) } else { PIECE });
        builder
    }

    /// How many packets it has made.
    pub fn built(&self) -> u64 {
        self.built
    }

    fn make_heads(&mut self, count: u64) {
        let Traffic { template, flows, lengths } = &*self.traffic;
        let head = |number: u64| {
            let flow = flows.nth((number * self.share.of + self.share.index) % flows.count);
            let len = lengths[(number % lengths.len() as u64) as usize];
            Head { bytes: template.head(flow, len), len: len as u16 }
        };
        self.heads.clear();
        self.heads.extend((self.built..self.built + count).map(head));
    }

    /// Appends the next `count` packets to `burst`, or as many as it and the pool have room for.
    pub fn build(&mut self, pool: &Pool, burst: &mut Burst, mut count: usize, now: u64) {
        let time = signature::time(now);
        while count > 0 {
            if self.next_head == self.heads.len() {
                self.next_head = 0;
                if !self.repeats {
                    self.make_heads(PIECE);
                }
            }
            let signature = Signature { stream: self.stream, sequence: self.built as u32, time };
            let (counter, run) = signature.counter();
            let (heads, template) = (&self.heads[self.next_head..], &self.traffic.template);
            let before = burst.len();
            if let Some(scratch) = &mut self.scratch {
                let frame = &mut scratch[..heads[0].len.into()];
                write(frame, template.layout, &heads[0], &template.body, counter, time);
                drop(pool.alloc_from(frame).map(|packet| burst.push(packet)));
            } else {
                pool.alloc_burst(burst, count.min(run).min(heads.len()));
                (self.fill)(&mut burst[before..], heads, &template.body, counter, time);
            }
            let made = burst.len() - before;
            if made == 0 {
                return;
            }
            self.next_head += made;
            self.built += made as u64;
            count -= made;
        }
    }
}
