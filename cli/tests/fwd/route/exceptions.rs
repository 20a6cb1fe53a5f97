//! What the router leaves to the kernel, and what it drops.

use std::process::Command;
use std::time::Duration;

use ringport_sim::Flow;
use ringport_testing::lab::Lab;
use ringport_testing::netns::wait_for;
use ringport_testing::netns::wire::Wire;
use ringport_testing::pcap;
use ringport_testing::router::{self, FAR};
use ringport_testing::tunnels::{self, Ip, Tunnel, UDP};

use super::{Flows, Router, forwarded_by_kernel};

/// What it printed, whether or not it got a reply.
fn ping(lab: &Lab, line: &str) -> String {
    let ping =
        || Command::new("ping").args(["-n", "-c1", "-W20"]).args(line.split(' ')).output().unwrap();
    let output = lab.hosts[0].enter(ping);
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn the_kernel_answers_for_itself_and_for_every_exception() {
    for kind in ["rdma", "rdma,mode=verbs", "xdp", "xdp,mode=generic", "packet"] {
        let Some((lab, router)) = Router::in_lab(kind, "") else { return };
        let far_interface = if kind.starts_with("rdma") { "sim1" } else { "f1" };
        wait_for("IPv6", || ping(&lab, "2001:2::1").contains("1 received"));
        for (gateway, address) in FAR.into_iter().zip(["198.19.1.1", "2001:2:0:9::1"]) {
            // The far host is not known until it is a gateway, and this first packet must arrive.
            assert!(ping(&lab, gateway).contains("ttl=63"), "{kind}");
            lab.middle.run(&format!("ip route add {address} via {gateway} mtu 1280"));
            router.await_way(address, "by port1 to");
        }
        for (line, expected) in [
            ("-t1 198.18.0.1", "ttl=64"),
            ("198.18.1.1", "ttl=64"),
            ("-t1 198.18.1.2", "Time to live exceeded"),
            ("-t1 2001:2:0:1::2", "Time exceeded"),
            ("-R 198.18.1.2", "198.18.1.1"),
            ("198.19.0.1", "Net Unreachable"),
            ("2001:2:0:8::1", "No route"),
            ("-s1400 -Mdo 198.19.1.1", "mtu = 1280"),
            ("-s1400 -Mdo 2001:2:0:9::1", "mtu=1280"),
        ] {
            let said = ping(&lab, line);
            assert!(
                said.contains(expected) && !said.contains("DUP"),
                "{kind}: ping {line}: {said}"
            );
        }
        for address in FAR {
            router.await_way(address, "by port1 to");
            assert!(ping(&lab, address).contains("ttl=63"));
        }
        if !kind.starts_with("rdma") {
            lab.middle.run(&format!("ip link set {far_interface} mtu 1400"));
            wait_for("the new MTU", || ping(&lab, "-s1400 -Mdo -W0.2 198.18.1.2").contains("1400"));
        }
        let ended = router.stop();
        for cause in ["own", "ttl", "neighbour", "mtu", "options", "no_route", "multicast"] {
            assert!(ended.number(&format!("0/kernel/{cause}")) > 0);
        }
        assert!(
            ended.number("1/tx_packets") >= 2 && ended.drops(0, "route_") == 0,
            "{}",
            ended.messages
        );
        if !kind.starts_with("rdma") {
            lab.check_untouched();
            assert!(ping(&lab, FAR[0]).contains("ttl=63"));
        }
    }
}

const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x10];

fn flow() -> Flow {
    Flow::new().destination_mac(OWN_MAC).addresses([198, 18, 0, 2], [198, 18, 1, 2])
}

/// With the header's checksum made right again.
fn changed(at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = flow().frame(0, 100);
    frame[at..at + bytes.len()].copy_from_slice(bytes);
    frame[24..26].fill(0);
    let sum: u32 = frame[14..34].chunks(2).map(|it| u32::from(it[0]) << 8 | u32::from(it[1])).sum();
    frame[24..26].copy_from_slice(&(!(((sum - 1) % 0xffff + 1) as u16)).to_be_bytes());
    frame
}

fn with_known_addresses(flags: &str) -> Option<(Lab, Router, Wire)> {
    let lab = Lab::routed()?;
    lab.middle.run("ip link set f0 address 02:00:00:00:00:10");
    lab.middle.run("ip link set f1 address 02:00:00:00:00:11");
    for address in FAR {
        lab.middle.run(&format!("ip neigh add {address} dev f1 lladdr 02:00:00:00:00:12"));
    }
    let router =
        Router::start(&lab.middle, None, &format!("packet:f0,rx-ring=8192 packet:f1 {flags}"));
    let wire = lab.hosts[0].enter(|| Wire::new("end"));
    Some((lab, router, wire))
}

