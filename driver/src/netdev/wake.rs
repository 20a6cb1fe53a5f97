//! The descriptor that a receive queue sleeps on.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::sys::{During, checked, owned};
use crate::Result;

/// Readable for good once it has rung.
pub(super) struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointers, and returns a new descriptor.
        let fd = unsafe { owned(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) };
        fd.during("make an eventfd").map(Self)
    }

    pub fn ring(&self) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::eventfd_write(self.0.as_raw_fd(), 1) };
    }
}

/// Readable while one of a queue's sockets is, and once the interface is gone.
pub(crate) struct Waker {
    epoll: OwnedFd,
    sockets_watched: usize,
}

impl Waker {
    pub(super) fn new(removal: &Bell) -> Result<Self> {
        // SAFETY: the call takes no pointers, and returns a new descriptor.
        let epoll = unsafe { owned(libc::epoll_create1(libc::EPOLL_CLOEXEC)) };
        let waker = Self { epoll: epoll.during("make an epoll set")?, sockets_watched: 0 };
        waker.add(removal.0.as_fd())?;
        Ok(waker)
    }

    fn add(&self, fd: BorrowedFd<'_>) -> Result<()> {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        let (set, fd) = (self.epoll.as_raw_fd(), fd.as_raw_fd());
        // SAFETY: the event is a live variable.
        let added = checked(unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event) });
        added.during("watch a socket").map(drop)
    }

    /// Watches `sockets`, which are the same at each call. Put off until the first sleep, since
    /// the kernel does more for each frame on a socket that is watched.
    pub fn watch<'a>(&mut self, sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Result<()> {
        for socket in sockets.skip(self.sockets_watched) {
            self.add(socket)?;
            self.sockets_watched += 1;
        }
        Ok(())
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
