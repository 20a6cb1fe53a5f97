//! A stream's headers as they were asked for: checking them, and filling in what was left open.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ringport::MacAddr;

use crate::captured::Frames;
use crate::error::{Error, ErrorKind, Result};
use crate::ethernet::{Tags, group_mac};
use crate::flows::{FIELDS, Flows};
use crate::frame::Template;
use crate::layers::Kind;
use crate::traffic::{Content, Traffic};
use crate::tunnel::{Envelope, Outer, Tunnel};
use crate::values::{Addresses, Field, Values, test_host};

const FIRST_SOURCE_PORT: u32 = 1024;
const SOURCE_PORTS: u64 = (1 << 16) - FIRST_SOURCE_PORT as u64;
const DISCARD_PORT: u32 = 9;
/// With all source ports, this many keep the source addresses in the benchmarking range.
const MOST_FLOWS: u64 = 1_000_000_000;
/// More than any run sends.
const LONGEST_CYCLE: u64 = 1 << 55;
const MOST_LABELS: usize = 8;

/// The MAC addresses that a tester knows.
#[derive(Clone, Copy)]
pub struct Macs {
    pub own: MacAddr,
    pub far: MacAddr,
    /// The stream's gateway, and its tunnel's.
    pub gateways: [Option<MacAddr>; 2],
}

impl Macs {
    /// For ports that have none.
    pub const USUAL: Self = Self {
        own: MacAddr([2, 0, 0, 0, 0, 1]),
        far: MacAddr([2, 0, 0, 0, 0, 2]),
        gateways: [None; 2],
    };
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers {
    pub tcp: bool,
    pub ipv6: bool,
    pub flows: Option<u64>,
    pub fields: [Option<Values>; FIELDS],
    pub seed: u64,
    pub priority: u8,
    pub outer_vlan: Option<u16>,
    pub labels: Vec<u32>,
    pub tunnel: Option<Tunnel>,
    pub frames: Option<Frames>,
    pub gateway: Option<IpAddr>,
    pub destination_mac: Option<MacAddr>,
}

impl Headers {
    fn given(&self, field: Field) -> Option<&Values> {
        self.fields[field as usize].as_ref()
    }

    fn first(&self, field: Field) -> Option<u128> {
        self.given(field).filter(|values| values.count() > 0).map(|values| values.nth(0).0)
    }

    fn ranges(&self, field: Field) -> impl Iterator<Item = Addresses> {
        self.given(field).into_iter().flat_map(Values::ranges)
    }

    /// Those that decide the test packet's family.
    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let ranges = self.ranges(Field::Source).chain(self.ranges(Field::Destination));
        let gateway = self.tunnel.as_ref().map_or(self.gateway, |tunnel| tunnel.gateway);
        ranges.map(|range| range.first).chain(gateway)
    }

    fn is_ipv6(&self) -> bool {
        self.ipv6 || self.addresses().any(|address| address.is_ipv6())
    }

    pub fn tunnel_ends(&self) -> Option<[IpAddr; 2]> {
        self.tunnel.as_ref().map(|tunnel| tunnel.ends(self.gateway))
    }

    /// With the first VLAN's id.
    pub fn tags(&self) -> Tags {
        let ids = [self.outer_vlan, self.first(Field::Vlan).map(|id| id as u16)];
        ids.map(|id| id.map(|id| id | u16::from(self.priority) << 13))
    }

    /// The tags of every VLAN that it uses.
    pub fn all_tags(&self) -> Vec<Tags> {
        let Some(ids) = self.given(Field::Vlan) else { return vec![self.tags()] };
        (0..ids.count()).map(|index| [self.outer_vlan, Some(ids.nth(index).0 as u16)]).collect()
    }

    pub fn has_groups(&self) -> bool {
        let mut ends =
            self.ranges(Field::Destination).flat_map(|range| [range.first, range.last()]);
        ends.any(|end| group_mac(end).is_some())
    }

