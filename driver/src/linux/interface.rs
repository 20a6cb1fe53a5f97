//! Interfaces as netlink describes them. Unlike sysfs, it is right in every network namespace.

use std::path::PathBuf;
use std::{fs, io};

use rustix::net::{bind, netlink::SocketAddrNetlink};

use super::host;
use super::netlink::{Netlink, attribute, attributes, field, find, text};
use super::sys::During;
use crate::common::error::quotable;
use crate::{Error, ErrorKind, MacAddr, Result};

const LINK_HEADER: usize = 16;
const IFLA_ALT_IFNAME: u16 = 53;
/// Leaves out the counters of each virtual function, which can run to many kilobytes.
const SKIP_STATISTICS: u32 = 1 << 3;

/// An interface at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: usize,
    pub mac: MacAddr,
    /// The type of a software device, such as `veth`.
    pub kind: Option<String>,
    /// The index of a veth's other end, if that is in this namespace.
    pub peer: Option<u32>,
    /// The receive and send queues that it was made with, which may be more than are in use.
    pub most_queues: (usize, usize),
    hardware_type: u16,
    flags: u32,
}

impl Interface {
    /// Finds an Ethernet interface in the calling thread's namespace.
    pub(crate) fn find(name: &str) -> Result<Self> {
        let netlink = Netlink::route()?;
        let kind = if name.len() < libc::IFNAMSIZ { libc::IFLA_IFNAME } else { IFLA_ALT_IFNAME };
        let found = match netlink.get_link(0, &attribute(kind, &[name.as_bytes(), &[0]].concat())) {
            Err(cause) if cause.raw_os_error() == Some(libc::ENODEV) => {
                let reason = format!("there is no interface `{}`", quotable(name));
                return Err(Error::new(ErrorKind::NotFound, reason)
                    .with_remedy("`ip link` lists those of this network namespace"));
            }
            answer => answer.during("look up the interface")?,
        };
        if !matches!(found.hardware_type, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK) {
            let reason = format!("`{}` does not carry Ethernet frames", quotable(name));
            return Err(Error::unsupported(reason, "use an Ethernet, veth or tap interface"));
        }
        Ok(found)
    }

    /// Whether it is enabled and has a carrier.
    pub(crate) fn is_up(&self) -> bool {
        let both = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
        self.flags & both == both
    }

    /// Whether frames reach it from this host's memory, and not from a wire.
    pub(crate) fn is_software(&self) -> bool {
        self.kind.is_some() || self.hardware_type == libc::ARPHRD_LOOPBACK
    }

    /// Whether it is a software device that gets its frames from other interfaces, as a bond, a
    /// bridge, a VLAN or a tunnel does.
    pub(crate) fn is_stacked(&self) -> bool {
        self.kind.as_deref().is_some_and(|kind| !matches!(kind, "veth" | "tun" | "dsa"))
    }

    /// The number of queues whose folders in sysfs start with `prefix`, if sysfs is that of this
    /// interface's namespace.
    pub(crate) fn queues_in_sysfs(&self, prefix: &str) -> Option<usize> {
        let folders = host::entries(format!("/sys/class/net/{}/queues", self.name));
        let count = folders.iter().filter(|name| name.starts_with(prefix)).count();
        (self.is_in_sysfs() && count > 0).then_some(count)
    }

    pub(crate) fn numa_node(&self) -> Option<u32> {
        host::attribute(&self.name, "device/numa_node").filter(|_| self.is_in_sysfs())
    }

    /// The folder in sysfs of the card behind it.
    pub(crate) fn device_folder(&self) -> Option<PathBuf> {
        let link = format!("/sys/class/net/{}/device", self.name);
        fs::canonicalize(link).ok().filter(|_| self.is_in_sysfs())
    }

    fn is_in_sysfs(&self) -> bool {
        host::attribute(&self.name, "ifindex") == Some(self.index)
            && host::attribute(&self.name, "address") == Some(self.mac)
    }

