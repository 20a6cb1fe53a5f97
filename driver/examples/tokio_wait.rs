//! Receives COUNT packets with a tokio task for each queue, using no CPU while none arrive.
//!
//!     cargo run --example tokio_wait -- rdma:mlx5_0,queues=4 1000

use std::error::Error;
use std::os::fd::OwnedFd;

use ringport::{Burst, Pool, Port, RxQueue};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct AsyncRx {
    queue: RxQueue,
    wake: AsyncFd<OwnedFd>,
}

impl AsyncRx {
    #[allow(unsafe_code)]
    fn new(queue: RxQueue) -> Result<Self> {
        let wake = queue.wake_fd().ok_or("this port cannot sleep")?.try_clone_to_owned()?;
        // SAFETY: an `OwnedFd` stays open and the same, and this one is never replaced.
        let wake = unsafe { AsyncFd::register_with_interest(wake, Interest::READABLE) }?;
        Ok(Self { queue, wake })
    }

    /// Waits for at least one packet. It loses none if it is cancelled.
    async fn recv(&mut self, burst: &mut Burst) -> Result<usize> {
        loop {
            // A busy queue never has to wait, and must not starve the other tasks.
            tokio::task::yield_now().await;
            let count = self.queue.recv(burst)?;
            if count > 0 {
                return Ok(count);
            }
            if self.queue.arm()? {
                self.wake.readable().await?.clear_ready();
            }
        }
    }
}

async fn count_packets(mut rx: AsyncRx, counts: mpsc::Sender<Result<usize>>) {
    let mut burst = Burst::with_capacity(64);
    while counts.send(rx.recv(&mut burst).await).await.is_ok() {
        burst.clear();
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [spec, count] = &arguments[..] else { return Err("usage: tokio_wait PORT COUNT".into()) };
    let count: usize = count.parse()?;

    let pool = Pool::builder(16_384).build()?;
    let (port, queues) = Port::builder(spec).open(&pool)?;
    // A cache is a thread's, not a task's. With more threads, make one in `on_thread_start`.
    let _cache = pool.thread_cache();

    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (sender, mut counts) = mpsc::channel(16);
        for queue in queues.rx {
            tokio::spawn(count_packets(AsyncRx::new(queue)?, sender.clone()));
        }
        drop(sender);
        let mut received = 0;
        while received < count {
            received += counts.recv().await.ok_or("the port has no receive queue")??;
        }
        let each: Vec<u64> = port.stats().rx_queues.iter().map(|q| q.totals.packets).collect();
        println!("received {received}, by queue {each:?}");
        Ok(())
    })
}
