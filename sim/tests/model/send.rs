//! What leaves for each kind of send descriptor.

use crate::client::poke;
use crate::rig::*;
use ringport_sim::{Flow, Nic, Sim};
use std::time::Duration;

#[test]
fn libmlx5_sends_every_length_on_every_card() {
    for nic in [Nic::Cx4, Nic::Cx5, Nic::Cx6, Nic::Vf] {
        Sim::new().nic(nic).run(|model| {
            let rig = Rig::open(1);
            let sender = rig.sender();
            for length in 19..=1519 {
                let frame = Flow::new().frame(0, length);
                sender.post(rig.holding(&frame), SIGNALED);
                model.step();
                assert_eq!(
                    (model.take_sent(1), statuses(sender.cq)),
                    (Vec::from_iter((length <= 1518).then_some(frame)), vec![0])
                );
            }
            assert_eq!(model.counters(1).send_dropped.over_mtu, 1);
        });
    }
}

#[test]
fn multi_packet_descriptors_mix_pointers_and_inline_frames_across_every_wrap() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let sender = rig.sender();
        // Five blocks each, so they start at every offset and take the counter past 2^16.
        for round in 0..13_200 {
            let frames = [300, 14, 201, 1000].map(|length| Flow::new().frame(round, length));
            let inline = |frame: &[u8]| {
                let mut piece = [&(1 << 31 | frame.len() as u32).to_be_bytes()[..], frame].concat();
                piece.resize(piece.len().next_multiple_of(16), 0);
                piece
            };
            let pieces = [
                rig.holding(&frames[0]).bytes(),
                inline(&frames[1]),
                inline(&frames[2]),
                rig.holding(&frames[3]).bytes(),
            ];
            sender.submit(0x29, true, &body(&pieces.concat()));
            model.step();
            assert_eq!(model.take_sent(0), frames);
            assert_eq!(
                sender.raw_completions()[0][60..62],
                (round as u16).wrapping_mul(5).to_be_bytes()
            );
        }
        assert_eq!(model.counters(0).descriptor_bytes, 13_200 * 5 * 64);
    });
}

#[test]
fn holds_delay_reading_and_completing_and_a_nop_retires_what_came_before() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let (sender, buffer, frame) = (rig.sender(), rig.buffer(80), Flow::new().frame(1, 80));
        let owned = || model.send_rings(0)[0].buffers.clone();
        model.hold_sends(0, true);
        model.hold_completions(0, true);
        sender.submit(0x0a, false, &body(&buffer.bytes()));
        sender.submit(0, true, &[]);
        model.step();
        assert_eq!((model.take_sent(0).len(), owned()), (0, vec![buffer.address as u64]));
        poke(buffer.address, &frame);
        model.hold_sends(0, false);
        model.step();
        assert_eq!(
            (model.take_sent(0), sender.raw_completions().len(), owned().len()),
            (vec![frame], 0, 1)
        );
        model.hold_completions(0, false);
        model.step();
        assert_eq!((sender.raw_completions().len(), owned().len()), (1, 0));
    });
}

#[test]
fn checksums_are_written_on_request() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let sender = rig.sender();
        for (flow, fields) in [
            (Flow::new(), &[24, 40][..]),
            (Flow::new().vlan(1).tcp(), &[28, 54]),
            (Flow::new().ipv6(), &[60]),
        ] {
            let good = flow.frame(3, 201);
            let mut bad = good.clone();
            fields.iter().for_each(|at| bad[*at] ^= 0x55);
            sender.post(rig.holding(&bad), 0);
            sender.post(rig.holding(&bad), CHECKSUMS);
            model.step();
            assert_eq!(model.take_sent(0), [bad, good]);
        }
    });
}

pub fn post_tso(rig: &Rig, sender: &Sender, flow: Flow, whole: &[u8], mss: usize) {
    let (header, payload) = whole.split_at(flow.header_len());
    let payload = rig.holding(payload);
    assert_eq!(
        int!(post_send(
            sender.qp,
            &raw const payload,
            CHECKSUMS,
            header.as_ptr(),
            header.len(),
            mss
        )),
        0
    );
}

