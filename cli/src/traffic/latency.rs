//! Distributions of times.

use std::fmt;

use hdrhistogram::Histogram;
use serde::Serialize;

/// About 18 minutes. Longer times count as this in the percentiles.
const LONGEST: u64 = 1 << 40;
const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Clone)]
pub struct Times {
    histogram: Histogram<u64>,
    least: u64,
    most: u64,
}

/// In nanoseconds. The ends are exact, and the rest within 0.1%.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Percentiles {
    pub min: u64,
    pub mean: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
    pub max: u64,
}

impl Default for Times {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(LONGEST, SIGNIFICANT_DIGITS);
        Self { histogram: histogram.expect("the bounds are valid"), least: u64::MAX, most: 0 }
    }
}

impl Times {
    #[inline]
    pub fn record(&mut self, nanos: u64) {
        self.histogram.saturating_record(nanos);
        (self.least, self.most) = (self.least.min(nanos), self.most.max(nanos));
    }

    pub fn add(&mut self, other: &Self) {
        self.histogram += &other.histogram;
        (self.least, self.most) = (self.least.min(other.least), self.most.max(other.most));
    }

    /// `None` if nothing was recorded.
    pub fn percentiles(&self) -> Option<Percentiles> {
        let bounded = |nanos: u64| nanos.clamp(self.least, self.most);
        let at = |quantile| bounded(self.histogram.value_at_quantile(quantile));
        (!self.histogram.is_empty()).then(|| Percentiles {
            min: self.least,
            mean: bounded(self.histogram.mean().round() as u64),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p99_9: at(0.999),
            max: self.most,
        })
    }
}

/// `12_340` as `12.3 µs`.
pub fn shown(nanos: u64) -> String {
    let units = [("s", 1e9), ("ms", 1e6), ("µs", 1e3)];
    match units.iter().find(|(_, scale)| nanos as f64 >= *scale) {
        Some((unit, scale)) => {
            let value = nanos as f64 / scale;
            let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
            format!("{value:.decimals$} {unit}")
        }
        None => format!("{nanos} ns"),
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [min, p50, p99, p99_9, max] =
            [self.min, self.p50, self.p99, self.p99_9, self.max].map(shown);
        write!(f, "min {min}, median {p50}, 99% {p99}, 99.9% {p99_9}, max {max}")
    }
}
