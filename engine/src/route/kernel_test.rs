//! Our lookups against the kernel's, while routes, next-hop objects and links change at random.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::{Command, Output, Stdio};

use fastrand::Rng;
use ringport_testing::netns::{isolated, run, veth, wait_until_up};

use super::fib::Action;
use super::follower::Follower;
use super::settings::Bypass;

/// The last is no port.
const INTERFACES: [&str; 4] = ["p0", "p1", "p2", "other"];

fn ip(lines: &[String]) -> Output {
    let mut ip = Command::new("ip");
    ip.args(["-oneline", "-force", "-batch", "-"]).stdin(Stdio::piped());
    let mut ip = ip.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    ip.stdin.take().unwrap().write_all((lines.join("\n") + "\n").as_bytes()).unwrap();
    ip.wait_with_output().unwrap()
}

fn gateway(ipv6: bool, interface: usize, host: usize) -> String {
    if ipv6 {
        format!("2001:2:0:{interface}::{host}")
    } else {
        format!("198.18.{interface}.{host}")
    }
}

/// What an interface needs, and loses when it goes down. A neighbour's MAC ends in its address.
fn set_up(interface: usize) -> Vec<String> {
    let name = INTERFACES[interface];
    let of_family = |ipv6| {
        let prefix = if ipv6 { "64 nodad" } else { "24" };
        let neighbours = (2..5).map(move |host| {
            format!(
                "neigh replace {} dev {name} lladdr 02:00:00:00:00:0{host}",
                gateway(ipv6, interface, host)
            )
        });
        neighbours
            .chain([format!("address replace {}/{prefix} dev {name}", gateway(ipv6, interface, 1))])
    };
    [false, true].into_iter().flat_map(of_family).collect()
}

/// Few bits vary, so that prefixes nest and collide.
fn address(rng: &mut Rng, ipv6: bool, length: u32) -> IpAddr {
    match ipv6 {
        true => {
            let bits = 0x2001_0002 << 96 | 0x8000 << 64 | rng.u128(..) & 0x0181_8000_0000_0000_0101;
            Ipv6Addr::from_bits(bits & !u128::MAX.unbounded_shr(length)).into()
        }
        false => Ipv4Addr::from_bits(
            (0xc613_0000 | rng.u32(..) & 0x8183) & !u32::MAX.unbounded_shr(length),
        )
        .into(),
    }
}

fn random_change(rng: &mut Rng) -> String {
    let ipv6 = rng.bool();
    let via = |rng: &mut Rng| {
        let interface = rng.usize(..4).min(rng.usize(1..5));
        format!("via {} dev {}", gateway(ipv6, interface, rng.usize(2..5)), INTERFACES[interface])
    };
    // Each family has its own objects, of which the last two are groups.
    let object = |number: u32| number + 10 * u32::from(ipv6);
    let lengths =
        if ipv6 { [0, 49, 56, 57, 64, 65, 120, 128] } else { [0, 16, 17, 24, 25, 28, 31, 32] };
    let length = lengths[rng.usize(..8)];
    let prefix = format!("{}/{length} metric {}", address(rng, ipv6, length), rng.u32(1..3));
    let verb = ["add", "append", "prepend", "replace", "replace", "del", "del"][rng.usize(..7)];
    match rng.u32(..20) {
        0..7 => format!("route {verb} {prefix} {}", via(rng)),
        7..10 => {
            format!("route {verb} {prefix} nexthop {} weight 3 nexthop {}", via(rng), via(rng))
        }
        10 => format!(
            "route {verb} {} {prefix}",
            ["blackhole", "unreachable", "prohibit"][rng.usize(..3)]
        ),
        11..13 => format!("route {verb} {prefix} nhid {}", object(rng.u32(1..7))),
        13..16 => format!("route del {prefix}"),
        16..18 => format!("nexthop replace id {} {}", object(rng.u32(1..5)), via(rng)),
        18 => format!(
            "nexthop replace id {} group {}/{}",
            object(rng.u32(5..7)),
            object(rng.u32(1..3)),
            object(rng.u32(3..5))
        ),
        _ => format!("nexthop del id {}", object(rng.u32(1..7))),
    }
}

