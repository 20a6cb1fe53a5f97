//! Counters, link events, dumps and traces.

use ringport::{BitRate, Burst, DropReason, Event, Port};
use ringport_sim::Sim;

use crate::rig::*;

#[test]
fn missed_frames_are_counted_across_a_wrap_and_failed_reads() {
    on_each_path(Sim::new(), |model, path| {
        model.fault(&format!("out-of-buffer={}", u32::MAX - 5));
        let mut rig = Rig::open(model, &format!("{path},rx-ring=16"));
        let frames = rig.frames([60; 20]);
        for round in 1..=4 {
            rig.inject(&frames);
            rig.recv_all(16);
            model.fault("counter-unreadable");
            assert_eq!(rig.dropped(DropReason::RxMissed), 4 * round - 4);
            model.clear_faults();
            assert_eq!(rig.dropped(DropReason::RxMissed), 4 * round);
        }
        rig.finish();
    });
}

#[test]
fn only_a_port_that_takes_everything_takes_the_interface_s_address() {
    Sim::new().run(|_| {
        let (pool, hosts) = (pool(2048).build().unwrap(), ringport::rdma_devices()[0].mac.unwrap());
        for receive in ["all", "own", "copy", "none"] {
            let (port, _) =
                Port::builder(format!("rdma:mlx5_0,receive={receive}")).open(&pool).unwrap();
            assert_eq!(port.info().mac.unwrap() == hosts, receive == "all");
        }
    });
}

#[test]
fn link_flaps_are_reported_and_ridden_through() {
    on_each_path(Sim::new(), |model, path| {
        let mut rig = Rig::open(model, path);
        assert_eq!(rig.port.link().unwrap().speed, Some(BitRate(100_000_000_000)));
        for up in [false, true].repeat(3) {
            model.set_link(0, up);
            assert!(matches!(rig.port.poll_event(), Some(Event::Link(link)) if link.up == up));
            assert_eq!((rig.port.poll_event(), rig.port.link().unwrap().up), (None, up));
            let frames = rig.frames([60; 3]);
            assert_eq!(rig.send_all(rig.packets(&frames)).len(), if up { 3 } else { 0 });
        }
        rig.finish();
    });
}

#[test]
fn a_trace_records_the_next_packets_and_a_dump_shows_the_rings() {
    on_each_path(Sim::new(), |model, path| {
        let mut rig = Rig::open(model, &format!("{path},rx-ring=64"));
        rig.reflect([60], 1);
        assert!(rig.rx.start_trace(65_537).is_err());
        rig.rx.start_trace(3).unwrap();
        let frames = rig.frames([60, 300, 62, 63]);
        rig.inject(&frames);
        assert_same(&rig.recv_frames(2), &frames);
        assert_eq!(rig.rx.trace_remaining(), 0);
        let trace = rig.rx.finish_trace();
        assert_eq!(trace.iter().map(|packet| packet.len).collect::<Vec<_>>(), [60, 300, 62]);
        assert!(
            trace[1].head() == &frames[1][..128]
                && trace[1].to_string().starts_with("300 bytes\n  0000 ")
        );

        rig.send(&mut burst_of(rig.packets(&frames)));
        assert!(rig.rx.dump().contains("59 of 64 with the card"), "{}", rig.rx.dump());
        assert!(rig.tx.dump().contains("4 of 1024 with the card"), "{}", rig.tx.dump());
        rig.finish();
    });
}

#[test]
fn the_completion_index_wraps_at_24_and_32_bits() {
    const FRAMES: u64 = (1 << 24) + 10_000;
    Sim::new().wire("source").options(["--count", &FRAMES.to_string(), "--feed", "0"]).run(
        |model| {
            let pool = pool(8192).build().unwrap();
            let _cache = pool.thread_cache();
            let (port, mut queues) =
                Port::builder("rdma:mlx5_0,receive=all,rx-ring=4096").open(&pool).unwrap();
            let (mut burst, mut left) = (Burst::with_capacity(256), FRAMES);
            while left > 0 {
                match queues.rx[0].recv(&mut burst).unwrap() {
                    0 => std::thread::yield_now(),
                    count => left -= count as u64,
                }
                burst.clear();
            }
            let stats = port.stats().rx;
            assert_eq!(
                (stats.bytes, stats.drops.total(), model.counters(0).delivered),
                (60 * FRAMES, 0, FRAMES)
            );
        },
    );
}
