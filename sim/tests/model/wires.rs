//! The cable, and the source with its sink.

use crate::harness::wait_until;
use crate::rig::*;
use ringport_sim::{Flow, Model, Sim, mac};

const COUNT: u64 = 600;

#[test]
fn the_cable_joins_the_ports_and_pads_short_frames() {
    Sim::new().wire("cable").run(|_| {
        let (near, far, mut frame) = (Rig::open(0), Rig::open(1), Flow::new().frame(0, 20));
        let receiver = far.catch_all(1);
        near.sender().post(near.holding(&frame), 0);
        frame.resize(60, 0);
        wait_until(|| receiver.frames().contains(&frame));
    });
}

fn source(options: &str) -> Sim {
    Sim::new()
        .wire("source")
        .options(["--feed", "0", "--count", &COUNT.to_string()])
        .options(options.split(' '))
}

/// Takes all of the source's frames, then sends what `change` makes of them back out of port 0.
fn reflect(model: &Model, change: impl FnOnce(&mut Vec<Vec<u8>>)) {
    let rig = Rig::open(0);
    let (sender, receiver, mut frames) = (rig.sender(), rig.catch_all(64), Vec::new());
    wait_until(|| {
        let new = receiver.frames();
        receiver.fill(&rig, new.len());
        frames.extend(new);
        frames.len() as u64 == COUNT
    });
    change(&mut frames);
    for frame in &frames {
        sender.post(rig.holding(frame), SIGNALED);
        model.step();
        assert_eq!(statuses(sender.cq), [0]);
    }
    assert_eq!(
        (model.counters(0).checked, model.counters(0).dropped.total()),
        (frames.len() as u64, 0)
    );
}

#[test]
fn the_source_makes_the_chosen_sizes_and_flows() {
    let distinct = |values: &mut dyn Iterator<Item = usize>| {
        Vec::from_iter(values.collect::<std::collections::BTreeSet<_>>())
    };
    for (options, sizes) in [
        ("--size 65 --flows 7", vec![61]),
        ("--size 64-67 --flows 7", vec![60, 61, 62, 63]),
        ("--size imix --flows 7", vec![60, 590, 1514]),
    ] {
        source(options).run(|model| {
            reflect(model, |frames| {
                assert_eq!(distinct(&mut frames.iter().map(Vec::len)), sizes);
                assert_eq!(
                    distinct(&mut frames.iter().map(|frame| be32(frame, 34) as usize)).len(),
                    7
                );
            });
        });
    }
}

#[test]
fn the_sink_accepts_the_expected_change_of_macs() {
    source("--expect mac-swap").run(|model| {
        reflect(model, |frames| frames.iter_mut().for_each(|frame| frame[..12].rotate_left(6)))
    });
    source("--expect mac-rewrite=02:02:02:02:02:02").run(|model| {
        reflect(model, |frames| {
            frames
                .iter_mut()
                .for_each(|frame| frame[..12].copy_from_slice(&[[2; 6], mac(0)].concat()))
        });
    });
}

#[test]
#[should_panic(expected = "the sink found 6 wrong frames")]
fn the_sink_finds_each_kind_of_wrong_frame() {
    source("--flows 4 --size 100").run(|model| {
        reflect(model, |frames| {
            frames[10][95] ^= 1;
            frames[11].pop();
            frames[12][0] ^= 4;
            frames[13] = vec![2; 60];
            frames.swap(20, 24);
            // Frames of different flows may overtake each other.
            frames.swap(30, 31);
            frames.push(frames[40].clone());
        });
        let counters = model.counters(0);
        assert_eq!((counters.corrupt, counters.reordered, counters.duplicated), (4, 1, 1));
    });
}

#[test]
fn a_source_with_a_rate_does_not_wait_for_buffers() {
    source("--rate 100000").run(|model| {
        let rig = Rig::open(0);
        rig.catch_all(10);
        wait_until(|| model.counters(0).offered == COUNT);
        assert_eq!(
            (model.counters(0).delivered, model.counters(0).dropped.out_of_buffer),
            (10, COUNT - 10)
        );
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
#[allow(unsafe_code)]
fn lock_step_steps_over_each_kind_of_store() {
    use std::arch::asm;
    macro_rules! store {
        ($($line:literal),+) => {
            |register: usize, value: u64| {
                // SAFETY: it writes 8 bytes to the register, and declares what else it changes.
                unsafe { asm!($($line),+, in("r13") register, in("rcx") 0, inout("r9") value => _, out("xmm1") _, out("xmm9") _, out("rax") _) }
            }
        };
    }
    let mut stores: Vec<fn(usize, u64)> = vec![
        store!("mov [r13], r9"),
        store!("mov rax, r9", "mov [r13 + rcx * 8], rax"),
        store!("lea rax, [r13 - 0x800]", "mov [rax + 0x800], r9"),
        store!("mov rax, r13", "movnti [rax], r9"),
        store!("movq xmm9, r9", "movq [r13], xmm9"),
        store!("movq xmm1, r9", "mov rax, r13", "movlps [rax], xmm1"),
    ];
    if is_x86_feature_detected!("movbe") && is_x86_feature_detected!("avx") {
        stores.push(store!("bswap r9", "movbe [r13], r9"));
        stores.push(store!("vmovq xmm9, r9", "vmovq [r13], xmm9"));
        stores.push(store!("vmovq xmm1, r9", "mov rax, r13", "vmovq [rax], xmm1"));
    }
    let options = ["--lock-step", "8", "--packets", "800", "--cycles", "--evict", "4096"];
    Sim::new().wire("source").options(options).run(|model| {
        // SAFETY: ignoring a signal touches no memory. The model sends it when the window is over.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
        let rig = Rig::open(0);
        let (sender, receiver) = (rig.sender(), rig.catch_all(16));
        wait_until(|| model.counters(0).offered > 0);
        for store in stores.iter().cycle().take((16_384 + 800) / 8) {
            let frames = receiver.frames();
            assert_eq!(frames.len(), 8);
            receiver.fill(&rig, 8);
            let pointers: Vec<u8> =
                frames.iter().flat_map(|frame| rig.holding(frame).bytes()).collect();
            let doorbell = sender.write(0x29, true, &body(&pointers));
            sender.record();
            store(sender.layout.register, u64::from_ne_bytes(doorbell));
            assert_eq!(sender.raw_completions().len(), 1);
        }
        let window = model.report().window.unwrap();
        assert_eq!(
            (window.packets, window.doorbells, window.descriptor_bytes, window.short_bursts),
            (800, 100, 100 * 192, 0)
        );
        assert!(window.cycles.is_some());
    });
}
