//! What the kernel does to frames before a packet socket sees them, and cannot be undone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Result;
use crate::linux::{self, Interface, Netlink};

/// The first Linux whose `virtio_net_hdr_from_skb` can describe a UDP super-frame.
const UDP_SUPER_FRAMES: (u32, u32) = (6, 2);

/// The index of `lo`, which has the setting and never merges.
const LOOPBACK: u32 = 1;

/// Gives each warning when its cause appears.
pub(super) struct Hazards {
    interface: Interface,
    queries: Netlink,
    merges: AtomicBool,
    may_drop_udp_gso: AtomicBool,
}

impl Hazards {
    pub fn new(interface: &Interface) -> Result<Self> {
        let version = linux::kernel_version(&linux::kernel_release());
        Ok(Self {
            interface: interface.clone(),
            queries: Netlink::route()?,
            merges: false.into(),
            may_drop_udp_gso: version.is_some_and(|it| it < UDP_SUPER_FRAMES).into(),
        })
    }

    pub fn merging(&self) -> Option<String> {
        let Interface { index, name, .. } = &self.interface;
        let merges = *index != LOOPBACK && self.queries.socket().merges_frames(&self.interface);
        (merges & !self.merges.swap(merges, Relaxed)).then(|| {
            format!(
                "the interface may merge the frames that it receives; they are cut apart again, \
                 but their IPv4 ids may differ, and a full ring counts many as one; for exact \
                 frames and counts, run `ethtool -K {name} gro off lro off`, and the same on any \
                 interface under it"
            )
        })
    }

    /// `missed` asks the kernel how many frames it has dropped.
    pub fn dropping(&self, missed: impl FnOnce() -> u64) -> Option<String> {
        let pending = &self.may_drop_udp_gso;
        (pending.load(Relaxed) && missed() > 0 && pending.swap(false, Relaxed)).then(|| {
            format!(
                "frames were missed; before Linux 6.2 that befalls each UDP super-frame, however \
                 empty the ring; run `ethtool -K {} gro off`, and for a sender on this host \
                 `ethtool -K PEER tx-udp-segmentation off`",
                self.interface.name
            )
        })
    }
}
