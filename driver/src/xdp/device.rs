//! A port's sockets and program: choosing a mode, binding, and letting go.
//!
//! Each of the interface's queues has one socket to receive and another to send, because polling
//! a socket also sends from it, and the receiving thread would swallow the sender's errors.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use libc::{SOL_SOCKET, SOL_XDP, c_int};
use ringport_pool::raw::{self, Buffer};
use rustix::net::AddressFamily;
use rustix::param::page_size;

use super::bpf::Program;
use super::ring::Ring;
use super::umem::Umem;
use super::{Mode, Plan};
use crate::netdev::sys::{During, Socket};
use crate::netdev::{Attachment, Interface};
use crate::{Error, ErrorKind, Pool, Result};

/// The kernel lets go of a closed socket's queue and locked memory some time afterwards.
const RELEASE_TIME: Duration = Duration::from_secs(2);
/// `XDP_MAX_TX_SKB_BUDGET`, from Linux 6.17 on.
const MAX_TX_BUDGET: c_int = 9;
/// The Ethernet header, two tags and the FCS.
const FRAME_OVERHEAD: usize = 26;
/// The kernel's buffers hold a head and 17 fragments.
const MOST_FRAGMENTS: usize = 17;

/// The open ports that are not in zero-copy mode, which a registration keeps for good.
static COPYING: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

fn retry<T>(errno: c_int, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(cause) if cause.raw_os_error() == Some(errno) && start.elapsed() < RELEASE_TIME => {
                thread::sleep(Duration::from_millis(2));
            }
            result => return result,
        }
    }
}

/// Adds the remedy for the failures that have one.
pub(super) fn explained(error: Error) -> Error {
    match error.errno() {
        Some(libc::EPERM | libc::EACCES) => error.with_remedy(
            "xdp needs root, or CAP_BPF, CAP_NET_ADMIN and CAP_NET_RAW outside any user namespace",
        ),
        Some(libc::ENOBUFS) => error
            .with_kind(ErrorKind::Resources)
            .with_remedy("xdp locks the whole pool: raise `ulimit -l`, or add CAP_IPC_LOCK"),
        Some(libc::EBUSY | libc::EEXIST) => error.with_remedy(
            "another XDP program or socket has the interface: stop it (see `ip -d link`)",
        ),
        Some(libc::EAFNOSUPPORT | libc::EINVAL | libc::ERANGE | libc::EOPNOTSUPP) => error
            .with_kind(ErrorKind::Unsupported)
            .with_remedy("this kernel or driver cannot do it: try another mode, or a packet port"),
        _ => error,
    }
}

pub(super) fn new_socket() -> Result<Socket> {
    Socket::new(AddressFamily::XDP).during("open an AF_XDP socket")
}

/// The receiving half of one of the interface's queues.
pub(super) struct RxRings {
    pub queue: u32,
    /// Its index in `Device::sockets`.
    pub socket: usize,
    pub fill: Ring<u64>,
    pub received: Ring<libc::xdp_desc>,
}

/// The sending half.
pub(super) struct TxRings {
    pub socket: usize,
    pub send: Ring<libc::xdp_desc>,
    pub completed: Ring<u64>,
}

/// Dropped after every ring, since a mapped ring keeps its socket open.
pub(super) struct Device {
    pub mode: Mode,
    pub umem: Umem,
    /// The most descriptors for one frame.
    pub most_pieces: usize,
    pub pool: Pool,
    pub sockets: Vec<Socket>,
    pub program: Option<Program>,
    link: Option<OwnedFd>,
    /// In zero-copy mode, a spare socket for each queue, to learn when the card has let go of it.
    witnesses: Vec<Socket>,
    /// Buffers that the card may use until then.
    quarantine: Mutex<Vec<Buffer>>,
    interface: u32,
}

pub(super) struct Bound {
    pub rx: Vec<RxRings>,
    pub tx: Vec<TxRings>,
    pub device: Device,
}

impl Bound {
    /// Binds every queue of the plan, and attaches the program in the first of `modes` that works.
    /// They are all of one kind: zero-copy or copying. No frame arrives yet.
    pub fn new(plan: &Plan, attachment: &Attachment, modes: &[Mode], pool: &Pool) -> Result<Self> {
        let zero_copy = modes.contains(&Mode::ZeroCopy);
        let device = Device {
            mode: if zero_copy { Mode::ZeroCopy } else { Mode::Generic },
            umem: Umem::new(pool, zero_copy)?,
            most_pieces: 1,
            pool: pool.clone(),
            sockets: Vec::new(),
            program: None,
            link: None,
            witnesses: Vec::new(),
            quarantine: Mutex::default(),
            interface: attachment.interface.index,
        };
        let mut bound = Self { rx: Vec::new(), tx: Vec::new(), device };
        for queue in 0..plan.rx_sockets.max(plan.tx_queues) {
            bound.bind_queue(plan, &attachment.interface, queue).map_err(explained)?;
        }
        if plan.rx_sockets > 0 {
            bound.device.attach(plan, attachment, modes).map_err(explained)?;
        }
        if zero_copy {
            bound.device.call_witnesses(plan.rx_sockets.max(plan.tx_queues))?;
        }
        Ok(bound)
    }

