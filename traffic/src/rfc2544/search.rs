//! Choosing the trials for one frame size, and reading results from them. It knows no port.

use serde::Serialize;

use super::trial::Trial;
use crate::error::Result;
use crate::latency::Percentiles;
use crate::limit::Limit;
use crate::report::StreamReport;

/// A search that fails even at this share of its first rate ends at zero.
const LOWEST_SHARE: f64 = 1e-4;
/// A rate this near to all that a device passed under overload is at its limit.
const NEAR_CAPACITY: f64 = 0.95;

/// The highest rate that passed. It is zero if none did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Throughput {
    /// The rate, each way.
    pub packets_per_second: f64,
    /// The same on the wire.
    pub bits_per_second: f64,
    /// Why it is no higher. Only [`Limit::Device`] says that the device can do no more.
    pub limited_by: Limit,
    /// At that rate.
    pub latency_ns: Option<Percentiles>,
    /// Likewise.
    pub jitter_ns: Option<Percentiles>,
    /// Each direction's figures at that rate.
    pub directions: Vec<StreamReport>,
    /// Each stream's.
    pub streams: Vec<StreamReport>,
}

/// `run` makes a trial, and its failure ends the test.
pub struct Search<F> {
    run: F,
    /// `None` until a flat-out trial has shown how fast the tester is.
    ceiling: Option<f64>,
    pub trials: Vec<Trial>,
}

impl<F: FnMut(Option<f64>) -> Result<Trial>> Search<F> {
    pub fn new(ceiling: Option<f64>, run: F) -> Self {
        Self { run, ceiling, trials: Vec::new() }
    }

    /// A trial that the tester spoiled gets a second chance, as it may have been a hiccup.
    fn measure(&mut self, rate: Option<f64>, test: &'static str) -> Result<Trial> {
        let mut trial = Trial { test, ..(self.run)(rate)? };
        if rate.is_some() && trial.own_fault(0.0).is_some() {
            self.trials.push(Trial { repeated: true, ..trial });
            trial = Trial { test, ..(self.run)(rate)? };
        }
        self.trials.push(trial.clone());
        Ok(trial)
    }

    fn counted(&self) -> impl Iterator<Item = &Trial> + Clone {
        self.trials.iter().filter(|trial| !trial.repeated)
    }

    pub fn first(&mut self) -> Result<Trial> {
        let first = self.counted().next().cloned();
        first.map_or_else(|| self.measure(self.ceiling, "throughput"), Ok)
    }

    /// What kept a search below `bound`. Near the device's limit so little is lost that any stall of
    /// the sender could explain it, so the trials that overloaded the device decide.
    fn blame(&self, bound: &Trial, tolerance: f64) -> Limit {
        let overloads = self
            .trials
            .iter()
            .filter(|it| !it.passes(tolerance) && it.own_fault(tolerance).is_none());
        let passed = |it: &Trial| {
            it.offered
                * (1.0 - (it.lost - it.missed.min(it.lost)) as f64 / it.packets.max(1) as f64)
        };
        let capacity = overloads.map(passed).reduce(f64::max).unwrap_or(f64::INFINITY);
        match bound.own_fault(tolerance) {
            Some(Limit::Generator) if bound.rate() >= capacity * NEAR_CAPACITY => Limit::Device,
            fault => fault.unwrap_or(Limit::Device),
        }
    }

    /// The highest rate that loses no more than `tolerance`, to within `precision` of itself.
    /// Earlier trials count, so a second search is short.
    pub fn throughput(&mut self, tolerance: f64, precision: f64) -> Result<Throughput> {
        let top = self.first()?.rate();
        loop {
            let by_rate = |a: &&Trial, b: &&Trial| a.rate().total_cmp(&b.rate());
            let failed = self.counted().filter(|it| !it.passes(tolerance)).min_by(by_rate);
            let high = failed.map_or(f64::INFINITY, Trial::rate);
            let passed = || self.counted().filter(|it| it.passes(tolerance) && it.rate() < high);
            let best = passed().max_by(by_rate);
            let low = best.map_or(0.0, Trial::rate);
            // A trial that fell short had only a hiccup if another went faster than it was asked to.
            let fastest = self.trials.iter().map(|it| it.offered).fold(0.0, f64::max);
            let is_held_back =
                |it: &&Trial| it.is_short() && it.asked.is_none_or(|asked| asked >= fastest);
            let held_back = passed().find(is_held_back);
            let asked = |rate: f64| self.trials.iter().any(|trial| trial.asked == Some(rate));
            let middle = (low + high) / 2.0;
            let converged = high - low <= precision * high || high <= top * LOWEST_SHARE;
            if held_back.is_some() || failed.is_none() || converged || asked(middle) {
                let bound = held_back.or(failed).or(best.filter(|best| best.is_short()));
                return Ok(Throughput {
                    packets_per_second: low,
                    bits_per_second: best.map_or(0.0, Trial::bits_per_second),
                    limited_by: bound.map_or(Limit::MaxRate, |bound| self.blame(bound, tolerance)),
                    latency_ns: best.and_then(|trial| trial.latency_ns),
                    jitter_ns: best.and_then(|trial| trial.jitter_ns),
                    directions: best.map(|trial| trial.directions.clone()).unwrap_or_default(),
                    streams: best.map(|trial| trial.streams.clone()).unwrap_or_default(),
                });
            }
            self.measure(Some(middle), "throughput")?;
        }
    }

