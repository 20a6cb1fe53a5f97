//! The results, as JSON, a table and CSV. Serialised names are public for good.

use ringport_traffic::rfc2544::{SizeReport, Trial};
use ringport_traffic::{Limit, Percentiles, StreamReport};
use serde::Serialize;

use crate::output;
use crate::traffic::setup::Provenance;
use crate::traffic::text::{explanation, flows, percent, shown, stream_rows};
use crate::units::{grouped, scaled};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub title: String,
    pub tx_port: String,
    pub rx_port: String,
    /// False if a signal or a failure left sizes untested.
    pub complete: bool,
    pub trial_seconds: f64,
    /// What the partial-loss search allows, from 0 to 1.
    pub loss_tolerance: f64,
    pub flows: u64,
    pub link_bits_per_second: Option<u64>,
    pub clock: &'static str,
    pub both_ways: bool,
    #[serde(flatten)]
    pub provenance: Provenance,
    pub sizes: Vec<SizeReport>,
}

/// One stream's counts in one direction, over all trials.
#[derive(Serialize)]
pub struct Total<'a> {
    name: &'a str,
    direction: &'static str,
    sent: u64,
    received: u64,
    lost: u64,
}

/// A row of the CSV, but for what all rows share.
#[derive(Default)]
struct Line {
    test: &'static str,
    rates: [f64; 2],
    loss: f64,
    limit: Option<Limit>,
    latency: Option<Percentiles>,
    /// Empty for both ways together.
    direction: &'static str,
    frames: Option<f64>,
}

impl Line {
    fn of_trial(test: &'static str, trial: &Trial) -> Self {
        let (rates, frames) = ([trial.rate(), trial.bits_per_second()], Some(trial.packets as f64));
        Self {
            test,
            rates,
            loss: trial.loss(),
            limit: trial.limited_by,
            latency: trial.latency_ns,
            direction: "",
            frames,
        }
    }

    fn of_direction(StreamReport { direction, sent, received, .. }: &StreamReport) -> Self {
        Self {
            test: "zero_loss_direction",
            rates: [sent.packets_per_second, sent.bits_per_second],
            latency: received.as_ref().and_then(|it| it.latency_ns),
            direction: direction.name(),
            frames: Some(sent.packets as f64),
            ..Self::default()
        }
    }
}

/// Quoted, and kept from being run as a formula by a spreadsheet.
fn csv_text(text: &str) -> String {
    let formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    format!("\"{}{}\"", if formula { "'" } else { "" }, text.replace('"', "\"\""))
}

