//! Changing a stack of headers, and making its lengths and checksums right again.

use ringport::MacAddr;

use crate::checksum;
use crate::ethernet::put;
use crate::layers::{GRE_CHECKSUM, ICMPV6, Kind, Layer, TCP, UDP};

pub const HOP_LIMIT: u8 = 64;
pub const DONT_FRAGMENT: u8 = 0x40;

/// For a frame of `len` bytes that starts with `head`, and whose other bytes have the sum `rest`.
/// Unless that is all of it, `head` has an even length.
pub fn seal(head: &mut [u8], layers: &[Layer], len: usize, rest: u64) {
    for (index, &Layer { kind, at }) in layers.iter().enumerate().rev() {
        let length = |header: usize| ((len - at - header) as u16).to_be_bytes();
        match kind {
            Kind::Ipv4 => {
                put(head, at + 2, length(0));
                seal_ipv4(&mut head[at..]);
            }
            Kind::Ipv6 => put(head, at + 4, length(40)),
            Kind::Gtp => put(head, at + 2, length(8)),
            Kind::Gre if head[at] & GRE_CHECKSUM != 0 => {
                put(head, at + 4, [0; 2]);
                let field = checksum::field(checksum::sum(&head[at..]) + rest);
                put(head, at + 4, field);
            }
            Kind::Udp | Kind::Tcp | Kind::Icmpv6 => {
                if kind == Kind::Udp {
                    put(head, at + 4, length(0));
                }
                seal_transport(head, layers[index - 1], layers[index], len, rest);
            }
            _ => {}
        }
    }
}

pub fn seal_ipv4(ip: &mut [u8]) {
    put(ip, 10, [0; 2]);
    let header = (usize::from(ip[0] & 15) * 4).min(ip.len());
    let field = checksum::field(checksum::sum(&ip[..header]));
    put(ip, 10, field);
}

/// The protocol and the checksum's offset, for a header whose checksum covers the IP addresses.
pub fn checksum_of(kind: Kind) -> Option<(u8, usize)> {
    match kind {
        Kind::Tcp => Some((TCP, 16)),
        Kind::Udp => Some((UDP, 6)),
        Kind::Icmpv6 => Some((ICMPV6, 2)),
        _ => None,
    }
}

pub fn seal_transport(head: &mut [u8], ip: Layer, transport: Layer, len: usize, rest: u64) {
    let Some((protocol, offset)) = checksum_of(transport.kind) else { return };
    put(head, transport.at + offset, [0; 2]);
    let sum = checksum::pseudo_header(&head[ip.addresses()], protocol, len - transport.at)
        + checksum::sum(&head[transport.at..]);
    put(head, transport.at + offset, checksum::field_of(protocol == UDP, sum + rest));
}

/// Turns headers that arrived into those of an answer from `own`. A tunnel keeps its ports and its
/// id, and ports are swapped only if they are the last of `layers`. Seal it afterwards.
pub fn reflect(head: &mut [u8], layers: &[Layer], own: MacAddr) {
    for (index, &layer @ Layer { kind, at }) in layers.iter().enumerate() {
        match kind {
            Kind::Ethernet => {
                head.copy_within(at + 6..at + 12, at);
                put(head, at + 6, own.0);
            }
            Kind::Label => head[at + 3] = HOP_LIMIT,
            Kind::Ipv4 => {
                put(head, at + 4, [0, 0, DONT_FRAGMENT, 0, HOP_LIMIT]);
                head[layer.addresses()].rotate_left(4);
            }
            Kind::Ipv6 => {
                head[at + 1] &= 0xf0;
                put(head, at + 2, [0, 0]);
                head[at + 7] = HOP_LIMIT;
                head[layer.addresses()].rotate_left(16);
            }
            Kind::Tcp | Kind::Udp if index + 1 == layers.len() => head[at..at + 4].rotate_left(2),
            _ => {}
        }
    }
}

/// Gives every IP header this DSCP, and every label its class.
pub fn set_dscp(head: &mut [u8], layers: &[Layer], dscp: u8) {
    for &Layer { kind, at } in layers {
        match kind {
            Kind::Label => head[at + 2] = head[at + 2] & 0xf1 | dscp >> 3 << 1,
            Kind::Ipv4 => head[at + 1] = dscp << 2,
            Kind::Ipv6 => put(head, at, [0x60 | dscp >> 2, dscp << 6 | head[at + 1] & 15]),
            _ => {}
        }
    }
}

/// Gives each UDP tunnel a source port that depends on the flow inside, whose IP and transport
/// headers are the last of `layers`. So a network can spread the flows.
pub fn set_entropy(head: &mut [u8], layers: &[Layer]) {
    let [outer @ .., ip, transport] = layers else { return };
    for udp in outer.iter().filter(|layer| layer.kind == Kind::Udp) {
        let flow = head[ip.addresses()].iter().chain(&head[transport.at..][..4]);
        let hash = flow.fold(0u32, |hash, &it| (hash ^ u32::from(it)).wrapping_mul(0x9e37_79b1));
        put(head, udp.at, (0xc000 | (hash >> 18) as u16).to_be_bytes());
    }
}
