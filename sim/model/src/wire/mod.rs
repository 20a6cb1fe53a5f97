//! What the ports are plugged into.

pub mod source;

use crate::card::Card;
use crate::card::datapath::Prospect;
use crate::packet::Batch;
use crate::sys;
use ringport_sim_protocol::config::{Config, Wire};
use ringport_sim_protocol::machine::PORTS;
use source::Source;

/// Shorter frames are padded on a real wire.
const MIN_FRAME: usize = 60;
/// Frames that a port takes in one step.
const TURN: u64 = 64;
/// How long a program must issue no command before it counts as configured.
const SETTLING_TIME: u64 = 20_000_000;
/// How many flows are tried to see whether a program wants the source's frames.
const PROBED_FLOWS: u64 = 256;
const LONGEST_TAP_FRAME: usize = 65_536 + 18;

pub struct Wires {
    pub kind: Wire,
    pub sources: [Source; PORTS],
    /// Frames from the harness that have yet to arrive.
    pub injected: [Batch; PORTS],
    pub after_flow_commands: [Batch; PORTS],
    /// On the manual wire: frames that left, and that the kernel got.
    pub sent: [Batch; PORTS],
    pub kernel: [Batch; PORTS],
    /// On the manual wire: whether sent frames go to the other port.
    pub cabled: bool,
    /// Where the kernel has the ports, if it does.
    netdevs: Vec<i32>,
    scratch: Vec<u8>,
}

impl Wires {
    pub fn new(config: &Config) -> Self {
        Self {
            kind: config.wire.clone(),
            sources: std::array::from_fn(|port| Source::new(port, &config.source)),
            injected: Default::default(),
            after_flow_commands: Default::default(),
            sent: Default::default(),
            kernel: Default::default(),
            cabled: false,
            netdevs: config.kernel.clone(),
            scratch: Vec::new(),
        }
    }

    pub fn leave_to_kernel(&mut self, port: usize, frame: &[u8]) {
        if matches!(self.kind, Wire::Manual) {
            self.kernel[port].push(frame);
        }
        // It fails while the netdev is down, as a card would discard the frame then.
        let _ = self.netdevs.get(port).map(|&netdev| sys::write(netdev, frame));
    }
}

impl Card {
    /// Gives false if nothing is there to take the frame.
    pub fn put_on_wire(&mut self, port: usize, frame: &[u8]) -> bool {
        let mut short = [0; MIN_FRAME];
        let padded = if frame.len() < MIN_FRAME {
            short[..frame.len()].copy_from_slice(frame);
            &short
        } else {
            frame
        };
        match &self.wires.kind {
            Wire::Manual if !self.wires.cabled => self.wires.sent[port].push(frame),
            Wire::Manual | Wire::Cable => self.arrive(port ^ 1, padded),
            Wire::Source => source::check(
                &mut self.wires.sources,
                self.config.source.expect,
                &mut self.ports[port],
                frame,
            ),
            Wire::Tap(devices) => {
                return devices.get(port).is_some_and(|device| sys::write(*device, padded));
            }
        }
        true
    }

    /// Takes frames from the wire, and gives whether there were any.
    pub fn receive(&mut self) -> bool {
        let mut frames = 0;
        for port in 0..PORTS {
            frames += self.receive_injected(port) + self.send_for_kernel(port);
            frames += match &self.wires.kind {
                Wire::Source if self.lock_step.is_none() => self.receive_from_source(port, TURN),
                Wire::Tap(devices) => devices
                    .get(port)
                    .copied()
                    .map_or(0, |device| self.receive_from_tap(port, device)),
                _ => 0,
            };
        }
        frames > 0
    }

    fn receive_injected(&mut self, port: usize) -> u64 {
        let mut batch = std::mem::take(&mut self.wires.injected[port]);
        let count = batch.len() as u64;
        batch.frames().for_each(|frame| self.arrive(port, frame));
        batch.truncate(0);
        self.wires.injected[port] = batch;
        count
    }

    /// The sink checks only the program's frames, so on its wire the kernel's go nowhere.
    fn send_for_kernel(&mut self, port: usize) -> u64 {
        let Some(&netdev) = self.wires.netdevs.get(port) else { return 0 };
        let (mut buffer, mut count) = (std::mem::take(&mut self.wires.scratch), 0);
        buffer.resize(LONGEST_TAP_FRAME, 0);
        while count < TURN
            && let Some(length) = sys::read(netdev, &mut buffer)
        {
            if self.ports[port].is_up() && self.wires.kind != Wire::Source {
                self.put_on_wire(port, &buffer[..length]);
            }
            count += 1;
        }
        self.wires.scratch = buffer;
        count
    }

    fn receive_from_tap(&mut self, port: usize, device: i32) -> u64 {
        let mut buffer = std::mem::take(&mut self.wires.scratch);
        buffer.resize(LONGEST_TAP_FRAME, 0);
        let mut count = 0;
        while count < TURN
            && let Some(length) = sys::read(device, &mut buffer)
        {
            let padded = length.max(MIN_FRAME);
            buffer[length..padded].fill(0);
            self.arrive(port, &buffer[..padded]);
            count += 1;
        }
        self.wires.scratch = buffer;
        count
    }

    /// Offers up to `most` of the source's frames, and gives how many.
    pub fn receive_from_source(&mut self, port: usize, most: u64) -> u64 {
        let mut frame = std::mem::take(&mut self.wires.scratch);
        let mut count = 0;
        if self.source_runs(port, &mut frame) {
            let due = self.wires.sources[port].due(self.clock.now).min(most);
            while count < due {
                let source = &self.wires.sources[port];
                source.build(source.next, &mut frame);
                if self.config.source.rate.is_some() {
                    self.arrive(port, &frame);
                } else if !self.ports[port].is_up() || !self.arrive_unless_blocked(port, &frame) {
                    break;
                }
                self.wires.sources[port].advance();
                count += 1;
            }
        }
        self.wires.scratch = frame;
        count
    }

    /// The source waits until the program has settled and some of its frames would be received.
    fn source_runs(&mut self, port: usize, frame: &mut Vec<u8>) -> bool {
        let now = self.clock.now;
        if self.ports[port].steering.is_empty() || !self.config.source.ports[port] {
            self.wires.sources[port].stop();
        } else if !self.wires.sources[port].is_running()
            && now >= self.last_command_at + SETTLING_TIME
        {
            let wanted = (0..PROBED_FLOWS.min(self.config.source.flows)).any(|sequence| {
                self.wires.sources[port].build(sequence, frame);
                self.prospect(port, frame).0 == Prospect::Welcome
            });
            if wanted {
                self.wires.sources[port].start(now);
            }
        }
        self.wires.sources[port].is_running()
    }
}