    fn bind_queue(&mut self, plan: &Plan, interface: &Interface, queue: usize) -> Result<()> {
        let device = &mut self.device;
        let (receives, sends) = (queue < plan.rx_sockets, queue < plan.tx_queues);
        let (owner, first) = (new_socket()?, device.sockets.len());
        let second = if receives && sends { Some(new_socket()?) } else { None };
        let sender = second.as_ref().unwrap_or(&owner);
        let mut make_rings = || -> io::Result<()> {
            let (rx_size, tx_size) = (plan.rx_ring, plan.tx_ring);
            let at: libc::xdp_mmap_offsets = owner.get(SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
            owner.set(SOL_XDP, libc::XDP_UMEM_FILL_RING, rx_size as c_int)?;
            owner.set(SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, tx_size as c_int)?;
            if receives {
                owner.set(SOL_XDP, libc::XDP_RX_RING, rx_size as c_int)?;
                self.rx.push(RxRings {
                    queue: queue as u32,
                    socket: first,
                    fill: Ring::map(&owner, libc::XDP_UMEM_PGOFF_FILL_RING, &at.fr, rx_size)?,
                    received: Ring::map(&owner, libc::XDP_PGOFF_RX_RING as u64, &at.rx, rx_size)?,
                });
            }
            if sends {
                sender.set(SOL_XDP, libc::XDP_TX_RING, tx_size as c_int)?;
                let completions = libc::XDP_UMEM_PGOFF_COMPLETION_RING;
                self.tx.push(TxRings {
                    socket: first + usize::from(receives),
                    send: Ring::map(sender, libc::XDP_PGOFF_TX_RING as u64, &at.tx, tx_size)?,
                    completed: Ring::map(&owner, completions, &at.cr, tx_size)?,
                });
                // Newer kernels can send more than 32 frames in one call.
                let _ = sender.set(SOL_XDP, MAX_TX_BUDGET, tx_size as c_int);
            }
            Ok(())
        };
        make_rings().during("make the AF_XDP rings")?;
        match device.sockets.first() {
            None => {
                device.most_pieces = match device.bind_beside_another(&owner, interface.mtu)? {
                    Some(most_pieces) => most_pieces,
                    None => device.bind_first(&owner, interface.mtu)?,
                }
            }
            Some(registrar) => device.bind_shared(&owner, queue, registrar)?,
        }
        if let Some(second) = &second {
            device.bind_shared(second, queue, &owner)?;
        }
        if receives && plan.busy_poll {
            prefer_busy_polling(&owner).during("turn on busy polling")?;
        }
        device.sockets.push(owner);
        device.sockets.extend(second);
        Ok(())
    }
}

fn prefer_busy_polling(socket: &Socket) -> io::Result<()> {
    const MICROSECONDS: c_int = 20;
    const FRAMES: c_int = 64;
    socket.set(SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
    socket.set(SOL_SOCKET, libc::SO_BUSY_POLL, MICROSECONDS)?;
    socket.set(SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, FRAMES)
}

impl Device {
    fn bind(&self, socket: &Socket, queue: usize, flags: u16, sharer: u32) -> io::Result<()> {
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: flags,
            sxdp_ifindex: self.interface,
            sxdp_queue_id: queue as u32,
            sxdp_shared_umem_fd: sharer,
        };
        retry(libc::EBUSY, || socket.bind(&address))
    }

    fn bind_shared(&self, socket: &Socket, queue: usize, with: &Socket) -> Result<()> {
        let bound = self.bind(socket, queue, libc::XDP_SHARED_UMEM, with.raw() as u32);
        bound.during("bind an AF_XDP socket")
    }

    /// Lets later ports on the same pool use this one's registration of it.
    pub fn into_shared(self) -> Arc<Self> {
        let device = Arc::new(self);
        if device.mode != Mode::ZeroCopy {
            let mut devices = COPYING.lock().unwrap_or_else(PoisonError::into_inner);
            devices.retain(|other| other.strong_count() > 0);
            devices.push(Arc::downgrade(&device));
        }
        device
    }

    /// Binds by another port's registration, if one will do, and returns the most pieces of a
    /// frame. The pool is then locked once, and the kernel sends through the very mapping that it
    /// received through, which spares it TLB misses.
    fn bind_beside_another(&self, socket: &Socket, mtu: usize) -> Result<Option<usize>> {
        let devices = COPYING.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let will_do = |other: &Arc<Self>| {
            self.mode != Mode::ZeroCopy
                && other.umem.layout.base == self.umem.layout.base
                && other.interface != self.interface
                && (other.most_pieces > 1 || mtu + FRAME_OVERHEAD <= self.umem.frame_room())
        };
        for other in devices.iter().filter_map(Weak::upgrade).filter(will_do) {
            match other.sockets.first().map(|registrar| self.bind_shared(socket, 0, registrar)) {
                Some(Ok(())) => return Ok(Some(other.most_pieces)),
                Some(Err(error)) if error.errno() == Some(libc::EBUSY) => return Err(error),
                // Its interface may be gone.
                _ => {}
            }
        }
        Ok(None)
    }

    /// Registers the pool, settles the flags that all the other sockets inherit, and returns the
    /// most pieces of a frame.
    fn bind_first(&self, socket: &Socket, mtu: usize) -> Result<usize> {
        let register = || socket.set(SOL_XDP, libc::XDP_UMEM_REG, self.umem.registration());
        retry(libc::ENOBUFS, register).during("register the pool for AF_XDP")?;
        let needed = (mtu + FRAME_OVERHEAD).div_ceil(self.umem.frame_room());
        // A card drops longer chains without a word, and is known only to take its own MTU.
        let (kind, most) = match self.mode {
            Mode::ZeroCopy => (libc::XDP_ZEROCOPY, needed),
            _ => (libc::XDP_COPY, MOST_FRAGMENTS),
        };
        let flags = kind | libc::XDP_USE_NEED_WAKEUP;
        if most > 1 {
            match self.bind(socket, 0, flags | libc::XDP_USE_SG, 0) {
                Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) && needed == 1 => {}
                bound => return bound.during("bind a multi-buffer AF_XDP socket").map(|()| most),
            }
        }
        self.bind(socket, 0, flags, 0).during("bind an AF_XDP socket").map(|()| 1)
    }

