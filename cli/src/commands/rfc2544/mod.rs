//! `ringport rfc2544`: throughput, latency and frame loss over a list of frame sizes.

mod page;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use ringport::Spec;
use ringport_traffic::rfc2544::{Progress, Test, Trial};
use ringport_traffic::{Addresses, Direction, Error, ErrorKind, Rate, Sizes};

use self::report::Report;
use crate::failure::{Failure, Result};
use crate::files::{self, Use};
use crate::ports::PoolSettings;
use crate::session::RunSettings;
use crate::traffic::baseline::BaselineSettings;
use crate::traffic::open::Plan;
use crate::traffic::profile::{StreamSettings, Streams};
use crate::traffic::settings::{FrameSettings, WorkerSettings, with};
use crate::traffic::setup::Provenance;
use crate::traffic::text::{note_meaning, percent};
use crate::traffic::values::{parse_rate, parse_share, parse_sizes};
use crate::units::{count_in, grouped, parse_duration, scaled};
use crate::{output, signals};

/// A range could be meant as a mix, or as each of its sizes in turn.
fn parse_size(text: &str) -> std::result::Result<Sizes, String> {
    match parse_sizes(text)? {
        Sizes::Range(first, last) if first < last => {
            Err("write single sizes or imix, like 64,512,imix".into())
        }
        sizes => Ok(sizes),
    }
}

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The port that sends to the device
    tx_port: String,
    /// The port that receives from it, which may be the same one
    rx_port: String,
    /// Frame sizes with the FCS, or imix [default: 64,128,256,512,1024,1280,1518]
    #[arg(long, visible_alias = "size", value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<Sizes>,
    /// Test this file's streams together, with their own sizes and their rates as their shares
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Also find the longest burst at the highest rate that loses nothing
    #[arg(long)]
    back_to_back: bool,
    /// How many times to find it; the RFC asks for 50
    #[arg(long, value_name = "N", default_value = "1", requires = "back_to_back", value_parser = count_in(1..=1000u32))]
    repeats: u32,
    /// Also answer ARP and neighbour discovery for these, such as a next hop; may be repeated
    #[arg(long, value_name = "RANGE")]
    address: Vec<Addresses>,
    /// The length of each trial; the RFC asks for 60s
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
    /// The highest rate to try [default: the link's speed, or else all that the tester can send]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    max_rate: Option<Rate>,
    /// The loss that the partial-loss search allows
    #[arg(long, value_name = "SHARE", default_value = "0.5%", value_parser = parse_share)]
    loss_tolerance: f64,
    /// A search ends when its bounds are this close
    #[arg(long, value_name = "SHARE", default_value = "0.5%", value_parser = parse_share)]
    precision: f64,
    /// The step of the frame-loss curve; 0 leaves it out
    #[arg(long, value_name = "SHARE", default_value = "10%", value_parser = parse_share)]
    step: f64,
    /// How long to wait for missing packets after each trial
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    wait: Duration,
    /// The title of the page, and a column of the CSV
    #[arg(long, value_name = "TEXT", default_value = "RFC 2544 test", allow_hyphen_values = true)]
    title: String,
    /// Write the results as a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Print a line of JSON, and the table on standard error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    frames: FrameSettings,
    #[command(flatten)]
    baseline: BaselineSettings,
    #[command(flatten)]
    workers: WorkerSettings,
    #[command(flatten)]
    pool: PoolSettings,
}

impl Settings {
    fn test(&self, streams: &Streams) -> Result<Test> {
        let test = match &self.profile {
            Some(_) => Test::of_profile(streams.profile()?),
            None => Test::new(streams.all[0].0.clone()),
        };
        Ok(with(test, self.max_rate, Test::max_rate)
            .mixes(&self.sizes)
            .back_to_back(if self.back_to_back { self.repeats } else { 0 })
            .duration(self.duration)
            .loss_tolerance(self.loss_tolerance)
            .precision(self.precision)
            .step(self.step)
            .wait(self.wait))
    }

