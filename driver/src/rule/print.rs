//! Filters and rules as text that parses back to an equal value.

use std::fmt::{self, Debug, Display, Formatter};

use super::filter::{Node, Side, Test, width};
use crate::common::headers::{ARP, IPV4, IPV6, TCP, UDP};
use crate::{Filter, MacAddr, Rule, RuleAction};

impl Side {
    fn prefix(self) -> &'static str {
        match self {
            Self::Source => "src ",
            Self::Destination => "dst ",
            Self::Either => "",
        }
    }
}

impl Display for Test {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Any => f.write_str("any"),
            Self::Mac(Side::Destination, MacAddr::BROADCAST) => f.write_str("broadcast"),
            Self::Mac(Side::Either, mac) => write!(f, "ether host {mac}"),
            Self::Mac(side, mac) => write!(f, "ether {}{mac}", side.prefix()),
            Self::Multicast => f.write_str("multicast"),
            Self::Tagged => f.write_str("vlan"),
            Self::Vlan(id) => write!(f, "vlan {id}"),
            Self::VlanPriority(priority) => write!(f, "pcp {priority}"),
            Self::Ethertype(IPV4) => f.write_str("ip"),
            Self::Ethertype(IPV6) => f.write_str("ip6"),
            Self::Ethertype(ARP) => f.write_str("arp"),
            Self::Ethertype(ethertype) => write!(f, "ether proto {ethertype:#06x}"),
            Self::Net(side, ip, prefix) if prefix == width(ip) => {
                write!(f, "{}host {ip}", side.prefix())
            }
            Self::Net(side, ip, prefix) => write!(f, "{}net {ip}/{prefix}", side.prefix()),
            Self::Dscp(dscp) => write!(f, "dscp {dscp}"),
            Self::Protocol(TCP) => f.write_str("tcp"),
            Self::Protocol(UDP) => f.write_str("udp"),
            Self::Protocol(protocol) => write!(f, "proto {protocol}"),
            Self::Ports(side, first, last) if first == last => {
                write!(f, "{}port {first}", side.prefix())
            }
            Self::Ports(side, first, last) => {
                write!(f, "{}portrange {first}-{last}", side.prefix())
            }
            Self::Vxlan(id) => write!(f, "vxlan {id}"),
        }
    }
}

impl Node {
    /// Writes the node where a single test could stand.
    fn write_term(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::And(_) | Self::Or(_) => write!(f, "({self})"),
            _ => write!(f, "{self}"),
        }
    }

    fn joint(&self, before: &Self, after: &Self) -> &'static str {
        match (self, before, after) {
            (Self::Or(_), ..) => " or ",
            (_, Self::Test(Test::Protocol(TCP | UDP)), Self::Test(Test::Ports(..))) => " ",
            _ => " and ",
        }
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Test(test) => write!(f, "{test}"),
            Self::Set(side, name) => write!(f, "{}net @{name}", side.prefix()),
            Self::Not(inner) => f.write_str("not ").and_then(|()| inner.write_term(f)),
            Self::Inner(inner) => f.write_str("inner ").and_then(|()| inner.write_term(f)),
            Self::And(items) | Self::Or(items) => {
                items[0].write_term(f)?;
                items.windows(2).try_for_each(|pair| {
                    f.write_str(self.joint(&pair[0], &pair[1]))?;
                    pair[1].write_term(f)
                })
            }
        }
    }
}

impl Display for Filter {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.to_string())
    }
}

fn queue_list(queues: &[usize]) -> String {
    let runs = queues.chunk_by(|one, next| next - one == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join("+")
}

/// With the largest prefix that keeps it whole.
fn shortened(number: u64) -> String {
    let prefixes = [("G", 1_000_000_000), ("M", 1_000_000), ("k", 1000)];
    let whole = prefixes.into_iter().find(|&(_, scale)| number.is_multiple_of(scale));
    whole.map_or(number.to_string(), |(prefix, scale)| format!("{}{prefix}", number / scale))
}

impl Display for RuleAction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accept => f.write_str("accept"),
            Self::Drop => f.write_str("drop"),
            Self::Kernel => f.write_str("kernel"),
            Self::Copy => f.write_str("copy"),
            Self::Queue(queue) => write!(f, "queue {queue}"),
            Self::Rss(queues) => write!(f, "rss {}", queue_list(queues)),
            Self::Mark(mark) => write!(f, "mark {mark}"),
            Self::To(port) => write!(f, "to {port}"),
            Self::Balance(ports) => write!(f, "balance {}", ports.join("+")),
            Self::Mirror(port) => write!(f, "mirror {port}"),
            Self::LimitPackets(rate) => write!(f, "limit {}pps", shortened(*rate)),
            Self::LimitBits(rate) => write!(f, "limit {}bps", shortened(rate.0)),
            Self::PushVlan(id) => write!(f, "push-vlan {id}"),
            Self::PopVlan => f.write_str("pop-vlan"),
        }
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let actions: Vec<String> = self.actions().iter().map(ToString::to_string).collect();
        f.pad(&format!("{} => {}", self.filter, actions.join(" ")))
    }
}

impl Debug for Filter {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Filter({self})")
    }
}

impl Debug for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Rule({self})")
    }
}
