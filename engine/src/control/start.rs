//! From settings to workers that forward.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use ringport::{
    Features, MacAddr, Medium, Pool, PoolBuilder, Port, PortBuilder, PortOutline, PortProbe,
    Queues, Receive,
};

use crate::broker::program::Scope;
use crate::builder::EngineBuilder;
use crate::datapath::quota::Quota;
use crate::engine::{Engine, PortState, Unassigned};
use crate::error::{Error, Result};
use crate::event::{Event, EventKind};
use crate::host::{cores, sizing};
use crate::port::book::RuleBook;
use crate::port::found::{Found, numa_node};
use crate::port::link_loss::LinkLoss;
use crate::port::recovery::Recovery;
use crate::port::reopen::made_up_mac;
use crate::port::slot::Slot;
use crate::route::follower::Follower;
use crate::route::punt;
use crate::route::running::RunningRouter;
use crate::settings::{MacEdit, no_receive_queue};
use crate::worker::handle::WorkerHandle;

/// An engine whose devices are found and whose cores and pool are chosen, with nothing changed yet.
///
/// It serves a dry run, and a program that makes the pool or opens the ports itself.
pub struct Plan {
    builder: EngineBuilder,
    found: Vec<Found>,
    /// Each port with no rules, and no address but those that it was given.
    bare: Vec<PortBuilder>,
    outlines: Vec<PortOutline>,
    cores: Vec<usize>,
    /// The most buffers that the workers have in hand.
    held: usize,
    pool: PoolBuilder,
    buffers: usize,
    scope: Scope,
    books: Vec<RuleBook>,
    is_switched: bool,
    follower: Option<Follower>,
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("builder", &self.builder)
            .field("cores", &self.cores)
            .finish_non_exhaustive()
    }
}

impl EngineBuilder {
    /// Makes the pool, opens every port or none, and starts the workers. Packets flow once this
    /// returns. The calling thread becomes the engine's control thread.
    pub fn start(self) -> Result<Engine> {
        let plan = self.plan()?;
        let pool = plan.pool().build()?;
        let opened = plan.ports().map(|(builder, _)| builder.open(&pool));
        let opened = opened.collect::<ringport::Result<Vec<_>>>()?;
        plan.start_on(pool, opened)
    }

    /// Does the part of [`start`](Self::start) that changes nothing. A router reads the kernel's tables.
    pub fn plan(mut self) -> Result<Plan> {
        self.settings.check(self.ports.len())?;
        let distinct = self.cores.as_ref().map(|it| (BTreeSet::from_iter(&it.0).len(), it.0.len()));
        if distinct.map_or(self.workers == 0, |(distinct, all)| all == 0 || distinct < all) {
            return Err(Error::config(
                "a worker needs a core of its own",
                "give one or more, each once",
            ));
        }
        let reader = self.settings.reader();
        // A card's verdict spares a router adding up each header.
        let helpful =
            self.settings.routing.as_ref().map_or(Features::empty(), |_| Features::RX_CHECKSUM);
        self.ports =
            self.ports.into_iter().map(|port| port.read_by(reader).prefer(helpful)).collect();
        let outlines = self.ports.iter().map(PortBuilder::outline);
        let outlines = outlines.collect::<ringport::Result<Vec<_>>>()?;
        let spec = |port: usize| self.ports[port].spec().to_owned();
        self.settings.pairs().check(&outlines, &self.settings.names, spec)?;
        let found = self.ports.iter().map(|port| Found::probe(port.clone(), self.pool.buffer_size));
        let mut found = found.collect::<ringport::Result<Vec<_>>>()?;
        let interfaces = self.routed_interfaces(&found, &outlines)?;
        for port in (0..found.len()).filter(|&port| outlines[port].receive == Receive::All) {
            found[port].check_host_keeps_no_address(&spec(port))?;
        }
        let scope = self.scope(&found, &outlines);
        let book = |outline: &PortOutline| {
            RuleBook::default().rewritten(outline.rules[..].into(), outline.receive, reader, &scope)
        };
        let books = outlines.iter().map(book).collect::<Result<Vec<_>>>()?;
        let is_switched = books.iter().any(|book| book.program.is_some())
            || (0..found.len()).any(|port| self.settings.peer(port).is_none());
        let warn = |warning| (self.listener)(&Event::general(EventKind::Warning(warning)));
        let cores = cores::choose(self.cores.as_ref(), self.workers, numa_node(&found), warn)?;
        let rx_queues: usize = found.iter().map(|port| port.probe.rx_queues).sum();
        let mut held = rx_queues * self.settings.burst;
        if is_switched {
            // Each stream may fill an exit.
            held = 3 * held + interfaces.as_ref().map_or(0, |_| punt::BUFFERS);
            for (port, outline) in found.iter_mut().zip(&outlines) {
                port.give_each_a_send_queue(
                    cores.len().min(rx_queues),
                    outline,
                    self.pool.buffer_size,
                )?;
            }
        }
        let (pool, buffers) = self.pool.pool(&found, cores.len(), held)?;
        let routing = interfaces.zip(self.settings.routing.as_ref());
        let follower =
            routing.map(|(names, routing)| Follower::new(names, &routing.allowed)).transpose()?;
        let bare = found.iter().map(|port| port.builder.clone().without_rules()).collect();
        let macs: Vec<Option<MacAddr>> =
            follower.as_ref().map(|it| it.news().macs).unwrap_or_default();
        for (port, mac) in found.iter_mut().zip(macs) {
            port.builder = mac.into_iter().fold(port.builder.clone(), PortBuilder::mac);
        }
        Ok(Plan {
            builder: self,
            bare,
            found,
            outlines,
            cores,
            held,
            pool,
            buffers,
            scope,
            books,
            is_switched,
            follower,
        })
    }

