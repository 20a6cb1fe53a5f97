//! Forwards between two ports, both ways, until COUNT packets have passed.
//!
//!     cargo run --example forward -- rdma:mlx5_0 rdma:mlx5_1 1000000

use std::error::Error;
use std::time::Duration;

use ringport::{Burst, Pool, Port};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [left, right, count] = &arguments[..] else {
        return Err("usage: forward PORT PORT COUNT".into());
    };
    let count: usize = count.parse()?;

    // Both ports use one pool, so a packet crosses with no copy.
    let pool = Pool::builder(8192).build()?;
    let (left, mut a) = Port::builder(left).queues(1, 1).open(&pool)?;
    let (right, mut b) = Port::builder(right).queues(1, 1).open(&pool)?;
    let _cache = pool.thread_cache();

    let mut lanes = [
        (&mut a.rx[0], Burst::with_capacity(256), &mut b.tx[0]),
        (&mut b.rx[0], Burst::with_capacity(256), &mut a.tx[0]),
    ];
    let mut passed = 0;
    while passed < count {
        for (rx, burst, tx) in &mut lanes {
            // What the send ring has no room for stays in the burst for the next round.
            rx.recv(burst)?;
            passed += tx.send(burst)?;
        }
    }

    for (_, _, tx) in &mut lanes {
        tx.drain(Duration::from_secs(5))?;
    }
    for port in [left, right] {
        let (spec, stats) = (&port.info().spec, port.stats());
        let (received, sent, dropped) = (stats.rx.packets, stats.tx.packets, stats.drops().total());
        println!("{spec}: received {received}, sent {sent}, dropped {dropped}");
    }
    Ok(())
}
