//! The longest matching prefix, in a table that one thread changes while workers read it.
//!
//! An address's first 24 bits pick a cell of the root, and each further byte a cell of a node. A cell
//! holds a leaf, a node, or a lone prefix with nothing else beneath it, which saves a chain of nodes.
//! A change writes each cell once, with its final value, so no other address ever sees a wrong one.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::zeroed::Zeroed;
use crate::error::Result;

const ROOT_BITS: u8 = 24;
const NODES: usize = 1 << 18;
const LONES: usize = 1 << 21;
/// Beside the index of the node's first cell, or of the lone prefix.
const NODE: u32 = 1 << 31;
const LONE: u32 = 1 << 30;

/// A network of either family, at the top of 128 bits. One sorts before those inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    halves: [u64; 2],
    pub length: u8,
}

impl Prefix {
    pub fn new(address: IpAddr, length: u8) -> Self {
        Self::of_bits(leading_bits(address), length)
    }

    fn of_bits(bits: u128, length: u8) -> Self {
        let bits = bits & !u128::MAX.unbounded_shr(length.into());
        Self { halves: [(bits >> 64) as u64, bits as u64], length }
    }

    fn bits(self) -> u128 {
        u128::from(self.halves[0]) << 64 | u128::from(self.halves[1])
    }

    /// The one of this length that holds it.
    pub fn shortened(self, length: u8) -> Self {
        Self::of_bits(self.bits(), length)
    }

    /// The last of those inside it.
    pub fn last(self) -> Self {
        Self::of_bits(self.bits() | u128::MAX.unbounded_shr(self.length.into()), 128)
    }
}

pub fn leading_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// The side that workers read. An address that no prefix holds has the leaf 0.
pub struct Trie {
    root: Zeroed<[AtomicU32; 1 << ROOT_BITS]>,
    nodes: Zeroed<[AtomicU32; 256 * NODES]>,
    /// Each has the halves of its bits and of its mask, and the leaves for outside and inside it.
    lones: Zeroed<[[AtomicU64; 5]; LONES]>,
}

impl Trie {
    pub fn new() -> Result<Self> {
        Ok(Self { root: Zeroed::new()?, nodes: Zeroed::new()?, lones: Zeroed::new()? })
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_> {
        View { root: &self.root, nodes: &self.nodes, lones: &self.lones }
    }
}

/// Its tables' addresses, for a loop to keep in registers.
#[derive(Clone, Copy)]
pub struct View<'a> {
    root: &'a [AtomicU32; 1 << ROOT_BITS],
    nodes: &'a [AtomicU32; 256 * NODES],
    lones: &'a [[AtomicU64; 5]; LONES],
}

impl View<'_> {
    /// The leaf of an address of 4 or 16 bytes, all leaves being below `LEAVES`.
    #[inline(always)]
    pub fn find<const N: usize, const LEAVES: usize>(self, address: &[u8; N]) -> usize {
        let top = u32::from_be_bytes([address[0], address[1], address[2], address[3]]);
        let mut cell = self.root[top as usize >> (32 - ROOT_BITS)].load(Acquire);
        // Most IPv4 addresses end here, and most IPv6 ones do not.
        if N == 4 {
            if (cell as usize) < LEAVES {
                return cell as usize;
            }
            super::seldom();
        }
        for &byte in &address[3..] {
            if cell & NODE == 0 {
                break;
            }
            cell = self.nodes[(cell as usize + usize::from(byte)) % (256 * NODES)].load(Acquire);
        }
        if (cell as usize) < LEAVES {
            return cell as usize;
        }
        let mut whole = [0; 16];
        whole[..N].copy_from_slice(address);
        let (lone, halves) = (&self.lones[cell as usize % LONES], whole.as_chunks().0);
        let differs = |half: usize| {
            (u64::from_ne_bytes(halves[half]) ^ lone[half].load(Relaxed))
                & lone[2 + half].load(Relaxed)
        };
        let is_inside = differs(0) == 0 && (N == 4 || differs(1) == 0);
        (lone[4].load(Relaxed) >> if is_inside { 0 } else { 32 }) as usize % LEAVES
    }
}

/// Hands out numbers, and takes one back only once no worker can still be using it.
pub struct Allocator {
    unused: Range<u32>,
    free: Vec<u32>,
    /// With the generation in which each went out of use.
    retired: VecDeque<(u64, u32)>,
}

impl Allocator {
    pub fn new(numbers: Range<usize>) -> Self {
        let unused = numbers.start as u32..numbers.end as u32;
        Self { unused, free: Vec::new(), retired: VecDeque::new() }
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().or_else(|| self.unused.next())
    }

