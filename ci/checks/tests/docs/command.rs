//! Runs a page's `ringport` command, cut short and fitted to this host.

use std::fs;
use std::path::Path;
use std::time::Duration;

use ringport_sim::{Output, Sim};

use super::{Snippet, localised, root, snippets};
use ringport_testing::built::program;

/// The capture that pages read. Its name need not say truly whether it is zipped.
const CAPTURE: &str = "cli/tests/surface/stored/gen-1.pcapng";

fn on_model(folder: &Path, options: &[&str], arguments: &[String]) -> Output {
    let mut sim = Sim::new().options(options.iter().copied()).timeout(Duration::from_secs(120));
    for (name, address) in [("WAN", "0000:f1:00.0"), ("LAN", "0000:f1:00.1")] {
        sim = sim.env(&format!("PCIDEVICE_EXAMPLE_COM_{name}"), address);
    }
    let (folder, ringport) = (folder.display().to_string(), program("ringport"));
    let start = ["-C".into(), folder, ringport.display().to_string()];
    sim.output("env", start.iter().chain(arguments))
}

/// Removes a flag and its value.
fn take_flag(arguments: &mut Vec<String>, flag: &str) -> Option<String> {
    let at = arguments.iter().position(|word| word == flag)?;
    arguments.drain(at..at + 2).nth(1)
}

/// Writes the file that `--config` names, unless it is there: the page's first, or the package's.
/// Returns its text.
fn provide_config(snippet: &Snippet, path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap_or_else(|_| {
        let shown = snippets("toml").into_iter().find(|other| other.page == snippet.page);
        let packaged = || fs::read_to_string(root().join("ci/packaging/ringport.toml")).unwrap();
        localised(&shown.map_or_else(packaged, |other| other.code))
    });
    // This host may not have the page's cores.
    let text: String = text.split_inclusive('\n').filter(|it| !it.starts_with("cores =")).collect();
    fs::write(path, &text).unwrap();
    text
}

/// Writes the captures that the command reads, unless an earlier one has.
fn provide_captures(folder: &Path, arguments: &[String]) {
    let replayed = arguments.get(1).filter(|_| arguments[0] == "replay").map(String::as_str);
    let read = arguments.iter().filter_map(|word| word.split_once("pcap:in=")?.1.split(',').next());
    for path in read.chain(replayed).map(|name| folder.join(name)).filter(|path| !path.exists()) {
        fs::copy(root().join(CAPTURE), path).unwrap();
    }
}

/// Writes the sets' files that the command or its configuration names.
fn provide_sets(folder: &Path, text: &str) {
    for name in text.split(['"', '=', ' ']).filter(|word| word.ends_with(".txt")) {
        fs::write(folder.join(name), "198.19.255.0/24\n").unwrap();
    }
}

/// `options` are the launcher's, if the page gives any.
pub fn run(snippet: &Snippet, folder: &Path, options: &[&str], words: &[&str]) {
    let mut arguments: Vec<String> = words.iter().map(|&word| word.into()).collect();
    let has = |flag| words.contains(&flag);
    let config = take_flag(&mut arguments.clone(), "--config");
    let config = config.map(|path| provide_config(snippet, &folder.join(path)));
    let text = words.join(" ") + &config.unwrap_or_default();
    let on_a_card = text.contains("rdma:");
    provide_sets(folder, &text);
    if let Some(name) = take_flag(&mut arguments.clone(), "--profile") {
        // Any other is the page's own.
        let _ = fs::copy(root().join("docs/profiles").join(&name), folder.join(name));
    }
    provide_captures(folder, &arguments);
    take_flag(&mut arguments, "--cores");
    let report = |output: &Output| format!("{}: {words:?}: {output:#?}", snippet.name);

    match words[0] {
        "fwd" if has("--check") => {}
        _ if words[0] == "route" || text.contains("[route]") => {
            for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
                fs::write(format!("/proc/sys/net/{switch}"), "1").unwrap();
            }
            arguments.extend(["--duration", "20ms"].map(Into::into));
            let output = on_model(folder, &["--kernel"], &arguments);
            return assert!(output.status.success(), "{}", report(&output));
        }
        "fwd" | "gen" | "sink" | "capture" | "replay" => {
            take_flag(&mut arguments, "--duration");
            take_flag(&mut arguments, "--count");
            let moves = words[0] == "gen" || on_a_card && ["fwd", "replay"].contains(&words[0]);
            let bound = if moves { ["--count", "64"] } else { ["--duration", "20ms"] };
            arguments.extend(bound.map(Into::into));
            let fed = ["--wire", "source", "--expect", "anything"];
            let options = if options.is_empty() && words[0] == "fwd" { &fed } else { options };
            let output = on_model(folder, options, &arguments);
            // A verdict on so short a run may go either way.
            let judged =
                has("--max-loss") || has("--min-rate") || has("--expect") || has("--profile");
            let reached_verdict =
                output.status.code() == Some(1) && output.stderr.contains("after");
            assert!(output.status.success() || judged && reached_verdict, "{}", report(&output));
            let sent: u64 = output.report.ports.iter().map(|port| port.sent).sum();
            // A tap aggregator sends nothing by its cards.
            let moves = moves && !text.contains("balance");
            return assert!(sent > 0 || !moves || !on_a_card, "{}", report(&output));
        }
        // These take long or need a peer, so they run only until they look for it.
        "rfc2544" | "selftest" | "ctl" | "top" => {
            let control = take_flag(&mut arguments, "--control").is_some();
            if control || ["ctl", "top"].contains(&words[0]) {
                arguments.splice(1..1, ["--control".into(), "absent.sock".into()]);
            }
            let arguments = arguments.iter().map(|word| word.replace("rdma:", "rdma:absent-"));
            let output = on_model(folder, options, &arguments.collect::<Vec<_>>());
            let looked = output.stderr.contains("absent") && !output.stderr.contains("Usage:");
            return assert!(looked, "{}", report(&output));
        }
        _ => {}
    }
    let output = on_model(folder, options, &arguments);
    let found_fault = words[0] == "doctor" && output.status.code() == Some(1);
    assert!(output.status.success() || found_fault, "{}", report(&output));
}
