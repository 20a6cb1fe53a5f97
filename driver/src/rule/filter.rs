//! Which frames a rule or a capture is for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Not, RangeInclusive};

use crate::common::headers::{CUSTOMER_TAG, IPV4, IPV6, SERVICE_TAG, TCP, UDP};
use crate::{Error, Headers, MacAddr, Result, TunnelKind};

/// The most tests in one filter.
pub(super) const MAX_TESTS: usize = 64;

/// A condition on a frame's headers, for a [`Rule`](crate::Rule) or to apply in software.
///
/// As text it reads like tcpdump's: `udp dst port 53 and src net 10.0.0.0/8`. Unlike tcpdump's, it
/// looks past VLAN tags without being told to.
///
/// ```
/// let filter: ringport::Filter = "arp or icmp".parse()?;
/// let mut frame = [0; 60];
/// assert!(!filter.matches(&frame));
/// frame[12..14].copy_from_slice(&[0x08, 0x06]);
/// assert!(filter.matches(&frame));
/// # Ok::<(), ringport::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[must_use]
pub struct Filter(pub(super) Node);

/// A list has two items or more and none of its own kind, and `Not` holds no `Not`. So filters
/// that print alike are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Node {
    Test(Test),
    And(Vec<Node>),
    Or(Vec<Node>),
    Not(Box<Node>),
    /// Holds of the headers inside a tunnel.
    Inner(Box<Node>),
    /// Holds of an address in the forwarder's set of this name.
    Set(Side, Box<str>),
}

/// Whether the set of a name holds an address.
pub(crate) type InSet<'a> = &'a dyn Fn(&str, IpAddr) -> bool;
pub(super) const NO_SETS: InSet<'static> = &|_, _| false;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Side {
    Source,
    Destination,
    Either,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Test {
    Any,
    Mac(Side, MacAddr),
    Multicast,
    Tagged,
    Vlan(u16),
    VlanPriority(u8),
    Ethertype(u16),
    Net(Side, IpAddr, u8),
    Dscp(u8),
    Protocol(u8),
    Ports(Side, u16, u16),
    Vxlan(u32),
}

impl Filter {
    pub(super) fn test(test: Test) -> Self {
        Self(Node::Test(test))
    }

    /// Every frame.
    pub fn any() -> Self {
        Self::test(Test::Any)
    }

    /// Frames from this MAC address.
    pub fn src_mac(mac: MacAddr) -> Self {
        Self::test(Test::Mac(Side::Source, mac))
    }

    /// Frames to this MAC address.
    pub fn dst_mac(mac: MacAddr) -> Self {
        Self::test(Test::Mac(Side::Destination, mac))
    }

    /// Frames to a group MAC address, broadcast included.
    pub fn multicast() -> Self {
        Self::test(Test::Multicast)
    }

    /// Frames whose first tag is an 802.1Q one.
    pub fn tagged() -> Self {
        Self::test(Test::Tagged)
    }

    /// Tagged frames with this VLAN id, 0 to 4095.
    pub fn vlan(id: u16) -> Self {
        Self::test(Test::Vlan(id))
    }

    /// Tagged frames with this priority, 0 to 7.
    pub fn vlan_priority(priority: u8) -> Self {
        Self::test(Test::VlanPriority(priority))
    }

    /// Frames with this ethertype after their tags.
    pub fn ethertype(ethertype: u16) -> Self {
        Self::test(Test::Ethertype(ethertype))
    }

    /// IPv4 packets.
    pub fn ipv4() -> Self {
        Self::ethertype(IPV4)
    }

    /// IPv6 packets.
    pub fn ipv6() -> Self {
        Self::ethertype(IPV6)
    }

    /// Packets whose source address shares its first `prefix` bits with `address`.
    pub fn src_net(address: impl Into<IpAddr>, prefix: u8) -> Self {
        Self::net(Side::Source, address.into(), prefix)
    }

    /// Packets whose destination address shares its first `prefix` bits with `address`.
    pub fn dst_net(address: impl Into<IpAddr>, prefix: u8) -> Self {
        Self::net(Side::Destination, address.into(), prefix)
    }

    /// Packets whose source address is in the set of prefixes of this name. A port alone refuses
    /// that: sets belong to `ringport-engine`.
    pub fn src_set(name: &str) -> Self {
        Self::set(Side::Source, name)
    }

    /// Packets whose destination address is in that set.
    pub fn dst_set(name: &str) -> Self {
        Self::set(Side::Destination, name)
    }

    pub(super) fn set(side: Side, name: &str) -> Self {
        Self(Node::Set(side, name.into()))
    }

