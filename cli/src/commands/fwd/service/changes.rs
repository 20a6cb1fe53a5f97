//! Reloads and `ctl`'s changes of rules: one at a time, in the order in which they were asked for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ringport_engine::internal::Task;
use ringport_engine::{Engine, PrefixSet, RuleChange, RuleUpdate};

use super::super::config;
use super::super::sets::{self, NamedSets, SetFile};
use super::super::settings::Settings;
use super::notify::Manager;
use super::status::Reloads;
use super::{Answer, Caller};
use crate::failure::{Failure, Result};
use crate::output;
use crate::units::grouped;

const MOST_WAITING: usize = 64;
/// For a file that is a pipe.
const READ_PATIENCE: Duration = Duration::from_secs(5);

/// A change with each port's part, and the line that tells of its success.
pub(super) struct Prepared {
    pub parts: Vec<(usize, RuleChange)>,
    /// With the files that they came from.
    pub sets: Option<(Vec<SetFile>, NamedSets)>,
    pub report: String,
}

enum Step {
    /// With whether only the sets are wanted.
    Unread(bool),
    Reading(Task<Result<Prepared>>),
    Prepared(Prepared),
    /// With the ports that it is for, its report, and the files of any new sets.
    OnTheCards(RuleUpdate, Vec<usize>, String, Option<Vec<SetFile>>),
}

struct Entry {
    step: Step,
    is_reload: bool,
    /// A signal has none.
    caller: Option<Caller>,
}

pub(super) struct Changes {
    /// The command line, from which a reload starts again.
    flags: Arc<Settings>,
    running: Arc<Settings>,
    /// Those of the sets in force.
    set_files: Vec<SetFile>,
    queue: VecDeque<Entry>,
    pub reloads: Reloads,
}

impl Changes {
    pub fn new(flags: &Settings, running: &Arc<Settings>) -> Self {
        let (flags, set_files) = (flags.clone().into(), running.set_files.clone());
        Self {
            flags,
            running: running.clone(),
            set_files,
            queue: VecDeque::new(),
            reloads: Reloads::default(),
        }
    }

    pub fn reload_on_signal(&mut self) {
        let only_sets = self.flags.config.is_none();
        let will_read = |entry: &Entry| matches!(entry.step, Step::Unread(it) if it == only_sets);
        if !self.queue.back().is_some_and(will_read) {
            self.queue.push_back(Entry {
                step: Step::Unread(only_sets),
                is_reload: true,
                caller: None,
            });
        }
    }

    pub fn reload(&mut self, only_sets: bool, caller: Caller) {
        let only_sets = only_sets || self.flags.config.is_none();
        if only_sets && self.set_files.is_empty() {
            let failure =
                Failure::usage("there is no file to reload", "start fwd with --config or --set");
            return caller.answer(Err(failure));
        }
        self.push(Step::Unread(only_sets), caller);
    }

    pub fn edit(&mut self, prepared: Result<Prepared>, caller: Caller) {
        match prepared {
            Ok(prepared) => self.push(Step::Prepared(prepared), caller),
            Err(failure) => caller.answer(Err(failure)),
        }
    }

    fn push(&mut self, step: Step, caller: Caller) {
        if self.queue.len() >= MOST_WAITING {
            let message = format!("{MOST_WAITING} changes are waiting already; try again later");
            return caller.answer(Err(Failure::Run(message)));
        }
        let is_reload = matches!(step, Step::Unread(_));
        self.queue.push_back(Entry { step, is_reload, caller: Some(caller) });
    }

    /// Moves the first change on.
    pub fn advance(&mut self, engine: &mut Engine, manager: &mut Manager) {
        let Some(entry) = self.queue.front_mut() else { return };
        if let Step::Unread(_) = entry.step {
            manager.notify_reloading();
        }
        let outcome = match &entry.step {
            Step::OnTheCards(update, ports, report, set_files) => match update.outcome() {
                Some(Ok(())) => {
                    set_files.iter().for_each(|files| self.set_files.clone_from(files));
                    Ok(with_closed_ports(report, ports, engine, &self.running))
                }
                Some(Err(error)) => Err(error.into()),
                None => return,
            },
            _ => match bring_to_cards(
                &mut entry.step,
                &self.flags,
                &self.running,
                &self.set_files,
                engine,
            ) {
                Ok(()) => return,
                Err(failure) => Err(failure),
            },
        };
        if entry.is_reload {
            self.reloads.count(outcome.is_ok());
            let report = match &outcome {
                Ok(report) => report.clone(),
                Err(failure) => format!("not reloaded, so the old rules stay: {failure}"),
            };
            output::note(&report);
            manager.notify(&format!("READY=1\nSTATUS={}", report.replace('\n', " ")));
        }
        if let Some(caller) = self.queue.pop_front().and_then(|entry| entry.caller) {
            caller.answer(outcome.map(|report| Answer::Lines(vec![report])));
        }
        if !self.queue.is_empty() {
            thread::current().unpark();
        }
    }
}

