//! Moves the card from one set of entries to another, under traffic.
//!
//! New entries go in from the top level down, and then old ones come out from the bottom up. At
//! every step a frame's best match is its best old one or its best new one, so it meets no gap.

use std::collections::{BTreeSet, HashMap};

use super::cut::halves;
use super::entry::{Action, Entry};
use crate::rule::pattern::Pattern;
use crate::{Error, Result};

/// The two calls that change a card's tables.
pub(super) trait Card {
    type Flow;

    fn create(&mut self, entry: &Entry) -> Result<Self::Flow>;

    /// Empties `flow`, unless it fails.
    fn destroy(&mut self, flow: &mut Option<Self::Flow>) -> Result<()>;
}

/// A level and a pattern. The kernel merges two entries in one place, and both then deliver.
pub(super) type Place = (u8, Pattern);

struct Slot<F> {
    action: Action,
    users: usize,
    flow: Option<F>,
}

pub(super) struct Table<C: Card> {
    // Before the card, so that flows are destroyed before what they refer to.
    slots: HashMap<Place, Slot<C::Flow>>,
    /// Where the card may differ from what is wanted.
    unsettled: BTreeSet<Place>,
    pub card: C,
}

/// A failed change, and which of the new parts the card refused, if it was one of them.
pub(super) struct Failure {
    pub part: Option<usize>,
    pub error: Error,
}

impl<C: Card> Table<C> {
    pub fn new(card: C) -> Self {
        Self { slots: HashMap::new(), unsettled: BTreeSet::new(), card }
    }

    /// The entry as one pattern or, if an old entry that acts differently is in its place, as two.
    fn patterns_for(&self, entry: &Entry) -> Option<Vec<Pattern>> {
        let is_open = |pattern: &Pattern| {
            self.slots.get(&(entry.level, *pattern)).is_none_or(|slot| slot.action == entry.action)
        };
        if is_open(&entry.pattern) {
            return Some(vec![entry.pattern]);
        }
        halves(entry.pattern).find(|pair| pair.iter().all(is_open)).map(Vec::from)
    }

    pub fn blocks(&self, entry: &Entry) -> bool {
        self.patterns_for(entry).is_none()
    }

    /// Puts in the parts of `new` and takes out `old`, or does neither. Returns each part's places.
    pub fn change(
        &mut self,
        new: &[Vec<Entry>],
        old: &[&[Place]],
    ) -> Result<Vec<Vec<Place>>, Failure> {
        self.settle().map_err(|(_, error)| Failure { part: None, error })?;
        self.tidy();
        let mut added = Vec::with_capacity(new.len());
        self.recount(old.iter().copied().flatten(), -1);
        let outcome = self.claim(new, &mut added).and_then(|()| {
            self.settle().map_err(|(place, error)| Failure {
                part: added.iter().position(|places| places.contains(&place)),
                error,
            })
        });
        if let Err(mut failure) = outcome {
            self.recount(old.iter().copied().flatten(), 1);
            self.recount(added.iter().flatten(), -1);
            if let Err((_, second)) = self.settle() {
                let reason = format!("{}, and then {}", failure.error.reason(), second.reason());
                failure.error = Error::new(second.kind(), reason).with_remedy(
                    "old and new rules are mixed until a change succeeds; try again, or reopen \
                     the port",
                );
            } else {
                self.tidy();
            }
            return Err(failure);
        }
        self.tidy();
        Ok(added)
    }

    fn claim(&mut self, new: &[Vec<Entry>], added: &mut Vec<Vec<Place>>) -> Result<(), Failure> {
        for (part, entries) in new.iter().enumerate() {
            added.push(Vec::with_capacity(entries.len()));
            for entry in entries {
                let patterns = self.patterns_for(entry).ok_or_else(|| {
                    let reason = "the card cannot swap it for the old copy rule in one step";
                    let error = Error::config(reason, "remove the old rule first");
                    Failure { part: Some(part), error }
                })?;
                for place in patterns.into_iter().map(|pattern| (entry.level, pattern)) {
                    let vacant = Slot { action: entry.action, users: 0, flow: None };
                    self.slots.entry(place).or_insert(vacant).users += 1;
                    self.unsettled.insert(place);
                    added[part].push(place);
                }
            }
        }
        Ok(())
    }

    fn recount<'a>(&mut self, places: impl Iterator<Item = &'a Place>, by: isize) {
        for place in places {
            if let Some(slot) = self.slots.get_mut(place) {
                slot.users = slot.users.saturating_add_signed(by);
                self.unsettled.insert(*place);
            }
        }
    }

    /// Makes the card hold just the entries that have users.
    fn settle(&mut self) -> Result<(), (Box<Place>, Error)> {
        for place @ &(level, pattern) in &self.unsettled {
            if let Some(slot @ Slot { users: 1.., flow: None, .. }) = self.slots.get_mut(place) {
                let entry = Entry { level, pattern, action: slot.action };
                slot.flow =
                    Some(self.card.create(&entry).map_err(|error| (Box::new(*place), error))?);
            }
        }
        for place in self.unsettled.iter().rev() {
            if let Some(Slot { users: 0, flow: flow @ Some(_), .. }) = self.slots.get_mut(place) {
                self.card.destroy(flow).map_err(|error| (Box::new(*place), error))?;
            }
        }
        Ok(())
    }

    /// Forgets the empty slots of a settled table.
    fn tidy(&mut self) {
        for place in std::mem::take(&mut self.unsettled) {
            if self.slots.get(&place).is_some_and(|slot| slot.users == 0) {
                self.slots.remove(&place);
            }
        }
    }
}
