//! Taking a test's ports, and assigning their queues to workers.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringport::{BitRate, Medium, Pool, Port, Queues};

use super::{End, Paths, Settings, Tester};
use crate::clock::Idle;
use crate::error::{Error, Result};
use crate::headers::Macs;
use crate::neighbour::{Neighbour, Table};
use crate::ring;
use crate::values::Addresses;
use crate::worker::{Input, Output, Worker};

/// Enough to announce a port on every VLAN.
const OUTBOX: usize = 8192;

/// The ports and settings of a [`Tester`].
///
/// Traffic is spread over all of a port's queues. A port that is given as an `Arc` stays the
/// caller's to read counters from.
#[derive(Debug)]
#[must_use]
pub struct TesterBuilder {
    pool: Pool,
    sending: Option<(Queues, Arc<Port>)>,
    measuring: Option<(Queues, Arc<Port>)>,
    is_one_port: bool,
    is_both_ways: bool,
    workers: usize,
    settings: Settings,
}

impl Tester {
    /// Starts a tester for ports that were opened on `pool`.
    pub fn builder(pool: &Pool) -> TesterBuilder {
        let settings = Settings {
            idle: Idle::Poll,
            link_speed: None,
            wait: Duration::from_millis(500),
            addresses: Vec::new(),
            paced_class: None,
            interval: None,
        };
        let (pool, sending, measuring) = (pool.clone(), None, None);
        let (is_one_port, is_both_ways) = (false, false);
        TesterBuilder { pool, sending, measuring, is_one_port, is_both_ways, workers: 1, settings }
    }
}

impl TesterBuilder {
    /// The port that streams leave by.
    pub fn send_on(self, port: impl Into<Arc<Port>>, queues: Queues) -> Self {
        Self { sending: Some((queues, port.into())), is_one_port: false, ..self }
    }

    /// The port that they arrive on.
    pub fn measure_on(self, port: impl Into<Arc<Port>>, queues: Queues) -> Self {
        Self { measuring: Some((queues, port.into())), is_one_port: false, ..self }
    }

    /// One port for both.
    pub fn send_and_measure_on(self, port: impl Into<Arc<Port>>, queues: Queues) -> Self {
        Self { measuring: None, is_one_port: true, ..self.send_on(port, queues) }
    }

    /// Has both of two ports send and measure, for streams that go in [reverse](crate::Direction).
    pub fn both_ways(self, is_both_ways: bool) -> Self {
        Self { is_both_ways, ..self }
    }

    /// Tells the [supervisor](crate::Supervisor::interval) each stream's counts this often.
    pub fn interval(mut self, interval: Option<Duration>) -> Self {
        self.settings.interval = interval;
        self
    }

    /// The most threads that a run takes; by default 1. It takes no more than one for each queue
    /// that sends or measures, and gives the sending queues the first ones.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// What a worker does while it waits.
    pub fn idle(mut self, idle: Idle) -> Self {
        self.settings.idle = idle;
        self
    }

    /// What a [`Rate::Share`](crate::Rate::Share) is a share of, if not the link's own speed.
    pub fn link_speed(mut self, speed: Option<BitRate>) -> Self {
        self.settings.link_speed = speed;
        self
    }

