//! Finds the first of many rules that a frame matches, in a few hash probes.
//!
//! `term.rs` turns rules into terms, and `tuples.rs` says under which mask each is hashed. All
//! tuples share one array of buckets: a term that is found by chance is compared like any other.

use std::sync::Arc;

use super::filter::NO_SETS;
use super::key::{self, LAYER, NARROW};
use super::live::LiveRule;
use super::term::{self, Term};
use super::tuples::{self, Tuple};
use crate::Headers;

/// Buckets for each term. Most probes should find theirs empty.
const SPARSENESS: usize = 8;
/// Above the place of every rule.
const NO_RULE: u32 = u32::MAX;

/// What more a frame must pass once its first words match an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Further {
    Nothing,
    Ranges,
    Filter,
}

/// A term, as far as the first words of a key go.
#[derive(Clone, Copy)]
struct Entry {
    mask: [u64; NARROW],
    value: [u64; NARROW],
    /// The first of each range, and how many more there are.
    ports: [[u16; 2]; 2],
    rule: u32,
    further: Further,
}

impl Entry {
    /// Ends each bucket.
    const END: Self = Self {
        mask: [0; _],
        value: [0; _],
        ports: [[0; 2]; 2],
        rule: NO_RULE,
        further: Further::Nothing,
    };

    fn new(term: &Term, rule: u32) -> Self {
        let is_whole = term.is_exact && term.mask[NARROW..].iter().all(|&word| word == 0);
        Self {
            mask: [term.mask[0], term.mask[1]],
            value: [term.value[0], term.value[1]],
            ports: term.ports.map(|[first, last]| [first, last - first]),
            rule,
            further: match (is_whole, term.has_ranges()) {
                (true, false) => Further::Nothing,
                (true, true) => Further::Ranges,
                (false, _) => Further::Filter,
            },
        }
    }

    #[inline(always)]
    fn has_ports(&self, transport: u64) -> bool {
        let within = |port: u16, [first, more]: [u16; 2]| port.wrapping_sub(first) <= more;
        within(transport as u16, self.ports[0]) && within((transport >> 16) as u16, self.ports[1])
    }
}

pub(crate) struct Classifier {
    /// Each with the first rule under it, and in that order.
    tuples: Vec<(Tuple, u32)>,
    /// Where each bucket starts among the entries; 0 if it is empty.
    buckets: Vec<u32>,
    shift: u32,
    /// Bucket by bucket, each in the order of the rules.
    entries: Vec<Entry>,
    /// Whether a tuple reaches past the first words, and whether into a tunnel.
    is_wide: bool,
    looks_inside: bool,
    /// Whether the first words of a usual frame's key are all that any rule tests.
    pub is_narrow: bool,
    pub rules: Vec<Arc<LiveRule>>,
}

impl Classifier {
    pub fn new(rules: Vec<Arc<LiveRule>>) -> Self {
        Self::with_terms(rules).0
    }

    /// Also gives the terms, and the one behind each entry.
    fn with_terms(rules: Vec<Arc<LiveRule>>) -> (Self, Vec<(Term, u32)>, Vec<usize>) {
        let (mut terms, mut owners) = (Vec::new(), Vec::new());
        for (rule, place) in rules.iter().zip(0u32..) {
            terms.extend(term::of(rule.filter()));
            owners.resize(terms.len(), place);
        }
        let count = (SPARSENESS * terms.len()).next_power_of_two().max(2);
        let (shift, mut tuples, mut placed) = (64 - count.ilog2(), Vec::new(), Vec::new());
        for (tuple, members) in tuples::choose(&terms) {
            let bucket = |term: usize| tuple.hash(tuple.pick(&terms[term].value)) >> shift;
            placed.extend(members.iter().map(|&term| (bucket(term) as usize, term)));
            tuples.push((tuple, owners[members[0]]));
        }
        tuples.sort_by_key(|&(tuple, first)| (tuple, first));
        tuples.dedup_by_key(|&mut (tuple, _)| tuple);
        tuples.sort_by_key(|&(_, first)| first);
        placed.sort_unstable();
        let (mut buckets, mut entries, mut sources) = (vec![0; count], vec![Entry::END], vec![0]);
        for bucket in placed.chunk_by(|one, next| one.0 == next.0) {
            buckets[bucket[0].0] = entries.len() as u32;
            entries.extend(bucket.iter().map(|&(_, term)| Entry::new(&terms[term], owners[term])));
            entries.push(Entry::END);
            sources.extend(bucket.iter().map(|&(_, term)| term).chain([0]));
        }
        let reaches = |word| tuples.iter().any(|(tuple, _)| tuple.words[1] >= word);
        let (is_wide, looks_inside) = (reaches(NARROW), reaches(LAYER));
        let is_open =
            |term: &Term| term.suits_usual() && Entry::new(term, 0).further == Further::Filter;
        let is_narrow = !terms.iter().any(is_open);
        let this =
            Self { tuples, buckets, shift, entries, is_wide, looks_inside, is_narrow, rules };
        (this, terms.into_iter().zip(owners).collect(), sources)
    }

    /// The place of the first rule that a frame matches. `head` holds its headers.
    #[inline(always)]
    pub fn find(&self, head: &[u8], stripped_tag: impl Fn() -> Option<u16>) -> Option<usize> {
        let place = match key::of_usual(head).filter(|_| !self.is_wide) {
            Some(narrow) => {
                self.search(narrow, |_| narrow, |rule| self.holds(rule, head, stripped_tag()))
            }
            None => self.search_wide(head, stripped_tag()),
        };
        Some(place as usize).filter(|&place| place < self.rules.len())
    }

