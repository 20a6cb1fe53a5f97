//! Flow rules as users write them, and applying them in software. Nothing here knows a device.

mod action;
pub(crate) mod class;
pub(crate) mod classifier;
pub(crate) mod division;
mod filter;
mod flow;
pub(crate) mod flow_cache;
mod forwarding;
pub(crate) mod funnel;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod key;
pub(crate) mod live;
mod parse;
pub(crate) mod pattern;
mod policy;
mod print;
pub(crate) mod receive;
pub(crate) mod rss;
pub(crate) mod subtract;
mod term;
mod tuples;

pub use action::RuleAction;
pub use filter::Filter;
pub(crate) use flow::{MAX_RULES, check_all, check_counts};
pub use flow::{Rule, RuleId};
pub(crate) use policy::{Change, Placement, Policy, Steer, check_macs};
