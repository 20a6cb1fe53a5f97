//! The values that a field of a stream takes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result};

const MOST_ADDRESSES: u128 = 1 << 32;

/// Consecutive addresses. As text: `198.18.0.2`, `198.18.0.2-198.18.0.9` or `198.18.1.0/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub(crate) first: IpAddr,
    pub(crate) count: u64,
}

pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn in_family_of(other: IpAddr, number: u128) -> IpAddr {
    match other {
        IpAddr::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}

/// The network of `198.18.0.7/15` or of an address alone, and a mask of its hosts' bits.
pub fn prefix(text: &str) -> Option<(IpAddr, u128)> {
    let (address, length) = text.split_once('/').map_or((text, None), |it| (it.0, Some(it.1)));
    let address: IpAddr = address.trim().parse().ok()?;
    let width: u32 = if address.is_ipv6() { 128 } else { 32 };
    let hosts = width.checked_sub(length.map_or(Some(width), |it| it.trim().parse().ok())?)?;
    let mask = !u128::MAX.unbounded_shl(hosts);
    Some((in_family_of(address, number(address) & !mask), mask))
}

impl From<IpAddr> for Addresses {
    fn from(first: IpAddr) -> Self {
        Self { first, count: 1 }
    }
}

impl Addresses {
    pub(crate) fn last(self) -> IpAddr {
        in_family_of(self.first, number(self.first) + u128::from(self.count - 1))
    }

    pub(crate) fn contains(self, address: IpAddr) -> bool {
        let index = number(address).wrapping_sub(number(self.first));
        address.is_ipv6() == self.first.is_ipv6() && index < self.count.into()
    }
}

impl FromStr for Addresses {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let address = |text: &str| text.trim().parse::<IpAddr>().ok();
        let parse = || {
            let (first, beyond) = match text.split_once('-') {
                Some((first, last)) => {
                    let first = address(first)?;
                    let last = address(last).filter(|last| last.is_ipv6() == first.is_ipv6())?;
                    (first, number(last).checked_sub(number(first))?)
                }
                None => prefix(text)?,
            };
            (beyond < MOST_ADDRESSES).then(|| Self { first, count: beyond as u64 + 1 })
        };
        let remedy = "write addresses like 198.18.0.2, 198.18.0.2-198.18.0.9 or 2001:2::/112, \
                      up to 2^32 of them";
        parse().ok_or_else(|| Error::new(ErrorKind::Config, remedy))
    }
}

/// The default host on the benchmarking network 0 or 1.
pub fn test_host(network: u8, ipv6: bool) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 2, 0, network.into(), 0, 0, 0, 2).into(),
        false => Ipv4Addr::new(198, 18 + network, 0, 2).into(),
    }
}

/// What can [vary](crate::Stream::vary) in a stream. Of those that step, each goes through all its
/// values before the next moves on by one. The size varies apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// The destination address.
    Destination,
    /// The source port.
    SourcePort,
    /// The source address.
    Source,
    /// The destination port.
    DestinationPort,
    /// VXLAN's and Geneve's network id, GRE's key or GTP-U's endpoint id; by default 1.
    TunnelId,
    /// The id of the 802.1Q tag.
    Vlan,
    /// The DSCP.
    Dscp,
    /// Bytes in a frame, with the FCS.
    Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    first: u128,
    count: u64,
    /// The values in the spans before it.
    before: u64,
    /// An address of its family, or `None` for numbers.
    family: Option<IpAddr>,
}

/// A list of ranges, to be stepped through in order or drawn from at random.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Values {
    spans: Vec<Span>,
    pub(crate) is_random: bool,
}

impl Values {
    /// For any field but the addresses.
    pub fn numbers(ranges: impl IntoIterator<Item = RangeInclusive<u32>>) -> Self {
        let count = |it: &RangeInclusive<u32>| {
            (u64::from(*it.end()) + 1).saturating_sub((*it.start()).into())
        };
        Self::of(ranges.into_iter().map(|it| ((*it.start()).into(), count(&it), None)))
    }

    /// For the source or the destination.
    pub fn addresses(ranges: impl IntoIterator<Item = Addresses>) -> Self {
        Self::of(ranges.into_iter().map(|it| (number(it.first), it.count, Some(it.first))))
    }

    /// Draws each value by the stream's [`seed`](crate::Stream::seed), in place of stepping.
    pub fn random(self) -> Self {
        Self { is_random: true, ..self }
    }

