//! `ringport fwd`: the main thread's side, which hands queues to workers and takes them back.

mod config;
mod drain;
mod edit;
mod idle;
mod lanes;
mod outage;
mod plan;
#[cfg(test)]
mod priority_test;
mod service;
mod settings;
mod tap;
mod worker;

use std::sync::Arc;
use std::time::Instant;

use ringport::{ErrorKind, Event, Queues};

use self::lanes::{Broken, Route};
use self::outage::Outage;
use self::plan::Spare;
use self::service::Service;
pub use self::settings::Settings;
use self::worker::{Handle, WorkerReport};
use crate::cores::{self, CoreList};
use crate::failure::{Failure, Result};
use crate::quota::Quota;
use crate::session::Session;
use crate::{output, ports};

pub fn run(flags: &Settings) -> Result<()> {
    let settings = &config::resolve(flags)?;
    if settings.check {
        return output::print(config::describe(settings));
    }
    let mut service = Service::bind(flags, settings)?;
    let mut forwarder = Forwarder::start(settings)?;
    let outcome = service.open(&forwarder).and_then(|()| forwarder.supervise(&mut service));
    service.close(&forwarder);
    forwarder.session.stop_clock();
    let stopped = forwarder.stop();
    let mut summary = forwarder.session.finish();
    summary.insert("workers", stopped.as_deref().unwrap_or_default());
    summary.print(settings.run.json, outcome.and(stopped.map(drop)))
}

struct Forwarder<'a> {
    settings: &'a Settings,
    workers: Vec<Handle>,
    quota: Option<Arc<Quota>>,
    /// These three have an entry for each port.
    spare: Vec<Spare>,
    outages: Vec<Option<Outage>>,
    first_worker: Vec<usize>,
    /// Receive queues whose trace has not been printed.
    tracing: usize,
    session: Session,
}

impl<'a> Forwarder<'a> {
    fn start(settings: &'a Settings) -> Result<Self> {
        let found = settings.pool.probe(settings.builders())?;
        for (port, spec) in found.iter().zip(&settings.ports) {
            port.check_host_keeps_no_address(spec)?;
        }
        let workers = settings.workers.unwrap_or(1);
        let mut cores = cores::choose(settings.cores.as_ref(), workers, ports::numa_node(&found))?;
        let lanes: usize = found.iter().map(|port| port.probe.rx_queues).sum();
        let pool = settings.pool.build(&found, cores.len(), lanes * settings.burst())?;
        let (session, queues) = Session::open(pool, found, &settings.run)?;
        let mut forwarder = Self {
            settings,
            workers: Vec::new(),
            quota: None,
            outages: queues.iter().map(|_| None).collect(),
            spare: queues.into_iter().map(|Queues { rx, tx, .. }| Spare { rx, tx }).collect(),
            first_worker: Vec::new(),
            tracing: 0,
            session,
        };
        let mut routes = Vec::new();
        for port in 0..settings.ports.len() {
            forwarder.session.ports[port].rename(settings.name(port));
            forwarder.start_traces(port)?;
            forwarder.first_worker.push(routes.iter().map(Vec::len).sum());
            routes.push(forwarder.plan(port)?);
        }
        let allowed = cores.len();
        let unused = cores.split_off(cores.len().min(routes.iter().map(Vec::len).sum()));
        if cores.is_empty() {
            return Err(Failure::usage("no port has a receive queue", "leave out rx-queues=0"));
        }
        forwarder.session.announce();
        if workers > allowed && workers != usize::MAX {
            output::warn(format_args!("the cpuset has cores for {allowed} of {workers} workers"));
        }
        if !unused.is_empty() {
            let unused = CoreList(unused);
            output::warn(format_args!("no queue is left for core {unused}; raise --queues"));
        }
        forwarder.quota = settings.run.count.map(|count| Arc::new(Quota::new(count, cores.len())));
        for &core in &cores {
            let (pool, quota) = (&forwarder.session.pool, forwarder.quota.clone());
            forwarder.workers.push(Handle::start(core, pool, settings, quota)?);
        }
        forwarder.attach(routes.into_iter().enumerate())?;
        output::note(format_args!("forwarding on core {}", CoreList(cores)));
        Ok(forwarder)
    }

    fn start_traces(&mut self, port: usize) -> Result<()> {
        if let Some(packets) = self.settings.trace {
            self.spare[port].rx.iter_mut().try_for_each(|rx| rx.start_trace(packets))?;
            self.tracing += self.spare[port].rx.len();
        }
        Ok(())
    }

    fn plan(&mut self, from: usize) -> Result<Vec<Route>> {
        plan::routes(self.settings, &self.session.ports, &mut self.spare, from)
    }

    /// Deals each port's routes to the workers in turn.
    fn attach(&self, planned: impl IntoIterator<Item = (usize, Vec<Route>)>) -> Result<()> {
        let mut hands: Vec<Vec<Route>> = self.workers.iter().map(|_| Vec::new()).collect();
        for (from, routes) in planned {
            for (turn, route) in (self.first_worker[from]..).zip(routes) {
                hands[turn % self.workers.len()].push(route);
            }
        }
        let mut deals = self.workers.iter().zip(hands);
        deals.try_for_each(|(worker, routes)| worker.ask(|worker| worker.attach(routes)))
    }

