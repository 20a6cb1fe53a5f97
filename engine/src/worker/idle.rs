//! Sleeping when there are no packets. A worker under load never gets here.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};

use crate::datapath::exit::PortError;
use crate::datapath::streams::Streams;
use crate::error::{Error, Result};
use crate::settings::IdleMode;

/// The rate is judged over at least this long.
const WINDOW: Duration = Duration::from_millis(10);
/// Packets a second. A wake-up costs some microseconds, so above the upper rate sleeping saves
/// little; the gap keeps a rate near either one from flipping the mode.
const SLEEP_BELOW: f64 = 10_000.0;
const POLL_ABOVE: f64 = 40_000.0;
/// Nothing wakes a worker when packets leave, so it looks again after this, and then ever later.
const FIRST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// Queues still get their housekeeping now and then.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// Decides between polling and sleeping by the packet rate.
struct Governor {
    sleepy: bool,
    window_start: Instant,
    packets_before: u64,
}

impl Governor {
    fn should_sleep(&mut self, now: Instant, packets: u64) -> bool {
        let elapsed = now - self.window_start;
        if elapsed >= WINDOW {
            let rate = (packets - self.packets_before) as f64 / elapsed.as_secs_f64();
            self.sleepy = rate < if self.sleepy { POLL_ABOVE } else { SLEEP_BELOW };
            (self.window_start, self.packets_before) = (now, packets);
        }
        self.sleepy
    }
}

/// Wakes a sleeping worker from another thread.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        waker.map(Self).map_err(|error| Error::os("create an eventfd", error))
    }

    pub fn wake(&self) {
        // It can fail only when it is full, and then a wake-up is pending.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

pub struct Sleeper {
    governor: Option<Governor>,
    epoll: OwnedFd,
    watched: Vec<i32>,
    nap: Duration,
    packets_at_nap: u64,
}

impl Sleeper {
    /// `None` for a worker that only polls.
    pub fn new(mode: IdleMode, waker: &Waker) -> Result<Option<Self>> {
        if mode == IdleMode::Poll {
            return Ok(None);
        }
        let failed = |error| Error::os("set up epoll", error);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        watch(&epoll, &waker.0).map_err(failed)?;
        let governor = Governor { sleepy: true, window_start: Instant::now(), packets_before: 0 };
        let governor = (mode == IdleMode::Adaptive).then_some(governor);
        Ok(Some(Self { governor, epoll, watched: Vec::new(), nap: FIRST_NAP, packets_at_nap: 0 }))
    }

    /// Call it before the worker's streams change.
    pub fn forget(&mut self, streams: &Streams) {
        for descriptor in streams.streams.iter().filter_map(|stream| stream.rx.wake_fd()) {
            let _ = epoll::delete(&self.epoll, descriptor);
        }
        self.watched.clear();
    }

    /// Call it after they have.
    pub fn prepare(&mut self, streams: &Streams) {
        self.watched.resize(streams.streams.len(), -1);
    }

    /// Sleeps if that is safe and worth while, and says whether it did. `packets` is the worker's
    /// total so far.
    pub fn sleep(
        &mut self,
        streams: &mut Streams,
        packets: u64,
    ) -> std::result::Result<bool, PortError> {
        if self.governor.as_mut().is_some_and(|g| !g.should_sleep(Instant::now(), packets)) {
            return Ok(false);
        }
        for (stream, watched) in streams.streams.iter_mut().zip(&mut self.watched) {
            // A full stream waits for its send queue, whatever arrives.
            if stream.room() == 0 || stream.rx.is_finished() {
                continue;
            }
            let armed = stream.rx.arm().map_err(|error| stream.rx_failed(error))?;
            let Some(descriptor) = stream.rx.wake_fd().filter(|_| armed) else { return Ok(false) };
            if *watched != descriptor.as_raw_fd() {
                if !matches!(watch(&self.epoll, descriptor), Ok(()) | Err(rustix::io::Errno::EXIST))
                {
                    return Ok(false);
                }
                *watched = descriptor.as_raw_fd();
            }
        }
        let stuck = std::mem::replace(&mut self.packets_at_nap, packets) == packets;
        self.nap = if stuck { (2 * self.nap).min(LONGEST_NAP) } else { FIRST_NAP };
        let timeout = if streams.is_sending() { self.nap } else { LONGEST_SLEEP };
        self.wait(timeout);
        Ok(true)
    }

    fn wait(&self, timeout: Duration) {
        // epoll's own timeout is in whole milliseconds before Linux 5.11.
        let mut ready = [rustix::event::PollFd::new(&self.epoll, rustix::event::PollFlags::IN)];
        let timeout = Timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
        if rustix::event::poll(&mut ready, Some(&timeout)).is_ok_and(|count| count > 0) {
            let mut events = [const { std::mem::MaybeUninit::<epoll::Event>::uninit() }; 64];
            let _ = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        }
    }
}

/// Edge-triggered, so that a descriptor which nobody clears, such as a full stream's, wakes only once.
fn watch(epoll: &OwnedFd, descriptor: impl std::os::fd::AsFd) -> rustix::io::Result<()> {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(epoll, descriptor, epoll::EventData::new_u64(0), flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_between_the_thresholds_keeps_the_mode() {
        let mut now = Instant::now();
        let mut governor = Governor { sleepy: true, window_start: now, packets_before: 0 };
        let mut packets = 0;
        let rates = [0, 20_000, 39_000, 50_000, 20_000, 11_000, 9_000, 20_000];
        let sleepy = rates.map(|rate| {
            now += WINDOW;
            packets += rate / 100;
            governor.should_sleep(now, packets)
        });
        assert_eq!(sleepy, [true, true, true, false, false, false, true, true]);
        assert!(governor.should_sleep(now + WINDOW / 2, packets + 1_000_000));
    }
}
