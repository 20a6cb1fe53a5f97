//! Filters and rules from text.

use std::net::IpAddr;
use std::str::FromStr;

use super::action::LARGEST_VLAN;
use super::class::MAX_QUEUES;
use super::filter::{Side, Test, width};
use super::flow::{LARGEST_MARK, blame};
use crate::common::error::{quotable, unknown_word};
use crate::common::headers::ARP;
use crate::{Error, Filter, MacAddr, Result, Rule, parse_count};

/// Room for the longest text that a filter within the limit on tests prints.
const LONGEST_TEXT: usize = 8192;
const DEEPEST_NESTING: usize = 64;

const SYMBOLS: [&str; 6] = ["=>", "&&", "||", "(", ")", "!"];
const TESTS: &[&str] = &[
    "any",
    "ether",
    "broadcast",
    "multicast",
    "vlan",
    "pcp",
    "arp",
    "ip",
    "ip6",
    "icmp",
    "icmp6",
    "tcp",
    "udp",
    "proto",
    "dscp",
    "src",
    "dst",
    "host",
    "net",
    "port",
    "portrange",
    "vxlan",
    "inner",
];
/// What may follow `ip`, `ip6`, `tcp` or `udp` with no `and` between.
const QUALIFIED: [&str; 8] = ["src", "dst", "host", "net", "port", "portrange", "proto", "dscp"];
const ACTIONS: [&str; 7] = ["queue", "rss", "mark", "copy", "drop", "kernel", "accept"];
/// These may be repeated.
const FORWARDING: [&str; 6] = ["to", "mirror", "balance", "limit", "push-vlan", "pop-vlan"];
const ETHERTYPES: [(&str, u32); 3] = [("ip", 0x0800), ("ip6", 0x86dd), ("arp", 0x0806)];
const PROTOCOLS: [(&str, u32); 7] =
    [("icmp", 1), ("tcp", 6), ("udp", 17), ("gre", 47), ("esp", 50), ("icmp6", 58), ("sctp", 132)];

impl FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse("filter", text, |words| {
            let filter = if words.peek().is_none() { Self::any() } else { words.filter(0)? };
            if let Some(word) = words.next() {
                return Err(unknown_word("a word that joins tests", word, &["and", "or"]));
            }
            filter.check().map(|()| filter)
        })
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse("rule", text, |words| {
            let filter =
                if words.peek() == Some("=>") { Filter::any() } else { words.filter(0)? };
            words.close("=>", "`=>` and an action, such as `=> queue 1`")?;
            let rule = words.actions(Self::new(filter))?;
            rule.check().map(|()| rule)
        })
    }
}

fn parse<T>(what: &str, text: &str, read: impl Fn(&mut Words) -> Result<T>) -> Result<T> {
    if text.len() > LONGEST_TEXT {
        let reason = format!("the {what} is {} bytes long", text.len());
        return Err(Error::config(reason, format!("keep it within {LONGEST_TEXT}")));
    }
    let mut words = Words { rest: &text.to_ascii_lowercase(), typed: text, implied: None };
    read(&mut words).map_err(|error| blame(what, text, error))
}

#[derive(Clone, Copy)]
struct Words<'a> {
    /// In small letters.
    rest: &'a str,
    /// The whole text.
    typed: &'a str,
    /// What a value that stands alone is, as the second in `port 80 or 443`.
    implied: Option<Qualifiers<'a>>,
}

/// The words before an address or a port.
#[derive(Clone, Copy)]
struct Qualifiers<'a> {
    layer: Option<&'a str>,
    side: Side,
    kind: &'a str,
}

impl<'a> Words<'a> {
    fn next(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let symbol_at = |at: usize| SYMBOLS.iter().find(|&symbol| text[at..].starts_with(symbol));
        let ends =
            |&(at, letter): &(usize, char)| letter.is_whitespace() || symbol_at(at).is_some();
        let end = match symbol_at(0) {
            Some(symbol) => symbol.len(),
            None => text.char_indices().find(ends).map_or(text.len(), |(at, _)| at),
        };
        let word;
        (word, self.rest) = text.split_at(end);
        (!word.is_empty()).then_some(word)
    }

