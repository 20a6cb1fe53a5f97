//! A set of IP addresses, and finding one in it.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

/// The bits of a [`Sieve`], as a power of two.
const SIEVE_BITS: u32 = 24;
/// An IPv6 range over more /32s than this would fill the sieve, and is searched for every address.
const WIDEST_SIFTED: u128 = 4096;

/// A set of IPv4 and IPv6 addresses, for rules that test `net @NAME`. Clones share its memory.
///
/// As text it has an address, a prefix or a range `FIRST-LAST` on each line, and comments after `#`
/// or `;`. Entries may overlap.
///
/// ```
/// let set: ringport_engine::PrefixSet = "198.18.0.0/24 ; SBL1\n2001:2::1 - 2001:2::9".parse()?;
/// assert!(set.contains([198, 18, 0, 7].into()) && !set.contains([198, 18, 1, 7].into()));
/// # Ok::<(), ringport_engine::Error>(())
/// ```
#[derive(Clone)]
pub struct PrefixSet(Arc<Tables>);

struct Tables {
    entries: usize,
    /// By /24.
    ipv4_sieve: Sieve,
    /// For each /16, the first range that does not end before it.
    ipv4_index: Vec<u32>,
    ipv4: Ranges<u32>,
    /// By a hash of the /32.
    ipv6_sieve: Sieve,
    ipv6: Ranges<u128>,
    ipv6_wide: Ranges<u128>,
}

/// A bit for each block that has any address of the set, so that most others need no search.
pub(crate) struct Sieve(Box<[u32; 1 << (SIEVE_BITS - 5)]>);

impl Sieve {
    fn of(blocks: impl Iterator<Item = u32>) -> Self {
        let mut words = vec![0u32; 1 << (SIEVE_BITS - 5)];
        blocks.for_each(|block| words[block as usize / 32] |= 1 << (block % 32));
        Self(words.try_into().expect("it has that length"))
    }

    /// The block is the top 24 bits of `key`.
    #[inline(always)]
    pub fn passes(&self, key: u32) -> bool {
        let block = key >> (32 - SIEVE_BITS);
        self.0[block as usize / 32] >> (block % 32) & 1 != 0
    }
}

/// First and last addresses, in order and apart.
struct Ranges<T>(Vec<(T, T)>);

impl<T: Copy + Ord> Ranges<T> {
    fn merged(mut ranges: Vec<(T, T)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            kept.1 = if overlaps { kept.1.max(next.1) } else { kept.1 };
            overlaps
        });
        ranges.shrink_to_fit();
        Self(ranges)
    }
}

#[inline(always)]
fn holds<T: Copy + Ord>(ranges: &[(T, T)], address: T) -> bool {
    let found = ranges.get(ranges.partition_point(|&(_, last)| last < address));
    found.is_some_and(|&(first, _)| first <= address)
}

fn ipv6_key(address: u128) -> u32 {
    ((address >> 96) as u32).wrapping_mul(0x9e37_79b1)
}

impl PrefixSet {
    /// The most entries in a set.
    pub const MOST_ENTRIES: usize = 1 << 24;

    pub(super) fn of_ranges(ipv4: Vec<(u32, u32)>, ipv6: Vec<(u128, u128)>) -> Self {
        let entries = ipv4.len() + ipv6.len();
        let (ipv4, mut ipv6) = (Ranges::merged(ipv4), Ranges::merged(ipv6));
        let is_wide = |&mut (first, last): &mut (u128, u128)| (last - first) >> 96 >= WIDEST_SIFTED;
        let ipv6_wide = Ranges(ipv6.0.extract_if(.., is_wide).collect());
        let start = |block: u64| ipv4.0.partition_point(|it| u64::from(it.1) >> 16 < block) as u32;
        let ipv6_blocks = ipv6.0.iter().flat_map(|(first, last)| first >> 96..=last >> 96);
        Self(Arc::new(Tables {
            entries,
            ipv4_sieve: Sieve::of(ipv4.0.iter().flat_map(|(first, last)| first >> 8..=last >> 8)),
            ipv4_index: (0..=1 << 16).map(start).collect(),
            ipv6_sieve: Sieve::of(ipv6_blocks.map(|it| ipv6_key(it << 96) >> (32 - SIEVE_BITS))),
            ipv4,
            ipv6,
            ipv6_wide,
        }))
    }

