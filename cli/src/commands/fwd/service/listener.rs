//! Taking clients, with a bound on their number and on their time.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::failure::{Failure, Result};

const MOST_CLIENTS: usize = 32;
/// For a whole request, and for each step of an answer.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// Gives each client a thread, until the process ends. One too many is hung up on.
pub fn spawn<S: Send + 'static>(
    name: &'static str,
    accept: impl Fn() -> io::Result<S> + Send + 'static,
    serve: impl Fn(S) -> io::Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let thread = move || thread::Builder::new().name(name.into());
    let serve = Arc::new(serve);
    let listen = move || {
        loop {
            match accept() {
                Ok(stream) if Arc::strong_count(&serve) <= MOST_CLIENTS => {
                    let serve = serve.clone();
                    // Whatever goes wrong from here on concerns that client alone.
                    let _ = thread().spawn(move || serve(stream));
                }
                Ok(_) => {}
                // Out of descriptors, most likely, which a retry at once would not mend.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    thread().spawn(listen).map(drop).map_err(|error| Failure::os("start a thread", error))
}

/// Reads until `is_whole` says so, the stream ends, or more than `longest` bytes have come.
pub fn read_request(
    stream: &mut (impl Read + AsFd),
    longest: usize,
    is_whole: impl Fn(&[u8]) -> bool,
) -> io::Result<Vec<u8>> {
    let (start, mut request, mut part) = (Instant::now(), Vec::new(), [0; 4096]);
    while request.len() <= longest && !is_whole(&request) {
        let left = PATIENCE.checked_sub(start.elapsed()).ok_or(ErrorKind::TimedOut)?;
        let left = Timespec::try_from(left).unwrap_or_default();
        if poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&left)) == Ok(1) {
            match stream.read(&mut part)? {
                0 => break,
                count => request.extend_from_slice(&part[..count]),
            }
        }
    }
    Ok(request)
}
