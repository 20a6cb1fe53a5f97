//! What can lie around a test packet: tags, labels and a tunnel.

use std::net::IpAddr;

use ringport::MacAddr;

use crate::ethernet::{self, BRIDGED, IPV4, IPV6, MPLS, Tags};
use crate::layers::{
    GENEVE_PORT, GRE, GRE_KEY, GTP_DATA, GTP_PORT, IPV4_IN_IP, IPV6_IN_IP, UDP, VXLAN_PORT,
};
use crate::seal::{DONT_FRAGMENT, HOP_LIMIT};
use crate::values::test_host;

/// The protocol of a [`Tunnel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TunnelKind {
    /// Frames in UDP to port 4789.
    Vxlan,
    /// Frames in UDP to port 6081.
    Geneve,
    /// IP packets in GRE, with a key if the tunnel has an id.
    Gre,
    /// IP packets in UDP to port 2152.
    GtpU,
    /// IP packets directly in IP.
    IpInIp,
}

impl TunnelKind {
    pub(crate) fn carries_frames(self) -> bool {
        matches!(self, Self::Vxlan | Self::Geneve)
    }

    /// `None` if it has no id.
    pub(crate) fn largest_id(self) -> Option<u32> {
        match self {
            Self::Vxlan | Self::Geneve => Some(0xff_ffff),
            Self::Gre | Self::GtpU => Some(u32::MAX),
            Self::IpInIp => None,
        }
    }
}

/// A tunnel around a [`Stream`](crate::Stream)'s packets. Its id is
/// [`Field::TunnelId`](crate::Field::TunnelId).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Tunnel {
    pub(crate) kind: TunnelKind,
    pub(crate) source: Option<IpAddr>,
    pub(crate) destination: Option<IpAddr>,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) destination_mac: Option<MacAddr>,
}

impl Tunnel {
    /// By default from 198.18.0.2 to the stream's gateway, or without one to 198.19.0.2.
    pub fn new(kind: TunnelKind) -> Self {
        Self { kind, source: None, destination: None, gateway: None, destination_mac: None }
    }

    /// The outer source address, for which the sending port answers.
    pub fn source(self, source: IpAddr) -> Self {
        Self { source: Some(source), ..self }
    }

    /// The outer destination address.
    pub fn destination(self, destination: IpAddr) -> Self {
        Self { destination: Some(destination), ..self }
    }

    /// Sends the inner frames to this router, which is asked for through the tunnel.
    pub fn inner_gateway(self, gateway: IpAddr) -> Self {
        Self { gateway: Some(gateway), destination_mac: None, ..self }
    }

    /// Sends the inner frames to this address, rather than the measuring port's.
    pub fn inner_destination_mac(self, mac: MacAddr) -> Self {
        Self { destination_mac: Some(mac), gateway: None, ..self }
    }

    /// The outer source and destination, in a stream with this `gateway`.
    pub(crate) fn ends(&self, gateway: Option<IpAddr>) -> [IpAddr; 2] {
        let destination = self.destination.or(gateway);
        let ipv6 = self.source.or(destination).is_some_and(|it| it.is_ipv6());
        [self.source.unwrap_or(test_host(0, ipv6)), destination.unwrap_or(test_host(1, ipv6))]
    }
}

/// The headers before a test packet's own IP header.
#[derive(Clone, Debug)]
pub struct Envelope {
    /// The source, and then the destination.
    pub macs: [MacAddr; 2],
    pub tags: Tags,
    /// From the top of the stack.
    pub labels: Vec<u32>,
    pub tunnel: Option<Outer>,
}

#[derive(Clone, Debug)]
pub struct Outer {
    pub kind: TunnelKind,
    pub ends: [IpAddr; 2],
    pub id: Option<u32>,
    pub inner_mac: MacAddr,
}

pub fn ethertype_of(address: IpAddr) -> u16 {
    if address.is_ipv6() { IPV6 } else { IPV4 }
}

/// With no length or checksum yet.
pub fn ip_header(ends: [IpAddr; 2], protocol: u8) -> Vec<u8> {
    let start: &[u8] = match ends[0] {
        IpAddr::V4(_) => &[0x45, 0, 0, 0, 0, 0, DONT_FRAGMENT, 0, HOP_LIMIT, protocol, 0, 0],
        IpAddr::V6(_) => &[0x60, 0, 0, 0, 0, 0, protocol, HOP_LIMIT],
    };
    let [source, destination] = ends.map(|end| match end {
        IpAddr::V4(end) => end.octets().to_vec(),
        IpAddr::V6(end) => end.octets().to_vec(),
    });
    [start, &source, &destination].concat()
}

impl Envelope {
    /// For a payload of this `ethertype`, and yet to be sealed.
    pub fn bytes(&self, ethertype: u16) -> Vec<u8> {
        let carried = self.tunnel.as_ref().map_or(ethertype, |it| ethertype_of(it.ends[0]));
        let first = if self.labels.is_empty() { carried } else { MPLS };
        let mut bytes = ethernet::header(self.macs, self.tags, first);
        for (number, label) in (1..).zip(&self.labels) {
            let bottom = u32::from(number == self.labels.len());
            bytes.extend((label << 12 | bottom << 8 | u32::from(HOP_LIMIT)).to_be_bytes());
        }
        bytes.extend(self.tunnel.iter().flat_map(|it| it.bytes(self.macs[0], ethertype)));
        bytes
    }
}

impl Outer {
    fn bytes(&self, source: MacAddr, ethertype: u16) -> Vec<u8> {
        let udp = |port: u16, words: [u32; 2]| {
            (UDP, [0xc000 << 16 | u32::from(port), 0, words[0], words[1]].to_vec())
        };
        let id = self.id.unwrap_or(1);
        let (protocol, words) = match self.kind {
            TunnelKind::Vxlan => udp(VXLAN_PORT, [8 << 24, id << 8]),
            TunnelKind::Geneve => udp(GENEVE_PORT, [BRIDGED.into(), id << 8]),
            TunnelKind::GtpU => udp(GTP_PORT, [u32::from_be_bytes([0x30, GTP_DATA, 0, 0]), id]),
            TunnelKind::Gre => {
                let flags = self.id.map_or(0, |_| u32::from(GRE_KEY) << 24);
                (GRE, [flags | u32::from(ethertype)].into_iter().chain(self.id).collect())
            }
            TunnelKind::IpInIp => (if ethertype == IPV6 { IPV6_IN_IP } else { IPV4_IN_IP }, vec![]),
        };
        let mut bytes = ip_header(self.ends, protocol);
        bytes.extend(words.into_iter().flat_map(u32::to_be_bytes));
        if self.kind.carries_frames() {
            bytes.extend(ethernet::header([source, self.inner_mac], [None; 2], ethertype));
        }
        bytes
    }
}