    pub fn retire(&mut self, number: u32, generation: u64) {
        self.retired.push_back((generation, number));
    }

    /// Frees what went out of use before `generation`.
    pub fn reclaim(&mut self, generation: u64) {
        let count = self.retired.partition_point(|&(retired, _)| retired < generation);
        self.free.extend(self.retired.drain(..count).map(|(_, number)| number));
    }
}

/// What a prefix leads to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Leaf {
    pub value: u32,
    /// Whether it holds even for the longer prefixes inside it.
    pub dominates: bool,
}

impl Leaf {
    pub fn unless(self, inner: Self) -> Self {
        if self.dominates { self } else { inner }
    }
}

/// The prefixes that a trie is to hold. The one of length 0 is not among them.
pub trait Source {
    /// Those from `outer` on that lie inside it, in order.
    fn within(&self, outer: Prefix) -> impl Iterator<Item = (Prefix, Leaf)>;
    /// What the prefixes that are shorter than `inner` make of it.
    fn around(&self, inner: Prefix) -> Leaf;
}

/// The cells of the root or of one node, and the bits that pick among them.
#[derive(Clone, Copy)]
struct Level<'a> {
    cells: &'a [AtomicU32],
    end: u8,
}

impl Level<'_> {
    fn index(self, prefix: Prefix) -> usize {
        (prefix.bits() >> (128 - self.end)) as usize % self.cells.len()
    }

    fn span(self, prefix: Prefix) -> Range<usize> {
        self.index(prefix)..self.index(prefix) + (1 << self.end.saturating_sub(prefix.length))
    }
}

/// The side that changes a trie.
pub struct Writer {
    nodes: Allocator,
    lones: Allocator,
    generation: u64,
    /// The leaf for addresses that find no room, and whether any has not.
    overflow: u32,
    pub is_full: bool,
}

impl Writer {
    pub fn new(overflow: u32) -> Self {
        let (nodes, lones) = (Allocator::new(0..NODES), Allocator::new(0..LONES));
        Self { nodes, lones, generation: 0, overflow, is_full: false }
    }

    /// Starts a `generation`, given that no worker still reads what went before `quiesced`.
    pub fn advance(&mut self, generation: u64, quiesced: u64) {
        self.generation = generation;
        self.nodes.reclaim(quiesced);
        self.lones.reclaim(quiesced);
    }

    /// Makes the trie agree with `source` on all addresses of `changed`.
    pub fn update(&mut self, trie: &Trie, source: &impl Source, changed: Prefix) {
        let mut level = Level { cells: &*trie.root, end: ROOT_BITS };
        let region = loop {
            if changed.length <= level.end {
                break changed;
            }
            let (cell, whole) =
                (level.cells[level.index(changed)].load(Relaxed), changed.shortened(level.end));
            let mut beneath = source.within(whole).filter(|it| it.0.length > level.end);
            if cell & NODE == 0 || beneath.nth(1).is_none() {
                break whole;
            }
            level = Self::node(trie, cell, level);
        };
        let prefixes = Vec::from_iter(source.within(region));
        self.paint(trie, level, level.span(region), source.around(region), &prefixes);
    }

    fn node<'a>(trie: &'a Trie, cell: u32, above: Level<'_>) -> Level<'a> {
        Level { cells: &trie.nodes[(cell & !NODE) as usize..][..256], end: above.end + 8 }
    }

    /// All of `prefixes` lie within `cells`.
    fn paint(
        &mut self,
        trie: &Trie,
        level: Level<'_>,
        mut cells: Range<usize>,
        around: Leaf,
        mut prefixes: &[(Prefix, Leaf)],
    ) {
        while let Some(&(first, leaf)) = prefixes.first() {
            let (span, last) =
                (level.span(first), first.shortened(first.length.min(level.end)).last());
            let inside;
            (inside, prefixes) =
                prefixes.split_at(prefixes.iter().take_while(|it| it.0 <= last).count());
            self.fill(trie, &level.cells[cells.start..span.start], around.value);
            cells.start = span.end;
            if first.length <= level.end {
                self.paint(trie, level, span, around.unless(leaf), &inside[1..]);
            } else {
                let old = level.cells[span.start].load(Relaxed);
                let new = match inside {
                    [_] => self.lone(trie, old, first, [around, around.unless(leaf)]),
                    _ => self.branch(trie, old, level, around, inside),
                };
                self.is_full |= new.is_none();
                self.fill(trie, &level.cells[span], new.unwrap_or(self.overflow));
            }
        }
        self.fill(trie, &level.cells[cells], around.value);
    }

