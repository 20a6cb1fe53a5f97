//! smoltcp on Ringport, against the kernel's TCP in a namespace of the test's own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::{Command, Stdio};
use std::thread;

use ringport::{ErrorKind, Pool, Port, SmoltcpDevice};
use ringport_sim::{Flow, Sim, require};
use smoltcp::phy::{Device, RxToken, TxToken};
use smoltcp::time::Instant;

use ringport_testing::built::{Server, example};
use ringport_testing::netns::{PATIENCE, isolated, run, uninterrupted, veth, wait_for};

const BLOCK: usize = 100_000;
const BLOCKS: u64 = 1000;

/// Sends 100 MB through the kernel's `interface`, and reads every byte back.
fn exchange(mut server: Command, port: &str, interface: &str) {
    server.args([port, "198.18.0.2/24", "1"]).stdout(Stdio::piped());
    let mut server = Server(server.spawn().unwrap());
    let mut lines = BufReader::new(server.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "listening on 198.18.0.2 port 7");
    run(&format!("ip address add 198.18.0.1/24 dev {interface}"));
    run(&format!("ip link set dev {interface} up"));

    let mut noise = vec![0; BLOCK + BLOCKS as usize];
    fastrand::Rng::with_seed(7).fill(&mut noise);
    let blocks = || noise.windows(BLOCK).take(BLOCKS as usize);
    let stream = TcpStream::connect_timeout(&"198.18.0.2:7".parse().unwrap(), PATIENCE).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            blocks().for_each(|block| (&stream).write_all(block).unwrap());
            stream.shutdown(Shutdown::Write).unwrap();
        });
        let mut echoed = vec![0; BLOCK];
        for (number, block) in blocks().enumerate() {
            (&stream).read_exact(&mut echoed).unwrap();
            assert!(echoed == block, "block {number} came back changed");
        }
        assert_eq!(uninterrupted(|| (&stream).read(&mut echoed)).unwrap(), 0);
    });
    wait_for("the server to end", || server.0.try_wait().unwrap().is_some());
    assert!(lines.next().unwrap().starts_with("echoed 100000000 bytes"));
    assert!(server.0.wait().unwrap().success());
}

#[test]
fn the_kernel_exchanges_100_mb_over_the_models_tap_wire() {
    if require(std::path::Path::new("/dev/net/tun").exists(), "/dev/net/tun") {
        let server = Sim::new().wire("tap:wire0").options(["--quiet"]).command(example("tcp_echo"));
        isolated(|| exchange(server, "rdma:mlx5_0", "wire0"));
    }
}

#[test]
fn the_kernel_exchanges_100_mb_over_xdp() {
    let server = Command::new(example("tcp_echo"));
    isolated(|| {
        veth("kernel0", "stack0", 1, 1500);
        run("ethtool -K kernel0 tx off txvlan off");
        exchange(server, "xdp:stack0", "kernel0");
    });
}

#[test]
fn the_device_joins_chains_holds_back_when_full_and_reports_removal() {
    Sim::new().mtu(9000).run(|model| {
        let (pool, now) = (Pool::builder(1024).build().unwrap(), Instant::ZERO);
        let spec = "rdma:mlx5_0,receive=all,rx-ring=16,tx-ring=16";
        let (port, mut queues) = Port::builder(spec).open(&pool).unwrap();
        let mut device = SmoltcpDevice::new(&port, &pool, queues.rx.remove(0), queues.tx.remove(0));
        assert_eq!(device.capabilities().max_transmission_unit, 2048);

        let frames = [60, 9000, 2048].map(|len| Flow::new().frame(1, len));
        frames.iter().for_each(|frame| model.inject(0, frame));
        model.step();
        while let Some((arrived, reply)) = device.receive(now) {
            arrived.consume(|frame| reply.consume(frame.len(), |out| out.copy_from_slice(frame)));
        }
        device.flush().unwrap();
        model.step();
        assert!(model.take_sent(0) == frames);

        let mut written = Vec::new();
        while let Some(token) = device.transmit(now) {
            written.push(Flow::new().frame(written.len() as u64, 60));
            token.consume(60, |out| out.copy_from_slice(written.last().unwrap()));
            assert!(written.len() < 200, "a full ring must hold the stack back");
        }
        assert!(!device.arm().unwrap());
        for _ in 0..written.len() {
            model.step();
            device.flush().unwrap();
        }
        assert!(model.take_sent(0) == written && device.arm().unwrap());

        model.fault("remove,port=0");
        model.step();
        while port.poll_event().is_some() {}
        assert!(device.receive(now).is_none());
        assert_eq!(device.flush().unwrap_err().kind(), ErrorKind::Removed);
    });
}
