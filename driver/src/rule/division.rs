//! Divides a list of rules between a port and the forwarder that reads it.
//!
//! The forwarder tests the whole list on whatever reaches it. So the port need only have the rules
//! that it alone can carry out, and those that save the forwarder work.

use super::filter::{Node, Side};
use super::flow::check_together;
use crate::{Error, Filter, Receive, Result, Rule};

/// Who reads a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// It leaves the port what it can.
    Forwarder,
    /// A forwarder that must see the frames which the rules drop.
    WatchingDrops,
    /// The port gets no rule, since one could take the kernel's frames away from it.
    Router,
}

impl Rule {
    fn steers(&self) -> bool {
        self.feeds_kernel() || self.queues.is_some() || self.mark.is_some()
    }

    fn port_part(&self, reader: Reader) -> Self {
        let discards = self.discards && self.forwarding.is_empty() && reader == Reader::Forwarder;
        Self { forwarding: Vec::new(), discards, ..self.clone() }
    }
}

/// The rules that the port gets. If they differ from `rules`, the forwarder must apply those.
pub fn port_share(rules: &[Rule], receive: Receive, reader: Reader) -> Result<Vec<Rule>> {
    let first_shared = rules.iter().position(Rule::needs_forwarder);
    let hides_drops = reader == Reader::WatchingDrops && rules.iter().any(|rule| rule.discards);
    if first_shared.is_none() && !hides_drops && reader != Reader::Router {
        return Ok(rules.into());
    }
    check_together(rules, |rule| rule.check().map_err(|error| rule.blame(error)))?;
    let refuse = |rule: &Rule, reason, remedy| Err(rule.blame(Error::config(reason, remedy)));
    if reader == Reader::Router {
        return match rules.iter().find(|rule| rule.steers() && !rule.passes) {
            Some(rule) => refuse(rule, "a router has no queue, rss, mark or copy", "leave it out"),
            None => Ok(Vec::new()),
        };
    }
    let first_set = rules.iter().position(|rule| !rule.filter.sets().is_empty());
    let (before, after) = rules.split_at(first_set.unwrap_or(rules.len()));
    if let Some(rule) = after.iter().find(|rule| rule.steers()) {
        let reason = "the port steers frames, and it cannot test a set";
        return refuse(rule, reason, "keep queue, rss, mark, copy and kernel before any set");
    }
    let kept = match (receive, after.first()) {
        (Receive::None, Some(rule)) => {
            return refuse(rule, "a set cannot choose what a port takes", "use receive=all");
        }
        (Receive::All, _) => {
            let steering = before.iter().rposition(Rule::steers).map_or(0, |last| last + 1);
            steering.max(first_shared.filter(|_| !hides_drops).unwrap_or(0))
        }
        _ => before.len(),
    };
    Ok(before[..kept].iter().map(|rule| rule.port_part(reader)).collect())
}

/// A test of a set without which a filter cannot match.
#[derive(Clone, Copy, Debug)]
pub struct SetGuard<'a> {
    /// The set's name.
    pub name: &'a str,
    /// Whether the source will do, and whether the destination.
    pub sides: [bool; 2],
    /// Whether the filter tests nothing else.
    pub is_all: bool,
}

impl<'a> SetGuard<'a> {
    /// The filter's first such test.
    pub fn of(filter: &'a Filter) -> Option<Self> {
        let items = match &filter.0 {
            Node::And(items) => items,
            alone => std::slice::from_ref(alone),
        };
        items.iter().find_map(|item| {
            let Node::Set(side, name) = item else { return None };
            let sides = [*side != Side::Destination, *side != Side::Source];
            Some(Self { name, sides, is_all: items.len() == 1 })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(rules: &str, receive: Receive, reader: Reader) -> String {
        let rules: Vec<Rule> = rules.split(';').map(|rule| rule.parse().unwrap()).collect();
        match port_share(&rules, receive, reader) {
            Ok(share) => Vec::from_iter(share.iter().map(Rule::to_string)).join("; "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_port_gets_what_only_it_can_do_and_the_drops_that_come_first() {
        use {Reader::*, Receive::*};
        let mixed = "arp => drop; udp => mirror a drop; tcp => queue 1 to b; ip6 => drop";
        let steering = "udp => accept; tcp => queue 1";
        for (rules, receive, reader, expected) in [
            ("arp => drop; udp => to a; ip6 => drop", All, Forwarder, "arp => drop"),
            (mixed, All, Forwarder, &format!("arp => drop; {steering}")),
            (mixed, All, WatchingDrops, &format!("arp => accept; {steering}")),
            (mixed, None, Forwarder, &format!("arp => drop; {steering}; ip6 => drop")),
            ("arp => drop", All, WatchingDrops, ""),
            ("arp => drop; net @a => drop; udp => drop", Own, Forwarder, "arp => drop"),
            ("arp => drop; udp => kernel", Own, Router, ""),
        ] {
            assert_eq!(share(rules, receive, reader), expected, "{rules}");
        }
        assert!(share("net @a => drop; udp => copy", All, Forwarder).contains("before any set"));
        assert!(share("net @a => drop", None, Forwarder).contains("receive=all"));
        assert!(share("udp => mark 1", Own, Router).contains("a router has no"));
        assert!(share("udp => to a; udp => to b", All, Forwarder).contains("the same filter"));
    }
}
