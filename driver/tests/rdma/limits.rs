//! What a card, a mode or a host lacks, and what the user is told.

use ringport::{Error, ErrorKind, Features, Port};
use ringport_sim::{Model, Nic, Sim};

use crate::rig::*;

#[track_caller]
fn refused(model: &Model, spec: &str, kind: ErrorKind, words: &[&str]) -> Error {
    let pool = pool(2048).build().unwrap();
    let error = Port::builder(spec).open(&pool).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        error.remedy().is_some() && words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
    assert_eq!((model.objects().len(), pool.stats().in_use), (0, 0));
    error
}

#[test]
fn each_missing_capability_is_done_without_or_refused_by_name() {
    let capabilities = [
        ("checksum", Features::RX_CHECKSUM | Features::TX_CHECKSUM | Features::TSO),
        ("compression", Features::COMPRESSION),
        ("moderation", Features::MODERATION),
        ("multi-packet-send", Features::MULTI_PACKET_SEND),
        ("pacing", Features::RATE_LIMIT),
        ("striding", Features::STRIDING),
        ("timestamp", Features::RX_TIMESTAMP),
        ("tso", Features::TSO),
        ("vlan-strip", Features::RX_VLAN_STRIP),
    ];
    for (capability, features) in capabilities {
        let sim = Sim::new().nic(Nic::Cx6).mtu(9000).fault(&format!("without={capability}"));
        on_each_path(sim, |model, path| {
            for name in features.names() {
                refused(
                    model,
                    &format!("rdma:mlx5_0,rx-ring=64,{path},require={name}"),
                    ErrorKind::Unsupported,
                    &[name],
                );
            }
            let mut rig = Rig::open(model, &format!("{path},rx-ring=64,prefer={features}"));
            let info = rig.port.info();
            assert!(!info.available.intersects(features) && !info.features.intersects(features));
            assert!(
                info.warnings.iter().any(|warning| warning.contains(&features.to_string())),
                "{info:?}"
            );
            rig.reflect([60, 9000, 61], 8);
            rig.finish();
        });
    }
}

#[test]
fn a_card_without_rss_can_only_send() {
    on_each_path(Sim::new().fault("without=rss"), |model, path| {
        refused(model, &format!("rdma:mlx5_0,{path}"), ErrorKind::Unsupported, &["RSS", "xdp:"]);
        let pool = pool(8).build().unwrap();
        let (port, _) =
            Port::builder(format!("rdma:mlx5_0,rx-queues=0,{path}")).open(&pool).unwrap();
        assert_eq!(port.info().tx_queues, 1);
    });
}

#[test]
fn explicit_settings_fail_where_automatic_ones_fall_back() {
    Sim::new().nic(Nic::Cx4).run(|model| {
        for (keys, word) in [
            ("multi-packet-send=on", "multi-packet-send"),
            ("chains=striding", "striding"),
            ("mode=verbs,compression=on", "compression"),
            ("compression=on,require=rx-timestamp", "compression"),
            ("mode=ibv,require=rx-checksum", "rx-checksum"),
        ] {
            refused(model, &format!("rdma:mlx5_0,{keys}"), ErrorKind::Unsupported, &[word]);
        }
    });
}

#[test]
fn wrong_names_and_sizes_are_refused_with_what_is_allowed() {
    Sim::new().run(|model| {
        refused(model, "rdma:mlx5_7", ErrorKind::NotFound, &["mlx5_7", "mlx5_0 (sim0"]);
        refused(model, "rdma:mlx5_0,port=2", ErrorKind::NotFound, &["port 2"]);
        for (keys, words) in [
            ("mdoe=verbs", ["`mdoe`", "`mode`"]),
            ("mode=drect", ["`drect`", "`direct`"]),
            ("rx-ring=1000", ["1000", "power of two"]),
            ("tx-ring=32769", ["32769", "32768"]),
            ("inline=513", ["513", "512"]),
            ("inline-header=17", ["17", "18"]),
            ("rx-ring=2048", ["2048 buffers", "larger than 2048"]),
            ("class=a:dscp=1:rate=10,rx-ring=16", ["10 bit/s", "this card takes"]),
        ] {
            refused(model, &format!("rdma:mlx5_0,{keys}"), ErrorKind::Config, &words);
        }
    });
}

