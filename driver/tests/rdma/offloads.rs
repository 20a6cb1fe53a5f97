//! Checksums, segmentation, tags, timestamps and rate limits.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use ringport::{Checksum, DropReason, Features, Packet, Port};
use ringport_sim::{Compression, Flow, Nic, Sim};

use crate::rig::*;

fn flows() -> [Flow; 5] {
    let (udp, tcp) = (Flow::new(), Flow::new().tcp());
    [udp, tcp, udp.ipv6(), tcp.ipv6(), tcp.vlan(0x2005)]
}

/// Where a flow's IPv4 header checksum, if it has one, and its TCP or UDP checksum lie.
fn checksum_places(flow: &Flow) -> (Option<usize>, usize) {
    let frame = flow.frame(0, 100);
    let ip = if frame[12] == 0x81 { 18 } else { 14 };
    let (header, protocol) =
        if frame[ip] >> 4 == 4 { (20, frame[ip + 9]) } else { (40, frame[ip + 6]) };
    ((header == 20).then_some(ip + 10), ip + header + if protocol == 6 { 16 } else { 6 })
}

#[test]
fn metadata_is_the_same_with_and_without_compression_wherever_a_bad_checksum_is() {
    Sim::new().nic(Nic::Cx6).compression(Compression::Fixed(64)).run(|model| {
        let mut results = Vec::new();
        for keys in [
            SCALAR,
            VECTOR,
            "compression=off",
            "compression=off,vector=off",
            "prefer=rx-mark",
            "chains=striding",
        ] {
            let mut rig = Rig::open(model, &format!("{keys},require=rx-checksum+rx-hash"));
            let mut hashes = Vec::new();
            for (flow, bad) in
                flows().into_iter().flat_map(|flow| (0..24).map(move |bad| (flow, bad)))
            {
                let (ip, l4) = checksum_places(&flow);
                let mut frames: Vec<_> =
                    (0..24).map(|place| flow.ports(place, 9).frame(place.into(), 100)).collect();
                let bad_ip = ip.filter(|_| bad % 2 == 0);
                frames[bad][bad_ip.unwrap_or(l4)] ^= 0x55;
                rig.inject(&frames);
                for (place, packet) in rig.recv_all(32).iter().enumerate() {
                    let verdict = |wrong: bool| {
                        if wrong && place == bad { Checksum::Bad } else { Checksum::Good }
                    };
                    assert_eq!(packet.ip_checksum(), ip.map(|_| verdict(bad_ip.is_some())));
                    if place != bad || bad_ip.is_none() {
                        assert_eq!(packet.l4_checksum(), Some(verdict(true)));
                    }
                    hashes.push(packet.hash().unwrap());
                }
            }
            let (bare, mut fragment) = (Flow::new().frame(0, 20), Flow::new().frame(0, 100));
            fragment[20] = 0x20;
            rig.inject(&[bare, fragment, Flow::new().protocol(47).frame(0, 100)]);
            let others = rig.recv_all(4);
            assert_eq!((others[0].hash(), others[0].ip_checksum()), (None, None));
            assert!(others.iter().all(|packet| packet.l4_checksum().is_none()));
            drop(others);
            results.push(hashes);
            rig.finish();
        }
        assert!(results[0].len() == 5 * 24 * 24 && results[0][0] != results[0][1]);
        assert!(results.iter().all(|hashes| *hashes == results[0]));
    });
}

#[test]
fn a_feature_that_is_off_gives_nothing_and_takes_no_request() {
    on_each_card_and_path(|model, path| {
        let mut rig = Rig::open(model, path);
        let frames = vec![Flow::new().tcp().vlan(7).frame(0, 200); 4];
        rig.inject(&frames);
        let mut packets = rig.recv_all(4);
        for packet in &packets {
            assert_eq!(
                (packet.hash(), packet.ip_checksum(), packet.l4_checksum()),
                (None, None, None)
            );
            assert_eq!(
                (packet.stripped_vlan(), packet.mark(), packet.timestamp()),
                (None, None, None)
            );
        }
        packets[0].set_tx_checksums(true);
        packets[1].set_tso_size(Some(100));
        packets[2].set_tx_vlan(Some(1));
        assert_same(&rig.send_all(packets), &frames[3..]);
        assert_eq!(rig.dropped(DropReason::TxBadRequest), 3);
        rig.finish();
    });
}

