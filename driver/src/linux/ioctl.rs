//! Interfaces through socket ioctls. Those for the name, MTU and address never wait for the kernel's
//! routing lock, and all go by the socket's namespace, which sysfs may not.

use std::ffi::CStr;
use std::{io, mem};

use super::Interface;
use super::sys::{During, Socket, checked};
use crate::{MacAddr, Result};

pub(super) fn request_for(name: &str) -> libc::ifreq {
    // SAFETY: zeros are a valid request.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    let name = name.bytes().take(libc::IFNAMSIZ - 1);
    request.ifr_name.iter_mut().zip(name).for_each(|(slot, byte)| *slot = byte as _);
    request
}

impl super::Netlink {
    pub(crate) fn for_ioctls() -> Result<Self> {
        Socket::for_ioctls().map(Self)
    }
}

impl Socket {
    /// One that serves only for ioctls. Any socket will do, and a sandbox may forbid netlink.
    pub fn for_ioctls() -> Result<Self> {
        Self::new(libc::AF_UNIX, 0).during("open a socket")
    }

    /// # Safety
    /// If the command follows a pointer in the request, that leads to room for its answer.
    pub(super) unsafe fn ioctl(
        &self,
        command: libc::c_ulong,
        request: &mut libc::ifreq,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise.
        checked(unsafe { libc::ioctl(self.raw(), command as _, request) }).map(drop)
    }

    pub fn index_of(&self, name: &str) -> Option<u32> {
        let mut request = request_for(name);
        // SAFETY: the command follows no pointer, and fills the field that is read.
        unsafe {
            self.ioctl(libc::SIOCGIFINDEX, &mut request).ok()?;
            (name.len() < libc::IFNAMSIZ).then_some(request.ifr_ifru.ifru_ifindex as u32)
        }
    }

    /// An interface with only its index, name, MTU and address filled in.
    pub fn basics(&self, index: u32) -> Option<Interface> {
        let (mut interface, mut request) = (Interface::default(), request_for(""));
        request.ifr_ifru.ifru_ifindex = index as _;
        // SAFETY: no command follows a pointer, and each fills the field that is read after it.
        unsafe {
            self.ioctl(libc::SIOCGIFNAME, &mut request).ok()?;
            self.ioctl(libc::SIOCGIFMTU, &mut request).ok()?;
            interface.mtu = request.ifr_ifru.ifru_mtu as usize;
            self.ioctl(libc::SIOCGIFHWADDR, &mut request).ok()?;
            let address = request.ifr_ifru.ifru_hwaddr.sa_data;
            interface.mac = MacAddr(std::array::from_fn(|at| address[at] as u8));
        }
        let name = request.ifr_name.map(|letter| letter as u8);
        interface.name = CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.into();
        interface.index = index;
        Some(interface)
    }
}

/// Does what `ip link set NAME up` or `down` does.
pub fn set_interface_up(name: &str, is_up: bool) -> Result<()> {
    let (socket, mut request) = (Socket::for_ioctls()?, request_for(name));
    // SAFETY: neither command follows a pointer, and the first fills the field that is read.
    let set = unsafe {
        socket.ioctl(libc::SIOCGIFFLAGS, &mut request).and_then(|()| {
            let (others, up) = (request.ifr_ifru.ifru_flags, libc::IFF_UP as libc::c_short);
            request.ifr_ifru.ifru_flags = if is_up { others | up } else { others & !up };
            socket.ioctl(libc::SIOCSIFFLAGS, &mut request)
        })
    };
    set.during("set the interface up or down")
}
