//! The send queues that a worker has, and the packets that one stream holds for each port.

use ringport::{Burst, DropReason, Error, Packet, TxQueue};

use super::capture::CaptureBuffer;
use super::edit::Edit;
use super::limit::Now;
use super::reason::Reason;
use super::tally::Tally;
use crate::event::FramePoint;
use crate::route::punt::{Cause, Punter};

/// The index of no sender.
pub const UNLINKED: usize = usize::MAX;
/// The reasons for which a queue drops a frame as it takes it, and not some time later.
const AT_ONCE: [DropReason; 7] = [
    DropReason::TxNoOutput,
    DropReason::TxTooShort,
    DropReason::TxTooLong,
    DropReason::TxTooManySegments,
    DropReason::TxBadRequest,
    DropReason::TxLinkDown,
    DropReason::TxNoBuffer,
];

/// A port that is beyond use.
#[derive(Clone)]
pub struct PortError {
    pub port: usize,
    pub error: Error,
}

/// A send queue.
pub struct Sender {
    pub tx: TxQueue,
    pub port: usize,
    /// For frames from a port that strips tags.
    pub edit: Edit,
    pub ring: usize,
}

impl Sender {
    #[inline]
    pub fn reclaim(&mut self) -> Result<(), PortError> {
        self.tx.reclaim().map(drop).map_err(|error| self.failed(error))
    }

    #[cold]
    pub fn failed(&self, error: Error) -> PortError {
        PortError { port: self.port, error }
    }
}

/// One stream's way to one port. A size that is a power of two makes it quick to find.
#[repr(align(128))]
pub struct Exit {
    pub burst: Burst,
    /// For a router: the port's address followed by the type of IPv4, and its MTU, or 0 if it is closed.
    pub source: [u8; 8],
    pub mtu: usize,
    port: usize,
    class: usize,
    sender: usize,
    /// The packets at the front that have had their MAC addresses changed.
    edited: usize,
    /// How many more a mirror may take before it is next sent.
    allowance: usize,
}

impl Exit {
    /// It has none while its port is being reopened.
    pub fn has_sender(&self) -> bool {
        self.sender != UNLINKED
    }

    /// Queues a packet, or drops it if the port has fallen too far behind.
    #[inline(always)]
    pub fn push(&mut self, packet: Packet, tally: &mut Tally) {
        if let Err(packet) = self.burst.push(packet) {
            self.overflow(packet, tally);
        }
    }

    #[cold]
    #[inline(never)]
    fn overflow(&self, packet: Packet, tally: &mut Tally) {
        tally.lose(&packet, self.port, Reason::Full);
    }

    #[inline]
    fn send(
        &mut self,
        sender: &mut Sender,
        single: &mut Burst,
        tally: &mut Tally,
    ) -> Result<(), Error> {
        match &mut tally.capture {
            Some(capture) if capture.watches_sending(self.port) => {
                self.send_watched(&mut sender.tx, single, capture)
            }
            _ => sender.tx.send(&mut self.burst).map(drop),
        }
    }

    /// A frame at a time, so that the queue's counters tell what became of each.
    #[cold]
    fn send_watched(
        &mut self,
        tx: &mut TxQueue,
        single: &mut Burst,
        capture: &mut CaptureBuffer,
    ) -> Result<(), Error> {
        while let Some(packet) = self.burst.pop_front() {
            let (is_held, before) = (capture.hold(&packet), tx.stats().totals.drops);
            let _ = single.push(packet);
            let outcome = tx.send(single);
            if let Some(left) = single.pop() {
                let _ = self.burst.push(left);
                self.burst.rotate_right(1);
                return outcome.map(drop);
            }
            let after = tx.stats().totals.drops;
            let reason = AT_ONCE.into_iter().find(|&it| after.get(it) > before.get(it));
            if is_held {
                let point = reason.map_or(FramePoint::Sent, |it| FramePoint::Dropped(it.name()));
                capture.keep(self.port, point);
            }
            outcome?;
        }
        Ok(())
    }

    #[cold]
    fn abandon(&mut self, tally: &mut Tally) {
        self.burst.drain().for_each(|packet| tally.lose(&packet, self.port, Reason::Unsent));
    }
}

/// All of one stream's ways out, by port.
pub struct Exits {
    pub by_port: Vec<Exit>,
    mirrors: Vec<Exit>,
    punter: Option<Punter>,
    /// Empty between calls.
    single: Burst,
}

impl Exits {
    /// `classes` has the stream's class on each port. An exit holds two bursts.
    pub fn new(classes: &[usize], burst: usize, punter: Option<Punter>) -> Self {
        // However short the bursts, one frame's copies must fit.
        let burst = burst.max(8);
        let exit = |(port, &class)| Exit {
            burst: Burst::with_capacity(2 * burst),
            source: [0; 8],
            mtu: 0,
            port,
            class,
            sender: UNLINKED,
            edited: 0,
            allowance: burst,
        };
        let [by_port, mirrors] = [(); 2].map(|()| classes.iter().enumerate().map(exit).collect());
        Self { by_port, mirrors, punter, single: Burst::with_capacity(1) }
    }

