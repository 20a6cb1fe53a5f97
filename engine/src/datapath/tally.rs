//! What a stream drops and why, and the capture that may be watching.

use ringport::Packet;

use super::capture::CaptureBuffer;
use super::reason::Reason;
use crate::event::FramePoint;
use crate::status::DROP_REASONS;

/// Packets that were dropped, and the port that they count on.
#[derive(Debug)]
pub struct Dropped {
    pub port: usize,
    pub reason: &'static str,
    pub packets: u64,
}

pub struct Tally {
    /// The number of the port that the stream receives from.
    pub from: usize,
    /// By port, and then by reason.
    dropped: Vec<[u64; DROP_REASONS.len()]>,
    /// After changing it, call `Streams::choose_loop`.
    pub capture: Option<Box<CaptureBuffer>>,
}

impl Tally {
    pub fn new(from: usize, ports: usize) -> Self {
        Self { from, dropped: vec![[0; _]; ports], capture: None }
    }

    #[inline]
    pub fn count(&mut self, port: usize, reason: Reason, packets: usize) {
        if let Some(counts) = self.dropped.get_mut(port) {
            counts[reason as usize] += packets as u64;
        }
    }

    /// Notes that `port` goes without a packet.
    #[inline]
    pub fn lose(&mut self, packet: &Packet, port: usize, reason: Reason) {
        self.count(port, reason, 1);
        if let Some(capture) = &mut self.capture {
            capture.copy(packet, port, FramePoint::Dropped(reason.name()));
        }
    }

    /// Drops a packet that has no way out yet, and so counts on the port that it came by.
    #[inline]
    pub fn discard(&mut self, packet: Packet, reason: Reason) {
        self.lose(&packet, self.from, reason);
    }

    /// The packets dropped since the last call.
    pub fn take(&mut self) -> impl Iterator<Item = Dropped> {
        self.dropped.iter_mut().enumerate().flat_map(|(port, counts)| {
            let dropped =
                move |(&reason, count)| Dropped { port, reason, packets: std::mem::take(count) };
            DROP_REASONS.iter().zip(counts).map(dropped)
        })
    }
}
