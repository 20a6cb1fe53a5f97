//! Sends one queue's share of each stream on time. It is told the time, and never reads a clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringport::{Burst, Pool, TxQueue};

use crate::backlog::Backlog;
use crate::builder::Builder;
use crate::clock::SECOND;
use crate::error::Result;
use crate::limit::NOTABLE_LAG;
use crate::meter::Meters;
use crate::ring::BURST;
use crate::schedule::{Load, Schedule};
use crate::traffic::{Share, Traffic};

/// More than any run sends, and little enough to leave room for arithmetic.
const ENDLESS: u64 = 1 << 55;
/// How long a run that was cut short waits for what is on the ring.
const LAST_WAIT: u64 = SECOND;
/// The most packets that one of several streams sends in a row, when that many are due.
const TURN: usize = 64;

/// What one queue did for one stream. Times count from the stream's start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sent {
    /// Packets that the port took.
    pub packets: u64,
    /// Packets of a paced run that were due, and that the port never got or never took.
    pub withheld: u64,
    pub wire_bits: f64,
    /// From the start until the last packet went.
    pub nanos: u64,
    /// When one more would have been due.
    pub next_turn: u64,
    /// The time for which the port had no room.
    pub blocked: u64,
    /// The most that a packet was made after its time.
    pub worst_lag: u64,
    /// Packets in bursts that were [`NOTABLE_LAG`] or more behind.
    pub delayed: u64,
}

/// One stream on one queue.
pub struct Lane {
    /// Which of the run's it is.
    number: usize,
    builder: Builder,
    schedule: Schedule,
    /// The packets to send.
    total: u64,
    /// When to give up on those that are left, from the start of the run.
    cut_off: u64,
    sent: Sent,
}

impl Lane {
    pub fn new(
        number: usize,
        traffic: &Arc<Traffic>,
        load: Load,
        share: Share,
        id: u16,
        buffer_size: usize,
        longest_table: u64,
    ) -> Self {
        let schedule = Schedule::new(load, &traffic.lengths_of(share), share);
        let mut total = load.count.map_or(ENDLESS, |count| share.part_of(count).min(ENDLESS));
        let mut cut_off = load.nanos.map_or(u64::MAX, |nanos| load.start + nanos);
        if let Some(nanos) = load.nanos.filter(|_| load.is_paced()) {
            total = nanos.checked_sub(1).map_or(0, |last| schedule.first_after(last, 0, total));
            // A hiccup at the very end should not cost the count its last packets.
            cut_off += SECOND / 20;
        }
        let builder = Builder::new(traffic.clone(), share, id, buffer_size, longest_table);
        Self { number, builder, schedule, total, cut_off, sent: Sent::default() }
    }

    /// When its next packet is due. A stream that is flat out queues behind all that is due `now`.
    #[inline]
    fn due(&self, now: u64) -> u64 {
        let Load { start, .. } = self.schedule.load;
        match self.schedule.load.is_paced() {
            true => start.saturating_add(self.schedule.deadline(self.builder.built())),
            false => start.max(now),
        }
    }

    fn own_time(&self, elapsed: u64) -> u64 {
        elapsed.saturating_sub(self.schedule.load.start)
    }
}

pub struct Sender {
    lanes: Vec<Lane>,
    /// Each lane that has more to send: when, and then in which turn.
    waiting: BinaryHeap<Reverse<(u64, u64, usize)>>,
    turns: u64,
    longest_turn: usize,
    burst: Burst,
    /// Whose packets the burst has: each lane's place, and how many in a row.
    runs: Vec<(usize, usize)>,
    backlog: Backlog,
    meters: Option<Meters>,
    /// When to give up on all that is left.
    cut_off: u64,
    /// When the last packet was taken, or the rest were given up.
    ended: Option<u64>,
    done: bool,
}

impl Sender {
    pub fn new(lanes: Vec<Lane>, meters: Option<Meters>) -> Self {
        let waiting = lanes.iter().enumerate().filter(|(_, lane)| lane.total > 0);
        Self {
            waiting: waiting.map(|(at, lane)| Reverse((lane.due(0), 0, at))).collect(),
            turns: 0,
            longest_turn: if lanes.len() > 1 { TURN } else { BURST },
            burst: Burst::with_capacity(BURST),
            runs: Vec::with_capacity(BURST),
            backlog: Backlog::default(),
            cut_off: lanes.iter().map(|lane| lane.cut_off).max().unwrap_or(0),
            ended: None,
            done: false,
            meters,
            lanes,
        }
    }

    /// Sends no more after `elapsed`.
    pub fn stop(&mut self, elapsed: u64) {
        self.cut_off = self.cut_off.min(elapsed);
    }

    /// Whether everything has left the ring, or been given up.
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// The packets that the port took.
    pub fn taken(&self) -> u64 {
        self.backlog.taken
    }

