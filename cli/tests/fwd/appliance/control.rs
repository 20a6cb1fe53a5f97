use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use ringport_sim::Flow;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Appliance, MODEL_PORTS, SOURCE, write_file};
use crate::RINGPORT;
use crate::run::{alone, have_verbs};
use crate::steering::{read_capture, write_capture};
use ringport_testing::lab::Process;
use ringport_testing::netns::{uninterrupted, wait_for};

#[test]
fn ctl_and_top_show_and_change_a_running_forwarder() {
    if !have_verbs() {
        return;
    }
    let appliance = Appliance::start(Some(SOURCE), &format!("queues = 2{MODEL_PORTS}"));
    assert_eq!(fs::metadata(appliance.socket()).unwrap().permissions().mode() & 0o777, 0o600);
    let link = appliance.ctl("link");
    assert!(link.lines().nth(2).unwrap().starts_with("lan   rdma:mlx5_1  up"), "{link}");

    let rule = "'src host 198.18.0.1 => drop'";
    appliance.ctl(&format!("rules add {rule} --port wan"));
    wait_for("drops", || appliance.ctl("counters").contains("wan: dropped rx_rule"));
    let top = appliance.run("top --interval 100ms").1;
    assert!(top.contains("rx_rule") && top.contains("BUSY POLLS"), "{top}");
    let status: Value = serde_json::from_str(&appliance.ctl("counters --json")).unwrap();
    assert_eq!([&status["ports"][0]["rule_count"], &status["ports"][1]["rule_count"]], [1, 0]);
    appliance.ctl_fails(&format!("rules remove {rule}"), 2, "rdma:mlx5_1");
    appliance.ctl(&format!("rules remove {rule} --port rdma:mlx5_0"));
    assert_eq!(appliance.ctl("rules list"), "wan: no rules\nlan: no rules\n");
    appliance.ctl_fails("rules add 'udp => queue 2'", 2, "no queue 2");
    appliance.ctl_fails("rules list --port wam", 2, "nearest is `wan`");

    let dump = appliance.ctl("dump --port lan --queue 1");
    assert!(dump.starts_with("lan: rx queue 1: ") && dump.contains("lan: tx queue 1: "), "{dump}");
    assert!(!dump.contains("wan:") && !dump.contains("queue 0:"), "{dump}");
    appliance.ctl_fails("dump --queue 2", 2, "no such queue");
    assert_eq!(appliance.ctl("trace --count 7 --wait 1m").matches("60 bytes").count(), 7);
    appliance.ctl_fails("trace --port lan --wait 50ms", 1, "only 0 of 10");
    appliance.ctl_fails("capture missing/a.pcap --port lan --wait 1h", 2, "check its folder");
    appliance.ctl_fails("trace --count 1M", 2, "1 to 10000");

    let socket = appliance.socket();
    appliance.forwarder.interrupt().lossless();
    assert!(!socket.exists());
}

#[test]
fn a_capture_holds_whole_frames_as_they_arrived() {
    if !have_verbs() {
        return;
    }
    // Chained over small buffers, with their tags stripped, and swapped after the copy is taken.
    let flows = [Flow::new(), Flow::new().vlan(0xa123)];
    let frames: Vec<_> = (0..50).map(|n| flows[n % 2].frame(n as u64, 100 + 25 * n)).collect();
    let folder = tempfile::tempdir().unwrap();
    let [file, pipe] = ["in.pcap", "pipe"].map(|name| folder.path().join(name));
    write_capture(&file, &frames);
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let mut feed = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    let bytes = fs::read(&file).unwrap();
    feed.write_all(&bytes[..24]).unwrap();
    let specs = [
        &format!("pcap:in={}", pipe.display()),
        "rdma:mlx5_0",
        "rdma:mlx5_1,require=rx-vlan-strip",
        "null:rx=off",
    ];
    let ports = specs.map(|spec| format!("[[port]]\nspec = '{spec}'\n")).concat();
    let appliance =
        Appliance::start(Some(""), &format!("pool.buffer-size = 1024\nmac = 'swap'\n{ports}"));
    std::thread::scope(|scope| {
        let capture = || appliance.run("ctl capture out.pcap --port port2 --count 40 --wait 1m");
        // It may find the trace below in its way.
        scope.spawn(move || wait_for("the capture", || capture().0 == 0));
        wait_for("it to start", || appliance.run("ctl trace --wait 0").2.contains("is running"));
        feed.write_all(&bytes[24..]).unwrap();
    });
    let swapped = |frame: &Vec<u8>| [&frame[6..12], &frame[..6], &frame[12..]].concat();
    let on_the_cable: Vec<_> = frames[..40].iter().map(swapped).collect();
    assert_eq!(read_capture(&appliance.folder.path().join("out.pcap")), on_the_cable);
}

