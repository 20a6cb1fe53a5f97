//! Where a port stands on its way from a failure to being open again.

use std::time::Instant;

use ringport::MacAddr;

use super::outage::{Flaps, Outage};
use super::reopen::{Refusal, Reopened};
use crate::datapath::streams::Wiring;
use crate::host::threads::Task;

pub enum Step {
    /// The streams between the port and its peer send what they hold.
    Flushing(Task<Wiring>),
    /// The peer failed first, and its flush has this port's queues.
    AwaitingPeer,
    DroppingQueues(Task<()>),
    Closing(Task<()>),
    Closed,
    Opening(Task<std::result::Result<Reopened, Refusal>>),
}

/// What a port's reconnects go by.
pub struct Recovery {
    pub outage: Option<(Outage, Step)>,
    pub flaps: Flaps,
    pub mac: Option<MacAddr>,
    pub rx_buffers: usize,
    /// Whether its rules have changed while frames waited on its rings for the peer to come back.
    pub has_stale_frames: bool,
    /// Whether its last outage was the engine's choice, and no failure.
    pub is_voluntary: bool,
}

impl Recovery {
    /// `mac` is the address to keep, and `rx_buffers` the receive rings' share of the pool.
    pub fn new(mac: Option<MacAddr>, rx_buffers: usize) -> Self {
        let (has_stale_frames, is_voluntary) = (false, false);
        Self {
            outage: None,
            flaps: Flaps::default(),
            mac,
            rx_buffers,
            has_stale_frames,
            is_voluntary,
        }
    }

    pub fn go_to(&mut self, next: Step) {
        if let Some((_, step)) = &mut self.outage {
            *step = next;
        }
    }

    pub fn is_open(&self) -> bool {
        self.outage.is_none()
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.outage, Some((_, Step::Opening(_))))
    }

    pub fn is_flushing(&self) -> bool {
        matches!(self.outage, Some((_, Step::Flushing(_))))
    }

    pub fn is_flapping(&self) -> bool {
        self.flaps.length(Instant::now()).is_some()
    }

    pub fn is_at_rest(&self) -> bool {
        matches!(self.outage, None | Some((_, Step::Closed)))
    }
}
