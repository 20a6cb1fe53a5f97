//! Profiles as people write them, and the ones that are shipped.

use std::fs;
use std::process::Command;

use ringport_sim::Sim;
use ringport_testing::built::ROOT;

use crate::RINGPORT;
use crate::harness::{Folder, GENTLE, check, report_in, stream};

#[test]
fn every_shipped_profile_crosses_a_cable() {
    if !ringport_testing::verbs::have_verbs() {
        return;
    }
    let paths = Vec::from_iter(
        fs::read_dir(format!("{ROOT}/docs/profiles")).unwrap().map(|it| it.unwrap().path()),
    );
    assert!(paths.len() >= 6);
    for path in paths {
        let line = format!(
            "gen rdma:mlx5_0 --rx rdma:mlx5_1 --count 200 --wait 1s --json {GENTLE} --profile {}",
            path.display()
        );
        let output = Sim::new().output(RINGPORT, line.split(' '));
        let report = report_in(&output.stdout);
        let streams = report["streams"].as_array().unwrap();
        assert!(
            streams.iter().all(|it| it["received"] == 200),
            "{}: {}",
            path.display(),
            output.stderr
        );
    }
}

#[test]
fn flags_hold_where_a_stream_has_no_key_and_keys_are_read_as_typed() {
    let folder = Folder::new();
    let text = "\u{feff}version = 1\r\n[[stream]]\r\nName = ' a '\r\nDST_PORT = [5, 6]\r\nIPv6 = false\r\nprotocol = 'UDP'\r\n\r\n\
        [[stream]]\r\nname = 2\r\ncount = '2'\r\nstart = '20ms'\r\nsize = '1,000'\r\n";
    fs::write(folder.path("p.toml"), text).unwrap();
    let report = folder
        .run("gen pcap:out=f.pcap --profile p.toml --count 3 --ipv6 --protocol tcp --size 100");
    check(stream(&report, "a", "forward"), &[("sent", 3), ("flows", 2)]);
    let sent = Vec::from_iter(
        folder.read("f.pcap").iter().map(|it| (it.frame.len(), it.frame[12], it.frame[20] == 6)),
    );
    assert_eq!(sent, [[(96, 8, false); 3].to_vec(), [(996, 0x86, true); 2].to_vec()].concat());
}

#[test]
fn a_mistake_is_laid_on_its_line() {
    let folder = Folder::new();
    for (keys, words) in [
        ("name = 'a'; rte = 5", "line 4: `rte`: a stream has no such key; the nearest is `rate`"),
        ("name = 'a'; rate = 1000", "line 4: `rate`: write a rate like"),
        ("name = 'a'; size = ''", "line 4: `size`: write a size"),
        ("name = 'a'; vlan = []", "line 4: `vlan`"),
        ("name = 'a'; vlan = { id = 5 }", "line 4"),
        ("name = 'a'; tunnel = 'l2tp'", "`tunnel`: choose from vxlan, geneve"),
        ("name = 'a'; ipv6 = 'yes'", "give true or false"),
        ("name = 'a'; dst-port = 5; dst_port = 6", "has `dst-port` already"),
        ("name = 'a'; end = 2; duration = 1", "keep one"),
        ("name = 'a'; start = 2; end = 1", "line 2: stream `a`: it would end before its start"),
        (
            "name = 'a'; burst = 100; burst-every = '1ms'; rate = '1kpps'",
            "takes longer at this rate",
        ),
        ("name = 'a'; ramp-to = '1kpps'", "needs two rates and an end"),
        ("name = 'a'; tunnel = 'vxlan'; size = 64", "use a size of 110 or more"),
        ("name = 'a'; tunnel = 'vxlan'; tunnel-id = 16777216", "out of range"),
        ("name = 'a'; max-loss = 0", "add --rx"),
        ("name = 'a'; direction = 'reverse'", "needs a second port"),
        ("name = 'a'; pcap = 'absent.pcap'", "absent.pcap is not a file"),
        ("rate = '1kpps'", "line 2: the stream has no `name`"),
        ("name = 'a'; [[stream]]; name = 'a'", "line 4: another stream is named `a`"),
    ] {
        folder.profile("p.toml", &[keys]);
        folder.fail("gen null: --count 1 --profile p.toml", 2, words);
    }
    for (text, words) in [
        ("", "`version = 1`"),
        ("version = 2", "only version 1"),
        ("version = 1\nrate = 5", "`rate`"),
    ] {
        fs::write(folder.path("p.toml"), text).unwrap();
        folder.fail("gen null: --count 1 --profile p.toml", 2, words);
    }
}

#[test]
fn there_may_be_1024_streams_and_each_is_counted_apart() {
    let (folder, streams) = (
        Folder::new(),
        Vec::from_iter((1..=1025).map(|it| format!("name = {it}; count = {}", it % 7 + 1))),
    );
    folder.profile("p.toml", &streams);
    folder.fail("gen null: --profile p.toml", 2, "1,024 streams");
    folder.profile("p.toml", &streams[..1024]);
    let mut cable = Command::new(RINGPORT);
    cable = folder.arguments(
        cable,
        &format!("fwd memif:a,role=server memif:b,role=server --duration 2m {GENTLE}"),
    );
    let _cable = ringport_testing::lab::Process::spawn(&mut cable);
    let report =
        folder.run("gen memif:a --rx memif:b --profile p.toml --both-ways --wait 2s --max-loss 0");
    for (name, direction) in (1..=1024).flat_map(|it| [(it, "forward"), (it, "reverse")]) {
        check(
            stream(&report, &name.to_string(), direction),
            &[("sent", name % 7 + 1), ("received", name % 7 + 1)],
        );
    }
}
