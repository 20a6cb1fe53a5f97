//! The control thread's side of a router.

use std::hash::RandomState;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use ringport::Features;

use super::fib::Fib;
use super::follower::{Follower, Following, News};
use super::forward::Router;
use super::punt::{KernelPath, Punter};
use super::settings::Routing;
use crate::error::Result;

pub struct RunningRouter {
    pub fib: Arc<Fib>,
    pub following: Following,
    pub kernel: KernelPath,
    pub news: News,
    /// Whether each port has an interface.
    pub is_routed: Vec<bool>,
    seeds: RandomState,
    /// The table's generation when the workers were last pinged.
    generation_at_ping: u64,
}

impl RunningRouter {
    /// Its threads keep off the `busy` cores if they can.
    pub fn start(follower: Follower, routing: &Routing, busy: &[usize]) -> Result<Self> {
        let (fib, news) = (follower.fib.clone(), follower.news());
        Ok(Self {
            kernel: KernelPath::start(fib.ports.len(), routing, busy)?,
            following: follower.start(busy)?,
            is_routed: news.macs.iter().map(Option::is_some).collect(),
            seeds: RandomState::new(),
            generation_at_ping: 0,
            fib,
            news,
        })
    }

    pub fn for_queue(&self, port: usize, features: Features) -> Option<(Router, Punter)> {
        self.is_routed[port].then(|| {
            (Router::new(&self.fib, port, features, &self.seeds), self.kernel.punter(port))
        })
    }

    pub fn stands_aside_from(&self, port: usize) -> bool {
        self.is_routed[port] && self.news.status.standing_aside.is_some()
    }

    /// Call it just before a ping, when every worker has answered the one before. None can then still
    /// be reading what the table had let go of by that earlier one.
    pub fn note_quiescence(&mut self) {
        let now = self.fib.generation.load(Acquire);
        self.fib.quiesced.store(std::mem::replace(&mut self.generation_at_ping, now), Release);
    }
}
