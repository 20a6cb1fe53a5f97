//! What a port is, before and after it opens.

use std::net::IpAddr;

use crate::backend::config::Config;
use crate::linux;
use crate::{Class, Features, MacAddr, PortKind, Receive, Result, Rule};

/// What is in force on an open port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortInfo {
    /// The spec as it was given, but for [its secrets](crate::Spec::redact).
    pub spec: String,
    /// The name of its kind, such as `rdma`.
    pub backend: &'static str,
    /// What that kind is and can do.
    pub kind: PortKind,
    /// The back end's data path, such as `direct`.
    pub mode: &'static str,
    /// The vector instructions that it uses, or `scalar`.
    pub vector: &'static str,
    /// The kernel's interface for the same port.
    pub interface: Option<String>,
    /// The port's own address when it opened.
    pub mac: Option<MacAddr>,
    /// The MTU when it opened.
    pub mtu: usize,
    /// The NUMA node that the device is on.
    pub numa_node: Option<u32>,
    /// The number of receive queues, over all classes.
    pub rx_queues: usize,
    /// The number of send queues, over all classes.
    pub tx_queues: usize,
    /// The size of each receive ring.
    pub rx_ring: usize,
    /// The size of each send ring.
    pub tx_ring: usize,
    /// No fewer frames than can wait in one receive queue: how many to read to be sure to empty it.
    pub rx_backlog: usize,
    /// The names of the traffic classes by number, `default` first.
    pub classes: Vec<String>,
    /// The features in force.
    pub features: Features,
    /// Those of them that software provides. Rules can move between a card and software later, and
    /// an [`Event::Warning`](crate::Event::Warning) then says why.
    pub emulated: Features,
    /// The features that could have been required, with these settings.
    pub available: Features,
    /// The clock of [`Packet::timestamp`](crate::Packet::timestamp), if that is in force.
    pub clock: Option<&'static str>,
    /// Each automatic choice that fell short, and each hazard seen, for showing to the user.
    pub warnings: Vec<String>,
}

impl PortInfo {
    /// For a back end to start from: what `config` says, with the features of its kind and an MTU
    /// of 1,500. `mode` names the data path. It fails if the kind lacks a required feature.
    pub fn new(config: &Config, mode: &'static str) -> Result<Self> {
        let names = config.classes.iter().map(|class| class.name.clone());
        Ok(Self {
            spec: config.spec.clone(),
            backend: config.kind.name,
            kind: config.kind,
            mode,
            vector: "scalar",
            interface: None,
            mac: config.macs.first().copied(),
            mtu: 1500,
            numa_node: None,
            rx_queues: config.rx_total(),
            tx_queues: config.tx_total(),
            rx_ring: config.rx_ring(),
            tx_ring: config.tx_ring(),
            rx_backlog: 2 * config.rx_ring(),
            classes: std::iter::once("default".into()).chain(names).collect(),
            features: config.negotiate(config.kind.features)?,
            emulated: Features::empty(),
            available: config.kind.features,
            clock: None,
            warnings: Vec::new(),
        })
    }

    /// Warns of each shared setting that has no effect. A program's calls are defaults for whatever
    /// port its user names, so they are not refused. A port that `steers` can change its mode later.
    pub(crate) fn warn_of_unused(&mut self, config: &Config, steers: bool) {
        let (PortKind { name, has_rings, selects, .. }, warnings) = (self.kind, &mut self.warnings);
        let lacking = config.preferred - self.features;
        if !lacking.is_empty() {
            warnings.push(format!("{lacking} was preferred, but this port lacks it"));
        }
        for (key, size) in [("rx-ring", config.rx_ring), ("tx-ring", config.tx_ring)] {
            if size.is_some() && !has_rings {
                warnings.push(format!("{key} has no effect: a {name} port has no rings"));
            }
        }
        let takes_own = config.receive == Receive::Own;
        if takes_own && config.receive_in_builder && !selects {
            warnings.push(format!("receive=own has no effect: a {name} port takes every frame"));
        }
        if config.macs.len() > 1 && !steers && !(takes_own && selects) {
            let unused = "each mac but the first has no effect";
            warnings.push(format!("{unused}: this port does not choose frames by address"));
        }
    }
}