#[test]
fn a_capture_streams_and_keeps_what_it_has_at_a_signal() {
    let folder = tempfile::tempdir().unwrap();
    let [file, pipe, kept] = ["in.pcap", "pipe", "kept.pcap"].map(|name| folder.path().join(name));
    let frames: Vec<_> = (0..5).map(|n| Flow::new().frame(n, 100)).collect();
    write_capture(&file, &frames);
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let mut feed = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    let bytes = fs::read(&file).unwrap();
    feed.write_all(&bytes[..24]).unwrap();
    let ports =
        format!("[[port]]\nspec = 'pcap:in={}'\n[[port]]\nspec = 'null:rx=off'", pipe.display());
    let appliance = Appliance::start(None, &format!("idle = 'sleep'\n{ports}"));

    fs::write(&kept, "old").unwrap();
    appliance.ctl_fails(&format!("capture {} --port absent", kept.display()), 2, "no port");
    assert_eq!(fs::read(&kept).unwrap(), b"old");
    let mut command = Command::new(RINGPORT);
    command.args(["ctl", "capture", "--count", "100", "--wait", "5m"]).arg(&kept);
    let capture = Process::spawn(command.arg("--control").arg(appliance.socket()));
    let size = || fs::metadata(&kept).unwrap().len() as usize;
    wait_for("the header", || size() == 24);
    feed.write_all(&bytes[24..]).unwrap();
    wait_for("the first packets", || size() == bytes.len());
    // These are forwarded, but most likely not yet handed over, when the signal comes.
    feed.write_all(&bytes[24..]).unwrap();
    wait_for("the others", || appliance.status()["workers"][0]["packets"] == 10);
    capture.signal(Signal::INT);
    let (status, _, messages) = capture.wait();
    assert!(status.success() && messages.contains("wrote 10 packets"), "{messages}");
    assert_eq!(read_capture(&kept), [&frames[..], &frames].concat());
}

#[test]
fn slow_and_rude_clients_hold_nothing_up() {
    let appliance = Appliance::start(None, "[[port]]\nname = 'wan'\nspec = 'null:'");
    let mut silent = UnixStream::connect(appliance.socket()).unwrap();
    let minute = json!({"secs": 60, "nanos": 0});
    let mut deaf = appliance.send(json!({"capture": {"packets": 10_000, "wait": minute}}));
    // The answer is far larger than a socket's buffer, and the rest of it is never read.
    deaf.read_exact(&mut [0]).unwrap();
    let before = appliance.received();
    wait_for("more packets", || appliance.received() > before);
    assert!(appliance.ask("{").to_string().contains("not understood"));
    assert!(appliance.ask(" ".repeat(66_000)).to_string().contains("too long"));
    silent.set_read_timeout(Some(ringport_testing::netns::PATIENCE)).unwrap();
    assert_eq!(uninterrupted(|| silent.read(&mut [0])).unwrap(), 0, "it is hung up on");
    appliance.forwarder.interrupt().lossless();
}

#[test]
fn a_trace_ends_when_its_client_leaves() {
    let appliance =
        Appliance::start(None, "[[port]]\nspec = 'null:rx=off'\n[[port]]\nspec = 'null:'");
    let hour = json!({"secs": 3600, "nanos": 0});
    drop(appliance.send(json!({"trace": {"port": "port0", "packets": 1, "wait": hour}})));
    wait_for("the next trace", || appliance.run("ctl trace --port port1").0 == 0);
}

#[test]
fn only_a_dead_socket_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let start = || alone(&format!("null: --count 1 --control {}", path.display()));
    fs::write(&path, "kept").unwrap();
    start().refused(2, &["cannot listen", "another path"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), "kept");
    fs::remove_file(&path).unwrap();
    let live = UnixListener::bind(&path).unwrap();
    start().refused(2, &["cannot listen", "another path"]);
    drop(live);
    start().lossless();
}

#[test]
fn a_thousand_rule_changes_and_scrapes_lose_no_packet() {
    if !have_verbs() {
        return;
    }
    // Nothing reaches the class's queue but by a rule, and nothing reaches the port without one.
    let ports = MODEL_PORTS.replace("mlx5_0", "mlx5_0,receive=none,class=moved:dscp=46");
    let ports = ports.replace("mlx5_1", "mlx5_1,queues=2");
    let file = |queue: usize| {
        format!("rules = ['src net 198.18.0.0/31 => queue {queue}', 'udp => queue 0']{ports}")
    };
    let appliance = Appliance::start(Some(SOURCE), &file(0));
    wait_for("the source to start", || appliance.received() > 0);
    let (mut last, mut rounds_with_traffic) = (0, 0);
    for round in 0..1000 {
        let extra = json!({"rule": format!("tcp dst port {} => drop", 1 + round / 4)});
        let request = match round % 4 {
            1 => json!({"add_rule": extra}),
            2 => json!({"remove_rule": extra}),
            step => {
                write_file(&appliance.folder, &file(usize::from(step == 0)));
                json!("reload")
            }
        };
        let reply = appliance.ask(request);
        assert!(reply["done"].is_array(), "{round}: {reply}");
        // However the threads are scheduled, packets flow between the changes.
        if round % 5 == 0 {
            wait_for("more packets", || appliance.received() > last);
        }
        let received = appliance.received();
        rounds_with_traffic += usize::from(received > std::mem::replace(&mut last, received));
    }
    let run = appliance.forwarder.interrupt().lossless();
    let [source, sink] = [0, 1].map(|port| run.model().ports[port]);
    let moved = run.number("0/queues/1/rx_packets");
    println!("{} forwarded, {moved} moved, in {rounds_with_traffic} rounds", sink.checked);
    assert_eq!(source.dropped, Default::default());
    assert_eq!(sink.checked, run.number("0/rx_packets"));
    assert!(moved > 0 && rounds_with_traffic >= 200, "{moved}, {rounds_with_traffic}");
}
