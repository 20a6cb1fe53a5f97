//! The descriptor that says when to look for a port's events.
//!
//! Some events are found only by looking, such as a queue's fault, which a worker must not make a
//! system call to announce. So a timer stands beside the kernel's notices of changed interfaces.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{self, Errno};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

const LONGEST_SILENCE: Duration = Duration::from_millis(250);

pub(crate) struct EventBell {
    epoll: OwnedFd,
    timer: OwnedFd,
    notices: Option<OwnedFd>,
}

fn interface_notices() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
    Ok(socket)
}

impl EventBell {
    /// It starts out ringing, since events may be waiting.
    pub fn new(has_interface: bool) -> io::Result<Self> {
        let bell = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            // Where a sandbox bars netlink, the timer finds the same events a little later.
            notices: has_interface.then(interface_notices).and_then(Result::ok),
        };
        for source in bell.notices.iter().chain([&bell.timer]) {
            epoll::add(&bell.epoll, source, EventData::new_u64(0), EventFlags::IN)?;
        }
        bell.ring();
        Ok(bell)
    }

    pub fn ring(&self) {
        self.set_timer(Duration::from_nanos(1));
    }

    /// Call this before looking, so that a later change rings again.
    pub fn silence(&self) {
        self.set_timer(LONGEST_SILENCE);
        if let Some(notices) = &self.notices {
            // Reading a notice's first byte discards the rest.
            while let Ok(_) | Err(Errno::NOBUFS) = io::read(notices, &mut [0]) {}
        }
    }

    fn set_timer(&self, delay: Duration) {
        let it_value = Timespec::try_from(delay).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // With a valid timer and time this cannot fail.
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}

impl AsFd for EventBell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
