//! Test frames, and what a card should make of them, worked out with none of the driver's code.

use ringport::{MacAddr, RssKey};

use crate::checksum;
use crate::ethernet::{IPV4, IPV6, OUTER_VLAN, VLAN};
use crate::layers::{TCP, UDP};
use crate::rate::SHORTEST_FRAME;

/// Set aside by IEEE 802 for local experiments.
pub const EXPERIMENTAL: u16 = 0x88b5;
/// Set aside by RFC 3692 for experiments.
pub const OTHER: u8 = 253;
pub const ACK: u8 = 0x10;
pub const PUSH: u8 = 0x08;
/// The bytes of payload that make a frame unlike any other.
const SERIAL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    V4,
    V6,
    NotIp,
}

/// All that a frame is made from, but for its MAC addresses and payload. Its IP addresses are from
/// the ranges set aside for benchmarks.
#[derive(Clone, Debug)]
pub struct Shape {
    pub network: Network,
    pub protocol: u8,
    /// Types and values, the outermost first.
    pub tags: Vec<(u16, u16)>,
    /// Chooses the source address and port.
    pub flow: u16,
    pub port: u16,
    /// Exchanges the two ends.
    pub reply: bool,
    pub dscp: u8,
    /// Makes an IPv4 packet a first fragment.
    pub fragment: bool,
    /// Gives an IPv6 packet a destination options header.
    pub extension: bool,
    pub id: u16,
    pub sequence: u32,
    pub tcp_flags: u8,
    pub bad_ip_checksum: bool,
    pub bad_l4_checksum: bool,
}

/// The kinds of traffic that a card tells apart.
pub const KINDS: [(Network, u8); 6] = [
    (Network::V4, UDP),
    (Network::V4, TCP),
    (Network::V6, UDP),
    (Network::V6, TCP),
    (Network::V4, OTHER),
    (Network::V6, OTHER),
];

impl Shape {
    pub fn new((network, protocol): (Network, u8), flow: usize) -> Self {
        Self {
            network,
            protocol,
            tags: Vec::new(),
            flow: flow as u16,
            port: 9,
            reply: false,
            dscp: 0,
            fragment: false,
            extension: false,
            id: 1,
            sequence: 0xffff_f000,
            tcp_flags: ACK,
            bad_ip_checksum: false,
            bad_l4_checksum: false,
        }
    }

    pub fn udp(flow: usize) -> Self {
        Self::new(KINDS[0], flow)
    }

    pub fn not_ip() -> Self {
        Self::new((Network::NotIp, OTHER), 0)
    }

    pub fn tagged(mut self, tag: u16) -> Self {
        self.tags.insert(0, (VLAN, tag));
        self
    }

    pub fn double_tagged(self) -> Self {
        Self { tags: vec![(OUTER_VLAN, 0x00c8), (VLAN, 0x0065)], ..self }
    }

    pub fn has_ports(&self) -> bool {
        self.network != Network::NotIp && self.protocol != OTHER && !self.fragment
    }

    fn in_direction(&self, near: &[u8], far: &[u8]) -> Vec<u8> {
        if self.reply { [far, near].concat() } else { [near, far].concat() }
    }

    pub fn addresses(&self) -> Vec<u8> {
        let [high, low] = self.flow.wrapping_mul(40_503).to_be_bytes();
        let v6 = |host: [u8; 3]| [&[0x20, 1, 0, 2][..], &[0; 9], &host].concat();
        match self.network {
            Network::V4 => self.in_direction(&[198, 18, high, low], &[198, 19, 0, 1]),
            Network::V6 => self.in_direction(&v6([1, high, low]), &v6([2, 0, 1])),
            Network::NotIp => Vec::new(),
        }
    }

    pub fn ports(&self) -> Vec<u8> {
        let source = 0xc000 | self.flow.wrapping_mul(7919);
        self.in_direction(&source.to_be_bytes(), &self.port.to_be_bytes())
    }

    /// The RSS hash: of addresses and ports where there are ports, else of addresses.
    pub fn hash(&self, key: &RssKey) -> Option<u32> {
        let ports = if self.has_ports() { self.ports() } else { Vec::new() };
        (self.network != Network::NotIp).then(|| toeplitz(key, &[self.addresses(), ports].concat()))
    }

    /// A frame of `len` bytes, or as few more as its headers need, that only `serial` gives.
    pub fn sized(&self, macs: [MacAddr; 2], len: usize, serial: u32) -> Vec<u8> {
        let room = len.max(SHORTEST_FRAME).saturating_sub(self.around(macs, &[]).len());
        self.around(macs, &payload(serial, room.max(SERIAL)))
    }

