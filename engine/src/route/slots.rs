//! What each slot of the forwarding table stands for, and working out its word from the kernel's state.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::fib::{Action, BUCKETS, Fib, GROUPS, OVERFLOW_SLOT, SLOTS};
use super::host::{Host, Interface};
use super::netlink::{Hop, Neighbour, Object, Route, Table, Way};
use super::trie::{Allocator, Leaf};

const FIRST_SLOT: usize = OVERFLOW_SLOT as usize + 1;

/// Hops with their weights, and the route's MTU or 0.
type Choice = (Vec<(Hop, u32)>, u16);

/// What routes lead through.
#[derive(Default)]
pub struct Paths {
    pub host: Host,
    pub objects: HashMap<u32, Object>,
    /// Those on ports.
    pub neighbours: HashMap<Hop, Neighbour>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Target {
    /// All the routes of a prefix of this family, the best first.
    Routes(usize, Arc<[Route]>),
    Hop(Hop),
}

struct Entry {
    target: Target,
    /// `None` for routes of which none can be used, so that a shorter prefix takes over.
    action: Option<Action>,
    /// The neighbour that it sends to itself, or the slots that its group does.
    hop: Option<Hop>,
    members: Vec<u32>,
    group: Option<u32>,
}

pub struct Slots {
    fib: Arc<Fib>,
    entries: Vec<Option<Entry>>,
    by_target: HashMap<Target, u32>,
    numbers: Allocator,
    groups: Allocator,
    pub is_full: bool,
    has_new_group: bool,
}

impl Paths {
    /// The hops of the best route that can be used, and its MTU; or what is done instead.
    fn best(&self, family: usize, routes: &[Route]) -> Option<Result<Choice, Action>> {
        routes.iter().find_map(|route| {
            let mut hops = match &route.way {
                _ if route.rank.0 == Table::Special => return Some(Err(Action::OtherPath)),
                Way::Hops(_) if route.joins => {
                    let siblings = routes.iter().filter(|it| it.joins && it.rank == route.rank);
                    let hops = siblings.filter_map(|it| {
                        if let Way::Hops(hops) = &it.way { Some(hops) } else { None }
                    });
                    hops.flatten().copied().collect()
                }
                Way::Hops(hops) => hops.clone(),
                Way::Object(id) => match self.hops_of(*id) {
                    Some(hops) => hops,
                    None => return Some(Err(Action::Blackhole)),
                },
                Way::Own => return Some(Err(Action::Own)),
                Way::Blackhole => return Some(Err(Action::Blackhole)),
                Way::Unreachable => return Some(Err(Action::NoRoute)),
                Way::Martian => return Some(Err(Action::Martian)),
            };
            let interface =
                |hop: &Hop| self.host.interfaces.get(&hop.interface).filter(|it| it.is_up);
            let has_carrier = |hop: &Hop| interface(hop).is_some_and(|it| it.has_carrier);
            // The kernel goes on using a link with no carrier unless told not to. With a choice, we do not.
            let is_choosy = hops.iter().any(|(hop, _)| has_carrier(hop));
            hops.retain(|(hop, _)| {
                let is_kept = |it: &Interface| !it.ip[family].ignores_routes_without_carrier;
                has_carrier(hop) || !is_choosy && interface(hop).is_some_and(is_kept)
            });
            (!hops.is_empty()).then_some(Ok((hops, route.mtu)))
        })
    }

    /// `None` for a blackhole.
    fn hops_of(&self, id: u32) -> Option<Vec<(Hop, u32)>> {
        let alone = [(id, 1)];
        let members = match self.objects.get(&id) {
            Some(Object::Group(members)) => &members[..],
            _ => &alone,
        };
        let found =
            members.iter().filter_map(|&(id, weight)| Some((self.objects.get(&id)?, weight)));
        found
            .map(
                |(object, weight)| {
                    if let &Object::Hop(hop) = object { Some((hop, weight)) } else { None }
                },
            )
            .collect()
    }

