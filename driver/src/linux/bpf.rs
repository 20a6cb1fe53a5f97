//! Writing, loading and attaching BPF programs. Each hangs on a descriptor, and goes with that.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::sys::owned;

const BPF_PROG_LOAD: i32 = 5;
const BPF_LINK_CREATE: i32 = 28;

pub(crate) mod opcode {
    pub const LOAD_WORD: u8 = 0x61;
    pub const LOAD_HALF: u8 = 0x69;
    pub const LOAD_BYTE: u8 = 0x71;
    pub const LOAD_WIDE: u8 = 0x18;
    pub const STORE_HALF: u8 = 0x6b;
    pub const STORE_BYTE: u8 = 0x73;
    pub const FILL_BYTE: u8 = 0x72;
    pub const FILL_WIDE: u8 = 0x7a;
    pub const COPY: u8 = 0xbf;
    pub const SET: u8 = 0xb7;
    pub const ADD: u8 = 0x07;
    pub const ADD_REGISTER: u8 = 0x0f;
    pub const AND: u8 = 0x54;
    pub const SHIFT_LEFT: u8 = 0x64;
    pub const SHIFT_RIGHT: u8 = 0x74;
    pub const FROM_BIG_ENDIAN: u8 = 0xdc;
    pub const ADD_ATOMICALLY: u8 = 0xdb;
    pub const ALWAYS: u8 = 0x05;
    pub const IF_AT_LEAST: u8 = 0x35;
    pub const IF_BELOW: u8 = 0xa5;
    pub const IF_ABOVE_REGISTER: u8 = 0x2d;
    pub const IF_IS: u8 = 0x16;
    pub const UNLESS_IS: u8 = 0x56;
    pub const CALL: u8 = 0x85;
    pub const EXIT: u8 = 0x95;
    pub const FILL_HALF: u8 = 0x6a;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: u32,
}

/// The jumps that lead to a place which is yet to come.
#[derive(Default)]
pub(crate) struct Label(pub Vec<usize>);

#[derive(Default)]
pub(crate) struct Code(pub Vec<Instruction>);

impl Code {
    pub fn op(&mut self, code: u8, to: u8, from: u8, offset: i16, value: u32) {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.0.push(Instruction { code, registers, offset, value });
    }

    pub fn jump(&mut self, condition: u8, register: u8, value: u32, to: &mut Label) {
        to.0.push(self.0.len());
        self.op(condition, register, 0, 0, value);
    }

    pub fn place(&mut self, label: Label) {
        label.0.into_iter().for_each(|jump| self.0[jump].offset = (self.0.len() - jump - 1) as i16);
    }
}

#[repr(C)]
struct ProgramRequest {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
    log: [u32; 4],
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    interface: u32,
    attach_kind: u32,
}

#[repr(C)]
struct LinkRequest {
    program: u32,
    interface: u32,
    attach_kind: u32,
    flags: u32,
}

/// # Safety
/// `request` is the one for `command`, and its addresses are of live values.
pub(crate) unsafe fn bpf<T>(command: i32, request: &T) -> i32 {
    // SAFETY: the caller's promise; only a look-up writes to our memory, at its value's address.
    unsafe { libc::syscall(libc::SYS_bpf, command, request, size_of::<T>()) as i32 }
}

pub(crate) fn load(
    kind: u32,
    attach_kind: u32,
    flags: u32,
    instructions: &[Instruction],
) -> io::Result<OwnedFd> {
    let request = ProgramRequest {
        kind,
        count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        licence: c"MIT OR Apache-2.0".as_ptr() as u64,
        log: [0; 4],
        kernel_version: 0,
        flags,
        name: *b"ringport\0\0\0\0\0\0\0\0",
        interface: 0,
        attach_kind,
    };
    // SAFETY: the request matches, its addresses are live, and the result is a new descriptor.
    unsafe { owned(bpf(BPF_PROG_LOAD, &request)) }
}

/// Attaches a program for as long as the returned link is open.
pub(crate) fn attach(
    program: &OwnedFd,
    interface: u32,
    attach_kind: u32,
    flags: u32,
) -> io::Result<OwnedFd> {
    let request =
        LinkRequest { program: program.as_raw_fd() as u32, interface, attach_kind, flags };
    // SAFETY: the request matches, and the result is a new descriptor.
    unsafe { owned(bpf(BPF_LINK_CREATE, &request)) }
}
