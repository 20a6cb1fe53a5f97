//! The kernel's routes, next-hop objects and neighbours, from their netlink messages.

use std::net::IpAddr;

use ringport::MacAddr;
use ringport::forwarding::{attributes, field, find};

use super::trie::Prefix;

pub const RTM_NEWNEXTHOP: u16 = 104;
pub const RTM_DELNEXTHOP: u16 = 105;
pub const RTM_GETNEXTHOP: u16 = 106;
const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTA_NH_ID: u16 = 30;
const RTAX_MTU: u16 = 2;
const RTPROT_RA: u8 = 9;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_BLACKHOLE: u16 = 4;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_ENCAP: u16 = 8;
const NDA_FLAGS_EXT: u16 = 15;
const NTF_EXT_LEARNED: u8 = 0x10;

pub fn number(value: &[u8]) -> Option<u32> {
    field(value, 0).map(u32::from_ne_bytes)
}

fn address(value: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok()
}

/// 0 for IPv4 and 1 for IPv6, from a message's first byte.
pub fn family(body: &[u8]) -> Option<usize> {
    [libc::AF_INET, libc::AF_INET6].iter().position(|&it| body.first() == Some(&(it as u8)))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hop {
    pub interface: u32,
    /// `None` where the destination is a neighbour itself.
    pub gateway: Option<IpAddr>,
    /// Whether it adds a header, as for MPLS or a tunnel.
    pub encapsulates: bool,
}

impl Hop {
    fn of_route(interface: u32, attributes: &[u8]) -> Self {
        // An IPv4 route may have an IPv6 gateway, which comes after its family.
        let via = || find(attributes, RTA_VIA)?.get(2..);
        let gateway = find(attributes, libc::RTA_GATEWAY).or_else(via).and_then(address);
        Self { interface, gateway, encapsulates: find(attributes, RTA_ENCAP).is_some() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// With their weights.
    Hops(Vec<(Hop, u32)>),
    Object(u32),
    Own,
    Blackhole,
    Unreachable,
    Martian,
}

/// Where a route is from, the one that counts most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Table {
    /// What no router may forward.
    Reserved,
    Local,
    /// Routes of the main table for one TOS or source.
    Special,
    Main,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// With the metric. Among one prefix's routes, the lowest counts.
    pub rank: (Table, u32),
    pub way: Way,
    pub mtu: u16,
    /// Whether it is an IPv6 route that forms an equal-cost group with those of its rank.
    pub joins: bool,
    /// The rest of what tells two routes apart.
    pub identity: Vec<u8>,
}

impl Route {
    pub fn reserved(way: Way) -> Self {
        Self { rank: (Table::Reserved, 0), way, mtu: 0, joins: false, identity: Vec::new() }
    }

    /// The family, the prefix and the route, if it is of the main or the local table.
    pub fn parse(body: &[u8]) -> Option<(usize, Prefix, Self)> {
        let [_, length, source_length, tos, table, protocol, scope, kind] = field(body, 0)?;
        let (family, flags, all) = (family(body)?, number(body.get(8..)?)?, body.get(12..)?);
        let table = match find(all, libc::RTA_TABLE).and_then(number).unwrap_or(table.into()) {
            _ if flags & libc::RTM_F_CLONED != 0 => return None,
            255 => Table::Local,
            254 if source_length > 0 || tos > 0 => Table::Special,
            254 => Table::Main,
            _ => return None,
        };
        let (mut destination, mut metric, mut interface) = (IpAddr::from([0; 4]), 0, 0);
        let (mut object, mut paths, mut mtu, mut identity) = (None, None, 0, Vec::new());
        for (attribute, value) in attributes(all) {
            match attribute {
                libc::RTA_DST => destination = address(value)?,
                libc::RTA_PRIORITY => metric = number(value)?,
                libc::RTA_OIF => interface = number(value)?,
                libc::RTA_MULTIPATH => paths = Some(multipath(value)),
                libc::RTA_METRICS => mtu = find(value, RTAX_MTU).and_then(number).unwrap_or(0),
                libc::RTA_SRC => identity.extend(value),
                libc::RTA_PREFSRC if family == 0 => identity.extend(value),
                RTA_NH_ID => object = number(value),
                _ => {}
            }
        }
        let way = match (kind, object) {
            // A route takes on the type of a blackhole object, and loses it if that is replaced.
            (libc::RTN_UNICAST | libc::RTN_BLACKHOLE, Some(id)) => Way::Object(id),
            (libc::RTN_UNICAST, None) => {
                Way::Hops(paths.unwrap_or_else(|| vec![(Hop::of_route(interface, all), 1)]))
            }
            (libc::RTN_BLACKHOLE, None) => Way::Blackhole,
            (libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT | libc::RTN_THROW, _) => Way::Unreachable,
            _ => {
                identity.extend(interface.to_ne_bytes().into_iter().chain([kind]));
                Way::Own
            }
        };
        identity.extend(if family == 0 { [tos, protocol, scope] } else { [source_length, 0, 0] });
        let has_gateways =
            matches!(&way, Way::Hops(hops) if hops.iter().all(|it| it.0.gateway.is_some()));
        let (joins, mtu) =
            (family == 1 && has_gateways && protocol != RTPROT_RA, mtu.min(65_535) as u16);
        let route = Self { rank: (table, metric), way, mtu, joins, identity };
        Some((family, Prefix::new(destination, length), route))
    }
}

fn multipath(mut value: &[u8]) -> Vec<(Hop, u32)> {
    let mut hops = Vec::new();
    while let Some([low, high, _, weight, interface @ ..]) = field::<8>(value, 0) {
        let size = usize::from(u16::from_ne_bytes([low, high]));
        let Some(attributes) = value.get(8..size) else { break };
        hops.push((
            Hop::of_route(u32::from_ne_bytes(interface), attributes),
            u32::from(weight) + 1,
        ));
        value = value.get(size.next_multiple_of(4)..).unwrap_or_default();
    }
    hops
}

/// A next-hop object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Hop(Hop),
    /// Other objects, with their weights.
    Group(Vec<(u32, u32)>),
    Blackhole,
}

impl Object {
    pub fn parse(body: &[u8]) -> Option<(u32, Self)> {
        let attribute = |kind| find(body.get(8..)?, kind);
        let member = |&[id @ .., low, high, _, _]: &[u8; 8]| {
            (u32::from_ne_bytes(id), u32::from(u16::from_le_bytes([low, high])) + 1)
        };
        let object = match attribute(NHA_GROUP) {
            Some(members) => Self::Group(members.as_chunks().0.iter().map(member).collect()),
            None if attribute(NHA_BLACKHOLE).is_some() => Self::Blackhole,
            None => Self::Hop(Hop {
                interface: attribute(NHA_OIF).and_then(number).unwrap_or(0),
                gateway: attribute(NHA_GATEWAY).and_then(address),
                encapsulates: attribute(NHA_ENCAP).is_some(),
            }),
        };
        Some((number(attribute(NHA_ID)?)?, object))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: MacAddr,
    /// Whether the kernel found it, and so must hear that it is in use. That would undo any other.
    pub ages: bool,
}

impl Neighbour {
    /// The way to it, and the entry if its address is known.
    pub fn parse(body: &[u8]) -> Option<(Hop, Option<Self>)> {
        const FIXED: u16 = libc::NUD_PERMANENT | libc::NUD_NOARP;
        const LEARNT: u16 =
            libc::NUD_REACHABLE | libc::NUD_STALE | libc::NUD_DELAY | libc::NUD_PROBE;
        let (state, [flags]) = (u16::from_ne_bytes(field(body, 8)?), field(body, 10)?);
        family(body).filter(|_| flags & libc::NTF_PROXY == 0)?;
        let attribute = |kind| find(body.get(12..)?, kind);
        let (interface, gateway) =
            (number(body.get(4..)?)?, Some(address(attribute(libc::NDA_DST)?)?));
        let is_managed =
            flags & NTF_EXT_LEARNED != 0 || attribute(NDA_FLAGS_EXT).and_then(number) > Some(0);
        let mac = attribute(libc::NDA_LLADDR).and_then(|it| it.try_into().ok()).map(MacAddr);
        let mac = mac.filter(|_| state & (FIXED | LEARNT) != 0);
        let entry = mac.map(|mac| Self { mac, ages: state & LEARNT != 0 && !is_managed });
        Some((Hop { interface, gateway, encapsulates: false }, entry))
    }

    /// The request that does for a neighbour what sending to it would.
    pub fn use_request(hop: Hop) -> Option<Vec<u8>> {
        let (family, address) = match hop.gateway? {
            IpAddr::V4(v4) => (libc::AF_INET, v4.octets().to_vec()),
            IpAddr::V6(v6) => (libc::AF_INET6, v6.octets().to_vec()),
        };
        let header =
            [[family as u8, 0, 0, 0], hop.interface.to_ne_bytes(), [0, 0, libc::NTF_USE, 0]];
        Some(
            [header.as_flattened(), &ringport::forwarding::attribute(libc::NDA_DST, &address)]
                .concat(),
        )
    }
}
