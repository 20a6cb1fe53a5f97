//! A frame in a line of text.

use std::fmt;
use std::net::SocketAddr;

use ringport::MacAddr;

use crate::ethernet::{VLAN_ID, array, be16};
use crate::layers::{Kind, Layer, layers};

/// Shows a frame's headers from the outside in, such as
/// `vlan 5, UDP 198.18.0.2:1024 > 198.19.0.2:9`.
#[derive(Clone, Copy, Debug)]
pub struct Decoded<'a>(pub &'a [u8]);

impl fmt::Display for Decoded<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, mut separator) = (layers(self.0), "");
        let mut outer = Layer { kind: Kind::Ethernet, at: 0 };
        for (layer, inner) in all.clone().zip(all.skip(1).map(Some).chain([None])) {
            // The header inside says more, and names the addresses.
            let is_shown_inside = match (layer.kind, inner.map(|it| it.kind)) {
                (Kind::Ethernet, inner) => inner.is_some(),
                (kind, Some(Kind::Tcp | Kind::Udp | Kind::Icmp | Kind::Icmpv6)) => kind.is_ip(),
                _ => false,
            };
            if !is_shown_inside {
                f.write_str(std::mem::replace(&mut separator, ", "))?;
                self.show(f, outer, layer, inner.is_none())?;
            }
            outer = layer;
        }
        if separator.is_empty() { f.write_str("too short for Ethernet") } else { Ok(()) }
    }
}

impl Decoded<'_> {
    fn show(
        &self,
        f: &mut fmt::Formatter<'_>,
        outer: Layer,
        layer: Layer,
        is_last: bool,
    ) -> fmt::Result {
        let (frame, bytes) = (self.0, &self.0[layer.at..]);
        let half = |at| be16(bytes, at).unwrap_or(0);
        let word = |at| u32::from_be_bytes(array(bytes, at).unwrap_or_default());
        let mac = |at| MacAddr(array(bytes, at).unwrap_or_default());
        let sockets = || [0, 1].map(|end| SocketAddr::new(outer.ends(frame)[end], half(2 * end)));
        match layer.kind {
            Kind::Ethernet => write!(f, "{} > {} type {:#06x}", mac(6), mac(0), half(12)),
            Kind::Tag if is_last => write!(f, "vlan {} type {:#06x}", half(0) & VLAN_ID, half(2)),
            Kind::Tag => write!(f, "vlan {}", half(0) & VLAN_ID),
            Kind::Label => write!(f, "MPLS {}", word(0) >> 12),
            Kind::Arp => match (half(6), layer.ends(frame)) {
                (1, [sender, target]) => write!(f, "ARP who has {target}, tell {sender}"),
                (2, [sender, _]) => write!(f, "ARP {sender} is at {}", mac(8)),
                (other, _) => write!(f, "ARP operation {other}"),
            },
            Kind::Ipv4 | Kind::Ipv6 => {
                let [from, to] = layer.ends(frame);
                write!(f, "IP {from} > {to}")?;
                let Some(payload) = layer.payload(frame).filter(|_| is_last) else { return Ok(()) };
                write!(f, " protocol {}", payload.protocol)?;
                payload.fragment.map_or(Ok(()), |place| write!(f, " fragment at {place}"))
            }
            Kind::Icmp | Kind::Icmpv6 => {
                let ([from, to], is_v6) = (outer.ends(frame), layer.kind == Kind::Icmpv6);
                write!(f, "ICMP{} {from} > {to} ", if is_v6 { "v6" } else { "" })?;
                match icmp_name(is_v6, bytes[0]) {
                    Some(name) => f.write_str(name),
                    None => write!(f, "type {} code {}", bytes[0], bytes[1]),
                }
            }
            Kind::Udp => write!(f, "UDP {} > {}", sockets()[0], sockets()[1]),
            Kind::Tcp => {
                write!(f, "TCP {} > {} [", sockets()[0], sockets()[1])?;
                let mut flags =
                    "FSRP.UEW".chars().zip(0..).filter(|(_, bit)| bytes[13] >> bit & 1 != 0);
                flags.try_for_each(|(letter, _)| write!(f, "{letter}"))?;
                write!(f, "] seq {} ack {} win {}", word(4), word(8), half(14))
            }
            Kind::Vxlan | Kind::Geneve | Kind::Gre | Kind::Gtp => {
                f.write_str(match layer.kind {
                    Kind::Vxlan => "VXLAN",
                    Kind::Geneve => "Geneve",
                    Kind::Gre => "GRE",
                    _ => "GTP-U",
                })?;
                let Some(id) = layer.tunnel_id(frame) else { return Ok(()) };
                write!(f, " {}", frame[id].iter().fold(0, |id, &byte| id << 8 | u32::from(byte)))
            }
        }
    }
}

fn icmp_name(is_v6: bool, kind: u8) -> Option<&'static str> {
    Some(match (is_v6, kind) {
        (false, 0) | (true, 129) => "echo reply",
        (false, 8) | (true, 128) => "echo request",
        (false, 3) | (true, 1) => "unreachable",
        (false, 11) | (true, 3) => "time exceeded",
        (false, 5) | (true, 137) => "redirect",
        (true, 2) => "packet too big",
        (true, 133) => "router solicitation",
        (true, 134) => "router advertisement",
        (true, 135) => "neighbour solicitation",
        (true, 136) => "neighbour advertisement",
        _ => return None,
    })
}
