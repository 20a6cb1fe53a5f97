//! What to send: headers, sizes, a rate and an end.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ringport::{BitRate, MacAddr};
use serde::Serialize;

use crate::captured::Frames;
use crate::clock::saturating_nanos;
use crate::error::{Error, Result};
use crate::headers::{Headers, Macs};
use crate::rate::{FCS, Pace, Rate, SHORTEST_FRAME};
use crate::schedule::{Load, Shape};
use crate::sizes::{self, Sizes};
use crate::traffic::mean_wire_bits;
use crate::tunnel::Tunnel;
use crate::values::{Addresses, Field, Values};

/// The transport protocol of a [`Stream`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Datagrams.
    #[default]
    Udp,
    /// Segments with the ACK flag, of no connection.
    Tcp,
}

/// Which way a stream goes between a tester's ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// From the sending port to the measuring one.
    #[default]
    Forward,
    /// Back, as answers to the forward packets in the form in which those arrive.
    Reverse,
}

impl Direction {
    /// `forward` or `reverse`.
    pub fn name(self) -> &'static str {
        ["forward", "reverse"][self as usize]
    }
}

#[derive(Clone, Debug)]
enum Sizing {
    Named(Sizes),
    Listed(Values),
}

/// Test traffic, of which each packet carries a sequence number and its time of sending.
///
/// By default it is the smallest UDP frames from 198.18.0.2 to 198.19.0.2, a flow for each send
/// queue, flat out and without end.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Stream {
    pub(crate) name: Option<String>,
    pub(crate) headers: Headers,
    sizes: Option<Sizing>,
    pub(crate) rate: Rate,
    pub(crate) count: Option<u64>,
    pub(crate) duration: Option<Duration>,
    start: Duration,
    bursts: Option<(u64, Duration)>,
    ramp: Option<Rate>,
    direction: Direction,
    is_both_ways: bool,
}

