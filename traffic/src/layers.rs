//! A frame's headers from the outside in, through tags, labels and tunnels.

use std::net::IpAddr;
use std::ops::Range;

use crate::ethernet::{ARP, BRIDGED, IPV4, IPV6, MPLS, OUTER_VLAN, VLAN, array, be16};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const IPV4_IN_IP: u8 = 4;
pub const IPV6_IN_IP: u8 = 41;
pub const GRE: u8 = 47;
pub const ICMPV6: u8 = 58;
pub const VXLAN_PORT: u16 = 4789;
pub const GENEVE_PORT: u16 = 6081;
pub const GTP_PORT: u16 = 2152;
/// GRE's flags for the fields that may follow its first word, in their order.
pub const GRE_CHECKSUM: u8 = 0x80;
pub const GRE_KEY: u8 = 0x20;
pub const GRE_SEQUENCE: u8 = 0x10;
/// The type of a GTP-U message that carries a packet.
pub const GTP_DATA: u8 = 0xff;
const LINUX_VXLAN_PORT: u16 = 8472;
const FRAGMENT_HEADER: u8 = 44;
const MOST_LAYERS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ethernet,
    /// It starts at the priority and id.
    Tag,
    Label,
    Arp,
    Ipv4,
    Ipv6,
    Icmp,
    Icmpv6,
    Tcp,
    Udp,
    Vxlan,
    Geneve,
    Gre,
    Gtp,
}

/// A header whose fixed part lies within its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    pub kind: Kind,
    pub at: usize,
}

pub fn layers(frame: &[u8]) -> impl Iterator<Item = Layer> + Clone {
    let fits = |layer: &Layer| layer.at + layer.kind.fixed_len() <= frame.len();
    let first = Some(Layer { kind: Kind::Ethernet, at: 0 }).filter(fits);
    std::iter::successors(first, move |layer| layer.next(frame).filter(fits)).take(MOST_LAYERS)
}

impl Kind {
    fn fixed_len(self) -> usize {
        match self {
            Self::Tag | Self::Label | Self::Gre | Self::Icmp | Self::Icmpv6 => 4,
            Self::Udp | Self::Vxlan | Self::Geneve | Self::Gtp => 8,
            Self::Ethernet => 14,
            Self::Ipv4 | Self::Tcp => 20,
            Self::Arp => 28,
            Self::Ipv6 => 40,
        }
    }

    pub fn is_ip(self) -> bool {
        matches!(self, Self::Ipv4 | Self::Ipv6)
    }

    pub fn has_ports(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp)
    }

    fn of_ethertype(ethertype: u16) -> Option<Self> {
        Some(match ethertype {
            VLAN | OUTER_VLAN | 0x9100 => Self::Tag,
            MPLS | 0x8848 => Self::Label,
            ARP => Self::Arp,
            IPV4 => Self::Ipv4,
            IPV6 => Self::Ipv6,
            BRIDGED => Self::Ethernet,
            _ => return None,
        })
    }

    fn of_protocol(protocol: u8) -> Option<Self> {
        Some(match protocol {
            1 => Self::Icmp,
            ICMPV6 => Self::Icmpv6,
            TCP => Self::Tcp,
            UDP => Self::Udp,
            IPV4_IN_IP => Self::Ipv4,
            IPV6_IN_IP => Self::Ipv6,
            GRE => Self::Gre,
            _ => return None,
        })
    }

    /// Where nothing says what follows but its own first bits.
    fn of_version(first: u8) -> Option<Self> {
        [(4, Self::Ipv4), (6, Self::Ipv6)].into_iter().find(|it| it.0 == first >> 4).map(|it| it.1)
    }
}

/// What an IP header says of its payload.
pub struct Payload {
    pub protocol: u8,
    /// From the IP header.
    pub at: usize,
    /// A fragment's place in its packet, in bytes.
    pub fragment: Option<usize>,
}

