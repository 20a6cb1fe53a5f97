//! What is known of the kernel's driver for an interface, and of how its card sees memory.

use std::ops::Range;
use std::path::Path;

use crate::linux::{Interface, Netlink, read_value};

/// The drivers whose zero-copy mode this back end was checked against.
const KNOWN_ZERO_COPY: [&str; 5] = ["i40e", "ice", "igc", "ixgbe", "mlx5_core"];
/// `ENA_XDP_MAX_MTU`.
const ENA_MOST_MTU: usize = 3498;
/// The kernel's buffers hold a head and 17 fragments.
const MOST_FRAGMENTS: usize = 17;

#[derive(Clone, Debug, Default)]
pub(super) struct Driver {
    pub name: String,
    /// Whether its frames arrive on other interfaces first, now or once one is added.
    pub is_stacked: bool,
    /// Whether the card sees each huge page as one range of addresses.
    pub has_direct_dma: bool,
    /// The entries in each of the card's own receive rings.
    pub card_rx_ring: usize,
    pub most_channels: usize,
}

impl Driver {
    pub fn of(interface: &Interface, netlink: &Netlink) -> Self {
        let name = netlink.socket().driver(interface);
        // Xen's guest pages may lie anywhere in the machine.
        let is_on_xen = read_value::<String>("/sys/hypervisor/type").is_some_and(|it| it == "xen");
        Self {
            is_stacked: interface.is_stacked() || takes_over_a_function(&name),
            has_direct_dma: !is_on_xen
                && interface.device_folder().is_some_and(|folder| !is_translated(&folder)),
            card_rx_ring: netlink.socket().card_rx_ring(interface),
            most_channels: netlink.socket().most_channels(interface),
            name,
        }
    }

    pub fn has_known_zero_copy(&self) -> bool {
        KNOWN_ZERO_COPY.contains(&&*self.name)
    }

    /// On older firmware mlx5 maps anything less than a page in its slowest way.
    pub fn prefers_whole_pages(&self) -> bool {
        self.name == "mlx5_core"
    }

    /// The lengths that zero-copy mode sends. The driver does not pad, and completes a frame that
    /// it or the card turns away as if that had left.
    pub fn zero_copy_lengths(&self, mtu: usize) -> Range<usize> {
        /// `MLX5E_XDP_MIN_INLINE`: a header and a tag. Intel's cards need 17.
        const TAGGED_HEADER: usize = 18;
        TAGGED_HEADER..if self.name == "mlx5_core" { mtu + TAGGED_HEADER + 1 } else { usize::MAX }
    }

    /// The most descriptors for a frame that the kernel copies. For virtio-net it makes a fragment
    /// of each page that a descriptor touches, and one may touch two.
    pub fn most_fragments(&self) -> usize {
        if self.name == "virtio_net" { MOST_FRAGMENTS / 2 } else { MOST_FRAGMENTS }
    }

    /// What may bring the driver to take an XDP program that it refused.
    pub fn native_remedy(&self, interface: &Interface, queues: usize) -> String {
        let (name, half) = (&interface.name, self.most_channels / 2);
        let mut steps = Vec::new();
        if self.name == "ena" && interface.mtu > ENA_MOST_MTU {
            steps.push(format!("`ip link set {name} mtu {ENA_MOST_MTU}`"));
        }
        if self.name == "ena" && (1..queues).contains(&half) {
            steps.push(format!("`ethtool -L {name} combined {half}`"));
        }
        if steps.is_empty() {
            return format!(
                "a driver with XDP may want a smaller MTU, fewer queues or `ethtool -K {name} lro \
                 off`, as `dmesg` would say"
            );
        }
        format!("ena takes a program after {}", steps.join(" and "))
    }
}

/// Whether the driver makes one interface of a virtual device and a virtual function, which the
/// host may add at any time.
fn takes_over_a_function(driver: &str) -> bool {
    matches!(driver, "hv_netvsc" | "net_failover")
}

/// Whether an IOMMU may translate the addresses of the device with this folder in sysfs. The kernel
/// then maps a UMEM 4 KiB at a time, in no useful order (`xp_dma_map`), and rejects every descriptor
/// that runs from one such page into the next.
fn is_translated(device: &Path) -> bool {
    // A subfunction or a virtio device uses the group of the PCI function above it.
    let group = device.ancestors().map(|above| above.join("iommu_group")).find(|it| it.exists());
    group.is_some_and(|it| read_value::<String>(it.join("type")).is_none_or(|t| t != "identity"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_an_identity_domain_or_no_iommu_leaves_addresses_alone() {
        let function = tempfile::tempdir().unwrap();
        let (group, below) = (function.path().join("iommu_group"), function.path().join("sf.1"));
        let translated = || [function.path(), &below].map(is_translated);
        assert_eq!(translated(), [false; 2]);
        fs::create_dir(&group).unwrap();
        assert_eq!(translated(), [true; 2]);
        for kind in ["DMA", "DMA-FQ", "unmanaged", "identity"] {
            fs::write(group.join("type"), format!("{kind}\n")).unwrap();
            assert_eq!(translated(), [kind != "identity"; 2]);
        }
    }

    #[test]
    fn ena_is_told_each_limit_that_it_is_past() {
        let ena = Driver { name: "ena".into(), most_channels: 8, ..Driver::default() };
        for (mtu, queues) in [(9001, 8), (3499, 4), (3498, 5), (3498, 4)] {
            let mut interface = Interface::default();
            (interface.name, interface.mtu) = ("ens5".into(), mtu);
            let remedy = ena.native_remedy(&interface, queues);
            assert_eq!(remedy.contains("`ip link set ens5 mtu 3498`"), mtu > 3498, "{remedy}");
            assert_eq!(remedy.contains("`ethtool -L ens5 combined 4`"), queues > 4, "{remedy}");
        }
    }
}
