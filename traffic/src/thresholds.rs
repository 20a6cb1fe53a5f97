//! Limits that turn a report into a pass or a failure.

use std::fmt;
use std::time::Duration;

use ringport::BitRate;

use crate::clock::saturating_nanos;
use crate::error::{Error, Result};
use crate::latency::Percentile;
use crate::limit::Flaw;
use crate::rate::{Pace, Rate};
use crate::report::{Basis, ReceiveReport, Report, SendReport, StreamReport};

/// An amount of loss.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Loss {
    /// This many packets.
    Packets(u64),
    /// A share of those expected, from 0 to 1.
    Share(f64),
}

/// Whether `lost` is no more than `share` of `total`, forgiving the rounding of a decimal share.
pub fn is_within(lost: u64, total: u64, share: f64) -> bool {
    lost as f64 <= total as f64 * share * (1.0 + 1e-12)
}

/// Why a run did not pass its [`Thresholds`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Breach {
    /// The run was not the one that they were set for.
    Flawed(Flaw),
    /// The sending port dropped all that it took.
    NothingSent,
    /// Loss or latency is limited, and no test packet was measured.
    NothingArrived,
    /// Too much was lost.
    #[non_exhaustive]
    Loss {
        /// With the `unsent` and the `unnumbered`.
        lost: u64,
        /// The packets that should have arrived.
        total: u64,
        /// Due, and never sent.
        unsent: u64,
        /// Missed or corrupt beyond the gaps in the sequence numbers that a listener saw.
        unnumbered: u64,
    },
    /// The rate was too low.
    #[non_exhaustive]
    Rate {
        /// In the unit of `least`.
        measured: Rate,
        /// The threshold.
        least: Rate,
    },
    /// Packets took too long.
    #[non_exhaustive]
    Latency {
        /// Which of them.
        of: Percentile,
        /// In nanoseconds.
        measured: u64,
        /// Likewise.
        most: u64,
    },
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flawed(flaw) => flaw.fmt(f),
            Self::NothingSent => f.write_str("the port sent no packet; see its drops and its link"),
            Self::NothingArrived => f.write_str("no test packet arrived"),
            Self::Loss { lost, total, .. } => write!(f, "{lost} of {total} packets were lost"),
            Self::Rate { measured, least } => write!(f, "{measured:?} a second is under {least:?}"),
            Self::Latency { of, measured, most } => {
                write!(f, "the {} latency of {measured} ns is over {most}", of.name())
            }
        }
    }
}

impl std::error::Error for Breach {}

/// What a run must achieve. By default it must only have sent something, if it tried to.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Thresholds {
    max_loss: Option<Loss>,
    min_rate: Option<Pace>,
    max_latencies: Vec<(Percentile, u64)>,
}

impl Thresholds {
    /// No limit on loss or rate.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most that may be lost. What should have been sent and was not counts too.
    pub fn max_loss(self, loss: Loss) -> Self {
        Self { max_loss: Some(loss), ..self }
    }

    /// The least rate: that received, or that sent if nothing is measured. It fails for
    /// [`Rate::Max`], and for a share with no `link_speed`.
    pub fn min_rate(self, rate: Rate, link_speed: Option<BitRate>) -> Result<Self> {
        let refusal = || Error::setting("min-rate cannot be max", "try 99%");
        Ok(Self { min_rate: Some(rate.pace(link_speed)?.ok_or_else(refusal)?), ..self })
    }

    /// The most that this percentile of the latency may be. Each call adds a limit.
    pub fn max_latency(mut self, of: Percentile, most: Duration) -> Self {
        self.max_latencies.push((of, saturating_nanos(most)));
        self
    }

    /// Gives the first threshold that `report` does not meet.
    pub fn check(&self, report: &Report) -> Result<(), Breach> {
        self.judge(report, &report.sent, report.received.as_ref())
    }

    /// The same for one of its streams or directions.
    pub fn check_stream(&self, report: &Report, stream: &StreamReport) -> Result<(), Breach> {
        self.judge(report, &stream.sent, stream.received.as_ref())
    }

    fn judge(
        &self,
        Report { flaw, basis, .. }: &Report,
        sent: &SendReport,
        received: Option<&ReceiveReport>,
    ) -> Result<(), Breach> {
        // Against a known count the loss is exact, however the run went.
        let needs_whole_run = self.min_rate.is_some()
            || !self.max_latencies.is_empty()
            || (self.max_loss.is_some() && *basis != Basis::Count);
        if let Some(flaw) = flaw.clone().filter(|_| needs_whole_run) {
            return Err(Breach::Flawed(flaw));
        }
        if sent.packets == 0 && sent.unsent > 0 {
            return Err(Breach::NothingSent);
        }
        self.max_loss.map_or(Ok(()), |most| check_loss(sent, received, *basis, most))?;
        for &(of, most) in &self.max_latencies {
            let latency = received.and_then(|it| it.latency_ns).ok_or(Breach::NothingArrived)?;
            if latency.get(of) > most {
                return Err(Breach::Latency { of, measured: latency.get(of), most });
            }
        }
        let Some(least) = self.min_rate else { return Ok(()) };
        let measured = match received {
            Some(received) => least.like(received.packets_per_second, received.bits_per_second),
            None => least.like(sent.packets_per_second, sent.bits_per_second),
        };
        // A run's length is in whole nanoseconds, so a rate that was kept can be a hair under.
        if measured.per_second() >= least.per_second() * (1.0 - 1e-6) {
            return Ok(());
        }
        Err(Breach::Rate { measured: measured.rate(), least: least.rate() })
    }
}

fn check_loss(
    sent: &SendReport,
    received: Option<&ReceiveReport>,
    basis: Basis,
    most: Loss,
) -> Result<(), Breach> {
    let received = received.filter(|received| received.packets > 0);
    let &ReceiveReport { lost, expected, missed, corrupt, .. } =
        received.ok_or(Breach::NothingArrived)?;
    let unsent = sent.unsent + sent.withheld;
    let unnumbered = if basis == Basis::Gaps { (missed + corrupt).saturating_sub(lost) } else { 0 };
    let (lost, total) = (lost + unsent + unnumbered, expected + unsent + unnumbered);
    let is_met = match most {
        Loss::Packets(most) => lost <= most,
        Loss::Share(share) => is_within(lost, total, share),
    };
    if is_met { Ok(()) } else { Err(Breach::Loss { lost, total, unsent, unnumbered }) }
}
