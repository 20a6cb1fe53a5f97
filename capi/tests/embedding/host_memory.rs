//! Each data path of the rdma back end, on buffers at no fixed stride.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::slice;
use std::time::Duration;

use ringport::{Burst, HostSegment, Pool, Port};
use ringport_sim::{Flow, Model, Nic, Sim};

const BUFFERS: usize = 1024;
const CAPACITY: usize = 128 + 2048;
const GAP: u8 = 0xa5;

fn forward(model: &Model, keys: &str, longest: usize) {
    let mut random = fastrand::Rng::with_seed(1);
    let gaps: Vec<usize> = (0..BUFFERS).map(|_| random.usize(1..300)).collect();
    let memory = vec![GAP; BUFFERS * CAPACITY + gaps.iter().sum::<usize>()];
    let region = NonNull::from(memory.leak());
    let mut next = region.cast::<u8>().as_ptr();
    let mut place = |gap: &usize| {
        next = next.wrapping_add(gap + CAPACITY);
        next.wrapping_sub(CAPACITY)
    };
    let buffers: Vec<*mut u8> = gaps.iter().map(&mut place).collect();
    let starts: Vec<_> = buffers.iter().map(|&start| NonNull::new(start).unwrap()).collect();
    // SAFETY: the memory is never freed, and is read only while it is ours.
    let pool = unsafe { Pool::builder(BUFFERS).build_on(region, &starts, ()) }.unwrap();
    let cache = pool.thread_cache();
    let port = |number| Port::builder(format!("rdma:mlx5_{number},receive=all,rx-ring=32{keys}"));
    let starved = port(0).open(&pool).unwrap_err();
    assert!(starved.remedy().unwrap().starts_with("give the pool more than"), "{starved}");
    // SAFETY: all are ours.
    unsafe { pool.give(&buffers) }.unwrap();
    let (mut from, mut to) = (port(0).open(&pool).unwrap(), port(1).open(&pool).unwrap());

    let mut burst = Burst::with_capacity(32);
    for round in 0..40u64 {
        let frame = |index| Flow::new().frame(round * 16 + index, random.usize(60..=longest));
        let frames: Vec<Vec<u8>> = (0..16).map(frame).collect();
        frames.iter().for_each(|frame| model.inject(0, frame));
        model.step();
        while from.1.rx[0].recv(&mut burst).unwrap() > 0 {}

        let mut segments = [HostSegment::default(); 128];
        let count = pool.export(&mut burst, &mut segments).unwrap();
        // SAFETY: the exported buffers are ours until they are imported.
        unsafe {
            let bytes = |s: &HostSegment| {
                slice::from_raw_parts(s.buffer.add(s.offset.into()), s.len.into())
            };
            let found = segments[..count].split_inclusive(|segment| segment.more == 0);
            let found =
                found.map(|frame| frame.iter().flat_map(bytes).copied().collect::<Vec<u8>>());
            assert!(found.eq(frames.iter().cloned()), "{keys}, round {round}");
            pool.import(&segments[..count], &mut burst).unwrap();
        }
        assert_eq!(to.1.tx[0].send(&mut burst).unwrap(), 16);
        model.step();
        assert!(model.take_sent(1) == frames, "{keys}, round {round}");
    }

    model.while_running(|| {
        assert!(to.1.tx[0].drain(Duration::from_secs(30)).unwrap());
        drop((from, to, cache));
    });
    assert_eq!(pool.take_back(&mut [ptr::null_mut(); BUFFERS]).unwrap(), BUFFERS);
    for (buffer, &gap) in buffers.iter().zip(&gaps) {
        // SAFETY: each buffer has its gap before it, and the card has stopped.
        let between = unsafe { slice::from_raw_parts(buffer.sub(gap), gap) };
        assert!(between.iter().all(|&byte| byte == GAP), "{keys}: the host's own bytes changed");
    }
}

#[test]
fn frames_arrive_in_the_hosts_buffers_and_leave_from_them() {
    for keys in ["", ",vector=off", ",compression=off", ",mode=verbs", ",prefer=rx-timestamp"] {
        Sim::new().run(|model| forward(model, keys, 1514));
    }
    for keys in [",chains=scatter", ",chains=scatter,mode=verbs"] {
        Sim::new().mtu(9000).run(|model| forward(model, keys, 9014));
    }
    Sim::new().nic(Nic::Cx6).mtu(9000).run(|model| forward(model, ",chains=striding", 3000));
}
