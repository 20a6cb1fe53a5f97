//! A flow rule, and the checks of rules alone and together.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use super::{filter, pattern, term};
use crate::common::error::quotable;
use crate::{Error, Features, Filter, Result, RuleAction};

/// The most rules on one port.
pub(crate) const MAX_RULES: usize = 16_384;
/// The most `copy` and `kernel` rules among them. Each is cut out of every later rule, which is slow.
pub(crate) const MAX_COPY_RULES: usize = 64;
/// A tag has 24 bits, and kernels have used both 0 and all ones to mean "no tag".
pub(super) const LARGEST_MARK: u32 = 0xff_fffe;

/// The handle of a rule on a port. No other rule of that port ever has the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleId(pub u64);

/// A handle that plays no part in whether two rules are equal.
#[derive(Clone, Copy, Default, Eq)]
pub(crate) struct Unkeyed(pub RuleId);

impl PartialEq for Unkeyed {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Unkeyed {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// A flow rule: a [`Filter`], and what a port does with the frames that match it.
///
/// A port tries its rules in order, and the first that matches decides. Frames that match none are
/// left to the port's [`Receive`](crate::Receive) mode. As text: `FILTER => ACTIONS`.
///
/// ```
/// use ringport::{Filter, Rule};
///
/// let tunnel = Filter::udp().and(Filter::dst_ports(4789..=4789));
/// let rule = Rule::new(tunnel.and(Filter::src_net([10, 0, 0, 0], 8))).queue(2).mark(7);
/// assert_eq!(rule, "udp dst port 4789 and src net 10.0.0.0/8 => queue 2 mark 7".parse()?);
/// # Ok::<(), ringport::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[must_use]
pub struct Rule {
    pub(crate) filter: Filter,
    /// Sorted, without repeats. `None` leaves the choice to the frame's class.
    pub(crate) queues: Option<Vec<usize>>,
    pub(crate) mark: Option<u32>,
    pub(crate) copies: bool,
    pub(crate) discards: bool,
    /// Leaves the frame to the kernel alone.
    pub(crate) passes: bool,
    /// What is left to a forwarder, in order.
    pub(crate) forwarding: Vec<RuleAction>,
    /// Given by the port that it is put on.
    pub(crate) id: Unkeyed,
}

impl Rule {
    /// A rule that takes the matching frames and spreads them over the queues of their class.
    pub fn new(filter: Filter) -> Self {
        let (copies, discards, passes) = (false, false, false);
        let (forwarding, id) = Default::default();
        Self { filter, queues: None, mark: None, copies, discards, passes, forwarding, id }
    }

    /// Delivers to one receive queue.
    pub fn queue(self, queue: usize) -> Self {
        self.rss([queue])
    }

    /// Spreads the frames over these receive queues by their hash.
    pub fn rss(mut self, queues: impl IntoIterator<Item = usize>) -> Self {
        let mut queues: Vec<usize> = queues.into_iter().collect();
        queues.sort_unstable();
        queues.dedup();
        self.queues = Some(queues);
        self
    }

    /// Sets [`Packet::mark`](crate::Packet::mark), from 1 to 16,777,214.
    pub fn mark(mut self, mark: u32) -> Self {
        self.mark = Some(mark);
        self
    }

    /// Lets the kernel have the frames too.
    pub fn copy(mut self) -> Self {
        self.copies = true;
        self
    }

    /// Drops the frames, so that neither the port nor the kernel sees them. Only forwarding
    /// actions can go with this.
    pub fn discard(mut self) -> Self {
        self.discards = true;
        self
    }

    /// Leaves the frames to the kernel alone. This goes with no other action.
    pub fn kernel(mut self) -> Self {
        self.passes = true;
        self
    }

    pub(crate) fn id(&self) -> RuleId {
        self.id.0
    }

    pub(crate) fn with_id(self, id: RuleId) -> Self {
        Self { id: Unkeyed(id), ..self }
    }

    /// Whether the kernel gets the frames that it matches.
    pub(crate) fn feeds_kernel(&self) -> bool {
        self.copies || self.passes
    }

