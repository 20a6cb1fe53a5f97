//! Rules and filters without a card: their text, their limits and the software matcher.

use fastrand::Rng;
use ringport::{ErrorKind, Filter, Pool, Port, Receive, Rule};
use ringport_testing::flows::{Frame, OTHER, OWN, Reference, UDP, pick};

const CANONICAL: [&str; 12] = [
    "udp dst port 4789 and src net 10.0.0.0/8 => queue 2 mark 7",
    "any => drop",
    "arp or broadcast or multicast => copy",
    "vlan and (tcp or udp) => accept",
    "vlan 4095 and pcp 7 and dscp 63 => rss 0-3+6+8-9",
    "ether host 02:00:00:00:00:01 and ether proto 0x88cc => mark 16777214",
    "(ip and proto 1) or dst host 2001:db8::1 => copy queue 255 mark 1",
    "tcp src portrange 1024-65535 and ip6 => queue 0",
    "vxlan 16777215 and ether src 02:00:00:00:00:01 => queue 1",
    "src net @bad or net @worse => mirror tap drop",
    "udp => limit 10kpps push-vlan 7 to lan",
    "vlan => pop-vlan balance one+two+three",
];

fn rule(text: &str) -> Rule {
    text.parse().unwrap()
}

#[test]
fn canonical_text_prints_as_written() {
    for text in CANONICAL {
        assert_eq!(rule(text).to_string(), text);
    }
}

#[test]
fn other_spellings_mean_the_same() {
    for (spelling, canonical) in [
        ("  UDP&&(Dst Port 0x35)=>Queue 1 ", "udp dst port 53 => queue 1"),
        ("=> mark 3 rss 2,1,1", "any => rss 1-2 mark 3"),
        ("src net 10.1.2.3/8 => rss 4", "src net 10.0.0.0/8 => queue 4"),
        ("ip src 10.0.0.1 => drop", "ip and src host 10.0.0.1 => drop"),
        ("ip proto \\tcp => drop", "ip and tcp => drop"),
        ("icmp6 || ether broadcast => drop", "(ip6 and proto 58) or broadcast => drop"),
        ("tcp or udp and port 53 => drop", "(tcp or udp) and port 53 => drop"),
        ("port 80 or 443 => drop", "port 80 or port 443 => drop"),
        (
            "dst port 80 or 443 or 8080 => drop",
            "dst port 80 or dst port 443 or dst port 8080 => drop",
        ),
        ("src host (198.18.0.1 or ::1) => drop", "src host 198.18.0.1 or src host ::1 => drop"),
        (
            "host 198.18.0.1 and not 198.18.0.2 => drop",
            "host 198.18.0.1 and not host 198.18.0.2 => drop",
        ),
        ("not ! arp => accept copy", "arp => copy"),
    ] {
        assert_eq!(rule(spelling), rule(canonical));
        assert_eq!(rule(spelling).to_string(), canonical);
    }
}

#[test]
fn builders_agree_with_text() {
    let link = Filter::src_mac(OTHER).and(Filter::dst_mac(OWN)).and(Filter::vlan(5));
    let inner = Filter::dst_net([198, 18, 0, 9], 15).and(Filter::src_ports(1..=9));
    let built = Rule::new(link.and(inner.or(Filter::vxlan(7)))).rss([3, 1]).copy().mark(2);
    let text = format!(
        "ether src {OTHER} and ether dst {OWN} and vlan 5 and \
         (dst net 198.18.0.0/15 and src portrange 1-9 or vxlan 7) => copy rss 1+3 mark 2"
    );
    assert_eq!(built, rule(&text));
}

