//! `route` with full tables in the kernel: its cost beside DPDK's l3fwd, and its start.
//!
//! The routes lie in a namespace with no way out, and the packets go only into the model.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use ringport_sim::Sim;
use ringport_testing::frameworks::eal;
use ringport_testing::lab::Process;
use ringport_testing::netns::{Namespace, run};
use ringport_testing::router;

use crate::bench::{Bench, Result, is_within, print_table};
use crate::generator::output;
use crate::lock_step::{self, Case, RINGPORT, on_mlx5};

const ROUTES: [usize; 2] = [1_000_000, 200_000];
/// As many as l3fwd's table holds.
const FLOWS: usize = 1024;
/// The ports' networks are this one and the next, where the model has no sources.
const NETWORK: usize = 8;
const MOST_OF_L3FWD_FOR_IPV6: f64 = 0.5;
const MOST_SECONDS: f64 = 10.0;
const MOST_MIB: f64 = 512.0;
const L3FWD: &str = "/usr/share/dpdk/examples/l3fwd";

struct Row {
    name: &'static str,
    family: usize,
    /// The file of the flows' destinations.
    destinations: &'static str,
    rp_filter: &'static str,
    /// Without one, the limit is a share of l3fwd's count.
    limit: Option<f64>,
    has_peer: bool,
}

const IPV4: Row = Row {
    name: "IPv4, 1,000,000 routes",
    family: 0,
    destinations: "destinations0",
    rp_filter: "0",
    limit: Some(87.0),
    has_peer: true,
};
const VARIED: Row = Row { has_peer: false, ..IPV4 };
const ROWS: [Row; 5] = [
    IPV4,
    Row { name: "IPv4 under rp_filter", rp_filter: "2", limit: Some(110.0), ..VARIED },
    Row { name: "IPv4 to neighbours", destinations: "neighbours", limit: Some(165.0), ..VARIED },
    Row { name: "IPv4 by equal-cost paths", destinations: "shared", limit: Some(150.0), ..VARIED },
    Row {
        name: "IPv6, 200,000 routes",
        family: 1,
        destinations: "destinations1",
        limit: None,
        ..IPV4
    },
];

/// Prefix lengths in about the Internet's shares, in twentieths.
const LENGTHS: [[u32; 20]; 2] = [
    [24, 24, 24, 24, 24, 24, 24, 24, 24, 24, 24, 24, 23, 23, 22, 22, 22, 21, 20, 19],
    [48, 48, 48, 48, 48, 48, 48, 48, 48, 48, 47, 46, 44, 44, 40, 40, 36, 32, 32, 29],
];

/// Networks, as the top bits of 128, with their lengths. IPv6 ones cluster in 30,000 allocations.
fn table(family: usize) -> Vec<(u128, u32)> {
    let (mut rng, mut all) = (fastrand::Rng::with_seed(family as u64), BTreeSet::new());
    let allocations =
        Vec::from_iter((0..30_000).map(|_| u128::from(rng.u32(0x2400_0000..0x2c10_0000)) << 96));
    while all.len() < ROUTES[family] {
        let (length, below_127) =
            (LENGTHS[family][rng.usize(..20)], rng.u32(0x0100_0000..0x7f00_0000));
        let bits =
            [u128::from(below_127) << 96, allocations[rng.usize(..30_000)] | rng.u128(..) >> 32]
                [family];
        all.insert((bits & !(u128::MAX >> length), length));
    }
    all.into_iter().collect()
}

fn address(family: usize, bits: u128) -> IpAddr {
    [Ipv4Addr::from_bits((bits >> 96) as u32).into(), Ipv6Addr::from_bits(bits).into()][family]
}

/// Gives the kernel both tables over eight next hops on both ports, and writes the flows' destinations
/// and l3fwd's routes to them.
fn fill_kernel(folder: &Path) -> Result<()> {
    let gateway = |family: usize, hop: usize| {
        let (network, host) = (NETWORK + hop % 2, 2 + hop);
        [format!("198.18.{network}.{host}"), format!("2001:2:0:{network}::{host}")][family].clone()
    };
    let mut batch = String::new();
    for family in 0..2 {
        let (routes, mut destinations, mut theirs) = (table(family), String::new(), String::new());
        let neighbour = |hop| {
            format!(
                "neigh add {} dev sim{} lladdr 02:00:00:00:00:0{hop}\n",
                gateway(family, hop),
                hop % 2
            )
        };
        batch.extend((0..8).map(neighbour));
        let mut rng = fastrand::Rng::with_seed(2);
        for (number, &(bits, length)) in routes.iter().enumerate() {
            let (hop, prefix) = (rng.usize(..8), format!("{}/{length}", address(family, bits)));
            batch += &format!("route add {prefix} via {}\n", gateway(family, hop));
            if number % (routes.len() / FLOWS) == 0 && number / (routes.len() / FLOWS) < FLOWS - 8 {
                destinations += &format!("{}\n", address(family, bits | rng.u128(..) >> length));
                theirs += &format!("R{prefix} {}\n", hop % 2);
            }
        }
        fs::write(folder.join(format!("destinations{family}")), destinations)?;
        fs::write(folder.join(format!("l3fwd{family}")), theirs)?;
    }
    let gateways = Vec::from_iter((0..8).map(|hop| gateway(0, hop)));
    batch += &format!("route add 198.18.0.0/16 via {}\n", gateways[0]);
    batch += &format!("route add 198.19.0.0/16 nexthop via {}\n", gateways.join(" nexthop via "));
    fs::write(folder.join("neighbours"), gateways.join("\n"))?;
    fs::write(folder.join("shared"), "198.19.0.1")?;
    fs::write(folder.join("routes"), batch)?;
    output(Command::new("ip").arg("-batch").arg(folder.join("routes")))?;
    Ok(fs::remove_file(folder.join("routes"))?)
}

