//! A frame's way from the wire to a ring, and from a ring to the wire.

use super::Card;
use super::objects::QueuePair;
use crate::faults::Occasion;
use crate::packet::{Headers, UDP, be16};
use crate::port::Port;
use crate::receive::Arrival;
use crate::rss::Hash;
use crate::steering::key::Key;
use ringport_sim_protocol::config::{Config, Nic, Setup};
use ringport_sim_protocol::fault::Kind;
use ringport_sim_protocol::machine;

fn is_multicast(frame: &[u8]) -> bool {
    frame[0] & 1 == 1
}

/// A MAC control frame with the PAUSE opcode.
fn is_pause(frame: &[u8]) -> bool {
    frame.get(12..16) == Some(&[0x88, 0x08, 0, 1]) && frame[..6] == [1, 0x80, 0xc2, 0, 0, 1]
}

fn is_roce(frame: &[u8], headers: &Headers) -> bool {
    headers.has_ports && headers.protocol == UDP && be16(frame, headers.transport + 2) == 4791
}

fn passes_eswitch(config: &Config, port: &Port, frame: &[u8]) -> bool {
    let (own, destination) = (machine::mac(port.index), std::array::from_fn(|n| frame[n]));
    match (config.nic, config.setup) {
        // Hyper-V's switch takes no address from the guest.
        (Nic::Vf, Setup::Azure) => is_multicast(frame) || destination == own,
        (Nic::Vf, _) | (_, Setup::Subfunction) => port.steering.vport.forwards(own, destination),
        _ => true,
    }
}

/// One receive queue that gets a frame.
pub struct Delivery {
    /// None for a queue pair that has no receive queue.
    queue: Option<usize>,
    hash: Hash,
    tag: u32,
    tunnel_offloads: bool,
}

/// What would become of a frame.
#[derive(PartialEq, Eq)]
pub enum Prospect {
    /// No rule leads it to a queue.
    Unwanted,
    /// A queue that it is for has no buffer, or is not running.
    Blocked,
    Welcome,
}

impl Card {
    /// Gives each send queue a turn, and says whether any had work.
    pub fn send(&mut self) -> bool {
        let mut outbox = std::mem::take(&mut self.outbox);
        let mut worked = false;
        for handle in 0..self.send_queues.limit() {
            let Some((port, context)) =
                self.send_queues.get(handle).map(|queue| (queue.port, queue.context))
            else {
                continue;
            };
            worked |= self.send_queues[handle].execute(
                &mut outbox,
                &self.memory,
                &self.clock,
                &mut self.ports[port],
                &mut self.log,
            );
            for frame in outbox.frames() {
                self.transmit(port, context, frame);
            }
            outbox.truncate(0);
        }
        self.outbox = outbox;
        worked
    }

    fn transmit(&mut self, index: usize, context: usize, frame: &[u8]) {
        self.count_frame(index);
        let port = &mut self.ports[index];
        if frame.len() > port.longest_frame() {
            port.counters.send_dropped.over_mtu += 1;
            return;
        }
        let loops = port.contexts > 1 || port.self_listeners > 0 || port.faults.conditions.loopback;
        let left = port.is_up() && self.put_on_wire(index, frame);
        let counters = &mut self.ports[index].counters;
        if left {
            counters.sent += 1;
            counters.sent_bytes += frame.len() as u64;
        } else {
            counters.send_dropped.link_down += 1;
        }
        if left && loops {
            self.loop_back(index, context, frame);
        }
    }

    /// Other contexts on a port hear what one sends. The sender does so on request, or by a fault.
    fn loop_back(&mut self, port: usize, sender: usize, frame: &[u8]) {
        let multicast = is_multicast(frame);
        let by_fault = multicast && self.ports[port].faults.conditions.loopback;
        let headers = self.steer(port, frame, |pair| {
            pair.context != sender || pair.hears_self[usize::from(multicast)] || by_fault
        });
        self.ports[port].counters.looped_back += u64::from(!self.deliveries.is_empty());
        self.deliver(port, frame, &headers);
    }

    /// A frame comes in from the wire.
    pub fn arrive(&mut self, port: usize, frame: &[u8]) {
        if self.admit(port, frame) {
            let headers = self.steer(port, frame, |_| true);
            self.follow_verdict(port, frame, &headers);
        }
    }

