//! The XDP program's code, assembled here so that building needs no BPF toolchain.
//!
//! It copies a frame's fields to a key on its stack, compares that with each pattern of the
//! selection, and redirects on the first match. All else goes to the kernel.

use super::selection::{Comparison, Selection, at, reads_headers};
use crate::common::headers::{CUSTOMER_TAG, IPV4, IPV6, SERVICE_TAG, TCP, UDP};
use crate::linux::bpf::opcode::*;
use crate::linux::bpf::{Code, Instruction, Label};

// Registers. The context stays in the first.
const CONTEXT: u8 = 1;
const HEADER: u8 = 2;
const FRAME_END: u8 = 3;
const VALUE: u8 = 4;
const SCRATCH: u8 = 5;
const STACK: u8 = 10;

// Offsets in the context.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const QUEUE: i16 = 16;

const IS_MAP: u8 = 1;
const IS_MAP_VALUE: u8 = 2;
const REDIRECT_MAP: u32 = 51;
const XDP_PASS: u32 = 2;
const IPV6_EXTENSIONS: [u32; 4] = [0, 43, 44, 60];

/// The descriptors of a program's maps, and how many queues had a socket from the start.
#[derive(Clone, Copy)]
pub(super) struct Maps {
    pub sockets: u32,
    pub queues: u32,
    pub bypassed: u32,
}

fn in_key(at: usize) -> i16 {
    at as i16 - at::END as i16
}

/// A big-endian field as a load gives it.
fn loaded(field: u16) -> u32 {
    field.to_be().into()
}

impl Code {
    /// Goes to `short` unless the frame has `len` bytes from the header on.
    fn need(&mut self, len: u32, short: &mut Label) {
        self.op(COPY, SCRATCH, HEADER, 0, 0);
        self.op(ADD, SCRATCH, 0, 0, len);
        short.0.push(self.0.len());
        self.op(IF_ABOVE_REGISTER, SCRATCH, FRAME_END, 0, 0);
    }

    /// In halves, since a frame is aligned to two bytes only. The last is left in `VALUE`.
    fn copy(&mut self, from: usize, to: usize, len: usize) {
        for half in (0..len).step_by(2) {
            self.op(LOAD_HALF, VALUE, HEADER, (from + half) as i16, 0);
            self.op(STORE_HALF, STACK, VALUE, in_key(to + half), 0);
        }
    }

    fn copy_byte(&mut self, from: i16, to: usize) {
        self.op(LOAD_BYTE, VALUE, HEADER, from, 0);
        self.op(STORE_BYTE, STACK, VALUE, in_key(to), 0);
    }

    /// Fills the key after the addresses. Goes to `unknown` for what only software can parse.
    fn parse(&mut self, unknown: &mut Label) {
        let [mut untagged, mut ipv6, mut transport, mut done] = Default::default();
        for tag in 0..3 {
            let (mut customer, mut service) = Default::default();
            self.need(14, unknown);
            self.copy(12, at::ETHERTYPE, 2);
            self.jump(
                IF_IS,
                VALUE,
                loaded(CUSTOMER_TAG),
                if tag == 2 { unknown } else { &mut customer },
            );
            self.jump(
                IF_IS,
                VALUE,
                loaded(SERVICE_TAG),
                if tag == 2 { unknown } else { &mut service },
            );
            if tag < 2 {
                self.jump(ALWAYS, 0, 0, &mut untagged);
                self.place(customer);
                if tag == 0 {
                    self.need(16, unknown);
                    self.copy(14, at::TAG, 2);
                    self.op(FILL_BYTE, STACK, 0, in_key(at::HAS_TAG), 1);
                }
                self.place(service);
                self.op(ADD, HEADER, 0, 0, 4);
            }
        }
        self.place(untagged);
        self.op(ADD, HEADER, 0, 0, 14);
        self.jump(IF_IS, VALUE, loaded(IPV6), &mut ipv6);
        self.jump(UNLESS_IS, VALUE, loaded(IPV4), &mut done);
        self.parse_ipv4(unknown, &mut done);
        self.jump(ALWAYS, 0, 0, &mut transport);
        self.place(ipv6);
        self.parse_ipv6(unknown);
        self.place(transport);
        self.parse_ports(&mut done);
        self.place(done);
    }

    fn parse_ipv4(&mut self, unknown: &mut Label, fragment: &mut Label) {
        self.need(20, unknown);
        self.copy(12, at::SRC_IP, 4);
        self.copy(16, at::DST_IP, 4);
        self.copy_byte(1, at::TOS);
        self.copy_byte(9, at::PROTOCOL);
        self.op(LOAD_BYTE, SCRATCH, HEADER, 0, 0);
        self.jump(IF_BELOW, SCRATCH, 0x45, unknown);
        self.jump(IF_AT_LEAST, SCRATCH, 0x50, unknown);
        self.op(LOAD_HALF, VALUE, HEADER, 6, 0);
        self.op(AND, VALUE, 0, 0, loaded(0x3fff));
        self.jump(UNLESS_IS, VALUE, 0, fragment);
        self.op(AND, SCRATCH, 0, 0, 0xf);
        self.op(SHIFT_LEFT, SCRATCH, 0, 0, 2);
        self.op(ADD_REGISTER, HEADER, SCRATCH, 0, 0);
    }