    pub fn check(&self) -> Result<()> {
        let ipv6 = self.is_ipv6();
        let tunnel =
            self.tunnel_ends().into_iter().flatten().chain(self.tunnel.as_ref().and(self.gateway));
        let outer = Vec::from_iter(tunnel);
        let outer_ipv4 = outer.iter().copied().find(IpAddr::is_ipv4);
        let odd = self.addresses().find(|address| address.is_ipv6() != ipv6);
        if let Some(address) = odd.or(outer_ipv4.filter(|_| outer.iter().any(IpAddr::is_ipv6))) {
            let cause = format!("{address} is an IPv4 address in an IPv6 run");
            return Err(Error::config(cause, "give addresses of one family"));
        }
        self.check_values()?;
        self.check_combination()
    }

    fn check_values(&self) -> Result<()> {
        let is_outside =
            |field, most| self.given(field).is_some_and(|it| !it.are_numbers_within(0..=most));
        let is_empty = |field| self.given(field).is_some_and(|values| values.count() == 0);
        if is_empty(Field::SourcePort) || is_empty(Field::DestinationPort) {
            return Err(Error::config("a range holds no port", "give the lower first"));
        }
        if self.fields.iter().flatten().any(|values| values.count() == 0) {
            return Err(Error::config("a field has no value", "give at least one"));
        }
        let bad_address = [Field::Source, Field::Destination]
            .iter()
            .any(|&field| self.given(field).is_some_and(|values| !values.are_addresses()));
        let bad_port =
            is_outside(Field::SourcePort, 65_535) || is_outside(Field::DestinationPort, 65_535);
        let bad_flows = self.flows.is_some_and(|flows| !(1..=MOST_FLOWS).contains(&flows));
        let bad_vlan =
            is_outside(Field::Vlan, 4094) || self.outer_vlan > Some(4094) || self.priority > 7;
        let bad_labels =
            self.labels.len() > MOST_LABELS || self.labels.iter().any(|it| it >> 20 > 0);
        let largest_id = self.tunnel.as_ref().and_then(|tunnel| tunnel.kind.largest_id());
        let bad_id = largest_id.is_some_and(|most| is_outside(Field::TunnelId, most));
        Error::first_setting([
            (bad_address, "src-ip or dst-ip is a number", "give addresses"),
            (bad_port, "src-port or dst-port is out of range", "choose from 0 to 65535"),
            (bad_flows, "flows is out of range", "choose from 1 to 1,000,000,000"),
            (bad_vlan, "vlan is out of range", "give an id up to 4094 and a priority up to 7"),
            (is_outside(Field::Dscp, 63), "dscp is out of range", "choose from 0 to 63"),
            (bad_labels, "mpls is out of range", "give up to 8 labels, each up to 1,048,575"),
            (bad_id, "tunnel-id is out of range", "VXLAN and Geneve allow up to 16,777,215"),
        ])
    }

    fn check_combination(&self) -> Result<()> {
        let tunnel = self.tunnel.as_ref();
        let stray_id = self.given(Field::TunnelId).is_some()
            && tunnel.and_then(|it| it.kind.largest_id()).is_none();
        let stray_mac = tunnel.is_some_and(|it| {
            !it.kind.carries_frames() && (it.gateway.is_some() || it.destination_mac.is_some())
        });
        let own_fields = [
            Field::Source,
            Field::Destination,
            Field::SourcePort,
            Field::DestinationPort,
            Field::Dscp,
        ];
        let changes_frames = self.tcp
            || self.ipv6
            || self.flows.is_some()
            || own_fields.iter().any(|&field| self.given(field).is_some())
            || self.fields.iter().flatten().any(|values| values.count() > 1);
        Error::first_setting([
            (
                stray_id,
                "tunnel-id needs a tunnel that has one",
                "choose VXLAN, Geneve, GRE or GTP-U",
            ),
            (stray_mac, "tunnel carries no inner frames to address", "choose VXLAN or Geneve"),
            (
                self.frames.is_some() && changes_frames,
                "pcap gives the addresses, ports, protocol and DSCP",
                "leave those out, and give one VLAN and tunnel id at most",
            ),
        ])
    }

