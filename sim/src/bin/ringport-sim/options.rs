//! The command line.

use lexopt::Arg::{Long, Short, Value};
use ringport_sim_protocol::config::{
    Address, Compression, Config, Expect, LockStep, Nic, Setup, Sizes, Source, Wire,
};
use ringport_sim_protocol::machine::{MTU_RANGE, PORTS};
use ringport_sim_protocol::text::{choice, mac, number};
use std::ffi::OsString;
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;

const FCS: usize = 4;
/// The headers and a number.
const SMALLEST_IPV6: usize = 14 + 40 + 8 + 8;
/// Long enough for every ring and cache to have gone round several times.
const WARM_UP: u64 = 16_384;
const SOURCE_OPTIONS: [&str; 7] =
    ["size", "count", "flows", "destinations", "feed", "rate", "expect"];

pub struct Options {
    pub config: Config,
    pub taps: Vec<String>,
    pub report: Option<PathBuf>,
    pub callgrind: Option<PathBuf>,
    pub quiet: bool,
    pub kernel: bool,
    pub command: Vec<OsString>,
    burst: Option<u64>,
    packets: u64,
    evict: usize,
    /// The names of the options that were given.
    given: Vec<String>,
}

impl Options {
    /// Gives None once it has printed the help or the version.
    pub fn parse(mut parser: lexopt::Parser) -> Result<Option<Self>, String> {
        let print = |text: &str| {
            std::io::stdout()
                .write_all(text.as_bytes())
                .map(|()| None)
                .map_err(|error| error.to_string())
        };
        let mut options = Self::defaults();
        while let Some(argument) = parser.next().map_err(|error| error.to_string())? {
            match argument {
                Short('h') | Long("help") => return print(include_str!("help.txt")),
                Short('V') | Long("version") => {
                    return print(concat!("ringport-sim ", env!("CARGO_PKG_VERSION"), "\n"));
                }
                Long("lenient") => options.config.lenient = true,
                Long("cycles") => options.given.push("cycles".to_owned()),
                Long("kernel") => options.kernel = true,
                Long("quiet") => options.quiet = true,
                Long(name) => {
                    let name = name.to_owned();
                    options
                        .set(&name, parser.value().ok())
                        .map_err(|why| format!("--{name}: {why}"))?;
                    options.given.push(name);
                }
                Short(letter) => return Err(format!("there is no option -{letter}")),
                Value(program) => {
                    options.command.push(program);
                    options.command.extend(parser.raw_args().map_err(|error| error.to_string())?);
                }
            }
        }
        options.finish().map(Some)
    }

    fn defaults() -> Self {
        let source = Source {
            ports: [true; PORTS],
            sizes: Sizes::Range(60, 60),
            count: u64::MAX,
            flows: 1024,
            destinations: Vec::new(),
            rate: None,
            expect: Expect::Same,
        };
        let config = Config {
            nic: Nic::default(),
            setup: Setup::default(),
            roce: true,
            wire: Wire::Cable,
            kernel: Vec::new(),
            lenient: false,
            seed: 1,
            mtu: 1500,
            compression: Compression::Random,
            source,
            lock_step: None,
            addresses: Vec::new(),
            faults: Vec::new(),
            launcher: std::process::id(),
        };
        Self {
            config,
            taps: Vec::new(),
            report: None,
            callgrind: None,
            quiet: false,
            kernel: false,
            command: Vec::new(),
            burst: None,
            packets: 65_536,
            evict: 0,
            given: Vec::new(),
        }
    }

