//! Frame sizes. The user's count the FCS; lengths do not.

use crate::error::{Error, Result};
use crate::rate::{FCS, SHORTEST_FRAME};
use crate::values::{Field, Values, draw};

pub const LARGEST: usize = 16_384;
/// Random sizes repeat after this many.
const DRAWS: u64 = 2048;
/// Seven small, four medium and one large, spread out.
const IMIX: [usize; 12] = [64, 594, 64, 64, 594, 64, 1518, 64, 594, 64, 64, 594];

/// The sizes of a stream's frames, with the FCS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sizes {
    /// Each size from the first to the last in turn, small and large mixed.
    Range(usize, usize),
    /// Seven frames of 64 bytes, four of 594 and one of 1518.
    Imix,
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Sizes {
    /// The least size, with the FCS. Some headers need more.
    pub const SMALLEST: usize = SHORTEST_FRAME + FCS;
    /// The greatest size.
    pub const LARGEST: usize = LARGEST;

    /// The lengths to send, round and round. `smallest` is the least size that the headers allow.
    pub(crate) fn lengths(self, smallest: usize) -> Result<Vec<usize>> {
        match self {
            Self::Imix => Ok(IMIX.iter().map(|&size| size.max(smallest) - FCS).collect()),
            Self::Range(first, _) if first < smallest => Err(Error::config(
                format!("{first} bytes cannot hold these headers and the signature"),
                format!("use a size of {smallest} or more"),
            )),
            Self::Range(first, last) if first > last || last > LARGEST => Err(Error::config(
                format!("{first} to {last} bytes is no range of sizes"),
                format!("give the smaller first, and none over {LARGEST}"),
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

/// The same for a list, which is sent in its order unless it is random.
pub fn listed(values: &Values, seed: u64, smallest: usize) -> Result<Vec<usize>> {
    let count = values.count();
    if !(1..=LARGEST as u64).contains(&count) || !values.are_numbers_within(0..=LARGEST as u32) {
        let remedy = format!("give from 1 to {LARGEST} sizes, and none over {LARGEST}");
        return Err(Error::setting("size is out of range", &remedy));
    }
    let sizes = Vec::from_iter((0..count).map(|index| values.nth(index).0 as usize));
    let least = sizes.iter().copied().min().unwrap_or(0);
    Sizes::Range(least, least).lengths(smallest)?;
    let drawn = |index| sizes[draw(seed, Field::Size as usize, index, count) as usize] - FCS;
    Ok(match values.is_random {
        true => (0..DRAWS).map(drawn).collect(),
        false => sizes.iter().map(|size| size - FCS).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_each_size_once() {
        for last in (64..200).chain([1518, LARGEST]) {
            let mut lengths = Sizes::Range(64, last).lengths(64).unwrap();
            lengths.sort();
            assert!(lengths.into_iter().eq(60..=last - 4), "{last}");
        }
    }
}
