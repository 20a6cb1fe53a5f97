//! Every length, burst size, ring offset and counter wrap, on every data path.

use ringport::{Burst, DropReason, ErrorKind, Features, Packet, Port};
use ringport_sim::{Compression, Flow, Nic, Sim};

use crate::rig::*;

/// The other ways in which a port can lay out its descriptors and completions.
const VARIANTS: [&str; 5] = [
    "",
    "compression=off,multi-packet-send=off",
    "inline=128",
    "inline=512,multi-packet-send=off",
    "inline-header=54",
];

#[test]
fn every_frame_length() {
    on_each_card_and_path(|model, path| {
        for variant in VARIANTS {
            let mut rig = Rig::open(model, &format!("{path},{variant}"));
            // Alone too: one short frame sends its whole burst down another path.
            (14..100).for_each(|len| rig.reflect([len], 1));
            for lengths in (14..=1514).collect::<Vec<_>>().chunks(100) {
                rig.reflect(lengths.iter().copied(), 256);
            }
            rig.finish();
        }
    });
}

#[test]
fn every_burst_size() {
    on_each_card_and_path(|model, path| {
        let (mut rig, mut random) = (Rig::open(model, path), fastrand::Rng::with_seed(1));
        for size in 1..=256 {
            rig.reflect((0..size).map(|_| random.usize(60..100)), size);
            // More than a burst is waiting, so sessions outlast the call.
            if size % 8 < 2 {
                rig.reflect((0..2 * size + 3).map(|_| random.usize(60..100)), size);
            }
        }
        rig.finish();
    });
}

#[test]
fn every_offset_in_a_small_ring_with_every_count() {
    on_each_card_and_path(|model, path| {
        let mut random = fastrand::Rng::with_seed(2);
        model.set_compression(Compression::RandomWrapping);
        for variant in ["", "inline=200"] {
            let mut rig = Rig::open(model, &format!("{path},rx-ring=16,tx-ring=16,{variant}"));
            // An odd step visits every offset of the ring, and of its CQ of twice the size.
            for (count, _) in (1..=13).flat_map(|count| (0..32).map(move |offset| (count, offset)))
            {
                let size = random.usize(1..=16);
                rig.reflect((0..count).map(|_| random.usize(14..300)), size);
                if count % 2 == 0 {
                    rig.reflect([60], 1);
                }
            }
            rig.finish();
        }
    });
}

#[test]
fn compressed_sessions_of_each_length_at_each_offset() {
    Sim::new().nic(Nic::Cx6).run(|model| {
        for path in [SCALAR, VECTOR, "prefer=rx-mark", "chains=striding"] {
            let mut rig = Rig::open(model, &format!("{path},rx-ring=64"));
            // After a reset the CQ no longer wraps where the ring does, so a run can cross its end.
            rig.reflect([60; 20], 64);
            model.fault("receive-error,after=37");
            rig.inject(&vec![vec![2; 60]; 38]);
            rig.recv_all(64);
            let sessions = model.counters(0).compressed_sessions;
            for length in [2, 7, 8, 9, 16, 17, 48] {
                model.set_compression(Compression::FixedWrapping(length));
                for round in 0..128 {
                    let size = [1, 3, 8, 11, 16, 64][round % 6];
                    rig.reflect((0..usize::from(length | 1)).map(|place| 60 + place), size);
                }
            }
            assert!(model.counters(0).compressed_sessions - sessions >= 7 * 128);
            rig.finish();
        }
        // The longest session there can be fills the ring, and is refilled while half read.
        let mut rig = Rig::open(model, "rx-ring=1024");
        model.set_compression(Compression::FixedWrapping(1024));
        let (first, second) = (rig.frames([60; 1024]), rig.frames([61; 992]));
        let mut burst = Burst::with_capacity(1000);
        rig.inject(&first);
        assert_eq!(rig.recv(&mut burst), 1000);
        burst.clear();
        rig.inject(&second);
        assert_same(&rig.recv_frames(100), &[&first[1000..], &second].concat());
        rig.finish();
    });
}

#[test]
fn ring_counters_wrap_at_16_and_32_bits() {
    on_each_card_and_path(|model, path| {
        // One descriptor a packet, so that the send ring's count of blocks wraps too.
        let mut rig = Rig::open(model, &format!("{path},multi-packet-send=off"));
        for _ in 0..280 {
            rig.reflect([60; 241], 256);
        }
        rig.finish();
    });
}

