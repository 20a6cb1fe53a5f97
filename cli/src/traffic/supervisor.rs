//! The command's side of a run of the traffic library: pinned threads, signals and messages.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use ringport::Port;
use ringport_traffic::{Error, ErrorKind, Interval, Notice, Supervisor, Tester};

use super::intervals::Intervals;
use crate::failure::Failure;
use crate::report::Summary;
use crate::session::Session;
use crate::units::grouped;
use crate::{cores, output, signals};

/// A session, and a core for each of its workers.
pub struct Pinned {
    pub session: Session,
    pub cores: Vec<usize>,
    pub intervals: Intervals,
}

impl Pinned {
    pub fn new(session: Session, cores: Vec<usize>) -> Self {
        Self { session, cores, intervals: Intervals::default() }
    }

    /// Closes the ports, once `tester` has given their queues up.
    pub fn finish(mut self, tester: Tester) -> Summary {
        self.session.stop_clock();
        drop(tester);
        self.session.finish()
    }
}

impl Supervisor for Pinned {
    fn spawn(
        &mut self,
        worker: usize,
        work: Box<dyn FnOnce() + Send>,
    ) -> io::Result<JoinHandle<()>> {
        cores::spawn(self.cores[worker], work)
    }

    fn tick(&mut self) -> bool {
        self.tick_within(Duration::MAX)
    }

    fn interval(&mut self, interval: &Interval) {
        self.intervals.take(interval);
    }

    fn tick_within(&mut self, longest: Duration) -> bool {
        let goes_on = self.session.tick(longest);
        if !goes_on {
            self.session.stop_clock();
        }
        goes_on
    }

    fn notify(&mut self, notice: Notice<'_>) {
        match notice {
            Notice::WaitingForLink(spec) => {
                output::note(format_args!("{spec}: waiting for the link"));
            }
            Notice::FoundGateway(address, mac) => {
                output::note(format_args!("the gateway {address} is at {mac}"));
            }
            Notice::WarmUpFailed => output::warn(
                "not every destination was reached before the test; check the router's routes, and give any next hop as --address",
            ),
            Notice::SkippedAddress(address) => {
                output::warn(format_args!(
                    "{address} is the device's own address, so the flows leave it out"
                ));
            }
            Notice::AnswersOnly(name, flows) => output::warn(format_args!(
                "the device changes the flows of stream `{name}`, so only the {} that were seen are answered",
                grouped(flows)
            )),
            Notice::Sending(limit) => signals::set_time_limit(limit),
            _ => {}
        }
    }

    fn link_went_down(&mut self, port: &Port) -> bool {
        self.session.link_went_down(port)
    }
}

/// The library's causes, with remedies in terms of flags.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ringport::ErrorKind::{Config, NotFound, Unsupported};
        let run = |remedy| Self::Run(format!("{}; {remedy}", error.reason()));
        match error.kind() {
            ErrorKind::Config
            | ErrorKind::NoLibpcap
            | ErrorKind::Port(Config | NotFound | Unsupported) => Self::Usage(error.to_string()),
            ErrorKind::OutOfRange => Self::Usage(format!("--{error}")),
            ErrorKind::NoLinkSpeed => {
                Self::usage(error.reason(), "add --link-speed, such as --link-speed 10G")
            }
            ErrorKind::TooFewFlows => {
                Self::usage(error.reason(), "widen a range, or lower --flows")
            }
            ErrorKind::NoGateway => Self::Run(format!("{error}, or give --dst-mac")),
            ErrorKind::Stalled => run(
                "check the port's link, that its peer is reading, and that --buffers is not too small",
            ),
            ErrorKind::NothingReturned => Self::Run(format!(
                "{error} (a router needs --gateway, and --address for a next hop)"
            )),
            ErrorKind::Interrupted => Self::Run("a signal cut the test short".into()),
            _ => Self::Run(error.to_string()),
        }
    }
}
