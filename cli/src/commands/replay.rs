//! `ringport replay`: sends a file's packets.

use std::path::PathBuf;
use std::time::Duration;

use ringport::{BitRate, Event, MacAddr};
use ringport_traffic::{Addresses, Fcs, Mapping, Rate, Replay, ReplayReport, Rewrite};

use crate::failure::{Failure, Result};
use crate::ports::{self, PoolSettings};
use crate::session::{RunSettings, Session};
use crate::traffic::settings::with;
use crate::traffic::solo::SoloSettings;
use crate::traffic::supervisor::Pinned;
use crate::traffic::text::{explanation, note_meaning, percentiles, rates, shown};
use crate::traffic::values::{decimal, parse_rate};
use crate::units::{count_in, grouped, parse_count, parse_duration};
use crate::{output, spec};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// A pcap or pcapng file, packed with gzip, zstd or lz4 or not, or - for standard input
    file: PathBuf,
    /// The port to send on. Frames over its MTU are skipped and counted, never cut
    port: String,
    /// The file's timing: original, a multiple such as 2x or 0.5x, or max
    #[arg(long, default_value = "original", value_parser = parse_speed)]
    speed: f64,
    /// A fixed rate instead, such as 10G, 1.5Mpps or 50%
    #[arg(long, conflicts_with = "speed", value_parser = parse_rate)]
    rate: Option<Rate>,
    /// Play the file this many times; 0 is for ever
    #[arg(long = "loop", value_name = "N", default_value = "1", value_parser = parse_count::<u64>)]
    loops: u64,
    /// Shorten any longer gap in the file to this
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "rate")]
    max_gap: Option<Duration>,
    /// What to do with frames that the capture cut short
    #[arg(long, value_name = "FATE", default_value = "drop", ignore_case = true)]
    #[arg(value_parser = ["drop", "keep", "pad"])]
    truncated: String,
    /// What to do about an FCS that the file does not declare
    #[arg(long, value_name = "FATE", value_enum, default_value_t, ignore_case = true)]
    fcs: FcsFate,
    /// Send the servers' packets on this port, and the clients' on the first
    #[arg(long, value_name = "PORT")]
    split: Option<String>,
    /// The clients' addresses in the file [default: hosts that speak first, or to a server]
    #[arg(long, value_name = "RANGE", value_delimiter = ',', requires = "split")]
    clients: Vec<Addresses>,
    /// The speed that a rate in % is a share of [default: the link's]
    #[arg(long, value_name = "RATE")]
    link_speed: Option<BitRate>,
    #[command(flatten)]
    rewrite: RewriteSettings,
    #[command(flatten)]
    worker: SoloSettings,
    #[command(flatten)]
    pub run: RunSettings,
    #[command(flatten)]
    pool: PoolSettings,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum FcsFate {
    /// Remove the last four bytes of a record if they are a right FCS
    #[default]
    Auto,
    /// Remove them from every record
    Strip,
    /// Send each record whole
    Keep,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Rewriting")]
struct RewriteSettings {
    /// Move a prefix's addresses, such as 10.0.0.0/8=198.18.0.0/15; may be repeated
    #[arg(long, value_name = "FROM=TO", value_delimiter = ',')]
    map_ip: Vec<Mapping>,
    /// The source MAC address, or one for each port
    #[arg(long, value_name = "MAC", value_delimiter = ',')]
    src_mac: Vec<MacAddr>,
    /// The destination of frames that are not for a group, likewise
    #[arg(long, value_name = "MAC", value_delimiter = ',')]
    dst_mac: Vec<MacAddr>,
    /// Give the outer tag this id, and add a tag to frames that have none
    #[arg(long, value_name = "ID", value_parser = count_in(0..=4094u16))]
    vlan: Option<u16>,
    /// Remove all VLAN tags
    #[arg(long, conflicts_with = "vlan")]
    strip_vlan: bool,
    /// Shift the IP addresses in each loop, so that its flows are new
    #[arg(long)]
    unique_ip: bool,
}

impl RewriteSettings {
    fn rewrite(&self, ports: usize) -> Result<Rewrite> {
        if self.src_mac.len().max(self.dst_mac.len()) > ports {
            return Err(Failure::usage(
                "there are more MAC addresses than ports",
                "give one for each",
            ));
        }
        let pair = |macs: &[MacAddr]| Some([*macs.first()?, *macs.last()?]);
        let mut rewrite = self.map_ip.iter().copied().fold(Rewrite::new(), Rewrite::map);
        rewrite = with(rewrite, pair(&self.src_mac), Rewrite::source_macs);
        rewrite = with(rewrite, pair(&self.dst_mac), Rewrite::destination_macs);
        rewrite =
            with(rewrite, self.vlan.map(Some).or(self.strip_vlan.then_some(None)), Rewrite::vlan);
        Ok(rewrite.distinct_loops(self.unique_ip))
    }
}

fn parse_speed(text: &str) -> std::result::Result<f64, &'static str> {
    match &*text.trim().to_lowercase() {
        "original" => Ok(1.0),
        "max" => Ok(f64::INFINITY),
        text => decimal(text.strip_suffix(['x', '×']).unwrap_or(text))
            .filter(|factor| (1e-6..=1e9).contains(factor))
            .ok_or("write a speed like original, max, 2x or 0.5x"),
    }
}

