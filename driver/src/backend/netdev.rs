//! The kernel interface under a packet or xdp port: its addresses, its link state and its events.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::backend::config::Config;
use crate::backend::plain;
use crate::common::lock::lock;
use crate::linux::poll::{Epoll, new_eventfd, signal};
use crate::linux::sys::{During, Socket};
use crate::linux::{Interface, LinkChange, Netlink};
use crate::{DropReason, Error, ErrorKind, Event, Link, MacAddr, Packet, PortInfo};
use crate::{Receive, Result};

/// The longest alternative name that the kernel allows.
const LONGEST_NAME: usize = 127;

/// Refuses a spec whose target cannot be the name of an interface.
pub(crate) fn check_target(kind: &str, config: &Config) -> Result<()> {
    if (1..=LONGEST_NAME).contains(&config.target.len()) {
        return Ok(());
    }
    Err(Error::config(
        format!("the port needs an interface name of 1 to {LONGEST_NAME} bytes"),
        format!("write it like {kind}:veth0"),
    ))
}

struct Monitor {
    changes: Netlink,
    queries: Netlink,
    events: VecDeque<Event>,
    removal_reported: bool,
}

/// Queues read only the atomics, so they never wait for the control side.
pub(crate) struct Netdev {
    /// As it was when the port opened.
    pub interface: Interface,
    /// The addresses for `Receive::Own`; none in the other modes.
    pub macs: Vec<MacAddr>,
    mtu: AtomicUsize,
    up: AtomicBool,
    removed: AtomicBool,
    changed: AtomicBool,
    is_open_to_rules: AtomicBool,
    /// An eventfd that is readable for good once the interface is gone.
    removal: OwnedFd,
    monitor: Mutex<Monitor>,
    /// Holds promiscuous mode and extra addresses, which the kernel undoes when it closes.
    memberships: Socket,
}

impl Netdev {
    pub fn new(config: &Config) -> Result<Self> {
        // Subscribed first, so that no change falls between the look-up and the first notification.
        let changes = Netlink::link_changes()?;
        let interface = Interface::find(&config.target)?;
        let queries = Netlink::route()?;
        let macs = match config.receive {
            // An address of its own leaves the host the traffic to the interface's.
            Receive::Own if config.macs.is_empty() => vec![MacAddr::random()],
            Receive::Own => config.macs.clone(),
            _ => Vec::new(),
        };
        Ok(Self {
            macs,
            mtu: interface.mtu.into(),
            up: interface.is_up().into(),
            removed: false.into(),
            changed: false.into(),
            is_open_to_rules: false.into(),
            removal: new_eventfd().during("make an eventfd")?,
            monitor: Monitor { changes, queries, events: VecDeque::new(), removal_reported: false }
                .into(),
            memberships: Socket::packet()?,
            interface,
        })
    }

    /// Opens the card's address filter as far as `receive` needs.
    pub fn set_rx_mode(&self, receive: Receive) -> Result<()> {
        let (socket, index) = (&self.memberships, self.interface.index);
        let join = |kind, mac| {
            let joined = socket.set_membership(libc::PACKET_ADD_MEMBERSHIP, index, kind, mac);
            joined.during("open the interface's address filter")
        };
        match receive {
            Receive::None => Ok(()),
            Receive::All | Receive::Copy => join(libc::PACKET_MR_PROMISC, None),
            Receive::Own => {
                let is_new = |mac: &&MacAddr| !mac.is_multicast() && **mac != self.interface.mac;
                for &mac in self.macs.iter().filter(is_new) {
                    join(libc::PACKET_MR_UNICAST, Some(mac))?;
                }
                join(libc::PACKET_MR_ALLMULTI, None)
            }
        }
    }

    /// Lets in the frames to any address for as long as rules may want them.
    pub fn open_to_rules(&self, wanted: bool) -> Result<()> {
        if self.is_open_to_rules.load(Relaxed) != wanted {
            let option =
                if wanted { libc::PACKET_ADD_MEMBERSHIP } else { libc::PACKET_DROP_MEMBERSHIP };
            let changed = self.memberships.set_membership(
                option,
                self.interface.index,
                libc::PACKET_MR_PROMISC,
                None,
            );
            changed.during("change the interface's address filter")?;
            self.is_open_to_rules.store(wanted, Relaxed);
        }
        Ok(())
    }

