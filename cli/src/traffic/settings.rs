//! The flags that `gen`, `sink` and `rfc2544` share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ringport::{BitRate, MacAddr};

use super::builder::Traffic;
use super::clock::Idle;
use super::flows::{Addresses, Flows, Ports};
use super::frame::{Ethernet, Layout, Template};
use super::sizes::Sizes;
use crate::cores::CoreList;
use crate::failure::{Failure, Result};
use crate::units::{QUEUES, count_in, grouped, parse_count};

const FIRST_SOURCE_PORT: u16 = 1024;
const SOURCE_PORTS: u64 = (1 << 16) - FIRST_SOURCE_PORT as u64;
const DISCARD_PORT: u16 = 9;
/// With all source ports, this many keep the source addresses in the benchmarking range.
const MOST_FLOWS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Protocol {
    #[default]
    Udp,
    Tcp,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Frames")]
pub struct FrameSettings {
    /// The transport protocol
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub protocol: Protocol,
    /// Use IPv6; an IPv6 address in any other flag does too
    #[arg(long)]
    pub ipv6: bool,
    /// Exactly this many flows [default: every combination of the ranges, or one for each queue]
    #[arg(long, value_name = "N", value_parser = parse_count::<u64>)]
    pub flows: Option<u64>,
    /// Source addresses: one, FIRST-LAST, or a prefix [default: 198.18.0.2 or 2001:2::2]
    #[arg(long, value_name = "RANGE")]
    pub src_ip: Option<Addresses>,
    /// Destination addresses, likewise [default: 198.19.0.2 or 2001:2:0:1::2]
    #[arg(long, value_name = "RANGE")]
    pub dst_ip: Option<Addresses>,
    /// Source ports: one, or FIRST-LAST [default: from 1024, as many as the flows need]
    #[arg(long, value_name = "RANGE")]
    pub src_port: Option<Ports>,
    /// Destination ports, likewise [default: 9]
    #[arg(long, value_name = "RANGE")]
    pub dst_port: Option<Ports>,
    /// Tag frames with this VLAN id
    #[arg(long, value_name = "ID", value_parser = count_in(0..=4094u16))]
    pub vlan: Option<u16>,
    /// The tag's priority, up to 7
    #[arg(long, value_name = "N", requires = "vlan", value_parser = count_in(0..=7u16))]
    pub pcp: Option<u16>,
    /// The DSCP, up to 63
    #[arg(long, value_name = "N", default_value_t, value_parser = count_in(0..=63u8))]
    pub dscp: u8,
    /// Send to this router, whose MAC address is found by ARP or neighbour discovery
    #[arg(long, value_name = "IP", conflicts_with = "dst_mac")]
    pub gateway: Option<IpAddr>,
    /// Send to this MAC address [default: the receiving port's, or 02:00:00:00:00:02]
    #[arg(long, value_name = "MAC")]
    pub dst_mac: Option<MacAddr>,
}

impl FrameSettings {
    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        [self.src_ip, self.dst_ip].into_iter().flatten().map(|it| it.first).chain(self.gateway)
    }

    pub fn layout(&self) -> Layout {
        let ipv6 = self.ipv6 || self.addresses().any(|address| address.is_ipv6());
        Layout { tagged: self.vlan.is_some(), ipv6, tcp: self.protocol == Protocol::Tcp }
    }

    pub fn tag(&self) -> Option<u16> {
        self.vlan.map(|id| id | self.pcp.unwrap_or(0) << 13)
    }

    /// The flows of a run on this many send queues.
    pub fn flows(&self, queues: usize) -> Result<Flows> {
        let ipv6 = self.layout().ipv6;
        if let Some(address) = self.addresses().find(|address| address.is_ipv6() != ipv6) {
            let cause = format!("{address} is an IPv4 address in an IPv6 run");
            return Err(Failure::usage(cause, "give addresses of one family"));
        }
        if self.flows.is_some_and(|flows| !(1..=MOST_FLOWS).contains(&flows)) {
            let remedy = format!("choose from 1 to {}", grouped(MOST_FLOWS));
            return Err(Failure::usage("--flows is out of range", remedy));
        }
        let host = |network: u8| match ipv6 {
            true => Addresses::one(Ipv6Addr::new(0x2001, 2, 0, network.into(), 0, 0, 0, 2)),
            false => Addresses::one(Ipv4Addr::new(198, 18 + network, 0, 2)),
        };
        let mut flows = Flows {
            sources: self.src_ip.unwrap_or(host(0)),
            destinations: self.dst_ip.unwrap_or(host(1)),
            source_ports: self.src_port.unwrap_or(Ports { first: FIRST_SOURCE_PORT, count: 1 }),
            destination_ports: self.dst_port.unwrap_or(Ports { first: DISCARD_PORT, count: 1 }),
            count: 0,
        };
        let spread = flows.combinations() == 1 && self.src_port.is_none();
        flows.count =
            self.flows.unwrap_or(if spread { queues as u64 } else { flows.combinations() });
        // What the user left open grows until there are enough flows.
        if self.src_port.is_none() {
            flows.source_ports.count = flows.count.div_ceil(flows.combinations()).min(SOURCE_PORTS);
        }
        if self.src_ip.is_none() {
            flows.sources.count = flows.count.div_ceil(flows.combinations()).min(65_000);
        }
        if flows.count > flows.combinations() {
            return Err(Failure::usage(
                format!("these addresses and ports make only {} flows", flows.combinations()),
                "widen a range, or lower --flows",
            ));
        }
        Ok(flows)
    }

    pub fn traffic(&self, flows: Flows, sizes: Sizes, macs: [MacAddr; 2]) -> Result<Traffic> {
        let (layout, [source, destination]) = (self.layout(), macs);
        let ethernet = Ethernet { source, destination, tag: self.tag() };
        let lengths = sizes.lengths(layout.smallest_size())?;
        Ok(Traffic { template: Template::new(layout, ethernet, self.dscp), flows, lengths })
    }

    #[cfg(test)]
    pub fn example(&self, sizes: Sizes) -> Traffic {
        self.traffic(self.flows(1).unwrap(), sizes, [MacAddr([2; 6]); 2]).unwrap()
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Workers")]
pub struct WorkerSettings {
    /// A pinned worker on each, such as 2,3 [default: one for each busy queue, near the card]
    #[arg(long, value_name = "LIST")]
    pub cores: Option<CoreList>,
    /// Queues on ports with no queues key
    #[arg(long, value_name = "N", value_parser = count_in(QUEUES))]
    pub queues: Option<usize>,
    /// What a worker does while it waits
    #[arg(long, value_name = "MODE", value_enum, default_value_t, ignore_case = true)]
    pub idle: Idle,
    /// The speed that a rate in % is a share of [default: the link's]
    #[arg(long, value_name = "RATE")]
    pub link_speed: Option<BitRate>,
}