    fn set(&mut self, name: &str, value: Option<OsString>) -> Result<(), String> {
        let value = value.filter(|value| value != "--").ok_or("it needs a value");
        let text = value.clone().map(|value| value.to_string_lossy().into_owned());
        let (text, config) = (text.as_deref().map_err(|why| *why), &mut self.config);
        match name {
            "nic" => config.nic = text?.parse()?,
            "setup" => config.setup = text?.parse()?,
            "roce" => config.roce = choice(text?, &[("on", true), ("off", false)])?,
            "wire" => (config.wire, self.taps) = wire(text?)?,
            "mtu" => config.mtu = number(text?, MTU_RANGE)? as usize,
            "address" => config.addresses.push(address(text?)?),
            "compression" => config.compression = text?.parse()?,
            "fault" => config.faults.push(text?.parse()?),
            "seed" => config.seed = number(text?, 0..=u64::MAX)?,
            "report" => self.report = Some(value?.into()),
            "size" => config.source.sizes = sizes(text?)?,
            "count" => config.source.count = number(text?, 0..=1 << 55)?,
            "flows" => config.source.flows = number(text?, 1..=65_536)?,
            "destinations" => config.source.destinations = destinations(text?)?,
            "feed" => {
                config.source.ports = choice(
                    text?,
                    &[
                        ("0", [true, false]),
                        ("1", [false, true]),
                        ("both", [true; 2]),
                        ("none", [false; 2]),
                    ],
                )?
            }
            "rate" => config.source.rate = Some(number(text?, 1..=1_000_000_000)?),
            "expect" => config.source.expect = expect(text?)?,
            "lock-step" => self.burst = Some(number(text?, 1..=8192)?),
            "packets" => self.packets = number(text?, 1..=1 << 40)?,
            "evict" => self.evict = number(text?, 0..=1 << 30)? as usize,
            "callgrind" => self.callgrind = Some(value?.into()),
            _ => return Err("there is no such option".to_owned()),
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Self, String> {
        let given = |names: &[&str]| self.given.iter().find(|name| names.contains(&name.as_str()));
        let config = &mut self.config;
        if self.command.is_empty() {
            return Err("give a command after `--`".to_owned());
        }
        if config.setup == Setup::Azure && given(&["nic"]).is_none() {
            config.nic = Nic::Vf;
        }
        if self.kernel && !matches!(config.setup, Setup::Plain | Setup::Subfunction) {
            return Err(
                "--kernel needs a netdev of its own for each port, so leave out --setup".to_owned()
            );
        }
        let least = match config.source.sizes {
            Sizes::Range(least, _) => least,
            Sizes::Imix => 60,
        };
        if config.source.destinations.iter().any(IpAddr::is_ipv6) && least < SMALLEST_IPV6 {
            return Err(format!(
                "frames to IPv6 destinations need a --size of {} or more",
                SMALLEST_IPV6 + FCS
            ));
        }
        // The kernel gives a device in switchdev mode no GID table.
        config.roce &= config.setup != Setup::Switchdev;
        if let Some(burst) = self.burst {
            if let Some(name) = given(&["count", "rate"])
                .or(given(&["wire"]).filter(|_| config.wire != Wire::Source))
            {
                return Err(format!(
                    "--lock-step paces a source of its own, so leave out --{name}"
                ));
            } else if given(&["feed"]).is_none() {
                config.source.ports = [true, false];
            } else if config.source.ports == [true; PORTS] {
                return Err(
                    "--lock-step feeds at most one port: give --feed 0, 1 or none".to_owned()
                );
            }
            if given(&["compression"]).is_none() {
                config.compression = Compression::Fixed(64);
            }
            let (packets, evict, cycles) = (self.packets, self.evict, given(&["cycles"]).is_some());
            if cycles && self.callgrind.is_some() {
                return Err("--cycles would time callgrind, so give one of the two".to_owned());
            }
            config.wire = Wire::Source;
            config.lock_step = Some(LockStep { burst, warm_up: WARM_UP, packets, cycles, evict });
        } else if let Some(name) = given(&["packets", "callgrind", "cycles", "evict"]) {
            return Err(format!("--{name} needs --lock-step"));
        }
        if config.source.ports == [false; PORTS] && given(&["expect"]).is_none() {
            config.source.expect = Expect::Anything;
        }
        if let Some(name) = given(&SOURCE_OPTIONS).filter(|_| config.wire != Wire::Source) {
            return Err(format!("--{name} needs --wire source"));
        }
        Ok(self)
    }
}

fn wire(text: &str) -> Result<(Wire, Vec<String>), String> {
    let Some(names) = text.strip_prefix("tap:") else {
        let wires = [("cable", Wire::Cable), ("source", Wire::Source), ("manual", Wire::Manual)];
        return Ok((choice(text, &wires).map_err(|why| why + ", tap:A,B")?, Vec::new()));
    };
    let names: Vec<String> = names.split(',').map(str::to_owned).collect();
    if names.len() > PORTS || names.iter().any(|name| !(1..libc::IFNAMSIZ).contains(&name.len())) {
        return Err(format!(
            "`{text}` is not one or two device names of 1 to 15 bytes, as in tap:left,right"
        ));
    }
    Ok((Wire::Tap(Vec::new()), names))
}

fn sizes(text: &str) -> Result<Sizes, String> {
    if text == "imix" {
        return Ok(Sizes::Imix);
    }
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let least = number(least, 64..=16_384).map_err(|why| why + ", a range or `imix`")?;
    Ok(Sizes::Range(least as usize - FCS, number(most, least..=16_384)? as usize - FCS))
}

fn destinations(path: &str) -> Result<Vec<IpAddr>, String> {
    let text =
        std::fs::read_to_string(path).map_err(|error| format!("cannot read {path}: {error}"))?;
    let address = |word: &str| {
        word.parse().map_err(|_| format!("`{word:.60}` in {path} is not an IP address"))
    };
    text.split_whitespace().map(address).collect()
}

fn expect(text: &str) -> Result<Expect, String> {
    match text.strip_prefix("mac-rewrite=") {
        Some(destination) => Ok(Expect::MacRewrite(Some(mac(destination)?))),
        None => choice(
            text,
            &[
                ("same", Expect::Same),
                ("mac-swap", Expect::MacSwap),
                ("mac-rewrite", Expect::MacRewrite(None)),
                ("routed", Expect::Routed),
                ("anything", Expect::Anything),
            ],
        ),
    }
}

fn address(text: &str) -> Result<Address, String> {
    let malformed = || format!("`{text}` is not of the form sim0=198.18.0.1/24");
    let (netdev, rest) = text.split_once('=').ok_or_else(malformed)?;
    let (ip, prefix) = rest.split_once('/').ok_or_else(malformed)?;
    let ip: IpAddr = ip.parse().map_err(|_| malformed())?;
    let prefix = number(prefix, 0..=if ip.is_ipv4() { 32 } else { 128 })? as u8;
    Ok(Address { port: choice(netdev, &[("sim0", 0), ("sim1", 1)])?, ip, prefix })
}
