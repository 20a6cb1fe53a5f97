//! A status in Prometheus's text format. Names and labels are public for good.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge};
use prometheus_client::registry::Registry;
use ringport::DropReason;
use ringport_engine::{DROP_REASONS, KERNEL_CAUSES};

use super::status::{PortStatus, Status};
use crate::report::{Counts, QueueReport, RouteReport, RuleReport, WorkerReport};

type Labels = Vec<(&'static str, String)>;
/// A metric's name, its help, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const TRAFFIC: [Metric<Counts>; 4] = [
    ("receive_packets_total", "Packets received.", |counts| counts.rx_packets),
    ("receive_bytes_total", "Bytes received, without the FCS.", |counts| counts.rx_bytes),
    ("transmit_packets_total", "Packets sent.", |counts| counts.tx_packets),
    ("transmit_bytes_total", "Bytes sent, without the FCS.", |counts| counts.tx_bytes),
];
const PORT: [Metric<PortStatus>; 10] = [
    ("present", "Whether the device is there.", |port| port.present.into()),
    ("link_up", "Whether the link is up.", |port| port.report.link.state.up.into()),
    ("link_speed_bytes_per_second", "The link's speed, or 0 if it is unknown.", |port| {
        port.report.link.state.bits_per_second.unwrap_or(0) / 8
    }),
    ("link_changes_total", "Times that the link went up or down.", |port| port.report.link.changes),
    ("faults_total", "Times that a queue failed.", |port| port.report.faults),
    ("reconnects_total", "Times that the port was opened again.", |port| port.report.reconnects),
    ("receive_pause_frames_total", "Pause frames that the card received.", |port| {
        port.report.device.rx_pause_frames
    }),
    ("transmit_pause_frames_total", "Pause frames that the card sent.", |port| {
        port.report.device.tx_pause_frames
    }),
    ("transmit_discards_total", "Sent frames that the card discarded.", |port| {
        port.report.device.tx_discards
    }),
    ("rules", "Flow rules in force.", |port| port.rule_count as u64),
];
const QUEUE: [Metric<QueueReport>; 2] = [
    ("pool_empty_total", "Times that the pool had too few buffers.", |queue| queue.pool_empty),
    ("resets_total", "Times that the queue was reset after a fault.", |queue| queue.resets),
];
const RULE: [Metric<RuleReport>; 2] = [
    ("packets_total", "Packets that the rule matched.", |rule| rule.packets.unwrap_or(0)),
    ("bytes_total", "Their bytes, without the FCS.", |rule| rule.bytes.unwrap_or(0)),
];
const ROUTER: [Metric<RouteReport>; 3] = [
    ("neighbours", "Neighbours whose addresses are known.", |routes| routes.neighbours),
    ("resyncs_total", "Times that all the kernel's tables were read again.", |routes| {
        routes.resyncs
    }),
    ("standing_aside", "Whether the ports are left to the kernel.", |it| {
        it.standing_aside.is_some().into()
    }),
];
const WORKER: [Metric<WorkerReport>; 4] = [
    ("packets_total", "Packets that the worker received.", |worker| worker.packets),
    ("polls_total", "Polls of a receive queue.", |worker| worker.polls),
    ("busy_polls_total", "Polls that found packets.", |worker| worker.busy_polls),
    ("sleeps_total", "Times that the worker slept.", |worker| worker.sleeps),
];

/// A metric with its samples, which keep their order. It is a counter if its name ends in `_total`.
#[derive(Debug)]
struct Family(String, &'static str, Vec<(Labels, u64)>);

impl Collector for Family {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Self(name, help, samples) = self;
        let (name, kind) = match name.strip_suffix("_total") {
            Some(stem) => (stem, MetricType::Counter),
            None => (name.as_str(), MetricType::Gauge),
        };
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        samples.iter().try_for_each(|(labels, value)| match kind {
            MetricType::Counter => ConstCounter::new(*value).encode(family.encode_family(labels)?),
            _ => ConstGauge::new(*value).encode(family.encode_family(labels)?),
        })
    }
}

struct Page(Registry);

impl Page {
    fn family(&mut self, name: &str, help: &'static str, samples: Vec<(Labels, u64)>) {
        self.0.register_collector(Box::new(Family(name.into(), help, samples)));
    }

    fn single(&mut self, name: &str, help: &'static str, value: usize) {
        self.family(name, help, vec![(Labels::new(), value as u64)]);
    }

