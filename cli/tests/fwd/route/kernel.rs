//! Following the kernel's tables and settings, and refusing to bypass the rest of it.

use std::fs;

use ringport_testing::lab::Lab;
use ringport_testing::netns::{have, wait_for};
use ringport_testing::router::{self, FAR};
use rustix::process::Signal;

use super::{Flows, Router, forwarded_by_kernel};
use crate::run::alone;

const PORTS: &str = "route packet:f0 packet:f1";

#[test]
fn what_would_be_bypassed_is_refused_by_name_unless_it_is_allowed() {
    let nft = |hook: &str, rest: &str| {
        format!(
            "nft add table inet t ; add chain inet t c {{ type filter hook {hook} priority 0 ; {rest}"
        )
    };
    let policy = "ip xfrm policy add src 198.18.0.0/24 dst 198.18.1.0/24 dir fwd action block";
    for (change, name, words) in [
        (
            &*nft("forward", "} ; add rule inet t c udp dport 9 drop"),
            "netfilter",
            "the forward hook",
        ),
        (&nft("forward", "policy drop ; }"), "netfilter", "the chain `c` of the table `t`"),
        (&nft("postrouting", "} ; add rule inet t c counter"), "netfilter", "postrouting"),
        ("ip rule add from 198.18.0.0/24 table 7 priority 50", "policy-routing", "rule 50"),
        ("ip -6 rule add fwmark 1 table main", "policy-routing", "ip -6 rule"),
        ("sysctl net.ipv4.conf.f1.forwarding=0", "forwarding", "net.ipv4.conf.f1.forwarding is 0"),
        ("sysctl net.ipv6.conf.all.forwarding=0", "forwarding", "net.ipv6.conf.all.forwarding"),
        (policy, "ipsec", "ip xfrm policy"),
        (&nft("input", "policy drop ; }"), "", ""),
        (&nft("forward", "}"), "", ""),
    ] {
        let Some(lab) = Lab::routed().filter(|_| have(&["nft", "sysctl"])) else { return };
        lab.middle.run(change);
        let run =
            |flags: &str| lab.middle.enter(|| alone(&format!("{PORTS} --duration 1ms {flags}")));
        if name.is_empty() {
            run("").balanced_in_all(0);
            continue;
        }
        run("").refused(2, &[&format!("would bypass {name} ("), words, "--bypass"]);
        run("--bypass vrf").refused(2, &[name]);
        run(&format!("--bypass {name}")).balanced_in_all(0);
    }
}

#[test]
fn a_port_must_be_an_interface_that_the_kernel_routes_on() {
    let Some(lab) = Lab::routed() else { return };
    let run = |line: &str| lab.middle.enter(|| alone(line));
    run("route packet:f0 null:").refused(2, &["no interface in the kernel", "name it in a rule"]);
    run("route packet:f0 xdp:f0").refused(2, &["another port has that interface"]);
    run("route packet:f0,receive=all").refused(2, &["leave out receive="]);
    run("route packet:f0 --rule 'udp => queue 0'").refused(2, &["a router has no queue"]);
    run("route packet:f0 null:rx=off --rule 'udp => mirror port1' --duration 1ms")
        .balanced_in_all(0);
    lab.middle.run("ip link add bridge0 type bridge");
    lab.middle.run("ip link set f1 master bridge0");
    run(&format!("{PORTS} --bypass all")).refused(2, &["bridge0, which f1 is a member of"]);
}

#[test]
fn the_router_stands_aside_for_a_new_firewall_rule_and_follows_a_new_mac_address() {
    for kind in ["xdp", "packet"].into_iter().filter(|_| have(&["nft"])) {
        let Some((lab, router)) = Router::in_lab(kind, "") else { return };
        let mut flows = Flows::new(&lab.hosts, FAR[0], 4);
        let mut is_fast = || {
            let before = forwarded_by_kernel(&lab.middle);
            flows.cross();
            forwarded_by_kernel(&lab.middle) == before
        };
        wait_for("the fast path", &mut is_fast);
        lab.middle.run("nft add table ip t ; add chain ip t c { type filter hook forward priority 0 ; } ; add rule ip t c counter");
        router.forwarder.process.await_message("the kernel routes alone", 2);
        lab.check_untouched();
        assert!(
            !is_fast() && router.ctl("route").contains("since routing here would bypass netfilter")
        );
        lab.middle.run("nft flush ruleset");
        router.forwarder.process.await_message("reconnected", 2);
        wait_for("the fast path", &mut is_fast);

        lab.middle.run("ip link set f0 address 02:00:00:00:00:77");
        lab.hosts[0].run("ip neigh flush all");
        router.forwarder.process.await_message("reconnected", 3);
        wait_for("the fast path", &mut is_fast);
        router.stop();
    }
}