/// The headers.
impl Stream {
    /// The default stream.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, change: impl FnOnce(&mut Headers)) -> Self {
        change(&mut self.headers);
        self
    }

    /// Its name in reports; by default `default`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// The transport protocol.
    pub fn protocol(self, protocol: Protocol) -> Self {
        self.with(|it| it.tcp = protocol == Protocol::Tcp)
    }

    /// Uses IPv6, by default from 2001:2::2 to 2001:2:0:1::2. Any IPv6 address does so too.
    pub fn ipv6(self, ipv6: bool) -> Self {
        self.with(|it| it.ipv6 = ipv6)
    }

    /// Exactly this many flows, up to a billion, rather than every combination of the ranges.
    /// Source ports and addresses that were not given grow until there are enough.
    pub fn flows(self, flows: u64) -> Self {
        self.with(|it| it.flows = Some(flows))
    }

    /// Gives a field these values, in place of any that it had.
    pub fn vary(self, field: Field, values: Values) -> Self {
        match field {
            Field::Size => Self { sizes: Some(Sizing::Listed(values)), ..self },
            _ => self.with(|it| it.fields[field as usize] = Some(values)),
        }
    }

    /// What [random](Values::random) values are drawn by; by default 0.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|it| it.seed = seed)
    }

    /// The source addresses, for which the sending port answers ARP and neighbour discovery.
    pub fn sources(self, sources: Addresses) -> Self {
        self.vary(Field::Source, Values::addresses([sources]))
    }

    /// The destination addresses, for which the measuring port answers.
    pub fn destinations(self, destinations: Addresses) -> Self {
        self.vary(Field::Destination, Values::addresses([destinations]))
    }

    fn ports(self, field: Field, ports: &RangeInclusive<u16>) -> Self {
        self.vary(field, Values::numbers([(*ports.start()).into()..=(*ports.end()).into()]))
    }

    /// The source ports; by default from 1024.
    pub fn source_ports(self, ports: RangeInclusive<u16>) -> Self {
        self.ports(Field::SourcePort, &ports)
    }

    /// The destination ports; by default 9.
    pub fn destination_ports(self, ports: RangeInclusive<u16>) -> Self {
        self.ports(Field::DestinationPort, &ports)
    }

    /// Tags frames with an id up to 4094 and a priority up to 7.
    pub fn vlan(self, id: u16, priority: u8) -> Self {
        self.vary(Field::Vlan, Values::one(id.into())).priority(priority)
    }

    /// The priority of its tags, up to 7.
    pub fn priority(self, priority: u8) -> Self {
        self.with(|it| it.priority = priority)
    }

    /// Adds an 802.1ad tag outside any other, which makes QinQ.
    pub fn outer_vlan(self, id: u16) -> Self {
        self.with(|it| it.outer_vlan = Some(id))
    }

    /// Adds up to 8 MPLS labels, from the top of the stack.
    pub fn labels(self, labels: impl IntoIterator<Item = u32>) -> Self {
        self.with(|it| it.labels = labels.into_iter().collect())
    }

    /// Puts each packet in a tunnel. Tags, labels and the gateway are then the outer frame's.
    pub fn tunnel(self, tunnel: Tunnel) -> Self {
        self.with(|it| it.tunnel = Some(tunnel))
    }

    /// Sends these packets in turn, inside the stream's own link headers and tunnel.
    pub fn frames(self, frames: Frames) -> Self {
        self.with(|it| it.frames = Some(frames))
    }

    /// The DSCP, up to 63.
    pub fn dscp(self, dscp: u8) -> Self {
        self.vary(Field::Dscp, Values::one(dscp.into()))
    }

    /// Sends to this router, in place of any [`destination_mac`](Self::destination_mac).
    pub fn gateway(self, gateway: IpAddr) -> Self {
        self.with(|it| (it.gateway, it.destination_mac) = (Some(gateway), None))
    }

    /// Sends to this address, rather than to that of a multicast group, of a
    /// [`gateway`](Self::gateway) or of the measuring port.
    pub fn destination_mac(self, mac: MacAddr) -> Self {
        self.with(|it| (it.gateway, it.destination_mac) = (None, Some(mac)))
    }

    /// Frames of this many bytes, with the FCS.
    pub fn size(self, size: usize) -> Self {
        self.sizes(Sizes::Range(size, size))
    }

    /// Frames of mixed sizes.
    pub fn sizes(self, sizes: Sizes) -> Self {
        Self { sizes: Some(Sizing::Named(sizes)), ..self }
    }
}

/// When packets are sent.
impl Stream {
    /// The rate over all send queues.
    pub fn rate(self, rate: Rate) -> Self {
        Self { rate, ..self }
    }

    /// Ends after exactly this many packets.
    pub fn count(self, count: u64) -> Self {
        Self { count: Some(count), ..self }
    }