#[test]
fn errors_name_the_word_and_what_is_allowed() {
    for (text, fault, remedy) in [
        ("upd port 53 => drop", "`upd` is not a test", "did you mean `udp`?"),
        ("udp dst prot 53 => drop", "`prot`", "did you mean `port`?"),
        ("udp prot 53 => drop", "`prot`", "and, or, =>"),
        ("port 65536 => drop", "`65536`", "0 to 65535"),
        ("port -1 => drop", "`-1`", "0 to 65535"),
        ("portrange 9-3 => drop", "`3`", "9 to 65535"),
        ("vlan 4096 => drop", "`4096`", "0 to 4095"),
        ("pcp 8 => drop", "`8`", "0 to 7"),
        ("dscp 64 => drop", "`64`", "0 to 63"),
        ("vxlan 16777216 => drop", "`16777216`", "0 to 16777215"),
        ("proto foo => drop", "`foo`", "gre"),
        ("net 10.0.0.0/33 => drop", "`33`", "0 to 32"),
        ("host example.org => drop", "`example.org`", "192.0.2.1"),
        ("ether dst 1:2:3 => drop", "`1:2:3`", "02:00"),
        ("ether proto 0x8100 => drop", "`0x8100`", "vlan"),
        ("tcp", "ends too soon", "=> queue 1"),
        ("(tcp => drop", "`=>`", ")"),
        ("tcp =>", "ends too soon", "queue, rss, mark, copy, drop, kernel, accept"),
        ("tcp => quue 1", "`quue`", "did you mean `queue`?"),
        ("tcp => queue 256", "`256`", "0 to 255"),
        ("tcp => queue 1 rss 2-3", "`rss` follows `queue`", "keep one"),
        ("tcp => mark 1 mark 2", "`mark` follows `mark`", "keep one"),
        ("tcp => mark 0", "`0`", "1 to 16777214"),
        ("tcp => mark 16777215", "`16777215`", "1 to 16777214"),
        ("tcp => drop copy", "`drop`", "alone"),
        ("tcp and udp => drop", "no frame", "disagree"),
        ("ip6 and net 10.0.0.0/8 => drop", "no frame", "disagree"),
    ] {
        let error = text.parse::<Rule>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        let reason = error.reason().strip_prefix(&format!("rule `{text}`: ")).expect(text);
        assert!(reason.contains(fault) && error.remedy().unwrap().contains(remedy), "{error}");
    }
}

#[test]
fn limits_hold_at_their_edges() {
    let refusal = |text: String| text.parse::<Filter>().err().map(|error| error.to_string());
    let tests =
        |count| vec!["src net ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe/127"; count].join(" or ");
    let nested = |depth| format!("{}tcp{}", "(".repeat(depth), ")".repeat(depth));
    assert_eq!(refusal(tests(64)), None);
    assert!(refusal(tests(65)).unwrap().contains("at most 64"));
    assert_eq!(refusal(nested(64)), None);
    assert!(refusal(nested(4000)).unwrap().contains("at most 64 deep"));
    assert_eq!(refusal(" ".repeat(8192)), None);
    assert!(refusal(" ".repeat(8193)).unwrap().contains("within 8192"));

    let numbered = |n: u32| Rule::new(Filter::vxlan(n));
    let check = |rules: &mut dyn Iterator<Item = Rule>| Port::builder("null:").rules(rules).check();
    check(&mut (0..16_384).map(numbered)).unwrap();
    assert!(check(&mut (0..).map(numbered)).unwrap_err().reason().contains("16384 rules"));
    check(&mut (0..64).map(|n| numbered(n).copy())).unwrap();
    let error = check(&mut (0..65).map(|n| numbered(n).copy())).unwrap_err();
    assert!(error.reason().contains("64 copy rules"));
}

#[test]
fn the_builder_refuses_wrong_rules_before_opening() {
    for (rules, fault) in [
        (vec![rule("tcp => queue 2")], "no queue 2"),
        (vec![rule("tcp => queue 1"), rule("tcp => drop")], "`tcp => queue 1` has the same filter"),
        (vec![Rule::new(Filter::vlan(4096))], "`4096`"),
        (vec![Rule::new(Filter::vlan_priority(8))], "`8`"),
        (vec![Rule::new(Filter::dscp(64))], "`64`"),
        (vec![Rule::new(Filter::vxlan(1 << 24))], "`16777216`"),
        (vec![Rule::new(Filter::src_net([10, 0, 0, 0], 200))], "`200`"),
        (vec![Rule::new(Filter::any()).rss([])], "no queues"),
        (vec![Rule::new(Filter::any()).mark(0)], "`0`"),
        (vec![Rule::new(Filter::any()).discard().queue(0)], "`drop`"),
    ] {
        let error = Port::builder("null:queues=2").rules(rules).check().unwrap_err();
        assert!(error.reason().starts_with("rule `") && error.reason().contains(fault), "{error}");
    }
    let error = Port::builder("null:rule=udp port 53 => queue 1").check().unwrap_err();
    assert!(error.reason().contains("no queue 1"), "{error}");
}

