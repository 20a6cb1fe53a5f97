//! The host's interfaces and their settings. They are few, so any change has them all read again.

use std::collections::BTreeMap;
use std::io;

use ringport::MacAddr;
use ringport::forwarding::{Netlink, attribute, field, find, text};

use super::netlink::{family, number};

pub const RTM_NEWNETCONF: u16 = 80;
const RTM_GETNETCONF: u16 = 82;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const NETCONFA_RP_FILTER: u16 = 3;
const NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN: u16 = 6;
/// The index of the settings under `conf/all`.
const ALL: u32 = u32::MAX;
/// Leaves out the counters of each virtual function.
const SKIP_STATISTICS: u32 = 1 << 3;

/// An interface's settings for one family, with those for all interfaces worked in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ip {
    pub forwards: bool,
    /// 1 is strict and 2 loose.
    pub rp_filter: u32,
    pub ignores_routes_without_carrier: bool,
    pub has_address: bool,
    pub has_global_address: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub mac: MacAddr,
    pub mtu: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    pub kind: Option<String>,
    pub master: Option<u32>,
    pub ip: [Ip; 2],
}

impl Interface {
    fn parse(body: &[u8]) -> Option<(u32, Self)> {
        let (flags, attribute) = (number(body.get(8..)?)?, |kind| find(body.get(16..)?, kind));
        let interface = Self {
            name: text(attribute(libc::IFLA_IFNAME)?),
            mac: MacAddr(
                attribute(libc::IFLA_ADDRESS).and_then(|it| field(it, 0)).unwrap_or_default(),
            ),
            mtu: number(attribute(libc::IFLA_MTU)?)?,
            is_up: flags & libc::IFF_UP as u32 != 0,
            has_carrier: flags & (libc::IFF_RUNNING | libc::IFF_LOWER_UP) as u32 != 0,
            kind: attribute(libc::IFLA_LINKINFO)
                .and_then(|it| find(it, libc::IFLA_INFO_KIND))
                .map(text),
            master: attribute(libc::IFLA_MASTER).and_then(number),
            ip: Default::default(),
        };
        Some((number(body.get(4..)?)?, interface))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub interfaces: BTreeMap<u32, Interface>,
    /// The index of each port's interface, while it has one.
    pub ports: Vec<Option<u32>>,
}

impl Host {
    /// `names` has each port's interface. One that was renamed since `before` keeps its port.
    pub fn read(netlink: &Netlink, names: &[Option<String>], before: &Self) -> io::Result<Self> {
        let mut interfaces = BTreeMap::new();
        let request =
            [&[0; 16][..], &attribute(libc::IFLA_EXT_MASK, &SKIP_STATISTICS.to_ne_bytes())];
        netlink.dump_to(libc::RTM_GETLINK, &request.concat(), |it| {
            interfaces.extend(Interface::parse(it.body))
        })?;
        let settings = netlink.dump(RTM_GETNETCONF, &[0; 4])?;
        let setting = |body: &[u8], kind| {
            body.get(4..).and_then(|it| find(it, kind)).and_then(number).unwrap_or(0)
        };
        let of_all = [0, 1].map(|wanted| {
            settings
                .iter()
                .find(|it| family(it) == Some(wanted) && setting(it, NETCONFA_IFINDEX) == ALL)
        });
        for body in &settings {
            let found = family(body).zip(interfaces.get_mut(&setting(body, NETCONFA_IFINDEX)));
            let Some((family, Interface { ip, .. })) = found else { continue };
            let (own, all) = (
                |kind| setting(body, kind),
                |kind| of_all[family].map_or(0, |it| setting(it, kind)),
            );
            let linkdown = NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN;
            ip[family] = Ip {
                // IPv6 has one switch for all interfaces.
                forwards: if family == 0 {
                    own(NETCONFA_FORWARDING)
                } else {
                    all(NETCONFA_FORWARDING)
                } != 0,
                rp_filter: own(NETCONFA_RP_FILTER).max(all(NETCONFA_RP_FILTER)),
                ignores_routes_without_carrier: own(linkdown) != 0
                    || family == 0 && all(linkdown) != 0,
                ..Ip::default()
            };
        }
        netlink.dump_to(libc::RTM_GETADDR, &[0; 8], |message| {
            let owner =
                message.body.get(4..).and_then(number).and_then(|it| interfaces.get_mut(&it));
            if let Some((family, Interface { ip, .. })) = family(message.body).zip(owner) {
                ip[family].has_address = true;
                ip[family].has_global_address |= message.body[3] == libc::RT_SCOPE_UNIVERSE;
            }
        })?;
        let index = |(port, name): (usize, &Option<String>)| {
            let old =
                before.ports.get(port).copied().flatten().filter(|it| interfaces.contains_key(it));
            old.or(interfaces.iter().find(|it| Some(&it.1.name) == name.as_ref()).map(|it| *it.0))
        };
        Ok(Self { ports: names.iter().enumerate().map(index).collect(), interfaces })
    }

    pub fn port_of(&self, interface: u32) -> Option<u8> {
        self.ports.iter().position(|&it| it == Some(interface)).map(|port| port as u8)
    }

    pub fn interface_of(&self, port: usize) -> Option<&Interface> {
        self.interfaces.get(&self.ports.get(port).copied()??)
    }
}