#[test]
fn short_allocations_post_what_there_is() {
    on_each_card_and_path(|model, path| {
        for cache_size in [1, 64] {
            let keys = format!("{path},rx-ring=64");
            let mut rig = Rig::with_pool(model, &keys, pool(65).cache_size(cache_size));
            for free in 0..=65 {
                // Empty the ring, keep the whole pool, and give only `free` buffers back.
                let frames = rig.frames([60; 70]);
                rig.inject(&frames);
                let mut held = rig.recv_all(256);
                rig.inject(&frames);
                held.extend(rig.recv_all(256));
                assert_eq!((held.len(), rig.rx.buffers()), (65, 0));
                held.truncate(65 - free);
                let frames = rig.frames([70; 64]);
                rig.inject(&frames);
                let posted = rig.rx.buffers();
                assert!(posted == free || posted > 48, "{posted} of {free} were posted");
                assert_same(&rig.recv_frames(256), &frames[..posted]);
            }
            assert!(rig.rx.stats().pool_empty > 0 && rig.dropped(DropReason::RxMissed) > 0);
            rig.finish();
        }
    });
}

#[test]
fn a_full_send_ring_takes_a_prefix_of_every_length() {
    on_each_card_and_path(|model, path| {
        let mut rig = Rig::open(model, &format!("{path},tx-ring=32"));
        for room in 0..=32 {
            model.hold_sends(0, true);
            let frames = rig.frames((0..72 - room).map(|place| 60 + place));
            assert_eq!(rig.send(&mut burst_of(rig.packets(&frames[..32 - room]))), 32 - room);
            let mut rest = burst_of(rig.packets(&frames[32 - room..]));
            assert_eq!(rig.send(&mut rest), room);
            assert_same(&rest.iter().map(Packet::to_vec).collect::<Vec<_>>(), &frames[32..]);
            model.hold_sends(0, false);
            assert_same(&rig.send_all(rest.drain().collect()), &frames);
        }
        rig.finish();
    });
}

#[test]
fn edited_packets_leave_as_edited_and_their_buffers_come_back_clean() {
    on_each_card_and_path(|model, path| {
        let (mut rig, mut random) =
            (Rig::open(model, &format!("{path},rx-ring=64")), fastrand::Rng::with_seed(3));
        for _ in 0..20 {
            let frames = rig.frames([200; 40]);
            rig.inject(&frames);
            let mut packets = rig.recv_all(64);
            assert_same(&packets.iter().map(Packet::to_vec).collect::<Vec<_>>(), &frames);
            for packet in &mut packets {
                packet.trim_front(random.usize(..60)).unwrap();
                packet.prepend(random.usize(..128)).unwrap().fill(0x42);
            }
            let edited: Vec<_> = packets.iter().map(Packet::to_vec).collect();
            assert_same(&rig.send_all(packets), &edited);
        }
        rig.finish();
    });
}

#[test]
fn unsendable_frames_are_counted_wherever_they_are_in_a_burst() {
    on_each_card_and_path(|model, path| {
        let mut rig = Rig::open(model, path);
        for place in 0..70 {
            let good = rig.frames([60; 69]);
            for len in [0, 13, 1519] {
                let mut frames = good.clone();
                frames.insert(place, vec![1; len]);
                assert_same(&rig.send_all(rig.packets(&frames)), &good);
            }
        }
        assert_eq!(
            (rig.dropped(DropReason::TxTooShort), rig.dropped(DropReason::TxTooLong)),
            (140, 70)
        );
        rig.finish();
    });
}

#[test]
fn a_packet_of_another_pool_ends_the_burst_and_then_is_an_error() {
    on_each_card_and_path(|model, path| {
        let (other, mut rig) = (pool(4).build().unwrap(), Rig::open(model, path));
        for place in 0..20 {
            let frames = rig.frames([60; 20]);
            let mut packets = rig.packets(&frames);
            packets[place] = other.alloc_from(&frames[place]).unwrap();
            let mut burst = burst_of(packets);
            if place > 0 {
                assert_eq!(rig.send(&mut burst), place);
            }
            assert_eq!(rig.tx.send(&mut burst).unwrap_err().kind(), ErrorKind::ForeignPacket);
            assert_eq!(burst.len(), 20 - place);
            assert_same(&rig.send_all(Vec::new()), &frames[..place]);
        }
        rig.finish();
    });
}

