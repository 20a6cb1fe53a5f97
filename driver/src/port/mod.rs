//! What a program touches: the builder, the open port and its queues. And the software that stands
//! between those and a device which lacks what was asked for.

pub(crate) mod builder;
pub(crate) mod choice;
pub(crate) mod event_fd;
#[allow(missing_debug_implementations)]
pub mod forwarding;
pub(crate) mod handle;
#[allow(unsafe_code)]
pub mod host;
mod inbox;
pub(crate) mod queue;
mod rule_set;
mod shared_tx;
#[cfg(feature = "smoltcp")]
pub(crate) mod smoltcp_device;
mod software_rx;
mod software_tx;
pub(crate) mod steering;
mod table;
pub(crate) mod trace;
pub(crate) mod tx_buffer;
mod wiring;
