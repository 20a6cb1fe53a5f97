//! Parsers for the values of options. Each error says what is allowed.

use std::ops::RangeInclusive;

/// A decimal or `0x` number within `range`.
pub fn number(text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.ok().filter(|value| range.contains(value)).ok_or_else(|| {
        format!("`{text}` is not a number from {} to {}", range.start(), range.end())
    })
}

/// A time such as `5ms`, in nanoseconds.
pub fn nanoseconds(text: &str) -> Result<u64, String> {
    scaled(text, &[("ns", 1), ("us", 1_000), ("ms", 1_000_000), ("s", 1_000_000_000)])
        .ok_or_else(|| format!("`{text}` is not a time such as 50us, 5ms or 2s"))
}

/// A size such as `64K` or `8MiB`, in bytes.
pub fn bytes(text: &str) -> Result<u64, String> {
    let upper = text.to_ascii_uppercase();
    let short = upper.trim_end_matches('B').trim_end_matches('I');
    scaled(short, &[("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("", 1)])
        .ok_or_else(|| format!("`{text}` is not a size such as 0, 64K or 8M"))
}

/// A MAC address such as `02:00:00:00:00:01`.
pub fn mac(text: &str) -> Result<[u8; 6], String> {
    let octets: Option<Vec<u8>> =
        text.split(':').map(|octet| u8::from_str_radix(octet, 16).ok()).collect();
    octets
        .and_then(|octets| octets.try_into().ok())
        .ok_or_else(|| format!("`{text}` is not a MAC address such as 02:00:00:00:00:01"))
}

/// The value that `text` names in `choices`.
pub fn choice<T: Clone>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| *name == text);
    found.map(|(_, value)| value.clone()).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        format!("`{text}` is not one of {}", names.join(", "))
    })
}

fn scaled(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    units
        .iter()
        .find_map(|(unit, scale)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(*scale))
}