    fn branch(
        &mut self,
        trie: &Trie,
        old: u32,
        level: Level<'_>,
        around: Leaf,
        prefixes: &[(Prefix, Leaf)],
    ) -> Option<u32> {
        let cell = if old & NODE != 0 { old } else { NODE | self.nodes.take()? << 8 };
        let node = Self::node(trie, cell, level);
        if cell != old {
            node.cells.iter().for_each(|stale| stale.store(0, Relaxed));
        }
        self.paint(trie, node, 0..256, around, prefixes);
        Some(cell)
    }

    fn lone(
        &mut self,
        trie: &Trie,
        old: u32,
        prefix: Prefix,
        [outside, inside]: [Leaf; 2],
    ) -> Option<u32> {
        let [[high, low], [high_mask, low_mask]] =
            [prefix, Prefix::of_bits(u128::MAX, prefix.length)].map(|it| it.halves.map(u64::to_be));
        let words = [
            high,
            low,
            high_mask,
            low_mask,
            u64::from(outside.value) << 32 | u64::from(inside.value),
        ];
        let of = |cell: u32| trie.lones[cell as usize % LONES].iter().zip(words);
        let is_same =
            old & LONE != 0 && of(old).take(4).all(|(word, new)| word.load(Relaxed) == new);
        let cell = if is_same { old } else { LONE | self.lones.take()? };
        of(cell).for_each(|(word, new)| word.store(new, Relaxed));
        Some(cell)
    }

    /// Writes only what differs, so that untouched pages stay unmapped and workers keep their lines.
    fn fill(&mut self, trie: &Trie, cells: &[AtomicU32], new: u32) {
        for cell in cells {
            let old = cell.load(Relaxed);
            if old != new {
                cell.store(new, Release);
                self.retire(trie, old);
            }
        }
    }

    fn retire(&mut self, trie: &Trie, cell: u32) {
        if cell & NODE != 0 {
            let first = cell & !NODE;
            trie.nodes[first as usize..][..256]
                .iter()
                .for_each(|it| self.retire(trie, it.load(Relaxed)));
            self.nodes.retire(first >> 8, self.generation);
        } else if cell & LONE != 0 {
            self.lones.retire(cell & !LONE, self.generation);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    impl Source for BTreeMap<Prefix, Leaf> {
        fn within(&self, outer: Prefix) -> impl Iterator<Item = (Prefix, Leaf)> {
            self.range(outer..=outer.last()).map(|(&prefix, &leaf)| (prefix, leaf))
        }

        fn around(&self, inner: Prefix) -> Leaf {
            let outer = (1..inner.length).filter_map(|length| self.get(&inner.shortened(length)));
            outer.fold(Leaf::default(), |so_far, &leaf| so_far.unless(leaf))
        }
    }

    #[test]
    fn every_address_has_its_longest_prefix_and_all_nodes_come_back() {
        let (trie, mut writer, mut all) = (Trie::new().unwrap(), Writer::new(1), BTreeMap::new());
        let mut rng = fastrand::Rng::with_seed(1);
        // Few bits vary, so that prefixes nest and share nodes.
        let varying = 0x0001_8381_8100_0181_0000_0100_0000_0183;
        let check = |all: &BTreeMap<_, _>, address: u128| {
            let whole = Prefix::of_bits(address, 128);
            let expected =
                all.get(&whole).map_or(all.around(whole), |&it| all.around(whole).unless(it));
            assert_eq!(
                trie.view().find::<16, 4096>(&address.to_be_bytes()),
                expected.value as usize
            );
        };
        for step in 0..3000 {
            let mut prefix =
                Prefix::of_bits(rng.u128(..) & varying, rng.u8(14..=128).min(rng.u8(14..200)));
            if rng.u32(..3000) < step
                && let Some((&old, _)) = all.range(prefix..).next()
            {
                prefix = old;
                all.remove(&old);
            } else {
                all.insert(prefix, Leaf { value: step + 2, dominates: rng.u8(..200) == 0 });
            }
            writer.advance(step.into(), step.into());
            writer.update(&trie, &all, prefix);
            let near = [prefix.bits(), prefix.last().bits(), prefix.bits().wrapping_sub(1)];
            near.into_iter()
                .chain((0..8).map(|_| rng.u128(..) & varying))
                .for_each(|it| check(&all, it));
        }
        while let Some((prefix, _)) = all.pop_last() {
            writer.update(&trie, &all, prefix);
        }
        writer.advance(u64::MAX, u64::MAX);
        for Allocator { unused, free, .. } in [writer.nodes, writer.lones] {
            assert!(unused.start > 100 && free.len() == unused.start as usize, "{}", free.len());
        }
    }
}