    /// For each lane, with its number.
    pub fn sent(&mut self) -> impl Iterator<Item = (usize, Sent)> {
        self.settle_burst(None);
        self.lanes.iter().map(|lane| {
            let Sent { packets, nanos, .. } = lane.sent;
            let has_timetable = lane.schedule.load.is_paced() && lane.total < ENDLESS;
            let next_turn = lane.schedule.deadline(packets);
            let sent = Sent {
                withheld: if has_timetable { lane.total - packets } else { 0 },
                wire_bits: lane.schedule.wire_bits(packets),
                next_turn: if packets == lane.total { next_turn } else { next_turn.min(nanos) },
                blocked: self.backlog.blocked,
                ..lane.sent
            };
            (lane.number, sent)
        })
    }

    /// Sends what is due `elapsed` nanoseconds after `start`. Returns the nanoseconds until there
    /// is more to do, or `None` if it sent something.
    #[inline]
    pub fn step(
        &mut self,
        tx: &mut TxQueue,
        pool: &Pool,
        start: u64,
        elapsed: u64,
    ) -> Result<Option<u64>> {
        if elapsed >= self.cut_off || self.waiting.is_empty() && self.burst.is_empty() {
            return self.finish(tx, elapsed).map(|()| Some(0));
        }
        if self.burst.is_empty() {
            let due = self.waiting.peek().map_or(0, |next| next.0.0);
            if due > elapsed {
                self.backlog.offer(tx, &mut self.burst, elapsed)?;
                return Ok(Some(due - elapsed));
            }
            self.fill_burst(pool, start, elapsed);
            if self.burst.is_empty() {
                return self.backlog.watch(tx.reclaim()? > 0, elapsed).map(|()| Some(0));
            }
        }
        let taken = self.backlog.offer(tx, &mut self.burst, elapsed)?;
        if self.burst.is_empty() {
            self.settle_burst(Some(elapsed));
        }
        Ok((taken == 0).then_some(0))
    }

    /// The earliest deadline goes first, so under overload all streams fall behind alike.
    #[inline]
    fn fill_burst(&mut self, pool: &Pool, start: u64, elapsed: u64) {
        while self.burst.room() > 0
            && let Some(mut first) = self.waiting.peek_mut().filter(|it| it.0.0 <= elapsed)
        {
            let Reverse((due, _, at)) = *first;
            let lane = &mut self.lanes[at];
            if elapsed >= lane.cut_off {
                lane.sent.nanos = lane.own_time(elapsed);
                PeekMut::pop(first);
                continue;
            }
            let (next, most) = (lane.builder.built(), self.longest_turn.min(self.burst.room()));
            let last = lane.total.min(next + most as u64);
            let end = lane.schedule.first_after(lane.own_time(elapsed), next, last);
            lane.builder.build(pool, &mut self.burst, (end - next) as usize, start + elapsed);
            let made = lane.builder.built() - next;
            if made == 0 {
                return;
            }
            self.runs.push((at, made as usize));
            if lane.schedule.load.is_paced() {
                lane.sent.worst_lag = lane.sent.worst_lag.max(elapsed - due);
                lane.sent.delayed += if elapsed - due >= NOTABLE_LAG { made } else { 0 };
            }
            self.turns += 1;
            match next + made == lane.total {
                true => _ = PeekMut::pop(first),
                false => *first = Reverse((lane.due(elapsed), self.turns, at)),
            }
        }
    }

    /// Credits each lane with what the port took of the burst, and frees the rest.
    #[inline]
    fn settle_burst(&mut self, elapsed: Option<u64>) {
        let mut left = self.burst.len();
        self.burst.clear();
        for (at, count) in self.runs.drain(..).rev() {
            let (lane, untaken) = (&mut self.lanes[at], left.min(count));
            (left, lane.sent.packets) =
                (left - untaken, lane.sent.packets + (count - untaken) as u64);
            lane.sent.nanos = elapsed.map_or(lane.sent.nanos, |elapsed| lane.own_time(elapsed));
            if let Some(meters) = &self.meters {
                meters[lane.number].packets.store(lane.sent.packets, Relaxed);
            }
        }
    }