    fn action_of(&self, hop: Hop) -> Action {
        let Some(port) = self.host.port_of(hop.interface).filter(|_| !hop.encapsulates) else {
            return Action::OtherPath;
        };
        match (hop.gateway, self.neighbours.get(&hop)) {
            (None, _) => Action::Connected { port },
            (_, Some(&Neighbour { mac, .. })) => Action::Forward { port, mac, is_unused: true },
            (_, None) => Action::Unresolved { port },
        }
    }
}

impl Slots {
    pub fn new(fib: &Arc<Fib>) -> Self {
        let (numbers, groups) =
            (Allocator::new(FIRST_SLOT..usize::MAX >> 32), Allocator::new(0..GROUPS));
        let (entries, by_target) = (Vec::from_iter((0..FIRST_SLOT).map(|_| None)), HashMap::new());
        let mut this = Self {
            fib: fib.clone(),
            entries,
            by_target,
            numbers,
            groups,
            is_full: false,
            has_new_group: false,
        };
        (0..2).for_each(|family| this.set_default(family, Arc::default(), &Paths::default()));
        fib.slots[OVERFLOW_SLOT as usize].store(Action::OtherPath.to_word(), Release);
        this
    }

    pub fn len(&self) -> usize {
        self.by_target.len()
    }

    pub fn reclaim(&mut self, quiesced: u64) {
        self.numbers.reclaim(quiesced);
        self.groups.reclaim(quiesced);
    }

    /// The number of the slot for `target`, whose word is ready.
    pub fn intern(&mut self, target: Target, paths: &Paths) -> u32 {
        if let Some(&slot) = self.by_target.get(&target) {
            return slot;
        }
        let slot = self.numbers.take().expect("memory runs out before these numbers do");
        self.by_target.insert(target.clone(), slot);
        self.is_full |= slot as usize >= SLOTS;
        self.entries.resize_with(self.entries.len().max(slot as usize + 1), || None);
        self.entries[slot as usize] = Some(Entry::new(target));
        self.evaluate(slot, paths);
        slot
    }

    /// A default route has a slot of its own, which saves writing it into every cell of the trie.
    pub fn set_default(&mut self, family: usize, routes: Arc<[Route]>, paths: &Paths) {
        let target = Target::Routes(family, routes);
        self.entries[family]
            .get_or_insert_with(|| Entry::new(target.clone()))
            .target
            .clone_from(&target);
        self.evaluate(family as u32, paths);
    }

    pub fn routes(&self, slot: u32) -> Arc<[Route]> {
        match self.entries[slot as usize].as_ref().map(|entry| &entry.target) {
            Some(Target::Routes(_, routes)) => routes.clone(),
            _ => Arc::default(),
        }
    }

    /// Every list of routes, with its slot. Some may no longer be in use.
    pub fn all_routes(&self) -> impl Iterator<Item = (u32, &[Route])> {
        (0..).zip(&self.entries).filter_map(|(slot, entry)| match &entry.as_ref()?.target {
            Target::Routes(_, routes) => Some((slot, &routes[..])),
            Target::Hop(_) => None,
        })
    }

    /// What a trie of this family holds for a slot, unless its routes cannot be used.
    pub fn leaf(&self, slot: u32, family: usize) -> Option<Leaf> {
        let entry = self.entries[slot as usize].as_ref().filter(|entry| entry.action.is_some())?;
        // IPv4 searches its local and main tables as one, but IPv6 the local one first.
        let dominant = [Table::Reserved, Table::Local][family];
        let dominates =
            matches!(&entry.target, Target::Routes(_, routes) if routes[0].rank.0 <= dominant);
        Some(Leaf { value: within_table(slot) - family as u32, dominates })
    }

    /// Works out every word again. Returns whether any routes have become usable, or stopped being so.
    pub fn evaluate_all(&mut self, paths: &Paths) -> bool {
        (0..self.entries.len() as u32).filter(|&slot| self.evaluate(slot, paths)).count() > 0
    }

    fn evaluate(&mut self, slot: u32, paths: &Paths) -> bool {
        let Some(mut entry) = self.entries[slot as usize].take() else { return false };
        let best = match &entry.target {
            Target::Routes(family, routes) => paths.best(*family, routes),
            &Target::Hop(hop) => Some(Ok((vec![(hop, 1)], 0))),
        };
        let hops = best.iter().flatten().flat_map(|(hops, _)| hops);
        let ports = hops
            .filter_map(|(hop, _)| paths.host.port_of(hop.interface))
            .fold(0, |all, it| all | 1 << it);
        (entry.hop, entry.members) = (None, Vec::new());
        let action = best.map(|best| match best {
            Err(action) => action,
            Ok((hops, 0)) if hops.len() == 1 => paths.action_of(*entry.hop.insert(hops[0].0)),
            Ok((hops, mtu)) => self.fill_group(&mut entry, &hops, mtu, paths),
        });
        if (slot as usize) < SLOTS {
            self.fib.ports_of_slots[slot as usize].store(ports, Relaxed);
            if action != entry.action || action.is_none() {
                self.fib.slots[slot as usize]
                    .store(action.unwrap_or(Action::NoRoute).to_word(), Release);
            }
        }
        let has_changed =
            std::mem::replace(&mut entry.action, action).is_some() != action.is_some();
        self.entries[slot as usize] = Some(entry);
        has_changed && slot as usize >= FIRST_SLOT
    }

