//! Why the engine drops a packet.

use crate::status::DROP_REASONS;

/// In the order of [`DROP_REASONS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Unsent,
    NoHeadroom,
    Rule,
    Limit,
    Full,
    MirrorFull,
    NoLink,
    Unpaired,
    NoBuffer,
    Blackhole,
    BadHeader,
    BadChecksum,
    Truncated,
    Martian,
    ReversePath,
    KernelLimit,
    KernelRefused,
}

impl Reason {
    pub fn name(self) -> &'static str {
        DROP_REASONS[self as usize]
    }
}
