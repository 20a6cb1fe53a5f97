//! The pool as its users see it.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::mpsc;
use std::{fs, mem, thread};

use ringport_pool::{Burst, HugePages, Packet, Pool, PoolAudit, PoolErrorKind, ThreadCache};

fn pool(buffers: usize) -> Pool {
    Pool::builder(buffers).huge_pages(HugePages::Off).build().unwrap()
}

/// Takes every free buffer, and checks that they are `expected` different ones.
fn assert_free(pool: &Pool, expected: usize) {
    assert_eq!(pool.stats().free, expected);
    let packets: Vec<Packet> = std::iter::from_fn(|| pool.alloc()).collect();
    let places: HashSet<_> = packets.iter().map(|packet| packet.data().as_ptr()).collect();
    assert_eq!((packets.len(), places.len()), (expected, expected));
}

/// The line of /proc/self/maps for the pool region that holds `address`. Other tests may reuse
/// the address, but not the inode.
fn mapping(address: usize) -> Option<String> {
    let holds = |line: &&str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start..end).contains(&address) && line.contains("ringport-pool")
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().find(holds).map(Into::into)
}

#[test]
fn every_count_can_be_allocated_and_comes_home_with_or_without_a_cache() {
    for (buffers, cache_size) in [(1, 1), (7, 1), (7, 3), (64, 8), (100, 13), (300, 1024)] {
        let builder = Pool::builder(buffers).cache_size(cache_size).huge_pages(HugePages::Off);
        let pool = builder.build().unwrap();
        for cached in [false, true] {
            let _cache = cached.then(|| pool.thread_cache());
            let mut burst = Burst::with_capacity(buffers + 2);
            for count in 0..=buffers + 2 {
                assert_eq!(pool.alloc_burst(&mut burst, count), count.min(buffers));
                assert_eq!(pool.stats().in_use, burst.len());
                assert!(burst.iter().all(|packet| packet.is_empty() && packet.headroom() == 128));
                burst.clear();
            }
            assert_free(&pool, buffers);
        }
    }
}

#[test]
fn a_cache_avoids_the_lock_and_is_flushed_by_its_last_guard() {
    let (pool, other) = (pool(256), pool(256));
    drop(pool.alloc());
    assert_eq!(pool.stats().uncached_calls, 2);
    let (first, other_cache, second) =
        (pool.thread_cache(), other.thread_cache(), pool.thread_cache());
    drop(first);
    assert_free(&pool, 256);
    assert_eq!(pool.stats().uncached_calls, 2);
    assert!(pool.stats().cached > 0);
    drop(second);
    assert_eq!((pool.stats().cached, pool.stats().free), (0, 256));
    assert_free(&other, 256);
    assert_eq!(other.stats().uncached_calls, 0);
    drop(other_cache);
}

#[test]
fn packets_are_freed_on_other_threads() {
    let pool = pool(512);
    let (send, receive) = mpsc::sync_channel::<(u32, Packet)>(64);
    let (send_on, receive_on) = mpsc::sync_channel::<Packet>(64);
    thread::scope(|scope| {
        scope.spawn(|| receive_on.into_iter().for_each(drop));
        scope.spawn(|| {
            let (_cache, send_on) = (pool.thread_cache(), send_on);
            for (number, packet) in receive {
                assert_eq!(packet.data(), number.to_be_bytes());
                if number % 3 == 0 {
                    send_on.send(packet).unwrap();
                }
            }
        });
        let (_cache, send) = (pool.thread_cache(), send);
        for number in 0..50_000u32 {
            send.send((number, pool.alloc_from(&number.to_be_bytes()).unwrap())).unwrap();
        }
    });
    assert_free(&pool, 512);
}

#[test]
fn memory_stays_until_the_last_handle_and_the_last_packet_have_gone() {
    let pool = pool(16);
    let (mut first, second) = (pool.alloc_from(b"first").unwrap(), pool.alloc().unwrap());
    let address = first.data().as_ptr() as usize;
    let region = mapping(address);
    assert!(region.is_some());
    drop((pool, second));
    first.extend_from_slice(&[7; 5000]).unwrap();
    assert_eq!((&first.data()[..5], mapping(address)), (&b"first"[..], region.clone()));
    thread::spawn(|| drop(first)).join().unwrap();
    assert_ne!(mapping(address), region);
}

