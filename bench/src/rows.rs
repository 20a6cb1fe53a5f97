//! The configurations whose cost is counted, each with testpmd's way to the same job.

use crate::lock_step::Case;

#[derive(Clone, Copy)]
pub struct Row {
    pub ours: Case<'static>,
    pub theirs: Case<'static>,
    /// The most instructions a packet that it may cost.
    pub limit: Option<f64>,
}

const fn row(name: &'static str) -> Row {
    let case = Case { name, ..Case::PLAIN };
    Row { ours: case, theirs: case, limit: None }
}

impl Row {
    const fn burst(mut self, burst: u64) -> Self {
        (self.ours.burst, self.theirs.burst) = (burst, burst);
        self
    }

    const fn model(mut self, options: &'static str) -> Self {
        (self.ours.model, self.theirs.model) = (options, options);
        self
    }

    const fn keys(mut self, ours: &'static str, theirs: &'static str) -> Self {
        (self.ours.keys, self.theirs.keys) = (ours, theirs);
        self
    }

    const fn flags(mut self, ours: &'static str, theirs: &'static str) -> Self {
        (self.ours.flags, self.theirs.flags) = (ours, theirs);
        self
    }

    const fn limit(self, limit: f64) -> Self {
        Self { limit: Some(limit), ..self }
    }
}

/// testpmd's commands for the row with a mark, which it reads from this file in the bench's folder.
pub const MARK_FILE: (&str, &str) = (
    "mark.txt",
    "flow create 0 ingress pattern eth / ipv4 / udp / end actions mark id 7 / queue index 0 / end\n",
);
const CHAINS: &str = "--max-pkt-len=9018 --enable-scatter --tx-offloads=0x8000";
const SCATTER: Row = row("").keys(",chains=scatter", "").flags("", CHAINS);
const STRIDING: Row = SCATTER.keys(",chains=striding", ",mprq_en=1,rxqs_min_mprq=1");
const SMALL: &str = "--nic cx6 --mtu 9000";
/// Valgrind takes long over each of these frames. Only this card has strides that suit the driver.
const JUMBO: &str = "--nic cx6 --mtu 9000 --size 9018 --packets 4096";

const fn named(name: &'static str, mut like: Row) -> Row {
    (like.ours.name, like.theirs.name) = (name, name);
    like
}

const fn queues(name: &'static str, model: &'static str, count: usize) -> Row {
    let (ours, theirs) = match count {
        1 => ("", ""),
        4 => ("--queues 4", "--rss-udp --rxq=4 --txq=4"),
        _ => ("--queues 8", "--rss-udp --rxq=8 --txq=8 --total-num-mbufs=32768"),
    };
    row(name).model(model).flags(ours, theirs)
}

pub const PLAIN: Row = row("plain");
pub const ADAPTIVE: Row = row("--idle adaptive").flags("--idle adaptive", "");

pub const COST: &[Row] = &[
    PLAIN.limit(24.0),
    PLAIN.burst(32).limit(35.0),
    PLAIN.burst(8).limit(69.0),
    PLAIN.burst(1).limit(300.0),
    row("IMIX").model("--size imix"),
    row("inlined").keys(",inline=128", ",txqs_min_inline=0,txq_inline_mpw=128").limit(41.0),
    named("MTU 9000, scatter", SCATTER).model(SMALL).limit(40.0),
    named("MTU 9000, striding", STRIDING).model(SMALL).limit(40.0),
    named("9,018 bytes, scatter", SCATTER).model(JUMBO).limit(540.0),
    // A striding ring counts buffers, and two bursts of these frames use up 4,096.
    named("9,018 bytes, striding", STRIDING)
        .model(JUMBO)
        .keys(",chains=striding,rx-ring=4096", ",mprq_en=1,rxqs_min_mprq=1,mprq_log_stride_size=11")
        .limit(540.0),
    row("uncompressed").keys(",compression=off", ",rxq_cqe_comp_en=0").limit(34.0),
    queues("4 queues", "", 4).burst(32).limit(82.0),
    row("--mac swap")
        .model("--expect mac-swap")
        .flags("--mac swap", "--forward-mode=macswap")
        .limit(34.0),
    row("a mark")
        .keys(",rule=udp => mark 7", "")
        .flags("", "--cmdline-file={folder}/mark.txt")
        .limit(35.0),
    row("timestamps")
        .keys(",require=rx-timestamp", "")
        .flags("", "--enable-rx-timestamp")
        .limit(45.0),
    row("ConnectX-4").model("--nic cx4").limit(44.0),
    row("scalar").keys(",vector=off", ",rx_vec_en=0"),
    row("verbs").keys(",mode=verbs", "").limit(350.0),
];

