//! What streams put on the wire, and knowing it again.

use std::collections::BTreeSet;

use ringport_sim::Flow;
use ringport_testing::netns::have;

use crate::device::{Device, INTO, OUT_OF};
use crate::harness::{Folder, Record, check, frames, stream};

const TUNNELS: [(&str, &str); 6] = [
    ("", ""),
    ("vxlan", "IP:udp:vxlan:eth:ethertype:"),
    ("geneve", "IP:udp:geneve:eth:ethertype:"),
    ("gre", "IP:gre:"),
    ("gtp-u", "IP:udp:gtp:"),
    ("ipip", "IP:"),
];
const LINKS: [(&str, &str); 3] = [
    ("", ""),
    ("vlan = '5-6'; outer-vlan = 9; pcp = 3", "ieee8021ad:ethertype:vlan:ethertype:"),
    ("vlan = 5; mpls = [100, 200]", "vlan:ethertype:mpls:"),
];

/// The keys of every stack of headers, and tshark's names for it.
fn stacks() -> Vec<(String, String)> {
    let mut stacks = Vec::new();
    for ((tunnel, inside), (link, tags)) in
        TUNNELS.iter().flat_map(|it| LINKS.map(|link| (it, link)))
    {
        for bits in 0..if tunnel.is_empty() { 4 } else { 8 } {
            let [protocol, inner, outer] = [
                ["udp", "tcp"][bits & 1],
                ["ip", "ipv6"][bits >> 1 & 1],
                ["ip", "ipv6"][bits >> 2],
            ];
            let mut keys = format!(
                "name = {}; protocol = '{protocol}'; ipv6 = {}; {link}",
                stacks.len(),
                inner == "ipv6"
            );
            if !tunnel.is_empty() {
                keys += &format!(
                    "; tunnel = '{tunnel}'; tunnel-src = '{}'",
                    ["198.18.9.1", "2001:2::9"][bits >> 2]
                );
                keys += if *tunnel != "ipip" && bits & 1 == 1 { "; tunnel-id = '7-9'" } else { "" };
            }
            stacks.push((
                keys,
                format!("eth:ethertype:{tags}{}{inner}:{protocol}", inside.replace("IP", outer)),
            ));
        }
    }
    stacks
}

#[test]
fn tshark_finds_every_stack_of_headers_well_formed_and_a_sink_knows_each() {
    let (folder, stacks) = (Folder::new(), stacks());
    let timed = stacks.iter().zip(0..).map(|((keys, _), at)| format!("{keys}; start = '{at}ms'"));
    folder.profile("p.toml", &Vec::from_iter(timed));
    // From a table, and then each from nothing.
    for flags in ["--size imix", "--size random~200-301 --src-port random~1024-65535 --dscp 0-63"] {
        folder.run(&format!("gen pcap:out=f.pcap --profile p.toml --count 12 {flags}"));
        let total = 12 * stacks.len() as u64;
        check(
            &folder.run("sink pcap:in=f.pcap")["received"],
            &[("packets", total), ("lost", 0), ("foreign", 0)],
        );
        if !have(&["tshark"]) {
            continue;
        }
        let rows = folder.tshark("f.pcap", "frame.protocols ip.checksum.status udp.checksum.status tcp.checksum.status _ws.malformed");
        let found = BTreeSet::from_iter(rows.iter().map(|row| {
            assert!(
                row[1..4].concat().chars().all(|it| "1,".contains(it)) && row[4].is_empty(),
                "{row:?}"
            );
            // tshark may take a payload for some protocol's.
            &row[0][..row[0].rfind(":udp").max(row[0].rfind(":tcp")).unwrap() + 4]
        }));
        assert_eq!(found, stacks.iter().map(|stack| &*stack.1).collect());
    }
}

