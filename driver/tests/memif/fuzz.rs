//! Seeded noise in messages and descriptors. `RINGPORT_FUZZ_SEED` picks another seed.

use fastrand::Rng;

use crate::mock::*;
use crate::*;

fn random() -> Rng {
    Rng::with_seed(std::env::var("RINGPORT_FUZZ_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// Mostly values at the edge of some limit.
fn edgy(random: &mut Rng) -> u32 {
    let edges = [0, 14, 64, 2048, 4096, 65_536, REGION_SIZE, REGION_SIZE - 2048, 1 << 31];
    match random.u8(..4) {
        0 => random.u32(..) >> random.u32(..32),
        _ => random.choice(edges).unwrap().wrapping_add_signed(random.i32(-2..=2)),
    }
}

fn mutate(script: &mut Vec<Message>, random: &mut Rng) {
    let (at, other) = (random.usize(..script.len()), random.usize(..script.len()));
    match random.u8(..10) {
        0 => script.swap(at, other),
        1 => drop(script.remove(at)),
        2 => script.insert(
            other,
            (script[at].0.clone(), script[at].1.as_ref().map(|it| it.try_clone().unwrap())),
        ),
        3 => script[at].1 = script[other].1.take(),
        4 => random.fill(&mut script[at].0[2..]),
        5 => script[at].0[0] = random.u8(..10),
        _ => {
            let place =
                if script[at].0[0] == HELLO { random.usize(34..45) } else { random.usize(2..14) };
            set(&mut script[at].0, (place, 1 << random.u8(..3), edgy(random).into()));
        }
    }
}

fn exercise(end: &mut End) -> bool {
    let up = end.is_up();
    end.receive(0);
    end.send(0, &[frame(0, 60), frame(0, 5000)]);
    up
}

#[test]
fn a_server_survives_any_handshake() {
    let (_folder, path) = socket();
    let (mut server, mut random, mut accepted) = (End::open(&path, "role=server"), random(), 0);
    for _ in 0..3000 {
        let (mut script, client) =
            (client_script(&memory(REGION_SIZE, true)), Socket::connect(&path));
        (0..random.u8(1..3)).for_each(|_| mutate(&mut script, &mut random));
        script.iter().for_each(|message| client.say(message));
        accepted += u32::from(exercise(&mut server) | exercise(&mut server));
    }
    assert!((100..2000).contains(&accepted), "{accepted}");
    pass_both_ways(&mut End::open(&path, ""), &mut server);
    server.close();
}

#[test]
fn a_client_survives_any_handshake() {
    let ((_folder, path), pool) = (socket(), pool());
    let (listener, mut random, mut accepted) = (Socket::listen(&path), random(), 0);
    for _ in 0..2000 {
        let mut client = End::try_open(&pool, &path, "").unwrap();
        let mut script = vec![(hello(), None)];
        script.extend([ACK, ACK, ACK, ACK, CONNECTED].map(|kind| (message(kind, &[]), None)));
        // Other messages have no fields, so the greeting gets most of the noise.
        set(&mut script[0].0, (random.usize(34..45), 1, edgy(&mut random).into()));
        mutate(&mut script, &mut random);
        let server = listener.accept(&client);
        script.iter().for_each(|message| server.say(message));
        accepted += u32::from(exercise(&mut client));
        drop((client, server));
        // A slow round may have left a second attempt waiting.
        while rustix::net::accept(&listener.0).is_ok() {}
    }
    assert!((100..1900).contains(&accepted), "{accepted}");
    assert_eq!(pool.stats().in_use, 0);
}

fn noise(random: &mut Rng, offset: u32) -> (u16, u16, u32, u32) {
    let flags = random.u16(..) & !NEXT | u16::from(random.u8(..3) == 0);
    let region = if random.u8(..20) == 0 { edgy(random) as u16 } else { 0 };
    let len = if random.u8(..4) == 0 { edgy(random) } else { random.u32(..3000) };
    (flags, region, len, if random.u8(..8) == 0 { edgy(random).max(BUFFERS) } else { offset })
}

/// Each chain must arrive as exactly the bytes that it names, or be counted.
#[test]
fn a_server_reads_what_valid_descriptors_name_and_nothing_else() {
    let (_folder, path) = socket();
    let (mut server, mut random, mut head) = (End::open(&path, "role=server"), random(), 0u16);
    let (peer, mut bytes) = (Peer::client(&server, &path, 0), vec![0; REGION_SIZE as usize]);
    random.fill(&mut bytes);
    peer.write(BUFFERS, &bytes[BUFFERS as usize..]);
    let (mut good, mut bad) = (0, 0);
    for _ in 0..10_000 {
        let (count, mut expected, mut chain) =
            (random.u16(1..=SLOTS), Vec::new(), Some(Vec::new()));
        for left in (0..count).rev() {
            let offset = random.u32(BUFFERS..REGION_SIZE);
            let (flags, region, len, offset) = noise(&mut random, offset);
            let flags = if left == 0 { flags & !NEXT } else { flags };
            peer.to_server.describe(head, (flags, region, len, offset));
            head = head.wrapping_add(1);
            let piece = bytes.get(offset as usize..offset as usize + len as usize);
            chain =
                chain.zip(piece.filter(|_| region == 0)).map(|(all, more)| [&all, more].concat());
            if flags & NEXT == 0 {
                let frame =
                    chain.replace(Vec::new()).filter(|it| (14..=65_535).contains(&it.len()));
                bad += u64::from(frame.is_none());
                expected.extend(frame);
            }
        }
        peer.to_server.set_head(head);
        good += expected.len();
        assert!(server.receive(0) == expected);
        assert_eq!(server.port.stats().rx.drops.total(), bad);
    }
    assert!(good > 10_000 && bad > 10_000, "{good} {bad}");
    server.close();
}

/// Both rings are rewritten from another thread while the port reads them, counters included.
#[test]
fn either_role_survives_rings_that_change_under_it() {
    for keys in ["role=server", "role=client", "zero-copy=on"] {
        let (_folder, path) = socket();
        let listener = (keys != "role=server").then(|| Socket::listen(&path));
        let (mut end, mut random) = (End::open(&path, keys), random());
        let frames = [60, 64, 1500, 5000].map(|len| frame(0, len));
        for _ in 0..if listener.is_some() { 8 } else { 200 } {
            let peer = match &listener {
                Some(listener) => Peer::server(&end, listener),
                None => Peer::client(&end, &path, random.u16(..)),
            };
            end.receive(0);
            let mut scribble = || {
                for ring in [&peer.to_server, &peer.to_client] {
                    let position = random.u16(..);
                    ring.describe(position, noise(&mut random, BUFFERS));
                }
                let (first, second) = (&peer.to_server, &peer.to_client);
                let reach = if random.u16(..2000) == 0 { random.u16(..) } else { SLOTS };
                if listener.is_some() {
                    first.set_tail(first.head().wrapping_add(reach).wrapping_sub(SLOTS));
                    second.set_tail(second.head());
                } else {
                    first.set_head(first.tail().wrapping_add(reach));
                    second.set_head(second.tail().wrapping_add(SLOTS));
                }
            };
            std::thread::scope(|scope| {
                let scribbler = scope.spawn(|| (0..500).for_each(|_| scribble()));
                until("the noise to end", || {
                    for _ in 0..50 {
                        let received = end.receive(0);
                        assert!(received.iter().all(|it| (14..=65_535).contains(&it.len())));
                        end.send(0, &frames);
                    }
                    scribbler.is_finished()
                });
            });
        }
        let stats = end.port.stats();
        assert!(stats.rx.packets > 0 && stats.tx.packets > 0 && stats.rx.drops.total() > 0);
        drop(listener);
        end.close();
    }
}
