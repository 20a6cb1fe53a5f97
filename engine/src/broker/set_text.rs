//! A set of prefixes from text, as blocklist feeds publish it.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use super::set::PrefixSet;
use crate::error::{Error, Result};

const FORMS: &str = "write 192.0.2.1, 192.0.2.0/24 or 192.0.2.1-192.0.2.9, one to a line";

/// An address as a number, and its width in bits.
#[derive(Clone, Copy)]
struct Address(u128, u32);

/// The error names the first bad line.
impl FromStr for PrefixSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
        // A return before a line feed is part of that line's end.
        let lines = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
        for (line, number) in lines.zip(1u64..) {
            let entry = line.split(['#', ';']).next().unwrap_or_default().trim_matches(is_padding);
            if entry.is_empty() {
                continue;
            }
            let refuse = |problem: &str, remedy: &str| {
                let shown: String = entry.chars().take(60).flat_map(char::escape_debug).collect();
                Error::config(format!("line {number}: `{shown}` {problem}"), remedy)
            };
            if ipv4.len() + ipv6.len() == Self::MOST_ENTRIES {
                let problem = format!("is past the limit of {} entries", Self::MOST_ENTRIES);
                return Err(refuse(&problem, "join neighbours into ranges, or use two sets"));
            }
            match range(entry) {
                Ok((Address(first, 32), last)) => ipv4.push((first as u32, last as u32)),
                Ok((Address(first, _), last)) => ipv6.push((first, last)),
                Err(_) if !entry.contains(['.', ':']) => {
                    return Err(refuse("is not an address", "if it is a title, put # before it"));
                }
                Err(problem) => return Err(refuse(problem, FORMS)),
            }
        }
        Ok(Self::of_ranges(ipv4, ipv6))
    }
}

/// What editors and spreadsheets leave round a value.
fn is_padding(letter: char) -> bool {
    letter.is_whitespace() || matches!(letter, '"' | '\'' | ',' | '\u{feff}' | '\u{1a}')
}

fn range(entry: &str) -> Result<(Address, u128), &'static str> {
    if let Some((first, last)) = entry.split_once(['-', '–']) {
        let (first, last) = (address(first)?, address(last)?);
        return match first.1 == last.1 {
            true if first.0 <= last.0 => Ok((first, last.0)),
            true => Err("ends before it starts"),
            false => Err("mixes IPv4 and IPv6"),
        };
    }
    let (network, length) = entry.split_once('/').map_or((entry, None), |it| (it.0, Some(it.1)));
    let Address(network, width) = address(network)?;
    let length = length.map_or(Some(width), |length| prefix_length(length.trim(), width));
    let hosts = u128::MAX.unbounded_shr(128 - width + length.ok_or("has a wrong prefix length")?);
    Ok((Address(network & !hosts, width), network | hosts))
}

/// A number, or an IPv4 netmask.
fn prefix_length(text: &str, width: u32) -> Option<u32> {
    let of_mask = || {
        let mask = text.parse::<Ipv4Addr>().ok().filter(|_| width == 32)?.to_bits();
        (mask.leading_ones() == mask.count_ones()).then_some(mask.count_ones())
    };
    text.parse().ok().filter(|&length| length <= width).or_else(of_mask)
}

fn address(text: &str) -> Result<Address, &'static str> {
    match text.trim().parse() {
        Ok(IpAddr::V4(v4)) => Ok(Address(v4.to_bits().into(), 32)),
        Ok(IpAddr::V6(v6)) => Ok(Address(v6.to_bits(), 128)),
        Err(_) => padded(text.trim()).ok_or("is not an address, a prefix or a range"),
    }
}

/// Some feeds pad every byte to three digits. Elsewhere a leading zero could mean octal.
fn padded(text: &str) -> Option<Address> {
    let byte = |digits: &str| digits.parse::<u8>().ok().filter(|_| digits.len() == 3);
    let bytes: Vec<u8> = text.split('.').map(byte).collect::<Option<_>>()?;
    Some(Address(u32::from_be_bytes(bytes.try_into().ok()?).into(), 32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_a_block_gives_the_same_addresses() {
        let v4 = ["198.18.0.255", "198.18.1.0", "198.18.1.255", "198.18.2.0"];
        let v6 = ["2001:2::ff", "2001:2::100", "2001:2::1ff", "2001:2::200"];
        for (text, probes) in [
            ("198.18.1.0/24", v4),
            ("; Last-Modified: today\r\n\r\n198.18.1.0/24 ; SBL256894\r\n", v4),
            ("\u{feff}# list\r198.18.1.0\r198.18.1.1-198.18.1.255\r\u{1a}", v4),
            ("\t198.18.1.0 - 198.18.1.255\t# why", v4),
            ("198.018.001.000-198.018.001.255", v4),
            ("\"198.18.1.77/255.255.255.0\",,\n,,\n", v4),
            ("2001:2::100/120", v6),
            ("2001:2::100-2001:0002::1FF", v6),
        ] {
            let set: PrefixSet = text.parse().unwrap();
            let held = probes.map(|address| set.contains(address.parse().unwrap()));
            assert_eq!(held, [false, true, true, false], "{text:?}");
        }
        let all: PrefixSet = "0.0.0.0/0\n::/0".parse().unwrap();
        assert!(all.contains([255; 4].into()) && all.contains([255u8; 16].into()));
    }

    #[test]
    fn a_bad_line_is_named_whatever_ends_the_lines() {
        for (line, problem) in [
            ("198.18.0.256", "not an address, a prefix"),
            ("198.18.0.0/33", "prefix length"),
            ("198.18.0.0/255.0.255.0", "prefix length"),
            ("198.18.0.9-198.18.0.1", "ends before"),
            ("198.18.0.1-2001:2::1", "mixes"),
            ("198.18.010.1", "not an address"),
            ("198.18.0.1 198.18.0.9", "one to a line"),
            ("Prefix", "a title"),
        ] {
            for end in ["\n", "\r\n", "\r", "\r\r\n"] {
                let text = ["# feed", "", "198.18.0.1", line, "198.18.0.2"].join(end);
                let error = text.parse::<PrefixSet>().unwrap_err().to_string();
                assert!(error.starts_with("line 4: ") && error.contains(problem), "{error}");
            }
        }
    }
}
