//! Measuring the traffic of a generator that runs elsewhere.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Run, Tester};
use crate::checker::{Checker, Ids, Tally};
use crate::error::{Error, Result};
use crate::report::{Basis, ReceiveReport, Report, SendReport};
use crate::supervisor::Supervisor;
use crate::worker::Quota;

/// What [`Tester::listen`] expects, and when it ends.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sink {
    count: Option<u64>,
    duration: Option<Duration>,
    expected: Option<u64>,
    announces: bool,
}

impl Sink {
    /// Goes on until the port's input ends, or the supervisor says stop.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends after exactly this many frames, of the test or not.
    pub fn count(self, count: u64) -> Self {
        Self { count: Some(count), ..self }
    }

    /// Ends at the supervisor's first tick after this long.
    pub fn duration(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// How many packets were sent. Without it, those lost at either end of a run go unseen.
    pub fn expected(self, packets: u64) -> Self {
        Self { expected: Some(packets), ..self }
    }

    /// Sends a frame to itself every 10 s, so that a switch does not flood the traffic.
    pub fn announce(self, announces: bool) -> Self {
        Self { announces, ..self }
    }
}

impl Tester {
    /// Measures any generator's streams. The supervisor's stop is an ordinary end, and no flaw.
    pub fn listen(&mut self, sink: &Sink, supervisor: &mut dyn Supervisor) -> Result<Report> {
        self.partial_report = None;
        self.need_measuring()?;
        let end = self.ends.len() - 1;
        self.start_checking(end, || Checker::new(Ids::ALL, &[true]));
        self.ends[end].announce_on(sink.announces.then_some([None; 2]));
        self.announced = None;
        let start = Instant::now();
        let outcome =
            self.run_workers(supervisor, Run { quota: sink.count, ..Run::default() }, |shared| {
                shared.inputs.load(Relaxed) > 0
                    && !shared.quota.as_ref().is_some_and(Quota::is_spent)
                    && sink.duration.is_none_or(|duration| start.elapsed() < duration)
            });
        let (checkers, missed) = (self.take_checkers(end), self.ends[end].take_missed());
        let tally = Tally::sum(checkers.into_iter().filter_map(|mut checker| {
            let Checker { corrupt, foreign, .. } = checker;
            Some(Tally { corrupt, foreign, ..checker.tallies.pop()?? })
        }));
        // A count that is too low must not hide the gaps that were seen.
        let expected = sink.expected.unwrap_or(0).max(tally.spanned());
        let report = Report {
            sent: SendReport::default(),
            received: Some(ReceiveReport::new(&tally, expected, missed, self.clock())),
            streams: Vec::new(),
            directions: Vec::new(),
            flaw: self.take_flaw(false),
            basis: if sink.expected.is_some() { Basis::Count } else { Basis::Gaps },
        };
        self.conclude(report, outcome)
    }

    pub(crate) fn need_measuring(&self) -> Result<()> {
        let refusal = || Error::config("the tester measures on no port", "give it one");
        self.measured().map(drop).ok_or_else(refusal)
    }
}
