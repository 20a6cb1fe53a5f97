//! Moves the card from one set of entries to another, under traffic.
//!
//! New entries go in from the top level down, and then old ones come out from the bottom up. At
//! every step a frame's best match is its best old one or its best new one, so it meets no gap.

use std::collections::{BTreeSet, HashMap};

use super::cut::halves;
use super::entry::Entry;
use crate::rule::pattern::Pattern;
use crate::{Error, Result};

/// The two calls that change a card's tables.
pub(super) trait Card {
    type Flow;

    fn create(&mut self, entry: &Entry) -> Result<Self::Flow>;

    /// Empties `flow`, unless it fails.
    fn destroy(&mut self, flow: &mut Option<Self::Flow>) -> Result<()>;
}

/// An entry's level, by which places sort, and its slot.
pub(super) type Place = (u8, usize);

struct Slot<F> {
    entry: Entry,
    users: usize,
    flow: Option<F>,
}

pub(super) struct Table<C: Card> {
    slots: Vec<Slot<C::Flow>>,
    vacant: Vec<usize>,
    /// The kernel merges two entries of one level and pattern, and both then deliver.
    taken: HashMap<(u8, Pattern), usize>,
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
        let (taken, unsettled) = Default::default();
        Self { slots: Vec::new(), vacant: Vec::new(), taken, unsettled, card }
    }

    /// The entry as one pattern or, if an old entry that acts differently is in its place, as two.
    fn patterns_for(&self, entry: &Entry) -> Option<Vec<Pattern>> {
        let is_open = |pattern: &Pattern| {
            let slot = self.taken.get(&(entry.level, *pattern));
            slot.is_none_or(|&slot| self.slots[slot].entry.action == entry.action)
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
                let places =
                    patterns.into_iter().map(|pattern| self.place(Entry { pattern, ..*entry }));
                added[part].extend(places);
            }
        }
        Ok(())
    }

    /// Adds a user to the entry's slot, which is made if need be.
    fn place(&mut self, entry: Entry) -> Place {
        let slot = *self.taken.entry((entry.level, entry.pattern)).or_insert_with(|| {
            let slot = self.vacant.pop().unwrap_or_else(|| {
                self.slots.push(Slot { entry, users: 0, flow: None });
                self.slots.len() - 1
            });
            self.slots[slot].entry = entry;
            slot
        });
        self.recount([&(entry.level, slot)], 1);
        (entry.level, slot)
    }

    fn recount<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>, by: isize) {
        for &place in places {
            let users = &mut self.slots[place.1].users;
            *users = users.saturating_add_signed(by);
            self.unsettled.insert(place);
        }
    }

    /// Makes the card hold just the entries that have users.
    fn settle(&mut self) -> Result<(), (Place, Error)> {
        for &place in &self.unsettled {
            if let Slot { users: 1.., flow: flow @ None, entry } = &mut self.slots[place.1] {
                *flow = Some(self.card.create(entry).map_err(|error| (place, error))?);
            }
        }
        for &place in self.unsettled.iter().rev() {
            if let Slot { users: 0, flow: flow @ Some(_), .. } = &mut self.slots[place.1] {
                self.card.destroy(flow).map_err(|error| (place, error))?;
            }
        }
        Ok(())
    }

    /// Frees the unused slots of a settled table.
    fn tidy(&mut self) {
        for (level, slot) in std::mem::take(&mut self.unsettled).into_iter().rev() {
            if self.slots[slot].users == 0 {
                self.taken.remove(&(level, self.slots[slot].entry.pattern));
                self.vacant.push(slot);
            }
        }
    }
}
