//! Emptying routes that have stopped, and what they leave to report.

use std::time::{Duration, Instant};

use ringport::{RxQueue, TracedPacket};

use super::lanes::{Broken, Route};
use super::plan::Spare;
use crate::output;
use crate::ports::Slot;

/// The reasons for which `fwd` itself drops packets.
pub const UNSENT: &str = "fwd_unsent";
pub const NO_HEADROOM: &str = "fwd_no_headroom";

/// Draining ends when nothing has left for this long, and in any case after the longer time.
const PATIENCE: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(10);

/// Sends what the routes still hold, and waits for it to leave. Returns the first error.
pub fn flush(routes: &mut [Route]) -> Option<Broken> {
    let start = Instant::now();
    let (mut last_progress, mut least) = (start, (usize::MAX, usize::MAX));
    let mut failed: Vec<Broken> = Vec::new();
    loop {
        let mut left = (0, 0);
        for Route { tx, to, lanes } in &mut *routes {
            if failed.iter().any(|broken| broken.port == *to) {
                continue;
            }
            match lanes.iter_mut().try_for_each(|lane| tx.send(&mut lane.burst).map(drop)) {
                Ok(()) => {
                    left.0 += lanes.iter().map(|lane| lane.burst.len()).sum::<usize>();
                    left.1 += tx.pending();
                }
                Err(error) => failed.push(Broken { port: *to, error }),
            }
        }
        if left < least {
            (least, last_progress) = (left, Instant::now());
        }
        if left == (0, 0) || last_progress.elapsed() >= PATIENCE || start.elapsed() >= DEADLINE {
            return failed.into_iter().next();
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Counts what flushed routes could not send, and returns their queues to `spare`.
pub fn dismantle(routes: Vec<Route>, ports: &mut [Slot], spare: &mut [Spare]) {
    for Route { tx, to, lanes } in routes {
        spare[to].tx.push(tx);
        for lane in lanes {
            ports[to].count_drops(UNSENT, lane.burst.len() as u64);
            ports[to].count_drops(NO_HEADROOM, lane.no_headroom);
            spare[lane.from].rx.push(lane.rx);
        }
    }
}

pub fn print_trace(spec: &str, queue: usize, packets: &[TracedPacket]) {
    for (number, packet) in packets.iter().enumerate() {
        output::note(format_args!("{spec}: rx queue {queue}, packet {}: {packet}", number + 1));
    }
}

/// Drops a port's queues, after printing any unfinished trace and, if asked, their rings.
pub fn discard(spec: &str, queues: &mut Spare, dump_rings: bool) {
    let Spare { mut rx, mut tx } = std::mem::take(queues);
    rx.sort_by_key(RxQueue::index);
    tx.sort_by_key(|tx| tx.index());
    rx.iter_mut().for_each(|rx| print_trace(spec, rx.index(), &rx.finish_trace()));
    if dump_rings {
        let rx = rx.iter().map(|rx| ("rx", rx.index(), rx.dump()));
        for (side, index, dump) in rx.chain(tx.iter().map(|tx| ("tx", tx.index(), tx.dump()))) {
            output::note(format_args!("{spec}: {side} queue {index}: {}", dump.trim_end()));
        }
    }
}
