//! Rates, sizes, lists and limits as people type them.

use std::ops::RangeInclusive;
use std::time::Duration;

use ringport::BitRate;
use ringport_traffic::{Addresses, Field, Loss, Percentile, Rate, Sizes, Stream, Values};

use crate::units::{parse_count, parse_duration};

const FORMS: &str = "write a rate like 10G, 10Gbps, 500 Mbit/s, 1.5Mpps, 1000pps, 50% or max";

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
    let rate = match parse_count::<u64>(number) {
        Ok(whole) => whole as f64,
        Err(_) => decimal(number)?,
    };
    (0.001..=1e12).contains(&rate).then_some(rate)
}

pub fn parse_rate(text: &str) -> Result<Rate, &'static str> {
    let lower = text.trim().to_lowercase();
    let rate = if lower == "max" {
        Some(Rate::Max)
    } else if let Some(share) = percentage(text) {
        (share >= 1e-9).then_some(Rate::Share(share))
    } else if let Some(packets) = packets_a_second(&lower) {
        Some(Rate::Packets(packets))
    } else {
        // A bare number is packets to some and bits to others.
        let bits = text.parse::<BitRate>().ok().filter(|_| decimal(text).is_none());
        bits.map(|bits| Rate::Bits(bits.0 as f64))
    };
    rate.ok_or(FORMS)
}

pub fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let (least, most) = (Sizes::SMALLEST, Sizes::LARGEST);
    let text = text.trim().to_lowercase();
    if text == "imix" {
        return Ok(Sizes::Imix);
    }
    let size = |text: &str| {
        let text = text.trim();
        let number = ["bytes", "b"].iter().find_map(|unit| text.strip_suffix(unit));
        parse_count(number.unwrap_or(text)).ok().filter(|it| (least..=most).contains(it))
    };
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let ends = size(first).zip(size(last)).filter(|(first, last)| first <= last);
    ends.map(|(first, last)| Sizes::Range(first, last)).ok_or_else(|| {
        format!("write a size like 64, 64-1518 or imix: {least} to {most}, with the FCS")
    })
}

/// Reads `A`, `A,B,C` or `random A,B,C`, with `list` for the items.
fn values<T>(
    text: &str,
    item: impl Fn(&str) -> Option<T>,
    list: fn(Vec<T>) -> Values,
) -> Option<Values> {
    let text = text.trim().to_lowercase();
    let drawn = text.strip_prefix("random").map(|rest| rest.trim_matches([' ', '(', ')']));
    let text = drawn.unwrap_or(&text);
    // A single number may have commas between its thousands.
    let items = item(text).map(|whole| vec![whole]);
    let values = list(items.or_else(|| text.split(',').map(|it| item(it.trim())).collect())?);
    Some(if drawn.is_some() { values.random() } else { values })
}

fn numbers(text: &str, most: u32, number: impl Fn(&str) -> Option<u32>) -> Option<Values> {
    let range = |text: &str| -> Option<RangeInclusive<u32>> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(number(first.trim())?..=number(last.trim())?)
            .filter(|it| !it.is_empty() && *it.end() <= most)
    };
    values(text, range, Values::numbers)
}

fn plain(text: &str) -> Option<u32> {
    text.strip_prefix("0x").map_or(text.parse().ok(), |hex| u32::from_str_radix(hex, 16).ok())
}

pub fn parse_addresses(text: &str) -> Result<Values, &'static str> {
    values(text, |item| item.parse::<Addresses>().ok(), Values::addresses).ok_or(
        "write addresses like 198.18.0.2, 198.18.0.2-198.18.0.9 or 2001:2::/112, up to 2^32 of \
         them; or a list of those with commas, after `random` if you like",
    )
}

pub fn parse_ports(text: &str) -> Result<Values, &'static str> {
    numbers(text, 65_535, plain)
        .ok_or("write ports like 9 or 1024-2047, up to 65535; or 80,443 or random 1-1023")
}

pub fn parse_vlans(text: &str) -> Result<Values, &'static str> {
    numbers(text, 4094, |it| parse_count(it).ok())
        .ok_or("give a whole number from 0 to 4094, a range or a list")
}

pub fn parse_ids(text: &str) -> Result<Values, &'static str> {
    numbers(text, u32::MAX, plain).ok_or("write ids like 100, 100-199 or 5,7")
}

