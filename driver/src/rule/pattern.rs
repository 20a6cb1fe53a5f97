//! A filter as a card holds it: a list of patterns, each a value under a mask.

use std::array;

use super::filter::{Node, Test, leading_bits, prefix_mask};
use crate::common::headers::{GENEVE_PORT, GRE, VXLAN_PORT};
pub(crate) use crate::common::headers::{IPV4, IPV6, TCP, UDP};
use crate::{Error, Filter, MacAddr, Result};

/// The most patterns that one filter may become.
const MAX_ALTERNATIVES: usize = 1024;

/// All the fields, packed.
pub(crate) type Bits = [u128; WORDS];
pub(crate) const WORDS: usize = 6;

/// Where a header field lies in [`Bits`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Field {
    word: usize,
    shift: u32,
    pub width: u32,
}

impl Field {
    pub const DST_MAC: Self = Self::at(0, 0, 48);
    pub const SRC_MAC: Self = Self::at(0, 48, 48);
    pub const ETHERTYPE: Self = Self::at(0, 96, 16);
    /// Priority, DEI and id.
    pub const TAG: Self = Self::at(0, 112, 16);
    /// An IPv4 address takes the top 32 bits.
    pub const SRC_IP: Self = Self::at(1, 0, 128);
    pub const DST_IP: Self = Self::at(2, 0, 128);
    /// DSCP and ECN.
    pub const TOS: Self = Self::at(3, 0, 8);
    pub const PROTOCOL: Self = Self::at(3, 8, 8);
    pub const SRC_PORT: Self = Self::at(3, 16, 16);
    pub const DST_PORT: Self = Self::at(3, 32, 16);
    pub const VXLAN_ID: Self = Self::at(3, 48, 24);
    /// No filter tests it, but the IPv6 spec has a place for it.
    pub const FLOW_LABEL: Self = Self::at(3, 122, 6);
    /// Of the packet in a tunnel: 1 for IPv4 and 2 for IPv6, with or without an Ethernet header.
    pub const INNER_FAMILY: Self = Self::at(3, 120, 2);
    pub const INNER_SRC_IP: Self = Self::at(4, 0, 128);
    pub const INNER_DST_IP: Self = Self::at(5, 0, 128);
    pub const INNER_TOS: Self = Self::at(3, 72, 8);
    pub const INNER_PROTOCOL: Self = Self::at(3, 80, 8);
    pub const INNER_SRC_PORT: Self = Self::at(3, 88, 16);
    pub const INNER_DST_PORT: Self = Self::at(3, 104, 16);

    /// The fields from the IP header on, outer and inner.
    pub const LAYERED: [[Self; 2]; 6] = [
        [Self::SRC_IP, Self::INNER_SRC_IP],
        [Self::DST_IP, Self::INNER_DST_IP],
        [Self::PROTOCOL, Self::INNER_PROTOCOL],
        [Self::TOS, Self::INNER_TOS],
        [Self::DST_PORT, Self::INNER_DST_PORT],
        [Self::SRC_PORT, Self::INNER_SRC_PORT],
    ];

    /// Each comes after those that decide whether a frame has it.
    pub const TESTED: [Self; 18] = [
        Self::DST_MAC,
        Self::SRC_MAC,
        Self::ETHERTYPE,
        Self::PROTOCOL,
        Self::TOS,
        Self::SRC_IP,
        Self::DST_IP,
        Self::TAG,
        Self::SRC_PORT,
        Self::DST_PORT,
        Self::VXLAN_ID,
        Self::INNER_FAMILY,
        Self::INNER_PROTOCOL,
        Self::INNER_TOS,
        Self::INNER_SRC_IP,
        Self::INNER_DST_IP,
        Self::INNER_SRC_PORT,
        Self::INNER_DST_PORT,
    ];

    const fn at(word: usize, shift: u32, width: u32) -> Self {
        Self { word, shift, width }
    }

    pub fn ones(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }

    pub fn of(self, bits: &Bits) -> u128 {
        bits[self.word] >> self.shift & self.ones()
    }
}

