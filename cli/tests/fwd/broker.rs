//! Sets and forwarding actions, from file to file and on the model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ringport_sim::Flow;
use ringport_testing::pcap;
use tempfile::TempDir;

use crate::run::{Ended, PORTS, alone, have_verbs, on_model};

pub fn udp(port: u16) -> Vec<u8> {
    Flow::new().ports(1024, port).frame(port.into(), 100)
}

fn tagged(frame: &[u8], tag: [u8; 4]) -> Vec<u8> {
    [&frame[..12], &tag, &frame[12..]].concat()
}

/// Plays `frames` into port 0, and gives what each of `outputs` further ports sent.
fn play(frames: &[Vec<u8>], outputs: usize, flags: &str) -> (Ended, Vec<Vec<Vec<u8>>>) {
    let folder = tempfile::tempdir().unwrap();
    let path = |port: usize| format!("{}/{port}.pcap", folder.path().display());
    pcap::write(path(0), frames);
    let ports = Vec::from_iter((1..=outputs).map(|port| format!("pcap:out={}", path(port))));
    let ended = alone(&format!("pcap:in={} {} {flags}", path(0), ports.join(" ")));
    assert!(ended.status.success(), "{}", ended.messages);
    (ended, (1..=outputs).map(|port| pcap::read(path(port))).collect())
}

fn hits(ended: &Ended, port: usize) -> Vec<u64> {
    let rules = ended.summary["ports"][port]["rules"].as_array().unwrap();
    rules.iter().map(|rule| rule["packets"].as_u64().unwrap()).collect()
}

fn set_file(text: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = format!("{}/set.txt", folder.path().display());
    fs::write(&path, text).unwrap();
    (folder, path)
}

#[test]
fn the_first_rule_decides_and_its_actions_apply_in_order() {
    let service = tagged(&udp(5), [0x88, 0xa8, 0, 9]);
    let frames = [udp(1), udp(2), udp(3), udp(4), service, udp(5), udp(6), udp(7)];
    let rules = [
        "dst port 1 => drop",
        "dst port 2 => accept",
        "dst portrange 1-3 => to port2",
        "dst port 4 => mirror PORT2 push-vlan 7 mirror port2",
        "dst port 5 => pop-vlan",
        "dst port 6 => mirror port2 drop",
    ];
    let flags = rules.map(|rule| format!("--rule '{rule}'")).join(" ");
    for more in ["", "--count 7", "--burst 1", "--idle sleep --cores 0,1"] {
        let (ended, sent) = play(&frames, 2, &format!("{flags} {more}"));
        let pushed = tagged(&udp(4), [0x81, 0, 0, 7]);
        assert_eq!(sent[0], [udp(2), pushed.clone(), udp(5), udp(5), udp(7)], "{more}");
        assert_eq!(sent[1], [udp(3), udp(4), pushed, udp(6)], "{more}");
        assert_eq!(hits(&ended, 0), [1, 1, 1, 1, 2, 1]);
        assert_eq!(ended.summary["ports"][0]["rules"][4]["bytes"], 204);
        assert_eq!(ended.summary["ports"][0]["rules"][2]["rule"], "dst portrange 1-3 => to port2");
        assert_eq!((ended.drops(0, "rx_rule"), ended.drops(0, "fwd_rule")), (1, 1));
        ended.balanced_in_all(3);
    }
}

#[test]
fn a_mirror_shows_the_frame_as_it_came_and_a_mac_edit_applies_to_every_other_exit() {
    let flags = "--mac swap --rule 'dst port 1 => mirror port2' --rule 'udp => to port2'";
    let swapped = |frame: Vec<u8>| [&frame[6..12], &frame[..6], &frame[12..]].concat();
    let (_, sent) = play(&[udp(2), udp(1)], 2, flags);
    assert_eq!(sent, [vec![swapped(udp(1))], vec![swapped(udp(2)), udp(1)]]);
}

#[test]
fn a_mirror_into_a_file_has_every_frame() {
    let frames = Vec::from_iter((0..20_000).map(udp));
    let (_, sent) = play(&frames, 2, "--rule 'any => mirror port2'");
    assert!(sent[0] == frames && sent[1] == frames, "{}", sent[1].len());
}

#[test]
fn sets_match_either_family_on_the_side_that_is_named_behind_any_tag() {
    let (_folder, path) =
        set_file("# feed\r\n198.18.5.0/24 ; SBL1\r\n\r\n2001:2::50-2001:2::5f\r\n");
    let (inside, outside) = (["198.18.5.9", "2001:2::55"], ["198.18.6.9", "2001:2::60"]);
    let frame = |from: &str, to: &str| {
        Flow::new()
            .addresses(from.parse::<IpAddr>().unwrap(), to.parse::<IpAddr>().unwrap())
            .frame(0, 100)
    };
    let plain = (0..2).flat_map(|it| {
        [(inside, outside), (outside, inside), (outside, outside)]
            .map(|(from, to)| frame(from[it], to[it]))
    });
    let frames = Vec::from_iter(plain.flat_map(|frame| [tagged(&frame, [0x81, 0, 0, 1]), frame]));
    for (filter, dropped) in [
        ("src net @bad", [true, false, false]),
        ("dst net @BAD and udp", [false, true, false]),
        ("net @bad", [true, true, false]),
        ("net @bad and tcp", [false; 3]),
        ("not src net @bad", [false, true, true]),
        ("arp or dst net @bad", [false, true, false]),
    ] {
        let (ended, sent) =
            play(&frames, 1, &format!("--set bad={path} --rule '{filter} => drop'"));
        let kept =
            frames.iter().enumerate().filter(|(at, _)| !dropped[at / 2 % 3]).map(|it| it.1.clone());
        assert_eq!(sent[0], Vec::from_iter(kept), "{filter}");
        assert_eq!(hits(&ended, 0), [(frames.len() - sent[0].len()) as u64]);
        assert_eq!(ended.balanced_in_all(0).summary["sets"][0]["entries"], 2);
    }
}

