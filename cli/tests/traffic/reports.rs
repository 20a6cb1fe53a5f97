//! What CI reads: each stream's verdict, intervals, comparisons, and pages.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::device::{Device, INTO, OUT_OF};
use crate::harness::{Folder, check, report_in, stream};

/// It loses every tenth frame of 200 bytes, and holds up those of 300.
fn unfair_device(folder: &Folder) -> Device {
    let mut seen = 0;
    Device::start(folder, move |frame, out| {
        seen += usize::from(frame.len() == 196);
        sleep(Duration::from_millis(if frame.len() == 296 { 3 } else { 0 }));
        out.extend((frame.len() != 196 || seen % 10 != 0).then_some(frame));
    })
}

fn line(flags: &str) -> String {
    format!("gen {INTO} --rx {OUT_OF} --profile p.toml --count 100 --rate 1kpps {flags}")
}

#[test]
fn each_stream_is_held_to_its_own_thresholds() {
    let folder = Folder::new();
    let _device = unfair_device(&folder);
    folder.profile(
        "p.toml",
        &["name = 'good'; max-latency = 'p99=1m'", "name = 'lossy'; size = 200; max-loss = '10%'"],
    );
    folder.run(&line("--max-loss 0"));
    folder.profile("p.toml", &["name = 'good'", "name = 'lossy'; size = 200"]);
    folder.fail(&line("--max-loss 9"), 1, "stream `lossy`, forward: 10 packets (10%) were lost");
    folder.profile(
        "p.toml",
        &["name = 'good'", "name = 'slow'; size = 300; max-latency = ['1m', 'p50=2ms']"],
    );
    folder.fail(&line("--wait 2s"), 1, "stream `slow`, forward: the p50 latency was");
}

#[test]
fn the_intervals_add_up_to_the_report_and_the_page_plots_them_with_names_as_text() {
    let folder = Folder::new();
    let _device = unfair_device(&folder);
    folder.profile("p.toml", &["name = '<script>'", "name = 'lossy'; size = 200"]);
    let (status, out, log) =
        folder.start(&line("--json-intervals --interval 20ms --html p.html --title <b>")).wait();
    assert!(status.success(), "{log}");
    let (report, mut lines) =
        (report_in(&out), Vec::from_iter(out.lines().map(|it| it.parse::<Value>().unwrap())));
    lines.pop();
    assert!(lines.len() > 2 && lines.iter().all(|it| it["version"] == 1));
    for (at, name, received) in [(0, "<script>", 100), (1, "lossy", 90)] {
        let sum = |field: &str| {
            lines.iter().map(|it| it["interval"]["streams"][at][field].as_u64().unwrap()).sum()
        };
        check(
            stream(&report, name, "forward"),
            &[("sent", sum("sent")), ("received", sum("received")), ("received", received)],
        );
        let worst = lines
            .iter()
            .filter_map(|it| it["interval"]["streams"][at]["latency_max_ns"].as_u64())
            .max();
        assert_eq!(worst, stream(&report, name, "forward")["latency_ns"]["max"].as_u64());
    }
    let page = fs::read_to_string(folder.path("p.html")).unwrap();
    assert_eq!((page.matches("<svg").count(), page.matches("<polyline").count()), (5, 10));
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<b>"));
    assert!(page.contains(report["date"].as_str().unwrap()));
}

#[test]
fn a_run_fails_where_it_is_worse_than_its_baseline() {
    let folder = Folder::new();
    let _device = unfair_device(&folder);
    folder.profile("p.toml", &["name = 'a'; size = 200"]);
    let before = folder.run(&line(""));
    let store = |path: &str, value: Value| {
        let mut report = before.clone();
        report["streams"][0]["latency_ns"]["p50"] = json!(1e12);
        report["streams"][0]["received_packets_per_second"] = json!(1);
        *report["streams"][0].pointer_mut(path).unwrap() = value;
        fs::write(folder.path("old.json"), format!("{{\"interval\":1}}\n{report:#}")).unwrap();
    };
    store("/lost", json!(10));
    assert_eq!(folder.run(&line("--baseline old.json"))["regressions"], json!([]));
    for (path, value, words) in [
        ("/lost", json!(9), "stream `a`, forward: the loss went from 9% to 10%"),
        ("/received_packets_per_second", json!(1000), "the rate went from 1.00 kpps"),
        ("/latency_ns/p50", json!(1), "the median latency went from 1 ns"),
        ("/name", json!("b"), "stream `b`, forward: it is not in this run"),
    ] {
        store(path, value);
        folder.fail(&line("--baseline old.json"), 1, words);
    }
    folder.fail(&line("--baseline p.toml"), 2, "p.toml is no report of gen");
    folder.fail("rfc2544 null: null: --baseline old.json", 2, "no report of rfc2544");

    let first_release = json!({"version": 1, "sent": {"packets": 100}, "received": {"lost": 0}});
    fs::write(folder.path("old.json"), first_release.to_string()).unwrap();
    folder.fail(
        &format!("gen {INTO} --rx {OUT_OF} --size 200 --count 100 --baseline old.json"),
        1,
        "from 0% to 10%",
    );
}

#[test]
fn rfc2544_tests_a_profile_by_its_shares_and_reports_every_trial_and_its_set_up() {
    let folder = Folder::new();
    let _device = Device::start(&folder, |frame, out| out.push_back(frame));
    folder.profile(
        "p.toml",
        &["name = 'a'; size = 100; rate = '3pps'", "name = 'b'; size = 500; rate = '1pps'"],
    );
    let line = format!(
        "rfc2544 {INTO} {OUT_OF} --profile p.toml --duration 200ms --max-rate 2kpps --step 50% --wait 20s"
    );
    let (status, out, log) = folder.start(&format!("{line} --csv r.csv --html r.html")).wait();
    assert!(status.success(), "{log}");
    let (report, csv) = (report_in(&out), fs::read_to_string(folder.path("r.csv")).unwrap());
    let (test, size) = (&report["rfc2544"], &report["rfc2544"]["sizes"][0]);
    assert_eq!((&size["name"], &size["size"]), (&json!("profile"), &json!(200)));
    let trials = size["trials"].as_array().unwrap();
    let shares = trials
        .iter()
        .map(|it| [0, 1].map(|stream| it["streams"][stream]["sent"].as_u64().unwrap()));
    assert!(shares.into_iter().any(|sent| [[300, 100], [150, 50]].contains(&sent)), "{size}");
    assert_eq!([log.matches("[1/1]").count(), csv.matches("trial,").count()], [trials.len(); 2]);
    let page = fs::read_to_string(folder.path("r.html")).unwrap();
    for fact in [
        &test["date"],
        &test["versions"]["kernel"],
        &test["versions"]["ringport"],
        &test["setup"]["command"],
    ] {
        assert!([&csv, &page].iter().all(|it| it.contains(fact.as_str().unwrap())), "{fact}");
    }
    assert!(test["setup"]["ports"][1].as_str().unwrap().starts_with(OUT_OF));

    let mut faster = report.clone();
    faster["rfc2544"]["sizes"][0]["zero_loss"]["packets_per_second"] = json!(4000);
    fs::write(folder.path("old.json"), faster.to_string()).unwrap();
    folder.fail(
        &format!("{line} --baseline old.json"),
        1,
        "size profile, zero loss: the rate went from 4.00 kpps",
    );
}
