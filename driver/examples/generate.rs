//! Sends COUNT numbered frames as fast as a port takes them.
//!
//!     cargo run --example generate -- pcap:out=numbered.pcap 1000

use std::error::Error;
use std::time::Duration;

use ringport::{Burst, MacAddr, Pool, Port};

/// The ethertype that IEEE 802 keeps for local experiments.
const EXPERIMENT: u16 = 0x88b5;
const DESTINATION: MacAddr = MacAddr([0x02, 0, 0, 0, 0, 2]);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [spec, count] = &arguments[..] else { return Err("usage: generate PORT COUNT".into()) };
    let count: usize = count.parse()?;

    let pool = Pool::builder(4096).build()?;
    let (port, mut queues) = Port::builder(spec).queues(0, 1).open(&pool)?;
    let tx = &mut queues.tx[0];
    let _cache = pool.thread_cache();

    let mut template = [0; 60];
    template[..6].copy_from_slice(&DESTINATION.0);
    template[6..12].copy_from_slice(&port.info().mac.unwrap_or_default().0);
    template[12..14].copy_from_slice(&EXPERIMENT.to_be_bytes());

    let mut burst = Burst::with_capacity(64);
    let mut made = 0;
    while made < count || !burst.is_empty() {
        let unsent = burst.len();
        pool.alloc_burst(&mut burst, count - made);
        for packet in &mut burst[unsent..] {
            let frame = packet.append(template.len())?;
            frame.copy_from_slice(&template);
            frame[14..22].copy_from_slice(&(made as u64).to_be_bytes());
            made += 1;
        }
        tx.send(&mut burst)?;
    }

    tx.drain(Duration::from_secs(5))?;
    let stats = port.stats().tx;
    println!("sent {}, dropped {}", stats.packets, stats.drops.total());
    Ok(())
}