    fn check_files(&self, inputs: Vec<Use>) -> Result<()> {
        let mut uses = Use::of_tester(&self.tx_port, Some(&self.rx_port));
        for (flag, path) in [("--html", &self.html), ("--csv", &self.csv)] {
            uses.extend(path.iter().map(|it| Use::output(format!("{flag} {}", it.display()), it)));
        }
        uses.extend(inputs.into_iter().chain(self.baseline.input()));
        files::check_distinct(&uses, self.json)?;
        self.html.iter().chain(&self.csv).try_for_each(|path| output::check_writable(path))
    }

    fn save(&self, report: &Report) -> Result<()> {
        let write = |path: &Option<PathBuf>, text: String| {
            path.as_ref().map_or(Ok(()), |path| output::write_file(path, text))
        };
        write(&self.html, page::html(report)).and(write(&self.csv, report.csv()))
    }
}

/// Says how a trial of the size with this `number`, of so many `sizes`, went.
fn note(trial: &Trial, number: usize, sizes: usize) {
    let (size, lost, packets) = (trial.size, grouped(trial.lost), grouped(trial.packets));
    let limit = trial.limited_by.map(|limit| format!(", held back by the {}", limit.name()));
    output::note(format_args!(
        "[{number}/{sizes}] {size} bytes at {:>11}: lost {lost} of {packets} ({}){}",
        scaled(trial.rate(), "pps"),
        percent(trial.loss()),
        limit.unwrap_or_default()
    ));
}

pub fn run(settings: &Settings) -> Result<()> {
    let Settings { workers, pool, json, .. } = settings;
    let flags =
        StreamSettings::of_flags(&settings.frames, &Default::default(), &Default::default());
    // No trial is that long, and a profile's ramps must have some end.
    let streams =
        Streams::new(settings.profile.as_deref(), flags, Some(Duration::from_secs(1 << 32)))?;
    let (test, both_ways) =
        (settings.test(&streams)?, streams.all.iter().any(|it| it.0.goes(Direction::Reverse)));
    test.check()?;
    settings.check_files(streams.inputs)?;
    let baseline = settings.baseline.read("rfc2544")?;
    let run = &RunSettings { interval: Some(Duration::ZERO), json: *json, ..Default::default() };
    let (tx, rx) = (Some(&*settings.tx_port), Some(&*settings.rx_port));
    let (mut pinned, tester) =
        Plan { tx, rx, card_rate: None, both_ways, workers, pool, run }.open()?;
    let mut tester = tester.answer_for(settings.address.clone()).build()?;
    let flows = test.check_on(&tester)?;
    pinned.session.announce();
    note_meaning("--max-rate", settings.max_rate);
    test.connect(&mut tester, &mut pinned)?;
    let link = tester.link_speed();
    // A refusal comes with no report.
    settings.max_rate.unwrap_or_default().on_link(link)?;
    let mut report = Report {
        title: settings.title.clone(),
        tx_port: Spec::redact(&settings.tx_port),
        rx_port: Spec::redact(&settings.rx_port),
        trial_seconds: settings.duration.as_secs_f64(),
        loss_tolerance: settings.loss_tolerance,
        flows,
        link_bits_per_second: link.map(|speed| speed.0),
        clock: tester.clock(),
        both_ways,
        provenance: Provenance::new(&pinned),
        ..Report::default()
    };
    let outcome = test.run(&mut tester, &mut pinned, |progress| match progress {
        Progress::Trial(trial) => note(trial, report.sizes.len() + 1, test.rows()),
        Progress::Size(size) => report.sizes.push(size.clone()),
        _ => {}
    });
    let failure = outcome.as_ref().err().map(Error::kind);
    report.complete =
        report.sizes.len() == test.rows() && failure != Some(ErrorKind::NothingReturned);
    let outcome = outcome.map(drop).map_err(Failure::from);
    let mut summary = pinned.finish(tester);
    // The limit was a trial's, and is no reason to give up on the reader of a report.
    signals::set_time_limit(None);
    // An earlier run's files are worth more than empty ones.
    let saved = if report.sizes.is_empty() { Ok(()) } else { settings.save(&report) };

    summary.insert("rfc2544", &report);
    summary.insert("streams", report.totals());
    let compared = baseline.map_or(Ok(()), |baseline| baseline.judge(&mut summary));
    let outcome = summary.print(settings.json, outcome.and(saved).and(compared));
    outcome.and(output::print_beside(settings.json, report.text()))
}
