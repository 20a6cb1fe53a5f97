//! A port with no device, to measure the framework alone: it always has packets and takes them all.

use std::sync::Arc;

use crate::backend::{Backend, Control, Opened, RxPath, TxPath};
use crate::config::Config;
use crate::counters::Counters;
use crate::spec::Keys;
use crate::{Burst, Error, Features, Link, Pool, PortInfo, PortProbe, Result};

const FCS: usize = 4;

struct Null {
    frame_len: usize,
    receives: bool,
}

pub(crate) fn parse(config: &Config, keys: &mut Keys) -> Result<Box<dyn Backend>> {
    if !config.target.is_empty() {
        return Err(Error::config("a null port has no target", "write null: or null:size=64"));
    }
    let frame_len = keys.number("size", 18..=32_768)?.unwrap_or(64) - FCS;
    Ok(Box::new(Null { frame_len, receives: keys.switch("rx")?.unwrap_or(true) }))
}

impl Backend for Null {
    fn probe(&self, config: &Config, _buffer_size: usize) -> Result<PortProbe> {
        Ok(PortProbe::new("null", None, config))
    }

    fn open(&self, config: &Config, pool: &Pool) -> Result<Opened> {
        config.negotiate(Features::empty())?;
        if self.frame_len > pool.info().buffer_size {
            let largest = pool.info().buffer_size + FCS;
            return Err(Error::config(
                format!("size={} does not fit the pool's buffers", self.frame_len + FCS),
                format!("use a size up to {largest}, or larger buffers"),
            ));
        }
        let frame_len = self.receives.then_some(self.frame_len);
        let queue = || Box::new(Queue { pool: pool.clone(), frame_len, counters: Counters::new() });
        Ok(Opened {
            info: PortInfo::new("null", "null", config),
            control: Arc::new(AlwaysUp),
            rx: (0..config.rx_total()).map(|_| queue() as _).collect(),
            tx: (0..config.tx_total()).map(|_| queue() as _).collect(),
        })
    }
}

struct AlwaysUp;

impl Control for AlwaysUp {
    fn link(&self) -> Result<Link> {
        Ok(Link { up: true, speed: None })
    }
}

struct Queue {
    pool: Pool,
    frame_len: Option<usize>,
    counters: Arc<Counters>,
}

impl RxPath for Queue {
    fn recv(&mut self, burst: &mut Burst) -> Result<usize> {
        let Some(len) = self.frame_len else { return Ok(0) };
        let earlier = burst.len();
        let count = self.pool.alloc_burst(burst, usize::MAX);
        for packet in burst.iter_mut().skip(earlier) {
            // `open` checked that it fits.
            let _ = packet.append(len);
        }
        self.counters.passed(count as u64, (count * len) as u64);
        Ok(count)
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn dump(&self) -> String {
        "no ring".into()
    }
}

impl TxPath for Queue {
    fn send(&mut self, burst: &mut Burst) -> Result<usize> {
        let count = burst.len();
        let bytes: usize = burst.drain().map(|packet| packet.len()).sum();
        self.counters.passed(count as u64, bytes as u64);
        Ok(count)
    }

    fn reclaim(&mut self) -> Result<usize> {
        Ok(0)
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn dump(&self) -> String {
        "no ring".into()
    }

    fn pending(&self) -> usize {
        0
    }
}
