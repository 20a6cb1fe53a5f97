//! `fwd` as a service: the control socket, metrics, reloading and the service manager.
//!
//! Each client has a thread, which does all of its reading and writing and hands the main thread a
//! [`Job`]. So the main thread never waits for a client, and workers wait for neither.

mod http;
mod listener;
mod metrics;
mod notify;
mod probe;
mod rules;
mod socket;
mod status;

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ringport::Rule;
use serde::Serialize;
use signal_hook::consts::SIGHUP;

use self::notify::Manager;
use self::probe::Running;
use self::socket::ControlSocket;
use self::status::{Reloads, Status};
use super::config;
use super::{Forwarder, Settings};
use crate::control::{Captured, PortRules, Request};
use crate::failure::{Failure, Result};
use crate::spelling::{normal, suggest};
use crate::{cores, output};

/// Clients must not keep the main thread from watching over the ports.
const JOBS_A_TICK: usize = 16;
const CLIENT_CHECK: Duration = Duration::from_millis(200);

#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Lines(Vec<String>),
    Rules(Vec<PortRules>),
    Packets(Vec<Captured>),
    Status(Status),
}

/// The way back to a client.
struct Caller {
    reply: mpsc::Sender<Result<Answer>>,
    waiting: Weak<()>,
}

impl Caller {
    fn has_left(&self) -> bool {
        self.waiting.strong_count() == 0
    }

    fn answer(self, answer: Result<Answer>) {
        let _ = self.reply.send(answer);
    }
}

type Job = (Request, Caller);

/// The clients' way to the main thread.
#[derive(Clone)]
struct Desk {
    jobs: mpsc::Sender<Job>,
    main: Thread,
}

impl Desk {
    /// Waits for the answer for as long as `goes_on` says to.
    fn ask(&self, request: Request, goes_on: impl Fn() -> bool) -> Result<Answer> {
        let ((reply, answer), waiting) = (mpsc::channel(), Arc::new(()));
        let _ = self.jobs.send((request, Caller { reply, waiting: Arc::downgrade(&waiting) }));
        loop {
            // Each time, since the main thread uses up a wake-up when it waits for a worker.
            self.main.unpark();
            match answer.recv_timeout(CLIENT_CHECK) {
                Ok(answer) => return answer,
                Err(mpsc::RecvTimeoutError::Timeout) if goes_on() => {}
                Err(_) => return Err(Failure::Run("the forwarder has stopped or hangs".into())),
            }
        }
    }
}

pub struct Service<'a> {
    /// The command line, from which a reload starts again.
    flags: &'a Settings,
    control: Option<ControlSocket>,
    metrics: Option<TcpListener>,
    desk: Desk,
    jobs: mpsc::Receiver<Job>,
    manager: Manager,
    hung_up: Arc<AtomicBool>,
    /// For each port, the rules of its spec's own keys, which a reload keeps in front.
    spec_rules: Vec<Vec<Rule>>,
    reloads: Reloads,
    probe: Option<Running>,
    started: Instant,
}

impl<'a> Service<'a> {
    /// Takes the sockets, so that a second forwarder is refused before it touches a port.
    pub fn bind(flags: &'a Settings, settings: &Settings) -> Result<Self> {
        let hung_up = Arc::new(AtomicBool::new(false));
        if settings.config.is_some() {
            signal_hook::flag::register(SIGHUP, hung_up.clone())
                .map_err(|error| Failure::os("handle signals", error))?;
        }
        let (sender, jobs) = mpsc::channel();
        Ok(Self {
            flags,
            control: settings.control.as_deref().map(ControlSocket::bind).transpose()?,
            metrics: settings.metrics.map(http::bind).transpose()?,
            desk: Desk { jobs: sender, main: thread::current() },
            jobs,
            manager: Manager::from_environment(),
            hung_up,
            spec_rules: Vec::new(),
            reloads: Reloads::default(),
            probe: None,
            started: Instant::now(),
        })
    }