#[test]
fn one_packet_leaves_at_once_and_its_buffer_comes_back_unprompted() {
    for sim in [Sim::new(), Sim::new().nic(Nic::Cx4), Sim::new().fault("without=blueflame")] {
        on_each_path(sim, |model, path| {
            let mut rig = Rig::open(model, path);
            for _ in 0..3 {
                let frames = rig.frames([64]);
                rig.send(&mut burst_of(rig.packets(&frames)));
                model.step();
                assert_same(&model.take_sent(0), &frames);
                rig.settle();
            }
            rig.finish();
        });
    }
}

#[test]
fn a_pool_smaller_than_the_send_ring_keeps_moving_with_late_completions() {
    on_each_path(Sim::new(), |model, path| {
        model.fault("late-completions=20us");
        let mut rig = Rig::with_pool(model, &format!("{path},rx-ring=16"), pool(24));
        let (mut burst, mut sent) = (Burst::with_capacity(5), 0);
        rig.until("200 packets are sent", |rig| {
            while burst.room() > 0
                && let Some(packet) = rig.pool.alloc_from(&[0xee; 60])
            {
                burst.push(packet).unwrap();
            }
            sent += rig.send(&mut burst);
            sent >= 200
        });
        burst.clear();
        rig.finish();
    });
}

#[test]
fn a_burst_costs_one_doorbell_and_few_completions() {
    for (nic, most_bytes) in [(Nic::Cx4, 64), (Nic::Cx5, 18)] {
        on_each_path(Sim::new().nic(nic), |model, path| {
            let (mut rig, before) = (Rig::open(model, path), model.counters(0));
            for _ in 0..16 {
                let frames = rig.frames([60; 32]);
                assert_eq!(rig.send(&mut burst_of(rig.packets(&frames))), 32);
                model.step();
            }
            let after = model.counters(0);
            assert_eq!(after.doorbells - before.doorbells, 16);
            if path != VERBS {
                assert_eq!(after.send_completions - before.send_completions, 8);
                assert!(after.descriptor_bytes - before.descriptor_bytes <= 512 * most_bytes);
                assert_eq!(
                    rig.port.info().features.contains(Features::MULTI_PACKET_SEND),
                    nic == Nic::Cx5
                );
            }
            rig.finish();
        });
    }
}

#[test]
fn every_tag_and_label_is_inline_where_the_card_needs_that_or_the_frame_is_counted() {
    Sim::new().nic(Nic::Cx4).run(|model| {
        let stacks: [&[u8]; 4] = [
            &[0x81, 0, 0, 5],
            &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 6],
            &[0x81, 0, 0, 5, 0x81, 0, 0, 6, 0x81, 0, 0, 7],
            &[0x81, 0, 0, 5, 0x88, 0x47, 0, 1, 0, 64, 0, 2, 1, 64],
        ];
        for path in PATHS {
            let mut rig = Rig::open(model, path);
            let mut frames = rig.frames([80; 4]);
            frames
                .iter_mut()
                .zip(stacks)
                .for_each(|(frame, stack)| drop(frame.splice(12..12, stack.iter().copied())));
            for frame in frames.chunks(1).chain([&frames[..]]) {
                let leaves = |frame: &&Vec<u8>| path != VERBS || frame.len() == 84;
                let expected: Vec<_> = frame.iter().filter(leaves).cloned().collect();
                assert_same(&rig.send_all(rig.packets(frame)), &expected);
            }
            assert_eq!(rig.dropped(DropReason::TxBadRequest), if path == VERBS { 6 } else { 0 });
            rig.finish();
        }
    });
}

#[test]
fn two_ports_forward_out_of_one_pool_and_are_found_by_any_name() {
    on_each_path(Sim::new(), |model, path| {
        let (pool, device) = (pool(4096).build().unwrap(), ringport::rdma_devices().remove(1));
        let pci = device.pci_address.unwrap();
        for name in ["mlx5_1", "sim1", &pci, &pci[5..]] {
            let open = |name| {
                Port::builder(format!("rdma:{name},receive=all,{path}")).open(&pool).unwrap().1
            };
            let (mut from, mut to, mut burst) =
                (open("mlx5_0"), open(name), Burst::with_capacity(4));
            let frame = Flow::new().frame(1, 333);
            model.inject(0, &frame);
            model.step();
            from.rx[0].recv(&mut burst).unwrap();
            to.tx[0].send(&mut burst).unwrap();
            assert!(
                model.while_running(|| to.tx[0].drain(std::time::Duration::from_secs(10))).unwrap()
            );
            assert_eq!(model.take_sent(1), [frame]);
        }
        assert_eq!(pool.stats().in_use, 0);
    });
}
