//! A test's settings, and running its searches on a tester.

use std::time::Duration;

use ringport::BitRate;
use serde::Serialize;

use super::back_to_back::{self, BackToBack};
use super::mix::Mix;
use super::search::{Search, Throughput};
use super::trial::Trial;
use crate::error::{Error, ErrorKind, Result};
use crate::profile::Profile;
use crate::rate::{Rate, per_second};
use crate::report::{Report, StreamReport};
use crate::sizes::Sizes;
use crate::stream::Stream;
use crate::supervisor::Supervisor;
use crate::tester::Tester;
use crate::tester::trial::Wait;

const STANDARD_SIZES: [usize; 7] = [64, 128, 256, 512, 1024, 1280, 1518];
const SHORTEST_TRIAL: Duration = Duration::from_millis(10);
const FINEST_PRECISION: f64 = 1e-4;
const FINEST_STEP: f64 = 0.01;
/// For a check before the link is up.
const ANY_LINK: BitRate = BitRate(1_000_000_000);

/// The results for one frame size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SizeReport {
    /// The size, or else `imix`, a range such as `64-1518`, or `profile`.
    pub name: String,
    /// With the FCS; the mean, if there are several.
    pub size: usize,
    /// The highest rate at which nothing was lost.
    pub zero_loss: Throughput,
    /// The highest at which the loss was within the tolerance.
    pub partial_loss: Throughput,
    /// Trials from the highest rate down.
    pub loss_curve: Vec<Trial>,
    /// `None` unless it was asked for.
    pub back_to_back: Option<BackToBack>,
    /// Every trial, in the order in which they were made.
    pub trials: Vec<Trial>,
}

