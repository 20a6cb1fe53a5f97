//! Setting up a run of the model.

use crate::launcher::{self, launcher};
use crate::{Compression, Model, Nic, Report, Rule};
use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

/// Tells the child which of its test's calls to `run` is the one to carry out.
const RUN_VARIABLE: &str = "RINGPORT_SIM_RUN";
/// The child prints this when the body has returned, so that a test that never ran cannot pass.
const FINISHED: &str = "ringport-sim: the test's body finished";

thread_local! {
    static RUNS: Cell<u64> = const { Cell::new(0) };
}

/// The settings of a run: the launcher's options, and what a test expects of it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sim {
    options: Vec<String>,
    environment: Vec<(String, String)>,
    expected: Vec<Rule>,
    timeout: Duration,
}

/// What a program did on the model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// The launcher's exit status.
    pub status: ExitStatus,
    /// The program's standard output.
    pub stdout: String,
    /// Its standard error, and the launcher's.
    pub stderr: String,
    /// What the model saw.
    pub report: Report,
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl Sim {
    /// A strict ConnectX-5 with an MTU of 1500, which compresses at random with seed 1.
    pub fn new() -> Self {
        Self {
            options: Vec::new(),
            environment: Vec::new(),
            expected: Vec::new(),
            timeout: Duration::from_secs(600),
        }
    }

    /// Sets the card.
    pub fn nic(self, nic: Nic) -> Self {
        self.options(["--nic", &nic.to_string()])
    }

    /// Sets the wire, as `--wire` names it.
    pub fn wire(self, wire: &str) -> Self {
        self.options(["--wire", wire])
    }

    /// Sets both netdevs' MTU.
    pub fn mtu(self, mtu: usize) -> Self {
        self.options(["--mtu", &mtu.to_string()])
    }

    /// Sets how completions are compressed.
    pub fn compression(self, compression: Compression) -> Self {
        self.options(["--compression", &compression.to_string()])
    }

    /// Sets the seed of every random choice.
    pub fn seed(self, seed: u64) -> Self {
        self.options(["--seed", &seed.to_string()])
    }

    /// Adds a fault, as `--fault` describes it.
    pub fn fault(self, fault: &str) -> Self {
        self.options(["--fault", fault])
    }

    /// Adds any of the launcher's options.
    pub fn options(mut self, options: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable in the child.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Makes [`run`](Self::run) demand a violation of `rule`, and accept any number of them.
    pub fn expect_violation(mut self, rule: Rule) -> Self {
        self.expected.push(rule);
        self
    }

    /// Sets when a run is killed and the test fails. The default is 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// A command that runs `program` on the model. Arguments added to it go to `program`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(launcher());
        command.args(&self.options).arg("--").arg(program);
        command.env(launcher::VARIABLE, launcher()).envs(self.environment.iter().cloned());
        command
    }

    /// Runs `program` on the model to its end, by default on the cable.
    ///
    /// # Panics
    /// If it outlasts the timeout.
    #[track_caller]
    pub fn output(
        &self,
        program: impl AsRef<OsStr>,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Output {
        let [stdout, stderr, report] = [(); 3].map(|()| Scratch::new());
        let mut command =
            self.clone().options(["--report", &report.0.to_string_lossy()]).command(program);
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(stdout.create())
            .stderr(stderr.create());
        let mut child = command.spawn().expect("the launcher starts");
        let started = Instant::now();
        let status = loop {
            if let Some(status) = child.try_wait().expect("the launcher can be waited for") {
                break status;
            } else if started.elapsed() > self.timeout {
                stop(&mut child);
                panic!(
                    "{command:?} did not end within {:?}\n{}{}",
                    self.timeout,
                    stdout.read(),
                    stderr.read()
                );
            }
            thread::sleep(
                (started.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
        };
        // There is no report if the launcher refused its options.
        Output {
            status,
            stdout: stdout.read(),
            stderr: stderr.read(),
            report: serde_json::from_str(&report.read()).unwrap_or_default(),
        }
    }

    /// Runs `body` in a child process on the model, by default on the manual wire.
    ///
    /// The child runs the calling test from its start. It skips the test's earlier calls to `run`,
    /// and exits when this one's `body` returns. So a test may call `run` many times, provided it
    /// does so from its own thread and in the same order each time. What `body` changes stays in
    /// the child.
    ///
    /// # Panics
    /// If `body` panics, if the model saw a violation or a leak that was not expected, or did not
    /// see one that was, or if the sink found a wrong frame.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce(&Model)) {
        let number = RUNS.replace(RUNS.get() + 1).to_string();
        match env::var(RUN_VARIABLE) {
            Ok(chosen) if chosen == number => {
                body(&Model::connect());
                let _ = writeln!(std::io::stdout(), "{FINISHED}");
                process::exit(0);
            }
            Ok(_) => {}
            Err(_) => self.run_child(&number),
        }
    }

    #[track_caller]
    fn run_child(&self, number: &str) {
        let thread = thread::current();
        let test = thread
            .name()
            .filter(|name| *name != "main")
            .expect("Sim::run is called from the thread of a #[test]");
        let mut sim = self.clone().env(RUN_VARIABLE, number);
        sim.options.splice(..0, ["--quiet", "--wire", "manual"].map(String::from));
        let program = env::current_exe().expect("the test's own path");
        let Output { status, stdout, stderr, report } =
            sim.output(program, [test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        print!(
            "{}",
            stdout.replace("\nrunning 1 test\n", "").replace(&format!("{FINISHED}\n"), "")
        );
        eprint!("{stderr}");

        let run = format!("run {number} of {test} {:?}", self.options);
        let finished = stdout.contains(FINISHED);
        // A panic leaves objects behind, and that leak would hide the reason.
        let mut unexpected =
            report.violations.iter().filter(|found| !self.expected.contains(&found.rule));
        if let Some(violation) = unexpected.find(|found| finished || found.rule != Rule::Leak) {
            panic!("{run}: {violation}");
        }
        assert!(finished, "{run} failed in the child, with {status}");
        for rule in &self.expected {
            assert!(
                report.violations.iter().any(|found| found.rule == *rule),
                "{run}: there was no violation of `{rule}`"
            );
        }
        assert!(
            report.wrong_frames() == 0,
            "{run}: the sink found {} wrong frames",
            report.wrong_frames()
        );
        assert!(
            status.success() || (status.code() == Some(3) && !self.expected.is_empty()),
            "{run} ended with {status}"
        );
    }
}

/// Asks the launcher to end the command, so that it can clean up, and kills it if that fails.
fn stop(launcher: &mut process::Child) {
    #[allow(unsafe_code)]
    // SAFETY: sending a signal touches no memory, and the child is not yet reaped.
    unsafe {
        libc::kill(launcher.id() as _, libc::SIGTERM)
    };
    let asked = Instant::now();
    while matches!(launcher.try_wait(), Ok(None)) && asked.elapsed() < Duration::from_secs(5) {
        thread::sleep(Duration::from_millis(10));
    }
    let _ = launcher.kill().and_then(|()| launcher.wait());
}

/// A temporary file's path. The file is removed when this is dropped.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(env::temp_dir().join(format!(
            "ringport-test-{}-{}",
            process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        )))
    }

    fn create(&self) -> File {
        File::create(&self.0).expect("a file in the temporary folder")
    }

    fn read(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.0).unwrap_or_default()).into_owned()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
