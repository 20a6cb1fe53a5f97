//! Reading and writing Ethernet headers.

use std::net::IpAddr;

use ringport::MacAddr;

pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const ARP: u16 = 0x0806;
pub const VLAN: u16 = 0x8100;
pub const OUTER_VLAN: u16 = 0x88a8;
pub const MPLS: u16 = 0x8847;
/// In a tunnel's header: a whole frame follows.
pub const BRIDGED: u16 = 0x6558;
pub const VLAN_ID: u16 = 0xfff;

#[inline]
pub fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[inline]
pub fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}

#[inline(always)]
pub fn put<const N: usize>(frame: &mut [u8], at: usize, bytes: [u8; N]) {
    frame[at..at + N].copy_from_slice(&bytes);
}

/// The offset of what follows up to two VLAN tags, and its ethertype.
#[inline]
pub fn network_layer(frame: &[u8]) -> Option<(usize, u16)> {
    let mut at = 12;
    while at < 20 && matches!(be16(frame, at)?, VLAN | OUTER_VLAN) {
        at += 4;
    }
    Some((at + 2, be16(frame, at)?))
}

/// The address that frames to a multicast or broadcast `destination` must have.
pub fn group_mac(destination: IpAddr) -> Option<MacAddr> {
    match destination {
        IpAddr::V4(ip) if ip.is_broadcast() => Some(MacAddr::BROADCAST),
        _ if !destination.is_multicast() => None,
        IpAddr::V4(ip) => {
            let [_, a, b, c] = ip.octets();
            Some(MacAddr([1, 0, 0x5e, a & 0x7f, b, c]))
        }
        IpAddr::V6(ip) => {
            let [.., a, b, c, d] = ip.octets();
            Some(MacAddr([0x33, 0x33, a, b, c, d]))
        }
    }
}

/// The priority and id of an 802.1ad tag, and of an 802.1Q tag inside it.
pub type Tags = [Option<u16>; 2];

pub fn header([source, destination]: [MacAddr; 2], tags: Tags, ethertype: u16) -> Vec<u8> {
    let tags = [OUTER_VLAN, VLAN].into_iter().zip(tags).filter_map(|(kind, it)| Some([kind, it?]));
    let words = tags.flatten().chain([ethertype]).flat_map(u16::to_be_bytes);
    destination.0.into_iter().chain(source.0).chain(words).collect()
}