#[test]
fn packets_grow_and_shrink_on_two_threads_after_the_last_handle() {
    let builder = Pool::builder(16).cache_size(16).buffer_size(64).huge_pages(HugePages::Off);
    let pool = builder.build().unwrap();
    let packets = [(); 2].map(|()| pool.alloc_from(b"kept").unwrap());
    let address = packets[0].data().as_ptr() as usize;
    let region = mapping(address);
    drop(pool);
    let churn = |mut packet: Packet| {
        for round in 0..50_000 {
            packet.extend_from_slice(&[0; 400][..round % 400]).unwrap();
            packet.truncate(4);
        }
        packet
    };
    let threads = packets.map(|packet| thread::spawn(move || churn(packet)));
    let packets = threads.map(|thread| thread.join().unwrap());
    assert_eq!(mapping(address), region);
    assert!(packets.iter().all(|packet| packet.data() == b"kept"));
    drop(packets);
    assert_ne!(mapping(address), region);
}

#[test]
fn forgetting_only_leaks() {
    // As `mem::forget`, but where a leak checker can find it.
    static FORGOTTEN: AtomicPtr<ThreadCache> = AtomicPtr::new(std::ptr::null_mut());
    let pool = pool(64);
    let mut burst = Burst::with_capacity(4);
    pool.alloc_burst(&mut burst, 4);
    mem::forget(burst.drain());
    drop(burst);
    assert_free(&pool, 60);

    let clone = pool.clone();
    let abandon = move || {
        FORGOTTEN.store(Box::leak(clone.thread_cache().into()), SeqCst);
        clone.alloc_from(b"kept").unwrap()
    };
    let packet = thread::spawn(abandon).join().unwrap();
    assert_eq!((pool.stats().in_use, pool.stats().cached > 0), (5, true));
    drop(pool);
    assert_eq!(packet.data(), b"kept");
    assert!(!FORGOTTEN.load(SeqCst).is_null());
}

#[test]
fn a_cache_and_packets_may_go_in_either_order_as_their_thread_ends() {
    thread_local! {
        static KEPT: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
    }
    let pool = pool(64);
    for turn in 0..2 {
        let clone = pool.clone();
        let keep = move |kept: &mut Vec<Box<dyn Any>>| {
            kept.push(Box::new(clone.thread_cache()));
            kept.push(Box::new(clone.alloc_from(&[0; 5000]).unwrap()));
            kept.rotate_left(turn);
        };
        thread::spawn(|| KEPT.with_borrow_mut(keep)).join().unwrap();
        assert_free(&pool, 64);
    }
}

#[test]
fn edits_agree_with_a_plain_vector() {
    let mut random = fastrand::Rng::with_seed(1);
    let builder = Pool::builder(24).buffer_size(100).headroom(20).huge_pages(HugePages::Off);
    let pool = builder.build().unwrap();
    for _ in 0..300 {
        let (mut packet, mut model) = (pool.alloc().unwrap(), Vec::new());
        for _ in 0..40 {
            let longest = if random.bool() { 30 } else { 700 };
            let bytes: Vec<u8> = (0..random.usize(..longest)).map(|_| random.u8(..)).collect();
            let count = bytes.len();
            match random.u8(..6) {
                0 => {
                    let fits = count <= packet.headroom();
                    assert_eq!(
                        packet.prepend(count).map(|new| new.copy_from_slice(&bytes)).is_ok(),
                        fits
                    );
                    model.splice(..0, bytes.into_iter().filter(|_| fits));
                }
                1 => {
                    let fits = count <= packet.tailroom();
                    assert_eq!(
                        packet.append(count).map(|new| new.copy_from_slice(&bytes)).is_ok(),
                        fits
                    );
                    model.extend(bytes.into_iter().filter(|_| fits));
                }
                2 => {
                    let fits = count <= packet.tailroom() + 100 * pool.stats().free;
                    assert_eq!(packet.extend_from_slice(&bytes).is_ok(), fits);
                    model.extend(bytes.into_iter().filter(|_| fits));
                }
                3 => {
                    let fits = count <= packet.data().len();
                    assert_eq!(packet.trim_front(count).is_ok(), fits);
                    model.drain(..if fits { count } else { 0 });
                }
                4 => {
                    packet.truncate(count);
                    model.truncate(count);
                }
                _ => {
                    if let Some(tail) = pool.alloc_from(&bytes) {
                        packet.chain(tail).unwrap();
                        model.extend(bytes);
                    }
                }
            }
            assert_eq!((packet.len(), packet.to_vec()), (model.len(), model.clone()));
            assert_eq!(pool.stats().in_use, packet.segments().count());
            let (mut window, offset) = ([0; 150], random.usize(..=model.len()));
            let read = packet.read_at(offset, &mut window);
            assert_eq!(window[..read], model[offset..model.len().min(offset + 150)]);
        }
    }
    assert_free(&pool, 24);
}