#[test]
fn a_packet_is_known_after_a_device_has_added_or_removed_any_headers() {
    let (folder, stacks) = (Folder::new(), stacks());
    let stacks = stacks.iter().filter(|it| it.1.ends_with(":ip:udp"));
    folder.profile("p.toml", &Vec::from_iter(stacks.map(|it| &it.0)));
    folder.run("gen pcap:out=f.pcap --profile p.toml --count 1 --size 204");
    let own_header = |frame: &[u8]| {
        (14..)
            .find(|&at| {
                frame[at] == 0x45
                    && frame[at + 16..at + 20] == [198, 19, 0, 2]
                    && frame[at + 22..at + 24] == [0, 9]
            })
            .unwrap()
    };
    let envelopes = Vec::from_iter(
        folder.read("f.pcap").iter().map(|it| it.frame[..own_header(&it.frame)].to_vec()),
    );
    let (count, mut turn) = (envelopes.len() as u64, 0);
    let _device = Device::start(&folder, move |frame, out| {
        turn += 1;
        out.push_back([&envelopes[turn % envelopes.len()], &frame[own_header(&frame)..]].concat());
    });
    let report = folder.run(&format!("gen {INTO} --rx {OUT_OF} --profile p.toml --count {count} --size 204 --wait 1s --max-loss 0"));
    check(&report["received"], &[("packets", count * count), ("corrupt", 0)]);
}

#[test]
fn fields_step_through_lists_or_are_drawn_by_the_seed() {
    let folder = Folder::new();
    let sent = |flags: &str| {
        folder.run(&format!("gen pcap:out=f.pcap --count 600 {flags}"));
        Vec::from_iter(
            folder
                .read("f.pcap")
                .iter()
                .map(|it| (it.frame[33], it.frame[37], it.frame[15] >> 2, it.frame.len() + 4)),
        )
    };
    let listed = sent(
        "--dst-ip 198.19.0.9,198.19.0.2-198.19.0.3 --dst-port 80,7 --dscp ef,af11 --size 100,64",
    );
    let expected = [46, 10].into_iter().flat_map(|dscp| {
        [80, 7].into_iter().flat_map(move |port| [9, 2, 3].map(|host| (host, port, dscp)))
    });
    let expected = expected
        .cycle()
        .zip([100, 64].into_iter().cycle())
        .map(|((a, b, c), size)| (a, b, c, size));
    assert_eq!(listed, Vec::from_iter(expected.take(600)));

    let random = "--dst-ip random~198.19.0.16/28 --dst-port 1-2 --size random~64-79";
    let drawn = sent(random);
    assert!(
        drawn == sent(&format!("{random} --seed 0"))
            && drawn != sent(&format!("{random} --seed 1"))
    );
    assert!(BTreeSet::from_iter(drawn.iter().map(|it| it.0)).into_iter().eq(16..32));
    assert!(BTreeSet::from_iter(drawn.iter().map(|it| it.3)).into_iter().eq(64..80));
    assert!(drawn.iter().zip([1, 2].into_iter().cycle()).all(|(it, port)| it.1 == port));
    assert!(drawn.windows(2).filter(|pair| pair[1].0 == pair[0].0 + 1).count() < 100);
}

#[test]
fn a_group_gets_the_mac_address_that_it_implies() {
    let folder = Folder::new();
    for (flags, at, macs) in [
        ("239.1.2.3", 0, ["01005e010203"; 2]),
        ("224.129.2.3,198.19.0.2", 0, ["01005e010203", "020000000002"]),
        ("255.255.255.255", 0, ["ffffffffffff"; 2]),
        ("ff05::1:3-ff05::1:4", 0, ["333300010003", "333300010004"]),
        ("239.1.2.3 --dst-mac 02:00:00:00:00:09", 0, ["020000000009"; 2]),
        ("239.1.2.3 --tunnel vxlan", 50, ["01005e010203"; 2]),
        ("239.1.2.3 --tunnel gre --tunnel-dst 239.0.0.7", 0, ["01005e000007"; 2]),
    ] {
        folder.run(&format!("gen pcap:out=f.pcap --count 2 --dst-ip {flags}"));
        let mac = |it: &Record| {
            String::from_iter(it.frame[at..at + 6].iter().map(|it| format!("{it:02x}")))
        };
        assert_eq!(Vec::from_iter(folder.read("f.pcap").iter().map(mac)), macs, "{flags}");
    }
}

