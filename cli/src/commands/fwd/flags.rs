//! The flags that only one of `fwd` and `route` has.

use ringport::MacAddr;
use ringport_engine::{Bypass, Routing};

use super::settings::{MacMode, Settings};
use crate::spelling::suggest;
use crate::traffic::settings::with;
use crate::units::count_in;

#[derive(clap::Args)]
pub struct Fwd {
    /// What to do with MAC addresses
    #[arg(long, value_name = "MODE", value_enum, default_value_t, ignore_case = true)]
    #[arg(conflicts_with = "config")]
    mac: MacMode,
    /// Destinations for --mac rewrite: one for each port in order, or one for all
    #[arg(long, value_name = "MAC", value_delimiter = ',', conflicts_with = "config")]
    next_hop: Vec<MacAddr>,
    /// While a port's link is down, take its peer's down too
    #[arg(long, conflicts_with = "config")]
    propagate_link_loss: bool,
    #[command(flatten)]
    shared: Settings,
}

impl From<Fwd> for Settings {
    fn from(Fwd { mac, next_hop, propagate_link_loss, shared }: Fwd) -> Self {
        Self { mac, next_hop, propagate_link_loss, ..shared }
    }
}

#[derive(clap::Args)]
pub struct Route {
    #[command(flatten)]
    route: RouteSettings,
    #[command(flatten)]
    shared: Settings,
}

impl From<Route> for Settings {
    fn from(Route { route, shared }: Route) -> Self {
        Self { route: Some(route), ..shared }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct RouteSettings {
    /// The most packets a second that each port passes the kernel for the host itself, and again for
    /// other interfaces [default: 200kpps]
    #[arg(long, value_name = "RATE", value_parser = parse_packet_rate, conflicts_with = "config")]
    pub host_rate: Option<u64>,
    /// The same for each kind of exception, such as an expired TTL [default: 10kpps]
    #[arg(long, value_name = "RATE", value_parser = parse_packet_rate, conflicts_with = "config")]
    pub exception_rate: Option<u64>,
    /// Route although that bypasses netfilter, policy-routing, vrf, forwarding, ipsec or all of them
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_bypass)]
    #[arg(conflicts_with = "config")]
    pub bypass: Vec<&'static [Bypass]>,
}

impl RouteSettings {
    pub fn routing(&self) -> Routing {
        let routing = with(Routing::default(), self.host_rate, Routing::host_rate);
        let routing = with(routing, self.exception_rate, Routing::exception_rate);
        self.bypass.concat().into_iter().fold(routing, Routing::bypass)
    }
}

pub fn parse_packet_rate(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    count_in(1..=1_000_000_000)(text.strip_suffix("pps").unwrap_or(&text))
        .map_err(|_| "write packets a second, like 5000 or 50kpps".into())
}

pub fn parse_bypass(text: &str) -> Result<&'static [Bypass], String> {
    let choices =
        Bypass::ALL.chunks(1).map(|one| (one[0].name(), one)).chain([("all", Bypass::ALL)]);
    let found = choices.clone().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found
        .map(|(_, kinds)| kinds)
        .ok_or_else(|| suggest(text, &Vec::from_iter(choices.map(|it| it.0))))
}
