//! `ringport ctl`: one request to a running forwarder.

mod capture;

use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ringport::{Filter, Rule};
use serde_json::{Value, json};

use crate::control::view::Status;
use crate::control::{Frames, PortRules, Probe, Request, Socket};
use crate::failure::{Failure, Result};
use crate::report::{Counts, JSON_VERSION};
use crate::units::{self, grouped, scaled};
use crate::{output, signals};

#[derive(clap::Args)]
pub struct Settings {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    socket: Socket,
}

#[derive(clap::Args)]
struct Ports {
    /// One port, by its name or spec [default: all]
    #[arg(long, value_name = "NAME", global = true)]
    port: Option<String>,
}

#[derive(clap::Args)]
struct Next {
    #[command(flatten)]
    ports: Ports,
    /// How many packets, up to 10,000
    #[arg(long, value_name = "N", default_value = "10", value_parser = units::parse_count::<usize>)]
    count: usize,
    /// How long to wait for them, up to 1h
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::parse_duration)]
    wait: Duration,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the counters since the start, or since they were cleared
    Counters {
        /// Print the whole status as a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Set the counters of the ports and the hits of their rules to zero
    Clear,
    /// Show each port's link
    Link,
    /// List, add or remove flow rules
    Rules {
        #[command(subcommand)]
        action: RuleAction,
        #[command(flatten)]
        ports: Ports,
    },
    /// List the sets of prefixes, or load their files again
    Sets {
        #[command(subcommand)]
        action: SetAction,
    },
    /// Show the size of a router's tables, or what it does with packets to an address
    Route {
        /// An IPv4 or IPv6 address
        address: Option<IpAddr>,
    },
    /// Load the configuration file's rules and all sets again, and say whether that worked
    Reload,
    /// Show the state of the rings
    Dump {
        #[command(flatten)]
        ports: Ports,
        /// One queue [default: all]
        #[arg(long, value_name = "N")]
        queue: Option<usize>,
    },
    /// Show the metadata and first bytes of the next packets received
    Trace(Next),
    /// Write the next packets, whole, to a pcap or pcapng file
    Capture {
        /// The file, or - for standard output. Only one in .pcapng has each frame's port and fate
        file: PathBuf,
        /// Which frames to take
        #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "received")]
        #[arg(value_enum, ignore_case = true)]
        frames: Vec<Frames>,
        /// Take only those that match, such as "udp and src net @blocked"
        #[arg(long)]
        filter: Option<Filter>,
        #[command(flatten)]
        next: Next,
    },
}

#[derive(clap::Subcommand)]
enum SetAction {
    /// Show each set's size
    List,
    /// Load every set's file again, and leave the rules as they are
    Reload,
}

