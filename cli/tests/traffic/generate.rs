//! What `gen` puts on the wire.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;

use crate::harness::{Folder, Record, check, interrupt, succeed};
use ringport_testing::netns::have;

/// How many frames each flow has, for untagged IPv4.
fn flows(records: &[Record]) -> HashMap<&[u8], usize> {
    let mut flows = HashMap::new();
    records.iter().for_each(|record| *flows.entry(&record.frame[26..38]).or_default() += 1);
    flows
}

/// Has tshark check 10,000 frames of 60 bytes in 254 flows.
pub fn check_254_flows(folder: &Folder, name: &str) {
    let fields = "frame.len ip.checksum.status udp.checksum.status ip.src ip.dst udp.port";
    let rows = folder.tshark(name, fields);
    assert_eq!(rows.len(), 10_000);
    assert!(rows.iter().all(|row| row[..3] == ["60", "1", "1"]));
    assert_eq!(HashSet::<&[String]>::from_iter(rows.iter().map(|row| &row[3..])).len(), 254);
    assert_eq!(rows[0][3..5], ["198.18.0.2", "198.19.0.2"]);
}

#[test]
fn the_count_and_the_flows_are_exact_at_any_rate_and_on_a_second_run() {
    let folder = Folder::new();
    let mut seen = HashSet::new();
    for more in ["", "", "--rate 200kpps", "--rate 1G", "--buffers 7"] {
        let report =
            folder.run(&format!("gen pcap:out=f.pcap --count 10000 --flows 254 --size 64 {more}"));
        check(&report["sent"], &[("packets", 10_000), ("flows", 254)]);
        check(&report["ports"][0], &[("tx_packets", 10_000), ("tx_bytes", 600_000)]);
        let records = folder.read("f.pcap");
        assert_eq!((records.len(), flows(&records).len()), (10_000, 254), "{more}");
        assert!(flows(&records).values().all(|count| (39..=40).contains(count)));
        seen.extend(flows(&records).into_keys().map(Vec::from));
    }
    assert_eq!(seen.len(), 254);
    if have(&["tshark"]) {
        check_254_flows(&folder, "f.pcap");
    }
}

#[test]
fn flows_beyond_the_table_and_ranges_are_exact() {
    let folder = Folder::new();
    let ranges = "--src-ip 198.18.1.0/29 --dst-ip 198.19.0.250-198.19.1.4 --dst-port 7-9";
    let cases = [
        ("--flows 70001", 140_002, 70_001),
        (ranges, 528, 264),
        (&format!("{ranges} --flows 100"), 200, 100),
        (&format!("{ranges} --flows 1000"), 2000, 1000),
    ];
    for (flags, count, expected) in cases {
        folder.run(&format!("gen pcap:out=f.pcap --count {count} {flags}"));
        let records = folder.read("f.pcap");
        assert_eq!(flows(&records).len(), expected, "{flags}");
        assert!(flows(&records).values().all(|&count| count == 2), "{flags}");
        // Over 65,535 flows, one has a UDP checksum that would be zero.
        assert!(records.iter().all(|record| record.frame[40..42] != [0, 0]));
        let report = folder.run("sink pcap:in=f.pcap --max-loss 0");
        check(&report["received"], &[("packets", count), ("corrupt", 0)]);
    }
}

#[test]
fn tshark_finds_every_checksum_good_for_every_protocol_and_size_mix() {
    if !have(&["tshark"]) {
        return;
    }
    let (folder, mut all, mut expected) = (Folder::new(), Vec::new(), Vec::new());
    for bits in 0..8 {
        let (tcp, ipv6, tagged) = (bits & 1 != 0, bits & 2 != 0, bits & 4 != 0);
        let flags = [(tcp, "--protocol tcp"), (ipv6, "--ipv6"), (tagged, "--vlan 100 --pcp 5")];
        let flags = flags.map(|(on, flag)| if on { flag } else { "" }).join(" ");
        for sizes in [
            "--count 50",
            "--size imix --count 48",
            "--size 88-300 --count 213",
            "--size 9001 --count 5",
        ] {
            folder.run(&format!("gen pcap:out=f.pcap --flows 37 --dscp 46 {flags} {sizes}"));
            let records = folder.read("f.pcap");
            let report = folder.run("sink pcap:in=f.pcap");
            check(&report["received"], &[("packets", records.len() as u64), ("lost", 0)]);
            let when = |on: bool, text: &'static str| if on { text } else { "" };
            let row = [
                [when(!ipv6, "1"), when(!tcp, "1"), when(tcp, "1")],
                [when(!ipv6, "46"), when(ipv6, "46"), when(tagged, "100")],
                [when(tagged, "5"), when(ipv6, "2001:2::2"), ""],
            ];
            expected.extend(records.iter().map(|_| row.concat()));
            all.extend(records);
        }
    }
    folder.write("all.pcap", &all);
    let fields = "ip.checksum.status udp.checksum.status tcp.checksum.status ip.dsfield.dscp \
                  ipv6.tclass.dscp vlan.id vlan.priority ipv6.src eth.padding";
    let rows = folder.tshark("all.pcap", fields);
    assert_eq!(rows.len(), expected.len());
    rows.iter().zip(expected).for_each(|(row, expected)| assert_eq!(*row, expected));
}

