//! A router's ports: taking them from the kernel, and leaving them to it.

use std::net::IpAddr;

use ringport::forwarding::Punt;

use crate::datapath::drain;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::event::EventKind;
use crate::route::fib::{Action, Refusal};
use crate::route::punt::Cause;
use crate::route::settings::{NextHop, RouteStatus};

impl Engine {
    /// A router's tables, as of the last [`poll`](Self::poll).
    pub fn routes(&self) -> Option<RouteStatus> {
        self.router.as_ref().map(|router| router.news.status.clone())
    }

    /// What a router does now with packets to `address`: one way, or several of equal cost. It is
    /// empty if the engine does not route.
    pub fn look_up(&self, address: IpAddr) -> Vec<NextHop> {
        let actions = self.router.iter().flat_map(|router| router.fib.look_up(address));
        let hop = |action: Action| match (action, action.refusal()) {
            (Action::Forward { port, mac, .. }, _) => {
                NextHop::Port { port: port.into(), mac: Some(mac) }
            }
            (Action::Unresolved { port }, _) => NextHop::Port { port: port.into(), mac: None },
            (_, Refusal::Punt(cause)) => NextHop::Kernel(cause.name()),
            (_, Refusal::Drop(reason)) => NextHop::Drop(reason.name()),
        };
        actions.map(hop).collect()
    }

    /// Opens the way to the kernel for a port whose queues no worker has yet.
    pub(super) fn take_from_kernel(&mut self, port: usize) -> Result<()> {
        let Some(router) = self.router.as_ref().filter(|router| router.is_routed[port]) else {
            return Ok(());
        };
        let state = &mut self.ports[port];
        let info = state.slot.info();
        let path = Punt::open(info.interface.as_deref().unwrap_or_default(), !info.kind.diverts);
        router
            .kernel
            .set_path(port, Some(path.map_err(|error| Error::of_port(Some(&info.spec), &error))?));
        if !info.kind.diverts {
            // Until now the kernel has had these frames too, and has forwarded them.
            let queues = state.unassigned.rx.iter_mut();
            let seen = queues.map(|rx| drain::discard_unread(rx, info.rx_ring, None)).sum();
            state.slot.count_for_kernel(Cause::OtherPath.name(), seen);
        }
        Ok(())
    }

    pub(super) fn count_for_kernel(&mut self) {
        for (number, port) in self.ports.iter_mut().enumerate() {
            let Some((passed, refused)) =
                self.router.as_ref().map(|it| it.kernel.take_counts(number))
            else {
                return;
            };
            passed.for_each(|(cause, packets)| port.slot.count_for_kernel(cause, packets));
            port.slot.count_drops(refused.reason, refused.packets);
        }
    }

    /// Closes the ports that the kernel must have to itself, and those whose address has changed.
    pub(super) fn watch_routes(&mut self) -> Result<()> {
        let Some(router) = &mut self.router else { return Ok(()) };
        let news = router.following.news()?;
        if !std::mem::replace(&mut router.news, news.clone()).is_full && news.is_full {
            let warning = "the forwarding table is full, so some routes are left to the kernel";
            self.emit_general(EventKind::Warning(warning.into()));
        }
        for (port, mac) in news.macs.iter().enumerate().filter(|(_, mac)| mac.is_some()) {
            self.ports[port].recovery.mac = *mac;
            if let Some(obstacle) = &news.status.standing_aside {
                self.withdraw(
                    port,
                    &format!("{obstacle}; the kernel routes alone while that lasts"),
                )?;
            } else if self.ports[port].slot.info().mac != *mac {
                self.withdraw(
                    port,
                    "the interface has a new address, so the port is opened again",
                )?;
            }
        }
        Ok(())
    }
}
