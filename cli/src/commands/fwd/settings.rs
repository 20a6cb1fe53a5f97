//! What `fwd` or `route` is asked to do, whoever asks.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use ringport::{Class, MacAddr, PortBuilder, PortOutline, Receive, Rule, Spec};
use ringport_engine::internal::{
    DEFAULT_BURST, DEFAULT_WAKE_DELAY, Pairs, Reader, find_port, ports_named,
};
pub use ringport_engine::internal::{LARGEST_BURST, LONGEST_WAKE_DELAY, MOST_PORTS};
use ringport_engine::{Engine, EngineBuilder, MacEdit, PrefixSet, Routing};

use super::flags::RouteSettings;
use super::sets::SetFile;
use crate::cores::CoreList;
use crate::failure::{Failure, Result};
use crate::files::{self, Use};
use crate::ports::{self, PoolSettings};
use crate::session::RunSettings;
use crate::spelling::suggest;
use crate::traffic::settings::with;
use crate::{report, units};

const LONGEST_TRACE: usize = 65_536;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum MacMode {
    /// Leave frames as they are
    #[default]
    Keep,
    /// Exchange source and destination
    Swap,
    /// Send from the outgoing port's address to its --next-hop
    Rewrite,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum IdleMode {
    /// Keep polling: the least latency, and a whole core
    #[default]
    Poll,
    /// Poll while packets come often, and sleep while they are rare
    Adaptive,
    /// Sleep whenever the queues are empty
    Sleep,
}

/// What a file says of a port beside its spec.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortEntry {
    pub name: String,
    pub queues: Option<usize>,
    pub classes: Vec<Class>,
    /// The same classes, as a spec would have them.
    pub class_texts: Vec<String>,
    pub rules: Vec<Rule>,
}

/// A port alone means loopback.
pub fn parse_address(text: &str) -> std::result::Result<SocketAddr, String> {
    let text = text.trim();
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()).map_err(|_| {
        "give a port on loopback, such as 9464, or an address, such as 0.0.0.0:9464".into()
    })
}

/// The arguments whose place a configuration file takes.
const IN_THE_FILE: [&str; 11] = [
    "ports",
    "cores",
    "queues",
    "burst",
    "rules",
    "idle",
    "wake_delay",
    "reconnect_timeout",
    "buffers",
    "buffer_size",
    "huge_pages",
];

