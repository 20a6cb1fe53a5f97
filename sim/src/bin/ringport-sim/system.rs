//! The launcher's system calls: signals, TAP devices and limits.
#![allow(unsafe_code)]

use libc::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

const PASSED_ON: [c_int; 6] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2];

/// Signals that are held back, to be waited for.
pub struct Signals {
    held: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    pub fn hold() -> Self {
        // SAFETY: signal sets are plain data, and both are valid for the calls.
        unsafe {
            let mut signals: Self = std::mem::zeroed();
            for signal in PASSED_ON.into_iter().chain([libc::SIGCHLD]) {
                libc::sigaddset(&mut signals.held, signal);
            }
            // If this were inherited as ignored, the command's exit would go unreported.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_BLOCK, &signals.held, &mut signals.before);
            signals
        }
    }

    /// Runs `command`, passing signals on, and gives its status as a shell would.
    pub fn run(&self, command: &mut Command) -> io::Result<u8> {
        let before = self.before;
        // SAFETY: both calls are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
                // A polling command must not spin on if the launcher is killed.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        let mut child = command.spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(
                    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
                );
            }
            // SAFETY: the information is plain data, and the child is not yet reaped.
            unsafe {
                let mut information: libc::siginfo_t = std::mem::zeroed();
                let signal = libc::sigwaitinfo(&self.held, &mut information);
                // The terminal signals the whole group, so the command has that one already.
                if PASSED_ON.contains(&signal) && information.si_code != libc::SI_KERNEL {
                    libc::kill(child.id() as _, signal);
                }
            }
        }
    }
}

/// Creates or attaches to a TAP device, in a descriptor that the command inherits.
pub fn open_tap(name: &str) -> Result<File, String> {
    let failed = |error: io::Error| {
        format!(
            "cannot open TAP device {name}: {error}; that needs /dev/net/tun, CAP_NET_ADMIN and a name that no other device has"
        )
    };
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .map_err(failed)?;
    // SAFETY: the request is plain data of the type that the ioctl takes.
    let attached = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETFD, 0) == 0
    };
    if attached { Ok(file) } else { Err(failed(io::Error::last_os_error())) }
}

/// The same for a device that stands for a port's netdev in the kernel. It is brought up.
pub fn open_netdev(name: &str, mac: [u8; 6], mtu: usize) -> Result<File, String> {
    let (tap, socket) =
        (open_tap(name)?, UnixDatagram::unbound().map_err(|error| error.to_string())?);
    // SAFETY: the request is plain data of the type that each ioctl takes.
    let is_set = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
        let call = |command, request: &mut libc::ifreq| {
            libc::ioctl(socket.as_raw_fd(), command, request) == 0
        };
        let (mut address, mut size, mut flags) = (request, request, request);
        address.ifr_ifru.ifru_hwaddr.sa_family = libc::ARPHRD_ETHER;
        address
            .ifr_ifru
            .ifru_hwaddr
            .sa_data
            .iter_mut()
            .zip(mac)
            .for_each(|(to, from)| *to = from as _);
        size.ifr_ifru.ifru_mtu = mtu as c_int;
        flags.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_MULTICAST) as _;
        // Setting an address flushes the neighbours, even if it is the same.
        let has_address = call(libc::SIOCGIFHWADDR, &mut request)
            && request.ifr_ifru.ifru_hwaddr.sa_data[..6]
                == address.ifr_ifru.ifru_hwaddr.sa_data[..6];
        (has_address || call(libc::SIOCSIFHWADDR, &mut address))
            && call(libc::SIOCSIFMTU, &mut size)
            && call(libc::SIOCSIFFLAGS, &mut flags)
    };
    if is_set {
        Ok(tap)
    } else {
        Err(format!("cannot set up {name}: {}", io::Error::last_os_error()))
    }
}

pub fn lower_memlock_limit(bytes: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the limit is valid for both calls.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) == 0 {
            limit = libc::rlimit {
                rlim_cur: bytes.min(limit.rlim_max),
                rlim_max: bytes.min(limit.rlim_max),
            };
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit);
        }
    }
}
