//! `gen`: its cost beside testpmd's `txonly`, its checksums, and the rate that it really keeps.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::bench::{Bench, Result, in_parallel, is_within, print_table};
use crate::lock_step::{self, Case};

/// That of `gen`, and given to testpmd.
const BURST: u64 = 256;
const MOST_COST_RATIO: f64 = 0.5;
const MOST_RATE_ERROR: f64 = 0.005;
/// The FCS, the preamble and the gap.
const WIRE_OVERHEAD: u32 = 24;

/// What a program prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn ringport(bench: &Bench, line: &str) -> Result<Value> {
    let mut command = Command::new(&bench.ringport);
    command.args(line.split_whitespace()).args(["--huge-pages", "off", "--json"]);
    Ok(serde_json::from_str(&output(command.current_dir(&bench.folder))?)?)
}

/// Takes a little-endian nanosecond pcap file away, and gives each frame's time and length.
pub fn take_records(path: &Path) -> Result<Vec<(u64, u32)>> {
    let (file, mut records) = (fs::read(path)?, Vec::new());
    let mut rest = file.get(24..).ok_or("the capture is empty")?;
    while let Some((head, after)) = rest.split_first_chunk::<16>() {
        let [seconds, nanos, kept, len] =
            [0, 1, 2, 3].map(|at| u32::from_le_bytes(head.as_chunks().0[at]));
        records.push((u64::from(seconds) * 1_000_000_000 + u64::from(nanos), len));
        rest = after.get(kept as usize..).ok_or("the capture is cut off")?;
    }
    fs::remove_file(path)?;
    Ok(records)
}

/// 100 streams of 16 flows, in turn of each kind of header and of each size, and of five rates.
fn mixed_profile(most: &str) -> String {
    let headers = [
        "dscp = 46",
        "protocol = 'tcp'",
        "ipv6 = true",
        "vlan = 7",
        "tunnel = 'vxlan'",
        "mpls = 16",
        "tunnel = 'gtp-u'",
    ];
    let sizes = ["", "size = 128", "size = 'imix'", "size = 256"];
    let (number, unit) = most.split_at(most.find(char::is_alphabetic).unwrap_or(0));
    let stream = |at: usize| {
        let rate = number.parse::<f64>().unwrap_or(0.0) * (1 + at % 5) as f64 / 5.0;
        format!(
            "[[stream]]\nname = 's{at}'\nflows = 16\nrate = '{rate}{unit}'\n{}\n{}\n",
            headers[at % 7],
            sizes[at % 4]
        )
    };
    (0..100).map(stream).fold("version = 1\n".into(), |text, stream| text + &stream)
}

pub fn cost(bench: &mut Bench) -> Result<()> {
    let profile = bench.folder.join("mixed.toml");
    fs::write(&profile, mixed_profile("10G"))?;
    let mixed = format!("--profile {}", profile.display());
    // The name, the model, the flags of gen, and its limit. With none, testpmd does the same job.
    let rows = [
        ("cx5, 256 flows", "--feed none --nic cx5", "--flows 256", None),
        ("cx4, 256 flows", "--feed none --nic cx4", "--flows 256", None),
        ("cx5, 65,536 flows", "--feed none", "--flows 65536", Some(75.0)),
        ("cx5, 1,000,000 flows", "--feed none", "--flows 1M", Some(75.0)),
        ("cx5, IMIX, 256 flows", "--feed none", "--flows 256 --size imix", Some(75.0)),
        ("cx5, TCP over IPv6", "--feed none", "--flows 256 --protocol tcp --ipv6", Some(75.0)),
        ("cx5, VXLAN, 256 flows", "--feed none", "--flows 256 --tunnel vxlan", Some(75.0)),
        ("cx5, 100 mixed streams", "--feed none", &mixed, Some(90.0)),
        ("cx5, random addresses", "--feed none", "--src-ip random(198.18.0.0/16)", Some(240.0)),
    ];
    let rows: Vec<_> = rows.into_iter().filter(|row| bench.wants(row.0)).collect();
    let counts = in_parallel(&rows, |&(name, model, flags, limit)| {
        // testpmd's frames are 60 bytes too, and it varies the source address over 256 values.
        let txonly = "--forward-mode=txonly --txonly-multi-flow --txpkts=60 --portmask=1";
        let case = Case { name, burst: BURST, model, flags: txonly, ..Case::PLAIN };
        let line = format!("gen rdma:mlx5_0 --huge-pages off --duration 300s {flags}");
        let words: Vec<&str> = line.split(' ').collect();
        let ours = lock_step::count(bench, &case, "gen", &bench.ringport, &words);
        (ours, limit.is_none().then(|| lock_step::testpmd(bench, &case)).transpose())
    });
    let mut table = Vec::new();
    for ((name, .., limit), (ours, theirs)) in rows.into_iter().zip(counts) {
        let (mut ours, theirs) = (ours?, theirs?.map(|count| count.instructions()));
        let ratio = theirs.map(|theirs| ours.instructions() / theirs);
        // The clock is read once a burst, which is a system call only under valgrind.
        let readings = ours.window.packets.div_ceil(BURST) + 1;
        ours.profile.system_calls = ours.profile.system_calls.saturating_sub(readings);
        ours.review(bench, &format!("gen, {name}"));
        bench.expect(ratio.is_none_or(|ratio| ratio <= MOST_COST_RATIO), || {
            format!("gen, {name}: over {MOST_COST_RATIO} of testpmd's instructions")
        });
        bench.expect(limit.is_none_or(|limit| is_within(ours.instructions(), limit)), || {
            format!(
                "gen, {name}: {:.1} instructions a packet is over the limit",
                ours.instructions()
            )
        });
        table.push(vec![
            name.into(),
            format!("{:.1}", ours.instructions()),
            theirs.map_or(String::new(), |theirs| format!("{theirs:.1}")),
            ratio.map_or(String::new(), |ratio| format!("{ratio:.2}")),
        ]);
    }
    let heads = ["Instructions a packet", "gen", "testpmd txonly", "Ratio"];
    print_table("Generating on the model", &heads, &table);
    Ok(())
}

