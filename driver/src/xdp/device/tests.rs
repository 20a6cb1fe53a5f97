//! What a veth on a recent kernel shows only with help.

#[path = "../../../tests/netns/mod.rs"]
mod netns;

use std::os::fd::AsFd;

use super::*;
use crate::Burst;
use crate::backend::TxPath;
use crate::config::Config;
use crate::xdp::Xdp;
use crate::xdp::tx::Sender;

fn bound_to_a_veth(pool: &Pool) -> (Bound, Attachment) {
    netns::veth("left", "right", 2, 1500);
    let config = Config { target: "right".into(), ..Config::default() };
    let to = Attachment::new(&config).unwrap();
    let plan = Xdp { mode: None, busy_poll: false }.plan(&config, &to.interface).unwrap();
    (Bound::new(&plan, &to, &[Mode::Native], pool).unwrap(), to)
}

/// A veth has no zero-copy mode, but the kernel lets go of its queues in the same way.
#[test]
fn a_cards_buffers_come_home_only_once_its_queues_are_free() {
    for is_held_elsewhere in [false, true] {
        netns::isolated(|| {
            let pool = Pool::builder(8).build().unwrap();
            let (Bound { rx, tx, mut device }, _to) = bound_to_a_veth(&pool);
            device.mode = Mode::ZeroCopy;
            device.call_witnesses(2).unwrap();
            let last = device.sockets.last().unwrap().as_fd();
            let _copy = is_held_elsewhere.then(|| last.try_clone_to_owned().unwrap());
            // SAFETY: the buffer is ours, and on no ring.
            unsafe { device.retire(&[raw::into_buffer(pool.alloc().unwrap())]) };
            drop((rx, tx));
            assert_eq!(pool.stats().in_use, 1);
            drop(device);
            assert_eq!(pool.stats().in_use, usize::from(is_held_elsewhere));
        });
    }
}

#[test]
fn one_send_empties_the_ring_where_the_kernel_takes_32_frames_a_call() {
    netns::isolated(|| {
        let pool = Pool::builder(1024).build().unwrap();
        let (Bound { mut tx, rx: _rx, device }, to) = bound_to_a_veth(&pool);
        // A kernel that lacks the option has that limit anyway.
        let _ = device.sockets[tx[0].socket].set(SOL_XDP, MAX_TX_BUDGET, 32);
        let mut sender = Sender::new(&Arc::new(device), &Arc::new(to), tx.remove(0));
        let (frame, mut total) = (netns::wire::frame(netns::wire::SOMEONE, &[], 1, 60), 0);
        for count in [1, 32, 33, 1024] {
            let mut burst = Burst::with_capacity(count);
            (0..count).for_each(|_| burst.push(pool.alloc_from(&frame).unwrap()).unwrap());
            assert_eq!((sender.send(&mut burst).unwrap(), sender.pending()), (count, 0));
            total += count;
            let arrived = format!(r#""rx":{{"bytes":{},"packets":{total},"#, 60 * total);
            assert!(netns::run("ip -json -stats link show left").contains(&arrived));
        }
    });
}