    /// `macs` are the destination and the source.
    pub fn around(&self, macs: [MacAddr; 2], payload: &[u8]) -> Vec<u8> {
        let (ethertype, body) = match self.network {
            Network::V4 => (IPV4, self.ipv4(&self.transport(payload))),
            Network::V6 => (IPV6, self.ipv6(&self.transport(payload))),
            Network::NotIp => (EXPERIMENTAL, payload.to_vec()),
        };
        let words = self.tags.iter().flat_map(|&(kind, value)| [kind, value]).chain([ethertype]);
        let mut frame = [macs[0].0, macs[1].0].concat();
        frame.extend(words.flat_map(u16::to_be_bytes));
        frame.extend(body);
        frame
    }

    fn ipv4(&self, body: &[u8]) -> Vec<u8> {
        let words = [
            0x4500 | u16::from(self.dscp) << 2,
            (20 + body.len()) as u16,
            self.id,
            if self.fragment { 0x2000 } else { 0x4000 },
            0x4000 | u16::from(self.protocol),
            0,
        ];
        let mut header = [words.map(u16::to_be_bytes).concat(), self.addresses()].concat();
        let field = spoiled(checksum::field(checksum::sum(&header)), self.bad_ip_checksum);
        header[10..12].copy_from_slice(&field);
        [&header, body].concat()
    }

    fn ipv6(&self, body: &[u8]) -> Vec<u8> {
        const DESTINATION_OPTIONS: u8 = 60;
        let only_padding = [self.protocol, 0, 1, 4, 0, 0, 0, 0];
        let (next, options) = match self.extension {
            true => (DESTINATION_OPTIONS, &only_padding[..]),
            false => (self.protocol, &[][..]),
        };
        let len = (options.len() + body.len()) as u16;
        let words = [0x6000 | u16::from(self.dscp) << 6, 0, len, u16::from(next) << 8 | 64];
        [&words.map(u16::to_be_bytes).concat(), &self.addresses(), options, body].concat()
    }

    fn transport(&self, payload: &[u8]) -> Vec<u8> {
        let (rest, sum_at) = match self.protocol {
            UDP => ([(8 + payload.len() as u16).to_be_bytes(), [0, 0]].concat(), 6),
            TCP => {
                let after_sequence = [0, 0, 0, 1, 0x50, self.tcp_flags, 0x20, 0, 0, 0, 0, 0];
                ([&self.sequence.to_be_bytes()[..], &after_sequence].concat(), 16)
            }
            _ => return payload.to_vec(),
        };
        let mut segment = [&self.ports(), &rest, payload].concat();
        let pseudo_header =
            checksum::pseudo_header(&self.addresses(), self.protocol, segment.len());
        // In UDP a sum of zero means that there is none.
        let field = match checksum::field(pseudo_header + checksum::sum(&segment)) {
            [0, 0] if self.protocol == UDP => [0xff; 2],
            field => field,
        };
        segment[sum_at..sum_at + 2].copy_from_slice(&spoiled(field, self.bad_l4_checksum));
        segment
    }
}

/// If `bad`, a wrong sum that is neither form of zero.
fn spoiled(field: [u8; 2], bad: bool) -> [u8; 2] {
    match (bad, field) {
        (false, _) => field,
        (true, [0x55, 0x55]) => [0xaa; 2],
        (true, _) => [0x55; 2],
    }
}

/// The serial number, then noise that depends on it.
pub fn payload(serial: u32, len: usize) -> Vec<u8> {
    let next = |word: &u32| Some(word.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(serial), next).flat_map(u32::to_be_bytes).take(len).collect()
}

pub fn toeplitz(key: &RssKey, input: &[u8]) -> u32 {
    let bit = |bytes: &[u8], at: usize| u32::from(bytes[at / 8] >> (7 - at % 8) & 1);
    let window = |from: usize| (from..from + 32).fold(0, |word, at| word << 1 | bit(&key.0, at));
    (0..input.len() * 8).filter(|&at| bit(input, at) == 1).fold(0, |hash, at| hash ^ window(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_gives_the_published_vector() {
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(toeplitz(&RssKey::DEFAULT, &input), 0x51cc_c178);
        assert_eq!(toeplitz(&RssKey::DEFAULT, &input[..8]), 0x323e_8fc2);
    }

    #[test]
    fn the_checksum_gives_the_example_of_rfc_1071() {
        let checksum = |bytes: &[u8]| u16::from_be_bytes(checksum::field(checksum::sum(bytes)));
        assert_eq!(checksum(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]), !0xddf2);
        assert_eq!(checksum(&[0x00, 0x01, 0xf2]), !0xf201);
    }
}