    /// Which frames the rule is for.
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Adds the rule's text to an error about it.
    pub(crate) fn blame(&self, error: Error) -> Error {
        blame("rule", &self.to_string(), error)
    }

    /// Refuses a rule that no port could take.
    pub(super) fn check(&self) -> Result<()> {
        let refuse = |reason: &str, remedy: &str| Err(Error::config(reason, remedy));
        self.filter.check()?;
        let patterns = pattern::alternatives(&self.filter);
        if patterns.map_or_else(|_| term::of(&self.filter).is_empty(), |all| all.is_empty()) {
            return refuse("no frame can match it", "remove one of the tests that disagree");
        }
        let delivers = self.copies || self.mark.is_some() || self.queues.is_some();
        if self.discards && (delivers || self.passes) {
            return refuse("`drop` goes with no other action", "give `drop` alone");
        }
        self.check_forwarding()?;
        if self.passes && (delivers || !self.forwarding.is_empty()) {
            return refuse("`kernel` goes with no other action", "give it alone, or use `copy`");
        }
        if self.queues.as_ref().is_some_and(Vec::is_empty) {
            return refuse("`rss` has no queues", "give at least one");
        }
        match self.mark {
            Some(mark) => filter::within("mark", mark, 1..=LARGEST_MARK),
            None => Ok(()),
        }
    }

    /// Refuses a rule that does not suit a port with these queues and features.
    pub(crate) fn check_for(&self, rx_queues: usize, features: Features) -> Result<()> {
        let check = || {
            self.check()?;
            if self.needs_forwarder() {
                let reason = "only a forwarder has sets and forwarding actions";
                return Err(Error::config(reason, "give the rule to `ringport fwd` or `route`"));
            }
            if rx_queues == 0 {
                return Err(Error::config("the port has no receive queue", "give it one"));
            }
            if let Some(queue) = self.queues.iter().flatten().find(|&&queue| queue >= rx_queues) {
                let remedy = format!("choose from 0 to {}, or raise queues=", rx_queues - 1);
                return Err(Error::config(format!("the port has no queue {queue}"), remedy));
            }
            if self.mark.is_some() && !features.contains(Features::RX_MARK) {
                let remedy = "open the port with require=rx-mark";
                return Err(Error::config("`mark` needs the feature rx-mark", remedy));
            }
            Ok(())
        };
        check().map_err(|error| self.blame(error))
    }

    /// The error for a rule that could never match, since `earlier` has the same filter.
    pub(crate) fn hidden_by(&self, earlier: &Self) -> Error {
        let reason = format!("`{}` has the same filter", quotable(&earlier.to_string()));
        self.blame(Error::config(reason, "keep one of the two"))
    }
}

pub(super) fn blame(what: &str, text: &str, error: Error) -> Error {
    error.about(&format!("{what} `{}`", quotable(text)))
}

/// Refuses more rules, or more copy rules, than a port takes.
pub(crate) fn check_counts(rules: usize, copy_rules: usize) -> Result<()> {
    let limits =
        [(rules, MAX_RULES, "rules"), (copy_rules, MAX_COPY_RULES, "copy rules and kernel rules")];
    match limits.into_iter().find(|(count, limit, _)| count > limit) {
        Some((_, limit, what)) => Err(Error::config(
            format!("a port takes at most {limit} {what}"),
            "cover several with one prefix or port range",
        )),
        None => Ok(()),
    }
}

/// Refuses rules that are wrong, alone or together.
pub(crate) fn check_all(rules: &[Rule], rx_queues: usize, features: Features) -> Result<()> {
    check_together(rules, |rule| rule.check_for(rx_queues, features))
}

/// The same, where `check` judges each rule alone.
pub(super) fn check_together(rules: &[Rule], check: impl Fn(&Rule) -> Result<()>) -> Result<()> {
    check_counts(rules.len(), rules.iter().filter(|rule| rule.feeds_kernel()).count())?;
    let mut seen = HashMap::with_capacity(rules.len());
    rules.iter().try_for_each(|rule| {
        check(rule)?;
        seen.insert(&rule.filter, rule).map_or(Ok(()), |earlier| Err(rule.hidden_by(earlier)))
    })
}
