//! Two statuses, as lines of text.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use unicode_width::UnicodeWidthStr;

use crate::control::view::{Port, Status};
use crate::output::table;
use crate::report::Counts;
use crate::units::{grouped, scaled};

/// What the other columns of the widest table take.
const BESIDE_NAMES: usize = 64;
const MOST_RULES: usize = 16;

/// Cuts `text` to `width` columns, and shows that it did.
pub fn fit(text: &str, width: usize) -> String {
    let mut text = text.replace(char::is_control, "?");
    if text.width() > width {
        while text.width() >= width && text.pop().is_some() {}
        text.push('~');
    }
    text
}

fn share(part: u64, whole: u64) -> f64 {
    (part as f64 / whole.max(1) as f64).min(1.0)
}

fn gauge(share: f64) -> String {
    let bar = "#".repeat((share * 20.0).round() as usize);
    match share > 0.0 && share < 0.001 {
        true => format!("[{bar:20}]  <0.1%"),
        false => format!("[{bar:20}] {:5.1}%", share * 100.0),
    }
}

fn cells<const N: usize>(heads: [&str; N]) -> Vec<Vec<String>> {
    vec![heads.map(String::from).to_vec()]
}

/// The time between two statuses.
struct Span(f64);

impl Span {
    fn rate(&self, before: u64, now: u64) -> String {
        scaled(now.saturating_sub(before) as f64 / self.0, "").replace(' ', "")
    }

    fn ports(&self, ports: &[(String, &Port, &Port)]) -> String {
        let mut rows =
            cells(["PORT", "LINK", "RX pps", "RX bit/s", "TX pps", "TX bit/s", "DROP pps"]);
        for (name, before, now) in ports {
            let pairs = before.counts.for_rates().into_iter().zip(now.counts.for_rates());
            let rates = pairs.map(|(before, now)| format!("{:>8}", self.rate(before, now)));
            rows.push([name.clone(), now.state().into()].into_iter().chain(rates).collect());
        }
        table(&rows, 2)
    }

    /// A table of the counts that each port has by name, if any has one.
    fn by_name(
        &self,
        heads: [&str; 2],
        ports: &[(String, &Port, &Port)],
        of: fn(&Port) -> &BTreeMap<String, u64>,
    ) -> Option<String> {
        let mut rows = cells([heads[0], heads[1], "pps", "TOTAL"]);
        for (name, before, now) in ports {
            for (reason, &total) in of(now) {
                let rate = self.rate(of(before).get(reason).map_or(0, |&n| n), total);
                rows.push(vec![name.clone(), reason.clone(), format!("{rate:>8}"), grouped(total)]);
            }
        }
        (rows.len() > 1).then(|| table(&rows, 2))
    }

    /// The busiest of those that have matched.
    fn rules(&self, ports: &[(String, &Port, &Port)], columns: usize) -> Option<String> {
        let mut matched = Vec::new();
        for (name, before, now) in ports {
            let before: HashMap<_, _> =
                before.rules.iter().map(|it| (&it.rule, it.packets)).collect();
            for (rule, total) in
                now.rules.iter().filter_map(|it| Some((&it.rule, it.packets.filter(|&n| n > 0)?)))
            {
                matched.push((
                    total.saturating_sub(before.get(rule).map_or(0, |it| it.unwrap_or(0))),
                    total,
                    name,
                    rule,
                ));
            }
        }
        matched.sort_by_key(|&(fresh, total, ..)| Reverse((fresh, total)));
        let mut rows = cells(["PORT", "RULE", "pps", "HITS"]);
        rows.extend(matched.into_iter().take(MOST_RULES).map(|(fresh, total, name, rule)| {
            let room = columns.saturating_sub(name.width() + 34).max(16);
            vec![
                name.clone(),
                fit(rule, room),
                format!("{:>8}", self.rate(0, fresh)),
                grouped(total),
            ]
        }));
        (rows.len() > 1).then(|| table(&rows, 2))
    }

    fn queues(&self, ports: &[(String, &Port, &Port)]) -> String {
        let mut rows = cells(["PORT", "QUEUE", "SHARE OF THE PORT'S RX", "RX pps", "TX pps"]);
        let received = |old: &Counts, new: &Counts| new.rx_packets.saturating_sub(old.rx_packets);
        for (name, before, now) in ports {
            let all = received(&before.counts, &now.counts);
            for (index, (old, new)) in before.queues.iter().zip(&now.queues).enumerate() {
                rows.push(vec![
                    name.clone(),
                    index.to_string(),
                    gauge(share(received(old, new), all)),
                    format!("{:>8}", self.rate(old.rx_packets, new.rx_packets)),
                    format!("{:>8}", self.rate(old.tx_packets, new.tx_packets)),
                ]);
            }
        }
        table(&rows, 3)
    }

