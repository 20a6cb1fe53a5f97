//! Which frames a port takes, and which the kernel keeps.

use std::net::UdpSocket;

use crate::end::{End, for_each_kind};
use ringport_testing::netns::wire::{SOMEONE, Wire, frame};
use ringport_testing::netns::{
    PATIENCE, check_untouched, isolated, run, uninterrupted, veth, wait_for,
};

const HOST: [u8; 6] = [2, 0, 0, 0, 0, 9];

/// A socket of the host's, which gets the test frames that the kernel keeps.
fn host_socket() -> UdpSocket {
    run("ip link set right address 02:00:00:00:00:09");
    run("ip address add 198.19.0.1/15 dev right");
    let socket = UdpSocket::bind("198.19.0.1:9").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// With the IP checksum that the kernel insists on.
fn datagram(to: [u8; 6], number: u16) -> Vec<u8> {
    let mut bytes = frame(to, &[], number, 60);
    let words = bytes[14..34].chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]));
    let checksum = !(words.sum::<u32>() % 0xffff) as u16;
    bytes[24..26].copy_from_slice(&checksum.to_be_bytes());
    bytes
}

fn next_frame(end: &mut End) -> Vec<u8> {
    let mut frames = Vec::new();
    wait_for("a frame", || {
        frames = end.arrived();
        !frames.is_empty()
    });
    assert_eq!(frames.len(), 1);
    frames.remove(0)
}

fn next_flow(socket: &UdpSocket) -> u16 {
    uninterrupted(|| socket.recv_from(&mut [0; 64])).unwrap().1.port()
}

#[test]
fn own_takes_its_addresses_copies_groups_and_leaves_the_rest() {
    for_each_kind(2, 1500, |spec| {
        let (host, wire) = (host_socket(), Wire::new("left"));
        let macs: Vec<_> = (0..128).map(|n| [2, 1, 2, 3, n, 5]).collect();
        let keys: String = (0..128).map(|n| format!(",mac=02:01:02:03:{n:02x}:05")).collect();
        let mut end = End::open(&spec(&format!("right,queues=2{keys}")));
        let near_misses = (0..6).map(|at| {
            let mut mac = macs[0];
            mac[at] ^= 0x80;
            mac
        });
        near_misses.for_each(|to| wire.send(&datagram(to, 1)));
        wire.send(&datagram(HOST, 2));
        assert_eq!(next_flow(&host), 2);
        let ours = macs.iter().copied().chain([[0xff; 6], [1, 0, 0x5e, 0, 0, 1]]);
        let frames: Vec<_> = ours.map(|to| datagram(to, 3)).collect();
        frames.iter().for_each(|frame| wire.send(frame));
        end.expect(&frames);
        assert_eq!([next_flow(&host), next_flow(&host)], [3, 3]);
        end.close();
        check_untouched("right");
    });
}

#[test]
fn rules_decide_between_the_port_the_kernel_and_nobody_and_can_change() {
    for_each_kind(1, 1500, |spec| {
        let (host, wire) = (host_socket(), Wire::new("left"));
        let rules = "rule=udp src port 1 => drop,rule=udp src port 2 => kernel,rule=udp src port 3 => accept";
        let mut end = End::open(&spec(&format!("right,receive=none,{rules}")));
        let is_xdp = end.port.info().backend == "xdp";
        let frames = [1, 2, 3, 4].map(|flow| datagram(HOST, flow));
        frames.iter().for_each(|frame| wire.send(frame));
        assert_eq!(next_frame(&mut end), frames[2]);
        // A packet port cannot keep frames from the kernel.
        let kept: &[u16] = if is_xdp { &[2, 4] } else { &[1, 2, 3, 4] };
        kept.iter().for_each(|&flow| assert_eq!(next_flow(&host), flow));
        assert_eq!(end.port.stats().rx.drops.get(ringport::DropReason::RxRule), 1);

        end.port.set_rules(["udp src port 4 => accept".parse().unwrap()]).unwrap();
        frames.iter().for_each(|frame| wire.send(frame));
        assert_eq!(next_frame(&mut end), frames[3]);
        assert_eq!([(); 3].map(|()| next_flow(&host)), [1, 2, 3]);
        end.close();
        check_untouched("right");
    });
}

#[test]
fn by_default_a_port_has_an_address_of_its_own_and_the_host_keeps_its_traffic() {
    for_each_kind(1, 1500, |spec| {
        let (host, wire, mut end) = (host_socket(), Wire::new("left"), End::open(&spec("right")));
        let ours = datagram(end.port.info().mac.unwrap().0, 2);
        wire.send(&datagram(HOST, 1));
        wire.send(&ours);
        assert_eq!(next_flow(&host), 1);
        end.expect(&[ours]);
    });
}

#[test]
fn all_is_promiscuous_and_keeps_frames_from_the_kernel_or_says_that_it_cannot() {
    for_each_kind(1, 1500, |spec| {
        let (host, wire) = (host_socket(), Wire::new("left"));
        let mut end = End::open(&spec("right,receive=all"));
        assert!(run("ip -details link show right").contains("promiscuity 1 "));
        let frames = [datagram(HOST, 1), datagram(SOMEONE, 2)];
        frames.iter().for_each(|frame| wire.send(frame));
        end.expect(&frames);
        let warned = end.port.info().warnings.iter().any(|text| text.contains("from the kernel"));
        assert_eq!(warned, end.port.info().backend == "packet");
        end.close();
        check_untouched("right");
        wire.send(&datagram(HOST, 3));
        assert_eq!(next_flow(&host), if warned { 1 } else { 3 });
    });
}

#[test]
fn none_takes_nothing() {
    isolated(|| {
        veth("left", "right", 1, 1500);
        let (host, wire) = (host_socket(), Wire::new("left"));
        for spec in ["xdp:right,receive=none", "packet:right,receive=none"] {
            let mut end = End::open(spec);
            wire.send(&datagram([0xff; 6], 1));
            assert_eq!(next_flow(&host), 1);
            assert!(end.arrived().is_empty());
        }
    });
}

#[test]
fn outgoing_frames_are_ignored_unless_asked_for() {
    isolated(|| {
        veth("left", "right", 1, 1500);
        let frames = [1, 2, 3].map(|flow| frame([0xff; 6], &[[0x88a8, 7]], flow, 64));
        for (keys, first_seen) in [
            ("packet:right,receive=copy", 2),
            ("packet:right,receive=copy,queues=3", 2),
            ("packet:right", 2),
            ("xdp:right", 2),
            ("packet:right,receive=copy,outgoing=on", 1),
            ("packet:right,receive=copy,outgoing=on,queues=3", 1),
        ] {
            let mut end = End::open(keys);
            end.send(&frames[..1]);
            Wire::new("right").send(&frames[1]);
            Wire::new("left").send(&frames[2]);
            end.expect(&frames[first_seen..]);
        }
    });
}

#[test]
fn loopback_frames_are_seen_once() {
    isolated(|| {
        run("ip link set lo up");
        let (mut end, frames) =
            (End::open("packet:lo,receive=copy"), [frame(SOMEONE, &[], 1, 60_000)]);
        Wire::new("lo").send(&frames[0]);
        end.expect(&frames);
        end.send(&frames);
        end.expect(&frames);
    });
}