    fn of(ranges: impl Iterator<Item = (u128, u64, Option<IpAddr>)>) -> Self {
        let spans = ranges.filter(|it| it.1 > 0).scan(0, |total, (first, count, family)| {
            let before = std::mem::replace(total, *total + count);
            Some(Span { first, count, before, family })
        });
        Self { spans: spans.collect(), is_random: false }
    }

    pub(crate) fn one(number: u32) -> Self {
        Self::numbers([number..=number])
    }

    pub(crate) fn first(&self) -> Self {
        Self::of(self.spans.iter().take(1).map(|span| (span.first, 1, span.family)))
    }

    pub(crate) fn count(&self) -> u64 {
        self.spans.last().map_or(0, |last| last.before + last.count)
    }

    /// The value at `index`, which is under the count, and how many from there on are consecutive.
    #[inline]
    pub(crate) fn nth(&self, index: u64) -> (u128, u64) {
        let span = match &self.spans[..] {
            [only] => only,
            spans => &spans[spans.partition_point(|span| span.before <= index) - 1],
        };
        let within = index - span.before;
        (span.first + u128::from(within), span.count - within)
    }

    pub(crate) fn are_numbers_within(&self, allowed: RangeInclusive<u32>) -> bool {
        let holds = |value: u128| u32::try_from(value).is_ok_and(|it| allowed.contains(&it));
        let fits = |it: &Span| holds(it.first) && holds(it.first + u128::from(it.count) - 1);
        self.spans.iter().all(|span| span.family.is_none() && fits(span))
    }

    /// Leaves out any numbers.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Addresses> + Clone {
        self.spans.iter().filter_map(|span| {
            Some(Addresses { first: in_family_of(span.family?, span.first), count: span.count })
        })
    }

    pub(crate) fn are_addresses(&self) -> bool {
        self.spans.iter().all(|span| span.family.is_some())
    }

    /// The same addresses less this one, unless it is all that there is.
    pub(crate) fn without(self, address: IpAddr) -> Self {
        let parts = self.ranges().flat_map(|range| {
            let (first, family) = (number(range.first), Some(range.first));
            let before = match range.contains(address) {
                true => (number(address) - first) as u64,
                false => range.count,
            };
            let after = range.count.saturating_sub(before + 1);
            [(first, before, family), (number(address).wrapping_add(1), after, family)]
        });
        let rest = Self { is_random: self.is_random, ..Self::of(parts) };
        if rest.count() == 0 { self } else { rest }
    }
}

/// The same for the same numbers on every host and in every release, and otherwise as if random.
#[inline]
pub fn draw(seed: u64, field: usize, index: u64, below: u64) -> u64 {
    let mix = |mut bits: u64| {
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    let start = mix(seed ^ (field as u64 + 1) << 56);
    let bits = mix(start.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    ((u128::from(bits) * u128::from(below)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_read_as_typed() {
        let cases = [
            ("198.18.0.2", "198.18.0.2", 1),
            ("198.18.0.250 - 198.18.1.4", "198.18.0.250", 11),
            ("198.18.1.7/24", "198.18.1.0", 256),
            ("2001:2::/96", "2001:2::", 1 << 32),
        ];
        for (text, first, count) in cases {
            let range: Addresses = text.parse().unwrap();
            assert_eq!(range, Addresses { first: first.parse().unwrap(), count });
            let has = |nth| range.contains(in_family_of(range.first, number(range.first) + nth));
            assert!(has(u128::from(count) - 1) && !has(count.into()));
        }
        let wrong = ["", "198.18.0.9-198.18.0.1", "198.18.0.1-2001:2::1", "::/0", "198.18.0.0/33"];
        assert!(wrong.iter().all(|text| text.parse::<Addresses>().is_err()));
    }

    #[test]
    fn a_list_keeps_its_order_and_loses_only_the_address_that_is_skipped() {
        let ranges = ["198.18.0.9", "198.18.0.0/30", "198.18.0.1"].map(|it| it.parse().unwrap());
        let values = Values::addresses(ranges).without("198.18.0.1".parse().unwrap());
        let hosts = Vec::from_iter((0..values.count()).map(|index| values.nth(index).0 as u8));
        assert_eq!(hosts, [9, 0, 2, 3]);
        assert_eq!(values.nth(2).1, 2);
    }
}
