//! `ringport gen`: sends test traffic, and with `--rx` measures what comes back.

mod page;

use std::path::PathBuf;
use std::time::Duration;

use ringport::BitRate;
use ringport_traffic::{Addresses, Direction, Report, Stream, Thresholds};

use crate::failure::{Failure, Result};
use crate::files::{self, Use};
use crate::ports::PoolSettings;
use crate::session::RunSettings;
use crate::traffic::baseline::BaselineSettings;
use crate::traffic::open::Plan;
use crate::traffic::profile::{StreamSettings, Streams};
use crate::traffic::settings::{FrameSettings, LoadSettings, WorkerSettings};
use crate::traffic::setup::Provenance;
use crate::traffic::text;
use crate::traffic::verdict::{self, ThresholdSettings};
use crate::{output, signals, units};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const MOST_BREACHES_SHOWN: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
enum Pacer {
    /// Each packet is sent at its own deadline
    #[default]
    Software,
    /// The card's rate limiter spaces the packets
    Card,
}

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The port to send on, such as rdma:mlx5_0 or pcap:out=test.pcap
    port: String,
    /// Measure loss and latency on this port, which may be the same one
    #[arg(long, value_name = "PORT")]
    rx: Option<String>,
    /// Send this file's streams. The flags hold for those that lack the same key
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Also answer ARP and neighbour discovery for these, such as a next hop; may be repeated
    #[arg(long, value_name = "RANGE")]
    address: Vec<Addresses>,
    /// What keeps to the rate
    #[arg(long, value_name = "BY", value_enum, default_value_t, ignore_case = true)]
    pace: Pacer,
    /// How long --rx goes on after the last packet has left
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = units::parse_duration)]
    wait: Duration,
    /// Write the results as a page with plots over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The title of that page
    #[arg(long, value_name = "TEXT", default_value = "Traffic test", allow_hyphen_values = true)]
    title: String,
    /// As --json, and before that a line with each stream's counts for each --interval
    #[arg(long)]
    json_intervals: bool,
    #[command(flatten)]
    load: LoadSettings,
    #[command(flatten)]
    frames: FrameSettings,
    #[command(flatten)]
    thresholds: ThresholdSettings,
    #[command(flatten)]
    baseline: BaselineSettings,
    #[command(flatten)]
    workers: WorkerSettings,
    #[command(flatten)]
    pub run: RunSettings,
    #[command(flatten)]
    pool: PoolSettings,
}

impl Settings {
    /// Whether it may be one that passes or fails.
    pub fn is_a_test(&self) -> bool {
        self.thresholds.are_set() || self.profile.is_some() || self.baseline.baseline.is_some()
    }

    fn streams(&self) -> Result<Streams> {
        let mut flags = StreamSettings::of_flags(&self.frames, &self.load, &self.thresholds);
        flags.count = self.run.count;
        let streams = Streams::new(self.profile.as_deref(), flags, self.run.duration)?;
        let needs_rx =
            self.frames.both_ways.then_some("--both-ways").or(self.thresholds.that_measures());
        let needs_rx =
            needs_rx.or(streams.all.iter().find_map(|it| it.1.thresholds.that_measures()));
        match needs_rx.filter(|_| self.rx.is_none()) {
            Some(flag) => {
                Err(Failure::usage(format!("{flag} has nothing to measure"), "add --rx PORT"))
            }
            None => Ok(streams),
        }
    }

    /// The card is told its rate as the port opens.
    fn card_rate(&self, stream: &Stream) -> Result<Option<BitRate>> {
        if self.pace == Pacer::Software {
            return Ok(None);
        }
        let refusal = Failure::usage("--pace card has no rate to keep", "add --rate");
        stream.card_rate(self.workers.link_speed)?.map(Some).ok_or(refusal)
    }

    fn check_files(&self, mut uses: Vec<Use>, json: bool) -> Result<()> {
        uses.extend(Use::of_tester(&self.port, self.rx.as_deref()));
        uses.extend(self.html.iter().map(|it| Use::output(format!("--html {}", it.display()), it)));
        uses.extend(self.baseline.input());
        files::check_distinct(&uses, json)?;
        self.html.iter().try_for_each(|path| output::check_writable(path))
    }

    /// A page alone gets about a hundred points.
    fn interval(&self) -> Option<Duration> {
        let for_plots = self.run.duration.map_or(Duration::from_millis(100), |it| it / 100);
        let usual = if self.json_intervals { Duration::from_secs(1) } else { for_plots };
        let interval = self.run.interval.filter(|it| !it.is_zero()).unwrap_or(usual);
        (self.json_intervals || self.html.is_some()).then_some(interval.max(SHORTEST_INTERVAL))
    }
}

