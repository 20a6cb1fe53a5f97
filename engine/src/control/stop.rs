//! Draining, and ending a run.

use std::time::Instant;

use crate::datapath::drain;
use crate::datapath::exit::PortError;
use crate::datapath::stream::Work;
use crate::datapath::streams::{Streams, Wiring};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::status::WorkerStatus;

impl Engine {
    /// Ends the workers, forwards what has reached the receive rings, waits for it to leave, and
    /// closes the ports. The stages run on the calling thread for that. It gives up once nothing has
    /// moved for a second, or after 10, and counts what is left under a reason.
    ///
    /// The counters are final afterwards, and can still be read. It fails if a stage has panicked, or
    /// if the run ends with a port that is not fit to forward. A second call does nothing.
    pub fn stop(&mut self) -> Result<()> {
        if self.stopped.is_some() {
            return Ok(());
        }
        let mut outcome = self.finish_recovery().and(self.poll_pings(Instant::now()));
        outcome = outcome.and(self.collect_inspection());
        let (mut shares, mut workers) = (Vec::new(), Vec::new());
        for worker in &self.workers {
            let (own, status) =
                worker.ask(|w| (w.detach(|_| true), w.status)).unwrap_or_else(|e| {
                    outcome = outcome.clone().and(Err(e));
                    (Wiring::default(), worker.status())
                });
            shares.push(Streams::new(own));
            workers.push(status);
        }
        outcome = outcome.and(self.poll_pings(Instant::now()));
        self.workers.clear();
        let failure = self.drain(&mut shares);
        for (share, worker) in shares.iter_mut().zip(&mut workers) {
            credit(worker, share.take_work());
            self.dismantle(share.take_wiring());
        }
        self.router.iter_mut().for_each(|router| router.kernel.finish());
        self.count_for_kernel();
        self.stopped = Some(workers);
        self.read_rule_hits();
        self.abandon_changes();
        self.let_links_go();
        (0..self.ports.len()).for_each(|port| drop(self.retire_queues(port)));
        self.report_port_events();
        for port in &mut self.ports {
            port.stages.clear();
            port.slot.release();
        }
        self.stages.check().and(outcome).and_then(|()| self.verdict(failure))
    }

    /// Each stream takes a ring's worth more, which is all that can have arrived by now. Traffic that
    /// goes on arriving therefore cannot prolong a stop.
    fn drain(&self, shares: &mut [Streams]) -> Option<PortError> {
        for stream in shares.iter_mut().flat_map(|share| &mut share.streams) {
            let ring = self.ports[stream.from()].slot.info().rx_ring;
            stream.unread = ring.max(stream.rx.buffers()) as u64;
        }
        drain::flush(shares, self.quota.as_ref().map(|quota| quota.left()))
    }

    fn verdict(&self, failure: Option<PortError>) -> Result<()> {
        failure.iter().try_for_each(|failure| self.unless_removed(failure))?;
        if let Some(obstacle) = self.routes().and_then(|routes| routes.standing_aside) {
            let cause =
                format!("the run ended with the ports left to the kernel, since {obstacle}");
            return Err(Error::new(ErrorKind::Bypass, cause));
        }
        let closed =
            self.ports.iter().position(|it| !it.recovery.is_open() && !it.recovery.is_voluntary);
        let gone = failure.map(|it| it.port).or(closed).map(|port| (port, "the device removed"));
        let flapping = self.ports.iter().position(|port| port.recovery.is_flapping());
        match gone.or(flapping.map(|port| (port, "the port failing again and again"))) {
            Some((port, state)) => {
                let cause = format!("{}: the run ended with {state}", self.spec(port));
                Err(Error::new(ErrorKind::PortDown, cause).with_remedy("see the kernel's log"))
            }
            None => Ok(()),
        }
    }
}

/// Adds what a drain received in the worker's stead.
fn credit(worker: &mut WorkerStatus, work: Work) {
    worker.packets += work.packets;
    worker.polls += work.busy_polls;
    worker.busy_polls += work.busy_polls;
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
