//! Sends a source's packets at their deadlines. It is told the time, and never reads a clock.

use std::collections::VecDeque;

use ringport::{Burst, Packet, TxQueue};

use super::fcs::Stripper;
use super::rewrite::Rewrite;
use super::sides::Sides;
use super::source::{Next, Skipped, Source};
use super::timeline::{Timeline, Timing};
use crate::backlog::Backlog;
use crate::error::Result;
use crate::ethernet::network_layer;
use crate::latency::Times;
use crate::limit::NOTABLE_LAG;
use crate::rate::{FCS, wire_bits};
use crate::ring::BURST;

/// How many packets are made ready before the first of them is due.
pub const READ_AHEAD: usize = 64;
const ETHERNET_HEADER: usize = 14;

pub struct Limits {
    /// The first port's, and the second's.
    pub mtus: [usize; 2],
    pub loops: u64,
    pub count: u64,
}

/// What is done to each frame on its way.
#[derive(Default)]
pub struct Edits {
    pub fcs: Stripper,
    pub sides: Option<Sides>,
    pub rewrite: Option<Rewrite>,
}

struct Ready {
    deadline: u64,
    /// Counted from 1.
    in_loop: u64,
    side: usize,
    packet: Packet,
}

pub struct Player {
    pub source: Source,
    pub timeline: Timeline,
    pub edits: Edits,
    /// For each port.
    pub backlogs: [Backlog; 2],
    /// How long after its deadline each packet was offered; `None` when flat out.
    pub lateness: Option<Times>,
    /// The loops that a packet was sent in.
    pub loops_sent: u64,
    /// Those that it skipped itself.
    pub skipped: Skipped,
    /// Of those over the MTU, the ones that would fit without an FCS.
    pub barely_over: u64,
    /// Of the packets that the ports took.
    pub wire_bits: u64,
    /// The nanoseconds by which a pipe has held the timeline up.
    pub starved: u64,
    is_starving: bool,
    limits: Limits,
    ready: VecDeque<Ready>,
    /// Packets for one port and of one loop, so that all leave in the file's order.
    burst: Burst,
    burst_of: (usize, u64),
    loops_read: u64,
    /// Packets made ready, in all and before this loop.
    queued: u64,
    queued_before: u64,
    has_read_all: bool,
    /// Reported once everything before the damage has been sent.
    pub damage: Result<()>,
}

impl Player {
    pub fn new(
        mut source: Source,
        timing: Timing,
        max_gap: Option<u64>,
        limits: Limits,
        edits: Edits,
    ) -> Self {
        if limits.loops != 1 {
            source.start_cache();
        }
        Self {
            timeline: Timeline::new(timing, max_gap),
            backlogs: Default::default(),
            lateness: (timing != Timing::FlatOut).then(Times::default),
            loops_sent: 0,
            skipped: Skipped::new(),
            barely_over: 0,
            wire_bits: 0,
            starved: 0,
            is_starving: false,
            ready: VecDeque::with_capacity(READ_AHEAD),
            burst: Burst::with_capacity(BURST),
            burst_of: (0, 1),
            loops_read: 1,
            queued: 0,
            queued_before: 0,
            has_read_all: limits.count == 0,
            damage: Ok(()),
            source,
            limits,
            edits,
        }
    }

    pub fn is_done(&self) -> bool {
        self.has_read_all && self.ready.is_empty() && self.burst.is_empty()
    }

    pub fn taken(&self) -> u64 {
        self.backlogs.iter().map(|backlog| backlog.taken).sum()
    }

    /// When the turn of the last packet is over.
    pub fn end(&self) -> u64 {
        self.timeline.end().saturating_add(self.starved)
    }

    pub fn read_ahead(&mut self, elapsed: u64) {
        if let Err(failure) = self.read(elapsed) {
            (self.damage, self.has_read_all) = (Err(failure), true);
        }
    }