    /// The flows of a run on this many send queues.
    pub fn flows_on(&self, queues: usize) -> Result<Flows> {
        self.check()?;
        let hosts = |network, count| {
            Values::addresses([Addresses { first: test_host(network, self.is_ipv6()), count }])
        };
        let mut fields = [0, FIRST_SOURCE_PORT, 0, DISCARD_PORT, 1, 0, 0].map(Values::one);
        (fields[Field::Source as usize], fields[Field::Destination as usize]) =
            (hosts(0, 1), hosts(1, 1));
        for (field, given) in fields.iter_mut().zip(&self.fields) {
            given.iter().for_each(|given| field.clone_from(given));
        }
        let mut flows = Flows { fields, count: 0, seed: self.seed, is_mirrored: false };
        let (all, ports_are_open) = (flows.combinations(), self.given(Field::SourcePort).is_none());
        flows.count = match self.flows {
            Some(count) => count,
            None if all == 1 && ports_are_open => queues as u64,
            // So many draws that each value comes about as often.
            None if flows.is_random() => all.saturating_mul(16).max(all * (4096 / all)),
            None => all,
        }
        .min(LONGEST_CYCLE);
        if self.flows.is_none() && flows.is_random() {
            return Ok(flows);
        }
        // What the user left open grows until there are enough flows.
        if ports_are_open {
            let more = flows.count.div_ceil(all).min(SOURCE_PORTS) as u32 - 1;
            flows.fields[Field::SourcePort as usize] =
                Values::numbers([FIRST_SOURCE_PORT..=FIRST_SOURCE_PORT + more]);
        }
        if self.given(Field::Source).is_none() {
            let count = flows.count.div_ceil(flows.combinations()).min(65_000);
            flows.fields[Field::Source as usize] = hosts(0, count);
        }
        if flows.count > flows.combinations() {
            let cause =
                format!("these addresses and ports make only {} flows", flows.combinations());
            let error = Error::new(ErrorKind::TooFewFlows, cause);
            return Err(error.with_remedy("widen a range, or ask for fewer"));
        }
        Ok(flows)
    }

    /// The test packets' sources, and their destinations.
    pub fn ends(&self, flows: &Flows) -> [Vec<Addresses>; 2] {
        [(0, Field::Source), (1, Field::Destination)].map(|(side, field)| match &self.frames {
            Some(frames) => {
                let ends = BTreeSet::from_iter(frames.ends().map(|ends| ends[side]));
                ends.into_iter().map(Addresses::from).collect()
            }
            None => flows[field].ranges().collect(),
        })
    }

    /// `group` is the MAC address that the test packet's destination implies, if any.
    pub fn envelope(&self, macs: Macs, group: Option<MacAddr>) -> Envelope {
        let tunnel = self.tunnel.as_ref().map(|tunnel| Outer {
            kind: tunnel.kind,
            ends: tunnel.ends(self.gateway),
            id: self.first(Field::TunnelId).map(|id| id as u32),
            inner_mac: tunnel.destination_mac.or(group).or(macs.gateways[1]).unwrap_or(macs.far),
        });
        let group = tunnel.as_ref().map_or(group, |tunnel| group_mac(tunnel.ends[1]));
        let next = self.destination_mac.or(group).or(macs.gateways[0]).unwrap_or(macs.far);
        Envelope { macs: [macs.own, next], tags: self.tags(), labels: self.labels.clone(), tunnel }
    }

    pub fn template(&self, macs: Macs) -> Template {
        let ends = [test_host(0, self.is_ipv6()); 2];
        let mut template = Template::new(&self.envelope(macs, None), ends, self.tcp);
        let is_free = match &self.tunnel {
            Some(tunnel) => tunnel.kind.carries_frames() && tunnel.destination_mac.is_none(),
            None => self.destination_mac.is_none(),
        };
        let innermost = template.layers.iter().rfind(|layer| layer.kind == Kind::Ethernet);
        template.implied_mac = innermost.filter(|_| is_free && self.has_groups()).map(|it| it.at);
        template
    }

    /// A capture has `lengths` and `flows` of its own.
    pub fn traffic(&self, flows: Flows, lengths: Vec<usize>, macs: Macs) -> Traffic {
        match &self.frames {
            Some(frames) => {
                Traffic::captured(frames.wrapped(|to| self.envelope(macs, group_mac(to))))
            }
            None => Traffic { content: Content::Made(self.template(macs), flows), lengths },
        }
    }
}
