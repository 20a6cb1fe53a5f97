//! One receive queue's packets, on their way out.
//!
//! A stream, as in DPDK's testpmd, carries packets from one receive queue to one send queue through
//! a burst of its own. What the send queue does not take stays in the burst and leaves less room for
//! receiving, so back-pressure reaches the receive ring and nothing is lost here. A stream that is
//! switched hands each burst to its [`Switch`] instead.

use ringport::{Burst, Error, RxQueue};

use super::edit::Edit;
use super::exit::{PortError, Sender, UNLINKED};
use super::reason::Reason;
use super::stage::Stages;
use super::switch::Switch;
use super::tally::{Dropped, Tally};
use crate::event::FramePoint;

/// Where a stream's packets go unless a rule or a route says otherwise.
#[derive(Clone, Copy)]
pub struct Peer {
    pub port: usize,
    pub class: usize,
    /// The index of the send queue that it has been using.
    pub queue: Option<usize>,
}

/// On cache lines of its own: the streams of two workers may be neighbours on the heap.
#[repr(align(128))]
pub struct Stream {
    pub rx: RxQueue,
    pub burst: Burst,
    /// The index of its send queue among its worker's.
    pub(super) sender: usize,
    /// Packets received, and polls that found any, since `take_work`.
    pub(super) received: usize,
    busy_polls: u64,
    /// Whether the next stream is of a less urgent class.
    pub(super) ends_class: bool,
    pub(super) is_switched: bool,
    pub(super) edit: Edit,
    pub peer: Option<Peer>,
    /// Whether its port strips tags.
    pub strips: bool,
    /// Whether the run waits for its receive queue to finish.
    pub is_input: bool,
    /// Frames that a drain may still take off its receive ring.
    pub unread: u64,
    pub tally: Tally,
    pub stages: Option<Box<Stages>>,
    /// Every stream of a switched engine has one, in use or not.
    pub switch: Option<Box<Switch>>,
}

/// What some rounds came to.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub packets: u64,
    pub busy_polls: u64,
}

impl Stream {
    pub fn new(rx: RxQueue, burst: usize, tally: Tally, peer: Option<Peer>) -> Self {
        Self {
            rx,
            burst: Burst::with_capacity(burst),
            sender: UNLINKED,
            received: 0,
            busy_polls: 0,
            ends_class: false,
            is_switched: false,
            edit: Edit::NONE,
            peer,
            strips: false,
            is_input: true,
            unread: 0,
            tally,
            stages: None,
            switch: None,
        }
    }

    /// The number of the port that it receives from.
    #[inline(always)]
    pub fn from(&self) -> usize {
        self.tally.from
    }

    /// The port on which the drops of its stages and edits count.
    #[inline(always)]
    pub fn to(&self) -> usize {
        self.peer.map_or(self.from(), |peer| peer.port)
    }

    /// Finds its send queues among a worker's, and decides whether it needs its switch.
    pub(super) fn link(&mut self, senders: &[Sender]) {
        let own = self.peer.as_mut().and_then(|peer| {
            let suits =
                |(_, it): &(_, &Sender)| (it.port, it.tx.class()) == (peer.port, peer.class);
            let suited = senders.iter().enumerate().filter(suits);
            let found = suited.min_by_key(|(_, it)| Some(it.tx.index()) != peer.queue)?;
            peer.queue = Some(found.1.tx.index());
            Some(found)
        });
        self.sender = own.map_or(UNLINKED, |(index, _)| index);
        let is_watched = self.tally.capture.as_ref().is_some_and(|it| it.selection.needs_switch());
        self.is_switched = false;
        if let Some(switch) = &mut self.switch {
            switch.exits.link(senders, self.sender);
            self.is_switched = own.is_none() || is_watched || !switch.is_idle();
            if self.is_switched {
                switch.adopt(&mut self.burst, &mut self.tally);
            }
        }
        let edit = own.filter(|_| !self.is_switched).map_or(Edit::RETAG, |(_, it)| it.edit);
        self.edit = edit.after(self.strips);
    }