    fn read(&mut self, elapsed: u64) -> Result<()> {
        for _ in self.ready.len()..READ_AHEAD {
            if self.has_read_all {
                break;
            }
            match self.source.next()? {
                Next::Packet(packet, time) => self.enqueue(packet, time, elapsed),
                Next::Later => {
                    self.is_starving |= self.ready.is_empty() && self.source.is_starved();
                    break;
                }
                // A loop that had nothing to send would have nothing the next time either.
                Next::EndOfLoop
                    if self.loops_read == self.limits.loops
                        || self.queued == self.queued_before =>
                {
                    self.has_read_all = true;
                }
                Next::EndOfLoop => {
                    self.source.start_again()?;
                    self.timeline.start_again();
                    (self.loops_read, self.queued_before) = (self.loops_read + 1, self.queued);
                }
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, mut packet: Packet, time: Option<u64>, elapsed: u64) {
        let Edits { fcs, sides, rewrite } = &mut self.edits;
        let side = sides.as_mut().map_or(0, |sides| sides.of(packet.data()));
        let header = |it: &Packet| network_layer(it.data()).map_or(ETHERNET_HEADER, |it| it.0);
        let (mtu, in_loop) = (self.limits.mtus[side], self.loops_read);
        let longest = mtu + header(&packet);
        fcs.strip(&mut packet, longest);
        if rewrite.as_ref().is_some_and(|it| it.apply(&mut packet, side, in_loop - 1).is_none()) {
            return *self.skipped.entry("no_headroom").or_default() += 1;
        }
        if let Some(over @ 1..) = packet.len().checked_sub(mtu + header(&packet)) {
            self.barely_over += u64::from(over == FCS);
            return *self.skipped.entry("over_mtu").or_default() += 1;
        }
        let mut deadline = self.timeline.place(time, packet.len()).saturating_add(self.starved);
        // A packet that a pipe gave late keeps its gap to the next, and is no fault of ours.
        let late = elapsed.saturating_sub(deadline);
        if std::mem::take(&mut self.is_starving) && (self.queued == 0 || late >= NOTABLE_LAG) {
            (self.starved, deadline) = (self.starved + late, deadline + late);
        }
        self.ready.push_back(Ready { deadline, in_loop, side, packet });
        self.queued += 1;
        self.has_read_all = self.queued == self.limits.count;
    }

    /// Sends what is due at `elapsed`. Returns the nanoseconds until there is more to do, or `None`
    /// if it sent something.
    pub fn step(&mut self, queues: &mut [TxQueue], elapsed: u64) -> Result<Option<u64>> {
        let mut taken = 0;
        loop {
            self.fill_burst(elapsed);
            let (side, in_loop) = self.burst_of;
            let count = self.backlogs[side].offer(&mut queues[side], &mut self.burst, elapsed)?;
            (taken, self.loops_sent) =
                (taken + count, if count > 0 { in_loop } else { self.loops_sent });
            if count == 0
                || !self.burst.is_empty()
                || self.ready.front().is_none_or(|it| it.deadline > elapsed)
            {
                break;
            }
        }
        if let Some(other) = queues.get_mut(1 - self.burst_of.0).filter(|_| taken == 0) {
            other.reclaim()?;
        }
        if self.ready.len() <= READ_AHEAD / 2 {
            self.read_ahead(elapsed);
        }
        let next = self.ready.front().filter(|_| self.burst.is_empty());
        Ok((taken == 0).then(|| next.map_or(0, |next| next.deadline.saturating_sub(elapsed))))
    }

    fn fill_burst(&mut self, elapsed: u64) {
        while self.burst.room() > 0
            && self.ready.front().is_some_and(|it| {
                it.deadline <= elapsed
                    && (self.burst.is_empty() || self.burst_of == (it.side, it.in_loop))
            })
            && let Some(Ready { deadline, in_loop, side, packet }) = self.ready.pop_front()
        {
            self.lateness.iter_mut().for_each(|times| times.record(elapsed - deadline));
            (self.burst_of, self.wire_bits) =
                ((side, in_loop), self.wire_bits + wire_bits(packet.len()));
            drop(self.burst.push(packet));
        }
    }

    /// Frees what a run that was cut short still holds.
    pub fn abandon(&mut self) {
        self.wire_bits -= self.burst.drain().map(|packet| wire_bits(packet.len())).sum::<u64>();
        self.ready.clear();
    }
}

#[cfg(test)]
mod tests {
    use ringport::{Features, HugePages, Pool, Port};

    use super::*;

    /// A nanosecond pcap file of 60-byte frames.
    fn file(times: impl Iterator<Item = u32>) -> Vec<u8> {
        let mut words = vec![0xa1b2_3c4d, 0x0004_0002, 0, 0, 65_535, 1];
        times.for_each(|time| words.extend([100, time, 60, 60].into_iter().chain([0; 15])));
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// The larger file does not fit the cache, and is opened again for each loop.
    #[test]
    fn oversleeping_does_not_add_up_over_a_million_packets_or_across_loops() {
        for (packets, loops) in [(1000, 1000), (250_000, 4)] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("in.pcap");
            std::fs::write(&path, file((0..packets).map(|number| number * 3000))).unwrap();
            let pool = Pool::builder(1024).huge_pages(HugePages::Off).build().unwrap();
            let _cache = pool.thread_cache();
            let (_port, mut queues) = Port::builder("null:rx=off").open(&pool).unwrap();
            let input = Port::builder(format!("pcap:in={}", path.display()));
            let source = Source::open(input.require(Features::RX_TIMESTAMP), &pool).unwrap();
            let limits = Limits { mtus: [1500; 2], loops, count: u64::MAX };
            let mut player =
                Player::new(source, Timing::Scaled(1.0), None, limits, Edits::default());
            player.read_ahead(0);
            let mut now = 0;
            while !player.is_done() {
                let wait = player.step(&mut queues.tx, now).unwrap();
                assert_eq!(player.taken(), (now / 3000 + 1).min(1_000_000), "at {now}");
                now += wait.unwrap_or(0) + now % 9973 + 1;
            }
            assert_eq!((player.taken(), player.loops_sent), (1_000_000, loops));
            assert!(player.lateness.unwrap().percentiles().unwrap().max < 10_000);
        }
    }
}
