//! Closing a port that has failed, and opening it again.
//!
//! A failing card can take a minute over one command, so every step that touches it is a [`Task`].

use std::thread;
use std::time::{Duration, Instant};

use ringport::{PortInfo, Queues, Receive};

use crate::datapath::drain;
use crate::datapath::streams::{Streams, Wiring};
use crate::engine::{Engine, Unassigned};
use crate::error::{Error, ErrorKind, Result};
use crate::event::EventKind;
use crate::host::threads::Task;
use crate::port::outage::Outage;
use crate::port::recovery::{Recovery, Step};
use crate::port::reopen::{Attempt, Refusal, Reopened};
use crate::status::UNSENT;

/// How long a stop waits for a port that is being closed or opened.
const PATIENCE_AT_STOP: Duration = Duration::from_secs(3);

/// What a user would want to hear of again if it has changed.
fn character(info: &PortInfo) -> impl PartialEq + use<> {
    let PortInfo { backend, mode, mac, mtu, rx_queues, tx_queues, features, .. } = *info;
    (backend, mode, mac, mtu, rx_queues, tx_queues, features, info.warnings.clone())
}

impl Engine {
    /// Starts to close a port that has failed. `cause` is for the log.
    pub(super) fn disconnect(&mut self, port: usize, cause: &str) -> Result<()> {
        let waits = self.settings.reconnect_timeout != Some(Duration::ZERO);
        if self.close(port)? {
            self.emit(port, EventKind::Disconnected { cause: cause.into(), waits });
            if self.ports[port].recovery.flaps.failed(Instant::now()) {
                self.emit(port, EventKind::Flapping);
            }
        }
        Ok(())
    }

    /// Starts to close a port that is sound. It opens again once it is not withheld.
    pub(super) fn withdraw(&mut self, port: usize, cause: &str) -> Result<()> {
        if self.close(port)? {
            self.ports[port].recovery.is_voluntary = true;
            self.emit(port, EventKind::Warning(cause.into()));
        }
        Ok(())
    }

    fn is_peer_flushing(&self, port: usize) -> bool {
        self.settings.peer(port).is_some_and(|peer| self.ports[peer].recovery.is_flushing())
    }

    /// Takes a port from the workers, and on a plain pair its peer too. Returns whether it was open.
    fn close(&mut self, port: usize) -> Result<bool> {
        if !self.ports[port].recovery.is_open() {
            return Ok(false);
        }
        self.collect_inspection()?;
        self.read_rule_hits();
        let mut taken = Wiring::default();
        for worker in &self.workers {
            taken.add(worker.ask(move |worker| {
                // What it saw before it let go is old news by the time the port is back.
                worker.forget_errors(port);
                worker.detach(|other| other == port)
            })?);
        }
        self.router.iter().for_each(|router| router.kernel.set_path(port, None));
        self.count_drops_of(&mut taken.streams);
        let step = if self.is_peer_flushing(port) {
            self.dismantle(taken);
            Step::AwaitingPeer
        } else {
            Step::Flushing(Task::start("flush", move || {
                let mut streams = [Streams::new(taken)];
                drain::flush(&mut streams, None);
                streams[0].take_wiring()
            })?)
        };
        self.ports[port].recovery.outage = Some((Outage::new(Instant::now()), step));
        self.ports[port].recovery.is_voluntary = false;
        self.publish_links();
        Ok(true)
    }

    /// Moves each closed port on towards being open.
    pub(super) fn recover(&mut self) -> Result<()> {
        for port in 0..self.ports.len() {
            self.advance(port)?;
            self.check_timeout(port)?;
            self.try_opening(port)?;
        }
        Ok(())
    }

