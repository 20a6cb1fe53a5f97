//! Rates, and the one convention for them: a bit rate is that on the wire, with each frame's FCS,
//! preamble and gap.

use std::str::FromStr;

use ringport::BitRate;

use crate::failure::{Failure, Result};
use crate::units::scaled;

pub const FCS: usize = 4;
/// Without the FCS. Anything shorter is padded on the wire.
pub const SHORTEST_FRAME: usize = 60;
const PREAMBLE_AND_GAP: usize = 20;
const FORMS: &str = "write a rate like 10G, 10Gbps, 500 Mbit/s, 1.5Mpps, 1000pps, 50% or max";

/// The bit times that a frame of `len` bytes, without its FCS, takes on the wire.
#[inline]
pub fn wire_bits(len: usize) -> u64 {
    8 * (len.max(SHORTEST_FRAME) + FCS + PREAMBLE_AND_GAP) as u64
}

/// A rate as the user gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Max,
    Fixed(Pace),
    /// Of the link's speed, from 0 to 1.
    Share(f64),
}

/// So much a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Packets(f64),
    Bits(f64),
}

/// Digits and a point, with none of the signs and words that `f64` would also take.
pub fn decimal(text: &str) -> Option<f64> {
    let text = text.trim();
    let plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    text.parse().ok().filter(|number: &f64| plain && number.is_finite())
}

/// `12.5%` as 0.125, up to 100%.
pub fn percentage(text: &str) -> Option<f64> {
    decimal(text.trim().strip_suffix('%')?).filter(|&it| it <= 100.0).map(|it| it / 100.0)
}

fn packets_a_second(text: &str) -> Option<f64> {
    let units = ["pps", "fps", "p/s", "packets/s", "frames/s"];
    let number = units.iter().find_map(|unit| text.strip_suffix(unit))?;
    let rate = match crate::units::parse_count::<u64>(number) {
        Ok(whole) => whole as f64,
        Err(_) => decimal(number)?,
    };
    (0.001..=1e12).contains(&rate).then_some(rate)
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let lower = text.trim().to_lowercase();
        let rate = if lower == "max" {
            Some(Self::Max)
        } else if let Some(share) = percentage(text) {
            (share >= 1e-9).then_some(Self::Share(share))
        } else if let Some(packets) = packets_a_second(&lower) {
            Some(Self::Fixed(Pace::Packets(packets)))
        } else {
            // A bare number is packets to some and bits to others.
            let bits = text.parse::<BitRate>().ok().filter(|_| decimal(text).is_none());
            bits.map(|bits| Self::Fixed(Pace::Bits(bits.0 as f64)))
        };
        rate.ok_or(FORMS)
    }
}

impl Rate {
    /// `None` is flat out.
    pub fn on_link(self, speed: Option<BitRate>) -> Result<Option<Pace>> {
        match (self, speed) {
            (Self::Max, _) => Ok(None),
            (Self::Fixed(pace), _) => Ok(Some(pace)),
            (Self::Share(share), Some(speed)) => Ok(Some(Pace::Bits(share * speed.0 as f64))),
            (Self::Share(_), None) => Err(Failure::usage(
                "a rate in % needs the link's speed, and this port has none",
                "add --link-speed, such as --link-speed 10G",
            )),
        }
    }
}

impl Pace {
    /// What a frame of `len` bytes uses up.
    #[inline]
    pub fn cost(self, len: usize) -> u64 {
        match self {
            Self::Packets(_) => 1,
            Self::Bits(_) => wire_bits(len),
        }
    }

    pub fn per_second(self) -> f64 {
        let (Self::Packets(rate) | Self::Bits(rate)) = self;
        rate
    }

    /// The nanoseconds in which `cost` is used up. Always give it the whole cost since the start:
    /// a sum of rounded gaps would drift.
    #[inline]
    pub fn time_of(self, cost: f64) -> u64 {
        (cost * 1e9 / self.per_second() + 0.5) as u64
    }

    /// The one of two measured rates that is in this pace's unit.
    pub fn like(self, packets_per_second: f64, bits_per_second: f64) -> Self {
        match self {
            Self::Packets(_) => Self::Packets(packets_per_second),
            Self::Bits(_) => Self::Bits(bits_per_second),
        }
    }
}

impl std::fmt::Display for Pace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let unit = if matches!(self, Self::Packets(_)) { "pps" } else { "bit/s" };
        f.pad(&scaled(self.per_second(), unit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_read_as_typed() {
        let bits = |rate| Rate::Fixed(Pace::Bits(rate));
        let packets = |rate| Rate::Fixed(Pace::Packets(rate));
        let cases = [
            ("10G", bits(1e10)),
            ("10gbps", bits(1e10)),
            (" 10 Gbit/s", bits(1e10)),
            ("2.5 MBIT/S", bits(2.5e6)),
            ("1.5Mpps", packets(1.5e6)),
            ("1.5 mpps", packets(1.5e6)),
            ("14,880,952 pps", packets(14_880_952.0)),
            ("10kfps", packets(1e4)),
            ("0.5pps", packets(0.5)),
            ("50%", Rate::Share(0.5)),
            ("100 %", Rate::Share(1.0)),
            ("MAX", Rate::Max),
        ];
        for (text, rate) in cases {
            assert_eq!(text.parse(), Ok(rate), "{text}");
        }
        let wrong = ["", "1000", "0pps", "0%", "101%", "-1G", "10GB/s", "infpps", "NaN%", "fast"];
        for text in wrong {
            assert_eq!(text.parse::<Rate>(), Err(FORMS), "{text}");
        }
    }

    #[test]
    fn line_rates_are_those_of_the_standard() {
        for (size, packets) in [(64, 14_880_952), (512, 2_349_624), (1518, 812_743)] {
            assert_eq!(10_000_000_000 / wire_bits(size - FCS), packets);
        }
        assert_eq!(wire_bits(42), wire_bits(60));
    }
}
