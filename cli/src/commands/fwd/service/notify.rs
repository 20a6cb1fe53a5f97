//! Telling systemd how the service is, by the protocol of sd_notify(3).

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{env, io, process};

use rustix::time::{ClockId, clock_gettime};

use crate::output;

pub struct Manager {
    socket: Option<(UnixDatagram, SocketAddr)>,
    watchdog: Option<Duration>,
    last_sign: Instant,
    has_warned: bool,
}

fn open(name: &std::ffi::OsStr) -> io::Result<(UnixDatagram, SocketAddr)> {
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(name)?,
    };
    let socket = UnixDatagram::unbound()?;
    // A manager that is behind must not stop the main thread for long.
    socket.set_write_timeout(Some(Duration::from_secs(1)))?;
    Ok((socket, address))
}

impl Manager {
    /// Without `NOTIFY_SOCKET`, one that does nothing.
    pub fn from_environment() -> Self {
        let warn = |error: &io::Error| output::warn(format_args!("NOTIFY_SOCKET: {error}"));
        let name = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty());
        let socket = name.and_then(|name| open(&name).inspect_err(warn).ok());
        let number = |name| env::var(name).ok()?.parse::<u64>().ok();
        let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(process::id()));
        let limit = number("WATCHDOG_USEC").filter(|&limit| limit > 0 && is_ours);
        let watchdog = limit.filter(|_| socket.is_some()).map(Duration::from_micros);
        Self { socket, watchdog, last_sign: Instant::now(), has_warned: false }
    }

    pub fn notify(&mut self, state: &str) {
        let Some((socket, address)) = &self.socket else { return };
        if let Err(error) = socket.send_to_addr(state.as_bytes(), address)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            output::warn(format_args!("cannot notify the service manager: {error}"));
        }
    }

    pub fn notify_reloading(&mut self) {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        self.notify(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
    }

    /// True four times in each period of the watchdog.
    pub fn wants_sign_of_life(&mut self) -> bool {
        let due = self.watchdog.is_some_and(|limit| self.last_sign.elapsed() >= limit / 4);
        if due {
            self.last_sign = Instant::now();
        }
        due
    }
}
