//! A packet forwarder to embed: pinned workers, stages of your own, reconnecting and draining.
//!
//! Ports pair up in order, and each forwards to its peer. A packet goes from a receive ring through
//! your [`Stage`]s to a send ring, with no allocation or lock on the way. This is
//! `examples/forwarder.rs`:
//!
//! ```no_run
#![doc = include_str!("../examples/forwarder.rs")]
//! ```
//!
//! Rules can also filter by [sets of prefixes](PrefixSet), and mirror, balance and limit. With
//! [`EngineBuilder::route`], packets go where the kernel's routes say.
//!
//! # Threads
//!
//! The thread that starts an [`Engine`] is its control thread, and keeps it going by calling
//! [`Engine::poll`]. The engine starts one pinned thread for each worker, and a short-lived one for
//! each step that can wait for a card: closing a port, opening it again, changing its rules. A router
//! has two more, for the kernel's tables and for its packets. Workers never wait for the control thread.
//!
//! The library has no global state, installs no signal handler and prints nothing. It reports by
//! [`Event`]s and by [counters](PortStatus).
#![warn(unnameable_types, missing_debug_implementations)]

mod broker;
mod builder;
mod control;
mod datapath;
mod engine;
mod error;
mod event;
mod host;
#[doc(hidden)]
pub mod internal;
mod port;
mod route;
mod settings;
mod status;
mod worker;

pub use broker::set::PrefixSet;
pub use builder::EngineBuilder;
pub use control::inspect::CaptureSettings;
pub use control::start::Plan;
pub use datapath::stage::{Stage, StageQueue};
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use event::{CapturedFrame, Event, EventKind, FramePoint, QueueDump, TraceRecord};
pub use port::rules::{RuleChange, RuleUpdate};
pub use route::settings::{Bypass, NextHop, RouteStatus, Routing};
pub use settings::{IdleMode, MacEdit};
pub use status::{DROP_REASONS, KERNEL_CAUSES, NO_HEADROOM, PortStatus, UNSENT, WorkerStatus};
