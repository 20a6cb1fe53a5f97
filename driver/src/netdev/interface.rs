//! Interfaces as netlink describes them. Unlike sysfs, it is right in every network namespace.

use std::{io, iter};

use rustix::net::AddressFamily;

use super::sys::{During, Plain, Socket};
use crate::error::quotable;
use crate::{Error, ErrorKind, MacAddr, Result};

const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const LONGEST_MESSAGE: usize = 32_768;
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
    hardware_type: u16,
    flags: u32,
}

impl Interface {
    /// Finds an Ethernet interface in the calling thread's namespace.
    pub fn find(name: &str) -> Result<Self> {
        let netlink = Netlink::new()?;
        let kind = if name.len() < libc::IFNAMSIZ { libc::IFLA_IFNAME } else { IFLA_ALT_IFNAME };
        let found = match netlink.ask(0, &attribute(kind, &[name.as_bytes(), &[0]].concat())) {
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
    pub fn is_up(&self) -> bool {
        let both = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
        self.flags & both == both
    }

    /// Whether frames reach it from this host's memory, and not from a wire.
    pub fn is_software(&self) -> bool {
        self.kind.is_some() || self.hardware_type == libc::ARPHRD_LOOPBACK
    }

    /// The number of queues whose folders in sysfs start with `prefix`, if sysfs is that of this
    /// interface's namespace.
    pub fn queues_in_sysfs(&self, prefix: &str) -> Option<usize> {
        let folders = super::entries(format!("/sys/class/net/{}/queues", self.name));
        let count = folders.iter().filter(|name| name.starts_with(prefix)).count();
        (self.is_in_sysfs() && count > 0).then_some(count)
    }

    pub fn numa_node(&self) -> Option<u32> {
        super::attribute(&self.name, "device/numa_node").filter(|_| self.is_in_sysfs())
    }

    fn is_in_sysfs(&self) -> bool {
        super::attribute(&self.name, "ifindex") == Some(self.index)
            && super::attribute(&self.name, "address") == Some(self.mac)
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
            match kind {
                libc::IFLA_IFNAME => interface.name = text(value),
                libc::IFLA_MTU => interface.mtu = u32::from_ne_bytes(field(value, 0)?) as usize,
                libc::IFLA_ADDRESS => interface.mac = MacAddr(field(value, 0).unwrap_or_default()),
                libc::IFLA_LINK => interface.peer = field(value, 0).map(u32::from_ne_bytes),
                libc::IFLA_LINK_NETNSID => peer_is_elsewhere = true,
                libc::IFLA_LINKINFO => {
                    let named = attributes(value).find(|&(kind, _)| kind == libc::IFLA_INFO_KIND);
                    interface.kind = named.map(|(_, name)| text(name));
                }
                _ => {}
            }
        }
        let is_veth = interface.kind.as_deref() == Some("veth");
        interface.peer = interface.peer.filter(|_| is_veth && !peer_is_elsewhere);
        Some(interface)
    }
}

const IFLA_ALT_IFNAME: u16 = 53;

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(field(bytes, 0)?));
        let kind = u16::from_ne_bytes(field(bytes, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    })
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len() as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// What the kernel announced.
pub(super) enum Notice {
    Changed(Interface),
    Deleted(u32),
    /// Some notices were lost or unreadable.
    Gap,
    Other,
}

/// A routing socket.
pub(crate) struct Netlink(pub(super) Socket);

impl Netlink {
    pub fn new() -> Result<Self> {
        Socket::new(AddressFamily::NETLINK).during("open netlink").map(Self)
    }

    /// One that hears of every change to an interface from now on.
    pub(super) fn subscribed() -> Result<Self> {
        let netlink = Self::new()?;
        let mut address = libc::sockaddr_nl::zeroed();
        address.nl_family = libc::AF_NETLINK as u16;
        address.nl_groups = libc::RTMGRP_LINK as u32;
        netlink.0.bind(&address).during("watch the interface")?;
        Ok(netlink)
    }

    pub fn interface(&self, index: u32) -> io::Result<Interface> {
        self.ask(index, &[])
    }

    /// The kernel answers before `send` returns.
    fn ask(&self, index: u32, selector: &[u8]) -> io::Result<Interface> {
        let mask = attribute(libc::IFLA_EXT_MASK, &SKIP_STATISTICS.to_ne_bytes());
        let mut request = [&[0; MESSAGE_HEADER + LINK_HEADER], selector, &mask].concat();
        let len = request.len() as u32;
        request[0..4].copy_from_slice(&len.to_ne_bytes());
        request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
        request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
        request[MESSAGE_HEADER + 4..][..4].copy_from_slice(&index.to_ne_bytes());
        self.0.send(&request)?;
        let (kind, body) = self.message()?;
        match field(&body, 0).map(i32::from_ne_bytes) {
            Some(code) if kind == libc::NLMSG_ERROR as u16 => {
                Err(io::Error::from_raw_os_error(-code))
            }
            _ => Interface::parse(&body).ok_or_else(|| io::ErrorKind::InvalidData.into()),
        }
    }

    fn message(&self) -> io::Result<(u16, Vec<u8>)> {
        let mut room = [0; LONGEST_MESSAGE];
        let len = self.0.receive(&mut room)?;
        let body = room.get(MESSAGE_HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
        Ok((u16::from_ne_bytes([room[4], room[5]]), body.into()))
    }

    /// The next notice, if one is waiting.
    pub(super) fn notice(&self) -> Option<Notice> {
        let (kind, body) = match self.message() {
            Ok(message) => message,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return None,
            Err(_) => return Some(Notice::Gap),
        };
        Some(match (kind, Interface::parse(&body)) {
            (libc::RTM_NEWLINK, Some(interface)) => Notice::Changed(interface),
            (libc::RTM_DELLINK, Some(interface)) => Notice::Deleted(interface.index),
            _ => Notice::Other,
        })
    }
}
