//! Running the command, and the checks that every run must pass.

use std::fs;
use std::process::{Command, ExitStatus};

use ringport_sim::{Report, Sim};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::RINGPORT;
use ringport_testing::lab::Process;
pub use ringport_testing::verbs::have_verbs;

pub const PORTS: &str = "rdma:mlx5_0 rdma:mlx5_1";

/// Both of the model's ports, with the same keys.
pub fn ports(keys: &str) -> String {
    format!("rdma:mlx5_0,{keys} rdma:mlx5_1,{keys}")
}

/// Splits at spaces, except between single quotes.
pub fn words(line: &str) -> Vec<String> {
    let split = |(index, part): (usize, &str)| match index % 2 {
        0 => part.split_whitespace().map(String::from).collect(),
        _ => vec![part.to_owned()],
    };
    line.split('\'').enumerate().flat_map(split).collect()
}

/// A `ringport fwd` that has been started.
pub struct Forwarder {
    pub process: Process,
    report: NamedTempFile,
}

impl Forwarder {
    /// On the model with these options, or without it.
    pub fn start(model: Option<&str>, arguments: &str) -> Self {
        Self::start_with(model, arguments, &[])
    }

    pub fn start_with(model: Option<&str>, arguments: &str, variables: &[(&str, &str)]) -> Self {
        let report = NamedTempFile::new().unwrap();
        let mut command = model.map_or(Command::new(RINGPORT), |options| {
            let sim = Sim::new().options(words(options));
            sim.options(["--report", report.path().to_str().unwrap()]).command(RINGPORT)
        });
        command.args((!arguments.starts_with("route ")).then_some("fwd"));
        command.args(words(arguments)).envs(variables.iter().copied());
        command.args((!arguments.contains("--check")).then_some("--json"));
        for (flag, value) in [("--duration", "100s"), ("--huge-pages", "off")] {
            if !arguments.contains(flag) && !arguments.contains("--config") {
                command.args([flag, value]);
            }
        }
        Self { process: Process::spawn(&mut command), report }
    }

    pub fn interrupt(self) -> Ended {
        self.process.signal(Signal::INT);
        self.wait()
    }

    pub fn wait(mut self) -> Ended {
        // `--duration` bounds it.
        self.process.child.wait().unwrap();
        let (status, stdout, messages) = self.process.wait();
        let last = stdout.lines().last();
        let summary = last.map_or(Value::Null, |line| serde_json::from_str(line).unwrap());
        let report = fs::read_to_string(self.report.path()).unwrap();
        Ended { status, messages, summary, model: serde_json::from_str(&report).ok() }
    }
}

pub fn on_model(options: &str, arguments: &str) -> Ended {
    Forwarder::start(Some(options), arguments).wait()
}

pub fn alone(arguments: &str) -> Ended {
    Forwarder::start(None, arguments).wait()
}

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub messages: String,
    pub summary: Value,
    pub model: Option<Report>,
}

impl Ended {
    /// The number at a JSON pointer under `ports`, such as `0/rx_packets`.
    #[track_caller]
    pub fn number(&self, path: &str) -> u64 {
        let value = self.summary["ports"].pointer(&format!("/{path}")).and_then(Value::as_u64);
        value.unwrap_or_else(|| panic!("no number at {path}: {self:#?}"))
    }

    /// A port's drops for the reasons that start with `prefix`.
    pub fn drops(&self, port: usize, prefix: &str) -> u64 {
        let drops = self.summary["ports"][port]["drops"].as_object().unwrap().iter();
        drops
            .filter(|(reason, _)| reason.starts_with(prefix))
            .map(|(_, n)| n.as_u64().unwrap())
            .sum()
    }

    pub fn model(&self) -> &Report {
        self.model.as_ref().unwrap()
    }

