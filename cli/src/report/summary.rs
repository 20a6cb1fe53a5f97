//! The last word of a run, as a table and as JSON.

use std::fmt;
use std::time::Duration;

use ringport::Pool;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Counts, JSON_VERSION, PortReport};
use crate::failure::{Failure, Result};
use crate::output;
use crate::units::grouped;

const MOST_RULES_SHOWN: usize = 20;

#[derive(Debug, Serialize)]
pub struct PoolReport {
    pub buffers: usize,
    pub buffer_size: usize,
    pub page_size: usize,
    /// Equal to `buffers` when every buffer came home.
    pub free: usize,
    /// Known only at the end of a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub freed_twice: Option<usize>,
}

impl PoolReport {
    pub fn new(pool: &Pool) -> Self {
        let (info, free) = (pool.info(), pool.stats().free);
        let (buffers, buffer_size, page_size) = (info.buffers, info.buffer_size, info.page_size);
        Self { buffers, buffer_size, page_size, free, freed_twice: None }
    }

    /// For the end of a run, where a leak and a double free must not cancel out.
    fn audited(pool: &Pool) -> Self {
        let (report, audit) = (Self::new(pool), pool.audit());
        Self {
            free: report.buffers - audit.missing,
            freed_twice: Some(audit.freed_twice),
            ..report
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    version: u32,
    pub seconds: f64,
    pub ports: Vec<PortReport>,
    pub pool: PoolReport,
    /// A command's own fields.
    #[serde(flatten)]
    extra: Map<String, Value>,
    /// A command's own lines, under the table.
    #[serde(skip)]
    pub remarks: Vec<String>,
}

impl Summary {
    pub fn new(ran: Duration, ports: Vec<PortReport>, pool: &Pool) -> Self {
        Self {
            version: JSON_VERSION,
            seconds: ran.as_micros() as f64 / 1e6,
            ports,
            pool: PoolReport::audited(pool),
            extra: Map::new(),
            remarks: Vec::new(),
        }
    }

    /// The same for a run that has kept a log.
    pub fn of_run(ran: Duration, ports: Vec<PortReport>, pool: &Pool) -> Self {
        let mut summary = Self::new(ran, ports, pool);
        summary.insert("dropped_log_lines", output::dropped_log_lines());
        summary
    }

    /// Adds a field to the JSON.
    pub fn insert(&mut self, name: &str, value: impl Serialize) {
        self.extra.insert(name.into(), serde_json::to_value(value).unwrap_or_default());
    }

    /// Prints the table on standard error, since standard output may carry a capture, then the JSON
    /// if it is wanted, and passes on the run's `outcome`.
    /// Whatever its cause, a failure this late is a failure of the run.
    pub fn print(mut self, json: bool, outcome: Result<()>) -> Result<()> {
        let corrupt = self.pool.freed_twice.filter(|&count| count > 0).map(|count| {
            format!(
                "{count} buffers were freed twice, so frames may be wrong; please report this bug"
            )
        });
        let error = corrupt.or(outcome.err().map(|failure| failure.to_string()));
        if let Some(error) = &error {
            self.insert("error", error);
        }
        output::note(&self);
        let printed = if json { output::print_json(&self) } else { Ok(()) };
        error.map_or(printed, |error| Err(Failure::Run(error)))
    }
}

fn rows(port: &PortReport) -> Vec<Vec<String>> {
    let mut rows = vec![port.counts.row(port.spec.clone())];
    if port.classes.len() > 1 {
        let classes = port.classes.iter();
        rows.extend(classes.map(|class| class.counts.row(format!("  class {}", class.name))));
    }
    if port.queues.len() > 1 {
        let queues = port.queues.iter().enumerate();
        rows.extend(queues.map(|(index, queue)| queue.counts.row(format!("  queue {index}"))));
    }
    rows
}

/// What went wrong on a port, a line for each kind of trouble, and what its rules matched.
fn troubles(port: &PortReport) -> Vec<String> {
    let listed = |counts: &mut dyn Iterator<Item = (&str, u64)>| {
        let counts = counts.filter(|&(_, count)| count > 0);
        let words: Vec<_> = counts.map(|(what, n)| format!("{what} {}", grouped(n))).collect();
        (!words.is_empty()).then(|| words.join(", "))
    };
    let drops = listed(&mut port.counts.drops.iter().map(|(reason, &count)| (&**reason, count)));
    let events = [
        ("link changes", port.link.changes),
        ("queue faults", port.faults),
        ("queue resets", port.queues.iter().map(|queue| queue.resets).sum()),
        ("reconnects", port.reconnects),
        ("pause frames received", port.device.rx_pause_frames),
        ("pause frames sent", port.device.tx_pause_frames),
        ("sent frames that the card discarded", port.device.tx_discards),
        ("times the pool was empty", port.queues.iter().map(|queue| queue.pool_empty).sum()),
    ];
    let mut lines: Vec<String> = drops.iter().map(|drops| format!("dropped {drops}")).collect();
    lines.extend(listed(&mut events.into_iter()));
    let kernel = listed(&mut port.kernel.iter().map(|(&cause, &count)| (cause, count)));
    lines.extend(kernel.map(|causes| format!("left to the kernel: {causes}")));
    let matched = port.rules.iter().filter(|rule| rule.packets > Some(0)).take(MOST_RULES_SHOWN);
    lines.extend(matched.map(|rule| format!("rule `{}`: {}", rule.rule, rule.hits())));
    for (index, queue) in port.queues.iter().enumerate() {
        for (side, fault) in [("rx", &queue.rx_first_fault), ("tx", &queue.tx_first_fault)] {
            lines.extend(fault.iter().map(|f| format!("first fault of {side} queue {index}: {f}")));
        }
    }
    lines
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = vec![Counts::heads(&format!("after {:.2} s", self.seconds))];
        table.extend(self.ports.iter().flat_map(rows));
        f.write_str(&output::table(&table, 1))?;
        for port in &self.ports {
            troubles(port).iter().try_for_each(|line| write!(f, "\n{}: {line}", port.spec))?;
        }
        let PoolReport { buffers, free, .. } = self.pool;
        if free < buffers {
            write!(f, "\n{} of {buffers} buffers did not come back to the pool", buffers - free)?;
        }
        self.remarks.iter().try_for_each(|remark| write!(f, "\n{remark}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[allow(unsafe_code)]
    fn a_double_free_fails_the_run_and_hides_no_leak() {
        let pool = Pool::builder(8).huge_pages(ringport::HugePages::Off).build().unwrap();
        let summary = || Summary::new(Duration::ZERO, Vec::new(), &pool);
        assert!(summary().print(false, Ok(())).is_ok());
        let (leaked, doubled) = (pool.alloc(), pool.alloc());
        // SAFETY: none; this is the planted mistake. The buffer is not allocated again.
        drop((unsafe { std::ptr::read(&doubled) }, doubled));
        assert_eq!((summary().pool.free, summary().pool.freed_twice), (7, Some(1)));
        let failure = summary().print(false, Ok(())).unwrap_err();
        assert!(failure.to_string().contains("1 buffers were freed twice"), "{failure}");
        drop(leaked);
    }
}