    fn peek(mut self) -> Option<&'a str> {
        self.next()
    }

    /// Takes the next word if it is one of these.
    fn take(&mut self, words: &[&str]) -> Option<&'a str> {
        self.peek().filter(|word| words.contains(word)).and_then(|_| self.next())
    }

    fn need(&mut self, what: &str) -> Result<&'a str> {
        self.next().ok_or_else(|| Error::config("it ends too soon", format!("add {what}")))
    }

    /// The next word with its capitals, which names and units keep.
    fn need_as_typed(&mut self, what: &str) -> Result<&'a str> {
        let (len, end) = (self.need(what)?.len(), self.typed.len() - self.rest.len());
        Ok(&self.typed[end - len..end])
    }

    /// Takes the symbol that must end a run of tests.
    fn close(&mut self, symbol: &str, what: &str) -> Result<()> {
        match self.need(what)? {
            word if word == symbol => Ok(()),
            word => {
                Err(unknown_word("a word that can follow a test", word, &["and", "or", symbol]))
            }
        }
    }

    fn number(&mut self, key: &str, largest: u32) -> Result<u32> {
        number(key, self.need(&format!("a number after `{key}`"))?, 0, largest)
    }

    fn named_number(&mut self, key: &str, largest: u32, names: &[(&str, u32)]) -> Result<u32> {
        let word = self.need(&format!("a name or number after `{key}`"))?;
        // tcpdump wants a backslash before these names.
        let known = names.iter().find(|(name, _)| *name == word.trim_start_matches('\\'));
        known.map_or_else(|| number(key, word, 0, largest), |&(_, value)| Ok(value)).map_err(|e| {
            let names: Vec<&str> = names.iter().map(|&(name, _)| name).collect();
            e.with_remedy(format!("give a number up to {largest}, or one of {}", names.join(", ")))
        })
    }

    /// As in tcpdump, `and` and `or` bind alike, from left to right.
    fn filter(&mut self, depth: usize) -> Result<Filter> {
        let mut filter = self.term(depth)?;
        while let Some(joint) = self.take(&["and", "&&", "or", "||"]) {
            let join = if matches!(joint, "and" | "&&") { Filter::and } else { Filter::or };
            filter = join(filter, self.term(depth)?);
        }
        Ok(filter)
    }

    fn term(&mut self, depth: usize) -> Result<Filter> {
        let mut negated = false;
        while self.take(&["not", "!"]).is_some() {
            negated = !negated;
        }
        let opening = self.take(&["(", "inner"]);
        let filter = if opening.is_none() {
            self.test(depth)?
        } else if depth < DEEPEST_NESTING && opening == Some("inner") {
            Filter::inner(self.term(depth + 1)?)
        } else if depth < DEEPEST_NESTING {
            let inner = self.filter(depth + 1)?;
            self.close(")", "`)`")?;
            inner
        } else {
            let remedy = format!("nest at most {DEEPEST_NESTING} deep");
            return Err(Error::config("it has too many `(`", remedy));
        };
        Ok(if negated { !filter } else { filter })
    }

    fn test(&mut self, depth: usize) -> Result<Filter> {
        if let Some(implied) = self.implied.filter(|_| self.peek().is_some_and(is_value)) {
            return self.value(implied, depth);
        }
        let layer = self.take(&["ip", "ip6", "tcp", "udp"]);
        self.implied = None;
        if let Some(word) = layer.filter(|_| !self.peek().is_some_and(|it| QUALIFIED.contains(&it)))
        {
            return Ok(of_layer(word));
        }
        match self.qualifiers(layer)? {
            Some(qualifiers) => self.value(qualifiers, depth),
            None => self.plain_test().map(|test| within_layer(layer, test)),
        }
    }

    /// Takes the words before an address or a port, if those come next.
    fn qualifiers(&mut self, layer: Option<&'a str>) -> Result<Option<Qualifiers<'a>>> {
        let allowed = ["host", "net", "port", "portrange"];
        if self.take(&["ether"]).is_some() {
            let Some(word) = self.take(&["src", "dst", "host"]) else {
                return Ok(Some(Qualifiers { layer, side: Side::Either, kind: "ether" }));
            };
            self.take(&["host"]);
            return Ok(Some(Qualifiers { layer, side: side(Some(word)), kind: "mac" }));
        }
        let direction = self.take(&["src", "dst"]);
        let kind = match (self.take(&allowed), direction) {
            (Some(kind), _) => kind,
            (None, None) => return Ok(None),
            _ if self.peek().is_some_and(|word| word.contains(['.', ':', '@'])) => "host",
            _ => {
                let word = self.need("`host`, `net`, `port` or `portrange`")?;
                return Err(unknown_word("a word that can follow `src` or `dst`", word, &allowed));
            }
        };
        Ok(Some(Qualifiers { layer, side: side(direction), kind }))
    }

    /// An address or a port, or several in parentheses.
    fn value(&mut self, qualifiers: Qualifiers<'a>, depth: usize) -> Result<Filter> {
        let Qualifiers { layer, side, kind } = qualifiers;
        if kind == "ether" {
            return self.ether();
        }
        self.implied = Some(qualifiers);
        let test = match kind {
            _ if self.peek() == Some("(") => return self.term(depth),
            "mac" => Filter::test(Test::Mac(side, self.need("a MAC address")?.parse()?)),
            "host" | "net" => net(side, self.need_as_typed("an address")?)?,
            _ => {
                let (first, last) = range("port", self.need("a port number")?, 65_535)?;
                Filter::test(Test::Ports(side, first as u16, last as u16))
            }
        };
        Ok(within_layer(layer, test))
    }

    fn plain_test(&mut self) -> Result<Filter> {
        let is_number = |word: &str| word.starts_with(|c: char| c.is_ascii_digit());
        Ok(match self.need("a test, such as `udp port 53`")? {
            "any" => Filter::any(),
            "broadcast" => Filter::dst_mac(MacAddr::BROADCAST),
            "multicast" => Filter::multicast(),
            "vlan" if !self.peek().is_some_and(is_number) => Filter::tagged(),
            "vlan" => Filter::vlan(self.number("vlan", 4095)? as u16),
            "pcp" => Filter::vlan_priority(self.number("pcp", 7)? as u8),
            "arp" => Filter::ethertype(ARP),
            "icmp" => Filter::ipv4().and(Filter::protocol(1)),
            "icmp6" => Filter::ipv6().and(Filter::protocol(58)),
            "proto" => Filter::protocol(self.named_number("proto", 255, &PROTOCOLS)? as u8),
            "dscp" => Filter::dscp(self.number("dscp", 63)? as u8),
            "vxlan" => Filter::vxlan(self.number("vxlan", 0xff_ffff)?),
            word => return Err(unknown_word("a test", word, TESTS)),
        })
    }

    fn ether(&mut self) -> Result<Filter> {
        let allowed = ["src", "dst", "host", "proto", "broadcast", "multicast"];
        match self.need("`src`, `dst`, `host` or `proto` after `ether`")? {
            "broadcast" => Ok(Filter::dst_mac(MacAddr::BROADCAST)),
            "multicast" => Ok(Filter::multicast()),
            "proto" => {
                let ethertype = self.named_number("ether proto", 0xffff, &ETHERTYPES)?;
                Ok(Filter::ethertype(ethertype as u16))
            }
            word => Err(unknown_word("a word that can follow `ether`", word, &allowed)),
        }
    }

    fn limit(&mut self, rule: Rule) -> Result<Rule> {
        let mut rate = self.need_as_typed("a rate after `limit`, such as 10kpps or 1G")?.to_owned();
        if self.peek().is_some_and(|next| !ACTIONS.contains(&next) && !FORWARDING.contains(&next)) {
            rate += self.need_as_typed("a unit")?;
        }
        let limited = match rate.to_ascii_lowercase().strip_suffix("pps") {
            Some(count) => parse_count(count).map(|count| rule.limit_packets(count)).ok(),
            // A bare number is packets to some and bits to others.
            None if !rate.contains(char::is_alphabetic) => None,
            None => rate.parse().map(|rate| rule.limit_bits(rate)).ok(),
        };
        limited.ok_or_else(|| {
            let remedy = "write it like 10kpps, 1.5Mpps, 500Mbps or 10G";
            Error::config(format!("limit cannot be `{}`", quotable(&rate)), remedy)
        })
    }

    /// Names joined by `+` or commas, with or without spaces.
    fn port_names(&mut self) -> Result<Vec<String>> {
        let (what, joints) = ("ports after `balance`, such as a+b", ['+', ',']);
        let mut list = self.need_as_typed(what)?.to_owned();
        while list.ends_with(joints) || self.peek().is_some_and(|next| next.starts_with(joints)) {
            list += self.need_as_typed(what)?;
        }
        Ok(list.split(joints).map(Into::into).collect())
    }

    fn actions(&mut self, mut rule: Rule) -> Result<Rule> {
        let (mut seen, all) = (Vec::<&str>::new(), [&ACTIONS[..], &FORWARDING].concat());
        while seen.is_empty() || self.peek().is_some() {
            let word = self.need(&format!("an action: {}", all.join(", ")))?;
            let clash = |earlier: &&&str| {
                let pair = [**earlier, word];
                let both_among = |set: [&str; 2]| pair.iter().all(|word| set.contains(word));
                let rivals = [["queue", "rss"], ["drop", "accept"], ["kernel", "accept"]];
                pair[0] == pair[1] && ACTIONS.contains(&word) || rivals.into_iter().any(both_among)
            };
            if let Some(earlier) = seen.iter().find(clash) {
                return Err(Error::config(format!("`{word}` follows `{earlier}`"), "keep one"));
            }
            seen.push(word);
            rule = match word {
                "queue" => rule.queue(self.number("queue", MAX_QUEUES as u32 - 1)? as usize),
                "rss" => rule.rss(queues(self.need("queues after `rss`, such as 0-3+6")?)?),
                "mark" => rule.mark(number("mark", self.need("a mark")?, 1, LARGEST_MARK)?),
                "copy" => rule.copy(),
                "drop" => rule.discard(),
                "kernel" => rule.kernel(),
                "accept" => rule,
                "to" => rule.to(self.need_as_typed("a port's name after `to`")?),
                "mirror" => rule.mirror(self.need_as_typed("a port's name after `mirror`")?),
                "balance" => rule.balance(self.port_names()?),
                "limit" => self.limit(rule)?,
                "push-vlan" => rule.push_vlan(self.number("push-vlan", LARGEST_VLAN)? as u16),
                "pop-vlan" => rule.pop_vlan(),
                _ => return Err(unknown_word("an action", word, &all)),
            };
        }
        Ok(rule)
    }
}

