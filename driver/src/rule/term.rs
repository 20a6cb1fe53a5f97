//! A filter as the software classifier holds it: terms, each a masked key and two port ranges.
//!
//! Unlike a card's patterns, terms need no copy for each IP version or block of a range, and may
//! match too much, since the filter itself can be asked afterwards.

use std::array;
use std::net::IpAddr;

use super::filter::{Node, Side, Test, leading_bits, prefix_mask};
use super::key::{Key, LAYER, Place, mac_bits};
use crate::Filter;
use crate::common::headers::{IPV4, IPV6};

/// A filter that would have more is described more loosely.
const MOST_TERMS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub value: Key,
    pub mask: Key,
    /// The first and last outer port, of the destination and then the source.
    pub ports: [[u16; 2]; 2],
    /// Whether the filter holds of every frame that matches.
    pub is_exact: bool,
}

impl Term {
    const ANY: Self =
        Self { value: [0; _], mask: [0; _], ports: [[0, u16::MAX]; 2], is_exact: true };
    const LOOSE: Self = Self { is_exact: false, ..Self::ANY };

    /// Whether its ethertype lets it match an IPv4 frame.
    pub fn suits_usual(&self) -> bool {
        Self::ANY.with(Place::ETHERTYPE, IPV4).and(self).is_some()
    }

    fn with_bits(mut self, place: Place, value: u64, mask: u64) -> Self {
        self.value[place.word] |= place.holding(value & mask);
        self.mask[place.word] |= place.holding(mask);
        self
    }

    fn with(self, place: Place, value: impl Into<u64>) -> Self {
        self.with_bits(place, value.into(), u64::MAX)
    }

    fn flagged(flag: Place) -> Self {
        Self::ANY.with(flag, 1u8)
    }

    fn and(&self, other: &Self) -> Option<Self> {
        let agree = |n: usize| (self.value[n] ^ other.value[n]) & self.mask[n] & other.mask[n] == 0;
        let ports: [[u16; 2]; 2] = array::from_fn(|side| {
            let ([first, last], [their_first, their_last]) = (self.ports[side], other.ports[side]);
            [first.max(their_first), last.min(their_last)]
        });
        ((0..self.mask.len()).all(agree) && ports.iter().all(|[first, last]| first <= last)).then(
            || Self {
                value: array::from_fn(|n| self.value[n] | other.value[n]),
                mask: array::from_fn(|n| self.mask[n] | other.mask[n]),
                ports,
                is_exact: self.is_exact && other.is_exact,
            },
        )
    }

    /// Whether its filter holds of every frame that `other` matches.
    pub fn covers(&self, other: &Self) -> bool {
        self.is_exact && self.and(other) == Some(*other)
    }

    /// Whether a port range is narrower than the bits that its ends share.
    pub fn has_ranges(&self) -> bool {
        let is_block = |&[first, last]: &[u16; 2]| {
            let free = u16::MAX.unbounded_shr((first ^ last).leading_zeros());
            first & free == 0 && last & free == free
        };
        !self.ports.iter().all(is_block)
    }

    fn inside(&self) -> Self {
        let mut inner = Self::flagged(Place::HAS_INNER);
        inner.value[LAYER..].copy_from_slice(&self.value[..LAYER]);
        inner.mask[LAYER..].copy_from_slice(&self.mask[..LAYER]);
        Self { is_exact: self.is_exact && !self.has_ranges(), ..inner }
    }
}

/// Terms that together match every frame that a checked `filter` does.
pub(super) fn of(filter: &Filter) -> Vec<Term> {
    of_node(&filter.0)
}

fn of_node(node: &Node) -> Vec<Term> {
    match node {
        Node::Test(test) => of_test(*test),
        Node::Not(_) | Node::Set(..) => vec![Term::LOOSE],
        Node::Inner(inner) => of_node(inner).iter().map(Term::inside).collect(),
        Node::Or(items) => Some(Vec::from_iter(items.iter().flat_map(of_node)))
            .filter(|all| all.len() <= 2 * MOST_TERMS)
            .unwrap_or_else(|| vec![Term::LOOSE]),
        Node::And(items) => items.iter().fold(vec![Term::ANY], |so_far, item| {
            let mut next = of_node(item);
            if so_far.len() > 1 && so_far.len() * next.len() > MOST_TERMS {
                next = vec![Term::LOOSE];
            }
            so_far.iter().flat_map(|one| next.iter().filter_map(|other| one.and(other))).collect()
        }),
    }
}

fn of_test(test: Test) -> Vec<Term> {
    let sides = |side: Side, term: &dyn Fn(usize) -> Term| {
        side.of(&[0, 1]).iter().copied().map(term).collect()
    };
    let (macs, tagged) = (Term::flagged(Place::HAS_MACS), Term::flagged(Place::HAS_TAG));
    let ip = Term::flagged(Place::HAS_IP);
    vec![match test {
        Test::Any => Term::ANY,
        Test::Mac(side, mac) => {
            return sides(side, &|n| macs.with([Place::SRC_MAC, Place::DST_MAC][n], mac_bits(mac)));
        }
        Test::Multicast => macs.with_bits(Place::DST_MAC, 1 << 40, 1 << 40),
        Test::Tagged => tagged,
        Test::Vlan(id) => tagged.with_bits(Place::TAG, id.into(), 0xfff),
        Test::VlanPriority(pcp) => tagged.with_bits(Place::TAG, u64::from(pcp) << 13, 0xe000),
        // A frame that is too short for a type has zero in its place.
        Test::Ethertype(0) => Term::LOOSE.with(Place::ETHERTYPE, 0u8),
        Test::Ethertype(ethertype) => Term::ANY.with(Place::ETHERTYPE, ethertype),
        Test::Net(side, network, prefix) => return sides(side, &|n| net(n, network, prefix)),
        Test::Dscp(dscp) => ip.with(Place::DSCP, dscp),
        Test::Protocol(protocol) => ip.with(Place::PROTOCOL, protocol),
        Test::Ports(side, first, last) => {
            let shared = !u16::MAX.unbounded_shr((first ^ last).leading_zeros());
            return sides(side, &|n| {
                let place = [Place::SRC_PORT, Place::DST_PORT][n];
                let mut term = ip.with(Place::HAS_PORTS, 1u8);
                term.ports[1 - n] = [first, last];
                term.with_bits(place, first.into(), shared.into())
            });
        }
        Test::Vxlan(id) => Term::flagged(Place::HAS_VXLAN_ID).with(Place::VXLAN_ID, id),
    }]
}

/// `side` is 0 for the source.
fn net(side: usize, network: IpAddr, prefix: u8) -> Term {
    let (value, mask) = (leading_bits(network), prefix_mask(prefix));
    let ip = Term::flagged(Place::HAS_IP);
    if network.is_ipv4() {
        let place = [Place::SRC_IPV4, Place::DST_IPV4][side];
        return ip.with(Place::ETHERTYPE, IPV4).with_bits(
            place,
            (value >> 96) as u64,
            (mask >> 96) as u64,
        );
    }
    let [high, low] = [Place::SRC_IPV6, Place::DST_IPV6][side];
    let term = ip.with(Place::ETHERTYPE, IPV6).with_bits(low, value as u64, mask as u64);
    term.with_bits(high, (value >> 64) as u64, (mask >> 64) as u64)
}
