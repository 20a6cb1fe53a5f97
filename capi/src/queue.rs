//! Moving packets, and sleeping until there are some.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::time::Duration;

use ringport::{RxQueue, TxQueue};

use crate::arguments::{empty_burst, object, object_mut, take_packets};
use crate::boundary::{Failure, RINGPORT_E_UNSUPPORTED, call};
use crate::packet::ringport_packet;

/// One receive queue.
// Aligned, so that two threads' queues share no cache line.
#[repr(align(128))]
pub struct ringport_rx_queue {
    pub(crate) queue: RxQueue,
    /// The text of the trace that was finished last.
    pub(crate) trace: String,
}

/// One send queue.
#[repr(align(128))]
pub struct ringport_tx_queue {
    pub(crate) queue: TxQueue,
}

/// Receives up to `room` packets, and returns how many. Never blocks. A queue that has failed
/// resets itself here and returns 0 meanwhile; only a port that is beyond use gives an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_recv(
    queue: *mut ringport_rx_queue,
    packets: *mut *mut ringport_packet,
    room: usize,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let queue = &mut object_mut(queue, "queue")?.queue;
        let mut burst = empty_burst(packets, room)?;
        match queue.recv(&mut burst) {
            Ok(count) => Ok(count),
            // A lasting error comes again, and these packets must not be lost to it.
            Err(_) if !burst.is_empty() => Ok(burst.len()),
            Err(error) => Err(error.into()),
        }
    })
}

/// Takes as many packets as fit from the front of the array, and returns how many. The rest stay
/// the caller's, in their places; the places of those taken may be overwritten. Never blocks.
///
/// A frame that cannot be sent is taken, dropped and counted. A packet from another pool ends the
/// burst, and fails once it is at the front. With no packets this does what ringport_tx_reclaim does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_tx_send(
    queue: *mut ringport_tx_queue,
    packets: *mut *mut ringport_packet,
    count: usize,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let queue = &mut object_mut(queue, "queue")?.queue;
        match take_packets(packets, count, |burst| queue.send(burst))? {
            (0, Err(error)) => Err(error.into()),
            (taken, _) => Ok(taken),
        }
    })
}

/// Frees the buffers of packets that have left, and returns how many. Call it, or send, when idle
/// too: it brings the last buffers back and notices a stalled queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_tx_reclaim(queue: *mut ringport_tx_queue) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe { Ok(object_mut(queue, "queue")?.queue.reclaim()?) })
}

/// Waits until everything has left or the time is up, and returns how many buffers are still on the
/// ring. With a timeout of 0 it does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_tx_drain(
    queue: *mut ringport_tx_queue,
    timeout_us: u64,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let queue = &mut object_mut(queue, "queue")?.queue;
        queue.drain(Duration::from_micros(timeout_us))?;
        Ok(queue.pending())
    })
}

/// Returns 1 if no packet will ever arrive again, as at the end of a file, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_is_finished(queue: *const ringport_rx_queue) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe { Ok(object(queue, "queue")?.queue.is_finished().into()) })
}

/// Returns the descriptor that becomes readable after ringport_rx_arm, for poll or epoll. Never
/// read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_get_wake_fd(queue: *const ringport_rx_queue) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let fd = object(queue, "queue")?.queue.wake_fd().map(|fd| fd.as_raw_fd() as usize);
        fd.ok_or_else(|| Failure::new(RINGPORT_E_UNSUPPORTED, "this queue cannot sleep; poll it"))
    })
}

/// Clears the descriptor, and has the next packet make it readable. On 1 it is safe to sleep: no
/// wake-up can be lost. On 0 the queue has work, so receive instead. Arm before each sleep.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_arm(queue: *mut ringport_rx_queue) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe { Ok(object_mut(queue, "queue")?.queue.arm()?.into()) })
}

/// Delays each wake-up until `packets` have arrived or `delay_us`, up to 4,095, has passed since the
/// first. Zero for both turns that off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringport_rx_set_moderation(
    queue: *mut ringport_rx_queue,
    packets: u16,
    delay_us: u32,
) -> c_int {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let delay = Duration::from_micros(delay_us.into());
        object_mut(queue, "queue")?.queue.set_moderation(packets, delay)?;
        Ok(0)
    })
}
