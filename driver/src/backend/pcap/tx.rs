//! Copies packets into a buffer of records. A packet is the burst's until it is copied, and is then
//! freed; it counts as sent once all of its record is written.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::format::LONGEST_RECORD;
use super::output::Output;
use crate::backend::plain::{self, send_each};
use crate::backend::{Counters, TxPath};
use crate::{Burst, DropReason, Error, Packet, Pool, Result};

/// The buffer is written once it holds this many bytes or records.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_RECORDS: usize = 4096;
/// How long dropping the queue waits for a pipe's reader to take more, and how long in all.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

pub struct Queue {
    writer: Option<Writer>,
    pool: Pool,
    counters: Arc<Counters>,
}

struct Writer {
    output: Output,
    buffer: Vec<u8>,
    /// How much of the buffer is written, and how much of that is whole records.
    written: usize,
    whole: usize,
    /// For each record that is not wholly written: its end in the buffer, and its packet's length.
    waiting: VecDeque<(usize, usize)>,
    failure: Option<Error>,
    counters: Arc<Counters>,
}

impl Queue {
    pub fn new(output: Option<Output>, pool: &Pool) -> Self {
        let counters = Counters::new();
        let writer = output.map(|output| Writer {
            buffer: Vec::with_capacity(
                BATCH_BYTES + output.settings.format.record_size(LONGEST_RECORD),
            ),
            output,
            written: 0,
            whole: 0,
            waiting: VecDeque::with_capacity(BATCH_RECORDS),
            failure: None,
            counters: counters.clone(),
        });
        Self { writer, pool: pool.clone(), counters }
    }
}

impl Writer {
    /// Runs `work` unless an earlier call failed. A failure ends the file at a whole record.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        self.output.begin().and_then(|()| work(self)).inspect_err(|error| {
            self.output.truncate_by(self.written - self.whole);
            self.drop_waiting(DropReason::TxError);
            self.failure = Some(error.clone());
        })
    }

    fn drop_waiting(&mut self, reason: DropReason) {
        self.counters.dropped(reason, self.waiting.len() as u64);
        self.waiting.clear();
    }

    /// Writes what it can, and returns whether that was everything.
    fn flush(&mut self, timeout: impl Fn() -> Duration) -> Result<bool> {
        if !self.output.finish_header(timeout())? {
            return Ok(false);
        }
        while !self.waiting.is_empty() {
            let count = self.output.write(&self.buffer[self.written..], timeout())?;
            if count == 0 {
                return Ok(false);
            }
            self.written += count;
            while let Some(&(end, len)) = self.waiting.front().filter(|it| it.0 <= self.written) {
                self.waiting.pop_front();
                self.counters.passed(1, len as u64);
                self.whole = end;
            }
        }
        self.buffer.clear();
        (self.written, self.whole) = (0, 0);
        Ok(true)
    }

    /// Takes a packet, unless a pipe is too full.
    #[inline]
    fn take(&mut self, packet: &Packet, now: u64) -> Result<bool> {
        let (format, len) = (self.output.settings.format, packet.len());
        let time = packet.timestamp().unwrap_or(now);
        let refusal = plain::refusal(packet, len, LONGEST_RECORD)
            .or((!format.can_express(time)).then_some(DropReason::TxBadRequest));
        if let Some(reason) = refusal {
            self.counters.dropped(reason, 1);
            return Ok(true);
        }
        let captured = len.min(self.output.settings.snap_len);
        let rotate = self.output.is_full(
            self.buffer.len() - self.written,
            format.record_size(captured),
            time,
        );
        let batched = self.buffer.len() >= BATCH_BYTES || self.waiting.len() == BATCH_RECORDS;
        if (rotate || batched) && !self.flush(|| Duration::ZERO)? {
            return Ok(false);
        }
        if rotate {
            self.output.rotate(time)?;
        }
        format.put_record(&mut self.buffer, packet, len, captured, time);
        self.waiting.push_back((self.buffer.len(), len));
        Ok(true)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.waiting.is_empty() {
            let start = Instant::now();
            let timeout = || CLOSE_DEADLINE.saturating_sub(start.elapsed()).min(CLOSE_TIMEOUT);
            // A failure is counted; `drain` is the way to be told of it.
            let _ = self.guarded(|writer| writer.flush(timeout));
            self.drop_waiting(DropReason::TxClosed);
        }
    }
}

impl TxPath for Queue {
    fn send(&mut self, burst: &mut Burst) -> Result<usize> {
        if burst.is_empty() {
            return self.reclaim().map(|_| 0);
        }
        let Some(writer) = &mut self.writer else {
            return send_each(burst, &self.pool, |_| {
                self.counters.dropped(DropReason::TxNoOutput, 1);
                true
            });
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let taken = send_each(burst, &self.pool, |packet| {
            writer.guarded(|writer| writer.take(packet, now)).unwrap_or(false)
        })?;
        // Whoever reads a pipe is watching live, and should not wait for a batch.
        let live = writer.output.is_pipe();
        match writer.guarded(|writer| if live { writer.flush(|| Duration::ZERO) } else { Ok(true) })
        {
            Err(error) if taken == 0 => Err(error),
            _ => Ok(taken),
        }
    }

    fn reclaim(&mut self) -> Result<usize> {
        let before = self.pending();
        if let Some(writer) = &mut self.writer {
            writer.guarded(|writer| writer.flush(|| Duration::ZERO))?;
        }
        Ok(before - self.pending())
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn dump(&self) -> String {
        let dump = |it: &Writer| format!("{}, {} waiting", it.output.dump(), it.waiting.len());
        self.writer.as_ref().map_or("no file".into(), dump)
    }

    fn pending(&self) -> usize {
        self.writer.as_ref().map_or(0, |writer| writer.waiting.len())
    }
}
