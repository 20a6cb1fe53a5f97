//! What a kind of port declares of itself, for programs to ask in place of its name.

use crate::Features;

/// What all ports of one kind have in common, from [`Backend::kind`](crate::backend::Backend::kind).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PortKind {
    /// The word before the colon of a spec, in small letters.
    pub name: &'static str,
    /// What its frames travel over.
    pub medium: Medium,
    /// The most that such a port offers. A device may offer less.
    pub features: Features,
    /// Whether `rx-ring` and `tx-ring` have an effect.
    pub has_rings: bool,
    /// Whether it chooses among the frames that reach it, as the receive mode says. If not, the
    /// driver refuses `receive=own`, and discards what arrives under `receive=none`.
    pub selects: bool,
    /// Whether it takes [`Receive::Copy`](crate::Receive::Copy).
    pub can_copy: bool,
    /// Whether the kernel goes without the frames that the port takes.
    pub diverts: bool,
    /// The capabilities that opening one takes, as `setcap` names them. With `cap_ipc_lock` it
    /// locks the pool in memory, and with `cap_bpf` it receives through an XDP program.
    pub capabilities: &'static [&'static str],
    /// Its own keys, for a manual.
    pub keys: &'static [KeyHelp],
}

impl PortKind {
    /// A kind with no features, rings or keys, which needs no privilege and takes every frame.
    pub const fn new(name: &'static str, medium: Medium) -> Self {
        Self {
            name,
            medium,
            features: Features::empty(),
            has_rings: false,
            selects: false,
            can_copy: true,
            diverts: true,
            capabilities: &[],
            keys: &[],
        }
    }
}

/// A synthetic kind with no name.
impl Default for PortKind {
    fn default() -> Self {
        Self::new("", Medium::Synthetic)
    }
}

/// What a port's frames travel over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Medium {
    /// A card's own queues, past the kernel. It has an address even where no interface shows it.
    Card,
    /// One of the kernel's interfaces.
    Interface,
    /// A connection to another process. The link is up while that lasts, and loses no frame.
    Peer,
    /// The files named by the keys `in` and `out`, where `-` is standard input or output.
    File,
    /// Nothing: it makes up what it receives, without end, and discards what it sends.
    Synthetic,
}

impl Medium {
    /// Whether it leads to a network: a [`Card`](Self::Card) or an [`Interface`](Self::Interface).
    pub fn is_network(self) -> bool {
        matches!(self, Self::Card | Self::Interface)
    }
}

/// What a manual says of one key.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KeyHelp {
    /// The key, such as `rx-ring`.
    pub name: &'static str,
    /// What it may be given.
    pub values: &'static str,
    /// What holds without it.
    pub default: &'static str,
    /// What it does.
    pub meaning: &'static str,
}

impl KeyHelp {
    /// From its fields, in order.
    pub const fn new(
        name: &'static str,
        values: &'static str,
        default: &'static str,
        meaning: &'static str,
    ) -> Self {
        Self { name, values, default, meaning }
    }
}