    pub(super) fn net(side: Side, address: IpAddr, prefix: u8) -> Self {
        let bits = leading_bits(address) & prefix_mask(prefix);
        let network = match address {
            IpAddr::V4(_) => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
        };
        Self::test(Test::Net(side, network, prefix))
    }

    /// IPv4 and IPv6 packets with this DSCP, 0 to 63.
    pub fn dscp(dscp: u8) -> Self {
        Self::test(Test::Dscp(dscp))
    }

    /// IPv4 and IPv6 packets of this protocol, fragments included.
    pub fn protocol(protocol: u8) -> Self {
        Self::test(Test::Protocol(protocol))
    }

    /// TCP over IPv4 or IPv6.
    pub fn tcp() -> Self {
        Self::protocol(TCP)
    }

    /// UDP over IPv4 or IPv6.
    pub fn udp() -> Self {
        Self::protocol(UDP)
    }

    /// TCP and UDP packets from these ports. No fragment matches, not even the first.
    pub fn src_ports(ports: RangeInclusive<u16>) -> Self {
        Self::test(Test::Ports(Side::Source, *ports.start(), *ports.end()))
    }

    /// TCP and UDP packets to these ports. No fragment matches, not even the first.
    pub fn dst_ports(ports: RangeInclusive<u16>) -> Self {
        Self::test(Test::Ports(Side::Destination, *ports.start(), *ports.end()))
    }

    /// VXLAN packets to UDP port 4789 with this network id, which has 24 bits.
    pub fn vxlan(id: u32) -> Self {
        Self::test(Test::Vxlan(id))
    }

    /// VXLAN, Geneve and GRE packets whose inner frame or IP packet matches `filter`, which has no
    /// such test itself.
    pub fn inner(filter: Self) -> Self {
        Self(Node::Inner(Box::new(filter.0)))
    }

    /// Frames that match both.
    pub fn and(self, other: Self) -> Self {
        let items = |node| if let Node::And(items) = node { items } else { vec![node] };
        let mut all = items(self.0);
        all.extend(items(other.0));
        Self(Node::And(all))
    }

    /// Frames that match either.
    pub fn or(self, other: Self) -> Self {
        let items = |node| if let Node::Or(items) = node { items } else { vec![node] };
        let mut all = items(self.0);
        all.extend(items(other.0));
        Self(Node::Or(all))
    }

    /// Whether `frame`, which starts at its Ethernet header, matches. A test of a header that is
    /// missing or cut short fails. This neither allocates nor panics. Sets count as empty.
    pub fn matches(&self, frame: &[u8]) -> bool {
        self.0.holds(&Headers::parse(frame), NO_SETS)
    }

    /// The same, where `in_set` says whether the set of a name holds an address.
    pub fn matches_with(&self, frame: &[u8], in_set: impl Fn(&str, IpAddr) -> bool) -> bool {
        self.0.holds(&Headers::parse(frame), &in_set)
    }

    /// The names of the sets that it tests.
    pub fn sets(&self) -> Vec<&str> {
        fn add<'a>(node: &'a Node, names: &mut Vec<&'a str>) {
            match node {
                Node::And(items) | Node::Or(items) => items.iter().for_each(|it| add(it, names)),
                Node::Not(inner) | Node::Inner(inner) => add(inner, names),
                Node::Set(_, name) => names.push(name),
                Node::Test(_) => {}
            }
        }
        let mut names = Vec::new();
        add(&self.0, &mut names);
        names
    }

    /// Refuses too many tests, and values that do not fit their fields.
    pub(super) fn check(&self) -> Result<()> {
        let (mut waiting, mut tests) = (vec![(&self.0, false)], 0);
        while let Some((node, is_inner)) = waiting.pop() {
            match node {
                Node::And(items) | Node::Or(items) => {
                    waiting.extend(items.iter().map(|item| (item, is_inner)));
                }
                Node::Not(inner) => waiting.push((inner, is_inner)),
                Node::Inner(_) if is_inner => {
                    return Err(Error::config("`inner` is inside `inner`", "test one tunnel deep"));
                }
                Node::Inner(inner) => waiting.push((inner, true)),
                Node::Set(_, name) if !is_word(name) => {
                    return Err(Error::config("a set has no name", "write it like @blocked"));
                }
                Node::Set(..) => tests += 1,
                Node::Test(test) => {
                    test.check()?;
                    tests += 1;
                }
            }
        }
        if tests > MAX_TESTS {
            let remedy = format!("use at most {MAX_TESTS}");
            return Err(Error::config(format!("it has {tests} tests"), remedy));
        }
        Ok(())
    }
}

