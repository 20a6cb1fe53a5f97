//! The router's packet path: the checks of RFC 1812 and RFC 8200, the lookup, and the rewrite.
//!
//! Most packets go through `usual`. The code here takes the others, and can tell every case apart.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringport::{Burst, Features, Packet};

use super::fib::{self, Action, Fib, Refusal, slot_in};
use super::header::{HOP_BY_HOP, IPV4, IPV6, at, bucket, field, half, sums_up};
use super::punt::Cause;
use super::usual::Usual;
use crate::datapath::exit::{Exit, Exits};
use crate::datapath::reason::Reason;
use crate::datapath::tally::Tally;

/// One receive queue's router.
pub struct Router {
    fib: Arc<Fib>,
    port: usize,
    /// Differs between routers, or those in a row would all choose alike.
    pub seed: u64,
    /// Whether the port's verdicts on checksums are for the packets inside tunnels.
    sees_into_tunnels: bool,
}

impl Router {
    /// All routers of one engine need the same `seeds`, or a flow that changes queues changes paths.
    pub fn new(fib: &Arc<Fib>, port: usize, features: Features, seeds: &RandomState) -> Self {
        Self {
            fib: fib.clone(),
            port,
            seed: seeds.hash_one(()),
            sees_into_tunnels: features.contains(Features::RX_TUNNEL),
        }
    }

    /// Empties `burst` into the exits.
    #[inline(never)]
    pub fn route(&self, burst: &mut Burst, exits: &mut Exits, tally: &mut Tally) {
        let mut is_any_closed = false;
        for (exit, port) in exits.by_port.iter_mut().zip(&self.fib.ports) {
            exit.source = port.mac.load(Relaxed).to_le_bytes();
            exit.source[6..].copy_from_slice(&IPV4);
            exit.mtu = port.mtu.load(Relaxed) as usize;
            if !exit.has_sender() {
                is_any_closed |= std::mem::take(&mut exit.mtu) > 0;
            }
        }
        if self.sees_into_tunnels {
            burst.iter_mut().for_each(|packet| packet.set_ip_checksum(None));
        }
        let mut packets = burst.drain();
        let mut now = None;
        let mut take = |mut packet, exits: &mut Exits| match self
            .forward_any(&mut packet, &mut exits.by_port)
        {
            Ok(exit) => exit.push(packet, tally),
            Err(Refusal::Punt(cause)) => exits.punt(packet, cause, &mut now, tally),
            Err(Refusal::Drop(reason)) => tally.discard(packet, reason),
        };
        if is_any_closed {
            return packets.for_each(|packet| take(packet, exits));
        }
        let usual = Usual::new(&self.fib, self.port, self.seed, &exits.by_port);
        if usual.is_direct() {
            let Some((packet, rest)) = usual.forward::<true, _>(packets, &mut exits.by_port) else {
                return;
            };
            take(packet, exits);
            packets = rest;
        }
        while let Some((packet, rest)) = usual.forward::<false, _>(packets, &mut exits.by_port) {
            take(packet, exits);
            packets = rest;
        }
    }

    fn check_ipv4_source(&self, source: &[u8; 4]) -> Result<(), Refusal> {
        let address = Ipv4Addr::from(*source);
        match self.fib.ingress(self.port, 0) {
            _ if source[0] == 0
                || address.is_loopback()
                || address.is_multicast()
                || address.is_broadcast() =>
            {
                Err(Refusal::Drop(Reason::Martian))
            }
            fib::NOT_FORWARDING => Err(Refusal::Punt(Cause::OtherPath)),
            fib::FORWARDING => Ok(()),
            mode => {
                self.fib.check_reverse_path(source, self.port, mode == fib::STRICT_REVERSE_PATH)
            }
        }
    }

    fn check_ipv6_source(&self, source: &[u8; 16]) -> Result<(), Refusal> {
        let address = Ipv6Addr::from(*source);
        if address.is_unspecified() || address.is_loopback() || address.is_multicast() {
            Err(Refusal::Drop(Reason::Martian))
        } else if address.is_unicast_link_local() {
            // The kernel tells the sender that this is beyond its address's scope.
            Err(Refusal::Punt(Cause::NoRoute))
        } else if self.fib.ingress(self.port, 1) == fib::NOT_FORWARDING {
            Err(Refusal::Punt(Cause::OtherPath))
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    pub(super) fn forward_any<'e>(
        &self,
        packet: &mut Packet,
        exits: &'e mut [Exit],
    ) -> Result<&'e mut Exit, Refusal> {
        match packet.data().first_chunk::<{ at::V4_END }>() {
            Some(head) if head[0] & 1 == 0 && head[at::TYPE..][..3] == [0x08, 0, 0x45] => {
                self.ipv4(packet, exits)
            }
            Some(head) if head[0] & 1 == 0 && *field(head, at::TYPE) == IPV6 => {
                self.ipv6(packet, exits)
            }
            _ => Err(judge_unusual(packet)),
        }
    }

