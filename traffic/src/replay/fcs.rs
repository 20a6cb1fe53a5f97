//! Records that end in their frame's FCS, in a file that does not say so.

use ringport::Packet;

use crate::rate::FCS;

/// The CRC of any frame together with its FCS.
const RESIDUE: u32 = 0x2144_df1c;
/// If none of a file's first records has an FCS, only those too long to be sent are tested.
const RECORDS_TRIED: u64 = 1024;

/// What a [`Replay`](crate::Replay) does about an FCS that its file does not declare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fcs {
    /// Removes the last four bytes of a record if they are a right FCS.
    #[default]
    Auto,
    /// Removes them from every record.
    Strip,
    /// Sends each record whole.
    Keep,
}

#[derive(Default)]
pub struct Stripper {
    fcs: Fcs,
    seen: u64,
    pub stripped: u64,
}

impl Stripper {
    pub fn new(fcs: Fcs) -> Self {
        Self { fcs, ..Self::default() }
    }

    pub fn strip(&mut self, packet: &mut Packet, longest: usize) {
        let len = packet.len();
        let is_suspect = self.seen < RECORDS_TRIED || self.stripped > 0 || len > longest;
        self.seen += 1;
        let has_fcs = match self.fcs {
            Fcs::Auto => is_suspect && len > FCS + 14 && crc(packet) == RESIDUE,
            // A record that was cut short has lost its FCS already.
            Fcs::Strip => len >= FCS + 14 && packet.cut_off() == 0,
            Fcs::Keep => false,
        };
        if has_fcs {
            packet.truncate(len - FCS);
            self.stripped += 1;
        }
    }
}

fn crc(packet: &Packet) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    packet.segments().for_each(|segment| crc.update(segment));
    crc.finalize()
}