#[test]
fn balance_keeps_both_directions_and_all_fragments_of_a_flow_on_one_port() {
    let mut frames = Vec::new();
    for host in 0..300u16 {
        let (one, other): (IpAddr, IpAddr) = match host % 2 {
            0 => {
                (Ipv4Addr::from_bits(0xc612_0000 + u32::from(host)).into(), [198, 19, 0, 1].into())
            }
            _ => (
                Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 1, host).into(),
                Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1).into(),
            ),
        };
        let there = Flow::new().addresses(one, other).ports(host, 9).frame(host.into(), 100);
        let mut fragment = there.clone();
        fragment[20] = if one.is_ipv4() { 0x01 } else { 44 };
        frames.extend([
            there,
            fragment,
            Flow::new().addresses(other, one).ports(9, host).frame(host.into(), 100),
        ]);
    }
    let (ended, sent) = play(&frames, 3, "--rule 'any => balance port1+port2+port3'");
    let mut ports = BTreeMap::<usize, BTreeSet<usize>>::new();
    for (port, sent) in sent.iter().enumerate() {
        assert!((220..380).contains(&sent.len()), "{}", sent.len());
        for frame in sent {
            ports
                .entry(frames.iter().position(|it| it == frame).unwrap() / 3)
                .or_default()
                .insert(port);
        }
    }
    assert!(ports.len() == 300 && ports.values().all(|ports| ports.len() == 1));
    ended.balanced_in_all(0);
}

#[test]
fn a_limit_holds_over_all_queues_and_workers() {
    for (rate, per_second) in [("20kpps", 20_000.0), ("6.72 Mbit/s", 10_000.0)] {
        let line = format!(
            "null:queues=2 null:rx=off --cores 0,1 --duration 500ms --rule 'any => limit {rate}'"
        );
        let ended = alone(&line).balanced_in_all(0);
        let allowed = per_second * (ended.summary["seconds"].as_f64().unwrap() + 0.02);
        // A busy host can only make it pass less, and the drain a little more.
        assert!(
            (200.0..allowed * 1.5).contains(&(ended.number("1/tx_packets") as f64)),
            "{}",
            ended.messages
        );
        assert!(ended.drops(0, "fwd_limit") > 0);
    }
}

#[test]
fn a_mirror_that_takes_nothing_costs_the_main_path_no_packet() {
    if !have_verbs() {
        return;
    }
    let model = "--wire source --feed 0 --count 50000 --expect anything --fault send-stall,port=1";
    let line =
        "'rdma:mlx5_0,rule=udp => mirror port2' null:rx=off rdma:mlx5_1,rx-queues=0 --count 50000";
    let ended = on_model(model, line).balanced_in_all(50_000);
    assert_eq!(ended.number("1/tx_packets"), 50_000);
    assert!(ended.drops(2, "fwd_mirror_full") > 40_000, "{}", ended.messages);
    assert_eq!(ended.number("0/queues/0/pool_empty"), 0);
}

#[test]
fn a_card_keeps_the_drops_that_come_first_and_every_frame_stays_in_order() {
    if !have_verbs() {
        return;
    }
    let (_folder, path) = set_file("198.18.0.2\n");
    let rules = "--rule 'src host 198.18.0.1 => drop' --rule 'src net @bad => drop' --rule 'udp => to port1'";
    for queues in ["", "--queues 2 --cores 0,1"] {
        let line = format!("{PORTS} --set bad={path} {rules} --count 30000 {queues}");
        let ended =
            on_model("--wire source --feed 0 --flows 4 --count 40000", &line).balanced_in_all(0);
        assert_eq!(hits(&ended, 0), [10_000, 10_000, 20_000]);
        assert_eq!(
            (ended.model().ports[0].dropped.rule, ended.model().ports[1].sent),
            (10_000, 20_000)
        );
    }
}

#[test]
fn what_a_rule_names_must_be_there() {
    let (_folder, path) = set_file("198.18.0.0/24\n\n198.18.0.300\n");
    for (line, words) in [
        ("null: null: --rule 'udp => to port7'", &["no port is named `port7`", "port0, port1"][..]),
        ("null: null: --rule 'net @bad => drop'", &["no set is named `bad`", "--set bad=FILE"]),
        ("null: null: null: --rule 'udp => pop-vlan'", &["3 ports cannot be paired"]),
        ("null: null: null:tx-queues=0 --rule 'udp => mirror port2'", &["port2 has no send queue"]),
        ("null: null: --rule 'udp => limit 1000'", &["limit cannot be `1000`", "10kpps"]),
        ("null: null: --rule 'udp => to port1 drop'", &["more than one of"]),
        (&format!("null: null: --set bad={path}"), &["set.txt, line 3: `198.18.0.300`"]),
        ("null: null: --set bad=/absent", &["cannot read /absent"]),
    ] {
        alone(&format!("{line} --count 1")).refused(2, words);
    }
}