    /// Like `arrive`, but holds the frame back, uncounted, if it would be lost for want of a buffer.
    pub fn arrive_unless_blocked(&mut self, port: usize, frame: &[u8]) -> bool {
        let (prospect, headers) = self.prospect(port, frame);
        if prospect != Prospect::Blocked && self.admit(port, frame) {
            self.follow_verdict(port, frame, &headers);
        }
        prospect != Prospect::Blocked
    }

    pub fn prospect(&mut self, port: usize, frame: &[u8]) -> (Prospect, Headers) {
        let headers = self.steer(port, frame, |_| true);
        let mut prospect = Prospect::Unwanted;
        for queue in self.deliveries.iter().filter_map(|delivery| delivery.queue) {
            if !self.receive_queues[queue].has_room(frame.len(), &mut self.log) {
                return (Prospect::Blocked, headers);
            }
            prospect = Prospect::Welcome;
        }
        (prospect, headers)
    }

    /// Counts a frame as offered, and gives whether it gets as far as the rules.
    fn admit(&mut self, index: usize, frame: &[u8]) -> bool {
        self.count_frame(index);
        let port = &mut self.ports[index];
        if port.is_up() && is_pause(frame) {
            port.counters.pauses_received += 1;
            return false;
        }
        port.counters.offered += 1;
        let reason = if !port.is_up() {
            &mut port.counters.dropped.link_down
        } else if let Some(strike) = port.faults.strike(Occasion::Arrival) {
            if strike.kind == Kind::Overrun {
                port.counters.pauses_sent += 1;
                &mut port.counters.dropped.overrun
            } else {
                &mut port.counters.dropped.bad_fcs
            }
        } else if frame.len() < 14 {
            &mut port.counters.dropped.runt
        } else if frame.len() > port.longest_frame() {
            &mut port.counters.dropped.over_mtu
        } else if !passes_eswitch(&self.config, port, frame) {
            &mut port.counters.dropped.other_function
        } else {
            return true;
        };
        *reason += 1;
        false
    }

    /// Sets `self.verdict`, and `self.deliveries` for the queue pairs that `hear` the frame.
    fn steer(&mut self, port: usize, frame: &[u8], hears: impl Fn(&QueuePair) -> bool) -> Headers {
        let headers = Headers::parse(frame);
        let kernel_wants = frame[..6] == machine::mac(port)
            || frame[..6] == [0xff; 6]
            // A router's netdev hears all groups.
            || is_multicast(frame) && !self.config.kernel.is_empty();
        self.ports[port].steering.steer(&Key::of(frame, &headers), kernel_wants, &mut self.verdict);
        self.deliveries.clear();
        for &(pair, tag) in &self.verdict.targets {
            let pair = &self.queue_pairs[pair];
            let mut delivery = Delivery {
                queue: pair.receive,
                hash: Hash::default(),
                tag,
                tunnel_offloads: pair.tunnel_offloads,
            };
            if let Some((table, hasher)) = &pair.rss {
                let queues = &self.tables[*table].queues;
                delivery.hash = hasher.hash(frame, &headers);
                delivery.queue = Some(queues[delivery.hash.value as usize & (queues.len() - 1)]);
            }
            if hears(pair) {
                self.deliveries.push(delivery);
            }
        }
        headers
    }

    fn follow_verdict(&mut self, port: usize, frame: &[u8], headers: &Headers) {
        if self.config.roce && is_roce(frame, headers) {
            self.ports[port].counters.dropped.roce += 1;
            return;
        }
        self.deliver(port, frame, headers);
        for counters in &self.verdict.counters {
            let [packets, bytes] = &mut self.flow_counters[*counters].totals;
            (*packets, *bytes) = (*packets + 1, *bytes + frame.len() as u64);
        }
        let counters = &mut self.ports[port].counters;
        counters.dropped.rule += u64::from(self.verdict.dropped);
        if self.verdict.kernel {
            counters.kernel += 1;
            self.wires.leave_to_kernel(port, frame);
        }
    }

    fn deliver(&mut self, port: usize, frame: &[u8], headers: &Headers) {
        let port = &mut self.ports[port];
        for &Delivery { queue, hash, tag, tunnel_offloads } in &self.deliveries {
            let Some(queue) = queue else {
                port.counters.dropped.queue_not_ready += 1;
                continue;
            };
            let queue = &mut self.receive_queues[queue];
            let arrival = Arrival {
                frame,
                headers,
                hash,
                tag,
                tunnel_offloads,
                timestamp: self.clock.cycles,
            };
            queue.deliver(&arrival, &self.memory, &mut self.cqs[queue.cq], port, &mut self.log);
        }
    }
}
