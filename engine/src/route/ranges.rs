//! Checking several fields of a header with one comparison of vectors.

use std::sync::atomic::{Ordering, compiler_fence};

use wide::i8x16;

use super::header::{HOP_BY_HOP, IPV4, IPV6, at, field};

/// A range for each of the 16 bytes from a frame's type on.
#[derive(Clone, Copy)]
#[repr(align(16))]
pub struct Ranges {
    /// What brings the start of each range to `i8::MIN`, and where its end then lies.
    shifts: [i8; 16],
    ends: [i8; 16],
    /// A bit for each byte that must be past its range.
    past: u32,
}

impl Ranges {
    /// No options, a TTL to spare, and a source that is neither in network 0 nor a group.
    pub const IPV4: Self = Self::of_type(IPV4)
        .with(at::IP, 0x45, 0x45)
        .with(at::V4_TTL, 2, 255)
        .with(at::V4_SOURCE, 1, 223);
    /// The same. Loopback and link-local sources are outside too.
    pub const IPV6: Self = Self::of_type(IPV6)
        .with(at::IP, 0x60, 0x6f)
        .with(at::V6_NEXT, HOP_BY_HOP + 1, 255)
        .with(at::V6_HOP_LIMIT, 2, 255)
        .with(at::V6_SOURCE, 1, 0xfd);
    pub const NONE: Self = Self { past: u32::MAX, ..Self::IPV4 };

    const fn of_type([high, low]: [u8; 2]) -> Self {
        let any = Self { shifts: [0; 16], ends: [i8::MAX; 16], past: 0 };
        any.with(at::TYPE, high, high).with(at::TYPE + 1, low, low)
    }

    const fn with(mut self, at: usize, least: u8, most: u8) -> Self {
        let shift = 0x80_u8.wrapping_sub(least);
        self.shifts[at - at::TYPE] = shift as i8;
        self.ends[at - at::TYPE] = most.wrapping_add(shift) as i8;
        self
    }

    #[inline(always)]
    pub fn hold(&self, frame: &[u8]) -> bool {
        let bytes = i8x16::new(field(frame, at::TYPE).map(|byte| byte as i8));
        let are_past = (bytes + i8x16::new(self.shifts)).simd_gt(i8x16::new(self.ends));
        // Reading a field again costs less than picking it out of the vector, as the compiler would.
        compiler_fence(Ordering::Acquire);
        are_past.to_bitmask() == self.past
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_of_each_byte_is_held_only_within_its_range() {
        let ipv4 =
            |it: &[u8]| it[12..15] == [8, 0, 0x45] && it[22] > 1 && (1..224).contains(&it[26]);
        let ipv6 = |it: &[u8]| {
            let starts_well = it[12..14] == [0x86, 0xdd] && it[14] >> 4 == 6;
            starts_well && it[20] != 0 && it[21] > 1 && (1..0xfe).contains(&it[22])
        };
        for start in [[8, 0, 0x45], [0x86, 0xdd, 0x60]] {
            for (at, value) in (12..28).flat_map(|at| (0..=255).map(move |value| (at, value))) {
                let mut frame = [64; 28];
                frame[12..15].copy_from_slice(&start);
                frame[at] = value;
                let held = [Ranges::IPV4, Ranges::IPV6, Ranges::NONE].map(|it| it.hold(&frame));
                assert_eq!(held, [ipv4(&frame), ipv6(&frame), false], "{value} at {at}");
            }
        }
    }
}
