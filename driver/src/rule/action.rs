//! A rule's actions, for a program to read.

use crate::BitRate;

pub(super) const LARGEST_VLAN: u32 = 4094;

/// One thing that a [`Rule`](crate::Rule) does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RuleAction {
    /// The port takes the frame, and does nothing else.
    Accept,
    /// Nobody gets the frame.
    Drop,
    /// Only the kernel gets the frame.
    Kernel,
    /// The kernel gets the frame too.
    Copy,
    /// The frame goes to this queue.
    Queue(usize),
    /// The frame's hash chooses among these queues.
    Rss(Vec<usize>),
    /// The packet gets this mark.
    Mark(u32),
    /// The frame leaves by the port of this name.
    To(String),
    /// The frame's addresses choose among the ports of these names.
    Balance(Vec<String>),
    /// The port of this name sends the frame too.
    Mirror(String),
    /// Frames beyond this many a second are dropped.
    LimitPackets(u64),
    /// Frames beyond this rate on the wire are dropped.
    LimitBits(BitRate),
    /// The frame gets an outer 802.1Q tag with this id.
    PushVlan(u16),
    /// The frame loses its outer tag, if it has one.
    PopVlan,
}

impl RuleAction {
    /// The names of the ports that it sends to.
    pub fn ports(&self) -> &[String] {
        match self {
            Self::To(port) | Self::Mirror(port) => std::slice::from_ref(port),
            Self::Balance(ports) => ports,
            _ => &[],
        }
    }

    pub(super) fn is_exit(&self) -> bool {
        matches!(self, Self::To(_) | Self::Balance(_))
    }
}
