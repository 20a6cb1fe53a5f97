//! Whether two workers write to the same cache line, from valgrind's trace of every access.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use ringport_sim::Sim;
use rustix::process::{Pid, Signal, kill_process};

use crate::bench::{Bench, Result, in_parallel, print_table, two_cores};

const LINE: u64 = 64;
/// Valgrind loads the program below this address, and libraries, the model among them, above.
const LIBRARIES: u64 = 0x400_0000;
/// A thread that has written this many lines in its last slice is moving packets.
const BUSY: usize = 300;
/// Busy time slices of each worker, before the window and in it. Each is about a lap of its rings.
const WARM_UP: u32 = 3;
const WINDOW: u32 = 4;
const TRACER: &str = "--tool=lackey --basic-counts=no --trace-mem=yes --trace-sched=yes \
    --fair-sched=yes --log-fd=1";
/// Traced, the model is slow enough to be taken for a stalled card.
const KEYS: &str = "rx-ring=256,tx-ring=256,tx-timeout-ms=600000";
const FORWARD: &str = "--queues 2 --huge-pages off --interval 0 --duration 600s";

/// A name, port keys, flags, and whether the workers are meant to share a line.
const ROWS: [(&str, &str, &str, bool); 3] = [
    ("direct", "", "", false),
    ("verbs", ",mode=verbs", "", false),
    // The control: this shows that the trace would find one.
    ("direct with --count, whose total is shared", "", "--count 1G", true),
];

#[derive(Default)]
struct Thread {
    busy_slices: u32,
    read: HashSet<u64>,
    written: HashSet<u64>,
}

/// One thread's turn on valgrind's only processor.
#[derive(Default)]
struct Slice {
    thread: u32,
    own_instructions: u64,
    library_instructions: u64,
    read: HashSet<u64>,
    written: HashSet<u64>,
}

#[derive(Default)]
struct Trace {
    process: Option<Pid>,
    slice: Slice,
    workers: BTreeMap<u32, Thread>,
}

impl Trace {
    fn take(&mut self, line: &str) -> Option<()> {
        if let Some((front, rest)) = line.split_once("SCHED[") {
            let (thread, why) = rest.split_once("]:  acquired lock")?;
            let thread = thread.parse().ok()?;
            self.process = Pid::from_raw(front.trim().trim_matches('-').parse().ok()?);
            self.switch_to(thread);
            if why.contains("starting new thread") {
                // The number may have been that of a thread that has ended.
                self.workers.remove(&thread);
            }
            return Some(());
        }
        let (kind, access) = line.split_at_checked(3)?;
        let (address, size) = access.trim_end().split_once(',')?;
        let address = u64::from_str_radix(address, 16).ok()?;
        let lines = address / LINE..=(address + size.parse::<u64>().ok()?.max(1) - 1) / LINE;
        match kind {
            "I  " if address < LIBRARIES => self.slice.own_instructions += 1,
            "I  " => self.slice.library_instructions += 1,
            " L " => self.slice.read.extend(lines),
            " S " | " M " => self.slice.written.extend(lines),
            _ => {}
        }
        Some(())
    }

    fn switch_to(&mut self, thread: u32) {
        let slice = std::mem::replace(&mut self.slice, Slice { thread, ..Slice::default() });
        // The first thread is the main one, and the model's runs none of the program's code.
        if slice.thread <= 1 || slice.own_instructions <= slice.library_instructions / 100 {
            return;
        }
        let (is_steady, is_busy) = (self.all_past(WARM_UP), slice.written.len() >= BUSY);
        // The threads for signals and the log are never busy.
        if !is_busy && !self.workers.contains_key(&slice.thread) {
            return;
        }
        let worker = self.workers.entry(slice.thread).or_default();
        worker.busy_slices += u32::from(is_busy);
        if is_steady {
            worker.read.extend(slice.read);
            worker.written.extend(slice.written);
        }
    }

    fn all_past(&self, slices: u32) -> bool {
        self.workers.len() == 2 && self.workers.values().all(|one| one.busy_slices >= slices)
    }

