//! The actions of a rule that only a forwarder can carry out.

use super::action::{LARGEST_VLAN, RuleAction};
use super::filter::is_word;
use crate::{BitRate, Error, Result, Rule};

/// The most forwarding actions in one rule.
const MOST_FORWARDING: usize = 16;

/// Forwarding actions. A port alone refuses them: they are for the rules of `ringport-engine`. They
/// apply in the order given, with `to`, `balance` or `drop` last.
impl Rule {
    fn then(mut self, action: RuleAction) -> Self {
        self.forwarding.push(action);
        self.forwarding.sort_by_key(RuleAction::is_exit);
        self
    }

    /// Sends the frames by this port, and not by the peer.
    pub fn to(self, port: impl Into<String>) -> Self {
        self.then(RuleAction::To(port.into()))
    }

    /// Shares the frames among those of `ports` whose link is up. All frames between two addresses
    /// take the same port.
    pub fn balance(self, ports: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.then(RuleAction::Balance(ports.into_iter().map(Into::into).collect()))
    }

    /// Sends the frames by this port too, as far as it keeps up.
    pub fn mirror(self, port: impl Into<String>) -> Self {
        self.then(RuleAction::Mirror(port.into()))
    }

    /// Drops the frames beyond this many a second.
    pub fn limit_packets(self, per_second: u64) -> Self {
        self.then(RuleAction::LimitPackets(per_second))
    }

    /// Drops the frames beyond this rate, which counts the FCS, the preamble and the gap.
    pub fn limit_bits(self, rate: BitRate) -> Self {
        self.then(RuleAction::LimitBits(rate))
    }

    /// Adds an outer 802.1Q tag with this id, 0 to 4094.
    pub fn push_vlan(self, id: u16) -> Self {
        self.then(RuleAction::PushVlan(id))
    }

    /// Removes the outer tag, if there is one.
    pub fn pop_vlan(self) -> Self {
        self.then(RuleAction::PopVlan)
    }
}

impl Rule {
    /// What it does, in the order in which it prints. Never empty.
    pub fn actions(&self) -> Vec<RuleAction> {
        let destination = self.queues.as_deref().map(|queues| match queues {
            [queue] => RuleAction::Queue(*queue),
            _ => RuleAction::Rss(queues.into()),
        });
        let of_port = [
            self.passes.then_some(RuleAction::Kernel),
            self.copies.then_some(RuleAction::Copy),
            destination,
            self.mark.map(RuleAction::Mark),
        ];
        let all = of_port.into_iter().flatten().chain(self.forwarding.iter().cloned());
        let actions = Vec::from_iter(all.chain(self.discards.then_some(RuleAction::Drop)));
        if actions.is_empty() { vec![RuleAction::Accept] } else { actions }
    }

    /// Whether it has a forwarding action or tests a set.
    pub fn needs_forwarder(&self) -> bool {
        !self.forwarding.is_empty() || !self.filter.sets().is_empty()
    }

    pub(super) fn check_forwarding(&self) -> Result<()> {
        let refuse = |reason: &str, remedy: &str| Err(Error::config(reason, remedy));
        let exits = self.forwarding.iter().filter(|action| action.is_exit()).count();
        if exits + usize::from(self.discards) > 1 {
            return refuse("it has more than one of `to`, `balance` and `drop`", "keep one");
        }
        if self.forwarding.len() > MOST_FORWARDING {
            return refuse("it has too many actions", &format!("use at most {MOST_FORWARDING}"));
        }
        self.forwarding.iter().try_for_each(|action| match (action, action.ports()) {
            (RuleAction::LimitPackets(0) | RuleAction::LimitBits(BitRate(0)), _) => {
                refuse("a limit cannot be 0", "use `drop`")
            }
            (&RuleAction::PushVlan(id), _) => {
                super::filter::within("push-vlan", id.into(), 0..=LARGEST_VLAN)
            }
            (RuleAction::Balance(_), []) => refuse("`balance` has no ports", "give at least one"),
            (_, ports) if !ports.iter().all(|port| is_word(port)) => {
                refuse("a port's name is not one word", "join ports with +, as in `balance a+b`")
            }
            (_, ports) if (1..ports.len()).any(|at| ports[..at].contains(&ports[at])) => {
                refuse("`balance` names a port twice", "name each once")
            }
            _ => Ok(()),
        })
    }
}
