//! Changing a replayed frame's addresses and tags, with its checksums kept right.

use std::net::IpAddr;
use std::str::FromStr;

use ringport::{MacAddr, Packet};

use crate::checksum;
use crate::error::{Error, ErrorKind, Result};
use crate::ethernet::{OUTER_VLAN, VLAN, VLAN_ID, array, be16, group_mac, put};
use crate::layers::{Kind, Layer, layers};
use crate::seal::{checksum_of, seal_ipv4, seal_transport};
use crate::values::{in_family_of, number, prefix};

const ADDRESSES: usize = 12;
const TAG: usize = 4;

/// Moves the addresses of one prefix into another. As text: `10.0.0.0/8=198.18.0.0/15`.
///
/// An address keeps as many of its last bits as the new prefix leaves room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Each is a network, and a mask of its hosts' bits.
    from: (IpAddr, u128),
    to: (IpAddr, u128),
}

impl FromStr for Mapping {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let ends = text.split_once('=').and_then(|(from, to)| prefix(from).zip(prefix(to)));
        let ends = ends.filter(|(from, to)| from.0.is_ipv6() == to.0.is_ipv6());
        let remedy = "write two prefixes or addresses of one family, like 10.0.0.0/8=198.18.0.0/15";
        ends.map(|(from, to)| Self { from, to })
            .ok_or_else(|| Error::new(ErrorKind::Config, remedy))
    }
}

impl Mapping {
    fn apply(&self, address: IpAddr) -> Option<IpAddr> {
        let (Self { from, to }, bits) = (*self, number(address));
        (address.is_ipv6() == from.0.is_ipv6() && bits & !from.1 == number(from.0))
            .then(|| in_family_of(address, number(to.0) | bits & from.1 & to.1))
    }
}

/// What a [`Replay`](crate::Replay) changes in each frame.
///
/// IP addresses are those of the outermost IP header, and of ARP. Frames to a group keep their
/// destinations, unless a [`Mapping`] is from a prefix of groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Rewrite {
    mappings: Vec<Mapping>,
    /// For the first port, and for the second.
    sources: [Option<MacAddr>; 2],
    destinations: [Option<MacAddr>; 2],
    vlan: Option<Option<u16>>,
    distinct_loops: bool,
}

impl Rewrite {
    /// Changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a mapping. The first that holds an address applies.
    pub fn map(mut self, mapping: Mapping) -> Self {
        self.mappings.push(mapping);
        self
    }

    /// The source address of the frames that leave by the first port, and by the second.
    pub fn source_macs(self, macs: [MacAddr; 2]) -> Self {
        Self { sources: macs.map(Some), ..self }
    }

    /// The same for their destination.
    pub fn destination_macs(self, macs: [MacAddr; 2]) -> Self {
        Self { destinations: macs.map(Some), ..self }
    }

    /// Gives the outer tag this id, and a frame with none an 802.1Q tag. `None` removes all tags.
    pub fn vlan(self, id: Option<u16>) -> Self {
        Self { vlan: Some(id.map(|id| id & VLAN_ID)), ..self }
    }

    /// In each loop, lowers the lesser of a packet's addresses by one more and raises the greater,
    /// within their last 16 bits. Both directions of a flow so still match.
    pub fn distinct_loops(self, distinct_loops: bool) -> Self {
        Self { distinct_loops, ..self }
    }

    /// For the port of this `side`, after so many `loops`. `None` if there is no room for a tag.
    pub(super) fn apply(&self, packet: &mut Packet, side: usize, loops: u64) -> Option<()> {
        let loops = if self.distinct_loops { loops } else { 0 };
        let frame = packet.data_mut();
        if !self.mappings.is_empty() || loops > 0 {
            self.readdress(frame, loops);
        }
        let is_unicast = frame.first().is_some_and(|first| first & 1 == 0);
        for (at, mac) in
            [(0, self.destinations[side].filter(|_| is_unicast)), (6, self.sources[side])]
        {
            mac.zip(frame.get_mut(at..at + 6))
                .into_iter()
                .for_each(|(mac, to)| to.copy_from_slice(&mac.0));
        }
        self.vlan.map_or(Some(()), |id| retag(packet, id))
    }

