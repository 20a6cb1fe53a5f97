//! Files that users keep must open whole in every later release.

use std::collections::BTreeSet;
use std::fs;

use ringport_testing::pcap;
use serde_json::Value;
use toml::de::{DeTable, DeValue};

use crate::{ringport, words};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/surface/stored");

/// Each is `NAME.toml`, with what `--check` must find in it as `NAME.txt`.
fn configurations() -> Vec<String> {
    let paths = fs::read_dir(STORED).unwrap().map(|entry| entry.unwrap().path());
    let names = paths.filter_map(|path| Some(path.to_str()?.strip_suffix(".toml")?.to_owned()));
    names.collect()
}

#[test]
fn configurations_open_whole() {
    for name in configurations() {
        let (status, out, err) = ringport(&["fwd", "--check", "--config", &format!("{name}.toml")]);
        assert_eq!((status, &*err), (0, ""), "{name}");
        // A later release may show more, such as the default of a new key.
        let mut shown = out.lines();
        for line in fs::read_to_string(format!("{name}.txt")).unwrap().lines() {
            assert!(shown.any(|other| other == line), "{name} has lost `{line}`:\n{out}");
        }
    }
}

fn keys_in(prefix: &str, value: &DeValue, keys: &mut BTreeSet<String>) {
    match value {
        DeValue::Array(items) => items.iter().for_each(|it| keys_in(prefix, it.get_ref(), keys)),
        DeValue::Table(table) => table.iter().for_each(|(key, value)| {
            let key = format!("{prefix}{}", key.get_ref());
            // The user names the sets.
            if key != "sets" {
                keys_in(&format!("{key}."), value.get_ref(), keys);
            }
            keys.insert(key);
        }),
        _ => {}
    }
}

#[test]
fn the_configurations_use_every_key() {
    let mut used = BTreeSet::new();
    for name in configurations() {
        let text = fs::read_to_string(format!("{name}.toml")).unwrap();
        keys_in("", &DeValue::Table(DeTable::parse(&text).unwrap().into_inner()), &mut used);
    }
    let known = BTreeSet::from_iter(words::config_keys());
    assert_eq!(used, known, "for a new key, add a file that uses it to {STORED}");
}

/// Eight runs of `gen`, one of each layout and of 12 packets, less one packet and with one twice.
#[test]
fn a_capture_of_test_traffic_is_measured_as_when_it_was_made() {
    let port = format!("pcap:in={STORED}/gen-1.pcapng");
    let (status, out, err) = ringport(&["sink", &port, "--huge-pages", "off", "--json"]);
    assert_eq!(status, 0, "{err}");
    let received = &serde_json::from_str::<Value>(&out).unwrap()["received"];
    let counts = ["streams", "packets", "lost", "duplicates", "corrupt", "foreign", "untimed"];
    assert_eq!(counts.map(|name| &received[name]), [8, 95, 1, 1, 0, 0, 0], "{received}");
    assert_eq!([&received["latency_ns"]["min"], &received["latency_ns"]["max"]], [6840, 14_448]);
}

/// The same seed must go on giving the same frames.
#[test]
fn a_profile_sends_what_it_did_when_it_was_written() {
    let file = tempfile::Builder::new().suffix(".pcap").tempfile().unwrap();
    let (port, profile) = (
        format!("pcap:out={}", file.path().display()),
        format!("{STORED}/profiles/version-1.toml"),
    );
    let (status, _, err) = ringport(&["gen", &port, "--profile", &profile, "--huge-pages", "off"]);
    assert_eq!(status, 0, "{err}");
    // A signature lies beyond these bytes, and changes with each run.
    let heads = |frames: Vec<Vec<u8>>| {
        Vec::from_iter(frames.iter().map(|it| it[..if it[12] == 8 { 42 } else { 124 }].to_vec()))
    };
    assert_eq!(
        heads(pcap::read(file.path())),
        heads(pcap::read(format!("{STORED}/profiles/version-1.pcap")))
    );
}
