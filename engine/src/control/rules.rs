//! Changes of rules and sets: one at a time, in the order in which they were asked for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ringport::forwarding::Reader;

use crate::broker::program::{Program, Scope};
use crate::broker::runner::Runner;
use crate::broker::set::{PrefixSet, Sets};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::host::threads::Task;
use crate::port::book::RuleBook;
use crate::port::rules::{self, Change, Refused, Request, RuleChange, RuleUpdate, Step, Target};

/// Long enough for a ring to have been read.
const SETTLING: Duration = Duration::from_millis(200);

impl Engine {
    /// Asks for a change of rules on several ports, each named once: on all of them, or on none.
    /// [`poll`](Self::poll) carries it out after any earlier one, while packets flow.
    ///
    /// A port that is closed takes its part too, and is opened with the result.
    pub fn change_rules(
        &mut self,
        parts: impl IntoIterator<Item = (usize, RuleChange)>,
    ) -> RuleUpdate {
        self.request_change(parts.into_iter().collect(), None)
    }

    /// Does the same, and in the same step puts `sets` in the place of all the sets so far. Each
    /// packet meets either the old ones or the new.
    pub fn change_sets(
        &mut self,
        sets: impl IntoIterator<Item = (String, PrefixSet)>,
        parts: impl IntoIterator<Item = (usize, RuleChange)>,
    ) -> RuleUpdate {
        self.request_change(parts.into_iter().collect(), Some(Sets::of(sets.into_iter().collect())))
    }

    pub(super) fn request_change(
        &mut self,
        parts: Vec<(usize, RuleChange)>,
        sets: Option<Sets>,
    ) -> RuleUpdate {
        let update = RuleUpdate(Arc::default());
        let ports: BTreeSet<usize> = parts.iter().map(|&(port, _)| port).collect();
        if let Err(error) = self.check_request(ports.iter().copied()) {
            update.end(Err(error));
        } else if ports.len() < parts.len() {
            update.end(Err(Error::config("a change names a port twice", "ask for two changes")));
        } else {
            self.waiting_changes.push_back(Request { update: update.clone(), parts, sets });
            thread::current().unpark();
        }
        update
    }

    /// While a capture looks for dropped frames, the ports must let those in.
    fn wanted_reader(&self) -> Reader {
        let selection = self.inspection.as_ref().and_then(|it| it.selection.as_ref());
        match self.settings.reader() {
            Reader::Forwarder if selection.is_some_and(|it| it.dropped) => Reader::WatchingDrops,
            usual => usual,
        }
    }

    pub(super) fn start_change(&mut self) {
        // A port that is being opened has been given its rules, so a change must wait for it.
        if self.change.is_some() || self.ports.iter().any(|port| port.recovery.is_opening()) {
            return;
        }
        let Some(Request { update, mut parts, sets }) = self.waiting_changes.pop_front() else {
            return;
        };
        self.read_rule_hits();
        let reader = self.wanted_reader();
        let is_for_all = sets.is_some() || reader != self.reader;
        let scope =
            Scope { sets: sets.unwrap_or_else(|| self.scope.sets.clone()), ..self.scope.clone() };
        let targets = self.ports.iter().enumerate().filter_map(|(number, port)| {
            let change =
                parts.iter().position(|part| part.0 == number).map(|at| parts.remove(at).1);
            (change.is_some() || is_for_all).then(|| Target {
                number,
                change,
                spec: self.spec(number).into(),
                port: port.slot.share().filter(|_| port.recovery.is_open()),
                builder: port.builder.clone(),
                features: port.slot.info().features,
                receive: port.receive,
                old: port.book.clone(),
                new: RuleBook::default(),
            })
        });
        let (targets, own) = (targets.collect(), scope.clone());
        match Task::start("rules", move || rules::compile(targets, reader, &own)) {
            Ok(task) => {
                self.change = Some(Change { update, scope, reader, step: Step::Compiling(task) })
            }
            Err(error) => update.end(Err(error)),
        }
    }

