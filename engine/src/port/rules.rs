//! Changing the rules of several ports: on all of them, or on none.
//!
//! The engine keeps each port's current rules itself. A closed port takes a change on paper, and
//! is opened with the result. The workers get their new programs before the ports get their shares,
//! so that a rule which moves from one to the other is never missing from both.

use std::sync::{Arc, OnceLock};

use ringport::forwarding::Reader;
use ringport::{ErrorKind, Features, Port, PortBuilder, Receive, Rule};

use super::book::{RuleBook, Rules};
use crate::broker::program::Scope;
use crate::broker::set::Sets;
use crate::error::{Error, Result};
use crate::host::threads::Task;

/// One port's part in [`Engine::change_rules`](crate::Engine::change_rules).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RuleChange {
    /// Adds a rule after the others.
    Add(Rule),
    /// Removes a rule that the port has.
    Remove(Rule),
    /// Replaces all of the port's rules, those of its spec included.
    Set(Arc<[Rule]>),
    /// Adds a rule so that this many others come before it, or all if there are fewer.
    Insert(usize, Rule),
}

/// A change of rules that has been asked for. Dropping this does not cancel it.
#[derive(Clone, Debug)]
pub struct RuleUpdate(pub(crate) Arc<OnceLock<Result<()>>>);

impl RuleUpdate {
    /// How the change went, once it has ended. After an error the old rules are in force.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.0.get().cloned()
    }

    pub(crate) fn end(&self, outcome: Result<()>) {
        self.0.get_or_init(|| outcome);
    }
}

/// A change that waits for its turn.
pub struct Request {
    pub update: RuleUpdate,
    pub parts: Vec<(usize, RuleChange)>,
    /// In place of all the engine's.
    pub sets: Option<Sets>,
}

/// A change that is under way, with what rules can name after it.
pub struct Change {
    pub update: RuleUpdate,
    pub scope: Scope,
    pub reader: Reader,
    pub step: Step,
}

pub enum Step {
    Compiling(Task<Result<Arc<[Target]>>>),
    OnTheCards(Arc<[Target]>, Task<std::result::Result<(), Refused>>),
}

/// One port's part in a change.
pub struct Target {
    pub number: usize,
    /// `None` keeps the rules, and divides and compiles them anew.
    pub change: Option<RuleChange>,
    pub spec: String,
    /// `None` while it is closed.
    pub port: Option<Arc<Port>>,
    /// The port with no rules at all.
    pub builder: PortBuilder,
    pub features: Features,
    pub receive: Receive,
    pub old: RuleBook,
    /// Empty until it is compiled.
    pub new: RuleBook,
}

pub struct Refused {
    pub error: Error,
    /// Ports that would not go back to their old rules, and so must be closed.
    pub stuck: Vec<usize>,
}

impl Target {
    fn refusal(&self, cause: String, remedy: &str) -> Error {
        Error::config(format!("{}: {cause}", self.spec), remedy)
    }

    fn changed_rules(&self) -> Result<Rules> {
        let old = &self.old.rules;
        let inserted = |place: usize, rule| {
            let (before, after) = old.split_at(place.min(old.len()));
            before.iter().chain([rule]).chain(after).cloned().collect()
        };
        Ok(match &self.change {
            None => old.clone(),
            Some(RuleChange::Add(rule)) => inserted(usize::MAX, rule),
            Some(RuleChange::Insert(place, rule)) => inserted(*place, rule),
            Some(RuleChange::Set(rules)) => rules.clone(),
            Some(RuleChange::Remove(rule)) if old.contains(rule) => {
                old.iter().filter(|&other| other != rule).cloned().collect()
            }
            Some(RuleChange::Remove(rule)) => {
                let cause = format!("the port has no such rule as `{rule}`");
                return Err(self.refusal(cause, "give one that it lists"));
            }
        })
    }

    /// The change, if the port can take it as it is, which is quicker than taking a whole new list.
    fn direct_change(&self) -> Option<&RuleChange> {
        self.change.as_ref().filter(|_| self.old.is_all_on_port() && self.new.is_all_on_port())
    }

    fn compile(&mut self, reader: Reader, scope: &Scope) -> Result<()> {
        let book = self.old.rewritten(self.changed_rules()?, self.receive, reader, scope);
        self.new = book.map_err(|error| error.about(&self.spec))?;
        let with =
            |rules: &mut dyn Iterator<Item = &Rule>| self.builder.clone().rules(rules.cloned());
        let needed = match self.direct_change() {
            Some(RuleChange::Add(rule)) if self.port.is_some() => {
                let twin = self.old.rules.iter().find(|other| other.filter() == rule.filter());
                with(&mut twin.into_iter().chain([rule])).outline()?.required
            }
            Some(RuleChange::Remove(_)) => Features::empty(),
            _ if self.new.share == self.old.share => Features::empty(),
            _ => with(&mut self.new.share.iter()).outline()?.required,
        };
        if (needed - self.features).contains(Features::RX_MARK) {
            let cause = "`mark` needs the feature rx-mark".into();
            return Err(self.refusal(cause, "start the port with require=rx-mark"));
        }
        Ok(())
    }

    fn make(&self) -> Result<()> {
        let Some(port) = &self.port else { return Ok(()) };
        let made = match self.direct_change() {
            _ if self.new.share == self.old.share => Ok(()),
            Some(RuleChange::Add(rule)) => port.add_rule(rule.clone()),
            Some(RuleChange::Remove(rule)) => port.remove_rule(rule),
            _ => port.set_rules(self.new.share.iter().cloned()),
        };
        match made {
            Err(error) if error.kind() == ErrorKind::Removed => {
                Ok(self.builder.clone().rules(self.new.share.iter().cloned()).check()?)
            }
            made => Ok(made?),
        }
    }

    fn undo(&self) -> ringport::Result<()> {
        let changed = self.port.as_ref().filter(|port| port.rules() != *self.old.share);
        changed.map_or(Ok(()), |port| port.set_rules(self.old.share.iter().cloned()))
    }
}

/// Makes every check that needs no card, and touches no port. It can take long.
pub fn compile(mut targets: Vec<Target>, reader: Reader, scope: &Scope) -> Result<Arc<[Target]>> {
    targets.iter_mut().try_for_each(|target| target.compile(reader, scope))?;
    Ok(targets.into())
}

/// Gives the ports their shares. It can take long.
pub fn make(targets: &[Target]) -> std::result::Result<(), Refused> {
    for (turn, target) in targets.iter().enumerate() {
        if let Err(error) = target.make() {
            let stuck = targets[..=turn].iter().filter(|target| target.undo().is_err());
            return Err(Refused { error, stuck: stuck.map(|target| target.number).collect() });
        }
    }
    Ok(())
}
