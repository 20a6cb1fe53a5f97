//! Sending streams once, and telling what became of each.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::{Run, Tester};
use crate::checker::{Checker, Ids, Tally};
use crate::error::Result;
use crate::meter::{Watch, Watched};
use crate::report::{Basis, ReceiveReport, Report, SendReport, StreamReport};
use crate::schedule::Load;
use crate::sender::{Lane, Sender, Sent};
use crate::stream::Direction;
use crate::supervisor::{Notice, Supervisor};
use crate::traffic::{Arrivals, Share, Traffic};

/// The most that is left of a wait for stragglers after a stop.
const WAIT_AFTER_STOP: Duration = Duration::from_millis(500);
/// The heads that a queue makes beforehand, for all its streams and for one.
const TABLES: (u64, u64) = (262_144, 65_536);

/// How long to go on receiving after the last packet has left.
#[derive(Clone, Copy)]
pub enum Wait {
    /// All of this, in which a duplicate may yet come.
    Full(Duration),
    /// Until everything is in, or this has passed.
    AtMost(Duration),
}

/// One stream in one direction.
pub struct Leg {
    /// The stream's place in its profile.
    pub stream: usize,
    pub name: String,
    pub direction: Direction,
    pub traffic: Arc<Traffic>,
    pub load: Load,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    WarmUp,
    /// To keep the frames as they arrive.
    Learning,
    Test,
}

/// What a trial found, even if it ended in a failure.
pub struct Findings {
    pub report: Report,
    /// By leg.
    pub arrivals: Vec<Arrivals>,
    pub outcome: Result<()>,
}

impl Tester {
    pub(super) fn trial(
        &mut self,
        legs: &[Leg],
        purpose: Purpose,
        wait: Wait,
        supervisor: &mut dyn Supervisor,
    ) -> Findings {
        let watched = |leg: &Leg| Watched {
            name: leg.name.clone(),
            direction: leg.direction,
            mean_wire_bits: leg.traffic.mean_wire_bits(),
            totals: [0; _],
        };
        let interval = self.settings.interval.filter(|_| purpose == Purpose::Test);
        let mut watch = interval.map(|it| Watch::new(it, legs.iter().map(watched).collect()));
        // Each trial has ids of its own, so a straggler from the last is not taken for one of its.
        let per_stream = self.ends.iter().map(|end| end.queues).max().unwrap_or(1);
        let ids = Ids { first: self.next_id, per_stream };
        self.next_id = ids.of(legs.len(), 0);
        let directions = [Direction::Forward, Direction::Reverse].into_iter();
        let directions =
            Vec::from_iter(directions.filter(|&way| legs.iter().any(|it| it.direction == way)));
        for &direction in &directions {
            self.begin(legs, direction, ids, purpose, &mut watch);
        }
        let before = Vec::from_iter((0..self.ends.len()).map(|end| self.confirmed(end)));

        let (Wait::Full(longest_wait) | Wait::AtMost(longest_wait)) = wait;
        let mut ends = legs.iter().map(|leg| Some(leg.load.start + leg.load.nanos?));
        let length = ends.try_fold(0, |last, end| Some(end?.max(last))).map(Duration::from_nanos);
        supervisor.notify(Notice::Sending(length.map(|it| it.saturating_add(longest_wait))));
        let (mut quiet_since, measures) = (None, self.measured().is_some());
        let outcome = self.run_workers(supervisor, Run { watch, ..Run::default() }, |shared| {
            if shared.senders.load(Acquire) > 0 {
                return true;
            }
            let waited = quiet_since.get_or_insert_with(Instant::now).elapsed();
            let missing = shared.received.load(Relaxed) < shared.taken.load(Relaxed);
            let is_cut_short = shared.stop_sending.load(Relaxed) && waited >= WAIT_AFTER_STOP;
            let is_wanted = missing || matches!(wait, Wait::Full(_));
            measures && is_wanted && waited < longest_wait && !is_cut_short
        });

        let mut arrivals = vec![Arrivals::new(); legs.len()];
        let (mut streams, mut totals, mut tallies) = (Vec::new(), Vec::new(), Vec::new());
        for direction in directions {
            let from = self.ends_of(direction).0;
            let confirmed = (self.confirmed(from) - before[from]).try_into().unwrap_or(0);
            let (own, total, tally) = self.end(legs, direction, confirmed, &mut arrivals);
            streams.extend(own);
            totals.push(total);
            tallies.push(tally);
        }
        streams.sort_by_key(|(number, _)| *number);
        let sent = SendReport::sum(totals.iter().map(|total| &total.sent));
        let missed = totals.iter().filter_map(|total| Some(total.received.as_ref()?.missed)).sum();
        let received = measures.then(|| {
            ReceiveReport::new(&Tally::sum(tallies), sent.packets, missed, self.clock())
                .over(sent.seconds)
        });
        let streams = streams.into_iter().map(|(_, report)| report).collect();
        let report =
            Report { sent, received, streams, directions: totals, flaw: None, basis: Basis::Sent };
        Findings { report, arrivals, outcome }
    }