    /// The next hop's word and its exit, for a packet that has `length` bytes from its IP header on.
    fn look_up<'e, const N: usize>(
        &self,
        frame: &[u8],
        destination: &[u8; N],
        length: usize,
        exits: &'e mut [Exit],
    ) -> Result<(u64, &'e mut Exit), Refusal> {
        let slot = slot_in(self.fib.routes[usize::from(N == 16)].view(), destination);
        let (slot, word, mtu) =
            self.fib.follow(slot, destination, || bucket::<N>(frame, self.seed));
        let action = Action::of_word(word);
        let Action::Forward { port, mac, is_unused } = action else { return Err(action.refusal()) };
        if is_unused && let Some(stored) = self.fib.slots.get(slot) {
            let used = Action::Forward { port, mac, is_unused: false }.to_word();
            // It fails if the neighbour has just changed, or another worker was first.
            let _ = stored.compare_exchange(word, used, Relaxed, Relaxed);
        }
        match exits.get_mut(usize::from(port)) {
            _ if mtu != 0 && length > mtu.into() => Err(Refusal::Punt(Cause::Mtu)),
            Some(exit) if length <= exit.mtu => Ok((word, exit)),
            Some(exit) if exit.mtu > 0 => Err(Refusal::Punt(Cause::Mtu)),
            // The kernel can still send on the interface of a closed port.
            _ => Err(Refusal::Punt(Cause::OtherPath)),
        }
    }

    fn ipv4<'e>(
        &self,
        packet: &mut Packet,
        exits: &'e mut [Exit],
    ) -> Result<&'e mut Exit, Refusal> {
        let frame = packet.data();
        let head: &[u8; at::V4_END] = field(frame, 0);
        let length = usize::from(half(head, at::V4_LENGTH));
        if !sums_up(field::<20>(head, at::IP)) {
            return Err(Refusal::Drop(Reason::BadChecksum));
        }
        if length.wrapping_sub(20) > frame.len() - at::V4_END {
            check_length(packet, length, 20)?;
        }
        let (word, exit) =
            self.look_up(frame, field::<4>(head, at::V4_DESTINATION), length, exits)?;
        self.check_ipv4_source(field(head, at::V4_SOURCE))?;
        if head[at::V4_TTL] <= 1 {
            return Err(Refusal::Punt(Cause::Ttl));
        }
        let head: &mut [u8; at::V4_END] =
            packet.data_mut().first_chunk_mut().ok_or(Refusal::Drop(Reason::NoBuffer))?;
        head[at::V4_TTL] -= 1;
        // RFC 1624. In a little-endian word the TTL's byte is the low one, and the sum stays below 0xffff.
        let sum = u32::from(u16::from_le_bytes(*field(head, at::V4_CHECKSUM))) + 1;
        let sum = (sum + u32::from(sum >= 0xffff)) as u16;
        head[at::V4_CHECKSUM..][..2].copy_from_slice(&sum.to_le_bytes());
        head[..8].copy_from_slice(&word.to_le_bytes());
        head[6..14].copy_from_slice(&exit.source);
        Ok(exit)
    }

    fn ipv6<'e>(
        &self,
        packet: &mut Packet,
        exits: &'e mut [Exit],
    ) -> Result<&'e mut Exit, Refusal> {
        let frame = packet.data();
        let head = frame.first_chunk::<{ at::V6_END }>().filter(|head| head[at::IP] >> 4 == 6);
        let head = head.ok_or(Refusal::Drop(Reason::BadHeader))?;
        let length = 40 + usize::from(half(head, at::V6_LENGTH));
        if at::IP + length > frame.len() {
            check_length(packet, length, 40)?;
        }
        let (word, exit) =
            self.look_up(frame, field::<16>(head, at::V6_DESTINATION), length, exits)?;
        self.check_ipv6_source(field(head, at::V6_SOURCE))?;
        if head[at::V6_NEXT] == HOP_BY_HOP {
            return Err(Refusal::Punt(Cause::Options));
        }
        if head[at::V6_HOP_LIMIT] <= 1 {
            return Err(Refusal::Punt(Cause::Ttl));
        }
        let head: &mut [u8; at::V6_END] =
            packet.data_mut().first_chunk_mut().ok_or(Refusal::Drop(Reason::NoBuffer))?;
        head[at::V6_HOP_LIMIT] -= 1;
        head[..8].copy_from_slice(&word.to_le_bytes());
        head[6..14].copy_from_slice(&exit.source);
        head[at::TYPE..][..2].copy_from_slice(&IPV6);
        Ok(exit)
    }
}

/// For a packet that says it is longer than its first buffer, or shorter than its header.
#[cold]
#[inline(never)]
fn check_length(packet: &Packet, length: usize, header: usize) -> Result<(), Refusal> {
    match length {
        _ if length < header => Err(Refusal::Drop(Reason::BadHeader)),
        _ if at::IP + length > packet.len() => Err(Refusal::Drop(Reason::Truncated)),
        _ => Ok(()),
    }
}

/// For a frame to a group, one that is not IP, and IPv4 with options or a wrong start.
#[cold]
#[inline(never)]
fn judge_unusual(packet: &Packet) -> Refusal {
    let frame = packet.data();
    let ([first], [version]) = (field(frame, 0), field(frame, at::IP));
    match *field(frame, at::TYPE) {
        _ if first & 1 != 0 => Refusal::Punt(Cause::Copy),
        [0x81, 0x00] | [0x88, 0xa8] | [0x88, 0x47] | [0x88, 0x64] => {
            Refusal::Punt(Cause::OtherPath)
        }
        IPV4 if (0x46..=0x4f).contains(version) => {
            let size = 4 * usize::from(version & 0xf);
            match frame.get(at::IP..at::IP + size).map(sums_up) {
                None => Refusal::Drop(Reason::BadHeader),
                Some(false) => Refusal::Drop(Reason::BadChecksum),
                Some(true) => check_length(packet, half(frame, at::V4_LENGTH).into(), size)
                    .map_or_else(|refusal| refusal, |()| Refusal::Punt(Cause::Options)),
            }
        }
        IPV4 | IPV6 => Refusal::Drop(Reason::BadHeader),
        _ => Refusal::Punt(Cause::Own),
    }
}
