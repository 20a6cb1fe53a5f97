//! `ringport route` between real hosts, on every kind of port that has an interface.

mod bgp;
mod exceptions;
mod kernel;

use std::net::UdpSocket;
use std::process::Command;
use std::time::Duration;

use ringport_testing::lab::Lab;
use ringport_testing::netns::{Namespace, uninterrupted, wait_for};
use serde_json::Value;
use tempfile::TempDir;

use crate::RINGPORT;
use crate::run::{Ended, Forwarder, have_verbs, words};

/// A `ringport route` with a control socket.
struct Router {
    forwarder: Forwarder,
    folder: TempDir,
}

impl Router {
    fn start(namespace: &Namespace, model: Option<&str>, arguments: &str) -> Self {
        Self::with_flags(namespace, model, &format!("{arguments} --idle sleep"))
    }

    fn with_flags(namespace: &Namespace, model: Option<&str>, arguments: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let line =
            format!("route {arguments} --interval 0 --duration 10m --control {}", socket.display());
        let forwarder = namespace.enter(|| Forwarder::start(model, &line));
        forwarder.process.await_message("control socket", 1);
        Self { forwarder, folder }
    }

    /// With its lab. `kind` is `rdma`, `xdp` or `packet`, and may have keys after it.
    fn in_lab(kind: &str, flags: &str) -> Option<(Lab, Self)> {
        let (kind, keys) = kind.split_at(kind.find(',').unwrap_or(kind.len()));
        if kind != "rdma" {
            let lab = Lab::routed()?;
            let router =
                Self::start(&lab.middle, None, &format!("{kind}:f0{keys} {kind}:f1{keys} {flags}"));
            return Some((lab, router));
        }
        let lab = Lab::unplugged_router().filter(|_| have_verbs())?;
        let ports = format!("rdma:sim0{keys} rdma:sim1{keys} {flags}");
        let router = Self::start(&lab.middle, Some("--wire tap:left,right --kernel"), &ports);
        lab.route_between_taps();
        Some((lab, router))
    }

    fn ctl(&self, line: &str) -> String {
        let mut ctl = Command::new(RINGPORT);
        ctl.arg("ctl").args(words(line)).arg("--control").arg(self.folder.path().join("socket"));
        ringport_testing::built::succeed(&mut ctl)
    }

    /// The number at a JSON pointer, or 0.
    fn count(&self, path: &str) -> u64 {
        let status: Value = serde_json::from_str(&self.ctl("counters --json")).unwrap();
        status.pointer(path).and_then(Value::as_u64).unwrap_or(0)
    }

    #[track_caller]
    fn await_way(&self, address: &str, words: &str) {
        wait_for(words, || self.ctl(&format!("route {address}")).contains(words));
    }

    fn stop(self) -> Ended {
        self.forwarder.interrupt().balanced_in_all(0)
    }
}

/// The packets that the kernel itself has forwarded.
fn forwarded_by_kernel(namespace: &Namespace) -> u64 {
    let read = |name| {
        namespace
            .enter(|| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap())
    };
    let (ipv4, ipv6) = (read("snmp"), read("snmp6"));
    let ipv4 = ipv4.lines().nth(1).unwrap().split(' ').nth(6);
    let ipv6 = ipv6.split_whitespace().skip_while(|&it| it != "Ip6OutForwDatagrams").nth(1);
    [ipv4, ipv6].map(|count| count.unwrap().parse::<u64>().unwrap()).iter().sum()
}

/// UDP flows from the first host to the second. A datagram is sent on each only when the last have
/// arrived, so that a busy machine loses none.
struct Flows {
    senders: Vec<UdpSocket>,
    receiver: UdpSocket,
    round: u32,
}

impl Flows {
    fn new(hosts: &[Namespace; 2], address: &str, count: usize) -> Self {
        let receiver = hosts[1].enter(|| UdpSocket::bind("[::]:0").unwrap());
        let to = (address, receiver.local_addr().unwrap().port());
        let sender = |_| {
            let socket = UdpSocket::bind("[::]:0").unwrap();
            socket.connect(to).map(|()| socket).unwrap()
        };
        Self { senders: hosts[0].enter(|| (0..count).map(sender).collect()), receiver, round: 0 }
    }

    /// Sends a datagram on each flow, and returns how many did not arrive in time. None may come twice.
    fn lost_within(&mut self, patience: Duration) -> usize {
        self.round += 1;
        self.receiver.set_read_timeout(Some(patience)).unwrap();
        for (flow, sender) in (0u32..).zip(&self.senders) {
            sender.send([self.round, flow].map(u32::to_ne_bytes).as_flattened()).unwrap();
        }
        let (mut waiting, mut datagram) = (Vec::from_iter(0..self.senders.len() as u32), [0; 8]);
        while !waiting.is_empty() && uninterrupted(|| self.receiver.recv(&mut datagram)).is_ok() {
            let [round, flow] = [0, 1].map(|at| u32::from_ne_bytes(datagram.as_chunks().0[at]));
            assert!(
                round == self.round && waiting.contains(&flow),
                "a datagram came twice, or late"
            );
            waiting.retain(|&other| other != flow);
        }
        waiting.len()
    }

    #[track_caller]
    fn cross(&mut self) {
        assert_eq!(self.lost_within(Duration::from_secs(20)), 0);
    }
}