/// What each stream did not meet. With several, each is named.
fn breaches(report: &Report, limits: &[(Thresholds, &StreamSettings)]) -> Vec<String> {
    let mut breaches = Vec::new();
    for stream in &report.streams {
        let is_its =
            |it: &&(_, &StreamSettings)| it.1.name.as_ref().is_none_or(|it| *it == stream.name);
        let Some((thresholds, settings)) = limits.iter().find(is_its) else { continue };
        // A port's drops are known only for the whole of a direction.
        let total = report.directions.iter().find(|it| it.direction == stream.direction);
        let sent = total.map_or(Ok(()), |total| Thresholds::new().check_stream(report, total));
        let Err(breach) = sent.and_then(|()| thresholds.check_stream(report, stream)) else {
            continue;
        };
        let (name, direction, what) =
            (&stream.name, stream.direction.name(), settings.thresholds.failure(breach));
        breaches.push(if report.streams.len() > 1 {
            format!("stream `{name}`, {direction}: {what}")
        } else {
            what.to_string()
        });
    }
    breaches
}

pub fn run(settings: &Settings) -> Result<()> {
    let Settings { workers, pool, .. } = settings;
    let run =
        &RunSettings { json: settings.run.json || settings.json_intervals, ..settings.run.clone() };
    let mut streams = settings.streams()?;
    let profile = streams.profile()?;
    settings.check_files(std::mem::take(&mut streams.inputs), run.json)?;
    let baseline = settings.baseline.read("gen")?;
    let (tx, rx) = (Some(&*settings.port), settings.rx.as_deref());
    let (card_rate, both_ways) =
        (settings.card_rate(&streams.all[0].0)?, profile.goes(Direction::Reverse));
    let (mut pinned, tester) = Plan { tx, rx, card_rate, both_ways, workers, pool, run }.open()?;
    let tester = tester.wait(settings.wait).interval(settings.interval());
    let mut tester = tester.answer_for(settings.address.clone()).build()?;
    tester.check_profile(&profile)?;
    pinned.session.announce();
    pinned.intervals.prints = settings.json_intervals;
    for (flag, rate) in [
        ("--rate", settings.load.rate),
        ("--ramp-to", settings.load.ramp_to),
        ("--min-rate", settings.thresholds.min_rate),
    ] {
        text::note_meaning(flag, rate);
    }
    tester.connect_profile(&profile, &mut pinned)?;
    let limits = streams.all.iter().map(|(_, it)| Ok((it.thresholds.on(&tester)?, it)));
    let (limits, made) = (limits.collect::<Result<Vec<_>>>()?, Provenance::new(&pinned));
    let result = tester.run_profile(&profile, &mut pinned);
    let (report, outcome) = verdict::found(&mut tester, result)?;

    let intervals = std::mem::take(&mut pinned.intervals);
    let mut summary = pinned.finish(tester);
    summary.seconds = report.sent.seconds;
    summary.insert("sent", &report.sent);
    summary.insert("streams", &report.streams);
    summary.insert("directions", &report.directions);
    summary.insert("date", &made.date);
    summary.insert("versions", &made.versions);
    summary.insert("setup", &made.setup);
    summary.remarks = text::sent(&report.sent);
    if let Some(received) = &report.received {
        summary.insert("received", received);
        summary.remarks.extend(text::received(received));
    }
    let breaches = breaches(&report, &limits);
    summary.remarks.extend(breaches.iter().skip(1).take(MOST_BREACHES_SHOWN).cloned());
    let verdict = breaches.into_iter().next().map_or(Ok(()), |first| Err(Failure::Run(first)));
    let flaw = report.flaw.clone().filter(|_| baseline.is_some());
    let whole = flaw.map_or(Ok(()), |flaw| Err(ringport_traffic::Error::from(flaw).into()));
    let compared = baseline.map_or(Ok(()), |baseline| baseline.judge(&mut summary));
    let outcome =
        outcome.and(verdict).and(whole).and(compared).and(intervals.failure.map_or(Ok(()), Err));

    let saved = settings.html.as_ref().map_or(Ok(()), |path| {
        signals::set_time_limit(None);
        let failure = outcome.as_ref().err().map(|failure| format!("Failed: {failure}"));
        let remarks = Vec::from_iter(failure.into_iter().chain(summary.remarks.iter().cloned()));
        output::write_file(
            path,
            page::html(&settings.title, &report, &remarks, &intervals.lines, &made),
        )
    });
    if report.streams.len() > 1 || settings.profile.is_some() {
        let totals =
            report.directions.iter().filter(|_| report.streams.len() > report.directions.len());
        summary
            .remarks
            .insert(0, output::table(&text::stream_rows(report.streams.iter().chain(totals)), 2));
    }
    summary.print(run.json, outcome.and(saved))
}
