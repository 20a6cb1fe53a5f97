//! Turns a file's records into packets. A record stays in the input until it has its buffers, which
//! are this queue's while it copies and the burst's from then on. It holds none between calls.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};

use super::format::LONGEST_RECORD;
use super::input::{Input, Source, Stop};
use super::link::Framing;
use super::reader::{Reader, Record};
use crate::backend::{Counters, RxPath};
use crate::linux::poll::Epoll;
use crate::linux::sys::During;
use crate::{Burst, DropReason, Error, Event, Packet, Pool, Result};

/// How many things that yield no packet one call gets past, so that it returns promptly.
const MOST_SKIPS: usize = 256;

/// What to do with a record that holds less than the frame that was on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truncated {
    Drop,
    Keep,
    Pad,
}

impl Truncated {
    pub const WORDS: [(&str, Self); 3] =
        [("drop", Self::Drop), ("keep", Self::Keep), ("pad", Self::Pad)];
}

enum Outcome {
    Packet(Packet),
    Dropped(DropReason),
    PoolEmpty,
}

pub struct Queue {
    /// `None` once the input has ended, or if there is none.
    open: Option<(Source, Reader)>,
    failure: Option<Error>,
    /// Whether the last read found a pipe empty.
    would_block: bool,
    /// Watches the input if that is a pipe.
    wake: Epoll,
    pool: Pool,
    truncated: Truncated,
    stamps: bool,
    records: u64,
    truncated_records: u64,
    counters: Arc<Counters>,
    warnings: mpsc::Sender<Event>,
}

/// Reads up to a file's first usable interface, so that a useless file fails the open.
fn check_start(source: &Source) -> Result<()> {
    let mut reader = Reader::new(Input::new(source.clone()));
    while !reader.has_usable_link() {
        match reader.step() {
            Ok(record) => reader.input.consume(record.map_or(0, |record| record.size)),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::End | Stop::WouldBlock) => break,
        }
    }
    source.rewind()
}

impl Queue {
    pub fn new(
        source: Option<Source>,
        pool: &Pool,
        truncated: Truncated,
        stamps: bool,
        warnings: mpsc::Sender<Event>,
    ) -> Result<Self> {
        let wake = Epoll::new().during("watch the input")?;
        match &source {
            Some(pipe) if pipe.is_pipe() => {
                // A device that epoll refuses, such as /dev/null, is always ready anyway.
                let _ = wake.watch(pipe.fd());
            }
            Some(file) => check_start(file)?,
            None => {}
        }
        Ok(Self {
            open: source.map(|source| (source.clone(), Reader::new(Input::new(source)))),
            failure: None,
            would_block: false,
            wake,
            pool: pool.clone(),
            truncated,
            stamps,
            records: 0,
            truncated_records: 0,
            counters: Counters::new(),
            warnings,
        })
    }

    #[inline]
    fn convert(&self, record: &Record, data: &[u8]) -> Outcome {
        let framing = record.link.framing(data, record.wire_len);
        let missing = record.wire_len - data.len();
        let (header, payload): (&[u8], _) = match &framing {
            Framing::Foreign => return Outcome::Dropped(DropReason::RxLinkType),
            _ if missing > 0 && self.truncated == Truncated::Drop => {
                return Outcome::Dropped(DropReason::RxTruncated);
            }
            Framing::TooShort => return Outcome::Dropped(DropReason::RxMalformed),
            Framing::Unchanged => (&[], data),
            Framing::Replace { strip, header } => (header, &data[*strip..]),
        };
        let padding = if self.truncated == Truncated::Pad { missing } else { 0 };
        let len = header.len() + payload.len() + padding;
        let pool = self.pool.info();
        if len > (pool.buffers * pool.buffer_size).min(LONGEST_RECORD) {
            return Outcome::Dropped(DropReason::RxTooLong);
        }
        let Some(mut packet) = self.assemble(header, payload, padding) else {
            return Outcome::PoolEmpty;
        };
        if let Some(time) = record.nanoseconds.filter(|_| self.stamps) {
            packet.set_timestamp(Some(time));
        }
        if missing > padding {
            packet.set_cut_off(missing as u32);
        }
        Outcome::Packet(packet)
    }

    #[inline]
    fn assemble(&self, header: &[u8], payload: &[u8], mut padding: usize) -> Option<Packet> {
        static ZEROS: [u8; 4096] = [0; 4096];
        let mut packet = self.pool.alloc()?;
        if !header.is_empty() {
            packet.extend_from_slice(header).ok()?;
        }
        packet.extend_from_slice(payload).ok()?;
        while padding > 0 {
            let count = padding.min(ZEROS.len());
            packet.extend_from_slice(&ZEROS[..count]).ok()?;
            padding -= count;
        }
        Some(packet)
    }

    fn fill(&mut self, reader: &mut Reader, burst: &mut Burst) -> Result<(), Stop> {
        let mut skips = 0;
        while skips < MOST_SKIPS {
            let Some(record) = reader.step()? else {
                skips += 1;
                continue;
            };
            // Having looked one record ahead, the call that gives the last packet also finishes.
            if burst.room() == 0 {
                break;
            }
            match self.convert(&record, &reader.input.unread()[record.data.clone()]) {
                Outcome::Packet(packet) => {
                    self.counters.passed(1, packet.len() as u64);
                    self.truncated_records += u64::from(record.data.len() < record.wire_len);
                    let _ = burst.push(packet);
                }
                Outcome::Dropped(reason) => {
                    self.counters.dropped(reason, 1);
                    self.truncated_records += u64::from(reason == DropReason::RxTruncated);
                    skips += 1;
                }
                Outcome::PoolEmpty => {
                    self.counters.pool_was_empty();
                    break;
                }
            }
            self.records += 1;
            reader.input.consume(record.size);
        }
        Ok(())
    }

    #[cold]
    fn close(&mut self, source: &Source, was_cut: bool) {
        // A pipe at its end is readable for ever.
        self.wake.unwatch(source.fd());
        let (records, truncated) = (self.records, self.truncated_records);
        if was_cut {
            let warning = format!("the input is cut off after {records} whole records");
            let _ = self.warnings.send(Event::Warning(warning));
        }
        if truncated > 0 {
            let dropped = matches!(self.truncated, Truncated::Drop);
            let _ = self.warnings.send(Event::Truncated {
                records: truncated,
                total: records,
                dropped,
            });
        }
    }
}

impl RxPath for Queue {
    fn recv(&mut self, burst: &mut Burst) -> Result<usize> {
        let earlier = burst.len();
        if let Some((source, mut reader)) = self.open.take() {
            let outcome = self.fill(&mut reader, burst);
            self.would_block = matches!(outcome, Err(Stop::WouldBlock));
            match outcome {
                Ok(()) | Err(Stop::WouldBlock) => self.open = Some((source, reader)),
                Err(Stop::End) => self.close(&source, reader.was_cut()),
                Err(Stop::Failed(error)) => {
                    self.failure = Some(error);
                    self.close(&source, false);
                }
            }
        }
        match &self.failure {
            Some(error) if burst.len() == earlier => Err(error.clone()),
            _ => Ok(burst.len() - earlier),
        }
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn dump(&self) -> String {
        let place = |(_, reader): &(_, Reader)| format!("at byte {}", reader.input.position());
        let place = self.open.as_ref().map_or("closed".into(), place);
        format!("{} records read, {place}", self.records)
    }

    /// Never after a failure, so that a caller who stops at the end cannot miss the error.
    fn is_finished(&self) -> bool {
        self.open.is_none() && self.failure.is_none()
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.wake.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.would_block || self.is_finished())
    }
}
