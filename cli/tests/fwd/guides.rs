//! The guides' configuration files, doing what their pages say.

use std::fs;
use std::path::Path;

use ringport_sim::Flow;
use ringport_testing::built::ROOT;
use ringport_testing::pcap;

use crate::run::{Ended, alone};

/// Writes a guide's file into `folder` with `specs` for its ports, and a `set`. Returns its path.
pub fn config(guide: &str, folder: &Path, specs: &[String], set: &str) -> String {
    let page = fs::read_to_string(format!("{ROOT}/docs/guides/{guide}.md")).unwrap();
    let shown = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let (mut specs, folder) = (specs.iter(), folder.display());
    let line = |line: &str| match line.split_once(" = ") {
        Some(("spec", _)) => format!("spec = \"{}\"\n", specs.next().unwrap()),
        Some((name, file)) if file.ends_with(".txt\"") => format!("{name} = \"{folder}/set\"\n"),
        // Files have no link to take down.
        Some(("propagate-link-loss", _)) => String::new(),
        _ => format!("{line}\n"),
    };
    fs::write(format!("{folder}/set"), set).unwrap();
    fs::write(format!("{folder}/toml"), shown.lines().map(line).collect::<String>()).unwrap();
    format!("{folder}/toml")
}

/// Gives each port its frames, and returns what each sent.
fn play(guide: &str, inputs: &[Vec<Vec<u8>>]) -> (Ended, Vec<Vec<Vec<u8>>>) {
    let folder = tempfile::tempdir().unwrap();
    let path = |port: usize, way: &str| format!("{}/{way}{port}.pcap", folder.path().display());
    let specs = Vec::from_iter(inputs.iter().enumerate().map(|(port, frames)| {
        pcap::write(path(port, "in"), frames);
        format!("pcap:in={},out={}", path(port, "in"), path(port, "out"))
    }));
    let file = config(guide, folder.path(), &specs, "198.18.66.0/24 ; listed\n");
    let ended = alone(&format!("--config {file}"));
    assert!(ended.status.success(), "{}", ended.messages);
    (ended, (0..inputs.len()).map(|port| pcap::read(path(port, "out"))).collect())
}

#[test]
fn the_scrubber_drops_limits_and_passes_the_rest() {
    let from = |network, port| {
        Flow::new().addresses([198, 18, network, 1], [198, 19, 0, 1]).ports(port, 9).frame(0, 100)
    };
    let (good, listed, reflected) = (from(1, 1024), from(66, 1024), from(1, 123));
    let mut wan = vec![from(1, 1900), listed.clone(), good.clone()];
    wan.extend(vec![reflected.clone(); 50_000]);
    let (ended, sent) = play("scrubber", &[wan, vec![listed.clone()]]);
    assert_eq!(sent[0], [listed]);
    assert!(sent[1][0] == good && sent[1][1..].iter().all(|frame| *frame == reflected));
    assert_eq!((ended.drops(0, "rx_rule"), ended.drops(0, "fwd_rule")), (1, 1));
    let limited = ended.drops(0, "fwd_limit");
    assert!(limited > 0 && limited + sent[1].len() as u64 == 50_001, "{limited}");
}

#[test]
fn the_tap_aggregator_gives_both_directions_to_one_sensor_and_records_dns() {
    let tap = |is_east: bool| {
        let frames = (0..=255).flat_map(|host| {
            [53, 80, 443].map(|port| {
                let (client, server) = ([198, 18, 0, host], [198, 19, 0, 1]);
                match is_east {
                    true => Flow::new().addresses(client, server).ports(1024, port),
                    false => Flow::new().addresses(server, client).ports(port, 1024),
                }
                .frame(0, 100)
            })
        });
        frames.collect()
    };
    let (_, sent) = play("tap-aggregator", &[tap(true), tap(false), vec![], vec![], vec![]]);
    let clients = |frames: &[Vec<u8>]| {
        let mut counts = [0; 256];
        frames
            .iter()
            .for_each(|it| counts[usize::from(it[if it[27] == 18 { 29 } else { 33 }])] += 1);
        counts
    };
    assert!(sent[0].is_empty() && sent[1].is_empty() && sent[2].len().min(sent[3].len()) > 300);
    let shares = clients(&sent[2]).into_iter().zip(clients(&sent[3]));
    assert!(shares.into_iter().all(|share| matches!(share, (4, 0) | (0, 4))));
    assert_eq!(clients(&sent[4]), [2; 256]);
}
