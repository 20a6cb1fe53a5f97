use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use ringport_sim::{Nic, Sim, require_program, require_root};

use crate::{RINGPORT, Ran};
use ringport_testing::kernel::refuse_huge_pages;
use ringport_testing::netns::{check_untouched, isolated, run, veth};

const PORT: &str = "rdma:mlx5_0";
const CARD: &str = "sys/class/infiniband/mlx5_0";

/// Runs doctor on the model, after a shell line in the folder of the model's /sys and /dev.
fn doctor(sim: Sim, first: &str, arguments: &str) -> Ran {
    let script =
        format!(r#"set -e; cd "$RINGPORT_SIM_FOLDER"; {first}; exec "$0" doctor {arguments}"#);
    Ran::of(sim.command("sh").args(["-c", &script, RINGPORT]))
}

fn on_port(sim: Sim, first: &str) -> Ran {
    doctor(sim, first, &format!("--json {PORT}"))
}

/// Demands that a check came out so, with a command that holds `fix`, and returns the command.
#[track_caller]
fn advises(ran: &Ran, name: &str, status: &str, fix: &str) -> String {
    let checks = ran.checks("name", name);
    let check = checks.iter().find(|check| check["status"] == status);
    let command = check.and_then(|check| check["fix"].as_str()).filter(|text| text.contains(fix));
    assert_eq!(ran.status, Some((!ran.checks("status", "fail").is_empty()).into()));
    command.unwrap_or_else(|| panic!("{name} should {status} with `{fix}`: {}", ran.stdout)).into()
}

#[track_caller]
fn is_ok(ran: &Ran, name: &str) {
    assert_eq!(ran.checks("name", name)[0]["status"], "pass", "{}", ran.stdout);
}

#[test]
fn every_card_of_a_sound_host_passes_and_gives_up_no_frame() {
    let ran = doctor(Sim::new(), ":", "--json --huge-pages off").exited(0);
    assert_eq!(ran.checks("port", "rdma:mlx5_1").len(), ran.checks("port", PORT).len());
    let sound = "libraries driver device device-node pcie capabilities huge-pages link mtu addresses open cores";
    sound.split(' ').for_each(|name| is_ok(&ran, name));

    let greedy = format!("{PORT},receive=all,rule=udp=>accept");
    let fed = Sim::new().wire("source").output(RINGPORT, ["doctor", &greedy]);
    assert!(fed.status.success(), "{}", fed.stdout);
    assert!(fed.report.ports.iter().all(|port| port.offered == 0 && port.sent == 0));
}

#[test]
fn the_table_shows_the_command_under_its_check() {
    let ran = doctor(Sim::new().fault("link-down"), ":", PORT).exited(1);
    let lines: Vec<&str> = ran.stdout.lines().map(str::trim).collect();
    let at = lines.iter().position(|line| line.starts_with("FAIL  link")).unwrap();
    assert_eq!(lines[at + 1], "$ sudo ip link set dev sim0 up");
    assert!(ran.stderr.contains("doctor: failed: link\n"));
}

#[test]
fn a_library_that_does_not_load() {
    for library in ["libibverbs.so.1", "libmlx5.so.1"] {
        let ran = on_port(Sim::new(), &format!("touch {library}; export LD_LIBRARY_PATH=$PWD"));
        advises(&ran, "libraries", "fail", "install libibverbs");
    }
}

#[test]
fn a_card_with_no_driver_in_the_wrong_mode_or_misnamed() {
    let ran = doctor(Sim::new(), "rm sys/class/infiniband/*", "--json");
    advises(&ran, "driver", "fail", "modprobe -a mlx5_ib");
    assert!(ran.stdout.contains("the card at 0000:f1:00.0"));
    let ran = on_port(Sim::new(), &format!("echo InfiniBand >{CARD}/ports/1/link_layer"));
    advises(&ran, "device", "fail", "LINK_TYPE_P1=ETH");
    advises(&doctor(Sim::new(), ":", "--json rdma:mlx5_9"), "device", "fail", "ringport list");
    doctor(Sim::new(), ":", "rdma:mlx5_0,queus=2").exited(2);
}

#[test]
fn a_device_node_that_is_missing_or_closed() {
    let ran = on_port(Sim::new(), "rm sys/class/infiniband_verbs/uverbs0");
    advises(&ran, "device-node", "fail", "modprobe ib_uverbs");
    let ran = on_port(Sim::new(), "rm dev/infiniband/uverbs0");
    advises(&ran, "device-node", "fail", "mknod -m 666 /dev/infiniband/uverbs0 c 1 3");
    let ran = on_port(Sim::new().fault("no-access"), ":");
    advises(&ran, "device-node", "fail", "chmod 666 /dev/infiniband/uverbs0");
}

#[test]
fn a_missing_capability() {
    let ran = on_port(Sim::new().fault("no-cap-net-raw"), ":");
    assert!(advises(&ran, "capabilities", "fail", "setcap cap_net_raw").contains("/ringport"));
}

#[test]
fn a_low_memlock_limit() {
    for limit in ["0", "64K"] {
        let ran = on_port(Sim::new().fault(&format!("memlock={limit}")), ":");
        advises(&ran, "memlock", "fail", "--memlock=unlimited");
    }
    if require_root() && require_program("setpriv") {
        let mut command = Sim::new().fault("memlock=4M").command("setpriv");
        command.args(["--bounding-set=-ipc_lock", RINGPORT, "doctor", "--json", "--buffers=1024"]);
        let ran = Ran::of(command.args(["--huge-pages=off", &format!("{PORT},rx-ring=64")]));
        advises(&ran, "memlock", "warn", "--memlock=unlimited");
    }
}

#[test]
fn too_few_huge_pages() {
    refuse_huge_pages();
    let ran = doctor(Sim::new(), ":", &format!("--json {PORT} --huge-pages 1G"));
    advises(&ran, "huge-pages", "fail", "hugepages-1048576kB/nr_hugepages");
    advises(&on_port(Sim::new(), ":"), "huge-pages", "warn", "hugepages-2048kB/nr_hugepages");
}

#[test]
fn cores_that_are_absent_far_or_slow() {
    let ran = doctor(Sim::new(), ":", &format!("--json {PORT} --cores 1023"));
    advises(&ran, "cores", "fail", "--cores ");
    if !(require_root() && require_program("unshare")) {
        return;
    }
    // A private view of /sys, in which node 0 has the given cores and each core the governor.
    let with = |cores: &str, governor: &str| {
        let script = format!(
            r#"set -e; cd /sys/devices/system; all=$(ls -d cpu/cpu[0-9]*)
            mount -t tmpfs none .; cd /sys/devices/system
            mkdir -p node/node0; echo {cores} >node/node0/cpulist
            for cpu in $all; do
                mkdir -p $cpu/cpufreq; echo {governor} >$cpu/cpufreq/scaling_governor
            done
            exec "$0" doctor --json {PORT}"#
        );
        Ran::of(Sim::new().command("unshare").args(["--mount", "sh", "-c", &script, RINGPORT]))
    };
    let ran = with("1020-1023", "powersave");
    advises(&ran, "numa", "warn", "taskset -c 1020-1023 ");
    advises(&ran, "governor", "warn", "frequency-set -g performance");
    let ran = with("0-1023", "performance");
    ["numa", "governor"].into_iter().for_each(|name| is_ok(&ran, name));
}

#[test]
fn a_narrow_slot() {
    let ran = on_port(Sim::new(), &format!("echo 4 >{CARD}/device/current_link_width"));
    advises(&ran, "pcie", "warn", "0000:f1:00.0");
}

#[test]
fn settings_that_cost_speed() {
    let with = |device_control: &str, iommu: &str, compression: &str| {
        let script = format!(
            r#"mkdir bin; PATH=$PWD/bin:$PATH
            printf '#!/bin/sh\necho "  $4     {compression}  "' >bin/mstconfig; chmod +x bin/mstconfig
            cd {CARD}/device; mkdir iommu_group; echo {iommu} >iommu_group/type
            put() {{ printf "$2" | dd of=config bs=1 seek=$1 conv=notrunc status=none; }}
            put 52 '\140'; put 96 '\020'; put 105 '{device_control}'"#
        );
        on_port(Sim::new(), &script)
    };
    let ran = with(r"\051", "DMA-FQ", "BALANCED(0)");
    advises(&ran, "read-request", "warn", "setpci -s 0000:f1:00.0 CAP_EXP+8.w=3000:7000");
    assert!(ran.stdout.contains("MaxReadReq is 512 bytes"));
    advises(&ran, "compression", "warn", "-d 0000:f1:00.0 set CQE_COMPRESSION=1");
    advises(&ran, "iommu", "warn", "iommu=pt");
    advises(&ran, "pause", "warn", "ethtool -A sim0 rx off tx off");
    let ran = with(r"\071", "identity", "AGGRESSIVE(1)");
    ["read-request", "compression", "iommu"].into_iter().for_each(|name| is_ok(&ran, name));

    let ran = on_port(Sim::new(), &format!("truncate -s 64 {CARD}/device/config; PATH=/nowhere"));
    advises(&ran, "read-request", "warn", "lspci -vv");
    advises(&ran, "compression", "warn", "query CQE_COMPRESSION");
    let ran = on_port(Sim::new().nic(Nic::Vf), ":");
    assert!(["compression", "pause"].iter().all(|name| ran.checks("name", name).is_empty()));
}

#[test]
fn a_subfunction_in_a_narrow_slot() {
    let sim = Sim::new().options(["--setup", "subfunction"]);
    let ran = on_port(sim, &format!("echo 4 >{CARD}/device/../current_link_width"));
    advises(&ran, "pcie", "warn", "0000:f1:00.0");
    assert!(ran.stdout.contains("ConnectX-5, subfunction"));
}

#[test]
fn roce_that_takes_a_udp_port() {
    let fix = "sudo devlink dev param set pci/0000:f1:00.0 name enable_roce value false cmode \
               driverinit && sudo devlink dev reload pci/0000:f1:00.0";
    assert_eq!(advises(&on_port(Sim::new(), ":"), "roce", "warn", fix), fix);
    is_ok(&on_port(Sim::new().options(["--roce", "off"]), ":"), "roce");
}

#[test]
fn a_bond_or_a_netvsc_interface_is_named() {
    for (setup, port) in [("bond", "sim-bond0"), ("azure", "sim-hv0")] {
        let ran =
            doctor(Sim::new().options(["--setup", setup]), ":", &format!("--json rdma:{port}"));
        let names_it =
            |check: &&serde_json::Value| check["detail"].as_str().unwrap().contains(port);
        let checks = ran.checks("name", "open");
        assert_eq!(checks.iter().find(names_it).unwrap()["status"], "warn");
    }
}

#[test]
fn an_mtu_that_is_too_large_or_small() {
    let ran = doctor(Sim::new().mtu(9000), ":", &format!("--json {PORT},chains=off"));
    advises(&ran, "mtu", "fail", "ip link set dev sim0 mtu 1500");
    advises(&on_port(Sim::new().mtu(576), ":"), "mtu", "warn", "ip link set dev sim0 mtu 1500");
    is_ok(&on_port(Sim::new().mtu(9000), ":"), "mtu");
}

#[test]
fn an_address_of_the_hosts() {
    let ran = on_port(Sim::new().options(["--address", "sim0=198.18.0.1/24"]), ":");
    advises(&ran, "addresses", "warn", "rdma:mlx5_0,receive=own");
}

#[test]
fn a_virtual_function_that_is_not_trusted() {
    let sim = Sim::new().nic(Nic::Vf);
    advises(&on_port(sim.clone(), ":"), "vf-trust", "warn", "trust on spoofchk off");
    // The model has no physical function, so a script answers for `ip`.
    let with = |rights: &str| {
        let folder = tempfile::tempdir().unwrap();
        let answer = format!(
            r#"[{{"vfinfo_list":[{{"vf":0,"trust":true,"spoofchk":false}},{{"vf":3,{rights}}}]}}]"#
        );
        let program = folder.path().join("ip");
        fs::write(&program, format!("#!/bin/sh\n[ $5 = pf0 ] && echo '{answer}'\n")).unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        let parent = format!("{CARD}/device/physfn");
        let first = format!(
            "mkdir -p {parent}/net/pf0; ln -s ../0000:f1:00.0 {parent}/virtfn3; \
             cp {} .; PATH=$PWD:$PATH",
            program.display()
        );
        on_port(sim.clone(), &first)
    };
    for rights in [r#""trust":false,"spoofchk":false"#, r#""trust":true,"spoofchk":true"#] {
        advises(
            &with(rights),
            "vf-trust",
            "warn",
            "sudo ip link set dev pf0 vf 3 trust on spoofchk off",
        );
    }
    is_ok(&with(r#""trust":true,"spoofchk":false"#), "vf-trust");
}

#[test]
fn a_file_port_is_not_opened() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "kept").unwrap();
    let port = format!("pcap:out={}", file.path().display());
    Ran::of(Command::new(RINGPORT).args(["doctor", &port])).exited(0);
    assert_eq!(fs::read(&file).unwrap(), b"kept");
}

#[test]
fn the_commands_mend_a_veth() {
    isolated(|| {
        veth("a", "b", 1, 1400);
        run("ethtool -K b tx on txvlan on");
        let doctor = || Ran::of(Command::new(RINGPORT).args(["doctor", "--json", "xdp:a"]));
        let mend = |name: &str, status: &str, words: &str| {
            run(advises(&doctor(), name, status, words).trim_start_matches("sudo "));
            ringport_testing::netns::wait_for(name, || {
                doctor().checks("name", name)[0]["status"] == "pass"
            });
        };
        mend("offloads", "warn", "ethtool -K b");
        mend("mtu", "warn", "mtu 1500");
        run("ip link set dev a down");
        mend("link", "fail", "ip link set dev a up");
        check_untouched("a");

        for (port, needed) in [("xdp:a", "cap_bpf"), ("packet:a", "cap_net_raw+ep"), ("a", "raw")] {
            let mut command = Command::new("setpriv");
            command.args(["--bounding-set=-all", RINGPORT, "doctor", "--json", port]);
            advises(&Ran::of(&mut command), "capabilities", "fail", needed);
        }
    });
}