/// One worker on each card, with no setting but the number of queues that share each burst.
pub const DEFAULTS: &[Row] = &[
    queues("cx4, 1 queue", "--nic cx4", 1),
    queues("cx4, 4 queues", "--nic cx4", 4),
    queues("cx4, 8 queues", "--nic cx4", 8),
    queues("cx5, 1 queue", "--nic cx5", 1),
    queues("cx5, 4 queues", "--nic cx5", 4),
    queues("cx5, 8 queues", "--nic cx5", 8),
    queues("cx6, 1 queue", "--nic cx6", 1),
    queues("cx6, 4 queues", "--nic cx6", 4),
    queues("cx6, 8 queues", "--nic cx6", 8),
    queues("vf, 1 queue", "--nic vf", 1),
    queues("vf, 4 queues", "--nic vf", 4),
    queues("vf, 8 queues", "--nic vf", 8),
];

pub const FEATURES: &[Row] = &[
    PLAIN,
    ADAPTIVE,
    row("--idle sleep").flags("--idle sleep", ""),
    row("--count").flags("--count 1G", ""),
    row("--mac rewrite").model("--expect mac-rewrite=02:00:00:00:00:09").flags(
        "--mac rewrite --next-hop 02:00:00:00:00:09",
        "--forward-mode=mac --eth-peer=1,02:00:00:00:00:09",
    ),
    row("an idle class above")
        .keys(",class=voice:dscp=46", "")
        .flags("", "--rxq=2 --txq=2 --disable-rss"),
    row("rx-hash").keys(",require=rx-hash", ""),
    row("rx-checksum").keys(",require=rx-checksum", "").flags("", "--enable-rx-cksum"),
    row("rx-vlan-strip, no tags")
        .keys(",require=rx-vlan-strip+tx-vlan-insert", "")
        .flags("", "--enable-hw-vlan-strip --tx-offloads=0x1"),
    row("tx-checksum and tso, unused")
        .keys(",require=tx-checksum+tso", "")
        .flags("", "--tx-offloads=0x2e"),
    row("multi-packet-send=off").keys(",multi-packet-send=off", ",txq_mpw_en=0"),
];

/// A row of testpmd on Ringport's plugin, beside testpmd on mlx5 with the same flags.
const fn testpmd(name: &'static str, flags: &'static str) -> Row {
    row(name).flags(flags, flags)
}

/// A descriptor is an mbuf, and each frame may take five.
const LONG_RINGS: &str =
    "--max-pkt-len=9018 --enable-scatter --tx-offloads=0x8000 --rxd=4096 --txd=4096";

pub const DPDK_PLUGIN: &[Row] = &[
    testpmd("io", "").limit(64.0),
    testpmd("io", "").burst(32).limit(90.0),
    testpmd("io, no fast free", "--tx-offloads=0"),
    testpmd("io, ConnectX-4", "").model("--nic cx4"),
    testpmd("io, uncompressed", "").keys(",compression=off", ",rxq_cqe_comp_en=0"),
    testpmd("io, ConnectX-6, 4 queues", "--rss-udp --rxq=4 --txq=4").model("--nic cx6"),
    testpmd("io, MTU 9000", LONG_RINGS).model(SMALL),
    testpmd("io, 9,018 bytes", LONG_RINGS).model(JUMBO),
    testpmd("macswap", "--forward-mode=macswap").model("--expect mac-swap"),
    testpmd("csum", "--forward-mode=csum --enable-rx-cksum --tx-offloads=0xe")
        .model("--expect anything"),
];