    /// For a router, each port's interface.
    fn routed_interfaces(
        &self,
        found: &[Found],
        outlines: &[PortOutline],
    ) -> Result<Option<Vec<Option<String>>>> {
        if self.settings.routing.is_none() {
            return Ok(None);
        }
        let interfaces = Vec::from_iter(found.iter().map(|port| port.probe.interface.clone()));
        let (names, unpaired) = (&self.settings.names, self.settings.pairs());
        for (port, (interface, outline)) in interfaces.iter().zip(outlines).enumerate() {
            let (cause, remedy) = match interface {
                None if unpaired.is_used_by_rules(port, outlines, names) => continue,
                None => (
                    "the port has no interface in the kernel",
                    "name it in a rule, or leave it out",
                ),
                Some(_) if interfaces[..port].contains(interface) => {
                    ("another port has that interface", "give it once")
                }
                Some(_) if outline.receive != Receive::Own || !outline.macs.is_empty() => (
                    "a router's port takes the frames to its interface's own address",
                    "leave out receive= and mac=",
                ),
                Some(_) => continue,
            };
            return Err(Error::config(format!("{}: {cause}", self.ports[port].spec()), remedy));
        }
        Ok(Some(interfaces))
    }

    fn scope(&self, found: &[Found], outlines: &[PortOutline]) -> Scope {
        let rewrites = matches!(self.settings.mac_edit, MacEdit::Rewrite(_));
        let obstacle = |(Found { probe, .. }, outline): (&Found, &PortOutline)| match probe.mac {
            _ if probe.tx_queues == 0 || outline.tx_queues == Some(0) => Some("has no send queue"),
            None if rewrites && probe.kind.medium != Medium::Card => {
                Some("has no address to send from")
            }
            _ => None,
        };
        let ports =
            self.settings.names.iter().cloned().zip(found.iter().zip(outlines).map(obstacle));
        Scope { ports: ports.collect(), sets: self.sets.clone(), links_up: Arc::default() }
    }
}

impl Plan {
    /// The cores for the workers. The last stay unused if there are fewer send queues to feed.
    pub fn cores(&self) -> &[usize] {
        &self.cores
    }

    /// How many workers there would be, as far as is known before the ports open.
    #[doc(hidden)]
    pub fn busy_cores(&self) -> &[usize] {
        let fed = |(from, port): (usize, &Found)| match self.builder.settings.peer(from) {
            Some(to) if !self.is_switched => {
                port.probe.rx_queues.min(self.found[to].probe.tx_queues)
            }
            _ => port.probe.rx_queues,
        };
        &self.cores[..self.cores.len().min(self.found.iter().enumerate().map(fed).sum())]
    }

    /// The number of buffers in [`pool`](Self::pool).
    pub fn buffers(&self) -> usize {
        self.buffers
    }

    /// The pool that the engine would make: on the cards' node, with a cache for each worker.
    pub fn pool(&self) -> PoolBuilder {
        self.pool.clone()
    }

    /// How each port would be opened, and what it would be.
    pub fn ports(&self) -> impl ExactSizeIterator<Item = (&PortBuilder, &PortProbe)> {
        self.found.iter().map(|port| (&port.builder, &port.probe))
    }

