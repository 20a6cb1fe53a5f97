//! Ranges of addresses and ports, and the numbered flows that they span.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

const MOST_ADDRESSES: u128 = 1 << 32;

/// Consecutive addresses. As text: `198.18.0.2`, `198.18.0.2-198.18.0.9` or `198.18.1.0/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub first: IpAddr,
    pub count: u64,
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn in_family_of(other: IpAddr, number: u128) -> IpAddr {
    match other {
        IpAddr::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}

impl Addresses {
    pub fn one(first: impl Into<IpAddr>) -> Self {
        Self { first: first.into(), count: 1 }
    }

    pub fn nth(self, index: u64) -> IpAddr {
        in_family_of(self.first, number(self.first).wrapping_add(index.into()))
    }

    pub fn contains(self, address: IpAddr) -> bool {
        let index = number(address).wrapping_sub(number(self.first));
        address.is_ipv6() == self.first.is_ipv6() && index < self.count.into()
    }
}

impl FromStr for Addresses {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = |text: &str| text.trim().parse::<IpAddr>().ok();
        let parse = || {
            let (first, beyond) = if let Some((network, prefix)) = text.split_once('/') {
                let network = address(network)?;
                let width: u32 = if network.is_ipv6() { 128 } else { 32 };
                let host_bits = width.checked_sub(prefix.trim().parse().ok()?)?;
                let hosts = 1u128.checked_shl(host_bits)? - 1;
                (in_family_of(network, number(network) & !hosts), hosts)
            } else {
                let (first, last) = text.split_once('-').unwrap_or((text, text));
                let first = address(first)?;
                let last = address(last).filter(|last| last.is_ipv6() == first.is_ipv6())?;
                (first, number(last).checked_sub(number(first))?)
            };
            (beyond < MOST_ADDRESSES).then(|| Self { first, count: beyond as u64 + 1 })
        };
        parse().ok_or(
            "write addresses like 198.18.0.2, 198.18.0.2-198.18.0.9 or 2001:2::/112, \
             up to 2^32 of them",
        )
    }
}

/// Consecutive ports. As text: `9` or `1024-2047`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    pub first: u16,
    pub count: u64,
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let parse = || {
            let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            Some(Self { first, count: u64::from(last.checked_sub(first)?) + 1 })
        };
        parse().ok_or("write ports like 9 or 1024-2047, up to 65535")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub source_port: u16,
    pub destination_port: u16,
}

/// The first `count` combinations of four ranges.
#[derive(Clone, Copy, Debug)]
pub struct Flows {
    pub sources: Addresses,
    pub destinations: Addresses,
    pub source_ports: Ports,
    pub destination_ports: Ports,
    pub count: u64,
}

impl Flows {
    pub fn combinations(&self) -> u64 {
        let counts = [self.destinations.count, self.source_ports.count, self.sources.count];
        counts.into_iter().fold(self.destination_ports.count, u64::saturating_mul)
    }

    /// The destination changes fastest, so the first few flows show a router every neighbour.
    pub fn nth(&self, mut index: u64) -> Flow {
        let mut digit = |base: u64| {
            if base == 1 {
                return 0;
            }
            let digit = index % base;
            index /= base;
            digit
        };
        Flow {
            destination: self.destinations.nth(digit(self.destinations.count)),
            source_port: self.source_ports.first + digit(self.source_ports.count) as u16,
            source: self.sources.nth(digit(self.sources.count)),
            destination_port: self.destination_ports.first
                + digit(self.destination_ports.count) as u16,
        }
    }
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
            assert!(range.contains(range.nth(count - 1)) && !range.contains(range.nth(count)));
        }
        let wrong = ["", "198.18.0.9-198.18.0.1", "198.18.0.1-2001:2::1", "::/0", "198.18.0.0/33"];
        assert!(wrong.iter().all(|text| text.parse::<Addresses>().is_err()));
        assert_eq!("0-65535".parse(), Ok(Ports { first: 0, count: 65_536 }));
        assert!(["", "9-8", "65536", "-1"].iter().all(|text| text.parse::<Ports>().is_err()));
    }
}
