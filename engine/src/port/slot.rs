//! Keeping a port's counters from one opening to the next.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringport::{DropReason, Link, Port, PortInfo, PortStats, QueueStats, Totals};

use crate::event::{Event, EventKind};
use crate::status::PortStatus;

/// A port that keeps raising events must not keep its control thread from stopping the run. This
/// is also enough for the faults of every queue of a port that is being closed.
const EVENTS_AT_ONCE: usize = 1024;

/// One of a run's ports. It outlives a device that goes and comes back.
#[derive(Debug)]
pub struct Slot {
    number: usize,
    port: Option<Arc<Port>>,
    info: PortInfo,
    /// The counters and the link when it last closed.
    closed: Option<(PortStats, Option<Link>)>,
    drops: BTreeMap<&'static str, u64>,
    kernel: BTreeMap<&'static str, u64>,
    is_link_up: bool,
    link_changes: u64,
    faults: u64,
    reconnects: u64,
    /// The driver's counters when they were last cleared.
    cleared: Option<PortStats>,
}

impl Slot {
    /// Takes a port that has just opened.
    pub fn new(number: usize, port: Port) -> Self {
        Self {
            number,
            info: port.info().clone(),
            is_link_up: port.link().is_ok_and(|link| link.up),
            port: Some(port.into()),
            closed: None,
            cleared: None,
            kernel: BTreeMap::new(),
            drops: BTreeMap::new(),
            link_changes: 0,
            faults: 0,
            reconnects: 0,
        }
    }

    /// Takes a new opening of the port after [`release`](Self::release), under the same spec.
    pub(crate) fn reopened(&mut self, port: Port) {
        let before = std::mem::replace(&mut self.info, port.info().clone());
        self.info.spec = before.spec;
        self.reconnects += 1;
        self.is_link_up = port.link().is_ok_and(|link| link.up);
        self.port = Some(port.into());
    }

    /// Keeps the counters, and gives up the port. Drop the queues first, so that the packets left
    /// on them are counted.
    pub fn release(&mut self) -> Option<Arc<Port>> {
        self.take_events();
        self.closed = Some(self.read());
        self.port.take()
    }

    /// `None` while it is closed.
    pub fn port(&self) -> Option<&Port> {
        self.port.as_deref()
    }

    /// The port, for another thread.
    pub fn share(&self) -> Option<Arc<Port>> {
        self.port.clone()
    }

    /// What is in force, or last was.
    pub fn info(&self) -> &PortInfo {
        &self.info
    }

    /// Counts packets that were dropped outside the driver.
    pub fn count_drops(&mut self, reason: &'static str, packets: u64) {
        if packets > 0 {
            *self.drops.entry(reason).or_default() += packets;
        }
    }

    pub(crate) fn count_for_kernel(&mut self, cause: &'static str, packets: u64) {
        if packets > 0 {
            *self.kernel.entry(cause).or_default() += packets;
        }
    }

    /// As of the last event that was taken.
    pub(crate) fn is_link_up(&self) -> bool {
        self.is_link_up
    }

    /// Has the counters start again from zero.
    pub(crate) fn clear(&mut self) {
        self.cleared = Some(self.read().0);
        (self.drops, self.kernel, self.link_changes, self.faults, self.reconnects) =
            Default::default();
    }

    pub(crate) fn event(&self, kind: EventKind) -> Event {
        Event { port: Some(self.number), spec: Some(self.info.spec.clone()), kind }
    }

    /// The driver's events since the last call, which are also counted.
    pub fn take_events(&mut self) -> Vec<Event> {
        let Some(port) = &self.port else { return Vec::new() };
        let events: Vec<_> =
            std::iter::from_fn(|| port.poll_event()).take(EVENTS_AT_ONCE).collect();
        for event in &events {
            match event {
                ringport::Event::Link(link) => {
                    (self.link_changes, self.is_link_up) = (self.link_changes + 1, link.up);
                }
                ringport::Event::QueueFault { count, .. } => self.faults += count,
                _ => {}
            }
        }
        events.into_iter().map(|event| self.event(EventKind::Driver(event))).collect()
    }

    /// What the port turned out to be, and its warnings.
    pub fn announcement(&self) -> impl Iterator<Item = Event> {
        let (info, link) = (self.info.clone().into(), self.port().and_then(|it| it.link().ok()));
        let warnings = self.info.warnings.iter().cloned().map(EventKind::Warning);
        [EventKind::Opened { info, link }].into_iter().chain(warnings).map(|kind| self.event(kind))
    }

    fn read(&self) -> (PortStats, Option<Link>) {
        let Some(port) = &self.port else {
            return self.closed.clone().expect("a port is read as it is released");
        };
        let mut stats = port.stats();
        self.closed
            .iter()
            .for_each(|(earlier, _)| combine(&mut stats, earlier, u64::saturating_add));
        (stats, port.link().ok())
    }

    /// The counters since the first opening.
    pub fn status(&self) -> PortStatus {
        let (mut stats, link) = self.read();
        self.cleared.iter().for_each(|cleared| combine(&mut stats, cleared, u64::saturating_sub));
        PortStatus {
            kernel: self.kernel.clone(),
            info: self.info.clone(),
            stats,
            drops: self.drops.clone(),
            link,
            link_changes: self.link_changes,
            faults: self.faults,
            reconnects: self.reconnects,
            is_connected: true,
            is_flapping: false,
        }
    }
}

type Operation = fn(u64, u64) -> u64;

/// Adds `earlier` to each counter, or takes it away.
fn combine(stats: &mut PortStats, earlier: &PortStats, with: Operation) {
    combine_totals(&mut stats.rx, earlier.rx, with);
    combine_totals(&mut stats.tx, earlier.tx, with);
    let (device, old) = (&mut stats.device, earlier.device);
    device.rx_pause_frames = with(device.rx_pause_frames, old.rx_pause_frames);
    device.tx_pause_frames = with(device.tx_pause_frames, old.tx_pause_frames);
    device.tx_discards = with(device.tx_discards, old.tx_discards);
    combine_queues(&mut stats.rx_queues, &earlier.rx_queues, with);
    combine_queues(&mut stats.tx_queues, &earlier.tx_queues, with);
}

fn combine_totals(totals: &mut Totals, earlier: Totals, with: Operation) {
    let drops = std::mem::take(&mut totals.drops);
    for &reason in DropReason::ALL {
        totals.drops.add(reason, with(drops.get(reason), earlier.drops.get(reason)));
    }
    (totals.packets, totals.bytes) =
        (with(totals.packets, earlier.packets), with(totals.bytes, earlier.bytes));
}

/// A device may come back with fewer queues, and the counters of the others stay.
fn combine_queues(queues: &mut Vec<QueueStats>, earlier: &[QueueStats], with: Operation) {
    for (queue, earlier) in queues.iter_mut().zip(earlier) {
        combine_totals(&mut queue.totals, earlier.totals, with);
        queue.pool_empty = with(queue.pool_empty, earlier.pool_empty);
        queue.resets = with(queue.resets, earlier.resets);
        queue.first_fault = earlier.first_fault.or(queue.first_fault);
    }
    queues.extend_from_slice(earlier.get(queues.len()..).unwrap_or_default());
}
