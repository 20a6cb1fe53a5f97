//! Copies of the packets that pass a stream, while a capture runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use ringport::{Filter, Packet};

use super::edit::{ADDRESSES, TAG, TAG_ETHERTYPE};
use crate::broker::set::Sets;
use crate::event::{CapturedFrame, FramePoint};

const ROOM: usize = 16 << 20;

/// What all the buffers of one capture share.
pub struct Selection {
    /// A bit for each port.
    pub ports: u64,
    pub received: bool,
    pub sent: bool,
    pub dropped: bool,
    pub filter: Option<(Filter, Sets)>,
    pub packets: usize,
    /// How many of those are yet to come.
    pub wanted: AtomicUsize,
}

impl Selection {
    fn takes(&self, port: usize, point: FramePoint) -> bool {
        let is_chosen = match point {
            FramePoint::Received => self.received,
            FramePoint::Sent => self.sent,
            FramePoint::Dropped(_) => self.dropped,
        };
        is_chosen && self.ports >> port & 1 != 0
    }

    /// Whether only a stream's switch sees what it wants.
    pub fn needs_switch(&self) -> bool {
        self.sent || self.dropped
    }
}

struct Record {
    time: SystemTime,
    port: usize,
    point: FramePoint,
    /// Of its bytes.
    end: usize,
}

/// Its room is allocated at the start, so copying allocates nothing.
pub struct CaptureBuffer {
    pub selection: Arc<Selection>,
    bytes: Vec<u8>,
    records: Vec<Record>,
}

impl CaptureBuffer {
    pub fn new(selection: &Arc<Selection>) -> Box<Self> {
        let (bytes, records) = (Vec::with_capacity(ROOM), Vec::with_capacity(selection.packets));
        Box::new(Self { selection: selection.clone(), bytes, records })
    }

    pub fn watches_sending(&self, port: usize) -> bool {
        self.selection.needs_switch() && self.selection.ports >> port & 1 != 0
    }

    #[cold]
    pub fn copy(&mut self, packet: &Packet, port: usize, point: FramePoint) {
        if self.selection.takes(port, point) && self.hold(packet) {
            self.keep(port, point);
        }
    }

    /// Copies a packet whose fate is not yet known, and returns whether it matches.
    pub fn hold(&mut self, packet: &Packet) -> bool {
        let start = self.records.last().map_or(0, |record| record.end);
        self.bytes.truncate(start);
        if start + packet.len() + TAG > ROOM {
            // Ending the capture here leaves it without a gap.
            self.selection.wanted.store(0, Relaxed);
        }
        if self.selection.wanted.load(Relaxed) == 0 {
            return false;
        }
        packet.segments().for_each(|segment| self.bytes.extend_from_slice(segment));
        if let Some(tag) = packet.stripped_vlan().filter(|_| packet.len() >= ADDRESSES) {
            self.bytes.extend(TAG_ETHERTYPE.into_iter().chain(tag.to_be_bytes()));
            self.bytes[start + ADDRESSES..].rotate_right(TAG);
        }
        self.selection.filter.as_ref().is_none_or(|(filter, sets)| {
            filter.matches_with(&self.bytes[start..], |name, address| sets.holds(name, address))
        })
    }

    /// Records the packet that it holds, if that is wanted.
    pub fn keep(&mut self, port: usize, point: FramePoint) {
        let (selection, one_less) = (&self.selection, |left: usize| left.checked_sub(1));
        if selection.takes(port, point)
            && selection.wanted.fetch_update(Relaxed, Relaxed, one_less).is_ok()
        {
            self.records.push(Record {
                time: SystemTime::now(),
                port,
                point,
                end: self.bytes.len(),
            });
        }
    }

    /// Takes the packets so far, if there are any, and goes on with fresh room.
    pub fn take_filled(&mut self) -> Option<Box<Self>> {
        let fresh = (!self.records.is_empty()).then(|| Self::new(&self.selection));
        fresh.map(|mut other| {
            std::mem::swap(self, &mut other);
            other
        })
    }

    pub fn frames(&self) -> impl Iterator<Item = CapturedFrame> {
        self.records.iter().scan(0, |start, &Record { time, port, point, end }| {
            let bytes = self.bytes[std::mem::replace(start, end)..end].to_vec();
            Some(CapturedFrame { time, bytes, port, point })
        })
    }
}
