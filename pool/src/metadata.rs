//! What a port learned about a packet.

use crate::Packet;
use crate::record::request::OF_SEGMENT;
use crate::record::{Frame, Record, status};

/// A port's verdict on a checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// The checksum is right.
    Good,
    /// The checksum is wrong.
    Bad,
}

/// Receive metadata. Each is `None` unless the port has that feature in force.
impl Packet {
    #[inline]
    fn has_status(&self, any_of: u16) -> bool {
        self.record().frame.status & any_of != 0
    }

    #[inline]
    fn verdict(&self, applies: bool, ok: u16) -> Option<Checksum> {
        let verdict = if self.has_status(ok) { Checksum::Good } else { Checksum::Bad };
        (applies && self.has_status(status::CHECKED)).then_some(verdict)
    }

    /// The RSS hash of an IP frame.
    #[inline]
    pub fn hash(&self) -> Option<u32> {
        let hashed =
            self.has_status(status::HASHED) && self.has_status(status::IPV4 | status::IPV6);
        (hashed || self.has_status(status::OWN_HASH)).then_some(self.record().frame.hash)
    }

    /// The verdict on an IPv4 header's checksum.
    #[inline]
    pub fn ip_checksum(&self) -> Option<Checksum> {
        self.verdict(self.has_status(status::IPV4), status::IP_OK)
    }

    /// For a frame known to be IPv4, whether [`ip_checksum`](Self::ip_checksum) is good, more quickly.
    #[doc(hidden)]
    #[inline]
    pub fn has_good_ip_checksum(&self) -> bool {
        self.has_status(status::IP_OK)
    }

    /// The verdict on a TCP or UDP checksum. Fragments have none.
    #[inline]
    pub fn l4_checksum(&self) -> Option<Checksum> {
        let kind =
            (self.record().frame.status & status::L4_TYPE) >> status::L4_TYPE.trailing_zeros();
        // From ConnectX-8 on, a first fragment has a type too.
        self.verdict(matches!(kind, 1..=4) && !self.has_status(status::FRAGMENT), status::L4_OK)
    }

    /// The 802.1Q tag (priority, DEI and id) that the port took out of the frame.
    #[inline]
    pub fn stripped_vlan(&self) -> Option<u16> {
        let tag = u16::from_be_bytes(self.record().frame.vlan);
        self.has_status(status::VLAN_STRIPPED).then_some(tag)
    }

    /// The mark of the flow rule that the frame matched.
    #[inline]
    pub fn mark(&self) -> Option<u32> {
        self.has_status(status::MARKED).then_some(self.record().mark)
    }

    /// The number that was given to the port which received it.
    #[inline]
    pub fn input_port(&self) -> Option<u8> {
        self.record().frame.port.checked_sub(1)
    }

    /// The time of arrival in nanoseconds, on the clock that the port's `info()` names.
    #[inline]
    pub fn timestamp(&self) -> Option<u64> {
        self.has_status(status::STAMPED).then_some(self.record().timestamp)
    }

    /// How many bytes the frame had beyond those that a capture file kept. Setting a hash or a
    /// verdict clears it.
    #[inline]
    pub fn cut_off(&self) -> u32 {
        if self.has_status(status::CUT) { self.record().frame.hash } else { 0 }
    }
}

/// Changing the metadata, as after a tunnel's headers are removed. `None` clears a value.
impl Packet {
    #[inline]
    fn set_status(&mut self, bits: u16, wanted: bool) {
        let status = &mut self.record_mut().frame.status;
        *status = if wanted { *status | bits } else { *status & !bits };
    }

    /// Sets the [hash](Self::hash), on a frame of any kind.
    #[inline]
    pub fn set_hash(&mut self, hash: Option<u32>) {
        self.record_mut().frame.hash = hash.unwrap_or(0);
        self.set_status(status::HASHED | status::CUT, false);
        self.set_status(status::OWN_HASH, hash.is_some());
    }

    /// Sets the [verdict](Self::ip_checksum) on the IPv4 header's checksum.
    #[inline]
    pub fn set_ip_checksum(&mut self, verdict: Option<Checksum>) {
        self.set_verdicts(verdict, self.l4_checksum());
    }

    /// Sets the [verdict](Self::l4_checksum) on the TCP or UDP checksum.
    #[inline]
    pub fn set_l4_checksum(&mut self, verdict: Option<Checksum>) {
        self.set_verdicts(self.ip_checksum(), verdict);
    }

