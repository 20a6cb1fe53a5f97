//! Sleeping on a receive queue.

use std::time::Duration;

use ringport::{Burst, ErrorKind, RxQueue};
use ringport_sim::Sim;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::*;

fn readable(rx: &RxQueue) -> bool {
    let fd = rx.wake_fd().unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn no_wake_up_is_lost_in_any_order_of_arming_arriving_and_reading() {
    on_each_path(Sim::new(), |model, path| {
        let (mut rig, mut random) =
            (Rig::open(model, &format!("{path},rx-ring=64")), fastrand::Rng::with_seed(1));
        let (mut waiting, mut sleeps) = (std::collections::VecDeque::new(), 0);
        let mut burst = Burst::with_capacity(5);
        for _ in 0..3000 {
            let frames = rig.frames(vec![60; random.usize(1..12)]);
            match random.u8(..4) {
                0 if waiting.len() < 30 => {
                    rig.inject(&frames);
                    waiting.extend(frames);
                }
                1 => {
                    assert_eq!(rig.rx.arm().unwrap(), waiting.is_empty());
                    model.step();
                    if waiting.is_empty() && random.bool() {
                        assert!(rig.rx.arm().unwrap() && !readable(&rig.rx));
                        frames.iter().for_each(|frame| model.inject(0, frame));
                        model.step();
                        assert!(readable(&rig.rx));
                        waiting.extend(frames);
                        sleeps += 1;
                    }
                }
                _ => {
                    rig.recv(&mut burst);
                    burst
                        .drain()
                        .for_each(|packet| assert_eq!(Some(packet.to_vec()), waiting.pop_front()));
                }
            }
        }
        assert!(sleeps > 50);
        rig.finish();
    });
}

#[test]
fn a_fault_wakes_the_sleeper_and_an_empty_ring_forbids_sleep() {
    on_each_path(Sim::new(), |model, path| {
        let mut rig = Rig::with_pool(model, &format!("{path},rx-ring=16"), pool(17));
        assert!(rig.rx.arm().unwrap());
        model.fault("receive-error");
        rig.inject(&[vec![2; 60]]);
        assert!(readable(&rig.rx) && !rig.rx.arm().unwrap());
        let mut held = Vec::new();
        for _ in 0..4 {
            held.extend(rig.recv_all(32));
            rig.inject(&vec![vec![2; 60]; 16]);
        }
        assert!(held.len() == 17 && !rig.rx.arm().unwrap());
        drop(held);
        assert!(rig.rx.arm().unwrap());
        rig.finish();
    });
}

#[test]
fn moderation_holds_a_wake_up_for_a_count_or_a_time() {
    on_each_path(Sim::new(), |model, path| {
        let mut rig = Rig::open(model, path);
        let error = rig.rx.set_moderation(8, Duration::from_secs(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        rig.rx.set_moderation(8, Duration::from_micros(500)).unwrap();
        for by_count in [true, false] {
            assert!(rig.rx.arm().unwrap());
            rig.inject(&vec![vec![2; 60]; 7]);
            assert!(!readable(&rig.rx));
            if by_count {
                rig.inject(&[vec![2; 60]])
            } else {
                model.advance(Duration::from_micros(501))
            }
            assert!(readable(&rig.rx));
            rig.recv_all(16);
        }
        rig.finish();
    });
}