/// Frames that do not match. A card cannot test this, so with it a port's rules run in software.
impl Not for Filter {
    type Output = Self;

    fn not(self) -> Self {
        Self(if let Node::Not(inner) = self.0 { *inner } else { Node::Not(Box::new(self.0)) })
    }
}

impl Node {
    pub(super) fn holds(&self, headers: &Headers<'_>, in_set: InSet<'_>) -> bool {
        match self {
            Self::Test(test) => test.holds(headers).unwrap_or(false),
            Self::And(items) => items.iter().all(|item| item.holds(headers, in_set)),
            Self::Or(items) => items.iter().any(|item| item.holds(headers, in_set)),
            Self::Not(inner) => !inner.holds(headers, in_set),
            Self::Inner(node) => headers.inner().is_some_and(|inner| node.holds(&inner, in_set)),
            Self::Set(side, name) => headers
                .addresses()
                .is_some_and(|both| side.of(&both.into()).iter().any(|&ip| in_set(name, ip))),
        }
    }
}

impl Side {
    /// This side's share of a pair that has the source first.
    pub(super) fn of<T>(self, pair: &[T; 2]) -> &[T] {
        match self {
            Self::Source => &pair[..1],
            Self::Destination => &pair[1..],
            Self::Either => pair,
        }
    }
}

impl Test {
    /// `None` if the frame lacks the header.
    fn holds(self, frame: &Headers<'_>) -> Option<bool> {
        let macs = || Some([frame.source_mac()?, frame.destination_mac()?]);
        Some(match self {
            Self::Any => true,
            Self::Mac(side, mac) => side.of(&macs()?).contains(&mac),
            Self::Multicast => macs()?[1].is_multicast(),
            Self::Tagged => frame.vlan().is_some(),
            Self::Vlan(id) => frame.vlan()? & 0xfff == id,
            Self::VlanPriority(priority) => frame.vlan()? >> 13 == u16::from(priority),
            Self::Ethertype(ethertype) => frame.ethertype()? == ethertype,
            Self::Net(side, network, prefix) => {
                side.of(&frame.addresses()?.into()).iter().any(|&ip: &IpAddr| {
                    ip.is_ipv4() == network.is_ipv4()
                        && leading_bits(ip) & prefix_mask(prefix) == leading_bits(network)
                })
            }
            Self::Dscp(dscp) => frame.dscp()? == dscp,
            Self::Protocol(protocol) => frame.protocol()? == protocol,
            Self::Ports(side, first, last) => {
                side.of(&frame.ports()?.into()).iter().any(|port| (first..=last).contains(port))
            }
            Self::Vxlan(id) => vxlan_id(frame)? == id,
        })
    }

    fn check(self) -> Result<()> {
        match self {
            Self::Vlan(id) => within("vlan", id.into(), 0..=4095),
            Self::VlanPriority(priority) => within("pcp", priority.into(), 0..=7),
            Self::Dscp(dscp) => within("dscp", dscp.into(), 0..=63),
            Self::Vxlan(id) => within("vxlan", id, 0..=0xff_ffff),
            Self::Net(_, ip, prefix) => within("the prefix", prefix.into(), 0..=width(ip).into()),
            Self::Ports(_, first, last) => {
                within("the last port", last.into(), first.into()..=65_535)
            }
            Self::Ethertype(tag @ (CUSTOMER_TAG | SERVICE_TAG)) => Err(Error::config(
                format!("`{tag:#06x}` starts a tag, and `ether proto` looks past tags"),
                "use `vlan`",
            )),
            _ => Ok(()),
        }
    }
}

/// Whether a name would be read back as it is printed.
pub(super) fn is_word(name: &str) -> bool {
    let breaks = |letter: char| letter.is_whitespace() || "+,()!&|=@".contains(letter);
    !name.is_empty() && !name.contains(breaks)
}

pub(super) fn vxlan_id(headers: &Headers<'_>) -> Option<u32> {
    headers.tunnel().filter(|tunnel| tunnel.kind == TunnelKind::Vxlan)?.id
}

pub(super) fn within(what: &str, value: u32, allowed: RangeInclusive<u32>) -> Result<()> {
    let allowed = *allowed.start() as usize..=*allowed.end() as usize;
    if allowed.contains(&(value as usize)) {
        return Ok(());
    }
    crate::common::count::number(what, &value.to_string(), allowed).map(drop)
}

/// The number of bits in an address.
pub(super) fn width(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// An address of either family, moved to the top of 128 bits.
pub(super) fn leading_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

pub(super) fn prefix_mask(prefix: u8) -> u128 {
    !u128::MAX.checked_shr(prefix.into()).unwrap_or(0)
}