    /// Gives each hop a run of buckets by its weight, as RFC 2992 and the kernel do.
    fn fill_group(
        &mut self,
        entry: &mut Entry,
        hops: &[(Hop, u32)],
        mtu: u16,
        paths: &Paths,
    ) -> Action {
        self.has_new_group |= entry.group.is_none();
        entry.group = entry.group.or_else(|| self.groups.take());
        let Some(group) = entry.group else {
            self.is_full = true;
            return Action::OtherPath;
        };
        entry.members = hops.iter().map(|&(hop, _)| self.intern(Target::Hop(hop), paths)).collect();
        let (total, mut so_far, mut start) =
            (hops.iter().map(|it| it.1 as usize).sum::<usize>(), 0, 0);
        for (&member, &(_, weight)) in entry.members.iter().zip(hops) {
            so_far += weight as usize;
            let end = (so_far * BUCKETS + total / 2) / total;
            let buckets = &self.fib.groups[group as usize][std::mem::replace(&mut start, end)..end];
            let stale =
                buckets.iter().filter(|bucket| bucket.load(Relaxed) != within_table(member));
            stale.for_each(|bucket| bucket.store(within_table(member), Release));
        }
        Action::Group { group, mtu }
    }

    /// The neighbours that packets have gone to since the last call, some of them more than once.
    pub fn take_used(&self) -> impl Iterator<Item = Hop> {
        self.entries.iter().zip(&self.fib.slots[..SLOTS]).filter_map(|(entry, word)| {
            let Entry { action, hop, .. } = entry.as_ref()?;
            let unused =
                action.filter(|action| matches!(action, Action::Forward { .. }))?.to_word();
            hop.filter(|_| word.load(Relaxed) != unused).inspect(|_| word.store(unused, Release))
        })
    }

    /// The gateways in groups whose addresses are not known: with `always`, or else after a new
    /// group. The kernel may send the packets for one by another path, and so never look for it.
    pub fn take_unresolved(&mut self, always: bool) -> impl Iterator<Item = Hop> {
        let count = if std::mem::take(&mut self.has_new_group) || always { usize::MAX } else { 0 };
        let members = self.entries.iter().take(count).flatten().flat_map(|entry| &entry.members);
        let members = members.filter_map(|&member| self.entries[member as usize].as_ref());
        members
            .filter(|it| matches!(it.action, Some(Action::Unresolved { .. })))
            .flat_map(|it| it.hop)
    }

    /// Retires the slots that are not `in_use` or in a group of one that is.
    pub fn sweep(&mut self, in_use: impl Iterator<Item = u32>, generation: u64) {
        let mut is_kept = vec![false; self.entries.len()];
        for slot in in_use.chain(0..FIRST_SLOT as u32) {
            if !std::mem::replace(&mut is_kept[slot as usize], true) {
                let members = self.entries[slot as usize].iter().flat_map(|entry| &entry.members);
                members.for_each(|&member| is_kept[member as usize] = true);
            }
        }
        for (slot, entry) in (0..).zip(&mut self.entries) {
            if let Some(Entry { target, group, .. }) = entry.take_if(|_| !is_kept[slot as usize]) {
                self.by_target.remove(&target);
                self.numbers.retire(slot, generation);
                group.into_iter().for_each(|group| self.groups.retire(group, generation));
            }
        }
    }
}

impl Entry {
    fn new(target: Target) -> Self {
        Self { target, action: None, hop: None, members: Vec::new(), group: None }
    }
}

fn within_table(slot: u32) -> u32 {
    if (slot as usize) < SLOTS { slot } else { OVERFLOW_SLOT }
}
