//! Completion channels and asynchronous events.

use crate::client::is_readable;
use crate::rig::*;
use ringport_sim::{Flow, Model, Sim};
use std::fs;
use std::time::Duration;

fn sleeper(rig: &Rig) -> (Receiver, usize) {
    let channel =
        rig.own("ibv_destroy_comp_channel", object!(ibv_create_comp_channel(rig.context))).unwrap();
    let receiver = rig.receiver_with(rig.cq(64, false, channel), 1, false, 0);
    rig.rule(receiver.qp, 0, false, &[]).unwrap();
    receiver.fill(rig, 32);
    (receiver, channel)
}

/// Delivers frames, and takes the event if there is one.
fn wakes(model: &Model, channel: usize, frames: usize) -> bool {
    (0..frames).for_each(|_| model.inject(0, &Flow::new().frame(0, 60)));
    model.step();
    is_readable(word!(channel_fd(channel))) && int!(take_cq_event(channel)) == 0
}

#[test]
fn one_request_gives_one_event() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let (receiver, channel) = sleeper(&rig);
        for _ in 0..6 {
            assert_eq!(int!(arm(receiver.cq)), 0);
            assert_eq!([0, 1, 1].map(|frames| wakes(model, channel, frames)), [false, true, false]);
            int!(arm(receiver.cq));
            assert!(wakes(model, channel, 0), "unread entries answer a request at once");
            assert_eq!(receiver.frames().len(), 2);
        }
        // An event that is never read must not block the queue's destruction.
        int!(arm(receiver.cq));
        model.inject(0, &Flow::new().frame(0, 60));
        model.step();
        assert_eq!(model.counters(0).completion_events, 13);
    });
}

#[test]
fn moderation_waits_for_a_count_or_a_time() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let (receiver, channel) = sleeper(&rig);
        assert_eq!((int!(moderate(receiver.cq, 4, 100)), int!(arm(receiver.cq))), (0, 0));
        assert_eq!([3, 1].map(|frames| wakes(model, channel, frames)), [false, true]);
        receiver.frames();
        int!(arm(receiver.cq));
        assert!(!wakes(model, channel, 1));
        model.advance(Duration::from_micros(98));
        assert_eq!([0, 0].map(|frames| wakes(model, channel, frames)), [false, true]);
    });
}

#[test]
fn a_link_flap_gives_events_and_loses_frames() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let (sender, receiver) = (rig.sender(), rig.catch_all(4));
        let state = || fs::read_to_string("/sys/class/net/sim0/operstate").unwrap();
        model.fault("link-down,port=0,after=1,for=1ms");
        (0..2).for_each(|_| model.inject(0, &Flow::new().frame(0, 60)));
        model.step();
        sender.post(rig.buffer(60), SIGNALED);
        model.step();
        assert_eq!((int!(take_async_event(rig.context)), state()), (10, "down\n".to_owned()));
        assert_eq!((receiver.frames().len(), statuses(sender.cq)), (1, vec![0]));
        model.advance(Duration::from_millis(1));
        assert_eq!((int!(take_async_event(rig.context)), state()), (9, "up\n".to_owned()));
        assert_eq!(
            (model.counters(0).dropped.link_down, model.counters(0).send_dropped.link_down),
            (1, 1)
        );
    });
}

#[test]
fn removal_is_silent_on_the_data_path_and_the_device_can_return() {
    for (notice, events) in
        [("once", &[8, -libc::EIO][..]), ("twice", &[8, 8, -libc::EIO]), ("eio", &[-libc::EIO])]
    {
        Sim::new().env("RDMAV_ALLOW_DISASSOC_DESTROY", "1").run(|model| {
            let rig = Rig::open(0);
            let (sender, receiver) = (rig.sender(), rig.catch_all(4));
            model.fault(&format!("remove={notice},port=0,for=1s"));
            sender.post(rig.buffer(60), SIGNALED);
            model.inject(0, &Flow::new().frame(0, 60));
            model.step();
            assert!(poll(sender.cq).is_empty() && poll(receiver.cq).is_empty());
            assert!(events.iter().all(|event| is_readable(word!(async_fd(rig.context)))
                && int!(take_async_event(rig.context)) == *event));
            assert_eq!(
                (int!(modify_wq(receiver.wq, 0)), object!(open_device(0))),
                (libc::EIO, Err(libc::ENODEV))
            );
            assert!(
                !fs::exists("/sys/class/net/sim0").unwrap()
                    && fs::exists("/sys/class/net/sim1").unwrap()
            );

            model.advance(Duration::from_secs(1));
            let again = Rig::open(0);
            let receiver = again.catch_all(1);
            model.inject(0, &Flow::new().frame(0, 60));
            model.step();
            assert_eq!(
                (receiver.frames().len(), int!(modify_qp(sender.qp, 0, false))),
                (1, libc::EIO)
            );
        });
    }
}