    /// Takes back the routes of the ports that `chosen` picks, empties them, and keeps their queues.
    fn detach(
        &mut self,
        chosen: impl Fn(usize) -> bool + Copy + Send + 'static,
    ) -> Result<Option<Broken>> {
        let mut routes = Vec::new();
        for worker in &self.workers {
            routes.extend(worker.ask(move |worker| worker.detach(chosen))?);
        }
        let broken = drain::flush(&mut routes);
        drain::dismantle(routes, &mut self.session.ports, &mut self.spare);
        Ok(broken)
    }

    /// Watches over the run until it should end.
    fn supervise(&mut self, service: &mut Service) -> Result<()> {
        loop {
            let mut removed = Vec::new();
            let goes_on = self.session.tick(|port, event| {
                removed.extend((*event == Event::Removed).then_some(port));
            });
            for worker in self.workers.iter().filter(|worker| worker.needs_attention()) {
                for Broken { port, error } in worker.ask(worker::Worker::take_breaks)? {
                    self.unless_removed(port, &error)?;
                    removed.push(port);
                }
            }
            if !removed.is_empty() {
                service.end_probe(self);
            }
            removed.into_iter().try_for_each(|port| self.disconnect(port))?;
            (0..self.outages.len()).try_for_each(|port| self.reconnect(port))?;
            self.print_traces()?;
            service.attend(self)?;
            let whole = self.outages.iter().all(Option::is_none);
            let ended = whole && self.workers.iter().all(Handle::is_finished);
            if !goes_on || ended || self.quota.as_ref().is_some_and(|quota| quota.is_spent()) {
                return Ok(());
            }
        }
    }

    /// Any error but a removal ends the run.
    fn unless_removed(&self, port: usize, error: &ringport::Error) -> Result<()> {
        match (error.kind(), error.device()) {
            (ErrorKind::Removed, _) => Ok(()),
            (_, Some(_)) => Err(Failure::Run(error.to_string())),
            (_, None) => Err(Failure::Run(format!("{}: {error}", self.settings.spec(port)))),
        }
    }

    fn disconnect(&mut self, port: usize) -> Result<()> {
        if self.outages[port].is_some() {
            return Ok(());
        }
        self.detach(move |other| other == port)?;
        // What the workers saw before they let go is old news by the time the port is back.
        for worker in &self.workers {
            worker.ask(move |worker| worker.forget_breaks(port))?;
        }
        let spec = &self.settings.spec(port);
        drain::discard(spec, &mut self.spare[port], self.settings.dump_rings);
        self.session.ports[port].close();
        self.outages[port] = Some(Outage::new(Instant::now()));
        if self.settings.reconnect_timeout.is_none_or(|timeout| !timeout.is_zero()) {
            output::note(format_args!("{spec}: waiting for the device to come back"));
        }
        Ok(())
    }

    fn reconnect(&mut self, port: usize) -> Result<()> {
        let Some(outage) = &mut self.outages[port] else { return Ok(()) };
        let (settings, now) = (self.settings, Instant::now());
        let spec = &settings.spec(port);
        if let Some(timeout) = settings.reconnect_timeout.filter(|&t| outage.length(now) >= t) {
            return Err(Failure::Run(format!(
                "{spec}: the device was removed and was not back within {timeout:?}; \
                 see the kernel's log, or raise --reconnect-timeout"
            )));
        }
        if !outage.take_turn(now) {
            return Ok(());
        }
        let Session { pool, ports, .. } = &mut self.session;
        match ports[port].reopen(pool) {
            Ok(Queues { rx, tx, .. }) => self.spare[port] = Spare { rx, tx },
            Err(error) => {
                if outage.reason != error.reason() {
                    outage.reason = error.reason().into();
                    output::note(format_args!("{spec}: not back yet: {}", outage.reason));
                }
                return Ok(());
            }
        }
        output::note(format_args!("{spec}: reconnected after {:.1?}", outage.length(now)));
        self.outages[port] = None;
        let peer = settings.peer(port);
        if self.outages[peer].is_some() {
            return Ok(());
        }
        let planned = [(port, self.plan(port)?), (peer, self.plan(peer)?)];
        self.attach(planned)
    }

    /// A trace slows its queue until it is taken away, so take each as soon as it is complete.
    fn print_traces(&mut self) -> Result<()> {
        for worker in &self.workers {
            if self.tracing == 0 {
                break;
            }
            let traces = worker.ask(|worker| {
                let lanes = worker.lanes.lanes.iter_mut();
                let done = lanes.filter(|lane| lane.rx.trace_remaining() == 0);
                let traces = done.map(|lane| (lane.from, lane.rx.index(), lane.rx.finish_trace()));
                traces.filter(|(_, _, packets)| !packets.is_empty()).collect::<Vec<_>>()
            })?;
            for (port, queue, packets) in traces {
                drain::print_trace(&self.settings.spec(port), queue, &packets);
                self.tracing -= 1;
            }
        }
        Ok(())
    }

    /// Drains and drops every queue, and ends the workers.
    fn stop(&mut self) -> Result<Vec<WorkerReport>> {
        let broken = self.detach(|_| true);
        let reports = self.workers.drain(..).map(|worker| worker.ask(|w| w.report)).collect();
        for (port, queues) in self.spare.iter_mut().enumerate() {
            drain::discard(&self.settings.spec(port), queues, self.settings.dump_rings);
        }
        let gone = match broken? {
            Some(Broken { port, error }) => {
                self.unless_removed(port, &error).map(|()| Some(port))?
            }
            None => self.outages.iter().position(Option::is_some),
        };
        match gone.map(|port| self.settings.spec(port)) {
            Some(spec) => Err(Failure::Run(format!(
                "{spec}: the run ended with the device removed; see the kernel's log"
            ))),
            None => reports,
        }
    }
}
