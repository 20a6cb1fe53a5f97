//! BIRD beside the router, and two routers side by side.

use std::fs;
use std::process::Command;
use std::time::Duration;

use ringport_testing::lab::{Lab, Process};
use ringport_testing::netns::{Namespace, have, wait_for};
use ringport_testing::router::{self, FAR};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Flows, Router, forwarded_by_kernel};

const ROUTES: [u64; 2] = [60_000, 40_000];
/// The far host answers for all that it announces. These are in routes that stay.
const ANNOUNCED: [&str; 2] = ["198.19.0.2", "2001:2:0:1002::2"];

struct Bird(#[allow(dead_code, reason = "it ends when dropped")] Process, TempDir);

impl Bird {
    /// `host` is its own number on the far network.
    fn start(namespace: &Namespace, host: u32, channel: &str, protocols: &str) -> Self {
        let (folder, peer) = (tempfile::tempdir().unwrap(), 3 - host);
        let session = |family: &str, network: &str| {
            format!(
                "protocol bgp {{ local {network}{host} as 6450{host}; neighbor {network}{peer} as 6450{peer}; \
                 connect delay time 1; connect retry time 1; {family} {{ {channel} }}; }}\n"
            )
        };
        let sessions = session("ipv4", "198.18.1.") + &session("ipv6", "2001:2:0:1::");
        let config =
            format!("router id 198.18.1.{host};\nprotocol device {{}}\n{sessions}{protocols}");
        fs::write(folder.path().join("conf"), config).unwrap();
        let mut bird = Command::new("bird");
        bird.args(["-f", "-c", "conf", "-s", "socket"]).current_dir(&folder);
        Self(namespace.enter(|| Process::spawn(&mut bird)), folder)
    }

    fn tell(&self, command: &str) {
        ringport_testing::built::succeed(
            Command::new("birdc").args(["-s", "socket", command]).current_dir(&self.1),
        );
    }
}

/// Every other route is in a protocol whose name starts with `odd`.
fn announcements() -> String {
    let half = |(name, first): (&str, u64)| {
        let ipv4: String = (first..ROUTES[0])
            .step_by(2)
            .map(|n| format!("route 198.19.{}.{}/32 blackhole;\n", n >> 8, n & 255))
            .collect();
        let ipv6: String = (first..ROUTES[1])
            .step_by(2)
            .map(|n| format!("route 2001:2:0:{:x}::/64 blackhole;\n", 0x1000 + n))
            .collect();
        format!(
            "protocol static {name}4 {{ ipv4; {ipv4} }}\nprotocol static {name}6 {{ ipv6; {ipv6} }}\n"
        )
    };
    [("even", 0), ("odd", 1)].map(half).concat()
}

fn routes_by_bgp(kind: &str) {
    if !have(&["bird", "traceroute"]) {
        return;
    }
    let Some((lab, router)) = Router::in_lab(kind, "") else { return };
    lab.hosts[1].run(&format!("ip address add {}/32 dev lo", ANNOUNCED[0]));
    lab.hosts[1].run(&format!("ip address add {}/128 dev lo", ANNOUNCED[1]));
    let far = Bird::start(&lab.hosts[1], 2, "import none; export all;", &announcements());
    let to_kernel =
        "protocol kernel { ipv4 { export all; }; }\nprotocol kernel { ipv6 { export all; }; }";
    let _near = Bird::start(&lab.middle, 1, "import all; export none;", to_kernel);
    // Beside BIRD's, the kernel has a few routes of its own.
    let has = |share: u64| {
        let counts = ["ipv4", "ipv6"].map(|family| router.count(&format!("/routes/{family}")));
        (0..2).all(|family| {
            (ROUTES[family] / share..ROUTES[family] / share + 20).contains(&counts[family])
        })
    };
    (0..4).find(|_| (0..300).any(|_| has(1) || pause())).expect("BIRD's routes never came");

    let before = forwarded_by_kernel(&lab.middle);
    for (address, hop) in ANNOUNCED.into_iter().zip(["198.18.0.1", "2001:2::1"]) {
        lab.iperf(address);
        let trace = lab.hosts[0].run(&format!("traceroute -n -q 1 -N 1 -w 20 {address}"));
        let hops =
            Vec::from_iter(trace.lines().skip(1).filter_map(|line| line.split_whitespace().nth(1)));
        assert_eq!(hops, [hop, address], "{trace}");
    }
    assert!(router.count("/ports/1/tx_packets") > 10_000);
    assert!(forwarded_by_kernel(&lab.middle) - before < 100, "the kernel did the work");

    let mut flows = ANNOUNCED.map(|address| Flows::new(&lab.hosts, address, 8));
    let mut rounds = 0;
    for (verb, share) in [("disable", 2), ("enable", 1)] {
        far.tell(&format!("{verb} \"odd*\""));
        while !has(share) {
            (0..50).for_each(|_| flows.iter_mut().for_each(Flows::cross));
            rounds += 1;
            assert!(rounds < 5000, "the change never came");
        }
        let way = if share == 2 { "to the kernel (no_route)" } else { "by port1 to" };
        ["198.19.0.3", "2001:2:0:1003::2"]
            .into_iter()
            .for_each(|address| router.await_way(address, way));
    }
    assert!(rounds > 0);
    let ended = router.stop();
    assert!(
        ended.number("1/kernel/own") > 100 && ended.number("0/kernel/ttl") == 2,
        "{}",
        ended.messages
    );
}

fn pause() -> bool {
    std::thread::sleep(Duration::from_millis(100));
    false
}

#[test]
fn bird_learns_100_000_routes_through_the_model() {
    routes_by_bgp("rdma");
}

#[test]
fn bird_learns_100_000_routes_through_xdp_ports() {
    routes_by_bgp("xdp");
}

#[test]
fn bird_learns_100_000_routes_through_packet_ports() {
    routes_by_bgp("packet");
}

#[test]
fn two_routers_share_the_flows_and_killing_one_loses_only_what_was_in_flight() {
    const FLOWS: usize = 64;
    let (Some(lab), Some(second)) = (Lab::routed(), Namespace::new()) else { return };
    router::prepare(&second, true);
    for (side, host) in lab.hosts.iter().enumerate() {
        router::join(&second, &format!("f{side}"), host, "end2", 2 + side);
    }
    second.run(&format!("ip route add {} via 198.18.3.2", FAR[0]));
    router::set(&lab.hosts[0], "ipv4/fib_multipath_hash_policy", "1");
    lab.hosts[0]
        .run(&format!("ip route add {} nexthop via 198.18.0.1 nexthop via 198.18.2.1", FAR[0]));
    let [doomed, survivor] = [(&lab.middle, "xdp"), (&second, "packet")]
        .map(|(namespace, kind)| Router::start(namespace, None, &format!("{kind}:f0 {kind}:f1")));
    let mut flows = Flows::new(&lab.hosts, FAR[0], FLOWS);
    (0..100).for_each(|_| flows.cross());
    let shares = [&doomed, &survivor].map(|router| router.count("/ports/1/tx_packets"));
    assert!(shares.iter().all(|&share| share > 1000), "{shares:?}");

    let (mut lost, mut process) = (0, doomed.forwarder.process);
    process.signal(Signal::KILL);
    wait_for("the router to die", || {
        lost += flows.lost_within(Duration::from_secs(2));
        process.child.try_wait().unwrap().is_some()
    });
    lab.check_untouched();
    let before = forwarded_by_kernel(&lab.middle);
    (0..100).for_each(|_| flows.cross());
    assert!(lost < FLOWS && forwarded_by_kernel(&lab.middle) > before + 1000, "{lost}");
    survivor.stop();
}