    fn parse(body: &[u8]) -> Option<Self> {
        // A bridge reports on its ports with the same messages, under its own family.
        if *body.first()? != libc::AF_UNSPEC as u8 {
            return None;
        }
        let mut interface = Self {
            hardware_type: u16::from_ne_bytes(field(body, 2)?),
            index: u32::from_ne_bytes(field(body, 4)?),
            flags: u32::from_ne_bytes(field(body, 8)?),
            ..Self::default()
        };
        let mut peer_is_elsewhere = false;
        for (kind, value) in attributes(body.get(LINK_HEADER..)?) {
            let number = field(value, 0).map(|bytes| u32::from_ne_bytes(bytes) as usize);
            match kind {
                libc::IFLA_IFNAME => interface.name = text(value),
                libc::IFLA_MTU => interface.mtu = number?,
                libc::IFLA_NUM_RX_QUEUES => interface.most_queues.0 = number?,
                libc::IFLA_NUM_TX_QUEUES => interface.most_queues.1 = number?,
                libc::IFLA_ADDRESS => interface.mac = MacAddr(field(value, 0).unwrap_or_default()),
                libc::IFLA_LINK => interface.peer = field(value, 0).map(u32::from_ne_bytes),
                libc::IFLA_LINK_NETNSID => peer_is_elsewhere = true,
                libc::IFLA_LINKINFO => interface.kind = find(value, libc::IFLA_INFO_KIND).map(text),
                _ => {}
            }
        }
        let is_veth = interface.kind.as_deref() == Some("veth");
        interface.peer = interface.peer.filter(|_| is_veth && !peer_is_elsewhere);
        Some(interface)
    }
}

/// From `rtnl_link_stats64`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RxLosses {
    /// `rx_dropped`: by the driver, or by the host's stack.
    pub dropped: u64,
    /// `rx_missed_errors`: the card had no buffer.
    pub missed: u64,
}

/// What the kernel announced.
pub(crate) enum LinkChange {
    Changed(Interface),
    Deleted(u32),
    /// Some notifications were lost or unreadable.
    Gap,
    Other,
}

/// The routing protocol.
impl Netlink {
    pub(crate) fn route() -> Result<Self> {
        Self::open(libc::NETLINK_ROUTE).during("open netlink")
    }

    /// One that hears of every change to an interface from now on.
    pub(crate) fn link_changes() -> Result<Self> {
        let (netlink, groups) =
            (Self::route()?, SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32));
        bind(&netlink, &groups).during("watch the interface").map(|()| netlink)
    }

    pub(crate) fn interface(&self, index: u32) -> io::Result<Interface> {
        self.get_link(index, &[])
    }

    fn get_link(&self, index: u32, selector: &[u8]) -> io::Result<Interface> {
        let mask = attribute(libc::IFLA_EXT_MASK, &SKIP_STATISTICS.to_ne_bytes());
        let request = [&[0; 4], &index.to_ne_bytes(), &[0; 8][..], selector, &mask].concat();
        let body = self.request(libc::RTM_GETLINK, &request)?;
        Interface::parse(&body).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The interface's own counts of the frames that it lost on arrival.
    pub(crate) fn rx_losses(&self, index: u32) -> io::Result<RxLosses> {
        const LINK_64: u16 = 1;
        let request = [0, index, 1 << (LINK_64 - 1)].map(u32::to_ne_bytes).concat();
        let body = self.request(libc::RTM_GETSTATS, &request)?;
        let read = || {
            let counts = find(body.get(request.len()..)?, LINK_64)?;
            let count = |place: usize| field(counts, 8 * place).map(u64::from_ne_bytes);
            Some(RxLosses { dropped: count(6)?, missed: count(15)? })
        };
        read().ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The next change, if one is waiting.
    pub(crate) fn link_change(&self) -> Option<LinkChange> {
        let (kind, body) = match self.notification() {
            Ok(message) => message,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return None,
            Err(_) => return Some(LinkChange::Gap),
        };
        Some(match (kind, Interface::parse(&body)) {
            (libc::RTM_NEWLINK, Some(interface)) => LinkChange::Changed(interface),
            (libc::RTM_DELLINK, Some(interface)) => LinkChange::Deleted(interface.index),
            _ => LinkChange::Other,
        })
    }
}
