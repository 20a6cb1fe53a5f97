//! A lab's tests, through the kernel as a switch, a router, a NAT, a tunnel's gateway and a scheduler.

use std::fs;

use ringport_testing::built::ROOT;
use ringport_testing::netns::{Namespace, have, run, veth, wait_until_up};
use serde_json::Value;

use crate::harness::{Folder, check, stream, succeed};

const GEN: &str = "gen packet:t0 --rx packet:t1";

/// The tester's namespace, with `t0` and `t1`, and the router's.
pub fn router() -> Option<[Namespace; 2]> {
    let [tester, router] = [Namespace::new()?, Namespace::new()?];
    for side in 0..2 {
        tester.enter(|| {
            veth(&format!("t{side}"), &format!("r{side}"), 1, 1500);
            run(&format!("ip link set r{side} netns {}", router.path()));
        });
        router.enter(|| {
            for key in [
                format!("ipv6/conf/r{side}/disable_ipv6=0"),
                format!("ipv6/conf/r{side}/accept_dad=0"),
            ] {
                let (name, value) = key.split_once('=').unwrap();
                fs::write(format!("/proc/sys/net/{name}"), value).unwrap();
            }
            run(&format!("ip address add 198.{}.0.1/24 dev r{side}", 18 + side));
            run(&format!("ip address add 2001:2:0:{side}::1/64 dev r{side} nodad"));
            run(&format!("ip link set r{side} up"));
            wait_until_up(&format!("r{side}"));
        });
    }
    router.enter(|| {
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1").unwrap();
    });
    Some([tester, router])
}

fn set_up(device: &Namespace, lines: &str) {
    lines.lines().for_each(|line| _ = device.run(line.trim()));
}

fn packets(namespace: &Namespace, interface: &str, counter: &str) -> u64 {
    let links: Value =
        serde_json::from_str(&namespace.run(&format!("ip -j -s link show dev {interface}")))
            .unwrap();
    links[0]["stats64"][counter]["packets"].as_u64().unwrap()
}

#[test]
fn a_switch_has_learnt_the_receiver_and_floods_nothing() {
    let Some(lab) = Namespace::new() else { return };
    lab.enter(|| {
        run("ip link add br0 type bridge mcast_snooping 0");
        run("ip link set br0 up");
        for port in 0..3 {
            veth(&format!("t{port}"), &format!("b{port}"), 1, 1500);
            run(&format!("ip link set b{port} master br0"));
        }
        wait_until_up("br0");
        for flags in ["", "--both-ways"] {
            let report =
                Folder::new().run(&format!("{GEN} --count 300 --rate 3kpps --max-loss 0 {flags}"));
            check(&report["received"], &[("foreign", 0), ("duplicates", 0)]);
        }
    });
    assert_eq!(packets(&lab, "t2", "rx"), 0);
}

#[test]
fn a_next_hop_is_answered_for_and_the_routers_own_addresses_are_left_out() {
    let Some([tester, router]) = router() else { return };
    router.run("ip route add 198.19.8.0/24 via 198.19.0.77");
    let (folder, line) = (
        Folder::new(),
        format!("{GEN} --gateway 198.18.0.1 --count 512 --rate 5kpps --max-loss 0"),
    );
    tester.enter(|| {
        folder.run(&format!("{line} --dst-ip 198.19.8.0/24 --address 198.19.0.77"));
        for (range, own) in [
            ("--src-ip 198.18.0.0/24", "198.18.0.1"),
            ("--dst-ip 198.19.0.1-198.19.0.99", "198.19.0.1"),
        ] {
            let log = folder.log(&format!("{line} {range}"));
            assert!(log.contains(&format!("{own} is the device's own address")), "{log}");
        }
    });
}

/// The packets that each HTB class of an interface sent and dropped.
fn class_counts(router: &Namespace, interface: &str, class: &str) -> [u64; 2] {
    let shown = router.run(&format!("tc -s class show dev {interface} classid {class}"));
    let words = Vec::from_iter(shown.split([' ', ',', '(']));
    let beside = |word, offset: isize| {
        words[words.iter().position(|it| *it == word).unwrap().wrapping_add_signed(offset)]
    };
    [beside("pkt", -1), beside("dropped", 1)].map(|count| count.parse().unwrap())
}