    fn group<T>(&mut self, prefix: &str, metrics: &[Metric<T>], subjects: &[(Labels, &T)]) {
        for (name, help, read) in metrics {
            let samples = subjects.iter().map(|(labels, subject)| (labels.clone(), read(subject)));
            self.family(&format!("{prefix}_{name}"), help, samples.collect());
        }
    }
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

fn parts<'a, T, U>(of: &[(Labels, &'a T)], part: fn(&T) -> &U) -> Vec<(Labels, &'a U)> {
    of.iter().map(|(labels, whole)| (labels.clone(), part(whole))).collect()
}

pub fn render(status: &Status) -> String {
    let ports: Vec<_> =
        status.ports.iter().map(|port| (label("port", &port.report.name), port)).collect();
    let (mut infos, mut drops, mut queues, mut classes) = (vec![], vec![], vec![], vec![]);
    let (mut rules, mut kernel) = (vec![], vec![]);
    for (port, PortStatus { report, .. }) in &ports {
        let with = |name, value: &dyn fmt::Display| [port.clone(), label(name, value)].concat();
        let (backend, mode) = (label("backend", report.backend), label("mode", report.mode));
        infos.push(([with("spec", &report.spec), backend, mode].concat(), 1));
        // Every reason is there from the start, so that `rate` sees the first drop.
        for reason in DropReason::ALL.iter().map(|r| r.name()).chain(DROP_REASONS.iter().copied()) {
            let packets = report.counts.drops.get(reason).map_or(0, |&n| n);
            drops.push((with("reason", &reason), packets));
        }
        queues
            .extend(report.queues.iter().enumerate().map(|(n, queue)| (with("queue", &n), queue)));
        rules.extend(
            report
                .rules
                .iter()
                .filter(|it| it.packets.is_some())
                .map(|it| (with("rule", &it.rule), it)),
        );
        let passed =
            |cause: &&str| (with("cause", cause), report.kernel.get(cause).map_or(0, |&n| n));
        kernel.extend(KERNEL_CAUSES.iter().map(passed));
        classes.extend(report.classes.iter().map(|c| (with("class", &c.name), &c.counts)));
    }
    let workers: Vec<_> = status.workers.iter().map(|w| (label("core", w.core), w)).collect();
    let (pool, reloads) = (&status.pool, status.reloads);
    let mut page = Page(Registry::with_prefix("ringport"));

    let version = label("version", env!("CARGO_PKG_VERSION"));
    page.family("build_info", "The version of Ringport.", vec![(version, 1)]);
    page.single("uptime_seconds", "Time since the start.", status.seconds as usize);
    page.family("port_info", "What each port is.", infos);
    page.group("port", &PORT, &ports);
    page.group("port", &TRAFFIC, &parts(&ports, |port| &port.report.counts));
    page.family("port_dropped_packets_total", "Packets dropped, by reason.", drops);
    page.group("queue", &TRAFFIC, &parts(&queues, |queue| &queue.counts));
    page.group("queue", &QUEUE, &queues);
    page.group("class", &TRAFFIC, &classes);
    page.group("worker", &WORKER, &workers);
    if !rules.is_empty() {
        page.group(
            "rule",
            &RULE,
            &Vec::from_iter(rules.iter().map(|(labels, rule)| (labels.clone(), rule))),
        );
    }
    if !status.sets.is_empty() {
        let sizes = status.sets.iter().map(|set| (label("set", &set.name), set.entries));
        page.family("set_entries", "Addresses, prefixes and ranges in the set.", sizes.collect());
    }
    if let Some(routes) = &status.routes {
        let counts = [("ipv4", routes.ipv4), ("ipv6", routes.ipv6)]
            .map(|(it, count)| (label("family", it), count));
        page.family(
            "router_routes",
            "Prefixes in the kernel's main and local tables.",
            counts.into(),
        );
        page.group("router", &ROUTER, &[(Labels::new(), routes)]);
        page.family("port_kernel_packets_total", "Packets left to the kernel, by cause.", kernel);
    }
    page.single("pool_buffers", "Buffers in the pool.", pool.buffers);
    page.single("pool_free_buffers", "Buffers in no packet and on no ring.", pool.free);
    page.single("pool_page_size_bytes", "The size of the pool's pages.", pool.page_size);
    let outcomes = [("success", reloads.succeeded), ("failure", reloads.failed)];
    let outcomes = outcomes.map(|(result, count)| (label("result", result), count));
    page.family("config_reloads_total", "Reloads of the configuration file.", outcomes.into());
    let help = "Whether the last reload, if there was one, worked.";
    page.single("config_last_reload_successful", help, (!reloads.last_failed).into());
    let mut text = String::new();
    prometheus_text::encode(&mut text, &page.0).expect("a string takes any text");
    text
}
