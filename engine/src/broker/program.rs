//! A port's rules, compiled for its workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ringport::forwarding::{FirstMatch, SetGuard};
use ringport::{Filter, Rule, RuleAction, RuleHits};

use super::set::{PrefixSet, Sets};
use crate::datapath::limit::Bucket;
use crate::error::{Error, Result};

/// How much of its rate a limit lets through at once.
const LIMIT_DEPTH: Duration = Duration::from_millis(20);

/// What one rule has matched, wherever it was applied. It outlives changes to the other rules.
#[derive(Debug, Default)]
pub struct Hits([AtomicU64; 2]);

impl Hits {
    pub fn add(&self, packets: u64, bytes: u64) {
        self.0[0].fetch_add(packets, Relaxed);
        self.0[1].fetch_add(bytes, Relaxed);
    }

    pub fn read(&self) -> RuleHits {
        let mut hits = RuleHits::default();
        [hits.packets, hits.bytes] = self.0.each_ref().map(|count| count.load(Relaxed));
        hits
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|count| count.store(0, Relaxed));
    }
}

/// What rules can name.
#[derive(Clone)]
pub struct Scope {
    /// Each port's name, and why no rule may send by it, if so.
    pub ports: Arc<[(String, Option<&'static str>)]>,
    pub sets: Sets,
    /// A bit for each port whose link is up.
    pub links_up: Arc<AtomicU64>,
}

/// The port that a rule means by `name`: that very name, or the only one in another case.
pub fn find_port<'a>(names: impl Iterator<Item = &'a str> + Clone, name: &str) -> Option<usize> {
    let mut alike =
        names.clone().enumerate().filter(|it| it.1.to_lowercase() == name.to_lowercase());
    let only = alike.next().filter(|_| alike.next().is_none()).map(|(port, _)| port);
    names.into_iter().position(|own| own == name).or(only)
}

impl Scope {
    fn port(&self, name: &str) -> Result<usize> {
        let names = self.ports.iter().map(|(name, _)| name.as_str());
        let Some(port) = find_port(names.clone(), name) else {
            let remedy = format!("choose from {}", Vec::from_iter(names).join(", "));
            return Err(Error::config(format!("no port is named `{name}`"), remedy));
        };
        let refusal = |why| Err(Error::config(format!("{name} {why}"), "choose another port"));
        self.ports[port].1.map_or(Ok(port), refusal)
    }

    fn set(&self, name: &str) -> Result<&PrefixSet> {
        self.sets.get(name).ok_or_else(|| {
            let known = Vec::from_iter(self.sets.0.iter().map(|(name, _)| name.as_str()));
            let remedy = format!("add it first, or choose from [{}]", known.join(", "));
            Error::config(format!("no set is named `{name}`"), remedy)
        })
    }

    pub fn check_filter(&self, filter: &Filter) -> Result<()> {
        filter.sets().into_iter().try_for_each(|name| self.set(name).map(drop))
    }