#[test]
fn a_new_packet_has_nothing_of_the_last() {
    let pool = pool(1);
    let mut packet = pool.alloc_from(b"old").unwrap();
    packet.set_tx_checksums(true);
    packet.set_tso_size(Some(1000));
    packet.set_tx_vlan(Some(5));
    packet.prepend(4).unwrap();
    drop(packet);
    let packet = pool.alloc().unwrap();
    assert_eq!((packet.len(), packet.headroom(), packet.tx_checksums()), (0, 128, false));
    assert_eq!((packet.tso_size(), packet.tx_vlan(), packet.hash()), (None, None, None));
}

#[test]
fn packets_of_two_pools_cannot_be_chained() {
    let (one, other) = (pool(2), pool(2));
    let mut packet = one.alloc_from(b"a").unwrap();
    let back = packet.chain(other.alloc_from(b"b").unwrap()).unwrap_err();
    assert!(one.owns(&packet) && !one.owns(&back) && other.owns(&back));
    assert_eq!(packet.to_vec(), b"a");
}

#[test]
fn a_burst_keeps_order_and_loses_nothing_even_to_a_panic() {
    let pool = pool(32);
    let numbers = |burst: &Burst| burst.iter().map(|packet| packet.data()[0]).collect::<Vec<_>>();
    let (mut burst, mut other) = (Burst::with_capacity(10), Burst::with_capacity(3));
    let refused = (0..12).filter(|&n| burst.push(pool.alloc_from(&[n]).unwrap()).is_err()).count();
    assert_eq!((refused, burst.room()), (2, 0));
    burst.retain(|packet| packet.data()[0] % 3 != 0);
    assert_eq!(other.append(&mut burst), 3);
    assert_eq!((numbers(&other), numbers(&burst)), (vec![1, 2, 4], vec![5, 7, 8]));
    assert_eq!(other.drain().next().unwrap().data(), [1]);
    assert_free(&pool, 29);
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        burst.retain(|packet| {
            packet.data()[0] == 7 || packet.data()[0] == 8 && panic!("on purpose")
        });
    }));
    assert!(panicked.is_err());
    drop(burst);
    assert_free(&pool, 32);
}

#[test]
fn settings_out_of_range_are_refused_with_the_range() {
    for (builder, words) in [
        (Pool::builder(0), "1 to 16777216"),
        (Pool::builder(usize::MAX), "1 to 16777216"),
        (Pool::builder(8).buffer_size(63), "64 to 32768"),
        (Pool::builder(8).headroom(4097), "0 to 4096"),
        (Pool::builder(8).cache_size(0), "1 to 65536"),
        (Pool::builder(8).numa_node(1000), "no NUMA node 1000"),
    ] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), PoolErrorKind::Config);
        assert!(error.to_string().contains(words), "{error}");
    }
    let error = Pool::builder(1 << 24).buffer_size(32_768).huge_pages(HugePages::Off).build();
    assert_eq!(error.unwrap_err().kind(), PoolErrorKind::Memory);
}

/// Huge pages added to the host's reserve until this is dropped.
struct Reserved(String, usize);

impl Reserved {
    fn new(kib: usize, pages: usize) -> std::io::Result<Self> {
        let knob = format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB/nr_hugepages");
        let before: usize = fs::read_to_string(&knob)?.trim().parse().unwrap();
        fs::write(&knob, (before + pages).to_string())?;
        Ok(Self(knob, before))
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        fs::write(&self.0, self.1.to_string()).unwrap();
    }
}

