//! Overload on the model's stepped clock, where what the forwarder can carry is exact.

use ringport::{HugePages, Pool, Port};
use ringport_sim::{Flow, Sim};
use ringport_testing::verbs;

use super::edit::Edit;
use super::exit::Sender;
use super::stream::{Peer, Stream};
use super::streams::{Streams, Wiring};
use super::tally::Tally;

const BURST: usize = 16;
/// Packets that the forwarder has time for in a step.
const CAPACITY: usize = 128;
/// More than the half that taking turns with best effort would give the class.
const URGENT: usize = CAPACITY * 3 / 4;
const STEPS: usize = 100;

#[test]
fn the_urgent_class_loses_nothing_when_best_effort_is_twice_what_can_be_carried() {
    if !verbs::have_verbs() {
        return;
    }
    Sim::new().run(|model| {
        let pool = Pool::builder(8192).huge_pages(HugePages::Off).build().unwrap();
        let open = |name| {
            let spec = format!("rdma:{name},receive=all,class=voice:dscp=46,rx-ring=256");
            Port::builder(spec).open(&pool).unwrap()
        };
        let ((_from, from), (_to, to)) = (open("mlx5_0"), open("mlx5_1"));
        let stream = |rx: ringport::RxQueue| {
            let peer = Peer { port: 1, class: rx.class(), queue: None };
            Stream::new(rx, BURST, Tally::new(0, 2), Some(peer))
        };
        let sender = |tx| Sender { tx, port: 1, edit: Edit::NONE, ring: 1024 };
        let mut streams = Streams::new(Wiring {
            streams: from.rx.into_iter().map(stream).collect(),
            senders: to.tx.into_iter().map(sender).collect(),
        });
        let (voice, bulk) = (Flow::new().dscp(46), Flow::new());
        for step in 0..STEPS {
            for (flow, count) in [(bulk, 2 * CAPACITY), (voice, URGENT)] {
                let numbers = step * count..(step + 1) * count;
                numbers.for_each(|number| model.inject(0, &flow.frame(number as u64, 64)));
            }
            model.step();
            let mut carried = 0;
            while carried < CAPACITY {
                assert!(streams.run(1).is_ok());
                let packets = streams.take_work().packets as usize;
                assert!(packets > 0, "best effort ran dry");
                carried += packets;
            }
        }
        model.step();
        let sent = model.take_sent(1);
        let urgent: Vec<u64> = sent.iter().filter_map(|frame| voice.check(frame).ok()).collect();
        assert!(urgent.iter().copied().eq(0..(STEPS * URGENT) as u64), "{} arrived", urgent.len());
        assert_eq!(sent.len() - urgent.len(), STEPS * (CAPACITY - URGENT));
        assert!(model.counters(0).dropped.out_of_buffer as usize > STEPS * CAPACITY);
        model.while_running(|| drop(streams));
    });
}
