//! A poll-mode packet I/O driver.
//!
//! Open a [`Port`] on a [`Pool`], give each thread its own [`RxQueue`] and [`TxQueue`], and move
//! [`Burst`]s between them. Neither call waits for traffic or for room.
//!
//! ```
//! use ringport::{Burst, Pool, Port};
//!
//! let pool = Pool::builder(8192).build()?;
//! // On a ConnectX this would be "rdma:enp1s0f0,receive=all".
//! let (port, mut queues) = Port::builder("null:").open(&pool)?;
//! let (rx, tx) = (&mut queues.rx[0], &mut queues.tx[0]);
//!
//! let _cache = pool.thread_cache();
//! let mut burst = Burst::with_capacity(256);
//! for _ in 0..10 {
//!     rx.recv(&mut burst)?;
//!     burst.retain(|packet| packet.len() >= 60);
//!     tx.send(&mut burst)?;
//! }
//! assert_eq!(port.stats().tx.packets, 2560);
//! # Ok::<(), ringport::Error>(())
//! ```
//!
//! The library has no global set-up, starts no thread, installs no signal handler and prints
//! nothing.
//!
//! # Waiting and system calls
//!
//! On a thread with a [`ThreadCache`], the library takes no lock and allocates nothing to move
//! packets. What [`recv`](RxQueue::recv), [`send`](TxQueue::send) and
//! [`reclaim`](TxQueue::reclaim) ask of the kernel depends on the kind of port:
//!
//! | Kind | System calls | Can sleep |
//! |---|---|---|
//! | `rdma` | Only to reset a queue after a fault or a stall | In those, until the firmware answers |
//! | `xdp` | To send; to receive only with `busy-poll` or when a zero-copy driver asks | In the kernel's allocator |
//! | `packet` | To send; to receive only a frame that is longer than a slot | In the kernel's allocator |
//! | `memif` | To wake a peer that sleeps, and when idle to look at the socket | While a connection begins or ends, which also allocates; or if a hostile peer makes its descriptors block |
//! | `pcap` | To read and write | On a regular file, for its disk; never on a pipe, socket or terminal |
//! | `null` | None | Never |
//!
//! Where software spreads frames over queues, `recv` also wakes a queue that sleeps. Send queues
//! that share one of the device's take turns by a lock that they never wait for.
//!
//! Opening, dropping, [`arm`](RxQueue::arm) and the calls of [`Port`] make system calls on every
//! kind that has a device, a peer or a file, and all but `arm` may wait.
#![warn(unnameable_types, missing_debug_implementations)]

pub mod backend;
mod common;
#[cfg(fuzzing)]
pub mod fuzzing;
mod linux;
mod offload;
mod port;
mod rule;

pub use backend::info::{PortInfo, PortOutline, PortProbe};
pub use backend::kind::{Medium, PortKind};
pub use backend::rdma::{RdmaDevice, rdma_devices};
pub use common::count::parse_count;
pub use common::error::{Error, ErrorKind, Result};
pub use common::event::{Direction, Event, Fault, FaultKind, Link};
pub use common::features::Features;
pub use common::headers::{FiveTuple, Headers, Tunnel, TunnelKind};
pub use common::mac::MacAddr;
pub use common::rate::BitRate;
pub use common::spec::Spec;
pub use common::stats::{DeviceCounters, DropReason, Drops, PortStats, QueueStats, Totals};
pub use offload::{Encapsulation, fill_checksums, swap_macs};
pub use port::builder::PortBuilder;
pub use port::handle::{Port, Queues};
pub use port::queue::{RxQueue, TxQueue};
#[cfg(feature = "smoltcp")]
pub use port::smoltcp_device::{SmoltcpDevice, SmoltcpRxToken, SmoltcpTxToken};
pub use port::trace::TracedPacket;
pub use port::tx_buffer::TxBuffer;
// For ringport-engine and libringport. No part of the promise of compatibility.
#[doc(hidden)]
pub use port::{forwarding, host};
pub use ringport_pool::{
    Burst, Checksum, HostSegment, HugePages, NoRoom, Packet, Pool, PoolAudit, PoolBuilder,
    PoolError, PoolErrorKind, PoolInfo, PoolStats, ThreadCache,
};
pub use rule::class::Class;
pub use rule::live::{RuleHits, RuleStats};
pub use rule::receive::Receive;
pub use rule::rss::{RssHasher, RssKey};
pub use rule::{Filter, Rule, RuleAction, RuleId};
