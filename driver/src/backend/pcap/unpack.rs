//! The compressed formats that Wireshark reads.

use std::io::{self, BufRead, BufReader, Read};

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub type Stream = Box<dyn Read + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Gzip,
    Zstd,
    Lz4,
}

impl Packing {
    pub const ENDINGS: [(&str, Self); 3] =
        [("gz", Self::Gzip), ("zst", Self::Zstd), ("lz4", Self::Lz4)];

    pub fn of_magic(magic: &[u8]) -> Option<Self> {
        match magic {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // pzstd starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Some(Self::Zstd),
            [0x04, 0x22, 0x4d, 0x18] => Some(Self::Lz4),
            _ => None,
        }
    }

    pub fn program(self) -> &'static str {
        ["gzip", "zstd", "lz4"][self as usize]
    }

    /// Whether its decoder can go on after a pipe ran dry.
    pub fn can_wait(self) -> bool {
        self == Self::Gzip
    }

    pub fn unpack(self, packed: impl Read + Send + 'static) -> Stream {
        match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Zstd => Box::new(Zstd {
                packed: BufReader::new(packed),
                frame: FrameDecoder::new(),
                is_open: false,
            }),
            Self::Lz4 => Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(BufReader::new(packed)))),
        }
    }
}

/// Each crate stops at the end of a frame, and a file may have several.
struct Lz4<R: Read>(lz4_flex::frame::FrameDecoder<BufReader<R>>);

impl<R: Read> Read for Lz4<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(out)?;
            if count > 0 || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
        }
    }
}

struct Zstd<R> {
    packed: BufReader<R>,
    frame: FrameDecoder,
    is_open: bool,
}

impl<R: Read> Read for Zstd<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            let stepped = if self.is_open && !self.frame.is_finished() {
                self.frame
                    .decode_blocks(&mut self.packed, BlockDecodingStrategy::UptoBlocks(1))
                    .map(drop)
            } else if self.is_open
                && self
                    .frame
                    .get_checksum_from_data()
                    .is_some_and(|it| Some(it) != self.frame.get_calculated_checksum())
            {
                return Err(io::Error::other("its checksum is wrong"));
            } else if self.packed.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                let begun = self.frame.reset(&mut self.packed);
                self.is_open = begun.is_ok();
                begun
            };
            match stepped {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    io::copy(&mut (&mut self.packed).take(length.into()), &mut io::sink())?;
                }
                Err(_) if self.packed.fill_buf()?.is_empty() => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                other => other.map_err(io::Error::other)?,
            }
        }
        self.frame.read(out)
    }
}
