//! What follows from the state of the links: where `balance` sends, and passing a loss on to the peer.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ringport::forwarding::set_interface_up;

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::port::link_loss::LinkLoss;

impl Engine {
    fn is_up(&self, port: usize) -> bool {
        self.ports[port].recovery.is_open() && self.ports[port].slot.is_link_up()
    }

    pub(super) fn publish_links(&self) {
        let up =
            (0..self.ports.len()).filter(|&port| self.is_up(port)).fold(0, |all, it| all | 1 << it);
        // Workers read it with each burst.
        if self.scope.links_up.load(Relaxed) != up {
            self.scope.links_up.store(up, Relaxed);
        }
    }

    /// The ports that have another for their peer, if losses are passed on.
    fn propagating_pairs(&self) -> Vec<(usize, usize)> {
        let ports = (0..self.ports.len()).filter(|_| self.settings.propagates_link_loss);
        ports
            .filter_map(|port| Some((port, self.settings.peer(port).filter(|&it| it != port)?)))
            .collect()
    }

    /// A run that was killed may have left an interface down, which would look like a loss for ever.
    pub(super) fn raise_interfaces(&mut self) -> Result<()> {
        for (port, _) in self.propagating_pairs() {
            let info = self.ports[port].slot.info();
            if let Some(name) = &info.interface {
                set_interface_up(name, true).map_err(|error| {
                    Error::of_port(Some(&info.spec), &error)
                        .with_remedy("passing a link's loss on needs CAP_NET_ADMIN")
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn propagate_link_loss(&mut self) -> Result<()> {
        for (port, peer) in self.propagating_pairs() {
            let (old, now) = (self.ports[port].link_loss, Instant::now());
            let is_peer_lost = self.ports[peer].link_loss.is_lost(self.is_up(peer), now);
            let new = old.next(self.is_up(port), is_peer_lost, now);
            self.ports[port].link_loss = new;
            if (old == LinkLoss::Held) != (new == LinkLoss::Held) {
                self.hold_link(port, new == LinkLoss::Held)?;
            }
        }
        Ok(())
    }

    fn hold_link(&mut self, port: usize, is_held: bool) -> Result<()> {
        let cause = [
            "its peer's link is back, so it is let go",
            "its peer's link is lost, so it is held down",
        ];
        let cause = cause[usize::from(is_held)];
        match self.ports[port].slot.info().interface.clone() {
            Some(name) => {
                let failure = set_interface_up(&name, !is_held).err();
                let text = failure.map_or(cause.into(), |error| format!("{cause}, but: {error}"));
                self.emit(port, EventKind::Warning(text));
            }
            None if is_held => self.withdraw(port, cause)?,
            None => {}
        }
        Ok(())
    }

    /// For a stop, which leaves no interface down.
    pub(super) fn let_links_go(&mut self) {
        for port in self.ports.iter().filter(|port| port.link_loss == LinkLoss::Held) {
            // It fails only if the interface has gone.
            port.slot.info().interface.iter().for_each(|name| drop(set_interface_up(name, true)));
        }
    }

    /// Whether a port is closed on purpose, and must stay so.
    pub(super) fn is_withheld(&self, port: usize) -> bool {
        let state = &self.ports[port];
        state.link_loss == LinkLoss::Held && state.slot.info().interface.is_none()
            || self.router.as_ref().is_some_and(|router| router.stands_aside_from(port))
    }
}
