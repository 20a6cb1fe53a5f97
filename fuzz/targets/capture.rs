//! Capture files. Whatever is read from one survives being written and read again.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use ringport::{Burst, Features, HugePages, Packet, Pool, PoolAudit, Port};

/// A small zipped file can hold any number.
const MOST_FRAMES: usize = 64;

static POOL: LazyLock<Pool> = LazyLock::new(|| {
    Pool::builder(1024).buffer_size(512).huge_pages(HugePages::Off).build().unwrap()
});

struct Record {
    frame: Vec<u8>,
    wire_len: u32,
    time: Option<u64>,
}

impl Record {
    fn of(packet: &Packet) -> Self {
        let frame = packet.to_vec();
        let wire_len = (frame.len() as u32).saturating_add(packet.cut_off());
        Self { frame, wire_len, time: packet.timestamp() }
    }
}

/// Each record of a file, after passing it to the port's other side.
fn relay(spec: &str) -> Vec<Record> {
    let (mut records, mut burst) = (Vec::new(), Burst::with_capacity(7));
    let opened = Port::builder(spec).require(Features::RX_TIMESTAMP).open(&POOL);
    let Ok((port, mut queues)) = opened else { return records };
    let (rx, tx) = (&mut queues.rx[0], &mut queues.tx[0]);
    while !rx.is_finished() && records.len() < MOST_FRAMES && rx.recv(&mut burst).is_ok() {
        records.extend(burst.iter().map(Record::of));
        while !burst.is_empty() {
            tx.send(&mut burst).unwrap();
        }
    }
    let (counted, lengths) = (port.stats().rx, records.iter().map(|it| it.frame.len() as u64));
    assert!(lengths.clone().all(|len| (14..=262_144 + 14).contains(&len)));
    assert_eq!((counted.packets, counted.bytes), (records.len() as u64, lengths.sum()));
    records
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, file)) = input.split_last() else { return };
    let folder = tempfile::tempdir().unwrap();
    let [given, copy] = ["given", "copy"].map(|name| folder.path().join(name));
    fs::write(&given, file).unwrap();
    let truncated = ["drop", "keep", "pad"][usize::from(choice % 3)];
    let spec = format!("pcap:in={},out={},truncated={truncated}", given.display(), copy.display());
    Port::builder(&spec).check().unwrap();
    let mut records = relay(&spec);
    records.retain(|it| it.frame.len() <= 262_144);
    records.truncate(MOST_FRAMES);
    let again = relay(&format!("pcap:in={},truncated=keep", copy.display()));
    assert!(again.len() >= records.len());
    for (first, second) in records.iter().zip(&again) {
        assert_eq!((&first.frame, first.wire_len), (&second.frame, second.wire_len));
        assert!(first.time.is_none() || first.time == second.time);
    }
    assert_eq!(POOL.audit(), PoolAudit::default());
});
