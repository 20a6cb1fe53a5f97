//! Finding the parts of the kernel that routed packets would not pass through.

use std::{fs, io};

use ringport::forwarding::{Netlink, attribute, attributes, field, find, text};

use super::host::Host;
use super::netlink::{family, number};
use super::settings::Bypass;

pub const NFNLGRP_NFTABLES: u32 = 7;
const NFT_MSG_GETCHAIN: u16 = 10 << 8 | 4;
const NFT_MSG_GETRULE: u16 = 10 << 8 | 7;
const NFTA_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_L3MDEV: u16 = 19;
const FRA_PROTOCOL: u16 = 21;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
/// Where `xfrm_userpolicy_info` has its direction. Those above 2 belong to one socket.
const XFRM_DIRECTION: usize = 160;

/// What is in the way, in words. With no kind, it cannot be allowed.
pub type Obstacle = (Option<Bypass>, String);

/// Says that `obstacles` keep a router from running.
pub fn describe(obstacles: &[Obstacle]) -> String {
    let named = obstacles.iter().map(|(kind, what)| match kind {
        Some(kind) => format!("{kind} ({what})"),
        None => what.clone(),
    });
    format!("routing here would bypass {}", Vec::from_iter(named).join(", and "))
}

pub fn in_interfaces(host: &Host) -> Vec<Obstacle> {
    let is_vrf = |index: &u32| {
        host.interfaces.get(index).is_some_and(|it| it.kind.as_deref() == Some("vrf"))
    };
    let vrf = host.interfaces.iter().find(|(index, _)| is_vrf(index));
    let mut found =
        Vec::from_iter(vrf.map(|(_, it)| (Some(Bypass::Vrf), format!("the VRF {}", it.name))));
    for port in (0..host.ports.len()).filter_map(|port| host.interface_of(port)) {
        if let Some(master) =
            port.master.filter(|it| !is_vrf(it)).and_then(|it| host.interfaces.get(&it))
        {
            found.push((None, format!("{}, which {} is a member of", master.name, port.name)));
        }
        // A family that the port has no address of may well be off on purpose.
        let is_wanted = |family: usize| port.ip[family].has_global_address;
        let is_all_off = !port.ip.iter().any(|ip| ip.forwards) && !is_wanted(0) && !is_wanted(1);
        if let Some(family) =
            (0..2).find(|&it| !port.ip[it].forwards && (is_wanted(it) || is_all_off))
        {
            let switch = [format!("ipv4.conf.{}", port.name), "ipv6.conf.all".into()];
            let what = format!("it is turned off: net.{}.forwarding is 0", switch[family]);
            found.push((Some(Bypass::Forwarding), what));
        }
    }
    found
}

pub fn in_policy(netlink: &Netlink) -> io::Result<Vec<Obstacle>> {
    let rules = netlink.dump(libc::RTM_GETRULE, &[0; 12])?;
    let unusual = rules.iter().filter_map(|body| {
        let (family, all) = (family(body)?, body.get(12..)?);
        let selects = attributes(all).any(|(kind, value)| match kind {
            FRA_SUPPRESS_PREFIXLEN => number(value) != Some(u32::MAX),
            _ => ![FRA_PRIORITY, FRA_TABLE, FRA_PROTOCOL].contains(&kind),
        });
        let is_usual =
            matches!(field(body, 1)?, [0, 0, 0, 253..=255, _, _, 1, 0, 0, 0, 0]) && !selects;
        let kind =
            if find(all, FRA_L3MDEV).is_some() { Bypass::Vrf } else { Bypass::PolicyRouting };
        let priority = find(all, FRA_PRIORITY).and_then(number).unwrap_or(0);
        (!is_usual)
            .then(|| (Some(kind), format!("`ip -{} rule` lists rule {priority}", [4, 6][family])))
    });
    Ok(unusual.collect())
}

/// A kernel without the subsystem has nothing in it.
fn dump_if_present(protocol: i32, kind: u16, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let absent = [libc::EPROTONOSUPPORT, libc::EINVAL, libc::EOPNOTSUPP, libc::ENOENT];
    Netlink::open(protocol).and_then(|netlink| netlink.dump(kind, request)).or_else(|error| {
        if error.raw_os_error().is_some_and(|it| absent.contains(&it)) {
            Ok(Vec::new())
        } else {
            Err(error)
        }
    })
}

/// The first chain that forwarded packets would meet, and that has rules or drops by policy.
pub fn in_nftables(host: &Host) -> io::Result<Option<Obstacle>> {
    let dump = |kind, request: &[u8]| dump_if_present(libc::NETLINK_NETFILTER, kind, request);
    let is_port = |name: &[u8]| {
        (0..host.ports.len())
            .any(|it| host.interface_of(it).is_some_and(|it| it.name == text(name)))
    };
    for chain in dump(NFT_MSG_GETCHAIN, &[0; 4])? {
        let part = |kind| find(chain.get(4..)?, kind);
        let big_endian = |value: &[u8]| field(value, 0).map(u32::from_be_bytes);
        let (Some(hook), Some(table), Some(name)) =
            (part(NFTA_CHAIN_HOOK), part(NFTA_TABLE), part(NFTA_CHAIN_NAME))
        else {
            continue;
        };
        let devices =
            find(hook, NFTA_HOOK_DEVS).into_iter().flat_map(attributes).map(|(_, name)| name);
        let is_on_a_port = devices.chain(find(hook, NFTA_HOOK_DEV)).any(is_port);
        let hook = match (chain[0].into(), find(hook, NFTA_HOOK_HOOKNUM).and_then(big_endian)) {
            (
                libc::NFPROTO_INET | libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6,
                Some(number @ (0 | 2 | 4)),
            ) => ["the prerouting", "the forward", "the postrouting"][number as usize / 2],
            _ if is_on_a_port => "a port's",
            _ => continue,
        };
        let request = [
            vec![chain[0], 0, 0, 0],
            attribute(NFTA_TABLE, table),
            attribute(NFTA_RULE_CHAIN, name),
        ];
        let drops = part(NFTA_CHAIN_POLICY).and_then(big_endian) == Some(libc::NF_DROP as u32);
        if drops || !dump(NFT_MSG_GETRULE, &request.concat())?.is_empty() {
            let what = format!(
                "the chain `{}` of the table `{}`, on {hook} hook",
                text(name),
                text(table)
            );
            return Ok(Some((Some(Bypass::Netfilter), what)));
        }
    }
    Ok(None)
}

/// Those that send no notifications.
pub fn in_the_rest() -> io::Result<Vec<Obstacle>> {
    let legacy = ["ip", "ip6"].into_iter().filter_map(|family| {
        let tables =
            fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names")).ok()?;
        Some((
            Some(Bypass::Netfilter),
            format!("{family}tables-legacy has the table `{}`", tables.lines().next()?),
        ))
    });
    let policies = dump_if_present(libc::NETLINK_XFRM, XFRM_MSG_GETPOLICY, &[])?;
    let has_policy =
        policies.iter().any(|policy| matches!(policy.get(XFRM_DIRECTION), Some(0..=2)));
    Ok(legacy
        .chain(has_policy.then(|| (Some(Bypass::Ipsec), "`ip xfrm policy` lists one".into())))
        .collect())
}
