//! The part of a forwarder's status that `ctl` and `top` show.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::units::scaled;

#[derive(Clone, Default, Deserialize)]
pub struct Status {
    pub seconds: f64,
    pub ports: Vec<Port>,
    pub pool: Pool,
    pub workers: Vec<Worker>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Counts {
    pub rx_packets: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    pub drops: BTreeMap<String, u64>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Port {
    pub name: String,
    pub spec: String,
    pub present: bool,
    pub link: Link,
    #[serde(flatten)]
    pub counts: Counts,
    pub queues: Vec<Counts>,
}

impl Port {
    pub fn state(&self) -> &'static str {
        match (self.present, self.link.up) {
            (false, _) => "removed",
            (true, false) => "down",
            (true, true) => "up",
        }
    }
}

#[derive(Clone, Default, Deserialize)]
pub struct Link {
    pub up: bool,
    pub bits_per_second: Option<u64>,
    pub changes: u64,
}

impl Link {
    pub fn speed(&self) -> String {
        self.bits_per_second.map_or("-".into(), |speed| scaled(speed as f64, "bit/s"))
    }
}

#[derive(Clone, Default, Deserialize)]
pub struct Pool {
    pub buffers: u64,
    pub free: u64,
}

#[derive(Clone, Default, Deserialize)]
pub struct Worker {
    pub core: usize,
    pub packets: u64,
    pub polls: u64,
    pub busy_polls: u64,
}
