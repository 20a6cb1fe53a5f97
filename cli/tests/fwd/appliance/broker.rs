//! Sets, forwarding actions and captures on a forwarder that runs.

use std::fs;
use std::process::Command;

use ringport_sim::Flow;
use ringport_testing::lab::Process;
use ringport_testing::netns::wire::Wire;
use ringport_testing::netns::{have, isolated, run, veth, wait_for};

use super::{Appliance, MODEL_PORTS, SOURCE};
use crate::RINGPORT;
use crate::broker::udp;
use crate::run::{have_verbs, words};

/// A packet port on a new veth for each name, whose other end has `-far` after it.
fn veth_ports(names: &[&str]) -> String {
    run("ip link set lo up");
    let table = |name: &&str| {
        veth(name, &format!("{name}-far"), 1, 1500);
        format!("[[port]]\nname = '{name}'\nspec = 'packet:{name}'\n")
    };
    names.iter().map(table).collect()
}

impl Appliance {
    fn count(&self, path: &str) -> u64 {
        self.status()["ports"].pointer(path).and_then(|it| it.as_u64()).unwrap_or(0)
    }
}

#[test]
fn sets_and_rules_change_under_traffic_with_no_loss_and_a_bad_file_changes_nothing() {
    if !have_verbs() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.txt");
    fs::write(&path, "198.18.0.1\n").unwrap();
    let body = format!("sets.bad = '{}'\nworkers = 2\n{MODEL_PORTS}", path.display());
    let appliance = Appliance::start(Some(SOURCE), &body);
    let rises = |rule: usize| {
        let before = appliance.count(&format!("/0/rules/{rule}/packets"));
        wait_for("hits", || appliance.count(&format!("/0/rules/{rule}/packets")) > before + 100);
    };
    appliance.ctl("rules add 'src host 198.18.0.3 => drop' --port wan");
    appliance.ctl("rules add 'udp => to lan'");
    rises(1);
    let added = appliance.ctl("rules insert 1 'src net @bad => drop' --port wan");
    assert_eq!(added, "added to wan at position 1: src net @bad => drop\n");
    (0..3).for_each(rises);
    for text in ["198.18.0.2", "198.18.0.0/31\n2001:2::/48"].repeat(3) {
        fs::write(&path, text).unwrap();
        appliance.ctl("sets reload");
        rises(0);
    }
    fs::write(&path, "198.18.0.0/16\nnonsense.\n").unwrap();
    appliance.ctl_fails("sets reload", 2, "bad.txt, line 2: `nonsense.`");
    appliance.ctl_fails("reload", 2, "line 2");
    appliance.ctl_fails("rules add 'udp dst port 1 => mirror dmz'", 2, "no port is named `dmz`");
    rises(2);
    assert_eq!(appliance.ctl("sets list"), "bad: 2 entries\n");
    assert_eq!(appliance.metric("set_entries{set=\"bad\"}"), 2);
    assert!(appliance.metric("rule_packets_total{port=\"wan\",rule=\"udp => to lan\"}") > 0);
    assert!(appliance.ctl("rules list --hits").contains("udp => to lan  ("));
    let screen = appliance.run("top --interval 100ms").1;
    assert!(
        screen.contains("SET   bad: 2 entries") && screen.contains("udp => to lan"),
        "{screen}"
    );
    fs::write(&path, "").unwrap();
    appliance.ctl("reload");
    let sent = appliance.count("/1/tx_packets");
    wait_for("the plain pair again", || appliance.count("/1/tx_packets") > sent + 20_000);
    let ended = appliance.forwarder.interrupt().balanced_in_all(0);
    assert_eq!(ended.drops(1, "fwd_") + ended.drops(1, "tx_"), 0, "{}", ended.messages);
    assert!(ended.drops(0, "fwd_rule") > 0 && ended.drops(0, "rx_rule") > 0);
}