#[test]
fn each_bad_header_is_dropped_under_its_reason_and_rules_come_first() {
    let rules = "--rule 'udp dst port 7 => drop' --rule 'udp dst port 8 => kernel'";
    let Some((lab, router, wire)) = with_known_addresses(rules) else { return };
    lab.middle.run("ip route add blackhole 198.19.9.0/24");
    lab.middle.run("ip route add 198.19.8.0/24 via 198.18.1.2");
    router.await_way("198.19.8.1", "by port1 to 02:00:00:00:00:12");
    let flipped = |at: usize| {
        Vec::from_iter(
            flow().frame(0, 100).iter().enumerate().map(|(n, it)| it ^ u8::from(n == at)),
        )
    };
    let six = |source: &str| {
        flow()
            .addresses(
                source.parse::<std::net::IpAddr>().unwrap(),
                FAR[1].parse::<std::net::IpAddr>().unwrap(),
            )
            .frame(0, 100)
    };
    let expect = |frame: Vec<u8>, path: &str| {
        let before = router.count(&format!("/ports/0/{path}"));
        wire.send(&frame);
        wait_for(path, || router.count(&format!("/ports/0/{path}")) == before + 1);
    };
    for (frame, reason) in [
        (flipped(25), "route_bad_checksum"),
        (flipped(33), "route_bad_checksum"),
        (changed(14, &[0x55]), "route_bad_header"),
        (changed(14, &[0x44]), "route_bad_header"),
        (changed(14, &[0x46]), "route_bad_checksum"),
        (changed(16, &[0, 19]), "route_bad_header"),
        (changed(16, &[0, 87]), "route_truncated"),
        (flow().frame(0, 100)[..30].to_vec(), "route_bad_header"),
        (changed(26, &[127]), "route_martian"),
        (changed(26, &[0]), "route_martian"),
        (changed(26, &[224]), "route_martian"),
        (changed(26, &[255; 4]), "route_martian"),
        (changed(30, &[127]), "route_martian"),
        (changed(30, &[198, 19, 9]), "route_blackhole"),
        (six("::"), "route_martian"),
        (six("ff02::1"), "route_martian"),
        (six("2001:2::2")[..99].to_vec(), "route_truncated"),
        (six("2001:2::2")[..50].to_vec(), "route_bad_header"),
        (flow().ports(1, 7).frame(0, 100), "fwd_rule"),
        (flow().addresses([198, 18, 0, 2], [198, 18, 0, 1]).ports(1, 7).frame(0, 100), "fwd_rule"),
    ] {
        expect(frame, &format!("drops/{reason}"));
    }
    assert_eq!((router.count("/ports/1/tx_packets"), forwarded_by_kernel(&lab.middle)), (0, 0));
    wire.send(&flow().ports(1, 8).frame(0, 100));
    wait_for("the kernel to forward", || forwarded_by_kernel(&lab.middle) == 1);
    // Strict, and then loose.
    for (mode, source) in [("1", [198, 19, 8]), ("2", [198, 19, 7])] {
        router::set(&lab.middle, "ipv4/conf/f0/rp_filter", mode);
        lab.middle.run(&format!("ip route add blackhole 198.19.6.{mode}"));
        router.await_way(&format!("198.19.6.{mode}"), "route_blackhole");
        expect(changed(26, &source), "drops/route_reverse_path");
    }
    [changed(26, &[198, 19, 8]), flow().frame(0, 100)].iter().for_each(|frame| wire.send(frame));
    wait_for("the good frames", || router.count("/ports/1/tx_packets") == 2);
    router.stop();
}

#[test]
fn a_cards_verdict_lets_no_bad_checksum_through_even_on_a_tunnel() {
    for kind in ["rdma", "rdma,mode=verbs", "rdma,require=rx-tunnel", "rdma,emulate=rx-tunnel"] {
        let Some((lab, router)) = Router::in_lab(kind, "") else { return };
        lab.middle.run("ip neigh add 198.18.1.9 dev sim1 lladdr 02:00:00:00:00:12");
        lab.middle.run("ip route add 198.18.0.2 via 198.18.1.9");
        router.await_way("198.18.0.2", "by port1 to 02:00:00:00:00:12");
        let tunnel = Some((Ip::V4(1, 1), Tunnel::Vxlan { checksum: false }));
        let flow = tunnels::Flow { protocol: UDP, port: 1, ip: Ip::V4(1, 1), tunnel };
        let mut good = flow.frame(0, 0, &[1; 20]);
        good[..6].copy_from_slice(&[2, 0x52, 0x50, 0, 0, 0]);
        let mut bad = good.clone();
        bad[25] ^= 1;
        let wire = lab.hosts[0].enter(|| Wire::new("end"));
        // The first frame through a gateway takes the slow way, which adds up every header.
        [&good, &bad, &good, &bad].into_iter().for_each(|frame| wire.send(frame));
        let counts = ["/ports/1/tx_packets", "/ports/0/drops/route_bad_checksum"];
        wait_for("four frames", || counts.map(|it| router.count(it)).iter().sum::<u64>() == 4);
        assert_eq!(counts.map(|it| router.count(it)), [2, 2], "{kind}");
        router.stop();
    }
}