    /// How long a run goes on measuring after its last packet has left; by default 500 ms.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.settings.wait = wait;
        self
    }

    /// Has the measuring port answer ARP and neighbour discovery for these addresses too, such
    /// as a router's next hop. With streams in reverse, the sending port does as well.
    pub fn answer_for(mut self, addresses: impl IntoIterator<Item = Addresses>) -> Self {
        self.settings.addresses.extend(addresses);
        self
    }

    /// Leaves pacing to the card: streams go flat out by the queues of this
    /// [`class`](ringport::TxQueue::class) alone, which the caller has limited to their
    /// [`card_rate`](crate::Stream::card_rate).
    pub fn paced_by_class(mut self, class: usize) -> Self {
        self.settings.paced_class = Some(class);
        self
    }

    /// Fails if there is no port or worker, or a port lacks the queues for its part.
    pub fn build(self) -> Result<Tester> {
        let Self { pool, sending, measuring, is_one_port, is_both_ways, workers, settings } = self;
        if is_both_ways && (sending.is_none() || measuring.is_none()) {
            return Err(Error::config("a test both ways needs two ports", "give a second"));
        }
        let ports = sending.map(|port| (port, true, is_one_port || is_both_ways)).into_iter();
        let ports = ports.chain(measuring.map(|port| (port, is_both_ways, true)));
        let (mut lists, mut ends) = (QueueLists::default(), Vec::new());
        for ((Queues { rx, tx, .. }, port), sends, measures) in ports {
            let (info, (outbox, control)) = (port.info(), mpsc::sync_channel(OUTBOX));
            let usual = if sends && ends.is_empty() { Macs::USUAL.own } else { Macs::USUAL.far };
            let own = if measures { settings.addresses.clone() } else { Vec::new() };
            let table = Arc::new(Table { own, ..Table::default() });
            let neighbour = Neighbour { mac: info.mac.unwrap_or(usual), table, outbox };
            let before = (lists.senders.len(), lists.receivers.len());
            let mut control = Some(control);
            for tx in tx {
                let carries = sends && settings.paced_class.is_none_or(|it| it == tx.class());
                let list = if carries { &mut lists.senders } else { &mut lists.minor_outputs };
                list.push(Output::new(tx, ends.len(), carries, control.take()));
            }
            // A synthetic port's endless frames are of no interest unless they are to be measured.
            for rx in rx.into_iter().filter(|_| measures || info.kind.medium != Medium::Synthetic) {
                let list = if measures { &mut lists.receivers } else { &mut lists.minor_inputs };
                list.push(Input::new(rx, ends.len(), measures, &neighbour, ring::capacity(info)));
            }
            if sends && lists.senders.len() == before.0
                || measures && lists.receivers.len() == before.1
            {
                let cause = format!("{} has no queue for its part in the test", info.spec);
                return Err(Error::config(cause, "open it with one"));
            }
            let queues = lists.senders.len() - before.0;
            ends.push(End {
                port,
                queues,
                neighbour,
                measures,
                missed: 0,
                announcements: Vec::new(),
            });
        }
        if ends.is_empty() || workers == 0 {
            return Err(Error::config("the tester has no port or no worker", "give it both"));
        }
        Ok(Tester {
            workers: lists.assign(workers),
            // Different in each tester, so that a sink keeps two runs apart.
            next_id: RandomState::new().hash_one(()) as u16,
            paths: Paths::default(),
            announced: None,
            is_connected: false,
            is_interrupted: false,
            is_broken: false,
            fallen_link: None,
            partial_report: None,
            ends,
            pool,
            settings,
        })
    }
}

/// Queues that need a core's time, and those that only serve ARP and discovery.
#[derive(Default)]
struct QueueLists {
    senders: Vec<Output>,
    receivers: Vec<Input>,
    minor_outputs: Vec<Output>,
    minor_inputs: Vec<Input>,
}

impl QueueLists {
    fn assign(self, most: usize) -> Vec<Worker> {
        let (senders, busy) = (self.senders.len(), self.senders.len() + self.receivers.len());
        let count = most.min(busy);
        let mut workers: Vec<Worker> = (0..count).map(|_| Worker::new()).collect();
        // Receivers get cores apart from the senders' where there are enough.
        let apart = count > 1 && (1..busy).contains(&senders);
        let sending = if apart { (count * senders / busy).max(1) } else { 0 };
        for (turn, output) in self.senders.into_iter().enumerate() {
            workers[turn % if apart { sending } else { count }].outputs.push(output);
        }
        for (turn, input) in self.receivers.into_iter().enumerate() {
            workers[sending + turn % (count - sending)].inputs.push(input);
        }
        workers[count - 1].outputs.extend(self.minor_outputs);
        workers[count - 1].inputs.extend(self.minor_inputs);
        workers
    }
}