    /// Every buffer came home, and every packet that any port received or that was `mirrored` is
    /// accounted for.
    #[track_caller]
    pub fn balanced_in_all(self, mirrored: u64) -> Self {
        assert_eq!(self.status.code(), Some(0), "{}", self.messages);
        assert_eq!(self.summary["pool"]["free"], self.summary["pool"]["buffers"]);
        let (mut came, mut went) = (mirrored, 0);
        for (port, report) in self.summary["ports"].as_array().unwrap().iter().enumerate() {
            let kernel = report["kernel"].as_object().unwrap().values();
            came += self.number(&format!("{port}/rx_packets"));
            went += self.number(&format!("{port}/tx_packets"))
                + kernel.map(|it| it.as_u64().unwrap()).sum::<u64>();
            went +=
                ["tx_", "fwd_", "route_"].map(|kind| self.drops(port, kind)).iter().sum::<u64>();
        }
        assert_eq!(came, went, "{}", self.messages);
        assert!(self.model.iter().all(|it| it.violations.is_empty() && it.wrong_frames() == 0));
        self
    }

    /// Every buffer came home, every packet received is accounted for, and the model agrees.
    #[track_caller]
    pub fn balanced(self, status: i32) -> Self {
        assert_eq!(self.status.code(), Some(status), "{}", self.messages);
        assert_eq!(self.summary["version"], 1);
        assert_eq!(
            self.summary["pool"]["free"], self.summary["pool"]["buffers"],
            "{}",
            self.messages
        );
        assert_eq!(self.summary["pool"]["freed_twice"], 0);
        let count = self.summary["ports"].as_array().unwrap().len();
        for from in 0..count {
            let to = if count == 1 { from } else { from ^ 1 };
            let dropped = self.drops(to, "tx_") + self.drops(to, "fwd_");
            let sent = self.number(&format!("{to}/tx_packets"));
            assert_eq!(
                self.number(&format!("{from}/rx_packets")),
                sent + dropped,
                "{}",
                self.messages
            );
        }
        if let Some(model) = &self.model {
            assert!(model.violations.is_empty() && model.wrong_frames() == 0, "{}", self.messages);
        }
        self
    }

    /// As `balanced`, for a run whose device may have been out or flapping just as it ended.
    #[track_caller]
    pub fn balanced_despite_outages(self) -> Self {
        let error = self.summary["error"].as_str();
        let status = error.is_some_and(|error| error.contains("the run ended with"));
        self.balanced(status.into())
    }

    /// As `balanced`, and nothing that was received was lost. Ports must be in the model's order.
    #[track_caller]
    pub fn lossless(self) -> Self {
        let this = self.balanced(0);
        for port in 0..this.summary["ports"].as_array().unwrap().len() {
            assert_eq!(this.drops(port, "tx_") + this.drops(port, "fwd_"), 0, "{}", this.messages);
            let Some(seen) = this.model.as_ref().map(|model| model.ports[port]) else { continue };
            let ours =
                ["tx_packets", "tx_bytes"].map(|name| this.number(&format!("{port}/{name}")));
            assert_eq!(ours, [seen.sent, seen.sent_bytes], "{}", this.messages);
            let received = this.number(&format!("{port}/rx_packets"));
            assert_eq!(
                received + this.drops(port, "rx_closed"),
                seen.delivered,
                "{}",
                this.messages
            );
        }
        this
    }

    /// It ended before forwarding with one line that has all of `expected`, and left nothing behind.
    #[track_caller]
    pub fn refused(self, status: i32, expected: &[&str]) {
        assert_eq!(self.status.code(), Some(status), "{}", self.messages);
        let ours = |line: &&str| !line.starts_with("ringport-sim:");
        let lines: Vec<&str> = self.messages.lines().filter(ours).collect();
        // The argument parser adds a pointer to --help.
        assert!(lines.len() == 1 || lines[0].starts_with("error:"), "{}", self.messages);
        assert!(
            expected.iter().all(|words| lines[0].contains(words)),
            "{expected:?}: {}",
            lines[0]
        );
        assert_eq!(self.summary, Value::Null);
        assert!(self.model.iter().all(|model| model.violations.is_empty()), "{}", self.messages);
    }
}
