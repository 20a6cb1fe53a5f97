//! `ringport capture`: copies a port's traffic to a file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use ringport::{Features, Medium, Packet, Receive, Spec};
use ringport_traffic::{Bpf, Capture, Decoded, Selection};
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::ports::{self, Found, PoolSettings};
use crate::session::{RunSettings, Session};
use crate::traffic::solo::SoloSettings;
use crate::traffic::supervisor::Pinned;
use crate::units::{grouped, parse_count, parse_duration};
use crate::{output, spec};

/// A card's receive ring is larger than usual, to ride out a slow write, and its send ring unused.
const CARD_RINGS: (usize, usize) = (4096, 256);

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// The port to listen on. Where the host uses it too, it keeps its traffic
    port: String,
    /// The file to write, or - for standard output. With --print it may be left out
    #[arg(required_unless_present = "print")]
    file: Option<PathBuf>,
    /// Keep only frames that match, such as "udp and dst port 53". It looks past VLAN tags
    #[arg(long)]
    filter: Option<String>,
    /// Keep only what tcpdump would for this expression. It needs libpcap
    #[arg(long, value_name = "EXPRESSION", conflicts_with = "filter")]
    bpf: Option<String>,
    /// Print a line for each frame
    #[arg(long)]
    print: bool,
    /// Also take what the host sends, which only a packet port can see
    #[arg(long)]
    outgoing: bool,
    /// Keep at most this many bytes of each frame [default: 262144]
    #[arg(long, value_name = "BYTES", value_parser = parse_count::<usize>)]
    snaplen: Option<usize>,
    /// Start a new file at this size, such as 100MB
    #[arg(long, value_name = "SIZE", requires = "file")]
    rotate: Option<String>,
    /// Start a new file after this long, such as 5m
    #[arg(long, value_name = "TIME", requires = "file", value_parser = parse_duration)]
    rotate_every: Option<Duration>,
    /// Keep only the newest so many of this run's files
    #[arg(long, value_name = "N", requires = "file", value_parser = parse_count::<usize>)]
    files: Option<usize>,
    /// The file's format [default: pcap for a name in .pcap or .cap, else pcapng]
    #[arg(long, value_parser = ["pcapng", "pcap"], ignore_case = true)]
    format: Option<String>,
    #[command(flatten)]
    worker: SoloSettings,
    #[command(flatten)]
    pub run: RunSettings,
    #[command(flatten)]
    pool: PoolSettings,
}

impl Settings {
    fn file_spec(&self) -> Result<String> {
        let file = self.file.as_deref().unwrap_or(Path::new("/dev/null"));
        if self.print && file.as_os_str() == "-" {
            return Err(Failure::usage(
                "--print and the capture would share standard output",
                "name a file",
            ));
        }
        if self
            .rotate
            .as_ref()
            .is_some_and(|it| it.contains(['s', 'h', 'n']) && parse_duration(it).is_ok())
        {
            return Err(Failure::usage("--rotate takes a size", "give a time as --rotate-every"));
        }
        let mut spec: Spec = spec::for_file("out", file)?.parse()?;
        let keys = [
            ("snaplen", self.snaplen.map(|bytes| bytes.to_string())),
            ("rotate", self.rotate.clone()),
            ("rotate-ms", self.rotate_every.map(|time| time.as_millis().to_string())),
            ("files", self.files.map(|count| count.to_string())),
            ("format", self.format.clone()),
        ];
        for (key, value) in keys {
            value.iter().for_each(|value| _ = spec.set(key, value));
        }
        Ok(spec.to_string())
    }

    fn selection(&self) -> Result<Option<Selection>> {
        let refusal =
            |flag: &str, error, more: &str| Failure::Usage(format!("{flag}: {error}{more}"));
        if let Some(expression) = &self.bpf {
            return Ok(Some(
                Bpf::compile(expression).map_err(|it| refusal("--bpf", it, ""))?.into(),
            ));
        }
        let filter = self.filter.as_deref().map(Selection::parse).transpose();
        filter.map_err(|it| refusal("--filter", it, "; for all of tcpdump's language, use --bpf"))
    }

