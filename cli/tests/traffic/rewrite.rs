//! `replay` changing frames, splitting them over two ports, and reading awkward input.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use ringport_sim::Flow;
use ringport_testing::netns::{have, wait_for};

use crate::harness::{Folder, Record, SECOND, check, frames, succeed};

fn ends(from: [u8; 4], to: [u8; 4]) -> Flow {
    Flow::new().addresses(from, to)
}

#[test]
fn addresses_and_tags_are_rewritten_with_right_checksums() {
    if !have(&["tshark"]) {
        return;
    }
    let (folder, flow) = (Folder::new(), || ends([10, 1, 2, 3], [192, 0, 2, 1]));
    let six =
        Flow::new().addresses([0xfd00, 0, 0, 0, 0, 0, 0, 5], [0xfd00, 0, 0, 0, 0, 0, 1, 6]).tcp();
    let (mut unsummed, whole) = (flow().tcp().frame(0, 100), flow().frame(0, 3000));
    unsummed[50] ^= 1;
    let fragment = |place: u16, bytes: &[u8]| {
        let header = [
            &whole[..16],
            &(20 + bytes.len() as u16).to_be_bytes(),
            &whole[18..20],
            &place.to_be_bytes(),
            &whole[22..34],
        ];
        [&header.concat(), bytes].concat()
    };
    let pieces = [fragment(0x2000, &whole[34..834]), fragment(100, &whole[834..])];
    let all = [
        flow().frame(0, 101),
        unsummed,
        six.frame(0, 100),
        whole.clone(),
        ends([10, 0, 0, 1], [224, 0, 0, 5]).frame(0, 100),
    ];
    folder.write("in.pcap", &Vec::from_iter(all.into_iter().chain(pieces).map(Record::from)));
    let maps =
        "--map-ip 10.0.0.0/8=198.18.0.0/16,0.0.0.0/0=198.19.0.0/24 --map-ip fd00::/64=2001:2::/64";
    folder.run(&format!(
        "replay in.pcap pcap:out=out.pcap {maps} --vlan 7 --src-mac 02:00:00:00:00:aa"
    ));
    let fields = "eth.src vlan.id ip.src ip.dst ipv6.dst ip.checksum.status udp.checksum.status tcp.checksum.status";
    let rows = Vec::from_iter(
        folder
            .tshark("out.pcap", fields)
            .iter()
            .map(|row| row.join(" ").replace("02:00:00:00:00:aa 7 ", "")),
    );
    let (udp, tcp) = ("198.18.2.3 198.19.0.1  1 1 ", "198.18.2.3 198.19.0.1  1  1");
    assert_eq!(
        rows,
        [
            udp,
            tcp,
            "  2001:2::1:6   1",
            udp,
            "198.18.0.1 224.0.0.5  1 1 ",
            "198.18.2.3 198.19.0.1  1  ",
            udp
        ]
    );

    folder.run("replay out.pcap pcap:out=again.pcap --vlan 8");
    assert!(folder.tshark("again.pcap", "vlan.id").iter().all(|row| row == &["8"]));
    folder.run("replay in.pcap pcap:out=tagged.pcap --vlan 8");
    folder.run("replay tagged.pcap pcap:out=again.pcap --strip-vlan");
    assert_eq!(frames(&folder.read("again.pcap")), frames(&folder.read("in.pcap")));
}

#[test]
fn each_loop_has_new_flows_and_each_side_keeps_its_port() {
    let (folder, [a, b, server, other]) =
        (Folder::new(), [1, 2, 50, 60].map(|it| [198, 18, 0, it]));
    let talk = [(a, server), (server, a), (b, server), (server, b), (other, b), (b, other)];
    folder.write("in.pcap", &talk.map(|(from, to)| Record::from(ends(from, to).frame(0, 100))));
    let addresses = |name| {
        Vec::from_iter(
            folder
                .read(name)
                .iter()
                .map(|it| (it.frame[26..30].to_vec(), it.frame[30..34].to_vec())),
        )
    };
    let sources = |name| Vec::from_iter(addresses(name).iter().map(|it| it.0[3]));
    let split = "replay in.pcap pcap:out=a.pcap --split pcap:out=b.pcap";
    check(
        &folder.run(&format!("{split} --dst-mac 02:00:00:00:00:0a,02:00:00:00:00:0b"))["replayed"],
        &[("packets", 6)],
    );
    assert_eq!([sources("a.pcap"), sources("b.pcap")], [[1, 2, 2], [50, 50, 60]]);
    assert_eq!([folder.read("a.pcap")[0].frame[5], folder.read("b.pcap")[2].frame[5]], [10, 11]);
    folder.run(&format!("{split} --clients 198.18.0.48/29"));
    assert_eq!(sources("a.pcap"), [50, 50]);

    folder.run(&format!("{split} --loop 1000 --unique-ip --speed max"));
    let [there, back] = [addresses("a.pcap"), addresses("b.pcap")].map(BTreeSet::from_iter);
    assert_eq!(there.len(), 3000);
    assert_eq!(there, back.into_iter().map(|(from, to)| (to, from)).collect());
}