    /// Starts the workers on `opened`: each of [`ports`](Self::ports) in order, opened on `pool`.
    pub fn start_on(self, pool: Pool, opened: Vec<(Port, Queues)>) -> Result<Engine> {
        let Self {
            builder,
            found,
            bare,
            outlines,
            cores,
            held,
            scope,
            books,
            is_switched,
            follower,
            ..
        } = self;
        if opened.len() != found.len() {
            let cause =
                format!("{} ports are open, and {} were planned", opened.len(), found.len());
            return Err(Error::config(cause, "open each of them"));
        }
        let shares = sizing::rx_shares(&found, pool.info().buffers, cores.len(), held);
        // Ports that are silent for good keep a run going only if it has no other input.
        let has_input = opened.iter().zip(&outlines).any(|((_, queues), outline)| {
            !outline.silent && queues.rx.iter().any(|rx| !rx.is_finished())
        });
        let state =
            |(number, ((port, queues), outline)): (usize, ((Port, Queues), PortOutline))| {
                PortState {
                    unassigned: Unassigned { rx: queues.rx, tx: queues.tx },
                    recovery: Recovery::new(made_up_mac(&port, outline.receive), shares[number]),
                    slot: Slot::new(number, port),
                    builder: bare[number].clone(),
                    book: books[number].clone(),
                    link_loss: LinkLoss::default(),
                    stages: BTreeMap::new(),
                    first_worker: 0,
                    is_input: !(has_input && outline.silent),
                    receive: outline.receive,
                }
            };
        let (warn, warnings) = mpsc::channel();
        let routing = follower.zip(builder.settings.routing.as_ref());
        let router =
            routing.map(|(follower, it)| RunningRouter::start(follower, it, &cores)).transpose()?;
        let mut engine = Engine {
            is_switched,
            router,
            scope,
            reader: builder.settings.reader(),
            settled_at: None,
            settings: builder.settings.into(),
            workers: Vec::new(),
            ports: opened.into_iter().zip(outlines).enumerate().map(state).collect(),
            pool,
            quota: None,
            stages: builder.stages,
            listener: builder.listener,
            warnings,
            last_heartbeat: Instant::now(),
            last_card_read: Instant::now(),
            change: None,
            waiting_changes: VecDeque::new(),
            is_tracing: false,
            inspection: None,
            // So that a failure from here on drains nothing.
            stopped: Some(Vec::new()),
        };
        let wanted = Some(builder.workers).filter(|&n| builder.cores.is_none() && n != usize::MAX);
        engine.start_workers(cores, wanted, &warn)?;
        engine.stopped = None;
        Ok(engine)
    }
}

impl Engine {
    /// `wanted` is the number of workers that was asked for, if one was.
    fn start_workers(
        &mut self,
        mut cores: Vec<usize>,
        wanted: Option<usize>,
        warnings: &mpsc::Sender<String>,
    ) -> Result<()> {
        let (mut outputs, mut fed) = (Vec::new(), 0);
        for port in 0..self.ports.len() {
            self.start_first_traces(port)?;
            self.ports[port].first_worker = fed;
            if !self.is_switched {
                outputs.push(self.pair_queues(port)?);
                fed += outputs[port].len();
            } else if !self.ports[port].unassigned.rx.is_empty() {
                self.check_receiving(port)?;
                fed += self.ports[port].unassigned.rx.len();
            }
        }
        let allowed = cores.len();
        let unused = cores.split_off(allowed.min(fed));
        if cores.is_empty() {
            return Err(no_receive_queue());
        }
        self.raise_interfaces()?;
        (0..self.ports.len()).try_for_each(|port| self.take_from_kernel(port))?;
        self.publish_links();
        // Only now, so that a refusal is the only message.
        for warning in self.pool.info().warnings.clone() {
            self.emit_general(EventKind::Warning(warning));
        }
        (0..self.ports.len()).for_each(|port| self.announce(port));
        if let Some(wanted) = wanted.filter(|&wanted| wanted > allowed) {
            let warning = format!("the cpuset has cores for {allowed} of {wanted} workers");
            self.emit_general(EventKind::Warning(warning));
        }
        if !unused.is_empty() {
            self.emit_general(EventKind::UnusedCores(unused));
        }
        let (burst, idle) = (self.settings.burst, self.settings.idle);
        self.quota = self.settings.count.map(|count| Arc::new(Quota::new(count, cores.len())));
        for core in cores {
            let (quota, warnings) = (self.quota.clone(), warnings.clone());
            let warn = move |warning| drop(warnings.send(warning));
            self.workers.push(WorkerHandle::start(core, &self.pool, burst, idle, quota, warn)?);
        }
        if self.is_switched { self.wire() } else { self.assign(outputs.into_iter().enumerate()) }
    }
}
