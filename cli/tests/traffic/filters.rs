//! `capture` beside tcpdump and Wireshark.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use ringport_sim::Flow;
use ringport_testing::built::succeed;
use ringport_testing::lab::Process;
use ringport_testing::netns::{have, isolated};
use ringport_testing::verbs::have_verbs;

use crate::RINGPORT;
use crate::harness::{Folder, Record, SECOND, check};

/// The times of the records that tcpdump keeps. `None` if it cannot read the file or apply that.
fn tcpdump(file: &Path, expression: &str) -> Option<Vec<String>> {
    let mut command = Command::new("tcpdump");
    let output = command
        .args(["-n", "-q", "-#", "-tt", "--nano", "-r", "-", expression])
        .stdin(fs::File::open(file).unwrap())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    let records = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let records = records.filter(|words| words.len() > 1 && words[0].parse::<u32>().is_ok());
    output.status.success().then(|| records.map(|words| words[1].to_owned()).collect())
}

fn kept(folder: &Folder, file: &Path, flag: &str, expression: &str) -> Vec<String> {
    folder.run(&format!(
        "capture pcap:in={} kept.pcap {flag} {}",
        file.display(),
        expression.replace(' ', "~")
    ));
    tcpdump(&folder.path("kept.pcap"), "").unwrap()
}

fn tagged(frame: &[u8], tags: &[[u16; 2]]) -> Vec<u8> {
    let tags = Vec::from_iter(tags.as_flattened().iter().flat_map(|it| it.to_be_bytes()));
    [&frame[..12], &tags, &frame[12..]].concat()
}

/// Frames that the two languages could read differently.
fn tricky_file(folder: &Folder) -> PathBuf {
    let udp = |port| {
        Flow::new().addresses([198, 18, 0, 1], [198, 19, 0, 1]).ports(1024, port).frame(0, 100)
    };
    let with = |mut frame: Vec<u8>, at: usize, bytes: &[u8]| {
        frame[at..at + bytes.len()].copy_from_slice(bytes);
        frame
    };
    let arp = |host| {
        with(
            vec![0xff; 60],
            12,
            &[
                8, 6, 0, 1, 8, 0, 6, 4, 0, 1, 2, 0, 0, 0, 0, 1, 198, 18, 0, host, 0, 0, 0, 0, 0, 0,
                198, 18, 0, 9,
            ],
        )
    };
    let frames = [
        udp(80),
        udp(443),
        udp(53),
        with(udp(53), 20, &[0x20]),
        with(udp(53), 23, &[132]),
        arp(1),
        arp(2),
        tagged(&udp(7), &[[0x8100, 100], [0x8100, 200]]),
        tagged(&udp(7), &[[0x88a8, 100], [0x8100, 200]]),
        tagged(&udp(7), &[[0x88a8, 100], [0x8100, 300]]),
    ];
    folder.write(
        "in.pcap",
        &Vec::from_iter(
            frames.into_iter().zip(1..).map(|(it, at)| Record { time: at * SECOND, ..it.into() }),
        ),
    );
    folder.path("in.pcap")
}

#[test]
fn bpf_keeps_what_tcpdump_keeps_on_every_capture() {
    if !have(&["tcpdump"]) {
        return;
    }
    let folder = Folder::new();
    let others =
        std::env::var_os("RINGPORT_CAPTURES").into_iter().flat_map(|it| fs::read_dir(it).unwrap());
    let others =
        others.map(|it| it.unwrap().path()).filter(|it| it.to_string_lossy().contains(".pcap"));
    let mut compared = 0;
    for file in others.chain([tricky_file(&folder)]) {
        let (status, _, log) =
            folder.start(&format!("capture pcap:in={} all.pcap", file.display())).wait();
        if status.code() == Some(2) && log.contains("which Ethernet cannot carry") {
            eprintln!("no port reads {}", file.display());
            continue;
        }
        for expression in [
            "",
            "tcp[tcpflags] & tcp-ack != 0",
            "udp or arp",
            "ip6",
            "vlan and ip",
            "mpls",
            "ip[6:2] & 0x1fff != 0",
            "greater 1200",
            "not port 443",
        ] {
            let Some(theirs) = tcpdump(&file, expression) else { continue };
            let ours =
                kept(&folder, &file, "--bpf", if expression.is_empty() { " " } else { expression });
            // A record with no time gets the present.
            let is_alike = ours
                .iter()
                .zip(&theirs)
                .all(|(ours, theirs)| ours == theirs || theirs == "0.000000000");
            assert!(
                ours.len() == theirs.len() && is_alike,
                "{} `{expression}`: {ours:?} {theirs:?}",
                file.display()
            );
            compared += theirs.len();
        }
    }
    assert!(compared > 20);
    folder.fail("capture pcap:in=in.pcap --print --bpf tcp[", 2, "--bpf: libpcap says");
}

