//! The flags that `gen`, `sink` and `rfc2544` share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ringport::{BitRate, MacAddr};
use ringport_traffic::{Field, Frames, Rate, Stream, Tunnel, TunnelKind, Values};

use super::values::{
    Idle, SizeChoice, parse_addresses, parse_dscps, parse_ids, parse_ports, parse_rate, parse_vlans,
};
use crate::cores::CoreList;
use crate::failure::{Failure, Result};
use crate::units::{QUEUES, count_in, grouped, parse_count, parse_duration};
use crate::{output, ports, spec};

/// Calls a builder's `set` if the flag was given.
pub fn with<B, T>(builder: B, flag: Option<T>, set: impl Fn(B, T) -> B) -> B {
    flag.into_iter().fold(builder, set)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Protocol {
    Udp,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum TunnelName {
    Vxlan,
    Geneve,
    Gre,
    #[value(alias = "gtpu", alias = "gtp")]
    GtpU,
    #[value(alias = "ip-in-ip")]
    Ipip,
}

/// The captures that streams send, each read once.
pub type Captures = HashMap<PathBuf, Frames>;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Frames")]
pub struct FrameSettings {
    /// The transport protocol [default: udp]
    #[arg(long, value_enum, ignore_case = true)]
    protocol: Option<Protocol>,
    /// Use IPv6; an IPv6 source or destination does too
    #[arg(long)]
    pub ipv6: bool,
    /// Exactly this many flows [default: every combination of the ranges, or one for each queue]
    #[arg(long, value_name = "N", value_parser = parse_count::<u64>)]
    flows: Option<u64>,
    /// Source addresses: one, FIRST-LAST, a prefix or a list, after `random` to draw them
    /// [default: 198.18.0.2 or 2001:2::2]
    #[arg(long, value_name = "RANGE", value_parser = parse_addresses)]
    src_ip: Option<Values>,
    /// Destination addresses, likewise [default: 198.19.0.2 or 2001:2:0:1::2]
    #[arg(long, value_name = "RANGE", value_parser = parse_addresses)]
    dst_ip: Option<Values>,
    /// Source ports, likewise [default: from 1024, as many as the flows need]
    #[arg(long, value_name = "RANGE", value_parser = parse_ports)]
    src_port: Option<Values>,
    /// Destination ports, likewise [default: 9]
    #[arg(long, value_name = "RANGE", value_parser = parse_ports)]
    dst_port: Option<Values>,
    /// The DSCP, up to 63 or a name such as ef, or several [default: 0]
    #[arg(long, value_name = "N", value_parser = parse_dscps)]
    dscp: Option<Values>,
    /// What random values are drawn by [default: 0]
    #[arg(long, value_name = "N", value_parser = parse_count::<u64>)]
    seed: Option<u64>,
    /// Send this capture's TCP and UDP packets, with a signature over the end of each
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,
    /// Tag frames with this VLAN id, or several
    #[arg(long, value_name = "ID", value_parser = parse_vlans)]
    vlan: Option<Values>,
    /// Add an 802.1ad tag outside that one, for QinQ
    #[arg(long, value_name = "ID", value_parser = count_in(0..=4094u16))]
    outer_vlan: Option<u16>,
    /// The tags' priority, up to 7
    #[arg(long, value_name = "N", value_parser = count_in(0..=7u8))]
    pcp: Option<u8>,
    /// Add up to 8 MPLS labels, from the top of the stack
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = count_in(0..=0xf_ffffu32))]
    mpls: Vec<u32>,
    /// Put each packet in a tunnel
    #[arg(long, value_name = "KIND", value_enum, ignore_case = true)]
    tunnel: Option<TunnelName>,
    /// Its source address [default: 198.18.0.2 or 2001:2::2]
    #[arg(long, value_name = "IP")]
    tunnel_src: Option<IpAddr>,
    /// Its destination address [default: the gateway, or 198.19.0.2]
    #[arg(long, value_name = "IP")]
    tunnel_dst: Option<IpAddr>,
    /// Its network id, key or endpoint id, or several [default: 1, and no key for GRE]
    #[arg(long, value_name = "ID", value_parser = parse_ids)]
    tunnel_id: Option<Values>,
    /// Send to this router, whose MAC address is found by ARP or neighbour discovery
    #[arg(long, value_name = "IP", conflicts_with = "dst_mac")]
    pub gateway: Option<IpAddr>,
    /// Send to this MAC address [default: the receiving port's, or 02:00:00:00:00:02]
    #[arg(long, value_name = "MAC")]
    pub dst_mac: Option<MacAddr>,
    /// As --gateway, for the frames inside VXLAN or Geneve
    #[arg(long, value_name = "IP", conflicts_with = "inner_dst_mac")]
    pub inner_gateway: Option<IpAddr>,
    /// As --dst-mac, likewise
    #[arg(long, value_name = "MAC")]
    pub inner_dst_mac: Option<MacAddr>,
    /// Also send each stream back from the receiving port, as answers to what arrives there
    #[arg(long)]
    pub both_ways: bool,
}

