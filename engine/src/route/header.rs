//! What the router reads from a frame's IP header.

use crate::datapath::hash::mix;

/// Where the fields lie in a frame.
pub mod at {
    pub const TYPE: usize = 12;
    pub const IP: usize = 14;

    pub const V4_LENGTH: usize = IP + 2;
    pub const V4_FRAGMENT: usize = IP + 6;
    pub const V4_TTL: usize = IP + 8;
    pub const V4_PROTOCOL: usize = IP + 9;
    pub const V4_CHECKSUM: usize = IP + 10;
    pub const V4_SOURCE: usize = IP + 12;
    pub const V4_DESTINATION: usize = IP + 16;
    pub const V4_END: usize = IP + 20;

    pub const V6_LENGTH: usize = IP + 4;
    pub const V6_NEXT: usize = IP + 6;
    pub const V6_HOP_LIMIT: usize = IP + 7;
    pub const V6_SOURCE: usize = IP + 8;
    pub const V6_DESTINATION: usize = IP + 24;
    pub const V6_END: usize = IP + 40;
}

pub const IPV4: [u8; 2] = [0x08, 0x00];
pub const IPV6: [u8; 2] = [0x86, 0xdd];
pub const HOP_BY_HOP: u8 = 0;
/// TCP, UDP and SCTP.
const WITH_PORTS: [u8; 3] = [6, 17, 132];

#[inline(always)]
pub fn field<const N: usize>(frame: &[u8], at: usize) -> &[u8; N] {
    frame.get(at..).and_then(<[u8]>::first_chunk).unwrap_or(const { &[0; N] })
}

#[inline(always)]
pub fn half(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(*field(frame, at))
}

/// Whether an IPv4 header's checksum is right: its words add up to a multiple of 0xffff, as do any
/// wider ones then, since 0xffff divides 2^32 - 1 and 2^64 - 1.
#[inline(always)]
pub fn sums_up(header: &[u8]) -> bool {
    let (wide, rest) = header.as_chunks::<8>();
    let first = rest.first_chunk().map_or(0, |&last| u32::from_ne_bytes(last).into());
    let sum = wide.iter().fold(first, |sum: u64, &word| {
        let (sum, carry) = sum.overflowing_add(u64::from_ne_bytes(word));
        sum + u64::from(carry)
    });
    sum.is_multiple_of(0xffff)
}

/// A flow's bucket, by its addresses and by the ports or the flow label. A fragment has no ports.
#[inline(always)]
pub fn bucket<const N: usize>(frame: &[u8], seed: u64) -> u8 {
    let word = |at| u64::from_ne_bytes(*field(frame, at));
    let ports = |protocol: usize, at| match WITH_PORTS.contains(&field::<1>(frame, protocol)[0]) {
        true => u64::from(u32::from_ne_bytes(*field(frame, at))),
        false => 0,
    };
    let (addresses, rest) = if N == 4 {
        let is_whole = half(frame, at::V4_FRAGMENT) & 0x3fff == 0;
        (word(at::V4_SOURCE), if is_whole { ports(at::V4_PROTOCOL, at::V4_END) } else { 0 })
    } else {
        let part = |index: usize| word(at::V6_SOURCE + 8 * index);
        let label = u32::from_be_bytes(*field(frame, at::IP)) & 0xf_ffff;
        let rest = if label == 0 { ports(at::V6_NEXT, at::V6_END) } else { label.into() };
        (mix(mix(mix(part(0)) ^ part(1)) ^ part(2)) ^ part(3), rest)
    };
    (mix((addresses ^ seed).wrapping_add(rest.wrapping_mul(seed | 1))) >> 56) as u8
}