    fn moved(&self, old: [IpAddr; 2], loops: u64) -> [IpAddr; 2] {
        let is_host = |address: IpAddr| group_mac(address).is_none() && !address.is_unspecified();
        let mapped = old.map(|address| {
            let mut mappings =
                self.mappings.iter().filter(|it| is_host(address) || it.from.0.is_multicast());
            mappings.find_map(|it| it.apply(address)).unwrap_or(address)
        });
        [0, 1].map(|end| {
            // The wraps of the last 16 bits go into the greater address, so that loops do not repeat.
            let step = match mapped[end] > mapped[1 - end] {
                true => (loops + (loops >> 16)) as u16,
                false => (loops as u16).wrapping_neg(),
            };
            let bits = number(mapped[end]);
            let moved = in_family_of(
                mapped[end],
                bits >> 16 << 16 | u128::from((bits as u16).wrapping_add(step)),
            );
            if is_host(mapped[end]) { moved } else { mapped[end] }
        })
    }

    fn readdress(&self, frame: &mut [u8], loops: u64) -> Option<()> {
        let mut headers = layers(frame).skip_while(|it| !it.kind.is_ip() && it.kind != Kind::Arp);
        let (ip, transport) = (headers.next()?, headers.next());
        drop(headers);
        let (old, old_sum) = (ip.ends(frame), checksum::sum(&frame[ip.addresses()]));
        let new = self.moved(old, loops);
        for (place, address) in ip.places_of_ends().into_iter().zip(new) {
            let len = place.len();
            frame[place].copy_from_slice(&number(address).to_be_bytes()[16 - len..]);
        }
        if ip.kind == Kind::Arp {
            return Some(());
        }
        group_mac(new[1])
            .filter(|_| new[1] != old[1])
            .into_iter()
            .for_each(|it| put(frame, 0, it.0));
        if ip.kind == Kind::Ipv4 {
            seal_ipv4(&mut frame[ip.at..]);
        }
        correct_checksum(frame, ip, transport?, old_sum)
    }
}

/// A whole packet's checksum is made anew, since the host that was captured may have left it to its
/// card. Of any other only the change is known.
fn correct_checksum(frame: &mut [u8], ip: Layer, transport: Layer, old_sum: u64) -> Option<()> {
    let at = transport.at + checksum_of(transport.kind)?.1;
    let (field, is_udp) = (array::<2>(frame, at)?, transport.kind == Kind::Udp);
    if is_udp && field == [0; 2] {
        return None;
    }
    let end = ip.end(frame);
    if ip.is_plain(frame) && (at + 2..=frame.len()).contains(&end) {
        seal_transport(&mut frame[..end], ip, transport, end, 0);
    } else {
        let old = u64::from(u16::from_le_bytes(checksum::field(old_sum)));
        let sum =
            u64::from(!u16::from_le_bytes(field)) + old + checksum::sum(&frame[ip.addresses()]);
        put(frame, at, checksum::field_of(is_udp, sum));
    }
    Some(())
}

fn retag(packet: &mut Packet, id: Option<u16>) -> Option<()> {
    let is_tag = |frame: &[u8], at| {
        matches!(be16(frame, at), Some(VLAN | OUTER_VLAN)) && frame.len() >= at + 6
    };
    let frame = packet.data_mut();
    match id {
        Some(id) if is_tag(frame, ADDRESSES) => {
            let priority = be16(frame, ADDRESSES + 2)? & !VLAN_ID;
            put(frame, ADDRESSES + 2, (priority | id).to_be_bytes());
        }
        Some(id) => {
            packet.prepend(TAG).ok()?;
            let head = packet.data_mut().get_mut(..ADDRESSES + TAG)?;
            head.copy_within(TAG.., 0);
            put(head, ADDRESSES, (u32::from(VLAN) << 16 | u32::from(id)).to_be_bytes());
        }
        None => {
            let tags = (ADDRESSES..).step_by(TAG).take_while(|&at| is_tag(frame, at)).count();
            frame.copy_within(..ADDRESSES.min(frame.len()), tags * TAG);
            packet.trim_front(tags * TAG).ok()?;
        }
    }
    Some(())
}
