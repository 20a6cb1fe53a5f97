//! What sets and forwarding actions add to the cost of a plain pair.

use std::fs;
use std::net::Ipv4Addr;

use crate::bench::{Bench, Result, in_parallel, is_within, print_table};
use crate::lock_step::{self, Case, RINGPORT};

const PREFIXES: usize = 1_000_000;
const MOST_FOR_A_SET: f64 = 30.0;

/// Hosts and small networks all over the address space, but for the model's own 198.18.0.0/15.
fn blocklist() -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    let addresses = std::iter::repeat_with(|| (rng.u32(..), [32, 32, 32, 24, 22][rng.usize(..5)]));
    let outside = addresses.filter(|(address, _)| address >> 17 != 0xc612 >> 1).take(PREFIXES);
    outside
        .map(|(address, length)| format!("{}/{length}\n", Ipv4Addr::from_bits(address)))
        .collect()
}

pub fn cost(bench: &mut Bench) -> Result<()> {
    // The set `some` also has every 16th of the source's flows.
    let some = (0..1024).step_by(16).map(|flow| format!("198.18.{}.{}\n", flow >> 8, flow & 255));
    let (none, path) = (blocklist(), |name: &str| bench.folder.join(name).display().to_string());
    fs::write(path("none"), &none)?;
    fs::write(path("some"), none + &some.collect::<String>())?;
    // The name, the rule, the set, and the most that it may add.
    let rows = [
        ("a plain pair", "", "", None),
        ("a set of 1,000,000 prefixes", "src net @set => drop", "none", Some(MOST_FOR_A_SET)),
        ("that set for both addresses", "net @set => drop", "none", None),
        ("that set, with 1 source in 16 in it", "src net @set => mirror port2", "some", None),
        ("to", "any => to port1", "", None),
        ("balance", "any => balance port1", "", None),
        ("limit", "any => limit 1000G", "", None),
        ("mirror, to a null port", "any => mirror port2", "", None),
        ("push-vlan and pop-vlan", "any => push-vlan 5 pop-vlan", "", None),
    ];
    let rows =
        Vec::from_iter(rows.into_iter().filter(|row| row.1.is_empty() || bench.wants(row.0)));
    let counts = in_parallel(&rows, |&(name, rule, set, _)| {
        let mut line = format!("fwd rdma:mlx5_0 rdma:mlx5_1 {RINGPORT}");
        line.extend(rule.contains("port2").then_some(" null:rx-queues=0"));
        line.extend((!set.is_empty()).then(|| format!(" --set set={}", path(set))));
        let words =
            line.split(' ').chain(["--rule", rule].into_iter().filter(|_| !rule.is_empty()));
        lock_step::count(
            bench,
            &Case { name, ..Case::PLAIN },
            "broker",
            &bench.ringport,
            &Vec::from_iter(words),
        )
    });
    let (mut plain, mut table) = (None, Vec::new());
    for ((name, rule, _, limit), count) in rows.into_iter().zip(counts) {
        let mut count = count?;
        if rule.contains("limit") {
            // The clock is read once a burst at most, which is a system call only under valgrind.
            count.profile.system_calls =
                count.profile.system_calls.saturating_sub(count.window.packets / 256 + 1);
        }
        count.review(bench, name);
        let added = count.instructions() - *plain.get_or_insert(count.instructions());
        bench.expect(limit.is_none_or(|limit| is_within(added, limit)), || {
            format!("{name}: +{added:.1}")
        });
        let limit = limit.map_or(String::new(), |limit| format!("+{limit:.0}"));
        table.push(vec![
            name.into(),
            format!("{:.1}", count.instructions()),
            format!("+{added:.1}"),
            limit,
        ]);
    }
    print_table(
        "Rules in the engine",
        &["For each packet", "Instructions", "Added", "limit"],
        &table,
    );
    Ok(())
}
