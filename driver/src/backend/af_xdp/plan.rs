//! The settings, checked against the interface, and the choices that follow from them.

use super::chunk::{Chunk, LONGEST_CARD_CHAIN};
use super::driver::Driver;
use super::selection::Selection;
use super::settings::{AVAILABLE, Memory, Mode, Xdp};
use super::umem::Umem;
use crate::backend::config::{Config, LARGEST_RING, MAX_QUEUES};
use crate::backend::refuse_host_memory;
use crate::linux::{Interface, Netlink};
use crate::{Error, Pool, Receive, Result};

/// The Ethernet header, two tags and the FCS.
pub(super) const FRAME_OVERHEAD: usize = 26;
/// The most kernel memory that a port of several queues spends on binding them to the pool.
const MOST_KERNEL_MEMORY: usize = 96 << 20;

#[derive(Clone)]
pub(super) struct Plan {
    /// One for each of the interface's receive queues, unless the port takes nothing.
    pub rx_sockets: usize,
    pub rx_queues: usize,
    pub tx_queues: usize,
    pub rx_ring: usize,
    pub tx_ring: usize,
    pub own_only: bool,
    /// The frames that the program takes at first.
    pub selection: Selection,
    pub busy_poll: bool,
    /// The longest frame, with its FCS.
    pub frame: usize,
    pub mode: Option<Mode>,
    pub memory: Option<Memory>,
    pub driver: Driver,
}

/// Where the kernel puts frames.
pub(super) enum Placement {
    Pool(Umem),
    /// With the reason, unless it was asked for.
    Private(Option<String>),
}

impl Plan {
    pub fn new(keys: &Xdp, config: &Config, interface: &Interface) -> Result<Self> {
        let netlink = Netlink::route()?;
        let (driver, queues) =
            (Driver::of(interface, &netlink), netlink.socket().queue_counts(interface));
        Self::for_driver(keys, config, interface, driver, queues)
    }

    fn for_driver(
        keys: &Xdp,
        config: &Config,
        interface: &Interface,
        driver: Driver,
        (has_rx, has_tx): (usize, usize),
    ) -> Result<Self> {
        // Software makes up for the queues that the interface lacks.
        let count = |asked: Option<usize>, has: usize| asked.unwrap_or(MAX_QUEUES).min(has);
        let tx_asked =
            if config.classes.is_empty() { config.tx_queues } else { Some(config.tx_total()) };
        if let Some(mode) = keys.mode.filter(|&mode| mode != Mode::Generic && driver.is_stacked) {
            return Err(Error::unsupported(
                format!("cannot attach in {} mode: {STACKED}", mode.name()),
                "open the interfaces beneath it, or use mode=generic or a packet port",
            ));
        }
        let mut plan = Self {
            rx_sockets: if receives(config) { has_rx } else { 0 },
            rx_queues: count(config.rx_queues, has_rx),
            tx_queues: count(tx_asked, has_tx),
            rx_ring: config.rx_ring(),
            tx_ring: config.tx_ring(),
            own_only: config.receive == Receive::Own,
            selection: Selection::default(),
            busy_poll: keys.busy_poll,
            frame: interface.mtu + FRAME_OVERHEAD,
            mode: keys.mode,
            // Frames then go between the UMEM and a host's buffers with one copy, whatever their size.
            memory: keys.memory.or(config.host.as_ref().map(|_| Memory::Private)),
            driver,
        };
        if config.rx_ring.is_none() && plan.tries_zero_copy() {
            // The card's own ring is filled from ours, and frames that wait to be read come on top.
            let both = plan.driver.card_rx_ring + plan.rx_ring;
            plan.rx_ring = both.next_power_of_two().min(LARGEST_RING);
        }
        Ok(plan)
    }

    /// Goes back to the usual ring for a pool that was sized for that, and not by a probe.
    pub fn fit(mut self, config: &Config, free_buffers: usize) -> Self {
        let (rx, tx) = self.buffers();
        if free_buffers < rx + tx {
            self.rx_ring = config.rx_ring();
        }
        self
    }

    /// The interface's queues that have a socket.
    pub fn queues(&self) -> usize {
        self.rx_sockets.max(self.tx_queues)
    }

    pub fn tries_zero_copy(&self) -> bool {
        let by_default = self.rx_sockets > 0 && self.driver.has_known_zero_copy();
        self.mode.map_or(by_default, |mode| mode == Mode::ZeroCopy)
    }

    /// The modes in which the kernel copies, best first.
    pub fn copying_modes(&self) -> &[Mode] {
        match &self.mode {
            Some(mode) => std::slice::from_ref(mode),
            None if self.driver.is_stacked => &[Mode::Generic],
            None => &[Mode::Native, Mode::Generic],
        }
    }

    /// The pool's buffers that the receive and the send rings hold.
    pub fn buffers(&self) -> (usize, usize) {
        if self.is_private_on_any_pool() { (0, 0) } else { self.ring_entries() }
    }

    fn ring_entries(&self) -> (usize, usize) {
        (self.rx_sockets * self.rx_ring, self.tx_queues * self.tx_ring)
    }

    /// Whether it was asked for, or a pool that just fills the rings would cost too much already.
    fn is_private_on_any_pool(&self) -> bool {
        let ((rx, tx), chunk) = (self.ring_entries(), Chunk::aligned(0, false));
        self.memory == Some(Memory::Private) || self.is_too_costly(chunk, (rx + tx) * chunk.size)
    }