    pub(super) fn advance_change(&mut self) -> Result<()> {
        let Some(change) = self.change.take() else { return self.drop_spare_programs() };
        match &change.step {
            Step::Compiling(task) => match task.poll()? {
                Some(Ok(targets)) => return self.bring_to_cards(change, targets),
                Some(Err(error)) => change.update.end(Err(error)),
                None => self.change = Some(change),
            },
            Step::OnTheCards(targets, task) => match (task.poll()?, targets.clone()) {
                (Some(Ok(())), targets) => self.commit(change, &targets),
                (Some(Err(refused)), targets) => return self.roll_back(&change, &targets, refused),
                (None, _) => self.change = Some(change),
            },
        }
        Ok(())
    }

    fn bring_to_cards(&mut self, change: Change, targets: Arc<[Target]>) -> Result<()> {
        let installed =
            targets.iter().try_for_each(|it| self.install(it.number, it.new.program.clone()));
        installed.inspect_err(|error| change.update.end(Err(error.clone())))?;
        let own = targets.clone();
        match Task::start("rules", move || rules::make(&own)) {
            Ok(task) => {
                self.change = Some(Change { step: Step::OnTheCards(targets, task), ..change })
            }
            Err(error) => {
                self.roll_back(&change, &targets, Refused { error, stuck: Vec::new() })?
            }
        }
        Ok(())
    }

    fn commit(&mut self, change: Change, targets: &[Target]) {
        for Target { number, old, new, .. } in targets {
            let is_paused =
                self.settings.peer(*number).is_some_and(|it| !self.ports[it].recovery.is_open());
            self.ports[*number].book = new.clone();
            self.ports[*number].recovery.has_stale_frames |= is_paused && old.rules != new.rules;
        }
        (self.scope, self.reader) = (change.scope, change.reader);
        self.settled_at = Some(Instant::now() + SETTLING);
        change.update.end(Ok(()));
    }

    fn roll_back(&mut self, change: &Change, targets: &[Target], refused: Refused) -> Result<()> {
        change.update.end(Err(refused.error));
        targets.iter().try_for_each(|it| self.install(it.number, it.old.program.clone()))?;
        let mut stuck = refused.stuck.into_iter();
        stuck.try_for_each(|port| {
            self.disconnect(port, "the card would not go back to its old rules")
        })
    }

    fn drop_spare_programs(&mut self) -> Result<()> {
        if self.settled_at.take_if(|at| Instant::now() >= *at).is_some() {
            let is_spare = |port: &usize| self.ports[*port].book.is_all_on_port();
            let spare = Vec::from_iter((0..self.ports.len()).filter(is_spare));
            spare.into_iter().try_for_each(|port| self.install(port, None))?;
        }
        Ok(())
    }

    /// Has a port's streams apply `program` from their next burst on. The old one is freed here.
    fn install(&mut self, port: usize, program: Option<Arc<Program>>) -> Result<()> {
        if program.is_none() && self.ports[port].book.program.is_none() {
            return Ok(());
        }
        self.switch()?;
        let runner = |_| program.as_ref().map(|program| Runner::new(program, self.settings.burst));
        let mut runners = Vec::from_iter((0..self.ports[port].slot.info().rx_queues).map(runner));
        for worker in &self.workers {
            runners = worker.ask(move |worker| {
                for stream in worker.all_streams().filter(|stream| stream.from() == port) {
                    let own = runners.get_mut(stream.rx.index()).zip(stream.switch.as_mut());
                    own.into_iter()
                        .for_each(|(new, switch)| std::mem::swap(new, &mut switch.rules));
                }
                worker.streams.choose_loop();
                runners
            })?;
        }
        self.ports[port].book.program = program;
        Ok(())
    }

    /// During a change it is not known which rules the ports have.
    pub(super) fn read_rule_hits(&mut self) {
        for state in self.ports.iter_mut().filter(|_| self.change.is_none()) {
            let port = state
                .slot
                .port()
                .filter(|_| state.recovery.is_open() && !state.book.share.is_empty());
            port.into_iter().for_each(|port| state.book.read_port(port));
        }
    }

    /// Ends the changes that a stop has overtaken.
    pub(super) fn abandon_changes(&mut self) {
        let running = self.change.take().map(|change| change.update);
        let waiting = std::mem::take(&mut self.waiting_changes).into_iter().map(|it| it.update);
        for update in running.into_iter().chain(waiting) {
            update.end(self.check_request(std::iter::empty()));
        }
    }
}
