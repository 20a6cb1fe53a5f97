//! A copy of the kernel's routes and neighbours, from which the forwarding table's tries are made.

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::net::IpAddr::{self, V4, V6};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::fib::{self, Fib, OVERFLOW_SLOT};
use super::netlink::{Hop, Neighbour, Object, Route, Way};
use super::slots::{Paths, Slots, Target};
use super::trie::{Leaf, Prefix, Source, Trie, Writer};

/// What RFC 1812 and RFC 4291 forbid to forward: the kernel's own groups and links, and martians.
const RESERVED: [(IpAddr, u8, Way); 8] = [
    (V4(Ipv4Addr::UNSPECIFIED), 8, Way::Martian),
    (V4(Ipv4Addr::new(127, 0, 0, 0)), 8, Way::Martian),
    (V4(Ipv4Addr::new(224, 0, 0, 0)), 4, Way::Own),
    (V4(Ipv4Addr::BROADCAST), 32, Way::Own),
    (V6(Ipv6Addr::UNSPECIFIED), 127, Way::Martian),
    (V6(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped()), 96, Way::Martian),
    (V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10, Way::Own),
    (V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8, Way::Own),
];
/// Past this many changes at once, it is quicker to go over a whole trie.
const MOST_SINGLE_UPDATES: usize = 50_000;

/// How a route goes in beside those of its prefix and rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edit {
    Prepend,
    Append,
    Replace,
    Remove,
}

/// What one trie is to hold, and where it does not yet.
struct Prefixes {
    slots: BTreeMap<Prefix, u32>,
    /// Whether any has ever had each length.
    lengths: [bool; 129],
    changed: Vec<Prefix>,
    writer: Writer,
}

struct Leaves<'a>(&'a BTreeMap<Prefix, u32>, &'a [bool; 129], &'a Slots, usize);

impl Source for Leaves<'_> {
    fn within(&self, outer: Prefix) -> impl Iterator<Item = (Prefix, Leaf)> {
        let inside = self.0.range(outer..=outer.last());
        inside.filter_map(|(&prefix, &slot)| Some((prefix, self.2.leaf(slot, self.3)?)))
    }

    fn around(&self, inner: Prefix) -> Leaf {
        let lengths = (1..inner.length).filter(|&length| self.1[usize::from(length)]);
        let outer =
            lengths.filter_map(|it| self.2.leaf(*self.0.get(&inner.shortened(it))?, self.3));
        outer.fold(Leaf::default(), Leaf::unless)
    }
}

impl Prefixes {
    fn new(family: usize) -> Self {
        let writer = Writer::new(OVERFLOW_SLOT - family as u32);
        Self { slots: BTreeMap::new(), lengths: [false; _], changed: Vec::new(), writer }
    }

    fn set(&mut self, prefix: Prefix, slot: Option<u32>) {
        self.lengths[usize::from(prefix.length)] = true;
        let old = match slot {
            Some(slot) => self.slots.insert(prefix, slot),
            None => self.slots.remove(&prefix),
        };
        if old != slot && self.changed.len() <= MOST_SINGLE_UPDATES {
            self.changed.push(prefix);
        }
    }

    fn change_all(&mut self) {
        self.changed.resize(MOST_SINGLE_UPDATES + 1, everything());
    }

    fn publish(&mut self, trie: &Trie, slots: &Slots, family: usize) {
        if self.changed.len() > MOST_SINGLE_UPDATES {
            self.changed = vec![everything()];
        }
        let leaves = Leaves(&self.slots, &self.lengths, slots, family);
        self.changed.drain(..).for_each(|prefix| self.writer.update(trie, &leaves, prefix));
    }
}

fn everything() -> Prefix {
    Prefix::new([0; 4].into(), 0)
}

pub struct Rib {
    fib: Arc<Fib>,
    /// After changing them, set `paths_changed`.
    pub paths: Paths,
    pub paths_changed: bool,
    slots: Slots,
    routes: [Prefixes; 2],
    /// Each family's default routes. Their slot has them only once they are published.
    defaults: [Arc<[Route]>; 2],
    neighbours: [Prefixes; 2],
    slots_at_sweep: usize,
}

impl Rib {
    pub fn new(fib: &Arc<Fib>) -> Self {
        Self {
            fib: fib.clone(),
            paths: Paths::default(),
            paths_changed: false,
            slots: Slots::new(fib),
            routes: [0, 1].map(Prefixes::new),
            defaults: Default::default(),
            neighbours: [0, 1].map(Prefixes::new),
            slots_at_sweep: 0,
        }
    }

