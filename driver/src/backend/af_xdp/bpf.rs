//! The XDP program that steers frames to the sockets, and its maps.
//! Everything hangs on descriptors, and so goes when the process does.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::assembly::{Maps, assemble};
use super::selection::Selection;
use crate::linux::bpf::{self, bpf};
use crate::linux::sys::{Socket, checked, owned};

const BPF_MAP_CREATE: i32 = 0;
const BPF_MAP_LOOKUP_ELEM: i32 = 1;
const BPF_MAP_UPDATE_ELEM: i32 = 2;
const BPF_MAP_DELETE_ELEM: i32 = 3;
const BPF_LINK_UPDATE: i32 = 29;

const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_ARRAY_OF_MAPS: u32 = 12;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const BPF_XDP: u32 = 37;
const BPF_F_XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;

#[repr(C)]
struct MapRequest {
    kind: u32,
    key_size: u32,
    value_size: u32,
    entries: u32,
    flags: u32,
    inner_map: u32,
}

#[repr(C)]
struct EntryRequest {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// A map with 32-bit keys. Its values are descriptors, or 64-bit counts in an array.
struct Map(OwnedFd);

impl Map {
    fn new(kind: u32, entries: usize, inner: Option<&Self>) -> io::Result<Self> {
        let (entries, inner_map) = (entries as u32, inner.map_or(0, Self::raw));
        let value_size = if kind == MAP_TYPE_ARRAY { 8 } else { 4 };
        let request = MapRequest { kind, key_size: 4, value_size, entries, flags: 0, inner_map };
        // SAFETY: the request matches, and the result is a new descriptor.
        unsafe { owned(bpf(BPF_MAP_CREATE, &request)) }.map(Self)
    }

    fn raw(&self) -> u32 {
        self.0.as_raw_fd() as u32
    }

    fn set(&self, key: u32, value: Option<&u32>) -> io::Result<()> {
        let address = |word: &u32| std::ptr::from_ref(word) as u64;
        let command = if value.is_some() { BPF_MAP_UPDATE_ELEM } else { BPF_MAP_DELETE_ELEM };
        let (key, value) = (address(&key), value.map_or(0, address));
        let request = EntryRequest { map: self.raw(), padding: 0, key, value, flags: 0 };
        // SAFETY: the request matches, and the key and the value outlive the call.
        checked(unsafe { bpf(command, &request) }).map(drop)
    }

    fn get(&self, key: u32) -> io::Result<u64> {
        let mut found = 0u64;
        let (key, value) = ((&raw const key) as u64, (&raw mut found) as u64);
        let request = EntryRequest { map: self.raw(), padding: 0, key, value, flags: 0 };
        // SAFETY: the request matches, and the kernel writes one value to a live variable.
        checked(unsafe { bpf(BPF_MAP_LOOKUP_ELEM, &request) }).map(|_| found)
    }
}

/// The program and its map from queue to socket. A queue with no socket is left to the kernel.
pub(super) struct Program {
    code: OwnedFd,
    maps: Maps,
    multi_buffer: bool,
    sockets: Map,
    /// Counts the frames that came on a later queue before that had a socket.
    bypassed: Map,
    /// An update to a map of maps returns only when every running BPF program has ended.
    barrier: Map,
    barrier_entry: Map,
}

impl Program {
    /// The interface has `queues` now, and may later have `most_queues`.
    pub fn load(
        (queues, most_queues): (usize, usize),
        selection: &Selection,
        multi_buffer: bool,
    ) -> io::Result<Self> {
        let sockets = Map::new(MAP_TYPE_XSKMAP, most_queues.max(queues), None)?;
        let bypassed = Map::new(MAP_TYPE_ARRAY, 1, None)?;
        let barrier_entry = Map::new(MAP_TYPE_ARRAY, 1, None)?;
        let barrier = Map::new(MAP_TYPE_ARRAY_OF_MAPS, 1, Some(&barrier_entry))?;
        let maps = Maps { sockets: sockets.raw(), queues: queues as u32, bypassed: bypassed.raw() };
        let code = load_code(maps, selection, multi_buffer)?;
        Ok(Self { code, maps, multi_buffer, sockets, bypassed, barrier, barrier_entry })
    }

    /// Swaps what `link` runs, in one step, for a program on the same maps.
    pub fn replace(&self, link: &OwnedFd, selection: &Selection) -> io::Result<()> {
        let code = load_code(self.maps, selection, self.multi_buffer)?;
        let request = [link.as_raw_fd() as u32, code.as_raw_fd() as u32, 0, 0];
        // SAFETY: the request is the link, the new program, no flags and no old program.
        checked(unsafe { bpf(BPF_LINK_UPDATE, &request) }).map(drop)
    }

    /// Attaches it for as long as the returned link is open.
    pub fn attach(&self, interface: u32, native: bool) -> io::Result<OwnedFd> {
        let flags = if native { XDP_FLAGS_DRV_MODE } else { XDP_FLAGS_SKB_MODE };
        bpf::attach(&self.code, interface, BPF_XDP, flags)
    }

    pub fn steer(&self, queue: u32, socket: &Socket) -> io::Result<()> {
        self.sockets.set(queue, Some(&(socket.raw() as u32)))
    }

    /// The frames of later queues that went to the kernel for want of a socket.
    pub fn bypassed(&self) -> io::Result<u64> {
        self.bypassed.get(0)
    }

    /// Once this succeeds, no frame of these queues is on its way to a socket. Closing the sockets
    /// would not show that, since a child process may hold them too.
    pub fn stop_steering(&self, mut queues: impl Iterator<Item = u32>) -> io::Result<()> {
        queues.try_for_each(|queue| self.sockets.set(queue, None))?;
        self.barrier.set(0, Some(&self.barrier_entry.raw()))
    }
}

fn load_code(maps: Maps, selection: &Selection, multi_buffer: bool) -> io::Result<OwnedFd> {
    let flags = if multi_buffer { BPF_F_XDP_HAS_FRAGS } else { 0 };
    bpf::load(PROG_TYPE_XDP, BPF_XDP, flags, &assemble(maps, selection))
}
