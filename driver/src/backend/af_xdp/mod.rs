//! AF_XDP: the kernel, or the card itself, moves frames straight to and from the pool.
//!
//! Where that would be unsafe or cost the kernel too much memory, each of the interface's queues
//! has a private UMEM instead, and frames are copied between that and the pool.

mod assembly;
#[allow(unsafe_code)]
mod bpf;
mod chunk;
mod control;
#[allow(unsafe_code)]
mod device;
mod driver;
mod kernel;
mod plan;
#[allow(unsafe_code)]
mod private_umem;
#[allow(unsafe_code)]
mod ring;
#[allow(unsafe_code)]
mod rx;
mod selection;
mod settings;
mod sockets;
#[cfg(test)]
mod testing;
#[allow(unsafe_code)]
mod tx;
mod umem;

use std::sync::Arc;

use self::control::XdpControl;
use self::device::Bound;
use self::plan::{Placement, Plan, STACKED};
use self::selection::Selection;
use self::settings::{AVAILABLE, Memory, Mode, Xdp};
use self::umem::Umem;
use crate::backend::netdev::{self, Netdev};
use crate::backend::packet_rx::{Fanout, PacketRx};
use crate::backend::{Backend, Config, KeyHelp, Keys, Opened, Opener, Reach, check_pool};
use crate::linux::sys::During;
use crate::linux::{Interface, Netlink};
use crate::rule::Steer;
use crate::{Error, Medium, Pool, PortKind, PortProbe, Result};

pub(crate) struct XdpBackend;

const KEYS: &[KeyHelp] = &[
    KeyHelp::new("mode", "auto, zero-copy, native, generic", "auto", "How the kernel moves frames"),
    KeyHelp::new(
        "umem",
        "auto, pool, private",
        "auto",
        "The memory that the kernel moves them through",
    ),
    KeyHelp::new("busy-poll", "on, off", "off", "An empty receive runs the driver's poll loop"),
];

impl Backend for XdpBackend {
    fn kind(&self) -> PortKind {
        PortKind {
            features: AVAILABLE,
            has_rings: true,
            selects: true,
            can_copy: false,
            capabilities: &["cap_net_raw", "cap_net_admin", "cap_bpf", "cap_ipc_lock"],
            keys: KEYS,
            ..PortKind::new("xdp", Medium::Interface)
        }
    }

    fn parse(&self, config: &Config, keys: &mut Keys) -> Result<Box<dyn Opener>> {
        netdev::check_target("xdp", config)?;
        let named =
            [Mode::ZeroCopy, Mode::Native, Mode::Generic].map(|mode| (mode.name(), Some(mode)));
        let mode = keys.choice("mode", &[&[("auto", None)], &named[..]].concat())?.flatten();
        let memories =
            [("auto", None), ("pool", Some(Memory::Pool)), ("private", Some(Memory::Private))];
        let memory = keys.choice("umem", &memories)?.flatten();
        let xdp = Xdp { mode, memory, busy_poll: keys.switch("busy-poll")?.unwrap_or(false) };
        plan::check_settings(&xdp, config)?;
        Ok(Box::new(xdp))
    }
}

/// Binds in the best way allowed, and says why that is not the best there is.
fn bind(plan: &Plan, to: &Netdev, pool: &Pool) -> Result<(Bound, Vec<String>)> {
    let bind_in = |modes: &[Mode]| {
        let (umem, why) = match plan.place(pool, modes == [Mode::ZeroCopy])? {
            Placement::Pool(umem) => (Some(umem), None),
            Placement::Private(why) => (None, why),
        };
        if umem.is_some() {
            check_pool(pool, plan.rx_sockets * plan.rx_ring)?;
        }
        let why = why.map(|why| format!("chose umem=private, which copies each frame: {why}"));
        Ok::<_, Error>((Bound::new(plan, to, modes, pool, umem)?, Vec::from_iter(why)))
    };
    let (is_auto, driver) = (plan.mode.is_none() && plan.rx_sockets > 0, &plan.driver);
    let why_not_zero_copy = match plan.tries_zero_copy().then(|| bind_in(&[Mode::ZeroCopy])) {
        Some(Err(error)) if is_auto => Some(error.to_string()),
        Some(result) => return result,
        None if is_auto && !to.interface.is_software() => Some(format!(
            "it is not known to be safe with the driver `{}`; mode=zero-copy tries it",
            driver.name
        )),
        None => None,
    };
    let (bound, mut shortfalls) = bind_in(plan.copying_modes())?;
    let slow = "xdp runs in its slow generic mode";
    shortfalls.extend(match &bound.device.native_refusal {
        Some(refusal) => Some(format!("{slow}: {refusal}")),
        None if is_auto && driver.is_stacked => Some(format!("{slow}: {STACKED}")),
        None => why_not_zero_copy.map(|why| format!("chose native mode, not zero-copy: {why}")),
    });
    Ok((bound, shortfalls))
}

