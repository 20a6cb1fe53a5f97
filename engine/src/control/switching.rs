//! Wiring an engine so that any packet can leave by any port.
//!
//! Every worker then has a send queue of each class of each open port, shared with others if there are
//! too few, and every stream has a switch. An engine is switched from its start if its settings call for
//! that, or else from when a rule or a capture first does, with no pause.

use ringport::{Medium, TxQueue};

use crate::broker::runner::Runner;
use crate::datapath::exit::Exits;
use crate::datapath::stream::Stream;
use crate::datapath::streams::Wiring;
use crate::datapath::switch::Switch;
use crate::engine::Engine;
use crate::error::Result;
use crate::worker::handle::WorkerHandle;

impl Engine {
    pub(super) fn switch(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_switched, true) {
            return Ok(());
        }
        for worker in &self.workers {
            let key = |stream: &mut Stream| (stream.from(), stream.rx.class());
            let keys = worker.ask(move |worker| Vec::from_iter(worker.all_streams().map(key)))?;
            let mut switches =
                Vec::from_iter(keys.into_iter().map(|it| (it, self.new_switch(it.0, it.1))));
            worker.ask(move |worker| {
                for stream in worker.all_streams() {
                    let place = switches.iter().position(|(suits, _)| *suits == key(stream));
                    stream.switch = place.map(|place| switches.swap_remove(place).1);
                }
            })?;
        }
        self.wire()
    }

    fn new_switch(&self, from: usize, class: usize) -> Box<Switch> {
        let (port, burst) = (&self.ports[from], self.settings.burst);
        let classes =
            Vec::from_iter((0..self.ports.len()).map(|to| self.class_on(from, class, to)));
        let (router, punter) = self
            .router
            .as_ref()
            .and_then(|router| router.for_queue(from, port.slot.info().features))
            .unzip();
        let is_lossless = !Medium::is_network(port.slot.info().kind.medium);
        let exits = Exits::new(&classes, burst, punter);
        let mut switch = Switch::new(exits, router, self.settings.peer(from), is_lossless);
        switch.rules = port.book.program.as_ref().map(|program| Runner::new(program, burst));
        Box::new(switch)
    }

    /// Gives the workers of a switched engine the open ports' queues that they lack.
    pub(super) fn wire(&mut self) -> Result<()> {
        let ask = |worker: &WorkerHandle| {
            worker.ask(|worker| {
                Vec::from_iter(worker.all_senders().map(|it| (it.port, it.tx.class())))
            })
        };
        let held = self.workers.iter().map(ask).collect::<Result<Vec<_>>>()?;
        let mut shares = Vec::from_iter(held.iter().map(|_| Wiring::default()));
        for port in 0..self.ports.len() {
            if !self.ports[port].recovery.is_open() {
                continue;
            }
            for (turn, mut stream) in (self.ports[port].first_worker..).zip(self.take_streams(port))
            {
                stream.switch = Some(self.new_switch(port, stream.rx.class()));
                shares[turn % held.len()].streams.push(stream);
            }
            for class in 0..self.ports[port].slot.info().classes.len() {
                let (holders, lacking): (Vec<usize>, Vec<usize>) =
                    (0..held.len()).partition(|&worker| held[worker].contains(&(port, class)));
                let queues = self.find_send_queues(port, class, lacking.len(), &holders)?;
                for (worker, tx) in lacking.into_iter().zip(queues) {
                    shares[worker].senders.push(self.sender(tx, port));
                }
            }
        }
        self.attach(shares)
    }

    /// `count` send queues of a class, or none if it has none: unassigned ones, and then further
    /// handles to those, or else to the ones that the workers in `holders` have.
    fn find_send_queues(
        &mut self,
        port: usize,
        class: usize,
        count: usize,
        holders: &[usize],
    ) -> Result<Vec<TxQueue>> {
        let unassigned = &mut self.ports[port].unassigned.tx;
        unassigned.sort_by_key(TxQueue::index);
        let mut queues =
            Vec::from_iter(unassigned.extract_if(.., |tx| tx.class() == class).take(count));
        let own = queues.len();
        for turn in 0..count - own {
            let shared = match holders.get(turn % holders.len().max(1)) {
                _ if own > 0 => Some(queues[turn % own].share()),
                Some(&holder) => self.workers[holder].ask(move |worker| {
                    let found =
                        worker.all_senders().find(|it| (it.port, it.tx.class()) == (port, class));
                    found.map(|sender| sender.tx.share())
                })?,
                None => None,
            };
            queues.extend(shared);
        }
        Ok(queues)
    }
}