/// How many of `frames` tshark finds with every checksum good.
fn good_by_tshark(frames: &[Vec<u8>]) -> usize {
    let checks = ["ip", "tcp", "udp"].map(|layer| format!("-o{layer}.check_checksum:TRUE"));
    let good = "(ipv6 || ip.checksum.status == 1) && (tcp.checksum.status == 1 || udp.checksum.status == 1)";
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1u32];
    file.write_all(header.map(u32::to_le_bytes).as_flattened()).unwrap();
    for frame in frames {
        let record = [0, 0, frame.len() as u32, frame.len() as u32];
        file.write_all(&[record.map(u32::to_le_bytes).as_flattened(), frame].concat()).unwrap();
    }
    let mut tshark = Command::new("tshark");
    tshark.env_remove("LD_PRELOAD").args(checks).args(["-n", "-Y", good, "-r"]).arg(file.path());
    String::from_utf8(tshark.stderr(Stdio::null()).output().unwrap().stdout)
        .unwrap()
        .lines()
        .count()
}

fn without_checksums(flow: &Flow, mut frame: Vec<u8>) -> Vec<u8> {
    let (ip, l4) = checksum_places(flow);
    ip.into_iter().chain([l4]).for_each(|place| frame[place..place + 2].fill(0));
    frame
}

