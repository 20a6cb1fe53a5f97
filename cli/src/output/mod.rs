//! Writing results and progress. Unlike `println!`, none of this panics when the reader has gone,
//! or outlasts a signal when the reader has stalled.

mod file;
mod stream;

use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use comfy_table::{CellAlignment, Table, presets};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::{stderr, stdout};
use rustix::thread::Pid;

pub use self::file::{check_writable, write_file};
use self::stream::Stream;
use crate::failure::{Failure, Result};
use crate::signals;

/// How long a command that has to end waits for a reader that takes nothing.
const LOG_TIMEOUT: Duration = Duration::from_secs(1);
const RESULT_TIMEOUT: Duration = Duration::from_secs(2);
/// And how long in all for the reader of its log.
const LOG_DEADLINE: Duration = Duration::from_secs(3);

static IS_QUIET: AtomicBool = AtomicBool::new(false);
static LOG: Stream = Stream::new(stderr());
static RESULTS: Stream = Stream::new(stdout());

/// A line of progress on standard error. It never blocks: lines that a stalled reader leaves no
/// room for are dropped, and counted.
pub fn note(line: impl Display) {
    if !IS_QUIET.load(Relaxed) {
        LOG.push(format!("{line}\n").into());
    }
}

/// Runs `work` with no log, for a caller that takes any line there for an error.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    IS_QUIET.store(true, Relaxed);
    let result = work();
    IS_QUIET.store(false, Relaxed);
    result
}

pub fn warn(line: impl Display) {
    note(format_args!("warning: {line}"));
}

pub fn dropped_log_lines() -> u64 {
    LOG.dropped_lines()
}

/// The thread that writes the log, once there is one.
pub fn log_thread() -> Option<Pid> {
    LOG.thread_id()
}

/// Waits for the log to be written: not for long if in a `hurry`, or if the command has to end.
pub fn flush_log(hurry: bool) {
    let start = Instant::now();
    // There is nowhere to report a failure.
    let _ = LOG.flush(|stalled| {
        (hurry || signals::is_ending())
            && (stalled >= LOG_TIMEOUT || start.elapsed() >= LOG_DEADLINE)
    });
}

/// Ends the process with status 1, and says why if standard error has room. It takes no lock and
/// allocates nothing, so a signal handler or the allocator may call it.
#[cold]
pub fn exit_with(message: &[&str]) -> ! {
    for part in message {
        let mut log = [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)];
        if poll(&mut log, Some(&Timespec::default())) == Ok(1) {
            let _ = rustix::io::write(stderr(), part.as_bytes());
        }
    }
    signal_hook::low_level::exit(1)
}

fn send(bytes: Vec<u8>) -> io::Result<()> {
    // On a terminal, a result belongs below the progress that led to it.
    flush_log(true);
    RESULTS.push(bytes);
    RESULTS.flush(|stalled| signals::is_ending() && stalled >= RESULT_TIMEOUT)
}

fn cannot_print(error: io::Error) -> Failure {
    Failure::os("write to standard output", error)
}

/// Bytes on standard output, all of which must arrive.
pub fn write_out(bytes: impl Into<Vec<u8>>) -> Result<()> {
    send(bytes.into()).map_err(cannot_print)
}

/// A command's result, on standard output. A reader such as `head` may leave early.
pub fn print(text: impl Display) -> Result<()> {
    print_while_read(text).map(drop)
}

/// The same, and returns whether the reader is still there.
pub fn print_while_read(text: impl Display) -> Result<bool> {
    match send(format!("{text}\n").into()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(cannot_print(error)),
        sent => Ok(sent.is_ok()),
    }
}

/// A command's result, as one line of JSON on standard output.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value).map_err(|error| Failure::os("write JSON", error))?)
}

/// A result for people. It gives way to JSON, and goes to standard error then.
pub fn print_beside(json: bool, text: impl Display) -> Result<()> {
    if !json {
        return print(text);
    }
    note(text);
    Ok(())
}

/// Rows in columns. The first `text_columns` are aligned left and the rest right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
        if column.index >= text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
