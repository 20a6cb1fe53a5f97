//! Turns rules, a receive mode and addresses into entries. Nothing here touches a device.
//!
//! Rules take levels from the top, and the receive mode the last ones before the copies. So a rule
//! can be added after the others, or removed, without moving any other entry.

use std::sync::Arc;

use super::cut::cut;
use super::entry::{Action, COPY_LEVEL, Entry, QueueSet};
use super::layout::Layout;
use super::levels::Levels;
use crate::error::quotable;
use crate::rule::pattern::{self, Field, Pattern};
use crate::{Error, MacAddr, Receive, Result, Rule};

/// The most entries of one port.
const MAX_ENTRIES: usize = 131_072;
/// The most pieces that copy rules may cut one rule, or the receive mode, into.
const MAX_PIECES: usize = 16_384;

/// Whether an entry must go elsewhere, as the card has an old one in its very place.
pub(super) type Blocked<'a> = &'a dyn Fn(&Entry) -> bool;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Drop,
    /// Without `queues`, the frame's class chooses.
    Deliver {
        queues: Option<QueueSet>,
        mark: Option<u32>,
    },
}

/// One alternative of a rule or of the receive mode.
#[derive(Clone, Copy)]
struct Clause {
    pattern: Pattern,
    outcome: Outcome,
    copies: bool,
}

pub(super) struct Plan {
    /// The entries of each rule, then those of the receive mode.
    pub parts: Vec<Vec<Entry>>,
    pub planner: Planner,
}

/// Places rules one after another. It never forgets one, which wastes room but does no harm.
pub(super) struct Planner {
    layout: Arc<Layout>,
    /// Spends entries to save levels.
    flat: bool,
    copy_rules: Vec<(Rule, Vec<Clause>)>,
    levels: Levels,
    free_levels: u8,
    free_entries: usize,
    out_of_levels: bool,
}

pub(super) fn plan(
    layout: &Arc<Layout>,
    rules: &[Rule],
    (receive, macs): (Receive, &[MacAddr]),
    blocked: Blocked<'_>,
) -> Result<Plan> {
    layout.check(receive)?;
    let mut planner = Planner::new(layout, false);
    let parts = match planner.place_all(rules, receive, macs, blocked) {
        Err(error) if planner.out_of_levels => {
            planner = Planner::new(layout, true);
            let second = planner.place_all(rules, receive, macs, blocked);
            second.map_err(|later| if planner.out_of_levels { later } else { error })
        }
        first => first,
    }?;
    Ok(Plan { parts, planner })
}

impl Planner {
    pub fn new(layout: &Arc<Layout>, flat: bool) -> Self {
        Self {
            layout: layout.clone(),
            flat,
            copy_rules: Vec::new(),
            levels: Levels::default(),
            free_levels: COPY_LEVEL,
            free_entries: MAX_ENTRIES,
            out_of_levels: false,
        }
    }

    fn place_all(
        &mut self,
        rules: &[Rule],
        receive: Receive,
        macs: &[MacAddr],
        blocked: Blocked<'_>,
    ) -> Result<Vec<Vec<Entry>>> {
        // The mode comes after every copy rule, but is placed first to learn how deep it is.
        for rule in rules.iter().filter(|rule| rule.copies) {
            self.copy_rules.push((rule.clone(), self.clauses(rule)?));
        }
        let mode = self.place(self.mode_clauses(receive, macs), &|_| false);
        let mut mode = mode.map_err(|error| error.about(&format!("receive={receive}")))?;
        let taking = |entry: &&mut Entry| entry.level < COPY_LEVEL;
        self.free_levels -= mode.iter_mut().filter(taking).map(|e| e.level + 1).max().unwrap_or(0);
        mode.iter_mut().filter(taking).for_each(|entry| entry.level += self.free_levels);
        (self.levels, self.copy_rules) = Default::default();

        rules.iter().map(|rule| self.append(rule, blocked)).chain([Ok(mode)]).collect()
    }

    /// Places a rule after the others. A copy rule outdates the entries of the receive mode.
    pub fn append(&mut self, rule: &Rule, blocked: Blocked<'_>) -> Result<Vec<Entry>> {
        let clauses = self.clauses(rule)?;
        let entries = self.place(clauses.clone(), blocked).map_err(|error| rule.blame(error))?;
        if rule.copies {
            self.copy_rules.push((rule.clone(), clauses));
        }
        Ok(entries)
    }

