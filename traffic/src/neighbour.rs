//! ARP and IPv6 neighbour discovery, also inside tunnels: asking for gateways, and answering for
//! our own addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, OnceLock};

use ringport::MacAddr;

use crate::checksum;
use crate::ethernet::{self, ARP, IPV6, Tags, VLAN_ID, array, be16, group_mac, put};
use crate::layers::{ICMPV6, Kind, Layer, layers};
use crate::rate::SHORTEST_FRAME;
use crate::seal::{reflect, seal};
use crate::tunnel::Envelope;
use crate::values::Addresses;

const ARP_FOR_IPV4_ON_ETHERNET: [u8; 6] = [0, 1, 8, 0, 6, 4];
const REQUEST: u16 = 1;
const REPLY: u16 = 2;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED_AND_OVERRIDE: u8 = 0x60;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
/// Proves that a message has crossed no router.
const HOP_LIMIT: u8 = 255;
/// The ethertype of frames that only test a link.
const LOOPBACK: u16 = 0x9000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Message {
    Request { target: IpAddr, asker: IpAddr, asker_mac: MacAddr },
    Reply { address: IpAddr, mac: MacAddr },
}

fn read_arp(body: &[u8]) -> Option<Message> {
    let (mac, sender) = (MacAddr(array(body, 8)?), IpAddr::from(array::<4>(body, 14)?));
    let target = IpAddr::from(array::<4>(body, 24)?);
    match be16(body, 6).filter(|_| body.starts_with(&ARP_FOR_IPV4_ON_ETHERNET))? {
        REQUEST => Some(Message::Request { target, asker: sender, asker_mac: mac }),
        REPLY => Some(Message::Reply { address: sender, mac }),
        _ => None,
    }
}

fn read_discovery(ip: &[u8], from: MacAddr) -> Option<Message> {
    let icmp = ip.get(40..40 + usize::from(be16(ip, 4)?))?;
    let sum = || checksum::pseudo_header(&ip[8..40], ICMPV6, icmp.len()) + checksum::sum(icmp);
    if ip[6..8] != [ICMPV6, HOP_LIMIT] || !checksum::is_valid(sum()) {
        return None;
    }
    let (asker, target) = (array::<16>(ip, 8)?.into(), array::<16>(icmp, 8)?.into());
    let option = matches!(array(icmp, 24), Some([SOURCE_MAC_OPTION | TARGET_MAC_OPTION, 1]));
    let mac = array(icmp, 26).filter(|_| option).map_or(from, MacAddr);
    match icmp[0] {
        SOLICITATION => Some(Message::Request { target, asker, asker_mac: mac }),
        ADVERTISEMENT => Some(Message::Reply { address: target, mac }),
        _ => None,
    }
}

/// A message, and where it starts.
fn read(frame: &[u8]) -> Option<(Message, usize)> {
    let (mut link, mut outer) = (0, 0);
    layers(frame).find_map(|Layer { kind, at }| {
        let ip = std::mem::replace(&mut outer, at);
        link = if kind == Kind::Ethernet { at } else { link };
        match kind {
            Kind::Arp => Some((read_arp(&frame[at..])?, at)),
            Kind::Icmpv6 => {
                Some((read_discovery(&frame[ip..], MacAddr(array(frame, link + 6)?))?, ip))
            }
            _ => None,
        }
    })
}

fn arp(operation: u16, sender: (MacAddr, Ipv4Addr), target: (MacAddr, Ipv4Addr)) -> Vec<u8> {
    let ends = [sender, target].map(|(mac, address)| [&mac.0[..], &address.octets()].concat());
    [&ARP_FOR_IPV4_ON_ETHERNET[..], &operation.to_be_bytes(), &ends.concat()].concat()
}

/// With no length or checksum yet.
fn discovery(kind: u8, mac: MacAddr, ends: [Ipv6Addr; 2], target: Ipv6Addr) -> Vec<u8> {
    let (flags, option) = match kind {
        SOLICITATION => (0, SOURCE_MAC_OPTION),
        _ => (SOLICITED_AND_OVERRIDE, TARGET_MAC_OPTION),
    };
    let ip = [0x60, 0, 0, 0, 0, 0, ICMPV6, HOP_LIMIT];
    let (addresses, icmp) =
        (ends.map(|end| end.octets()).concat(), [kind, 0, 0, 0, flags, 0, 0, 0]);
    [&ip[..], &addresses, &icmp, &target.octets(), &[option, 1], &mac.0].concat()
}