#[test]
fn checksums_and_segments_leave_right_and_tshark_agrees() {
    let with_tshark = ringport_sim::require_program("tshark");
    for nic in [Nic::Cx4, Nic::Cx5] {
        Sim::new().nic(nic).run(|model| {
            let (mut left, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
            for keys in [VERBS, SCALAR, VECTOR, "inline=128"] {
                let keys = format!("{keys},require=tx-checksum+tso,tx-ring=64");
                let mut rig = Rig::with_pool(
                    model,
                    &keys,
                    pool(1400).buffer_size(if keys.contains(VERBS) { 4096 } else { 2048 }),
                );
                // A burst that all asks, then bursts in which only some do.
                for share in [100, 50, 50, 10] {
                    let (mut packets, mut expected) = (Vec::new(), Vec::new());
                    for (number, flow) in (0..).zip(flows().repeat(12)) {
                        let (right, asks) =
                            (flow.frame(number, random.usize(90..400)), random.u8(..100) < share);
                        let blank = without_checksums(&flow, right.clone());
                        packets.push(rig.pool.alloc_from(&blank).unwrap());
                        packets.last_mut().unwrap().set_tx_checksums(asks);
                        expected.push(if asks { right } else { blank });
                    }
                    let sent = rig.send_all(packets);
                    assert_same(&sent, &expected);
                    left.extend(sent.into_iter().filter(|_| share == 100));
                }
                for flow in [flows()[1], flows()[3], flows()[4]] {
                    let headers = flow.header_len();
                    for (len, mss) in
                        [(headers + 100, 1000), (headers + 1009, 1000), (9000, 536), (65_535, 1400)]
                    {
                        let frame = without_checksums(&flow, flow.frame(9, len));
                        let mut packet = rig.pool.alloc_from(&frame).unwrap();
                        packet.set_tso_size(Some(mss));
                        let pieces = rig.send_all(vec![packet]);
                        let payloads: Vec<_> =
                            pieces.iter().map(|piece| piece[headers..].to_vec()).collect();
                        assert_same(
                            &payloads,
                            &frame[headers..]
                                .chunks(mss.into())
                                .map(<[u8]>::to_vec)
                                .collect::<Vec<_>>(),
                        );
                        left.extend(pieces);
                    }
                }
                for (flow, mss) in
                    [(Flow::new(), 500), (Flow::new().tcp(), 0), (Flow::new().tcp(), 1465)]
                {
                    let mut packet = rig.pool.alloc_from(&flow.frame(0, 5000)).unwrap();
                    packet.set_tso_size(Some(mss));
                    assert!(rig.send_all(vec![packet]).is_empty());
                }
                assert_eq!(
                    (rig.dropped(DropReason::TxBadRequest), rig.dropped(DropReason::TxTooLong)),
                    (2, 1)
                );
                rig.finish();
            }
            if with_tshark {
                let count = left.len();
                left.push(without_checksums(&flows()[1], flows()[1].frame(0, 100)));
                assert_eq!(good_by_tshark(&left), count);
            }
        });
    }
}

#[test]
fn tags_are_stripped_and_put_back_exactly() {
    for nic in [Nic::Cx4, Nic::Cx5] {
        Sim::new().nic(nic).run(|model| {
            for keys in [SCALAR, VECTOR, "compression=off", "inline=128"] {
                let mut rig = Rig::open(
                    model,
                    &format!("{keys},require=rx-vlan-strip+tx-vlan-insert,tx-ring=16"),
                );
                let tags = [Some(0), Some(0), None, Some(5), Some(5), Some(0xefff), None];
                for len in (64..130).chain([1518]) {
                    let flow =
                        |tag: Option<u16>| tag.map_or(Flow::new(), |tag| Flow::new().vlan(tag));
                    let frames = tags.map(|tag| flow(tag).frame(len as u64, len));
                    rig.inject(&frames);
                    let mut packets = rig.recv_all(8);
                    assert_eq!(packets.iter().map(Packet::stripped_vlan).collect::<Vec<_>>(), tags);
                    for packet in &mut packets {
                        assert_eq!(packet.len(), len - packet.stripped_vlan().map_or(0, |_| 4));
                        packet.set_tx_vlan(packet.stripped_vlan());
                    }
                    assert_same(&rig.send_all(packets), &frames);
                }
                let mut too_long = rig.pool.alloc_from(&[0; 1515]).unwrap();
                too_long.set_tx_vlan(Some(1));
                assert!(
                    rig.send_all(vec![too_long]).is_empty()
                        && rig.dropped(DropReason::TxTooLong) == 1
                );
                rig.finish();
            }
        });
    }
}

#[test]
fn timestamps_follow_the_card_s_clock() {
    for nic in [Nic::Cx5, Nic::Cx6] {
        // On the second card, frames take the path for chains.
        on_each_path(
            Sim::new().nic(nic).mtu(if nic == Nic::Cx5 { 1500 } else { 9000 }),
            |model, path| {
                let mut rig = Rig::open(model, &format!("{path},rx-ring=64,require=rx-timestamp"));
                assert!(
                    rig.port.info().clock.is_some()
                        && !rig.port.info().features.contains(Features::COMPRESSION)
                );
                let gaps = [5_000, 1_000_000, 300_000_000];
                for gap in [1000].into_iter().chain(gaps) {
                    model.inject(0, &Flow::new().frame(gap, 60));
                    model.advance(Duration::from_nanos(gap));
                }
                let times: Vec<u64> =
                    rig.recv_all(8).iter().map(|packet| packet.timestamp().unwrap()).collect();
                assert_eq!(times.len(), 4);
                for (pair, gap) in times.windows(2).zip(gaps) {
                    assert!((pair[1] - pair[0]).abs_diff(gap) < 100, "{times:?}");
                }
                rig.finish();
            },
        );
    }
}

#[test]
fn a_class_s_rate_limit_is_shared_by_its_queues_and_survives_a_reset() {
    on_each_path(Sim::new(), |model, path| {
        let pool = pool(4096).build().unwrap();
        let spec = format!("rdma:mlx5_0,{path},class=bulk:dscp=8:queues=2:rate=200M");
        let (_port, mut queues) = Port::builder(spec).open(&pool).unwrap();
        let limits = || model.send_rings(0).iter().map(|ring| ring.rate_limit).collect::<Vec<_>>();
        assert_eq!(limits(), [0, 100_000, 100_000]);
        let tx = &mut queues.tx[1];
        let burst =
            |count| burst_of((0..count).map(|_| pool.alloc_from(&[2; 1250]).unwrap()).collect());
        model.fault("send-error");
        tx.send(&mut burst(1)).unwrap();
        assert!(model.while_running(|| tx.drain(Duration::from_secs(10))).unwrap());
        assert_eq!((tx.stats().resets, limits()), (1, vec![0, 100_000, 100_000]));
        // At 100 Mbit/s a frame of 1,250 bytes takes 100 µs.
        for _ in 0..400 {
            tx.send(&mut burst(1)).unwrap();
        }
        (0..200).for_each(|_| model.advance(Duration::from_micros(100)));
        let sent = model.take_sent(0).len();
        assert!((180..=220).contains(&sent), "{sent} were sent");
        assert!(model.while_running(|| tx.drain(Duration::from_secs(10))).unwrap());
        model.take_sent(0);
    });
}

#[test]
fn small_frames_are_inlined_by_default_only_where_that_pays() {
    for (nic, queues, inlined) in [(Nic::Cx5, 4, false), (Nic::Cx6, 2, false), (Nic::Cx6, 3, true)]
    {
        Sim::new().nic(nic).run(|model| {
            for (keys, inlined) in [("", inlined), ("inline=0", false), ("inline=128", true)] {
                let mut rig = Rig::open(model, &format!("tx-queues={queues},{keys}"));
                let frames = rig.frames([128, 129]);
                model.hold_sends(0, true);
                rig.send(&mut burst_of(rig.packets(&frames)));
                model.step();
                assert_eq!(model.send_rings(0)[0].buffers.len(), if inlined { 1 } else { 2 });
                rig.finish();
            }
        });
    }
}
