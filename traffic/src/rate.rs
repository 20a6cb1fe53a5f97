//! Rates, and the one convention for them: a bit rate is that on the wire, with each frame's FCS,
//! preamble and gap.

use ringport::BitRate;

use crate::error::{Error, ErrorKind, Result};

pub const FCS: usize = 4;
/// Without the FCS. Anything shorter is padded on the wire.
pub const SHORTEST_FRAME: usize = 60;
const PREAMBLE_AND_GAP: usize = 20;

/// The bit times that a frame of `len` bytes, without its FCS, takes on the wire.
#[inline]
pub fn wire_bits(len: usize) -> u64 {
    8 * (len.max(SHORTEST_FRAME) + FCS + PREAMBLE_AND_GAP) as u64
}

pub fn per_second(amount: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { amount / seconds } else { 0.0 }
}

/// How fast to send.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Rate {
    /// As fast as the port takes packets.
    #[default]
    Max,
    /// Packets a second.
    Packets(f64),
    /// Bits a second on the wire, with each frame's FCS, preamble and gap.
    Bits(f64),
    /// A share of the link's speed, from 0 to 1.
    Share(f64),
}

/// So much a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Packets(f64),
    Bits(f64),
}

impl Rate {
    /// The same rate, with a share of a link of this `speed` turned into bits.
    pub fn on_link(self, speed: Option<BitRate>) -> Result<Self> {
        match (self, speed) {
            (Self::Share(share), Some(speed)) => Ok(Self::Bits(share * speed.0 as f64)),
            (Self::Share(_), None) => {
                let cause = "a rate in % needs the link's speed, and this port has none";
                Err(Error::new(ErrorKind::NoLinkSpeed, cause).with_remedy("give the speed"))
            }
            _ => Ok(self),
        }
    }

    /// `None` is flat out.
    pub(crate) fn pace(self, speed: Option<BitRate>) -> Result<Option<Pace>> {
        let pace = match self.on_link(speed)? {
            Self::Packets(rate) => Pace::Packets(rate),
            Self::Bits(rate) => Pace::Bits(rate),
            _ => return Ok(None),
        };
        let is_valid = pace.per_second() > 0.0 && pace.per_second().is_finite();
        let refusal = || Error::config(format!("{self:?} is no rate"), "give a number above 0");
        is_valid.then_some(Some(pace)).ok_or_else(refusal)
    }
}

impl Pace {
    pub fn rate(self) -> Rate {
        match self {
            Self::Packets(rate) => Rate::Packets(rate),
            Self::Bits(rate) => Rate::Bits(rate),
        }
    }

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

    /// The packets a second, if they take a mean of `bits` on the wire.
    pub fn packets(self, bits: f64) -> f64 {
        self.per_second() / if let Self::Bits(_) = self { bits } else { 1.0 }
    }

    pub fn times(self, factor: f64) -> Self {
        self.like(self.per_second() * factor, self.per_second() * factor)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_rates_are_those_of_the_standard() {
        for (size, packets) in [(64, 14_880_952), (512, 2_349_624), (1518, 812_743)] {
            assert_eq!(10_000_000_000 / wire_bits(size - FCS), packets);
        }
        assert_eq!(wire_bits(42), wire_bits(60));
    }
}
