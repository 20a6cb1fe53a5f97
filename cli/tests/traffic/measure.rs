//! What `sink` and `gen --rx` report of traffic that was mistreated in known ways.

use std::thread;
use std::time::Duration;

use crate::device::{Device, INTO, Impairments, OUT_OF};
use crate::harness::{Folder, Record, check, succeed};

const EXPECTED: [(&str, u64); 6] = Impairments::<()>::EXPECTED;

fn generate(folder: &Folder, flags: &str) -> Vec<Record> {
    folder.run(&format!("gen pcap:out=sent.pcap {flags}"));
    folder.read("sent.pcap")
}

#[test]
fn counts_are_exact_through_a_device_that_drops_delays_reorders_and_duplicates() {
    let (folder, mut impairments, mut seen) = (Folder::new(), Impairments::new(), 0);
    let _device = Device::start(&folder, move |frame, out| {
        seen += 1;
        thread::sleep(Duration::from_millis(if seen == 5006 { 30 } else { 0 }));
        impairments.treat(frame, |frame| frame[59] ^= 1, out);
    });
    let report = folder
        .run(&format!("gen {INTO} --rx {OUT_OF} --count 10000 --size imix --flows 99 --wait 3s"));
    check(&report["sent"], &[("packets", 10_000)]);
    check(&report["received"], &EXPECTED);
    assert_eq!(report["received"]["clock"], "software");
    assert!(report["received"]["latency_ns"]["max"].as_u64() >= Some(30_000_000), "{report}");
}

#[test]
fn a_sink_counts_the_same_and_thresholds_set_the_status() {
    let (folder, mut impairments, mut arrived) = (Folder::new(), Impairments::new(), Vec::new());
    for record in generate(&folder, "--count 10000 --protocol tcp --ipv6") {
        impairments.treat(record, |record| record.frame[58] ^= 4, &mut arrived);
    }
    folder.write("f.pcap", &arrived);
    check(&folder.run("sink pcap:in=f.pcap --expect 10k --max-loss 111")["received"], &EXPECTED);
    folder.run("sink pcap:in=f.pcap --expect 10k --max-loss 1.11%");
    folder.fail("sink pcap:in=f.pcap --expect 10k --max-loss 110", 1, "111 packets (1.11%)");
    folder.fail("sink pcap:in=f.pcap --expect 10k --max-loss 1.1%", 1, "--max-loss");
    // The first two and the last cannot be missed without knowing the count.
    check(&folder.run("sink pcap:in=f.pcap")["received"], &[("lost", 108)]);
    check(&folder.run("sink pcap:in=f.pcap --count 777")["ports"][0], &[("rx_packets", 777)]);

    folder.write("other.pcap", &[Record::numbered(0, 60, 0)]);
    check(&folder.run("sink pcap:in=other.pcap")["received"], &[("foreign", 1), ("packets", 0)]);
    folder.fail("sink pcap:in=other.pcap --max-loss 100%", 1, "no test packet arrived");
}

#[test]
fn damage_under_a_mended_checksum_is_still_corruption() {
    let folder = Folder::new();
    let mut records = generate(&folder, "--count 100 --size 200");
    for (record, at) in records[1..].iter_mut().zip([42, 46, 50, 56, 195]) {
        record.frame[at] ^= 0x10;
        record.frame[40..42].fill(0);
    }
    records[50].frame.truncate(100);
    records[50].wire_len = 100;
    folder.write("f.pcap", &records);
    check(&folder.run("sink pcap:in=f.pcap")["received"], &[("corrupt", 6), ("lost", 6)]);
}

#[test]
fn known_delays_give_their_percentiles() {
    let folder = Folder::new();
    let mut records = generate(&folder, "--count 1000");
    for (record, number) in records.iter_mut().zip(1..) {
        let sent = u32::from_le_bytes(record.frame[50..54].try_into().unwrap());
        record.time = 8 * u64::from(sent) + number * 8000;
    }
    folder.write("f.pcap", &records);
    let received = &folder.run("sink pcap:in=f.pcap")["received"];
    assert_eq!(received["clock"], "file");
    check(&received["latency_ns"], &[("min", 8000), ("max", 8_000_000)]);
    check(&received["jitter_ns"], &[("min", 8000), ("p99", 8000), ("max", 8000)]);
    for (name, nanos) in [("mean", 4.004e6), ("p50", 4e6), ("p90", 7.2e6), ("p99", 7.92e6)] {
        let error = received["latency_ns"][name].as_f64().unwrap() / nanos - 1.0;
        assert!(error.abs() <= 0.001, "{name}: {received}");
    }
}

#[test]
fn a_sink_reads_rates_by_the_same_convention() {
    let folder = Folder::new();
    let mut records = generate(&folder, "--count 1001");
    records.iter_mut().zip(0..).for_each(|(record, number)| record.time = number * 672 / 10);
    folder.write("f.pcap", &records);
    let received = &folder.run("sink pcap:in=f.pcap --min-rate 10G")["received"];
    assert_eq!(received["packets_per_second"].as_f64().unwrap() as u64, 14_880_952);
    folder.run("sink pcap:in=f.pcap --min-rate 100% --link-speed 10G");
    folder.fail("sink pcap:in=f.pcap --min-rate 14.9Mpps", 1, "14.88 Mpps");
}

#[test]
fn a_sink_keeps_the_queues_of_a_generator_in_another_process_apart() {
    let folder = Folder::new();
    let sink = folder.start("sink memif:s,role=server --queues 3 --count 5000 --max-loss 0");
    folder.run("gen memif:s --queues 3 --count 5000 --size 64-4000");
    let expected = [("packets", 5000), ("streams", 3), ("reordered", 0), ("untimed", 0)];
    check(&succeed(sink)["received"], &expected);
}