#[test]
fn a_filter_agrees_with_tcpdump_or_says_that_it_does_not() {
    if !have(&["tcpdump"]) {
        return;
    }
    let (folder, filters) = (
        Folder::new(),
        [
            ("vlan 100 and vlan 200", 2),
            ("arp and host 198.18.0.1", 1),
            ("port 80 or 443", 2),
            ("port 53", 3),
            ("vlan 100", 3),
        ],
    );
    let file = tricky_file(&folder);
    for (filter, count) in filters {
        let ours = kept(&folder, &file, "--filter", filter);
        assert_eq!((ours.len(), Some(&ours)), (count, tcpdump(&file, filter).as_ref()), "{filter}");
    }
    let log = folder.log("capture pcap:in=in.pcap out.pcap --filter port~7");
    assert!(
        log.contains("tcpdump would treat 3 of the frames otherwise")
            && folder.read("out.pcap").len() == 3,
        "{log}"
    );
    folder.fail("capture pcap:in=in.pcap out.pcap --filter tcp[13]~&~2~!=~0", 2, "use --bpf");
}

#[test]
fn without_libpcap_only_what_needs_it_is_refused() {
    let folder = Folder::new();
    tricky_file(&folder);
    ["libpcap.so.0.8", "libpcap.so.1"]
        .iter()
        .for_each(|it| fs::write(folder.path(it), "no library").unwrap());
    for (flags, code, words) in [
        ("--bpf udp", 2, "apt install"),
        ("--filter vlan~1~and~vlan~2", 2, "--bpf"),
        ("--filter port~80", 0, "captured 1 "),
    ] {
        let mut command = folder.command(&format!("capture pcap:in=in.pcap out.pcap {flags}"));
        let (status, _, log) =
            Process::spawn(command.env("LD_LIBRARY_PATH", folder.path(""))).wait();
        assert!(status.code() == Some(code) && log.contains(words), "{flags}: {log}");
    }
}

#[test]
fn frames_are_printed_a_line_each() {
    let folder = Folder::new();
    tricky_file(&folder);
    let printed = succeed(&mut folder.command("capture pcap:in=in.pcap --print"));
    let lines = Vec::from_iter(printed.lines());
    assert_eq!(
        lines[0],
        "1970-01-01T00:00:01.000000Z UDP 198.18.0.1:1024 > 198.19.0.1:80, 100 bytes"
    );
    assert!(lines[4].ends_with("IP 198.18.0.1 > 198.19.0.1 protocol 132, 100 bytes"));
    assert!(lines[5].ends_with("ARP who has 198.18.0.9, tell 198.18.0.1, 60 bytes"));
    assert!(lines.len() == 10 && lines[8].contains("Z vlan 100, vlan 200, UDP "));
    folder.run("gen pcap:out=f.pcap --count 1 --tunnel gtp-u --tunnel-id 77 --mpls 16 --ipv6 --protocol tcp");
    let printed = succeed(&mut folder.command("capture pcap:in=f.pcap g.pcap --print"));
    assert!(
        printed.contains(" MPLS 16, UDP 198.18.0.2:")
            && printed
                .contains(":2152, GTP-U 77, TCP [2001:2::2]:1024 > [2001:2:0:1::2]:9 [.] seq"),
        "{printed}"
    );
    assert_eq!(folder.read("g.pcap"), folder.read("f.pcap"));
}

