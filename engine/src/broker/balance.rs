//! Choosing one of several ports for a frame.

use std::net::IpAddr;

use ringport::forwarding::with_headers;
use ringport::{Headers, Packet};

use crate::datapath::hash::mix;

/// The same for both directions. Ports play no part, since a later fragment has none.
#[inline]
pub fn conversation(packet: &Packet) -> u64 {
    with_headers(packet, |head| {
        let of_ip = |address: IpAddr| match address {
            IpAddr::V4(v4) => mix(v4.to_bits().into()),
            IpAddr::V6(v6) => mix(mix((v6.to_bits() >> 64) as u64) ^ v6.to_bits() as u64),
        };
        let of_mac = |mac: &[u8]| mix(mac.iter().fold(0, |all, &byte| all << 8 | u64::from(byte)));
        mix(match Headers::parse(head).addresses() {
            Some((from, to)) => of_ip(from).wrapping_add(of_ip(to)),
            None => head.chunks_exact(6).take(2).map(of_mac).fold(0, u64::wrapping_add),
        })
    })
}

/// One of `ports` whose bit is set in `up`. A conversation has a home, and while that is down it
/// goes by rendezvous hashing. So it moves only when the port that it is on goes down, or a better
/// one comes back.
#[inline]
pub fn choose(conversation: u64, ports: &[usize], up: u64) -> Option<usize> {
    let is_up = |port: &usize| up >> port & 1 != 0;
    let home = ports.get((((conversation >> 32) * ports.len() as u64) >> 32) as usize).copied();
    home.filter(is_up).or_else(|| {
        ports.iter().copied().filter(is_up).max_by_key(|&port| mix(conversation ^ port as u64))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_and_only_the_flows_of_a_port_that_goes_down_move() {
        let (ports, flows) = ([1, 2, 5, 9, 63], || (0..20_000).map(mix));
        let mut up = u64::MAX;
        for (down, left) in [(5, 4), (63, 3), (1, 2), (9, 1)] {
            let (before, mut shares) = (up, [0usize; 64]);
            up &= !(1 << down);
            for flow in flows() {
                let (old, new) = (choose(flow, &ports, before), choose(flow, &ports, up));
                assert_eq!(old != new, old == Some(down));
                shares[new.unwrap()] += 1;
            }
            let even = shares.iter().filter(|share| share.abs_diff(20_000 / left) < 300);
            assert_eq!(even.count(), left, "{shares:?}");
        }
        assert_eq!(choose(7, &ports, 1), None);
    }
}
