//! Runs the command under callgrind, and reads the profile of the lock-step window.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

const WINDOW_MARK: &str = "Client Request: window\n";

/// What goes in front of the command.
pub fn words(folder: &Path) -> Vec<OsString> {
    let mut output = OsString::from("--callgrind-out-file=");
    output.push(folder.join("callgrind.%p"));
    let fixed = [
        "valgrind",
        "--tool=callgrind",
        "--quiet",
        "--trace-children=yes",
        // The model's thread must get a turn beside a program that polls.
        "--fair-sched=yes",
        // A trapped doorbell can resume only if the registers are exact.
        "--px-default=allregs-at-mem-access",
        "--px-file-backed=allregs-at-mem-access",
    ];
    fixed.into_iter().map(OsString::from).chain([output]).collect()
}

/// Keeps the window's profile in `destination`, and gives its instructions outside the model.
pub fn collect(folder: &Path, destination: &Path) -> Result<u64, String> {
    let mut dumps = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| fs::read_to_string(entry.path()).ok());
    let profile = dumps
        .find(|text| text.contains(WINDOW_MARK))
        .ok_or("callgrind wrote no profile of the window")?;
    fs::write(destination, &profile).map_err(|error| {
        format!("cannot write the profile to {}: {error}", destination.display())
    })?;
    Ok(instructions_outside(&profile, crate::LIBRARY))
}

/// Sums self costs. Inclusive costs are wrong for the functions that a trap interrupts.
fn instructions_outside(profile: &str, library: &str) -> u64 {
    let mut excluded_objects: HashMap<&str, bool> = HashMap::new();
    let (mut total, mut excluded, mut after_call) = (0, false, false);
    for line in profile.lines() {
        // An object is "(number) path" the first time, and "(number)" after that.
        if let Some((key @ ("ob" | "cob"), object)) = line.split_once('=') {
            let (number, path) = object.split_once(' ').unwrap_or((object, ""));
            let is_excluded = *excluded_objects.entry(number).or_insert(path.ends_with(library));
            excluded = if key == "ob" { is_excluded } else { excluded };
        } else if line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first))
            && !excluded
            && !after_call
        {
            total += line.split(' ').nth(1).and_then(|cost| cost.parse::<u64>().ok()).unwrap_or(0);
        }
        after_call = line.starts_with("calls=");
    }
    total
}

#[cfg(test)]
mod tests {
    #[test]
    fn counts_self_costs_outside_the_library() {
        let profile = "ob=(1) /bin/app\nfn=(1) main\n10 5\ncob=(2) /lib/model.so\ncalls=1 3\n* 900\n+1 7\n\
                       ob=(2)\nfn=(2) trap\n3 900\nob=(1)\nfn=(3) poll\n-2 30\ntotals: 942\n";
        assert_eq!(super::instructions_outside(profile, "model.so"), 42);
    }
}
