//! Applies a program to one receive queue's bursts: first it finds each packet's rule, then it acts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringport::forwarding::{Recent, with_headers};
use ringport::{Burst, Filter, Headers, Packet};

use super::balance;
use super::program::{Compiled, Fate, Pass, Program, Step};
use super::set::PrefixSet;
use crate::datapath::edit;
use crate::datapath::exit::Exits;
use crate::datapath::limit::Now;
use crate::datapath::reason::Reason;
use crate::datapath::tally::Tally;
use crate::route::punt::Cause;

const NO_RULE: u32 = u32::MAX;
/// The FCS, the preamble and the gap.
const WIRE_OVERHEAD: u64 = 24;

#[repr(align(128))]
pub struct Runner {
    program: Arc<Program>,
    /// See [`Program::exits`].
    pub exits: u64,
    /// One for each pass that has filters.
    recent: Vec<Recent>,
    credits: Vec<u64>,
    /// Each packet's rule. Between bursts none has one.
    verdicts: Vec<u32>,
    /// Packets and bytes by rule since `publish_hits`, and the rules that have any.
    hits: Vec<[u64; 2]>,
    matched: Vec<u32>,
    /// Empty between bursts.
    onward: Burst,
}

impl Runner {
    pub fn new(program: &Arc<Program>, burst: usize) -> Box<Self> {
        let recent = program.passes.iter().filter_map(|pass| match pass {
            Pass::Filters(_, filters) => Some(filters.recent()),
            _ => None,
        });
        Box::new(Self {
            program: program.clone(),
            exits: program.exits(),
            recent: recent.collect(),
            credits: vec![0; program.limits],
            verdicts: vec![NO_RULE; burst],
            hits: vec![[0; 2]; program.rules.len()],
            matched: Vec::with_capacity(program.rules.len()),
            onward: Burst::with_capacity(burst),
        })
    }

    /// Leaves in `burst` the packets that go on as they would with no rule.
    #[inline]
    pub fn apply(&mut self, burst: &mut Burst, exits: &mut Exits, tally: &mut Tally) {
        if self.classify(burst) {
            self.act(burst, exits, tally);
        }
    }

    /// Returns whether any packet has a rule.
    #[inline(never)]
    fn classify(&mut self, packets: &[Packet]) -> bool {
        let (mut recent, verdicts, sets) =
            (self.recent.iter_mut(), &mut self.verdicts[..], &self.program.scope.sets);
        let holds = |filter: &Option<Filter>, packet: &Packet| {
            filter.as_ref().is_none_or(|filter| {
                with_headers(packet, |head| filter.matches_with(head, |it, ip| sets.holds(it, ip)))
            })
        };
        let mut any = false;
        for pass in &self.program.passes {
            any |= match pass {
                &Pass::All(rule) => decide(packets, verdicts, |_| Some(rule)),
                Pass::Filters(first, filters) => recent.next().is_some_and(|recent| {
                    decide(packets, verdicts, |it| Some(first + filters.find(it, recent)? as u32))
                }),
                Pass::Sets { rule, guard: None, filter } => {
                    decide(packets, verdicts, |packet| holds(filter, packet).then_some(*rule))
                }
                Pass::Sets { rule, guard: Some((set, sides)), filter } => {
                    let confirm = &|packet: &Packet| holds(filter, packet).then_some(*rule);
                    match sides {
                        [true, false] => sift::<true, false>(packets, verdicts, set, confirm),
                        [false, _] => sift::<false, true>(packets, verdicts, set, confirm),
                        [true, true] => sift::<true, true>(packets, verdicts, set, confirm),
                    }
                }
            };
        }
        any
    }