/// What a port would be and need, from [`PortBuilder::probe`](crate::PortBuilder::probe).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortProbe {
    /// The name of its kind, such as `rdma`.
    pub backend: &'static str,
    /// What that kind is and can do.
    pub kind: PortKind,
    /// The kernel's interface for the same port.
    pub interface: Option<String>,
    /// The [name](crate::RdmaDevice::name) and port number of the RDMA device that it would drive.
    pub card: Option<(String, u8)>,
    /// The host's routable addresses on that interface or on any stacked upon it. Taking all of
    /// the port's traffic would cut them off.
    pub host_addresses: Vec<IpAddr>,
    /// The first address that was given, or else the device's own. A port that is given none, and
    /// does not take all traffic, makes one up.
    pub mac: Option<MacAddr>,
    /// The interface's MTU.
    pub mtu: Option<usize>,
    /// Which traffic it would take.
    pub receive: Receive,
    /// Whether the spec has a `receive` key.
    pub receive_in_spec: bool,
    /// The NUMA node for the pool and the workers.
    pub numa_node: Option<u32>,
    /// The number of receive queues, over all classes.
    pub rx_queues: usize,
    /// The number of send queues, over all classes.
    pub tx_queues: usize,
    /// The most buffers that the receive rings hold together.
    pub rx_buffers: usize,
    /// The most buffers that the send rings hold together.
    pub tx_buffers: usize,
    /// Whether opening may wait without limit, as it does for the reader of a named pipe.
    pub open_may_wait: bool,
}

impl PortProbe {
    /// For a back end to start from: a port on `interface`, whose rings hold no buffers.
    pub fn new(config: &Config, interface: Option<&str>) -> Self {
        let found = interface.and_then(|name| linux::Interface::find(name).ok());
        Self {
            mac: config.macs.first().copied().or(found.as_ref().map(|it| it.mac)),
            mtu: found.map(|it| it.mtu),
            receive: config.receive,
            backend: config.kind.name,
            kind: config.kind,
            interface: interface.map(Into::into),
            card: None,
            host_addresses: interface.map(linux::routable_addresses).unwrap_or_default(),
            receive_in_spec: config.receive_in_spec,
            numa_node: None,
            rx_queues: config.rx_total(),
            tx_queues: config.tx_total(),
            rx_buffers: 0,
            tx_buffers: 0,
            open_may_wait: false,
        }
    }
}

/// What the builder's calls and the spec's keys come to together, from
/// [`PortBuilder::outline`](crate::PortBuilder::outline). No device has a part in it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortOutline {
    /// The receive queues of the default class, if a number was asked for.
    pub rx_queues: Option<usize>,
    /// The send queues of the default class, if a number was asked for.
    pub tx_queues: Option<usize>,
    /// The size of each receive ring.
    pub rx_ring: usize,
    /// The buffers that the receive rings take on any device. Some need more.
    pub least_rx_buffers: usize,
    /// The classes beside the default one, the most urgent first.
    pub classes: Vec<Class>,
    /// The flow rules in order, the spec's first.
    pub rules: Vec<Rule>,
    /// The addresses that were given.
    pub macs: Vec<MacAddr>,
    /// Which traffic the port takes.
    pub receive: Receive,
    /// The features that were required, and those that the other settings need.
    pub required: Features,
    /// Whether its receive queues stay empty and yet never finish, as with `null:rx=off`.
    pub silent: bool,
}

impl PortOutline {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            rx_queues: config.rx_queues,
            tx_queues: config.tx_queues,
            rx_ring: config.rx_ring(),
            least_rx_buffers: 0,
            classes: config.classes.clone(),
            rules: config.undivided_rules.as_ref().unwrap_or(&config.rules).clone(),
            macs: config.macs.clone(),
            receive: config.receive,
            required: config.required,
            silent: false,
        }
    }
}
