//! What a veth on a recent kernel shows only with help.

use super::*;
use crate::backend::af_xdp::settings::Memory;
use crate::backend::af_xdp::testing::bound_to_a_veth;
use crate::linux::Netlink;
use ringport_testing::netns;

/// A veth has no zero-copy mode, but the kernel lets go of its queues in the same way.
#[test]
fn a_cards_buffers_are_freed_only_once_its_queues_are_free() {
    for is_held_elsewhere in [false, true] {
        netns::isolated(|| {
            let pool = Pool::builder(8).build().unwrap();
            let (Bound { rx, tx, mut device }, _to) = bound_to_a_veth(&pool, Memory::Pool, 16);
            device.mode = Mode::ZeroCopy;
            device.open_probes().unwrap();
            let _copy = is_held_elsewhere.then(|| tx[1].socket.clone());
            // SAFETY: the buffer is ours, and on no ring.
            unsafe { device.free_when_stopped(&[raw::into_buffer(pool.alloc().unwrap())]) };
            drop((rx, tx));
            assert_eq!(pool.stats().in_use, 1);
            drop(device);
            assert_eq!(pool.stats().in_use, usize::from(is_held_elsewhere));
        });
    }
}

#[test]
fn an_interfaces_driver_and_losses_are_read() {
    netns::isolated(|| {
        netns::veth("left", "right", 2, 1500);
        let (netlink, right) = (Netlink::route().unwrap(), crate::linux::Interface::find("right"));
        let right = right.unwrap();
        assert_eq!(
            (&*netlink.socket().driver(&right), netlink.socket().most_channels(&right)),
            ("veth", 2)
        );
        // The stack drops a frame of a type that nothing takes.
        let mut unknown = netns::wire::frame([0xff; 6], &[], 1, 60);
        unknown[12..14].copy_from_slice(&[0x88, 0xb5]);
        (0..3).for_each(|_| netns::wire::Wire::new("left").send(&unknown));
        netns::wait_for("the drops", || netlink.rx_losses(right.index).unwrap().dropped == 3);
        assert_eq!(netlink.rx_losses(right.index).unwrap().missed, 0);
    });
}
