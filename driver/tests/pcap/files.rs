//! Makes capture files, sharing nothing with the port's own writer.

use std::io::Write;

use tempfile::NamedTempFile;

pub const MICRO: u32 = 0xa1b2c3d4;
pub const NANO: u32 = 0xa1b23c4d;
pub const MODIFIED: u32 = 0xa1b2cd34;

#[derive(Clone, Default)]
pub struct Capture {
    pub bytes: Vec<u8>,
    big: bool,
    magic: u32,
}

impl Capture {
    fn number(&self, value: u64, width: usize) -> Vec<u8> {
        let mut bytes = value.to_le_bytes()[..width].to_vec();
        if self.big {
            bytes.reverse();
        }
        bytes
    }

    fn fields(&self, fields: &[(u64, usize)]) -> Vec<u8> {
        fields.iter().flat_map(|&(value, width)| self.number(value, width)).collect()
    }

    pub fn pcap(magic: u32, big: bool, link: u64) -> Self {
        let empty = Self { bytes: Vec::new(), big, magic };
        let header = [(magic.into(), 4), (2, 2), (4, 2), (0, 8), (262_144, 4), (link, 4)];
        Self { bytes: empty.fields(&header), ..empty }
    }

    pub fn record(mut self, seconds: u64, fraction: u64, data: &[u8], wire: usize) -> Self {
        let header = [seconds, fraction, data.len() as u64, wire as u64].map(|value| (value, 4));
        self.bytes.extend(self.fields(&header));
        self.bytes.extend(if self.magic == MODIFIED { &[9; 8][..] } else { &[] });
        self.bytes.extend(data);
        self
    }

    pub fn whole(self, data: &[u8]) -> Self {
        self.record(1, 0, data, data.len())
    }

    pub fn pcapng(big: bool) -> Self {
        Self::default().section(big)
    }

    pub fn block(mut self, kind: u64, fields: &[(u64, usize)], rest: &[u8]) -> Self {
        let mut body = [&self.fields(fields), rest].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let size = self.number(body.len() as u64 + 12, 4);
        self.bytes.extend([self.number(kind, 4), size.clone(), body, size].concat());
        self
    }

    pub fn section(self, big: bool) -> Self {
        Self { big, ..self }.block(0x0a0d0d0a, &[(0x1a2b3c4d, 4), (1, 2), (0, 2), (!0, 8)], &[])
    }

    /// Each option is a code, a value and its width.
    pub fn interface(self, link: u64, snap_len: u64, options: &[(u64, u64, usize)]) -> Self {
        let mut rest = Vec::new();
        for &(code, value, width) in options {
            rest.extend(self.fields(&[(code, 2), (width as u64, 2), (value, width)]));
            rest.resize(rest.len().next_multiple_of(4), 0);
        }
        self.block(1, &[(link, 2), (0, 2), (snap_len, 4)], &rest)
    }

    pub fn packet(self, interface: u64, ticks: u64, data: &[u8]) -> Self {
        let len = data.len() as u64;
        self.block(6, &[interface, ticks >> 32, ticks, len, len].map(|value| (value, 4)), data)
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A file whose name says nothing of its format.
pub fn saved(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}
