//! Makes one send queue's packets of one stream.
//!
//! Each packet is written whole from its number alone. Nothing is assumed of what a buffer held
//! before, so the pool's recycling cannot change which flows are sent.

use std::sync::Arc;

use ringport::{Burst, Pool};

use crate::fill::{self, BLOCK, Fill, Job};
use crate::signature::{self, Signature};
use crate::sizes::gcd;
use crate::traffic::{Content, Share, Traffic};

/// A short cycle is repeated, so that a run of packets seldom meets the table's end.
const SHORTEST_TABLE: u64 = 256;

/// The first bytes of a frame for each length.
struct Heads {
    bytes: Vec<u8>,
    each: usize,
    /// If not, their addresses and ports are zero.
    have_flows: bool,
    fill: Fill,
}

impl Heads {
    /// `None` if each frame must be made from nothing.
    fn new(
        traffic: &Traffic,
        share: Share,
        lengths: &[u16],
        have_flows: bool,
        buffer_size: usize,
    ) -> Option<Self> {
        let template = traffic.template()?;
        let longest = usize::from(*lengths.iter().max()?);
        let (each, fill) = fill::choose(template, longest);
        let can_patch =
            matches!(&traffic.content, Content::Made(_, flows) if fill::can_patch(template, flows));
        if each + longest.saturating_sub(each).next_multiple_of(BLOCK) > buffer_size
            || !have_flows && !can_patch
        {
            return None;
        }
        let mut bytes = vec![0; each * lengths.len()];
        for ((head, &len), number) in bytes.chunks_mut(each).zip(lengths).zip(0..) {
            traffic.write(head, (share.index + number * share.of) % traffic.cycle(), len.into());
            if !have_flows {
                head[template.network().addresses().start..template.transport().at + 4].fill(0);
                template.finish(head, len.into());
            }
        }
        Some(Self { bytes, each, have_flows, fill })
    }
}

pub struct Builder {
    traffic: Arc<Traffic>,
    id: u16,
    /// A whole number of cycles of the sizes, and of the flows too if those fit.
    lengths: Vec<u16>,
    heads: Option<Heads>,
    next_length: usize,
    next_flow: u64,
    stride: u64,
    built: u64,
    /// For frames that take several buffers.
    scratch: Vec<u8>,
}

impl Builder {
    /// A cycle of up to `longest_table` heads is made once.
    pub fn new(
        traffic: Arc<Traffic>,
        share: Share,
        id: u16,
        buffer_size: usize,
        longest_table: u64,
    ) -> Self {
        let (lengths, flows) = (traffic.lengths_of(share), traffic.cycle());
        let (own_flows, sizes) = (flows / gcd(flows, share.of), lengths.len() as u64);
        let cycle = (own_flows / gcd(own_flows, sizes)).saturating_mul(sizes);
        let (longest, fits) = (lengths.iter().copied().max().unwrap_or(0), cycle <= longest_table);
        let count = SHORTEST_TABLE.next_multiple_of(if fits { cycle } else { sizes });
        let lengths =
            Vec::from_iter(lengths.iter().cycle().take(count as usize).map(|&it| it as u16));
        Self {
            heads: Heads::new(&traffic, share, &lengths, fits, buffer_size),
            scratch: vec![0; if longest > buffer_size { longest } else { 0 }],
            next_length: 0,
            next_flow: share.index % flows,
            stride: share.of,
            built: 0,
            lengths,
            traffic,
            id,
        }
    }

    /// How many packets it has made.
    pub fn built(&self) -> u64 {
        self.built
    }

    /// Appends the next `count` packets to `burst`, or as many as it and the pool have room for.
    #[inline]
    pub fn build(&mut self, pool: &Pool, burst: &mut Burst, mut count: usize, now: u64) {
        let time = signature::time(now);
        while count > 0 {
            let (counter, run) =
                Signature { stream: self.id, sequence: self.built as u32, time }.counter();
            let most = count.min(run).min(self.lengths.len() - self.next_length);
            let made = match self.heads.as_ref().zip(self.traffic.template()) {
                Some((Heads { bytes, each, have_flows, fill }, template)) => {
                    let flows = match &self.traffic.content {
                        Content::Made(_, flows) if !have_flows => {
                            Some((flows, self.next_flow, self.stride))
                        }
                        _ => None,
                    };
                    let (lengths, heads) = (
                        &self.lengths[self.next_length..][..most],
                        &bytes[self.next_length * each..],
                    );
                    fill(&Job { pool, template, lengths, heads, counter, time, flows }, burst)
                }
                None => self.build_from_nothing(pool, burst, most, counter, time),
            };
            if made == 0 {
                return;
            }
            self.next_length = (self.next_length + made) % self.lengths.len();
            self.next_flow = (self.next_flow + made as u64 * self.stride) % self.traffic.cycle();
            self.built += made as u64;
            count -= made;
        }
    }

