//! A port's rules, addresses and receive mode, kept in force by its device or by software.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use super::inbox::Inbox;
use super::table::Table;
use crate::common::error::quotable;
use crate::common::lock::lock;
use crate::rule::classifier::{Classifier, hidden};
use crate::rule::live::LiveRule;
use crate::rule::{Change, Placement, Policy, Steer, check_counts};
use crate::{Error, Filter, Receive, Result, Rule, RuleHits, RuleId, RuleStats};

/// A classifier is rebuilt with the rules after it once it has no more than this many times theirs.
const MERGE_RATIO: usize = 8;
/// How many rules that can never match one warning names.
const MOST_NAMED: usize = 3;

pub(super) struct RuleSet {
    state: Mutex<State>,
    pub device: Option<Arc<dyn Steer>>,
    inboxes: Vec<Arc<Inbox>>,
    /// Whether the kind of port has receive modes. Without them it takes all or nothing.
    selects: bool,
    /// Whether software must see every frame anyway, to choose its queue.
    spreads: bool,
    warnings: Mutex<VecDeque<String>>,
}

#[derive(Default)]
pub(super) struct State {
    pub policy: Policy,
    by_filter: HashMap<Filter, Arc<LiveRule>>,
    kernel_rules: usize,
    last_id: u64,
    pub in_software: bool,
    /// The table in force is the last. The others are freed here once no queue has them.
    tables: Vec<Arc<Table>>,
    /// The device's latest warning.
    caveat: Option<String>,
    /// The rules known to be hidden, and whether any may have become so since.
    reported: HashSet<RuleId>,
    is_unchecked: bool,
}

impl State {
    /// How many rules would feed the kernel with this one added, if it may be.
    fn check_room(&self, rule: &Rule) -> Result<usize> {
        if let Some(earlier) = self.by_filter.get(rule.filter()) {
            return Err(rule.hidden_by(earlier));
        }
        let kernel_rules = self.kernel_rules + usize::from(rule.feeds_kernel());
        check_counts(self.policy.rules.len() + 1, kernel_rules).map(|()| kernel_rules)
    }

    fn index(&mut self) {
        let rules = &self.policy.rules;
        self.by_filter = rules.iter().map(|rule| (rule.filter().clone(), rule.clone())).collect();
        self.kernel_rules = rules.iter().filter(|rule| rule.feeds_kernel()).count();
    }

    fn admit(&mut self, rule: Rule) -> Arc<LiveRule> {
        self.last_id += 1;
        LiveRule::new(rule.with_id(RuleId(self.last_id)))
    }

    /// The warning for the rules that have come to be hidden.
    fn newly_hidden(&mut self) -> Option<String> {
        let rules = &self.policy.rules;
        if !std::mem::take(&mut self.is_unchecked) || rules.len() < 2 {
            return None;
        }
        let all =
            rules.iter().zip(hidden(rules)).filter_map(|(rule, by)| Some((rule, &rules[by?])));
        let all: Vec<_> = all.collect();
        let known = std::mem::replace(&mut self.reported, all.iter().map(|it| it.0.id()).collect());
        let new: Vec<_> = all.iter().filter(|(rule, _)| !known.contains(&rule.id())).collect();
        let quoted = |rule: &Rule| quotable(&rule.to_string());
        let named = new.iter().take(MOST_NAMED).map(|(rule, by)| {
            format!("rule `{}` can never match, since `{}` comes first", quoted(rule), quoted(by))
        });
        let more =
            (new.len() > MOST_NAMED).then(|| format!("nor can {} more", new.len() - MOST_NAMED));
        (!new.is_empty()).then(|| Vec::from_iter(named.chain(more)).join("; "))
    }
}

