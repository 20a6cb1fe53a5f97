//! The caller's part in a run: starting its threads, hearing of it, and ending it.

use std::net::IpAddr;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, iter};

use ringport::{Event, MacAddr, Port};

use crate::meter::Interval;

const TICK: Duration = Duration::from_millis(10);
/// A port that keeps raising events must not keep a run from ending.
const MOST_EVENTS: usize = 1024;

/// News of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// The port with this spec has no link yet.
    WaitingForLink(&'a str),
    /// The gateway with this address is at this MAC address.
    FoundGateway(IpAddr, MacAddr),
    /// The packets that were sent through the device before the test did not all arrive.
    WarmUpFailed,
    /// This address is the device's, so the streams whose ranges hold it leave it out.
    SkippedAddress(IpAddr),
    /// The device changes the flows of the stream of this name, so only the first so many are answered.
    AnswersOnly(&'a str, u64),
    /// Workers are about to send, for this long if they have a time limit.
    Sending(Option<Duration>),
}

/// Starts the threads of a run, and has the calling thread while they work.
///
/// Every thread has ended when the call that needed it returns.
pub trait Supervisor {
    /// Runs `work` on a new thread. This is the place to pin it: workers are numbered from 0.
    fn spawn(
        &mut self,
        worker: usize,
        work: Box<dyn FnOnce() + Send>,
    ) -> io::Result<JoinHandle<()>> {
        thread::Builder::new().name(format!("worker-{worker}")).spawn(work)
    }

    /// Waits a moment, and returns whether the run may go on. A worker with news unparks the
    /// calling thread, so wait with [`thread::park_timeout`].
    fn tick(&mut self) -> bool {
        thread::park_timeout(TICK);
        true
    }

    /// The same, but it should wait no longer than `longest`. By default that is ignored.
    fn tick_within(&mut self, _longest: Duration) -> bool {
        self.tick()
    }

    /// Hears of each [interval](crate::TesterBuilder::interval) as it ends.
    fn interval(&mut self, _interval: &Interval) {}

    /// Has the ports that open from now on map their doorbell the other way, and returns the setting
    /// of the environment that does so. By default it cannot, and the self-test does not compare them.
    fn swap_doorbell(&mut self) -> Option<String> {
        None
    }

    /// Hears news. By default it is ignored.
    fn notify(&mut self, _notice: Notice<'_>) {}

    /// Whether the port's link has gone down since the last call. By default this takes the port's
    /// events, so a supervisor that wants them must answer from those.
    fn link_went_down(&mut self, port: &Port) -> bool {
        let events = iter::from_fn(|| port.poll_event()).take(MOST_EVENTS);
        events.filter(|event| matches!(event, Event::Link(link) if !link.up)).count() > 0
    }
}

/// A [`Supervisor`] whose threads run on any core, and which lets every run reach its end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpinned;

impl Supervisor for Unpinned {}
