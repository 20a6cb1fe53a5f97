//! What `ringport-engine` needs of the driver beyond its public API. Any release may change it.

use crate::offload::target::with_head;
use crate::rule::classifier::Classifier;
use crate::rule::flow_cache::FlowCache;
use crate::rule::key;
use crate::rule::live::LiveRule;
use crate::{Filter, Packet, Port, Rule, RuleHits, RuleId};

pub use crate::linux::netlink::{Message, Netlink, attribute, attributes, field, find, text};
pub use crate::linux::punt::Punt;
pub use crate::linux::set_interface_up;
pub use crate::rule::division::{Reader, SetGuard, port_share};

/// With fewer filters, a search is as quick as a cache.
const WORTH_CACHING: usize = 8;

/// Finds the first of many filters that a frame matches. They test no set.
pub struct FirstMatch(Classifier);

/// One thread's memory of what a [`FirstMatch`] found for recent flows.
pub struct Recent(Option<FlowCache>);

impl FirstMatch {
    /// It can take a second for thousands.
    pub fn new(filters: impl IntoIterator<Item = Filter>) -> Self {
        Self(Classifier::new(filters.into_iter().map(Rule::new).map(LiveRule::new).collect()))
    }

    /// For use with this one alone.
    pub fn recent(&self) -> Recent {
        Recent((self.0.is_narrow && self.0.rules.len() >= WORTH_CACHING).then(FlowCache::new))
    }

    /// The filter's place. The frame has all its tags.
    #[inline(always)]
    pub fn find(&self, packet: &Packet, recent: &mut Recent) -> Option<usize> {
        let search = |head: &[u8]| self.search(head);
        let place = with_head(packet, |head| match recent.0.as_mut() {
            Some(cache) => key::of_usual(head)
                .map_or_else(|| search(head), |it| cache.get(it, || search(head))),
            None => search(head),
        });
        (place != u32::MAX).then_some(place as usize)
    }

    fn search(&self, head: &[u8]) -> u32 {
        self.0.find(head, || None).map_or(u32::MAX, |place| place as u32)
    }
}

/// Runs `read` on the start of a frame, in one piece that is long enough for its headers.
#[inline(always)]
pub fn with_headers<R>(packet: &Packet, read: impl FnOnce(&[u8]) -> R) -> R {
    with_head(packet, read)
}

/// What each of a port's rules has matched, in order. `None` while they are being changed.
pub fn rule_hits(port: &Port) -> Option<Vec<(RuleId, Option<RuleHits>)>> {
    port.rules.try_hits()
}