    #[inline(never)]
    fn search_wide(&self, head: &[u8], stripped_tag: Option<u16>) -> u32 {
        let key = key::of(&Headers::parse(head).with_stripped_tag(stripped_tag), self.looks_inside);
        self.search(
            [key[0], key[1]],
            |tuple| tuple.pick(&key),
            |rule| self.holds(rule, head, stripped_tag),
        )
    }

    #[cold]
    #[inline(never)]
    fn holds(&self, rule: u32, head: &[u8], stripped_tag: Option<u16>) -> bool {
        let headers = Headers::parse(head).with_stripped_tag(stripped_tag);
        self.rules.get(rule as usize).is_some_and(|rule| rule.filter.0.holds(&headers, NO_SETS))
    }

    #[inline(always)]
    fn search(
        &self,
        [transport, addresses]: [u64; NARROW],
        pick: impl Fn(&Tuple) -> [u64; 2],
        holds: impl Fn(u32) -> bool,
    ) -> u32 {
        let mut best = NO_RULE;
        for (tuple, first_rule) in &self.tuples {
            if *first_rule >= best {
                break;
            }
            for entry in self.bucket(tuple.hash(pick(tuple))) {
                if entry.rule >= best {
                    break;
                }
                if addresses & entry.mask[1] == entry.value[1]
                    && transport & entry.mask[0] == entry.value[0]
                    && (entry.further == Further::Nothing
                        || entry.has_ports(transport)
                            && (entry.further == Further::Ranges || holds(entry.rule)))
                {
                    best = entry.rule;
                    break;
                }
            }
        }
        best
    }

    /// The entries from a bucket's start on, of which its own end at the first with no rule.
    #[inline(always)]
    fn bucket(&self, hash: u64) -> &[Entry] {
        match self.buckets.get((hash >> self.shift) as usize) {
            None | Some(0) => &[],
            Some(&start) => self.entries.get(start as usize..).unwrap_or_default(),
        }
    }
}

/// For each rule, the place of an earlier one if each of its terms is covered by an earlier term.
pub(crate) fn hidden(rules: &[Arc<LiveRule>]) -> Vec<Option<usize>> {
    let (classifier, terms, sources) = Classifier::with_terms(rules.into());
    // A term that covers another tests no more bits, and so is found by the other's value.
    let cover = |(term, rule): &(Term, u32)| {
        classifier.tuples.iter().find_map(|(tuple, _)| {
            let bucket = classifier.bucket(tuple.hash(tuple.pick(&term.value)));
            let sources = &sources[sources.len() - bucket.len()..];
            let earlier = bucket.iter().zip(sources).take_while(|(entry, _)| entry.rule < *rule);
            // Rules that no tuple tells apart would otherwise take quadratic time.
            let mut earlier = earlier.take(64).map(|(_, &source)| &terms[source]);
            earlier.find(|(theirs, _)| theirs.covers(term)).map(|&(_, rule)| rule as usize)
        })
    };
    let mut hidden = vec![None; rules.len()];
    for of_rule in terms.chunk_by(|one, next| one.1 == next.1) {
        let covers: Option<Vec<usize>> = of_rule.iter().map(cover).collect();
        hidden[of_rule[0].1 as usize] = covers.and_then(|covers| covers.into_iter().min());
    }
    hidden
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use ringport_testing::flows::{Frame, Reference};

    use super::*;
    use crate::{Filter, Rule};

    fn live(filters: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Arc<LiveRule>> {
        let filter = |text: &str| text.parse::<Filter>().unwrap();
        filters.into_iter().map(|text| LiveRule::new(Rule::new(filter(text.as_ref())))).collect()
    }

    #[test]
    fn the_rule_found_is_the_first_whose_filter_matches() {
        let mut found = 0;
        for seed in 0..40 {
            let mut rng = Rng::with_seed(seed);
            let filter = |rng: &mut Rng| {
                let [one, other] = [(); 2].map(|()| Reference::random(rng, 2, seed % 2 == 0).text);
                let inner = if rng.u8(..8) == 0 { "inner" } else { "" };
                format!("({one}) and {inner} ({other})")
            };
            let rules = live(Vec::from_iter(
                (0..[3, 30, 300][seed as usize % 3]).map(|_| filter(&mut rng)),
            ));
            let (classifier, hidden) = (Classifier::new(rules.clone()), hidden(&rules));
            for _ in 0..300 {
                let mut frame = Frame::random(&mut rng).bytes(0);
                frame.truncate(if rng.u8(..8) == 0 { rng.usize(..70) } else { usize::MAX });
                let first = rules.iter().position(|rule| rule.filter().matches(&frame));
                let address = classifier
                    .find(&frame, || None)
                    .map(|place| Arc::as_ptr(&classifier.rules[place]));
                assert_eq!(address, first.map(|first| Arc::as_ptr(&rules[first])), "{frame:02x?}");
                assert_eq!(first.and_then(|first| hidden[first]), None);
                found += usize::from(first.is_some());
            }
        }
        assert!(found > 3000, "{found}");
    }

    #[test]
    fn a_rule_that_earlier_ones_cover_is_hidden() {
        let rules = live([
            "net 10.0.0.0/8",
            "tcp dst portrange 1000-2000",
            "src host 10.1.1.1 and udp",
            "tcp dst port 1500 and not ip6",
            "tcp dst portrange 1500-2001",
            "dst host 10.0.0.1 or tcp dst port 1000",
            "not udp",
            "icmp",
        ]);
        assert_eq!(hidden(&rules), [None, None, Some(0), Some(1), None, Some(0), None, None]);
    }
}