    #[inline(never)]
    fn build_from_nothing(
        &mut self,
        pool: &Pool,
        burst: &mut Burst,
        count: usize,
        mut counter: u64,
        time: u32,
    ) -> usize {
        let (mut flow, Self { traffic, stride, scratch, lengths, next_length, .. }) =
            (self.next_flow, self);
        let mut write = |&len: &u16, room: &mut [u8]| {
            let frame = &mut room[..len.into()];
            traffic.write(frame, flow, len.into()).sign(frame, counter, time);
            (flow, counter) =
                ((flow + *stride) % traffic.cycle(), counter.wrapping_add(signature::STEP));
            frame.len()
        };
        let lengths = lengths[*next_length..][..count].iter();
        if scratch.is_empty() {
            return pool.alloc_each(burst, lengths, write);
        }
        let chains = lengths.map_while(|len| {
            let len = write(len, scratch);
            burst.push(pool.alloc_from(&scratch[..len])?).ok()
        });
        chains.count()
    }
}

#[cfg(test)]
mod tests {
    use ringport::HugePages;

    use super::*;
    use crate::recognise::{Verdict, inspect};
    use crate::sizes::Sizes;
    use crate::stream::{Protocol, Stream};
    use crate::values::{Field, Values};

    /// Built in bursts of changing sizes. The smaller buffers make chains of the longer frames.
    fn frames(
        count: usize,
        table: u64,
        traffic: &Arc<Traffic>,
        share: Share,
        buffer: usize,
    ) -> Vec<Vec<u8>> {
        let pool =
            Pool::builder(128).buffer_size(buffer).huge_pages(HugePages::Off).build().unwrap();
        let mut builder = Builder::new(traffic.clone(), share, 7, buffer, table);
        let (mut burst, mut frames) = (Burst::with_capacity(64), Vec::new());
        while frames.len() < count {
            builder.build(&pool, &mut burst, 1 + frames.len() % 61, 80);
            frames.extend(burst.drain().map(|packet| packet.to_vec()));
        }
        frames.truncate(count);
        frames
    }

    #[test]
    fn packets_are_the_same_with_and_without_a_table() {
        let families = [
            ["198.18.0.254", "198.18.0.254-198.18.1.4"],
            ["2001:2::ffff:ffff:ffff:fffe", "2001:2::ffff:ffff:ffff:fffe-2001:2:0:1::4"],
        ];
        // Each field is one value or a range, in each layout.
        for bits in 0..256 {
            let bit = |at: usize| bits >> at & 1;
            let (addresses, ports) = (families[bit(4)], [65_535, 65_531]);
            let stream = Stream::new()
                .sources(addresses[bit(0)].parse().unwrap())
                .destinations(addresses[bit(1)].parse().unwrap())
                .source_ports(ports[bit(2)]..=65_535)
                .destination_ports(ports[bit(3)]..=65_535)
                .protocol([Protocol::Udp, Protocol::Tcp][bit(6)])
                .sizes(Sizes::Imix);
            let mut traffic = if bit(5) == 1 { stream.vlan(5, 0) } else { stream }.example();
            if let Content::Made(_, flows) = &mut traffic.content {
                (flows.count, flows.is_mirrored) = (flows.count - flows.count / 3, bit(7) == 1);
            }
            let traffic = Arc::new(traffic);
            for (index, of, buffer) in [(0, 1, 2048), (2, 3, 2048), (7, 8, 2048), (1, 2, 1024)] {
                let share = Share { index, of };
                let walked = frames(400, 0, &traffic, share, buffer);
                assert!(walked == frames(400, 65_536, &traffic, share, 2048), "{bits} {share:?}");
                for (frame, sequence) in walked.iter().zip(0..) {
                    let signature = Signature { stream: 7, sequence, time: 10 };
                    assert_eq!(inspect(frame), Some(Verdict::Intact(signature)), "{bits}");
                }
            }
        }
    }

    #[test]
    fn random_flows_are_the_same_with_and_without_a_table() {
        for range in ["198.18.0.0/24", "2001:2::/120"] {
            let drawn = Values::addresses([range.parse().unwrap()]).random();
            let traffic = Arc::new(
                Stream::new().vary(Field::Source, drawn).destination_ports(1..=3).example(),
            );
            let [drawn, tabled] = [0, 65_536]
                .map(|table| frames(5000, table, &traffic, Share { index: 1, of: 3 }, 2048));
            assert!(drawn == tabled);
        }
    }

    #[test]
    fn stepping_gives_every_value_of_a_checksum_in_its_usual_form() {
        for protocol in [Protocol::Udp, Protocol::Tcp] {
            let stream = Stream::new().protocol(protocol);
            let traffic = Arc::new(stream.destinations("198.19.0.0/16".parse().unwrap()).example());
            let [stepped, tabled] =
                [0, 65_536].map(|table| frames(65_536, table, &traffic, Share::WHOLE, 2048));
            assert!(stepped == tabled);
        }
    }
}
