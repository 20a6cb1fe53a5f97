use std::fmt;
use std::str::FromStr;

use crate::error::unknown_word;
use crate::{Error, Result};

bitflags::bitflags! {
    /// What a port can do. As text: names such as `rx-hash`, joined by `+`.
    ///
    /// The offloads, `RX_HASH` to `TX_VLAN_INSERT`, are off until preferred or required. The rest
    /// are in force wherever they apply, and can be required to make sure of that.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// [`Packet::hash`](crate::Packet::hash).
        const RX_HASH = 1 << 0;
        /// [`Packet::ip_checksum`](crate::Packet::ip_checksum) and
        /// [`Packet::l4_checksum`](crate::Packet::l4_checksum).
        const RX_CHECKSUM = 1 << 1;
        /// Moves the outer tag to [`Packet::stripped_vlan`](crate::Packet::stripped_vlan).
        const RX_VLAN_STRIP = 1 << 2;
        /// [`Packet::timestamp`](crate::Packet::timestamp).
        const RX_TIMESTAMP = 1 << 3;
        /// [`Packet::mark`](crate::Packet::mark).
        const RX_MARK = 1 << 4;
        /// [`Packet::set_fill_checksums`](crate::Packet::set_fill_checksums).
        const TX_CHECKSUM = 1 << 5;
        /// [`Packet::set_tso_size`](crate::Packet::set_tso_size).
        const TSO = 1 << 6;
        /// [`Packet::set_insert_vlan`](crate::Packet::set_insert_vlan).
        const TX_VLAN_INSERT = 1 << 7;

        /// Traffic is spread over receive queues by a Toeplitz hash.
        const RSS = 1 << 16;
        /// Flow rules and traffic classes.
        const RULES = 1 << 17;
        /// The card limits a class's send rate.
        const RATE_LIMIT = 1 << 18;
        /// [`RxQueue::arm`](crate::RxQueue::arm).
        const SLEEP = 1 << 19;
        /// [`RxQueue::set_moderation`](crate::RxQueue::set_moderation).
        const MODERATION = 1 << 20;
        /// Receive completions are compressed.
        const COMPRESSION = 1 << 21;
        /// One send descriptor carries many packets.
        const MULTI_PACKET_SEND = 1 << 22;
        /// Large frames arrive through a striding receive queue.
        const STRIDING = 1 << 23;
    }
}

fn text_name(constant: &str) -> String {
    constant.to_lowercase().replace('_', "-")
}

impl Features {
    /// Those that are off until asked for.
    pub(crate) const OFFLOADS: Self = Self::from_bits_truncate(0xffff);

    /// Each feature's name, as the port spec takes it.
    pub fn names(self) -> impl Iterator<Item = String> {
        self.iter_names().map(|(constant, _)| text_name(constant))
    }

    /// These features if `condition` holds, else none.
    pub(crate) fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::empty() }
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.names().collect();
        f.pad(&if names.is_empty() { "none".into() } else { names.join("+") })
    }
}

impl FromStr for Features {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = text.split('+').map(str::trim).filter(|&word| word != "none");
        let feature = |word: &str| {
            Self::from_name(&word.to_uppercase().replace('-', "_")).ok_or_else(|| {
                let names: Vec<String> = Self::all().names().collect();
                unknown_word("a feature", word, &names.iter().map(|n| &**n).collect::<Vec<_>>())
            })
        };
        words.map(feature).collect()
    }
}
