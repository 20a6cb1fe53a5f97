//! Measures what a forwarder's worker thread does for each packet, on the model in lock-step.

use std::fs;
use std::path::{Path, PathBuf};

use ringport_sim::{Sim, Window};
use ringport_testing::frameworks::{eal, on_dpdk_plugin};

use crate::bench::{Bench, Result, median};
use crate::profile::{self, Profile};

const ROUNDS: usize = 5;
/// The bound is long enough for a window to end by itself on a loaded machine.
pub const RINGPORT: &str = "--huge-pages off --interval 0 --duration 300s";
const TESTPMD: &str = "--total-num-mbufs=16384 --mbcache=512 --rxd=1024 --txd=1024 \
    --stats-period=300 --no-flush-rx";
/// The programs that a strict card would fail. DPDK's scalar receive wraps the consumer index at 16
/// bits, and VPP closes no device when it is interrupted.
const LENIENT: [&str; 5] = ["testpmd", "dpdk", "l3fwd", "vpp", "vpp-rdma"];

/// One way to run a forwarder from `mlx5_0` to `mlx5_1`. Options and flags are split at spaces.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub name: &'a str,
    pub burst: u64,
    /// Options of `ringport-sim`.
    pub model: &'a str,
    /// Keys for both ports, each after a comma.
    pub keys: &'a str,
    /// Flags of the forwarder.
    pub flags: &'a str,
    /// Whether a count takes in atomics and the cache lines touched, which is slower.
    pub cold: bool,
    /// Whether the doorbell is write-combined. On x86-64 both forwarders choose an uncached one.
    pub write_combined: bool,
}

impl Case<'_> {
    pub const PLAIN: Self = Self {
        name: "plain",
        burst: 256,
        model: "",
        keys: "",
        flags: "",
        cold: false,
        write_combined: false,
    };

    pub fn label(&self) -> String {
        format!("{}, burst {}", self.name, self.burst)
    }
}

pub struct Count {
    pub window: Window,
    pub profile: Profile,
    file: PathBuf,
}

impl Count {
    pub fn per_packet(&self, total: u64) -> f64 {
        total as f64 / self.window.packets as f64
    }

    pub fn instructions(&self) -> f64 {
        self.per_packet(self.profile.instructions())
    }

    /// The distinct data cache lines that a burst touches, for each of its packets.
    pub fn lines(&self) -> f64 {
        self.per_packet(self.profile.data_misses)
    }

    /// Prints the profile if it was asked for.
    pub fn print_profile(&self, bench: &Bench, label: &str) {
        if bench.profile {
            println!("\n{label}: {}", self.file.display());
            for (name, instructions) in &self.profile.functions {
                if self.per_packet(*instructions) >= 0.01 {
                    println!("{:9.2}  {name}", self.per_packet(*instructions));
                }
            }
        }
    }

    /// Does that, and checks what holds for every packet path.
    pub fn review(&self, bench: &mut Bench, label: &str) {
        self.print_profile(bench, label);
        let Profile { allocations, system_calls, .. } = self.profile;
        bench.expect(allocations + system_calls == 0, || {
            format!("{label}: {allocations} allocations and {system_calls} system calls")
        });
    }
}

fn model(case: &Case, name: &str, packets: u64) -> Sim {
    Sim::new()
        .options(["--lock-step", &case.burst.to_string(), "--packets", &packets.to_string()])
        .options(case.model.split_whitespace())
        .env("MLX5_SHUT_UP_BF", if case.write_combined { "0" } else { "1" })
        .options(LENIENT.contains(&name).then_some("--lenient"))
}

fn window(sim: &Sim, label: &str, program: &Path, words: &[&str]) -> Result<Window> {
    let output = sim.output(program, words);
    let window = output.report.window.filter(|_| output.status.success());
    Ok(window.ok_or_else(|| format!("{label} failed\n{}{}", output.stdout, output.stderr))?)
}

