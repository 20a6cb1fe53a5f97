//! Several send queues on one of the device's, where that has fewer than were asked for.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use crate::backend::{Counters, TxPath};
use crate::{Burst, Result, Totals};

pub(super) struct Device {
    path: Box<dyn TxPath>,
    /// How much of its counts the queues have taken for their own.
    claimed: Totals,
}

/// A queue never waits for its turn: while another has the device, it finds no room. It counts
/// whatever the device finishes during its own calls.
pub(super) struct SharedTx {
    /// `None` only while it is made or dropped.
    device: Option<Arc<Mutex<Device>>>,
    counters: Arc<Counters>,
}

/// `count` queues on `paths`, each of which gets an even share of them.
pub(super) fn spread(paths: Vec<Box<dyn TxPath>>, count: usize) -> Vec<Box<dyn TxPath>> {
    if paths.len() >= count {
        return paths;
    }
    let device = |path| Arc::new(Mutex::new(Device { path, claimed: Totals::default() }));
    let devices: Vec<_> = paths.into_iter().map(device).collect();
    let queue = |device: &Arc<Mutex<Device>>| SharedTx {
        device: Some(device.clone()),
        counters: Counters::new(),
    };
    devices.iter().cycle().take(count).map(|device| Box::new(queue(device)) as _).collect()
}

/// Another queue on `path`. The first call puts a queue that takes turns in its place, and fills in
/// `device`.
pub(super) fn share(
    path: &mut Box<dyn TxPath>,
    device: &mut Option<Arc<Mutex<Device>>>,
) -> Box<dyn TxPath> {
    let queue = |device| Box::new(SharedTx { device, counters: Counters::new() });
    if device.is_none() {
        let own = std::mem::replace(path, queue(None));
        let claimed = own.counters().read(0).totals;
        *device = Some(Arc::new(Mutex::new(Device { path: own, claimed })));
        *path = queue(device.clone());
    }
    queue(device.clone())
}

impl SharedTx {
    fn turn(&self) -> Option<MutexGuard<'_, Device>> {
        match self.device.as_ref()?.try_lock() {
            Ok(device) => Some(device),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn call(&self, call: impl FnOnce(&mut dyn TxPath) -> Result<usize>) -> Result<usize> {
        let Some(mut device) = self.turn() else { return Ok(0) };
        let Device { path, claimed } = &mut *device;
        let outcome = call(&mut **path);
        self.claim(path.counters(), claimed);
        outcome
    }

    fn claim(&self, theirs: &Counters, claimed: &mut Totals) {
        let now = theirs.read(0).totals;
        self.counters.passed(now.packets - claimed.packets, now.bytes - claimed.bytes);
        for (reason, count) in now.drops.iter() {
            self.counters.dropped(reason, count - claimed.drops.get(reason));
        }
        *claimed = now;
    }
}

impl TxPath for SharedTx {
    fn send(&mut self, burst: &mut Burst) -> Result<usize> {
        self.call(|path| path.send(burst))
    }

    fn reclaim(&mut self) -> Result<usize> {
        self.call(|path| path.reclaim())
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn pending(&self) -> usize {
        self.turn().map_or(1, |device| device.path.pending())
    }

    fn dump(&self) -> String {
        self.turn().map_or("in use by another queue".into(), |device| device.path.dump())
    }
}

impl Drop for SharedTx {
    fn drop(&mut self) {
        if let Some(last) = self.device.take().and_then(Arc::into_inner) {
            let Device { path, mut claimed } =
                last.into_inner().unwrap_or_else(PoisonError::into_inner);
            let theirs = path.counters().clone();
            drop(path);
            self.claim(&theirs, &mut claimed);
        }
    }
}