/// The tests do the same more fully, but an optimiser has broken checksums before.
pub fn checksums(bench: &mut Bench) -> Result<()> {
    const FRAMES: usize = 1500;
    let mut table = Vec::new();
    for headers in ["udp", "tcp", "udp --ipv6", "tcp --ipv6"] {
        if !bench.wants(headers) {
            continue;
        }
        let mut file = Vec::new();
        let mixes = ["", "--size imix", "--size 88-1518"];
        for (tag, mix) in ["", "--vlan 5"].into_iter().flat_map(|tag| mixes.map(|mix| (tag, mix))) {
            let flags = format!("--count {FRAMES} --flows 254 --protocol {headers} {tag} {mix}");
            ringport(bench, &format!("gen pcap:out=checksums.pcapng {flags}"))?;
            file.extend(fs::read(bench.folder.join("checksums.pcapng"))?);
        }
        fs::write(bench.folder.join("checksums.pcapng"), file)?;
        let line = "-n -r checksums.pcapng -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE \
            -o tcp.check_checksum:TRUE -o tcp.desegment_tcp_streams:FALSE -T fields -e frame.number -Y";
        let good = "(ipv6 or ip.checksum.status == 1) and (udp.checksum.status == 1 or tcp.checksum.status == 1)";
        let mut tshark = Command::new("tshark");
        tshark.args(line.split(' ')).arg(good).current_dir(&bench.folder);
        let good = output(&mut tshark)?.lines().count();
        bench.expect(good == 6 * FRAMES, || format!("gen, {headers}: bad checksums"));
        table.push(vec![headers.into(), (6 * FRAMES).to_string(), good.to_string()]);
    }
    print_table(
        "Checksums of the release build",
        &["--protocol", "Frames", "Good by tshark"],
        &table,
    );
    Ok(())
}

pub fn pacing(bench: &mut Bench) -> Result<()> {
    // The flags, and the rate in packets or, if the last is true, in bits.
    let rows = [
        ("--rate 1kpps", 1e3, false),
        ("--rate 1Mpps", 1e6, false),
        ("--rate 1G --size imix", 1e9, true),
        ("--rate 10G --size 64-1518", 1e10, true),
    ];
    let mut table = Vec::new();
    let mut add = |bench: &mut Bench, name: &str, by: &str, error: f64| {
        bench.expect(error.abs() <= MOST_RATE_ERROR, || format!("gen {name}: off by {error:.4}"));
        table.push(vec![name.into(), by.into(), format!("{:+.4}%", error * 100.0)]);
    };
    for (flags, asked, in_bits) in rows {
        if !bench.wants(flags) {
            continue;
        }
        ringport(bench, &format!("gen pcap:out=paced.pcap,snaplen=14 --duration 2s {flags}"))?;
        let records = take_records(&bench.folder.join("paced.pcap"))?;
        let [(first, _), .., (last, _)] = records[..] else { return Err("too few frames".into()) };
        let cost = |&(_, len): &(u64, u32)| if in_bits { 8 * (len + WIRE_OVERHEAD) } else { 1 };
        let sent: f64 = records[..records.len() - 1].iter().map(cost).map(f64::from).sum();
        add(
            bench,
            flags,
            "the times in a capture",
            sent * 1e9 / (last - first) as f64 / asked - 1.0,
        );
    }
    // No file keeps up with this.
    if bench.wants("--rate 10G --size 64") {
        let report = ringport(bench, "gen null: --duration 2s --rate 10G --size 64")?;
        let rate = report["sent"]["packets_per_second"].as_f64().ok_or("no rate")?;
        add(bench, "--rate 10G --size 64", "its own report", rate / 14_880_952.0 - 1.0);
    }
    if bench.wants("100 mixed streams") {
        fs::write(bench.folder.join("paced.toml"), mixed_profile("10kpps"))?;
        let report = ringport(bench, "gen null: --duration 2s --profile paced.toml")?;
        let errors = (0..100).map(|at| {
            let rate = report["streams"][at]["sent_packets_per_second"].as_f64().unwrap_or(0.0);
            rate / (2000.0 * (1 + at % 5) as f64) - 1.0
        });
        let worst = errors.max_by(|one, other| one.abs().total_cmp(&other.abs()));
        add(bench, "100 mixed streams, the worst", "its own report", worst.unwrap_or(1.0));
    }
    print_table("The rate that gen keeps", &["Flags", "Measured by", "Error"], &table);
    Ok(())
}
