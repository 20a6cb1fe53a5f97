//! Finding RDMA ports in sysfs. This needs no library and no privilege.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::quotable;
use crate::netdev::{self, entries, read_value};
use crate::{BitRate, Error, ErrorKind, Link, MacAddr, Result};

const CLASS: &str = "/sys/class/infiniband";
const MELLANOX: u16 = 0x15b3;

/// The family of an NVIDIA (Mellanox) card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    ConnectX(u8),
    BlueField,
    Unknown,
}

/// PCI device id, name, family, and whether it is a virtual function.
const CARDS: [(u16, &str, Family, bool); 22] = [
    (0x1003, "ConnectX-3", Family::ConnectX(3), false),
    (0x1004, "ConnectX-3 VF", Family::ConnectX(3), true),
    (0x1007, "ConnectX-3 Pro", Family::ConnectX(3), false),
    (0x1013, "ConnectX-4", Family::ConnectX(4), false),
    (0x1014, "ConnectX-4 VF", Family::ConnectX(4), true),
    (0x1015, "ConnectX-4 Lx", Family::ConnectX(4), false),
    (0x1016, "ConnectX-4 Lx VF", Family::ConnectX(4), true),
    (0x1017, "ConnectX-5", Family::ConnectX(5), false),
    (0x1018, "ConnectX-5 VF", Family::ConnectX(5), true),
    (0x1019, "ConnectX-5 Ex", Family::ConnectX(5), false),
    (0x101a, "ConnectX-5 Ex VF", Family::ConnectX(5), true),
    (0x101b, "ConnectX-6", Family::ConnectX(6), false),
    (0x101c, "ConnectX-6 VF", Family::ConnectX(6), true),
    (0x101d, "ConnectX-6 Dx", Family::ConnectX(6), false),
    (0x101e, "ConnectX VF", Family::ConnectX(6), true),
    (0x101f, "ConnectX-6 Lx", Family::ConnectX(6), false),
    (0x1021, "ConnectX-7", Family::ConnectX(7), false),
    (0x1023, "ConnectX-8", Family::ConnectX(8), false),
    (0xa2d2, "BlueField", Family::BlueField, false),
    (0xa2d3, "BlueField VF", Family::BlueField, true),
    (0xa2d6, "BlueField-2", Family::BlueField, false),
    (0xa2dc, "BlueField-3", Family::BlueField, false),
];

/// One port of an RDMA device, from [`rdma_devices`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaDevice {
    /// The verbs name, such as `mlx5_0`.
    pub name: String,
    /// The port's number on the device, from 1.
    pub port: u8,
    /// The kernel's interface for the same port.
    pub interface: Option<String>,
    /// The PCI address, such as `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The card's name, if Ringport knows it.
    pub model: Option<&'static str>,
    /// The board id that the firmware reports.
    pub board_id: Option<String>,
    /// The firmware's version.
    pub firmware: Option<String>,
    /// Whether it is an SR-IOV virtual function.
    pub virtual_function: bool,
    /// Whether the port is Ethernet, as Ringport needs, and not InfiniBand.
    pub ethernet: bool,
    /// The NUMA node that the card is on.
    pub numa_node: Option<u32>,
    /// The interface's address.
    pub mac: Option<MacAddr>,
    /// The interface's MTU.
    pub mtu: Option<usize>,
    /// The link's state.
    pub link: Link,
    pub(crate) family: Family,
}

/// Every port of every RDMA device that the kernel shows, by name.
pub fn rdma_devices() -> Vec<RdmaDevice> {
    let ports = |name: String| {
        let numbers = entries(Path::new(CLASS).join(&name).join("ports")).into_iter();
        numbers.filter_map(move |number| Some(RdmaDevice::read(&name, number.parse().ok()?)))
    };
    entries(CLASS).into_iter().flat_map(ports).collect()
}

