//! The settings that all kinds of port share, from the builder and from the spec.

use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use super::kind::KeyHelp;
use crate::common::host::Hosting;
use crate::common::keys::Keys;
pub(crate) use crate::rule::class::MAX_QUEUES;
use crate::rule::division::{Reader, port_share};
use crate::rule::live::LiveRule;
use crate::rule::{self, Policy, class};
use crate::{
    Class, Error, Features, MacAddr, Pool, PortKind, Receive, Result, RssKey, Rule, RuleId,
};

const SMALLEST_RING: usize = 16;
pub(crate) const LARGEST_RING: usize = 32_768;
const DEFAULT_RING: usize = 1024;

const MOST_OTHER_POOLS: usize = 63;

/// The pools, beside its own, whose packets a port sends.
#[derive(Clone, Debug, Default)]
pub(crate) struct OtherPools(pub Vec<Pool>);

// A panic leaves no pool half changed.
impl UnwindSafe for OtherPools {}
impl RefUnwindSafe for OtherPools {}

/// What a back end is asked for: the builder's calls and the spec's shared keys, already checked.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// What follows the colon of the spec, up to its keys. It may be empty.
    pub target: String,
    /// Which traffic to take.
    pub receive: Receive,
    /// The addresses that were given, the port's own first.
    pub macs: Vec<MacAddr>,
    /// As it may be shown.
    pub(crate) spec: String,
    pub(crate) kind: PortKind,
    /// Whether the spec names no kind. A kind should then refuse an interface that it suits badly.
    pub(crate) is_bare: bool,
    /// Of the default class. Here and below, `None` leaves the choice to the back end.
    pub(crate) rx_queues: Option<usize>,
    pub(crate) tx_queues: Option<usize>,
    pub(crate) rx_ring: Option<usize>,
    pub(crate) tx_ring: Option<usize>,
    pub(crate) receive_in_spec: bool,
    pub(crate) receive_in_builder: bool,
    pub(crate) preferred: Features,
    pub(crate) required: Features,
    pub(crate) emulated: Features,
    pub(crate) number: Option<u8>,
    pub(crate) other_pools: OtherPools,
    pub(crate) classes: Vec<Class>,
    pub(crate) rss_key: Option<RssKey>,
    pub(crate) hashes_only_addresses: bool,
    pub(crate) host: Option<Arc<Hosting>>,
    /// Whether the unsafe `PortBuilder::trust_peer` was called.
    pub(crate) trusts_peer: bool,
    pub(crate) rules: Vec<Rule>,
    /// A forwarder that takes over some rules, and the whole list once it has.
    pub(crate) reader: Option<Reader>,
    pub(crate) undivided_rules: Option<Vec<Rule>>,
}

impl Config {
    /// The keys that every kind of port has, for a manual.
    pub const KEYS: &[KeyHelp] = &[
        KeyHelp::new("queues", "1 to 256", "mostly 1", "Queues each way, in the default class"),
        KeyHelp::new("rx-queues", "0 to 256", "as queues", "Receive queues"),
        KeyHelp::new("tx-queues", "0 to 256", "as queues", "Send queues"),
        KeyHelp::new(
            "rx-ring",
            "a power of two, 16 to 32,768",
            "1,024",
            "Entries in each receive ring",
        ),
        KeyHelp::new("tx-ring", "as rx-ring", "1,024", "Entries in each send ring"),
        KeyHelp::new(
            "receive",
            "own, all, copy, none",
            "own, or the command's",
            "Which traffic to take",
        ),
        KeyHelp::new(
            "mac",
            "an address; may be repeated",
            "random; the interface's with receive=all",
            "The port's addresses",
        ),
        KeyHelp::new("rule", "a rule; may be repeated", "none", "Flow rules, in order"),
        KeyHelp::new(
            "class",
            "a class; may be repeated",
            "none",
            "Traffic classes, the most urgent first",
        ),
        KeyHelp::new("rss-key", "default, symmetric, 80 hex digits", "default", "The Toeplitz key"),
        KeyHelp::new(
            "rss-fields",
            "ports, addresses",
            "ports",
            "Whether TCP and UDP ports are hashed as well as IP addresses",
        ),
        KeyHelp::new(
            "prefer",
            "features joined by +",
            "none",
            "Features to use if the port has them",
        ),
        KeyHelp::new(
            "require",
            "features joined by +",
            "none",
            "Features without which the open fails",
        ),
        KeyHelp::new(
            "emulate",
            "features joined by +",
            "none",
            "Features to have in any case: from the device, or else in software",
        ),
    ];

