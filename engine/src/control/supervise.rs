//! Watching over the ports and the workers.

use std::thread;
use std::time::{Duration, Instant};

use crate::datapath::exit::PortError;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::route::running::RunningRouter;
use crate::worker::handle::WorkerHandle;
use crate::worker::thread::Worker;

/// The ports' events and the tries at reconnecting wait no longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// After this a refresh makes do with a worker's last answer.
const REFRESH_PATIENCE: Duration = Duration::from_millis(100);
/// The time between two pings of the workers.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// The time between two reads of the cards' own counters. Drop rules count at the line's rate.
const CARD_READS: Duration = Duration::from_secs(1);
const CARD_READS_WITH_RULES: Duration = Duration::from_millis(50);

impl Engine {
    /// Waits a moment, and then does what is due: it reports events, closes and reopens ports that
    /// have failed, changes rules, and checks on the workers. Call it several times a second.
    ///
    /// It parks the thread for `timeout` or 100 ms, whichever is less. Workers with news unpark the
    /// thread that started the engine, and any other thread may do so too.
    ///
    /// Returns whether the run goes on: false once every input has ended or the
    /// [count](crate::EngineBuilder::count) is reached. After that or an error, call
    /// [`stop`](Self::stop).
    pub fn poll(&mut self, timeout: Duration) -> Result<bool> {
        if self.stopped.is_some() {
            return Ok(false);
        }
        thread::park_timeout(timeout.min(LONGEST_WAIT));
        self.stages.check()?;
        self.disconnect_failed_ports()?;
        self.watch_routes()?;
        self.watch_workers()?;
        self.read_card_counters();
        self.report_first_traces()?;
        // Between two changes a closed port gets its turn.
        self.advance_change()?;
        self.recover()?;
        self.publish_links();
        self.propagate_link_loss()?;
        self.start_change();
        let whole = self.ports.iter().all(|port| port.recovery.is_open());
        let ended = whole && self.workers.iter().all(WorkerHandle::is_finished);
        Ok(!ended && !self.quota.as_ref().is_some_and(|quota| quota.is_spent()))
    }

    /// Fetches the workers' counters, the stages' drops and the rules' hits now. It waits up to 100 ms for them.
    pub fn refresh(&mut self) -> Result<()> {
        self.poll_pings(Instant::now())?;
        self.workers.iter_mut().for_each(WorkerHandle::ping);
        self.read_rule_hits();
        self.poll_pings(Instant::now() + REFRESH_PATIENCE)
    }

    /// Has the counters of the ports and the hits of their rules start again from zero.
    pub fn clear_counters(&mut self) -> Result<()> {
        self.refresh()?;
        for port in &mut self.ports {
            port.slot.clear();
            port.book.clear_hits();
        }
        Ok(())
    }

    /// Passes on the driver's events, and returns the ports that they say are removed.
    pub(super) fn report_port_events(&mut self) -> Vec<usize> {
        let mut removed = Vec::new();
        for event in self.ports.iter_mut().flat_map(|port| port.slot.take_events()) {
            (self.listener)(&event);
            if let EventKind::Driver(ringport::Event::Removed) = event.kind {
                removed.extend(event.port);
            }
        }
        removed
    }

    fn disconnect_failed_ports(&mut self) -> Result<()> {
        let mut removed = self.report_port_events();
        for worker in self.workers.iter().filter(|worker| worker.has_errors()) {
            for failure in worker.ask(Worker::take_errors)? {
                self.unless_removed(&failure)?;
                removed.push(failure.port);
            }
        }
        for port in removed {
            let error = self.ports[port].slot.port().and_then(|port| port.link().err());
            self.disconnect(port, error.as_ref().map_or("the port failed", |e| e.reason()))?;
        }
        Ok(())
    }

    /// Any error but a removal ends the run.
    pub(super) fn unless_removed(&self, PortError { port, error }: &PortError) -> Result<()> {
        match error.kind() {
            ringport::ErrorKind::Removed => Ok(()),
            _ => Err(Error::of_port(Some(self.spec(*port)), error)),
        }
    }

    /// Fails once a worker has died or hangs.
    fn watch_workers(&mut self) -> Result<()> {
        while let Ok(warning) = self.warnings.try_recv() {
            self.emit_general(EventKind::Warning(warning));
        }
        self.poll_pings(Instant::now())?;
        if self.last_heartbeat.elapsed() >= HEARTBEAT {
            self.last_heartbeat = Instant::now();
            self.read_rule_hits();
            if self.workers.iter().all(WorkerHandle::has_answered) {
                self.router.iter_mut().for_each(RunningRouter::note_quiescence);
            }
            self.workers.iter_mut().for_each(WorkerHandle::ping);
        }
        Ok(())
    }

    /// Takes in the answers to pings that come by `deadline`.
    pub(super) fn poll_pings(&mut self, deadline: Instant) -> Result<()> {
        for number in 0..self.workers.len() {
            let worker = &mut self.workers[number];
            let (was_late, drops, now) =
                (worker.is_late(), worker.poll_ping(deadline)?, worker.status());
            self.count_drops(drops);
            match (was_late, now.is_late) {
                (false, true) => self.emit_general(EventKind::WorkerLate(now.core)),
                (true, false) => self.emit_general(EventKind::WorkerBack(now.core)),
                _ => {}
            }
        }
        self.count_for_kernel();
        Ok(())
    }

    /// A card takes its own counters with it when it goes, and the driver keeps what it last read.
    fn read_card_counters(&mut self) {
        let has_rules = self.ports.iter().any(|port| !port.book.share.is_empty());
        let interval = if has_rules { CARD_READS_WITH_RULES } else { CARD_READS };
        if self.last_card_read.elapsed() >= interval {
            self.last_card_read = Instant::now();
            let ports = self.ports.iter().filter_map(|port| port.slot.port());
            ports.for_each(|port| drop(port.stats()));
        }
    }
}
