//! The thresholds of `gen` and `sink`, and the exit status of their runs.

use std::time::Duration;

use ringport_traffic::{Breach, Error, Loss, Percentile, Rate, Report, Tester, Thresholds};

use super::settings::with;
use super::text::{self, percent};
use super::values::{parse_latency, parse_loss, parse_rate};
use crate::failure::{Failure, Result};
use crate::units::grouped;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Thresholds")]
pub struct ThresholdSettings {
    /// Exit with 1 if more is lost than this, such as 0, 100 or 0.01%
    #[arg(long, value_name = "LOSS", value_parser = parse_loss)]
    pub max_loss: Option<Loss>,
    /// Exit with 1 below this rate: that received, or that sent if nothing is measured
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    pub min_rate: Option<Rate>,
    /// Exit with 1 if any packet takes longer, such as 5ms, or a percentile does, such as p99=2ms
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_latency)]
    pub max_latency: Vec<(Percentile, Duration)>,
}

impl ThresholdSettings {
    pub fn are_set(&self) -> bool {
        self.that_measures().is_some() || self.min_rate.is_some()
    }

    /// The flag of one that needs a receiving port.
    pub fn that_measures(&self) -> Option<&'static str> {
        let latency = (!self.max_latency.is_empty()).then_some("--max-latency");
        self.max_loss.map(|_| "--max-loss").or(latency)
    }

    /// Call it once the link's speed is known.
    pub fn on(&self, tester: &Tester) -> Result<Thresholds> {
        let thresholds = with(Thresholds::new(), self.max_loss, Thresholds::max_loss);
        let thresholds =
            self.max_latency.iter().fold(thresholds, |it, &(of, most)| it.max_latency(of, most));
        let Some(rate) = self.min_rate else { return Ok(thresholds) };
        Ok(thresholds.min_rate(rate, tester.link_speed())?)
    }

    /// Says what was not met, in terms of flags.
    pub fn failure(&self, breach: Breach) -> Failure {
        let flag = self.that_measures().unwrap_or("--min-rate");
        Failure::Run(match breach {
            Breach::Flawed(flaw) => {
                format!("{}, so {flag} is not met", Failure::from(Error::from(flaw)))
            }
            Breach::NothingArrived => format!("{breach}, so {flag} is not met"),
            Breach::Loss { lost, total, unsent, unnumbered, .. } => {
                let detail = match (unsent, unnumbered) {
                    (0, 0) => String::new(),
                    (_, 0) => format!("; {} of them were never sent", grouped(unsent)),
                    _ => format!(
                        "; {} of them were missed or corrupt at the ends of the run",
                        grouped(unnumbered)
                    ),
                };
                let (lost, share) = (grouped(lost), percent(lost as f64 / total as f64));
                format!("{lost} packets ({share}) were lost, which is over {flag}{detail}")
            }
            Breach::Rate { measured, least, .. } => {
                let [measured, least] = [measured, least].map(text::rate);
                format!("the rate was {measured}, which is under the --min-rate of {least}")
            }
            Breach::Latency { of, measured, most, .. } => {
                let [measured, most] = [measured, most].map(text::shown);
                format!(
                    "the {} latency was {measured}, which is over the --max-latency of {most}",
                    of.name()
                )
            }
            other => other.to_string(),
        })
    }
}

/// What a run found and how it ended, unless it failed before it began.
pub fn found(
    tester: &mut Tester,
    run: ringport_traffic::Result<Report>,
) -> Result<(Report, Result<()>)> {
    match (run, tester.take_partial_report()) {
        (Err(error), Some(report)) => Ok((report, Err(error.into()))),
        (run, _) => Ok((run?, Ok(()))),
    }
}