    /// What the interface decides; the back end fills in the rest.
    pub fn info(&self, config: &Config, mode: &'static str) -> Result<PortInfo> {
        let mut info = PortInfo::new(config, mode)?;
        info.interface = Some(self.interface.name.clone());
        info.mac = info.mac.or(self.macs.first().copied()).or(Some(self.interface.mac));
        info.mtu = self.interface.mtu;
        info.numa_node = self.interface.numa_node();
        if !self.interface.is_up() {
            info.warnings.push(format!(
                "the link is down; check the other end, and `ip link set dev {} up`",
                self.interface.name
            ));
        }
        Ok(info)
    }

    pub fn waker(&self) -> Result<RxWaker> {
        let epoll = Epoll::new().during("make an epoll set")?;
        epoll.watch(&self.removal).during("watch a socket")?;
        Ok(RxWaker { epoll, sockets_watched: 0 })
    }

    /// Fails once the interface is gone.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.removed.load(Relaxed) { Err(self.removed_error()) } else { Ok(()) }
    }

    #[cold]
    fn removed_error(&self) -> Error {
        Error::new(ErrorKind::Removed, "the interface was deleted or left this namespace")
            .with_remedy("open the port again once it is back")
            .on(&self.interface.name)
    }

    #[cold]
    pub fn mark_removed(&self) {
        self.removed.store(true, Relaxed);
        signal(&self.removal);
    }

    pub fn mtu(&self) -> usize {
        self.mtu.load(Relaxed)
    }

    /// The length of a frame that may be sent, or why it may not.
    #[inline(always)]
    pub fn sendable(&self, packet: &Packet) -> Result<usize, DropReason> {
        plain::sendable(packet, self.mtu.load(Relaxed))
    }

    /// What to count a frame as when the interface's driver turns it away.
    pub fn tx_drop_reason(&self) -> DropReason {
        if self.up.load(Relaxed) { DropReason::TxRefused } else { DropReason::TxLinkDown }
    }

    fn query(&self, queries: &Netlink) -> Result<Interface> {
        let now = queries.interface(self.interface.index);
        if now.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::ENODEV)) {
            self.mark_removed();
        }
        self.check()?;
        now.during("read the link's state")
    }

    pub fn link(&self) -> Result<Link> {
        let monitor = lock(&self.monitor);
        Ok(link_of(&self.query(&monitor.queries)?, &monitor.queries))
    }

    pub fn poll_event(&self) -> Option<Event> {
        let monitor = &mut *lock(&self.monitor);
        let mut missed_some = false;
        while self.check().is_ok()
            && let Some(change) = monitor.changes.link_change()
        {
            match change {
                LinkChange::Changed(now) if now.index == self.interface.index => {
                    self.update(monitor, &now)
                }
                LinkChange::Deleted(index) if index == self.interface.index => self.mark_removed(),
                LinkChange::Gap => missed_some = true,
                _ => {}
            }
        }
        if missed_some && let Ok(now) = self.query(&monitor.queries) {
            self.update(monitor, &now);
        }
        monitor.events.pop_front().or_else(|| {
            let is_news = self.check().is_err() && !monitor.removal_reported;
            monitor.removal_reported |= is_news;
            is_news.then_some(Event::Removed)
        })
    }

    /// Whether `poll_event` has heard of any change to the interface since the last call.
    pub fn take_change(&self) -> bool {
        self.changed.swap(false, Relaxed)
    }

    fn update(&self, monitor: &mut Monitor, now: &Interface) {
        self.changed.store(true, Relaxed);
        if self.mtu.swap(now.mtu, Relaxed) != now.mtu {
            monitor.events.push_back(Event::Mtu(now.mtu));
        }
        if self.up.swap(now.is_up(), Relaxed) != now.is_up() {
            monitor.events.push_back(Event::Link(link_of(now, &monitor.queries)));
        }
    }
}

/// Readable while one of a queue's sockets is, and once the interface is gone.
pub(crate) struct RxWaker {
    epoll: Epoll,
    sockets_watched: usize,
}

impl RxWaker {
    /// Watches `sockets`, which are the same at each call. Put off until the first sleep, since
    /// the kernel does more for each frame on a socket that is watched.
    pub fn watch<'a>(&mut self, sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Result<()> {
        for socket in sockets.skip(self.sockets_watched) {
            self.epoll.watch(socket).during("watch a socket")?;
            self.sockets_watched += 1;
        }
        Ok(())
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn link_of(interface: &Interface, queries: &Netlink) -> Link {
    let up = interface.is_up();
    Link { up, speed: up.then(|| queries.socket().speed(interface)).flatten() }
}
