//! An engine's settings.

use std::fmt;
use std::time::Duration;

use ringport::{HugePages, Pool, PortBuilder};

use crate::broker::set::{PrefixSet, Sets};
use crate::datapath::stage::{Stage, StageFactory, StageQueue};
use crate::engine::Engine;
use crate::event::{Event, Listener};
use crate::host::cores::CoreList;
use crate::host::sizing::PoolSizing;
use crate::route::settings::Routing;
use crate::settings::{IdleMode, MacEdit, Settings};

/// The settings of an [`Engine`], from [`Engine::builder`].
#[must_use]
pub struct EngineBuilder {
    pub(crate) ports: Vec<PortBuilder>,
    pub(crate) settings: Settings,
    pub(crate) sets: Sets,
    pub(crate) cores: Option<CoreList>,
    pub(crate) workers: usize,
    pub(crate) pool: PoolSizing,
    pub(crate) stages: StageFactory,
    pub(crate) listener: Listener,
}

impl Engine {
    /// Starts the settings of an engine for up to 64 ports. They pair up in order, and each forwards
    /// to its peer; one alone sends back what it receives. An odd one at the end must be named in a rule.
    ///
    /// Each port opens as its builder says, so a forwarder usually asks for
    /// [`Receive::All`](ringport::Receive::All). That is refused on an interface where the host has
    /// an address, unless the spec itself has the `receive` key.
    pub fn builder(ports: impl IntoIterator<Item = PortBuilder>) -> EngineBuilder {
        let ports: Vec<_> = ports.into_iter().collect();
        let (buffer_size, huge_pages) = (Pool::DEFAULT_BUFFER_SIZE, HugePages::default());
        EngineBuilder {
            settings: Settings::new(ports.len()),
            ports,
            sets: Sets::default(),
            cores: None,
            workers: 1,
            pool: PoolSizing { buffers: None, buffer_size, huge_pages },
            stages: StageFactory::default(),
            listener: Box::new(|_| {}),
        }
    }
}

impl EngineBuilder {
    /// Adds a stage, after those added before. `make` is called on the control thread, once for each
    /// receive queue. The packets that the stage removes are counted under `reason`, in the
    /// [`drops`](crate::PortStatus::drops) of the port that they would have left by.
    ///
    /// An engine with no stage pays nothing for them.
    pub fn stage<S: Stage>(
        mut self,
        reason: &'static str,
        mut make: impl FnMut(&StageQueue) -> S + Send + 'static,
    ) -> Self {
        self.stages.add(reason, Box::new(move |queue| Box::new(make(queue))));
        self
    }

    /// What rules call the ports, in order. By default that is `port0`, `port1` and so on.
    pub fn names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.names = names.into_iter().map(Into::into).collect();
        self
    }

    /// Forms only this many pairs, of the first ports. The others have no peer, so their packets are
    /// dropped unless a rule sends them on.
    pub fn pairs(mut self, pairs: usize) -> Self {
        self.settings.pairs = Some(pairs);
        self
    }

    /// Adds a set for rules to test as `net @NAME`, in place of any other of that name.
    pub fn set(mut self, name: impl Into<String>, set: PrefixSet) -> Self {
        self.sets.0.insert(0, (name.into(), set));
        self.sets = Sets::of(self.sets.0);
        self
    }

    /// While a port's link is down, takes its peer's down too, so that the neighbours on both sides
    /// fail over. A port with an interface has that set down, and any other is closed.
    pub fn propagate_link_loss(mut self, on: bool) -> Self {
        self.settings.propagates_link_loss = on;
        self
    }

    /// Forwards by the routes and neighbours of the calling thread's network namespace, and not between
    /// pairs. Each port takes the frames to its interface's address, and hands the kernel those that
    /// are its own or exceptions. A port with no interface serves only the rules that name it.
    ///
    /// It needs Linux 6.6, `CAP_NET_ADMIN`, `CAP_NET_RAW` and `CAP_BPF`.
    pub fn route(mut self, routing: Routing) -> Self {
        self.settings.routing = Some(routing);
        self
    }

    /// Gives each event to `listener`, in place of any earlier one. It runs on the control thread,
    /// inside the engine's calls, so it should not block.
    pub fn on_event(mut self, listener: impl FnMut(&Event) + Send + 'static) -> Self {
        self.listener = Box::new(listener);
        self
    }

    /// Pins a worker to each of these cores, for as many as there are send queues to feed. Without
    /// this the engine chooses, by [`workers`](Self::workers).
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = Some(CoreList(cores.into_iter().collect()));
        self
    }

    /// The most workers to start if no cores are given: 1 by default, and `usize::MAX` for all that
    /// the cpuset allows. They take the highest cores on the cards' NUMA node.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// The most packets to take from a queue at once: up to 4,096, and by default 256.
    pub fn burst(mut self, packets: usize) -> Self {
        self.settings.burst = packets;
        self
    }

    /// What a worker does when it has no packets.
    pub fn idle(mut self, mode: IdleMode) -> Self {
        self.settings.idle = mode;
        self
    }

    /// How long a card may gather packets before it wakes a worker: up to 4 ms, and by default 20 µs.
    pub fn wake_delay(mut self, delay: Duration) -> Self {
        self.settings.wake_delay = delay;
        self
    }

    /// What to do with MAC addresses.
    pub fn mac_edit(mut self, edit: MacEdit) -> Self {
        self.settings.mac_edit = edit;
        self
    }

    /// Receives exactly this many packets over all ports, and no more.
    pub fn count(mut self, packets: impl Into<Option<u64>>) -> Self {
        self.settings.count = packets.into();
        self
    }

    /// How long to wait for a port that has failed. By default the engine waits for ever, and with
    /// zero the run fails at once.
    pub fn reconnect_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.settings.reconnect_timeout = timeout.into();
        self
    }

    /// The buffers in the pool. By default there are enough for every ring and worker, but none for
    /// packets that a stage keeps.
    pub fn buffers(mut self, buffers: impl Into<Option<usize>>) -> Self {
        self.pool.buffers = buffers.into();
        self
    }

    /// The bytes in a buffer, by default 2,048. A longer frame takes several.
    pub fn buffer_size(mut self, bytes: usize) -> Self {
        self.pool.buffer_size = bytes;
        self
    }

    /// Whether the pool lies on huge pages.
    pub fn huge_pages(mut self, policy: HugePages) -> Self {
        self.pool.huge_pages = policy;
        self
    }

    /// Reports this many of each receive queue's first packets, as
    /// [`EventKind::Traced`](crate::EventKind::Traced).
    pub fn trace(mut self, packets: impl Into<Option<usize>>) -> Self {
        self.settings.trace = packets.into();
        self
    }

    /// Reports each queue's rings before it closes, as [`EventKind::Dump`](crate::EventKind::Dump).
    pub fn dump_rings(mut self, on: bool) -> Self {
        self.settings.dump_rings = on;
        self
    }
}

impl fmt::Debug for EngineBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