    /// Finds each exit's send queue, and keeps the stream's `own` for its port.
    pub fn link(&mut self, senders: &[Sender], own: usize) {
        for exit in self.by_port.iter_mut().chain(&mut self.mirrors) {
            let suits = |it: &Sender| (it.port, it.tx.class()) == (exit.port, exit.class);
            let own = senders.get(own).is_some_and(suits).then_some(own);
            exit.sender = own.or(senders.iter().position(suits)).unwrap_or(UNLINKED);
        }
    }

    #[inline(always)]
    pub fn forward(&mut self, packet: Packet, port: usize, tally: &mut Tally) {
        match self.by_port.get_mut(port) {
            Some(exit) => exit.push(packet, tally),
            None => tally.discard(packet, Reason::Unsent),
        }
    }

    /// `are_edited` for packets that were on their way to the stream's own send queue.
    #[inline]
    pub fn forward_all(
        &mut self,
        burst: &mut Burst,
        port: usize,
        are_edited: bool,
        tally: &mut Tally,
    ) {
        let Some(exit) = self.by_port.get_mut(port) else { return };
        exit.burst.append(burst);
        exit.edited = if are_edited { exit.burst.len() } else { exit.edited };
        burst.drain().for_each(|packet| exit.overflow(packet, tally));
    }

    #[inline]
    pub fn mirror(&mut self, packet: &mut Packet, port: usize, tally: &mut Tally) {
        let Some(mirror) = self.mirrors.get_mut(port) else { return };
        let handle = if mirror.allowance > 0 { packet.share() } else { None };
        match handle.map(|handle| mirror.burst.push(handle)) {
            Some(Ok(())) => mirror.allowance -= 1,
            _ => tally.lose(packet, port, Reason::MirrorFull),
        }
    }

    /// Without a router only a rule that is being changed leads here.
    #[inline]
    pub fn punt(&mut self, packet: Packet, cause: Cause, now: &mut Now, tally: &mut Tally) {
        match &mut self.punter {
            Some(punter) => punter.punt(packet, cause, now, tally),
            None => tally.discard(packet, Reason::Rule),
        }
    }

    pub fn publish_counts(&mut self) {
        self.punter.iter_mut().for_each(Punter::publish_counts);
    }

    /// Offers each port its packets. Returns whether a mirror waits for room, and the least room that
    /// any other exit has left, if one has packets.
    #[inline]
    pub fn send(
        &mut self,
        senders: &mut [Sender],
        tally: &mut Tally,
    ) -> Result<(bool, Option<usize>), PortError> {
        let mut least_room: Option<usize> = None;
        for exit in self.by_port.iter_mut().filter(|exit| !exit.burst.is_empty()) {
            match senders.get_mut(exit.sender) {
                Some(sender) => {
                    sender
                        .edit
                        .change_addresses(exit.burst.get_mut(exit.edited..).unwrap_or_default());
                    let sent = exit.send(sender, &mut self.single, tally);
                    exit.edited = exit.burst.len();
                    sent.map_err(|error| sender.failed(error))?;
                }
                None => exit.abandon(tally),
            }
            exit.edited = exit.burst.len();
            let room = (exit.edited > 0).then(|| exit.burst.room());
            least_room = least_room.into_iter().chain(room).min();
        }
        let mut mirrors_wait = false;
        let is_busy =
            |it: &&mut Exit| !it.burst.is_empty() || 2 * it.allowance < it.burst.capacity();
        for mirror in self.mirrors.iter_mut().filter(is_busy) {
            let Some(sender) = senders.get_mut(mirror.sender) else {
                mirror.abandon(tally);
                mirror.allowance = mirror.burst.capacity();
                continue;
            };
            mirror.send(sender, &mut self.single, tally).map_err(|error| sender.failed(error))?;
            // Each handle ties up two buffers, and the pool has only a ring's worth for this port.
            let most = (sender.ring / 2).max(mirror.burst.capacity());
            if sender.tx.pending() + mirror.burst.capacity() > most {
                // A file writes only in batches, or when it is asked to.
                sender.reclaim()?;
            }
            mirror.allowance = most.saturating_sub(sender.tx.pending() + mirror.burst.len());
            mirrors_wait |= !mirror.burst.is_empty();
        }
        Ok((mirrors_wait, least_room))
    }

    /// Drops all that it holds.
    pub fn abandon(&mut self, tally: &mut Tally) {
        self.by_port.iter_mut().chain(&mut self.mirrors).for_each(|exit| exit.abandon(tally));
    }
}
