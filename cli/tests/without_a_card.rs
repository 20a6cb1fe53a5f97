//! `ringport fwd` on the ports that need no card, no privilege and no libibverbs.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ringport::{Burst, Pool, Port};
use tempfile::{TempDir, tempdir};

const RINGPORT: &str = env!("CARGO_BIN_EXE_ringport");
const FRAMES: usize = 3000;

/// Covers every copy of the verbs libraries with an empty file, in a mount namespace of its own.
const HIDE_VERBS: &str = r#"
    for library in $(PATH=$PATH:/sbin ldconfig -p | awk '/libibverbs|libmlx5/ { print $NF }'); do
        mount --bind /dev/null "$library" || exit 99
    done
    exec "$0" "$@""#;

fn frames() -> Vec<Vec<u8>> {
    let frame = |at: usize| (0..14 + at * 3).map(|byte| (at + byte * 7) as u8).collect();
    (0..FRAMES).map(frame).collect()
}

/// A folder with `frames` in the file `in`.
fn folder() -> TempDir {
    let (folder, pool) = (tempdir().unwrap(), Pool::builder(64).build().unwrap());
    let spec = format!("pcap:out={}/in", folder.path().display());
    let (mut queues, mut burst) =
        (Port::builder(spec).open(&pool).unwrap().1, Burst::with_capacity(1));
    for frame in frames() {
        burst.push(pool.alloc_from(&frame).unwrap()).unwrap();
        assert_eq!(queues.tx[0].send(&mut burst).unwrap(), 1);
    }
    folder
}

fn check_output(folder: &Path) {
    let spec = format!("pcap:in={}/out", folder.display());
    let (_port, mut queues) =
        Port::builder(spec).open(&Pool::builder(1024).build().unwrap()).unwrap();
    let (mut read, mut burst) = (Vec::new(), Burst::with_capacity(32));
    while !queues.rx[0].is_finished() {
        queues.rx[0].recv(&mut burst).unwrap();
        read.extend(burst.drain().map(|packet| packet.to_vec()));
    }
    assert!(read == frames(), "{} frames were written", read.len());
}

fn start(mut command: Command, folder: &Path, arguments: &str) -> Child {
    command.args(["fwd", "--duration", "60s"]).args(arguments.split(' ')).current_dir(folder);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn succeeds(child: Child) {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn it_forwards_on_a_host_without_libibverbs() {
    let can_hide =
        Command::new("unshare").args(["-rm", "true"]).status().is_ok_and(|it| it.success());
    assert!(can_hide || std::env::var("CI").as_deref() != Ok("true"), "CI lacks mount namespaces");
    if !can_hide {
        return eprintln!("skipped: this test needs mount namespaces");
    }
    let folder = folder();
    let mut hidden = Command::new("unshare");
    hidden.args(["-rm", "sh", "-c", HIDE_VERBS, RINGPORT]);
    succeeds(start(hidden, folder.path(), "pcap:in=in pcap:out=out"));
    check_output(folder.path());
}

#[test]
fn a_file_crosses_memif_to_a_server_that_was_killed_and_restarted() {
    for client in ["memif:socket", "memif:socket,zero-copy=on"] {
        let folder = folder();
        let (socket, began) = (folder.path().join("socket"), Instant::now());
        let run = |arguments: &str| start(Command::new(RINGPORT), folder.path(), arguments);
        let server = format!("memif:socket,role=server pcap:out=out --count {FRAMES}");

        let mut killed = run(&server);
        while !socket.exists() && began.elapsed() < Duration::from_secs(60) {
            std::thread::sleep(Duration::from_millis(5));
        }
        killed.kill().and_then(|()| killed.wait()).unwrap();
        assert!(socket.exists());

        let sender = run(&format!("pcap:in=in {client} --count {FRAMES}"));
        succeeds(run(&server));
        succeeds(sender);
        check_output(folder.path());
        assert!(!socket.exists());
    }
}

#[test]
fn a_port_that_fails_to_open_leaves_files_as_they_were() {
    let folder = folder();
    let before = fs::read(folder.path().join("in")).unwrap();
    let cases = [
        "pcap:in=in pcap:out=in",
        "pcap:out=in pcap:in=in",
        "pcap:out=in memif:absent/socket,role=server",
        "memif:socket,role=server pcap:out=absent/out",
    ];
    for ports in cases {
        let output =
            start(Command::new(RINGPORT), folder.path(), ports).wait_with_output().unwrap();
        assert!(!output.status.success(), "{ports}");
        assert!(fs::read(folder.path().join("in")).unwrap() == before, "{ports}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "{ports}");
    }
}

#[test]
fn zsh_completes_flags_after_ports_and_files_only_for_paths() {
    let folder = tempdir().unwrap();
    let status = Command::new(RINGPORT).arg("manuals").arg(folder.path()).status().unwrap();
    assert!(status.success());
    let script = fs::read_to_string(folder.path().join("_ringport")).unwrap();
    assert!(script.contains("'*:ports") && script.contains(":FILE:_files'"));
    // What follows a value's name is run as a command, so a colon in the name would be a fault.
    let values = script.lines().filter(|line| line.starts_with("'--") && line.contains("=["));
    for line in values {
        // A second colon marks a value as optional.
        let value = line.split_once("]:").unwrap().1.trim_start_matches(':');
        let (_, action) = value.split_once(':').unwrap();
        assert!(["' ", "_files' ", "("].iter().any(|known| action.starts_with(known)), "{line}");
    }
}