#[test]
fn tso_cuts_segments_that_the_far_port_accepts() {
    Sim::new().run(|model| {
        let (rig, far) = (Rig::open(0), Rig::open(1));
        let (sender, receiver) = (rig.sender(), far.catch_all(8));
        model.set_cable(true);
        for (round, flow) in [Flow::new().tcp(), Flow::new().ipv6().tcp()].into_iter().enumerate() {
            let (headers, whole) = (flow.header_len(), flow.frame(500, flow.header_len() + 2500));
            post_tso(&rig, &sender, flow, &whole, 1000);
            model.step();
            assert!((0..3).all(|index| receiver.entry(3 * round + index)[28] == 0b111));
            let segments = receiver.frames();
            let tcp = |segment: &Vec<u8>| (be32(segment, headers - 16), segment[headers - 7]);
            assert_eq!(
                segments.iter().map(tcp).collect::<Vec<_>>(),
                [(500, 0x10), (1500, 0x10), (2500, 0x18)]
            );
            assert_eq!(
                segments
                    .iter()
                    .flat_map(|segment| &segment[headers..])
                    .copied()
                    .collect::<Vec<_>>(),
                whole[headers..]
            );
        }
    });
}

/// A descriptor's body that asks for a tag to be inserted in `frame`.
pub fn tagged(rig: &Rig, tag: u16, frame: &[u8]) -> Vec<u8> {
    [&[0; 12][..], &[0x80, 0], &tag.to_be_bytes(), &rig.holding(frame).bytes()].concat()
}

#[test]
fn a_tag_is_inserted_on_request() {
    Sim::new().run(|model| {
        let (rig, frame) = (Rig::open(0), Flow::new().vlan(0x6005).frame(0, 100));
        rig.sender().submit(
            0x0a,
            true,
            &tagged(&rig, 0x6005, &[&frame[..12], &frame[16..]].concat()),
        );
        model.step();
        assert_eq!(model.take_sent(0), [frame]);
    });
}

#[test]
fn connectx_4_loses_a_frame_whose_second_tag_is_not_inline() {
    Sim::new().nic(Nic::Cx4).run(|model| {
        let (rig, mut frame) = (Rig::open(0), Flow::new().vlan(1).frame(0, 100));
        frame.splice(12..12, [0x88, 0xa8, 0, 2]);
        rig.sender().post(rig.holding(&frame), SIGNALED);
        model.step();
        assert_eq!(
            (model.counters(0).sent, model.counters(0).send_dropped.headers_not_inline),
            (0, 1)
        );
    });
}

#[test]
fn a_rate_limit_spaces_frames() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let sender = rig.sender();
        assert_eq!(int!(limit_rate(sender.qp, 100_000_001)), libc::EINVAL);
        assert_eq!(int!(limit_rate(sender.qp, 8000)), 0);
        model.advance(Duration::from_secs(1));
        (0..10).for_each(|_| sender.post(rig.buffer(1000), 0));
        for (microseconds, frames) in [(0, 1), (999, 0), (1, 1), (4000, 4), (10_000, 4)] {
            model.advance(Duration::from_micros(microseconds));
            assert_eq!(model.take_sent(0).len(), frames);
        }
    });
}

#[test]
fn another_context_hears_what_a_port_sends_and_the_sender_only_by_a_fault() {
    Sim::new().run(|model| {
        let (rig, other) = (Rig::open(0), Rig::open(0));
        let (sender, own, others) = (rig.sender(), rig.catch_all(8), other.catch_all(8));
        let heard = |destination: [u8; 6]| {
            sender.post(rig.holding(&Flow::new().destination_mac(destination).frame(0, 60)), 0);
            model.step();
            (own.frames().len(), others.frames().len(), model.take_sent(0).len())
        };
        assert_eq!(heard([0xff; 6]), (0, 1, 1));
        model.fault("loopback");
        assert_eq!((heard([0xff; 6]), heard([2; 6])), ((1, 1, 1), (0, 1, 1)));
    });
}
