//! Running commands in a folder of their own, and reading and writing classic pcap files.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::RINGPORT;
use ringport_testing::lab::Process;

/// Spares the cores and the host's huge pages.
pub const GENTLE: &str = "--idle sleep --huge-pages off";
const NANOSECOND_PCAP: u32 = 0xa1b2_3c4d;
pub const SECOND: u64 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub time: u64,
    pub frame: Vec<u8>,
    pub wire_len: usize,
}

impl Record {
    /// A frame that holds `number`, in an ethertype for experiments.
    pub fn numbered(number: usize, len: usize, time: u64) -> Self {
        let header = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x88, 0xb5];
        let body = (number as u32).to_be_bytes().into_iter().cycle();
        Self { time, frame: header.into_iter().chain(body).take(len).collect(), wire_len: len }
    }
}

impl From<Vec<u8>> for Record {
    fn from(frame: Vec<u8>) -> Self {
        Self { time: SECOND, wire_len: frame.len(), frame }
    }
}

/// The entry of `streams[]` for a name and a direction.
#[track_caller]
pub fn stream<'a>(report: &'a Value, name: &str, direction: &str) -> &'a Value {
    let mut streams = report["streams"].as_array().unwrap().iter();
    streams.find(|it| it["name"] == name && it["direction"] == direction).unwrap()
}

pub fn frames(records: &[Record]) -> Vec<&[u8]> {
    records.iter().map(|record| &record.frame[..]).collect()
}

/// The JSON that a command ended with, after checking that every buffer came home.
#[track_caller]
pub fn report_in(out: &str) -> Value {
    let report: Value = serde_json::from_str(out.lines().last().expect("a report")).unwrap();
    assert_eq!(report["pool"]["free"], report["pool"]["buffers"], "{report}");
    report
}

#[track_caller]
pub fn succeed(process: Process) -> Value {
    let (status, out, err) = process.wait();
    assert!(status.success(), "{status}: {err}");
    report_in(&out)
}

pub fn interrupt(process: &Process) {
    process.signal(rustix::process::Signal::INT);
}

/// Fails unless `report` has each of these whole numbers.
#[track_caller]
pub fn check(report: &Value, expected: &[(&str, u64)]) {
    for (name, value) in expected {
        assert_eq!(report[name], *value, "{name} in {report}");
    }
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn fifo(&self, name: &str) -> PathBuf {
        rustix::fs::mkfifoat(rustix::fs::CWD, self.path(name), 0o600.into()).unwrap();
        self.path(name)
    }

    /// Arguments are split at spaces, and `~` stands for a space inside one.
    pub fn arguments(&self, mut command: Command, line: &str) -> Command {
        let words = line.split_whitespace().map(|word| word.replace('~', " "));
        command.args(words).current_dir(self.0.path());
        command
    }

    pub fn command(&self, line: &str) -> Command {
        self.arguments(Command::new(RINGPORT), &format!("{line} {GENTLE}"))
    }

    pub fn start(&self, line: &str) -> Process {
        Process::spawn(self.command(line).arg("--json"))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Value {
        succeed(self.start(line))
    }

    #[track_caller]
    pub fn fail(&self, line: &str, code: i32, words: &str) {
        let (status, _, err) = self.start(line).wait();
        assert!(status.code() == Some(code) && err.contains(words), "{line}: {status}: {err}");
    }

    /// Writes a profile of these streams, whose keys are apart by semicolons.
    pub fn profile(&self, name: &str, streams: &[impl AsRef<str>]) {
        let table =
            |keys: &_| format!("[[stream]]\n{}\n", AsRef::<str>::as_ref(keys).replace("; ", "\n"));
        let text = "version = 1\n".to_owned() + &String::from_iter(streams.iter().map(table));
        fs::write(self.path(name), text).unwrap();
    }

    /// The log of a run that succeeds.
    #[track_caller]
    pub fn log(&self, line: &str) -> String {
        let (status, _, log) = self.start(line).wait();
        assert!(status.success(), "{line}: {log}");
        log
    }

    pub fn write(&self, name: &str, records: &[Record]) {
        let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
        let mut file = words(&[NANOSECOND_PCAP, 0x0004_0002, 0, 0, 262_144, 1]);
        for Record { time, frame, wire_len } in records {
            let head = [time / SECOND, time % SECOND, frame.len() as u64, *wire_len as u64];
            file.extend(words(&head.map(|word| word as u32)));
            file.extend(frame);
        }
        fs::write(self.path(name), file).unwrap();
    }

    /// Fails unless the file ends with a whole record.
    pub fn read(&self, name: &str) -> Vec<Record> {
        let file = fs::read(self.path(name)).unwrap();
        let word = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
        assert_eq!(word(0), NANOSECOND_PCAP as usize);
        let (mut at, mut records) = (24, Vec::new());
        while at < file.len() {
            let time = word(at) as u64 * SECOND + word(at + 4) as u64;
            let frame = file[at + 16..][..word(at + 8)].to_vec();
            records.push(Record { time, frame, wire_len: word(at + 12) });
            at += 16 + word(at + 8);
        }
        records
    }

    /// A row of `fields` for each frame, with every checksum verified.
    pub fn tshark(&self, name: &str, fields: &str) -> Vec<Vec<String>> {
        let checks =
            ["ip", "udp", "tcp"].map(|it| format!("-o {it}.check_checksum:TRUE")).join(" ");
        let fields: String = fields.split(' ').map(|field| format!(" -e {field}")).collect();
        let line =
            format!("-n -r {name} {checks} -o tcp.desegment_tcp_streams:FALSE -T fields{fields}");
        let output = self.arguments(Command::new("tshark"), &line).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let rows = String::from_utf8(output.stdout).unwrap();
        rows.lines().map(|row| row.split('\t').map(String::from).collect()).collect()
    }
}
