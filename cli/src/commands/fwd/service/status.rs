//! What the forwarder is like now. Serialised names are public for good.

use std::net::IpAddr;
use std::time::Duration;

use ringport_engine::{Engine, NextHop, QueueDump};
use serde::Serialize;

use super::super::settings::Settings;
use super::{Answer, select};
use crate::failure::{Failure, Result};
use crate::report::{
    JSON_VERSION, PoolReport, PortReport, RouteReport, RuleReports, SetReport, WorkerReport,
};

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
    #[serde(skip)]
    pub is_flapping: bool,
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
    pub sets: Vec<SetReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routes: Option<RouteReport>,
    /// The cores of the workers that do not answer.
    #[serde(skip)]
    pub late_workers: Vec<usize>,
}

pub(super) fn take(
    engine: &mut Engine,
    settings: &Settings,
    up: Duration,
    reloads: Reloads,
) -> Result<Answer> {
    engine.refresh()?;
    let ports = engine.ports().into_iter().enumerate().map(|(port, status)| {
        let (present, is_flapping) = (status.is_connected, status.is_flapping);
        let mut report = PortReport::new(settings.name(port), status);
        report.link.state.up &= present;
        report.rules = RuleReports::of(engine, port);
        let rule_count = if present { engine.rules(port).len() } else { 0 };
        PortStatus { present, rule_count, is_flapping, report }
    });
    let workers = engine.workers();
    Ok(Answer::Status(Box::new(Status {
        version: JSON_VERSION,
        seconds: up.as_micros() as f64 / 1e6,
        ports: ports.collect(),
        pool: PoolReport::new(engine.pool()),
        late_workers: workers.iter().filter(|it| it.is_late).map(|it| it.core).collect(),
        workers: workers.into_iter().map(Into::into).collect(),
        reloads,
        sets: SetReport::all(engine),
        routes: engine.routes().map(Into::into),
    })))
}

pub(super) fn dump(
    engine: &Engine,
    settings: &Settings,
    port: Option<&str>,
    queue: Option<usize>,
) -> Result<Answer> {
    let dumps = engine.dump_queues(&select(settings, port)?, queue)?;
    if dumps.is_empty() {
        return Err(Failure::usage("no such queue is open", "see ctl counters and ctl link"));
    }
    let line = |dump: &QueueDump| format!("{}: {dump}", settings.name(dump.port));
    Ok(Answer::Lines(dumps.iter().map(line).collect()))
}

pub(super) fn clear(engine: &mut Engine) -> Result<Answer> {
    engine.clear_counters()?;
    Ok(Answer::Lines(vec!["cleared the counters of the ports and their rules".into()]))
}

pub(super) fn look_up(engine: &Engine, settings: &Settings, address: IpAddr) -> Result<Answer> {
    let line = |hop| match hop {
        NextHop::Port { port, mac: Some(mac), .. } => {
            format!("{address}: by {} to {mac}", settings.name(port))
        }
        NextHop::Port { port, .. } => {
            format!("{address}: by {}, once the kernel finds the neighbour", settings.name(port))
        }
        NextHop::Kernel(cause) => format!("{address}: to the kernel ({cause})"),
        NextHop::Drop(reason) => format!("{address}: dropped ({reason})"),
        other => format!("{address}: {other:?}"),
    };
    let lines = Vec::from_iter(engine.look_up(address).into_iter().map(line));
    let refusal = Failure::usage("this forwarder has no routes", "start it as `ringport route`");
    if lines.is_empty() { Err(refusal) } else { Ok(Answer::Lines(lines)) }
}
