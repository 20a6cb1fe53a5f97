//! Each fault does what it says, when it says.

use crate::client::peek;
use crate::rig::*;
use crate::{send, steering};
use ringport_sim::{Flow, Model, RingState, Sim};
use std::time::Duration;

#[test]
fn a_send_error_is_followed_by_flushes_until_a_reset() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let sender = rig.sender();
        for place in 0..5 {
            model.fault(&format!("send-error,port=0,after={place}"));
            (0..5).for_each(|_| sender.post(rig.buffer(60), 0));
            model.step();
            assert_eq!(
                statuses(sender.cq),
                [vec![PROTECTION_ERROR], vec![FLUSHED; 4 - place]].concat()
            );
            assert_eq!(
                (model.take_sent(0).len(), model.send_rings(0)[0].state),
                (place, RingState::Error)
            );
            assert_eq!(int!(modify_qp(sender.qp, 3, false)), libc::EINVAL);
            sender.restart();
        }
        assert_eq!((model.send_rings(0)[0].resets, model.report().faults["send-error"]), (5, 5));
    });
}

#[test]
fn a_receive_error_halts_the_queue_unless_the_frame_was_only_too_long() {
    let halted = |error: usize| vec![0, error, FLUSHED, FLUSHED];
    for (faults, expected) in [
        (&["receive-error,after=1"][..], halted(PROTECTION_ERROR)),
        (&["receive-error=1,after=1"], vec![0, LENGTH_ERROR, 0]),
        (&["receive-error=1,after=1", "long-frame-halts"], halted(LENGTH_ERROR)),
    ] {
        faults.iter().fold(Sim::new(), |sim, fault| sim.fault(fault)).run(|model| {
            let rig = Rig::open(0);
            let receiver = rig.catch_all(4);
            (0..3).for_each(|_| model.inject(0, &Flow::new().frame(0, 60)));
            model.step();
            assert_eq!(statuses(receiver.cq), expected);
            assert_eq!([0, 1].map(|state| int!(modify_wq(receiver.wq, state))), [0, 0]);
            receiver.fill(&rig, 1);
            model.inject(0, &Flow::new().frame(9, 60));
            model.step();
            assert_eq!(receiver.frames(), [Flow::new().frame(9, 60)]);
        });
    }
}

#[test]
fn stalls_and_late_completions_end_on_time() {
    for (fault, sent_early) in [("send-stall,for=5ms", 0), ("late-completions=5ms", 1)] {
        Sim::new().fault(fault).run(|model| {
            let rig = Rig::open(0);
            let sender = rig.sender();
            sender.post(rig.buffer(60), SIGNALED);
            model.step();
            model.advance(Duration::from_micros(4999));
            assert_eq!((model.counters(0).sent, poll(sender.cq).len()), (sent_early, 0));
            model.step();
            assert_eq!((model.counters(0).sent, poll(sender.cq).len()), (1, 1));
        });
    }
}

#[test]
fn a_lasting_stall_ends_with_a_reset() {
    Sim::new().fault("send-stall").run(|model| {
        let rig = Rig::open(0);
        let sender = rig.sender();
        for sent in 0..2 {
            sender.post(rig.buffer(60), SIGNALED);
            model.step();
            model.advance(Duration::from_secs(5));
            assert_eq!(model.counters(0).sent, sent);
            sender.restart();
        }
        assert_eq!(model.counters(0).send_dropped.abandoned, 1);
    });
}

#[test]
fn the_chosen_command_fails_once() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        model.fault("command-error=28,port=0,after=2");
        let made = [(); 4].map(|()| rig.register(rig.pd, 1));
        assert_eq!(made.map(Result::err), [None, None, Some(libc::ENOSPC), None]);
        model.fault("modify-error");
        model.fault("destroy-error=5");
        let wq = rig
            .own("destroy_wq", object!(create_wq(rig.pd, rig.cq(4, false, 0), 4, 1, 0, 0)))
            .unwrap();
        assert_eq!([1, 1].map(|state| int!(modify_wq(wq, state))), [libc::ENOMEM, 0]);
        assert_eq!([rig.destroy(wq), rig.destroy(wq)], [libc::EIO, 0]);
    });
}

#[test]
fn missing_privileges_give_the_kernels_errno() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let receiver = rig.receiver(0);
        model.fault("no-cap-net-raw");
        assert_eq!(rig.rule(receiver.qp, 0, false, &[]), Err(libc::EPERM));
        assert_eq!(object!(create_qp(rig.pd, receiver.cq, 4)), Err(libc::EPERM));
        model.fault("memlock=3M");
        assert_eq!([(); 2].map(|()| rig.register(rig.pd, 1).err()), [None, Some(libc::ENOMEM)]);
        model.fault("memlock=0");
        assert_eq!(rig.register(rig.pd, 1), Err(libc::EPERM));
        model.fault("no-access");
        assert!(object!(open_device(1)).is_err());
        model.clear_faults();
        assert!(rig.register(rig.pd, 1).is_ok() && rig.rule(receiver.qp, 0, false, &[]).is_ok());
    });
}