    /// Ends this long after its start.
    pub fn duration(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// Starts this far into the run.
    pub fn start(self, start: Duration) -> Self {
        Self { start, ..self }
    }

    /// Sends `packets` at its rate once in each `period`.
    pub fn bursts(self, packets: u64, period: Duration) -> Self {
        Self { bursts: Some((packets, period)), ..self }
    }

    /// Changes its rate evenly over its duration, to end at this one.
    pub fn ramp_to(self, rate: Rate) -> Self {
        Self { ramp: Some(rate), ..self }
    }

    /// Goes only this way. The reverse needs a tester for [both ways](crate::TesterBuilder::both_ways).
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, is_both_ways: false, ..self }
    }

    /// Goes both ways at once, with as many packets a second in each.
    pub fn both_ways(self) -> Self {
        Self { is_both_ways: true, ..self }
    }

    /// Whether any of it goes this way.
    pub fn goes(&self, direction: Direction) -> bool {
        self.is_both_ways || self.direction == direction
    }

    /// Refuses a stream that no port could send.
    pub fn check(&self) -> Result<()> {
        self.headers.flows_on(1)?;
        let has_rate = self.rate != Rate::Max;
        let bad_bursts =
            self.bursts.is_some_and(|(packets, period)| packets == 0 || period.is_zero());
        let bad_ramp = !has_rate || self.duration.is_none() || self.ramp == Some(Rate::Max);
        let answers_group = self.goes(Direction::Reverse) && self.headers.has_groups();
        Error::first_setting([
            (bad_bursts, "burst has no packets or no period", "give both above 0"),
            (
                self.ramp.is_some() && bad_ramp,
                "ramp-to needs two rates and an end",
                "give a rate and a duration",
            ),
            (
                self.ramp.is_some() && self.bursts.is_some(),
                "ramp-to cannot go with bursts",
                "keep one",
            ),
            (
                self.headers.frames.is_some() && self.sizes.is_some(),
                "pcap gives the sizes",
                "leave out the size",
            ),
            (answers_group, "dst-ip is a group, which cannot answer", "send it one way"),
        ])?;
        // Any speed will do for a share of the link, until the link is known.
        self.load(&self.lengths()?, Some(BitRate(u64::MAX))).map(drop)
    }

    /// The [`rate_limit`](ringport::Class::rate_limit) at which a card sends this stream at its
    /// rate: a card counts only the bytes that it is given. `None` for [`Rate::Max`].
    pub fn card_rate(&self, link_speed: Option<BitRate>) -> Result<Option<BitRate>> {
        let lengths = self.lengths()?;
        let bits = 8 * lengths.iter().sum::<usize>();
        Ok(self.rate.pace(link_speed)?.map(|pace| {
            let cost: u64 = lengths.iter().map(|&len| pace.cost(len)).sum();
            BitRate((pace.per_second() / cost as f64 * bits as f64).round() as u64)
        }))
    }

    pub(crate) fn title(&self) -> &str {
        self.name.as_deref().unwrap_or("default")
    }

    pub(crate) fn is_steady(&self) -> bool {
        self.bursts.is_none() && self.ramp.is_none()
    }

    /// The same frames at a steady rate from the start, and with no end.
    pub(crate) fn untimed(self) -> Self {
        Self {
            count: None,
            duration: None,
            start: Duration::ZERO,
            bursts: None,
            ramp: None,
            ..self
        }
    }

    /// The least size that its headers allow.
    pub(crate) fn smallest_size(&self) -> usize {
        self.headers.template(Macs::USUAL).head.len().max(SHORTEST_FRAME) + FCS
    }

    /// Without the FCS, in the order of sending.
    pub(crate) fn lengths(&self) -> Result<Vec<usize>> {
        self.headers.check()?;
        if self.headers.frames.is_some() {
            return Ok(self
                .headers
                .traffic(self.headers.flows_on(1)?, vec![], Macs::USUAL)
                .lengths);
        }
        let smallest = self.smallest_size();
        match &self.sizes {
            Some(Sizing::Named(sizes)) => sizes.lengths(smallest),
            Some(Sizing::Listed(values)) => sizes::listed(values, self.headers.seed, smallest),
            None => Ok(vec![smallest - FCS]),
        }
    }

    /// For frames of these `lengths`.
    pub(crate) fn load(&self, lengths: &[usize], link_speed: Option<BitRate>) -> Result<Load> {
        let (pace, bits) = (self.rate.pace(link_speed)?, mean_wire_bits(lengths));
        let packets = |pace: Option<Pace>| pace.map_or(f64::INFINITY, |it| it.packets(bits));
        let nanos = self.duration.map(saturating_nanos);
        let shape = match (self.bursts, self.ramp) {
            (Some((count, period)), _)
                if count as f64 > packets(pace) * period.as_secs_f64() * (1.0 + 1e-9) =>
            {
                let reason = "burst takes longer at this rate than its period";
                return Err(Error::setting(reason, "raise the rate, or lengthen burst-every"));
            }
            (Some((packets, period)), _) => {
                Shape::Bursts { packets, period: saturating_nanos(period) }
            }
            (_, Some(last)) => {
                Shape::Ramp { factor: packets(last.pace(link_speed)?) / packets(pace) }
            }
            _ => Shape::Steady,
        };
        Ok(Load { pace, count: self.count, start: saturating_nanos(self.start), nanos, shape })
    }

    #[cfg(test)]
    pub(crate) fn example(&self) -> crate::traffic::Traffic {
        self.headers.traffic(
            self.headers.flows_on(1).unwrap(),
            self.lengths().unwrap(),
            Macs::USUAL,
        )
    }
}