#[derive(clap::Subcommand)]
enum RuleAction {
    /// Show the rules in force, in order
    List {
        /// Show what each has matched [default: on a terminal]
        #[arg(long)]
        hits: bool,
        /// Print a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Add a rule after all the others, until the next reload
    Add {
        /// Such as 'udp dst port 53 => drop'
        rule: Rule,
    },
    /// Add a rule at a position, until the next reload
    Insert {
        /// From 1 for the first; one past the end puts it last
        #[arg(value_parser = units::count_in(1..=16_384usize))]
        position: usize,
        /// Such as 'src host 198.18.0.9 => accept'
        rule: Rule,
    },
    /// Remove a rule
    Remove {
        /// As it was added, or as `rules list` shows it
        rule: Rule,
    },
}

pub fn run(Settings { action, socket }: Settings) -> Result<()> {
    let print = |request| output::print(socket.ask::<Vec<String>>(&request)?.join("\n"));
    match action {
        Action::Counters { json: true } => {
            output::print_json(&socket.ask::<Value>(&Request::Status)?)
        }
        Action::Counters { json: false } => output::print(counters(&socket.ask(&Request::Status)?)),
        Action::Link => output::print(links(&socket.ask(&Request::Status)?)),
        Action::Rules { action, ports: Ports { port } } => match action {
            RuleAction::List { hits, json } => {
                let with_hits = hits || io::stdout().is_terminal();
                list(&socket.ask(&Request::ListRules { port })?, with_hits, json)
            }
            RuleAction::Add { rule } => print(Request::AddRule { port, rule, position: None }),
            RuleAction::Insert { position, rule } => {
                print(Request::AddRule { port, rule, position: Some(position) })
            }
            RuleAction::Remove { rule } => print(Request::RemoveRule { port, rule }),
        },
        Action::Clear => print(Request::Clear),
        Action::Sets { action: SetAction::List } => {
            output::print(sets(&socket.ask(&Request::Status)?))
        }
        Action::Sets { action: SetAction::Reload } => print(Request::ReloadSets),
        Action::Route { address: Some(address) } => print(Request::LookUp(address)),
        Action::Route { address: None } => match socket.ask::<Status>(&Request::Status)?.routes {
            Some(routes) => output::print(routes),
            None => {
                Err(Failure::usage("this forwarder has no routes", "start it as `ringport route`"))
            }
        },
        Action::Reload => print(Request::Reload),
        Action::Dump { ports: Ports { port }, queue } => print(Request::Dump { port, queue }),
        Action::Trace(next) => {
            let packets: Vec<String> = socket.ask(&Request::Trace(next.probe()))?;
            packets.iter().try_for_each(output::print)?;
            next.check_complete(packets.len())
        }
        Action::Capture { file, frames, filter, next } => {
            let filter = filter.map(|filter| filter.to_string());
            let packets = capture::run(&socket, &file, Probe { frames, filter, ..next.probe() })?;
            if signals::is_stop_requested() { Ok(()) } else { next.check_complete(packets) }
        }
    }
}

impl Next {
    fn probe(&self) -> Probe {
        let (port, frames, filter) = (self.ports.port.clone(), Vec::new(), None);
        Probe { port, packets: self.count, wait: self.wait, frames, filter }
    }

    fn check_complete(&self, packets: usize) -> Result<()> {
        if packets < self.count {
            return Err(Failure::Run(format!(
                "got only {packets} of {} packets; raise --wait, or lower --count",
                self.count
            )));
        }
        Ok(())
    }
}

fn list(ports: &Vec<PortRules>, with_hits: bool, json: bool) -> Result<()> {
    if json {
        return output::print_json(&json!({ "version": JSON_VERSION, "ports": ports }));
    }
    ports.iter().try_for_each(|PortRules { name, hits, .. }| {
        let lines = Vec::from_iter(hits.iter().map(|rule| match with_hits {
            true => format!("{}  ({})", rule.rule, rule.hits()),
            false => rule.rule.clone(),
        }));
        match lines.is_empty() {
            true => output::print(format_args!("{name}: no rules")),
            false => output::print(format_args!("{name}:\n  {}", lines.join("\n  "))),
        }
    })
}

fn sets(status: &Status) -> String {
    let lines = Vec::from_iter(status.sets.iter().map(ToString::to_string));
    if lines.is_empty() { "no sets".into() } else { lines.join("\n") }
}

fn counters(status: &Status) -> String {
    let (mut rows, mut notes) = (vec![Counts::heads("port")], String::new());
    for port in &status.ports {
        rows.push(port.counts.row(port.name.clone()));
        let queues = port.queues.iter().enumerate().filter(|_| port.queues.len() > 1);
        rows.extend(queues.map(|(index, queue)| queue.row(format!("  queue {index}"))));
        for (reason, &packets) in &port.counts.drops {
            notes += &format!("{}: dropped {reason} {}\n", port.name, grouped(packets));
        }
        for (cause, &packets) in &port.kernel {
            notes += &format!("{}: left to the kernel: {cause} {}\n", port.name, grouped(packets));
        }
    }
    let (free, buffers) = (grouped(status.pool.free), grouped(status.pool.buffers));
    format!("{}\n{notes}pool: {free} of {buffers} buffers free", output::table(&rows, 1))
}

fn links(status: &Status) -> String {
    let mut rows = vec![["port", "spec", "link", "speed", "changes"].map(String::from).to_vec()];
    rows.extend(status.ports.iter().map(|port| {
        let speed =
            port.link.state.bits_per_second.map_or("-".into(), |it| scaled(it as f64, "bit/s"));
        let changes = grouped(port.link.changes);
        vec![port.name.clone(), port.spec.clone(), port.state().into(), speed, changes]
    }));
    output::table(&rows, 3)
}
