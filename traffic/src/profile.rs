//! Streams that are sent together.

use std::collections::HashSet;

use crate::error::{Error, Result};
use crate::stream::{Direction, Stream};

/// Up to 1,024 streams that one run sends at once, and reports each by its name.
#[derive(Clone, Debug)]
pub struct Profile {
    pub(crate) streams: Vec<Stream>,
}

impl Profile {
    /// The most streams in one.
    pub const MOST_STREAMS: usize = 1024;

    /// Refuses none, too many, two of one name, and any that fails its [check](Stream::check).
    pub fn new(streams: impl IntoIterator<Item = Stream>) -> Result<Self> {
        let streams = Vec::from_iter(streams.into_iter().take(Self::MOST_STREAMS + 1));
        if !(1..=Self::MOST_STREAMS).contains(&streams.len()) {
            return Err(Error::config("a profile has no streams or too many", "give 1 to 1,024"));
        }
        let mut names = HashSet::new();
        for stream in &streams {
            if !names.insert(stream.title()) {
                let cause = format!("two streams are named `{}`", stream.title());
                return Err(Error::config(cause, "give each a name of its own"));
            }
            stream.check().map_err(|error| error.in_stream(stream.name.as_deref()))?;
        }
        Ok(Self { streams })
    }

    /// Whether any of its streams goes this way.
    pub fn goes(&self, direction: Direction) -> bool {
        self.streams.iter().any(|stream| stream.goes(direction))
    }
}

impl From<Stream> for Profile {
    fn from(stream: Stream) -> Self {
        Self { streams: vec![stream] }
    }
}