/// Matches the frames that have every masked field, with these values under the mask.
///
/// No value bit lies outside the mask. IP fields are masked only with a whole IP ethertype, and
/// ports only with a whole protocol, as the kernel demands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Pattern {
    pub value: Bits,
    pub mask: Bits,
}

impl Pattern {
    pub const ANY: Self = Self { value: [0; _], mask: [0; _] };

    /// Also demands `value` under `mask`, in bits that were free.
    pub fn with_bits(mut self, field: Field, value: u128, mask: u128) -> Self {
        let mask = mask & field.ones();
        self.value[field.word] |= (value & mask) << field.shift;
        self.mask[field.word] |= mask << field.shift;
        self
    }

    pub fn with(self, field: Field, value: impl Into<u128>) -> Self {
        self.with_bits(field, value.into(), u128::MAX)
    }

    pub fn mac(field: Field, mac: MacAddr) -> Self {
        Self::ANY.with(field, mac.0.iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte)))
    }

    pub fn multicast() -> Self {
        Self::ANY.with_bits(Field::DST_MAC, 1 << 40, 1 << 40)
    }

    pub fn families() -> [Self; 2] {
        [IPV4, IPV6].map(|ethertype| Self::ANY.with(Field::ETHERTYPE, ethertype))
    }

    pub fn transports() -> [Self; 4] {
        array::from_fn(|n| Self::families()[n / 2].with(Field::PROTOCOL, [TCP, UDP][n % 2]))
    }

    /// The IP packets that a card looks inside.
    pub fn tunnels() -> impl Iterator<Item = Self> {
        Self::families().into_iter().flat_map(|ip| {
            let udp = |port| ip.with(Field::PROTOCOL, UDP).with(Field::DST_PORT, port);
            [udp(VXLAN_PORT), udp(GENEVE_PORT), ip.with(Field::PROTOCOL, GRE)]
        })
    }

    /// The same tests of the packet in a tunnel, if they are of IP and nothing below it.
    pub fn inside(&self) -> Option<Self> {
        let family = Self::families().iter().position(|ip| self.implies(ip))?;
        let inside = |all: Self, [outer, inner]: [Field; 2]| {
            all.with_bits(inner, outer.of(&self.value), outer.of(&self.mask))
        };
        let unmovable = [Field::DST_MAC, Field::SRC_MAC, Field::TAG, Field::VXLAN_ID];
        let start = Self::ANY.with(Field::INNER_FAMILY, family as u8 + 1);
        (!unmovable.iter().any(|&field| self.tests(field)))
            .then(|| Field::LAYERED.into_iter().fold(start, inside))
    }

    pub fn tests(&self, field: Field) -> bool {
        field.of(&self.mask) != 0
    }

    /// Whether every frame that matches this one matches `wider`.
    pub fn implies(&self, wider: &Self) -> bool {
        self.and(wider) == Some(*self)
    }

    /// Whether some frame could match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        (0..WORDS).all(|n| (self.value[n] ^ other.value[n]) & self.mask[n] & other.mask[n] == 0)
    }

    /// The frames that match both.
    pub fn and(&self, other: &Self) -> Option<Self> {
        self.overlaps(other).then(|| Self {
            value: array::from_fn(|n| self.value[n] | other.value[n]),
            mask: array::from_fn(|n| self.mask[n] | other.mask[n]),
        })
    }
}

/// Cuts `first..=last` into aligned blocks, as values and masks. No mask is empty within `width`
/// bits, since an empty one would also match frames that lack the field.
pub(crate) fn blocks(first: u32, last: u32, width: u32) -> Vec<(u128, u128)> {
    let (mut blocks, mut next) = (Vec::new(), first);
    while next <= last {
        let free_bits = next.trailing_zeros().min((last - next + 1).ilog2()).min(width - 1);
        blocks.push((next.into(), u128::MAX << free_bits));
        next += 1 << free_bits;
    }
    blocks
}

/// Patterns that together match what a checked `filter` does. They may overlap.
pub(crate) fn alternatives(filter: &Filter) -> Result<Vec<Pattern>> {
    of_node(&filter.0)
}

