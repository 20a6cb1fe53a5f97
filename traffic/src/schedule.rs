//! When each of a queue's packets is due: a function of its number, so no error can build up.

use crate::clock::seconds;
use crate::rate::{Pace, wire_bits};
use crate::traffic::Share;

/// How a rate changes with time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Shape {
    #[default]
    Steady,
    /// So many packets at the pace, once in so many nanoseconds.
    Bursts { packets: u64, period: u64 },
    /// Evenly from the pace to a multiple of it, over the whole length.
    Ramp { factor: f64 },
}

/// How fast and how much one stream sends, over all queues.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// `None` is flat out.
    pub pace: Option<Pace>,
    pub count: Option<u64>,
    /// Nanoseconds into the run. All else counts from there.
    pub start: u64,
    pub nanos: Option<u64>,
    pub shape: Shape,
}

impl Load {
    pub fn is_paced(&self) -> bool {
        self.pace.is_some() || self.shape != Shape::Steady
    }

    /// The rate that it comes to over its first `nanos`.
    pub fn mean_pace(&self, nanos: u64) -> Option<Pace> {
        match self.shape {
            Shape::Steady => self.pace,
            Shape::Bursts { packets, period } => {
                Some(Pace::Packets(packets as f64 / seconds(period)))
            }
            Shape::Ramp { factor } => {
                let done = (nanos as f64 / self.nanos?.max(1) as f64).min(1.0);
                Some(self.pace?.times(1.0 + (factor - 1.0) * done / 2.0))
            }
        }
    }
}

/// Running totals over a list of values that repeats for ever.
struct Totals(Vec<u64>);

impl Totals {
    fn new(values: impl Iterator<Item = u64>) -> Self {
        let mut totals = vec![0];
        values.enumerate().for_each(|(at, value)| totals.push(totals[at] + value));
        Self(totals)
    }

    #[inline]
    fn of_first(&self, count: u64) -> f64 {
        let period = self.0.len() - 1;
        let (rounds, rest) = (count / period as u64, count % period as u64);
        rounds as f64 * self.0[period] as f64 + self.0[rest as usize] as f64
    }
}

pub struct Schedule {
    pub load: Load,
    share: Share,
    costs: Totals,
    bits: Totals,
}

impl Schedule {
    pub fn new(load: Load, lengths: &[usize], share: Share) -> Self {
        let costs = Totals::new(lengths.iter().map(|&len| load.pace.map_or(0, |it| it.cost(len))));
        Self { load, share, costs, bits: Totals::new(lengths.iter().map(|&len| wire_bits(len))) }
    }

    /// Nanoseconds from the start. Queues take turns, so that together they send evenly.
    #[inline]
    pub fn deadline(&self, number: u64) -> u64 {
        let Share { index, of } = self.share;
        let steady = || {
            let (before, after) = (self.costs.of_first(number), self.costs.of_first(number + 1));
            let cost = before * of as f64 + (after - before) * index as f64;
            self.load.pace.map_or(0, |pace| pace.time_of(cost))
        };
        match self.load.shape {
            Shape::Steady if self.load.pace.is_none() => 0,
            Shape::Steady => steady(),
            Shape::Bursts { packets, period } => {
                let (place, sizes) = (number * of + index, self.costs.0.len() - 1);
                let cost = (place % packets) as f64 * self.costs.0[sizes] as f64 / sizes as f64;
                let within = self.load.pace.map_or(0, |pace| pace.time_of(cost));
                (place / packets).saturating_mul(period).saturating_add(within)
            }
            Shape::Ramp { factor } => {
                // The time by which the ramp has sent what the first rate would have by `steady`.
                let (steady, length) =
                    (steady() as f64, self.load.nanos.unwrap_or(0).max(1) as f64);
                let on_ramp = steady.min(length * (1.0 + factor) / 2.0);
                let root = (1.0 + 2.0 * (factor - 1.0) * on_ramp / length).max(0.0).sqrt();
                (2.0 * on_ramp / (1.0 + root) + (steady - on_ramp) / factor + 0.5) as u64
            }
        }
    }

    /// The first packet from `low` on, and at most `high`, that is due after `time`.
    #[inline]
    pub fn first_after(&self, time: u64, mut low: u64, mut high: u64) -> u64 {
        if low < high && self.deadline(high - 1) <= time {
            return high;
        }
        while low < high && self.deadline(low) <= time {
            let middle = low + (high - low) / 2;
            if self.deadline(middle) <= time { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// What the first `count` packets take on the wire.
    pub fn wire_bits(&self, count: u64) -> f64 {
        self.bits.of_first(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SECOND;

    const ALONE: Share = Share::WHOLE;

    fn steady(bits: f64) -> Load {
        Load { pace: Some(Pace::Bits(bits)), ..Load::default() }
    }

    #[test]
    fn bursts_keep_their_period_and_their_own_rate_over_all_queues() {
        let load = Load { shape: Shape::Bursts { packets: 3, period: 10_000 }, ..steady(1e9) };
        let queues = [0, 1].map(|index| Schedule::new(load, &[60], Share { index, of: 2 }));
        let deadlines = [0, 1, 2, 3, 4].map(|it| queues[it % 2].deadline(it as u64 / 2));
        assert_eq!(deadlines, [0, 672, 1344, 10_000, 10_672]);
    }

    #[test]
    fn a_ramp_sends_the_area_under_its_line() {
        for (factor, by_half, by_end) in [(3.0, 750, 2000), (0.2, 400, 600)] {
            let shape = Shape::Ramp { factor };
            let load = Load { nanos: Some(SECOND), shape, ..steady(672_000.0) };
            let sent_by =
                |time: u64| Schedule::new(load, &[60], ALONE).first_after(time - 1, 0, 1 << 40);
            assert_eq!([sent_by(SECOND / 2), sent_by(SECOND)], [by_half, by_end]);
        }
    }

    #[test]
    fn a_second_at_ten_gigabits_holds_the_standard_count_on_any_number_of_queues() {
        for of in 1..=5 {
            let queue = |index| Schedule::new(steady(1e10), &[60], Share { index, of });
            let whole: u64 = (0..of).map(|it| queue(it).first_after(SECOND - 68, 0, 1 << 40)).sum();
            assert_eq!(whole, 14_880_952, "{of} queues");
        }
    }

    #[test]
    fn each_gap_is_that_of_the_frame_before_it() {
        let schedule = Schedule::new(steady(1e9), &[60, 1514, 590], ALONE);
        let deadlines = [0, 1, 2, 3, 4].map(|number| schedule.deadline(number));
        assert_eq!(deadlines, [0, 672, 12_976, 17_888, 18_560]);
    }

    #[test]
    fn a_day_of_line_rate_ends_on_time() {
        let schedule = Schedule::new(steady(1e11), &[60], ALONE);
        let number = 12_857_142_857_100;
        assert!(schedule.deadline(number).abs_diff(number * 672 / 100) <= 1);
    }
}
