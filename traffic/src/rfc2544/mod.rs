//! The throughput, latency, frame-loss and back-to-back tests of RFC 2544, over a list of frame sizes.

mod back_to_back;
mod mix;
mod search;
mod test;
mod trial;

pub use back_to_back::BackToBack;
pub use search::Throughput;
pub use test::{Progress, SizeReport, Test};
pub use trial::Trial;