#[test]
fn a_routed_frame_differs_only_in_its_addresses_its_ttl_and_a_right_checksum() {
    let Some((_lab, router, wire)) = with_known_addresses("") else { return };
    let file = router.folder.path().join("sent.pcap");
    // The ids bring the checksum through every value round its wrap.
    let sum = |id: u16| {
        u16::from_be_bytes([changed(18, &id.to_be_bytes())[24], changed(18, &id.to_be_bytes())[25]])
    };
    let ids = Vec::from_iter(
        (0..=u16::MAX)
            .filter(|&id| matches!(sum(id), 0..3 | 0xfdff..=0xfe01 | 0xfefd..=0xff02 | 0xfffc..)),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            router.ctl(&format!(
                "capture {} --frames sent --count {}",
                file.display(),
                ids.len() + 1
            ))
        });
        wait_for("the capture", || file.exists());
        ids.iter().for_each(|id| wire.send(&changed(18, &id.to_be_bytes())));
        wire.send(
            &flow()
                .addresses([0x2001, 2, 0, 0, 0, 0, 0, 2], [0x2001, 2, 0, 1, 0, 0, 0, 2])
                .frame(0, 100),
        );
    });
    let macs = [2, 0, 0, 0, 0, 0x12, 2, 0, 0, 0, 0, 0x11];
    let expected = ids.iter().map(|id| changed(18, &[&id.to_be_bytes()[..], &[0, 0, 63]].concat()));
    let six = flow()
        .addresses([0x2001, 2, 0, 0, 0, 0, 0, 2], [0x2001, 2, 0, 1, 0, 0, 0, 2])
        .ttl(63)
        .frame(0, 100);
    let expected =
        Vec::from_iter(expected.chain([six]).map(|frame| [&macs, &frame[12..]].concat()));
    assert!(ids.len() > 12);
    assert_eq!(pcap::read(&file), expected);
    router.stop();
}

#[test]
fn a_flood_of_exceptions_is_cut_to_its_rate_and_starves_no_other_kind() {
    let Some((lab, router, wire)) = with_known_addresses("--exception-rate 100") else { return };
    router::set(&lab.middle, "ipv4/icmp_ratemask", "0");
    (0..5000).for_each(|_| wire.send(&flow().ttl(1).frame(0, 100)));
    assert!(
        ping(&lab, "198.18.0.1").contains("1 received")
            && ping(&lab, "198.19.0.1").contains("Unreachable")
    );
    let ended = router.stop();
    let (passed, seconds) =
        (ended.number("0/kernel/ttl"), ended.summary["seconds"].as_f64().unwrap());
    assert!(passed >= 10 && passed as f64 <= 12.0 + 100.0 * seconds, "{passed}");
    assert_eq!(passed + ended.drops(0, "route_kernel_limit"), 5000);
}

#[test]
fn a_neighbour_in_use_never_goes_stale_and_an_unused_one_does() {
    let Some((lab, router)) = Router::in_lab("xdp", "") else { return };
    // An entry that is reachable for less than the delay is kept in use by the kernel's own probes.
    router::set(&lab.middle, "ipv4/neigh/f1/base_reachable_time_ms", "4500");
    router::set(&lab.middle, "ipv4/neigh/f1/delay_first_probe_time", "2");
    let mut flows = Flows::new(&lab.hosts, FAR[0], 1);
    let state = || lab.middle.run(&format!("ip neigh show {} dev f1", FAR[0]));
    for _ in 0..75 {
        flows.cross();
        assert!(!state().contains("STALE"));
        std::thread::sleep(Duration::from_millis(100));
    }
    wait_for("the entry to age", || state().contains("STALE"));
    flows.cross();
    wait_for("the entry to be checked", || !state().contains("STALE"));
    assert!(router.stop().number("1/tx_packets") > 55);
}