#[test]
fn voice_keeps_its_latency_while_bulk_loses_both_ways_and_the_counts_are_the_kernels() {
    let Some([tester, router]) = router().filter(|_| have(&["tc"])) else { return };
    let classes = [("voice", "1:10", "0xb8"), ("video", "1:20", "0x88"), ("bulk", "1:30", "0")];
    for side in ["r0", "r1"] {
        router.run(&format!("tc qdisc add dev {side} root handle 1: htb default 40"));
        router.run(&format!("tc class add dev {side} parent 1: classid 1:1 htb rate 10mbit"));
        router.run(&format!("tc class add dev {side} parent 1: classid 1:40 htb rate 10mbit"));
        for (priority, (name, class, tos)) in classes.into_iter().enumerate() {
            let limit = if name == "bulk" { 100 } else { 5000 };
            set_up(&router, &format!(
                "tc class add dev {side} parent 1:1 classid {class} htb rate 3mbit ceil 10mbit prio {priority}
                 tc qdisc add dev {side} parent {class} pfifo limit {limit}
                 tc filter add dev {side} parent 1: protocol ip u32 match ip tos {tos} 0xfc flowid {class}"
            ));
        }
    }
    let line = format!(
        "gen packet:t0,rx-ring=8192 --rx packet:t1,rx-ring=8192 --gateway 198.18.0.1 --both-ways --duration 2s --wait 2s --profile {ROOT}/docs/profiles/qos.toml"
    );
    let report = tester.enter(|| Folder::new().run(&line));
    for (direction, exit) in [("forward", "r1"), ("reverse", "r0")] {
        let of = |name: &str, path: &str| {
            stream(&report, name, direction).pointer(path).unwrap().as_u64().unwrap()
        };
        for (name, class, _) in classes {
            let counts = [of(name, "/received") + of(name, "/warm_up"), of(name, "/lost")];
            assert_eq!(counts, class_counts(&router, exit, class), "{name} {direction}");
        }
        assert!(of("voice", "/lost") == 0 && of("bulk", "/lost") > of("bulk", "/sent") / 3);
        assert!(of("voice", "/latency_ns/p50") * 10 < of("bulk", "/latency_ns/p50"), "{report}");
    }
}

const NEXT_HOPS: &str = "ip route add 198.18.8.0/24 via 198.18.0.77
    ip route add 198.19.8.0/24 via 198.19.0.77";
const BEYOND_HOPS: &str =
    "--src-ip 198.18.8.0/30 --dst-ip 198.19.8.0/30 --address 198.18.0.77 --address 198.19.0.77";
const NAT: &str =
    "nft add table ip n ; add chain ip n c { type nat hook postrouting priority 100 ; }
    nft add rule ip n c ip saddr 198.18.0.0/16 masquerade random";
const ROOM: &str = "ip link set r0 mtu 1600\nip link set r1 mtu 1600";
const TUNNEL_OUT: &str =
    "ip link add vx type vxlan id 42 dstport 4789 local 198.19.0.1 remote 198.19.0.99
    ip address add 198.19.7.1/24 dev vx
    ip link set vx up";
const TUNNEL_IN: &str =
    "ip link add vx type vxlan id 42 dstport 4789 local 198.18.0.1 remote 198.18.0.2
    ip address add 198.18.7.1/24 dev vx
    ip link set vx up";

fn rfc2544_both_ways(device: &[&str], flags: &str) {
    let Some([tester, router]) = router().filter(|_| have(&["nft"])) else { return };
    set_up(&tester, &ROOM.replace(" r", " t"));
    [ROOM].iter().chain(device).for_each(|lines| set_up(&router, lines));
    let line = format!(
        "rfc2544 packet:t0 packet:t1 --both-ways {flags} --sizes 200,imix --duration 100ms --max-rate 2kpps --step 0 --wait 5s"
    );
    let (status, out, log) = tester.enter(|| Folder::new().start(&line).wait());
    assert!(status.success() && !log.contains("not every"), "{log}");
    let report = crate::harness::report_in(&out);
    for size in report["rfc2544"]["sizes"].as_array().unwrap() {
        let directions = size["zero_loss"]["directions"].as_array().unwrap();
        assert!(
            directions.len() == 2 && directions.iter().all(|it| it["received"].as_u64() > Some(0)),
            "{size}"
        );
    }
    for (direction, exit) in [("forward", "r1"), ("reverse", "r0")] {
        let total = stream(&report, "default", direction);
        assert!(
            total["lost"] == 0 && total["received"].as_u64() <= Some(packets(&router, exit, "tx")),
            "{log}"
        );
    }
    assert!(!router.run("ip neighbour").contains("PERMANENT"));
}

