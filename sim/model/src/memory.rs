//! Registered memory, and the checks on each data segment.

use crate::dma::Region;
use crate::log::Breach;
use crate::slab::Slab;
use ringport_sim_protocol::report::Rule;

/// Ends a short receive list. No region has this key.
pub const END_OF_LIST: u32 = 0x100;
const FIRST_KEY_INDEX: usize = 2;

pub struct Registration {
    pub context: usize,
    pub domain: usize,
    pub key: u32,
    /// The address that descriptors use for the first byte.
    pub base: u64,
    pub region: Region,
    pub writable: bool,
    pub unmapped: bool,
}

/// A pointer in a descriptor.
#[derive(Clone, Copy)]
pub struct Segment {
    pub length: u32,
    pub key: u32,
    pub address: u64,
}

impl Segment {
    pub fn parse(bytes: [u8; 16]) -> Self {
        let all = u128::from_be_bytes(bytes);
        Self { length: (all >> 96) as u32, key: (all >> 64) as u32, address: all as u64 }
    }
}

#[derive(Default)]
pub struct Memory {
    pub registrations: Slab<Registration>,
    /// Varies the low byte of keys, so that a stale key does not name a later region.
    generation: u8,
}

impl Memory {
    pub fn register(&mut self, registration: Registration) -> (usize, u32) {
        let handle = self.registrations.insert(registration);
        self.generation = self.generation.wrapping_add(1);
        let key = ((handle + FIRST_KEY_INDEX) as u32) << 8 | u32::from(self.generation);
        self.registrations[handle].key = key;
        (handle, key)
    }

    /// The memory that `segment` names, for a queue in `domain`.
    #[inline]
    pub fn resolve(
        &self,
        segment: Segment,
        domain: usize,
        write: bool,
    ) -> Result<Region, Box<Breach>> {
        let Segment { length, key, address } = segment;
        let bad_key = |why: &str| Breach::new(Rule::Lkey, format!("key {key:#x} {why}"));
        let found = self.registrations.get((key as usize >> 8).wrapping_sub(FIRST_KEY_INDEX));
        let Some(found) = found.filter(|found| found.key == key) else {
            return Err(bad_key("names no registered memory"));
        };
        if found.domain != domain {
            return Err(bad_key("belongs to another protection domain"));
        } else if write && !found.writable {
            return Err(bad_key("was registered without local write access"));
        } else if found.unmapped {
            return Err(bad_key("names memory that has been unmapped"));
        } else if length == 0 {
            return Err(Breach::new(Rule::Bounds, "a data segment of length 0 means 2 GiB"));
        }
        let (offset, size) = (address.wrapping_sub(found.base), found.region.len() as u64);
        if offset > size || u64::from(length) > size - offset {
            let detail = format!(
                "{length} bytes at {address:#x} are not within the {size} registered at {:#x}",
                found.base
            );
            return Err(Breach::new(Rule::Bounds, detail));
        }
        Ok(found.region.part(offset as usize, length as usize))
    }
}
