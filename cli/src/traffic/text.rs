//! Measurements as people read them.

use ringport_traffic::{Limit, Percentiles, Rate, ReceiveReport, SendReport, StreamReport};

use crate::units::{grouped, scaled};

pub fn explanation(limit: Limit) -> &'static str {
    match limit {
        Limit::Generator => "the generator itself was the limit; give it more or quieter cores",
        Limit::Port => "the sending port was the limit: its link is full, or its peer is slow",
        Limit::Receiver => {
            "the receiving port dropped packets itself; give it more queues, cores or rx-ring"
        }
        other => other.name(),
    }
}

/// `1 flow` or `1,000 flows`.
pub fn flows(count: u64) -> String {
    format!("{} flow{}", grouped(count), if count == 1 { "" } else { "s" })
}

pub fn rates(packets_per_second: f64, bits_per_second: f64) -> String {
    format!("{}, {}", scaled(packets_per_second, "pps"), scaled(bits_per_second, "bit/s"))
}

/// Never rounds some loss to none, nor nearly all to all.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        some if some > 0.0 && some < 0.001 => "<0.001%".into(),
        most if most > 99.999 && most < 100.0 => ">99.999%".into(),
        value => format!("{}%", (value * 1000.0).round() / 1000.0),
    }
}

/// `12_340` as `12.3 µs`.
pub fn shown(nanos: u64) -> String {
    let units = [("s", 1e9), ("ms", 1e6), ("µs", 1e3)];
    match units.iter().find(|(_, scale)| nanos as f64 >= *scale) {
        Some((unit, scale)) => {
            let value = nanos as f64 / scale;
            let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
            format!("{value:.decimals$} {unit}")
        }
        None => format!("{nanos} ns"),
    }
}

pub fn percentiles(times: Percentiles) -> String {
    let [min, p50, p99, p99_9, max] =
        [times.min, times.p50, times.p99, times.p99_9, times.max].map(shown);
    format!("min {min}, median {p50}, 99% {p99}, 99.9% {p99_9}, max {max}")
}

pub fn rate(rate: Rate) -> String {
    match rate {
        Rate::Packets(rate) => scaled(rate, "pps"),
        Rate::Bits(rate) => scaled(rate, "bit/s"),
        _ => "max".into(),
    }
}

/// Says how a rate was taken, since `1k` is packets to some and bits to others.
pub fn note_meaning(flag: &str, rate: Option<Rate>) {
    if let Some(Rate::Bits(bits)) = rate {
        let (exact, hint) = (grouped(bits as u64), "; for packets, end it in pps");
        let hint = if bits < 1e6 { hint } else { "" };
        crate::output::note(format_args!("{flag} is {exact} bit/s on the wire{hint}"));
    }
}

/// The heads, and then a row for each.
pub fn stream_rows<'a>(streams: impl IntoIterator<Item = &'a StreamReport>) -> Vec<Vec<String>> {
    let heads = [
        "stream",
        "direction",
        "sent",
        "at",
        "received",
        "lost",
        "loss",
        "reordered",
        "median",
        "99%",
        "max",
    ];
    let row = |StreamReport { name, direction, sent, received, .. }: &StreamReport| {
        let (received, latency) =
            (received.as_ref(), received.as_ref().and_then(|it| it.latency_ns));
        let cells = [
            Some(name.clone()),
            Some(direction.name().into()),
            Some(grouped(sent.packets)),
            Some(scaled(sent.bits_per_second, "bit/s")),
            received.map(|it| grouped(it.packets)),
            received.map(|it| grouped(it.lost)),
            received.map(|it| percent(it.loss())),
            received.map(|it| grouped(it.reordered)),
            latency.map(|it| shown(it.p50)),
            latency.map(|it| shown(it.p99)),
            latency.map(|it| shown(it.max)),
        ];
        cells.map(|cell| cell.unwrap_or("-".into())).to_vec()
    };
    [heads.map(String::from).to_vec()].into_iter().chain(streams.into_iter().map(row)).collect()
}

pub fn sent(sent: &SendReport) -> Vec<String> {
    let mut lines = vec![format!(
        "sent {} packets in {}: {}",
        grouped(sent.packets),
        flows(sent.flows),
        rates(sent.packets_per_second, sent.bits_per_second)
    )];
    if sent.unsent > 0 {
        lines.push(format!("the sending port dropped {} more", grouped(sent.unsent)));
    }
    match (sent.limited_by, sent.reached()) {
        (Some(limit), Some(reached)) => lines.push(format!(
            "that is {:.1}% of the {} asked for: {}",
            reached * 100.0,
            rate(sent.asked),
            explanation(limit)
        )),
        (Some(limit), None) => lines.push(explanation(limit).into()),
        (None, _) if sent.delayed > 0 => lines.push(format!(
            "the generator was once {} behind, and caught up in a burst",
            shown(sent.max_lateness_ns)
        )),
        (None, _) => {}
    }
    lines
}

pub fn received(report: &ReceiveReport) -> Vec<String> {
    let [packets, lost, reordered, duplicates, corrupt] =
        [report.packets, report.lost, report.reordered, report.duplicates, report.corrupt]
            .map(grouped);
    let rates = rates(report.packets_per_second, report.bits_per_second);
    let mut lines = vec![
        format!("received {packets} packets: {rates}"),
        format!(
            "lost {lost} ({}), reordered {reordered}, duplicated {duplicates}, corrupt {corrupt}",
            percent(report.loss())
        ),
    ];
    lines.extend(
        report
            .latency_ns
            .map(|it| format!("latency ({} clock): {}", report.clock, percentiles(it))),
    );
    lines.extend(report.jitter_ns.map(|jitter| format!("jitter: {}", percentiles(jitter))));
    let remarks = [
        (report.foreign, "other frames were not of this test"),
        (report.late, "packets came too late to be told from duplicates, and count as lost"),
        (report.untimed, "packets seemed to arrive before they were sent; the clocks disagree"),
    ];
    let remarks = remarks.iter().filter(|(count, _)| *count > 0);
    lines.extend(remarks.map(|(count, remark)| format!("{} {remark}", grouped(*count))));
    if report.missed > 0 {
        let why = explanation(Limit::Receiver);
        lines.push(format!("{} frames were missed: {why}", grouped(report.missed)));
    }
    lines
}