/// Refuses an interface where frames may reach the program without their checksum or VLAN tag.
/// The kernel keeps those beside the frame, where AF_XDP cannot see them.
fn check_offloads(interface: &Interface, is_stacked: bool) -> Result<()> {
    let (netlink, name) = (Netlink::route()?, &interface.name);
    let peer = interface.peer.and_then(|index| netlink.interface(index).ok());
    let (reason, remedy) = match &peer {
        Some(peer) if !netlink.socket().sends_unfinished(peer) => return Ok(()),
        Some(Interface { name: peer, .. }) => (
            format!(
                "{peer} sends frames with unfinished checksums or VLAN tags, so TCP fails over xdp"
            ),
            format!("run `ethtool -K {peer} tx off txvlan off`"),
        ),
        None if is_stacked => (
            "frames come from the interfaces beneath merged, and without their VLAN tags".into(),
            "open those, or use a packet port".into(),
        ),
        None if interface.is_software() => (
            "the sender may leave checksums or VLAN tags unfinished, and then TCP fails over xdp"
                .into(),
            format!("run `ethtool -K PEER tx off txvlan off` on the sender, and use xdp:{name}"),
        ),
        None if netlink.socket().strips_tags(interface) => (
            "the card takes VLAN tags out of frames before xdp sees them".into(),
            format!("run `ethtool -K {name} rxvlan off`"),
        ),
        None => return Ok(()),
    };
    Err(Error::unsupported(reason, remedy))
}

impl Xdp {
    /// Why a bare interface name should not get this kind, though naming the kind might open it.
    fn check_bare_name(&self, config: &Config, buffer_size: usize) -> Result<()> {
        if !config.is_bare {
            return Ok(());
        }
        let interface = Interface::find(&config.target)?;
        let load = |_| {
            bpf::Program::load((1, 1), &Selection::default(), false).during("load the XDP program")
        };
        sockets::new_socket().and_then(load).map_err(|error| kernel::XDP.explain(error))?;
        if self.memory != Some(Memory::Private) {
            Umem::check_buffer_size(buffer_size)?;
        }
        let plan = Plan::new(self, config, &interface)?;
        if plan.rx_sockets == 0 {
            return Ok(());
        }
        check_offloads(&interface, plan.driver.is_stacked)
    }
}

impl Opener for Xdp {
    fn probe(&self, config: &Config, buffer_size: usize) -> Result<PortProbe> {
        self.check_bare_name(config, buffer_size)?;
        let interface = Interface::find(&config.target)?;
        let plan = Plan::new(self, config, &interface)?;
        let mut probe = PortProbe::new(config, Some(&interface.name));
        probe.numa_node = interface.numa_node();
        (probe.rx_queues, probe.tx_queues) = (plan.rx_queues, plan.tx_queues);
        (probe.rx_buffers, probe.tx_buffers) = plan.buffers();
        Ok(probe)
    }

    fn open(&self, config: &Config, pool: &Pool) -> Result<Opened> {
        self.check_bare_name(config, pool.info().buffer_size)?;
        let netdev = Arc::new(Netdev::new(config)?);
        let interface = &netdev.interface;
        let mut plan = Plan::new(self, config, interface)?.fit(config, pool.stats().free);
        let policy = config.policy(netdev.macs.first().copied());
        plan.selection = Selection::of(&policy);
        let (bound, shortfalls) = bind(&plan, &netdev, pool)?;
        let reach = if bound.device.umem.is_some() { Reach::PoolOnly } else { Reach::Anywhere };
        let device = bound.device.into_shared();
        // Made first, so that no ring outlives the device if a receiver fails to start.
        let sender = |rings| tx::sender(&device, &netdev, rings);
        let tx = bound.tx.into_iter().filter_map(sender).collect();

        let fanout = Fanout {
            filter: plan.selection.copies(config.receive),
            sockets: usize::from(plan.rx_sockets > 0),
            ring: plan.rx_ring,
            outgoing: false,
            timestamps: false,
        };
        let mut multicast = fanout.open(interface, pool)?.pop();
        let copies = multicast.as_ref().map(|it| (PacketRx::kernel_drops(it), it.selector()));
        let receivers = bound.rx.iter().map(|rings| rings.socket.clone()).collect();
        // With fewer queues than the interface has, each reads several, so that no flow is missed.
        let mut shares: Vec<Vec<_>> = (0..plan.rx_queues).map(|_| Vec::new()).collect();
        for (index, rings) in bound.rx.into_iter().enumerate() {
            shares[index % plan.rx_queues].push(rings);
        }
        let mut readers = Vec::new();
        let receiver = |rings| {
            let queue = rx::Receiver::start(&device, &netdev, rings, multicast.take())?;
            readers.extend(queue.new_sockets.as_ref().map(Arc::downgrade));
            Ok(Box::new(queue) as _)
        };
        let rx = shares.into_iter().map(receiver).collect::<Result<_>>()?;

        let mut info = netdev.info(config, device.mode.name())?;
        (info.rx_ring, info.rx_backlog) = (plan.rx_ring, 2 * plan.rx_ring);
        info.warnings.extend(shortfalls);
        info.warnings.extend(plan.warnings(device.mode, &interface.name));
        if plan.rx_sockets > 0 {
            netdev.set_rx_mode(config.receive)?;
            let hazard = check_offloads(interface, plan.driver.is_stacked).err();
            info.warnings.extend(hazard.map(|hazard| hazard.to_string()));
        }
        let control = XdpControl::new(device, netdev, receivers, readers, copies)?;
        if !policy.rules.is_empty() {
            info.warnings.extend(control.funnel(&policy)?);
        }
        // virtio-net adds a queue for each processor when it gets a program.
        info.warnings.extend(control.take_new_queues());
        let control = Arc::new(control);
        Ok(Opened { rx, tx, steer: Some(control.clone()), reach, ..Opened::new(info, control) })
    }
}
