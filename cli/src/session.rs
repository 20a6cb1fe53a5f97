//! The main thread's side of a run: when to stop, events, live rates and the summary.
//!
//! A command starts its workers, calls [`Session::tick`] until it returns false, stops the workers,
//! drops their queues, and prints what [`Session::finish`] returns. Workers never wait on any of
//! this; one that has news unparks the main thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use ringport::{Event, Pool, Queues};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Failure, Result};
use crate::ports::{Found, Slot};
use crate::report::{Live, Summary};
use crate::{output, spec, units};

const TICK: Duration = Duration::from_millis(100);
/// A port that keeps raising events must not keep the main thread from stopping the run.
const EVENTS_A_TICK: usize = 1024;

/// The flags of every command that runs.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Run")]
pub struct RunSettings {
    /// Stop after this long, such as 500ms, 5s or 2m [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    pub duration: Option<Duration>,
    /// Stop after exactly this many packets, such as 1000 or 10M
    #[arg(long, value_name = "N", value_parser = units::parse_count::<u64>)]
    pub count: Option<u64>,
    /// Time between live rates; 0 turns them off [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    pub interval: Option<Duration>,
    /// End with a line of JSON on standard output
    #[arg(long)]
    pub json: bool,
}

impl RunSettings {
    /// Refuses to mix JSON into a capture that one of the ports writes to standard output.
    pub fn check_output(&self, specs: &[impl AsRef<str>]) -> Result<()> {
        match specs.iter().map(AsRef::as_ref).find(|it| self.json && spec::writes_to_stdout(it)) {
            Some(spec) => Err(Failure::usage(
                format!("{spec} and --json both write to standard output"),
                "write the capture to a file, or leave out --json",
            )),
            None => Ok(()),
        }
    }
}

pub struct Session {
    pub pool: Pool,
    pub ports: Vec<Slot>,
    interrupted: Arc<AtomicBool>,
    duration: Option<Duration>,
    started: Instant,
    ran: Option<Duration>,
    live: Live,
}

impl Session {
    /// Opens every port or none. The clock runs from here.
    pub fn open(pool: Pool, ports: Vec<Found>, run: &RunSettings) -> Result<(Self, Vec<Queues>)> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, interrupted.clone())
                .map_err(|error| Failure::os("handle signals", error))?;
        }
        let opened = (0..).zip(ports).map(|(number, port)| Slot::open(number, port.builder, &pool));
        let (ports, queues) = opened.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let live = Live::new(run.interval.unwrap_or(Duration::from_secs(1)));
        let (duration, started) = (run.duration, Instant::now());
        Ok((Self { pool, ports, interrupted, duration, started, ran: None, live }, queues))
    }

    /// Prints what the pool and ports turned out to be. Call it once nothing more can be refused,
    /// so that a refusal is the only message.
    pub fn announce(&self) {
        self.pool.info().warnings.iter().for_each(output::warn);
        self.ports.iter().for_each(Slot::announce);
    }

    /// Waits a moment, prints events and live rates, and returns whether the run goes on.
    /// `on_event` gets each event with its port's number.
    pub fn tick(&mut self, mut on_event: impl FnMut(usize, &Event)) -> bool {
        let wake = self.duration.into_iter().chain(self.live.next_due()).min();
        let left = wake.map_or(TICK, |wake| wake.saturating_sub(self.started.elapsed()));
        thread::park_timeout(left.min(TICK));
        self.report_events(&mut on_event);
        let elapsed = self.started.elapsed();
        self.live.show_if_due(elapsed, || self.ports.iter().map(Slot::report).collect());
        !self.interrupted.load(Relaxed) && self.duration.is_none_or(|limit| elapsed < limit)
    }

    fn report_events(&mut self, on_event: &mut impl FnMut(usize, &Event)) {
        for (number, slot) in self.ports.iter_mut().enumerate() {
            for _ in 0..EVENTS_A_TICK {
                let Some(event) = slot.poll_event() else { break };
                output::note(format_args!("{}: {event}", slot.info().spec));
                on_event(number, &event);
            }
        }
    }

    /// Keeps the time spent draining and closing out of the summary's `seconds`.
    pub fn stop_clock(&mut self) {
        self.ran.get_or_insert(self.started.elapsed());
    }

    /// Closes the ports. Their queues must be gone, or the last packets go uncounted.
    pub fn finish(mut self) -> Summary {
        let ran = self.ran.unwrap_or(self.started.elapsed());
        self.report_events(&mut |_, _| {});
        self.ports.iter_mut().for_each(Slot::close);
        Summary::new(ran, self.ports.iter().map(Slot::report).collect(), &self.pool)
    }
}
