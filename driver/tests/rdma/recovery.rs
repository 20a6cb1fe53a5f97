//! Queues that fail, stall or vanish.

use std::time::Duration;

use ringport::{Burst, Direction, DropReason, ErrorKind, Event, FaultKind, Packet, Port};
use ringport_sim::{Compression, Flow, Model, Nic, RingState, Sim};

use crate::rig::*;

fn wait_for_receive_ring(rig: &mut Rig, resets: u64) {
    rig.until("the receive queue is reset", |rig| {
        assert!(rig.recv_all(8).is_empty());
        rig.rx.stats().resets == resets
    });
    assert_eq!(rig.model.receive_rings(0)[0].state, RingState::Ready);
}

#[test]
fn a_send_error_at_every_ring_position_a_thousand_times() {
    on_each_card_and_path(|model, path| {
        let mut rig = Rig::open(model, &format!("{path},tx-ring=16,multi-packet-send=off"));
        // A reset returns the ring to its first slot, so a lead-in sets the position.
        for (round, place) in (1..=1000).zip((0..70usize).cycle()) {
            let (lead, lost) = (place.saturating_sub(round % 8), 10 - place.min(round % 8) as u64);
            let frames = rig.frames([60; 80]);
            assert_same(&rig.send_all(rig.packets(&frames[..lead])), &frames[..lead]);
            // The recovery call itself fails once, at each of its four steps in turn.
            if round <= 70 {
                model.fault(&format!("modify-error,after={}", round % 4));
            }
            model.fault(&format!("send-error=4,after={}", place - lead));
            let dropped = rig.dropped(DropReason::TxError);
            assert_same(&rig.send_all(rig.packets(&frames[lead..lead + 10])), &frames[lead..place]);
            rig.until("the send queue is reset", |rig| {
                rig.tx.reclaim().is_ok() && rig.tx.stats().resets == round as u64
            });
            assert_eq!(rig.dropped(DropReason::TxError) - dropped, lost);
        }
        rig.finish();
    });
}

#[test]
fn a_send_error_among_sessions_and_chains_loses_only_what_follows_it() {
    for nic in [Nic::Cx4, Nic::Cx5] {
        on_each_path(Sim::new().nic(nic).mtu(9000), |model, path| {
            let mut rig = Rig::open(model, &format!("{path},rx-ring=16"));
            for place in 0..6 {
                let frames = rig.frames([60, 61, 5000, 62, 63, 64, 9000, 4097, 65]);
                let (before, dropped) = (rig.port.stats().tx, rig.dropped(DropReason::TxError));
                model.fault(&format!("send-error=2,after={place}"));
                let sent = rig.send_all(rig.packets(&frames));
                assert_same(&sent, &frames[..sent.len()]);
                assert!((place..9).contains(&sent.len()));
                assert_eq!(rig.dropped(DropReason::TxError) - dropped, 9 - sent.len() as u64);
                assert_eq!(rig.port.stats().tx.bytes - before.bytes, sent.concat().len() as u64);
            }
            rig.finish();
        });
    }
}

#[test]
fn the_first_error_is_reported_and_not_its_flushes() {
    on_each_path(Sim::new(), |model, path| {
        let mut rig = Rig::open(model, &format!("{path},multi-packet-send=off"));
        for (syndrome, place) in [(4, 3), (2, 5)] {
            let frames = rig.frames([60; 10]);
            model.fault(&format!("send-error={syndrome},after={place}"));
            model.fault(&format!("receive-error={syndrome},after={place}"));
            rig.send_all(rig.packets(&frames));
            rig.inject(&frames);
            rig.recv_all(16);
            for side in [Direction::Rx, Direction::Tx] {
                let Some(Event::QueueFault { direction, queue: 0, fault, count: 1, .. }) =
                    rig.port.poll_event()
                else {
                    panic!("no event for {side:?}");
                };
                assert_eq!(
                    (direction, fault.kind, fault.syndrome, fault.descriptor),
                    (side, FaultKind::Error, syndrome, place)
                );
            }
            assert_eq!(rig.port.poll_event(), None);
        }
        for stats in [rig.rx.stats(), rig.tx.stats()] {
            assert!(
                stats
                    .first_fault
                    .unwrap()
                    .to_string()
                    .starts_with("protection error at descriptor 3")
            );
        }
        rig.finish();
    });
}