    /// Refuses a rule that names what is not there.
    pub fn check(&self, rule: &Rule) -> Result<()> {
        let actions = if rule.needs_forwarder() { rule.actions() } else { Vec::new() };
        let mut ports = actions.iter().flat_map(RuleAction::ports);
        let sets = self.check_filter(rule.filter());
        let checked = sets.and_then(|()| ports.try_for_each(|name| self.port(name).map(drop)));
        checked.map_err(|error| error.about(format_args!("rule `{rule:.200}`")))
    }
}

/// One pass over a burst, which decides the packets that earlier passes have left.
pub(super) enum Pass {
    /// Every frame matches this rule.
    All(u32),
    /// Neighbouring rules that test no set, from this one on.
    Filters(u32, FirstMatch),
    /// A rule that tests sets. With a guard, only frames with such an address can match.
    Sets { rule: u32, guard: Option<(PrefixSet, [bool; 2])>, filter: Option<Filter> },
}

pub(super) enum Step {
    Mirror(usize),
    /// With its place among a runner's credits.
    Limit {
        bucket: Bucket,
        counts_bits: bool,
        credit: usize,
    },
    PushVlan(u16),
    PopVlan,
}

pub(super) enum Fate {
    /// To the peer, or to the router.
    Onward,
    Drop,
    Kernel,
    To(usize),
    Balance(Vec<usize>),
}

pub(super) struct Compiled {
    /// `None` if the port counts it.
    pub hits: Option<Arc<Hits>>,
    pub steps: Vec<Step>,
    pub fate: Fate,
}

pub struct Program {
    pub(super) passes: Vec<Pass>,
    pub(super) rules: Vec<Compiled>,
    pub(super) limits: usize,
    pub(super) scope: Scope,
}

impl Program {
    /// `share` is what the port has of `rules`, and `hits` has an entry for each rule.
    pub fn new(rules: &[Rule], share: &[Rule], hits: &[Arc<Hits>], scope: &Scope) -> Result<Self> {
        rules.iter().try_for_each(|rule| scope.check(rule))?;
        let mut program =
            Self { passes: Vec::new(), rules: Vec::new(), limits: 0, scope: scope.clone() };
        let is_plain =
            |rule: &Rule| rule.filter().sets().is_empty() && *rule.filter() != Filter::any();
        for run in rules.chunk_by(|one, next| is_plain(one) && is_plain(next)) {
            let (first, filter) = (program.rules.len() as u32, run[0].filter());
            let guard = SetGuard::of(filter);
            program.passes.push(if is_plain(&run[0]) {
                Pass::Filters(first, FirstMatch::new(run.iter().map(|it| it.filter().clone())))
            } else if *filter == Filter::any() {
                Pass::All(first)
            } else {
                Pass::Sets {
                    rule: first,
                    guard: guard.and_then(|it| Some((scope.sets.get(it.name)?.clone(), it.sides))),
                    filter: guard.is_none_or(|it| !it.is_all).then(|| filter.clone()),
                }
            });
            for rule in run {
                let place = program.rules.len();
                let mut compiled = program.compile(rule)?;
                // A frame that the port drops never comes here, so those two counts add up.
                let counts = share.get(place) != Some(rule) || matches!(compiled.fate, Fate::Drop);
                compiled.hits = hits.get(place).filter(|_| counts).cloned();
                program.rules.push(compiled);
            }
        }
        Ok(program)
    }

    fn compile(&mut self, rule: &Rule) -> Result<Compiled> {
        let (mut steps, mut fate) = (Vec::new(), Fate::Onward);
        let mut limit = |rate, counts_bits| {
            self.limits += 1;
            let bucket = Bucket::new(rate, LIMIT_DEPTH);
            Step::Limit { bucket, counts_bits, credit: self.limits - 1 }
        };
        for action in rule.actions() {
            let ports = action.ports().iter().map(|name| self.scope.port(name));
            let mut ports = ports.collect::<Result<Vec<_>>>()?;
            ports.sort_unstable();
            match action {
                RuleAction::Drop => fate = Fate::Drop,
                RuleAction::Kernel => fate = Fate::Kernel,
                RuleAction::To(_) => fate = Fate::To(ports[0]),
                RuleAction::Balance(_) => fate = Fate::Balance(ports),
                RuleAction::Mirror(_) => steps.push(Step::Mirror(ports[0])),
                RuleAction::LimitPackets(rate) => steps.push(limit(rate, false)),
                RuleAction::LimitBits(rate) => steps.push(limit(rate.0, true)),
                RuleAction::PushVlan(id) => steps.push(Step::PushVlan(id)),
                RuleAction::PopVlan => steps.push(Step::PopVlan),
                // The port has done the rest.
                _ => {}
            }
        }
        Ok(Compiled { hits: None, steps, fate })
    }

    /// A bit for each port that a rule sends frames to, mirrors aside.
    pub fn exits(&self) -> u64 {
        let ports = self.rules.iter().flat_map(|rule| match &rule.fate {
            Fate::To(port) => std::slice::from_ref(port),
            Fate::Balance(ports) => ports,
            _ => &[],
        });
        ports.fold(0, |bits, port| bits | 1 << port)
    }
}
