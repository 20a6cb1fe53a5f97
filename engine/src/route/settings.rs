//! A router's settings, and what it reports.

use std::fmt;

use ringport::MacAddr;

/// Makes an engine a router, through [`EngineBuilder::route`](crate::EngineBuilder::route).
#[derive(Clone, Debug)]
#[must_use]
pub struct Routing {
    pub(crate) host_rate: u64,
    pub(crate) exception_rate: u64,
    pub(crate) allowed: Vec<Bypass>,
}

impl Default for Routing {
    fn default() -> Self {
        let (host_rate, exception_rate) = (Self::DEFAULT_HOST_RATE, Self::DEFAULT_EXCEPTION_RATE);
        Self { host_rate, exception_rate, allowed: Vec::new() }
    }
}

impl Routing {
    /// The default of [`host_rate`](Self::host_rate).
    pub const DEFAULT_HOST_RATE: u64 = 200_000;
    /// The default of [`exception_rate`](Self::exception_rate).
    pub const DEFAULT_EXCEPTION_RATE: u64 = 10_000;

    /// The most packets a second that each port passes the kernel for the host itself, and as many
    /// again for paths that only the kernel has.
    pub fn host_rate(mut self, packets: u64) -> Self {
        self.host_rate = packets;
        self
    }

    /// The most packets a second that each port passes the kernel for each kind of exception.
    pub fn exception_rate(mut self, packets: u64) -> Self {
        self.exception_rate = packets;
        self
    }

    /// Routes even though that bypasses `what`.
    pub fn bypass(mut self, what: Bypass) -> Self {
        self.allowed.push(what);
        self
    }
}

/// A part of the kernel that routed packets would not pass through. While one is in use and not
/// [allowed](Routing::bypass), an engine refuses to start, and one that runs leaves its ports to the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bypass {
    /// Rules or a drop policy on the way of forwarded packets, NAT included.
    Netfilter,
    /// Any `ip rule` but the usual three.
    PolicyRouting,
    /// A VRF device.
    Vrf,
    /// The switch that turns forwarding off.
    Forwarding,
    /// An IPsec policy.
    Ipsec,
}

impl Bypass {
    /// Every kind.
    pub const ALL: &[Self] =
        &[Self::Netfilter, Self::PolicyRouting, Self::Vrf, Self::Forwarding, Self::Ipsec];

    /// Such as `policy-routing`.
    pub fn name(self) -> &'static str {
        ["netfilter", "policy-routing", "vrf", "forwarding", "ipsec"][self as usize]
    }
}

/// A router's tables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RouteStatus {
    /// The IPv4 prefixes in the kernel's main and local tables.
    pub ipv4_routes: usize,
    /// The same for IPv6.
    pub ipv6_routes: usize,
    /// The neighbours on its ports whose addresses are known.
    pub neighbours: usize,
    /// Times that it read all the tables again: after an overrun, or a change that the kernel does not
    /// spell out.
    pub resyncs: u64,
    /// Why it leaves its ports to the kernel, if it does.
    pub standing_aside: Option<String>,
}

/// One way that a router treats the packets to an address, from [`Engine::look_up`](crate::Engine::look_up).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NextHop {
    /// They leave by a port.
    #[non_exhaustive]
    Port {
        /// Its number.
        port: usize,
        /// The neighbour's address. Without it they go to the kernel, which then finds it.
        mac: Option<MacAddr>,
    },
    /// They go to the kernel, for one of [`KERNEL_CAUSES`](crate::KERNEL_CAUSES).
    Kernel(&'static str),
    /// They are dropped, for one of [`DROP_REASONS`](crate::DROP_REASONS).
    Drop(&'static str),
}

impl fmt::Display for Bypass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
