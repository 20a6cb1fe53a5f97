//! Emptying streams that no worker polls any more.

use std::time::{Duration, Instant};

use ringport::{Burst, QueueStats, RxQueue};

use super::exit::{PortError, Sender};
use super::quota::Quota;
use super::stream::Stream;
use super::streams::{Streams, Wiring};

/// Draining ends when nothing has moved for this long, and in any case after the longer time.
const PATIENCE: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(10);

/// Receives some of a stream's unread frames, within `quota` packets, and returns how many frames
/// that took off its ring.
fn receive(stream: &mut Stream, quota: &mut u64) -> ringport::Result<u64> {
    if *quota == 0 {
        stream.unread = 0;
    }
    if stream.unread == 0 || stream.room() == 0 {
        return Ok(0);
    }
    let troubles = |stats: QueueStats| (stats.totals.drops.total(), stats.pool_empty);
    let before = troubles(stream.rx.stats());
    let count = stream.receive_up_to(stream.unread.min(*quota) as usize)? as u64;
    let after = troubles(stream.rx.stats());
    *quota -= count;
    let taken = count + (after.0 - before.0);
    // A poll that met only bad frames, or an empty pool, does not show that the ring is empty.
    let is_empty = count == 0 && after == before;
    stream.unread = if is_empty { 0 } else { stream.unread.saturating_sub(taken) };
    Ok(taken)
}

/// One round over a worker's streams and send queues. Returns whether anything moved.
fn turn(all: &mut Streams, quota: &mut u64, failed: &mut Vec<PortError>) -> bool {
    let left = |senders: &[Sender]| -> u64 {
        let totals = senders.iter().map(|sender| sender.tx.stats().totals);
        totals.map(|totals| totals.packets + totals.drops.total()).sum()
    };
    let (before, mut moved) = (left(&all.senders), false);
    let sent = all.streams.iter_mut().try_for_each(|stream| {
        match receive(stream, quota) {
            Ok(taken) => moved |= taken > 0,
            Err(error) => {
                stream.unread = 0;
                failed.push(stream.rx_failed(error));
            }
        }
        stream.send(&mut all.senders)
    });
    let sent = sent.and_then(|()| all.senders.iter_mut().try_for_each(Sender::reclaim));
    moved |= left(&all.senders) > before;
    failed.extend(sent.err());
    moved
}

/// Forwards what each worker's streams hold and their unread frames, of which it takes up to `quota`,
/// and waits for all that to leave. Returns the first error.
pub fn flush(workers: &mut [Streams], quota: Option<u64>) -> Option<PortError> {
    let (start, mut quota) = (Instant::now(), quota.unwrap_or(u64::MAX));
    let (mut last_progress, mut failed) = (start, Vec::new());
    // The queues that cannot go on are kept apart until the end.
    let mut broken = Vec::from_iter(workers.iter().map(|_| Wiring::default()));
    loop {
        let mut moved = false;
        for (all, broken) in workers.iter_mut().zip(&mut broken) {
            let known = failed.len();
            moved |= turn(all, &mut quota, &mut failed);
            if failed.len() > known {
                let mut wiring = all.take_wiring();
                let is_dead = |port| failed[known..].iter().any(|it: &PortError| it.port == port);
                let is_stuck = |it: &mut Stream| it.switch.is_none() && is_dead(it.to());
                broken.streams.extend(wiring.streams.extract_if(.., is_stuck));
                broken.senders.extend(wiring.senders.extract_if(.., |it| is_dead(it.port)));
                *all = Streams::new(wiring);
            }
        }
        if moved {
            last_progress = Instant::now();
        }
        let is_busy =
            |all: &Streams| all.is_sending() || all.streams.iter().any(|it| it.unread > 0);
        if !workers.iter().any(is_busy)
            || last_progress.elapsed() >= PATIENCE
            || start.elapsed() >= DEADLINE
        {
            break;
        }
        if !moved {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    for (all, broken) in workers.iter_mut().zip(broken) {
        all.streams.extend(broken.streams);
        all.senders.extend(broken.senders);
    }
    failed.into_iter().next()
}

/// Empties a ring that nobody has polled for a while, within `quota`, and returns how many packets
/// it held. An error is left for the queue's next worker to find.
pub fn discard_unread(rx: &mut RxQueue, ring: usize, quota: Option<&Quota>) -> u64 {
    let (most, mut single) = (ring.max(rx.buffers()), Burst::with_capacity(1));
    let mut receive = || rx.recv(&mut single).inspect(|_| single.clear());
    let next = || match quota {
        Some(quota) => quota.one(&mut receive),
        None => receive(),
    };
    let received = std::iter::repeat_with(next).take(most);
    received.filter(|count| matches!(count, Ok(1))).count() as u64
}