/// `Default` gives what an empty command line would.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Settings {
    /// The ports, which rules call port0, port1 and so on
    #[arg(value_name = "PORT", required_unless_present = "config")]
    pub ports: Vec<String>,
    /// Take the ports and settings from a TOML file; SIGHUP reloads its rules and sets
    #[arg(long, value_name = "FILE", conflicts_with_all = IN_THE_FILE)]
    pub config: Option<PathBuf>,
    /// Check the settings and stop, without opening anything
    #[arg(long, conflicts_with = "json")]
    pub check: bool,
    /// Listen on this Unix socket for ctl and top
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz at IP:PORT, or at a PORT of loopback
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    pub metrics: Option<SocketAddr>,
    /// From a file, one for each port.
    #[arg(skip)]
    pub entries: Vec<PortEntry>,
    /// What each port's spec, flags and entry come to. `config::resolve` fills it in.
    #[arg(skip)]
    pub outlines: Vec<PortOutline>,
    /// From a file: how many of the allowed cores to take, at most.
    #[arg(skip)]
    pub workers: Option<usize>,
    /// Cores for the workers, such as 2 or 2-5,8 [default: one, near the card]
    #[arg(long, value_name = "LIST")]
    pub cores: Option<CoreList>,
    /// Queues each way, on ports with no `queues` key
    #[arg(long, value_name = "N", value_parser = units::count_in(units::QUEUES))]
    pub queues: Option<usize>,
    /// The most packets to take from a queue at once, up to 4096 [default: 256]
    #[arg(long, value_name = "N", value_parser = units::parse_count::<usize>)]
    pub burst: Option<usize>,
    #[arg(skip)]
    pub mac: MacMode,
    #[arg(skip)]
    pub next_hop: Vec<MacAddr>,
    #[arg(skip)]
    pub propagate_link_loss: bool,
    /// From a file: how many pairs the first ports form.
    #[arg(skip)]
    pub pairs: Option<usize>,
    #[arg(skip)]
    pub route: Option<RouteSettings>,
    /// A flow rule for every port, such as 'udp dst port 53 => drop'; may be repeated, and the
    /// first match decides
    #[arg(long = "rule", value_name = "RULE")]
    pub rules: Vec<Rule>,
    /// A file of prefixes, for rules to test as net @NAME; may be repeated, and SIGHUP reloads it
    #[arg(long = "set", value_name = "NAME=FILE")]
    pub set_files: Vec<SetFile>,
    /// What those hold. `config::resolve` fills it in.
    #[arg(skip)]
    pub sets: Vec<(String, PrefixSet)>,
    /// What a worker does when it has no packets
    #[arg(long, value_name = "MODE", value_enum, default_value_t, ignore_case = true)]
    pub idle: IdleMode,
    /// How long a card may gather packets before it wakes a worker, up to 4ms [default: 20us]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    pub wake_delay: Option<Duration>,
    /// How long to wait for a removed device; 0 fails at once [default: for ever]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    pub reconnect_timeout: Option<Duration>,
    /// Print the first N packets of each receive queue
    #[arg(long, value_name = "N", value_parser = units::count_in(1..=LONGEST_TRACE))]
    pub trace: Option<usize>,
    /// Print the state of each queue's rings when it stops
    #[arg(long)]
    pub dump_rings: bool,
    #[command(flatten)]
    pub run: RunSettings,
    #[command(flatten)]
    pub pool: PoolSettings,
}

impl Settings {
    pub fn burst(&self) -> usize {
        self.burst.unwrap_or(DEFAULT_BURST)
    }

    pub fn wake_delay(&self) -> Duration {
        self.wake_delay.unwrap_or(DEFAULT_WAKE_DELAY)
    }

    fn pairs(&self) -> Pairs {
        Pairs::new(self.ports.len(), self.pairs.or(self.route.as_ref().map(|_| 0)))
    }

    /// The port that `port` forwards to, and receives from.
    pub fn peer(&self, port: usize) -> Option<usize> {
        self.pairs().peer(port)
    }

    /// The first port of a forwarder that has no peer, and that no rule uses.
    pub fn idle_port(&self) -> Option<usize> {
        let is_used = |port| self.pairs().is_used_by_rules(port, &self.outlines, &self.names());
        (0..self.ports.len())
            .find(|&port| self.route.is_none() && self.peer(port).is_none() && !is_used(port))
    }

    /// Whether SIGHUP has anything to reload.
    pub fn has_files(&self) -> bool {
        self.config.is_some() || !self.set_files.is_empty()
    }

    /// The destination of rewritten frames that leave by `port`.
    pub fn next_hop(&self, port: usize) -> Option<MacAddr> {
        self.next_hop.get(port).or(self.next_hop.first()).copied()
    }

    /// What `ctl`, `top` and the metrics call a port.
    pub fn name(&self, port: usize) -> String {
        self.entries.get(port).map_or_else(|| ports::default_name(port), |entry| entry.name.clone())
    }

    pub fn names(&self) -> Vec<String> {
        (0..self.ports.len().max(self.entries.len())).map(|port| self.name(port)).collect()
    }

    /// Refuses a rule that names a port or a set which is not there.
    pub fn check_names(&self, rule: &Rule) -> std::result::Result<(), String> {
        let is_known = |name: &&str| self.set_files.iter().any(|set| set.has_name(name));
        if let Some(name) = rule.filter().sets().into_iter().find(|name| !is_known(name)) {
            return Err(format!(
                "no set is named `{name}`; give it with --set {name}=FILE, or under [sets]"
            ));
        }
        ports_named(rule).iter().try_for_each(|name| {
            let names = self.names();
            let names = Vec::from_iter(names.iter().map(String::as_str));
            let unknown = || format!("no port is named `{name}`; {}", suggest(name, &names));
            find_port(names.iter().copied(), name).map(drop).ok_or_else(unknown)
        })
    }

