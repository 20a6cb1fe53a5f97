//! Classic capture files, written and read with no help from the driver.

use std::fs;
use std::path::Path;

/// Ethernet frames, each with its time in nanoseconds.
pub fn write_timed(path: impl AsRef<Path>, frames: impl IntoIterator<Item = (u64, Vec<u8>)>) {
    let mut file = [0xa1b2_3c4d, 2 | 4 << 16, 0, 0, 262_144, 1].map(u32::to_le_bytes).concat();
    for (time, frame) in frames {
        let (seconds, nanos, len) =
            (time / 1_000_000_000, time % 1_000_000_000, frame.len() as u32);
        file.extend([seconds as u32, nanos as u32, len, len].map(u32::to_le_bytes).concat());
        file.extend(frame);
    }
    fs::write(path, file).unwrap();
}

/// A microsecond apart.
pub fn write(path: impl AsRef<Path>, frames: &[Vec<u8>]) {
    write_timed(path, (1..).map(|micros| 1000 * micros).zip(frames.iter().cloned()));
}

/// Of a little-endian file with times in nanoseconds.
pub fn read_timed(path: impl AsRef<Path>) -> Vec<(u64, Vec<u8>)> {
    let (file, mut frames) = (fs::read(path).unwrap(), Vec::new());
    assert_eq!(file[..4], 0xa1b2_3c4d_u32.to_le_bytes());
    let mut rest = &file[24..];
    while let Some((head, after)) = rest.split_first_chunk::<16>() {
        let [seconds, nanos, kept] =
            [0, 1, 2].map(|at| u64::from(u32::from_le_bytes(head.as_chunks().0[at])));
        let frame;
        (frame, rest) = after.split_at(kept as usize);
        frames.push((seconds * 1_000_000_000 + nanos, frame.to_vec()));
    }
    frames
}

pub fn read(path: impl AsRef<Path>) -> Vec<Vec<u8>> {
    read_timed(path).into_iter().map(|(_, frame)| frame).collect()
}