    fn attach(&mut self, plan: &Plan, attachment: &Attachment, modes: &[Mode]) -> Result<()> {
        let unicast: Vec<_> =
            attachment.macs.iter().copied().filter(|m| !m.is_multicast()).collect();
        let only = plan.own_only.then_some(&unicast[..]);
        let program = Program::load(plan.rx_sockets, only, self.most_pieces > 1);
        let program = self.program.insert(program.during("load the XDP program")?);
        let mut link = Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        for &mode in modes {
            self.mode = mode;
            link = retry(libc::EBUSY, || program.attach(self.interface, mode != Mode::Generic));
            let errno = link.as_ref().err().map(io::Error::raw_os_error);
            if matches!(errno, None | Some(Some(libc::EBUSY | libc::EEXIST))) {
                break;
            }
        }
        self.link = Some(link.during("attach the XDP program")?);
        Ok(())
    }

    fn call_witnesses(&mut self, queues: usize) -> Result<()> {
        let witnesses: io::Result<_> = (0..queues).map(|_| self.witness()).collect();
        self.witnesses = witnesses.during("open an AF_XDP socket").map_err(explained)?;
        Ok(())
    }

    /// A socket that can be bound, and that has no buffer to write to.
    fn witness(&self) -> io::Result<Socket> {
        let socket = Socket::new(AddressFamily::XDP)?;
        let one_page = page_size() as u64;
        let region = libc::xdp_umem_reg { len: one_page, ..self.umem.registration() };
        socket.set(SOL_XDP, libc::XDP_UMEM_REG, region)?;
        for ring in [libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_COMPLETION_RING, libc::XDP_RX_RING] {
            socket.set(SOL_XDP, ring, 1)?;
        }
        Ok(socket)
    }

    /// Frees buffers that were on a ring: at once if only the kernel had them, and after the card
    /// has stopped if that had.
    ///
    /// # Safety
    /// The caller owns the buffers but for that ring, and the kernel will copy nothing into them.
    pub unsafe fn retire(&self, buffers: &[Buffer]) {
        if self.mode == Mode::ZeroCopy {
            self.quarantine.lock().unwrap_or_else(PoisonError::into_inner).extend(buffers);
        } else if !buffers.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { raw::put(&self.pool, buffers) };
        }
    }

    /// Closes the sockets, and tells whether the card has stopped using the pool. The kernel frees
    /// a queue for another socket only after that, or takes the whole interface away.
    fn stop_card(&mut self) -> bool {
        self.sockets.clear();
        self.witnesses.iter().enumerate().all(|(queue, witness)| {
            let errno = self.bind(witness, queue, libc::XDP_COPY, 0).map_err(|e| e.raw_os_error());
            matches!(errno, Ok(()) | Err(Some(libc::ENODEV)))
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let held = mem::take(self.quarantine.get_mut().unwrap_or_else(PoisonError::into_inner));
        // If the card cannot be seen to stop, its buffers are leaked rather than reused.
        if !held.is_empty() && self.stop_card() {
            // SAFETY: their queues gave the buffers up, and the card has let go.
            unsafe { raw::put(&self.pool, &held) };
        }
    }
}

#[cfg(test)]
mod tests;
