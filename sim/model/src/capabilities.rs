//! What each card can do.

use ringport_sim_protocol::config::Nic;
use ringport_sim_protocol::fault::Capability;

/// The most descriptors in a ring.
pub const MAX_RING: u32 = 32768;
/// The most entries in a completion queue.
pub const MAX_COMPLETIONS: u32 = 1 << 22;
/// The log of the most entries in an indirection table.
pub const MAX_LOG_TABLE: u32 = 11;
/// The most payload in one TSO descriptor.
pub const MAX_TSO: usize = 1 << 18;
/// The longest compressed session that the card reports.
pub const MAX_SESSION: usize = 64;
/// The highest rate limit, in kbit/s.
pub const MAX_RATE: u32 = 100_000_000;

#[derive(Clone, Copy)]
pub struct Capabilities {
    pub nic: Nic,
    missing: u32,
}

impl Capabilities {
    pub fn of(nic: Nic) -> Self {
        use Capability::*;
        let missing: &[Capability] = match nic {
            Nic::Cx4 => &[MultiPacketSend, Striding, VlanInsert],
            Nic::Vf => &[BlueFlame, Pacing],
            _ => &[],
        };
        missing.iter().fold(Self { nic, missing: 0 }, |all, capability| all.without(*capability))
    }

    pub fn without(self, capability: Capability) -> Self {
        Self { missing: self.missing | 1 << capability as u32, ..self }
    }

    pub fn has(self, capability: Capability) -> bool {
        self.missing & 1 << capability as u32 == 0
    }

    pub fn needs_inline_header(self) -> bool {
        self.nic == Nic::Cx4
    }

    pub fn min_log_strides(self) -> u32 {
        if self.nic == Nic::Cx6 { 3 } else { 9 }
    }

    pub fn clock_khz(self) -> u64 {
        if self.nic == Nic::Cx6 { 1_000_000 } else { 156_250 }
    }

    /// Major, minor and patch, 16 bits each.
    pub fn firmware(self) -> u64 {
        let major: u64 = match self.nic {
            Nic::Cx4 => 12,
            Nic::Cx6 => 22,
            _ => 16,
        };
        major << 32 | 28 << 16 | 2006
    }
}