#[test]
fn gaps_count_from_when_a_pipe_gives_its_packets() {
    let (folder, gap) = (Folder::new(), 40_000_000);
    folder.write(
        "in.pcap",
        &Vec::from_iter((0..6).map(|it| Record::numbered(0, 60, SECOND + it * gap))),
    );
    let (file, pipe) = (fs::read(folder.path("in.pcap")).unwrap(), folder.fifo("pipe"));
    let replay = folder.start("replay pipe pcap:out=out.pcap");
    let mut pipe = fs::File::options().read(true).write(true).open(pipe).unwrap();
    wait_for("the start", || folder.path("out.pcap").exists());
    for part in [&file[..24 + 3 * 76], &file[24 + 3 * 76..]] {
        std::thread::sleep(Duration::from_millis(600));
        pipe.write_all(part).unwrap();
    }
    drop(pipe);
    let (report, sent) = (succeed(replay), folder.read("out.pcap"));
    assert!(report["replayed"]["input_wait_seconds"].as_f64() > Some(0.1), "{report}");
    // A late packet can shorten the gap after it, and the report says by how much.
    let late = report["replayed"]["lateness_ns"]["max"].as_u64().unwrap();
    assert!(
        late < 500_000_000
            && [0, 3].iter().all(|&at| sent[at + 2].time - sent[at].time + late >= gap),
        "{report}"
    );
}

#[test]
fn only_loops_that_sent_something_are_counted() {
    let folder = Folder::new();
    folder.write(
        "in.pcap",
        &Vec::from_iter((0..6).map(|it| Record::numbered(0, 60, it * SECOND / 50))),
    );
    let replayed = &folder.run("replay in.pcap null: --loop 0 --duration 170ms")["replayed"];
    assert!(
        replayed["loops"] == replayed["packets"].as_u64().unwrap().div_ceil(6)
            && replayed["loops"].as_u64() <= Some(2),
        "{replayed}"
    );
}

#[test]
fn an_fcs_that_the_file_does_not_declare_is_recognised_or_named() {
    let (folder, plain) =
        (Folder::new(), [1514, 60].map(|len| Record::numbered(len, len, 0).frame));
    let crc = |bytes: &[u8]| {
        !bytes.iter().fold(!0u32, |crc, &it| {
            (0..8).fold(crc ^ u32::from(it), |crc, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320))
        })
    };
    let write = |fcs: &dyn Fn(&[u8]) -> u32| {
        folder.write(
            "in.pcap",
            &plain.each_ref().map(|it| Record::from([it, &fcs(it).to_le_bytes()[..]].concat())),
        )
    };
    let line = "replay in.pcap pcap:out=out.pcap,mtu=1500";
    write(&crc);
    check(&folder.run(line)["replayed"], &[("packets", 2), ("fcs_removed", 2)]);
    assert_eq!(frames(&folder.read("out.pcap")), plain);
    folder.fail(&format!("{line} --fcs keep"), 1, "add --fcs strip");
    write(&|_| 0);
    folder.fail(line, 1, "as with an FCS; if they end in one, add --fcs strip");
    folder.run(&format!("{line} --fcs strip"));
    assert_eq!(frames(&folder.read("out.pcap")), plain);
}

#[test]
fn files_are_read_through_zstd_and_lz4_in_any_number_of_frames() {
    if !have(&["zstd", "lz4"]) {
        return;
    }
    let (folder, records) = (
        Folder::new(),
        Vec::from_iter((0..3000).map(|it| Record::numbered(it * 7919, 60 + it % 900, 0))),
    );
    folder.write("in.pcap", &records);
    let file = fs::read(folder.path("in.pcap")).unwrap();
    for program in ["zstd", "lz4"] {
        let pack = |part: &[u8]| {
            fs::write(folder.path("part"), part).unwrap();
            Command::new(program).arg("-c").arg(folder.path("part")).output().unwrap().stdout
        };
        let packed = [pack(&file[..100_001]), pack(&file[100_001..])].concat();
        fs::write(folder.path("packed"), &packed).unwrap();
        folder.run("replay packed pcap:out=out.pcap");
        assert!(frames(&folder.read("out.pcap")) == frames(&records), "{program}");
        fs::write(folder.path("packed"), &packed[..packed.len() - 100]).unwrap();
        assert!(folder.log("replay packed null:").contains("cut off after"), "{program}");
    }
    folder.fail("capture pcap:in=in.pcap out.pcap.zst", 2, "pipe that through zstd");
}
