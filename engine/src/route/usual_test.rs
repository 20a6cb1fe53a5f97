//! The loop for the usual packets, held equal to the code that can tell every case apart.

use std::hash::RandomState;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use ringport::{Features, HugePages, MacAddr, Pool};
use ringport_testing::tunnels::{Flow, Ip, UDP};

use super::fib::{self, Action, Fib};
use super::forward::Router;
use super::header::{IPV4, at};
use super::usual::Usual;
use crate::datapath::exit::Exits;

/// A good frame with up to two bytes or its length changed. Most then get a right checksum again.
fn frame(rng: &mut Rng) -> Vec<u8> {
    let is_ipv6 = rng.bool();
    let (ip, ip_end) = if is_ipv6 { (Ip::V6, at::V6_END) } else { (Ip::V4(0, 0), at::V4_END) };
    let flow = Flow { protocol: UDP, port: rng.u16(..), ip, tunnel: None };
    let mut frame = flow.frame(0, 0, &vec![1; rng.usize(78..130) - ip_end - 8]);
    for _ in 0..rng.usize(..3) {
        let edge = rng.choice([0, 1, 2, 19, 20, 23, 24, 127, 223, 224, 0xfd, 0xfe, 0xff]).unwrap();
        frame[rng.usize(..at::V4_END)] = if rng.bool() { edge } else { rng.u8(..) };
    }
    if !is_ipv6 && rng.usize(..8) > 0 {
        // The id makes up for the checksum, so that this can be near its wrap.
        let checksum = if rng.bool() { rng.u16(0xfdff..=0xfeff) | 0xff } else { rng.u16(..) };
        frame[at::V4_CHECKSUM..][..2].copy_from_slice(&checksum.to_be_bytes());
        frame[at::IP + 4..][..2].fill(0);
        let words = frame[at::IP..at::V4_END].as_chunks().0.iter();
        let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        frame[at::IP + 4..][..2].copy_from_slice(&(!(sum % 0xffff) as u16).to_be_bytes());
    }
    if rng.usize(..4) == 0 {
        frame.resize(rng.usize(1..140), 0);
    }
    frame
}

/// Gives the default routes and the first port's settings random values.
fn shuffle(fib: &Fib, rng: &mut Rng) {
    let hop = |port, is_unused| Action::Forward { port, mac: MacAddr([port + 2; 6]), is_unused };
    for (bucket, member) in (0..).zip(&fib.groups[0]) {
        member.store(3 + bucket % 2, Relaxed);
    }
    (0..2).for_each(|port| {
        fib.slots[3 + usize::from(port)].store(hop(port, false).to_word(), Relaxed)
    });
    for family in 0..2 {
        let group = Action::Group { group: 0, mtu: rng.choice([0, 90]).unwrap() };
        let rare = [hop(1, true), Action::Connected { port: 1 }, Action::Own, Action::Blackhole];
        let action =
            rng.choice([hop(0, false), hop(1, false), group, rng.clone().choice(rare).unwrap()]);
        fib.slots[family].store(action.unwrap().to_word(), Relaxed);
        let has_ports = !matches!(action, Some(Action::Own | Action::Blackhole));
        fib.ports_of_slots[family].store(rng.u64(..4) * u64::from(has_ports), Relaxed);
        let last = [fib::STRICT_REVERSE_PATH, fib::FORWARDING][family];
        let mode = if rng.bool() { fib::FORWARDING } else { rng.u8(..=last) };
        fib.ports[0].ingress[family].store(mode, Relaxed);
    }
}

#[test]
fn it_forwards_as_the_general_code_does_or_leaves_the_packet_as_it_was() {
    let (mut rng, fib) = (Rng::with_seed(1), Arc::new(Fib::new(2).unwrap()));
    let pool = Pool::builder(8).huge_pages(HugePages::Off).build().unwrap();
    let router = Router::new(&fib, 0, Features::empty(), &RandomState::new());
    let mut exits = Exits::new(&[0, 0], 8, None).by_port;
    for (exit, (byte, mtu)) in exits.iter_mut().zip([(8, 100), (10, 110)]) {
        (exit.source, exit.mtu) = ([byte, 0, 0, 0, 0, 0, IPV4[0], IPV4[1]], mtu);
    }
    let mut forwarded = [[0; 2]; 2];
    for _ in 0..100_000 {
        shuffle(&fib, &mut rng);
        let (frame, usual) = (frame(&mut rng), Usual::new(&fib, 0, router.seed, &exits));
        let packets = pool.alloc_from(&frame).into_iter();
        let is_direct = usual.is_direct() && rng.bool();
        let left = match is_direct {
            true => usual.forward::<true, _>(packets, &mut exits),
            false => usual.forward::<false, _>(packets, &mut exits),
        };
        if let Some((packet, _)) = left {
            assert_eq!(packet.data(), frame);
            continue;
        }
        let sent = exits.iter_mut().find_map(|exit| exit.burst.pop()).unwrap();
        let mut expected = pool.alloc_from(&frame).unwrap();
        assert_eq!(router.forward_any(&mut expected, &mut exits).err(), None, "{frame:02x?}");
        assert_eq!(sent.data(), expected.data());
        forwarded[usize::from(is_direct)][usize::from(frame[at::TYPE] != IPV4[0])] += 1;
    }
    assert!(forwarded.as_flattened().iter().all(|&count| count > 1000), "{forwarded:?}");
}
