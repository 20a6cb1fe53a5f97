//! The source of numbered frames, and the sink that checks what a forwarder made of them.

use crate::log;
use crate::port::Port;
use ringport_sim_protocol::config::{self, Expect, Sizes};
use ringport_sim_protocol::frames::Flow;
use ringport_sim_protocol::machine::{self, PORTS};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// How far back the sink remembers which frames it has seen.
const MEMORY: u64 = 1 << 20;
/// The top byte of a frame's number is the port that it was offered to.
const PORT_SHIFT: u32 = 56;
const IMIX: [usize; 12] = [60, 590, 60, 60, 590, 60, 1514, 60, 590, 60, 60, 590];

pub struct Source {
    /// The number of the next frame.
    pub next: u64,
    port: usize,
    settings: config::Source,
    /// When it started, and the number of the first frame then.
    started: Option<(u64, u64)>,
    /// Earlier frames were steered by other rules, so later ones may overtake them.
    ordered_from: u64,
    /// A bit for each recent frame that has come back.
    seen: Vec<u64>,
    /// The highest number that has come back in each flow.
    latest: Vec<u64>,
    expected: Vec<u8>,
}

impl Source {
    pub fn new(port: usize, settings: &config::Source) -> Self {
        let (seen, latest) = (vec![0; MEMORY as usize / 64], vec![0; settings.flows as usize]);
        Self {
            next: 0,
            port,
            settings: settings.clone(),
            started: None,
            ordered_from: 0,
            seen,
            latest,
            expected: Vec::new(),
        }
    }

    pub fn start(&mut self, now: u64) {
        self.started = Some((now, self.next));
    }

    pub fn stop(&mut self) {
        self.started = None;
    }

    pub fn is_running(&self) -> bool {
        self.started.is_some()
    }

    pub fn rules_changed(&mut self) {
        self.ordered_from = self.next;
    }

    /// How many frames it would offer by `now`.
    pub fn due(&self, now: u64) -> u64 {
        let by_rate =
            self.started.zip(self.settings.rate).map_or(u64::MAX, |((since, first), rate)| {
                first + (u128::from(now - since) * u128::from(rate) / 1_000_000_000) as u64
            });
        by_rate.min(self.settings.count) - self.next
    }

    pub fn advance(&mut self) {
        let (word, bit) = memory_place(self.next);
        self.seen[word] &= !bit;
        self.next += 1;
    }

    pub fn build(&self, sequence: u64, frame: &mut Vec<u8>) {
        self.build_with_ttl(sequence, 64, frame);
    }

    fn build_with_ttl(&self, sequence: u64, ttl: u8, frame: &mut Vec<u8>) {
        let length = match self.settings.sizes {
            Sizes::Range(least, most) if least == most => least,
            Sizes::Range(least, most) => least + sequence as usize % (most - least + 1),
            Sizes::Imix => IMIX[sequence as usize % IMIX.len()],
        };
        let flow = (sequence % self.settings.flows) as u32;
        let given =
            self.settings.destinations.get(flow as usize % self.settings.destinations.len().max(1));
        let destination = given.copied().unwrap_or(Ipv4Addr::new(198, 19, 0, 1).into());
        let host: IpAddr = match destination {
            IpAddr::V4(_) => Ipv4Addr::new(198, 18, (flow >> 8) as u8, flow as u8).into(),
            IpAddr::V6(_) => Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 1, flow as u16).into(),
        };
        frame.resize(length, 0);
        Flow::new()
            .destination_mac(machine::mac(self.port))
            .addresses(host, destination)
            .ttl(ttl)
            .ports(10_000 + (flow * 7 % 50_000) as u16, 9)
            .fill((self.port as u64) << PORT_SHIFT | sequence, frame);
    }

    /// Whether `frame` is number `sequence`, changed as `expect` says by a forwarder on `exit`.
    fn matches(&mut self, sequence: u64, frame: &[u8], expect: Expect, exit: usize) -> bool {
        let mut expected = std::mem::take(&mut self.expected);
        self.build_with_ttl(
            sequence,
            64 - u8::from(matches!(expect, Expect::Routed)),
            &mut expected,
        );
        match expect {
            Expect::MacSwap => expected[..12].rotate_left(6),
            Expect::MacRewrite(destination) => {
                expected[..6].copy_from_slice(destination.as_ref().map_or(&frame[..6], |mac| mac));
                expected[6..12].copy_from_slice(&machine::mac(exit));
            }
            Expect::Routed => expected[..12]
                .copy_from_slice([&frame[..6], &machine::mac(exit)].concat().as_slice()),
            Expect::Same | Expect::Anything => {}
        }
        self.expected = expected;
        sequence < self.next && self.expected == frame
    }
}

fn memory_place(sequence: u64) -> (usize, u64) {
    ((sequence % MEMORY / 64) as usize, 1 << (sequence % 64))
}

/// The sink: checks a frame that `port` sent.
pub fn check(sources: &mut [Source; PORTS], expect: Expect, port: &mut Port, frame: &[u8]) {
    if matches!(expect, Expect::Anything) {
        return;
    }
    let counters = &mut port.counters;
    counters.checked += 1;
    let shape =
        if frame.get(12..14) == Some(&[0x86, 0xdd]) { Flow::new().ipv6() } else { Flow::new() };
    let number = shape.sequence(frame).unwrap_or(u64::MAX);
    let sequence = number & ((1 << PORT_SHIFT) - 1);
    let source = sources.get_mut((number >> PORT_SHIFT) as usize);
    let Some(source) = source
        .and_then(|source| source.matches(sequence, frame, expect, port.index).then_some(source))
    else {
        counters.corrupt += 1;
        if counters.corrupt == 1 {
            let start: String = frame.iter().take(64).map(|byte| format!("{byte:02x}")).collect();
            log::say(&format!(
                "mlx5_{} sent a frame of {} bytes that the sink did not expect: {start}",
                port.index,
                frame.len()
            ));
        }
        return;
    };
    let (word, bit) = memory_place(sequence);
    let remembered = source.next - sequence <= MEMORY;
    let latest = &mut source.latest[(sequence % source.settings.flows) as usize];
    if remembered && source.seen[word] & bit != 0 {
        counters.duplicated += 1;
    } else if sequence < *latest && sequence >= source.ordered_from {
        counters.reordered += 1;
    }
    *latest = sequence.max(*latest);
    if remembered {
        source.seen[word] |= bit;
    }
}