/// Takes those steps towards the cards that need no waiting.
fn bring_to_cards(
    step: &mut Step,
    flags: &Arc<Settings>,
    running: &Arc<Settings>,
    set_files: &[SetFile],
    engine: &mut Engine,
) -> Result<()> {
    if let Step::Unread(only_sets) = *step {
        let (flags, running, files) = (flags.clone(), running.clone(), set_files.to_vec());
        let read = move || if only_sets { read_sets(files) } else { read(&flags, &running) };
        *step = Step::Reading(Task::start("reload", read)?);
    }
    if let Step::Reading(task) = step
        && let Some(prepared) = task.poll()?
    {
        *step = Step::Prepared(prepared?);
    }
    if let Step::Prepared(Prepared { parts, sets, report }) = step {
        let ports = parts.iter().map(|&(port, _)| port).collect();
        let ((files, sets), parts) = (sets.take().unzip(), std::mem::take(parts));
        let update = match sets.filter(|sets| sets.len() + engine.sets().len() > 0) {
            Some(sets) => engine.change_sets(sets, parts),
            None => engine.change_rules(parts),
        };
        *step = Step::OnTheCards(update, ports, std::mem::take(report), files);
    }
    Ok(())
}

fn with_closed_ports(
    report: &str,
    ports: &[usize],
    engine: &Engine,
    settings: &Settings,
) -> String {
    let status = engine.ports();
    let closed = ports.iter().filter(|&&port| !status[port].is_connected);
    closed.fold(report.into(), |report, &port| {
        format!("{report}; {} is closed, and will open with that", settings.name(port))
    })
}

fn sizes(sets: &[(String, PrefixSet)]) -> String {
    let size = |(name, set): &(String, PrefixSet)| {
        format!("{name} ({} entries)", grouped(set.entries() as u64))
    };
    Vec::from_iter(sets.iter().map(size)).join(", ")
}

fn read_sets(files: Vec<SetFile>) -> Result<Prepared> {
    let sets = sets::read(&files, Some(READ_PATIENCE))?;
    let report = format!("reloaded the sets {}", sizes(&sets));
    Ok(Prepared { parts: Vec::new(), sets: Some((files, sets)), report })
}

fn read(flags: &Settings, old: &Settings) -> Result<Prepared> {
    let new = config::resolve(flags, Some(READ_PATIENCE))?;
    // Rules name queues, and belong to ports, so they mean something else once those differ.
    let layout = |settings: &Settings| {
        let entries =
            settings.entries.iter().map(|e| (e.name.clone(), e.queues, e.classes.clone()));
        let peers = Vec::from_iter((0..settings.ports.len()).map(|port| settings.peer(port)));
        (
            settings.ports.clone(),
            peers,
            settings.route.is_some(),
            settings.queues,
            entries.collect::<Vec<_>>(),
        )
    };
    if layout(old) != layout(&new) {
        let cause = "the file's ports, pairs, queues or classes have changed";
        return Err(Failure::usage(cause, "restart the forwarder to apply that"));
    }
    let mut report = format!("reloaded the rules of {}", old.names().join(", "));
    if !new.sets.is_empty() {
        report += &format!(", and the sets {}", sizes(&new.sets));
    }
    let keys = old.at_start().into_iter().zip(new.at_start());
    let mut later: Vec<&str> = keys.filter(|(old, new)| old != new).map(|(old, _)| old.0).collect();
    later.extend((old.next_hop != new.next_hop).then_some("next-hop"));
    if !later.is_empty() {
        report += &format!("; restart to apply {}", later.join(", "));
    }
    let changes = new.outlines.into_iter().map(|it| RuleChange::Set(it.rules.into()));
    Ok(Prepared {
        parts: changes.enumerate().collect(),
        sets: Some((new.set_files, new.sets)),
        report,
    })
}