#[test]
fn a_capture_shows_what_was_received_sent_and_dropped_and_clear_starts_the_counters_again() {
    isolated(|| {
        if !have(&["tshark"]) {
            return;
        }
        let ports = veth_ports(&["a", "b"]);
        run("ip link set dev b mtu 1000");
        let rules = "rules = ['dst port 1 => drop', 'dst port 2 => push-vlan 5']";
        let appliance = Appliance::start(None, &format!("idle = 'sleep'\n{rules}\n{ports}"));
        let (file, wire) = (appliance.folder.path().join("all.pcapng"), Wire::new("a-far"));
        let mut command = Command::new(RINGPORT);
        command
            .args(words("ctl capture --frames all --filter 'not dst port 3' --count 6 --control"));
        let capture = Process::spawn(command.arg(appliance.socket()).arg(&file));
        wait_for("the capture", || file.exists());
        for (frame, count) in [udp(3), udp(1), udp(2), Flow::new().frame(0, 1400)].iter().zip(1..) {
            wire.send(frame);
            wait_for("the frame", || appliance.count("/0/rx_packets") == count);
        }
        let (status, _, messages) = capture.wait();
        assert!(status.success() && messages.contains("a: dropped fwd_rule 1"), "{messages}");
        let fields = [
            "frame.interface_name",
            "frame.packet_flags_direction",
            "udp.dstport",
            "vlan.id",
            "frame.comment",
        ];
        let read = run(&format!(
            "tshark -r {} -T fields -E separator=, -e {}",
            file.display(),
            fields.join(" -e ")
        ));
        let expected = [
            "a,0x00000001,1,,",
            "a,,1,,dropped: fwd_rule",
            "a,0x00000001,2,,",
            "b,0x00000002,2,5,",
            "a,0x00000001,9,,",
            "b,,9,,dropped: tx_too_long",
        ];
        assert_eq!(Vec::from_iter(read.lines()), expected);
        // The port drops by that rule again, and the rule's hits go on.
        wait_for("the port's own drop", || {
            wire.send(&udp(1));
            appliance.count("/0/drops/rx_rule") > 0
        });
        let drops = || appliance.count("/0/drops/rx_rule") + appliance.count("/0/drops/fwd_rule");
        wait_for("every hit", || appliance.count("/0/rules/0/packets") == drops());
        appliance.ctl("clear");
        wire.send(&udp(2));
        wait_for("one frame", || appliance.count("/1/tx_packets") == 1);
        let counts =
            ["/0/rx_packets", "/0/rules/0/packets", "/0/rules/1/packets", "/1/drops/tx_too_long"];
        assert_eq!((counts.map(|path| appliance.count(path)), drops()), ([1, 0, 1, 0], 0));
        appliance.forwarder.interrupt().balanced_in_all(0);
    });
}

#[test]
fn balance_leaves_a_port_whose_link_or_device_is_lost_and_comes_back_to_it() {
    isolated(|| {
        let ports = veth_ports(&["tap", "x", "y", "z"]);
        let head = "idle = 'sleep'\nworkers = 2\npairs = []\nrules = ['udp => balance x+y+z']";
        let (appliance, wire) =
            (Appliance::start(None, &format!("{head}\n{ports}")), Wire::new("tap-far"));
        let sent = || [1, 2, 3].map(|port| appliance.count(&format!("/{port}/tx_packets")));
        let shares = || {
            let before = sent();
            (0..90).for_each(|host| {
                wire.send(&Flow::new().addresses([198, 18, 0, host], [198, 19, 0, 1]).frame(0, 60))
            });
            wait_for("the frames", || {
                sent().iter().sum::<u64>() == before.iter().sum::<u64>() + 90
            });
            [0, 1, 2].map(|port| sent()[port] - before[port])
        };
        let told = |words: &str, times| appliance.forwarder.process.await_message(words, times);
        let all = shares();
        assert!(all.iter().all(|&share| share > 15), "{all:?}");
        run("ip link set y-far down");
        told("link down", 1);
        let without = shares();
        assert!(without[1] == 0 && without[0] > all[0] && without[2] > all[2], "{without:?}");
        run("ip link del y");
        told("waiting for the device", 1);
        assert_eq!(shares(), without);
        veth("y", "y-far", 1, 1500);
        wait_for("the port", || appliance.http("GET /readyz").0 == 200);
        wait_for("the old shares", || shares() == all);
        wire.send(&Flow::new().tcp().frame(0, 100));
        wait_for("a frame with no way out", || appliance.count("/0/drops/fwd_unpaired") == 1);
        appliance.forwarder.interrupt().balanced_in_all(0);
    });
}

#[test]
fn a_pair_passes_the_loss_of_a_link_on_and_leaves_no_interface_down() {
    isolated(|| {
        let ports = veth_ports(&["a", "b"]);
        let appliance =
            Appliance::start(None, &format!("idle = 'sleep'\npropagate-link-loss = true\n{ports}"));
        let has_carrier = |name: &str| run(&format!("ip link show {name}")).contains("LOWER_UP");
        for (lost, other) in [("a-far", "b-far"), ("b-far", "a-far")] {
            run(&format!("ip link set {lost} down"));
            wait_for("the other link to go", || !has_carrier(other));
            run(&format!("ip link set {lost} up"));
            wait_for("both links", || has_carrier(other) && appliance.http("GET /readyz").0 == 200);
        }
        Wire::new("a-far").send(&udp(1));
        wait_for("a frame", || appliance.count("/1/tx_packets") == 1);
        run("ip link set a-far down");
        wait_for("the other link to go", || !has_carrier("b-far"));
        appliance.forwarder.interrupt().balanced(0);
        wait_for("the link to be let go", || has_carrier("b-far"));
    });
}