    /// Lets the steps that are under way end, and starts no new try.
    pub(super) fn finish_recovery(&mut self) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE_AT_STOP
            && !self.ports.iter().all(|port| port.recovery.is_at_rest())
        {
            thread::park_timeout(Duration::from_millis(10));
            (0..self.ports.len()).try_for_each(|port| self.advance(port))?;
        }
        Ok(())
    }

    fn check_timeout(&self, port: usize) -> Result<()> {
        let Recovery { outage: Some((outage, _)), flaps, .. } = &self.ports[port].recovery else {
            return Ok(());
        };
        let is_waited_for = !self.ports[port].recovery.is_voluntary;
        let Some(timeout) = self.settings.reconnect_timeout.filter(|_| is_waited_for) else {
            return Ok(());
        };
        let now = Instant::now();
        let cause = match outage.reason() {
            _ if flaps.length(now).is_some_and(|length| length >= timeout) => {
                format!("the port has failed again and again for {timeout:?}")
            }
            _ if outage.length(now) < timeout => return Ok(()),
            "" => format!("the device was removed and was not back within {timeout:?}"),
            why => format!("the device was removed and was not back within {timeout:?} ({why})"),
        };
        let cause = format!("{}: {cause}", self.spec(port));
        Err(Error::new(ErrorKind::ReconnectTimeout, cause).with_remedy("see the kernel's log"))
    }

    /// Takes the next step if the present one is done.
    fn advance(&mut self, port: usize) -> Result<()> {
        let is_peer_flushing = self.is_peer_flushing(port);
        let Some((outage, step)) = &mut self.ports[port].recovery.outage else { return Ok(()) };
        let next = match step {
            Step::Flushing(task) => {
                let Some(flushed) = task.poll()? else { return Ok(()) };
                self.dismantle(flushed);
                // It may have become so while the peer's queues were away.
                if self.is_switched {
                    self.wire()?;
                }
                self.drop_queues(port)?
            }
            Step::AwaitingPeer if !is_peer_flushing => self.drop_queues(port)?,
            // Only now are the packets that were left on the rings counted.
            Step::DroppingQueues(task) if task.poll()?.is_some() => {
                let last = self.ports[port].slot.release();
                Step::Closing(Task::start("close", move || drop(last))?)
            }
            Step::Closing(task) if task.poll()?.is_some() => Step::Closed,
            Step::Opening(task) => match task.poll()? {
                Some(Ok(reopened)) => return self.resume(port, reopened),
                Some(Err(Refusal { reason, is_other_kind })) => {
                    if outage.refused(Instant::now(), &reason, is_other_kind) {
                        self.emit(port, EventKind::ReconnectFailed { reason });
                    }
                    Step::Closed
                }
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        self.ports[port].recovery.go_to(next);
        Ok(())
    }

    fn drop_queues(&mut self, port: usize) -> Result<Step> {
        let queues = self.retire_queues(port);
        Ok(Step::DroppingQueues(Task::start("close", move || drop(queues))?))
    }

    fn try_opening(&mut self, port: usize) -> Result<()> {
        let is_withheld = self.is_withheld(port);
        let Some((outage, Step::Closed)) = &mut self.ports[port].recovery.outage else {
            return Ok(());
        };
        let now = Instant::now();
        // During a change it is not yet known which rules the port must have.
        if self.change.is_some() || is_withheld || !outage.take_turn(now) {
            return Ok(());
        }
        let (any_kind, peer) = (outage.takes_any_kind(now), self.settings.peer(port));
        let state = &self.ports[port];
        let attempt = Attempt {
            settings: self.settings.clone(),
            number: port,
            builder: state.builder.clone(),
            rules: state.book.share.clone(),
            mac: state.recovery.mac,
            pool: self.pool.clone(),
            rx_buffers: state.recovery.rx_buffers,
            any_kind,
            takes_all: state.receive == Receive::All,
            before: state.slot.info().clone(),
            peer: peer.filter(|&it| it != port).map(|peer| self.ports[peer].slot.info().clone()),
        };
        let task = Task::start("open", move || attempt.run())?;
        self.ports[port].recovery.go_to(Step::Opening(task));
        Ok(())
    }

    fn resume(&mut self, port: usize, reopened: Reopened) -> Result<()> {
        let Reopened { port: opened, queues: Queues { rx, tx, .. }, warning } = reopened;
        let (state, now) = (&mut self.ports[port], Instant::now());
        let before = character(state.slot.info());
        state.slot.reopened(opened);
        state.book.forget_port();
        state.unassigned = Unassigned { rx, tx };
        state.recovery.flaps.reopened(now);
        state.recovery.has_stale_frames = false;
        let after = state.recovery.outage.take().map(|(outage, _)| outage.length(now));
        self.emit(port, EventKind::Reconnected { after: after.unwrap_or_default() });
        if character(self.ports[port].slot.info()) != before {
            self.announce(port);
        }
        warning.into_iter().for_each(|warning| self.emit(port, EventKind::Warning(warning)));
        let Some(peer) = self.settings.peer(port).filter(|_| !self.is_switched) else {
            return match self.take_from_kernel(port) {
                Ok(()) => self.wire(),
                Err(error) => self.disconnect(port, error.reason()),
            };
        };
        let other = &mut self.ports[peer];
        if !other.recovery.is_open() {
            return Ok(());
        }
        if std::mem::take(&mut other.recovery.has_stale_frames) {
            let (ring, quota) = (other.slot.info().rx_ring, self.quota.as_deref());
            let queues = other.unassigned.rx.iter_mut();
            let stale = queues.map(|rx| drain::discard_unread(rx, ring, quota)).sum();
            self.ports[port].slot.count_drops(UNSENT, stale);
        }
        let paired = [(port, self.pair_queues(port)?), (peer, self.pair_queues(peer)?)];
        self.assign(paired)
    }
}
