//! The process's one card, its lock and its thread.

use crate::card::Card;
use crate::{lock_step, log, sys};
use ringport_sim_protocol::config::{CONFIG_FILE, Config, FOLDER_VARIABLE, Wire};
use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long the thread spins after its last work before it starts to sleep.
const SPIN: Duration = Duration::from_micros(50);
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
/// In lock-step the thread only has to start the first burst.
const LOCK_STEP_SLEEP: Duration = Duration::from_millis(50);

static CARD: Mutex<Option<Card>> = Mutex::new(None);
/// The process that made the card. A forked child has a copy that it must leave alone.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Callers that want the lock. The thread lets them go first, or it would starve them.
static WAITING: AtomicUsize = AtomicUsize::new(0);
static THREAD: OnceLock<Thread> = OnceLock::new();

thread_local! {
    /// Set while this thread holds the lock, in case the model's own work reaches a hook.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// The run's folder, if the launcher started this process.
pub fn root() -> Option<&'static Path> {
    static ROOT: OnceLock<Option<PathBuf>> = OnceLock::new();
    ROOT.get_or_init(|| std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from)).as_deref()
}

pub fn config() -> Option<&'static Config> {
    static CONFIG: OnceLock<Option<Config>> = OnceLock::new();
    let load = |root: &Path| {
        let text = std::fs::read(root.join(CONFIG_FILE)).map_err(|error| error.to_string());
        let config =
            text.and_then(|text| serde_json::from_slice(&text).map_err(|error| error.to_string()));
        config
            .inspect_err(|error| {
                log::say(&format!("cannot read the settings in {}: {error}", root.display()))
            })
            .ok()
    };
    CONFIG.get_or_init(|| root().and_then(load)).as_ref()
}

fn lock() -> MutexGuard<'static, Option<Card>> {
    CARD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on the card, if this process has one.
pub fn with_card<R>(work: impl FnOnce(&mut Card) -> R) -> Option<R> {
    let owner = OWNER.load(Ordering::Acquire);
    if owner == 0 || owner != std::process::id() || INSIDE.replace(true) {
        return None;
    }
    WAITING.fetch_add(1, Ordering::Relaxed);
    let mut card = lock();
    WAITING.fetch_sub(1, Ordering::Relaxed);
    let result = card.as_mut().map(work);
    drop(card);
    INSIDE.set(false);
    result
}

/// Like `with_card`, but makes the card on first use.
pub fn start_card<R>(work: impl FnOnce(&mut Card) -> R) -> Option<R> {
    if OWNER.load(Ordering::Acquire) == 0 {
        let (config, root) = config().zip(root())?;
        lock().get_or_insert_with(|| Card::new(config.clone(), root));
        OWNER.store(std::process::id(), Ordering::Release);
        if config.lock_step.is_some() {
            lock_step::trap::install();
        }
        if config.wire != Wire::Manual {
            wake_thread();
        }
    }
    with_card(work)
}

/// Starts the card's thread, or wakes it.
pub fn wake_thread() {
    let spawn = || {
        thread::Builder::new()
            .name("ringport-model".to_owned())
            .spawn(run)
            .expect("the model's thread starts")
    };
    sys::without_signals(|| THREAD.get_or_init(|| spawn().thread().clone()).unpark());
}

fn run() {
    let Some(config) = config() else { return };
    INSIDE.set(true);
    lock_step::callgrind::toggle_counting();
    sys::share_cores_of(config.launcher);
    let devices = if let Wire::Tap(devices) = &config.wire { &devices[..] } else { &[] };
    let mut watched: Vec<libc::pollfd> = devices
        .iter()
        .chain(&config.kernel)
        .map(|fd| libc::pollfd { fd: *fd, events: libc::POLLIN, revents: 0 })
        .collect();
    let mut idle_since = None;
    loop {
        while WAITING.load(Ordering::Relaxed) > 0 {
            sys::wait(&mut [], SHORTEST_SLEEP);
        }
        let worked = lock().as_mut().filter(|card| card.runs_alone).map(Card::turn);
        match worked {
            None => thread::park(),
            Some(_) if config.lock_step.is_some() => sys::wait(&mut [], LOCK_STEP_SLEEP),
            Some(true) => idle_since = None,
            Some(false) => match idle_since.get_or_insert_with(Instant::now).elapsed() {
                idle if idle < SPIN => std::hint::spin_loop(),
                // The longer it has been quiet, the less a little delay matters.
                idle => sys::wait(&mut watched, (idle / 16).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)),
            },
        }
    }
}