/// The seconds until packets flow, and the peak of resident memory in MiB.
fn start(bench: &Bench) -> Result<[f64; 2]> {
    let mut command = Sim::new().options(["--kernel"]).command(&bench.ringport);
    let began = Instant::now();
    let router =
        Process::spawn(command.args(format!("route rdma:sim0 rdma:sim1 {RINGPORT}").split(' ')));
    router.await_message("forwarding on", 1);
    let seconds = began.elapsed().as_secs_f64();
    let child = fs::read_to_string(format!("/proc/{0}/task/{0}/children", router.child.id()))?;
    let status = fs::read_to_string(format!("/proc/{}/status", child.trim()))?;
    let peak =
        status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1).ok_or("no peak")?;
    let has_all =
        router.read("err").contains("routing by 1,000,0") && router.read("err").contains(" 200,0");
    has_all.then_some([seconds, peak.parse::<f64>()? / 1024.0]).ok_or(router.read("err").into())
}

fn count(bench: &mut Bench, row: &Row) -> Result<Vec<String>> {
    let &Row { name, family, destinations, .. } = row;
    fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", row.rp_filter)?;
    let folder = bench.folder.display();
    let source = format!("--size {} --destinations {folder}/{destinations}", [64, 78][family]);
    let (ours, theirs) =
        (format!("{source} --kernel --expect routed"), format!("{source} --expect anything"));
    let line = format!("route rdma:sim0 rdma:sim1 {RINGPORT}");
    let l3fwd = format!(
        "{} {} -- -p 3 -P --config (0,0,1),(1,0,1) --rule_ipv4={folder}/l3fwd0 --rule_ipv6={folder}/l3fwd1",
        eal(1024),
        on_mlx5("")
    );
    let count = |model, who, program: &Path, line: &str| {
        lock_step::count(
            bench,
            &Case { name, model, ..Case::PLAIN },
            who,
            program,
            &Vec::from_iter(line.split_whitespace()),
        )
    };
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = (row.has_peer && !bench.profile)
            .then(|| scope.spawn(|| count(&theirs, "l3fwd", &bench.folder.join("l3fwd"), &l3fwd)));
        (
            count(&ours, "route", &bench.ringport, &line),
            theirs.map(|it| it.join().expect("no panic")),
        )
    });
    let (ours, theirs) = (ours?, theirs.transpose()?.map(|count| count.instructions()));
    ours.review(bench, name);
    let limit = row.limit.or(theirs.map(|theirs| theirs * MOST_OF_L3FWD_FOR_IPV6));
    bench.expect(limit.is_none_or(|limit| is_within(ours.instructions(), limit)), || {
        format!(
            "routing {name}: {:.1} instructions a packet is over the limit",
            ours.instructions()
        )
    });
    let figures = [Some(ours.instructions()), limit, theirs]
        .map(|it| it.map_or(String::new(), |it| format!("{it:.1}")));
    Ok([vec![name.into()], figures.into()].concat())
}

pub fn cost(bench: &mut Bench) -> Result<()> {
    let namespace = Namespace::new().ok_or("this needs root")?;
    router::prepare(&namespace, true);
    let build = format!(
        "cc -w -O3 -DALLOW_EXPERIMENTAL_API -I../common main.c l3fwd_*.c -o {}/l3fwd $(pkg-config --cflags --libs libdpdk)",
        bench.folder.display()
    );
    if !bench.profile {
        output(Command::new("sh").args(["-c", &build]).current_dir(L3FWD))?;
    }
    for port in 0..2 {
        namespace.enter(|| {
            run(&format!("ip tuntap add sim{port} mode tap"));
            run(&format!("ip link set sim{port} address 02:52:50:00:00:0{port}"));
        });
        router::address(&namespace, &format!("sim{port}"), NETWORK + port, 1);
    }
    namespace.enter(|| {
        fill_kernel(&bench.folder)?;
        let wanted = Vec::from_iter(ROWS.iter().filter(|row| bench.wants(row.name)));
        let rows = wanted.into_iter().map(|row| count(bench, row)).collect::<Result<Vec<_>>>()?;
        print_table(
            "Routing on the model",
            &["For each packet", "Instructions", "limit", "l3fwd"],
            &rows,
        );
        let [seconds, mib] = start(bench)?;
        bench.expect(seconds <= MOST_SECONDS && mib <= MOST_MIB, || {
            format!("route's start: {seconds:.1} s, {mib:.0} MiB")
        });
        let row = vec!["Both tables".into(), format!("{seconds:.1}"), format!("{mib:.0}")];
        print_table("Starting a router", &["", "Seconds", "Peak MiB"], &[row]);
        Ok(())
    })
}
