//! The netdevs `sim0` and `sim1`, as far as socket ioctls and libc show them.

use crate::dma::Region;
use crate::runtime;
use libc::{c_char, c_int, c_uint, c_ulong, c_void, ifaddrs};
use ringport_sim_protocol::config::Address;
use ringport_sim_protocol::machine::{self, PORTS};
use std::ffi::CStr;
use std::net::IpAddr;

const NAMES: [&CStr; PORTS] = [c"sim0", c"sim1"];
/// Where the value lies in a `struct ifreq`.
const VALUE: usize = libc::IFNAMSIZ;

fn port_named(name: &CStr) -> Option<usize> {
    NAMES.iter().position(|known| *known == name).filter(|_| runtime::root().is_some())
}

/// The MTU, and whether the link is up.
fn state(port: usize) -> (usize, bool) {
    let live = runtime::with_card(|card| (card.ports[port].mtu, card.ports[port].is_up()));
    live.unwrap_or_else(|| (runtime::config().map_or(0, |config| config.mtu), true))
}

fn flags(port: usize) -> c_int {
    libc::IFF_UP
        | libc::IFF_BROADCAST
        | libc::IFF_MULTICAST
        | if state(port).1 { libc::IFF_RUNNING } else { 0 }
}

/// Serves an ioctl on one of the model's netdevs.
///
/// # Safety
/// `argument` is what `request` needs.
pub unsafe fn serve(request: c_ulong, argument: *mut c_void) -> Option<Result<(), c_int>> {
    if !(libc::SIOCGIFFLAGS..=libc::SIOCETHTOOL).contains(&request) {
        return None;
    }
    let ifreq = Region::pin(argument as u64, size_of::<libc::ifreq>())?;
    let port = port_named(CStr::from_bytes_until_nul(&ifreq.array::<VALUE>(0)).ok()?)?;
    if runtime::with_card(|card| card.ports[port].removed_until.is_some()) == Some(true) {
        return Some(Err(libc::ENODEV));
    }
    match request {
        libc::SIOCGIFFLAGS => ifreq.write(VALUE, &(flags(port) as u16).to_ne_bytes()),
        libc::SIOCGIFINDEX => ifreq.write(VALUE, &machine::interface_index(port).to_ne_bytes()),
        libc::SIOCGIFMTU => ifreq.write(VALUE, &(state(port).0 as u32).to_ne_bytes()),
        libc::SIOCGIFHWADDR => ifreq
            .write(VALUE, &[&libc::ARPHRD_ETHER.to_ne_bytes()[..], &machine::mac(port)].concat()),
        libc::SIOCSIFFLAGS => {
            let up = c_int::from(u16::from_ne_bytes(ifreq.array(VALUE))) & libc::IFF_UP != 0;
            runtime::start_card(|card| card.set_link(port, (!up).then_some(u64::MAX)));
        }
        libc::SIOCSIFMTU => match u32::from_ne_bytes(ifreq.array(VALUE)) as usize {
            mtu if machine::MTU_RANGE.contains(&(mtu as u64)) => {
                runtime::start_card(|card| card.ports[port].set_mtu(mtu));
            }
            _ => return Some(Err(libc::EINVAL)),
        },
        libc::SIOCETHTOOL => return Some(ethtool(u64::from_ne_bytes(ifreq.array(VALUE)))),
        _ => return Some(Err(libc::EOPNOTSUPP)),
    }
    Some(Ok(()))
}

/// Answers only the old request for the link's settings, which programs fall back on.
fn ethtool(address: u64) -> Result<(), c_int> {
    const GET_SETTINGS: u32 = 1;
    if Region::pin(address, 4).ok_or(libc::EFAULT)?.array(0) != GET_SETTINGS.to_ne_bytes() {
        return Err(libc::EOPNOTSUPP);
    }
    let settings = Region::pin(address, 44).ok_or(libc::EFAULT)?;
    settings.write(4, &[0; 40]);
    settings.write(12, &(machine::SPEED as u16).to_ne_bytes());
    settings.write(28, &((machine::SPEED >> 16) as u16).to_ne_bytes());
    // Full duplex.
    settings.write(14, &[1]);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn if_nametoindex(name: *const c_char) -> c_uint {
    let real = next!(if_nametoindex: fn(*const c_char) -> c_uint);
    // SAFETY: the caller passes a C string.
    unsafe { port_named(CStr::from_ptr(name)).map_or_else(|| real(name), machine::interface_index) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn if_indextoname(index: c_uint, name: *mut c_char) -> *mut c_char {
    let real = next!(if_indextoname: fn(c_uint, *mut c_char) -> *mut c_char);
    let port = (0..PORTS).find(|port| machine::interface_index(*port) == index);
    // SAFETY: the caller passes room for any interface's name.
    unsafe {
        port.map_or_else(|| real(index, name), |port| libc::strcpy(name, NAMES[port].as_ptr()))
    }
}

/// One entry of the list with its address and mask.
#[repr(C)]
struct Entry {
    node: ifaddrs,
    addresses: [libc::sockaddr_in6; 2],
}

fn write_address(place: &mut libc::sockaddr_in6, ip: IpAddr) -> *mut libc::sockaddr {
    match ip {
        IpAddr::V4(ip) => {
            // An IPv4 socket address has its 4 bytes where this one has its flow label.
            (place.sin6_family, place.sin6_flowinfo) =
                (libc::AF_INET as _, u32::from_ne_bytes(ip.octets()));
        }
        IpAddr::V6(ip) => {
            (place.sin6_family, place.sin6_addr.s6_addr) = (libc::AF_INET6 as _, ip.octets())
        }
    }
    std::ptr::from_mut(place).cast()
}

fn prepend(address: &Address, next: *mut ifaddrs) -> *mut ifaddrs {
    let bits = u128::MAX.checked_shl(128 - u32::from(address.prefix)).unwrap_or(0);
    let mask: IpAddr = if address.ip.is_ipv4() {
        ((bits >> 96) as u32).to_be_bytes().into()
    } else {
        bits.to_be_bytes().into()
    };
    // SAFETY: all zeros is a valid entry.
    let entry: &mut Entry = Box::leak(Box::new(unsafe { std::mem::zeroed() }));
    entry.node.ifa_next = next;
    entry.node.ifa_name = NAMES[address.port].as_ptr().cast_mut();
    entry.node.ifa_flags = flags(address.port) as c_uint;
    entry.node.ifa_addr = write_address(&mut entry.addresses[0], address.ip);
    entry.node.ifa_netmask = write_address(&mut entry.addresses[1], mask);
    std::ptr::from_mut(entry).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut ifaddrs) -> c_int {
    let real = next!(getifaddrs: fn(*mut *mut ifaddrs) -> c_int);
    // SAFETY: the caller passes a place for the list, which holds one after a success.
    unsafe {
        let result = real(list);
        for address in
            runtime::config().iter().flat_map(|config| &config.addresses).filter(|_| result == 0)
        {
            *list = prepend(address, *list);
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn freeifaddrs(mut list: *mut ifaddrs) {
    let real = next!(freeifaddrs: fn(*mut ifaddrs) -> ());
    // SAFETY: the list is from `getifaddrs`, which put one boxed entry in front for each address.
    unsafe {
        for _ in runtime::config().iter().flat_map(|config| &config.addresses) {
            if !list.is_null() {
                list = Box::from_raw(list.cast::<Entry>()).node.ifa_next;
            }
        }
        real(list);
    }
}
