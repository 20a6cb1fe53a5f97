//! The control side: the kernel's and the card's drops, and queues that the interface gains.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::device::Device;
use super::kernel;
use super::plan::FRAME_OVERHEAD;
use super::rx::{NewSockets, RxSocket};
use super::selection::Selection;
use super::settings::Mode;
use super::sockets::{new_socket, statistics};
use crate::backend::Control;
use crate::backend::netdev::Netdev;
use crate::backend::packet_rx::{KernelDrops, Selector};
use crate::common::lock::lock;
use crate::linux::Netlink;
use crate::linux::socket_filter::SocketFilter;
use crate::linux::sys::{During, Socket};
use crate::rule::funnel::Funnel;
use crate::rule::{Policy, Steer};
use crate::{DropReason, Drops, Error, Event, Link, Receive, Result};

/// The kernel announces no new queue on the routing socket, so they are counted this often.
const RECOUNT_INTERVAL: Duration = Duration::from_millis(100);
/// `SO_NETNS_COOKIE`, from Linux 5.14 on.
const NAMESPACE_COOKIE: libc::c_int = 71;

pub(super) struct XdpControl {
    netdev: Arc<Netdev>,
    /// Of the packet socket that copies frames which the kernel gets.
    copies: Option<(Arc<KernelDrops>, Selector)>,
    selection: Mutex<Selection>,
    readers: Vec<Weak<NewSockets>>,
    state: Mutex<State>,
    device: Arc<Device>,
}

struct State {
    netlink: Netlink,
    /// The sockets that receive.
    receivers: Vec<Arc<Socket>>,
    /// The interface's receive queues at the last count, and when that was.
    counted: (usize, Instant),
    warnings: VecDeque<String>,
    bypassed: ResettableCount,
    card_misses: ResettableCount,
}

/// How much a count of the kernel's has risen, though it may start again from 0.
#[derive(Default)]
struct ResettableCount {
    latest: Option<u64>,
    total: u64,
}

impl ResettableCount {
    fn update(&mut self, reading: Option<u64>) -> u64 {
        if let (Some(before), Some(now)) = (self.latest, reading) {
            self.total += now.checked_sub(before).unwrap_or(now);
        }
        self.latest = reading.or(self.latest);
        self.total
    }
}

impl XdpControl {
    pub fn new(
        device: Arc<Device>,
        netdev: Arc<Netdev>,
        receivers: Vec<Arc<Socket>>,
        readers: Vec<Weak<NewSockets>>,
        copies: Option<(Arc<KernelDrops>, Selector)>,
    ) -> Result<Self> {
        let state = Mutex::new(State {
            netlink: Netlink::route()?,
            counted: (receivers.len(), Instant::now()),
            receivers,
            warnings: VecDeque::new(),
            bypassed: ResettableCount { latest: Some(0), total: 0 },
            card_misses: ResettableCount::default(),
        });
        let selection = Mutex::new(device.plan.selection.clone());
        let control = Self { netdev, copies, selection, readers, state, device };
        control.card_misses(&mut lock(&control.state));
        Ok(control)
    }

    /// Takes the receive queues that the interface has gained, and says what became of them.
    pub fn take_new_queues(&self) -> Option<String> {
        let state = &mut *lock(&self.state);
        let before = state.counted.0;
        state.counted.1 = Instant::now();
        if before == 0 || before >= self.netdev.interface.most_queues.0 {
            return None;
        }
        // By its index, since the name may be another interface's by now.
        let interface = state.netlink.interface(self.netdev.interface.index).ok()?;
        let now = state.netlink.socket().queue_counts(&interface).0;
        if now <= before {
            return None;
        }
        state.counted.0 = now;
        let news = format!("the interface now has {now} receive queues, not {before}");
        let mut queues = state.receivers.len()..now;
        Some(match queues.try_for_each(|queue| self.take_queue(state, queue)) {
            Ok(()) => format!("{news}; the port reads the new ones too, by copying their frames"),
            Err(error) => format!(
                "{news}, and the frames of the new ones pass the port by, counted as rx_missed, \
                 until it is opened again: {}",
                kernel::XDP.explain(error)
            ),
        })
    }

    fn take_queue(&self, state: &mut State, queue: usize) -> Result<()> {
        let turn = (queue - self.device.plan.rx_sockets).checked_rem(self.readers.len());
        let (earlier, later) = self.readers.split_at(turn.unwrap_or(0));
        let new_sockets = later.iter().chain(earlier).find_map(Weak::upgrade);
        let (Some(new_sockets), Some(program)) = (new_sockets, &self.device.program) else {
            return Err(Error::unsupported("no receive queue can read them", "keep one open"));
        };
        self.check_namespace()?;
        if let Some(new) = self.device.bind_later_queue(queue)?.map(RxSocket::new) {
            let socket = new.rings.socket.clone();
            program.steer(queue as u32, &socket).during("steer a queue to its socket")?;
            state.receivers.push(socket);
            new_sockets.push(new);
        }
        Ok(())
    }

