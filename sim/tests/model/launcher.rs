//! The launcher as a user meets it.

use crate::client;
use ringport_sim::{Nic, Sim};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

#[test]
fn status_and_standard_output_are_the_commands_and_nothing_is_left() {
    let output = Sim::new().output("sh", ["-c", "echo $RINGPORT_SIM_FOLDER; exit 7"]);
    assert_eq!((output.status.code(), output.stdout.lines().count()), (Some(7), 1));
    assert!(output.stdout.contains("ringport-sim-") && !Path::new(output.stdout.trim()).exists());
    assert_eq!(output.stderr, "ringport-sim: cx5 model, strict: no violations\n");
    assert_eq!(Sim::new().output("sh", ["-c", "kill -KILL $$"]).status.code(), Some(137));
    assert_eq!(Sim::new().output("/no/such/program", [""; 0]).status.code(), Some(127));
}

#[test]
fn signals_are_passed_on() {
    let script = "trap 'exit 9' TERM; echo ready; for i in $(seq 600); do sleep 0.1; done";
    let mut launcher = Sim::new()
        .command("sh")
        .args(["-c", script])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    BufReader::new(launcher.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill {}", launcher.id())])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(launcher.wait().unwrap().code(), Some(9));
}

#[test]
fn wrong_usage_gets_one_line_with_what_is_allowed() {
    for (options, words) in [
        ("--nic cx9", "`cx9` is not one of cx4, cx5, cx6, vf"),
        ("--wire fibre", "cable, source, manual, tap:A,B"),
        ("--wire tap:a,b,c", "one or two device names"),
        ("--wire source --size 63", "from 64 to 16384"),
        ("--wire source --size 100-99", "from 100 to 16384"),
        ("--size 64", "--size needs --wire source"),
        ("--mtu 9979", "from 68 to 9978"),
        ("--address sim2=198.18.0.1/24", "sim0, sim1"),
        ("--fault melt", "send-error, receive-error"),
        ("--fault memlock", "needs a value"),
        ("--fault loopback,after=3", "it takes port=N"),
        ("--fault link-down,for=3", "such as 50us"),
        ("--callgrind out", "needs --lock-step"),
        ("--cycles", "needs --lock-step"),
        ("--lock-step 8 --cycles --callgrind out", "one of the two"),
        ("--lock-step 32 --count 5", "leave out --count"),
        ("--colour red", "no such option"),
    ] {
        let output = Sim::new().options(options.split(' ')).output("echo", ["ran"]);
        assert_eq!(
            (output.status.code(), output.stdout.as_str(), output.stderr.lines().count()),
            (Some(2), "", 1),
            "{options}"
        );
        assert!(output.stderr.contains(words), "{}", output.stderr);
    }
}

#[test]
fn a_lock_step_run_that_never_measures_fails() {
    let output = Sim::new().options(["--lock-step", "32"]).output("true", [""; 0]);
    assert_eq!(output.status.code(), Some(3));
    assert!(output.stderr.contains("ended before the lock-step window"));
}

#[test]
fn the_machine_shows_its_devices() {
    Sim::new().nic(Nic::Cx4).mtu(9000).options(["--address", "sim1=198.18.0.1/23"]).run(|_| {
        let read = |path: &str| fs::read_to_string(Path::new("/sys/class").join(path)).unwrap();
        let names = |path: &str| {
            fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>()
        };
        let function = Path::new("/sys/devices/pci0000:f1/0000:f1:00.1");
        assert_eq!(fs::canonicalize("/sys/class/infiniband/mlx5_1/device").unwrap(), function);
        assert_eq!(fs::canonicalize("/sys/class/net/sim1/device").unwrap(), function);
        assert!(fs::read_link("/sys/class/net/sim1/device").unwrap().ends_with("0000:f1:00.1"));
        assert_eq!(names("/sys/class/infiniband/mlx5_1/device/net"), ["sim1"]);
        assert_eq!(names("/sys/bus/pci/devices").len(), 2);
        assert!(
            names("/sys/class/net").contains(&"sim0".into())
                && fs::metadata("/dev/infiniband/uverbs1").is_ok()
        );
        let values =
            ["net/sim1/address", "net/sim1/mtu", "infiniband/mlx5_1/device/device"].map(read);
        assert_eq!(values, ["02:52:50:00:00:01\n", "9000\n", "0x1013\n"]);
        assert_eq!(client::addresses_of("sim1"), [([198, 18, 0, 1], [255, 255, 254, 0])]);
        assert!(client::addresses_of("sim0").is_empty());
    });
}

#[test]
fn an_installed_launcher_finds_the_model_in_lib() {
    let script = "set -e; cd $RINGPORT_SIM_FOLDER; mkdir bin lib; cp $RINGPORT_SIM bin; unset LD_PRELOAD
                  bin/ringport-sim -- true || echo $?
                  cp $(dirname $RINGPORT_SIM)/libringport_model.so lib || cp $(dirname $RINGPORT_SIM)/../lib/libringport_model.so lib
                  bin/ringport-sim -- cat /sys/class/net/sim0/mtu";
    let output = Sim::new().output("sh", ["-c", script]);
    assert_eq!(output.stdout, "125\n1500\n", "{}", output.stderr);
    assert!(output.stderr.contains("build it with `cargo build -p ringport-sim-model`"));
}