impl RuleSet {
    /// The device has the first policy already, or lets in what software needs for it.
    pub fn new(
        policy: Policy,
        (device, has_rules): (Option<Arc<dyn Steer>>, bool),
        inboxes: Vec<Arc<Inbox>>,
        selects: bool,
        spreads: bool,
    ) -> Self {
        let last_id = policy.rules.len() as u64;
        let mut state = State {
            policy,
            last_id,
            in_software: !has_rules,
            is_unchecked: true,
            ..State::default()
        };
        state.index();
        let (state, warnings) = (Mutex::new(state), Mutex::default());
        let this = Self { state, device, inboxes, selects, spreads, warnings };
        let mut state = this.state();
        let mutes = !selects && state.policy.receive == Receive::None;
        // A card leaves nothing to software without cause.
        if state.in_software
            && (spreads || mutes || this.has_modes() || !state.policy.rules.is_empty())
        {
            this.publish(&mut state, Change::Any, false);
        }
        drop(state);
        this
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Whether the mode and the addresses can change.
    pub fn has_modes(&self) -> bool {
        self.device.as_ref().is_some_and(|device| device.check_mode(Receive::None).is_some())
    }

    /// It does not wait for a change that is under way.
    pub fn take_warning(&self) -> Option<String> {
        let waiting = lock(&self.warnings).pop_front();
        waiting.or_else(|| {
            let mut state = self.state.try_lock().ok()?;
            free_unused(&mut state.tables);
            state.newly_hidden()
        })
    }

    pub fn insert(&self, position: usize, rule: Rule) -> Result<RuleId> {
        let state = &mut *self.state();
        let (count, kernel_rules) = (state.policy.rules.len(), state.check_room(&rule)?);
        let (rule, position) = (state.admit(rule), position.min(count));
        state.policy.rules.insert(position, rule.clone());
        let change = if position == count { Change::Appended(&rule) } else { Change::Any };
        self.enforce(state, change, |policy| drop(policy.rules.remove(position)))?;
        state.kernel_rules = kernel_rules;
        state.by_filter.insert(rule.filter().clone(), rule.clone());
        Ok(rule.id())
    }

    pub fn check(&self, rule: &Rule) -> Result<()> {
        self.state().check_room(rule).map(drop)
    }

    pub fn remove(&self, rule: &Rule) -> Result<()> {
        let state = &mut *self.state();
        let found = state.by_filter.get(rule.filter()).filter(|live| ****live == *rule);
        let is_it = |other: &Arc<LiveRule>| found.is_some_and(|found| Arc::ptr_eq(found, other));
        let position = state.policy.rules.iter().position(is_it);
        self.remove_at(state, position.ok_or_else(|| rule.blame(no_such_rule()))?)
    }

    pub fn remove_by_id(&self, id: RuleId) -> Result<()> {
        let state = &mut *self.state();
        let position = state.policy.rules.iter().position(|rule| rule.id() == id);
        self.remove_at(state, position.ok_or_else(no_such_rule)?)
    }

    fn remove_at(&self, state: &mut State, position: usize) -> Result<()> {
        let rule = state.policy.rules.remove(position);
        self.enforce(state, Change::Removed(&rule), |policy| {
            policy.rules.insert(position, rule.clone())
        })?;
        state.kernel_rules -= usize::from(rule.feeds_kernel());
        state.by_filter.remove(rule.filter());
        Ok(())
    }

    /// A rule that the port has already keeps its handle and its counts.
    pub fn replace(&self, rules: Vec<Rule>) -> Result<()> {
        let state = &mut *self.state();
        let live = |rule: Rule| {
            let kept = state.by_filter.get(rule.filter()).filter(|live| ****live == rule).cloned();
            kept.unwrap_or_else(|| state.admit(rule))
        };
        let new = rules.into_iter().map(live).collect();
        let old = std::mem::replace(&mut state.policy.rules, new);
        self.enforce(state, Change::Any, |policy| policy.rules = old)?;
        state.index();
        Ok(())
    }

    /// Changes the mode or the addresses.
    pub fn edit(&self, edit: impl FnOnce(&mut Policy) -> Result<()>) -> Result<()> {
        let state = &mut *self.state();
        let mut new = state.policy.clone();
        edit(&mut new)?;
        let old = std::mem::replace(&mut state.policy, new);
        self.enforce(state, Change::Any, |policy| *policy = old)
    }

    /// Puts the state's policy in force, or has `undo` bring back the one that still is.
    fn enforce(
        &self,
        state: &mut State,
        change: Change<'_>,
        undo: impl FnOnce(&mut Policy),
    ) -> Result<()> {
        let (was_in_software, tables) = (state.in_software, state.tables.last().cloned());
        let outcome = self.place(state, change);
        if outcome.is_err() {
            undo(&mut state.policy);
            let is_same =
                |old: &Arc<Table>| state.tables.last().is_some_and(|now| Arc::ptr_eq(now, old));
            if !state.tables.is_empty() && !tables.as_ref().is_some_and(is_same) {
                self.publish(state, Change::Any, !was_in_software);
            }
        }
        state.is_unchecked = true;
        free_unused(&mut state.tables);
        outcome
    }

    fn place(&self, state: &mut State, change: Change<'_>) -> Result<()> {
        // One more rule cannot make the rest fit.
        let is_hopeless = state.in_software && matches!(change, Change::Appended(_));
        let may_fit = !self.spreads && !is_hopeless;
        let placement = match self.device.as_ref().filter(|_| may_fit) {
            Some(device) => device
                .install(&state.policy, if state.in_software { Change::Any } else { change })?,
            None => Placement::Software(None),
        };
        let Placement::Software(why) = placement else {
            if std::mem::take(&mut state.in_software) {
                state.caveat = None;
                self.publish(state, Change::Any, true);
            }
            return Ok(());
        };
        // Software is ready before the device lets in what only it can judge.
        self.publish(state, if state.in_software { change } else { Change::Any }, false);
        if let Some(device) = &self.device {
            let leaving = state.policy.rules.iter().filter(|_| !state.in_software);
            let counted: Vec<_> =
                leaving.filter_map(|rule| Some((rule, device.hits(rule)?))).collect();
            let caveat = device.funnel(&state.policy)?;
            counted.into_iter().for_each(|(rule, hits)| rule.carry(hits));
            let news = caveat.clone().filter(|_| caveat != state.caveat);
            lock(&self.warnings).extend(why.filter(|_| !state.in_software).into_iter().chain(news));
            state.caveat = caveat;
        }
        state.in_software = true;
        Ok(())
    }

    fn publish(&self, state: &mut State, change: Change<'_>, is_last: bool) {
        let Policy { rules, receive, macs } = &state.policy;
        let mut classifiers = match (change, state.tables.last()) {
            (Change::Appended(_), Some(table)) => table.classifiers.clone(),
            _ => Vec::new(),
        };
        let mut kept: usize = classifiers.iter().map(|it| it.rules.len()).sum();
        while let Some(merged) =
            classifiers.pop_if(|it| it.rules.len() <= MERGE_RATIO * (rules.len() - kept))
        {
            kept -= merged.rules.len();
        }
        if let fresh @ [_, ..] = &rules[kept..] {
            fresh.iter().for_each(|rule| rule.prepare(self.inboxes.len()));
            classifiers.push(Arc::new(Classifier::new(fresh.into())));
        }
        let receive =
            if self.selects || *receive == Receive::None { *receive } else { Receive::All };
        let table = Arc::new(Table { classifiers, receive, macs: macs.clone(), is_last });
        // Any queue may be handed frames by the first that has the table.
        self.inboxes.iter().for_each(|inbox| inbox.enter_software());
        self.inboxes.iter().for_each(|inbox| inbox.publish(&table));
        state.tables.push(table);
    }

    fn hits_of(&self, state: &State, rule: &LiveRule) -> Option<RuleHits> {
        let device = self.device.as_ref().filter(|_| !state.in_software);
        let mut hits = device.map_or(Some(RuleHits::default()), |device| device.hits(rule))?;
        hits += rule.hits();
        Some(hits)
    }

    pub fn hits(&self, id: RuleId) -> Result<Option<RuleHits>> {
        let state = self.state();
        let rule = state.policy.rules.iter().find(|rule| rule.id() == id);
        Ok(self.hits_of(&state, rule.ok_or_else(no_such_rule)?))
    }

    /// `None` while a change is under way.
    pub fn try_hits(&self) -> Option<Vec<(RuleId, Option<RuleHits>)>> {
        let state = self.state.try_lock().ok()?;
        Some(state.policy.rules.iter().map(|it| (it.id(), self.hits_of(&state, it))).collect())
    }

    pub fn stats(&self) -> Vec<RuleStats> {
        let state = self.state();
        let rules = &state.policy.rules;
        let stats = |(rule, hidden_by): (&Arc<LiveRule>, Option<usize>)| {
            let hits = self.hits_of(&state, rule);
            let hidden_by = hidden_by.map(|earlier| rules[earlier].id());
            RuleStats { id: rule.id(), rule: Rule::clone(rule), hits, hidden_by }
        };
        rules.iter().zip(hidden(rules)).map(stats).collect()
    }
}

fn free_unused(tables: &mut Vec<Arc<Table>>) {
    // The inboxes hold the one in force.
    tables.retain(|table| Arc::strong_count(table) > 1);
}

fn no_such_rule() -> Error {
    Error::config("the port has no such rule", "give one that it lists")
}