#[test]
fn files_turn_over_by_time_and_a_ring_keeps_the_newest_of_this_run() {
    let folder = Folder::new();
    let records = [0, 4, 5, 9, 21, 24, 25].map(|it| Record::numbered(0, 60, (100 + it) * SECOND));
    folder.write("in.pcap", &records);
    folder.run("capture pcap:in=in.pcap a.pcap --rotate-every 5s");
    let names = ["a.pcap", "a_00001.pcap", "a_00002.pcap", "a_00003.pcap"];
    assert_eq!(names.map(|name| folder.read(name).len()), [2, 2, 2, 1]);
    check(
        &folder.run("capture pcap:in=in.pcap a.pcap --rotate-every 5s --files 2")["captured"],
        &[("packets", 7)],
    );
    let exists = |number| folder.path(&format!("a_0000{number}.pcap")).exists();
    assert_eq!(Vec::from_iter((1..9).filter(|&it| exists(it))), [1, 2, 3, 6, 7]);
    assert_eq!([folder.read("a_00006.pcap"), folder.read("a_00007.pcap")].concat(), records[4..]);
    folder.fail("capture pcap:in=in.pcap b.pcap --files 2", 2, "add a size or a time");
}

#[test]
fn from_file_to_file_a_record_keeps_its_time_and_its_length() {
    let folder = Folder::new();
    let mut records = Vec::from_iter(
        (0..600).map(|it| Record::numbered(it, 60 + it * 7, 5 * SECOND + it as u64)),
    );
    records[3].wire_len = 200_000;
    folder.write("in.pcap", &records);
    for line in [
        "fwd pcap:in=in.pcap pcap:out=out.pcap",
        "capture pcap:in=in.pcap out.pcap",
        "fwd pcap:in=in.pcap pcap:out=/dev/null pcap:out=out.pcap --rule any~=>~mirror~port2",
    ] {
        folder.run(line);
        assert!(folder.read("out.pcap") == records, "{line}");
    }
}

#[test]
fn wireshark_lists_the_ports_and_captures_from_one() {
    if !have(&["tshark", "setpriv"]) || !have_verbs() {
        return;
    }
    isolated(|| {
        // Wireshark takes no folder of extcaps from root, and no other user can reach this tree.
        let folder = Folder::new();
        tricky_file(&folder);
        fs::set_permissions(folder.path(""), fs::Permissions::from_mode(0o777)).unwrap();
        fs::create_dir(folder.path("extcap")).unwrap();
        fs::copy(RINGPORT, folder.path("ringport")).unwrap();
        symlink("../ringport", folder.path("extcap/ringport")).unwrap();
        let tshark = |line: &str| {
            let line = format!("--reuid 65534 --regid 65534 --clear-groups tshark {line}");
            let mut command = folder.arguments(Command::new("setpriv"), &line);
            command.env("WIRESHARK_EXTCAP_DIR", folder.path("extcap")).env("HOME", folder.path(""));
            let (status, out, log) = Process::spawn(&mut command).wait();
            assert!(status.success() && !log.contains("rror"), "{log}");
            out
        };
        assert!(tshark("-D").contains("ringport (Ringport, any port)"));
        let port = format!("-o extcap.ringport.port:pcap:in={}", folder.path("in.pcap").display());
        assert_eq!(
            tshark(&format!("-i ringport {port} -f port~80~or~443 -T fields -e udp.dstport")),
            "80\n443\n"
        );
    });
    let listed = ringport_sim::Sim::new()
        .output(RINGPORT, ["--extcap-interfaces", "--extcap-version=4.0"])
        .stdout;
    assert!(
        listed.contains(
            "interface {value=ringport-rdma:mlx5_1}{display=Ringport rdma:mlx5_1 (sim1)}"
        ),
        "{listed}"
    );
}