impl Report {
    pub fn totals(&self) -> Vec<Total<'_>> {
        let mut totals: Vec<Total<'_>> = Vec::new();
        for trial in self.sizes.iter().flat_map(|size| &size.trials) {
            for (number, StreamReport { name, direction, sent, received, .. }) in
                trial.streams.iter().enumerate()
            {
                if number == totals.len() {
                    totals.push(Total {
                        name,
                        direction: direction.name(),
                        sent: 0,
                        received: 0,
                        lost: 0,
                    });
                }
                totals[number].sent += sent.packets;
                totals[number].received += received.as_ref().map_or(0, |it| it.packets);
                totals[number].lost += received.as_ref().map_or(0, |it| it.lost);
            }
        }
        totals
    }

    /// The throughputs; then any several streams at no loss, and any back-to-back results.
    pub fn tables(&self) -> Vec<Vec<Vec<String>>> {
        let (mut streams, mut bursts) = (Vec::new(), Vec::new());
        for SizeReport { name, zero_loss, back_to_back, .. } in &self.sizes {
            let rows =
                stream_rows(zero_loss.streams.iter().filter(|_| zero_loss.streams.len() > 1));
            let labels = ["size, at no loss"].into_iter().chain(std::iter::repeat(&**name));
            let rows = labels.zip(rows).map(|(label, row)| [vec![label.into()], row].concat());
            streams.extend(rows.skip(usize::from(!streams.is_empty())));
            bursts.extend(back_to_back.iter().map(|it| {
                let frames = [it.frames.round() as u64, it.least, it.most].map(grouped);
                let rest =
                    [scaled(it.packets_per_second, "pps"), it.limited_by.name().replace('_', " ")];
                [&[name.clone()][..], &frames, &rest].concat()
            }));
        }
        bursts.insert(
            0,
            ["size", "frames back to back", "least", "most", "at", "limit"]
                .map(String::from)
                .into(),
        );
        [self.rows()]
            .into_iter()
            .chain([streams, bursts].into_iter().filter(|it| it.len() > 1))
            .collect()
    }

    /// The heads, then a row for each size.
    fn rows(&self) -> Vec<Vec<String>> {
        let partial = format!("pps at {} loss", percent(self.loss_tolerance));
        let heads = [
            "size",
            "pps at no loss",
            "on the wire",
            "of link",
            "limit",
            "median",
            "99%",
            &partial,
            "limit",
        ];
        let row = |SizeReport { name, zero_loss: zero, partial_loss: partial, .. }: &SizeReport| {
            let share = self.link_bits_per_second.map(|link| zero.bits_per_second / link as f64);
            let latency = |pick: fn(Percentiles) -> u64| zero.latency_ns.map(pick).map(shown);
            let cells = [
                Some(name.clone()),
                Some(grouped(zero.packets_per_second as u64)),
                Some(scaled(zero.bits_per_second, "bit/s")),
                share.map(percent),
                Some(zero.limited_by.name().replace('_', " ")),
                latency(|it| it.p50),
                latency(|it| it.p99),
                Some(grouped(partial.packets_per_second as u64)),
                Some(partial.limited_by.name().replace('_', " ")),
            ];
            cells.map(|cell| cell.unwrap_or("-".into())).to_vec()
        };
        [heads.map(String::from).to_vec()].into_iter().chain(self.sizes.iter().map(row)).collect()
    }

    /// What a reader must know to trust the table.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = vec![format!(
            "Trials of {} s, with {}. Median and 99% are the latency at no loss, by the {} \
             clock.",
            self.trial_seconds,
            flows(self.flows),
            self.clock
        )];
        notes.extend(
            self.both_ways.then(|| "Traffic went both ways, and a rate is that of one.".into()),
        );
        for limit in [Limit::Generator, Limit::Port, Limit::Receiver] {
            let results = self.sizes.iter().flat_map(|it| [&it.zero_loss, &it.partial_loss]);
            if results.into_iter().any(|result| result.limited_by == limit) {
                let (name, why) = (limit.name(), explanation(limit));
                notes
                    .push(format!("Where the limit is \"{name}\", the device may do more: {why}."));
            }
        }
        notes.extend(
            (!self.complete).then(|| "The test ended early, and sizes are missing.".into()),
        );
        notes
    }

    pub fn text(&self) -> String {
        let tables = String::from_iter(
            self.tables().iter().map(|it| format!("\n{}\n", output::table(it, 0))),
        );
        format!("{tables}{}\n{}", self.notes().join("\n"), self.provenance.lines()[0])
    }

    fn lines(&self, size: &SizeReport) -> Vec<Line> {
        let searches = [
            ("zero_loss", &size.zero_loss, 0.0),
            ("partial_loss", &size.partial_loss, self.loss_tolerance),
        ];
        let searches = searches.map(|(test, it, loss)| Line {
            test,
            rates: [it.packets_per_second, it.bits_per_second],
            loss,
            limit: Some(it.limited_by),
            latency: it.latency_ns,
            ..Line::default()
        });
        let curve = size.loss_curve.iter().map(|it| Line::of_trial("loss_curve", it));
        let directions =
            size.zero_loss.directions.iter().filter(|_| self.both_ways).map(Line::of_direction);
        let bursts = size.back_to_back.iter().map(|it| Line {
            frames: Some(it.frames),
            limit: Some(it.limited_by),
            loss: 0.0,
            latency: None,
            ..Line::of_trial("back_to_back", size.loss_curve.first().unwrap_or(&size.trials[0]))
        });
        let trials = size
            .trials
            .iter()
            .map(|it| Line::of_trial(if it.repeated { "spoiled_trial" } else { "trial" }, it));
        searches.into_iter().chain(curve).chain(directions).chain(bursts).chain(trials).collect()
    }

    /// A row for each result, each point of a loss curve and each trial.
    pub fn csv(&self) -> String {
        let mut csv = String::from(
            "title,tx_port,rx_port,size,test,packets_per_second,bits_per_second,loss,limited_by,\
             latency_min_ns,latency_p50_ns,latency_p99_ns,latency_max_ns,\
             name,direction,frames,date,version,kernel,command\r\n",
        );
        let Provenance { date, versions, setup } = &self.provenance;
        let texts = [&self.title, &self.tx_port, &self.rx_port].map(|it| csv_text(it)).join(",");
        let made =
            [date, versions.ringport, &versions.kernel, &setup.command].map(csv_text).join(",");
        for report @ SizeReport { name, size, .. } in &self.sizes {
            for Line { test, rates: [rate, bits], loss, limit, latency, direction, frames } in
                self.lines(report)
            {
                let latency =
                    latency.map(|it| [it.min, it.p50, it.p99, it.max].map(|n| n.to_string()));
                let (latency, limit) =
                    (latency.unwrap_or_default().join(","), limit.map_or("", Limit::name));
                let (name, frames) =
                    (csv_text(name), frames.map_or(String::new(), |it| it.to_string()));
                csv += &format!(
                    "{texts},{size},{test},{rate:.0},{bits:.0},{loss},{limit},{latency},{name},{direction},{frames},{made}\r\n"
                );
            }
        }
        csv
    }
}

#[cfg(test)]
mod tests {
    use super::csv_text;

    #[test]
    fn text_in_a_cell_stays_text() {
        assert_eq!(csv_text("a \"b\",\nc"), "\"a \"\"b\"\",\nc\"");
        for formula in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\r1"] {
            assert_eq!(csv_text(formula), format!("\"'{formula}\""));
        }
    }
}