    #[inline]
    fn set_verdicts(&mut self, ip: Option<Checksum>, l4: Option<Checksum>) {
        // The card's type bits serve the hash as well, so that is made to stand alone.
        self.set_hash(self.hash());
        self.set_status(status::L4_TYPE | status::FRAGMENT, false);
        self.set_status(status::CHECKED, true);
        self.set_status(status::IPV4, ip.is_some());
        self.set_status(status::IP_OK, ip == Some(Checksum::Good));
        self.set_status(1 << status::L4_TYPE.trailing_zeros(), l4.is_some());
        self.set_status(status::L4_OK, l4 == Some(Checksum::Good));
    }

    /// Sets the [stripped tag](Self::stripped_vlan).
    #[inline]
    pub fn set_stripped_vlan(&mut self, tag: Option<u16>) {
        self.record_mut().frame.vlan = tag.unwrap_or(0).to_be_bytes();
        self.set_status(status::VLAN_STRIPPED, tag.is_some());
    }

    /// Sets the [mark](Self::mark), to any value.
    #[inline]
    pub fn set_mark(&mut self, mark: Option<u32>) {
        self.record_mut().mark = mark.unwrap_or(0);
        self.set_status(status::MARKED, mark.is_some());
    }

    /// Sets the [time of arrival](Self::timestamp).
    #[inline]
    pub fn set_timestamp(&mut self, nanoseconds: Option<u64>) {
        self.record_mut().timestamp = nanoseconds.unwrap_or(0);
        self.set_status(status::STAMPED, nanoseconds.is_some());
    }

    /// Sets the [bytes cut off](Self::cut_off), in place of any hash.
    #[inline]
    pub fn set_cut_off(&mut self, bytes: u32) {
        self.set_hash(None);
        self.record_mut().frame.hash = bytes;
        self.set_status(status::CUT, true);
    }

    /// Sets the [input port](Self::input_port), 0 to 254. The number 255 clears it too.
    #[inline]
    pub fn set_input_port(&mut self, number: Option<u8>) {
        self.record_mut().frame.port = number.map_or(0, |number| number.wrapping_add(1));
    }

    /// Clears what describes the headers: the hash, the verdicts and the stripped tag. The mark,
    /// the time, the input port and the send requests stay.
    #[inline]
    pub fn clear_header_metadata(&mut self) {
        self.set_status(!(status::MARKED | status::STAMPED), false);
    }

    /// Takes all of `other`'s metadata and send requests, and as much of its user data as fits.
    /// With `None` it is left with neither metadata nor requests, as if just allocated.
    #[inline]
    pub fn copy_metadata(&mut self, other: Option<&Self>) {
        let theirs = other.map_or_else(Frame::default, |other| {
            self.copy_user_data(other);
            self.record_mut().copy_details(other.record());
            other.record().frame
        });
        let frame = &mut self.record_mut().frame;
        let requests = frame.requests & OF_SEGMENT | theirs.requests & !OF_SEGMENT;
        let Frame { len, offset, pool_id, .. } = *frame;
        *frame = Frame { len, offset, pool_id, requests, ..theirs };
    }

    #[inline(always)]
    pub(crate) fn copy_user_data(&mut self, other: &Self) {
        if !other.user_data().is_empty() {
            let count = self.user_data().len().min(other.user_data().len());
            self.user_data_mut()[..count].copy_from_slice(&other.user_data()[..count]);
        }
    }
}

impl Record {
    /// Copies the fields that bits of `frame` make valid, but for the link.
    #[inline(always)]
    pub(crate) fn copy_details(&mut self, other: &Self) {
        (self.mark, self.timestamp, self.prepended) =
            (other.mark, other.timestamp, other.prepended);
        (self.segment_size, self.insert_vlan) = (other.segment_size, other.insert_vlan);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{HugePages, Pool};

    #[test]
    fn only_whole_tcp_and_udp_packets_have_an_l4_verdict() {
        let pool = Pool::builder(1).huge_pages(HugePages::Off).build().unwrap();
        let mut packet = pool.alloc().unwrap();
        let mut verdicts = |bits: u16| {
            [0, 1, 2, 3, 4, 5, 6, 7].map(|kind| {
                packet.record_mut().frame.status = status::CHECKED | kind << 12 | bits;
                packet.l4_checksum()
            })
        };
        for (bits, is) in [(status::L4_OK, Some(Checksum::Good)), (0, Some(Checksum::Bad))] {
            assert_eq!(verdicts(bits), [None, is, is, is, is, None, None, None]);
            assert_eq!(verdicts(bits | status::FRAGMENT), [None; 8]);
        }
    }
}
