//! The forwarding table, as workers read it. Every change to it is one store, so none makes them wait.
//!
//! A trie leads an address to a slot, whose word says what to do. All routes that go the same way share
//! a slot, so a neighbour's new address or a link's loss takes effect for all of them at once.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use ringport::MacAddr;

use super::punt::Cause;
use super::trie::{Trie, View};
use super::zeroed::Zeroed;
use crate::datapath::reason::Reason;
use crate::error::Result;

pub const SLOTS: usize = 1 << 20;
pub const GROUPS: usize = 1 << 14;
/// A group's paths share out this many buckets.
pub const BUCKETS: usize = 256;
/// The slots of the two default routes come first, and then this one, which leaves all to the kernel.
pub const OVERFLOW_SLOT: u32 = 2;

/// 0 for IPv4 and 1 for IPv6. A trie's leaves are slots less this, so that leaf 0 is the default route.
pub fn family(address: IpAddr) -> usize {
    address.is_ipv6().into()
}

/// What a slot says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// With `is_unused`, no packet has gone this way since the neighbour was last kept fresh.
    Forward {
        port: u8,
        mac: MacAddr,
        is_unused: bool,
    },
    /// A flow's hash picks a bucket, which names another slot. An MTU of 0 is the port's.
    Group {
        group: u32,
        mtu: u16,
    },
    /// The destination is a neighbour itself.
    Connected {
        port: u8,
    },
    Unresolved {
        port: u8,
    },
    Own,
    OtherPath,
    NoRoute,
    Blackhole,
    Martian,
}

impl Action {
    /// The next hop's address, then its port, then a kind that is 0 for plain forwarding. So the top 16
    /// bits are the port then, and too large for one otherwise.
    #[inline(always)]
    pub fn to_word(self) -> u64 {
        let word =
            |kind: u8, port: u8, rest: u64| u64::from(kind) << 56 | u64::from(port) << 48 | rest;
        match self {
            Self::Forward { port, mac: MacAddr([a, b, c, d, e, f]), is_unused } => {
                u64::from_le_bytes([a, b, c, d, e, f, port, is_unused.into()])
            }
            Self::Group { group, mtu } => word(2, 0, u64::from(mtu) << 32 | u64::from(group)),
            Self::Connected { port } => word(3, port, 0),
            Self::Unresolved { port } => word(4, port, 0),
            Self::Own => word(5, 0, 0),
            Self::OtherPath => word(6, 0, 0),
            Self::NoRoute => word(7, 0, 0),
            Self::Blackhole => word(8, 0, 0),
            Self::Martian => word(9, 0, 0),
        }
    }

    #[inline(always)]
    pub fn of_word(word: u64) -> Self {
        let [mac @ .., port, kind] = word.to_le_bytes();
        match kind {
            0 | 1 => Self::Forward { port, mac: MacAddr(mac), is_unused: kind == 1 },
            2 => Self::Group { group: word as u32, mtu: (word >> 32) as u16 },
            3 => Self::Connected { port },
            4 => Self::Unresolved { port },
            5 => Self::Own,
            6 => Self::OtherPath,
            7 => Self::NoRoute,
            8 => Self::Blackhole,
            _ => Self::Martian,
        }
    }
}

/// What becomes of a packet that the router does not forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Punt(Cause),
    Drop(Reason),
}

/// What a port's settings in the kernel come to.
#[derive(Default)]
pub struct PortWords {
    pub mac: AtomicU64,
    pub mtu: AtomicU32,
    /// By family: one of the four below.
    pub ingress: [AtomicU8; 2],
}

pub const NOT_FORWARDING: u8 = 0;
pub const FORWARDING: u8 = 1;
pub const LOOSE_REVERSE_PATH: u8 = 2;
pub const STRICT_REVERSE_PATH: u8 = 3;

pub struct Fib {
    /// By family.
    pub routes: [Trie; 2],
    pub neighbours: [Trie; 2],
    /// One more than there are, so that no leaf can lead outside.
    pub slots: Zeroed<[AtomicU64; SLOTS + 1]>,
    /// For each slot, a bit for each port that it may send by.
    pub ports_of_slots: Zeroed<[AtomicU64; SLOTS + 1]>,
    pub groups: Zeroed<[[AtomicU32; BUCKETS]; GROUPS]>,
    pub ports: Vec<PortWords>,
    /// The writer raises the first after each change. The control thread raises the second to a value
    /// of that which it read before every worker was last seen between two bursts.
    pub generation: AtomicU64,
    pub quiesced: AtomicU64,
}

/// The slot that an address of 4 or 16 bytes leads to.
#[inline(always)]
pub fn slot_in<const N: usize>(trie: View<'_>, address: &[u8; N]) -> usize {
    trie.find::<N, SLOTS>(address) + usize::from(N == 16)
}

