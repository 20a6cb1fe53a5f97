//! A packet port on kernels older than the one that runs the tests. Each test has its own thread
//! answer as they would.
#![allow(unsafe_code)]

use ringport::Event;

use crate::end::End;
use ringport_testing::kernel::refuse_fan_out;
use ringport_testing::netns::wire::{SOMEONE, Wire, frame};
use ringport_testing::netns::{isolated, run, veth, wait_until_up};
use ringport_testing::tunnels::{Flow, Ip, TCP, UDP};

#[test]
fn queues_share_every_frame_once_where_the_kernel_will_not_fan_out() {
    for keys in ["receive=all", "mac=2:0:0:0:0:2"] {
        isolated(|| {
            veth("left", "right", 1, 1500);
            run("ip link set right down");
            refuse_fan_out();
            let mut end = End::open(&format!("packet:right,queues=3,{keys}"));
            assert!(end.port.info().warnings.iter().any(|it| it.contains("socket filter")));
            run("ip link set right up");
            ["left", "right"].into_iter().for_each(wait_until_up);
            let wire = Wire::new("left");
            let counts =
                |end: &End| Vec::from_iter(end.rx.iter().map(|it| it.stats().totals.packets));
            let mut pass = |frames: Vec<Vec<u8>>| {
                let before = counts(&end);
                frames.iter().for_each(|frame| wire.send(frame));
                end.expect(&frames);
                counts(&end).iter().zip(before).filter(|&(&now, before)| now > before).count()
            };
            for (protocol, ip) in [(TCP, Ip::V4(1, 1)), (UDP, Ip::V4(1, 1)), (TCP, Ip::V6)] {
                let flow = |port| Flow { protocol, port, ip, tunnel: None };
                assert_eq!(pass((0..60).map(|port| flow(port).frame(0, 0, &[1])).collect()), 3);
                assert_eq!(pass(flow(7).frames(&[1; 300], 10)), 1);
                // A filter that read past the end of a frame would drop it.
                let whole = flow(7).frame(0, 0, &[1; 30]);
                pass((14..whole.len()).map(|len| whole[..len].to_vec()).collect());
            }
        });
    }
}

#[test]
fn missed_frames_are_explained_where_the_kernel_drops_udp_super_frames() {
    const UNAME26: libc::c_ulong = 0x2_0000;
    for is_old in [false, true] {
        isolated(|| {
            veth("left", "right", 1, 1500);
            // SAFETY: the call takes no pointers, and changes what `uname` tells this thread.
            assert!(!is_old || unsafe { libc::personality(UNAME26) } >= 0);
            let (wire, end) = (Wire::new("left"), End::open("packet:right,receive=all,rx-ring=16"));
            let explanations = || {
                let events = std::iter::from_fn(|| end.port.poll_event());
                events
                    .filter(|it| matches!(it, Event::Warning(text) if text.contains("6.2")))
                    .count()
            };
            assert_eq!(explanations(), 0);
            (0..20).for_each(|number| wire.send(&frame(SOMEONE, &[], number, 60)));
            ringport_testing::netns::wait_for("the drops", || {
                end.port.stats().rx.drops.total() == 4
            });
            assert_eq!((explanations(), explanations()), (is_old.into(), 0));
        });
    }
}
