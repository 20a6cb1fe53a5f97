//! What the engine tells its caller, and the words for it.

use std::fmt;
use std::time::{Duration, SystemTime};

use ringport::{Direction, Link, PortInfo, RxQueue, TracedPacket, TxQueue};

use crate::host::cores::CoreList;
use crate::status::{LATE_AFTER, STABLE_AFTER};

pub(crate) type Listener = Box<dyn FnMut(&Event) + Send>;

/// Something that happened, for [`EngineBuilder::on_event`](crate::EngineBuilder::on_event).
/// It displays as a message for a log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The number of the port that it is about.
    pub port: Option<usize>,
    /// That port's spec, with any secret hidden.
    pub spec: Option<String>,
    /// What happened.
    pub kind: EventKind,
}

/// What an [`Event`] says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// A port has opened for the first time, or has come back different.
    #[non_exhaustive]
    Opened {
        /// What is in force.
        info: Box<PortInfo>,
        /// Its link, if that could be read.
        link: Option<Link>,
    },
    /// An event of the driver's, such as a link that went down.
    Driver(ringport::Event),
    /// A port has failed, and is being closed. Its pair stops, and the other pairs go on.
    #[non_exhaustive]
    Disconnected {
        /// How it failed.
        cause: String,
        /// Whether the engine waits for it to come back.
        waits: bool,
    },
    /// A try at opening a port again has failed, for another reason than the last.
    #[non_exhaustive]
    ReconnectFailed {
        /// Why.
        reason: String,
    },
    /// A port is open again, under its current rules.
    #[non_exhaustive]
    Reconnected {
        /// For how long it was gone.
        after: Duration,
    },
    /// A port has begun to [flap](crate::PortStatus::is_flapping).
    Flapping,
    /// The worker on this core has become [late](crate::WorkerStatus::is_late).
    WorkerLate(usize),
    /// The worker on this core answers again.
    WorkerBack(usize),
    /// These cores get no worker, since there are too few queues.
    UnusedCores(Vec<usize>),
    /// A packet of [`EngineBuilder::trace`](crate::EngineBuilder::trace).
    Traced(Box<TraceRecord>),
    /// A queue that is about to close, for
    /// [`EngineBuilder::dump_rings`](crate::EngineBuilder::dump_rings).
    Dump(QueueDump),
    /// An automatic choice that fell short, or a hazard.
    Warning(String),
}

impl Event {
    pub(crate) fn general(kind: EventKind) -> Self {
        Self { port: None, spec: None, kind }
    }

    /// Whether a log should mark it as a warning.
    pub fn is_warning(&self) -> bool {
        use EventKind::*;
        matches!(self.kind, Flapping | WorkerLate(_) | UnusedCores(_) | Warning(_))
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.iter().try_for_each(|spec| write!(f, "{spec}: "))?;
        match &self.kind {
            EventKind::Opened { info, link } => {
                let PortInfo { backend, mode, vector, rx_queues, tx_queues, mtu, mac, .. } = **info;
                write!(f, "{backend}, {mode} mode, {vector}, ")?;
                write!(f, "{rx_queues} rx and {tx_queues} tx queues, MTU {mtu}")?;
                mac.iter().try_for_each(|mac| write!(f, ", {mac}"))?;
                link.iter().try_for_each(|&link| write!(f, ", {}", ringport::Event::Link(link)))
            }
            EventKind::Driver(event) => event.fmt(f),
            EventKind::Disconnected { cause, waits: true } => {
                write!(f, "{cause}; waiting for the device to come back")
            }
            EventKind::Disconnected { cause: text, .. } | EventKind::Warning(text) => text.fmt(f),
            EventKind::ReconnectFailed { reason } => write!(f, "not back yet: {reason}"),
            EventKind::Reconnected { after } => write!(f, "reconnected after {after:.1?}"),
            EventKind::Flapping => write!(
                f,
                "the port fails again and again; it is not ready until it has stayed open for \
                 {STABLE_AFTER:?}"
            ),
            EventKind::WorkerLate(core) => {
                write!(f, "the worker on core {core} has not answered for {LATE_AFTER:?}")
            }
            EventKind::WorkerBack(core) => write!(f, "the worker on core {core} is back"),
            EventKind::UnusedCores(cores) => {
                write!(f, "no queue is left for core {}", CoreList(cores.clone()))
            }
            EventKind::Traced(record) => record.fmt(f),
            EventKind::Dump(dump) => dump.fmt(f),
        }
    }
}

/// A packet as a receive queue delivered it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TraceRecord {
    /// The port's number.
    pub port: usize,
    /// The receive queue's index.
    pub queue: usize,
    /// Its place in that queue's trace, from 1.
    pub number: usize,
    /// What the driver recorded.
    pub packet: TracedPacket,
}

impl TraceRecord {
    /// Ends a queue's trace.
    pub(crate) fn take(port: usize, rx: &mut RxQueue) -> impl Iterator<Item = Self> + use<> {
        let queue = rx.index();
        (1..).zip(rx.finish_trace()).map(move |(number, packet)| Self {
            port,
            queue,
            number,
            packet,
        })
    }
}

impl fmt::Display for TraceRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rx queue {}, packet {}: {}", self.queue, self.number, self.packet)
    }
}

/// The state of a queue's rings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueDump {
    /// The port's number.
    pub port: usize,
    /// Whether it is a receive queue or a send queue.
    pub direction: Direction,
    /// The queue's index.
    pub queue: usize,
    /// The driver's description, which is for people and may change.
    pub text: String,
}

impl QueueDump {
    pub(crate) fn of_rx(port: usize, rx: &RxQueue) -> Self {
        Self { port, direction: Direction::Rx, queue: rx.index(), text: rx.dump() }
    }

    pub(crate) fn of_tx(port: usize, tx: &TxQueue) -> Self {
        Self { port, direction: Direction::Tx, queue: tx.index(), text: tx.dump() }
    }
}

impl fmt::Display for QueueDump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.direction == Direction::Rx { "rx" } else { "tx" };
        write!(f, "{side} queue {}: {}", self.queue, self.text.trim_end())
    }
}

/// Where on its way a frame was captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FramePoint {
    /// As it arrived, before any stage.
    Received,
    /// As a send queue took it.
    Sent,
    /// As it was dropped, for this reason.
    Dropped(&'static str),
}

/// A frame, with any stripped VLAN tag put back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CapturedFrame {
    /// When its worker copied it, on the host's clock.
    pub time: SystemTime,
    /// The whole frame.
    pub bytes: Vec<u8>,
    /// The number of the port that received it, sent it, or counts it as dropped.
    pub port: usize,
    /// Which of those.
    pub point: FramePoint,
}