fn lines(report: &ReplayReport) -> Vec<String> {
    let rates = rates(report.packets_per_second, report.bits_per_second);
    let loops =
        if report.loops > 1 { format!(" in {} loops", report.loops) } else { String::new() };
    let mut lines = vec![format!("replayed {} packets{loops}: {rates}", grouped(report.packets))];
    lines.extend(report.skipped.iter().map(|(&reason, &count)| {
        let why = match reason {
            "over_mtu" => "over the port's MTU; raise it, or capture with offloads off",
            "truncated" => "that the capture cut short; --truncated pad or keep sends them",
            "no_headroom" => "that had no room for a tag",
            "link_type" => "that Ethernet cannot carry",
            "too_long" => "larger than the pool",
            _ => "that are malformed",
        };
        format!("skipped {} {why}", grouped(count))
    }));
    if report.fcs_removed > 0 {
        let count = grouped(report.fcs_removed);
        lines.push(format!("removed an FCS from {count} records; --fcs keep sends them whole"));
    }
    if report.input_wait_seconds >= 0.001 {
        lines.push(format!(
            "waited {} for the input",
            shown((report.input_wait_seconds * 1e9) as u64)
        ));
    }
    if report.backward > 0 {
        lines.push(format!("{} went back in time, and had no gap", grouped(report.backward)));
    }
    lines.extend(report.lateness_ns.map(|lateness| format!("lateness: {}", percentiles(lateness))));
    lines.extend(report.limited_by.zip(report.lateness_ns).map(|(limit, lateness)| {
        format!("half were over {} late: {}", shown(lateness.p50), explanation(limit))
    }));
    lines
}

fn warn(event: Event) {
    // The summary counts those, and names the flag where the event names a port's key.
    if !matches!(event, Event::Truncated { dropped: true, .. }) {
        output::warn(event);
    }
}

pub fn run(settings: &Settings) -> Result<()> {
    let Settings { file, run, .. } = settings;
    let mut specs = Vec::from_iter([&settings.port].into_iter().chain(&settings.split).cloned());
    specs.iter().try_for_each(|port| spec::need_file(port, "out"))?;
    let rewrite = settings.rewrite.rewrite(specs.len())?;
    specs.push(format!("{},truncated={}", spec::for_file("in", file)?, settings.truncated));
    run.check_output(&Vec::from_iter(specs.iter().rev()))?;
    let mut found = settings.pool.probe(specs.iter().map(|it| ports::builder(it)).collect())?;
    if settings.loops != 1 && (file.as_os_str() == "-" || !file.is_file()) {
        return Err(Failure::usage("only a regular file can be looped", "save the input to one"));
    }
    if found.iter().rev().skip(1).any(|port| port.probe.tx_queues == 0) {
        return Err(Failure::usage("the port has no send queue", "leave out tx-queues=0"));
    }
    let cores = settings.worker.cores(&found)?;
    let pool = settings.pool.build(&found, 1, Replay::BUFFERS)?;
    let rate = match (settings.rate, settings.link_speed) {
        (Some(rate), speed @ Some(_)) => Some(rate.on_link(speed)?),
        (rate, _) => rate,
    };
    // The file is opened first, so that a bad one leaves the port alone.
    let replay = Replay::open(&pool, found.remove(specs.len() - 1).builder)?
        .fcs([Fcs::Auto, Fcs::Strip, Fcs::Keep][settings.fcs as usize])
        .rewrite(rewrite)
        .clients(settings.clients.clone())
        .speed(settings.speed)
        .rate(rate)
        .loops(settings.loops)
        .max_gap(settings.max_gap)
        .count(run.count)
        .duration(run.duration)
        .idle(settings.worker.idle.into())
        .on_event(warn);
    let (mut session, queues) = Session::open(pool, found, run)?;
    session.forget_duration();
    session.announce();
    note_meaning("--rate", settings.rate);
    // Unread receive queues would only count drops that mean nothing.
    let mut queues = Vec::from_iter(queues.into_iter().map(|mut it| it.tx.remove(0)));
    let ports = Vec::from_iter(session.ports.iter().filter_map(|slot| slot.share()));
    let mut pinned = Pinned::new(session, cores);
    let report = match (queues.remove(0), queues.pop()) {
        (first, Some(second)) => {
            replay.run_split([&ports[0], &ports[1]], [first, second], &mut pinned)?
        }
        (only, None) => replay.run(&ports[0], only, &mut pinned)?,
    };
    drop(ports);

    let mut outcome = report.error.clone().map_or(Ok(()), |error| Err(error.into()));
    if report.over_by_fcs > 0 && report.skipped.get("over_mtu") == Some(&report.over_by_fcs) {
        let count = grouped(report.over_by_fcs);
        let cause =
            format!("{count} records were not sent, being four bytes over the MTU, as with an FCS");
        outcome = Err(Failure::Run(cause + "; if they end in one, add --fcs strip"));
    }
    let mut summary = pinned.session.finish();
    summary.seconds = report.seconds;
    summary.remarks = lines(&report);
    summary.insert("replayed", report);
    summary.print(run.json, outcome)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speeds_read_as_typed() {
        for (text, factor) in [("Original", 1.0), ("2x", 2.0), ("0.5 X", 0.5), ("10", 10.0)] {
            assert_eq!(parse_speed(text), Ok(factor));
        }
        assert!(["", "0x", "-1x", "fast", "infx"].iter().all(|it| parse_speed(it).is_err()));
    }
}