    /// Whether a rule for every port is for this one. It is not for those that it sends to, whose
    /// frames would come straight back.
    pub fn shares(&self, port: usize, rule: &Rule) -> bool {
        let is_this =
            |name: &String| find_port(self.names().iter().map(String::as_str), name) == Some(port);
        self.ports.len().max(self.entries.len()) == 1 || !ports_named(rule).iter().any(is_this)
    }

    /// A port's spec as it may be shown.
    pub fn spec(&self, port: usize) -> String {
        Spec::redact(&self.ports[port])
    }

    /// A port's own rules, then those for every port.
    pub fn rules_of(&self, port: usize) -> Vec<Rule> {
        let own = self.entries.get(port).into_iter().flat_map(|entry| &entry.rules);
        own.chain(self.rules.iter().filter(|rule| self.shares(port, rule))).cloned().collect()
    }

    /// A port as it was asked for, apart from the rules that stand beside its spec.
    pub fn builder(&self, port: usize) -> PortBuilder {
        let entry = self.entries.get(port);
        let builder = match self.route {
            Some(_) => ports::builder(&self.ports[port]).read_by(Reader::Router),
            None => {
                ports::builder(&self.ports[port]).read_by(Reader::Forwarder).receive(Receive::All)
            }
        };
        let builder = ports::keep_records(builder, &self.ports);
        let classes = entry.into_iter().flat_map(|entry| entry.classes.iter().cloned());
        let builder = classes.fold(builder, PortBuilder::class);
        match entry.and_then(|entry| entry.queues).or(self.queues) {
            Some(queues) => builder.queues(queues, queues),
            None => builder,
        }
    }

    pub fn builders(&self) -> Vec<PortBuilder> {
        let builder = |port| self.builder(port).rules(self.rules_of(port));
        (0..self.ports.len()).map(builder).collect()
    }

    pub fn engine(&self) -> EngineBuilder {
        let pool = self.pool.sizing();
        let engine = Engine::builder(self.builders())
            .names(self.names())
            .propagate_link_loss(self.propagate_link_loss)
            .workers(self.workers.unwrap_or(1))
            .burst(self.burst())
            .mac_edit(match self.mac {
                MacMode::Keep => MacEdit::Keep,
                MacMode::Swap => MacEdit::Swap,
                MacMode::Rewrite => MacEdit::Rewrite(self.next_hop.clone()),
            })
            .idle(match self.idle {
                IdleMode::Poll => ringport_engine::IdleMode::Poll,
                IdleMode::Adaptive => ringport_engine::IdleMode::Adaptive,
                IdleMode::Sleep => ringport_engine::IdleMode::Sleep,
            })
            .wake_delay(self.wake_delay())
            .count(self.run.count)
            .reconnect_timeout(self.reconnect_timeout)
            .buffers(pool.buffers)
            .buffer_size(pool.buffer_size)
            .huge_pages(pool.huge_pages)
            .trace(self.trace)
            .dump_rings(self.dump_rings)
            .on_event(report::log);
        let engine = with(engine, self.pairs, EngineBuilder::pairs);
        let engine =
            with(engine, self.route.as_ref().map(RouteSettings::routing), EngineBuilder::route);
        let engine =
            self.sets.iter().fold(engine, |engine, (name, set)| engine.set(name, set.clone()));
        self.cores.iter().fold(engine, |engine, cores| engine.cores(cores.0.clone()))
    }

    /// Whether a port has a receive queue.
    pub fn receives(&self, port: usize) -> bool {
        self.outlines[port].rx_queues != Some(0) || !self.outlines[port].classes.is_empty()
    }