#[test]
fn the_missed_frame_counter_wraps_and_can_be_unreadable() {
    Sim::new().fault("out-of-buffer=0xfffffffe").run(|model| {
        let read = || {
            std::fs::read_to_string(
                "/sys/class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer",
            )
            .ok()
        };
        assert_eq!(read().unwrap(), "4294967294\n");
        let rig = Rig::open(0);
        rig.catch_all(0);
        (0..5).for_each(|_| model.inject(0, &Flow::new().frame(0, 60)));
        model.step();
        model.fault("counter-unreadable,after=1");
        assert_eq!(
            [read(), read(), read()],
            [Some("3\n".to_owned()), None, Some("3\n".to_owned())]
        );
    });
}

/// Uses every feature once, and gives what came of each.
fn observe(model: &Model) -> Vec<(&'static str, Vec<u8>)> {
    let rig = Rig::open(0);
    let receiver = rig.receiver_with(rig.cq(64, false, 0), 1, true, 0);
    rig.rule(rig.rss(receiver.table, 3, 40).unwrap(), 0, false, &[steering::tag(5)]).unwrap();
    let buffer = rig.buffer(96);
    receiver.post(&[buffer]);
    model.inject(0, &Flow::new().vlan(7).frame(0, 100));
    model.step();
    let entry = receiver.entry(0);
    let on_time = entry[48..56] == word!(read_clock(rig.context)).to_be_bytes();
    let sent = |post: &dyn Fn(&Sender)| {
        post(&rig.sender());
        model.step();
        model.take_sent(0)
    };
    let (udp, tcp) = (Flow::new().frame(0, 100), Flow::new().tcp());
    let segments = sent(&|sender| send::post_tso(&rig, sender, tcp, &tcp.frame(0, 300), 200));
    let paced = sent(&|sender| {
        int!(limit_rate(sender.qp, 1));
        (0..2).for_each(|_| sender.post(rig.holding(&udp), 0));
    });
    vec![
        ("checksum-verdict", entry[28..29].to_vec()),
        ("hash", entry[12..16].to_vec()),
        ("mark", entry[56..60].to_vec()),
        ("pacing", paced.concat()),
        ("payload", peek(buffer.address, 96)),
        ("send-checksum", sent(&|sender| sender.post(rig.holding(&udp), CHECKSUMS)).concat()),
        ("timestamp", vec![on_time.into()]),
        ("tso", segments[1][38..42].to_vec()),
        (
            "vlan-insert",
            sent(&|sender| sender.submit(0x0a, true, &send::tagged(&rig, 7, &udp))).concat(),
        ),
        ("vlan-strip", entry[30..32].to_vec()),
    ]
}

#[test]
fn corrupting_a_feature_changes_that_feature_alone() {
    Sim::new().run(|model| {
        let sound = observe(model);
        for (feature, _) in &sound {
            model.fault(&format!("corrupt={feature}"));
            let changed: Vec<&str> = observe(model)
                .iter()
                .filter(|found| !sound.contains(found))
                .map(|(name, _)| *name)
                .collect();
            assert_eq!(changed, [*feature]);
            model.clear_faults();
        }
    });
}

#[test]
fn random_faults_repeat_with_the_seed_and_a_client_can_ride_through() {
    Sim::new().seed(7).fault("random,every=20").run(|model| {
        let rig = Rig::open(0);
        let (sender, receiver) = (rig.sender(), rig.catch_all(1));
        let retry = |change: &dyn Fn() -> i32| assert!(change() == 0 || change() == 0);
        for _ in 0..3000 {
            model.inject(0, &Flow::new().frame(0, 60));
            sender.post(rig.buffer(60), SIGNALED);
            model.step();
            model.advance(Duration::from_millis(1));
            if statuses(sender.cq) != [0] {
                (0..=3).for_each(|state| retry(&|| int!(modify_qp(sender.qp, state, state == 1))));
            }
            if statuses(receiver.cq) != [0] {
                (0..=1).for_each(|state| retry(&|| int!(modify_wq(receiver.wq, state))));
            }
            receiver.fill(&rig, 1);
        }
        let (report, counters) = (model.report(), model.counters(0));
        assert_eq!(
            (
                counters.delivered + counters.dropped.total(),
                counters.sent + counters.send_dropped.total()
            ),
            (3000, 3000)
        );
        // Link down, modify error, receive error, send error and stall, on any machine.
        assert_eq!(Vec::from_iter(report.faults.into_values()), [37, 38, 108, 69, 35]);
    });
}
