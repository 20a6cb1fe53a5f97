//! `ringport fwd` and `route`: the engine, with a command line, a configuration file and a service around it.

mod check;
mod config;
mod flags;
mod service;
mod sets;
mod settings;

use std::sync::Arc;

use ringport_engine::{Engine, EngineBuilder};

pub use self::flags::{Fwd, Route};
use self::service::Service;
pub use self::settings::Settings;
use crate::cores::{self, CoreList};
use crate::failure::Result;
use crate::ports::{self, Found};
use crate::report::{PortReport, RouteReport, RuleReports, SetReport, Summary, WorkerReport};
use crate::session::{self, RunClock};
use crate::units::grouped;
use crate::{output, signals};

pub fn run(flags: &Settings) -> Result<()> {
    let mut settings = config::resolve(flags, flags.run.duration)?;
    if settings.check {
        return output::print(check::describe(&settings)?);
    }
    let builder = settings.engine();
    // Only the engine keeps the sets, so that a reload frees the old ones.
    settings.sets.clear();
    let settings = Arc::new(settings);
    let mut service = Service::bind(flags, &settings)?;
    let (mut engine, mut clock) = start(builder, &settings)?;
    let outcome = service.open().and_then(|()| {
        loop {
            let has_work = engine.poll(clock.timeout())?;
            let has_time = clock.tick(|| reports(&settings, &engine));
            service.poll(&mut engine);
            if !has_work || !has_time {
                break Ok(());
            }
        }
    });
    service.close(&mut engine);
    let (ran, stopped) = (clock.stop(), engine.stop());
    let mut summary = Summary::of_run(ran, reports(&settings, &engine), engine.pool());
    summary.insert("workers", Vec::from_iter(engine.workers().into_iter().map(WorkerReport::from)));
    for (port, report) in summary.ports.iter_mut().enumerate() {
        report.rules = RuleReports::of(&engine, port);
    }
    summary.insert("sets", SetReport::all(&engine));
    engine
        .routes()
        .into_iter()
        .for_each(|routes| summary.insert("routes", RouteReport::from(routes)));
    summary.print(settings.run.json, outcome.and(stopped.map_err(Into::into)))
}

/// Makes the pool and opens the ports in the engine's stead, so that a signal can end either.
fn start(builder: EngineBuilder, settings: &Settings) -> Result<(Engine, RunClock)> {
    let plan = match settings.route {
        // A full table takes seconds to read.
        Some(_) => signals::interruptible(move || builder.plan(), |_| Ok(()))??,
        None => builder.plan()?,
    };
    let pool = ports::build_pool(plan.pool())?;
    let found = plan.ports().map(|it| Found { builder: it.0.clone(), probe: it.1.clone() });
    let opened = session::open_ports(&pool, found.collect(), &settings.run)?;
    let (clock, engine) = (RunClock::start(&settings.run), plan.start_on(pool, opened)?);
    let busy: Vec<usize> = engine.workers().iter().map(|worker| worker.core).collect();
    cores::avoid(&busy);
    for (name, set) in engine.sets() {
        output::note(format_args!("the set {name} has {} entries", grouped(set.entries() as u64)));
    }
    engine
        .routes()
        .into_iter()
        .for_each(|it| output::note(format_args!("routing by {}", RouteReport::from(it))));
    output::note(format_args!("forwarding on core {}", CoreList(busy)));
    Ok((engine, clock))
}

fn reports(settings: &Settings, engine: &Engine) -> Vec<PortReport> {
    let ports = engine.ports().into_iter().enumerate();
    ports.map(|(port, status)| PortReport::new(settings.name(port), status)).collect()
}