    /// The kernel describes the whole UMEM to each queue, and a pool grows with the queues.
    fn is_too_costly(&self, chunk: Chunk, pool_bytes: usize) -> bool {
        self.memory.is_none()
            && self.queues() > 1
            && chunk.kernel_memory(pool_bytes, self.queues()) > MOST_KERNEL_MEMORY
    }

    pub fn private_chunk(&self, zero_copy: bool) -> Chunk {
        Chunk::aligned(self.frame, zero_copy && self.driver.prefers_whole_pages())
    }

    /// The pool itself, wherever that is safe and costs the kernel little.
    pub fn place(&self, pool: &Pool, zero_copy: bool) -> Result<Placement> {
        if zero_copy {
            self.check_chain(self.private_chunk(true), "lower the MTU, or use mode=native")?;
        }
        let too_costly = || {
            format!(
                "binding {} queues to the pool would take over {} MiB of kernel memory; use fewer \
                 queues (`ethtool -L`) or a smaller pool, or umem=pool to spend it",
                self.queues(),
                MOST_KERNEL_MEMORY >> 20
            )
        };
        if self.is_private_on_any_pool() {
            return Ok(Placement::Private(self.memory.is_none().then(too_costly)));
        }
        refuse_host_memory(pool, "xdp", "add umem=private, use an rdma or packet port")?;
        let umem = Umem::new(pool, zero_copy)?;
        if self.is_too_costly(umem.chunk, umem.layout.bytes) {
            return Ok(Placement::Private(Some(too_costly())));
        }
        if !zero_copy {
            return Ok(Placement::Pool(umem));
        }
        match self.check_card_can_use(umem.chunk, pool.info().huge_pages) {
            Ok(()) => Ok(Placement::Pool(umem)),
            Err(why) if self.mode.is_none() && self.memory.is_none() => {
                Ok(Placement::Private(Some(why.to_string())))
            }
            Err(why) => {
                let remedy = format!("{}, or add umem=private", why.remedy().unwrap_or_default());
                Err(why.with_remedy(remedy))
            }
        }
    }

    /// The pool's buffers cross 4 KiB boundaries, which only memory that the card sees whole allows.
    fn check_card_can_use(&self, chunk: Chunk, is_on_huge_pages: bool) -> Result<()> {
        if !is_on_huge_pages {
            let reason = "a card can use the pool only on huge pages";
            return Err(Error::unsupported(reason, "reserve some"));
        }
        if !self.driver.has_direct_dma {
            let reason = "an IOMMU may lie between the card and the pool, and cut its buffers";
            return Err(Error::unsupported(reason, "boot with iommu=pt"));
        }
        self.check_chain(chunk, "use buffers of 4096 bytes")?;
        // Fewer drivers take chains than take a frame in one piece.
        let pieces = |chunk: Chunk| chunk.pieces(self.frame, true);
        if pieces(chunk) > 1 && pieces(self.private_chunk(true)) == 1 {
            let reason = "a frame of this MTU does not fit one of the pool's buffers";
            return Err(Error::unsupported(reason, "use buffers of 4096 bytes"));
        }
        Ok(())
    }

    fn check_chain(&self, chunk: Chunk, remedy: &str) -> Result<()> {
        let pieces = chunk.pieces(self.frame, true);
        if pieces <= LONGEST_CARD_CHAIN {
            return Ok(());
        }
        let reason = format!(
            "a frame of this MTU may take {pieces} buffers, and a card chains {LONGEST_CARD_CHAIN}"
        );
        Err(Error::unsupported(reason, remedy))
    }

    /// The settings that do less in `mode` than they say.
    pub fn warnings(&self, mode: Mode, interface: &str) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.busy_poll && mode == Mode::Generic {
            let why = if self.rx_sockets == 0 { "a port that receives" } else { "native mode" };
            warnings.push(format!("busy-poll does nothing here: it needs {why}"));
        }
        if mode == Mode::ZeroCopy && self.rx_ring <= self.driver.card_rx_ring {
            warnings.push(format!(
                "rx-ring={} cannot keep the card's own ring of {} full, which costs system calls \
                 and frames; raise it, or run `ethtool -G {interface} rx {}`",
                self.rx_ring,
                self.driver.card_rx_ring,
                self.rx_ring / 2
            ));
        }
        warnings
    }
}

/// A bond passes the program down, and a socket refuses frames of any interface but its own.
pub(super) const STACKED: &str =
    "the interface gets its frames from others, where a program cannot reach its sockets";

fn receives(config: &Config) -> bool {
    config.rx_queues != Some(0) && (config.receive != Receive::None || !config.rules.is_empty())
}

/// Refuses what no interface could give.
pub(super) fn check_settings(keys: &Xdp, config: &Config) -> Result<()> {
    config.negotiate(AVAILABLE)?;
    if config.receive == Receive::Copy {
        let reason = "xdp cannot give a frame to the kernel too, as receive=copy asks";
        return Err(Error::unsupported(reason, "use a packet port"));
    }
    if let Some(mode) = keys.mode.filter(|&mode| mode != Mode::Generic && !receives(config)) {
        let reason = format!("mode={} needs a port that receives", mode.name());
        return Err(Error::config(reason, "leave out the mode, or add a receive queue"));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
