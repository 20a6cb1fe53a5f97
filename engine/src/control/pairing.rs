//! Which receive queue feeds which send queue on a plain pair, and which worker has them.

use ringport::{Features, RxQueue, TxQueue};

use crate::datapath::edit::Edit;
use crate::datapath::exit::Sender;
use crate::datapath::stage::StageQueue;
use crate::datapath::stream::{Peer, Stream};
use crate::datapath::streams::Wiring;
use crate::datapath::tally::Tally;
use crate::engine::Engine;
use crate::error::Result;
use crate::event::EventKind;
use crate::settings::{IdleMode, no_send_queue};

impl Engine {
    /// Makes streams of all the unassigned receive queues of port `from`, and gives each send queue
    /// with the streams that feed it.
    ///
    /// A class's queues feed the peer's queues of the class with the same name, in turn; or its
    /// default ones if it has no such class. Send queues that nothing feeds stay unassigned.
    pub(super) fn pair_queues(&mut self, from: usize) -> Result<Vec<Wiring>> {
        let to = self.settings.peer(from).filter(|_| !self.ports[from].unassigned.rx.is_empty());
        let Some(to) = to else { return Ok(Vec::new()) };
        self.check_receiving(from)?;
        let mut tx_queues = std::mem::take(&mut self.ports[to].unassigned.tx);
        tx_queues.sort_by_key(TxQueue::index);
        let output = |tx| Wiring { streams: Vec::new(), senders: vec![self.sender(tx, to)] };
        let mut outputs = Vec::from_iter(tx_queues.into_iter().map(output));
        for stream in self.take_streams(from) {
            let class = stream.peer.map(|peer| peer.class);
            let of_class = outputs.iter_mut().filter(|it| Some(it.senders[0].tx.class()) == class);
            let Some(output) = of_class.min_by_key(|output| output.streams.len()) else {
                return Err(no_send_queue(self.spec(from), self.spec(to)));
            };
            let queue = Some(output.senders[0].tx.index());
            output.streams.push(stream);
            output.streams.iter_mut().flat_map(|it| &mut it.peer).for_each(|it| it.queue = queue);
        }
        let unfed = outputs.extract_if(.., |output| output.streams.is_empty());
        self.ports[to].unassigned.tx.extend(unfed.flat_map(|it| it.senders).map(|it| it.tx));
        Ok(outputs)
    }

    /// Refuses a port whose packets could not be read, or could not leave by its peer.
    pub(super) fn check_receiving(&self, from: usize) -> Result<()> {
        let (source, settings) = (self.ports[from].slot.info(), &self.settings);
        let Some(to) = settings.peer(from) else { return settings.check_source(source) };
        settings.check_direction(source, self.ports[to].slot.info())?;
        Edit::new(&settings.mac_edit, self.ports[to].slot.info(), to).map(drop)
    }

    /// Nothing sends by a port that lacks the address for its edit: see `check_receiving` and `Scope`.
    pub(super) fn sender(&self, tx: TxQueue, port: usize) -> Sender {
        let info = self.ports[port].slot.info();
        let edit = Edit::new(&self.settings.mac_edit, info, port).unwrap_or(Edit::RETAG);
        Sender { tx, port, edit, ring: info.tx_ring }
    }

    /// The class on port `to` of the packets that come in `class` of port `from`.
    pub(super) fn class_on(&self, from: usize, class: usize, to: usize) -> usize {
        let [source, target] = [from, to].map(|port| &self.ports[port].slot.info().classes);
        target.iter().position(|other| *other == source[class]).unwrap_or(0)
    }

    /// A stream for each of a port's unassigned receive queues, in order.
    pub(super) fn take_streams(&mut self, from: usize) -> Vec<Stream> {
        let mut queues = std::mem::take(&mut self.ports[from].unassigned.rx);
        queues.sort_by_key(RxQueue::index);
        queues.into_iter().map(|rx| self.stream(rx, from)).collect()
    }

    fn stream(&mut self, mut rx: RxQueue, from: usize) -> Stream {
        self.set_moderation(from, &mut rx);
        let (to, queue, class) = (self.settings.peer(from), rx.index(), rx.class());
        let peer =
            to.map(|port| Peer { port, class: self.class_on(from, class, port), queue: None });
        let mut stream =
            Stream::new(rx, self.settings.burst, Tally::new(from, self.ports.len()), peer);
        let port = &mut self.ports[from];
        stream.stages = port.stages.remove(&queue).or_else(|| {
            let queue =
                StageQueue { port: from, queue, class, peer: stream.to(), pool: self.pool.clone() };
            self.stages.make(&queue, &port.slot.info().spec, self.settings.burst)
        });
        stream.strips = port.slot.info().features.contains(Features::RX_VLAN_STRIP);
        stream.is_input = port.is_input;
        stream
    }

    fn set_moderation(&mut self, port: usize, rx: &mut RxQueue) {
        let (info, delay) = (self.ports[port].slot.info(), self.settings.wake_delay);
        let sleeps = self.settings.idle != IdleMode::Poll;
        if sleeps && info.features.contains(Features::MODERATION) && delay.as_micros() > 0 {
            // Waking at a quarter of the ring leaves the rest for the time that waking takes.
            let packets = self.settings.burst.min(info.rx_ring / 4).clamp(1, u8::MAX.into());
            // A device that has just come back may be gone again, and that must not end the run.
            if let Err(error) = rx.set_moderation(packets as u16, delay) {
                let warning = format!("{error}; each packet will wake its worker");
                self.emit(port, EventKind::Warning(warning));
            }
        }
    }

    /// Gives each port's outputs to the workers in turn.
    pub(super) fn assign(
        &self,
        paired: impl IntoIterator<Item = (usize, Vec<Wiring>)>,
    ) -> Result<()> {
        let mut shares = Vec::from_iter(self.workers.iter().map(|_| Wiring::default()));
        for (from, outputs) in paired {
            for (turn, output) in (self.ports[from].first_worker..).zip(outputs) {
                shares[turn % self.workers.len()].add(output);
            }
        }
        self.attach(shares)
    }

    /// `shares` has one for each worker.
    pub(super) fn attach(&self, shares: Vec<Wiring>) -> Result<()> {
        let mut shares = self.workers.iter().zip(shares);
        shares.try_for_each(|(worker, share)| worker.ask(|worker| worker.attach(share)))
    }

    pub(super) fn count_drops_of(&mut self, streams: &mut [Stream]) {
        self.count_drops(streams.iter_mut().flat_map(Stream::take_drops));
    }

    /// Counts what flushed streams could not send, and returns their queues and stages to the ports.
    pub(super) fn dismantle(&mut self, Wiring { mut streams, senders }: Wiring) {
        streams.iter_mut().for_each(Stream::abandon);
        self.count_drops_of(&mut streams);
        senders.into_iter().for_each(|it| self.ports[it.port].unassigned.tx.push(it.tx));
        for stream in streams {
            let port = &mut self.ports[stream.from()];
            port.stages.extend(stream.stages.map(|stages| (stream.rx.index(), stages)));
            port.unassigned.rx.push(stream.rx);
        }
    }
}
