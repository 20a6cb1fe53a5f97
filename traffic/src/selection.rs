//! Which frames a capture keeps.

use ringport::Filter;

use crate::bpf::Bpf;
use crate::error::{Error, ErrorKind, Result};
use crate::layers::{Kind, layers};

/// The words that the two languages share. libpcap would take any other for a host's name.
const SHARED_WORDS: &str = "and or not src dst host net port portrange ether proto broadcast \
    multicast vlan ip ip6 arp tcp udp icmp icmp6 gre esp sctp";

/// A capture's filter.
#[derive(Debug)]
pub struct Selection {
    filter: Option<Filter>,
    bpf: Option<Bpf>,
    is_negated: bool,
    /// Frames that tcpdump would have treated otherwise.
    pub(crate) differences: u64,
}

impl From<Filter> for Selection {
    fn from(filter: Filter) -> Self {
        Self { filter: Some(filter), bpf: None, is_negated: false, differences: 0 }
    }
}

impl From<Bpf> for Selection {
    fn from(bpf: Bpf) -> Self {
        Self { filter: None, bpf: Some(bpf), is_negated: false, differences: 0 }
    }
}

impl Selection {
    /// Reads a [`Filter`], and follows tcpdump wherever that reads the same text.
    ///
    /// A filter also sees past VLAN tags and IPv6 extension headers, where tcpdump does not. What
    /// that changes is counted in [`unlike_tcpdump`](crate::CaptureReport::unlike_tcpdump). Without
    /// libpcap, it refuses a filter that needs it to keep anything.
    pub fn parse(text: &str) -> Result<Self> {
        let (filter, text) = (text.parse::<Filter>()?, text.to_lowercase());
        let words =
            Vec::from_iter(text.split(|it: char| it.is_whitespace() || "()!&|\\".contains(it)));
        let count = |wanted: &[&str]| words.iter().filter(|word| wanted.contains(word)).count();
        let is_shared = |word: &&str| {
            word.is_empty()
                || word.contains(':')
                || word.starts_with(|first: char| first.is_ascii_digit())
                || SHARED_WORDS.split(' ').any(|shared| shared == *word)
        };
        let bpf = match words.iter().all(is_shared).then(|| Bpf::compile(&text)) {
            Some(Err(error)) if error.kind() == ErrorKind::NoLibpcap => {
                let has_arp_address =
                    count(&["arp"]) > 0 && count(&["host", "net", "src", "dst"]) > 0;
                if count(&["and"]) + text.matches('&').count() > 0
                    && (has_arp_address || count(&["vlan"]) > 1)
                {
                    let cause = "only libpcap tests a second tag or ARP's addresses, and it is not installed";
                    return Err(Error::new(ErrorKind::NoLibpcap, cause).with_remedy("install it"));
                }
                None
            }
            compiled => compiled.and_then(Result::ok),
        };
        Ok(Self {
            filter: Some(filter),
            bpf,
            is_negated: count(&["not"]) > 0 || text.contains('!'),
            differences: 0,
        })
    }

    /// For a frame of `len` bytes that starts with `frame`.
    #[inline]
    pub(crate) fn keeps(&mut self, frame: &[u8], len: usize) -> bool {
        let ours = self.filter.as_ref().map(|filter| filter.matches(frame));
        match (ours, self.bpf.as_ref().map(|bpf| bpf.matches(frame, len))) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                let is_ours = hides_headers(frame) && (ours || self.is_negated);
                self.differences += u64::from(is_ours);
                if is_ours { ours } else { theirs }
            }
            (ours, theirs) => ours.or(theirs).unwrap_or(true),
        }
    }
}

/// Whether it has headers that tcpdump does not look past.
fn hides_headers(frame: &[u8]) -> bool {
    layers(frame).nth(1).is_some_and(|layer| match layer.kind {
        Kind::Ipv6 => layer.payload(frame).is_some_and(|it| it.at > 40),
        kind => kind == Kind::Tag,
    })
}
