//! The layout of a send descriptor.

use crate::dma::Region;
use crate::log::Breach;
use crate::memory::Segment;
use crate::packet::be16;
use ringport_sim_protocol::report::Rule;

pub const BLOCK: usize = 64;
const UNIT: usize = 16;

pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND: u8 = 0x0a;
    pub const TSO: u8 = 0x0e;
    pub const MULTI_PACKET: u8 = 0x29;
}

pub fn malformed(detail: impl Into<String>) -> Box<Breach> {
    Breach::new(Rule::SendDescriptor, detail)
}

/// The first 8 bytes of a descriptor, which a doorbell repeats.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Control(pub [u8; 8]);

impl Control {
    pub fn at(ring: Region, index: u16) -> Self {
        Self(ring.array((usize::from(index) * BLOCK) & (ring.len() - 1)))
    }

    pub fn modifier(self) -> u8 {
        self.0[0]
    }

    pub fn index(self) -> u16 {
        be16(&self.0, 1)
    }

    pub fn opcode(self) -> u8 {
        self.0[3]
    }

    pub fn queue(self) -> u32 {
        (u64::from_be_bytes(self.0) >> 8) as u32 & 0xff_ffff
    }

    pub fn units(self) -> usize {
        usize::from(self.0[7])
    }

    pub fn blocks(self) -> u16 {
        (self.units() & 0x3f).div_ceil(BLOCK / UNIT).max(1) as u16
    }
}

/// A copy of a descriptor, in one piece even if it wraps the ring.
pub struct Descriptor {
    bytes: [u8; 16 * BLOCK],
    pub control: Control,
}

/// A descriptor's Ethernet segment.
pub struct Ethernet<'a> {
    pub checksums: u8,
    pub mss: usize,
    pub vlan: Option<u16>,
    pub inline: &'a [u8],
    pub pieces: Pieces<'a>,
}

pub enum Piece<'a> {
    Inline(&'a [u8]),
    Pointer(Segment),
}

/// The data segments that remain.
#[derive(Clone)]
pub struct Pieces<'a>(&'a [u8]);

impl Descriptor {
    pub fn empty() -> Self {
        Self { bytes: [0; 16 * BLOCK], control: Control([0; 8]) }
    }

    pub fn load(&mut self, ring: Region, index: u16) {
        self.control = Control::at(ring, index);
        let blocks =
            self.bytes.as_chunks_mut::<BLOCK>().0.iter_mut().take(self.control.blocks().into());
        for (ahead, block) in blocks.enumerate() {
            ring.read(((usize::from(index) + ahead) * BLOCK) & (ring.len() - 1), block);
        }
    }

    pub fn wants_completion(&self) -> bool {
        self.bytes[11] & 0x08 != 0
    }

    pub fn ethernet(&self) -> Result<Ethernet<'_>, Box<Breach>> {
        const INSERT_VLAN: u16 = 1 << 15;
        let bytes = &self.bytes[..(self.control.units() & 0x3f) * UNIT];
        if bytes.len() < 2 * UNIT {
            return Err(malformed("it has no Ethernet segment"));
        }
        let field = be16(bytes, 28);
        let vlan = (field & INSERT_VLAN != 0).then(|| be16(bytes, 30));
        let end = 30 + if vlan.is_some() { 0 } else { usize::from(field) };
        let inline = bytes
            .get(30..end)
            .ok_or_else(|| malformed(format!("its {field} inline bytes run past its end")))?;
        let pieces = Pieces(&bytes[end.next_multiple_of(UNIT)..]);
        Ok(Ethernet { checksums: bytes[20], mss: be16(bytes, 22).into(), vlan, inline, pieces })
    }

    /// The pointers in it, as far as it can be read.
    pub fn pointers(&self) -> impl Iterator<Item = Segment> {
        let ethernet = self.ethernet().ok().filter(|_| self.control.opcode() != opcode::NOP);
        ethernet.into_iter().flat_map(|ethernet| ethernet.pieces).filter_map(|piece| match piece {
            Ok(Piece::Pointer(segment)) => Some(segment),
            _ => None,
        })
    }

    /// How many packets it holds, before any segmentation.
    pub fn packets(&self) -> u64 {
        match self.control.opcode() {
            opcode::NOP => 0,
            opcode::MULTI_PACKET => {
                self.ethernet().map_or(0, |ethernet| ethernet.pieces.count() as u64)
            }
            _ => 1,
        }
    }
}

impl<'a> Iterator for Pieces<'a> {
    type Item = Result<Piece<'a>, Box<Breach>>;

    fn next(&mut self) -> Option<Self::Item> {
        const INLINE: u32 = 1 << 31;
        let bytes = std::mem::take(&mut self.0);
        let segment = Segment::parse(*bytes.first_chunk()?);
        if segment.length & INLINE == 0 {
            self.0 = &bytes[UNIT..];
            return Some(Ok(Piece::Pointer(segment)));
        }
        let end = 4 + (segment.length & !INLINE) as usize;
        let Some(inline) = bytes.get(4..end) else {
            return Some(Err(malformed(format!(
                "an inline segment of {} bytes runs past its end",
                end - 4
            ))));
        };
        self.0 = &bytes[end.next_multiple_of(UNIT)..];
        Some(Ok(Piece::Inline(inline)))
    }
}
