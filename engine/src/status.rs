//! The counters and the health of ports and workers.

use std::collections::BTreeMap;
use std::time::Duration;

use ringport::{Link, PortInfo, PortStats};

/// The reason for packets that were received but never reached a send queue, because its port
/// failed or took no more at a stop, or because the rules changed while they waited for it.
pub const UNSENT: &str = "fwd_unsent";
/// The reason for packets that had no headroom for the VLAN tag that their port had stripped.
pub const NO_HEADROOM: &str = "fwd_no_headroom";

/// Every reason for which the engine itself drops packets. Later releases may add more.
pub const DROP_REASONS: &[&str] = &[
    UNSENT,
    NO_HEADROOM,
    "fwd_rule",
    "fwd_limit",
    "fwd_full",
    "fwd_mirror_full",
    "fwd_no_link",
    "fwd_unpaired",
    "fwd_no_buffer",
    "route_blackhole",
    "route_bad_header",
    "route_bad_checksum",
    "route_truncated",
    "route_martian",
    "route_reverse_path",
    "route_kernel_limit",
    "route_kernel_refused",
];
/// Every cause for which a router leaves a packet to the kernel. Later releases may add more.
pub const KERNEL_CAUSES: &[&str] =
    &["own", "other_path", "ttl", "neighbour", "mtu", "options", "no_route", "multicast"];

pub(crate) const LATE_AFTER: Duration = Duration::from_secs(2);
pub(crate) const STABLE_AFTER: Duration = Duration::from_secs(10);

/// A port since the engine started, or its counters were cleared. They carry on over a reconnect.
///
/// After a stop, what the ports received is what they sent, dropped in sending, and have in
/// [`drops`](Self::drops) and [`kernel`](Self::kernel), apart from any packets that a stage or a
/// mirror added. On a plain pair that holds for each direction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortStatus {
    /// What is in force, or last was.
    pub info: PortInfo,
    /// The driver's counters.
    pub stats: PortStats,
    /// The packets that the engine and the stages dropped on their way to this port, under each
    /// reason that occurred. Those that a rule or a router dropped count on the port that they came by.
    pub drops: BTreeMap<&'static str, u64>,
    /// The packets from this port that a router left to the kernel, under each cause that occurred.
    pub kernel: BTreeMap<&'static str, u64>,
    /// The link now, or when the port closed, if it could be read.
    pub link: Option<Link>,
    /// Times that the link went up or down.
    pub link_changes: u64,
    /// Times that a queue failed.
    pub faults: u64,
    /// Times that the port was opened again.
    pub reconnects: u64,
    /// False from a failure until the port is open again.
    pub is_connected: bool,
    /// Whether it has failed three times without staying open for 10 seconds.
    pub is_flapping: bool,
}

/// A worker since it started.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// The core that it is pinned to.
    pub core: usize,
    /// Packets that it received.
    pub packets: u64,
    /// Polls of a receive queue.
    pub polls: u64,
    /// Polls that found packets.
    pub busy_polls: u64,
    /// Times that it slept.
    pub sleeps: u64,
    /// Whether it has not answered for 2 seconds. After 10 the run ends with an error.
    pub is_late: bool,
}
