//! Comparing a run with a stored report. Both are read as JSON, so any release's report will do.

use std::path::PathBuf;

use serde_json::Value;

use super::text::{percent, shown};
use super::values::parse_share;
use crate::document::text::read_bytes;
use crate::failure::{Failure, Result};
use crate::files::Use;
use crate::report::{JSON_VERSION, Summary};
use crate::units::scaled;

const LARGEST_REPORT: u64 = 256 << 20;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Comparison")]
pub struct BaselineSettings {
    /// Exit with 1 if any figure is worse than in this output of --json
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// By how much a rate may fall, or a loss rise, as a share of the baseline's
    #[arg(long, value_name = "SHARE", default_value = "5%", value_parser = parse_share)]
    tolerance: f64,
    /// By how much the median latency may rise, likewise
    #[arg(long, value_name = "SHARE", default_value = "50%", value_parser = parse_growth)]
    latency_tolerance: f64,
}

fn parse_growth(text: &str) -> std::result::Result<f64, &'static str> {
    let over_100 = text.trim().strip_suffix('%').and_then(super::values::decimal);
    over_100.map_or_else(|| parse_share(text), |it| Ok(it / 100.0))
}

/// A stream's figures, or a search's.
struct Row {
    name: String,
    rate: Option<f64>,
    loss: Option<f64>,
    latency: Option<f64>,
}

fn rows(report: &Value) -> Vec<Row> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let median = |figures: &Value| figures["latency_ns"]["p50"].as_f64();
    let loss = |lost: &Value, sent: &Value| Some(lost.as_f64()? / sent.as_f64()?.max(1.0));
    if let Some(test) = report.get("rfc2544") {
        let searches = items(&test["sizes"]).into_iter().flat_map(|size| {
            let name = text(size.get("name").unwrap_or(&size["size"]));
            ["zero_loss", "partial_loss"].map(|search| Row {
                name: format!("size {name}, {}", search.replace('_', " ")),
                rate: size[search]["packets_per_second"].as_f64(),
                loss: None,
                latency: median(&size[search]).filter(|_| search == "zero_loss"),
            })
        });
        return searches.collect();
    }
    let stream = |it: &Value| Row {
        name: format!("stream `{}`, {}", text(&it["name"]), text(&it["direction"])),
        rate: it["received_packets_per_second"].as_f64().or(it["sent_packets_per_second"].as_f64()),
        loss: loss(&it["lost"], &it["sent"]),
        latency: median(it),
    };
    // The first release had one stream, and no list.
    let (sent, received) = (&report["sent"], &report["received"]);
    let only = sent.is_object().then(|| Row {
        name: "stream `default`, forward".into(),
        rate: received["packets_per_second"].as_f64().or(sent["packets_per_second"].as_f64()),
        loss: loss(&received["lost"], &sent["packets"]),
        latency: median(received),
    });
    report.get("streams").map_or(Vec::from_iter(only), |it| items(it).iter().map(stream).collect())
}

pub struct Baseline {
    rows: Vec<Row>,
    tolerances: [f64; 2],
}

impl BaselineSettings {
    pub fn input(&self) -> Option<Use> {
        self.baseline.as_ref().map(|it| Use::input(format!("--baseline {}", it.display()), it))
    }

    /// `command` is `gen` or `rfc2544`. The report is the last in the file, after any intervals.
    pub fn read(&self, command: &str) -> Result<Option<Baseline>> {
        let Some(path) = &self.baseline else { return Ok(None) };
        let bytes = read_bytes(path, "--baseline", LARGEST_REPORT, None)?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let refusal = |why: &dyn std::fmt::Display| {
            Failure::usage(
                format!("{} is no report of {command}: {why}", path.display()),
                format!("make one with `ringport {command} --json > FILE`"),
            )
        };
        let mut values = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
        let report = values.try_fold(Value::Null, |_, next| next).map_err(|it| refusal(&it))?;
        let rows = rows(&report);
        if rows.is_empty() || report.get("rfc2544").is_some() != (command == "rfc2544") {
            return Err(refusal(&"it has none of its figures"));
        }
        if report["version"] != JSON_VERSION {
            return Err(refusal(&"this ringport reads only version 1"));
        }
        Ok(Some(Baseline { rows, tolerances: [self.tolerance, self.latency_tolerance] }))
    }
}

impl Baseline {
    /// Adds what is worse to `summary`, and fails if anything is.
    pub fn judge(&self, summary: &mut Summary) -> Result<()> {
        let now = rows(&serde_json::to_value(&*summary).unwrap_or_default());
        let regressions = Vec::from_iter(self.rows.iter().flat_map(|old| {
            let found = now.iter().find(|new| new.name == old.name);
            let worse =
                found.map_or(vec!["it is not in this run".into()], |new| self.compare(old, new));
            worse.into_iter().map(|what| format!("{}: {what}", old.name))
        }));
        summary.insert("regressions", &regressions);
        summary.remarks.extend(regressions.iter().map(|it| format!("regression in {it}")));
        match &regressions[..] {
            [] => {
                summary.remarks.push("no figure is worse than the baseline's".into());
                Ok(())
            }
            [first] => Err(Failure::Run(format!("worse than the baseline in {first}"))),
            [first, more @ ..] => Err(Failure::Run(format!(
                "worse than the baseline in {first}, and in {} more",
                more.len()
            ))),
        }
    }

    fn compare(&self, old: &Row, new: &Row) -> Vec<String> {
        let [tolerance, latency_tolerance] = self.tolerances;
        let worse = |what: &str,
                     old: Option<f64>,
                     new: Option<f64>,
                     factor: f64,
                     show: fn(f64) -> String| {
            let old = old?;
            let Some(new) = new else { return Some(format!("the {what} was not measured")) };
            let is_worse = if what == "rate" { new < old * factor } else { new > old * factor };
            is_worse.then(|| format!("the {what} went from {} to {}", show(old), show(new)))
        };
        [
            worse("rate", old.rate, new.rate, 1.0 - tolerance, |it| scaled(it, "pps")),
            worse("loss", old.loss, new.loss, 1.0 + tolerance, percent),
            worse("median latency", old.latency, new.latency, 1.0 + latency_tolerance, |it| {
                shown(it as u64)
            }),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
