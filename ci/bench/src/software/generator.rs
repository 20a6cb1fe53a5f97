//! The memif peer that both forwarders face. It keeps a ring's worth of frames in flight, so none
//! is dropped, and times their return.
//!
//! It does as much work for each frame as `ringport fwd` does, so it may be Ringport's limit. That
//! can only lower the ratio.

use std::thread;
use std::time::{Duration, Instant};

use ringport::{Burst, HugePages, Pool, Port, Queues};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::forwarder::{Forwarder, LONGEST_RUN};
use crate::bench::{Result, median};

const RING: usize = 1024;
const BURST: usize = 256;
const FRAME_LEN: usize = 60;
/// A lap is far shorter than a time slice, so on a busy host most laps are still undisturbed.
const LAP: usize = 8192;
const LAPS: usize = 2000;
/// On a busy host it settles for fewer laps after this long.
const ENOUGH: (Duration, usize) = (Duration::from_millis(1500), 30);

/// Packets a second in the median lap, through the forwarder that `start` starts.
pub fn echo_rate(
    spec: &str,
    core: usize,
    start: impl FnOnce() -> Result<Forwarder>,
) -> Result<f64> {
    let pool = Pool::builder(8192).huge_pages(HugePages::Off).build()?;
    let (port, memif) = Port::builder(spec).rings(RING, RING).open(&pool)?;
    let (mut forwarder, began) = (start()?, Instant::now());
    while !port.link()?.up {
        forwarder.check_alive()?;
        if began.elapsed() > LONGEST_RUN {
            return Err("the forwarder did not connect".into());
        }
        thread::sleep(Duration::from_millis(1));
    }
    let pinned = move || {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only)?;
        laps(&pool, memif)
    };
    Ok(median(thread::spawn(pinned).join().map_err(|_| "the generator panicked")??))
}

fn laps(pool: &Pool, mut memif: Queues) -> Result<Vec<f64>> {
    let (_cache, (_port, mut null)) = (pool.thread_cache(), Port::builder("null:").open(pool)?);
    let (mut outgoing, mut incoming) = (Burst::with_capacity(BURST), Burst::with_capacity(BURST));
    let (began, mut rates) = (Instant::now(), Vec::with_capacity(LAPS));
    let (mut in_flight, mut returned, mut lap_began, mut polls) = (0, 0, began, 0u32);
    while rates.len() < LAPS {
        let count = memif.rx[0].recv(&mut incoming)?;
        null.tx[0].send(&mut incoming)?;
        (in_flight, returned) = (in_flight - count, returned + count);
        if in_flight + BURST <= RING {
            null.rx[0].recv(&mut outgoing)?;
            in_flight += memif.tx[0].send(&mut outgoing)?;
        }
        if returned >= LAP {
            let now = Instant::now();
            rates.push(returned as f64 / (now - lap_began).as_secs_f64());
            (returned, lap_began) = (0, now);
            if now - began > ENOUGH.0 && rates.len() >= ENOUGH.1 {
                break;
            }
        }
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(1 << 16) && began.elapsed() > LONGEST_RUN {
            return Err(format!("only {} laps came back", rates.len()).into());
        }
    }
    let received = memif.rx[0].stats().totals;
    if received.bytes != received.packets * FRAME_LEN as u64 || received.drops.total() > 0 {
        return Err(format!("the frames came back changed: {received:?}").into());
    }
    Ok(rates)
}