pub(super) fn of_node(node: &Node) -> Result<Vec<Pattern>> {
    match node {
        Node::Test(test) => Ok(of_test(*test)),
        Node::Or(items) => items
            .iter()
            .try_fold(Vec::new(), |so_far, item| bounded(so_far.into_iter().chain(of_node(item)?))),
        Node::And(items) => items.iter().try_fold(vec![Pattern::ANY], |so_far, item| {
            let next = of_node(item)?;
            bounded(so_far.iter().flat_map(|one| next.iter().filter_map(|other| one.and(other))))
        }),
        Node::Inner(inner) => {
            let inside: Option<Vec<_>> = of_node(inner)?.iter().map(Pattern::inside).collect();
            let inside = inside.ok_or_else(|| {
                let reason = "inside a tunnel, a card tests only IP and what follows";
                Error::config(reason, "test inner addresses, protocols and ports alone")
            })?;
            let within = |tunnel: Pattern| inside.iter().filter_map(move |it| tunnel.and(it));
            bounded(Pattern::tunnels().flat_map(within))
        }
        Node::Set(..) => Err(Error::config("a card has no sets", "give the prefixes themselves")),
        Node::Not(_) => Err(Error::config(
            "a card cannot test `not`",
            "give the exception a rule of its own, before this one",
        )),
    }
}

fn bounded(patterns: impl Iterator<Item = Pattern>) -> Result<Vec<Pattern>> {
    let mut patterns: Vec<Pattern> = patterns.take(MAX_ALTERNATIVES + 1).collect();
    if patterns.len() > MAX_ALTERNATIVES {
        return Err(Error::config(
            format!("it has more than {MAX_ALTERNATIVES} alternatives"),
            "name the protocol and the IP version, or use fewer port ranges and `or`s",
        ));
    }
    patterns.sort_unstable();
    patterns.dedup();
    Ok(patterns)
}

fn of_test(test: Test) -> Vec<Pattern> {
    let tag = |value: u16, mask| Pattern::ANY.with_bits(Field::TAG, value.into(), mask);
    match test {
        Test::Any => vec![Pattern::ANY],
        Test::Mac(side, mac) => {
            let fields = side.of(&[Field::SRC_MAC, Field::DST_MAC]);
            fields.iter().map(|&field| Pattern::mac(field, mac)).collect()
        }
        Test::Multicast => vec![Pattern::multicast()],
        // Only a mask on the tag demands one, so take both values of one bit.
        Test::Tagged => vec![tag(0, 0x1000), tag(0x1000, 0x1000)],
        Test::Vlan(id) => vec![tag(id, 0xfff)],
        Test::VlanPriority(priority) => vec![tag(u16::from(priority) << 13, 0xe000)],
        Test::Ethertype(ethertype) => vec![Pattern::ANY.with(Field::ETHERTYPE, ethertype)],
        Test::Net(side, network, prefix) => {
            let family = Pattern::families()[usize::from(network.is_ipv6())];
            let net = |&field| family.with_bits(field, leading_bits(network), prefix_mask(prefix));
            side.of(&[Field::SRC_IP, Field::DST_IP]).iter().map(net).collect()
        }
        Test::Dscp(dscp) => {
            let tos = u128::from(dscp) << 2;
            Pattern::families().map(|ip| ip.with_bits(Field::TOS, tos, 0xfc)).into()
        }
        Test::Protocol(protocol) => {
            Pattern::families().map(|ip| ip.with(Field::PROTOCOL, protocol)).into()
        }
        Test::Ports(side, first, last) => {
            let mut patterns = Vec::new();
            for &field in side.of(&[Field::SRC_PORT, Field::DST_PORT]) {
                for (value, mask) in blocks(first.into(), last.into(), field.width) {
                    patterns
                        .extend(Pattern::transports().map(|l4| l4.with_bits(field, value, mask)));
                }
            }
            patterns
        }
        Test::Vxlan(id) => {
            let udp = Pattern::families().map(|ip| ip.with(Field::PROTOCOL, UDP));
            udp.map(|udp| udp.with(Field::DST_PORT, VXLAN_PORT).with(Field::VXLAN_ID, id)).into()
        }
    }
}
