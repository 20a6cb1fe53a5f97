//! The part of a stream that chooses among ports: the rules, then the router or else the peer.

use ringport::Burst;

use super::exit::{Exits, PortError, Sender};
use super::reason::Reason;
use super::tally::Tally;
use crate::broker::runner::Runner;
use crate::route::forward::Router;

#[repr(align(128))]
pub struct Switch {
    pub exits: Exits,
    /// After changing them, call `Streams::choose_loop`.
    pub rules: Option<Box<Runner>>,
    router: Option<Router>,
    peer: Option<usize>,
    /// Whether the input can wait without loss, as a file can.
    is_lossless: bool,
    /// Whether an exit has packets, and whether the stream must wait for one.
    pub is_sending: bool,
    pub is_blocked: bool,
}

impl Switch {
    pub fn new(
        exits: Exits,
        router: Option<Router>,
        peer: Option<usize>,
        is_lossless: bool,
    ) -> Self {
        Self { exits, rules: None, router, peer, is_lossless, is_sending: false, is_blocked: false }
    }

    /// Whether the plain loop would do the same, given a send queue.
    pub fn is_idle(&self) -> bool {
        self.rules.is_none() && self.router.is_none() && !self.is_sending
    }

    /// Takes over the packets that the plain loop has left waiting.
    pub fn adopt(&mut self, waiting: &mut Burst, tally: &mut Tally) {
        if let Some(peer) = self.peer.filter(|_| !waiting.is_empty()) {
            self.exits.forward_all(waiting, peer, true, tally);
            self.is_sending = true;
        }
    }

    /// Empties `burst` into the exits.
    #[inline]
    pub fn sort(&mut self, burst: &mut Burst, tally: &mut Tally) {
        self.is_sending = true;
        if let Some(rules) = &mut self.rules {
            rules.apply(burst, &mut self.exits, tally);
        }
        match (&self.router, self.peer) {
            (Some(router), _) => router.route(burst, &mut self.exits, tally),
            (None, Some(peer)) => self.exits.forward_all(burst, peer, false, tally),
            (None, None) => {
                burst.drain().for_each(|packet| tally.discard(packet, Reason::Unpaired))
            }
        }
    }

    /// A network's traffic for several ports never waits for one of them, which would hold up the
    /// others. All else does, as on a plain pair.
    #[inline]
    pub fn send(
        &mut self,
        senders: &mut [Sender],
        burst: usize,
        tally: &mut Tally,
    ) -> Result<(), PortError> {
        if self.is_sending {
            let (mirrors_wait, least_room) = self.exits.send(senders, tally)?;
            let exits = self.rules.as_ref().map_or(0, |rules| rules.exits)
                | self.peer.map_or(0, |peer| 1 << peer);
            let fans_out = self.router.is_some() || exits & exits.wrapping_sub(1) != 0;
            self.is_sending = mirrors_wait || least_room.is_some();
            self.is_blocked =
                least_room.is_some_and(|room| room < burst) && (self.is_lossless || !fans_out);
        }
        Ok(())
    }
}