fn sealed(mut frame: Vec<u8>) -> Vec<u8> {
    let (layers, len) = (Vec::from_iter(layers(&frame)), frame.len());
    seal(&mut frame, &layers, len, 0);
    frame.resize(len.max(SHORTEST_FRAME), 0);
    frame
}

/// Asks for `gateway` in the name of `asker`: through the envelope's tunnel, if it has one.
pub fn question(mut envelope: Envelope, asker: IpAddr, gateway: IpAddr) -> Option<Vec<u8>> {
    let own = envelope.macs[0];
    let (everyone, ethertype, body) = match (asker, gateway) {
        (IpAddr::V4(asker), IpAddr::V4(gateway)) => {
            (MacAddr::BROADCAST, ARP, arp(REQUEST, (own, asker), (MacAddr([0; 6]), gateway)))
        }
        (IpAddr::V6(asker), IpAddr::V6(gateway)) => {
            let [.., a, b, c] = gateway.octets();
            let group = Ipv6Addr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
            (group_mac(group.into())?, IPV6, discovery(SOLICITATION, own, [asker, group], gateway))
        }
        _ => return None,
    };
    match &mut envelope.tunnel {
        Some(tunnel) => tunnel.inner_mac = everyone,
        None => (envelope.macs[1], envelope.labels) = (everyone, Vec::new()),
    }
    Some(sealed([envelope.bytes(ethertype), body].concat()))
}

/// A frame from a port to itself. A switch learns where the port is, and sends it nowhere.
pub fn announcement(mac: MacAddr, tags: Tags) -> Vec<u8> {
    const NO_SKIP_AND_REPLY: [u8; 4] = [0, 0, 1, 0];
    sealed([ethernet::header([mac; 2], tags, LOOPBACK), NO_SKIP_AND_REPLY.into()].concat())
}

/// A gateway, and the link that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hop {
    pub address: IpAddr,
    pub vlan: Option<u16>,
    pub is_in_tunnel: bool,
}

/// What one port answers for, and what it has heard.
#[derive(Default)]
pub struct Table {
    pub own: Vec<Addresses>,
    /// Those of `own` that are known to be someone else's.
    pub others: Vec<IpAddr>,
    pub gateways: Vec<(Hop, OnceLock<MacAddr>)>,
    /// The tester's ports, which may hear each other.
    pub testers: Vec<MacAddr>,
    /// Addresses of `own` in whose name someone else has asked.
    pub clashes: [OnceLock<IpAddr>; 16],
}

/// One port's part in all this.
#[derive(Clone)]
pub struct Neighbour {
    pub mac: MacAddr,
    pub table: Arc<Table>,
    /// To whichever worker has the port's first send queue. When it is full, askers ask again.
    pub outbox: SyncSender<Vec<u8>>,
}

impl Neighbour {
    /// Acts on a frame, and returns whether it was ARP, neighbour discovery or an announcement.
    pub fn handle(&self, frame: &[u8]) -> bool {
        let Some((message, at)) = read(frame) else {
            let is_ours =
                array(frame, 6).is_some_and(|it| self.table.testers.contains(&MacAddr(it)));
            return is_ours && ethernet::network_layer(frame).is_some_and(|it| it.1 == LOOPBACK);
        };
        let around = layers(frame).take_while(|layer| layer.at < at);
        match message {
            Message::Reply { address, mac } => {
                let is_in_tunnel = around.clone().any(|layer| layer.kind.is_ip());
                let tag =
                    around.take_while(|it| !it.kind.is_ip()).filter(|it| it.kind == Kind::Tag);
                let vlan = tag.last().and_then(|tag| be16(frame, tag.at)).map(|it| it & VLAN_ID);
                // The port may have taken the tag off.
                let is_it =
                    |hop: &Hop| Hop { address, vlan: vlan.or(hop.vlan), is_in_tunnel } == *hop;
                self.table
                    .gateways
                    .iter()
                    .filter(|it| is_it(&it.0))
                    .for_each(|it| _ = it.1.set(mac));
            }
            Message::Request { target, asker, asker_mac } => {
                if self.is_own(asker) && !self.table.testers.contains(&asker_mac) {
                    self.table.clashes.iter().any(|clash| *clash.get_or_init(|| asker) == asker);
                }
                // A host that probes or announces an address of its own is left in peace.
                if self.is_own(target) && target != asker && !asker.is_unspecified() {
                    self.answer(&frame[..at], &Vec::from_iter(around), target, (asker_mac, asker));
                }
            }
        }
        true
    }