    /// A new socket is in the calling thread's namespace, where the index may be another interface's.
    fn check_namespace(&self) -> Result<()> {
        let cookie = |socket: &Socket| socket.get::<u64>(libc::SOL_SOCKET, NAMESPACE_COOKIE).ok();
        let ours = self.device.first_socket.as_deref().and_then(cookie);
        if ours.is_some() && ours == cookie(&new_socket()?) {
            return Ok(());
        }
        Err(Error::unsupported(
            "this thread is not known to be in the port's network namespace",
            "poll for events from there, on Linux 5.14 or later",
        ))
    }

    /// The frames that the card had no buffer for, which no socket hears of. In zero-copy mode that
    /// is where an overload shows.
    fn card_misses(&self, state: &mut State) -> u64 {
        let (zero_copy, takes_all) =
            (self.device.mode == Mode::ZeroCopy, !self.device.plan.own_only);
        let interface = &self.netdev.interface;
        if state.receivers.is_empty() || interface.is_software() || !(zero_copy || takes_all) {
            return 0;
        }
        let losses = state.netlink.rx_losses(interface.index).ok();
        // ice and older i40e count them as dropped, together with what the host's stack drops.
        let dropped = |count| if zero_copy && takes_all { count } else { 0 };
        state.card_misses.update(losses.map(|it| it.missed + dropped(it.dropped)))
    }

    fn outgrown_warning(&self, mtu: usize) -> Option<String> {
        let longest =
            self.device.longest_frame().filter(|&longest| longest < mtu + FRAME_OVERHEAD)?;
        Some(format!(
            "the port's buffers were set up for a smaller MTU, and frames over {longest} bytes may \
             be lost until it is opened again"
        ))
    }
}

impl Control for XdpControl {
    fn link(&self) -> Result<Link> {
        self.netdev.link()
    }

    fn poll_event(&self) -> Option<Event> {
        if let Some(event) = self.netdev.poll_event() {
            if let Event::Mtu(mtu) = event {
                lock(&self.state).warnings.extend(self.outgrown_warning(mtu));
            }
            return Some(event);
        }
        self.netdev.check().ok()?;
        let (warning, is_due) = {
            let mut state = lock(&self.state);
            (state.warnings.pop_front(), state.counted.1.elapsed() >= RECOUNT_INTERVAL)
        };
        warning.or_else(|| is_due.then(|| self.take_new_queues())?).map(Event::Warning)
    }

    fn add_drops(&self, drops: &mut Drops) {
        let state = &mut *lock(&self.state);
        // Asking a sending socket would take the lock that its queue sends under.
        for kernel in state.receivers.iter().filter_map(|socket| statistics(socket).ok()) {
            drops.add(DropReason::RxMissed, kernel.rx_dropped + kernel.rx_ring_full);
            drops.add(DropReason::RxError, kernel.rx_invalid_descs);
        }
        let bypassed = self.device.program.as_ref().and_then(|program| program.bypassed().ok());
        drops.add(DropReason::RxMissed, state.bypassed.update(bypassed));
        drops.add(DropReason::RxMissed, self.card_misses(state));
        drops.add(DropReason::RxMissed, self.copies.as_ref().map_or(0, |it| it.0.total()));
    }
}

impl Steer for XdpControl {
    fn funnel(&self, policy: &Policy) -> Result<Option<String>> {
        let Some((_, copies)) = &self.copies else {
            let reason = "an xdp port that opened with receive=none and no rule has no sockets";
            let refusal = Error::unsupported(reason, "open it with a rule, or in another mode");
            return if policy.rules.is_empty() { Ok(None) } else { Err(refusal) };
        };
        let (mut current, new) = (lock(&self.selection), Selection::of(policy));
        self.netdev.open_to_rules(policy.receive != Receive::All && !policy.rules.is_empty())?;
        if *current != new {
            // Whichever program a frame meets meanwhile, the port sees it.
            copies.set(SocketFilter::Everything)?;
            let outcome = self.device.select(&new).map(|()| *current = new);
            copies.set(current.copies(policy.receive)).and(outcome)?;
        }
        Ok(current.leaks.then(|| Funnel::LEAK.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cards_count_is_taken_from_the_open_and_never_falls() {
        let mut count = ResettableCount::default();
        let readings = [None, Some(500), Some(520), None, Some(3), Some(10)];
        assert_eq!(readings.map(|reading| count.update(reading)), [0, 0, 20, 20, 23, 30]);
    }
}