    #[cold]
    fn finish(&mut self, tx: &mut TxQueue, elapsed: u64) -> Result<()> {
        let ended = *self.ended.get_or_insert(elapsed);
        self.settle_burst(Some(elapsed));
        for Reverse((.., at)) in self.waiting.drain() {
            let lane = &mut self.lanes[at];
            lane.sent.nanos = lane.own_time(elapsed);
        }
        // Flat out, the rate is that at which packets left the ring.
        if let [lane] = &mut self.lanes[..]
            && !lane.schedule.load.is_paced()
        {
            lane.sent.nanos = lane.own_time(elapsed);
        }
        let given_up = elapsed >= self.cut_off.max(ended).saturating_add(LAST_WAIT);
        self.done = self.backlog.reclaim(tx, elapsed)? || given_up;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ringport::{HugePages, Port};

    use super::*;
    use crate::rate::Pace;
    use crate::sizes::Sizes;
    use crate::stream::Stream;

    /// Runs a sender on a clock that jumps by `leap()` beyond each wait. `check` gets each time
    /// and the number of packets sent by then.
    fn run(
        sizes: Sizes,
        load: Load,
        mut leap: impl FnMut() -> u64,
        mut check: impl FnMut(u64, u64),
    ) -> Sent {
        let pool = Pool::builder(1024).huge_pages(HugePages::Off).build().unwrap();
        let (_port, mut queues) = Port::builder("null:rx=off").open(&pool).unwrap();
        let _cache = pool.thread_cache();
        let traffic = Arc::new(Stream::new().sizes(sizes).example());
        let mut sender =
            Sender::new(vec![Lane::new(0, &traffic, load, Share::WHOLE, 1, 2048, 256)], None);
        let mut now = 0;
        while !sender.is_done() {
            let wait = sender.step(&mut queues.tx[0], &pool, 0, now).unwrap();
            check(now, sender.taken());
            now += wait.unwrap_or(0) + leap();
        }
        sender.sent().next().unwrap().1
    }

    #[test]
    fn late_wake_ups_do_not_add_up_over_a_million_packets() {
        let mut state = 1u64;
        let oversleep = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % 20_000
        };
        let pace = Some(Pace::Packets(300_000.0));
        let load = Load { pace, count: Some(1_000_000), ..Load::default() };
        let sent = run(Sizes::Range(64, 64), load, oversleep, |now, sent| {
            let due = |time: u64| (time * 3 / 10_000 + 1).min(1_000_000);
            assert!(sent <= due(now + 1), "early: {sent} at {now}");
            assert!(sent >= due(now.saturating_sub(1)), "late: {sent} at {now}");
        });
        assert_eq!((sent.packets, sent.delayed), (1_000_000, 0));
        assert!(sent.nanos.abs_diff(3_333_330_000) < 20_000, "{sent:?}");
    }

    #[test]
    fn a_bit_rate_holds_for_mixed_sizes() {
        for sizes in [Sizes::Imix, Sizes::Range(64, 1518)] {
            let load =
                Load { pace: Some(Pace::Bits(1e9)), nanos: Some(SECOND / 4), ..Load::default() };
            let sent = run(sizes, load, || 700, |_, _| {});
            assert!((0.0..12_304.0).contains(&(sent.wire_bits - 2.5e8)), "{sent:?}");
            assert_eq!(sent.next_turn, sent.wire_bits as u64);
        }
    }

    #[test]
    fn a_rate_and_a_duration_make_an_exact_count() {
        for (rate, count) in [(3.0, 6), (1000.0, 2000), (0.4, 1), (7777.0, 15_554)] {
            let pace = Some(Pace::Packets(rate));
            let load = Load { pace, nanos: Some(2 * SECOND), ..Load::default() };
            assert_eq!(run(Sizes::Range(64, 64), load, || 5000, |_, _| {}).packets, count);
        }
    }

    #[test]
    fn each_of_many_streams_keeps_its_own_rate_start_and_end_beside_one_that_is_flat_out() {
        let pool = Pool::builder(1024).huge_pages(HugePages::Off).build().unwrap();
        let (_port, mut queues) = Port::builder("null:rx=off").open(&pool).unwrap();
        let (_cache, traffic) = (pool.thread_cache(), Arc::new(Stream::new().example()));
        let load = |number: u64| Load {
            pace: (number > 0).then_some(Pace::Packets(1000.0 * number as f64)),
            start: number * SECOND / 1000,
            nanos: Some(SECOND / 10),
            ..Load::default()
        };
        let lane = |it: usize| Lane::new(it, &traffic, load(it as u64), Share::WHOLE, 1, 2048, 256);
        let (mut sender, mut now) = (Sender::new((0..100).map(lane).collect(), None), 0);
        while !sender.is_done() {
            now += sender.step(&mut queues.tx[0], &pool, 0, now).unwrap().unwrap_or(0) + 50_000;
        }
        for (number, sent) in sender.sent().skip(1) {
            assert_eq!((sent.packets, sent.delayed), (100 * number as u64, 0));
            assert!(sent.next_turn == SECOND / 10 && sent.worst_lag < 500_000, "{sent:?}");
        }
        assert!(sender.sent().next().unwrap().1.packets > 100_000);
    }

    #[test]
    fn a_sender_that_cannot_keep_up_stops_on_time_and_shows_it() {
        let load = Load { pace: Some(Pace::Packets(1e6)), nanos: Some(SECOND), ..Load::default() };
        let sent = run(Sizes::Range(64, 64), load, || 1_000_000, |_, _| {});
        assert_eq!((sent.packets, sent.nanos), (1 + 1049 * 256, 1_050_000_000));
        assert_eq!(sent.packets + sent.withheld, 1_000_000);
        assert!(
            sent.worst_lag > SECOND / 2 && sent.blocked == 0 && sent.delayed > 268_000,
            "{sent:?}"
        );
    }
}