/// Each way that `ip route get fibmatch` printed, or its error.
fn theirs(answer: &str) -> BTreeSet<String> {
    let words = Vec::from_iter(answer.split_whitespace());
    let hop = |words: &[&str]| {
        let port = INTERFACES[..3].iter().position(|name| *name == words[3]);
        port.map_or("other".into(), |port| format!("{port} {}", &words[1][words[1].len() - 1..]))
    };
    match words[0] {
        "RTNETLINK" if answer.contains("Invalid argument") => ["blackhole".into()].into(),
        "RTNETLINK" => ["no route".into()].into(),
        "local" | "broadcast" | "anycast" => ["own".into()].into(),
        _ => words.windows(4).filter(|words| words[0] == "via").map(hop).collect(),
    }
}

fn ours(action: Action) -> String {
    match action {
        Action::Forward { port, mac, .. } => format!("{port} {}", mac.0[5]),
        Action::OtherPath => "other".into(),
        Action::NoRoute => "no route".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

#[test]
fn every_address_goes_where_the_kernel_would_send_it() {
    isolated(|| {
        std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "0").unwrap();
        run("ip link set lo up");
        for (number, name) in INTERFACES.into_iter().enumerate() {
            veth(name, &format!("{name}-far"), 1, 1500);
            assert!(ip(&set_up(number)).status.success());
        }
        let ports = Vec::from_iter(INTERFACES[..3].iter().map(|name| Some(name.to_string())));
        let follow = || Follower::new(ports.clone(), &[Bypass::Forwarding]).unwrap();
        let (mut follower, mut rng, mut kinds) = (follow(), Rng::with_seed(16), BTreeSet::new());
        let mut history = Vec::new();
        for round in 0..150 {
            let changes = Vec::from_iter((0..25).map(|_| random_change(&mut rng)));
            ip(&changes);
            history.extend(changes);
            if round % 25 == 24 {
                // The kernel drops the interface's routes, and does not say so.
                let interface = rng.usize(..4);
                ip(&["down", "up"]
                    .map(|state| format!("link set {} {state}", INTERFACES[interface])));
                wait_until_up(INTERFACES[interface]);
                ip(&set_up(interface));
            }
            follower.step(false).unwrap();
            let fresh = (round % 40 == 39).then(follow);
            let addresses = (0..60).map(|n| address(&mut rng, n % 2 == 1, 128));
            let own = ["198.18.1.1", "2001:2:0:2::1"].map(|text| text.parse().unwrap());
            let addresses = Vec::from_iter(addresses.chain(own));
            let asked =
                ip(&Vec::from_iter(addresses.iter().map(|it| format!("route get fibmatch {it}"))));
            let [found, errors] =
                [asked.stdout, asked.stderr].map(|text| String::from_utf8(text).unwrap());
            let (mut found, errors) = (found.lines(), Vec::from_iter(errors.lines()));
            for (address, line) in addresses.into_iter().zip(1..) {
                let error = errors.chunks(2).find(|it| it[1] == format!("Command failed -:{line}"));
                let answer = error.map_or_else(|| found.next().unwrap(), |it| it[0]);
                for fib in [Some(&follower), fresh.as_ref()].into_iter().flatten().map(|it| &it.fib)
                {
                    let ways = BTreeSet::from_iter(fib.look_up(address).into_iter().map(ours));
                    let prefix = answer.split([' ', '/']).next().unwrap();
                    let story = Vec::from_iter(
                        history.iter().filter(|it| it.contains(&format!(" {prefix}/"))),
                    );
                    assert_eq!(
                        ways,
                        theirs(answer),
                        "round {round}, {address}: {answer}\n{story:#?}"
                    );
                }
                kinds.extend(
                    theirs(answer).into_iter().chain([format!("{} ways", theirs(answer).len())]),
                );
            }
        }
        for kind in ["0 2", "2 4", "other", "own", "blackhole", "no route", "2 ways", "3 ways"] {
            assert!(kinds.contains(kind), "{kind}: {kinds:?}");
        }
        assert!(
            (6..=18).contains(&follower.news().status.resyncs),
            "{}",
            follower.news().status.resyncs
        );
    });
}
