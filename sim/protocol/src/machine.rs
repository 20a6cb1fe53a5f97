//! The names that the modelled machine shows, and where its files lie.

use std::path::{Path, PathBuf};

/// How many devices the model offers. Each has one port.
pub const PORTS: usize = 2;
/// The folder under `/sys/devices` that holds the modelled PCI functions.
pub const PCI_ROOT: &str = "pci0000:f1";
/// The line rate, in Mbit/s.
pub const SPEED: u32 = 100_000;
/// The MTUs that a netdev accepts.
pub const MTU_RANGE: std::ops::RangeInclusive<u64> = 68..=9978;

/// The PCI address of `port`.
pub fn pci_address(port: usize) -> String {
    format!("0000:f1:00.{port}")
}

/// The MAC address of `port`: 02:52:50:00:00:00 or 02:52:50:00:00:01.
pub const fn mac(port: usize) -> [u8; 6] {
    [0x02, 0x52, 0x50, 0x00, 0x00, port as u8]
}

/// The interface index of `port`: far above any that the kernel hands out.
pub fn interface_index(port: usize) -> u32 {
    0x7000_0000 + port as u32
}

/// The PCI folder of `port` in the run's folder `root`.
pub fn pci_folder(root: &Path, port: usize) -> PathBuf {
    root.join("sys/devices").join(PCI_ROOT).join(pci_address(port))
}

/// The netdev's folder.
pub fn netdev_folder(root: &Path, port: usize) -> PathBuf {
    pci_folder(root, port).join(format!("net/sim{port}"))
}

/// The folder of the verbs device's only port.
pub fn port_folder(root: &Path, port: usize) -> PathBuf {
    pci_folder(root, port).join(format!("infiniband/mlx5_{port}/ports/1"))
}

/// The links, with their targets, that exist while the device is plugged in.
pub fn device_links(root: &Path, port: usize) -> [(PathBuf, String); 5] {
    let address = pci_address(port);
    let device = format!("../../devices/{PCI_ROOT}/{address}");
    let class = |name: String| (root.join("sys/class").join(&name), format!("{device}/{name}"));
    [
        class(format!("net/sim{port}")),
        class(format!("infiniband/mlx5_{port}")),
        (root.join("sys/bus/pci/devices").join(&address), format!("../{device}")),
        (root.join(format!("dev/infiniband/uverbs{port}")), "/dev/null".to_owned()),
        class(format!("infiniband_verbs/uverbs{port}")),
    ]
}