    #[inline(never)]
    fn act(&mut self, burst: &mut Burst, exits: &mut Exits, tally: &mut Tally) {
        let (program, mut now) = (&*self.program, None);
        let links_up = program.scope.links_up.load(Relaxed);
        for (verdict, mut packet) in self.verdicts.iter_mut().zip(burst.drain()) {
            let place = std::mem::replace(verdict, NO_RULE);
            let found = program.rules.get(place as usize).zip(self.hits.get_mut(place as usize));
            let Some((Compiled { steps, fate, .. }, [packets, bytes])) = found else {
                // The two have the same capacity.
                let _ = self.onward.push(packet);
                continue;
            };
            if *packets == 0 {
                self.matched.push(place);
            }
            (*packets, *bytes) = (*packets + 1, *bytes + packet.len() as u64);
            let take =
                |step| take_step(step, &mut packet, &mut self.credits, &mut now, exits, tally);
            match (steps.iter().try_for_each(take), fate) {
                (Err(reason), _) => tally.discard(packet, reason),
                (_, Fate::Onward) => drop(self.onward.push(packet)),
                (_, Fate::Drop) => tally.discard(packet, Reason::Rule),
                (_, Fate::Kernel) => exits.punt(packet, Cause::Own, &mut now, tally),
                (_, &Fate::To(port)) => exits.forward(packet, port, tally),
                (_, Fate::Balance(ports)) => {
                    match balance::choose(balance::conversation(&packet), ports, links_up) {
                        Some(port) => exits.forward(packet, port, tally),
                        None => tally.discard(packet, Reason::NoLink),
                    }
                }
            }
        }
        std::mem::swap(burst, &mut self.onward);
    }

    /// Adds what it has counted to the rules' totals.
    pub fn publish_hits(&mut self) {
        for place in self.matched.drain(..).map(|place| place as usize) {
            let [packets, bytes] = std::mem::take(&mut self.hits[place]);
            self.program.rules[place].hits.iter().for_each(|hits| hits.add(packets, bytes));
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.publish_hits();
    }
}

#[inline(always)]
fn take_step(
    step: &Step,
    packet: &mut Packet,
    credits: &mut [u64],
    now: &mut Now,
    exits: &mut Exits,
    tally: &mut Tally,
) -> Result<(), Reason> {
    match step {
        &Step::Mirror(port) => exits.mirror(packet, port, tally),
        Step::Limit { bucket, counts_bits, credit } => {
            let cost = if *counts_bits { 8 * (packet.len() as u64 + WIRE_OVERHEAD) } else { 1 };
            if !credits.get_mut(*credit).is_some_and(|credit| bucket.spend(cost, credit, now)) {
                return Err(Reason::Limit);
            }
        }
        &Step::PushVlan(id) => return edit::push_tag(packet, id),
        Step::PopVlan => return edit::pop_tag(packet),
    }
    Ok(())
}

/// Gives the packets that have no rule yet the one that `find` gives.
#[inline(always)]
fn decide(
    packets: &[Packet],
    verdicts: &mut [u32],
    mut find: impl FnMut(&Packet) -> Option<u32>,
) -> bool {
    let mut any = false;
    for (packet, verdict) in packets.iter().zip(verdicts).filter(|it| *it.1 == NO_RULE) {
        if let Some(rule) = find(packet) {
            (*verdict, any) = (rule, true);
        }
    }
    any
}

/// The same for the packets with an address in `set`. Most get no further than its sieve.
#[inline(never)]
fn sift<const SOURCE: bool, const DESTINATION: bool>(
    packets: &[Packet],
    verdicts: &mut [u32],
    set: &PrefixSet,
    confirm: &dyn Fn(&Packet) -> Option<u32>,
) -> bool {
    let (sieve, mut any) = (set.ipv4_sieve(), false);
    for (packet, verdict) in packets.iter().zip(verdicts) {
        let is_in_set = match packet.data().first_chunk::<34>() {
            Some(head @ [_, _, _, _, _, _, _, _, _, _, _, _, 0x08, 0, 0x45, ..]) => {
                let holds = |at: usize| {
                    let address = head[at..].first_chunk().map_or(0, |it| u32::from_be_bytes(*it));
                    sieve.passes(address) && set.search(address)
                };
                SOURCE && holds(26) || DESTINATION && holds(30)
            }
            _ => has_address_in(packet, set, [SOURCE, DESTINATION]),
        };
        if is_in_set
            && *verdict == NO_RULE
            && let Some(rule) = confirm(packet)
        {
            (*verdict, any) = (rule, true);
        }
    }
    any
}

#[inline(never)]
fn has_address_in(packet: &Packet, set: &PrefixSet, [source, destination]: [bool; 2]) -> bool {
    let addresses = with_headers(packet, |head| Headers::parse(head).addresses());
    addresses.is_some_and(|it| source && set.contains(it.0) || destination && set.contains(it.1))
}
