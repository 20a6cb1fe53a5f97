//! What the forwarder is like now. Serialised names are public for good.

use std::time::Duration;

use serde::Serialize;

use super::super::Forwarder;
use super::super::drain::NO_HEADROOM;
use super::super::worker::WorkerReport;
use super::{Answer, select};
use crate::failure::{Failure, Result};
use crate::report::{JSON_VERSION, PoolReport, PortReport};

#[derive(Clone, Copy, Default, Serialize)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    pub last_failed: bool,
}

impl Reloads {
    pub fn count(&mut self, worked: bool) {
        *(if worked { &mut self.succeeded } else { &mut self.failed }) += 1;
        self.last_failed = !worked;
    }
}

#[derive(Serialize)]
pub struct PortStatus {
    pub present: bool,
    pub rule_count: usize,
    #[serde(flatten)]
    pub report: PortReport,
}

#[derive(Serialize)]
pub struct Status {
    version: u32,
    pub seconds: f64,
    pub ports: Vec<PortStatus>,
    pub pool: PoolReport,
    pub workers: Vec<WorkerReport>,
    pub reloads: Reloads,
}

/// Every worker takes part, so an answer also shows that none hangs.
pub(super) fn take(forwarder: &mut Forwarder, up: Duration, reloads: Reloads) -> Result<Answer> {
    let mut workers = Vec::new();
    for worker in &forwarder.workers {
        let (report, drops) = worker.ask(|worker| {
            let lanes = worker.all_lanes().filter(|lane| lane.no_headroom > 0);
            let drops = lanes.map(|lane| (lane.to, std::mem::take(&mut lane.no_headroom)));
            let drops: Vec<_> = drops.collect();
            (worker.report, drops)
        })?;
        workers.push(report);
        for (port, packets) in drops {
            forwarder.session.ports[port].count_drops(NO_HEADROOM, packets);
        }
    }
    let ports = forwarder.session.ports.iter().map(|slot| {
        let (present, mut report) = (slot.port().is_some(), slot.report());
        report.link.state.up &= present;
        let rule_count = slot.port().map_or(0, |port| port.rules().len());
        PortStatus { present, rule_count, report }
    });
    let (ports, pool) = (ports.collect(), PoolReport::new(&forwarder.session.pool));
    let (version, seconds) = (JSON_VERSION, up.as_micros() as f64 / 1e6);
    Ok(Answer::Status(Status { version, seconds, ports, pool, workers, reloads }))
}

pub(super) fn dump(
    forwarder: &Forwarder,
    port: Option<&str>,
    queue: Option<usize>,
) -> Result<Answer> {
    let ports = select(forwarder.settings, port)?;
    let wanted = move |port, index| ports.contains(&port) && queue.is_none_or(|q| q == index);
    let mut dumps = Vec::new();
    for worker in &forwarder.workers {
        let wanted = wanted.clone();
        dumps.extend(worker.ask(move |worker| {
            let lanes = &worker.lanes;
            let rx = lanes.lanes.iter().filter(|lane| wanted(lane.from, lane.rx.index()));
            let tx = lanes.outputs().filter(|(port, tx)| wanted(*port, tx.index()));
            let rx = rx.map(|lane| (lane.from, "rx", lane.rx.index(), lane.rx.dump()));
            rx.chain(tx.map(|(port, tx)| (port, "tx", tx.index(), tx.dump()))).collect::<Vec<_>>()
        })?);
    }
    for (port, spare) in forwarder.spare.iter().enumerate() {
        let rx = spare.rx.iter().map(|rx| (port, "rx", rx.index(), rx.dump()));
        let tx = spare.tx.iter().map(|tx| (port, "tx", tx.index(), tx.dump()));
        dumps.extend(rx.chain(tx).filter(|dump| wanted(port, dump.2)));
    }
    if dumps.is_empty() {
        return Err(Failure::usage("no such queue is open", "see ctl counters and ctl link"));
    }
    dumps.sort();
    let line = |(port, side, index, dump): (usize, &str, usize, String)| {
        format!("{}: {side} queue {index}: {}", forwarder.settings.name(port), dump.trim_end())
    };
    Ok(Answer::Lines(dumps.into_iter().map(line).collect()))
}