    /// Gives one direction's queues their senders and checkers.
    fn begin(
        &mut self,
        legs: &[Leg],
        direction: Direction,
        ids: Ids,
        purpose: Purpose,
        watch: &mut Option<Watch>,
    ) {
        let ((from, to), buffer_size) = (self.ends_of(direction), self.pool.info().buffer_size);
        let wanted = Vec::from_iter(legs.iter().map(|leg| leg.direction == direction));
        let own = || legs.iter().enumerate().filter(|(_, leg)| leg.direction == direction);
        let table = (TABLES.0 / own().count() as u64).min(TABLES.1);
        let mut outputs =
            Vec::from_iter(self.outputs().filter(|it| it.carries_traffic && it.end == from));
        outputs.sort_by_key(|output| output.tx.index());
        let of = outputs.len() as u64;
        for (queue, output) in outputs.into_iter().enumerate() {
            let share = Share { index: queue as u64, of };
            let lane = |(number, leg): (usize, &Leg)| {
                let id = ids.of(number, queue);
                Lane::new(number, &leg.traffic, leg.load, share, id, buffer_size, table)
            };
            let meters = watch.as_mut().map(|watch| watch.meters(false));
            output.sender = Some(Sender::new(own().map(lane).collect(), meters));
        }
        self.start_checking(to, || {
            let mut checker = Checker::new(ids, &wanted);
            checker.meters = watch.as_mut().map(|watch| watch.meters(true));
            checker.samples = (purpose == Purpose::Learning).then(Vec::new);
            checker
        });
        // Drops from before the trial are not its own.
        self.ends[to].take_missed();
    }

    /// The frames that a port has confirmed, less those of ARP and the like.
    fn confirmed(&mut self, end: usize) -> i128 {
        let control: u64 =
            self.outputs().filter(|it| it.end == end).map(|it| it.control_frames).sum();
        i128::from(self.ends[end].port.stats().tx.packets) - i128::from(control)
    }

    /// Takes one direction's senders and checkers back. Gives the report of each of its legs, with
    /// that leg's number, and the report and the tally of them all.
    fn end(
        &mut self,
        legs: &[Leg],
        direction: Direction,
        confirmed: u64,
        arrivals: &mut [Arrivals],
    ) -> (Vec<(usize, StreamReport)>, StreamReport, Tally) {
        let ((from, to), clock) = (self.ends_of(direction), self.clock());
        let mut queues: Vec<Vec<Sent>> = vec![Vec::new(); legs.len()];
        for mut sender in
            self.outputs().filter(|it| it.end == from).filter_map(|it| it.sender.take())
        {
            sender.sent().for_each(|(number, sent)| queues[number].push(sent));
        }
        let (mut checkers, missed) = (self.take_checkers(to), self.ends[to].take_missed());
        for sample in checkers.iter_mut().filter_map(|checker| checker.samples.take()).flatten() {
            let flow =
                u64::from(sample.sequence) * self.ends[from].queues as u64 + sample.queue as u64;
            arrivals[sample.stream].insert(flow, sample.frame);
        }
        let (corrupt, foreign) =
            checkers.iter().fold((0, 0), |sum, it| (sum.0 + it.corrupt, sum.1 + it.foreign));
        let (measures, mut all) =
            (!checkers.is_empty(), Tally { corrupt, foreign, ..Tally::default() });
        let own =
            Vec::from_iter(legs.iter().enumerate().filter(|(_, leg)| leg.direction == direction));
        let report = |name: &str, sent: SendReport, tally: &Tally, missed| {
            let received = measures
                .then(|| ReceiveReport::new(tally, sent.packets, missed, clock).over(sent.seconds));
            StreamReport { name: name.into(), direction, sent, received, warm_up: 0 }
        };
        let mut reports = Vec::new();
        for &(number, leg) in &own {
            let tally = Tally::sum(checkers.iter_mut().filter_map(|it| it.tallies[number].take()));
            all.add(&tally);
            // A port does not say whose packets it dropped, or whose arrived corrupt.
            let (confirmed, tally, missed) =
                if own.len() == 1 { (confirmed, &all, missed) } else { (u64::MAX, &tally, 0) };
            let sent = SendReport::new(&queues[number], confirmed, &leg.load, leg.traffic.flows());
            reports.push((number, report(&leg.name, sent, tally, missed)));
        }
        let sent = SendReport::sum(reports.iter().map(|(_, it)| &it.sent)).confirmed(confirmed);
        (reports, report("total", sent, &all, missed), all)
    }
}
