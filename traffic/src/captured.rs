//! Test packets that are taken from a capture file.

use std::net::IpAddr;
use std::sync::Arc;
use std::{fmt, thread};

use ringport::{HugePages, Pool, PortBuilder};

use crate::error::{Error, Result};
use crate::ethernet::put;
use crate::frame::Places;
use crate::layers::{Kind, Layer, layers};
use crate::rate::SHORTEST_FRAME;
use crate::replay::source::{Next, Source};
use crate::seal::{seal, set_entropy};
use crate::signature::{COUNTER, STAMP, TIME, TRAILER, TRAILER_MAGIC, trailer_at};
use crate::sizes;
use crate::tunnel::{Envelope, ethertype_of};

const MOST_PACKETS: usize = 65_536;
const MOST_BYTES: usize = 16 << 20;
/// Leaves room for any headers around it.
const LONGEST_PACKET: usize = sizes::LARGEST - crate::frame::LONGEST_HEAD;

#[derive(PartialEq, Eq)]
struct IpPacket {
    bytes: Vec<u8>,
    ends: [IpAddr; 2],
    /// How many headers it has.
    depth: usize,
}

/// The TCP and UDP packets of a capture, for a [`Stream`](crate::Stream) to send in turn.
///
/// The signature replaces the last 14 bytes of each payload, which grows to that if it is shorter.
#[derive(Clone, PartialEq, Eq)]
pub struct Frames {
    packets: Arc<[IpPacket]>,
    left_out: u64,
}

impl fmt::Debug for Frames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frames").field("packets", &self.packets.len()).finish_non_exhaustive()
    }
}

impl Frames {
    /// Reads all of a port such as `pcap:in=a.pcap`: up to 65,536 packets and 16 MiB.
    pub fn read(file: PortBuilder) -> Result<Self> {
        let pool = Pool::builder(512).huge_pages(HugePages::Off).build()?;
        let mut source = Source::open(file, &pool)?;
        let (mut packets, mut bytes, mut left_out) = (Vec::new(), 0, 0);
        loop {
            match source.next()? {
                Next::Packet(frame, _) => match IpPacket::in_frame(&frame.to_vec()) {
                    Some(packet) => {
                        bytes += packet.bytes.len();
                        packets.push(packet);
                    }
                    None => left_out += 1,
                },
                Next::Later => thread::yield_now(),
                Next::EndOfLoop => break,
            }
            if packets.len() > MOST_PACKETS || bytes > MOST_BYTES {
                let cause = "a stream's capture may have 65,536 packets and 16 MiB";
                return Err(Error::config(cause, "shorten it with editcap, or replay it"));
            }
        }
        if packets.is_empty() {
            let cause = "the capture has no whole TCP or UDP packet to carry a signature";
            return Err(Error::config(cause, "replay it instead"));
        }
        let left_out = left_out + source.skipped().values().sum::<u64>();
        Ok(Self { packets: packets.into(), left_out })
    }

    /// The records that were not whole TCP or UDP packets.
    pub fn left_out(&self) -> u64 {
        self.left_out
    }

    /// Each packet's source and destination.
    pub(crate) fn ends(&self) -> impl Iterator<Item = [IpAddr; 2]> {
        self.packets.iter().map(|packet| packet.ends)
    }

    /// `envelope` is given each packet's destination.
    pub(crate) fn wrapped(&self, envelope: impl Fn(IpAddr) -> Envelope) -> Vec<Signed> {
        let wrap = |packet: &IpPacket| {
            let mut bytes = envelope(packet.ends[1]).bytes(ethertype_of(packet.ends[0]));
            let start = bytes.len();
            bytes.extend(&packet.bytes);
            let mut layers = Vec::from_iter(layers(&bytes));
            let outer = layers.partition_point(|layer| layer.at < start);
            layers.truncate(outer + packet.depth);
            if layers.len() >= outer + 2 && layers[outer + 1].kind.has_ports() {
                set_entropy(&mut bytes, &layers[..outer + 2]);
            }
            Signed::new(bytes, &layers)
        };
        self.packets.iter().map(wrap).collect()
    }
}

impl IpPacket {
    fn in_frame(frame: &[u8]) -> Option<Self> {
        let all = Vec::from_iter(layers(frame).skip_while(|layer| !layer.kind.is_ip()));
        let [.., inner, transport] = all[..] else { return None };
        let header = match transport.kind {
            Kind::Tcp => usize::from(frame[transport.at + 12] >> 4).max(5) * 4,
            Kind::Udp => 8,
            _ => return None,
        };
        let (start, payload, end) = (all[0].at, transport.at + header, inner.end(frame));
        let are_plain = all.iter().filter(|layer| layer.kind.is_ip()).all(|ip| ip.is_plain(frame));
        if !are_plain || end < payload || end - start > LONGEST_PACKET || all.len() > 8 {
            return None;
        }
        let mut bytes = frame.get(start..end)?.to_vec();
        bytes.resize(end.max(payload + TRAILER) - start, 0);
        Some(Self { bytes, ends: all[0].ends(frame), depth: all.len() })
    }
}

/// A whole frame with a signature of zeros.
pub struct Signed {
    pub bytes: Vec<u8>,
    pub places: Places,
}

impl Signed {
    /// `bytes` end with the packet, whose payload has room for the signature.
    pub fn new(mut bytes: Vec<u8>, layers: &[Layer]) -> Self {
        let len = bytes.len();
        let counter = trailer_at(len).unwrap_or(0);
        bytes[counter..][..TRAILER].fill(0);
        put(&mut bytes, counter + COUNTER + TIME, TRAILER_MAGIC);
        seal(&mut bytes, layers, len, 0);
        bytes.resize(len.max(SHORTEST_FRAME), 0);
        Self { bytes, places: Places { counter, stamp: counter + TRAILER - STAMP } }
    }
}
