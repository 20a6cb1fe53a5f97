//! The Internet checksum. It does not depend on byte order, so words are summed little-endian.

/// Not yet folded. Each piece of a message must start at an even offset.
#[inline]
pub fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let whole: u64 = words.iter().map(|word| u64::from(u32::from_le_bytes(*word))).sum();
    whole + rest.iter().rev().fold(0, |tail, &byte| tail << 8 | u64::from(byte))
}

#[inline]
pub fn fold(sum: u64) -> u16 {
    let (half, carry) = (sum as u32).overflowing_add((sum >> 32) as u32);
    let half = half + u32::from(carry);
    let (word, carry) = (half as u16).overflowing_add((half >> 16) as u16);
    word + u16::from(carry)
}

/// The field that makes a message of this sum valid.
#[inline]
pub fn field(sum: u64) -> [u8; 2] {
    (!fold(sum)).to_le_bytes()
}

/// The same in a transport header. To UDP, zero means that there is no checksum.
#[inline]
pub fn field_of(is_udp: bool, sum: u64) -> [u8; 2] {
    if is_udp && is_valid(sum) { [0xff; 2] } else { field(sum) }
}

#[inline]
pub fn is_valid(sum: u64) -> bool {
    fold(sum) == u16::MAX
}

/// The sum of a pseudo-header, given both addresses as they lie in the IP header.
#[inline]
pub fn pseudo_header(addresses: &[u8], protocol: u8, len: usize) -> u64 {
    sum(addresses) + (u64::from(protocol) << 8) + u64::from((len as u16).swap_bytes())
}
