//! The kernel's interfaces to its network stack: sockets, netlink, ethtool and sysfs.

#[allow(unsafe_code)]
pub(crate) mod bpf;
#[allow(unsafe_code)]
mod ethtool;
#[allow(unsafe_code)]
mod host;
mod interface;
#[allow(unsafe_code)]
mod ioctl;
#[allow(unsafe_code, missing_debug_implementations)]
pub(crate) mod netlink;
#[allow(unsafe_code)]
pub(crate) mod numa;
pub(crate) mod poll;
#[allow(missing_debug_implementations)]
pub(crate) mod punt;
pub(crate) mod socket_filter;
#[allow(unsafe_code)]
pub(crate) mod sys;
#[allow(unsafe_code)]
pub(crate) mod tpacket;

pub(crate) use host::{
    attribute, entries, kernel_release, kernel_version, read_value, routable_addresses,
};
pub(crate) use interface::{Interface, LinkChange};
pub use ioctl::set_interface_up;
pub(crate) use netlink::Netlink;