    fn clauses(&self, rule: &Rule) -> Result<Vec<Clause>> {
        let queues = rule.queues.as_ref().map(|queues| queues.iter().copied().collect());
        let queues = queues.or(self.layout.only_class());
        let delivery = Outcome::Deliver { queues, mark: rule.mark };
        let outcome = if rule.discards { Outcome::Drop } else { delivery };
        let patterns = pattern::alternatives(rule.filter())?.into_iter();
        Ok(patterns.map(|pattern| Clause { pattern, outcome, copies: rule.copies }).collect())
    }

    fn mode_clauses(&self, receive: Receive, macs: &[MacAddr]) -> Vec<Clause> {
        let outcome = Outcome::Deliver { queues: self.layout.only_class(), mark: None };
        let clause = |pattern, copies| Clause { pattern, outcome, copies };
        match receive {
            Receive::Own => {
                let own = macs.iter().map(|&mac| clause(Pattern::mac(Field::DST_MAC, mac), false));
                own.chain([clause(Pattern::multicast(), true)]).collect()
            }
            Receive::All => vec![clause(Pattern::ANY, false)],
            Receive::Copy => vec![clause(Pattern::ANY, true)],
            Receive::None => Vec::new(),
        }
    }

    fn place(&mut self, clauses: Vec<Clause>, blocked: Blocked<'_>) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for clause in self.leave_room_for_copies(clauses)? {
            for (pattern, action) in self.actions(clause) {
                self.free_entries = self.free_entries.checked_sub(1).ok_or_else(|| {
                    let reason = format!("the port would need over {MAX_ENTRIES} table entries");
                    Error::config(reason, "use fewer rules, or name their protocols and queues")
                })?;
                let mut entry = Entry { level: COPY_LEVEL, pattern, action };
                if !clause.copies {
                    entry.level = self.levels.level_for(&pattern, action);
                    while entry.level < COPY_LEVEL && blocked(&entry) {
                        entry.level += 1;
                    }
                    self.check_level(entry.level)?;
                    self.levels.add(&entry);
                }
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    fn check_level(&mut self, level: u8) -> Result<()> {
        self.out_of_levels = level >= self.free_levels;
        if self.out_of_levels {
            return Err(Error::config(
                format!("the rules before it take all {} priority levels", self.free_levels),
                "a rule goes below each earlier one that overlaps it and acts differently, so \
                 make fewer overlap",
            ));
        }
        Ok(())
    }

    /// A clause's entries, of which the first match counts. Those of a copy do not overlap.
    fn actions(&self, Clause { pattern, outcome, copies }: Clause) -> Vec<(Pattern, Action)> {
        let Outcome::Deliver { queues, mark } = outcome else {
            return vec![(pattern, Action::Drop)];
        };
        let classes = match queues {
            Some(queues) => vec![(pattern, queues)],
            None => self.layout.by_class(pattern, copies),
        };
        let by_hash = |(part, queues)| self.layout.by_hash(part, queues, self.flat || copies);
        let parts = classes.into_iter().flat_map(by_hash);
        parts.map(|(part, to)| (part, Action::Deliver { to, mark })).collect()
    }

    /// Cuts the earlier copy rules out of `clauses`.
    fn leave_room_for_copies(&self, mut clauses: Vec<Clause>) -> Result<Vec<Clause>> {
        for (rule, holes) in &self.copy_rules {
            let refuse = |reason: &str, remedy: &str| {
                let rule = quotable(&rule.to_string());
                Err(Error::config(format!("it overlaps `{rule}`, and {reason}"), remedy))
            };
            for hole in holes {
                let in_the_way = |clause: &mut Clause| {
                    clause.pattern.overlaps(&hole.pattern)
                        && !(clause.copies && clause.outcome == hole.outcome)
                };
                for clause in clauses.extract_if(.., in_the_way).collect::<Vec<_>>() {
                    let remains = cut(&clause.pattern, &hole.pattern);
                    if remains.untagged {
                        return refuse(
                            "a card cannot match just untagged frames",
                            "leave the VLAN test out of the copy rule, or use receive=none",
                        );
                    }
                    if remains.fragments.is_some() && clause.outcome != hole.outcome {
                        return refuse(
                            "a card cannot keep fragments apart from the copied ports",
                            "give both the same queues and mark, or use receive=none",
                        );
                    }
                    clauses
                        .extend(remains.pieces.iter().map(|&pattern| Clause { pattern, ..clause }));
                    // The fragments arrive as they should, and the kernel gets them too.
                    clauses.extend(remains.fragments.map(|pattern| Clause { pattern, ..*hole }));
                    if clauses.len() > MAX_PIECES {
                        return refuse(
                            &format!("the copy rules cut it into over {MAX_PIECES} pieces"),
                            "use fewer or simpler copy rules, or receive=none",
                        );
                    }
                }
            }
        }
        Ok(clauses)
    }
}