    fn find(&self, file_spec: &str) -> Result<Vec<Found>> {
        let (mut port, file) = (ports::builder(&self.port), ports::builder(file_spec));
        port = ports::keep_records(port, &[self.port.as_str(), file_spec]);
        if self.outgoing {
            if port.kind().is_some_and(|kind| kind.keys.iter().all(|key| key.name != "outgoing")) {
                let cause = format!("{} cannot see what the host sends", Spec::redact(&self.port));
                return Err(Failure::usage(
                    cause,
                    "with --outgoing, give only the interface's name",
                ));
            }
            port = port.default_key("outgoing", "on");
        }
        let kind = self.pool.probe(vec![port.clone(), file.clone()])?[0].probe.kind;
        if kind.features.contains(Features::RX_TIMESTAMP) {
            port = port.prefer(Features::RX_TIMESTAMP);
        }
        if kind.medium == Medium::Card {
            port = port.rings(CARD_RINGS.0, CARD_RINGS.1);
        }
        // A bare name gets a kind that can copy.
        let takes_all = port.kind().is_some_and(|kind| !kind.can_copy);
        let port = port.receive(if takes_all { Receive::All } else { Receive::Copy });
        let found = self.pool.probe(vec![port, file])?;
        if takes_all {
            found[0].check_host_keeps_no_address(&self.port)?;
        }
        Ok(found)
    }
}

#[derive(Serialize)]
struct Report {
    /// Written to the file.
    packets: u64,
    /// Received and left out, by reason.
    skipped: BTreeMap<&'static str, u64>,
    /// Lost on the way, by the port or the file.
    dropped: u64,
    /// Kept or left out because the filter looks past headers where tcpdump does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    unlike_tcpdump: Option<u64>,
    clock: &'static str,
}

fn line(packet: &Packet) -> String {
    let time = packet.timestamp().map(|it| SystemTime::UNIX_EPOCH + Duration::from_nanos(it));
    let time = humantime::format_rfc3339_micros(time.unwrap_or_else(SystemTime::now));
    let len = packet.len() + packet.cut_off() as usize;
    format!("{time} {}, {len} bytes", Decoded(packet.data()))
}

pub fn run(settings: &Settings) -> Result<()> {
    let (file_spec, selection) = (settings.file_spec()?, settings.selection()?);
    settings.run.check_output(&[&settings.port, &file_spec])?;
    spec::need_file(&settings.port, "in")?;
    let found = settings.find(&file_spec)?;
    if found[0].probe.rx_queues == 0 {
        return Err(Failure::usage("the port has no receive queue", "leave out rx-queues=0"));
    }
    let cores = settings.worker.cores(&found)?;
    let pool = settings.pool.build(&found, 1, Capture::BUFFERS)?;
    let (session, mut queues) = Session::open(pool, found, &settings.run)?;
    let (file, rx) = (queues.remove(1).tx.remove(0), queues.remove(0).rx);
    let info = session.ports[0].info();
    let clock = info.clock.unwrap_or("software");
    let mut capture = Capture::new(&session.pool, info, rx, file)?
        .select(selection)
        .count(settings.run.count)
        .idle(settings.worker.idle.into());
    let unprinted = Arc::new(OnceLock::new());
    if settings.print {
        let failure = unprinted.clone();
        capture = capture.watch(move |packets| {
            let printed =
                output::print_while_read(Vec::from_iter(packets.iter().map(line)).join("\n"));
            printed.map_err(|error| failure.set(error.to_string())).unwrap_or(false)
        });
    }
    session.announce();
    let mut pinned = Pinned::new(session, cores);
    let captured = capture.run(&mut pinned)?;
    let mut session = pinned.session;
    session.ports[1].count_drops("capture_unwritten", captured.unwritten);

    let mut summary = session.finish();
    let dropped = summary.ports.iter().map(|port| port.counts.dropped()).sum();
    let skipped = [("filter", captured.filtered), ("over_count", captured.over_count)];
    let skipped = skipped.into_iter().filter(|&(_, packets)| packets > 0).collect();
    let (packets, unlike_tcpdump) =
        (summary.ports[1].counts.tx_packets, Some(captured.unlike_tcpdump).filter(|&it| it > 0));
    let report = Report { packets, skipped, dropped, unlike_tcpdump, clock };
    if let Some(unlike_tcpdump) = unlike_tcpdump {
        output::warn(format_args!(
            "tcpdump would treat {} of the frames otherwise, since --filter looks past VLAN tags and IPv6 extension headers; --bpf does as tcpdump does",
            grouped(unlike_tcpdump)
        ));
    }
    let took_none = report.packets == 0 && summary.ports[1].counts.dropped() > 0;
    let outcome = match captured.error {
        Some(error) => Err(error.into()),
        None if took_none => Err(Failure::Run("the file took no packet; see its drops".into())),
        None => unprinted.get().map_or(Ok(()), |why| Err(Failure::Run(why.clone()))),
    };
    let [packets, skipped, dropped] =
        [report.packets, report.skipped.values().sum(), dropped].map(grouped);
    summary.remarks.push(format!(
        "captured {packets} packets ({clock} clock), skipped {skipped}, dropped {dropped}"
    ));
    summary.insert("captured", report);
    summary.print(settings.run.json, outcome)
}
