//! The system calls that the model makes for itself. They go around its own hooks.
#![allow(unsafe_code)]

use crate::dma::Region;
use libc::{c_int, c_long, c_void};
use std::time::Duration;

pub fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

pub fn set_errno(code: c_int) {
    // SAFETY: the location is this thread's errno.
    unsafe { *libc::__errno_location() = code };
}

fn checked(result: c_long) -> Result<c_long, c_int> {
    if result == -1 { Err(errno()) } else { Ok(result) }
}

/// A descriptor that the model owns.
pub struct Fd(pub c_int);

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

pub fn open_null() -> Result<c_int, c_int> {
    let flags = libc::O_RDWR | libc::O_CLOEXEC;
    // SAFETY: the path is a C string.
    let fd = checked(unsafe {
        libc::syscall(libc::SYS_openat, libc::AT_FDCWD, c"/dev/null".as_ptr(), flags)
    })?;
    Ok(fd as c_int)
}

/// A pair of message sockets: the model's end, and the program's.
pub fn socket_pair() -> Result<(Fd, c_int), c_int> {
    let mut ends: [c_int; 2] = [0; 2];
    let kind = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC;
    // SAFETY: `ends` has room for both descriptors.
    checked(unsafe { libc::socketpair(libc::AF_UNIX, kind, 0, ends.as_mut_ptr()) }.into())?;
    Ok((Fd(ends[0]), ends[1]))
}

pub fn send(fd: c_int, bytes: &[u8]) -> bool {
    // SAFETY: the pointer and length are those of a slice.
    unsafe {
        libc::send(fd, bytes.as_ptr().cast(), bytes.len(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
            > 0
    }
}

pub fn receive(fd: c_int, into: &mut [u8]) -> Option<usize> {
    // SAFETY: the pointer and length are those of a slice.
    let length =
        unsafe { libc::recv(fd, into.as_mut_ptr().cast(), into.len(), libc::MSG_DONTWAIT) };
    (length > 0).then_some(length as usize)
}

pub fn read(fd: c_int, into: &mut [u8]) -> Option<usize> {
    // SAFETY: the pointer and length are those of a slice.
    let length = unsafe { libc::syscall(libc::SYS_read, fd, into.as_mut_ptr(), into.len()) };
    (length > 0).then_some(length as usize)
}

pub fn write(fd: c_int, bytes: &[u8]) -> bool {
    // SAFETY: the pointer and length are those of a slice.
    unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) > 0 }
}

/// Sleeps for `time`, or until one of `watched` can be read.
pub fn wait(watched: &mut [libc::pollfd], time: Duration) {
    let timeout =
        libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
    // SAFETY: the pointer and length are those of a slice.
    unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &timeout, std::ptr::null()) };
    // A deleted device would end every later wait at once.
    watched
        .iter_mut()
        .filter(|entry| entry.revents & !libc::POLLIN != 0)
        .for_each(|entry| entry.fd = -1);
}

/// Runs `spawn` with all signals blocked, so that a thread it starts takes none of the program's.
pub fn without_signals(spawn: impl FnOnce()) {
    // SAFETY: a signal set is plain data, and both are valid for the calls.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed::<(libc::sigset_t, libc::sigset_t)>();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}

/// Lets this thread run wherever `process` may, since the thread that started it may be pinned.
pub fn share_cores_of(process: u32) {
    // SAFETY: a CPU set is plain data, and its size is passed.
    unsafe {
        let mut cores = std::mem::zeroed::<libc::cpu_set_t>();
        if libc::sched_getaffinity(process as _, size_of_val(&cores), &mut cores) == 0 {
            libc::sched_setaffinity(0, size_of_val(&cores), &cores);
        }
    }
}

pub fn interrupt_self() {
    // SAFETY: sending a signal touches no memory.
    unsafe { libc::kill(libc::getpid(), libc::SIGINT) };
}

/// Pages that the model and the program each map, so that neither can unmap the other's view.
pub struct SharedPages {
    file: Fd,
    pub view: Region,
}

impl SharedPages {
    pub fn new(length: usize) -> Result<Self, c_int> {
        // SAFETY: the name is a C string.
        let file = checked(
            unsafe { libc::memfd_create(c"connectx-registers".as_ptr(), libc::MFD_CLOEXEC) }.into(),
        )?;
        let file = Fd(file as c_int);
        // SAFETY: the descriptor is ours.
        checked(unsafe { libc::ftruncate(file.0, length as _) }.into())?;
        let address = map(&file, 0, length, libc::PROT_READ | libc::PROT_WRITE)?;
        Ok(Self { file, view: Region::pin(address as u64, length).ok_or(libc::ENOMEM)? })
    }

    /// A further view, for the program to keep and unmap.
    pub fn map(&self, offset: usize, length: usize, protection: c_int) -> Result<usize, c_int> {
        map(&self.file, offset, length, protection)
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        // SAFETY: the view is ours, and the queues that use it are destroyed first.
        unsafe { libc::syscall(libc::SYS_munmap, self.view.address(), self.view.len()) };
    }
}

fn map(file: &Fd, offset: usize, length: usize, protection: c_int) -> Result<usize, c_int> {
    let anywhere = std::ptr::null::<c_void>();
    let [protection, flags, fd] = [protection, libc::MAP_SHARED, file.0].map(c_long::from);
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let address = checked(unsafe {
        libc::syscall(libc::SYS_mmap, anywhere, length, protection, flags, fd, offset)
    })?;
    Ok(address as usize)
}
