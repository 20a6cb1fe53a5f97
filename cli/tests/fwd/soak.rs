//! Forwarding through random faults. `make soak` runs this at full size.
//!
//! Only one port is fed, by a source that waits for buffers, so a queue that stalls for good stops
//! the whole run short of its count.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::run::{Forwarder, have_verbs, ports};

/// Each is a card with its frame sizes, the ports' keys, and the forwarder's flags.
const SET_UPS: [(&str, &str, &str); 5] = [
    ("--nic cx5 --size 64-300", "mode=direct", ""),
    ("--nic cx4 --size imix", "mode=direct,rx-ring=256,tx-ring=128", "--burst 32"),
    ("--nic cx5 --size 64-300", "mode=verbs", ""),
    ("--nic cx6 --size 64-200", "queues=3,inline=128,vector=off", "--idle sleep"),
    ("--nic cx5 --size 64-700", "mode=direct,chains=scatter", "--buffer-size 512"),
];
const PACKETS_A_FAULT: u64 = 10_000;
const MOST_GROWTH_KIB: u64 = 1024;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// The resident memory, apart from the pool and files, of the launcher's child.
fn anonymous_kib(launcher: u32) -> Option<u64> {
    let parent = format!("PPid:\t{launcher}\n");
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let mut states =
        processes.filter_map(|entry| fs::read_to_string(entry.path().join("status")).ok());
    let status = states.find(|status| status.contains(&parent))?;
    status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()
}

/// Samples the memory from the start to the run's end.
fn watch_memory(forwarder: &mut Forwarder) -> Vec<u64> {
    forwarder.process.await_message("forwarding on", 1);
    let (start, mut samples) = (Instant::now(), Vec::new());
    while forwarder.process.child.try_wait().unwrap().is_none() {
        samples.extend(anonymous_kib(forwarder.process.child.id()));
        thread::sleep(
            (start.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_secs(1)),
        );
    }
    samples
}

#[test]
fn random_faults_stall_nothing_and_lose_nothing_unnamed() {
    if !have_verbs() {
        return;
    }
    let total = setting("RINGPORT_SOAK_PACKETS", 1_000_000);
    let count = total.div_ceil(SET_UPS.len() as u64);
    let (mut checked, mut struck) = (0, 0);
    for ((card, keys, flags), seed) in SET_UPS.into_iter().zip(setting("RINGPORT_SOAK_SEED", 1)..) {
        let from = (seed % 2) as usize;
        let to = 1 - from;
        let model = format!(
            "{card} --wire source --feed {from} --seed {seed} --fault random,every={} \
             --fault remove,every={},for=20ms",
            PACKETS_A_FAULT / 2,
            (count / 10).max(150_000),
        );
        // Faults take their toll, and the total is of packets that arrive.
        let wanted = count + count / 4;
        let (ports, bound) = (ports(keys), 100 + count / 20_000);
        let arguments = format!("{ports} {flags} --count {wanted} --duration {bound} --interval 0");
        // By default glibc moves this bound at the first reopening, and more of the heap turns resident.
        let steady_heap = [("MALLOC_MMAP_THRESHOLD_", "131072")];
        let mut forwarder = Forwarder::start_with(Some(&model), &arguments, &steady_heap);
        let memory = watch_memory(&mut forwarder);
        let run = forwarder.wait();
        // A device may be out just when the count is reached.
        let status =
            i32::from(run.summary["error"].as_str().is_some_and(|e| e.contains("ended with")));
        let run = run.balanced(status);
        let (arrived, left) = (run.model().ports[from], run.model().ports[to]);
        let context = format!("{model} -- {arguments}\n{}\n{arrived:?}\n{left:?}", run.summary);
        assert_eq!(run.number(&format!("{from}/rx_packets")), wanted, "it stalled: {context}");

        assert_eq!(
            arrived.offered,
            arrived.delivered + arrived.dropped.total() + arrived.kernel,
            "{context}"
        );
        let unread = run.drops(from, "rx_closed");
        assert_eq!(arrived.delivered, wanted + unread, "{context}");
        assert_eq!(
            run.drops(from, "rx_error") + run.drops(from, "rx_too_long"),
            arrived.dropped.receive_error + arrived.dropped.too_long,
            "{context}"
        );
        // What was confirmed did leave or met a link that was down; what was not may have left too.
        let (confirmed, gone) =
            (run.number(&format!("{to}/tx_packets")), left.sent + left.send_dropped.link_down);
        assert!((confirmed..=confirmed + run.drops(to, "tx_")).contains(&gone), "{context}");

        let (early, late) = memory.split_at(memory.len() / 2);
        let growth = late
            .iter()
            .max()
            .unwrap_or(&0)
            .saturating_sub(*early.iter().max().unwrap_or(&u64::MAX));
        assert!(growth < MOST_GROWTH_KIB, "memory grew: {memory:?}");
        let faults: u64 = run.model().faults.values().sum();
        println!(
            "{card} {keys}: {} packets checked, {faults} faults {:?}, memory grew {growth} KiB",
            left.checked,
            run.model().faults
        );
        checked += left.checked;
        struck += faults;
    }
    println!("in all: {checked} packets checked through {struck} faults");
    assert!(checked >= total && struck >= total / PACKETS_A_FAULT);
}
