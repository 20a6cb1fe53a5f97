//! Opening the ports of `gen`, `sink` and `rfc2544`, and handing them to a tester.

use ringport::{BitRate, Class, Features, Medium, Receive};
use ringport_traffic::{Tester, TesterBuilder};

use super::settings::{WorkerSettings, with};
use super::supervisor::Pinned;
use crate::failure::{Failure, Result};
use crate::ports::{self, Found, PoolSettings};
use crate::session::{RunSettings, Session};
use crate::{cores, output, spec};

/// Room for a burst of frames that take several buffers.
const BUFFERS_IN_HAND: usize = 512;
/// The one class that a port is given for the card to pace.
const PACED_CLASS: usize = 1;

/// What to open.
pub struct Plan<'a> {
    pub tx: Option<&'a str>,
    /// The same text as `tx` means the same port.
    pub rx: Option<&'a str>,
    /// Has the card hold the sending port to this.
    pub card_rate: Option<BitRate>,
    pub both_ways: bool,
    pub workers: &'a WorkerSettings,
    pub pool: &'a PoolSettings,
    pub run: &'a RunSettings,
}

struct Role<'a> {
    spec: &'a str,
    sends: bool,
    measures: bool,
}

impl Plan<'_> {
    fn roles(&self) -> Vec<Role<'_>> {
        let sending = self.tx.map(|spec| Role {
            spec,
            sends: true,
            measures: self.rx == self.tx || self.both_ways,
        });
        let other = self.rx.filter(|_| self.rx != self.tx);
        let receiving = other.map(|spec| Role { spec, sends: self.both_ways, measures: true });
        sending.into_iter().chain(receiving).collect()
    }

    fn find(&self, roles: &[Role<'_>]) -> Result<Vec<Found>> {
        let queues = self.workers.queues.unwrap_or(1);
        let builder = |role: &Role<'_>| {
            let (mut builder, count) =
                (ports::builder(role.spec), |on| if on { queues } else { 1 });
            if let Some(rate) = self.card_rate.filter(|_| role.sends) {
                // Only a class can have a rate. What it selects on receiving makes no difference.
                let class = Class::new("paced").dscp([63]).queues(1, queues).rate_limit(rate);
                builder = builder.queues(count(role.measures), 1).class(class);
            } else if self.workers.queues.is_some() {
                builder = builder.queues(count(role.measures), count(role.sends));
            }
            builder
        };
        let mut found = self.pool.probe(roles.iter().map(builder).collect())?;
        for (Found { builder, probe }, _) in found.iter_mut().zip(roles).filter(|it| it.1.measures)
        {
            // A device under test may send to any address, but a host must keep its own traffic.
            if probe.host_addresses.is_empty() {
                *builder = builder.clone().receive(Receive::All);
            } else if !probe.receive_in_spec {
                output::warn(
                    "the host has an address on the receiving port, so only frames to \
                     the port's own MAC address are taken",
                );
            }
            if probe.kind.medium == Medium::File {
                *builder = builder.clone().prefer(Features::RX_TIMESTAMP);
            }
        }
        Ok(found)
    }

    pub fn open(&self) -> Result<(Pinned, TesterBuilder)> {
        let roles = self.roles();
        if self.both_ways && roles.len() < 2 {
            return Err(Failure::usage(
                "traffic in reverse needs a second port",
                "receive on another one",
            ));
        }
        self.run.check_output(&Vec::from_iter(roles.iter().map(|role| role.spec)))?;
        for Role { spec, sends, measures } in &roles {
            let mut directions = [("out", sends), ("in", measures)].into_iter().filter(|it| *it.1);
            directions.try_for_each(|(direction, _)| spec::need_file(spec, direction))?;
        }
        let found = self.find(&roles)?;
        let counts = |of: &dyn Fn(&Role<'_>, &Found) -> Option<usize>| {
            Vec::from_iter(roles.iter().zip(&found).filter_map(|(role, port)| of(role, port)))
        };
        let unpaced = usize::from(self.card_rate.is_some());
        let sending = counts(&|role, port| {
            role.sends.then_some(port.probe.tx_queues.saturating_sub(unpaced))
        });
        let receiving = counts(&|role, port| role.measures.then_some(port.probe.rx_queues));
        if sending.contains(&0) || receiving.contains(&0) {
            let cause = "a port has no queue in the direction that it is needed for";
            return Err(Failure::usage(cause, "leave out rx-queues=0 and tx-queues=0"));
        }
        let [sending, receiving]: [usize; 2] = [sending, receiving].map(|it| it.iter().sum());
        let node = ports::numa_node(&found);
        let cores = cores::choose(self.workers.cores.as_ref(), sending + receiving, node)?;
        let pool =
            self.pool.build(&found, cores.len(), (sending + cores.len()) * BUFFERS_IN_HAND)?;

        let (mut session, queues) = Session::open(pool, found, self.run)?;
        if self.tx.is_some() {
            session.forget_duration();
        }

        let WorkerSettings { idle, link_speed, .. } = *self.workers;
        let mut tester = Tester::builder(&session.pool);
        tester = tester
            .workers(cores.len())
            .idle(idle.into())
            .link_speed(link_speed)
            .both_ways(self.both_ways);
        tester = with(tester, self.card_rate.map(|_| PACED_CLASS), TesterBuilder::paced_by_class);
        let ports = session.ports.iter().filter_map(|slot| slot.share());
        for (number, ((role, port), queues)) in roles.iter().zip(ports).zip(queues).enumerate() {
            tester = match role.sends && number == 0 {
                true if self.rx == self.tx => tester.send_and_measure_on(port, queues),
                true => tester.send_on(port, queues),
                false => tester.measure_on(port, queues),
            };
        }
        Ok((Pinned::new(session, cores), tester))
    }
}
