//! Wireshark's reading of a file is the reference for ours.

use std::path::Path;
use std::process::Command;

use ringport::DropReason::*;

use crate::files::saved;
use crate::{frame, has, read, writing};

/// Wireshark's numbers for link types, and the length of the header that Ethernet's replaces.
const ETHERNET: usize = 1;
const REPLACED: [(usize, usize); 7] =
    [(7, 0), (129, 0), (130, 0), (15, 4), (174, 4), (25, 16), (210, 20)];

struct Row {
    link: usize,
    time: Option<u64>,
    len: usize,
    data: Vec<u8>,
}

fn has_tshark() -> bool {
    has(Command::new("tshark").arg("-v").output().is_ok(), "tshark")
}

fn tshark(path: &Path, arguments: &str) -> String {
    let mut command = Command::new("tshark");
    let output = command.arg("-nr").arg(path).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// The bytes in a hex dump, whose lines are an offset, two spaces and up to 16 bytes.
fn undump(dump: &str) -> Vec<u8> {
    let lines = dump.lines().filter_map(|line| Some(line.split_once("  ")?.1));
    lines.flat_map(str::split_whitespace).map(|it| u8::from_str_radix(it, 16).unwrap()).collect()
}

fn rows(path: &Path) -> Vec<Row> {
    let packets = "-Y frame.encap_type";
    let fields = "-T fields -e frame.encap_type -e frame.time_epoch -e frame.len -e frame.cap_len";
    let dumps = tshark(path, &format!("{packets} -x --hexdump frames --hexdump noascii"));
    let mut dumps = dumps.split("\n\n");
    let row = |line: &str| {
        let fields: Vec<&str> = line.split('\t').collect();
        let [link, len, captured] = [0, 2, 3].map(|at| fields[at].parse().unwrap());
        let data = undump(dumps.next().unwrap());
        assert_eq!(data.len(), captured);
        Row { link, time: fields[1].replace('.', "").parse().ok(), len, data }
    };
    tshark(path, &format!("{packets} {fields}")).lines().map(row).collect()
}

/// Returns how many frames were compared.
fn compare(path: &Path) -> usize {
    let rows = rows(path);
    // How many bytes to pass over in tshark's frame and in ours.
    let headers = |row: &Row| match REPLACED.iter().find(|(link, _)| *link == row.link) {
        Some(&(_, theirs)) => Some((theirs, 14)),
        None => (row.link == ETHERNET).then_some((0, 0)),
    };
    let usable: Vec<_> = rows.iter().filter_map(|row| Some((row, headers(row)?))).collect();
    if usable.is_empty() && !rows.is_empty() {
        assert!(read(path, "").unwrap_err().to_string().contains("link type"));
        return 0;
    }
    let (kept, padded) = (read(path, "truncated=keep").unwrap(), read(path, "truncated=pad"));
    let foreign = (rows.len() - usable.len()) as u64;
    assert_eq!((kept.frames.len(), kept.drops.get(RxLinkType)), (usable.len(), foreign));
    let padded = padded.unwrap().frames;
    for (at, &(row, (theirs, ours))) in usable.iter().enumerate() {
        assert_eq!(kept.frames[at][ours..], row.data[theirs..], "frame {at}");
        assert_eq!(kept.times[at], row.time, "frame {at}");
        assert_eq!(padded[at].len() - ours, row.len - theirs, "frame {at}");
    }
    let cut = usable.iter().filter(|(row, _)| row.data.len() < row.len).count();
    assert_eq!(read(path, "").unwrap().drops.get(RxTruncated), cut as u64);
    usable.len()
}

#[test]
fn tshark_reads_what_is_written() {
    if !has_tshark() {
        return;
    }
    let frames = [14, 60, 61, 62, 63, 9000].map(|len| frame(len, len));
    for keys in ["format=pcap", "format=pcapng", "format=pcap,snaplen=61", "snaplen=61"] {
        let file = saved(b"");
        writing::write(file.path(), keys, &frames);
        assert_eq!(compare(file.path()), frames.len(), "{keys}");
    }
}

#[test]
fn every_file_in_the_named_folder_reads_as_tshark_reads_it() {
    let Some(folder) = std::env::var_os("RINGPORT_CAPTURES").filter(|it| !it.is_empty()) else {
        return eprintln!("skipped: RINGPORT_CAPTURES names no folder of captures");
    };
    if !has_tshark() {
        return;
    }
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let captures = paths.filter(|path| path.is_file() && path.extension() != Some("md".as_ref()));
    let counts: Vec<usize> =
        captures.inspect(|path| eprintln!("{}", path.display())).map(|it| compare(&it)).collect();
    let frames: usize = counts.iter().sum();
    eprintln!("compared {frames} frames in {} files", counts.len());
    assert!(frames > 0);
}
