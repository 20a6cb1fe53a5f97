//! A run of `gen` as a page, with plots over time.

use ringport_traffic::Report;

use crate::traffic::html::plot::{Axis, Plot, Series};
use crate::traffic::html::{self, escaped, figures, paragraphs, table, trimmed};
use crate::traffic::intervals::Point;
use crate::traffic::setup::Provenance;
use crate::traffic::text::{shown, stream_rows};
use crate::units::{grouped, scaled};

type Lines = [(String, Vec<Point>)];

/// `value` gets each point, and the packets that are missing by its end.
fn plot(
    lines: &Lines,
    title: &'static str,
    value: fn(&Point, f64) -> Option<f64>,
    label: fn(f64) -> String,
) -> Plot<'static> {
    let series = lines.iter().map(|(name, points)| {
        let points = points.iter().scan(0.0, |missing, point| {
            *missing += point.missing;
            Some(value(point, *missing).map(|value| (point.end, value)))
        });
        Series { name: escaped(name), points: points.flatten().collect() }
    });
    let end = lines.iter().filter_map(|line| line.1.last()).map(|it| it.end).fold(0.0, f64::max);
    let x = Axis::up_to(end, |seconds| format!("{}", (seconds * 1e6).round() / 1e6));
    Plot { title, x_title: "seconds", x, series: series.collect(), label }
}

pub fn html(
    title: &str,
    report: &Report,
    remarks: &[String],
    lines: &Lines,
    made: &Provenance,
) -> String {
    let (bits, time) = (|it| trimmed(scaled(it, "bit/s")), |it| trimmed(shown(it as u64)));
    let plots = [
        plot(lines, "Sent", |it, _| (it.seconds > 0.0).then(|| it.sent_bits / it.seconds), bits),
        plot(
            lines,
            "Received",
            |it, _| (it.seconds > 0.0).then(|| it.received_bits / it.seconds),
            bits,
        ),
        plot(
            lines,
            "Lost or in flight",
            |_, missing| Some(missing.max(0.0)),
            |it| grouped(it as u64),
        ),
        plot(lines, "Mean latency", |it, _| (it.timed > 0.0).then(|| it.latency / it.timed), time),
        plot(lines, "Greatest latency", |it, _| (it.timed > 0.0).then_some(it.worst_latency), time),
    ];
    let shown = if report.received.is_some() { plots.len() } else { 1 };
    let body = [
        table(&stream_rows(&report.streams)),
        paragraphs(remarks),
        figures(plots.into_iter().take(shown)),
    ];
    html::page(title, &body.concat(), &made.lines())
}
