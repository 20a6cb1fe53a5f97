//! The bytes that are written: little-endian, Ethernet, with times in nanoseconds.

use crate::Packet;

/// The most bytes of packet in one record, as in libpcap and Wireshark.
pub const LONGEST_RECORD: usize = 262_144;
pub const ETHERNET_HEADER: usize = 14;
pub const NANOS: u64 = 1_000_000_000;
pub const PCAP_NANO_MAGIC: u32 = 0xa1b2_3c4d;
pub const SECTION: u32 = 0x0a0d_0d0a;
pub const INTERFACE: u32 = 1;
pub const ENHANCED_PACKET: u32 = 6;
pub const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;
pub const OPTION_RESOLUTION: u16 = 9;
const ETHERNET: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Pcap,
    Pcapng,
}

#[inline]
fn put<const N: usize>(out: &mut Vec<u8>, words: [u32; N]) {
    out.extend_from_slice(words.map(u32::to_le_bytes).as_flattened());
}

/// Two 16-bit fields.
fn pair(first: u16, second: u16) -> u32 {
    u32::from(first) | u32::from(second) << 16
}

impl Format {
    pub const WORDS: [(&str, Self); 2] = [("pcap", Self::Pcap), ("pcapng", Self::Pcapng)];

    pub fn put_header(self, out: &mut Vec<u8>, snap_len: usize) {
        let snap_len = snap_len as u32;
        match self {
            Self::Pcap => put(out, [PCAP_NANO_MAGIC, pair(2, 4), 0, 0, snap_len, ETHERNET]),
            Self::Pcapng => {
                let unknown_len = u32::MAX;
                put(out, [SECTION, 28, BYTE_ORDER_MAGIC, pair(1, 0), unknown_len, unknown_len, 28]);
                let (resolution, digits, end) = (pair(OPTION_RESOLUTION, 1), 9, 0);
                put(out, [INTERFACE, 32, ETHERNET, snap_len, resolution, digits, end, 32]);
            }
        }
    }

    /// The size of a record that holds `captured` bytes of a packet.
    #[inline]
    pub fn record_size(self, captured: usize) -> usize {
        match self {
            Self::Pcap => 16 + captured,
            Self::Pcapng => 32 + captured.next_multiple_of(4),
        }
    }

    /// Classic pcap's seconds run out in 2106.
    #[inline]
    pub fn can_express(self, nanoseconds: u64) -> bool {
        self == Self::Pcapng || nanoseconds < NANOS << 32
    }

    /// Appends the first `captured` of the packet's `len` bytes.
    #[inline]
    pub fn put_record(
        self,
        out: &mut Vec<u8>,
        packet: &Packet,
        len: usize,
        captured: usize,
        time: u64,
    ) {
        let size = self.record_size(captured) as u32;
        let (kept, len) = (captured as u32, (len as u32).saturating_add(packet.cut_off()));
        match self {
            Self::Pcap => put(out, [(time / NANOS) as u32, (time % NANOS) as u32, kept, len]),
            Self::Pcapng => {
                let (high, low) = ((time >> 32) as u32, time as u32);
                put(out, [ENHANCED_PACKET, size, 0, high, low, kept, len]);
            }
        }
        let end = out.len() + captured;
        for segment in packet.segments() {
            out.extend_from_slice(&segment[..segment.len().min(end - out.len())]);
        }
        if self == Self::Pcapng {
            out.resize(end + captured.wrapping_neg() % 4, 0);
            put(out, [size]);
        }
    }
}