pub fn parse_dscps(text: &str) -> Result<Values, &'static str> {
    let named = |text: &str| match *text.as_bytes() {
        [b'b', b'e'] => Some(0),
        [b'e', b'f'] => Some(46),
        [b'c', b's', class @ b'0'..=b'7'] => Some(8 * u32::from(class - b'0')),
        [b'a', b'f', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => {
            Some(u32::from(8 * (class - b'0') + 2 * (drop - b'0')))
        }
        _ => parse_count(text).ok(),
    };
    numbers(text, 63, named)
        .ok_or("give a whole number from 0 to 63, a name like ef, af41 or cs6, or a list")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SizeChoice {
    Mix(Sizes),
    List(Values),
}

impl SizeChoice {
    pub fn parse(text: &str) -> Result<Self, String> {
        parse_sizes(text).map(Self::Mix).or_else(|forms| {
            let size = |text: &str| match parse_sizes(text) {
                Ok(Sizes::Range(size, _)) => Some(size as u32),
                _ => None,
            };
            let list = numbers(text, u32::MAX, size);
            list.map(Self::List).ok_or(forms + "; or a list like 64,64,1518, or random 64-1518")
        })
    }

    pub fn apply(stream: Stream, choice: Self) -> Stream {
        match choice {
            Self::Mix(sizes) => stream.sizes(sizes),
            Self::List(values) => stream.vary(Field::Size, values),
        }
    }
}

/// Reads `5ms` for every packet, or `p99=2ms`.
pub fn parse_latency(text: &str) -> Result<(Percentile, Duration), &'static str> {
    let (name, time) = text.split_once('=').unwrap_or(("max", text));
    let name = name.trim().to_lowercase().replace("median", "p50");
    let which = Percentile::ALL.iter().copied().find(|which| which.name() == name);
    // A bare number would be seconds, which nobody means.
    let time = parse_duration(time).ok().filter(|_| decimal(time).is_none());
    which.zip(time).ok_or(
        "write a time like 5ms for every packet, or p99=2ms with mean, p50, p90, p99 or p99.9",
    )
}

pub fn parse_share(text: &str) -> Result<f64, &'static str> {
    percentage(text).or((text.trim() == "0").then_some(0.0)).ok_or("write a share like 0.5%")
}

pub fn parse_loss(text: &str) -> Result<Loss, &'static str> {
    let loss = percentage(text).map(Loss::Share).or(parse_count(text).ok().map(Loss::Packets));
    loss.ok_or("write a loss like 0, 100 (packets) or 0.01%")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Idle {
    /// Spin, for the most exact times
    #[default]
    Poll,
    /// Sleep in steps of 0.1 ms, which spares the core and blurs times by as much
    Sleep,
}

impl From<Idle> for ringport_traffic::Idle {
    fn from(idle: Idle) -> Self {
        if idle == Idle::Sleep { Self::Sleep } else { Self::Poll }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_ports_read_as_typed() {
        for (text, first, last) in [("64", 64, 64), ("64B", 64, 64), ("64 - 9k", 64, 9000)] {
            assert_eq!(parse_sizes(text), Ok(Sizes::Range(first, last)));
        }
        assert_eq!(parse_sizes("IMIX"), Ok(Sizes::Imix));
        for text in ["", "60", "100-64", "64-", "99999", "big"] {
            assert!(parse_sizes(text).unwrap_err().contains("64-1518"), "{text}");
        }
        assert_eq!(parse_ports("0-65535"), Ok(Values::numbers([0..=65_535])));
        assert_eq!(
            parse_ports("Random(1,100, 5-7)"),
            Ok(Values::numbers([1..=1, 100..=100, 5..=7]).random())
        );
        assert_eq!(parse_vlans("1,000"), Ok(Values::numbers([1000..=1000])));
        assert_eq!(parse_vlans("1, 100"), Ok(Values::numbers([1..=1, 100..=100])));
        assert_eq!(
            parse_dscps("EF,af41,cs6,7"),
            Ok(Values::numbers([46..=46, 34..=34, 48..=48, 7..=7]))
        );
        assert_eq!(SizeChoice::parse("1,518"), Ok(SizeChoice::Mix(Sizes::Range(1518, 1518))));
        assert_eq!(
            SizeChoice::parse("64,128"),
            Ok(SizeChoice::List(Values::numbers([64..=64, 128..=128])))
        );
        assert!(["", "9-8", "65536", "-1"].iter().all(|text| parse_ports(text).is_err()));
    }

    #[test]
    fn rates_read_as_typed() {
        let cases = [
            ("10G", Rate::Bits(1e10)),
            ("10gbps", Rate::Bits(1e10)),
            (" 10 Gbit/s", Rate::Bits(1e10)),
            ("2.5 MBIT/S", Rate::Bits(2.5e6)),
            ("1.5Mpps", Rate::Packets(1.5e6)),
            ("1.5 mpps", Rate::Packets(1.5e6)),
            ("14,880,952 pps", Rate::Packets(14_880_952.0)),
            ("10kfps", Rate::Packets(1e4)),
            ("0.5pps", Rate::Packets(0.5)),
            ("50%", Rate::Share(0.5)),
            ("100 %", Rate::Share(1.0)),
            ("MAX", Rate::Max),
        ];
        for (text, rate) in cases {
            assert_eq!(parse_rate(text), Ok(rate), "{text}");
        }
        let wrong = ["", "1000", "0pps", "0%", "101%", "-1G", "10GB/s", "infpps", "NaN%", "fast"];
        for text in wrong {
            assert_eq!(parse_rate(text), Err(FORMS), "{text}");
        }
    }
}