    fn parse_ipv6(&mut self, unknown: &mut Label) {
        self.need(40, unknown);
        self.copy(8, at::SRC_IP, 32);
        self.op(LOAD_HALF, VALUE, HEADER, 0, 0);
        self.op(FROM_BIG_ENDIAN, VALUE, 0, 0, 16);
        self.op(SHIFT_RIGHT, VALUE, 0, 0, 4);
        self.op(STORE_BYTE, STACK, VALUE, in_key(at::TOS), 0);
        self.op(SHIFT_RIGHT, VALUE, 0, 0, 8);
        self.jump(UNLESS_IS, VALUE, 6, unknown);
        self.copy_byte(6, at::PROTOCOL);
        IPV6_EXTENSIONS.into_iter().for_each(|next| self.jump(IF_IS, VALUE, next, unknown));
        self.op(ADD, HEADER, 0, 0, 40);
    }

    fn parse_ports(&mut self, none: &mut Label) {
        let mut udp = Label::default();
        self.op(LOAD_BYTE, VALUE, STACK, in_key(at::PROTOCOL), 0);
        self.jump(IF_IS, VALUE, UDP.into(), &mut udp);
        self.jump(UNLESS_IS, VALUE, TCP.into(), none);
        self.need(20, none);
        self.place(udp);
        self.need(8, none);
        self.copy(0, at::PORTS, 4);
        self.op(FILL_BYTE, STACK, 0, in_key(at::HAS_PORTS), 1);
    }

    fn compare(&mut self, comparisons: &[Comparison], matched: &mut Label) {
        let mut differs = Label::default();
        for &Comparison { at, mask, value } in comparisons {
            self.op(LOAD_WORD, VALUE, STACK, in_key(at), 0);
            self.op(AND, VALUE, 0, 0, mask);
            self.jump(UNLESS_IS, VALUE, value, &mut differs);
        }
        self.jump(ALWAYS, 0, 0, matched);
        self.place(differs);
    }

    /// Goes on for a frame that is taken, and leaves the others to the kernel.
    fn select(&mut self, taken: &[Vec<Comparison>]) {
        let (mut pass, mut matched) = Default::default();
        let (deep, shallow): (Vec<_>, Vec<_>) = taken.iter().partition(|all| reads_headers(all));
        self.op(LOAD_WORD, HEADER, CONTEXT, DATA, 0);
        self.op(LOAD_WORD, FRAME_END, CONTEXT, DATA_END, 0);
        self.need(12, &mut pass);
        self.copy(0, 0, 12);
        shallow.into_iter().for_each(|all| self.compare(all, &mut matched));
        if !deep.is_empty() {
            for at in (at::SRC_IP..at::END).step_by(8) {
                self.op(FILL_WIDE, STACK, 0, in_key(at), 0);
            }
            (at::TAG..at::SRC_IP).for_each(|at| self.op(FILL_BYTE, STACK, 0, in_key(at), 0));
            self.parse(&mut pass);
            deep.into_iter().for_each(|all| self.compare(all, &mut matched));
        }
        self.place(pass);
        self.op(SET, 0, 0, 0, XDP_PASS);
        self.op(EXIT, 0, 0, 0, 0);
        self.place(matched);
    }

    fn redirect(&mut self, maps: Maps) {
        let (mut later_queue, mut has_socket) = Default::default();
        self.op(LOAD_WORD, 2, CONTEXT, QUEUE, 0);
        self.load_map(IS_MAP, maps.sockets);
        self.op(SET, 3, 0, 0, XDP_PASS);
        self.jump(IF_AT_LEAST, 2, maps.queues, &mut later_queue);
        self.op(CALL, 0, 0, 0, REDIRECT_MAP);
        self.op(EXIT, 0, 0, 0, 0);
        self.place(later_queue);
        self.op(CALL, 0, 0, 0, REDIRECT_MAP);
        self.jump(UNLESS_IS, 0, XDP_PASS, &mut has_socket);
        self.load_map(IS_MAP_VALUE, maps.bypassed);
        self.op(SET, 2, 0, 0, 1);
        self.op(ADD_ATOMICALLY, 1, 2, 0, 0);
        self.place(has_socket);
        self.op(EXIT, 0, 0, 0, 0);
    }

    /// Into register 1.
    fn load_map(&mut self, kind: u8, map: u32) {
        self.op(LOAD_WIDE, 1, kind, 0, map);
        self.op(0, 0, 0, 0, 0);
    }
}

pub(super) fn assemble(maps: Maps, Selection { taken, .. }: &Selection) -> Vec<Instruction> {
    let mut code = Code::default();
    // The verifier refuses code that cannot be reached.
    if !taken.iter().any(Vec::is_empty) {
        code.select(taken);
    }
    if !taken.is_empty() {
        code.redirect(maps);
    }
    code.0
}
