//! One try at opening a port again. Its rules and address are in force before its first frame.

use std::sync::Arc;

use ringport::{Features, MacAddr, Pool, Port, PortBuilder, PortInfo, Queues, Receive, Rule};

use super::found::Found;
use crate::datapath::edit::Edit;
use crate::settings::Settings;

const SMALLEST_RING: usize = 16;

/// The address that an open port made up, and that its neighbours have learnt. An address that it
/// took from its interface is the new interface's after a reconnect.
pub fn made_up_mac(port: &Port, receive: Receive) -> Option<MacAddr> {
    let info = port.info();
    let is_the_interfaces = match receive {
        Receive::Own => false,
        Receive::All => info.interface.is_some(),
        _ => !info.features.contains(Features::RULES),
    };
    info.mac.filter(|_| !is_the_interfaces)
}

pub struct Attempt {
    pub settings: Arc<Settings>,
    pub number: usize,
    /// The port with no rules at all.
    pub builder: PortBuilder,
    pub rules: Arc<[Rule]>,
    pub mac: Option<MacAddr>,
    pub pool: Pool,
    /// The most buffers that its receive rings may take.
    pub rx_buffers: usize,
    /// Whether a bare interface name may become another kind of port than it was.
    pub any_kind: bool,
    /// Whether it takes all of its interface's traffic.
    pub takes_all: bool,
    /// What the port and its peer were.
    pub before: PortInfo,
    pub peer: Option<PortInfo>,
}

pub struct Refusal {
    pub reason: String,
    /// The interface of a bare name is there, but as another kind of port.
    pub is_other_kind: bool,
}

pub struct Reopened {
    pub port: Port,
    pub queues: Queues,
    pub warning: Option<String>,
}

impl Refusal {
    fn new(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), is_other_kind: false }
    }
}

impl From<ringport::Error> for Refusal {
    fn from(error: ringport::Error) -> Self {
        Self::new(error.reason())
    }
}

impl Attempt {
    pub fn run(self) -> Result<Reopened, Refusal> {
        let (found, warning) = self.fit_to_pool()?;
        if let Some(conflict) = found.host_conflict().filter(|_| self.takes_all) {
            return Err(Refusal::new(conflict));
        }
        self.check_kind(found.probe.backend)?;
        // So that a later reload may bring marks, as it could before.
        let builder = found.builder.prefer(self.before.features & Features::RX_MARK);
        let builder = self.mac.into_iter().fold(builder, PortBuilder::mac);
        let opened = builder.rules(self.rules.iter().cloned()).open(&self.pool);
        // Having waited for its old kind, it need not wait again.
        let is_other_kind = found.probe.backend != self.before.backend;
        let (port, queues) = opened.map_err(|error| Refusal { is_other_kind, ..error.into() })?;
        let (own, settings) = (port.info(), &self.settings);
        self.check_kind(own.backend)?;
        let peer = self.peer.as_ref().unwrap_or(own);
        let number = settings.peer(self.number);
        let directions = number.map(|number| [(own, peer, number), (peer, own, self.number)]);
        for (from, to, number) in directions.into_iter().flatten().filter(|it| it.0.rx_queues > 0) {
            settings.check_direction(from, to).map_err(Refusal::new)?;
            Edit::new(&settings.mac_edit, to, number).map_err(Refusal::new)?;
        }
        if own.rx_queues > 0 {
            settings.check_source(own).map_err(Refusal::new)?;
        }
        Ok(Reopened { port, queues, warning })
    }

    fn check_kind(&self, kind: &str) -> Result<(), Refusal> {
        if self.any_kind || kind == self.before.backend {
            return Ok(());
        }
        let reason = format!("so far it would open as {kind}, not as {}", self.before.backend);
        Err(Refusal { reason, is_other_kind: true })
    }

    /// A larger MTU or more queues take more buffers than the pool was made for. Shorter rings
    /// keep the port forwarding without starving the others.
    fn fit_to_pool(&self) -> ringport::Result<(Found, Option<String>)> {
        let find = |builder| Found::probe(builder, self.pool.info().buffer_size);
        let mut found = find(self.builder.clone())?;
        let (wanted, mut ring) = (found.probe.rx_buffers, found.builder.outline()?.rx_ring);
        let mut warning = None;
        while found.probe.rx_buffers > self.rx_buffers && ring > SMALLEST_RING {
            ring /= 2;
            found =
                find(self.builder.clone().without_key("rx-ring").rings(ring, self.before.tx_ring))?;
            warning = Some(format!(
                "the device now needs up to {wanted} buffers and the pool has {} for it, so it \
                 runs with rx-ring={ring}; restart to size the pool anew",
                self.rx_buffers
            ));
        }
        Ok((found, warning))
    }
}
