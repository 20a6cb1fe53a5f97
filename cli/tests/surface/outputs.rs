//! What users' programs read: JSON, CSV, metrics and exit statuses, from real runs on the model.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use ringport_sim::Sim;
use rustix::process::Signal;
use serde_json::Value;

use crate::RINGPORT;
use crate::listing::Surface;
use crate::{outcome, ringport};
use ringport_testing::lab::Process;

/// Every command that runs has these, which are listed once, under `run`.
const COMMON: [&str; 5] = ["version", "seconds", "ports", "pool", "error"];
/// Objects whose keys are reasons, and present only when they occurred.
const BY_REASON: [&str; 3] = ["drops", "skipped", "faults"];
const GENTLE: &str = "--idle sleep --huge-pages off --json";
const FORWARDER: &str = "version = 1
idle = 'sleep'
metrics = 0
control = 'socket'
rules = ['arp => drop']
sets.none = '/dev/null'
pool.huge-pages = 'off'
port = [{ spec = 'rdma:mlx5_0' }, { spec = 'rdma:mlx5_1' }]";

fn fields(surface: &mut Surface, path: String, value: &Value) {
    let kind = match value {
        Value::Null => return surface.add_null(path),
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "text",
        Value::Array(items) => {
            items.iter().for_each(|item| fields(surface, format!("{path}[]"), item));
            "list"
        }
        Value::Object(_) if BY_REASON.iter().any(|name| path.ends_with(name)) => "counts",
        Value::Object(members) => {
            return members
                .iter()
                .for_each(|(name, it)| fields(surface, format!("{path}.{name}"), it));
        }
    };
    surface.add(format!("{path} {kind}"));
}

fn json(surface: &mut Surface, owner: &str, text: &str, is_a_run: bool) {
    let report: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{owner}: {text}"));
    for (name, value) in report.as_object().unwrap() {
        let owner = if is_a_run && COMMON.contains(&&**name) { "run" } else { owner };
        fields(surface, format!("json {owner}: {name}"), value);
    }
    if is_a_run {
        COMMON.iter().filter(|&&name| name != "error").for_each(|name| {
            assert!(report.get(name).is_some(), "{owner} has lost `{name}`");
        });
    }
}

fn on_model(folder: &Path, options: &str, line: &str) -> Command {
    let mut command = Sim::new().options(options.split_whitespace()).command(RINGPORT);
    command.args(line.split_whitespace()).current_dir(folder);
    command
}

pub fn gather(surface: &mut Surface) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let ports = "rdma:mlx5_0 rdma:mlx5_1";
    let trials = "--sizes 64 --duration 20ms --max-rate 1kpps --step 50% --wait 20s --back-to-back --csv r.csv";
    let runs = [
        "gen pcap:out=f.pcap --count 10".into(),
        "gen rdma:mlx5_0 --rx rdma:mlx5_1 --count 10 --wait 2s".into(),
        "sink pcap:in=f.pcap --expect 11 --max-loss 0".into(),
        "capture pcap:in=f.pcap g.pcap".into(),
        "replay f.pcap null:".into(),
        format!("rfc2544 {ports} {trials}"),
    ];
    for line in runs {
        let out = outcome(&mut on_model(folder, "", &format!("{line} {GENTLE}"))).1;
        json(surface, line.split(' ').next().unwrap(), &out, true);
    }
    let line = format!(
        "gen rdma:mlx5_0 --rx rdma:mlx5_1 --count 10 --json-intervals --interval 1h {GENTLE}"
    );
    json(
        surface,
        "gen --json-intervals",
        outcome(&mut on_model(folder, "", &line)).1.lines().next().unwrap(),
        false,
    );
    let csv = fs::read_to_string(folder.join("r.csv")).unwrap();
    for (position, column) in (1..).zip(csv.lines().next().unwrap().split(',')) {
        surface.add(format!("csv rfc2544: column {position:02} is {column}"));
    }
    let selftest = format!("selftest {ports} --duration 10ms --only");
    let reports = [
        ("--report model.json", "list".into()),
        ("--fault link-down", "doctor --huge-pages off".into()),
        ("", format!("{selftest} speed")),
        ("--fault corrupt=payload", format!("{selftest} frames")),
    ];
    for (options, line) in reports {
        let out = outcome(&mut on_model(folder, options, &format!("{line} --json"))).1;
        json(surface, line.split(' ').next().unwrap(), &out, false);
    }
    json(surface, "ringport-sim", &fs::read_to_string(folder.join("model.json")).unwrap(), false);
    forwarder(surface, folder);
    statuses(surface);
}

fn forwarder(surface: &mut Surface, folder: &Path) {
    fs::write(folder.join("fwd.toml"), FORWARDER).unwrap();
    let line = "fwd --config fwd.toml --duration 100s --json";
    let process = Process::spawn(&mut on_model(folder, "", line));
    process.await_message("/metrics", 1);
    let socket = folder.join("socket");
    for request in ["ctl counters", "ctl rules list"] {
        let mut words: Vec<&str> = request.split(' ').collect();
        words.extend(["--json", "--control", socket.to_str().unwrap()]);
        json(surface, request, &ringport(&words).1, false);
    }
    let log = process.read("err");
    let address = log.split("http://").nth(1).unwrap().split('/').next().unwrap();
    for path in ["/metrics", "/healthz", "/readyz"] {
        let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        surface.add(format!("http {path} answers {}", &response[9..12]));
        metrics(surface, &response);
    }
    process.signal(Signal::INT);
    json(surface, "fwd", &process.wait().1, true);
}

fn metrics(surface: &mut Surface, page: &str) {
    let mut kind = "";
    for line in page.lines() {
        if line.starts_with("# TYPE ") {
            kind = line.rsplit(' ').next().unwrap();
        } else if line.starts_with("ringport_") {
            let series = line.rsplit_once(' ').unwrap().0.trim_end_matches('}');
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            let labels: Vec<_> = labels.split(',').filter_map(|it| it.split_once('=')).collect();
            let names: Vec<&str> = labels.iter().map(|label| label.0).collect();
            surface.add(format!("metric {name}{{{}}} {kind}", names.join(",")));
            for (label, value) in labels.iter().filter(|it| ["reason", "result"].contains(&it.0)) {
                surface.add(format!("metric label {label} takes {}", value.trim_matches('"')));
            }
        }
    }
}

fn statuses(surface: &mut Surface) {
    let cases = [
        ("done", "gen null: --count 1 --huge-pages off"),
        ("a missed threshold", "gen null: --count 1 --huge-pages off --min-rate 1000Gpps"),
        ("a failed run", "gen pcap:out=/dev/full --count 1 --huge-pages off"),
        ("an unknown flag", "fwd --zzzzzz"),
        ("a wrong spec", "fwd null:,zzzzzz=1"),
        ("a missing file", "fwd --config /dev/null/a"),
        ("no forwarder", "ctl link --control /dev/null/a"),
    ];
    for (case, line) in cases {
        let status = ringport(&line.split(' ').collect::<Vec<_>>()).0;
        surface.add(format!("status for {case} is {status}"));
    }
}
