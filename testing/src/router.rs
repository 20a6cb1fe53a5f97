//! Two hosts, with a Linux router between them.
//!
//! ```text
//! 198.18.0.2  end --- f0  198.18.0.1   198.18.1.1  f1 --- end  198.18.1.2
//! 2001:2::2               2001:2::1  2001:2:0:1::1          2001:2:0:1::2
//! ```

use std::fs;

use crate::lab::Lab;
use crate::netns::{Namespace, run, veth, wait_for, wait_until_up};

pub const FAR: [&str; 2] = ["198.18.1.2", "2001:2:0:1::2"];

/// Writes a setting under `/proc/sys/net`.
pub fn set(namespace: &Namespace, setting: &str, value: &str) {
    namespace.enter(|| fs::write(format!("/proc/sys/net/{setting}"), value).unwrap());
}

/// Has new interfaces speak IPv6 at once, and with `forwards` has the namespace route.
pub fn prepare(namespace: &Namespace, forwards: bool) {
    set(namespace, "ipv6/conf/default/disable_ipv6", "0");
    set(namespace, "ipv6/conf/default/accept_dad", "0");
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"].iter().filter(|_| forwards) {
        set(namespace, setting, "1");
    }
    namespace.run("ip link set lo up");
}

/// Gives an interface the address `host` in network number `network` of both families.
pub fn address(namespace: &Namespace, interface: &str, network: usize, host: usize) {
    namespace.enter(|| {
        run(&format!("ip link set {interface} up"));
        run(&format!("ip address add 198.18.{network}.{host}/24 dev {interface}"));
        run(&format!("ip address add 2001:2:0:{network}::{host}/64 dev {interface} nodad"));
    });
}

/// Joins a router and a host by a veth that leaves no work to a card, as network number `network`.
pub fn join(router: &Namespace, inner: &str, host: &Namespace, outer: &str, network: usize) {
    router.enter(|| {
        veth(inner, outer, 1, 1500);
        run(&format!("ethtool -K {outer} tx off txvlan off"));
        run(&format!("ip link set {outer} netns {}", host.path()));
    });
    address(router, inner, network, 1);
    address(host, outer, network, 2);
    host.enter(|| wait_until_up(outer));
    router.enter(|| wait_until_up(inner));
}

impl Lab {
    /// Hosts and a router that are not yet joined.
    pub fn unplugged_router() -> Option<Self> {
        let lab = Self::unplugged(1500)?;
        prepare(&lab.middle, true);
        lab.hosts.iter().for_each(|host| prepare(host, false));
        Some(lab)
    }

    /// `None` skips the test.
    pub fn routed() -> Option<Self> {
        let lab = Self::unplugged_router()?;
        for (side, host) in lab.hosts.iter().enumerate() {
            join(&lab.middle, &format!("f{side}"), host, "end", side);
        }
        lab.add_default_routes();
        Some(lab)
    }

    /// The same on the model's `--wire tap:left,right --kernel`, which runs in the middle.
    pub fn route_between_taps(&self) {
        for (side, name) in ["left", "right"].into_iter().enumerate() {
            wait_for("the TAP device", || self.middle.run("ip link show").contains(name));
            self.middle
                .run(&format!("ip link set {name} name end netns {}", self.hosts[side].path()));
            address(&self.middle, &format!("sim{side}"), side, 1);
            address(&self.hosts[side], "end", side, 2);
        }
        self.add_default_routes();
    }

    fn add_default_routes(&self) {
        for (side, host) in self.hosts.iter().enumerate() {
            host.run(&format!("ip route add 198.18.0.0/15 via 198.18.{side}.1"));
            host.run(&format!("ip route add 2001:2::/48 via 2001:2:0:{side}::1"));
        }
    }
}