    /// The lines that each worker wrote, those that both did, and those that one wrote and the
    /// other only read.
    fn lines(&self) -> Option<[usize; 4]> {
        let [a, b] = self.workers.values().collect::<Vec<_>>().try_into().ok()?;
        let only_read = |writer: &Thread, reader: &Thread| {
            writer
                .written
                .intersection(&reader.read)
                .filter(|l| !reader.written.contains(l))
                .count()
        };
        let both = a.written.intersection(&b.written).count();
        Some([a.written.len(), b.written.len(), both, only_read(a, b) + only_read(b, a)])
    }
}

fn trace(bench: &Bench, keys: &str, flags: &str) -> Result<[usize; 4]> {
    let [first, second] = two_cores()?;
    let mut command = Sim::new().wire("source").options(["--quiet"]).command("valgrind");
    command.args(TRACER.split_whitespace()).arg(&bench.ringport).arg("fwd");
    command.args([0, 1].map(|port| format!("rdma:mlx5_{port},{KEYS}{keys}")));
    command.args(format!("{FORWARD} --cores {first},{second} {flags}").split_whitespace());
    let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut output = BufReader::with_capacity(1 << 16, launcher.stdout.take().ok_or("no output")?);
    let (mut trace, mut line) = (Trace::default(), String::new());
    while !trace.all_past(WARM_UP + WINDOW) && output.read_line(&mut line)? > 0 {
        trace.take(&line);
        line.clear();
        if output.buffer().is_empty() {
            // Valgrind writes each line by itself, and would wake this thread for each.
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let complete = trace.all_past(WARM_UP + WINDOW);
    if let Some(process) = trace.process.filter(|_| complete) {
        // Traced, a clean stop takes longer than the command allows itself.
        kill_process(process, Signal::KILL)?;
    }
    std::io::copy(&mut output, &mut std::io::sink())?;
    let status = launcher.wait()?;
    trace.lines().filter(|_| complete).ok_or_else(|| {
        format!("{command:?} ended with {status} before two workers had been traced").into()
    })
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut table = Vec::new();
    let rows: Vec<_> = ROWS.into_iter().filter(|(name, ..)| bench.wants(name)).collect();
    let traces = in_parallel(&rows, |(_, keys, flags, _)| trace(bench, keys, flags));
    for ((name, _, _, shares), lines) in rows.into_iter().zip(traces) {
        let lines @ [_, _, both, read] = lines?;
        bench.expect((both + read > 0) == shares, || {
            format!("{name}: two workers share {} written lines", both + read)
        });
        table.push([name.to_owned()].into_iter().chain(lines.map(|n| n.to_string())).collect());
    }
    let heads =
        ["Cache lines written", "By one worker", "By the other", "By both", "Read by the other"];
    print_table("Two workers", &heads, &table);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_count_as_shared_only_between_workers_and_after_the_warm_up() {
        let mut trace = Trace::default();
        let mut slice = |thread: u64, code: u64, accesses: &[&str]| {
            trace.take(&format!("--77--   SCHED[{thread}]:  acquired lock (timeslice)"));
            trace.take(&format!("I  {code:08x},4"));
            for line in 0..BUSY as u64 {
                trace.take(&format!(" S {:x},8", (thread << 20) + line * LINE));
            }
            accesses.iter().for_each(|access| assert!(trace.take(access).is_some()));
        };
        for _ in 0..WARM_UP {
            slice(3, 0x1000, &[" S 00009000,8"]);
            slice(4, 0x1000, &[" S 00009000,8"]);
        }
        slice(3, 0x1000, &[" M 00000000,8", " S 0000007c,8", " L 00000200,8"]);
        slice(4, 0x1000, &[" S 00000038,8", " L 00000080,1", " L 00000200,8"]);
        slice(1, 0x1000, &[" S 00000200,8"]);
        slice(2, LIBRARIES, &[" S 00000200,8"]);
        slice(1, 0x1000, &[]);
        assert_eq!(trace.lines(), Some([BUSY + 3, BUSY + 1, 1, 1]));
    }
}