    /// Forgets all routes and neighbours. Workers go by the old ones until the next `publish`.
    pub fn clear(&mut self) {
        for prefixes in self.routes.iter_mut().chain(&mut self.neighbours) {
            prefixes.slots.clear();
            prefixes.change_all();
        }
        (self.defaults, self.paths.neighbours, self.paths.objects) = Default::default();
        self.paths_changed = true;
        for (network, length, way) in RESERVED {
            self.edit(
                fib::family(network),
                Prefix::new(network, length),
                Route::reserved(way),
                Edit::Append,
            );
        }
    }

    pub fn edit(&mut self, family: usize, prefix: Prefix, route: Route, edit: Edit) {
        let mut routes = match self.routes[family].slots.get(&prefix) {
            _ if prefix.length == 0 => self.defaults[family].to_vec(),
            Some(&slot) => self.slots.routes(slot).to_vec(),
            None => Vec::new(),
        };
        [edit_ipv4, edit_ipv6][family](&mut routes, route, edit);
        self.set(family, prefix, routes);
    }

    fn set(&mut self, family: usize, prefix: Prefix, routes: Vec<Route>) {
        if prefix.length == 0 {
            self.defaults[family] = routes.into();
        } else {
            let target = (!routes.is_empty()).then(|| Target::Routes(family, routes.into()));
            self.routes[family].set(prefix, target.map(|it| self.slots.intern(it, &self.paths)));
        }
    }

    /// The kernel removes an object's routes with it, and says nothing of them.
    pub fn remove_object(&mut self, id: u32) {
        self.paths_changed |= self.paths.objects.remove(&id).is_some();
        let uses_it = |route: &Route| route.way == Way::Object(id);
        let users = self.slots.all_routes().filter(|(_, routes)| routes.iter().any(uses_it));
        let users = Vec::from_iter(users.map(|(slot, _)| slot));
        for family in 0..2 {
            let all = self.routes[family].slots.iter().take(if users.is_empty() {
                0
            } else {
                usize::MAX
            });
            let affected = all
                .filter(|it| users.contains(it.1))
                .map(|(&it, &slot)| (it, self.slots.routes(slot)));
            for (prefix, routes) in
                Vec::from_iter(affected.chain([(everything(), self.defaults[family].clone())]))
            {
                self.set(
                    family,
                    prefix,
                    routes.iter().filter(|it| !uses_it(it)).cloned().collect(),
                );
            }
        }
    }

    pub fn set_neighbour(&mut self, hop: Hop, entry: Option<Neighbour>) {
        let Some(address) =
            hop.gateway.filter(|_| self.paths.host.port_of(hop.interface).is_some())
        else {
            return;
        };
        let old = match entry {
            Some(entry) => self.paths.neighbours.insert(hop, entry),
            None => self.paths.neighbours.remove(&hop),
        };
        if old.map(|it| it.mac) != entry.map(|it| it.mac) {
            self.paths_changed = true;
            let slot = self.slots.intern(Target::Hop(hop), &self.paths);
            let (prefix, prefixes) = (
                Prefix::new(address, [32, 128][fib::family(address)]),
                &mut self.neighbours[fib::family(address)],
            );
            // Another port may have a neighbour with the same address.
            if entry.is_some() || prefixes.slots.get(&prefix) == Some(&slot) {
                prefixes.set(prefix, entry.map(|_| slot));
            }
        }
    }

    /// Whether any route may lead through an interface.
    pub fn uses(&self, interface: u32) -> bool {
        let is_on_it = |hop: &Hop| hop.interface == interface;
        let mut routes = self.slots.all_routes().flat_map(|(_, routes)| routes);
        routes.any(
            |route| matches!(&route.way, Way::Hops(hops) if hops.iter().any(|it| is_on_it(&it.0))),
        ) || self.paths.objects.values().any(|it| matches!(it, Object::Hop(hop) if is_on_it(hop)))
    }

    /// Has the slots follow the paths, which takes effect at once.
    pub fn publish_paths(&mut self) {
        if std::mem::take(&mut self.paths_changed) && self.slots.evaluate_all(&self.paths) {
            self.routes.iter_mut().for_each(Prefixes::change_all);
        }
    }

