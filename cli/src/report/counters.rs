//! The counters of ports and workers, as JSON has them.

use std::collections::BTreeMap;
use std::fmt;

use ringport::{BitRate, DeviceCounters, Link, QueueStats, Totals};
use ringport_engine::{PortStatus, WorkerStatus};
use serde::{Deserialize, Serialize};

use super::RuleReports;
use crate::units::grouped;

/// The FCS, the preamble and the gap between frames.
const WIRE_OVERHEAD: u64 = 24;

/// Traffic in both directions. Bytes never include the FCS.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub rx_packets: u64,
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    /// Only the reasons that occurred.
    pub drops: BTreeMap<String, u64>,
}

impl Counts {
    pub fn add_drops(&mut self, reason: &str, packets: u64) {
        if packets > 0 {
            *self.drops.entry(reason.into()).or_default() += packets;
        }
    }

    pub fn dropped(&self) -> u64 {
        self.drops.values().sum()
    }

    /// What rates are shown of: packets and bits on the wire received, the same sent, and drops.
    pub fn for_rates(&self) -> [u64; 5] {
        let bits = |packets: u64, bytes: u64| 8 * (bytes + WIRE_OVERHEAD * packets);
        let (rx, tx) = (bits(self.rx_packets, self.rx_bytes), bits(self.tx_packets, self.tx_bytes));
        [self.rx_packets, rx, self.tx_packets, tx, self.dropped()]
    }

    /// The heads of a table of [`row`](Self::row)s.
    pub fn heads(first: &str) -> Vec<String> {
        [first, "rx packets", "rx bytes", "tx packets", "tx bytes", "drops"].map(Into::into).into()
    }

    pub fn row(&self, name: String) -> Vec<String> {
        let Self { rx_packets, rx_bytes, tx_packets, tx_bytes, .. } = *self;
        let numbers = [rx_packets, rx_bytes, tx_packets, tx_bytes, self.dropped()];
        [name].into_iter().chain(numbers.map(grouped)).collect()
    }

    fn new(rx: Totals, tx: Totals) -> Self {
        let drops = rx.drops.iter().chain(tx.drops.iter());
        let mut counts = Self {
            rx_packets: rx.packets,
            rx_bytes: rx.bytes,
            tx_packets: tx.packets,
            tx_bytes: tx.bytes,
            drops: BTreeMap::new(),
        };
        drops.for_each(|(reason, packets)| counts.add_drops(reason.name(), packets));
        counts
    }
}

/// The receive queue and the send queue of one index.
#[derive(Clone, Debug, Default, Serialize)]
pub struct QueueReport {
    #[serde(flatten)]
    pub counts: Counts,
    pub pool_empty: u64,
    pub resets: u64,
    pub rx_first_fault: Option<String>,
    pub tx_first_fault: Option<String>,
}

impl QueueReport {
    fn new(rx: Option<&QueueStats>, tx: Option<&QueueStats>) -> Self {
        let totals = |queue: Option<&QueueStats>| queue.map(|q| q.totals).unwrap_or_default();
        let fault = |queue: Option<&QueueStats>| Some(queue?.first_fault?.to_string());
        Self {
            counts: Counts::new(totals(rx), totals(tx)),
            pool_empty: rx.iter().chain(&tx).map(|queue| queue.pool_empty).sum(),
            resets: rx.iter().chain(&tx).map(|queue| queue.resets).sum(),
            rx_first_fault: fault(rx),
            tx_first_fault: fault(tx),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ClassReport {
    pub name: String,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LinkState {
    pub up: bool,
    pub bits_per_second: Option<u64>,
}

impl From<Link> for LinkState {
    fn from(link: Link) -> Self {
        Self { up: link.up, bits_per_second: link.speed.map(|speed| speed.0) }
    }
}

impl fmt::Display for LinkState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.up, self.bits_per_second) {
            (false, _) => f.write_str("down"),
            (true, None) => f.write_str("up"),
            (true, Some(speed)) => write!(f, "up at {}", BitRate(speed)),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkReport {
    #[serde(flatten)]
    pub state: LinkState,
    /// How often it went up or down.
    pub changes: u64,
}

/// The physical port's counters, other than drops.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct DeviceReport {
    pub rx_pause_frames: u64,
    pub tx_pause_frames: u64,
    pub tx_discards: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct PortReport {
    pub name: String,
    pub spec: String,
    pub backend: &'static str,
    pub mode: &'static str,
    pub vector: &'static str,
    pub mac: Option<String>,
    pub features: Vec<String>,
    /// Those of them that software provides.
    pub emulated: Vec<String>,
    #[serde(flatten)]
    pub counts: Counts,
    pub queues: Vec<QueueReport>,
    pub classes: Vec<ClassReport>,
    pub link: LinkReport,
    pub device: DeviceReport,
    /// Times that a queue failed.
    pub faults: u64,
    /// Times that the port was opened again after its device had gone.
    pub reconnects: u64,
    /// What a router left to the kernel, by the causes that occurred.
    pub kernel: BTreeMap<&'static str, u64>,
    /// Filled in only for a status or a summary.
    pub rules: RuleReports,
}

impl PortReport {
    pub fn new(name: String, port: PortStatus) -> Self {
        let PortStatus { info, stats, .. } = port;
        let mut counts = Counts::new(stats.rx, stats.tx);
        port.drops.iter().for_each(|(reason, &packets)| counts.add_drops(reason, packets));
        let queue =
            |index| QueueReport::new(stats.rx_queues.get(index), stats.tx_queues.get(index));
        let class = |(number, name)| ClassReport {
            name,
            counts: Counts::new(stats.class_rx(number), stats.class_tx(number)),
        };
        let DeviceCounters { rx_pause_frames, tx_pause_frames, tx_discards, .. } = stats.device;
        let state = port.link.map(Into::into).unwrap_or_default();
        Self {
            name,
            spec: info.spec,
            backend: info.backend,
            mode: info.mode,
            vector: info.vector,
            // Unlike `Port::macs`, this does not wait for a change of rules.
            mac: info.mac.map(|mac| mac.to_string()),
            features: info.features.names().map(Into::into).collect(),
            emulated: info.emulated.names().map(Into::into).collect(),
            counts,
            queues: (0..stats.rx_queues.len().max(stats.tx_queues.len())).map(queue).collect(),
            classes: info.classes.into_iter().enumerate().map(class).collect(),
            link: LinkReport { state, changes: port.link_changes },
            device: DeviceReport { rx_pause_frames, tx_pause_frames, tx_discards },
            faults: port.faults,
            reconnects: port.reconnects,
            kernel: port.kernel,
            rules: RuleReports::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct WorkerReport {
    pub core: usize,
    pub packets: u64,
    pub polls: u64,
    /// Polls that found packets.
    pub busy_polls: u64,
    pub sleeps: u64,
}

impl From<WorkerStatus> for WorkerReport {
    fn from(WorkerStatus { core, packets, polls, busy_polls, sleeps, .. }: WorkerStatus) -> Self {
        Self { core, packets, polls, busy_polls, sleeps }
    }
}
