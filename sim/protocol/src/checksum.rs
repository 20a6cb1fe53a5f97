//! The Internet checksum.

/// The ones' complement sum of `bytes` as big-endian words, added to `seed`.
pub fn sum(bytes: &[u8], seed: u32) -> u16 {
    let (words, tail) = bytes.as_chunks::<4>();
    let mut total: u64 = words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum();
    for (index, byte) in tail.iter().enumerate() {
        total += u64::from(*byte) << (8 * index);
    }
    // The sum is the same in either byte order, so one swap at the end serves for all words.
    fold(u64::from(fold(total).swap_bytes()) + u64::from(seed))
}

/// The sum of a TCP or UDP `segment` and its pseudo-header; `addresses` holds both IP addresses.
pub fn transport_sum(addresses: &[u8], protocol: u8, segment: &[u8]) -> u16 {
    let pseudo = sum(addresses, u32::from(protocol) + segment.len() as u32);
    sum(segment, u32::from(pseudo))
}

/// The field that makes `sum` come out right. To UDP a zero would mean "no checksum".
pub fn transport_field(protocol: u8, sum: u16) -> u16 {
    if protocol == 17 && sum == 0xffff { 0xffff } else { !sum }
}

fn fold(mut total: u64) -> u16 {
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    total as u16
}

#[cfg(test)]
mod tests {
    #[test]
    fn sums_the_example_of_rfc_1071() {
        let bytes = [0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7];
        assert_eq!(super::sum(&bytes, 0), 0xddf2);
        assert_eq!(super::sum(&bytes[..7], 0), 0xddf2 - 0xf7);
    }
}
