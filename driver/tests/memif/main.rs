//! memif against itself, a mock peer that breaks the rules, and DPDK.

mod fuzz;
mod handshake;
mod life_cycle;
mod mock;
mod rings;
mod testpmd;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ringport::{Burst, Event, HugePages, Pool, Port, RxQueue, TxQueue};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        if start.elapsed() > Duration::from_millis(1) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn frame(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 7 + seed + (at >> 8)) as u8).collect()
}

/// A socket's path in a folder of its own.
fn socket() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    (folder, path)
}

fn pool() -> Pool {
    Pool::builder(4096).huge_pages(HugePages::Off).build().unwrap()
}

/// One of our ports.
struct End {
    port: Port,
    rx: Vec<RxQueue>,
    tx: Vec<TxQueue>,
    pool: Pool,
}

impl End {
    fn open(path: &Path, keys: &str) -> Self {
        Self::try_open(&pool(), path, keys).unwrap()
    }

    #[allow(unsafe_code)]
    fn try_open(pool: &Pool, path: &Path, keys: &str) -> ringport::Result<Self> {
        let builder = Port::builder(format!("memif:{},{keys}", path.display()));
        // SAFETY: the mock writes to no buffer but those on offer, and nor do DPDK and our ports.
        let (port, queues) = unsafe { builder.trust_peer() }.open(pool)?;
        Ok(Self { port, rx: queues.rx, tx: queues.tx, pool: pool.clone() })
    }

    fn is_up(&self) -> bool {
        self.port.link().unwrap().up
    }

    fn events(&self) -> Vec<String> {
        std::iter::from_fn(|| self.port.poll_event()).map(|event| event.to_string()).collect()
    }

    #[track_caller]
    fn expect_warning(&self, words: &str) {
        let mut seen = Vec::new();
        until(words, || {
            let event = self.port.poll_event().inspect(|event| eprintln!("event: {event}"));
            seen.extend(event);
            seen.iter().any(|it| matches!(it, Event::Warning(text) if text.contains(words)))
        });
    }

    fn burst(&self, frames: &[Vec<u8>]) -> Burst {
        let mut burst = Burst::with_capacity(frames.len());
        frames.iter().for_each(|it| burst.push(self.pool.alloc_from(it).unwrap()).unwrap());
        burst
    }

    /// One call of `send`; what it does not take is freed.
    fn send(&mut self, queue: usize, frames: &[Vec<u8>]) -> usize {
        let mut burst = self.burst(frames);
        self.tx[queue].send(&mut burst).unwrap()
    }

    /// One call of `recv`.
    fn receive(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let mut burst = Burst::with_capacity(1100);
        self.rx[queue].recv(&mut burst).unwrap();
        burst.iter().map(|packet| packet.to_vec()).collect()
    }

    /// Closes the port, and checks that its buffers come home.
    fn close(self) {
        let pool = self.pool.clone();
        drop(self);
        until("every buffer", || {
            // Any port's progress collects the buffers that a zero-copy peer has let go of.
            let _ = Self::try_open(&pool, "/nonexistent/socket".as_ref(), "");
            pool.stats().in_use == 0
        });
    }
}

fn connect(one: &End, other: &End) {
    until("the link", || one.is_up() & other.is_up());
}

/// Passes frames from one queue to its opposite number, using no call but `send` and `recv`.
#[track_caller]
fn pass(from: &mut End, to: &mut End, queue: usize, frames: &[Vec<u8>]) {
    let (mut burst, mut received) = (from.burst(frames), Vec::new());
    until("the frames", || {
        from.tx[queue].send(&mut burst).unwrap();
        received.extend(to.receive(queue));
        received.len() >= frames.len()
    });
    assert!(received == frames);
}

fn pass_both_ways(one: &mut End, other: &mut End) {
    let frames = [60, 9000, 14, 2048, 2049].map(|len| frame(len, len));
    pass(one, other, 0, &frames);
    pass(other, one, 0, &frames);
}
