//! Which receive queue feeds which send queue.

use ringport::{Features, PortInfo, RxQueue, TxQueue};

use super::edit::Edit;
use super::lanes::{Lane, Route};
use super::settings::{IdleMode, Settings};
use crate::failure::{Failure, Result};
use crate::output;
use crate::ports::Slot;

/// The queues of a port that no worker has.
#[derive(Default)]
pub struct Spare {
    pub rx: Vec<RxQueue>,
    pub tx: Vec<TxQueue>,
}

/// Makes routes of all the receive queues of port `from`.
///
/// A class's queues feed the peer's queues of the class with the same name, in turn; or its default
/// ones if it has no such class. Send queues that nothing feeds stay spare.
pub fn routes(
    settings: &Settings,
    ports: &[Slot],
    spare: &mut [Spare],
    from: usize,
) -> Result<Vec<Route>> {
    let to = settings.peer(from);
    let (source, target) = (ports[from].info(), ports[to].info());
    if spare[from].rx.is_empty() {
        return Ok(Vec::new());
    }
    let edit = Edit::new(settings.mac, settings.next_hop(to), source, target)?;
    spare[from].rx.sort_by_key(RxQueue::index);
    spare[to].tx.sort_by_key(TxQueue::index);
    let mut routes: Vec<Route> =
        spare[to].tx.drain(..).map(|tx| Route { tx, to, lanes: Vec::new() }).collect();
    for mut rx in spare[from].rx.drain(..) {
        prepare_for_sleep(settings, source, &mut rx)?;
        let name = &source.classes[rx.class()];
        let class = target.classes.iter().position(|other| other == name).unwrap_or(0);
        let of_class = routes.iter_mut().filter(|route| route.tx.class() == class);
        let Some(route) = of_class.min_by_key(|route| route.lanes.len()) else {
            return Err(Failure::usage(
                format!("{}: no send queue for the packets of {}", target.spec, source.spec),
                "give it one, or give the other port rx-queues=0",
            ));
        };
        route.lanes.push(Lane::new(rx, settings.burst(), edit, from, to));
    }
    spare[to].tx.extend(routes.extract_if(.., |route| route.lanes.is_empty()).map(|r| r.tx));
    Ok(routes)
}

fn prepare_for_sleep(settings: &Settings, port: &PortInfo, rx: &mut RxQueue) -> Result<()> {
    if settings.idle == IdleMode::Poll || rx.is_finished() {
        return Ok(());
    }
    if !port.features.contains(Features::SLEEP) {
        let cause = format!("{}: this port cannot wake a sleeping worker", port.spec);
        return Err(Failure::usage(cause, "use --idle poll"));
    }
    let delay = settings.wake_delay();
    if port.features.contains(Features::MODERATION) && delay.as_micros() > 0 {
        // Waking at a quarter of the ring leaves the rest for the time that waking takes.
        let packets = settings.burst().min(port.rx_ring / 4).clamp(1, u8::MAX.into());
        // A device that has just come back may be gone again, and that must not end the run.
        if let Err(error) = rx.set_moderation(packets as u16, delay) {
            output::warn(format_args!("{}: {error}; each packet will wake its worker", port.spec));
        }
    }
    Ok(())
}
