//! How packets are to be forwarded, and what of that can be refused with no device.

use std::time::Duration;

use ringport::forwarding::Reader;
use ringport::{Class, Features, MacAddr, PortInfo, PortOutline, Rule, RuleAction};

use crate::broker::program::find_port;
use crate::error::{Error, ErrorKind, Result};
use crate::route::settings::Routing;

/// The most ports of an engine.
pub const MOST_PORTS: usize = 64;
/// The burst unless one is given.
pub const DEFAULT_BURST: usize = 256;
/// The largest burst.
pub const LARGEST_BURST: usize = 4096;
/// The wake delay unless one is given.
pub const DEFAULT_WAKE_DELAY: Duration = Duration::from_micros(20);
/// The longest wake delay that a card can count.
pub const LONGEST_WAKE_DELAY: Duration = Duration::from_micros(4095);

/// What a worker does when it has no packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdleMode {
    /// It keeps polling: the least latency, and a whole core.
    #[default]
    Poll,
    /// It polls while packets come often, and sleeps while they are rare.
    Adaptive,
    /// It sleeps whenever its queues are empty.
    Sleep,
}

/// What happens to a frame's MAC addresses, after the stages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MacEdit {
    /// They stay as they are.
    #[default]
    Keep,
    /// Source and destination change places.
    Swap,
    /// The frame goes from the outgoing port's address to that port's next hop. There is a next hop
    /// for each port in order, or one for all.
    Rewrite(Vec<MacAddr>),
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub names: Vec<String>,
    /// How many pairs the first ports form, if not as many as they can.
    pub pairs: Option<usize>,
    pub routing: Option<Routing>,
    pub propagates_link_loss: bool,
    pub burst: usize,
    pub mac_edit: MacEdit,
    pub idle: IdleMode,
    pub wake_delay: Duration,
    pub reconnect_timeout: Option<Duration>,
    pub count: Option<u64>,
    pub trace: Option<usize>,
    pub dump_rings: bool,
}

impl Settings {
    pub fn new(ports: usize) -> Self {
        Self {
            names: (0..ports).map(default_name).collect(),
            pairs: None,
            routing: None,
            propagates_link_loss: false,
            burst: DEFAULT_BURST,
            mac_edit: MacEdit::Keep,
            idle: IdleMode::Poll,
            wake_delay: DEFAULT_WAKE_DELAY,
            reconnect_timeout: None,
            count: None,
            trace: None,
            dump_rings: false,
        }
    }

    pub fn pairs(&self) -> Pairs {
        Pairs::new(self.names.len(), self.pairs.or(self.routing.as_ref().map(|_| 0)))
    }

    pub fn peer(&self, port: usize) -> Option<usize> {
        self.pairs().peer(port)
    }

    pub fn reader(&self) -> Reader {
        if self.routing.is_some() { Reader::Router } else { Reader::Forwarder }
    }

    pub fn check(&self, ports: usize) -> Result<()> {
        let Self { burst, wake_delay, ref names, .. } = *self;
        Pairs::new(ports, self.pairs).check_count()?;
        let is_wire =
            self.pairs > Some(0) || self.propagates_link_loss || self.mac_edit != MacEdit::Keep;
        let (reason, remedy) = match &self.mac_edit {
            _ if !(1..=LARGEST_BURST).contains(&burst) => (
                format!("the burst cannot be {burst}"),
                format!("choose from 1 to {LARGEST_BURST}"),
            ),
            _ if names.len() != ports || (1..ports).any(|at| names[..at].contains(&names[at])) => (
                "the ports' names are too few, too many or alike".into(),
                "give each its own".into(),
            ),
            _ if is_wire && self.routing.is_some() => (
                "a router has no pairs, passes no link's loss on, and sets MAC addresses itself"
                    .into(),
                "leave that setting out".into(),
            ),
            _ if wake_delay > LONGEST_WAKE_DELAY => (
                format!("the wake delay cannot be {wake_delay:?}"),
                format!("choose up to {LONGEST_WAKE_DELAY:?}"),
            ),
            MacEdit::Rewrite(hops) if hops.len() != 1 && hops.len() != ports => (
                format!("there are {} next hops for {ports} ports", hops.len()),
                "give one for each port, or one for all".into(),
            ),
            _ => return Ok(()),
        };
        Err(Error::config(reason, remedy))
    }