impl RdmaDevice {
    fn read(name: &str, port: u8) -> Self {
        let folder = Path::new(CLASS).join(name);
        let (bus, port_folder) = (folder.join("device"), port_folder(name, port));
        let id = |file| {
            let text: String = read_value(bus.join(file))?;
            u16::from_str_radix(text.trim_start_matches("0x"), 16).ok()
        };
        let card_id = id("device").filter(|_| id("vendor") == Some(MELLANOX));
        let card = CARDS.iter().find(|card| Some(card.0) == card_id);
        let interface = interface_of(&bus, &port_folder, port);
        let attribute = |name| netdev::attribute::<String>(interface.as_deref()?, name);
        let up = match read_value::<String>(port_folder.join("state")) {
            Some(state) => state.contains("ACTIVE"),
            None => attribute("operstate").is_some_and(|state| state == "up"),
        };
        let address = fs::read_link(&bus).ok().and_then(|link| {
            link.file_name()?.to_str().filter(|name| name.contains(':')).map(Into::into)
        });
        Self {
            name: name.into(),
            port,
            pci_address: address,
            model: card.map(|card| card.1),
            board_id: read_value(folder.join("board_id")),
            firmware: read_value(folder.join("fw_ver")),
            virtual_function: card.is_some_and(|card| card.3) || bus.join("physfn").exists(),
            ethernet: read_value::<String>(port_folder.join("link_layer"))
                .is_none_or(|layer| layer == "Ethernet"),
            numa_node: read_value(bus.join("numa_node")),
            mac: attribute("address").and_then(|text| text.parse().ok()),
            mtu: attribute("mtu").and_then(|text| text.parse().ok()),
            link: link(up, interface.as_deref()),
            family: card.map_or(Family::Unknown, |card| card.2),
            interface,
        }
    }

    /// The card's count of frames that found a receive ring empty.
    pub(crate) fn out_of_buffer(&self) -> Option<u64> {
        read_value(port_folder(&self.name, self.port).join("hw_counters/out_of_buffer"))
    }

    fn answers_to(&self, target: &str) -> bool {
        let pci = self.pci_address.as_deref().unwrap_or_default();
        self.name == target
            || self.interface.as_deref() == Some(target)
            || [pci, pci.strip_prefix("0000:").unwrap_or(pci)].contains(&&*target.to_lowercase())
    }
}

pub(crate) fn link(up: bool, interface: Option<&str>) -> Link {
    let megabits =
        interface.filter(|_| up).and_then(|name| netdev::attribute::<u32>(name, "speed"));
    Link { up, speed: megabits.map(|megabits| BitRate(u64::from(megabits) * 1_000_000)) }
}

fn port_folder(name: &str, port: u8) -> PathBuf {
    Path::new(CLASS).join(name).join("ports").join(port.to_string())
}

/// In switchdev mode the PCI folder lists representors too, so the GID table is asked first.
fn interface_of(bus: &Path, port_folder: &Path, port: u8) -> Option<String> {
    read_value(port_folder.join("gid_attrs/ndevs/0")).or_else(|| {
        let index = |name: &String| netdev::attribute::<u8>(name, "dev_port").unwrap_or(0);
        entries(bus.join("net")).into_iter().find(|name| index(name).checked_add(1) == Some(port))
    })
}

/// The port that `target` names by verbs name, interface or PCI address.
pub(crate) fn find(target: &str, port: Option<u8>) -> Result<RdmaDevice> {
    let devices = rdma_devices();
    let wanted = |d: &&RdmaDevice| d.answers_to(target) && port.is_none_or(|port| d.port == port);
    match devices.iter().find(wanted) {
        Some(device) if device.ethernet => Ok(device.clone()),
        Some(device) => Err(Error::unsupported(
            format!("port {} of {} is in InfiniBand mode", device.port, device.name),
            format!("switch it with `mstconfig -d PCI_ADDRESS set LINK_TYPE_P{}=ETH`", device.port),
        )),
        None => {
            let which = port.map_or(String::new(), |port| format!(" with a port {port}"));
            let reason = format!("there is no RDMA device `{}`{which}", quotable(target));
            Err(Error::new(ErrorKind::NotFound, reason).with_remedy(choices(&devices)))
        }
    }
}

fn choices(devices: &[RdmaDevice]) -> String {
    let describe = |device: &RdmaDevice| {
        let others = [device.interface.as_deref(), device.pci_address.as_deref()];
        format!("{} ({})", device.name, others.into_iter().flatten().collect::<Vec<_>>().join(", "))
    };
    if devices.is_empty() {
        return "this host has none: if it has a ConnectX, run `sudo modprobe mlx5_ib`".into();
    }
    format!("choose from {}", devices.iter().map(describe).collect::<Vec<_>>().join(", "))
}
