//! The forwarding loop over one worker's streams.

use ringport::Burst;

use super::edit::Edit;
use super::exit::{PortError, Sender};
use super::stream::{Stream, Work};

/// Streams and send queues that move together, to a worker or away from one.
#[derive(Default)]
pub struct Wiring {
    pub streams: Vec<Stream>,
    pub senders: Vec<Sender>,
}

impl Wiring {
    pub fn add(&mut self, other: Self) {
        self.streams.extend(other.streams);
        self.senders.extend(other.senders);
    }

    /// Takes out the queues of the ports that are `chosen`. A stream with no switch cannot do without
    /// its peer, so the two ports go together.
    pub fn take(&mut self, chosen: impl Fn(usize) -> bool) -> Self {
        let pairs =
            self.streams.iter().filter(|it| it.switch.is_none()).map(|it| [it.from(), it.to()]);
        let bound =
            Vec::from_iter(pairs.filter(|pair| pair.iter().any(|&it| chosen(it))).flatten());
        let goes = |port: usize| chosen(port) || bound.contains(&port);
        Self {
            streams: self.streams.extract_if(.., |stream| goes(stream.from())).collect(),
            senders: self.senders.extract_if(.., |sender| goes(sender.port)).collect(),
        }
    }
}

type Loop = fn(&mut Streams, usize) -> Result<(), PortError>;

/// One worker's streams, the most urgent first.
pub struct Streams {
    pub streams: Vec<Stream>,
    pub senders: Vec<Sender>,
    has_switches: bool,
    run: Loop,
}

impl Streams {
    pub fn new(Wiring { mut streams, senders }: Wiring) -> Self {
        // Class 1 is the most urgent, and the default class, 0, the least.
        streams.sort_by_key(|stream| stream.rx.class().wrapping_sub(1));
        for index in 0..streams.len() {
            let next = streams.get(index + 1).map(|next| next.rx.class());
            streams[index].ends_class = next.is_some_and(|next| next != streams[index].rx.class());
        }
        let run = Self::forward::<false, false, false>;
        let mut this = Self { streams, senders, has_switches: false, run };
        this.choose_loop();
        this
    }

    /// Picks the loop that does no more than the streams need.
    pub fn choose_loop(&mut self) {
        self.streams.iter_mut().for_each(|stream| stream.link(&self.senders));
        let streams = &self.streams;
        self.has_switches = streams.iter().all(|it| it.switch.is_some());
        let edits = streams.iter().any(|it| it.edit != Edit::NONE || it.tally.capture.is_some());
        let stages = streams.iter().any(|it| it.stages.is_some() || it.is_switched);
        self.run = match (edits, stages, streams.iter().any(|it| it.ends_class)) {
            (false, false, false) => Self::forward::<false, false, false>,
            (false, false, true) => Self::forward::<false, false, true>,
            (true, false, false) => Self::forward::<true, false, false>,
            (true, false, true) => Self::forward::<true, false, true>,
            (_, true, false) => Self::forward::<true, true, false>,
            (_, true, true) => Self::forward::<true, true, true>,
        };
    }

    /// Takes it apart again.
    pub fn take_wiring(&mut self) -> Wiring {
        let Self { streams, senders, .. } = std::mem::replace(self, Self::new(Wiring::default()));
        Wiring { streams, senders }
    }

    /// Polls each stream up to `rounds` times.
    #[inline]
    pub fn run(&mut self, rounds: usize) -> Result<(), PortError> {
        (self.run)(self, rounds)
    }

    /// With `STAGES`, streams may have the user's stages, or be switched.
    fn forward<const EDIT: bool, const STAGES: bool, const CLASSES: bool>(
        &mut self,
        rounds: usize,
    ) -> Result<(), PortError> {
        let (streams, senders) = (&mut self.streams[..], &mut self.senders[..]);
        for _ in 0..rounds {
            let mut backlog = false;
            for stream in &mut *streams {
                let is_switched = STAGES && stream.is_switched;
                let count = match is_switched && stream.room() == 0 {
                    true => 0,
                    false => {
                        stream.rx.recv(&mut stream.burst).map_err(|it| stream.rx_failed(it))?
                    }
                };
                if !stream.burst.is_empty() {
                    if count > 0 {
                        stream.accept::<EDIT, STAGES>(count);
                    }
                    if !is_switched && let Some(sender) = senders.get_mut(stream.sender) {
                        sender.tx.send(&mut stream.burst).map_err(|error| sender.failed(error))?;
                    }
                }
                if is_switched {
                    stream.send(senders)?;
                }
                if CLASSES {
                    // A class that may have more waiting goes again before any below it.
                    backlog |= count == stream.burst.capacity();
                    if backlog && stream.ends_class {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// One round that receives a packet at a time through `single`, a burst with room for one.
    /// `permit` is given each receive to carry out or refuse, and returns how many packets came.
    #[cold]
    pub fn run_singly(
        &mut self,
        single: &mut Burst,
        mut permit: impl FnMut(&mut dyn FnMut() -> ringport::Result<usize>) -> ringport::Result<usize>,
    ) -> Result<(), PortError> {
        for stream in &mut self.streams {
            for _ in 0..stream.room() {
                if stream.room() == 0
                    || permit(&mut || stream.rx.recv(single)).map_err(|e| stream.rx_failed(e))? == 0
                {
                    break;
                }
                let count = stream.burst.append(single);
                stream.accept::<true, true>(count);
            }
            stream.send(&mut self.senders)?;
        }
        Ok(())
    }

    /// The work since the last call.
    #[inline]
    pub fn take_work(&mut self) -> Work {
        let mut work = Work::default();
        for stream in &mut self.streams {
            let Work { packets, busy_polls } = stream.take_work();
            work.packets += packets;
            work.busy_polls += busy_polls;
        }
        work
    }

    /// Brings back the buffers of streams that have been idle since `take_work`. Busy ones get theirs
    /// back as they send, but a switch may have nothing for some of its ports.
    #[inline]
    pub fn reclaim_idle(&mut self) -> Result<(), PortError> {
        if self.has_switches {
            return self.senders.iter_mut().try_for_each(Sender::reclaim);
        }
        let mut idle = self.streams.iter().filter(|stream| stream.received == 0);
        idle.try_for_each(|stream| {
            self.senders.get_mut(stream.sender).map_or(Ok(()), Sender::reclaim)
        })
    }

    /// Whether any packet has yet to leave.
    pub fn is_sending(&self) -> bool {
        self.streams.iter().any(Stream::is_sending)
            || self.senders.iter().any(|it| it.tx.pending() > 0)
    }

    /// Whether every input has ended and all that came from it was handed on. A mirror that is stuck
    /// holds nothing up.
    pub fn is_finished(&self) -> bool {
        let is_done =
            |it: &Stream| it.room() == it.burst.capacity() && (!it.is_input || it.rx.is_finished());
        self.streams.iter().all(is_done)
    }
}