#[test]
fn equal_cost_paths_share_flows_by_weight_and_a_lost_link_gives_its_flows_to_the_other() {
    let Some(lab) = Lab::routed() else { return };
    router::join(&lab.middle, "f2", &lab.hosts[1], "end2", 2);
    lab.hosts[1].run("ip address add 198.19.0.1/32 dev lo");
    lab.hosts[1].run("ip address add 2001:2:0:9::1/128 dev lo");
    let router = Router::start(&lab.middle, None, "packet:f0 packet:f1 packet:f2 --cores 0,1");
    for line in [
        "route add 198.19.0.0/16 nexthop via 198.18.1.2 weight 3 nexthop via inet6 2001:2:0:2::2 dev f2",
        "nexthop add id 1 via 2001:2:0:1::2 dev f1",
        "nexthop add id 2 via 2001:2:0:2::2 dev f2",
        "nexthop add id 3 group 1,3/2",
        "route add 2001:2:0:9::/64 nhid 3",
    ] {
        lab.middle.run(&format!("ip {line}"));
    }
    // No packet has yet made the kernel look for these.
    ["by port1 to", "by port2 to"].into_iter().for_each(|way| router.await_way("198.19.0.1", way));
    router.await_way("2001:2:0:9::1", "by port2");
    let mut flows =
        ["198.19.0.1", "2001:2:0:9::1"].map(|address| Flows::new(&lab.hosts, address, 100));
    let sent = || [1, 2].map(|port| router.count(&format!("/ports/{port}/tx_packets")));
    let shares = |flows: &mut Flows| {
        let before = sent();
        flows.cross();
        [0, 1].map(|port| sent()[port] - before[port])
    };
    for flows in &mut flows {
        wait_for("both neighbours", || shares(flows).iter().sum::<u64>() == 100);
        let first = shares(flows);
        assert!((55..95).contains(&first[0]) && shares(flows) == first, "{first:?}");
    }
    lab.hosts[1].run("ip link set end down");
    for (flows, address) in flows.iter_mut().zip(["198.19.0.1", "2001:2:0:9::1"]) {
        wait_for("one path", || !router.ctl(&format!("route {address}")).contains("port1"));
        assert_eq!(shares(flows), [0, 100]);
    }
    router.stop();
}

#[test]
fn after_an_overrun_the_tables_are_read_again() {
    let Some((lab, router)) = Router::in_lab("packet", "") else { return };
    lab.middle.run("ip route add 198.18.9.0/24 via 198.18.1.2");
    router.await_way("198.18.9.1", "by port1");
    let routes = router.count("/routes/ipv4");
    let add =
        (0..=u16::MAX).map(|n| format!("route add 198.19.{}.{} via 198.18.1.2\n", n >> 8, n & 255));
    let batch = router.folder.path().join("batch");
    fs::write(&batch, add.collect::<String>() + "route del 198.18.9.0/24\n").unwrap();
    router.forwarder.process.signal(Signal::STOP);
    lab.middle.run(&format!("ip -batch {}", batch.display()));
    router.forwarder.process.signal(Signal::CONT);
    wait_for("every route", || router.count("/routes/ipv4") == routes + 65_535);
    router.await_way("198.18.9.1", "no_route");
    router.await_way("198.19.255.255", "by port1");
    assert_eq!(router.stop().summary["routes"]["resyncs"], 1);
}

#[test]
fn the_guides_router_routes_and_drops_its_bogons() {
    let (Some(lab), folder) = (Lab::routed(), tempfile::tempdir().unwrap()) else { return };
    lab.middle.run("ip link set f0 address 02:00:00:00:00:10");
    let specs = ["xdp:f0".into(), "xdp:f1".into()];
    let file = crate::guides::config("router", folder.path(), &specs, "2001:2::2\n");
    let router = Router::with_flags(&lab.middle, None, &format!("--config {file}"));
    let mut flows = FAR.map(|address| Flows::new(&lab.hosts, address, 4));
    wait_for("the fast path", || {
        flows[0].cross();
        router.count("/ports/1/tx_packets") > 0
    });
    lab.hosts[0].run("ip neigh replace 2001:2::1 dev end lladdr 02:00:00:00:00:10");
    assert_eq!(flows[1].lost_within(std::time::Duration::from_millis(200)), 4);
    wait_for("the rule's hits", || router.count("/ports/0/rules/0/packets") >= 4);
    router.stop();
}

#[test]
fn the_kernel_sends_for_a_port_that_is_being_reopened() {
    let Some((lab, router)) = Router::in_lab("packet", "") else { return };
    let mut flows = Flows::new(&lab.hosts, FAR[0], 4);
    for round in 1..=3 {
        lab.middle.run(&format!("ip link set f1 address 02:00:00:00:00:7{round}"));
        wait_for("the port", || {
            flows.cross();
            router.forwarder.process.read("err").matches("reconnected").count() >= round
        });
    }
    router.stop();
}