fn free_huge_pages(kib: usize) -> usize {
    let file = format!("/sys/kernel/mm/hugepages/hugepages-{kib}kB/free_hugepages");
    fs::read_to_string(file).map_or(0, |text| text.trim().parse().unwrap())
}

#[test]
fn huge_pages_are_used_when_there_are_enough_and_explained_when_not() {
    let assert_too_few = || {
        let builder = Pool::builder(1000 * (free_huge_pages(2048) + 1));
        let error = builder.clone().huge_pages(HugePages::Require2MiB).build().unwrap_err();
        assert_eq!(error.kind(), PoolErrorKind::HugePages);
        assert!(error.remedy().contains("hugepages-2048kB/nr_hugepages"), "{error}");
        let fallen_back = builder.build().unwrap();
        assert!(
            fallen_back.info().huge_pages
                || fallen_back.info().warnings[0].contains("ordinary pages")
        );
        assert_ne!(fallen_back.info().page_size, 2 << 20);
    };
    if free_huge_pages(2048) < 100 {
        assert_too_few();
    }
    let _reserved = match Reserved::new(2048, 2) {
        Ok(reserved) => reserved,
        Err(error) => {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "cannot reserve: {error}");
            return eprintln!("skipped: reserving huge pages needs root ({error})");
        }
    };
    let pool = Pool::builder(1500).numa_node(0).huge_pages(HugePages::Require).build().unwrap();
    let info = pool.info();
    assert_eq!((info.page_size, info.bytes, info.numa_node), (2 << 20, 4 << 20, Some(0)));
    assert_free(&pool, 1500);
    drop(pool);
    if free_huge_pages(2048) < 100 {
        assert_too_few();
    }
    // A host whose memory is fragmented cannot find a whole gibibyte; then the refusal is checked.
    let _reserved = Reserved::new(1 << 20, 1);
    let had = free_huge_pages(1 << 20) > 0;
    match Pool::builder(1500).huge_pages(HugePages::Require1GiB).build() {
        Ok(pool) => assert_eq!(pool.info().page_size, 1 << 30),
        Err(error) => assert!(!had && error.remedy().contains("1048576kB"), "{error}"),
    }
}

#[test]
fn stats_and_audits_stay_in_range_while_other_threads_trade() {
    for cached in [false, true] {
        let pool = Pool::builder(256).cache_size(16).huge_pages(HugePages::Off).build().unwrap();
        let trade = || {
            let _cache = cached.then(|| pool.thread_cache());
            let mut burst = Burst::with_capacity(100);
            for round in 0..5000 {
                pool.alloc_burst(&mut burst, round % 100);
                burst.clear();
            }
        };
        thread::scope(|scope| {
            let traders = [scope.spawn(trade), scope.spawn(trade)];
            while !traders.iter().all(|trader| trader.is_finished()) {
                for stats in (0..100).map(|_| pool.stats()) {
                    assert!(stats.free <= 256 && stats.in_use == 256 - stats.free, "{stats:?}");
                }
                assert_eq!(pool.audit().freed_twice, 0);
            }
        });
        assert_eq!(pool.audit(), PoolAudit::default());
        assert_free(&pool, 256);
    }
}

#[test]
fn packets_are_written_in_place_as_far_as_the_burst_and_the_pool_allow() {
    let pool = Pool::builder(4).buffer_size(256).huge_pages(HugePages::Off).build().unwrap();
    let mut burst = Burst::with_capacity(3);
    let write = |len: usize, room: &mut [u8]| {
        room.fill(len as u8);
        len
    };
    assert_eq!(pool.alloc_each(&mut burst, [2, 0, 257, 9].into_iter(), write), 3);
    assert_eq!(
        Vec::from_iter(burst.iter().map(|it| it.to_vec())),
        [vec![2; 2], vec![], vec![1; 256]]
    );
    assert_eq!(pool.alloc_each(&mut Burst::with_capacity(3), [1, 1].into_iter(), write), 1);
    burst[0].set_cut_off(70_000);
    assert_eq!((burst[0].cut_off(), burst[0].hash()), (70_000, None));
    burst[0].set_hash(Some(5));
    assert_eq!(burst[0].cut_off(), 0);
}
