//! Network namespaces with no name and no route out. Each ends with the last of its users.

pub mod wire;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{panic, thread};

use ringport_sim::{require, require_program};

/// How long anything may take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Whether all these programs are installed; if not, the test is skipped.
pub fn have(programs: &[&str]) -> bool {
    programs.iter().all(|program| require_program(program))
}

fn on_a_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}

/// Otherwise the kernel greets each new link with frames of its own.
fn silence_ipv6() {
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
}

pub struct Namespace(File);

impl Namespace {
    /// `None` skips the test.
    pub fn new() -> Option<Self> {
        if !have(&["ip", "ethtool"]) {
            return None;
        }
        on_a_thread(|| {
            // SAFETY: the call takes no pointers, and moves only this thread.
            let is_made = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
            if !require(is_made, "root, to make a network namespace") {
                return None;
            }
            silence_ipv6();
            Some(Self(File::open("/proc/thread-self/ns/net").unwrap()))
        })
    }

    /// The one that a child process has made for itself.
    pub fn of(process: u32) -> Self {
        let path = format!("/proc/{process}/ns/net");
        let ours = fs::read_link("/proc/thread-self/ns/net").unwrap();
        assert_ne!(fs::read_link(&path).unwrap(), ours, "the process has no namespace of its own");
        let namespace = Self(File::open(path).unwrap());
        namespace.enter(silence_ipv6);
        namespace
    }

    /// Runs `body` inside. The sockets and processes that it makes stay there.
    pub fn enter<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        on_a_thread(|| {
            // SAFETY: the call takes no pointers, and moves only this thread.
            assert_eq!(unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            body()
        })
    }

    pub fn run(&self, line: &str) -> String {
        self.enter(|| run(line))
    }

    /// What `ip link set ... netns` takes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// Runs `body` in a namespace of its own, or skips it.
pub fn isolated(body: impl FnOnce() + Send) {
    if let Some(namespace) = Namespace::new() {
        namespace.enter(body);
    }
}

/// Runs a command that must succeed, and returns what it printed.
pub fn run(line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "`{line}` failed: {out}{err}");
    out.into()
}

/// Repeats `step` until it returns true.
#[track_caller]
pub fn wait_for(what: &str, mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        if start.elapsed() > Duration::from_millis(1) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Reads from a socket that has a timeout, which even the end of another test's child can interrupt.
pub fn uninterrupted<T>(mut read: impl FnMut() -> std::io::Result<T>) -> std::io::Result<T> {
    loop {
        match read() {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// Waits until an interface passes frames, which is a little after it has a carrier.
pub fn wait_until_up(name: &str) {
    wait_for("the link", || run(&format!("ip link show dev {name}")).contains("state UP"));
}

/// Joins two new interfaces, and brings them up.
pub fn veth(one: &str, other: &str, queues: usize, mtu: usize) {
    let settings = format!("numrxqueues {queues} numtxqueues {queues} mtu {mtu}");
    run(&format!("ip link add name {one} {settings} type veth peer name {other} {settings}"));
    for name in [one, other] {
        run(&format!("ip link set dev {name} up"));
    }
    [one, other].into_iter().for_each(wait_until_up);
}

/// Waits until the interface has no XDP program and no promiscuous or all-multicast count. It can
/// take a moment: another test's child process holds every descriptor until it has started.
#[track_caller]
pub fn check_untouched(name: &str) {
    wait_for("the interface to be let go", || {
        let state = run(&format!("ip -details link show dev {name}"));
        let counted = |word: &str| state.contains(word) && !state.contains(&format!("{word}0 "));
        !state.contains("prog/xdp") && !counted("promiscuity ") && !counted("allmulti ")
    });
}
