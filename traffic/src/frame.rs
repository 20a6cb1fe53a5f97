//! The bytes of a test frame: headers, room for the signature, and a pattern.

use std::net::IpAddr;

use crate::ethernet::{VLAN_ID, be16, group_mac, put};
use crate::flows::Flows;
use crate::layers::{Kind, Layer, TCP, UDP, layers};
use crate::seal::{seal, set_dscp, set_entropy};
use crate::tunnel::{Envelope, ethertype_of, ip_header};
use crate::values::Field;
use crate::{signature, sizes};

/// The most bytes that may come before the pattern.
pub const LONGEST_HEAD: usize = 256;

/// What follows the signature. Its period is a prime, so a shift by a buffer's length shows.
pub static PATTERN: [u8; sizes::LARGEST + 2 * LONGEST_HEAD] = {
    let mut pattern = [0; _];
    let mut at = 0;
    while at < pattern.len() {
        pattern[at] = (at % 251) as u8 + 1;
        at += 1;
    }
    pattern
};

/// For each length, the sum of that much of the pattern.
static PATTERN_SUMS: [u32; sizes::LARGEST] = {
    let mut sums = [0; sizes::LARGEST];
    let mut at = 0;
    while at + 1 < sums.len() {
        sums[at + 1] = sums[at] + ((PATTERN[at] as u32) << (at % 2 * 8));
        at += 1;
    }
    sums
};

/// From the transport header. TCP's own sequence and acknowledgement numbers hold the counter, so
/// that TCP too fits in 64 bytes.
pub const fn counter_offset(tcp: bool) -> usize {
    if tcp { 4 } else { 8 }
}

/// From the transport header.
pub const fn stamp_offset(tcp: bool) -> usize {
    if tcp { 20 } else { 8 + signature::COUNTER }
}

/// Where the two parts of a frame's signature lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Places {
    pub counter: usize,
    pub stamp: usize,
}

impl Places {
    pub fn after(transport: Layer) -> Self {
        let tcp = transport.kind == Kind::Tcp;
        Self {
            counter: transport.at + counter_offset(tcp),
            stamp: transport.at + stamp_offset(tcp),
        }
    }

    #[inline(always)]
    pub fn sign(self, frame: &mut [u8], counter: u64, time: u32) {
        put(frame, self.counter, counter.to_le_bytes());
        put(frame, self.stamp, time.to_le_bytes());
    }
}

/// A frame up to its pattern, with a signature of zeros.
#[derive(Clone, Debug)]
pub struct Template {
    pub head: Vec<u8>,
    /// The last two are the test packet's own.
    pub layers: Vec<Layer>,
    /// The Ethernet header whose destination follows from an IP destination that is a group.
    pub implied_mac: Option<usize>,
}

impl Template {
    /// `ends` are those of any flow.
    pub fn new(envelope: &Envelope, ends: [IpAddr; 2], tcp: bool) -> Self {
        let mut head = envelope.bytes(ethertype_of(ends[0]));
        head.extend(ip_header(ends, if tcp { TCP } else { UDP }));
        let transport = head.len();
        head.resize(transport + stamp_offset(tcp) + signature::TIME, 0);
        if tcp {
            const FIVE_WORDS_ACK_FULL_WINDOW: [u8; 4] = [0x50, 0x10, 0xff, 0xff];
            put(&mut head, transport + 12, FIVE_WORDS_ACK_FULL_WINDOW);
        }
        head.extend(signature::MAGIC);
        Self { layers: layers(&head).collect(), head, implied_mac: None }
    }

    pub fn network(&self) -> Layer {
        self.layers[self.layers.len() - 2]
    }

    pub fn transport(&self) -> Layer {
        self.layers[self.layers.len() - 1]
    }

    /// Writes the flow of this `index` into a copy of the head.
    pub fn set_flow(&self, head: &mut [u8], flows: &Flows, index: u64) {
        let (flow, network) = (flows.nth(index), self.network());
        let low_bytes = |place: &mut [u8], field: Field| {
            place.copy_from_slice(&flow[field].to_be_bytes()[16 - place.len()..]);
        };
        let addresses = &mut head[network.addresses()];
        let (source, destination) = addresses.split_at_mut(addresses.len() / 2);
        low_bytes(source, Field::Source);
        low_bytes(destination, Field::Destination);
        put(head, self.transport().at, flow.ports().to_be_bytes());
        if flows.varies(Field::Vlan)
            && let Some(tag) = self.layers.iter().rfind(|layer| layer.kind == Kind::Tag)
        {
            let priority = be16(head, tag.at).unwrap_or(0) & !VLAN_ID;
            put(head, tag.at, (priority | flow[Field::Vlan] as u16).to_be_bytes());
        }
        if flows.varies(Field::TunnelId)
            && let Some(id) = self.layers.iter().find_map(|layer| layer.tunnel_id(head))
        {
            low_bytes(&mut head[id], Field::TunnelId);
        }
        if let Some(at) = self.implied_mac
            && let Some(mac) = group_mac(network.ends(head)[1])
        {
            put(head, at, mac.0);
        }
        set_dscp(head, &self.layers, flow[Field::Dscp] as u8);
        set_entropy(head, &self.layers);
    }

    /// Makes `out`, which begins with such a head, the start of a frame of `len` bytes whose
    /// checksums hold for any signature.
    pub fn finish(&self, out: &mut [u8], len: usize) {
        let (head, rest) = out.split_at_mut(self.head.len());
        seal(head, &self.layers, len, PATTERN_SUMS[len - head.len()].into());
        rest.copy_from_slice(&PATTERN[..rest.len()]);
    }
}
