//! When to pass the loss of a link on to its peer, and when to take that back.

use std::time::{Duration, Instant};

/// A link that was let go gets this long to come up, before it counts as lost itself.
const NEGOTIATION: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkLoss {
    #[default]
    Free,
    /// It is down because its peer is.
    Held,
    LetGo(Instant),
}

impl LinkLoss {
    /// Whether a link that `is_up`, or not, is down for a reason of its own.
    pub fn is_lost(self, is_up: bool, now: Instant) -> bool {
        match self {
            Self::Free => !is_up,
            Self::Held => false,
            Self::LetGo(since) => !is_up && now - since >= NEGOTIATION,
        }
    }

    /// A link that is down already is never held, so a pair cannot hold both of its own.
    pub fn next(self, is_up: bool, is_peer_lost: bool, now: Instant) -> Self {
        match self {
            Self::Held if is_peer_lost => Self::Held,
            Self::Held => Self::LetGo(now),
            _ if is_up && is_peer_lost => Self::Held,
            _ if is_up => Self::Free,
            waiting => waiting,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_was_held_has_time_to_come_up_before_it_takes_its_peer_down() {
        let (start, mut states) = (Instant::now(), [LinkLoss::Free; 2]);
        // The second, the carriers, and which port is held then.
        for (second, carriers, expected) in [
            (0, [false, false], None),
            (1, [false, true], Some(1)),
            (2, [false, false], Some(1)),
            (3, [true, false], None),
            (12, [true, false], None),
            (13, [true, false], Some(0)),
            (14, [false, true], None),
            (15, [true, true], None),
        ] {
            let now = start + Duration::from_secs(second);
            let lost = [0, 1].map(|port| states[port].is_lost(carriers[port], now));
            states = [0, 1].map(|port| states[port].next(carriers[port], lost[port ^ 1], now));
            assert_eq!(states.iter().position(|&it| it == LinkLoss::Held), expected, "{second}");
        }
    }
}
