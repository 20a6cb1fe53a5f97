//! The descriptors that carry asynchronous events and completion events.

use crate::sys::{self, Fd};
use libc::c_int;

pub const CQ_ERROR: u32 = 0;
pub const DEVICE_FATAL: u32 = 8;
pub const PORT_ACTIVE: u32 = 9;
pub const PORT_ERROR: u32 = 10;

/// A queue of events, each of which starts with the 8 bytes that name its object.
pub struct EventFile {
    /// Gone once the device is removed; the program's reads then end in EIO.
    writer: Option<Fd>,
    /// The program's descriptor.
    pub reader: c_int,
}

impl EventFile {
    pub fn new() -> Result<Self, c_int> {
        let (writer, reader) = sys::socket_pair()?;
        crate::hooks::claim(reader, crate::hooks::Claim::Events)?;
        Ok(Self { writer: Some(writer), reader })
    }

    pub fn post(&self, event: &[u8]) -> bool {
        self.writer.as_ref().is_some_and(|writer| sys::send(writer.0, event))
    }

    pub fn post_async(&self, element: u64, kind: u32) -> bool {
        let mut event = [0; 16];
        event[..8].copy_from_slice(&element.to_ne_bytes());
        event[8..12].copy_from_slice(&kind.to_ne_bytes());
        self.post(&event)
    }

    pub fn hang_up(&mut self) {
        self.writer = None;
    }

    /// Takes back the unread events of an object, as the kernel does on destroy, and counts them.
    pub fn withdraw(&self, element: u64) -> u32 {
        let mut buffer = [0; 16];
        let next =
            || sys::receive(self.reader, &mut buffer).map(|length| buffer[..length].to_vec());
        let (withdrawn, kept): (Vec<Vec<u8>>, Vec<Vec<u8>>) =
            std::iter::from_fn(next).partition(|event| event.starts_with(&element.to_ne_bytes()));
        for event in kept {
            self.post(&event);
        }
        withdrawn.len() as u32
    }
}