/// Fails the frame at `place` of a batch, with the pool empty or the repair failing as asked.
fn receive_error(rig: &mut Rig, lengths: &[usize], place: usize, trouble: usize) {
    let (frames, resets) = (rig.frames(lengths.iter().copied()), rig.rx.stats().resets);
    rig.recv_all(1);
    rig.model.fault(&format!("receive-error=4,after={place}"));
    if let Some(step) = (trouble % 3).checked_sub(1) {
        rig.model.fault(&format!("modify-error,after={step}"));
    }
    let mut held: Vec<Packet> =
        std::iter::from_fn(|| rig.pool.alloc().filter(|_| trouble >= 3)).collect();
    rig.inject(&frames);
    let packets = rig.recv_all(1 + place % 7);
    assert_same(&packets.iter().map(Packet::to_vec).collect::<Vec<_>>(), &frames[..place]);
    held.extend(packets);
    wait_for_receive_ring(rig, resets + 1);
    drop(held);
    rig.check_buffers();
}

#[test]
fn a_receive_error_at_every_position_in_runs_with_an_empty_pool_and_a_failing_repair() {
    on_each_path(Sim::new().compression(Compression::FixedWrapping(9)), |model, path| {
        let mut rig = Rig::with_pool(model, &format!("{path},rx-ring=32"), pool(80));
        for (lead, trouble) in (0..32).flat_map(|lead| (0..6).map(move |trouble| (lead, trouble))) {
            (0..2).for_each(|half| rig.reflect(vec![60; (lead + half) / 2], 32));
            receive_error(&mut rig, &[70; 24], (5 * lead + trouble) % 24, trouble);
        }
        assert_eq!(rig.dropped(DropReason::RxError), 32 * 6);
        rig.finish();
    });
}

#[test]
fn a_receive_error_among_chains_and_strides() {
    for nic in [Nic::Cx5, Nic::Cx6] {
        on_each_path(
            Sim::new().nic(nic).mtu(9000).compression(Compression::Fixed(4)),
            |model, path| {
                let mut rig = Rig::with_pool(model, &format!("{path},rx-ring=64"), pool(600));
                let lengths = [9000, 60, 4097, 8000, 61, 62, 9018, 2049];
                for (place, trouble) in
                    (0..8).flat_map(|place| (0..6).map(move |trouble| (place, trouble)))
                {
                    receive_error(&mut rig, &lengths, place, trouble);
                }
                rig.finish();
            },
        );
    }
}

#[test]
fn over_long_frames_reset_nothing_unless_the_card_halts() {
    on_each_path(Sim::new().mtu(9000), |model, path| {
        let mut rig = Rig::open(model, &format!("{path},chains=off,rx-ring=32"));
        assert!(rig.port.info().warnings.iter().any(|warning| warning.contains("over 2048 bytes")));
        for _ in 0..10 {
            let frames = rig.frames([2048, 2049, 60, 9000, 9000, 61, 62]);
            rig.inject(&frames);
            let good: Vec<_> = frames.into_iter().filter(|frame| frame.len() <= 2048).collect();
            assert_same(&rig.recv_frames(3), &good);
        }
        let stats = rig.rx.stats();
        assert_eq!(
            (rig.dropped(DropReason::RxTooLong), stats.resets, stats.first_fault),
            (30, 0, None)
        );

        model.fault("long-frame-halts");
        let frames = rig.frames([60, 3000, 60]);
        rig.inject(&frames);
        assert_same(&rig.recv_frames(3), &frames[..1]);
        wait_for_receive_ring(&mut rig, 1);
        assert_eq!(
            (rig.dropped(DropReason::RxTooLong), rig.rx.stats().first_fault.unwrap().syndrome),
            (31, 1)
        );
        rig.finish();
    });
}

#[test]
fn other_queues_keep_running_while_one_is_down() {
    on_each_path(Sim::new(), |model, path| {
        let pool = pool(4096).build().unwrap();
        let (port, mut queues) =
            Port::builder(format!("rdma:mlx5_0,receive=all,queues=2,{path}")).open(&pool).unwrap();
        let mut reflect = |first_port: u16, count: u16| {
            (0..count).for_each(|place| {
                model.inject(0, &Flow::new().ports(first_port + place, 9).frame(0, 60))
            });
            model.step();
            let mut burst = Burst::with_capacity(256);
            let counts = [0, 1].map(|queue| {
                queues.rx[queue].recv(&mut burst).unwrap();
                queues.tx[queue].send(&mut burst).unwrap()
            });
            model.step();
            assert_eq!(model.take_sent(0).len(), counts.iter().sum::<usize>());
            counts
        };
        let healthy = reflect(0, 100);
        model.fault("receive-error");
        model.fault("modify-error,every=1");
        assert_eq!(reflect(0, 1), [0, 0]);
        let failed =
            port.stats().rx_queues.iter().position(|queue| queue.first_fault.is_some()).unwrap();
        let meanwhile = reflect(0, 100);
        assert_eq!((meanwhile[failed], meanwhile[1 - failed]), (0, healthy[1 - failed]));
        model.clear_faults();
        std::thread::sleep(Duration::from_millis(110));
        reflect(0, 0);
        assert_eq!(reflect(0, 100), healthy);
        model.while_running(|| drop((port, queues)));
        assert_eq!(pool.stats().in_use, 0);
    });
}