    /// Has the workers go by all that has changed.
    pub fn publish(&mut self) {
        let (generation, quiesced) =
            (self.fib.generation.load(Relaxed), self.fib.quiesced.load(Acquire));
        self.slots.reclaim(quiesced);
        self.publish_paths();
        for family in 0..2 {
            self.slots.set_default(family, self.defaults[family].clone(), &self.paths);
            let tables = [
                (&mut self.neighbours, &self.fib.neighbours),
                (&mut self.routes, &self.fib.routes),
            ];
            for (prefixes, tries) in tables {
                prefixes[family].writer.advance(generation, quiesced);
                prefixes[family].publish(&tries[family], &self.slots, family);
            }
        }
        if self.slots.len() > 2 * self.slots_at_sweep + 256 {
            let in_use =
                self.routes.iter().chain(&self.neighbours).flat_map(|it| it.slots.values());
            self.slots.sweep(in_use.copied(), generation);
            self.slots_at_sweep = self.slots.len();
        }
        self.fib.generation.store(generation + 1, Release);
    }

    /// The neighbours that the kernel should find, and in each round those to keep fresh too.
    pub fn take_needed(&mut self, is_round: bool) -> HashSet<Hop> {
        let mut needed = HashSet::from_iter(self.slots.take_unresolved(is_round));
        if is_round {
            let ages = |hop: &Hop| self.paths.neighbours.get(hop).is_some_and(|it| it.ages);
            needed.extend(self.slots.take_used().filter(ages));
        }
        needed
    }

    /// The kernel's prefixes of a family.
    pub fn prefixes(&self, family: usize) -> usize {
        let is_only_reserved = |&(network, length, _): &(IpAddr, u8, Way)| {
            let slot = self.routes[family].slots.get(&Prefix::new(network, length));
            fib::family(network) == family
                && slot.is_some_and(|&slot| self.slots.routes(slot).len() == 1)
        };
        self.routes[family].slots.len() + usize::from(!self.defaults[family].is_empty())
            - RESERVED.iter().filter(|it| is_only_reserved(it)).count()
    }

    /// Whether some addresses go to the kernel for want of room.
    pub fn is_full(&self) -> bool {
        self.slots.is_full || self.routes.iter().chain(&self.neighbours).any(|it| it.writer.is_full)
    }
}

/// A route has all its hops. One that is there already is old news, from before a dump.
fn edit_ipv4(routes: &mut Vec<Route>, route: Route, edit: Edit) {
    let peers = routes.partition_point(|it| it.rank < route.rank)
        ..routes.partition_point(|it| it.rank <= route.rank);
    match (edit, routes.iter().position(|other| *other == route)) {
        (Edit::Remove, found) => drop(found.map(|at| routes.remove(at))),
        (_, Some(_)) => {}
        (Edit::Replace, _) if !peers.is_empty() => routes[peers.start] = route,
        (Edit::Append, _) => routes.insert(peers.end, route),
        _ => routes.insert(peers.start, route),
    }
}

/// Each hop is a route of its own, which comes and goes alone.
fn edit_ipv6(routes: &mut Vec<Route>, route: Route, edit: Edit) {
    let parts = match &route.way {
        Way::Hops(hops) => {
            hops.iter().map(|&hop| Route { way: Way::Hops(vec![hop]), ..route.clone() }).collect()
        }
        _ => vec![route.clone()],
    };
    let is_same = |one: &Route, other: &Route| {
        (one.rank, &one.identity) == (other.rank, &other.identity)
            && match (&one.way, &other.way) {
                (Way::Hops(one), Way::Hops(other)) => one[0].0 == other[0].0,
                (one, other) => one == other,
            }
    };
    let is_peer = |other: &Route| other.rank == route.rank;
    let mut place = routes.partition_point(|other| other.rank <= route.rank);
    // A change of an object is announced as a replacement of each of its routes by itself.
    let is_refresh =
        matches!(route.way, Way::Object(_)) && routes.iter().any(|it| is_same(it, &route));
    if edit == Edit::Replace && !is_refresh {
        // It takes the place of the first that is grouped as it is, and of that one's siblings.
        let alike = routes.iter().position(|other| is_peer(other) && other.joins == route.joins);
        if let Some(first) = alike.or(routes.iter().position(is_peer)) {
            let old = routes.remove(first);
            routes.retain(|other| !(old.joins && other.joins && is_peer(other)));
            place = first;
        }
    }
    for part in parts {
        match (edit, routes.iter().position(|other| is_same(other, &part))) {
            (Edit::Remove, found) => drop(found.map(|at| routes.remove(at))),
            (_, Some(at)) => routes[at] = part,
            (_, None) => {
                routes.insert(place, part);
                place += 1;
            }
        }
    }
}