impl Layer {
    fn next(self, frame: &[u8]) -> Option<Self> {
        let bytes = &frame[self.at..];
        let typed = |at: usize| Kind::of_ethertype(be16(bytes, at)?);
        let (kind, len) = match self.kind {
            Kind::Ethernet => (typed(12)?, 14),
            Kind::Tag => (typed(2)?, 4),
            Kind::Label if bytes[2] & 1 == 0 => (Kind::Label, 4),
            // A pseudowire's control word.
            Kind::Label if be16(bytes, 4)? == 0 => (Kind::Ethernet, 8),
            Kind::Label => (Kind::of_version(bytes[4]).unwrap_or(Kind::Ethernet), 4),
            Kind::Ipv4 | Kind::Ipv6 => {
                let payload = self.payload(frame).filter(|it| it.fragment.unwrap_or(0) == 0)?;
                (Kind::of_protocol(payload.protocol)?, payload.at)
            }
            Kind::Udp => match be16(bytes, 2)? {
                VXLAN_PORT | LINUX_VXLAN_PORT => (Kind::Vxlan, 8),
                GENEVE_PORT => (Kind::Geneve, 8),
                GTP_PORT => (Kind::Gtp, 8),
                // VXLAN is often given a port of its own.
                _ if array(bytes, 8)? == [8, 0, 0, 0] && typed(28).is_some() => (Kind::Vxlan, 8),
                _ => return None,
            },
            Kind::Vxlan => (Kind::Ethernet, 8),
            Kind::Geneve => (typed(2)?, 8 + 4 * usize::from(bytes[0] & 0x3f)),
            Kind::Gre => {
                let fields = (bytes[0] & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE)).count_ones();
                (typed(2)?, 4 + 4 * fields as usize)
            }
            Kind::Gtp if bytes[1] == GTP_DATA => {
                let len = gtp_len(bytes)?;
                (Kind::of_version(*bytes.get(len)?)?, len)
            }
            _ => return None,
        };
        Some(Self { kind, at: self.at + len })
    }

    /// Of an IP header, past any extension headers.
    pub fn payload(self, frame: &[u8]) -> Option<Payload> {
        let ip = &frame[self.at..];
        if self.kind == Kind::Ipv4 {
            let (at, place) = (usize::from(ip[0] & 15) * 4, be16(ip, 6)? & 0x3fff);
            let fragment = (place != 0).then_some(usize::from(place & 0x1fff) * 8);
            return (at >= 20).then_some(Payload { protocol: ip[9], at, fragment });
        }
        let mut payload = Payload { protocol: ip[6], at: 40, fragment: None };
        while matches!(payload.protocol, 0 | 43 | FRAGMENT_HEADER | 60) {
            let [next, mut len, high, low] = array(ip, payload.at)?;
            if payload.protocol == FRAGMENT_HEADER {
                (len, payload.fragment) = (0, Some((u16::from_be_bytes([high, low]) & !7).into()));
            }
            (payload.protocol, payload.at) = (next, payload.at + 8 + 8 * usize::from(len));
        }
        Some(payload)
    }

    /// Whether an IP header is neither a fragment's nor followed by an extension header, which can
    /// change what a checksum covers.
    pub fn is_plain(self, frame: &[u8]) -> bool {
        let whole = self.payload(frame).filter(|it| it.fragment.is_none());
        whole.is_some_and(|it| self.kind == Kind::Ipv4 || it.at == 40)
    }

    /// Where an IP header says that its packet ends.
    pub fn end(self, frame: &[u8]) -> usize {
        let (field, header) = if self.kind == Kind::Ipv6 { (4, 40) } else { (2, 0) };
        self.at + header + usize::from(be16(frame, self.at + field).unwrap_or(0))
    }

    /// Where an IP header has its source, and then its destination.
    pub fn addresses(self) -> Range<usize> {
        if self.kind == Kind::Ipv6 { self.at + 8..self.at + 40 } else { self.at + 12..self.at + 20 }
    }

    /// Where an IP header has its source and its destination, or ARP its sender and its target.
    pub fn places_of_ends(self) -> [Range<usize>; 2] {
        let (starts, len) = match self.kind {
            Kind::Arp => ([14, 24], 4),
            Kind::Ipv6 => ([8, 24], 16),
            _ => ([12, 16], 4),
        };
        starts.map(|start| self.at + start..self.at + start + len)
    }

    /// The addresses in those places.
    pub fn ends(self, frame: &[u8]) -> [IpAddr; 2] {
        self.places_of_ends().map(|place| match self.kind {
            Kind::Ipv6 => IpAddr::from(frame[place].as_chunks::<16>().0[0]),
            _ => IpAddr::from(frame[place].as_chunks::<4>().0[0]),
        })
    }

    /// Where a tunnel's header has its network id, key or endpoint id.
    pub fn tunnel_id(self, frame: &[u8]) -> Option<Range<usize>> {
        let (at, flags) = (self.at + 4, frame[self.at]);
        let place = match self.kind {
            Kind::Vxlan | Kind::Geneve => at..at + 3,
            Kind::Gre if flags & GRE_KEY == 0 => return None,
            Kind::Gre if flags & GRE_CHECKSUM != 0 => at + 4..at + 8,
            Kind::Gre | Kind::Gtp => at..at + 4,
            _ => return None,
        };
        (place.end <= frame.len()).then_some(place)
    }
}

/// With any of its three options GTP-U has a third word, which can lead a chain of extensions.
fn gtp_len(header: &[u8]) -> Option<usize> {
    const EXTENSIONS: u8 = 4;
    let mut len = if header[0] & 7 == 0 { 8 } else { 12 };
    while header[0] & EXTENSIONS != 0 && *header.get(len - 1)? != 0 {
        len += 4 * usize::from(*header.get(len).filter(|&&words| words > 0)?);
    }
    Some(len)
}
