//! The main thread's side of a run: when to stop, events, live rates and the summary.
//!
//! A command starts its workers, calls [`Session::tick`] until it returns false, stops the workers,
//! drops their queues, and prints what [`Session::finish`] returns. Workers never wait on any of
//! this; one that has news unparks the main thread.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use ringport::{Event, Medium, Pool, Port, Queues};
use ringport_engine::EventKind;

use crate::failure::{Failure, Result};
use crate::files::{self, Use};
use crate::ports::{self, Found, Slot};
use crate::report::{self, Live, PortReport, RuleReports, Summary};
use crate::{output, signals, units};

const TICK: Duration = Duration::from_millis(100);
/// The reader of a named pipe gets this long to come, however short the run.
const READER_PATIENCE: Duration = Duration::from_secs(1);
/// And any file this long to open, beyond the duration.
const FILE_PATIENCE: Duration = Duration::from_secs(15);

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
    /// Refuses a port whose capture would go into an input, another capture, the log or the JSON.
    pub fn check_output(&self, specs: &[impl AsRef<str>]) -> Result<()> {
        let uses = specs.iter().flat_map(|spec| Use::of_port(spec.as_ref()));
        files::check_distinct(&Vec::from_iter(uses), self.json)
    }
}

/// Opens a port, and gives up at a signal or after `duration` if that waits for a pipe's reader.
fn open_port(port: Found, pool: &Pool, duration: Option<Duration>) -> Result<(Port, Queues)> {
    signals::check()?;
    let (pool, may_wait, mut told) = (pool.clone(), port.probe.open_may_wait, false);
    let is_file = port.probe.kind.medium == Medium::File;
    let open = move || Ok(port.builder.open(&pool)?);
    // Opening a file can hang in ways that only the countdown ends. A card may just be slow.
    let limit = duration.filter(|_| is_file).map(|it| it.saturating_add(FILE_PATIENCE));
    signals::set_time_limit(limit);
    if !may_wait {
        return open();
    }
    signals::interruptible(open, |waited| {
        if waited < READER_PATIENCE {
            return Ok(());
        }
        if duration.is_some_and(|duration| waited >= duration) {
            let message = "nothing read the named pipe within --duration; start its reader first";
            return Err(Failure::Run(message.into()));
        }
        if !std::mem::replace(&mut told, true) {
            output::note("waiting for a reader of the named pipe");
        }
        Ok(())
    })?
}

/// Opens every port or none, and begins the run.
pub fn open_ports(
    pool: &Pool,
    ports: Vec<Found>,
    run: &RunSettings,
) -> Result<Vec<(Port, Queues)>> {
    let opened = ports.into_iter().map(|port| open_port(port, pool, run.duration));
    let opened = opened.collect::<Result<_>>()?;
    // A capture file that exists is still whole, and a run of no length should not empty it.
    signals::check()?;
    signals::begin_run();
    signals::set_time_limit(run.duration);
    Ok(opened)
}

/// A run's time: when live rates are due, and when it is over.
pub struct RunClock {
    duration: Option<Duration>,
    started: Instant,
    ran: Option<Duration>,
    live: Live,
}

impl RunClock {
    pub fn start(run: &RunSettings) -> Self {
        let live = Live::new(run.interval.unwrap_or(Duration::from_secs(1)));
        Self { duration: run.duration, started: Instant::now(), ran: None, live }
    }

    /// How long the main thread may wait before the next [`tick`](Self::tick).
    pub fn timeout(&self) -> Duration {
        let wake = self.duration.into_iter().chain(self.live.next_due()).min();
        wake.map_or(TICK, |wake| wake.saturating_sub(self.started.elapsed()).min(TICK))
    }

    /// Prints the live rates if they are due, and returns whether the run goes on.
    pub fn tick(&mut self, ports: impl FnOnce() -> Vec<PortReport>) -> bool {
        let elapsed = self.started.elapsed();
        self.live.show_if_due(elapsed, ports);
        !signals::is_stop_requested() && self.duration.is_none_or(|limit| elapsed < limit)
    }

    /// Returns how long the run was. The first call decides.
    pub fn stop(&mut self) -> Duration {
        *self.ran.get_or_insert(self.started.elapsed())
    }
}

pub struct Session {
    pub pool: Pool,
    pub ports: Vec<Slot>,
    clock: RunClock,
    /// The ports whose links went down since [`Session::link_went_down`] last said so.
    fallen: BTreeSet<usize>,
}

fn reports(slots: &[Slot]) -> Vec<PortReport> {
    let report = |(number, slot)| PortReport::new(ports::default_name(number), Slot::status(slot));
    slots.iter().enumerate().map(report).collect()
}

impl Session {
    /// Opens every port or none. The clock runs from here.
    pub fn open(pool: Pool, ports: Vec<Found>, run: &RunSettings) -> Result<(Self, Vec<Queues>)> {
        let opened = open_ports(&pool, ports, run)?.into_iter().enumerate();
        let (ports, queues) =
            opened.map(|(n, (port, queues))| (Slot::new(n, port), queues)).unzip();
        Ok((Self { pool, ports, clock: RunClock::start(run), fallen: BTreeSet::new() }, queues))
    }

    /// For a command whose workers keep to the duration themselves, from when they start to send.
    pub fn forget_duration(&mut self) {
        self.clock.duration = None;
        signals::set_time_limit(None);
    }

    /// Prints what the pool and ports turned out to be. Call it once nothing more can be refused,
    /// so that a refusal is the only message.
    pub fn announce(&self) {
        self.pool.info().warnings.iter().for_each(output::warn);
        self.ports.iter().flat_map(Slot::announcement).for_each(|event| report::log(&event));
    }

    /// Waits a moment, prints events and live rates, and returns whether the run goes on.
    pub fn tick(&mut self, longest: Duration) -> bool {
        thread::park_timeout(self.clock.timeout().min(longest));
        self.report_events();
        self.clock.tick(|| reports(&self.ports))
    }

    /// Whether `port`'s link has gone down since the last call.
    pub fn link_went_down(&mut self, port: &Port) -> bool {
        self.report_events();
        let is_it = |slot: &Slot| slot.port().is_some_and(|own| std::ptr::eq(own, port));
        self.ports.iter().position(is_it).is_some_and(|number| self.fallen.remove(&number))
    }

    fn report_events(&mut self) {
        for (number, slot) in self.ports.iter_mut().enumerate() {
            for event in slot.take_events() {
                report::log(&event);
                if matches!(event.kind, EventKind::Driver(Event::Link(link)) if !link.up) {
                    self.fallen.insert(number);
                }
            }
        }
    }

    /// Keeps the time spent draining and closing out of the summary's `seconds`.
    pub fn stop_clock(&mut self) {
        self.clock.stop();
    }

    /// Closes the ports. Their queues must be gone, or the last packets go uncounted.
    pub fn finish(mut self) -> Summary {
        let ran = self.clock.stop();
        self.report_events();
        let rules = |slot: &mut Slot| slot.release().map(|port| RuleReports::of_port(&port));
        let rules = Vec::from_iter(self.ports.iter_mut().map(rules));
        let mut ports = reports(&self.ports);
        ports
            .iter_mut()
            .zip(rules)
            .for_each(|(port, rules)| port.rules = rules.unwrap_or_default());
        Summary::of_run(ran, ports, &self.pool)
    }
}
