//! `ringport fwd` beside DPDK's testpmd on null and memif ports, at 64 bytes.
//!
//! The two take turns on the same core. Each round's ratio is against testpmd's best burst size in
//! that round, and the median round is judged.

mod forwarder;
mod generator;

use self::forwarder::{Forwarder, Ports, Program};
use crate::bench::{Bench, Result, median, print_table, two_cores};

/// A virtual machine moves its cores about, and a memif rate can double when it does.
const ROUNDS: usize = 9;
const TESTPMD_BURSTS: [usize; 3] = [32, 64, 256];

/// A label, the ports, Ringport's burst size, and the least ratio.
const ROWS: [(&str, Ports, usize, f64); 4] = [
    ("null", Ports::Null, 256, 2.0),
    ("null, --burst 32", Ports::Null, 32, 2.0),
    ("memif, as server", Ports::Memif { role: "server", peer: "client" }, 256, 1.3),
    ("memif, as client", Ports::Memif { role: "client", peer: "server" }, 256, 1.3),
];

#[derive(Clone, Copy)]
struct Cores {
    generator: usize,
    forwarder: usize,
}

fn cores() -> Result<Cores> {
    let [generator, forwarder] = two_cores()?;
    Ok(Cores { generator, forwarder })
}

/// Millions of packets a second.
fn measure(bench: &Bench, program: Program, ports: Ports, cores: Cores) -> Result<f64> {
    let socket = format!("ringport-bench-{}", std::process::id());
    let start = || Forwarder::start(bench, program, ports, &socket, cores);
    match ports {
        Ports::Null => start()?.packets_a_processor_second(),
        Ports::Memif { peer, .. } => {
            generator::echo_rate(&format!("memif:@{socket},role={peer}"), cores.generator, start)
        }
    }
    .map(|rate| rate / 1e6)
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut table = Vec::new();
    for (label, ports, burst, least) in ROWS {
        if !bench.wants(label) {
            continue;
        }
        let (cores, mut ours, mut theirs) = (cores()?, Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            ours.push(measure(bench, Program::Ringport { burst }, ports, cores)?);
            let rates = TESTPMD_BURSTS
                .map(|burst| measure(bench, Program::Testpmd { burst }, ports, cores));
            theirs
                .push(rates.into_iter().try_fold(0f64, |best, rate| rate.map(|it| best.max(it)))?);
        }
        let ratios: Vec<f64> =
            ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        let (lowest, ratio) = (ratios.iter().copied().fold(f64::MAX, f64::min), median(ratios));
        bench.expect(ratio >= least, || format!("{label}: {ratio:.2} times testpmd, not {least}"));
        let rates = [ours, theirs].map(|rates| format!("{:.1}", median(rates)));
        let ratios = [ratio, lowest, least].map(|ratio| format!("{ratio:.2}"));
        table.push([&[label.into()], &rates[..], &ratios].concat());
    }
    let heads = ["Mpps at 64 bytes", "Ringport", "testpmd", "median ratio", "lowest", "target"];
    print_table("Null and memif beside testpmd", &heads, &table);
    Ok(())
}