#[test]
fn a_port_without_addresses_refuses_by_name() {
    let pool = Pool::builder(1024).build().unwrap();
    let (port, _queues) = Port::builder("null:").open(&pool).unwrap();
    for result in [
        port.set_receive_mode(Receive::All),
        port.set_mac(OWN),
        port.add_mac(OWN),
        port.remove_mac(OWN),
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.reason().contains("kind null"), "{error}");
    }
    port.set_rules([]).unwrap();
    assert_eq!((port.rules(), port.receive_mode()), (vec![], None));
}

#[test]
fn the_matcher_agrees_with_the_reference() {
    let mut rng = Rng::with_seed(1);
    let mut matched = 0;
    for _ in 0..2000 {
        let reference = Reference::random(&mut rng, 3, true);
        let filter: Filter = reference.text.parse().unwrap();
        assert_eq!(filter.to_string().parse::<Filter>().unwrap(), filter);
        for _ in 0..50 {
            let frame = Frame::random(&mut rng);
            let expected = (reference.holds)(&frame);
            assert_eq!(filter.matches(&frame.bytes(0)), expected, "{filter} on {frame:?}");
            matched += usize::from(expected);
        }
    }
    assert!((10_000..90_000).contains(&matched));
}

#[test]
fn the_matcher_finds_ports_behind_tags_options_and_extensions() {
    let filter: Filter = "udp dst port 53".parse().unwrap();
    let mut v4 = Frame::udp(53).bytes(0);
    v4[14] = 0x46;
    v4.splice(34..34, [1; 4]);
    v4.splice(12..12, [0x88, 0xa8, 0, 1, 0x81, 0, 0, 2]);
    let mut v6 = Frame::ip("2001:2::1", 1, "2001:2::2", 53, 0).bytes(0);
    v6.splice(54..54, [60, 0, 1, 4, 0, 0, 0, 0, UDP, 0, 1, 4, 0, 0, 0, 0]);
    assert!(!Filter::tagged().matches(&v4));
    for (frame, udp_end) in [(v4, 54), (v6, 78)] {
        for length in 0..=frame.len() {
            assert_eq!(filter.matches(&frame[..length]), length >= udp_end, "{length}");
        }
    }
}

#[test]
fn mangled_text_is_refused_on_one_line_or_round_trips() {
    let mut words: Vec<&str> = CANONICAL.iter().flat_map(|text| text.split(' ')).collect();
    words.extend(["not", "!", "&&", "|", "=", "-", "+", "/", "0x", "é", "\n", "\0", "4294967296"]);
    let (mut rng, mut accepted) = (Rng::with_seed(2), 0);
    for _ in 0..30_000 {
        let mut parts: Vec<&str> = pick(&mut rng, &CANONICAL).split(' ').collect();
        for _ in 0..rng.usize(1..4) {
            let (at, word) = (rng.usize(..parts.len()), pick(&mut rng, &words));
            match rng.u8(..3) {
                0 => parts[at] = word,
                1 => parts.insert(at, word),
                _ => parts[at] = parts[at].get(..rng.usize(..4)).unwrap_or(""),
            }
        }
        let text = parts.join(if rng.u8(..20) == 0 { "" } else { " " });
        match text.parse::<Rule>() {
            Ok(parsed) => {
                assert_eq!(rule(&parsed.to_string()), parsed, "{text}");
                accepted += 1;
            }
            Err(error) => {
                assert!(error.remedy().is_some() && !error.to_string().contains(char::is_control));
            }
        }
    }
    assert!(accepted > 500, "{accepted}");
}
