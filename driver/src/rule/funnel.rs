//! What a device does for rules that software applies.
//!
//! Software cannot hand a frame back to the kernel. So the device takes away only the frames that
//! are certainly not the kernel's, and gives both a copy of the rest. The port's share is then
//! exact, and the kernel's errs on the side of too much.

use super::filter::Node;
use super::pattern::{Field, Pattern, of_node};
use super::policy::Policy;
use super::subtract::subtract;
use crate::Receive;

/// Past this many patterns, frames are copied rather than taken.
const MOST_PATTERNS: usize = 16_384;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Funnel {
    /// The frames that only the port gets.
    pub taken: Vec<Pattern>,
    /// Whether the port needs a copy of all others, and not only what the mode gives it.
    pub copies_all: bool,
    /// Whether the kernel may get frames that the rules keep from it.
    pub leaks: bool,
}

impl Funnel {
    pub const LEAK: &str = "the kernel also gets some frames that the rules keep from it, such as \
                            fragments or untagged frames, which the device cannot tell from its own";

    pub fn new(policy: &Policy) -> Self {
        let (mut funnel, mut holes) = (Self::default(), Vec::new());
        // With `all`, the mode takes whatever the rules after the kernel's last one would.
        let last_hole = policy.rules.iter().rposition(|rule| rule.feeds_kernel());
        let deciding = match policy.receive {
            Receive::All => last_hole.map_or(0, |last| last + 1),
            _ => policy.rules.len(),
        };
        for rule in &policy.rules[..deciding] {
            if rule.feeds_kernel() {
                holes.extend(funnel.around(&rule.filter.0));
            } else {
                let within = funnel.within(&rule.filter.0);
                funnel.take(within, &holes);
            }
        }
        funnel.take(Self::taken_by_mode(policy), &holes);
        funnel.taken.sort_unstable();
        funnel.taken.dedup();
        funnel.copies_all = funnel.leaks || !holes.is_empty() || policy.receive == Receive::Copy;
        funnel
    }

    /// For a device that lacks the room for more: it takes nothing that a rule might give away.
    pub fn coarse(policy: &Policy) -> Self {
        let has_holes = policy.rules.iter().any(|rule| rule.feeds_kernel());
        let taken = if has_holes { Vec::new() } else { Self::taken_by_mode(policy) };
        Self { taken, copies_all: true, leaks: true }
    }

    fn taken_by_mode(policy: &Policy) -> Vec<Pattern> {
        match policy.receive {
            Receive::All => vec![Pattern::ANY],
            Receive::Own => {
                policy.macs.iter().map(|&it| Pattern::mac(Field::DST_MAC, it)).collect()
            }
            Receive::Copy | Receive::None => Vec::new(),
        }
    }

    /// Keeps only the patterns that a device can test.
    pub fn restrict(&mut self, can_test: impl FnMut(&Pattern) -> bool) {
        let before = self.taken.len();
        self.taken.retain(can_test);
        self.leaks |= self.taken.len() < before;
        self.copies_all |= self.leaks;
    }

    fn take(&mut self, patterns: Vec<Pattern>, holes: &[Pattern]) {
        let pieces = self.cut(patterns, holes);
        let room = MOST_PATTERNS.saturating_sub(self.taken.len());
        self.leaks |= pieces.len() > room;
        self.taken.extend(pieces.into_iter().take(room));
    }

    /// As much of `pieces` outside `holes` as patterns can describe.
    fn cut(&mut self, mut pieces: Vec<Pattern>, holes: &[Pattern]) -> Vec<Pattern> {
        for hole in holes {
            for whole in Vec::from_iter(pieces.extract_if(.., |piece| piece.overlaps(hole))) {
                let left = subtract(&whole, hole);
                let fits = pieces.len() < MOST_PATTERNS;
                self.leaks |= left.untagged || left.fragments.is_some() || !fits;
                pieces.extend(left.pieces.into_iter().filter(|_| fits));
            }
        }
        pieces
    }

    /// Patterns that match no frame which `node` does not.
    fn within(&mut self, node: &Node) -> Vec<Pattern> {
        of_node(node).unwrap_or_else(|_| match node {
            Node::Or(items) => items.iter().flat_map(|item| self.within(item)).collect(),
            Node::Not(inner) => {
                let holes = self.around(inner);
                self.cut(vec![Pattern::ANY], &holes)
            }
            Node::And(items) => {
                let mut so_far = vec![Pattern::ANY];
                for item in items {
                    so_far = both(&so_far, &self.within(item)).unwrap_or_else(|| self.give_up());
                }
                so_far
            }
            Node::Test(_) | Node::Inner(_) | Node::Set(..) => self.give_up(),
        })
    }

    fn give_up(&mut self) -> Vec<Pattern> {
        self.leaks = true;
        Vec::new()
    }

    /// Patterns that match every frame which `node` does.
    fn around(&mut self, node: &Node) -> Vec<Pattern> {
        of_node(node).unwrap_or_else(|_| {
            self.leaks = true;
            match node {
                Node::Or(items) => items.iter().flat_map(|item| self.around(item)).collect(),
                Node::And(items) => items.iter().fold(vec![Pattern::ANY], |so_far, item| {
                    both(&so_far, &self.around(item)).unwrap_or(so_far)
                }),
                Node::Inner(_) => Pattern::tunnels().collect(),
                Node::Test(_) | Node::Not(_) | Node::Set(..) => vec![Pattern::ANY],
            }
        })
    }
}

/// The frames that match one of each, unless that takes too many patterns.
fn both(some: &[Pattern], others: &[Pattern]) -> Option<Vec<Pattern>> {
    let pairs = some.iter().flat_map(|one| others.iter().filter_map(|other| one.and(other)));
    (some.len() * others.len() <= MOST_PATTERNS).then(|| pairs.collect())
}
