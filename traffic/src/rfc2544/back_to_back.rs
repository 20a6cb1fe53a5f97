//! The longest burst at the highest rate that a device passes whole. It knows no port.

use serde::Serialize;

use super::trial::Trial;
use crate::error::Result;
use crate::limit::Limit;

/// The result of RFC 2544's back-to-back test. Frames are those of one direction.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackToBack {
    /// The mean of the repeats' longest bursts.
    pub frames: f64,
    /// The shortest of those.
    pub least: u64,
    /// The longest.
    pub most: u64,
    /// The rate within a burst.
    pub packets_per_second: f64,
    /// Why it is no longer. [`Limit::MaxRate`] says that a whole trial's worth passed.
    pub limited_by: Limit,
}

/// `top` is a whole trial of `whole` frames at the rate of the bursts. `run` sends so many.
pub fn search(
    top: &Trial,
    whole: u64,
    (repeats, precision): (u32, f64),
    mut run: impl FnMut(u64) -> Result<Trial>,
) -> Result<BackToBack> {
    let (mut found, mut limited_by) = (Vec::new(), Limit::MaxRate);
    for _ in 0..repeats {
        let (mut low, mut high) = if top.passes(0.0) { (whole, whole) } else { (0, whole) };
        let mut bound = top.clone();
        while (high - low) as f64 > (high as f64 * precision).max(1.0) {
            let middle = low + (high - low) / 2;
            // A burst that starts late is no faster for that.
            match (Trial { delayed: 0, ..run(middle)? }) {
                trial if trial.passes(0.0) => low = middle,
                trial => (high, bound) = (middle, trial),
            }
        }
        if !bound.passes(0.0) {
            limited_by = Trial { delayed: 0, ..bound }.own_fault(0.0).unwrap_or(Limit::Device);
        }
        found.push(low);
    }
    let was_slower = top.limited_by.filter(|_| top.asked.is_some() && top.is_short());
    Ok(BackToBack {
        frames: found.iter().sum::<u64>() as f64 / f64::from(repeats),
        least: found.iter().copied().min().unwrap_or(0),
        most: found.iter().copied().max().unwrap_or(0),
        packets_per_second: top.rate(),
        limited_by: was_slower.unwrap_or(limited_by),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_found_to_the_frame_or_to_the_precision() {
        for (buffer, least, limit) in [
            (0, 0, "device"),
            (37, 37, "device"),
            (50_000, 49_750, "device"),
            (1 << 30, 1_000_000, "max_rate"),
        ] {
            let device = |packets: u64| {
                let lost = packets.saturating_sub(buffer);
                Trial { asked: Some(1e6), offered: 1e6, packets, lost, ..Trial::default() }
            };
            let found =
                search(&device(1_000_000), 1_000_000, (2, 0.005), |it| Ok(device(it))).unwrap();
            assert!((least..=buffer).contains(&found.least) && found.frames == found.most as f64);
            assert_eq!(found.limited_by.name(), limit);
        }
    }
}
