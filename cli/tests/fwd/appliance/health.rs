//! Dead is not healthy, and nothing that stalls holds up the control side.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::Command;
use std::{fs, ptr};

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use serde_json::json;

use super::{Appliance, MODEL_PORTS, SOURCE, outcome, write_file};
use crate::RINGPORT;
use crate::run::{Forwarder, alone, have_verbs};
use ringport_testing::netns::{PATIENCE, uninterrupted, wait_for};

const IDLE: &str = "idle = 'sleep'\n[[port]]\nspec = 'null:rx=off'";
const UNIT: &str = include_str!("../../../../ci/packaging/ringport.service");

#[test]
fn a_queue_that_is_dead_for_good_is_not_ready_and_fails_the_run() {
    if !have_verbs() {
        return;
    }
    let model = format!(
        "{SOURCE} --fault receive-error,port=0,after=100 --fault modify-error,port=0,after=4,every=1"
    );
    let appliance = Appliance::start(Some(&model), &format!("idle = 'sleep'{MODEL_PORTS}"));
    appliance.forwarder.process.await_message("refuses to reset a receive queue", 1);
    assert_eq!(appliance.http("GET /readyz").0, 503);
    appliance.forwarder.interrupt().balanced(1);
}

#[test]
fn a_port_that_keeps_failing_is_not_ready_in_between_and_fails_the_run() {
    if !have_verbs() {
        return;
    }
    let removals = [100, 200, 300].map(|n| format!("--fault remove,port=0,after={n},for=20ms"));
    let model = format!("{SOURCE} --rate 300 {}", removals.join(" "));
    let appliance = Appliance::start(Some(&model), &format!("idle = 'sleep'{MODEL_PORTS}"));
    appliance.forwarder.process.await_message("the port fails again and again", 1);
    appliance.forwarder.process.await_message("reconnected", 3);
    assert_eq!(
        appliance.http("GET /readyz"),
        (503, "wan: the port fails again and again\n".into())
    );
    assert_eq!(appliance.http("GET /healthz").0, 200);
    let run = appliance.forwarder.interrupt().balanced(1);
    assert!(run.summary["error"].as_str().unwrap().contains("failing again and again"));
}

/// Holds one thread of a child still, as a debugger does.
struct Held(libc::pid_t);

#[allow(unsafe_code)]
impl Held {
    fn worker_of(forwarder: &Forwarder) -> Self {
        let tasks = fs::read_dir(format!("/proc/{}/task", forwarder.process.child.id())).unwrap();
        let is_worker = |task: &fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.starts_with("worker"))
        };
        let task = tasks.flatten().find(is_worker).unwrap();
        let thread: libc::pid_t = task.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: these requests read and write no memory of this process.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize), 0);
            libc::waitpid(thread, ptr::null_mut(), libc::__WALL);
        }
        Self(thread)
    }
}

#[allow(unsafe_code)]
impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: as above. A thread that has ended cannot be let go, and waits to be reaped.
        unsafe {
            if libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) != 0 {
                libc::waitpid(self.0, ptr::null_mut(), libc::__WALL);
            }
        }
    }
}

#[test]
fn a_worker_that_hangs_is_unhealthy_and_holds_up_neither_metrics_nor_a_signal() {
    let appliance = Appliance::start(None, IDLE);
    let held = Held::worker_of(&appliance.forwarder);
    wait_for("a failed probe", || appliance.http("GET /healthz").0 == 503);
    assert!(appliance.http("GET /readyz").1.starts_with("the worker on core"));
    assert_eq!(appliance.metric("port_present{port=\"port0\"}"), 1);
    appliance.forwarder.process.await_message("has not answered for", 1);
    appliance.forwarder.process.signal(Signal::TERM);
    appliance.forwarder.process.await_message("ringport: the worker on core", 1);
    drop(held);
    let run = appliance.forwarder.wait();
    assert_eq!(run.status.code(), Some(1));
    assert!(run.summary["error"].as_str().unwrap().contains("hangs"), "{}", run.messages);
}