    fn cores(&self, before: &Status, now: &Status) -> String {
        let mut rows = cells(["CORE", "BUSY POLLS", "pps", "PACKETS A BUSY POLL"]);
        for (old, new) in before.workers.iter().zip(&now.workers) {
            let busy = new.busy_polls.saturating_sub(old.busy_polls);
            let packets = new.packets.saturating_sub(old.packets);
            rows.push(vec![
                new.core.to_string(),
                gauge(share(busy, new.polls.saturating_sub(old.polls))),
                format!("{:>8}", self.rate(old.packets, new.packets)),
                format!("{:.1}", packets as f64 / busy.max(1) as f64),
            ]);
        }
        table(&rows, 2)
    }
}

pub fn render(before: &Status, now: &Status, columns: usize) -> Vec<String> {
    // After a restart there is nothing to compare with.
    let before = if before.seconds < now.seconds { before } else { now };
    let span = Span((now.seconds - before.seconds).max(1e-6));
    let name_width = columns.saturating_sub(BESIDE_NAMES).max(8);
    let pairs = before.ports.iter().zip(&now.ports);
    let ports: Vec<_> = pairs.map(|(old, new)| (fit(&new.name, name_width), old, new)).collect();
    let (up, used) = (now.seconds as u64, now.pool.buffers.saturating_sub(now.pool.free));
    let (days, hours, minutes) = (up / 86_400, up / 3600 % 24, up / 60 % 60);
    let command = if now.routes.is_some() { "route" } else { "fwd" };
    let mut head = format!(
        "ringport {command}, up {days}d {hours:02}:{minutes:02}:{:02}\nPOOL  {} in use, {} of {} buffers",
        up % 60,
        gauge(share(used, now.pool.buffers)),
        grouped(used),
        grouped(now.pool.buffers),
    );
    head.extend(now.routes.iter().map(|routes| format!("\nTABLE {routes}")));
    head.extend(now.sets.iter().map(|set| format!("\nSET   {set}")));
    let drops = span.by_name(["DROPS", "REASON"], &ports, |port| &port.counts.drops);
    let parts = [
        Some(head),
        Some(span.ports(&ports)),
        Some(drops.unwrap_or("DROPS  none".into())),
        span.by_name(["KERNEL", "CAUSE"], &ports, |port| &port.kernel),
        span.rules(&ports, columns),
        Some(span.cores(before, now)),
        Some(span.queues(&ports)),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    parts.join("\n\n").lines().map(|line| fit(line, columns)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::view::{Pool, Worker};

    fn after(seconds: u64) -> Status {
        let counts = |rate: u64| Counts {
            rx_packets: rate * seconds,
            rx_bytes: 60 * rate * seconds,
            drops: [("tx_too_many_segments".to_owned(), 500 * seconds)].into(),
            ..Counts::default()
        };
        let (name, queues) = ("é東".repeat(16), vec![counts(111_600_000), counts(37_200_000)]);
        let port = Port { name, counts: counts(148_800_000), queues, ..Port::default() };
        let (polls, busy_polls, packets) = (1000 * seconds, 100 * seconds, 3200 * seconds);
        Status {
            seconds: seconds as f64,
            ports: vec![port],
            pool: Pool { buffers: 16_777_216, free: 4_194_304 },
            workers: vec![Worker { core: 1023, polls, busy_polls, packets }],
            ..Status::default()
        }
    }

    #[test]
    fn the_largest_figures_are_right_and_fit_80_columns() {
        let lines = render(&after(31_536_000), &after(31_536_002), 80);
        assert!(lines.iter().all(|line| line.width() <= 80 && !line.ends_with('~')));
        let text = lines.join(" ").split_whitespace().collect::<Vec<_>>().join(" ");
        for expected in [
            "up 365d 00:00:02",
            "75.0% in use, 12,582,912 of",
            "removed 148.80M 99.99G 0 0 500",
            "tx_too_many_segments 500 15,768,001,000",
            "10.0% 3.20k 32.0",
            "25.0% 37.20M 0",
        ] {
            assert!(text.contains(expected), "{expected}: {text}");
        }
    }
}
