//! Which of two ports a replayed frame leaves by.

use std::collections::HashMap;

use crate::layers::{Kind, layers};
use crate::values::{Addresses, number};

/// Beyond this many hosts, new pairs are told apart by the order of their addresses.
const MOST_HOSTS: usize = 1 << 20;

/// Puts each host on one side for good. Clients are side 0.
#[derive(Debug)]
pub struct Sides {
    /// If there are none, a client is a host that speaks first, or to a server.
    clients: Vec<Addresses>,
    hosts: HashMap<u128, bool>,
}

impl Sides {
    pub fn new(clients: Vec<Addresses>) -> Self {
        Self { clients, hosts: HashMap::with_capacity(1 << 14) }
    }

    pub fn of(&mut self, frame: &[u8]) -> usize {
        let network = layers(frame).find(|it| it.kind.is_ip() || it.kind == Kind::Arp);
        let addresses = network.map(|layer| layer.ends(frame));
        if let Some([source, _]) = addresses.filter(|_| !self.clients.is_empty()) {
            return usize::from(!self.clients.iter().any(|range| range.contains(source)));
        }
        // No IP address has these first bits.
        let mac = |at| {
            frame.iter().skip(at).take(6).fold(1u128 << 68, |sum, &it| sum << 8 | u128::from(it))
        };
        let [source, destination] = addresses.map_or([mac(6), mac(0)], |ends| ends.map(number));
        let to_group = frame.first().is_some_and(|first| first & 1 != 0);
        let other = self.hosts.get(&destination).filter(|_| !to_group);
        let known = self.hosts.get(&source).copied().or(other.map(|is_server| !is_server));
        if self.hosts.len() >= MOST_HOSTS {
            return usize::from(known.unwrap_or(source > destination));
        }
        let is_server = *self.hosts.entry(source).or_insert(known.unwrap_or(false));
        if !to_group {
            self.hosts.entry(destination).or_insert(!is_server);
        }
        is_server.into()
    }
}
