//! Sequence-numbered, patterned frames of any length.

use crate::checksum::{sum, transport_field, transport_sum};
use crate::machine;
use crate::random::Random;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The ethertype of frames that are too short for their flow's headers: one kept for experiments.
const SHORT_ETHERTYPE: u16 = 0x88b5;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// The headers of a flow, from which numbered frames are built and checked.
///
/// A frame holds the headers with valid checksums, an 8-byte sequence number, and a pattern that
/// depends on the number and the length. One too short for that is a bare Ethernet frame of type
/// 0x88b5, with the number's low 32 bits in its source MAC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    source_mac: [u8; 6],
    destination_mac: [u8; 6],
    vlan: Option<u16>,
    addresses: Addresses,
    traffic_class: u8,
    ttl: u8,
    protocol: u8,
    ports: (u16, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Addresses {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, Ipv6Addr),
}

impl Default for Flow {
    fn default() -> Self {
        Self::new()
    }
}

impl Flow {
    /// UDP over IPv4, from 198.18.0.1 port 1024 to 198.19.0.1 port 9, for the MAC of port 0.
    pub fn new() -> Self {
        Self {
            source_mac: [0x02, 0x52, 0x50, 0xff, 0x00, 0x00],
            destination_mac: machine::mac(0),
            vlan: None,
            addresses: Addresses::V4(Ipv4Addr::new(198, 18, 0, 1), Ipv4Addr::new(198, 19, 0, 1)),
            traffic_class: 0,
            ttl: 64,
            protocol: UDP,
            ports: (1024, 9),
        }
    }

    /// Sets the source MAC.
    pub fn source_mac(self, source_mac: [u8; 6]) -> Self {
        Self { source_mac, ..self }
    }

    /// Sets the destination MAC.
    pub fn destination_mac(self, destination_mac: [u8; 6]) -> Self {
        Self { destination_mac, ..self }
    }

    /// Adds an 802.1Q tag: priority in the top 3 bits, VLAN id in the low 12.
    pub fn vlan(self, tag: u16) -> Self {
        Self { vlan: Some(tag), ..self }
    }

