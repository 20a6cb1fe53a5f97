//! The checks that look at the whole process and the whole pool.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ringport::Pool;

/// How long anything may take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Tests take turns, since each looks at the whole process's descriptors and mappings.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Repeats `step` until it returns true, or gives up.
#[must_use]
pub fn eventually(mut step: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !step() {
        match start.elapsed() {
            waited if waited > PATIENCE => return false,
            waited if waited > Duration::from_millis(2) => {
                std::thread::sleep(waited.min(PATIENCE / 10_000))
            }
            _ => {}
        }
    }
    true
}

/// What the process's descriptors refer to, and its shared mappings.
pub fn resources() -> Vec<String> {
    let links =
        fs::read_dir("/proc/self/fd").unwrap().map(|it| fs::read_link(it.ok()?.path()).ok());
    let mut held: Vec<String> = links.flatten().map(|path| path.display().to_string()).collect();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
    held.extend(maps.lines().filter(shared).map(String::from));
    held.sort();
    held
}

/// Every buffer is free, and none is free twice.
pub fn check_all_home(pool: &Pool) {
    assert_eq!(pool.stats().in_use, 0, "buffers did not come home");
    let _cache = pool.thread_cache();
    let size = pool.info().buffers;
    let all: Vec<_> = std::iter::from_fn(|| pool.alloc()).take(size + 1).collect();
    let distinct: BTreeSet<_> = all.iter().map(|packet| packet.data().as_ptr()).collect();
    assert_eq!((all.len(), distinct.len()), (size, size), "a buffer is lost or in two places");
}
