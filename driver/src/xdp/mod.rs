//! AF_XDP: the kernel, or the card itself, moves frames straight to and from the pool.

#[allow(unsafe_code)]
mod bpf;
#[allow(unsafe_code)]
mod device;
mod in_flight;
#[allow(unsafe_code)]
mod ring;
#[allow(unsafe_code)]
mod rx;
#[allow(unsafe_code)]
mod tx;
mod umem;

use std::sync::Arc;

use self::device::{Bound, Device};
use self::umem::Umem;
use crate::backend::{Backend, Control, Opened, check_pool, refuse_host_memory};
use crate::config::{Config, MAX_QUEUES};
use crate::netdev::sys::During;
use crate::netdev::{self, Attachment, Capture, Interface, KernelDrops, Netlink, Selection, Tap};
use crate::spec::Keys;
use crate::{DropReason, Drops, Error, Event, Features, Link, Pool, PortProbe, Receive, Result};

const AVAILABLE: Features = Features::SLEEP;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// The card reads and writes the pool.
    ZeroCopy,
    /// The driver runs the program, and the kernel copies.
    Native,
    /// The kernel runs the program on any driver's frames, and copies.
    Generic,
}

impl Mode {
    fn name(self) -> &'static str {
        match self {
            Self::ZeroCopy => "zero-copy",
            Self::Native => "native",
            Self::Generic => "generic",
        }
    }
}

struct Xdp {
    /// `None` takes the best that works.
    mode: Option<Mode>,
    busy_poll: bool,
}

pub(crate) fn parse(config: &Config, keys: &mut Keys) -> Result<Box<dyn Backend>> {
    netdev::check_target("xdp", config)?;
    let named = [Mode::ZeroCopy, Mode::Native, Mode::Generic].map(|mode| (mode.name(), Some(mode)));
    let mode = keys.choice("mode", &[&[("auto", None)], &named[..]].concat())?.flatten();
    Ok(Box::new(Xdp { mode, busy_poll: keys.switch("busy-poll")?.unwrap_or(false) }))
}

/// The settings, checked against the interface.
struct Plan {
    /// One for each of the interface's receive queues, unless the port takes nothing.
    rx_sockets: usize,
    rx_queues: usize,
    tx_queues: usize,
    rx_ring: usize,
    tx_ring: usize,
    own_only: bool,
    busy_poll: bool,
}

impl Xdp {
    fn plan(&self, config: &Config, interface: &Interface) -> Result<Plan> {
        config.negotiate(AVAILABLE)?;
        if config.receive == Receive::Copy {
            let reason = "xdp cannot give a frame to the kernel too, as receive=copy asks";
            return Err(Error::unsupported(reason, "use a packet port"));
        }
        let (has_rx, has_tx) = Netlink::new()?.queue_counts(interface);
        let count = |side: &str, asked: Option<usize>, has: usize| match asked {
            Some(asked) if asked > has => Err(Error::unsupported(
                format!("{asked} {side} queues were asked for, and the interface has {has}"),
                format!("ask for fewer, or add some with `ethtool -L {}`", interface.name),
            )),
            asked => Ok(asked.unwrap_or(has.min(MAX_QUEUES))),
        };
        let rx_queues = count("receive", config.rx_queues, has_rx)?;
        let receives = rx_queues > 0 && config.receive != Receive::None;
        if let Some(mode) = self.mode.filter(|&mode| mode != Mode::Generic && !receives) {
            let reason = format!("mode={} needs a port that receives", mode.name());
            return Err(Error::config(reason, "leave out the mode, or add a receive queue"));
        }
        Ok(Plan {
            rx_sockets: if receives { has_rx } else { 0 },
            rx_queues,
            tx_queues: count("send", config.tx_queues, has_tx)?,
            rx_ring: config.rx_ring(),
            tx_ring: config.tx_ring(),
            own_only: config.receive == Receive::Own,
            busy_poll: self.busy_poll,
        })
    }

    /// Binds in the best mode allowed, and says why that is not the best there is.
    fn bind(&self, plan: &Plan, to: &Attachment, pool: &Pool) -> Result<(Bound, Option<String>)> {
        let zero_copy = || {
            if pool.info().huge_pages {
                return Bound::new(plan, to, &[Mode::ZeroCopy], pool);
            }
            let reason = "zero-copy needs the pool on huge pages";
            Err(Error::unsupported(reason, "reserve some, or use mode=native"))
        };
        let mut shortfall = None;
        match self.mode {
            Some(Mode::ZeroCopy) => return Ok((zero_copy()?, None)),
            Some(mode) => return Ok((Bound::new(plan, to, &[mode], pool)?, None)),
            None if plan.rx_sockets == 0 || to.interface.is_software() => {}
            None => match zero_copy() {
                Ok(bound) => return Ok((bound, None)),
                Err(error) => shortfall = Some(format!("xdp copies frames: {}", error.reason())),
            },
        }
        let bound = Bound::new(plan, to, &[Mode::Native, Mode::Generic], pool)?;
        if bound.device.mode == Mode::Generic && plan.rx_sockets > 0 {
            shortfall =
                Some("xdp runs in its slow generic mode: the driver refused the program".into());
        }
        Ok((bound, shortfall))
    }
}

