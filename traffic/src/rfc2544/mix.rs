//! What the trials of one row of a report send: a frame size, IMIX, or a profile's own mix.

use std::time::Duration;

use ringport::BitRate;

use crate::error::{Error, Result};
use crate::profile::Profile;
use crate::rate::{FCS, Rate};
use crate::sizes::Sizes;
use crate::stream::{Direction, Stream};
use crate::traffic::mean_wire_bits;

/// Beyond any sender, and so flat out while the streams keep their shares.
const UNREACHABLE: f64 = 1e9;

pub struct Mix {
    pub name: String,
    /// With the FCS; the mean, if there are several.
    pub size: usize,
    pub wire_bits: f64,
    /// Each with its share of the packets. Those of the busier direction come to 1.
    streams: Vec<(Stream, f64)>,
}

impl Mix {
    /// Without `sizes`, each stream keeps its own.
    pub fn new(profile: &Profile, sizes: Option<Sizes>, link: Option<BitRate>) -> Result<Self> {
        let has_rates = profile.streams.iter().filter(|stream| stream.rate != Rate::Max).count();
        if (1..profile.streams.len()).contains(&has_rates) {
            let cause = "the streams' rates are their shares of a trial, and only some have one";
            return Err(Error::config(cause, "give a rate to all or to none"));
        }
        let (mut streams, mut sums) = (Vec::new(), [0.0; 3]);
        for stream in &profile.streams {
            let named = |error: Error| error.in_stream(stream.name.as_deref());
            let stream = sizes.into_iter().fold(stream.clone().untimed(), Stream::sizes);
            let lengths = stream.check().and_then(|()| stream.lengths()).map_err(named)?;
            let (bits, bytes) = (mean_wire_bits(&lengths), lengths.iter().sum::<usize>() as f64);
            let share = stream.rate.pace(link)?.map_or(1.0, |pace| pace.packets(bits));
            for (sum, value) in sums.iter_mut().zip([1.0, bits, bytes / lengths.len() as f64]) {
                *sum += share * value;
            }
            streams.push((stream, share));
        }
        let size = (sums[2] / sums[0]).round() as usize + FCS;
        let name = match sizes {
            None => "profile".into(),
            Some(Sizes::Imix) => "imix".into(),
            Some(Sizes::Range(first, last)) if first < last => format!("{first}-{last}"),
            Some(_) => size.to_string(),
        };
        let mut mix = Self { name, size, wire_bits: sums[1] / sums[0], streams };
        let busier = mix.share_of(Direction::Forward).max(mix.share_of(Direction::Reverse));
        mix.streams.iter_mut().for_each(|(_, share)| *share /= busier);
        Ok(mix)
    }

    pub fn share_of(&self, direction: Direction) -> f64 {
        self.streams.iter().filter(|(stream, _)| stream.goes(direction)).map(|it| it.1).sum()
    }

    /// For `duration` at `rate`, or else flat out. With a `count`, it ends after that.
    pub fn profile(&self, rate: Option<f64>, duration: Duration, count: Option<u64>) -> Profile {
        let rate = rate.or((self.streams.len() > 1).then_some(UNREACHABLE));
        let timed = |(stream, share): &(Stream, f64)| {
            let stream =
                stream.clone().rate(rate.map_or(Rate::Max, |it| Rate::Packets(it * share)));
            match count {
                Some(count) => stream.count((count as f64 * share).ceil() as u64),
                None => stream.duration(duration),
            }
        };
        Profile { streams: self.streams.iter().map(timed).collect() }
    }
}
