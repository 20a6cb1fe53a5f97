//! AF_PACKET: the back end that works on every Ethernet interface, by copying through two rings.

mod hazards;
mod rx;
#[allow(unsafe_code)]
mod tx;

use std::sync::Arc;

use self::hazards::Hazards;
use crate::backend::netdev::{self, Netdev};
use crate::backend::packet_rx::{Fanout, KernelDrops, PacketRx, Selector};
use crate::backend::{Backend, Config, Control, KeyHelp, Keys, Opened, Opener};
use crate::linux::socket_filter::SocketFilter;
use crate::linux::sys::Socket;
use crate::linux::{self, Interface};
use crate::rule::{Policy, Steer};
use crate::{
    DropReason, Drops, Event, Features, Link, Medium, Pool, PortKind, PortProbe, Receive, Result,
};

const AVAILABLE: Features = Features::SLEEP.union(Features::RX_TIMESTAMP);
/// The frames that one of the kernel's merged packets can turn into.
const MOST_SEGMENTS: usize = 64;

struct PacketPort {
    outgoing: bool,
}

pub(crate) struct PacketBackend;

const KEYS: &[KeyHelp] =
    &[KeyHelp::new("outgoing", "on, off", "off", "Also receive what the host's stack sends")];

impl Backend for PacketBackend {
    fn kind(&self) -> PortKind {
        PortKind {
            features: AVAILABLE,
            has_rings: true,
            selects: true,
            diverts: false,
            capabilities: &["cap_net_raw"],
            keys: KEYS,
            ..PortKind::new("packet", Medium::Interface)
        }
    }

    fn parse(&self, config: &Config, keys: &mut Keys) -> Result<Box<dyn Opener>> {
        netdev::check_target("packet", config)?;
        Ok(Box::new(PacketPort { outgoing: keys.switch("outgoing")?.unwrap_or(false) }))
    }
}

impl Opener for PacketPort {
    fn probe(&self, config: &Config, _buffer_size: usize) -> Result<PortProbe> {
        let interface = Interface::find(&config.target)?;
        if config.is_bare {
            // So that a bare name fails here for want of privilege, and not only when it opens.
            Socket::packet()?;
        }
        config.negotiate(AVAILABLE)?;
        let mut probe = PortProbe::new(config, Some(&interface.name));
        probe.numa_node = interface.numa_node();
        probe.tx_buffers = config.tx_total() * config.tx_ring();
        Ok(probe)
    }

    fn open(&self, config: &Config, pool: &Pool) -> Result<Opened> {
        let netdev = Arc::new(Netdev::new(config)?);
        let mut info = netdev.info(config, "mmap")?;
        let fanout = Fanout {
            filter: SocketFilter::of_mode(config.receive, &netdev.macs),
            sockets: config.rx_total(),
            ring: config.rx_ring(),
            outgoing: self.outgoing,
            timestamps: info.features.contains(Features::RX_TIMESTAMP),
        };
        let sender = |_| Ok(Box::new(tx::Sender::new(&netdev, config.tx_ring(), pool)?) as _);
        let tx = (0..config.tx_total()).map(sender).collect::<Result<_>>()?;
        let sockets = fanout.open(&netdev.interface, pool)?;
        if !sockets.is_empty() {
            netdev.set_rx_mode(config.receive)?;
        }
        let shares_by_filter = sockets.iter().any(PacketRx::shares_by_filter);
        let receives =
            !sockets.is_empty() && (config.receive != Receive::None || !config.rules.is_empty());
        let hazards = receives.then(|| Hazards::new(&netdev.interface)).transpose()?;
        let drops = sockets.iter().map(PacketRx::kernel_drops).collect();
        let selectors = sockets.iter().map(PacketRx::selector).collect();
        let receiver = |socket| Ok(Box::new(rx::Receiver::new(&netdev, socket)?) as _);
        let rx = sockets.into_iter().map(receiver).collect::<Result<_>>()?;

        info.rx_backlog = config.rx_ring() * MOST_SEGMENTS;
        info.clock = fanout.timestamps.then_some("kernel");
        if config.receive == Receive::All && !linux::routable_addresses(&config.target).is_empty() {
            let hazard = "a packet port cannot keep frames from the kernel, which will answer too";
            info.warnings.push(format!("{hazard}; remove the interface's addresses, or use xdp"));
        }
        if shares_by_filter {
            let choice = "this kernel cannot fan out on an interface that is down, so a slower \
                          socket filter shares the frames among the queues";
            info.warnings.push(format!("{choice}; bring the interface up before opening the port"));
        }
        info.warnings.extend(hazards.as_ref().and_then(Hazards::merging));
        let control = Arc::new(PacketControl { netdev, drops, selectors, hazards });
        if !config.rules.is_empty() {
            info.warnings.extend(control.funnel(&config.policy(info.mac))?);
        }
        Ok(Opened { rx, tx, steer: Some(control.clone()), ..Opened::new(info, control) })
    }
}

struct PacketControl {
    netdev: Arc<Netdev>,
    drops: Vec<Arc<KernelDrops>>,
    selectors: Vec<Selector>,
    /// `None` on a port that receives nothing.
    hazards: Option<Hazards>,
}

impl PacketControl {
    fn missed(&self) -> u64 {
        self.drops.iter().map(|kernel| kernel.total()).sum()
    }
}

impl Control for PacketControl {
    fn link(&self) -> Result<Link> {
        self.netdev.link()
    }

    fn poll_event(&self) -> Option<Event> {
        self.netdev.poll_event().or_else(|| {
            let hazards = self.hazards.as_ref().filter(|_| self.netdev.check().is_ok())?;
            // Asking takes the kernel's RTNL lock, so it waits for a reason.
            let merging = self.netdev.take_change().then(|| hazards.merging()).flatten();
            merging.or_else(|| hazards.dropping(|| self.missed())).map(Event::Warning)
        })
    }

    fn add_drops(&self, drops: &mut Drops) {
        drops.add(DropReason::RxMissed, self.missed());
    }
}

impl Steer for PacketControl {
    /// The kernel gets every frame whatever the rules say.
    fn funnel(&self, policy: &Policy) -> Result<Option<String>> {
        let is_choosy = matches!(policy.receive, Receive::Own | Receive::None);
        let wants_more = is_choosy && policy.rules.iter().any(|rule| !rule.passes);
        let mode = if wants_more { Receive::All } else { policy.receive };
        self.netdev.open_to_rules(wants_more)?;
        let filter = SocketFilter::of_mode(mode, &policy.macs);
        self.selectors.iter().try_for_each(|selector| selector.set(filter)).map(|()| None)
    }
}
