//! Finishes in software what a sender left to a card that was never there.
//!
//! The kernel hands a packet socket frames with their VLAN tag set aside, their checksum half
//! done, or up to 64 KiB of payload under one header. These become the frames that a wire would
//! have carried, so that any port can send them on.

use std::ops::Range;

use crate::{DropReason, Packet, Pool};

/// The size of the virtio-net header, which says what is left to do.
pub(crate) const VNET_HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const GSO_ECN: u8 = 0x80;
const GSO_TCP4: u8 = 1;
const GSO_TCP6: u8 = 4;
const GSO_UDP: u8 = 5;

const TAG: usize = 4;
const ADDRESSES: usize = 12;
/// The largest IP packet or MTU, and its link header.
const LONGEST_FRAME: usize = 65_536 + 64;
const LONGEST_HEADERS: usize = 256;

const TCP: u8 = 6;
const UDP: u8 = 17;
const TCP_CHECKSUM_AT: usize = 16;
const UDP_CHECKSUM_AT: usize = 6;
const SCTP_CHECKSUM_AT: usize = 8;
const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

/// Whether these bytes start with the type of an 802.1Q or 802.1ad tag.
pub(super) fn is_tag(bytes: &[u8]) -> bool {
    matches!(bytes, [0x81, 0x00, ..] | [0x88, 0xa8, ..])
}

/// Whether a frame under this virtio-net header is as a wire would carry it.
#[inline(always)]
pub(super) fn is_finished(header: &[u8]) -> bool {
    matches!(header, [flags, 0, ..] if flags & NEEDS_CHECKSUM == 0)
}

/// Where one unfinished frame waits until it has become packets.
pub(super) struct Workbench {
    bytes: Box<[u8]>,
    /// Empty when nothing waits.
    frame: Range<usize>,
    cut: Option<Cut>,
    /// What the whole pool holds. A longer frame would wait for ever.
    pub longest_packet: usize,
}

impl Workbench {
    pub fn new(pool: &Pool) -> Self {
        let bytes = vec![0; VNET_HEADER + LONGEST_FRAME].into();
        let longest_packet = pool.info().buffers * pool.info().buffer_size;
        Self { bytes, frame: 0..0, cut: None, longest_packet }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.frame.is_empty()
    }

    /// Where to put a virtio-net header and its frame before calling `load`.
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// Takes on the first `len` bytes of the room. `tag` goes back after the addresses.
    pub fn load(&mut self, len: usize, tag: Option<[u8; TAG]>) -> Result<(), DropReason> {
        if len > self.bytes.len() {
            return Err(DropReason::RxTooLong);
        }
        if len < VNET_HEADER + ADDRESSES {
            return Err(DropReason::RxError);
        }
        let word = |at: usize| u16::from_ne_bytes([self.bytes[at], self.bytes[at + 1]]).into();
        let (piece, mut sum_from, sum_at): (usize, usize, usize) = (word(4), word(6), word(8));
        let (needs_sum, gso) = (self.bytes[0] & NEEDS_CHECKSUM != 0, self.bytes[1]);
        let mut start = VNET_HEADER;
        if let Some(tag) = tag {
            (start, sum_from) = (start - TAG, sum_from + TAG);
            self.bytes.copy_within(VNET_HEADER..VNET_HEADER + ADDRESSES, start);
            self.bytes[start + ADDRESSES..][..TAG].copy_from_slice(&tag);
        }
        let frame = &mut self.bytes[start..len];
        self.cut = None;
        if gso != 0 {
            // In a tunnel, the checksum to finish is not that of the outer headers.
            let plain = |cut: &Cut| !needs_sum || cut.transport == sum_from;
            let cut = Cut::plan(frame, gso, piece).filter(plain);
            self.cut = Some(cut.ok_or(DropReason::RxTooLong)?);
        } else if needs_sum {
            let segment = frame.get_mut(sum_from..);
            segment.and_then(|bytes| finish_checksum(bytes, sum_at)).ok_or(DropReason::RxError)?;
        }
        let piece = self.cut.as_ref().map_or(usize::MAX, |cut| cut.payload + cut.piece_size);
        if piece.min(len - start) > self.longest_packet {
            return Err(DropReason::RxTooLong);
        }
        self.frame = start..len;
        Ok(())
    }

    /// The next packet of the frame that waits, unless the pool lacks the buffers.
    pub fn next_packet(&mut self, pool: &Pool) -> Option<Packet> {
        let frame = &self.bytes[self.frame.clone()];
        let packet = match &mut self.cut {
            None => pool.alloc_from(frame)?,
            Some(cut) => {
                let mut headers = [0; LONGEST_HEADERS];
                let (headers, payload) = cut.piece(frame, &mut headers);
                let mut packet = pool.alloc_from(headers)?;
                packet.extend_from_slice(payload).ok()?;
                cut.done += 1;
                packet
            }
        };
        if self.cut.as_ref().is_none_or(|cut| cut.done == cut.pieces) {
            self.frame = 0..0;
        }
        Some(packet)
    }

    /// How many packets are yet to come.
    pub fn waiting(&self) -> usize {
        if self.is_empty() { 0 } else { self.cut.as_ref().map_or(1, |cut| cut.pieces - cut.done) }
    }
}

/// How to cut a TCP or UDP super-frame. The offsets have been checked against it.
struct Cut {
    network: usize,
    transport: usize,
    payload: usize,
    is_ipv4: bool,
    protocol: u8,
    /// TCP flags that only the first piece keeps.
    first_only: u8,
    piece_size: usize,
    pieces: usize,
    done: usize,
}