impl FrameSettings {
    pub fn stream(&self, captures: &mut Captures) -> Result<Stream> {
        if self.pcp.is_some() && self.vlan.is_none() && self.outer_vlan.is_none() {
            return Err(Failure::usage("--pcp has no tag to go in", "add --vlan"));
        }
        let mut stream = Stream::new().ipv6(self.ipv6).labels(self.mpls.clone());
        if self.protocol == Some(Protocol::Tcp) {
            stream = stream.protocol(ringport_traffic::Protocol::Tcp);
        }
        for (field, values) in [
            (Field::Source, &self.src_ip),
            (Field::Destination, &self.dst_ip),
            (Field::SourcePort, &self.src_port),
            (Field::DestinationPort, &self.dst_port),
            (Field::Dscp, &self.dscp),
            (Field::Vlan, &self.vlan),
            (Field::TunnelId, &self.tunnel_id),
        ] {
            stream = with(stream, values.clone(), |stream, values| stream.vary(field, values));
        }
        stream = with(stream, self.flows, Stream::flows);
        stream = with(stream, self.seed, Stream::seed);
        stream = with(stream, self.outer_vlan, Stream::outer_vlan);
        stream = with(stream, self.pcp, Stream::priority);
        stream = with(stream, self.tunnel()?, Stream::tunnel);
        stream = with(stream, self.frames(captures)?, Stream::frames);
        stream = with(stream, self.gateway, Stream::gateway);
        stream = with(stream, self.dst_mac, Stream::destination_mac);
        Ok(if self.both_ways { stream.both_ways() } else { stream })
    }

    fn tunnel(&self) -> Result<Option<Tunnel>> {
        let kind = match self.tunnel {
            Some(TunnelName::Vxlan) => TunnelKind::Vxlan,
            Some(TunnelName::Geneve) => TunnelKind::Geneve,
            Some(TunnelName::Gre) => TunnelKind::Gre,
            Some(TunnelName::GtpU) => TunnelKind::GtpU,
            Some(TunnelName::Ipip) => TunnelKind::IpInIp,
            None if self.tunnel_src.or(self.tunnel_dst).or(self.inner_gateway).is_some()
                || self.inner_dst_mac.is_some() =>
            {
                return Err(Failure::usage(
                    "there are addresses for a tunnel, and no tunnel",
                    "add --tunnel",
                ));
            }
            None => return Ok(None),
        };
        let mut tunnel = with(Tunnel::new(kind), self.tunnel_src, Tunnel::source);
        tunnel = with(tunnel, self.tunnel_dst, Tunnel::destination);
        tunnel = with(tunnel, self.inner_gateway, Tunnel::inner_gateway);
        Ok(Some(with(tunnel, self.inner_dst_mac, Tunnel::inner_destination_mac)))
    }

    fn frames(&self, captures: &mut Captures) -> Result<Option<Frames>> {
        let Some(path) = &self.pcap else { return Ok(None) };
        let unread = match captures.entry(path.clone()) {
            Entry::Occupied(read) => return Ok(Some(read.get().clone())),
            Entry::Vacant(unread) => unread,
        };
        if !path.is_file() {
            return Err(Failure::usage(
                format!("--pcap: {} is not a file", path.display()),
                "check its path",
            ));
        }
        let file = ports::builder(&spec::for_file("in", path)?).default_key("truncated", "pad");
        let frames = unread.insert(Frames::read(file)?);
        if let left_out @ 1.. = frames.left_out() {
            let (path, count) = (path.display(), grouped(left_out));
            output::warn(format_args!(
                "{path}: {count} records are not whole TCP or UDP packets, and are left out; replay sends a file as it is"
            ));
        }
        Ok(Some(frames.clone()))
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Load")]
pub struct LoadSettings {
    /// Bytes in a frame with its FCS: N, A-B, imix or a list, after `random` to draw them
    /// [default: 64, or the least that fits]
    #[arg(long, value_name = "SIZE", value_parser = SizeChoice::parse)]
    size: Option<SizeChoice>,
    /// Such as 10G, 1.5Mpps or 50%. 64 bytes at 10G is 14,880,952 packets a second [default: max]
    #[arg(long, value_parser = parse_rate)]
    pub rate: Option<Rate>,
    /// Start this far into the run
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub start: Option<Duration>,
    /// Send in bursts of this many packets, each at the rate
    #[arg(long, value_name = "N", value_parser = parse_count::<u64>)]
    burst: Option<u64>,
    /// From the start of one burst to that of the next
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    burst_every: Option<Duration>,
    /// Change the rate evenly, to reach this one at the end
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    pub ramp_to: Option<Rate>,
}

impl LoadSettings {
    pub fn apply(&self, mut stream: Stream) -> Result<Stream> {
        if self.burst.is_some() != self.burst_every.is_some() {
            return Err(Failure::usage(
                "bursts need a size and a period",
                "give both --burst and --burst-every",
            ));
        }
        stream = with(stream, self.size.clone(), SizeChoice::apply);
        stream = with(stream, self.rate, Stream::rate);
        stream = with(stream, self.start, Stream::start);
        stream = with(stream, self.burst.zip(self.burst_every), |it, (count, period)| {
            it.bursts(count, period)
        });
        Ok(with(stream, self.ramp_to, Stream::ramp_to))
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
