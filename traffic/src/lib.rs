//! Making and measuring test traffic on Ringport's ports.
//!
//! Describe a [`Stream`] or a [`Profile`] of them, give open ports to a [`Tester`], and run it for a [`Report`].
//! [`Thresholds`] turn that into a pass or a failure, and [`rfc2544`] searches for the highest rate
//! that a device passes. [`Capture`] and [`Replay`] write and play files, and [`SelfTest`] proves two
//! ports that a cable joins.
//!
//! ```
//! use ringport::{Pool, Port};
//! use ringport_traffic::{Rate, Stream, Tester, Unpinned};
//!
//! let pool = Pool::builder(8192).build()?;
//! // On a ConnectX this would be "rdma:mlx5_0", and `measure_on` would take a second port.
//! let (port, queues) = Port::builder("null:").open(&pool)?;
//! let mut tester = Tester::builder(&pool).send_on(port, queues).build()?;
//!
//! let stream = Stream::new().size(128).flows(100).rate(Rate::Bits(1e9)).count(1000);
//! let report = tester.run(&stream, &mut Unpinned)?;
//! assert_eq!((report.sent.packets, report.sent.flows), (1000, 100));
//! # Ok::<(), ringport_traffic::Error>(())
//! ```
//!
//! A call that runs takes a [`Supervisor`], which starts and may pin its threads, hears its news,
//! and can stop it. The library has no global state, installs no signal handler and prints nothing.
#![warn(unnameable_types, missing_debug_implementations)]

// Sending goes `stream` -> `headers` -> `traffic` (from `flows`, `frame` and `tunnel`) -> `builder`
// (packets) -> `sender`, at the times that `schedule` gives. Receiving goes `recognise` -> `checker`
// -> `window` and `latency`. `layers` finds headers, and `seal` makes them right after a change.
// A `tester` owns the ports and runs `worker`s over both, and `report` says what they found.
mod backlog;
#[allow(unsafe_code)]
mod bpf;
mod builder;
mod capture;
mod captured;
mod checker;
mod checksum;
mod clock;
mod decode;
mod error;
mod ethernet;
mod fill;
mod flows;
mod frame;
mod headers;
mod latency;
mod layers;
mod limit;
mod links;
mod meter;
mod neighbour;
mod profile;
mod rate;
mod recognise;
mod replay;
mod report;
pub mod rfc2544;
mod ring;
mod schedule;
mod seal;
mod selection;
mod selftest;
mod sender;
mod signature;
mod sizes;
mod stream;
mod supervisor;
mod tester;
mod text;
mod threads;
mod thresholds;
mod traffic;
mod tunnel;
mod values;
mod window;
mod worker;

pub use bpf::Bpf;
pub use capture::{Capture, CaptureReport};
pub use captured::Frames;
pub use clock::Idle;
pub use decode::Decoded;
pub use error::{Error, ErrorKind, Result};
pub use latency::{Percentile, Percentiles};
pub use limit::{Flaw, Limit};
pub use meter::{Interval, StreamInterval};
pub use profile::Profile;
pub use rate::Rate;
pub use replay::Replay;
pub use replay::fcs::Fcs;
pub use replay::report::ReplayReport;
pub use replay::rewrite::{Mapping, Rewrite};
pub use report::{ReceiveReport, Report, SendReport, StreamReport};
pub use selection::Selection;
pub use selftest::SelfTest;
pub use selftest::report::{Finding, Incomplete, SelfTestReport, Status};
pub use selftest::speed::Speed;
pub use selftest::tuning::{Tuning, TuningRun};
pub use sizes::Sizes;
pub use stream::{Direction, Protocol, Stream};
pub use supervisor::{Notice, Supervisor, Unpinned};
pub use tester::Tester;
pub use tester::listen::Sink;
pub use tester::setup::TesterBuilder;
pub use thresholds::{Breach, Loss, Thresholds};
pub use tunnel::{Tunnel, TunnelKind};
pub use values::{Addresses, Field, Values};