#[test]
fn a_file_that_is_a_stalled_pipe_holds_up_no_probe_signal_or_duration() {
    let appliance = Appliance::start(None, IDLE);
    let (path, text) = (appliance.file(), fs::read(appliance.file()).unwrap());
    fs::remove_file(&path).unwrap();
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    appliance.forwarder.process.signal(Signal::HUP);
    let mut pipe = fs::File::options().write(true).open(&path).unwrap();
    pipe.write_all(&text[..20]).unwrap();
    assert_eq!(appliance.http("GET /readyz").0, 200);
    pipe.write_all(&text[20..]).unwrap();
    drop(pipe);
    appliance.forwarder.process.await_message("reloaded the rules", 1);

    let config = format!("--config {}", path.display());
    alone(&format!("{config} --duration 100ms")).refused(1, &["in time"]);
    let stalled = || fs::File::options().write(true).open(&path).unwrap();
    let (starting, pipe) = (Forwarder::start(None, &format!("{config} --duration 1m")), stalled());
    assert!(starting.interrupt().status.success());
    drop(pipe);
    appliance.forwarder.process.signal(Signal::HUP);
    let _pipe = stalled();
    appliance.forwarder.interrupt().lossless();
}

#[test]
fn silent_clients_lock_out_no_probe_and_no_ctl() {
    let appliance = Appliance::start(None, IDLE);
    let connect = |_| {
        let web = TcpStream::connect(&appliance.address).unwrap();
        (web, UnixStream::connect(appliance.socket()).unwrap())
    };
    let _silent: Vec<_> = (0..50).map(connect).collect();
    assert_eq!(appliance.http("GET /readyz").0, 200);
    appliance.ctl("link");
}

#[test]
fn a_service_manager_that_does_not_read_holds_up_nothing_and_hears_the_last_state() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let (manager, other) = (UnixDatagram::bind(&path).unwrap(), UnixDatagram::unbound().unwrap());
    other.set_nonblocking(true).unwrap();
    while other.send_to(b"OTHER=1", &path).is_ok() {}
    let appliance = Appliance::start_with(None, IDLE, &[("NOTIFY_SOCKET", path.to_str().unwrap())]);
    for _ in 0..30 {
        assert!(appliance.ask(json!("reload"))["done"].is_array());
    }
    appliance.reload(&format!("burst = 1\n{IDLE}"));
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut message = [0; 1024];
    wait_for("the last state", || {
        let len = uninterrupted(|| manager.recv(&mut message)).unwrap();
        message.starts_with(b"READY=1") && message[..len].ends_with(b"restart to apply burst")
    });
}

#[test]
fn the_units_reload_fails_when_the_forwarder_refuses_the_file() {
    let elsewhere = tempfile::tempdir().unwrap();
    let file = format!("control = '{}/socket'\n{IDLE}", elsewhere.path().display());
    let appliance = Appliance::start(None, &file);
    let lines: Vec<_> = UNIT.lines().filter_map(|line| line.strip_prefix("ExecReload=")).collect();
    let script = lines.join(" && ").replace("@BINDIR@/ringport", RINGPORT);
    let reload = || {
        let mut shell = Command::new("sh");
        outcome(shell.args(["-c", &script]).env("RUNTIME_DIRECTORY", appliance.folder.path()))
    };
    assert_eq!(reload(), (0, "reloaded the rules of port0\n".into(), String::new()));
    // The file is sound, but not for the forwarder that runs.
    write_file(&appliance.folder, &format!("queues = 2\n{file}"));
    let (status, _, message) = reload();
    assert!(status == 2 && message.contains("have changed"), "{message}");
}

#[test]
fn a_stop_forwards_all_that_has_reached_a_cards_ring() {
    if !have_verbs() {
        return;
    }
    for mode in ["direct", "verbs"] {
        let model = format!("{SOURCE} --count 600 --fault late-completions=20ms");
        let ports = MODEL_PORTS.replace("mlx5_1", "mlx5_1,tx-ring=16");
        let ports = ports.replace("mlx5_0", &format!("mlx5_0,mode={mode}"));
        let appliance =
            Appliance::start(Some(&model), &format!("burst = 8\nidle = 'sleep'{ports}"));
        wait_for("packets", || appliance.received() > 32);
        assert_eq!(appliance.forwarder.interrupt().lossless().number("1/tx_packets"), 600);
    }
}
