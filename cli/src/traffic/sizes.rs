//! Frame sizes. The user's count the FCS; lengths do not.

use std::fmt;
use std::str::FromStr;

use super::rate::{FCS, SHORTEST_FRAME};
use crate::failure::{Failure, Result};
use crate::units::parse_count;

const SMALLEST: usize = SHORTEST_FRAME + FCS;
pub const LARGEST: usize = 16_384;
/// Seven small, four medium and one large, spread out.
const IMIX: [usize; 12] = [64, 594, 64, 64, 594, 64, 1518, 64, 594, 64, 64, 594];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizes {
    Range(usize, usize),
    Imix,
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let text = text.trim().to_lowercase();
        if text == "imix" {
            return Ok(Self::Imix);
        }
        let size = |text: &str| {
            let text = text.trim();
            let number = ["bytes", "b"].iter().find_map(|unit| text.strip_suffix(unit));
            parse_count(number.unwrap_or(text)).ok().filter(|it| (SMALLEST..=LARGEST).contains(it))
        };
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        let ends = size(first).zip(size(last)).filter(|(first, last)| first <= last);
        ends.map(|(first, last)| Self::Range(first, last)).ok_or_else(|| {
            format!("write a size like 64, 64-1518 or imix: {SMALLEST} to {LARGEST}, with the FCS")
        })
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Imix => f.write_str("imix"),
            Self::Range(first, last) if first == last => write!(f, "{first}"),
            Self::Range(first, last) => write!(f, "{first}-{last}"),
        }
    }
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Sizes {
    pub fn fixed(size: usize) -> Self {
        Self::Range(size, size)
    }

    /// The lengths to send, round and round. `smallest` is the least size that the headers allow.
    pub fn lengths(self, smallest: usize) -> Result<Vec<usize>> {
        match self {
            Self::Imix => Ok(IMIX.iter().map(|&size| size.max(smallest) - FCS).collect()),
            Self::Range(first, _) if first < smallest => Err(Failure::usage(
                format!("{first} bytes cannot hold these headers and the signature"),
                format!("use a size of {smallest} or more"),
            )),
            Self::Range(first, last) => {
                // A stride near the golden section visits each size once, and mixes small and large.
                let count = last - first + 1;
                let mut strides = count * 618 / 1000..;
                let stride = strides.find(|&it| gcd(it as u64, count as u64) == 1).unwrap_or(1);
                Ok((0..count).map(|step| first + step * stride % count - FCS).collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_typed() {
        for (text, shown) in [("64", "64"), ("64B", "64"), ("64 - 9k", "64-9000"), ("IMIX", "imix")]
        {
            assert_eq!(text.parse::<Sizes>().unwrap().to_string(), shown);
        }
        for text in ["", "60", "100-64", "64-", "99999", "big"] {
            assert!(text.parse::<Sizes>().unwrap_err().contains("64-1518"), "{text}");
        }
    }

    #[test]
    fn a_range_has_each_size_once() {
        for last in (64..200).chain([1518, LARGEST]) {
            let mut lengths = Sizes::Range(64, last).lengths(64).unwrap();
            lengths.sort();
            assert!(lengths.into_iter().eq(60..=last - 4), "{last}");
        }
    }
}
