//! What a replay sent, and whether that was all. Serialised names are public for good.

use std::collections::BTreeMap;

use serde::Serialize;

use super::player::Player;
use crate::clock::seconds;
use crate::error::Error;
use crate::latency::{Percentiles, Times};
use crate::limit::{Limit, NOTABLE_LAG, TOLERANCE};
use crate::rate::per_second;
use crate::text::grouped;

/// What a [`Replay`](crate::Replay) sent.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ReplayReport {
    /// Confirmed by the port.
    pub packets: u64,
    /// The loops that a packet was sent in.
    pub loops: u64,
    /// Records that were not sent, by reason: `over_mtu`, `no_headroom`, or the file's
    /// [`DropReason`](ringport::DropReason) without its `rx_`.
    pub skipped: BTreeMap<&'static str, u64>,
    /// Packets whose time in the file was before that of an earlier one.
    pub backward: u64,
    /// Records that lost an FCS which the file did not declare.
    pub fcs_removed: u64,
    /// Of those over the MTU, the ones that are just as long as a full frame with an FCS.
    #[serde(skip)]
    pub over_by_fcs: u64,
    /// How long a pipe held packets back beyond their time, the first one included.
    pub input_wait_seconds: f64,
    /// How long it sent for.
    #[serde(skip)]
    pub seconds: f64,
    /// The mean rate of packets.
    pub packets_per_second: f64,
    /// The mean rate on the wire.
    pub bits_per_second: f64,
    /// How long after its deadline each packet was offered to the port. `None` when flat out.
    pub lateness_ns: Option<Percentiles>,
    /// Why most packets were late, if they were.
    pub limited_by: Option<Limit>,
    /// Why not all that could be sent was: a damaged file, a port's failure or drops, or a link
    /// that went down. It is a failure too if every record was skipped.
    #[serde(skip)]
    pub error: Option<Error>,
}

impl ReplayReport {
    /// Of a run of `ran` nanoseconds, in which the port confirmed `packets`.
    pub(super) fn new(player: &Player, ran: u64, packets: u64, error: Option<Error>) -> Self {
        let (mut skipped, taken) = (player.source.skipped(), player.taken());
        skipped.extend(&player.skipped);
        let blocked = player.backlogs.iter().map(|backlog| backlog.blocked).sum();
        let (input_wait_seconds, ran) =
            (seconds(player.starved), ran.saturating_sub(player.starved));
        let lateness_ns = player.lateness.as_ref().and_then(Times::percentiles);
        let allowed = NOTABLE_LAG.max((TOLERANCE * ran as f64) as u64);
        let behind = lateness_ns.is_some_and(|lateness| lateness.p50 > allowed);
        let (confirmed, seconds) = (packets as f64 / taken.max(1) as f64, seconds(ran));
        let shortfall = if packets < taken {
            let [unsent, taken] = [taken - packets, taken].map(grouped);
            let error = Error::failed(format!("the port did not send {unsent} of {taken} packets"));
            Some(error.with_remedy("see its drops, its link and its peer"))
        } else {
            (taken == 0 && !skipped.is_empty())
                .then(|| Error::failed("every packet was skipped, so nothing was sent"))
        };
        Self {
            packets,
            loops: player.loops_sent,
            fcs_removed: player.edits.fcs.stripped,
            over_by_fcs: player.barely_over,
            input_wait_seconds,
            skipped,
            backward: player.timeline.backward,
            seconds,
            packets_per_second: per_second(packets as f64, seconds),
            bits_per_second: per_second(player.wire_bits as f64 * confirmed, seconds),
            lateness_ns,
            limited_by: behind.then(|| Limit::of_sender(blocked, ran)),
            error: error.or(shortfall),
        }
    }
}