#[test]
fn the_largest_rings_and_inline_sizes_work() {
    on_each_path(Sim::new(), |model, path| {
        let tx_ring = if path == VERBS { 16_384 } else { 32_768 };
        let keys = format!("{path},rx-ring=32768,tx-ring={tx_ring}");
        Rig::with_pool(model, &keys, pool(33_000).buffer_size(1536).headroom(0)).finish();
        Rig::open(model, &format!("{path},inline=512,tx-ring=16")).finish();
        refused(
            model,
            "rdma:mlx5_0,mode=verbs,tx-ring=32768",
            ErrorKind::Config,
            &["tx-ring=32768"],
        );
    });
}

#[test]
fn missing_privileges_are_named() {
    for (fault, kind, word) in [
        ("no-cap-net-raw", ErrorKind::Permission, "CAP_NET_RAW"),
        ("no-access", ErrorKind::Permission, "/dev/infiniband"),
        ("memlock=0", ErrorKind::Resources, "ulimit -l"),
        ("memlock=65536", ErrorKind::Resources, "ulimit -l"),
        // The pool fits, and the rings do not.
        ("memlock=4600000", ErrorKind::Resources, "ulimit -l"),
    ] {
        on_each_path(Sim::new().fault(fault), |model, path| {
            refused(model, &format!("rdma:mlx5_0,{path}"), kind, &[word]);
        });
    }
}

/// A write-combined doorbell that was taken for an uncached one would linger in the processor.
#[test]
fn the_doorbell_goes_unflushed_only_where_libmlx5_has_mapped_it_uncached() {
    let with = |value| Sim::new().env("MLX5_SHUT_UP_BF", value);
    for (sim, uncached) in [
        (Sim::new(), false),
        (Sim::new().nic(Nic::Vf), false),
        (with("0"), false),
        (with("1"), true),
        (with("1").nic(Nic::Vf), true),
        (with("00"), true),
        (with("off"), true),
        (with(""), true),
    ] {
        sim.run(|model| {
            let mut rig = Rig::open(model, VECTOR);
            let frames = rig.frames([60]);
            assert_same(&rig.send_all(rig.packets(&frames)), &frames);
            let (seen, dump) = (model.counters(0), rig.tx.dump());
            assert_eq!(seen.uncached_doorbells, if uncached { seen.doorbells } else { 0 });
            assert_eq!(dump.contains("uncached doorbell"), uncached, "{dump}");
            rig.finish();
        });
    }
}

#[test]
fn layouts_that_the_environment_changes_are_honoured_or_avoided() {
    for sim in [
        Sim::new().env("MLX5_CQE_SIZE", "128"),
        Sim::new().fault("cqe-128"),
        Sim::new().env("MLX5_SHUT_UP_BF", "1"),
    ] {
        on_each_path(sim, |model, path| {
            let mut rig = Rig::open(model, &format!("{path},rx-ring=16,tx-ring=16"));
            (0..20).for_each(|round| rig.reflect(60 + round..71 + round, 4));
            model.fault("receive-error");
            rig.inject(&[vec![2; 60]]);
            rig.finish();
        });
    }
    Sim::new().env("MLX5_RWQ_SIGNATURE", "1").run(|model| {
        refused(model, "rdma:mlx5_0,mode=direct", ErrorKind::Unsupported, &["MLX5_RWQ_SIGNATURE"]);
        let rig = Rig::open(model, "");
        assert!(
            rig.port.info().mode == "verbs"
                && rig.port.info().warnings[0].contains("MLX5_RWQ_SIGNATURE")
        );
        rig.finish();
    });
}
