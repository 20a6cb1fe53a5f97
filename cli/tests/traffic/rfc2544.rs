//! `rfc2544` on a device of known capacity, and the files that it writes.

use std::collections::HashMap;
use std::fs;

use crate::device::{Device, INTO, OUT_OF, stream};
use crate::harness::{Folder, interrupt, report_in};

const TITLE: &str = "=1+<script>alert(\"&\")</script>";

#[test]
fn a_known_capacity_is_found_and_users_text_stays_text() {
    // 600 frames in each trial of 0.2 s is 3,000 a second, however the machine schedules them.
    let (folder, mut passed) = (Folder::new(), HashMap::new());
    let _device = Device::start(&folder, move |frame, out| {
        let count = passed.entry(stream(&frame)).or_insert(0);
        *count += 1;
        out.extend((*count <= 600).then_some(frame));
    });
    let report = folder.run(&format!(
        "rfc2544 {INTO} {OUT_OF} --sizes 128 --duration 200ms --wait 500ms --max-rate 5kpps \
         --loss-tolerance 10% --precision 1% --step 25% --html r.html --csv r.csv --title {TITLE}"
    ));
    let size = &report["rfc2544"]["sizes"][0];
    for (search, truth) in [("zero_loss", 3000.0), ("partial_loss", 3000.0 / 0.9)] {
        let found = size[search]["packets_per_second"].as_f64().unwrap();
        // On a busy machine the tester may fall short, but then it must say so.
        let mut trials = size["trials"].as_array().unwrap().iter();
        let excused = trials.any(|trial| trial["limited_by"].is_string());
        assert!(found < truth * 1.02 && (found > truth * 0.98 || excused), "{size}");
        assert_eq!(
            size[search]["bits_per_second"].as_f64().map(f64::round),
            Some((found * 1184.0).round())
        );
    }
    assert!(size["zero_loss"]["latency_ns"]["p50"].as_u64() > Some(0));
    let curve = size["loss_curve"].as_array().unwrap();
    for point in curve {
        assert_eq!(point["lost"], point["packets"].as_u64().unwrap().saturating_sub(600));
    }

    let page = fs::read_to_string(folder.path("r.html")).unwrap();
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(page.contains("<h1>=1+&lt;script&gt;alert(&quot;&amp;&quot;)&lt;/script&gt;</h1>"));
    assert!(["<script", "src=", "href=", "url(", "NaN"].iter().all(|it| !page.contains(it)));
    let csv = fs::read_to_string(folder.path("r.csv")).unwrap();
    assert_eq!(csv.lines().count(), 3 + curve.len() + size["trials"].as_array().unwrap().len());
    // No cell before the command has a comma.
    assert!(csv.lines().all(|line| line.split(',').nth(19).unwrap().starts_with(['c', '"'])));
    assert!(csv.lines().skip(1).all(|line| line.starts_with("\"'=1+<script>alert(\"\"&\"\")")));
}

#[test]
fn a_dead_device_is_a_failure() {
    let line = "rfc2544 null: null:rx=off --duration 10ms --wait 0 --max-rate 10kpps --step 0";
    Folder::new().fail(line, 1, "no packet came back");
}

#[test]
fn refusals_and_signals_leave_earlier_results_alone() {
    let (folder, line) =
        (Folder::new(), "rfc2544 null: null:rx=off --csv old.csv --max-rate 1kpps");
    fs::write(folder.path("old.csv"), "old").unwrap();
    folder.fail(&format!("{line} --html missing/r.html"), 2, "check its folder");
    folder.fail(&format!("{line} --sizes 64-128"), 2, "single sizes");
    folder.fail(&format!("{line} --loss-tolerance 5"), 2, "0.5%");
    let process = folder.start(&format!("{line} --duration 1h --wait 0"));
    process.await_message("tx queue", 2);
    interrupt(&process);
    let (status, out, _) = process.wait();
    assert_eq!(status.code(), Some(1));
    assert_eq!(report_in(&out)["rfc2544"]["complete"], false);
    assert_eq!(fs::read_to_string(folder.path("old.csv")).unwrap(), "old");
}