/// What a [`Test`] has just finished.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A trial.
    Trial(&'a Trial),
    /// All trials of a frame size.
    Size(&'a SizeReport),
}

/// The settings of an RFC 2544 test. Shares are from 0 to 1.
#[derive(Clone, Debug)]
#[must_use]
pub struct Test {
    profile: Profile,
    sizes: Vec<usize>,
    /// Tested after the single sizes. `None` leaves each stream its own.
    mixes: Vec<Option<Sizes>>,
    repeats: u32,
    duration: Duration,
    max_rate: Option<Rate>,
    loss_tolerance: f64,
    precision: f64,
    step: f64,
    wait: Duration,
}

impl Test {
    /// A test with the headers of `stream`, whose sizes, rate and end are not used.
    pub fn new(stream: Stream) -> Self {
        let smallest = stream.smallest_size();
        let mut sizes = Vec::from(STANDARD_SIZES.map(|size| size.max(smallest)));
        sizes.dedup();
        let has_own = stream.headers.frames.is_some();
        let test = Self::of_profile(stream.rate(Rate::Max).into());
        if has_own { test } else { test.sizes(&sizes) }
    }

    /// A test of the mix that `profile` is: its streams keep their sizes, and their rates are their
    /// shares of each trial. Their starts, ends, bursts and ramps are not used.
    pub fn of_profile(profile: Profile) -> Self {
        Self {
            profile,
            sizes: Vec::new(),
            mixes: vec![None],
            repeats: 0,
            duration: Duration::from_secs(5),
            max_rate: None,
            loss_tolerance: 0.005,
            precision: 0.005,
            step: 0.1,
            wait: Duration::from_secs(2),
        }
    }

    /// Frame sizes with the FCS, for every stream. If there are none, it stays as it was.
    pub fn sizes(self, sizes: &[usize]) -> Self {
        self.mixes(&Vec::from_iter(sizes.iter().map(|&size| Sizes::Range(size, size))))
    }

    /// The same, where a row may also be IMIX or a range. Those come after the single sizes.
    pub fn mixes(self, rows: &[Sizes]) -> Self {
        let single = |sizes: &Sizes| match *sizes {
            Sizes::Range(first, last) if first == last => Some(first),
            _ => None,
        };
        let mixes = rows.iter().filter(|it| single(it).is_none()).map(|&it| Some(it)).collect();
        let sizes = rows.iter().filter_map(single).collect();
        if rows.is_empty() { self } else { Self { sizes, mixes, ..self } }
    }

    /// Also finds the longest burst that passes whole, so many times over. The RFC asks for 50.
    pub fn back_to_back(self, repeats: u32) -> Self {
        Self { repeats, ..self }
    }

    /// The length of each trial, from 10 ms; by default 5 s. The RFC asks for 60 s.
    pub fn duration(self, duration: Duration) -> Self {
        Self { duration, ..self }
    }

    /// The highest rate to try; by default the link's speed, or else all that can be sent.
    pub fn max_rate(self, rate: Rate) -> Self {
        Self { max_rate: Some(rate), ..self }
    }

    /// The share that the partial-loss search may lose; by default 0.005.
    pub fn loss_tolerance(self, loss_tolerance: f64) -> Self {
        Self { loss_tolerance, ..self }
    }

    /// A search ends when its bounds are within this share, from 0.0001; by default 0.005.
    pub fn precision(self, precision: f64) -> Self {
        Self { precision, ..self }
    }

    /// The step of the frame-loss curve, from 0.01; by default 0.1. With 0 there is no curve.
    pub fn step(self, step: f64) -> Self {
        Self { step, ..self }
    }

    /// How long to wait for missing packets after each trial; by default 2 s.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// How many [`SizeReport`]s a whole test gives.
    pub fn rows(&self) -> usize {
        self.sizes.len() + self.mixes.len()
    }

    fn all_mixes(&self, link: Option<BitRate>) -> Result<Vec<Mix>> {
        let sizes = self.sizes.iter().map(|&size| Some(Sizes::Range(size, size)));
        sizes.chain(self.mixes.clone()).map(|it| Mix::new(&self.profile, it, link)).collect()
    }

    /// As [`Tester::connect`]. [`run`](Self::run) does this itself.
    pub fn connect(&self, tester: &mut Tester, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.check_on(tester)?;
        for mix in self.all_mixes(Some(ANY_LINK))? {
            // Only now is it known how large the answers are.
            let profile = mix.profile(None, self.duration, None);
            tester.connect_profile(&profile, supervisor).and_then(|()| tester.legs(&profile))?;
        }
        Ok(())
    }

    /// As [`check`](Self::check) and [`Tester::check`], and returns the number of flows.
    pub fn check_on(&self, tester: &Tester) -> Result<u64> {
        self.check().and(tester.need_measuring())?;
        let check = |mix: &Mix| tester.check_profile(&mix.profile(None, self.duration, None));
        self.all_mixes(Some(ANY_LINK))?.iter().try_fold(0, |_, mix| check(mix))
    }

    /// The single frame sizes that will be tested, in order.
    pub fn frame_sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// Refuses settings that no tester could run.
    pub fn check(&self) -> Result<()> {
        let is_short = self.duration < SHORTEST_TRIAL;
        let bad_precision = !(FINEST_PRECISION..).contains(&self.precision);
        let bad_step = self.step != 0.0 && !(FINEST_STEP..).contains(&self.step);
        let bad_tolerance = !(0.0..=1.0).contains(&self.loss_tolerance);
        Error::first_setting([
            (is_short, "duration is too short for a trial", "give 10ms or more"),
            (bad_precision, "precision is too fine", "give 0.01% or more"),
            (bad_step, "step is too fine", "give 1% or more"),
            (bad_tolerance, "loss-tolerance is out of range", "give a share from 0 to 1"),
        ])?;
        self.all_mixes(Some(ANY_LINK)).map(drop)
    }

    /// Tests each size in turn. What was found before a failure has gone to `progress`.
    ///
    /// It fails if a link goes down, the supervisor says stop, or no frame of some size comes back.
    pub fn run(
        &self,
        tester: &mut Tester,
        supervisor: &mut dyn Supervisor,
        mut progress: impl FnMut(Progress<'_>),
    ) -> Result<Vec<SizeReport>> {
        self.connect(tester, supervisor)?;
        let link = tester.link_speed();
        let ceiling = self.max_rate.or(link.map(|_| Rate::Share(1.0))).unwrap_or(Rate::Max);
        let ceiling = ceiling.pace(link)?;
        let (mut reports, mut silent) = (Vec::new(), Vec::new());
        for mix in self.all_mixes(link)? {
            let ceiling = ceiling.map(|pace| pace.packets(mix.wire_bits));
            let report = self.search(&mix, ceiling, |asked, count| {
                let trial = self.trial(tester, &mix, asked, count, supervisor);
                trial.inspect(|trial| progress(Progress::Trial(trial)))
            })?;
            progress(Progress::Size(&report));
            if report.trials.iter().all(|trial| trial.lost >= trial.packets) {
                if reports.is_empty() {
                    let cause = "no packet came back at any rate";
                    let remedy = "check the cables, and that the device forwards these addresses";
                    return Err(Error::new(ErrorKind::NothingReturned, cause).with_remedy(remedy));
                }
                silent.push(mix.name);
            }
            reports.push(report);
        }
        if silent.is_empty() {
            return Ok(reports);
        }
        let cause = format!("no packet of {} bytes came back at any rate", silent.join(", "));
        Err(Error::failed(cause).with_remedy("check the device and its MTU"))
    }

    fn search(
        &self,
        mix: &Mix,
        ceiling: Option<f64>,
        mut run: impl FnMut(Option<f64>, Option<u64>) -> Result<Trial>,
    ) -> Result<SizeReport> {
        let mut search = Search::new(ceiling, |asked| run(asked, None));
        let zero_loss = search.throughput(0.0, self.precision)?;
        let partial_loss = search.throughput(self.loss_tolerance, self.precision)?;
        let loss_curve = if self.step > 0.0 { search.loss_curve(self.step)? } else { Vec::new() };
        let (top, mut trials) = (search.first()?, search.trials);
        let whole = (top.rate() * self.duration.as_secs_f64()) as u64;
        let bursts = |frames| run(ceiling, Some(frames)).inspect(|it| trials.push(it.clone()));
        let back_to_back = (self.repeats > 0)
            .then(|| back_to_back::search(&top, whole, (self.repeats, self.precision), bursts))
            .transpose()?;
        let (name, size) = (mix.name.clone(), mix.size);
        Ok(SizeReport { name, size, zero_loss, partial_loss, loss_curve, back_to_back, trials })
    }

    /// With a `count` it is a burst, after which the device gets the whole wait to recover.
    fn trial(
        &self,
        tester: &mut Tester,
        mix: &Mix,
        asked: Option<f64>,
        count: Option<u64>,
        supervisor: &mut dyn Supervisor,
    ) -> Result<Trial> {
        let wait = if count.is_some() { Wait::Full(self.wait) } else { Wait::AtMost(self.wait) };
        let Report { sent, received, flaw, streams, directions, .. } =
            tester.run_and_wait(&mix.profile(asked, self.duration, count), wait, supervisor)?;
        flaw.map_or(Ok(()), Err)?;
        let offered = |StreamReport { sent, direction, .. }: &StreamReport| {
            per_second((sent.packets + sent.unsent) as f64, sent.seconds) / mix.share_of(*direction)
        };
        let offered = directions.iter().map(offered).reduce(f64::min).unwrap_or(0.0);
        let received = received.unwrap_or_default();
        Ok(Trial {
            size: mix.size,
            asked,
            offered,
            packets: sent.packets + sent.unsent,
            lost: received.lost + sent.unsent,
            unsent: sent.unsent,
            missed: received.missed,
            // A sender that never kept up made no bursts to catch up.
            delayed: if asked.is_none_or(|it| offered < it / 2.0) { 0 } else { sent.delayed },
            limited_by: sent.limited_by,
            latency_ns: received.latency_ns,
            jitter_ns: received.jitter_ns,
            test: if count.is_some() { "back_to_back" } else { "throughput" },
            repeated: false,
            directions,
            streams,
            mean_wire_bits: Some(mix.wire_bits),
        })
    }
}
