//! The descriptor that says when to look for a port's events.
//!
//! Some events are found only by looking, such as a queue's fault, which a worker must not make a
//! system call to announce. So a timer stands beside the kernel's notices of changed interfaces.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{self, Errno};

use crate::linux::Netlink;
use crate::linux::poll::Waker;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct EventFd {
    waker: Waker,
    notices: Option<Netlink>,
}

impl EventFd {
    /// It starts out readable, since events may be waiting.
    pub fn new(has_interface: bool) -> io::Result<Self> {
        let waker = Waker::new()?;
        // Where a sandbox bars netlink, the timer finds the same events a little later.
        let notices = has_interface.then(Netlink::link_changes).and_then(Result::ok);
        notices.iter().try_for_each(|notices| waker.epoll.watch(notices.as_fd()))?;
        waker.timer.fire();
        Ok(Self { waker, notices })
    }

    pub fn signal(&self) {
        self.waker.timer.fire();
    }

    /// Call this before looking, so that a later change signals again.
    pub fn clear(&self) {
        self.waker.timer.set(POLL_INTERVAL);
        if let Some(notices) = &self.notices {
            // Reading a notice's first byte discards the rest.
            let read =
                || notices.socket().receive(&mut [0]).map_err(|cause| Errno::from_io_error(&cause));
            while let Ok(_) | Err(Some(Errno::NOBUFS)) = read() {}
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.epoll.as_fd()
    }
}
