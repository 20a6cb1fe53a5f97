//! The changes that the engine itself makes to frames.

use ringport::{Burst, Features, Packet, PortInfo};

use super::reason::Reason;
use crate::error::{Error, Result};
use crate::settings::MacEdit;

pub const ADDRESSES: usize = 12;
pub const TAG: usize = 4;
pub const TAG_ETHERTYPE: [u8; 2] = [0x81, 0x00];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Addresses {
    Keep,
    Swap,
    Replace([u8; ADDRESSES]),
}

/// Who puts back the VLAN tag that the receiving port took out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Retag {
    Nobody,
    Card,
    Software,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit {
    addresses: Addresses,
    retag: Retag,
}

/// The refusal of [`MacEdit::Rewrite`] on a port with no address.
pub fn no_address(spec: &str) -> Error {
    let cause = format!("{spec}: the port has no address to send from");
    Error::config(cause, "add a key such as mac=02:00:5e:10:00:01")
}

impl Edit {
    pub const NONE: Self = Self { addresses: Addresses::Keep, retag: Retag::Nobody };

    /// Puts back stripped tags, and does nothing else.
    pub const RETAG: Self = Self { retag: Retag::Software, ..Self::NONE };

    /// For the packets that leave by `to`, which is port number `port`, if their tags were stripped.
    pub fn new(mac: &MacEdit, to: &PortInfo, port: usize) -> Result<Self> {
        let addresses = match mac {
            MacEdit::Keep => Addresses::Keep,
            MacEdit::Swap => Addresses::Swap,
            MacEdit::Rewrite(hops) => {
                let (hop, own) =
                    (hops[port % hops.len()], to.mac.ok_or_else(|| no_address(&to.spec))?);
                Addresses::Replace(std::array::from_fn(|at| [hop, own][at / 6].0[at % 6]))
            }
        };
        let inserts = to.features.contains(Features::TX_VLAN_INSERT);
        Ok(Self { addresses, retag: if inserts { Retag::Card } else { Retag::Software } })
    }

    /// The same for a receiving port that `strips` tags, or does not.
    pub fn after(self, strips: bool) -> Self {
        Self { retag: if strips { self.retag } else { Retag::Nobody }, ..self }
    }

    #[inline(always)]
    pub fn change_addresses(&self, packets: &mut [Packet]) {
        // A frame too short to hold addresses is left for the sending port to count.
        match self.addresses {
            Addresses::Keep => {}
            Addresses::Swap => ringport::swap_macs(packets),
            Addresses::Replace(new) => {
                let heads = packets.iter_mut().filter_map(|it| it.data_mut().first_chunk_mut());
                heads.for_each(|head| *head = new);
            }
        }
    }

    /// Changes the packets from `first` on. Returns how many it dropped for want of headroom.
    #[inline]
    pub fn apply(&self, burst: &mut Burst, first: usize) -> usize {
        let fresh = burst.get_mut(first..).unwrap_or_default();
        self.change_addresses(fresh);
        match self.retag {
            Retag::Nobody => 0,
            Retag::Card => {
                fresh.iter_mut().for_each(|packet| packet.set_tx_vlan(packet.stripped_vlan()));
                0
            }
            Retag::Software => {
                let before = burst.len();
                burst.retain_from(first, |packet| {
                    packet.stripped_vlan().is_none_or(|tag| {
                        packet.set_stripped_vlan(None);
                        push_tag(packet, tag).is_ok()
                    })
                });
                before - burst.len()
            }
        }
    }
}

/// Gives a packet bytes of its own, if a mirror shares them.
#[inline]
fn own_bytes(packet: &mut Packet) -> Result<(), Reason> {
    if packet.is_shared() { packet.unshare().map_err(|_| Reason::NoBuffer) } else { Ok(()) }
}

#[inline]
pub fn push_tag(packet: &mut Packet, tag: u16) -> Result<(), Reason> {
    own_bytes(packet)?;
    if packet.data().len() < ADDRESSES || packet.prepend(TAG).is_err() {
        return Err(Reason::NoHeadroom);
    }
    let header: &mut [u8; ADDRESSES + TAG] =
        packet.data_mut().first_chunk_mut().ok_or(Reason::NoHeadroom)?;
    header.copy_within(TAG.., 0);
    header[ADDRESSES..][..2].copy_from_slice(&TAG_ETHERTYPE);
    header[ADDRESSES + 2..].copy_from_slice(&tag.to_be_bytes());
    Ok(())
}

/// Removes an outer 802.1Q or 802.1ad tag, if there is one.
#[inline]
pub fn pop_tag(packet: &mut Packet) -> Result<(), Reason> {
    if !matches!(
        packet.data().get(ADDRESSES..ADDRESSES + TAG),
        Some([0x81, 0, ..] | [0x88, 0xa8, ..])
    ) {
        return Ok(());
    }
    own_bytes(packet)?;
    let header: &mut [u8; ADDRESSES + TAG] =
        packet.data_mut().first_chunk_mut().ok_or(Reason::NoBuffer)?;
    header.copy_within(..ADDRESSES, TAG);
    packet.trim_front(TAG).map_err(|_| Reason::NoBuffer)
}

#[cfg(test)]
mod tests {
    use ringport::Pool;

    use super::*;

    fn edited(addresses: Addresses, frames: &[&[u8]], first: usize) -> Vec<Vec<u8>> {
        let pool = Pool::builder(16).build().unwrap();
        let mut burst = Burst::with_capacity(8);
        frames.iter().for_each(|frame| burst.push(pool.alloc_from(frame).unwrap()).unwrap());
        assert_eq!(Edit { addresses, ..Edit::NONE }.apply(&mut burst, first), 0);
        burst.iter().map(Packet::to_vec).collect()
    }

    #[test]
    fn only_fresh_frames_with_whole_addresses_change() {
        let frames: [&[u8]; 3] = [b"ddddddssssssxy", b"d12345s12345xy", b"short"];
        let swapped: [&[u8]; 3] = [b"ddddddssssssxy", b"s12345d12345xy", b"short"];
        let replaced: [&[u8]; 3] = [b"ddddddssssssxy", b"HHHHHHOOOOOOxy", b"short"];
        assert_eq!(edited(Addresses::Swap, &frames, 1), swapped);
        assert_eq!(edited(Addresses::Replace(*b"HHHHHHOOOOOO"), &frames, 1), replaced);
    }

    #[test]
    fn a_tag_goes_after_the_addresses_if_there_is_headroom() {
        for (headroom, expected) in
            [(4, &b"ddddddssssss\x81\0\xa0\x07xy"[..]), (0, b"ddddddssssssxy")]
        {
            let pool = Pool::builder(4).headroom(headroom).build().unwrap();
            let mut packet = pool.alloc_from(b"ddddddssssssxy").unwrap();
            assert_eq!(push_tag(&mut packet, 0xa007).is_ok(), headroom > 0);
            assert_eq!(packet.to_vec(), expected);
        }
    }
}
