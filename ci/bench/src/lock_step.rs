//! Counts what a forwarder's worker thread does for each packet, under callgrind on the model.

use std::fs;
use std::path::{Path, PathBuf};

use ringport_sim::{Sim, Window};

use crate::bench::{Bench, Result};
use crate::profile::{self, Profile};

/// Long enough for a window to end by itself on a loaded machine.
const BOUND: &str = "300s";
const TESTPMD: &str = "--no-huge -m 512 --no-shconf --no-telemetry --iova-mode=va \
    -a 0000:f1:00.0,dv_flow_en=0{keys} -a 0000:f1:00.1,dv_flow_en=0{keys} -- \
    --total-num-mbufs=16384 --mbcache=512 --rxd=1024 --txd=1024 --stats-period=300 \
    --no-flush-rx";

/// One way to run a forwarder from `mlx5_0` to `mlx5_1`. Options and flags are split at spaces.
#[derive(Clone, Copy, Default)]
pub struct Case {
    pub name: &'static str,
    pub burst: u64,
    /// Options of `ringport-sim`.
    pub model: &'static str,
    /// Keys for both ports, each after a comma.
    pub keys: &'static str,
    /// Flags of the forwarder.
    pub flags: &'static str,
}

impl Case {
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

    /// Prints the profile if it was asked for, and checks what holds for every packet path.
    pub fn review(&self, bench: &mut Bench, label: &str) {
        if bench.profile {
            println!("\n{label}: {}", self.file.display());
            for (name, instructions) in &self.profile.functions {
                if self.per_packet(*instructions) >= 0.01 {
                    println!("{:9.2}  {name}", self.per_packet(*instructions));
                }
            }
        }
        let Profile { allocations, system_calls, .. } = self.profile;
        bench.expect(allocations + system_calls == 0, || {
            format!("{label}: {allocations} allocations and {system_calls} system calls")
        });
    }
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
    let packets = (case.burst * 2048).min(65_536);
    let output = Sim::new()
        .options(["--lock-step", &case.burst.to_string(), "--packets", &packets.to_string()])
        .options(["--callgrind", &file.to_string_lossy()])
        .options(case.model.split_whitespace())
        // Its scalar receive wraps the consumer index at 16 bits, which stops a strict card.
        .options((name == "testpmd").then_some("--lenient"))
        .env("VALGRIND_OPTS", profile::OPTIONS)
        .output(program, words);
    let failed = |why: &str| format!("{label}: {why}\n{}{}", output.stdout, output.stderr);
    let window = output.report.window.filter(|_| output.status.success());
    let window = window.ok_or_else(|| failed("the run failed"))?;
    let profile = Profile::read(&fs::read_to_string(&file)?, |path| fs::read(path).ok())
        .filter(|p| p.instructions() > 0);
    let profile = profile.ok_or_else(|| failed("the profile cannot be read"))?;
    let count = Count { window, profile, file };
    let bytes = count.per_packet(window.descriptor_bytes);
    eprintln!("{label}: {:.1} instructions, {bytes:.1} descriptor bytes", count.instructions());
    Ok(count)
}

pub fn ringport(bench: &Bench, case: &Case) -> Result<Count> {
    let Case { burst, keys, flags, .. } = case;
    let [from, to] = [0, 1].map(|port| format!("rdma:mlx5_{port}{keys}"));
    let flags = format!("--burst {burst} --huge-pages off --interval 0 --duration {BOUND} {flags}");
    let words: Vec<&str> =
        ["fwd", &from, &to].into_iter().chain(flags.split_whitespace()).collect();
    count(bench, case, "ringport", &bench.ringport, &words)
}

pub fn testpmd(bench: &Bench, case: &Case) -> Result<Count> {
    let status = fs::read_to_string("/proc/self/status")?;
    let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let cores = cores.ok_or("the kernel lists no cores")?.trim();
    let options = TESTPMD.replace("{keys}", case.keys);
    let words =
        format!("--lcores 0@({cores}),1@({cores}) {options} --burst={} {}", case.burst, case.flags);
    let words: Vec<&str> = words.split_whitespace().collect();
    count(bench, case, "testpmd", Path::new("dpdk-testpmd"), &words)
}