impl Fib {
    pub fn new(ports: usize) -> Result<Self> {
        Ok(Self {
            routes: [Trie::new()?, Trie::new()?],
            neighbours: [Trie::new()?, Trie::new()?],
            slots: Zeroed::new()?,
            ports_of_slots: Zeroed::new()?,
            groups: Zeroed::new()?,
            ports: (0..ports).map(|_| PortWords::default()).collect(),
            generation: AtomicU64::new(0),
            quiesced: AtomicU64::new(0),
        })
    }

    /// What becomes of a family's packets that come by `port`.
    pub fn ingress(&self, port: usize, family: usize) -> u8 {
        self.ports.get(port).map_or(NOT_FORWARDING, |port| port.ingress[family].load(Relaxed))
    }

    #[inline(always)]
    fn word(&self, slot: usize) -> u64 {
        self.slots[slot.min(SLOTS)].load(Acquire)
    }

    /// Follows a slot through any group and any link to the slot that decides, and gives that with its
    /// word and the route's MTU. `bucket` is called only for a group.
    #[inline(always)]
    pub fn follow<const N: usize>(
        &self,
        slot: usize,
        destination: &[u8; N],
        bucket: impl FnOnce() -> u8,
    ) -> (usize, u64, u16) {
        self.follow_word((slot, self.word(slot)), destination, bucket)
    }

    /// The same, for a slot whose word has been read.
    #[inline(always)]
    pub fn follow_word<const N: usize>(
        &self,
        (mut slot, mut word): (usize, u64),
        destination: &[u8; N],
        bucket: impl FnOnce() -> u8,
    ) -> (usize, u64, u16) {
        let mut route_mtu = 0;
        if let Action::Group { group, mtu } = Action::of_word(word) {
            slot =
                self.groups[group as usize % GROUPS][usize::from(bucket())].load(Acquire) as usize;
            (word, route_mtu) = (self.word(slot), mtu);
        }
        if let Action::Connected { port } = Action::of_word(word) {
            slot = slot_in(self.neighbours[usize::from(N == 16)].view(), destination);
            word = self.word(slot);
            if !matches!(Action::of_word(word), Action::Forward { port: found, .. } if slot > 1 && found == port)
            {
                word = Action::Unresolved { port }.to_word();
            }
        }
        (slot, word, route_mtu)
    }

    /// What the reverse-path filter makes of a packet from `source` that came by `port`.
    pub fn check_reverse_path(
        &self,
        source: &[u8; 4],
        port: usize,
        is_strict: bool,
    ) -> Result<(), Refusal> {
        let slot = slot_in(self.routes[0].view(), source);
        let ports = self.ports_of_slots.get(slot).map_or(0, |ports| ports.load(Relaxed));
        match Action::of_word(self.word(slot)) {
            _ if ports >> port & 1 != 0 => Ok(()),
            Action::Own | Action::NoRoute | Action::Blackhole | Action::Martian => {
                Err(Refusal::Drop(Reason::ReversePath))
            }
            _ if !is_strict => Ok(()),
            Action::OtherPath => Err(Refusal::Punt(Cause::OtherPath)),
            _ => Err(Refusal::Drop(Reason::ReversePath)),
        }
    }

    /// What each bucket would do with a packet to `address`, without repeats.
    pub fn look_up(&self, address: IpAddr) -> Vec<Action> {
        fn of<const N: usize>(fib: &Fib, address: &[u8; N], bucket: u8) -> Action {
            let slot = slot_in(fib.routes[usize::from(N == 16)].view(), address);
            match Action::of_word(fib.follow(slot, address, || bucket).1) {
                Action::Forward { port, mac, .. } => {
                    Action::Forward { port, mac, is_unused: false }
                }
                other => other,
            }
        }
        let mut actions = Vec::from_iter((0..=u8::MAX).map(|bucket| match address {
            IpAddr::V4(v4) => of(self, &v4.octets(), bucket),
            IpAddr::V6(v6) => of(self, &v6.octets(), bucket),
        }));
        actions.dedup();
        actions
    }
}

impl Action {
    /// For any action but forwarding.
    #[inline(always)]
    pub fn refusal(self) -> Refusal {
        match self {
            Self::Own => Refusal::Punt(Cause::Own),
            Self::NoRoute => Refusal::Punt(Cause::NoRoute),
            Self::Unresolved { .. } => Refusal::Punt(Cause::Neighbour),
            Self::Blackhole => Refusal::Drop(Reason::Blackhole),
            Self::Martian => Refusal::Drop(Reason::Martian),
            _ => Refusal::Punt(Cause::OtherPath),
        }
    }
}