    /// Refuses open ports between which packets cannot be forwarded.
    pub fn check_direction(&self, from: &PortInfo, to: &PortInfo) -> Result<()> {
        if to.tx_queues == 0 {
            return Err(no_send_queue(&from.spec, &to.spec));
        }
        self.check_source(from)
    }

    /// Refuses an open port that workers cannot read.
    pub fn check_source(&self, from: &PortInfo) -> Result<()> {
        if self.idle != IdleMode::Poll && !from.features.contains(Features::SLEEP) {
            let cause = format!("{}: this port cannot wake a sleeping worker", from.spec);
            return Err(Error::new(ErrorKind::CannotSleep, cause).with_remedy("have workers poll"));
        }
        Ok(())
    }
}

/// What a port is called unless it is given a name.
pub fn default_name(port: usize) -> String {
    format!("port{port}")
}

/// Which ports forward to each other: the first two, the next two, and so on.
#[derive(Clone, Copy, Debug)]
pub struct Pairs {
    ports: usize,
    pairs: Option<usize>,
}

impl Pairs {
    /// With no number of `pairs` there are as many as can be, and one port alone is its own peer.
    pub fn new(ports: usize, pairs: Option<usize>) -> Self {
        Self { ports, pairs }
    }

    /// The port that `port` forwards to, and receives from.
    pub fn peer(self, port: usize) -> Option<usize> {
        match self.pairs {
            None if self.ports == 1 => Some(port),
            pairs => (port / 2 < pairs.unwrap_or(self.ports / 2)).then_some(port ^ 1),
        }
    }

    /// Refuses too few ports and too many.
    pub fn check_count(self) -> Result<()> {
        let least = self.pairs.map_or(1, |pairs| pairs.saturating_mul(2).max(1));
        if (least..=MOST_PORTS).contains(&self.ports) { Ok(()) } else { Err(self.unpaired()) }
    }

    fn unpaired(self) -> Error {
        let remedy = format!(
            "give one port, or an even number up to {MOST_PORTS}, or name the last in a rule"
        );
        Error::config(format!("{} ports cannot be paired", self.ports), remedy)
    }

    /// Whether a rule sends to `port`, or one of its own sends anywhere.
    pub fn is_used_by_rules(self, port: usize, ports: &[PortOutline], names: &[String]) -> bool {
        let named = |from: usize| ports[from].rules.iter().flat_map(ports_named);
        // A misspelt name has a better message of its own.
        let may_be_it = |name: String| {
            find_port(names.iter().map(String::as_str), &name).is_none_or(|it| it == port)
        };
        named(port).next().is_some() || (0..self.ports).flat_map(named).any(may_be_it)
    }

    /// Refuses a port that nothing uses, packets that would have no send queue, and a run with no
    /// packets at all.
    pub fn check(
        self,
        ports: &[PortOutline],
        names: &[String],
        spec: impl Fn(usize) -> String,
    ) -> Result<()> {
        let last = self.ports - 1;
        if self.pairs.is_none()
            && self.peer(last).is_none()
            && !self.is_used_by_rules(last, ports, names)
        {
            return Err(self.unpaired());
        }
        for (from, source) in ports.iter().enumerate() {
            let Some(to) = self.peer(from) else { continue };
            let has_twin =
                |class: &Class| ports[to].classes.iter().any(|c| c.name() == class.name());
            let feeds_default = source.rx_queues != Some(0) || !source.classes.iter().all(has_twin);
            if feeds_default && ports[to].tx_queues == Some(0) {
                return Err(no_send_queue(&spec(from), &spec(to)));
            }
        }
        let receives = |port: &PortOutline| port.rx_queues != Some(0) || !port.classes.is_empty();
        if ports.iter().any(receives) { Ok(()) } else { Err(no_receive_queue()) }
    }
}

/// The names of the ports that a rule sends to.
pub fn ports_named(rule: &Rule) -> Vec<String> {
    rule.actions().iter().flat_map(RuleAction::ports).cloned().collect()
}

pub(crate) fn no_send_queue(source: &str, target: &str) -> Error {
    Error::config(
        format!("{target}: no send queue for the packets of {source}"),
        "give it one, or give the other port rx-queues=0",
    )
}

pub(crate) fn no_receive_queue() -> Error {
    Error::config("no port has a receive queue", "leave out rx-queues=0")
}