/// Runs any program that forwards. `name` tells its profile from others of the same case.
pub fn count(
    bench: &Bench,
    case: &Case,
    name: &str,
    program: &Path,
    words: &[&str],
) -> Result<Count> {
    let label = format!("{name} {}", case.label());
    let parts: Vec<&str> =
        label.split(|c: char| !c.is_alphanumeric()).filter(|p| !p.is_empty()).collect();
    let file = bench.folder.join(parts.join("-") + ".callgrind");
    // Every doorbell is a signal under valgrind, so small bursts get a shorter window.
    let packets = (case.burst * 2048).min(65_536) / if case.cold { 4 } else { 1 };
    let mut sim =
        model(case, name, packets).env("LD_LIBRARY_PATH", &bench.plugins.to_string_lossy());
    let mut options = profile::OPTIONS.to_owned();
    if case.cold {
        sim = sim.options(["--evict", &profile::CACHE_BYTES.to_string()]);
        options = format!("{options} {}", profile::CACHE_OPTIONS);
    }
    let sim = sim.options(["--callgrind", &file.to_string_lossy()]).env("VALGRIND_OPTS", &options);
    let window = window(&sim, &label, program, words)?;
    let profile = Profile::read(&fs::read_to_string(&file)?, |path| fs::read(path).ok())
        .filter(|p| p.instructions() > 0);
    let profile = profile.ok_or_else(|| format!("{label}: the profile cannot be read"))?;
    let count = Count { window, profile, file };
    let bytes = count.per_packet(window.descriptor_bytes);
    eprintln!("{label}: {:.1} instructions, {bytes:.1} descriptor bytes", count.instructions());
    Ok(count)
}

/// DPDK's options for the model's ports on its own driver, each with these keys.
pub fn on_mlx5(keys: &str) -> String {
    format!("-a 0000:f1:00.0,dv_flow_en=0{keys} -a 0000:f1:00.1,dv_flow_en=0{keys}")
}

#[derive(Clone, Copy)]
enum Forwarder {
    Ringport,
    Testpmd,
    TestpmdOnPlugin,
}

impl Forwarder {
    fn name(self) -> &'static str {
        match self {
            Self::Ringport => "ringport",
            Self::Testpmd => "testpmd",
            Self::TestpmdOnPlugin => "plugin",
        }
    }

    /// Hands `run` the program and its arguments for a case.
    fn with_command<T>(
        self,
        bench: &Bench,
        &Case { burst, keys, flags, write_combined, .. }: &Case,
        run: impl FnOnce(&Path, &[&str]) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Ringport => {
                let [from, to] = [0, 1].map(|port| format!("rdma:mlx5_{port}{keys}"));
                let flags = format!("--burst {burst} {RINGPORT} {flags}");
                let words = ["fwd", &from, &to].into_iter().chain(flags.split_whitespace());
                run(&bench.ringport, &words.collect::<Vec<_>>())
            }
            Self::Testpmd | Self::TestpmdOnPlugin => {
                let flags = flags.replace("{folder}", &bench.folder.to_string_lossy());
                // Its vector path receives nothing in bursts of under four.
                let scalar = if burst < 4 { ",rx_vec_en=0" } else { "" };
                let doorbell = if write_combined { ",sq_db_nc=0" } else { "" };
                let ports = match self {
                    Self::Testpmd => on_mlx5(&format!("{keys}{scalar}{doorbell}")),
                    _ => on_dpdk_plugin([0, 1].map(|port| format!("rdma:mlx5_{port}{keys}"))),
                };
                let words = format!("{} {ports} -- {TESTPMD} --burst={burst} {flags}", eal(512));
                run(Path::new("dpdk-testpmd"), &words.split_whitespace().collect::<Vec<_>>())
            }
        }
    }

    fn count(self, bench: &Bench, case: &Case) -> Result<Count> {
        self.with_command(bench, case, |path, words| count(bench, case, self.name(), path, words))
    }

    fn cycles(self, bench: &Bench, case: &Case) -> Result<f64> {
        let sim =
            model(case, self.name(), (case.burst * 16_384).min(1 << 19)).options(["--cycles"]);
        let label = format!("{} {}", self.name(), case.label());
        let window =
            self.with_command(bench, case, |path, words| window(&sim, &label, path, words))?;
        Ok(window.cycles.ok_or("the model gave no cycles")? as f64 / window.packets as f64)
    }
}

pub fn ringport(bench: &Bench, case: &Case) -> Result<Count> {
    Forwarder::Ringport.count(bench, case)
}

pub fn testpmd(bench: &Bench, case: &Case) -> Result<Count> {
    Forwarder::Testpmd.count(bench, case)
}

pub fn testpmd_on_plugin(bench: &Bench, case: &Case) -> Result<Count> {
    Forwarder::TestpmdOnPlugin.count(bench, case)
}

/// The cycles a packet of Ringport and of testpmd, run natively by turns, and their ratio: each the
/// median of the rounds. Only the ratio means anything outside this run.
pub fn cycles(bench: &Bench, ours: &Case, theirs: &Case) -> Result<[f64; 3]> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let ours = Forwarder::Ringport.cycles(bench, ours)?;
        let theirs = Forwarder::Testpmd.cycles(bench, theirs)?;
        rounds.push([ours, theirs, ours / theirs]);
    }
    Ok([0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]))))
}