    /// Starts to take clients, and tells the service manager that packets flow.
    pub(super) fn open(&mut self, forwarder: &Forwarder) -> Result<()> {
        self.spec_rules = rules::of_specs(forwarder);
        if self.control.is_some() || self.metrics.is_some() {
            let cores = forwarder.workers.iter().map(|worker| worker.ask(|w| w.report.core));
            cores::avoid(&cores.collect::<Result<Vec<_>>>()?);
        }
        self.control.iter().try_for_each(|control| control.serve(self.desk.clone()))?;
        if let Some(listener) = self.metrics.take() {
            http::serve(listener, self.desk.clone())?;
        }
        self.manager.notify("READY=1");
        Ok(())
    }

    /// Does whatever has been asked for since the last call.
    pub(super) fn attend(&mut self, forwarder: &mut Forwarder) -> Result<()> {
        if self.hung_up.swap(false, Relaxed) {
            // It has logged the outcome, and a signal has nobody else to tell.
            let _ = self.reload(forwarder);
        }
        if self.manager.wants_sign_of_life() {
            forwarder.workers.iter().try_for_each(|worker| worker.ask(|_| ()))?;
            self.manager.notify("WATCHDOG=1");
        }
        if self.probe.as_ref().is_some_and(|probe| probe.is_over(forwarder)) {
            self.end_probe(forwarder);
        }
        for _ in 0..JOBS_A_TICK {
            let Ok((request, caller)) = self.jobs.try_recv() else { return Ok(()) };
            self.carry_out(forwarder, request, caller);
        }
        self.desk.main.unpark();
        Ok(())
    }

    fn carry_out(&mut self, forwarder: &mut Forwarder, request: Request, caller: Caller) {
        let answer = match request {
            Request::Status => status::take(forwarder, self.started.elapsed(), self.reloads),
            Request::Reload => self.reload(forwarder),
            Request::ListRules { port } => rules::list(forwarder, port.as_deref()),
            Request::AddRule { port, rule } => rules::add(forwarder, port.as_deref(), &rule),
            Request::RemoveRule { port, rule } => rules::remove(forwarder, port.as_deref(), &rule),
            Request::Dump { port, queue } => status::dump(forwarder, port.as_deref(), queue),
            Request::Trace(_) | Request::Capture(_) if self.probe.is_some() => {
                Err(Failure::Run("a trace or capture is running; wait for it to end".into()))
            }
            Request::Trace(probe) => return self.probe = Running::trace(forwarder, &probe, caller),
            Request::Capture(probe) => {
                return self.probe = Running::capture(forwarder, &probe, caller);
            }
        };
        caller.answer(answer);
    }

    fn reload(&mut self, forwarder: &Forwarder) -> Result<Answer> {
        if self.flags.config.is_none() {
            return Err(Failure::usage("there is no file to reload", "start fwd with --config"));
        }
        self.manager.notify_reloading();
        let outcome = config::resolve(self.flags)
            .and_then(|settings| rules::reload(forwarder, &settings, &self.spec_rules));
        self.reloads.count(outcome.is_ok());
        let report = match &outcome {
            Ok(report) => report.clone(),
            Err(failure) => format!("not reloaded, so the old rules stay: {failure}"),
        };
        output::note(&report);
        self.manager.notify(&format!("READY=1\nSTATUS={}", report.replace('\n', " ")));
        outcome.map(|report| Answer::Lines(vec![report]))
    }

    /// Hands over what a trace or capture has so far. Call it before queues leave their workers.
    pub(super) fn end_probe(&mut self, forwarder: &Forwarder) {
        if let Some(probe) = self.probe.take() {
            probe.finish(forwarder);
        }
    }

    pub(super) fn close(mut self, forwarder: &Forwarder) {
        self.manager.notify("STOPPING=1");
        self.end_probe(forwarder);
    }
}

/// The numbers of the ports that a client means by `wanted`.
fn select(settings: &Settings, wanted: Option<&str>) -> Result<Vec<usize>> {
    let all = 0..settings.ports.len();
    let Some(wanted) = wanted else { return Ok(all.collect()) };
    let names: Vec<String> = all.map(|port| settings.name(port)).collect();
    let position =
        |among: &[String]| among.iter().position(|other| normal(other) == normal(wanted));
    position(&names).or(position(&settings.ports)).map(|port| vec![port]).ok_or_else(|| {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        Failure::usage(format!("no port is named `{wanted:.64}`"), suggest(wanted, &names))
    })
}
