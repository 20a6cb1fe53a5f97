//! What a run shows: counters, live rates and the summary. Serialised names are public for good.

mod counters;
mod forwarding;
mod live;
mod summary;

pub use counters::{Counts, LinkReport, LinkState, PortReport, QueueReport, WorkerReport};
pub use forwarding::{RouteReport, RuleReport, RuleReports, SetReport};
pub use live::{Live, log};
pub use summary::{PoolReport, Summary};

/// Rises only when a field goes or changes its meaning.
pub const JSON_VERSION: u32 = 1;