    pub(crate) fn apply(&mut self, keys: &mut Keys) -> Result<()> {
        let both = keys.number("queues", 1..=MAX_QUEUES)?;
        self.rx_queues = keys.number("rx-queues", 0..=MAX_QUEUES)?.or(both).or(self.rx_queues);
        self.tx_queues = keys.number("tx-queues", 0..=MAX_QUEUES)?.or(both).or(self.tx_queues);
        self.rx_ring = keys.number("rx-ring", SMALLEST_RING..=LARGEST_RING)?.or(self.rx_ring);
        self.tx_ring = keys.number("tx-ring", SMALLEST_RING..=LARGEST_RING)?.or(self.tx_ring);
        if let Some(receive) = keys.parsed("receive")? {
            (self.receive, self.receive_in_spec) = (receive, true);
        }
        self.preferred |= keys.parsed("prefer")?.unwrap_or_default();
        self.required |= keys.parsed("require")?.unwrap_or_default();
        self.emulated |= keys.parsed("emulate")?.unwrap_or_default();
        self.rss_key = keys.parsed("rss-key")?.or(self.rss_key);
        let only_addresses = keys.choice("rss-fields", &[("ports", false), ("addresses", true)])?;
        self.hashes_only_addresses = only_addresses.unwrap_or(self.hashes_only_addresses);
        for class in keys.repeated("class") {
            self.classes.push(class.parse()?);
        }
        let rules = keys.repeated("rule");
        let rules: Vec<Rule> = rules.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
        self.rules.splice(..0, rules);
        let macs = keys.repeated("mac");
        if !macs.is_empty() {
            self.macs = macs.iter().map(|mac| mac.parse()).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// Checks the settings, and requires the features that they depend on.
    pub(crate) fn validate(&mut self) -> Result<()> {
        for (key, size) in [("rx-ring", self.rx_ring()), ("tx-ring", self.tx_ring())] {
            if !size.is_power_of_two() || !(SMALLEST_RING..=LARGEST_RING).contains(&size) {
                let remedy = format!("give a power of two from {SMALLEST_RING} to {LARGEST_RING}");
                return Err(Error::config(format!("{key} cannot be {size}"), remedy));
            }
        }
        class::check_all(&self.classes)?;
        let (rx, tx) = (self.all_rx_queues(), self.tx_total());
        if self.rx_queues == Some(0) && rx > 0 {
            return Err(Error::config("the default class has no receive queue", "give it one"));
        }
        if rx.max(tx) > MAX_QUEUES || rx.max(tx) == 0 {
            let reason = format!("a port cannot have {rx} receive and {tx} send queues");
            return Err(Error::config(reason, format!("ask for 1 to {MAX_QUEUES}")));
        }
        rule::check_macs(&self.macs)?;
        if let Some(reader) = self.reader {
            let share = port_share(&self.rules, self.receive, reader)?;
            self.undivided_rules = Some(std::mem::replace(&mut self.rules, share));
        }
        rule::check_all(&self.rules, rx, Features::RX_MARK)?;
        let beyond_software = self.emulated - Features::OFFLOADS - Features::STEERING;
        if !beyond_software.is_empty() {
            let reason = format!("software cannot stand in for {beyond_software}");
            return Err(Error::config(reason, "ask for it with prefer= or require="));
        }
        if self.other_pools.0.len() > MOST_OTHER_POOLS {
            let reason =
                format!("a port cannot send from {} other pools", self.other_pools.0.len());
            return Err(Error::config(reason, format!("give at most {MOST_OTHER_POOLS}")));
        }
        if self.number == Some(u8::MAX) {
            return Err(Error::config("a port's number cannot be 255", "choose from 0 to 254"));
        }
        let numbered = self.rules.drain(..).zip(1..).map(|(rule, id)| rule.with_id(RuleId(id)));
        self.rules = numbered.collect();
        self.required |= Features::RULES.when(!self.classes.is_empty() || !self.rules.is_empty())
            | Features::RX_MARK.when(self.rules.iter().any(|rule| rule.mark.is_some()))
            | Features::RSS.when(self.rss_key.is_some() || self.hashes_only_addresses)
            | Features::RATE_LIMIT.when(self.classes.iter().any(|c| c.rate_limit.is_some()));
        Ok(())
    }

    /// Refuses a key of the spec that the kind cannot honour.
    pub(crate) fn check_keys(&self) -> Result<()> {
        let PortKind { name, selects, .. } = self.kind;
        if !selects && self.receive_in_spec && self.receive == Receive::Own {
            let reason = format!("a {name} port lacks receive=own: it takes every frame");
            return Err(Error::unsupported(reason, "leave that key out, or use receive=none"));
        }
        Ok(())
    }

    /// The size of each receive ring: a power of two.
    pub fn rx_ring(&self) -> usize {
        self.rx_ring.unwrap_or(DEFAULT_RING)
    }

    /// The size of each send ring: a power of two.
    pub fn tx_ring(&self) -> usize {
        self.tx_ring.unwrap_or(DEFAULT_RING)
    }

    /// The receive queues of each class, the default one first.
    pub(crate) fn rx_ranges(&self) -> Vec<Range<usize>> {
        ranges(self.rx_queues.unwrap_or(1), self.classes.iter().map(|class| class.rx_queues))
    }

    /// The send queues of each class, the default one first.
    pub(crate) fn tx_ranges(&self) -> Vec<Range<usize>> {
        ranges(self.tx_queues.unwrap_or(1), self.classes.iter().map(|class| class.tx_queues))
    }

    /// The receive queues to open. With fewer, the driver spreads their frames over the rest, as it
    /// does over the queues of traffic classes.
    pub fn rx_total(&self) -> usize {
        let has_classes = self.kind.features.contains(Features::RULES);
        if has_classes { self.all_rx_queues() } else { self.rx_queues.unwrap_or(1) }
    }

    /// Receive queues over all classes.
    pub(crate) fn all_rx_queues(&self) -> usize {
        self.rx_ranges().iter().map(Range::len).sum()
    }

    /// The same settings with every count of queues given, for a device that has so many.
    pub(crate) fn counted(&self, kind: PortKind, rx: usize, tx: usize) -> Self {
        let is_own_choice =
            |found: usize| if self.classes.is_empty() { found } else { found.min(1) };
        let rx_queues =
            if kind.features.contains(Features::RULES) { is_own_choice(rx) } else { rx };
        let count =
            |asked: Option<usize>, found: usize| Some(asked.filter(|_| found > 0).unwrap_or(found));
        let (rx_queues, tx_queues) =
            (count(self.rx_queues, rx_queues), count(self.tx_queues, is_own_choice(tx)));
        Self { kind, rx_queues, tx_queues, ..self.clone() }
    }

    /// What the port receives at first. `own` is its address if none was given.
    pub(crate) fn policy(&self, own: Option<MacAddr>) -> Policy {
        let macs = if self.macs.is_empty() { Vec::from_iter(own) } else { self.macs.clone() };
        let rules = self.rules.iter().cloned().map(LiveRule::new).collect();
        Policy { rules, receive: self.receive, macs }
    }

    /// What software can do on any port with these queues, without being told to emulate it.
    pub(crate) fn in_software(&self) -> Features {
        Features::STEERING.when(self.all_rx_queues() > 0)
    }

    /// All that was asked for, however strongly.
    pub(crate) fn wanted(&self) -> Features {
        self.required | self.preferred | self.emulated
    }

    /// The send queues to open, over all classes. With fewer, the driver has several share one.
    pub fn tx_total(&self) -> usize {
        self.tx_ranges().iter().map(Range::len).sum()
    }

    /// The features that a device which offers `available` must provide, or which required ones
    /// neither it nor software can.
    pub fn negotiate(&self, available: Features) -> Result<Features> {
        let (offered, missing) = (available | self.in_software(), self.required - self.emulated);
        let missing = missing - offered;
        if !missing.is_empty() {
            return Err(Error::unsupported(
                format!("this port lacks {missing}"),
                match Features::OFFLOADS.contains(missing) {
                    true => {
                        format!("use emulate={missing}, or leave it out; the port offers {offered}")
                    }
                    false => {
                        format!("leave out the setting that needs it; the port offers {offered}")
                    }
                },
            ));
        }
        Ok(available - (Features::OFFLOADS - self.wanted()))
    }
}

fn ranges(first: usize, rest: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0usize;
    let next = |count: usize| {
        let start = end;
        end = end.saturating_add(count);
        start..end
    };
    std::iter::once(first).chain(rest).map(next).collect()
}
