//! The 14 bytes by which a packet is known again. All fields are little-endian.
//!
//! The *counter* is a sequence number (4 bytes), a stream (2) and a check (2). The *stamp* is the
//! time of sending (4) and a constant (2). The check brings the Internet sum of all but the
//! constant to zero. So it guards the signature, and the UDP or TCP checksum of a flow stays the
//! same from packet to packet.

use crate::checksum;

pub const COUNTER: usize = 8;
pub const TIME: usize = 4;
pub const MAGIC: [u8; 2] = [0xd7, 0xb9];
/// In a frame from a capture, the whole signature lies at the end of the payload with this constant.
pub const TRAILER_MAGIC: [u8; 2] = [0xd7, 0xba];
pub const TRAILER: usize = COUNTER + STAMP;
pub const STAMP: usize = TIME + MAGIC.len();
/// Added to a counter, this raises the sequence number and lowers the check.
pub const STEP: u64 = 1u64.wrapping_sub(1 << 48);
/// The unit of the time, which so wraps after 34 seconds.
const TICK_NANOS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    pub stream: u16,
    pub sequence: u32,
    pub time: u32,
}

pub fn time(nanos: u64) -> u32 {
    (nanos / TICK_NANOS) as u32
}

/// Where the signature starts in a captured packet that ends at `end`. Its sum needs an even offset.
pub fn trailer_at(end: usize) -> Option<usize> {
    (end & !1).checked_sub(TRAILER)
}

impl Signature {
    /// The counter, and for how many packets it and its [`STEP`]s are right.
    #[inline]
    pub fn counter(self) -> (u64, usize) {
        let fields = u64::from(self.sequence) | u64::from(self.stream) << 32;
        let check = 0xffff - (fields + u64::from(self.time)) % 0xffff;
        (fields | check << 48, check.min((1 << 32) - u64::from(self.sequence)) as usize)
    }

    /// `None` if the check fails.
    #[inline]
    pub fn read(counter: [u8; COUNTER], time: [u8; TIME]) -> Option<Self> {
        let fields = u64::from_le_bytes(counter);
        checksum::is_valid(checksum::sum(&counter) + checksum::sum(&time)).then_some(Self {
            stream: (fields >> 32) as u16,
            sequence: fields as u32,
            time: u32::from_le_bytes(time),
        })
    }

    /// Nanoseconds from sending to `arrival`, or `None` if it seems to have come before it went.
    #[inline]
    pub fn age(self, arrival: u64) -> Option<u64> {
        let ticks = time(arrival).wrapping_sub(self.time) as i32;
        u64::try_from(ticks).ok().map(|ticks| ticks * TICK_NANOS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_stay_valid_for_as_long_as_promised() {
        for (sequence, stream, time) in [(0, 0, 0), (u32::MAX - 9, 7, 99), (65_530, !0, !0)] {
            let first = Signature { stream, sequence, time };
            let (mut counter, run) = first.counter();
            assert!(run > 0);
            for step in 0..run as u32 {
                let read = Signature::read(counter.to_le_bytes(), time.to_le_bytes());
                assert_eq!(read, Some(Signature { sequence: sequence + step, ..first }));
                counter = counter.wrapping_add(STEP);
            }
        }
    }

    #[test]
    fn age_is_right_across_the_wrap() {
        let sent = (1 << 35) - 800;
        let signature = Signature { stream: 0, sequence: 0, time: time(sent) };
        assert_eq!(signature.age(sent + 17_000_000_000), Some(17_000_000_000));
        assert_eq!(signature.age(sent - 80), None);
    }
}
