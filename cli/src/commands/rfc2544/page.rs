//! The results as a page.

use ringport_traffic::rfc2544::{SizeReport, Throughput, Trial};
use ringport_traffic::{Limit, Percentiles};

use super::report::Report;
use crate::traffic::html::plot::{Axis, Plot, Series};
use crate::traffic::html::{self, escaped, figures, paragraphs, table, trimmed};
use crate::traffic::text::{percent, shown};
use crate::units::{grouped, scaled};

fn trial_rows(report: &Report) -> Vec<Vec<String>> {
    let heads =
        ["size", "pps asked", "pps offered", "packets", "lost", "loss", "median", "limit", "test"];
    let row = |size: &str, point: &Trial| {
        vec![
            size.to_string(),
            point.asked.map_or("max".into(), |rate| grouped(rate as u64)),
            grouped(point.offered as u64),
            grouped(point.packets),
            grouped(point.lost),
            percent(point.loss()),
            point.latency_ns.map_or("-".into(), |latency| shown(latency.p50)),
            point
                .limited_by
                .or((point.missed > 0).then_some(Limit::Receiver))
                .map_or("", Limit::name)
                .into(),
            point.test.replace('_', " ") + if point.repeated { ", run again" } else { "" },
        ]
    };
    let trials =
        report.sizes.iter().flat_map(|it| it.trials.iter().map(|point| row(&it.name, point)));
    [heads.map(String::from).to_vec()].into_iter().chain(trials).collect()
}

fn plots(report: &Report) -> [Plot<'static>; 4] {
    let series = |name: &str, value: &dyn Fn(&SizeReport) -> Option<f64>| {
        let points =
            (0u32..).zip(&report.sizes).filter_map(|(at, it)| Some((at.into(), value(it)?)));
        Series { name: escaped(name), points: points.collect() }
    };
    let by_size = |title, series, label| {
        let x = Axis::of_names(report.sizes.iter().map(|it| it.name.clone()));
        Plot { title, x_title: "frame size in bytes", x, series, label }
    };
    let partial = format!("up to {} loss", percent(report.loss_tolerance));
    let throughput = |rate: fn(&Throughput) -> f64| {
        vec![
            series("no loss", &|it| Some(rate(&it.zero_loss))),
            series(&partial, &|it| Some(rate(&it.partial_loss))),
        ]
    };
    let latency = |name, pick: fn(Percentiles) -> u64| {
        series(name, &|it| it.zero_loss.latency_ns.map(|latency| pick(latency) as f64))
    };
    let latencies = vec![
        latency("median", |it| it.p50),
        latency("99%", |it| it.p99),
        latency("least", |it| it.min),
    ];
    let curve = |it: &SizeReport| {
        let top = it.loss_curve.first().map_or(0.0, Trial::rate).max(f64::MIN_POSITIVE);
        let points =
            it.loss_curve.iter().map(|point| ((point.rate() / top).min(1.0), point.loss()));
        // A trial that fell short of its rate is out of order.
        let mut points: Vec<(f64, f64)> = points.collect();
        points.sort_by(|one, other| one.0.total_cmp(&other.0));
        Series { name: it.name.clone(), points }
    };
    let packets: fn(f64) -> String = |it| trimmed(scaled(it, "pps"));
    [
        by_size("Throughput in packets", throughput(|it| it.packets_per_second), packets),
        by_size("Throughput on the wire", throughput(|it| it.bits_per_second), |it| {
            trimmed(scaled(it, "bit/s"))
        }),
        by_size("Latency at no loss", latencies, |it| trimmed(shown(it as u64))),
        Plot {
            title: "Frame loss",
            x_title: "load, as a share of each size's highest",
            x: Axis::up_to(1.0, percent),
            series: report.sizes.iter().map(curve).collect(),
            label: |loss| escaped(&percent(loss)),
        },
    ]
}

pub fn html(report: &Report) -> String {
    let (from, to) = (escaped(&report.tx_port), escaped(&report.rx_port));
    let body = [
        format!("<p>From <code>{from}</code> to <code>{to}</code>.</p>\n"),
        report.tables().iter().map(|rows| table(rows)).collect(),
        paragraphs(&report.notes()),
        figures(plots(report)),
        format!(
            "<details><summary>Every trial</summary>{}</details>\n",
            table(&trial_rows(report))
        ),
    ];
    html::page(&report.title, &body.concat(), &report.provenance.lines())
}
