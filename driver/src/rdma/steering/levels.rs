//! Gives entries priorities. A card has 16 and keeps no order within one, so an entry goes just
//! below the earlier ones that overlap it and act differently. Unrelated entries share a level.

use std::array;
use std::collections::HashMap;

use super::entry::{Action, Entry};
use crate::rule::pattern::{Bits, Pattern};

/// A group smaller than this is searched without an index.
const FEW: usize = 32;
/// Bounds the memory of a group's indexes.
const MOST_INDEXES: usize = 16;

/// The entries so far, grouped by mask, so that finding a level takes a step for each mask rather
/// than for each entry.
#[derive(Default)]
pub(super) struct Levels {
    groups: HashMap<Bits, Group>,
}

#[derive(Default)]
struct Group {
    members: Vec<(Bits, u8, Action)>,
    /// For a part of the mask, the members by their value under that part.
    indexes: HashMap<Bits, HashMap<Bits, Deepest>>,
}

/// Enough about some entries to place any action below those that differ from it.
#[derive(Default)]
struct Deepest {
    /// The action of the deepest entry, and the level below it.
    action: Option<Action>,
    below: u8,
    /// The level below all entries with other actions than that.
    below_others: u8,
}

impl Deepest {
    fn add(&mut self, level: u8, action: Action) {
        if self.action == Some(action) {
            self.below = self.below.max(level + 1);
        } else if level < self.below {
            self.below_others = self.below_others.max(level + 1);
        } else {
            *self = Self { action: Some(action), below: level + 1, below_others: self.below };
        }
    }

    fn level_for(&self, action: Action) -> u8 {
        if self.action == Some(action) { self.below_others } else { self.below }
    }
}

fn under(bits: &Bits, mask: &Bits) -> Bits {
    array::from_fn(|n| bits[n] & mask[n])
}

impl Group {
    fn level_for(&mut self, mask: &Bits, pattern: &Pattern, action: Action) -> u8 {
        let shared = under(mask, &pattern.mask);
        let wanted = under(&pattern.value, &shared);
        let may_index = self.indexes.len() < MOST_INDEXES || self.indexes.contains_key(&shared);
        if self.members.len() < FEW || !may_index {
            let rivals = self
                .members
                .iter()
                .filter(|(value, _, other)| under(value, &shared) == wanted && *other != action);
            return rivals.map(|(_, level, _)| level + 1).max().unwrap_or(0);
        }
        let index = self.indexes.entry(shared).or_insert_with(|| {
            let mut index = HashMap::<Bits, Deepest>::new();
            for (value, level, action) in &self.members {
                index.entry(under(value, &shared)).or_default().add(*level, *action);
            }
            index
        });
        index.get(&wanted).map_or(0, |deepest| deepest.level_for(action))
    }
}

impl Levels {
    /// The first level at which this entry yields to all earlier ones.
    pub fn level_for(&mut self, pattern: &Pattern, action: Action) -> u8 {
        let groups = self.groups.iter_mut();
        groups.map(|(mask, group)| group.level_for(mask, pattern, action)).max().unwrap_or(0)
    }

    pub fn add(&mut self, &Entry { level, pattern, action }: &Entry) {
        let group = self.groups.entry(pattern.mask).or_default();
        group.members.push((pattern.value, level, action));
        for (shared, index) in &mut group.indexes {
            index.entry(under(&pattern.value, shared)).or_default().add(level, action);
        }
    }
}
