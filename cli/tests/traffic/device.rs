//! A device under test, between two memif ports.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringport::{Burst, HugePages, Pool, Port};

use crate::harness::Folder;

pub const INTO: &str = "memif:in.sock";
pub const OUT_OF: &str = "memif:out.sock";

/// The stream of an untagged UDP test frame over IPv4.
pub fn stream(frame: &[u8]) -> u16 {
    u16::from_le_bytes([frame[46], frame[47]])
}

pub struct Device {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Device {
    /// `treat` gets each frame, and the queue of those that are to leave.
    pub fn start(
        folder: &Folder,
        mut treat: impl FnMut(Vec<u8>, &mut VecDeque<Vec<u8>>) + Send + 'static,
    ) -> Self {
        let pool = Pool::builder(4096).huge_pages(HugePages::Off).build().unwrap();
        let [mut near, mut far] = ["in.sock", "out.sock"].map(|name| {
            let spec = format!("memif:{},role=server", folder.path(name).display());
            Port::builder(spec).open(&pool).unwrap()
        });
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            let _cache = pool.thread_cache();
            let [mut arrived, mut leaving] = [256; 2].map(Burst::with_capacity);
            let mut queue = VecDeque::new();
            while !stopped.load(Relaxed) {
                let received = near.1.rx[0].recv(&mut arrived).unwrap();
                arrived.drain().for_each(|packet| treat(packet.to_vec(), &mut queue));
                for frame in queue.drain(..queue.len().min(leaving.room())) {
                    leaving.push(pool.alloc_from(&frame).unwrap()).unwrap();
                }
                if received + far.1.tx[0].send(&mut leaving).unwrap() == 0 {
                    thread::sleep(Duration::from_micros(200));
                }
            }
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        let ended = self.thread.take().unwrap().join();
        assert!(ended.is_ok() || thread::panicking());
    }
}

/// Mistreats packets by their number in a stream of 10,000.
pub struct Impairments<T> {
    seen: usize,
    held: Vec<(usize, T)>,
}

impl<T: Clone> Impairments<T> {
    pub const EXPECTED: [(&'static str, u64); 6] = [
        ("packets", 9889),
        ("lost", 111),
        ("corrupt", 10),
        ("duplicates", 40),
        ("reordered", 20),
        ("foreign", 0),
    ];

    pub fn new() -> Self {
        Self { seen: 0, held: Vec::new() }
    }

    /// The very first packet and the very last are among those dropped.
    pub fn treat(&mut self, mut item: T, damage: fn(&mut T), out: &mut impl Extend<T>) {
        let number = self.seen;
        self.seen += 1;
        match number {
            _ if number == 0 || number % 100 == 99 => {}
            _ if number % 1000 == 1 => {
                damage(&mut item);
                out.extend([item]);
            }
            _ if number % 500 == 2 => self.held.push((number + 300, item)),
            _ if number % 500 == 3 => out.extend([item.clone(), item]),
            _ if number % 500 == 4 => {
                self.held.push((number + 77, item.clone()));
                out.extend([item]);
            }
            _ => out.extend([item]),
        }
        out.extend(self.held.extract_if(.., |(due, _)| *due == number).map(|(_, item)| item));
    }
}
