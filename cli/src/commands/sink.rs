//! `ringport sink`: measures the traffic of a `gen` that runs elsewhere.

use ringport_traffic::{Addresses, Flaw, Sink};

use crate::failure::Result;
use crate::ports::PoolSettings;
use crate::session::RunSettings;
use crate::traffic::open::Plan;
use crate::traffic::settings::{WorkerSettings, with};
use crate::traffic::text;
use crate::traffic::verdict::{self, ThresholdSettings};
use crate::{signals, spec, units};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The port to receive on, such as rdma:mlx5_1 or pcap:in=test.pcap
    port: String,
    /// How many packets were sent; without it, those lost at either end of a run go unseen
    #[arg(long, value_name = "N", value_parser = units::parse_count::<u64>)]
    expect: Option<u64>,
    /// Answer ARP and neighbour discovery for an address, FIRST-LAST or a prefix; may be repeated
    #[arg(long, value_name = "RANGE")]
    address: Vec<Addresses>,
    /// Tell a switch where the port is, so that it does not flood; --address does so too
    #[arg(long)]
    announce: bool,
    #[command(flatten)]
    pub thresholds: ThresholdSettings,
    #[command(flatten)]
    workers: WorkerSettings,
    #[command(flatten)]
    pub run: RunSettings,
    #[command(flatten)]
    pool: PoolSettings,
}

pub fn run(settings: &Settings) -> Result<()> {
    let Settings { port, thresholds: flags, workers, pool, run, .. } = settings;
    let plan =
        Plan { tx: None, rx: Some(port), card_rate: None, both_ways: false, workers, pool, run };
    let (mut pinned, tester) = plan.open()?;
    let mut tester = tester.answer_for(settings.address.clone()).build()?;
    let thresholds = flags.on(&tester)?;
    pinned.session.announce();
    // The session keeps to the duration.
    let sink = with(with(Sink::new(), run.count, Sink::count), settings.expect, Sink::expected);
    let sink = sink.announce(settings.announce || !settings.address.is_empty());
    text::note_meaning("--min-rate", flags.min_rate);
    let result = tester.listen(&sink, &mut pinned);
    let (mut report, outcome) = verdict::found(&mut tester, result)?;
    let has_end = run.count.is_some() || run.duration.is_some() || spec::file(port, "in").is_some();
    if has_end && signals::is_stop_requested() {
        report.flaw = Some(Flaw::Interrupted);
    }
    let verdict = thresholds.check(&report).map_err(|breach| flags.failure(breach));

    let (mut summary, received) = (pinned.finish(tester), report.received.unwrap_or_default());
    summary.insert("received", &received);
    summary.remarks = text::received(&received);
    summary.print(run.json, outcome.and(verdict))
}