    /// The file's keys that are for the whole run and take effect only at its start, with their
    /// values. `None` leaves the choice to the program.
    pub fn at_start(&self) -> [(&'static str, Option<String>); 17] {
        fn word(value: impl ValueEnum) -> Option<String> {
            Some(value.to_possible_value()?.get_name().into())
        }
        let time = |time: Duration| format!("{time:?}");
        let workers = |count| if count == usize::MAX { "all".into() } else { format!("{count}") };
        let (route, rate) = (self.route.as_ref(), |rate: u64| format!("{rate}pps"));
        let bypass =
            route.map(|it| Vec::from_iter(it.bypass.concat().iter().map(|it| it.name())).join(","));
        [
            ("cores", self.cores.as_ref().map(ToString::to_string)),
            ("workers", self.workers.map(workers)),
            ("burst", Some(self.burst().to_string())),
            ("mac", word(self.mac).filter(|_| route.is_none())),
            ("propagate-link-loss", self.propagate_link_loss.then(|| "true".into())),
            ("idle", word(self.idle)),
            ("wake-delay", Some(time(self.wake_delay()))),
            ("reconnect-timeout", self.reconnect_timeout.map(time)),
            ("interval", self.run.interval.map(time)),
            ("control", self.control.as_ref().map(|path| path.display().to_string())),
            ("metrics", self.metrics.map(|address| address.to_string())),
            (
                "route.host-rate",
                route.map(|it| rate(it.host_rate.unwrap_or(Routing::DEFAULT_HOST_RATE))),
            ),
            (
                "route.exception-rate",
                route.map(|it| rate(it.exception_rate.unwrap_or(Routing::DEFAULT_EXCEPTION_RATE))),
            ),
            ("route.bypass", bypass.filter(|names| !names.is_empty())),
            ("pool.buffers", self.pool.buffers.map(|count| count.to_string())),
            ("pool.buffer-size", Some(self.pool.buffer_size().to_string())),
            ("pool.huge-pages", word(self.pool.huge_pages)),
        ]
    }

    /// Refuses whatever is wrong apart from the ports' own settings.
    pub fn check(&self) -> Result<()> {
        let refuse = |cause: String, remedy: &str| Err(Failure::usage(cause, remedy));
        let (ports, hops) = (self.ports.len(), self.next_hop.len());
        self.pairs().check_count()?;
        if !(1..=LARGEST_BURST).contains(&self.burst()) {
            let remedy = format!("choose from 1 to {LARGEST_BURST}");
            return refuse(format!("--burst cannot be {}", self.burst()), &remedy);
        }
        if self.mac == MacMode::Rewrite && hops != 1 && hops != ports {
            let cause = format!("--mac rewrite has {hops} next hops for {ports} ports");
            return refuse(cause, "give --next-hop MAC once for each port, or once for all");
        }
        if self.mac != MacMode::Rewrite && hops > 0 {
            return refuse("--next-hop would have no effect".into(), "add --mac rewrite");
        }
        if self.wake_delay() > LONGEST_WAKE_DELAY {
            let cause = format!("--wake-delay cannot be {:?}", self.wake_delay());
            return refuse(cause, &format!("choose up to {LONGEST_WAKE_DELAY:?}"));
        }
        self.pool.check(0)?;
        let config = self.config.iter().map(|path| Use::input("the configuration file", path));
        let sets = self
            .set_files
            .iter()
            .map(|set| Use::input(format!("the set `{}`", set.name), &set.path));
        let uses = config.chain(sets).chain(self.ports.iter().flat_map(|spec| Use::of_port(spec)));
        files::check_distinct(&Vec::from_iter(uses), self.run.json)
    }

    /// Refuses packets that would have no send queue, and a run with no packets at all.
    pub fn check_pairs(&self) -> Result<()> {
        Ok(self.pairs().check(&self.outlines, &self.names(), |port| self.spec(port))?)
    }
}
