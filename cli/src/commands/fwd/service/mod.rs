//! `fwd` as a service: the control socket, metrics, reloading and the service manager.
//!
//! Each client has a thread, which does all of its reading and writing and hands the main thread a
//! [`Job`]. So the main thread never waits for a client, and workers wait for neither.

mod changes;
mod http;
mod listener;
mod metrics;
mod notify;
mod probe;
mod rules;
mod socket;
mod status;

use std::net::TcpListener;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ringport_engine::Engine;
use serde::Serialize;

use self::changes::Changes;
use self::notify::Manager;
use self::probe::{Kind, Running};
use self::rules::Listing;
use self::socket::ControlSocket;
use self::status::Status;
use super::config;
use super::settings::Settings;
use crate::control::{Captured, Reply, Request};
use crate::failure::{Failure, Result};
use crate::signals;
use crate::spelling::{normal, suggest};

/// Clients must not keep the main thread from watching over the ports.
const JOBS_A_TICK: usize = 16;
const CLIENT_CHECK: Duration = Duration::from_millis(50);

#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Lines(Vec<String>),
    Rules(Vec<Listing>),
    Packets(Vec<Captured>),
    Status(Box<Status>),
}

/// The way back to a client.
struct Caller {
    reply: mpsc::Sender<Reply<Answer>>,
    waiting: Weak<()>,
}

impl Caller {
    /// Whether it has gone, or wants its answer now.
    fn has_stopped_waiting(&self) -> bool {
        self.waiting.strong_count() == 0
    }

    fn send_part(&self, part: Answer) {
        let _ = self.reply.send(Reply::More(part));
    }

    fn answer(self, answer: Result<Answer>) {
        let _ = self.reply.send(answer.into());
    }
}

type Job = (Request, Caller);

/// The clients' way to the main thread.
#[derive(Clone)]
struct JobSender {
    jobs: mpsc::Sender<Job>,
    main: Thread,
}

impl JobSender {
    fn submit(&self, request: Request) -> Pending {
        let ((reply, replies), waiting) = (mpsc::channel(), Arc::new(()));
        let _ = self.jobs.send((request, Caller { reply, waiting: Arc::downgrade(&waiting) }));
        self.main.unpark();
        Pending { replies, waiting: Some(waiting) }
    }
}

/// A client's end of a request.
struct Pending {
    replies: mpsc::Receiver<Reply<Answer>>,
    waiting: Option<Arc<()>>,
}

impl Pending {
    fn next(&self, patience: Duration) -> Option<Reply<Answer>> {
        match self.replies.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => None,
            reply => Some(reply.unwrap_or(Reply::Failed("the forwarder has stopped".into()))),
        }
    }

    /// Has a trace or capture end with what it has.
    fn stop_waiting(&mut self) {
        self.waiting = None;
    }
}

pub struct Service {
    settings: Arc<Settings>,
    controls: Vec<ControlSocket>,
    metrics: Option<TcpListener>,
    sender: JobSender,
    jobs: mpsc::Receiver<Job>,
    manager: Manager,
    changes: Changes,
    probe: Option<Running>,
    started: Instant,
}

impl Service {
    /// Takes the sockets, so that a second forwarder is refused before it touches a port.
    pub fn bind(flags: &Settings, settings: &Arc<Settings>) -> Result<Self> {
        let control = settings.control.as_deref().map(ControlSocket::bind).transpose()?;
        // The unit reloads through this one, wherever the file puts its own. Binding fails if it
        // is that one, or another forwarder's.
        let runtime = config::runtime_socket().filter(|_| flags.config.is_some());
        let for_the_unit = runtime.and_then(|path| ControlSocket::bind(&path).ok());
        let (sender, jobs) = mpsc::channel();
        Ok(Self {
            settings: settings.clone(),
            controls: control.into_iter().chain(for_the_unit).collect(),
            metrics: settings.metrics.map(http::bind).transpose()?,
            sender: JobSender { jobs: sender, main: thread::current() },
            jobs,
            manager: Manager::from_environment(),
            changes: Changes::new(flags, settings),
            probe: None,
            started: Instant::now(),
        })
    }

    /// Starts to take clients, and tells the service manager that packets flow.
    pub(super) fn open(&mut self) -> Result<()> {
        self.controls.iter().try_for_each(|control| control.serve(self.sender.clone()))?;
        if let Some(listener) = self.metrics.take() {
            http::serve(listener, self.sender.clone())?;
        }
        self.manager.notify("READY=1");
        Ok(())
    }

    /// Does whatever has been asked for since the last call.
    pub(super) fn poll(&mut self, engine: &mut Engine) {
        if signals::take_hang_up() {
            self.changes.reload_on_signal();
        }
        self.manager.tick(engine.workers().iter().all(|worker| !worker.is_late));
        if self.probe.as_mut().is_some_and(|probe| probe.advance(engine, &self.settings)) {
            self.end_probe(engine);
        }
        let jobs: Vec<Job> = self.jobs.try_iter().take(JOBS_A_TICK).collect();
        if !jobs.is_empty() {
            // More may be waiting, and a wait for a worker uses up a client's wake-up.
            jobs.into_iter().for_each(|(request, caller)| self.carry_out(engine, request, caller));
            self.sender.main.unpark();
        }
        self.changes.advance(engine, &mut self.manager);
    }

    fn carry_out(&mut self, engine: &mut Engine, request: Request, caller: Caller) {
        let settings = &*self.settings;
        let answer = match request {
            Request::Status => {
                status::take(engine, settings, self.started.elapsed(), self.changes.reloads)
            }
            Request::Reload => return self.changes.reload(false, caller),
            Request::ReloadSets => return self.changes.reload(true, caller),
            Request::Clear => status::clear(engine),
            Request::LookUp(address) => status::look_up(engine, settings, address),
            Request::ListRules { port } => rules::list(engine, settings, port.as_deref()),
            Request::AddRule { port, rule, position } => {
                return self
                    .changes
                    .edit(rules::add(settings, port.as_deref(), &rule, position), caller);
            }
            Request::RemoveRule { port, rule } => {
                return self.changes.edit(rules::remove(settings, port.as_deref(), &rule), caller);
            }
            Request::Dump { port, queue } => status::dump(engine, settings, port.as_deref(), queue),
            Request::Trace(_) | Request::Capture(_) if self.probe.is_some() => {
                Err(Failure::Run("a trace or capture is running; wait for it to end".into()))
            }
            Request::Trace(probe) => {
                return self.probe = Running::start(Kind::Trace, engine, settings, &probe, caller);
            }
            Request::Capture(probe) => {
                return self.probe =
                    Running::start(Kind::Capture, engine, settings, &probe, caller);
            }
        };
        caller.answer(answer);
    }

    /// Hands over what a trace or capture has so far.
    fn end_probe(&mut self, engine: &mut Engine) {
        if let Some(probe) = self.probe.take() {
            probe.finish(engine, &self.settings);
        }
    }

    pub(super) fn close(mut self, engine: &mut Engine) {
        self.manager.notify("STOPPING=1");
        self.end_probe(engine);
    }
}

/// The numbers of the ports that a client means by `wanted`.
fn select(settings: &Settings, wanted: Option<&str>) -> Result<Vec<usize>> {
    let names = settings.names();
    let Some(wanted) = wanted else { return Ok((0..names.len()).collect()) };
    let position =
        |among: &[String]| among.iter().position(|other| normal(other) == normal(wanted));
    position(&names).or(position(&settings.ports)).map(|port| vec![port]).ok_or_else(|| {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        Failure::usage(format!("no port is named `{wanted:.64}`"), suggest(wanted, &names))
    })
}