/// Refuses an interface where frames may reach the program without their checksum or VLAN tag.
/// The kernel keeps those beside the frame, where AF_XDP cannot see them.
fn check_offloads(interface: &Interface) -> Result<()> {
    let (netlink, name) = (Netlink::new()?, &interface.name);
    let peer = interface.peer.and_then(|index| netlink.interface(index).ok());
    let (reason, remedy) = match &peer {
        Some(peer) if !netlink.sends_unfinished(peer) => return Ok(()),
        Some(Interface { name: peer, .. }) => (
            format!(
                "{peer} sends frames with unfinished checksums or VLAN tags, so TCP fails over xdp"
            ),
            format!("run `ethtool -K {peer} tx off txvlan off`"),
        ),
        None if interface.is_software() => (
            "the sender may leave checksums or VLAN tags unfinished, and then TCP fails over xdp"
                .into(),
            format!("run `ethtool -K PEER tx off txvlan off` on the sender, and use xdp:{name}"),
        ),
        None if netlink.strips_tags(interface) => (
            "the card takes VLAN tags out of frames before xdp sees them".into(),
            format!("run `ethtool -K {name} rxvlan off`"),
        ),
        None => return Ok(()),
    };
    Err(Error::unsupported(reason, remedy))
}

impl Backend for Xdp {
    fn probe(&self, config: &Config, _buffer_size: usize) -> Result<PortProbe> {
        let interface = Interface::find(&config.target)?;
        let plan = self.plan(config, &interface)?;
        let mut probe = PortProbe::new("xdp", Some(&interface.name), config);
        probe.numa_node = interface.numa_node();
        (probe.rx_queues, probe.tx_queues) = (plan.rx_queues, plan.tx_queues);
        probe.rx_buffers = plan.rx_sockets * plan.rx_ring;
        probe.tx_buffers = plan.tx_queues * plan.tx_ring;
        Ok(probe)
    }

    fn suits(&self, config: &Config, buffer_size: usize) -> Result<()> {
        let interface = Interface::find(&config.target)?;
        let load = |_| bpf::Program::load(1, None, false).during("load the XDP program");
        device::new_socket().and_then(load).map_err(device::explained)?;
        Umem::check_buffer_size(buffer_size)?;
        if self.plan(config, &interface)?.rx_sockets == 0 {
            return Ok(());
        }
        check_offloads(&interface)
    }

    fn open(&self, config: &Config, pool: &Pool) -> Result<Opened> {
        refuse_host_memory(pool, "xdp", "use an rdma or packet port")?;
        let attachment = Arc::new(Attachment::new(config)?);
        let interface = &attachment.interface;
        let plan = self.plan(config, interface)?;
        check_pool(pool, plan.rx_sockets * plan.rx_ring)?;
        let (bound, shortfall) = self.bind(&plan, &attachment, pool)?;
        let device = bound.device.into_shared();
        // Made first, so that no ring outlives the device if a receiver fails to start.
        let sender = |rings| Box::new(tx::Sender::new(&device, &attachment, rings)) as _;
        let tx = bound.tx.into_iter().map(sender).collect();

        let tap = Tap {
            selection: Selection::GroupsAnd(&[]),
            sockets: usize::from(plan.own_only && plan.rx_sockets > 0),
            ring: plan.rx_ring,
            outgoing: false,
            timestamps: false,
        };
        let mut copies = tap.open(interface, pool)?.pop();
        let copy_drops = copies.as_ref().map(Capture::kernel_drops);
        let receivers = bound.rx.iter().map(|rings| rings.socket).collect();
        // With fewer queues than the interface has, each reads several, so that no flow is missed.
        let mut shares: Vec<Vec<_>> = (0..plan.rx_queues).map(|_| Vec::new()).collect();
        for (index, rings) in bound.rx.into_iter().enumerate() {
            shares[index % plan.rx_queues].push(rings);
        }
        let receiver = |rings| {
            let queue =
                rx::Receiver::start(&device, &attachment, rings, copies.take(), plan.busy_poll);
            Ok(Box::new(queue?) as _)
        };
        let rx = shares.into_iter().map(receiver).collect::<Result<_>>()?;

        let mut info = attachment.info("xdp", device.mode.name(), config);
        (info.features, info.available) = (config.negotiate(AVAILABLE)?, AVAILABLE);
        info.warnings.extend(shortfall);
        if plan.rx_sockets > 0 {
            attachment.admit(config.receive)?;
            info.warnings.extend(check_offloads(interface).err().map(|hazard| hazard.to_string()));
        }
        let control = Arc::new(XdpControl { attachment, copy_drops, receivers, device });
        Ok(Opened { info, control, rx, tx })
    }
}

struct XdpControl {
    attachment: Arc<Attachment>,
    copy_drops: Option<Arc<KernelDrops>>,
    /// Which of the device's sockets receive.
    receivers: Vec<usize>,
    device: Arc<Device>,
}

impl Control for XdpControl {
    fn link(&self) -> Result<Link> {
        self.attachment.link()
    }

    fn poll_event(&self) -> Option<Event> {
        self.attachment.poll_event()
    }

    fn add_drops(&self, drops: &mut Drops) {
        // Asking a sending socket would take the lock that its queue sends under.
        for socket in self.receivers.iter().map(|&index| &self.device.sockets[index]) {
            if let Ok(kernel) =
                socket.get::<libc::xdp_statistics>(libc::SOL_XDP, libc::XDP_STATISTICS)
            {
                drops.add(DropReason::RxMissed, kernel.rx_dropped + kernel.rx_ring_full);
            }
        }
        drops
            .add(DropReason::RxMissed, self.copy_drops.as_ref().map_or(0, |copies| copies.total()));
    }
}