    /// Trials from the highest rate down by `step` of it, until two in a row lose nothing.
    pub fn loss_curve(&mut self, step: f64) -> Result<Vec<Trial>> {
        let mut curve = vec![self.first()?];
        let top = curve[0].rate();
        let shares = (1..).map(|steps| 1.0 - f64::from(steps) * step);
        for share in shares.take_while(|&share| share > 1e-9 && top > 0.0) {
            if matches!(&curve[..], [.., one, two] if one.lost + two.lost == 0) {
                break;
            }
            curve.push(self.measure(Some(top * share), "loss_curve")?);
        }
        Ok(curve)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A second's trial of a device that passes `capacity`, by a tester that can send `most`.
    fn device(capacity: f64, most: f64) -> impl FnMut(Option<f64>) -> Result<Trial> {
        move |asked| {
            let offered = asked.unwrap_or(most).min(most);
            let packets = offered.ceil() as u64;
            Ok(Trial {
                asked,
                offered,
                packets,
                lost: packets.saturating_sub(capacity as u64),
                limited_by: (offered == most).then_some(Limit::Generator),
                ..Trial::default()
            })
        }
    }

    fn found(best: Result<Throughput>) -> (f64, &'static str) {
        best.map(|best| (best.packets_per_second, best.limited_by.name())).unwrap()
    }

    #[test]
    fn known_capacities_are_found_from_below() {
        for ceiling in [Some(14_880_952.0), None] {
            for capacity in (0..60).map(|power| (5000.0 * 1.14f64.powi(power)).floor()) {
                let mut search = Search::new(ceiling, device(capacity, 2e7));
                for (tolerance, truth) in [(0.0, capacity), (0.05, capacity / 0.95)] {
                    let (rate, limit) = found(search.throughput(tolerance, 0.005));
                    assert!((0.994..=1.0).contains(&(rate / truth)), "{rate} for {truth}");
                    assert_eq!(limit, "device");
                }
                assert!(search.trials.len() < 32);
            }
        }
    }

    #[test]
    fn the_testers_own_limits_are_not_blamed_on_the_device() {
        let search = |ceiling, run| found(Search::new(ceiling, run).throughput(0.0, 0.005));
        assert_eq!(search(Some(1e6), device(1e9, 1e9)), (1e6, "max_rate"));
        assert_eq!(search(Some(1e6), device(1e9, 4e5)), (4e5, "generator"));
        assert_eq!(search(None, device(1e9, 4e5)), (4e5, "generator"));
        assert_eq!(search(Some(1e6), device(1e5, 4e5)).1, "device");
        assert_eq!(search(Some(1e6), device(0.0, 1e9)), (0.0, "device"));
        // The bursts after its stalls overflow a device that could pass five times as much.
        let mut steady = device(5e5, 1e9);
        let bursty = |rate| {
            let lost = if rate > Some(1e5) { 100 } else { 0 };
            steady(rate).map(|it| Trial { delayed: 2000, lost: it.lost + lost, ..it })
        };
        assert_eq!(found(Search::new(Some(1e6), bursty).throughput(0.0, 0.005)).1, "generator");
        let mut slow = device(1e5, 1e9);
        let missing = |rate| slow(rate).map(|trial| Trial { missed: trial.lost, ..trial });
        assert_eq!(found(Search::new(Some(1e6), missing).throughput(0.0, 0.005)).1, "receiver");
    }

    #[test]
    fn a_hiccup_of_the_sender_does_not_hide_the_devices_limit_and_every_trial_is_kept() {
        let (mut steady, mut runs) = (device(1e5, 1e9), 0);
        let stalling = |rate| {
            runs += 1;
            let is_short = rate == Some(62_500.0);
            steady(rate).map(|trial| Trial {
                delayed: 20_000,
                offered: trial.offered * if is_short { 0.98 } else { 1.0 },
                limited_by: is_short.then_some(Limit::Generator),
                ..trial
            })
        };
        let mut search = Search::new(Some(1e6), stalling);
        let (rate, limit) = found(search.throughput(0.0, 0.005));
        let trials = search.trials;
        assert!(rate > 99_400.0 && limit == "device", "{rate} by {limit}");
        assert!(trials.len() == runs && trials.iter().filter(|trial| trial.repeated).count() > 1);
    }

    #[test]
    fn the_curve_ends_after_two_trials_without_loss() {
        let curve = Search::new(Some(1000.0), device(750.0, 1e9)).loss_curve(0.1).unwrap();
        assert_eq!(Vec::from_iter(curve.iter().map(|trial| trial.lost)), [250, 150, 50, 0, 0]);
    }
}
