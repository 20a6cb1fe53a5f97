//! The router's loop for the usual packets. It has no call in it, and changes nothing in a packet
//! that it is not sure of.
//!
//! With `DIRECT` it takes only routes to one gateway, and so keeps all that it needs in registers.
//! Without, it also takes equal-cost paths and connected networks, and filters by the reverse path.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use ringport::Packet;

use super::fib::{self, Fib, SLOTS, slot_in};
use super::header::{IPV6, at, bucket, field, half, sums_up};
use super::ranges::Ranges;
use super::seldom;
use super::trie::View;
use crate::datapath::exit::Exit;

/// An IPv4 frame's bytes as far as the end of its ports.
const V4_HEAD: usize = at::V4_END + 4;
const LOOPBACK: u8 = 127;

/// What one burst needs at hand.
#[derive(Clone, Copy)]
pub struct Usual<'a> {
    fib: &'a Fib,
    seed: u64,
    routes: [View<'a>; 2],
    slots: &'a [AtomicU64; SLOTS + 1],
    /// By how much a frame that every port can send may be longer than `V4_HEAD`.
    most_beyond: u16,
    /// By family.
    ranges: [Ranges; 2],
    /// A bit for each port that the way back to an IPv4 source may take, or 0 if none is needed.
    reverse_ports: u64,
}

impl<'a> Usual<'a> {
    /// For packets that came by `port`.
    #[inline]
    pub fn new(fib: &'a Fib, port: usize, seed: u64, exits: &[Exit]) -> Self {
        let ingress = [0, 1].map(|family| fib.ingress(port, family));
        let ranges = |family: usize, usual| {
            if ingress[family] == fib::NOT_FORWARDING { Ranges::NONE } else { usual }
        };
        let mtus = exits.iter().map(|exit| exit.mtu).filter(|&mtu| mtu > 0);
        Self {
            fib,
            seed,
            routes: fib.routes.each_ref().map(|trie| trie.view()),
            slots: &fib.slots,
            most_beyond: mtus.min().unwrap_or(0).saturating_sub(V4_HEAD - at::IP).min(60_000)
                as u16,
            ranges: [ranges(0, Ranges::IPV4), ranges(1, Ranges::IPV6)],
            reverse_ports: match ingress[0] {
                fib::STRICT_REVERSE_PATH => 1 << port,
                fib::LOOSE_REVERSE_PATH => u64::MAX,
                _ => 0,
            },
        }
    }

    /// Whether the port's settings allow `DIRECT`.
    pub fn is_direct(&self) -> bool {
        self.reverse_ports == 0
    }

    /// Goes on until a packet is not the usual, and gives that one.
    #[inline(never)]
    pub fn forward<const DIRECT: bool, I: Iterator<Item = Packet>>(
        self,
        mut packets: I,
        exits: &mut [Exit],
    ) -> Option<(Packet, I)> {
        loop {
            let mut packet = packets.next()?;
            let Some(exit) = self.rewrite::<DIRECT>(&mut packet, exits) else {
                seldom();
                return Some((packet, packets));
            };
            // It was found to have room.
            std::mem::forget(exit.burst.push(packet));
        }
    }

    #[inline(always)]
    fn rewrite<'e, const DIRECT: bool>(
        &self,
        packet: &mut Packet,
        exits: &'e mut [Exit],
    ) -> Option<&'e mut Exit> {
        let is_checked = packet.has_good_ip_checksum();
        let frame = packet.unshared_data()?;
        let beyond = frame.len().wrapping_sub(V4_HEAD);
        if beyond > self.most_beyond.into() || frame[0] & 1 != 0 {
            return None;
        }
        if !is_checked {
            seldom();
            (*field(frame, at::TYPE) == IPV6 || sums_up(field::<20>(frame, at::IP)))
                .then_some(())?;
        }
        if self.ranges[0].hold(frame) {
            return self.ipv4::<DIRECT>(frame.first_chunk_mut()?, beyond, exits);
        }
        seldom();
        if self.ranges[1].hold(frame) { self.ipv6::<DIRECT>(frame, exits) } else { None }
    }

    /// The frame has `beyond` more bytes than its `head`.
    #[inline(always)]
    fn ipv4<'e, const DIRECT: bool>(
        &self,
        head: &mut [u8; V4_HEAD],
        beyond: usize,
        exits: &'e mut [Exit],
    ) -> Option<&'e mut Exit> {
        if !DIRECT && self.reverse_ports != 0 {
            let back = slot_in(self.routes[0], field::<4>(head, at::V4_SOURCE));
            let ports = self.fib.ports_of_slots[back].load(Relaxed);
            (ports & self.reverse_ports != 0).then_some(())?;
        }
        if half(head, at::V4_LENGTH).wrapping_sub((V4_HEAD - at::IP) as u16) > beyond as u16
            || head[at::V4_SOURCE] == LOOPBACK
            || u16::from_le_bytes(*field(head, at::V4_CHECKSUM)) >= 0xfffe
        {
            return None;
        }
        let exit = self.readdress::<DIRECT, 4>(head, V4_HEAD + beyond, exits)?;
        // The TTL is the lowest byte, and the checksum the upper half, which was found not to wrap.
        let ttl_and_checksum = u32::from_le_bytes(*field(head, at::V4_TTL));
        head[at::V4_TTL..][..4]
            .copy_from_slice(&ttl_and_checksum.wrapping_add(0xffff).to_le_bytes());
        Some(exit)
    }

    #[inline(always)]
    fn ipv6<'e, const DIRECT: bool>(
        &self,
        frame: &mut [u8],
        exits: &'e mut [Exit],
    ) -> Option<&'e mut Exit> {
        let beyond = frame.len().checked_sub(at::V6_END)? as u16;
        if half(frame, at::V6_LENGTH) > beyond {
            return None;
        }
        let exit = self.readdress::<DIRECT, 16>(frame, frame.len(), exits)?;
        frame[at::TYPE..][..2].copy_from_slice(&IPV6);
        frame[at::V6_HOP_LIMIT] -= 1;
        Some(exit)
    }

    /// Gives a frame the addresses for a next hop in use whose exit has room, and returns that.
    #[inline(always)]
    fn readdress<'e, const DIRECT: bool, const N: usize>(
        &self,
        frame: &mut [u8],
        length: usize,
        exits: &'e mut [Exit],
    ) -> Option<&'e mut Exit> {
        let destination =
            field::<N>(frame, if N == 4 { at::V4_DESTINATION } else { at::V6_DESTINATION });
        let slot = slot_in(self.routes[usize::from(N == 16)], destination);
        let mut word = self.slots[slot].load(Acquire);
        if !DIRECT && word >> 48 >= exits.len() as u64 {
            let mtu;
            (_, word, mtu) = self.fib.follow_word(
                (slot, word),
                destination,
                #[inline(always)]
                || bucket::<N>(frame, self.seed),
            );
            (mtu == 0 || length - at::IP <= mtu.into()).then_some(())?;
        }
        let exit = exits.get_mut((word >> 48) as usize).filter(|exit| exit.burst.room() > 0)?;
        frame[..8].copy_from_slice(&word.to_le_bytes());
        frame[6..14].copy_from_slice(&exit.source);
        Some(exit)
    }
}