#[test]
fn a_stalled_send_queue_is_reset_at_its_deadline_and_a_slow_one_is_not() {
    on_each_card_and_path(|model, path| {
        let mut rig = Rig::open(model, &format!("{path},tx-timeout-ms=30,multi-packet-send=off"));
        // Idle for longer than the deadline, with work that the card has long since done.
        let frames = rig.frames([60; 10]);
        rig.send(&mut burst_of(rig.packets(&frames)));
        rig.tx.reclaim().unwrap();
        model.step();
        std::thread::sleep(Duration::from_millis(40));
        assert_same(&rig.send_all(Vec::new()), &frames);
        assert_eq!(rig.tx.stats().resets, 0);

        model.fault("send-stall,after=4");
        rig.send(&mut burst_of(rig.packets(&frames)));
        model.step();
        assert!(!rig.tx.drain(Duration::ZERO).unwrap());
        assert!(model.while_running(|| rig.tx.drain(Duration::from_secs(20))).unwrap());
        assert_same(&model.take_sent(0), &frames[..4]);
        let stats = rig.tx.stats();
        assert_eq!((stats.resets, stats.first_fault.unwrap().kind), (1, FaultKind::Stall));
        assert_eq!(rig.dropped(DropReason::TxStalled), 6);
        rig.finish();
    });
}

fn removal(model: &Model, path: &str, notice: &str) {
    let (pool, before) = (pool(2048).build().unwrap(), footprint());
    let builder = Port::builder(format!("rdma:mlx5_0,receive=all,{path}"));
    let (port, mut queues) = builder.open(&pool).unwrap();
    let burst = || burst_of((0..5).map(|_| pool.alloc_from(&[2; 60]).unwrap()).collect());
    model.fault(&format!("remove={notice},after=0"));
    model.inject(0, &[2; 60]);
    model.step();
    // Nothing on the packet path shows it yet.
    assert_eq!(queues.tx[0].send(&mut burst()).unwrap(), 5);
    assert_eq!(std::iter::from_fn(|| port.poll_event()).collect::<Vec<_>>(), [Event::Removed]);
    for _ in 0..2 {
        let (rx, tx) = (&mut queues.rx[0], &mut queues.tx[0]);
        let errors = [
            rx.recv(&mut burst()).err(),
            rx.arm().err(),
            tx.send(&mut burst()).err(),
            tx.drain(Duration::MAX).err(),
            port.link().err(),
        ];
        assert!(
            errors.iter().all(|error| error
                .as_ref()
                .is_some_and(|error| error.kind() == ErrorKind::Removed)),
            "{errors:?}"
        );
    }
    drop(queues);
    assert_eq!((port.stats().tx.drops.get(DropReason::TxClosed), pool.stats().in_use), (5, 0));
    drop(port);
    assert_eq!(builder.open(&pool).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(footprint(), before);
    model.clear_faults();
    Rig::open(model, path).finish();
}

#[test]
fn removal_is_one_event_and_a_sticky_error_however_it_is_told() {
    on_each_path(Sim::new().env("RDMAV_ALLOW_DISASSOC_DESTROY", "1"), |model, path| {
        ["once", "twice", "eio"].into_iter().for_each(|notice| removal(model, path, notice));
    });
}

#[test]
fn a_sender_that_never_polls_for_events_still_learns_of_a_removal() {
    on_each_path(Sim::new().env("RDMAV_ALLOW_DISASSOC_DESTROY", "1"), |model, path| {
        let pool = pool(2048).build().unwrap();
        let (_, mut queues) =
            Port::builder(format!("rdma:mlx5_0,tx-timeout-ms=5,{path}")).open(&pool).unwrap();
        model.fault("remove,after=0");
        model.inject(0, &[2; 60]);
        model.step();
        queues.tx[0].send(&mut burst_of(vec![pool.alloc_from(&[2; 60]).unwrap()])).unwrap();
        assert_eq!(
            queues.tx[0].drain(Duration::from_secs(20)).unwrap_err().kind(),
            ErrorKind::Removed
        );
        assert_eq!(
            queues.rx[0].recv(&mut Burst::with_capacity(1)).unwrap_err().kind(),
            ErrorKind::Removed
        );
        drop(queues);
        assert_eq!(pool.stats().in_use, 0);
        model.clear_faults();
    });
}
