use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use ringport_sim::require_program;
use rustix::process::Signal;

use super::{Appliance, MODEL_PORTS, SOURCE, outcome};
use crate::RINGPORT;
use crate::run::have_verbs;
use ringport_testing::netns::{PATIENCE, uninterrupted, wait_for};

#[test]
fn metrics_agree_with_the_source_and_pass_promtool() {
    if !have_verbs() {
        return;
    }
    let ports = MODEL_PORTS.replace("'lan'", r#"'côté "b" \'"#);
    let appliance = Appliance::start(Some(&format!("{SOURCE} --count 5000")), &ports);
    assert!(appliance.address.starts_with("127.0.0.1:"));
    let sent = r#"port_transmit_bytes_total{port="côté \"b\" \\"}"#;
    wait_for("all to be sent", || appliance.metric(sent) == 5000 * 60);
    assert_eq!(appliance.metric("queue_receive_packets_total{port=\"wan\",queue=\"0\"}"), 5000);
    let requests = ["GET /healthz", "GET /readyz?x", "HEAD /metrics", "GET /", "POST /metrics"];
    assert_eq!(requests.map(|request| appliance.http(request).0), [200, 200, 200, 404, 405]);
    // As a probe in a shell script asks, with no version.
    assert_eq!(appliance.http("GET /healthz\r\n\r\n").0, 200);
    if require_program("promtool") {
        let page = appliance.folder.path().join("page");
        fs::write(&page, appliance.http("GET /metrics").1).unwrap();
        let page = fs::File::open(page).unwrap();
        let verdict = outcome(Command::new("promtool").args(["check", "metrics"]).stdin(page));
        assert_eq!(verdict, (0, String::new(), String::new()));
    }
}

#[test]
fn a_port_in_trouble_is_alive_but_not_ready() {
    if !have_verbs() {
        return;
    }
    for (fault, trouble) in [("link-down", "the link is down"), ("remove", "the device is removed")]
    {
        let model = format!("{SOURCE} --fault {fault},port=1,after=100,for=600s");
        let appliance = Appliance::start(Some(&model), MODEL_PORTS);
        wait_for(trouble, || appliance.http("GET /readyz") == (503, format!("lan: {trouble}\n")));
        assert_eq!(appliance.http("GET /healthz").0, 200);
        assert_eq!(appliance.metric("port_link_up{port=\"lan\"}"), 0);
    }
}

#[test]
fn the_service_manager_hears_of_each_state_and_the_watchdog_is_fed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let next = || {
        let mut message = [0; 1024];
        let len = uninterrupted(|| manager.recv(&mut message)).unwrap();
        String::from_utf8_lossy(&message[..len]).into_owned()
    };
    let next_state = || (0..1000).map(|_| next()).find(|text| text != "WATCHDOG=1").unwrap();
    let variables = [("NOTIFY_SOCKET", path.to_str().unwrap()), ("WATCHDOG_USEC", "1000000")];
    let appliance = Appliance::start_with(None, "[[port]]\nspec = 'null:'", &variables);
    assert_eq!([next(), next(), next()], ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    appliance.forwarder.process.signal(Signal::HUP);
    assert!(next_state().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(next_state(), "READY=1\nSTATUS=reloaded the rules of port0");
    appliance.forwarder.process.signal(Signal::TERM);
    assert_eq!(next_state(), "STOPPING=1");
    appliance.forwarder.wait().lossless();
}

#[test]
fn a_memif_secret_is_in_no_metric_report_or_log() {
    let folder = tempfile::tempdir().unwrap();
    let spec = format!("memif:{}/s,role=server,secret=sesame", folder.path().display());
    let appliance = Appliance::start(None, &format!("[[port]]\nspec = '{spec}'"));
    let (metrics, link) = (appliance.http("GET /metrics").1, appliance.ctl("link"));
    let file = appliance.folder.path().join("ringport.toml");
    let mut check = Command::new(RINGPORT);
    let checked = outcome(check.args(["fwd", "--check", "--config"]).arg(file)).1;
    let run = appliance.forwarder.interrupt();
    for text in [metrics, link, checked, run.summary.to_string(), run.messages] {
        assert!(text.contains("secret=***") && !text.contains("sesame"), "{text}");
    }
}
