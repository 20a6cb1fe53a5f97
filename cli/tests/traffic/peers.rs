//! Through devices that are not ours: the kernel's IP forwarding, and DPDK's testpmd.

use std::process::Command;

use serde_json::Value;

use crate::harness::{Folder, check, succeed};
use crate::lab::router;
use ringport_testing::lab::Process;
use ringport_testing::netns::{Namespace, have, veth};

const SHORT_TEST: &str = "--sizes 128,1518 --duration 100ms --max-rate 2kpps --step 50% --wait 5s";

#[track_caller]
fn check_both_sizes_pass(report: &Value) {
    assert_eq!(report["rfc2544"]["complete"], true);
    for size in [0, 1].map(|index| &report["rfc2544"]["sizes"][index]) {
        assert!(size["zero_loss"]["packets_per_second"].as_f64() > Some(0.0), "{size}");
        assert!(
            size["zero_loss"]["latency_ns"].is_object() && size["trials"][0]["lost"] == 0,
            "{size}"
        );
    }
}

#[test]
fn the_kernel_routes_a_test_after_arp_and_neighbour_discovery() {
    let Some([tester, _router]) = router() else { return };
    let folder = Folder::new();
    tester.enter(|| {
        for route in ["198.18.0.1 --dst-ip 198.19.0.8/29", "2001:2::1 --protocol tcp"] {
            let report = folder.run(&format!(
                "gen packet:t0 --rx packet:t1 --gateway {route} --count 400 --rate 4kpps --size imix --max-loss 0"
            ));
            check(&report["received"], &[("packets", 400), ("corrupt", 0)]);
        }
        check_both_sizes_pass(&folder.run(&format!("rfc2544 packet:t0 packet:t1 --gateway 198.18.0.1 {SHORT_TEST}")));
    });
}

#[test]
fn a_gateway_that_is_silent_is_named() {
    let Some(namespace) = Namespace::new() else { return };
    namespace.enter(|| {
        veth("t0", "t1", 1, 1500);
        Folder::new().fail("gen packet:t0 --gateway 198.18.0.1 --count 1", 1, "did not answer");
    });
}

#[test]
fn a_capture_leaves_the_host_its_traffic_and_a_sink_answers_for_its_address() {
    let Some([tester, router]) = router().filter(|_| have(&["ping"])) else { return };
    let folder = Folder::new();
    tester.run("ip address add 198.18.0.2/24 dev t0");
    let capture = router.enter(|| folder.start("capture r0 f.pcap --filter icmp --count 3"));
    capture.await_message("tx queue", 2);
    tester.run("ping -c 3 -i 0.01 -w 20 198.18.0.1");
    check(&succeed(capture)["captured"], &[("packets", 3)]);

    let sink = tester.enter(|| folder.start("sink packet:t1 --address 198.19.0.2 --duration 60s"));
    sink.await_message("tx queue", 1);
    tester.enter(|| folder.run("gen packet:t0 --src-ip 198.18.0.3 --gateway 198.18.0.1 --count 5"));
    ringport_testing::netns::wait_for("ARP", || {
        router.run("ip neighbour show 198.19.0.2").contains("REACHABLE")
    });
    crate::harness::interrupt(&sink);
    check(&succeed(sink)["received"], &[("packets", 5)]);
}

#[test]
fn rfc2544_runs_through_testpmd() {
    if !have(&["dpdk-testpmd"]) {
        return;
    }
    let folder = Folder::new();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..128).filter(|&it| allowed.is_set(it)).map(|it| it.to_string()));
    let device = |id| {
        let socket = folder.path("s");
        format!(
            "--vdev=net_memif{id},id={id},role=server,socket-abstract=no,socket={}",
            socket.display()
        )
    };
    let line = format!(
        "--no-pci --no-huge -m 128 --no-shconf --no-telemetry --iova-mode=va --lcores=(0,1)@({}) \
         {} {} -- --total-num-mbufs=8192 --no-mlockall --no-flush-rx",
        cores.join(","),
        device(0),
        device(1)
    );
    let mut command = folder.arguments(Command::new("stdbuf"), &format!("-oL dpdk-testpmd {line}"));
    let testpmd = Process::spawn(command.env("RUNTIME_DIRECTORY", folder.path("")));
    ringport_testing::netns::wait_for("testpmd", || testpmd.read("out").contains("Press enter"));
    check_both_sizes_pass(&folder.run(&format!("rfc2544 memif:s,id=0 memif:s,id=1 {SHORT_TEST}")));
}
