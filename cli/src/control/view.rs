//! The part of a forwarder's status that `ctl` and `top` show.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::report::{Counts, LinkReport, RouteReport, RuleReport, SetReport};

#[derive(Clone, Default, Deserialize)]
pub struct Status {
    pub seconds: f64,
    pub ports: Vec<Port>,
    pub pool: Pool,
    pub workers: Vec<Worker>,
    pub sets: Vec<SetReport>,
    pub routes: Option<RouteReport>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Port {
    pub name: String,
    pub spec: String,
    pub present: bool,
    pub link: LinkReport,
    #[serde(flatten)]
    pub counts: Counts,
    pub queues: Vec<Counts>,
    pub kernel: BTreeMap<String, u64>,
    pub rules: Vec<RuleReport>,
}

impl Port {
    pub fn state(&self) -> &'static str {
        match (self.present, self.link.state.up) {
            (false, _) => "removed",
            (true, false) => "down",
            (true, true) => "up",
        }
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