    /// Counts, copies and changes the last `count` packets of the burst.
    #[inline(always)]
    pub(super) fn accept<const EDIT: bool, const STAGES: bool>(&mut self, count: usize) {
        self.received += count;
        self.busy_polls += 1;
        if EDIT {
            let (first, from) = (self.burst.len() - count, self.from());
            if let Some(capture) = &mut self.tally.capture {
                let fresh = self.burst.iter().skip(first);
                fresh.for_each(|packet| capture.copy(packet, from, FramePoint::Received));
            }
            if STAGES && let Some(stages) = &mut self.stages {
                stages.apply(&mut self.burst, first);
            }
            if let lost @ 1.. = self.edit.apply(&mut self.burst, first) {
                self.tally.count(self.to(), Reason::NoHeadroom, lost);
            }
            if STAGES
                && self.is_switched
                && let Some(switch) = &mut self.switch
            {
                switch.sort(&mut self.burst, &mut self.tally);
            }
        }
    }

    /// How many packets it can receive now.
    #[inline(always)]
    pub fn room(&self) -> usize {
        if self.switch.as_ref().is_some_and(|it| it.is_blocked) { 0 } else { self.burst.room() }
    }

    /// Offers all that it holds to the send queues.
    #[inline(always)]
    pub(super) fn send(&mut self, senders: &mut [Sender]) -> Result<(), PortError> {
        match (&mut self.switch, senders.get_mut(self.sender)) {
            (Some(switch), _) if self.is_switched => {
                switch.send(senders, self.burst.capacity(), &mut self.tally)
            }
            (_, Some(sender)) if !self.burst.is_empty() => {
                sender.tx.send(&mut self.burst).map(drop).map_err(|error| sender.failed(error))
            }
            _ => Ok(()),
        }
    }

    /// Whether it holds packets.
    pub fn is_sending(&self) -> bool {
        !self.burst.is_empty() || self.switch.as_ref().is_some_and(|switch| switch.is_sending)
    }

    /// Receives outside the loop, and no more than `most` packets.
    #[cold]
    pub fn receive_up_to(&mut self, most: usize) -> Result<usize, Error> {
        let mut fresh = Burst::with_capacity(most.min(self.room()));
        let received = self.rx.recv(&mut fresh);
        match self.burst.append(&mut fresh) {
            0 => {}
            count => self.accept::<true, true>(count),
        }
        received
    }

    /// The work since the last call.
    #[inline(always)]
    pub fn take_work(&mut self) -> Work {
        let packets = std::mem::take(&mut self.received) as u64;
        Work { packets, busy_polls: std::mem::take(&mut self.busy_polls) }
    }

    /// Drops what it still holds.
    pub fn abandon(&mut self) {
        self.tally.count(self.to(), Reason::Unsent, self.burst.len());
        self.burst.clear();
        self.switch.iter_mut().for_each(|switch| switch.exits.abandon(&mut self.tally));
    }

    /// The packets that it dropped since the last call. It also brings the rules' hits up to date.
    pub fn take_drops(&mut self) -> impl Iterator<Item = Dropped> {
        if let Some(switch) = &mut self.switch {
            switch.rules.iter_mut().for_each(|rules| rules.publish_hits());
            switch.exits.publish_counts();
        }
        let (port, stages) = (self.to(), self.stages.iter_mut().flat_map(|it| it.take_drops()));
        let stages = stages.map(move |(reason, packets)| Dropped { port, reason, packets });
        // A worker collects these for each heartbeat, which allocates nothing unless there are some.
        stages.chain(self.tally.take()).filter(|dropped| dropped.packets > 0)
    }

    #[cold]
    pub fn rx_failed(&self, error: Error) -> PortError {
        PortError { port: self.from(), error }
    }
}
