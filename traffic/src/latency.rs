//! Distributions of times.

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

/// A distribution of times in nanoseconds. The ends are exact, and the rest within 0.1%.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Percentiles {
    /// The least.
    pub min: u64,
    /// The mean.
    pub mean: u64,
    /// The median.
    pub p50: u64,
    /// The 90th percentile.
    pub p90: u64,
    /// The 99th percentile.
    pub p99: u64,
    /// The 99.9th percentile.
    pub p99_9: u64,
    /// The greatest.
    pub max: u64,
}

/// One of the [`Percentiles`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Percentile {
    /// The mean.
    Mean,
    /// The median.
    P50,
    /// The 90th percentile.
    P90,
    /// The 99th.
    P99,
    /// The 99.9th.
    P99_9,
    /// The greatest.
    Max,
}

impl Percentile {
    /// Every one.
    pub const ALL: &[Self] = &[Self::Mean, Self::P50, Self::P90, Self::P99, Self::P99_9, Self::Max];

    /// Such as `p99.9`.
    pub fn name(self) -> &'static str {
        ["mean", "p50", "p90", "p99", "p99.9", "max"][self as usize]
    }
}

impl Percentiles {
    /// One of them.
    pub fn get(&self, which: Percentile) -> u64 {
        [self.mean, self.p50, self.p90, self.p99, self.p99_9, self.max][which as usize]
    }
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
