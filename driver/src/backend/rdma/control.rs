//! The slow side of an rdma port: events, link state and the card's own counters.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::device::Domain;
use super::health::Health;
use super::physical::PhysicalCounters;
use super::steering::Steering;
use super::{RdmaDevice, discover, sys};
use crate::backend::Control;
use crate::linux::{Interface, Netlink};
use crate::{DeviceCounters, DropReason, Drops, Error, Event, Link, Result};

/// A total that never falls, over a 32-bit counter that wraps and cannot always be read.
struct Missed {
    last: Option<u32>,
    total: u64,
}

impl Missed {
    fn update(&mut self, reading: Option<u64>) -> u64 {
        if let Some(now) = reading.map(|reading| reading as u32) {
            self.total += u64::from(now.wrapping_sub(self.last.replace(now).unwrap_or(now)));
        }
        self.total
    }
}

struct Reported {
    link_up: bool,
    removal: bool,
    missed: Missed,
    /// Follows the event that it explains.
    warning: Option<String>,
}

/// Held by the receive queues, so that traffic flows while any of them lives. It is set once they
/// all exist, since the flow rules point at them.
pub(crate) type SharedControl = Arc<OnceLock<Arc<RdmaControl>>>;

pub(crate) struct RdmaControl {
    pub steering: Option<Arc<Steering>>,
    domain: Arc<Domain>,
    device: RdmaDevice,
    health: Arc<Health>,
    /// The longest frame that the receive rings take.
    longest_frame: usize,
    reported: Mutex<Reported>,
    /// It stays in the namespace that the port was opened in.
    netlink: Netlink,
    /// Apart from `reported`, so that events do not wait for a reading.
    physical: Mutex<PhysicalCounters>,
}

impl RdmaControl {
    /// `steer` starts the traffic, and so runs after the counters' first reading.
    pub fn new(
        domain: &Arc<Domain>,
        device: &RdmaDevice,
        health: &Arc<Health>,
        longest_frame: usize,
        steer: impl FnOnce() -> Result<Option<Steering>>,
    ) -> Result<Self> {
        let mut missed = Missed { last: None, total: 0 };
        missed.update(device.out_of_buffer());
        let netlink = Netlink::for_ioctls()?;
        let physical = Mutex::new(PhysicalCounters::new(
            netlink.socket(),
            &device.physical_links(netlink.socket()),
        ));
        let link_up = domain.context.port_is_active();
        let link_up = link_up.map_err(|error| Error::os("query the port", &error))?;
        Ok(Self {
            steering: steer()?.map(Arc::new),
            domain: domain.clone(),
            device: device.clone(),
            health: health.clone(),
            longest_frame,
            reported: Mutex::new(Reported { link_up, removal: false, missed, warning: None }),
            netlink,
            physical,
        })
    }

    fn reported(&self) -> MutexGuard<'_, Reported> {
        self.reported.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn physical(&self) -> MutexGuard<'_, PhysicalCounters> {
        let mut counters = self.physical.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.health.is_removed() {
            counters.refresh(self.netlink.socket());
        }
        counters
    }

    /// By index, since it may be renamed.
    fn interface(&self) -> Option<Interface> {
        self.netlink.socket().basics(self.device.interface_index?)
    }

    fn link_if(&self, up: bool) -> Link {
        discover::link(up, self.netlink.socket(), self.interface().as_ref())
    }

    fn missed(&self, reported: &mut Reported) -> u64 {
        // A device that has come back counts from zero again, and for someone else.
        let live = !self.health.is_removed() && self.steering.is_some();
        reported.missed.update(live.then(|| self.device.out_of_buffer()).flatten())
    }

    fn device_event(&self, reported: &mut Reported) -> Option<Event> {
        while !self.health.is_removed() {
            match self.domain.context.next_event() {
                Ok(None) => break,
                // An overrun CQ cannot be reset; only a new port mends it.
                Ok(Some((sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR, _))) | Err(_) => {
                    self.health.set_removed();
                }
                Ok(Some((kind @ (sys::IBV_EVENT_PORT_ACTIVE | sys::IBV_EVENT_PORT_ERR), port))) => {
                    let up = kind == sys::IBV_EVENT_PORT_ACTIVE;
                    if port == i32::from(self.device.port) && reported.link_up != up {
                        reported.link_up = up;
                        return Some(Event::Link(self.link_if(up)));
                    }
                }
                // A failed queue learns of it from its own completions.
                Ok(Some(_)) => {}
            }
        }
        None
    }

    fn mtu_event(&self, reported: &mut Reported) -> Option<Event> {
        let mtu = self.interface()?.mtu;
        if !self.health.set_mtu(mtu) {
            return None;
        }
        let longest = self.longest_frame;
        if self.steering.is_some() && self.health.longest_frame() > longest {
            reported.warning = Some(format!(
                "the receive rings take frames of up to {longest} bytes, and drop longer ones as \
                 rx_too_long; to receive those, open the port again or restart the program"
            ));
        }
        Some(Event::Mtu(mtu))
    }
}

impl Control for RdmaControl {
    fn link(&self) -> Result<Link> {
        let up = self.domain.context.port_is_active();
        if up.is_err() && self.domain.context.is_gone() {
            self.health.set_removed();
        }
        self.health.check()?;
        let up = up.map_err(|error| Error::os("query the port", &error))?;
        Ok(self.link_if(up))
    }

    fn poll_event(&self) -> Option<Event> {
        let mut reported = self.reported();
        let of_steering = || self.steering.as_ref()?.take_warning();
        let warning = reported.warning.take().or_else(of_steering).map(Event::Warning);
        if let Some(event) = warning.or_else(|| self.device_event(&mut reported)) {
            return Some(event);
        }
        // The fatal event can be lost.
        if !self.health.is_removed() && self.domain.context.is_gone() {
            self.health.set_removed();
        }
        if self.health.is_removed() {
            return (!std::mem::replace(&mut reported.removal, true)).then_some(Event::Removed);
        }
        // At line rate the counter wraps in half a minute, which may be between two calls of stats.
        self.missed(&mut reported);
        self.mtu_event(&mut reported)
    }

    fn add_drops(&self, drops: &mut Drops) {
        drops.add(DropReason::RxMissed, self.missed(&mut self.reported()));
        drops.add(DropReason::RxRule, self.steering.as_ref().map_or(0, |it| it.discarded()));
        if self.steering.is_some() {
            self.physical().add_drops(drops);
        }
    }

    fn device_counters(&self) -> DeviceCounters {
        self.physical().device_counters()
    }
}

#[cfg(test)]
mod tests {
    use super::Missed;

    #[test]
    fn the_missed_total_survives_wraps_and_failed_reads() {
        let mut missed = Missed { last: None, total: 0 };
        let readings = [None, Some(0xffff_fff0), Some(0xffff_fffa), None, Some(4), Some(4)];
        assert_eq!(readings.map(|reading| missed.update(reading)), [0, 0, 10, 10, 20, 20]);
    }
}
