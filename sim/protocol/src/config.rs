//! The settings of a run, which the launcher hands to the model.

use crate::fault::Fault;
use crate::machine::PORTS;
use crate::text;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::{fmt, str::FromStr};

/// The environment variable that names the run's folder.
pub const FOLDER_VARIABLE: &str = "RINGPORT_SIM_FOLDER";
/// The file in the run's folder that holds the [`Config`].
pub const CONFIG_FILE: &str = "config.json";
/// The folder in the run's folder where each process leaves its report.
pub const REPORTS_FOLDER: &str = "reports";

/// A card that the model can be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Nic {
    /// ConnectX-4: needs the L2 header inline; no enhanced multi-packet send or striding receive.
    Cx4,
    /// ConnectX-5.
    #[default]
    Cx5,
    /// ConnectX-6 Dx: a 1 GHz clock, and as few as 8 strides in a receive descriptor.
    Cx6,
    /// An untrusted ConnectX-5 virtual function: hears only the addresses on its netdev's lists.
    Vf,
}

impl Nic {
    /// The PCI device id.
    pub fn pci_id(self) -> u16 {
        match self {
            Self::Cx4 => 0x1013,
            Self::Cx5 => 0x1017,
            Self::Cx6 => 0x101d,
            Self::Vf => 0x1018,
        }
    }
}

impl FromStr for Nic {
    type Err = String;
    fn from_str(name: &str) -> Result<Self, String> {
        text::choice(
            name,
            &[("cx4", Self::Cx4), ("cx5", Self::Cx5), ("cx6", Self::Cx6), ("vf", Self::Vf)],
        )
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How the kernel presents the card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Setup {
    /// Two PCI functions, each with its netdev.
    #[default]
    Plain,
    /// Each device is an auxiliary device beneath its PCI function.
    Subfunction,
    /// The devices have no GID table, and `mlx5_0` has a representor as its port 2.
    Switchdev,
    /// The netdev of `mlx5_1` is in another namespace, where it too is called `sim0`.
    Container,
    /// Both netdevs are in an 802.3ad bond, and the only device is `mlx5_bond_0`.
    Bond,
    /// Each netdev is enslaved to a netvsc interface.
    Azure,
}

impl FromStr for Setup {
    type Err = String;
    fn from_str(name: &str) -> Result<Self, String> {
        let setups = [
            ("plain", Self::Plain),
            ("subfunction", Self::Subfunction),
            ("switchdev", Self::Switchdev),
            ("container", Self::Container),
            ("bond", Self::Bond),
            ("azure", Self::Azure),
        ];
        text::choice(name, &setups)
    }
}

/// How the card compresses completions on a queue that allows it.
///
/// A session holds completions of one step that differ only in length and hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compression {
    /// Never.
    Off,
    /// Sessions of this length where that many wait, cut at the ring's end.
    Fixed(u16),
    /// Sessions of seeded random lengths up to 64, mixed with plain entries, cut at the ring's end.
    Random,
    /// Like `Fixed`, but a session may run past the ring's end.
    FixedWrapping(u16),
    /// Like `Random`, but a session may run past the ring's end.
    RandomWrapping,
}

impl FromStr for Compression {
    type Err = String;
    fn from_str(name: &str) -> Result<Self, String> {
        let length = |digits: &str| {
            let length = text::number(digits, 1..=32768);
            length.map(|length| length as u16).map_err(|why| format!("{why}, `off` or `random`"))
        };
        match (name, name.strip_suffix(",wrap")) {
            ("off", _) => Ok(Self::Off),
            ("random", _) => Ok(Self::Random),
            (_, Some("random")) => Ok(Self::RandomWrapping),
            (_, Some(digits)) => length(digits).map(Self::FixedWrapping),
            (digits, None) => length(digits).map(Self::Fixed),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => write!(out, "off"),
            Self::Fixed(length) => write!(out, "{length}"),
            Self::Random => write!(out, "random"),
            Self::FixedWrapping(length) => write!(out, "{length},wrap"),
            Self::RandomWrapping => write!(out, "random,wrap"),
        }
    }
}

/// What the ports are plugged into.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wire {
    /// Each other.
    Cable,
    /// A source of frames and a sink that checks them.
    Source,
    /// TAP devices, by inherited descriptor.
    Tap(Vec<i32>),
    /// The test harness.
    Manual,
}

/// The sizes of the source's frames, not counting the FCS.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Sizes {
    /// Every size from the first to the second, in turn.
    Range(usize, usize),
    /// 60, 590 and 1514 bytes in the ratio 7:4:1.
    Imix,
}

/// What a forwarder should have done to a frame's MAC addresses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Expect {
    /// Nothing.
    Same,
    /// Exchanged them.
    MacSwap,
    /// Made the source the sending port's, and the destination this one, if given.
    MacRewrite(Option<[u8; 6]>),
    /// Made the source the sending port's, and taken one from the TTL.
    Routed,
    /// The sink counts frames and checks nothing.
    Anything,
}

/// The source and the sink.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// The ports that are fed.
    pub ports: [bool; PORTS],
    /// The frames' sizes.
    pub sizes: Sizes,
    /// Frames for each fed port.
    pub count: u64,
    /// How many UDP flows the frames cycle through.
    pub flows: u64,
    /// The flows' destinations in turn, all of one IP version. With none, all go to 198.19.0.1.
    pub destinations: Vec<IpAddr>,
    /// Frames a second for each port. Without it the source waits for buffers and loses nothing.
    pub rate: Option<u64>,
    /// What the sink expects.
    pub expect: Expect,
}

/// Lock-step mode.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LockStep {
    /// Frames that arrive together.
    pub burst: u64,
    /// Frames before the window.
    pub warm_up: u64,
    /// Frames in the window.
    pub packets: u64,
    /// Whether the program is timed between doorbells.
    pub cycles: bool,
    /// Bytes that are read after each burst, to push the program's data out of a cache.
    pub evict: usize,
}

/// An address that `getifaddrs` shows on a port's netdev.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Address {
    /// The port.
    pub port: usize,
    /// The address.
    pub ip: IpAddr,
    /// The prefix length.
    pub prefix: u8,
}

/// All the settings of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The card.
    pub nic: Nic,
    /// How the kernel presents it.
    pub setup: Setup,
    /// Whether RoCE is on, so that the card has a GID table and takes UDP port 4791.
    pub roce: bool,
    /// The wire.
    pub wire: Wire,
    /// The TAP devices through which the kernel has the ports, by inherited descriptor, if it has them.
    pub kernel: Vec<i32>,
    /// Whether to let pass what real cards are known to let pass.
    pub lenient: bool,
    /// The seed of every random choice.
    pub seed: u64,
    /// The netdevs' MTU at the start.
    pub mtu: usize,
    /// How completions are compressed.
    pub compression: Compression,
    /// The source and the sink.
    pub source: Source,
    /// Lock-step mode, if it is on.
    pub lock_step: Option<LockStep>,
    /// The netdevs' addresses.
    pub addresses: Vec<Address>,
    /// The faults to inject.
    pub faults: Vec<Fault>,
    /// The launcher's process id.
    pub launcher: u32,
}
