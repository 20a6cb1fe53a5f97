//! Lock-step mode, in which a program's work can be counted exactly.
//!
//! The register pages are read-only, so each doorbell faults. The handler completes the sends and,
//! once the whole burst has come back, delivers the next. Every poll then finds one full burst.

pub mod callgrind;
#[cfg(target_arch = "x86_64")]
mod decode;
mod stopwatch;
pub mod trap;

use crate::card::Card;
use crate::dma::PAGE;
use ringport_sim_protocol::config;
use ringport_sim_protocol::report::{Counters, Window};
use stopwatch::Laps;

const CACHE_LINE: usize = 64;

enum Phase {
    WarmingUp,
    /// With the counters of both ports at the window's start.
    Measuring(Box<Counters>),
    Done(Window),
}

pub struct LockStep {
    settings: config::LockStep,
    phase: Phase,
    short_bursts: u64,
    laps: Laps,
    /// What is read to empty a cache.
    ballast: Vec<u8>,
}

impl LockStep {
    pub fn new(settings: config::LockStep) -> Self {
        let (laps, ballast) = (Laps::default(), vec![1; settings.evict]);
        Self { settings, phase: Phase::WarmingUp, short_bursts: 0, laps, ballast }
    }

    pub fn window(&self) -> Option<Window> {
        if let Phase::Done(window) = self.phase { Some(window) } else { None }
    }

    /// Moves on, given that every frame offered so far has been sent.
    fn advance(&mut self, totals: Counters) {
        if let Phase::Measuring(start) = &self.phase {
            self.laps.sent(totals.sent - start.sent);
        }
        match &self.phase {
            Phase::WarmingUp if totals.sent >= self.settings.warm_up => {
                (self.phase, self.short_bursts) = (Phase::Measuring(Box::new(totals)), 0);
                self.laps = Laps::default();
                callgrind::dump(c"warm-up");
            }
            Phase::Measuring(start) if totals.sent - start.sent >= self.settings.packets => {
                callgrind::dump(c"window");
                let mut window = Window::default();
                (window.burst, window.short_bursts) = (self.settings.burst, self.short_bursts);
                window.packets = totals.sent - start.sent;
                window.descriptor_bytes = totals.descriptor_bytes - start.descriptor_bytes;
                window.doorbells = totals.doorbells - start.doorbells;
                window.send_completions = totals.send_completions - start.send_completions;
                window.cycles = self.laps.total(window.packets).filter(|_| self.settings.cycles);
                self.phase = Phase::Done(window);
            }
            _ => {}
        }
    }
}

impl Card {
    /// What the card does each time its thread or a trapped doorbell runs it.
    pub fn turn(&mut self) -> bool {
        let worked = self.step();
        if self.lock_step.is_some() {
            while self.step() {}
            self.offer_burst();
        }
        worked
    }

    fn offer_burst(&mut self) {
        let mut totals = Counters::default();
        self.ports.iter().for_each(|port| totals += port.counters);
        let is_due = |lock_step: &&mut LockStep| {
            lock_step.window().is_none() && totals.sent >= totals.offered
        };
        let Some(lock_step) = self.lock_step.as_mut().filter(is_due) else { return };
        lock_step.advance(totals);
        if lock_step.window().is_some() {
            self.save_report();
            return crate::sys::interrupt_self();
        }
        let burst = lock_step.settings.burst;
        // With no port fed, the window counts what a generator sends.
        let Some(port) = self.config.source.ports.iter().position(|fed| *fed) else { return };
        let offered = self.receive_from_source(port, burst);
        self.complete();
        if let Some(lock_step) = &mut self.lock_step {
            lock_step.short_bursts += u64::from(offered < burst);
            std::hint::black_box(
                lock_step.ballast.iter().step_by(CACHE_LINE).fold(0, |a, b| a ^ b),
            );
        }
    }

    /// Carries out a trapped store, which came after `cycles` of the program's work. Gives false if
    /// `address` is no register.
    fn write_register(
        &mut self,
        address: usize,
        cycles: i64,
        bytes: impl FnOnce() -> [u8; 8],
    ) -> bool {
        let found = self.contexts.values().find_map(|context| {
            let (_, page) =
                context.trapped_pages.iter().find(|(start, _)| *start == address & !(PAGE - 1))?;
            Some((context.pages.view, page * PAGE + address % PAGE))
        });
        let Some((pages, offset)) = found.filter(|_| address.is_multiple_of(8)) else {
            return false;
        };
        pages.store_register(offset, bytes());
        self.lock_step.iter_mut().for_each(|lock_step| lock_step.laps.add(cycles));
        self.turn();
        true
    }
}