#[test]
fn rfc2544_goes_both_ways_through_a_router_with_next_hops() {
    rfc2544_both_ways(&[NEXT_HOPS], &format!("--gateway 198.18.0.1 {BEYOND_HOPS}"));
    rfc2544_both_ways(
        &["ip route add 2001:2:0:9::/64 via 2001:2:0:1::77"],
        "--gateway 2001:2::1 --dst-ip 2001:2:0:9::1 --address 2001:2:0:1::77",
    );
}

#[test]
fn rfc2544_goes_both_ways_through_a_nat() {
    rfc2544_both_ways(&[NAT], "--gateway 198.18.0.1 --flows 100");
}

#[test]
fn rfc2544_goes_both_ways_through_a_vxlan_gateway_from_either_side() {
    rfc2544_both_ways(
        &[TUNNEL_OUT],
        "--gateway 198.18.0.1 --dst-ip 198.19.7.2 --address 198.19.0.99 --flows 10",
    );
    rfc2544_both_ways(
        &[TUNNEL_IN],
        "--gateway 198.18.0.1 --tunnel vxlan --tunnel-id 42 --inner-gateway 198.18.7.1 --src-ip 198.18.7.2",
    );
}

#[test]
fn answers_that_a_tunnel_would_make_too_long_are_refused_before_the_first_trial() {
    let Some([tester, router]) = router() else { return };
    set_up(&router, TUNNEL_OUT);
    let line = "rfc2544 packet:t0 packet:t1 --both-ways --gateway 198.18.0.1 --dst-ip 198.19.7.2 --address 198.19.0.99";
    tester.enter(|| Folder::new().fail(line, 2, "use sizes up to 1468"));
}

#[test]
fn rfc2544_goes_both_ways_through_all_three_at_once() {
    let routes =
        "ip route add 198.18.8.0/24 via 198.18.0.77\nip route add 198.19.8.0/24 via 198.19.7.77";
    let flags =
        format!("--gateway 198.18.0.1 {BEYOND_HOPS} --address 198.19.0.99 --address 198.19.7.77");
    rfc2544_both_ways(&[TUNNEL_OUT, routes, NAT], &flags);
}

#[test]
fn a_nat_that_spreads_flows_over_several_queues_is_answered_on_each() {
    let Some([tester, router]) = router().filter(|_| have(&["nft"])) else { return };
    set_up(&router, NAT);
    let line = format!(
        "{GEN} --queues 3 --cores 0 --both-ways --gateway 198.18.0.1 --flows 50 --count 500 --rate 5kpps --max-loss 0"
    );
    let report = tester.enter(|| Folder::new().run(&line));
    check(stream(&report, "default", "reverse"), &[("received", 500), ("flows", 50)]);
}

#[test]
fn back_to_back_finds_the_depth_of_a_queue() {
    let Some([tester, router]) = router().filter(|_| have(&["tc"])) else { return };
    router.run("tc qdisc add dev r1 root tbf rate 2mbit burst 2000 limit 50000");
    let line = "rfc2544 packet:t0 packet:t1 --gateway 198.18.0.1 --sizes 1004 --duration 10ms --max-rate 20kpps \
        --precision 10% --step 0 --wait 400ms --back-to-back";
    let report = tester.enter(|| Folder::new().run(line));
    let found = &report["rfc2544"]["sizes"][0]["back_to_back"];
    // The queue and the bucket hold 52, and a sender that is held up lets more drain.
    assert!((46.0..100.0).contains(&found["frames"].as_f64().unwrap()), "{found}");
    assert_eq!(
        report["rfc2544"]["sizes"][0]["trials"].as_array().unwrap().last().unwrap()["test"],
        "back_to_back"
    );
}

#[test]
fn a_capture_takes_what_the_host_sends_when_asked() {
    let Some([tester, router]) = router().filter(|_| have(&["ping"])) else { return };
    tester.run("ip address add 198.18.0.2/24 dev t0");
    let folder = Folder::new();
    let capture =
        router.enter(|| folder.start("capture r0 f.pcap --outgoing --bpf icmp --count 2"));
    capture.await_message("tx queue", 2);
    tester.run("ping -c 1 -w 20 198.18.0.1");
    succeed(capture);
    assert_eq!(Vec::from_iter(folder.read("f.pcap").iter().map(|it| it.frame[34])), [8, 0]);
    folder.fail("capture xdp:r0 f.pcap --outgoing", 2, "cannot see what the host sends");
}
