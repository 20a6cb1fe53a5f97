//! Handing packets to the kernel, at a bounded rate for each port and cause.
//!
//! The kernel does its work on the thread that hands a packet over, so workers only queue them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use ringport::Packet;
use ringport::forwarding::Punt;

use super::settings::Routing;
use crate::datapath::limit::{Bucket, Now};
use crate::datapath::reason::Reason;
use crate::datapath::tally::{Dropped, Tally};
use crate::error::Result;
use crate::host::{cores, threads};
use crate::status::KERNEL_CAUSES;

/// The packets that can wait in each of the two queues.
const BACKLOG: usize = 1024;
/// The most buffers that wait for the kernel.
pub const BUFFERS: usize = 2 * BACKLOG;
const DEPTH: Duration = Duration::from_millis(100);
const CAUSES: usize = KERNEL_CAUSES.len();

/// In the order of [`KERNEL_CAUSES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Own,
    OtherPath,
    Ttl,
    Neighbour,
    Mtu,
    Options,
    NoRoute,
    /// The kernel has had the frame already.
    Copy,
}

impl Cause {
    pub fn name(self) -> &'static str {
        KERNEL_CAUSES[self as usize]
    }
}

struct PortShare {
    buckets: [Bucket; CAUSES],
    passed: [AtomicU64; CAUSES],
    refused: AtomicU64,
    /// `None` while the port is closed.
    path: Mutex<Option<Punt>>,
}

impl PortShare {
    fn path(&self) -> MutexGuard<'_, Option<Punt>> {
        self.path.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Shared {
    ports: Vec<PortShare>,
    /// The kernel's own packets, which go first, and all others.
    queues: [ArrayQueue<(Packet, usize, Cause)>; 2],
    thread: OnceLock<Thread>,
    is_ending: AtomicBool,
}

impl Shared {
    fn serve(&self) {
        loop {
            let is_last = self.is_ending.load(Acquire);
            while let Some((packet, port, cause)) = self.queues.iter().find_map(ArrayQueue::pop) {
                let port = &self.ports[port];
                let is_sent = port.path().as_ref().is_some_and(|path| path.send(&packet).is_ok());
                (if is_sent { &port.passed[cause as usize] } else { &port.refused })
                    .fetch_add(1, Relaxed);
            }
            if is_last {
                return;
            }
            thread::park();
        }
    }
}

/// The control side.
pub struct KernelPath {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl KernelPath {
    /// Its thread keeps off the `busy` cores if it can.
    pub fn start(ports: usize, routing: &Routing, busy: &[usize]) -> Result<Self> {
        let port = |_| PortShare {
            buckets: std::array::from_fn(|cause| {
                let is_exception = cause > Cause::OtherPath as usize;
                Bucket::new(
                    if is_exception { routing.exception_rate } else { routing.host_rate },
                    DEPTH,
                )
            }),
            passed: Default::default(),
            refused: AtomicU64::new(0),
            path: Mutex::new(None),
        };
        let shared = Arc::new(Shared {
            ports: (0..ports).map(port).collect(),
            queues: [(); 2].map(|()| ArrayQueue::new(BACKLOG)),
            thread: OnceLock::new(),
            is_ending: AtomicBool::new(false),
        });
        let (own, busy) = (shared.clone(), busy.to_vec());
        let thread = threads::spawn("punt", move || {
            cores::avoid(&busy);
            own.serve();
        })?;
        shared.thread.get_or_init(|| thread.thread().clone());
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn set_path(&self, port: usize, path: Option<Punt>) {
        let _old = std::mem::replace(&mut *self.shared.ports[port].path(), path);
    }

    pub fn punter(&self, port: usize) -> Punter {
        Punter { shared: self.shared.clone(), port, credits: [0; _], copies: 0 }
    }

    /// What a port has passed since the last call, by cause, and what the kernel would not take.
    pub fn take_counts(&self, port: usize) -> (impl Iterator<Item = (&'static str, u64)>, Dropped) {
        let PortShare { passed, refused, .. } = &self.shared.ports[port];
        let passed =
            KERNEL_CAUSES.iter().zip(passed).map(|(&cause, it)| (cause, it.swap(0, Relaxed)));
        let (reason, packets) = (Reason::KernelRefused.name(), refused.swap(0, Relaxed));
        (passed, Dropped { port, reason, packets })
    }

    /// Hands over what waits, and then leaves the ports to the kernel.
    pub fn finish(&mut self) {
        self.shared.is_ending.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has been printed already.
            let _ = thread.join();
        }
        (0..self.shared.ports.len()).for_each(|port| self.set_path(port, None));
    }
}

impl Drop for KernelPath {
    fn drop(&mut self) {
        self.finish();
    }
}

/// One receive queue's side.
pub struct Punter {
    shared: Arc<Shared>,
    port: usize,
    credits: [u64; CAUSES],
    copies: u64,
}

impl Punter {
    #[inline(never)]
    pub fn punt(&mut self, packet: Packet, cause: Cause, now: &mut Now, tally: &mut Tally) {
        if packet.data().first().is_some_and(|first| first & 1 != 0) {
            self.copies += 1;
            return;
        }
        let (Shared { ports, queues, thread, .. }, place) = (&*self.shared, cause as usize);
        if !ports
            .get(self.port)
            .is_some_and(|it| it.buckets[place].spend(1, &mut self.credits[place], now))
        {
            return tally.discard(packet, Reason::KernelLimit);
        }
        match queues[usize::from(cause != Cause::Own)].push((packet, self.port, cause)) {
            Ok(()) => thread.get().into_iter().for_each(Thread::unpark),
            Err((packet, ..)) => tally.discard(packet, Reason::KernelLimit),
        }
    }

    pub fn publish_counts(&mut self) {
        let copies = std::mem::take(&mut self.copies);
        self.shared.ports[self.port].passed[Cause::Copy as usize].fetch_add(copies, Relaxed);
    }
}