#[test]
fn each_stream_starts_ends_bursts_and_ramps_as_its_keys_say() {
    let folder = Folder::new();
    folder.profile(
        "p.toml",
        &[
            "name = 'steady'; size = 100; rate = '1kpps'",
            "name = 'window'; size = 101; rate = '1kpps'; start = '100ms'; end = '150ms'",
            "name = 'counted'; size = 102; rate = '1kpps'; count = 7",
            "name = 'bursts'; size = 103; burst = 30; burst-every = '100ms'; duration = '250ms'",
            "name = 'ramp'; size = 104; rate = '1kpps'; ramp-to = '3kpps'; duration = '200ms'",
        ],
    );
    let report = folder.run("gen pcap:out=f.pcap --profile p.toml --duration 1s");
    let records = folder.read("f.pcap");
    for (at, (name, count)) in
        [("steady", 1000), ("window", 50), ("counted", 7), ("bursts", 90), ("ramp", 400)]
            .into_iter()
            .enumerate()
    {
        let (sent, own) = (
            &stream(&report, name, "forward")["sent"],
            records.iter().filter(|it| it.frame.len() == 96 + at),
        );
        // A stream that was held up for 50 ms at its end gives up, and says so.
        assert!(
            *sent == own.count()
                && (*sent == count
                    || stream(&report, name, "forward")["limited_by"] == "generator"),
            "{name}: {sent}"
        );
    }
    let before_window = records.iter().take_while(|it| it.frame.len() != 97);
    assert!(before_window.filter(|it| it.frame.len() == 96).count() >= 100);
}

#[test]
fn a_stream_takes_its_frames_from_a_capture_and_counts_them_as_its_own() {
    let folder = Folder::new();
    let six = Flow::new().addresses([0x2001, 2, 0, 0, 0, 0, 0, 1], [0x2001, 2, 0, 0, 0, 0, 0, 2]);
    let frames_in = [Flow::new().frame(1, 301), Flow::new().tcp().frame(2, 500), six.frame(3, 200)];
    let mut records = Vec::from(frames_in.clone().map(Record::from));
    records.push(Record::numbered(0, 60, 0));
    folder.write("in.pcap", &records);
    assert!(
        folder
            .log("gen pcap:out=f.pcap --pcap in.pcap --count 6")
            .contains("1 records are not whole")
    );
    for (sent, read) in frames(&folder.read("f.pcap")).into_iter().zip(frames_in.iter().cycle()) {
        let end = read.len() - 15;
        assert!(
            sent.len() == read.len()
                && sent[70..end] == read[70..end]
                && sent[26..34] == read[26..34]
        );
    }
    folder.run("gen pcap:out=f.pcap --pcap in.pcap --count 6 --tunnel vxlan --vlan 5");
    if have(&["tshark"]) {
        let rows = folder.tshark(
            "f.pcap",
            "vxlan.vni ip.checksum.status udp.checksum.status tcp.checksum.status",
        );
        assert!(
            rows.iter().all(|row| row.concat().chars().all(|it| "1,".contains(it))),
            "{rows:?}"
        );
    }
    folder.profile("p.toml", &["name = 'file'; pcap = 'in.pcap'", "name = 'made'"]);
    let _device =
        Device::start(&folder, |frame, out| out.extend((frame.len() != 500).then_some(frame)));
    let report =
        folder.run(&format!("gen {INTO} --rx {OUT_OF} --profile p.toml --count 300 --wait 1s"));
    check(stream(&report, "file", "forward"), &[("sent", 300), ("received", 200), ("lost", 100)]);
    check(stream(&report, "made", "forward"), &[("sent", 300), ("received", 300), ("lost", 0)]);
    folder.fail("gen null: --pcap in.pcap --dst-port 5", 2, "--pcap gives the addresses");
}

#[test]
fn the_meaning_of_a_number_that_could_be_read_two_ways_is_printed() {
    let folder = Folder::new();
    assert!(
        folder
            .log("gen pcap:out=f.pcap --count 1 --rate 100k")
            .contains("--rate is 100,000 bit/s on the wire; for packets")
    );
    assert!(folder.log("replay f.pcap null: --rate 100k").contains("--rate is 100,000 bit/s"));
    assert!(
        folder
            .log("capture pcap:in=f.pcap g.pcap --rotate 5m")
            .contains("every 5 megabytes, and is not a time")
    );
    folder.fail("capture pcap:in=f.pcap g.pcap --rotate 5min", 2, "--rotate-every");
}