    fn is_own(&self, address: IpAddr) -> bool {
        let Table { own, others, clashes, .. } = &*self.table;
        own.iter().any(|range| range.contains(address))
            && !others
                .iter()
                .chain(clashes.iter().filter_map(OnceLock::get))
                .any(|&it| it == address)
    }

    /// With the same headers `around` it as the question had.
    fn answer(&self, head: &[u8], around: &[Layer], target: IpAddr, asker: (MacAddr, IpAddr)) {
        let body = match (target, asker.1) {
            (IpAddr::V4(target), IpAddr::V4(ip)) => arp(REPLY, (self.mac, target), (asker.0, ip)),
            (IpAddr::V6(target), IpAddr::V6(ip)) => {
                discovery(ADVERTISEMENT, self.mac, [target, ip], target)
            }
            _ => return,
        };
        let mut frame = [head, &body].concat();
        reflect(&mut frame, around, self.mac);
        if let Some(link) = around.iter().rfind(|layer| layer.kind == Kind::Ethernet) {
            put(&mut frame, link.at, asker.0.0);
        }
        let _ = self.outbox.try_send(sealed(frame));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, sync_channel};

    use super::*;
    use crate::headers::Macs;
    use crate::stream::Stream;
    use crate::tunnel::{Tunnel, TunnelKind};

    fn host(number: u8, own: &str, gateway: Option<Hop>) -> (Neighbour, Receiver<Vec<u8>>) {
        let (outbox, frames) = sync_channel(8);
        let gateways = gateway.into_iter().map(|hop| (hop, OnceLock::new())).collect();
        let table = Table { own: vec![own.parse().unwrap()], gateways, ..Table::default() };
        (Neighbour { mac: MacAddr([2, 0, 0, 0, 0, number]), table: table.into(), outbox }, frames)
    }

    #[test]
    fn only_the_owner_answers_and_on_the_same_vlan_and_in_the_same_tunnel() {
        let families = [
            ("198.18.0.2", "198.18.0.9", "198.18.0.8/30", "198.18.0.0/29"),
            ("2001:2::2", "2001:2::9", "2001:2::8/126", "2001:2::/125"),
        ];
        let tagged = Stream::new().vlan(7, 1);
        let tunnelled = tagged.clone().tunnel(Tunnel::new(TunnelKind::Geneve));
        for (own, gateway, with, without) in families {
            for (stream, is_in_tunnel) in [(&tagged, false), (&tunnelled, true)] {
                let (own, address) = (own.parse().unwrap(), gateway.parse().unwrap());
                let (asker, _) = host(1, "::1", Some(Hop { address, vlan: Some(7), is_in_tunnel }));
                let (elsewhere, _) =
                    host(4, "::1", Some(Hop { address, vlan: Some(8), is_in_tunnel }));
                let ((owner, answers), (other, silence)) =
                    (host(2, with, None), host(3, without, None));
                let question =
                    question(stream.headers.envelope(Macs::USUAL, None), own, address).unwrap();
                assert!(other.handle(&question) && silence.try_recv().is_err());
                assert_eq!(other.table.clashes[0].get(), Some(&own));
                assert!((0..42).all(|len| !owner.handle(&question[..len])));
                assert!(owner.handle(&question));
                let answer = answers.try_recv().unwrap();
                assert!(asker.handle(&answer) && elsewhere.handle(&answer));
                assert_eq!(asker.table.gateways[0].1.get(), Some(&owner.mac));
                assert_eq!(elsewhere.table.gateways[0].1.get(), None);
            }
        }
    }
}
