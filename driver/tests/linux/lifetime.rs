//! Closing leaves nothing behind, and the kernel keeps no hold on the pool.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use ringport::{DropReason::*, Port};

use crate::end::{End, for_each_kind, pool};
use crate::netns::wire::{SOMEONE, Wire, frame};
use crate::netns::{PATIENCE, check_untouched, isolated, veth, wait_for};

#[test]
fn a_queue_can_be_opened_again_at_once() {
    isolated(|| {
        veth("left", "right", 1, 1500);
        let (pool, wire) = (pool(64), Wire::new("left"));
        let builder = Port::builder("xdp:right,receive=all").rings(16, 16);
        for round in 0..200 {
            let (port, queues) = builder.open(&pool).unwrap();
            let mut end = End { port, rx: queues.rx, tx: queues.tx, pool: pool.clone() };
            let sent = frame(SOMEONE, &[], round, 60);
            wire.send(&sent);
            end.expect(&[sent]);
            end.close();
        }
        check_untouched("right");
    });
}

#[test]
fn the_kernel_never_writes_to_the_buffers_of_a_dropped_queue() {
    for_each_kind(1, 1500, |spec| {
        for _ in 0..5 {
            // The port and the send queue keep every socket open.
            let End { port, mut rx, tx: _tx, pool } = End::open(&spec("right,receive=all"));
            let (stop, start) = (AtomicBool::new(false), Instant::now());
            let held = thread::scope(|scope| {
                scope.spawn(|| {
                    let (wire, bytes) = (Wire::new("left"), frame(SOMEONE, &[], 1, 1514));
                    while !stop.load(SeqCst) && start.elapsed() < PATIENCE {
                        let _ = wire.try_send(&bytes);
                        // Slow enough that the fill ring is still well stocked.
                        thread::sleep(Duration::from_micros(200));
                    }
                });
                let mut burst = ringport::Burst::with_capacity(1);
                wait_for("traffic", || rx[0].recv(&mut burst).unwrap() == 1);
                drop((burst, rx));
                let held: Vec<_> = std::iter::from_fn(|| pool.alloc_from(&[0xaa; 2048])).collect();
                thread::sleep(Duration::from_millis(20));
                stop.store(true, SeqCst);
                held
            });
            assert_eq!(held.len(), pool.info().buffers);
            assert!(held.iter().all(|packet| packet.data() == [0xaa; 2048]));
            drop(port);
        }
    });
}

#[test]
fn frames_that_were_never_read_are_counted() {
    for_each_kind(1, 1500, |spec| {
        let End { port, rx, .. } = End::open(&spec("right,receive=all"));
        let wire = Wire::new("left");
        (0..600).for_each(|number| wire.send(&frame(SOMEONE, &[], number, 60)));
        wait_for("the kernel's drops", || port.stats().rx.drops.get(RxMissed) == 88);
        drop(rx);
        assert_eq!(
            port.stats().rx.drops.iter().collect::<Vec<_>>(),
            [(RxMissed, 88), (RxClosed, 512)]
        );
    });
}