impl Cut {
    fn plan(frame: &[u8], gso: u8, piece_size: usize) -> Option<Self> {
        let mut type_at = ADDRESSES;
        while is_tag(frame.get(type_at..)?) {
            type_at += TAG;
        }
        let network = type_at + 2;
        let is_ipv4 = match frame.get(type_at..network)? {
            [0x08, 0x00] => true,
            [0x86, 0xdd] => false,
            _ => return None,
        };
        let byte = |at: usize| frame.get(at).copied().map(usize::from);
        let (protocol, transport) = if is_ipv4 {
            let words = Some(byte(network)? & 0xf).filter(|&words| words >= 5)?;
            (*frame.get(network + 9)?, network + 4 * words)
        } else {
            const HOP_BY_HOP: u8 = 0;
            const DESTINATION_OPTIONS: u8 = 60;
            let (mut next, mut at) = (*frame.get(network + 6)?, network + 40);
            while matches!(next, HOP_BY_HOP | DESTINATION_OPTIONS) {
                (next, at) = (*frame.get(at)?, at + 8 + 8 * byte(at + 1)?);
            }
            (next, at)
        };
        let header_words = match (gso & !GSO_ECN, protocol) {
            (GSO_TCP4 | GSO_TCP6, TCP) => Some(byte(transport + 12)? >> 4).filter(|&n| n >= 5)?,
            (GSO_UDP, UDP) => 2,
            _ => return None,
        };
        let payload = transport + 4 * header_words;
        if payload > LONGEST_HEADERS.min(frame.len()) || piece_size == 0 {
            return None;
        }
        let pieces = (frame.len() - payload).div_ceil(piece_size).max(1);
        // With accurate ECN, which the kernel does not flag, CWR is part of a count in every piece.
        let first_only = if gso & GSO_ECN == 0 { 0 } else { CWR };
        Some(Self {
            network,
            transport,
            payload,
            is_ipv4,
            protocol,
            first_only,
            piece_size,
            pieces,
            done: 0,
        })
    }

    /// The headers and the payload of the next piece.
    fn piece<'a>(&self, frame: &'a [u8], room: &'a mut [u8]) -> (&'a [u8], &'a [u8]) {
        let skipped = self.done * self.piece_size;
        let rest = &frame[self.payload + skipped..];
        let payload = &rest[..rest.len().min(self.piece_size)];
        let headers = &mut room[..self.payload];
        headers.copy_from_slice(&frame[..self.payload]);
        let (ip, transport) = headers[self.network..].split_at_mut(self.transport - self.network);
        let transport_len = transport.len() + payload.len();

        let addresses = if self.is_ipv4 {
            put(ip, 2, ip.len() + transport_len);
            put(ip, 4, usize::from(u16::from_be_bytes([ip[4], ip[5]])) + self.done);
            put(ip, 10, 0);
            let checksum = fold(sum(ip));
            ip[10..12].copy_from_slice(&checksum);
            &ip[12..20]
        } else {
            put(ip, 4, ip.len() - 40 + transport_len);
            &ip[8..40]
        };
        let checksum_at = if self.protocol == TCP {
            let sequence = u32::from_be_bytes([4, 5, 6, 7].map(|at| transport[at]));
            transport[4..8].copy_from_slice(&sequence.wrapping_add(skipped as u32).to_be_bytes());
            if self.done > 0 {
                transport[13] &= !self.first_only;
            }
            if self.done + 1 < self.pieces {
                transport[13] &= !FIN_AND_PSH;
            }
            TCP_CHECKSUM_AT
        } else {
            put(transport, 4, transport_len);
            UDP_CHECKSUM_AT
        };
        put(transport, checksum_at, 0);
        let [high, low] = (transport_len as u16).to_be_bytes();
        let pseudo_header = sum(addresses) + sum(&[0, self.protocol, high, low]);
        store_checksum(transport, checksum_at, pseudo_header + sum(transport) + sum(payload));
        (headers, payload)
    }
}

/// Stores the low 16 bits of `value` in network order.
fn put(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
}

/// The Internet checksum is the same in either byte order, so this adds native words.
fn sum(bytes: &[u8]) -> u64 {
    let (words, tail) = bytes.as_chunks::<4>();
    let mut last = [0; 4];
    last[..tail.len()].copy_from_slice(tail);
    let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    words.iter().map(value).sum::<u64>() + value(&last)
}

fn fold(mut sum: u64) -> [u8; 2] {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!sum as u16).to_ne_bytes()
}

fn store_checksum(segment: &mut [u8], at: usize, sum: u64) {
    let checksum = match fold(sum) {
        // In UDP, zero would mean that there is none.
        [0, 0] if at == UDP_CHECKSUM_AT => [0xff; 2],
        checksum => checksum,
    };
    segment[at..at + 2].copy_from_slice(&checksum);
}

/// The field at `at` holds the sum of the pseudo-header, or for SCTP nothing yet.
fn finish_checksum(segment: &mut [u8], at: usize) -> Option<()> {
    if at == SCTP_CHECKSUM_AT {
        segment.get_mut(at..at + 4)?.fill(0);
        let crc = crc32c(segment);
        segment[at..at + 4].copy_from_slice(&crc.to_le_bytes());
    } else {
        segment.get(at..at + 2)?;
        store_checksum(segment, at, sum(segment));
    }
    Some(())
}

fn crc32c(bytes: &[u8]) -> u32 {
    let bit = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit))
}

#[cfg(test)]
mod tests;
