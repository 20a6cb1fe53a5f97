//! `make bench`: measures the release build, and fails when a target is missed.
//!
//! Each section is a module with a row in `SECTIONS`.

mod bench;
mod broker;
mod c_interface;
mod cost;
mod footprint;
mod gate;
mod generator;
mod lock_step;
mod plugins;
mod processor;
mod profile;
mod router;
mod rows;
mod scale;
mod sharing;
mod software;
mod timing;
mod tunnel;
mod veth;
mod work;

use std::process::ExitCode;

use bench::{Bench, Result};

type Section = fn(&mut Bench) -> Result<()>;

const SECTIONS: &[(&str, Section)] = &[
    ("cost", cost::run),
    ("gate", gate::run),
    ("defaults", cost::defaults),
    ("features", cost::features),
    ("work", work::run),
    ("route", router::cost),
    ("broker", broker::cost),
    ("c", c_interface::run),
    ("dpdk", plugins::dpdk),
    ("vpp", plugins::vpp),
    ("gen", generator::cost),
    ("sharing", sharing::run),
    ("checksums", generator::checksums),
    // From here on the host should be otherwise idle.
    ("processor", processor::run),
    ("scale", scale::run),
    ("idle", footprint::idle),
    ("memory", footprint::memory),
    ("rules", footprint::rules),
    ("software", software::run),
    ("pacing", generator::pacing),
    ("replay", timing::replay),
    ("rfc2544", timing::capacity),
    ("xdp-memory", veth::kernel_memory),
    ("veth", veth::run),
    ("tunnel", tunnel::run),
];

const USAGE: &str = "\
usage: make bench ARGS='[SECTION...] [--only TEXT]... [--profile]'
  --only TEXT  only the rows whose name contains TEXT, or any of several
  --profile    each row's instructions by function, and the path of its callgrind file";

fn run() -> Result<Vec<String>> {
    let mut bench = Bench::new()?;
    let mut chosen = Vec::new();
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        match (&*word, SECTIONS.iter().find(|(name, _)| *name == word)) {
            ("--profile", _) => bench.profile = true,
            ("--only", _) => bench.only.push(words.next().ok_or(USAGE)?),
            (_, Some(section)) => chosen.push(section),
            _ => {
                let names: Vec<&str> = SECTIONS.iter().map(|&(name, _)| name).collect();
                return Err(format!("{USAGE}\nsections: {}", names.join(", ")).into());
            }
        }
    }
    if chosen.is_empty() {
        chosen.extend(SECTIONS);
    }
    for (name, section) in chosen {
        if let Err(error) = section(&mut bench) {
            bench.misses.push(format!("{name}: {error}"));
        }
    }
    Ok(bench.misses)
}

fn main() -> ExitCode {
    match run() {
        Ok(misses) if misses.is_empty() => return ExitCode::SUCCESS,
        Ok(misses) => misses.iter().for_each(|miss| eprintln!("MISSED {miss}")),
        Err(error) => eprintln!("{error}"),
    }
    ExitCode::FAILURE
}
