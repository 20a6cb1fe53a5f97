//! Dumps of rings and traces of packets, as text.

use std::ffi::{c_char, c_int};
use std::fmt::Write;

use crate::arguments::{array, object, object_mut, write_text};
use crate::boundary::call;
use crate::queue::{ringport_rx_queue, ringport_tx_queue};

/// Writes the state of a queue's rings for a person to read, and returns its length, as snprintf
/// does. The format may change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_dump(
    queue: *const ringport_rx_queue,
    out: *mut c_char,
    room: usize,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe { write_text(&object(queue, "queue")?.queue.dump(), out, room) })
}

/// The same for a send queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_tx_dump(
    queue: *const ringport_tx_queue,
    out: *mut c_char,
    room: usize,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe { write_text(&object(queue, "queue")?.queue.dump(), out, room) })
}

/// Records the next `count` packets that the queue receives, from 1 to 65,536, in place of any
/// earlier trace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_start_trace(
    queue: *mut ringport_rx_queue,
    count: usize,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let queue = object_mut(queue, "queue")?;
        queue.queue.start_trace(count)?;
        queue.trace = String::new();
        Ok(0)
    })
}

/// Returns how many packets the trace still waits for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_trace_remaining(queue: *const ringport_rx_queue) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe { Ok(object(queue, "queue")?.queue.trace_remaining()) })
}

/// Ends the trace, writes each packet's metadata and first bytes for a person to read, and returns
/// their length, as snprintf does. Until the next trace starts, a call with more room gives the
/// same text. The format may change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_finish_trace(
    queue: *mut ringport_rx_queue,
    out: *mut c_char,
    room: usize,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let queue = object_mut(queue, "queue")?;
        array(out, room.min(1), "out")?;
        for packet in queue.queue.finish_trace() {
            let _ = writeln!(queue.trace, "{packet}");
        }
        write_text(&queue.trace, out, room)
    })
}