#[test]
fn imix_is_seven_four_and_one() {
    let (folder, mut sizes) = (Folder::new(), BTreeMap::new());
    folder.run("gen pcap:out=f.pcap --size imix --count 1200");
    folder.read("f.pcap").iter().for_each(|it| *sizes.entry(it.frame.len()).or_insert(0) += 1);
    assert_eq!(sizes, BTreeMap::from([(60, 700), (590, 400), (1514, 100)]));
}

#[test]
fn every_way_to_write_a_rate_means_the_same_and_no_packet_is_early() {
    let folder = Folder::new();
    for rate in ["6.72M", "6720~kbit/s", "10kpps", "0.0672% --link-speed 10G"] {
        let report = folder.run(&format!("gen null: --queues 3 --count 1000 --rate {rate}"));
        let sent = |name: &str| report["sent"][name].as_f64().unwrap();
        assert!(sent("seconds") >= 0.1 && sent("packets") == 1000.0, "{report}");
        assert!((sent("bits_per_second") / sent("packets_per_second") - 672.0).abs() < 1e-6);
        let queues = report["ports"][0]["queues"].as_array().unwrap();
        assert_eq!(Vec::from_iter(queues.iter().map(|it| &it["tx_packets"])), [334, 333, 333]);
    }
}

#[test]
fn it_says_when_it_is_itself_the_limit() {
    assert!(Folder::new().run("gen null: --count 0")["sent"]["limited_by"].is_null());
    let (folder, line) = (Folder::new(), "gen null: --rate 100Gpps --duration 50ms");
    assert_eq!(folder.run(line)["sent"]["limited_by"], "generator");
    folder.fail(&format!("{line} --min-rate 50Gpps"), 1, "the generator itself was the limit");
}

#[test]
fn a_signal_ends_a_long_gap_at_once() {
    let folder = Folder::new();
    let process = folder.start("gen null: --rate 0.001pps --count 2 --interval 10ms");
    process.await_message(" tx ", 3);
    interrupt(&process);
    assert!(succeed(process)["sent"]["packets"].as_u64() < Some(2));
}

#[test]
fn standard_output_holds_nothing_but_the_capture() {
    let folder = Folder::new();
    let mut command = folder.command("gen pcap:out=-,format=pcap --count 10");
    assert!(
        command.stdout(File::create(folder.path("f")).unwrap()).output().unwrap().status.success()
    );
    assert_eq!(folder.read("f").len(), 10);
}

#[test]
fn wrong_flags_are_refused_with_the_remedy() {
    let folder = Folder::new();
    let cases = [
        ("--rate 1000", "1.5Mpps"),
        ("--rate 10GB/s", "10Gbps"),
        ("--rate 50%", "--link-speed"),
        ("--size 60", "64-1518"),
        ("--size 64 --ipv6", "80 or more"),
        ("--flows 0", "from 1 to"),
        ("--flows 3 --src-port 5 --src-ip 198.18.0.2", "only 1 flows"),
        ("--src-ip 198.18.0.2 --dst-ip 2001:2::2", "one family"),
        ("--max-loss 0", "--rx"),
        ("--rx null: --max-loss 0.5", "0.01%"),
        ("--pace card", "--rate"),
        ("--pace card --rate 1G", "lacks"),
        ("--vlan 4095", "0 to 4094"),
        ("--dscp af51", "0 to 63"),
        ("--duration soon", "500ms"),
    ];
    for (flags, remedy) in cases {
        folder.fail(&format!("gen null: --count 1 {flags}"), 2, remedy);
    }
    folder.fail("gen pcap:out=- --count 1", 2, "standard output");
    folder.fail("gen null:tx-queues=0 --count 1", 2, "no queue");
}
