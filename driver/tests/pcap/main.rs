//! Capture files as ports.

mod files;
mod reading;
mod tshark;
mod writing;

use std::path::Path;

use ringport::{Burst, Drops, Error, Features, HugePages, Pool, Port};

fn pool() -> Pool {
    Pool::builder(1024).huge_pages(HugePages::Off).build().unwrap()
}

fn frame(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 7 + seed + (at >> 8)) as u8).collect()
}

#[derive(Debug, Default)]
struct Reading {
    frames: Vec<Vec<u8>>,
    times: Vec<Option<u64>>,
    drops: Drops,
    warnings: Vec<String>,
    error: Option<Error>,
}

fn read(path: &Path, keys: &str) -> Result<Reading, Error> {
    read_with(&pool(), path, keys)
}

fn read_with(pool: &Pool, path: &Path, keys: &str) -> Result<Reading, Error> {
    let spec = format!("pcap:in={},{keys}", path.display());
    let (port, mut queues) = Port::builder(spec).require(Features::RX_TIMESTAMP).open(pool)?;
    let (mut reading, mut burst) = (Reading::default(), Burst::with_capacity(7));
    while !queues.rx[0].is_finished() && reading.error.is_none() {
        reading.error = queues.rx[0].recv(&mut burst).err();
        for packet in burst.drain() {
            reading.frames.push(packet.to_vec());
            reading.times.push(packet.timestamp());
        }
    }
    while let Some(event) = port.poll_event() {
        reading.warnings.push(event.to_string());
    }
    let stats = port.stats().rx;
    assert_eq!(stats.packets, reading.frames.len() as u64);
    assert_eq!(stats.bytes, reading.frames.iter().map(|frame| frame.len() as u64).sum());
    assert_eq!(pool.stats().in_use, 0);
    Ok(Reading { drops: stats.drops, ..reading })
}

/// Whether a test that needs something can run; in CI it must.
fn has(present: bool, what: &str) -> bool {
    assert!(present || std::env::var("CI").as_deref() != Ok("true"), "CI lacks {what}");
    if !present {
        eprintln!("skipped: this test needs {what}");
    }
    present
}
