//! A packet port finishes what a veth's default offloads leave undone.
#![allow(unsafe_code)]

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use crate::end::End;
use ringport_testing::netns::{Namespace, PATIENCE, isolated, run, uninterrupted, veth};

const PIECE: libc::c_int = 1001;

/// The receiving kernel is the judge: it drops a datagram whose lengths or checksums are wrong.
#[test]
fn super_frames_and_half_done_checksums_come_out_as_a_wire_would_carry_them() {
    for (near, far, prefix) in
        [("198.18.0.1", "198.18.0.2", "24"), ("2001:2::1", "2001:2::2", "64 nodad")]
    {
        isolated(|| {
            let host = |name: &str, address: &str, other: &str| {
                let namespace = Namespace::new().unwrap();
                veth(name, "host", 1, 1500);
                run(&format!("ip link set host netns {}", namespace.path()));
                namespace.enter(|| {
                    std::fs::write("/proc/sys/net/ipv6/conf/host/disable_ipv6", "0").unwrap();
                    run("ip link set host address 02:00:00:00:00:02 up");
                    run(&format!("ip address add {address}/{prefix} dev host"));
                    run(&format!("ip neighbour add {other} lladdr 02:00:00:00:00:02 dev host"));
                    ringport_testing::netns::wait_until_up("host");
                    UdpSocket::bind((address, 9)).unwrap()
                })
            };
            let (sender, receiver) = (host("left", near, far), host("right", far, near));
            receiver.set_read_timeout(Some(PATIENCE)).unwrap();
            let (fd, size) = (sender.as_raw_fd(), std::ptr::from_ref(&PIECE).cast());
            // SAFETY: the kernel reads one live integer.
            let set = unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, size, 4) };
            assert_eq!(set, 0);
            let (mut left, mut right) =
                (End::open("packet:left,receive=all"), End::open("packet:right"));

            for len in [1, 1000, 1001, 1002, 1500, 2002, 30_000, 60_001] {
                let payload: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
                sender.send_to(&payload, (far, 9)).unwrap();
                let mut frames = Vec::new();
                for piece in payload.chunks(PIECE as usize) {
                    while frames.is_empty() {
                        frames.extend(left.take(1).into_iter().filter(|frame| frame[0] == 2).rev());
                    }
                    right.send(&[frames.pop().unwrap()]);
                    let mut room = [0; 2000];
                    let received = uninterrupted(|| receiver.recv(&mut room)).unwrap();
                    assert!(&room[..received] == piece, "a piece of {len} bytes was changed");
                }
                assert!(frames.is_empty());
            }
        });
    }
}