fn is_value(word: &str) -> bool {
    word.starts_with(|letter: char| letter.is_ascii_digit() || letter == '@') || word.contains(':')
}

fn side(word: Option<&str>) -> Side {
    match word {
        Some("src") => Side::Source,
        Some("dst") => Side::Destination,
        _ => Side::Either,
    }
}

fn of_layer(word: &str) -> Filter {
    match word {
        "ip" => Filter::ipv4(),
        "ip6" => Filter::ipv6(),
        "tcp" => Filter::tcp(),
        _ => Filter::udp(),
    }
}

fn within_layer(layer: Option<&str>, test: Filter) -> Filter {
    layer.into_iter().fold(test, |test, layer| of_layer(layer).and(test))
}

/// Decimal, or hexadecimal after `0x`.
fn number(key: &str, word: &str, smallest: u32, largest: u32) -> Result<u32> {
    let (digits, radix) = word.strip_prefix("0x").map_or((word, 10), |digits| (digits, 16));
    let value = u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'));
    value.filter(|value| (smallest..=largest).contains(value)).ok_or_else(|| {
        Error::config(
            format!("{key} cannot be `{}`", quotable(word)),
            format!("give a whole number from {smallest} to {largest}"),
        )
    })
}

/// `A-B`, or one number.
fn range(key: &str, word: &str, largest: u32) -> Result<(u32, u32)> {
    let halves = word.split_once('-').filter(|(first, last)| !first.is_empty() && !last.is_empty());
    let (first, last) = halves.unwrap_or((word, word));
    let first = number(key, first, 0, largest)?;
    Ok((first, number(&format!("the last {key}"), last, first, largest)?))
}

fn queues(list: &str) -> Result<Vec<usize>> {
    let mut queues = Vec::new();
    for item in list.split(['+', ',']) {
        let (first, last) = range("queue", item, MAX_QUEUES as u32 - 1)?;
        queues.extend(first as usize..=last as usize);
    }
    Ok(queues)
}

fn net(side: Side, word: &str) -> Result<Filter> {
    if let Some(name) = word.strip_prefix('@') {
        return Ok(Filter::set(side, name));
    }
    let (address, prefix) = word.split_once('/').map_or((word, None), |(a, p)| (a, Some(p)));
    let address: IpAddr = address.parse().map_err(|_| {
        let reason = format!("`{}` is not an IP address", quotable(address));
        Error::config(reason, "write it like 192.0.2.1, 10.0.0.0/8 or 2001:db8::/32")
    })?;
    let whole = width(address).into();
    let prefix = prefix.map_or(Ok(whole), |prefix| number("the prefix", prefix, 0, whole))?;
    Ok(Filter::net(side, address, prefix as u8))
}