    /// Uses IPv6, from 2001:2::1 to 2001:2::2.
    pub fn ipv6(self) -> Self {
        let host = |last: u16| Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, last);
        self.addresses(host(1), host(2))
    }

    /// Sets the IP addresses, and with them the IP version.
    ///
    /// # Panics
    /// If their versions differ.
    pub fn addresses(self, source: impl Into<IpAddr>, destination: impl Into<IpAddr>) -> Self {
        let addresses = match (source.into(), destination.into()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => Addresses::V4(source, destination),
            (IpAddr::V6(source), IpAddr::V6(destination)) => Addresses::V6(source, destination),
            _ => panic!("a flow's addresses must be of one IP version"),
        };
        Self { addresses, ..self }
    }

    /// Sets the DSCP, from 0 to 63.
    pub fn dscp(self, dscp: u8) -> Self {
        Self { traffic_class: dscp << 2, ..self }
    }

    /// Sets the TTL or hop limit, which is 64 at first.
    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    /// Uses TCP.
    pub fn tcp(self) -> Self {
        self.protocol(TCP)
    }

    /// Sets the IP protocol. Any but TCP and UDP has no header of its own.
    pub fn protocol(self, protocol: u8) -> Self {
        Self { protocol, ..self }
    }

    /// Sets the TCP or UDP ports.
    pub fn ports(self, source: u16, destination: u16) -> Self {
        Self { ports: (source, destination), ..self }
    }

    /// The length of all headers.
    pub fn header_len(&self) -> usize {
        self.transport_offset()
            + match self.protocol {
                TCP => 20,
                UDP => 8,
                _ => 0,
            }
    }

    /// Builds frame number `sequence`, `length` bytes long.
    ///
    /// # Panics
    /// If `length` is under 14.
    pub fn frame(&self, sequence: u64, length: usize) -> Vec<u8> {
        let mut frame = vec![0; length];
        self.fill(sequence, &mut frame);
        frame
    }

    /// Builds frame number `sequence` in the whole of `frame`.
    ///
    /// # Panics
    /// If `frame` is shorter than 14 bytes.
    pub fn fill(&self, sequence: u64, frame: &mut [u8]) {
        assert!(frame.len() >= 14, "a frame has at least 14 bytes");
        let (length, headers) = (frame.len(), self.header_len());
        frame[..6].copy_from_slice(&self.destination_mac);
        frame[6..12].copy_from_slice(&self.source_mac);
        if length < headers + 8 {
            frame[8..12].copy_from_slice(&(sequence as u32).to_be_bytes());
            put(frame, 12, SHORT_ETHERTYPE);
            return write_pattern(&mut frame[14..], u64::from(sequence as u32), length);
        }
        frame[12..headers].fill(0);
        frame[headers..headers + 8].copy_from_slice(&sequence.to_be_bytes());
        write_pattern(&mut frame[headers + 8..], sequence, length);
        if let Some(tag) = self.vlan {
            put(frame, 12, 0x8100);
            put(frame, 14, tag);
        }
        let (headers, segment) = frame.split_at_mut(self.transport_offset());
        let addresses = self.write_ip(&mut headers[self.ip_offset() - 2..], segment.len());
        self.write_transport(addresses, segment, sequence);
    }

    /// The sequence number that `frame` claims, without checking the rest.
    pub fn sequence(&self, frame: &[u8]) -> Option<u64> {
        match frame.get(self.header_len()..).and_then(<[u8]>::first_chunk) {
            Some(number) => Some(u64::from_be_bytes(*number)),
            None => Some(u32::from_be_bytes(*frame.get(8..14)?.first_chunk()?).into()),
        }
    }

    /// Compares `frame` in full with what this flow builds, and gives its sequence number.
    ///
    /// A bare frame cut to exactly 14 bytes has no pattern left, and passes.
    pub fn check(&self, frame: &[u8]) -> Result<u64, String> {
        let length = frame.len();
        let sequence =
            self.sequence(frame).ok_or_else(|| format!("{length} bytes are not a frame"))?;
        let expected = self.frame(sequence, length);
        match expected.iter().zip(frame).position(|(expected, found)| expected != found) {
            None => Ok(sequence),
            Some(at) => Err(format!(
                "frame {sequence} of {length} bytes has {:#04x} at offset {at}, not {:#04x}",
                frame[at], expected[at]
            )),
        }
    }

    fn ip_offset(&self) -> usize {
        if self.vlan.is_some() { 18 } else { 14 }
    }

    fn transport_offset(&self) -> usize {
        self.ip_offset() + if matches!(self.addresses, Addresses::V4(..)) { 20 } else { 40 }
    }

    /// Writes the ethertype and the IP header, and gives the bytes of both addresses.
    fn write_ip<'a>(&self, from_type: &'a mut [u8], payload: usize) -> &'a [u8] {
        let (ethertype, ip) = from_type.split_at_mut(2);
        match self.addresses {
            Addresses::V4(source, destination) => {
                put(ethertype, 0, 0x0800);
                put(ip, 0, 0x4500 | u16::from(self.traffic_class));
                put(ip, 2, (20 + payload) as u16);
                ip[8..10].copy_from_slice(&[self.ttl, self.protocol]);
                ip[12..16].copy_from_slice(&source.octets());
                ip[16..20].copy_from_slice(&destination.octets());
                put(ip, 10, !sum(ip, 0));
                &ip[12..]
            }
            Addresses::V6(source, destination) => {
                put(ethertype, 0, 0x86dd);
                put(ip, 0, 0x6000 | u16::from(self.traffic_class) << 4);
                put(ip, 4, payload as u16);
                ip[6..8].copy_from_slice(&[self.protocol, self.ttl]);
                ip[8..24].copy_from_slice(&source.octets());
                ip[24..40].copy_from_slice(&destination.octets());
                &ip[8..]
            }
        }
    }

    fn write_transport(&self, addresses: &[u8], segment: &mut [u8], sequence: u64) {
        let field = match self.protocol {
            TCP => {
                segment[4..8].copy_from_slice(&(sequence as u32).to_be_bytes());
                // Five words of header, ACK and PSH, and a full window.
                segment[12..16].copy_from_slice(&[0x50, 0x18, 0xff, 0xff]);
                16
            }
            UDP => {
                put(segment, 4, segment.len() as u16);
                6
            }
            _ => return,
        };
        put(segment, 0, self.ports.0);
        put(segment, 2, self.ports.1);
        put(
            segment,
            field,
            transport_field(self.protocol, transport_sum(addresses, self.protocol, segment)),
        );
    }
}

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

fn write_pattern(bytes: &mut [u8], sequence: u64, length: usize) {
    let mut word = Random::new(sequence ^ (length as u64) << 44).word();
    let (words, tail) = bytes.as_chunks_mut::<8>();
    for chunk in words {
        *chunk = word.to_le_bytes();
        word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    }
    for (byte, value) in tail.iter_mut().zip(word.to_le_bytes()) {
        *byte = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_checks_and_every_changed_byte_is_noticed() {
        for flow in
            [Flow::new(), Flow::new().tcp().vlan(5), Flow::new().ipv6(), Flow::new().protocol(1)]
        {
            for length in 14..200 {
                let frame = flow.frame(length as u64 * 77, length);
                assert_eq!(flow.check(&frame), Ok(length as u64 * 77));
                for at in 0..length {
                    let mut changed = frame.clone();
                    changed[at] ^= 0x10;
                    assert_ne!(flow.check(&changed), Ok(length as u64 * 77), "{length} {at}");
                }
            }
        }
    }
}