    /// The number of addresses, prefixes and ranges that it was made of.
    pub fn entries(&self) -> usize {
        self.0.entries
    }

    /// Whether it holds `address`. This neither allocates nor panics.
    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        let tables = &*self.0;
        match address {
            IpAddr::V4(v4) => tables.ipv4_sieve.passes(v4.to_bits()) && self.search(v4.to_bits()),
            IpAddr::V6(v6) => {
                let address = v6.to_bits();
                tables.ipv6_sieve.passes(ipv6_key(address)) && holds(&tables.ipv6.0, address)
                    || holds(&tables.ipv6_wide.0, address)
            }
        }
    }

    #[inline(always)]
    pub(super) fn ipv4_sieve(&self) -> &Sieve {
        &self.0.ipv4_sieve
    }

    /// For an IPv4 address that has passed the sieve.
    #[inline(never)]
    pub(super) fn search(&self, address: u32) -> bool {
        let Tables { ipv4_index, ipv4: Ranges(ranges), .. } = &*self.0;
        let Some(&[first, next]) =
            ipv4_index.get(address as usize >> 16..).and_then(|it| it.get(..2))
        else {
            return false;
        };
        let near = ranges.get(first as usize..ranges.len().min(next as usize + 1));
        holds(near.unwrap_or_default(), address)
    }
}

impl fmt::Debug for PrefixSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrefixSet").field("entries", &self.0.entries).finish_non_exhaustive()
    }
}

/// An engine's sets, whose names go by neither case.
#[derive(Clone, Debug, Default)]
pub struct Sets(pub Vec<(String, PrefixSet)>);

impl Sets {
    /// In order of name. Of two with one name, the first counts.
    pub fn of(mut sets: Vec<(String, PrefixSet)>) -> Self {
        sets.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        sets.dedup_by(|next, kept| next.0.eq_ignore_ascii_case(&kept.0));
        Self(sets)
    }

    #[inline]
    pub fn get(&self, name: &str) -> Option<&PrefixSet> {
        self.0.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, set)| set)
    }

    #[inline]
    pub fn holds(&self, name: &str, address: IpAddr) -> bool {
        self.get(name).is_some_and(|set| set.contains(address))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    #[test]
    fn a_set_holds_just_the_addresses_of_its_ranges() {
        let mut found = [0; 2];
        for seed in 0..12 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut range = || {
                let first = [rng.u128(..), u128::MAX << 100, 0][rng.usize(..20).saturating_sub(17)];
                (first, first.saturating_add(rng.u128(..) >> rng.u32(6..70)))
            };
            let ipv6 = Vec::from_iter((0..200).map(|_| range()));
            let top = |address: u128| (address >> 96) as u32;
            let ipv4 = Vec::from_iter(ipv6.iter().map(|&(first, last)| (top(first), top(last))));
            let set = PrefixSet::of_ranges(ipv4.clone(), ipv6.clone());
            for edge in ipv6.iter().flat_map(|&(first, last)| [first, last, first.midpoint(last)]) {
                for step in -1..=1 {
                    let (v4, v6) = (
                        top(edge).wrapping_add_signed(step),
                        edge.wrapping_add_signed(step.into()),
                    );
                    let expected = ipv4.iter().any(|&(first, last)| (first..=last).contains(&v4));
                    assert_eq!(set.contains(Ipv4Addr::from_bits(v4).into()), expected, "{v4:x}");
                    let expected = ipv6.iter().any(|&(first, last)| (first..=last).contains(&v6));
                    assert_eq!(set.contains(Ipv6Addr::from_bits(v6).into()), expected, "{v6:x}");
                    found[usize::from(expected)] += 1;
                }
            }
        }
        assert!(found.iter().all(|&count| count > 2000), "{found:?}");
    }
}
