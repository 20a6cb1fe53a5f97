//! The packets of a file, loop after loop, in bounded memory.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use ringport::{Burst, Event, Packet, Pool, Port, PortBuilder, RxQueue};

use crate::error::{Error, Result};

/// Small, since the next packet may fall due while they are read.
const READ_AT_ONCE: usize = 32;
/// A file whose packets fit in this is read only once, so that short loops run at full speed.
const CACHE_BYTES: usize = 16 << 20;

/// Records that were not passed on, by reason.
pub type Skipped = BTreeMap<&'static str, u64>;

pub enum Next {
    /// With its time in the file.
    Packet(Packet, Option<u64>),
    /// The pool is empty, or a pipe is.
    Later,
    EndOfLoop,
}

#[derive(Default)]
struct Cache {
    bytes: Vec<u8>,
    frames: Vec<(Range<usize>, Option<u64>)>,
    /// What one reading of the file skips.
    skipped: Skipped,
    next: usize,
}

impl Cache {
    /// Returns whether there was room.
    fn add(&mut self, packet: &Packet) -> bool {
        let start = self.bytes.len();
        packet.segments().for_each(|segment| self.bytes.extend_from_slice(segment));
        self.frames.push((start..self.bytes.len(), packet.timestamp()));
        self.bytes.len() + size_of_val(&*self.frames) <= CACHE_BYTES
    }

    fn next(&mut self, pool: &Pool) -> Next {
        let Some((range, time)) = self.frames.get(self.next) else { return Next::EndOfLoop };
        let Some(packet) = pool.alloc_from(&self.bytes[range.clone()]) else { return Next::Later };
        self.next += 1;
        Next::Packet(packet, *time)
    }
}

pub struct Source {
    builder: PortBuilder,
    pub pool: Pool,
    /// `None` once the cache has taken over.
    file: Option<(Port, RxQueue)>,
    /// Last packet first.
    burst: Burst,
    cache: Option<Cache>,
    /// Of the loops before this one.
    skipped: Skipped,
    /// Hears the file's events during the first loop.
    pub on_event: Option<Box<dyn FnMut(Event) + Send>>,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.builder.spec())
    }
}

fn open(builder: &PortBuilder, pool: &Pool) -> Result<(Port, RxQueue)> {
    let (port, mut queues) = builder.open(pool)?;
    let has_none = || {
        Error::config("the port to replay has no receive queue", "give a port that reads a file")
    };
    Ok((port, queues.rx.drain(..).next().ok_or_else(has_none)?))
}

impl Source {
    pub fn open(builder: PortBuilder, pool: &Pool) -> Result<Self> {
        Ok(Self {
            file: Some(open(&builder, pool)?),
            pool: pool.clone(),
            burst: Burst::with_capacity(READ_AT_ONCE),
            cache: None,
            skipped: Skipped::new(),
            on_event: None,
            builder,
        })
    }

    /// Keeps the packets for later loops, if they fit. Call it before the first is read.
    pub fn start_cache(&mut self) {
        self.cache = Some(Cache::default());
    }

    pub fn next(&mut self) -> Result<Next> {
        let Some((port, rx)) = &mut self.file else {
            return Ok(self.cache.as_mut().map_or(Next::EndOfLoop, |it| it.next(&self.pool)));
        };
        if self.burst.is_empty() {
            rx.recv(&mut self.burst)?;
            self.burst.reverse();
        }
        if let Some(packet) = self.burst.pop() {
            self.cache.take_if(|cache| !cache.add(&packet));
            let time = packet.timestamp();
            return Ok(Next::Packet(packet, time));
        }
        if !rx.is_finished() {
            return Ok(Next::Later);
        }
        if let Some(on_event) = &mut self.on_event {
            std::iter::from_fn(|| port.poll_event()).for_each(on_event);
        }
        Ok(Next::EndOfLoop)
    }

    /// After [`Next::Later`]: whether it is a pipe that has no more yet.
    pub fn is_starved(&mut self) -> bool {
        self.file.as_mut().is_some_and(|(_, rx)| rx.arm().unwrap_or(false))
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.skipped = self.skipped();
        let was_reading = self.file.take().is_some();
        self.on_event = None;
        match &mut self.cache {
            Some(cache) if was_reading => cache.skipped = self.skipped.clone(),
            Some(cache) => cache.next = 0,
            None => self.file = Some(open(&self.builder, &self.pool)?),
        }
        Ok(())
    }

    /// So far, over all loops.
    pub fn skipped(&self) -> Skipped {
        let this_loop = match (&self.file, &self.cache) {
            (Some((port, _)), _) => {
                let drops = port.stats().rx.drops.iter();
                drops
                    .map(|(reason, count)| (reason.name().trim_start_matches("rx_"), count))
                    .collect()
            }
            (None, cache) => cache.as_ref().map(|it| it.skipped.clone()).unwrap_or_default(),
        };
        let mut skipped = self.skipped.clone();
        this_loop.into_iter().for_each(|(reason, n)| *skipped.entry(reason).or_default() += n);
        skipped
    }
}
