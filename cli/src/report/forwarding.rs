//! Rules, sets and routes, as JSON has them.

use std::fmt;
use std::sync::Arc;

use ringport::{Port, Rule, RuleHits};
use ringport_engine::{Engine, RouteStatus};
use serde::{Deserialize, Serialize, Serializer};

use crate::units::grouped;

/// The counts are `None` where a card does not count the rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleReport {
    pub rule: String,
    pub packets: Option<u64>,
    pub bytes: Option<u64>,
}

impl RuleReport {
    pub fn hits(&self) -> String {
        match self.packets.zip(self.bytes) {
            Some((packets, bytes)) => {
                format!("{} packets, {} bytes", grouped(packets), grouped(bytes))
            }
            None => "not counted".into(),
        }
    }
}

/// Reads as a list of [`RuleReport`]s. Whoever writes it makes the text, since there can be much.
#[derive(Clone, Debug, Default)]
pub struct RuleReports {
    pub rules: Arc<[Rule]>,
    hits: Vec<Option<RuleHits>>,
}

impl RuleReports {
    pub fn of(engine: &Engine, port: usize) -> Self {
        Self { rules: engine.rules(port), hits: engine.rule_hits(port) }
    }

    pub fn of_port(port: &Port) -> Self {
        let (rules, hits): (Vec<_>, _) =
            port.rule_stats().into_iter().map(|it| (it.rule, it.hits)).unzip();
        Self { rules: rules.into(), hits }
    }

    pub fn iter(&self) -> impl Iterator<Item = RuleReport> {
        self.rules.iter().zip(&self.hits).map(|(rule, hits)| RuleReport {
            rule: rule.to_string(),
            packets: hits.map(|hits| hits.packets),
            bytes: hits.map(|hits| hits.bytes),
        })
    }
}

impl Serialize for RuleReports {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetReport {
    pub name: String,
    pub entries: u64,
}

impl SetReport {
    pub fn all(engine: &Engine) -> Vec<Self> {
        engine
            .sets()
            .map(|(name, set)| Self { name: name.into(), entries: set.entries() as u64 })
            .collect()
    }
}

impl fmt::Display for SetReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} entries", self.name, grouped(self.entries))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteReport {
    pub ipv4: u64,
    pub ipv6: u64,
    pub neighbours: u64,
    pub resyncs: u64,
    pub standing_aside: Option<String>,
}

impl From<RouteStatus> for RouteReport {
    fn from(status: RouteStatus) -> Self {
        let [ipv4, ipv6, neighbours] =
            [status.ipv4_routes, status.ipv6_routes, status.neighbours].map(|it| it as u64);
        Self {
            ipv4,
            ipv6,
            neighbours,
            resyncs: status.resyncs,
            standing_aside: status.standing_aside,
        }
    }
}

impl fmt::Display for RouteReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ipv4, ipv6, neighbours] = [self.ipv4, self.ipv6, self.neighbours].map(grouped);
        write!(f, "{ipv4} IPv4 and {ipv6} IPv6 routes, and {neighbours} neighbours")?;
        self.standing_aside
            .iter()
            .try_for_each(|why| write!(f, "; the kernel routes alone, since {why}"))
    }
}
