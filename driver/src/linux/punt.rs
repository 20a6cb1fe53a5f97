//! Handing a frame that a port took back to the kernel, as if it had just arrived.
//!
//! The frame is sent on the interface to a made-up address. A program on the way out turns it round,
//! and one on the way in puts the interface's address back. Until then no port takes it again, since
//! it is not to theirs. So no second interface is needed, and nothing outlives the process.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::Interface;
use super::bpf::opcode::*;
use super::bpf::{self, Code, Label};
use super::sys::{During, Socket};
use crate::{MacAddr, Packet, Result};

const PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
/// Ahead of any other program.
const BPF_F_BEFORE: u32 = 1 << 3;
const BPF_F_INGRESS: u32 = 1;
const TCX_NEXT: u32 = u32::MAX;
const TCX_DROP: u32 = 2;

// Helpers, and offsets in the context.
const REDIRECT: u32 = 23;
const SKB_CHANGE_TYPE: u32 = 32;
const DATA: i16 = 76;
const DATA_END: i16 = 80;

// Registers.
const RESULT: u8 = 0;
const FIRST: u8 = 1;
const SECOND: u8 = 2;
const FRAME: u8 = 3;
const FRAME_END: u8 = 4;
const SCRATCH: u8 = 5;

const ADDRESS: usize = 6;

/// The way to the kernel for the frames to one interface's address. It needs Linux 6.6.
pub struct Punt {
    socket: Socket,
    disguise: MacAddr,
    _links: [OwnedFd; 2],
}

impl Punt {
    /// With `withholds`, the kernel gets frames to the interface's address in no other way.
    pub fn open(interface: &str, withholds: bool) -> Result<Self> {
        let Interface { index, mac, .. } = Interface::find(interface)?;
        let (socket, disguise) = (Socket::packet()?, MacAddr::random());
        socket.bind_packet(index, 0)?;
        let attach = |hook, code: Code| {
            let program = bpf::load(PROG_TYPE_SCHED_CLS, hook, 0, &code.0);
            let link = program.and_then(|program| bpf::attach(&program, index, hook, BPF_F_BEFORE));
            link.during("attach the programs that pass frames to the kernel").map_err(|error| {
                error.with_remedy(
                    "use Linux 6.6 or later, with CAP_BPF and CAP_NET_ADMIN outside any user namespace",
                )
            })
        };
        let outward = attach(BPF_TCX_EGRESS, turning_round(disguise, index))?;
        let inward = attach(BPF_TCX_INGRESS, letting_in(disguise, mac, withholds))?;
        Ok(Self { socket, disguise, _links: [outward, inward] })
    }

    /// Runs the kernel's receive path on the calling thread.
    pub fn send(&self, packet: &Packet) -> io::Result<()> {
        let rest = packet.data().get(ADDRESS..).ok_or(io::ErrorKind::InvalidInput)?;
        let parts = [&self.disguise.0[..], rest].into_iter().chain(packet.segments().skip(1));
        let parts: Vec<IoSlice<'_>> = parts.map(IoSlice::new).collect();
        sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::DONTWAIT)?;
        Ok(())
    }
}

fn halves(MacAddr(bytes): MacAddr) -> impl Iterator<Item = (i16, u32)> {
    [0, 2, 4]
        .into_iter()
        .map(move |at| (at as i16, u16::from_ne_bytes([bytes[at], bytes[at + 1]]).into()))
}

/// Goes on only with a frame to `mac`.
fn only_to(code: &mut Code, mac: MacAddr, otherwise: &mut Label) {
    code.op(LOAD_WORD, FRAME, FIRST, DATA, 0);
    code.op(LOAD_WORD, FRAME_END, FIRST, DATA_END, 0);
    code.op(COPY, SCRATCH, FRAME, 0, 0);
    code.op(ADD, SCRATCH, 0, 0, ADDRESS as u32);
    otherwise.0.push(code.0.len());
    code.op(IF_ABOVE_REGISTER, SCRATCH, FRAME_END, 0, 0);
    for (at, half) in halves(mac) {
        code.op(LOAD_HALF, SCRATCH, FRAME, at, 0);
        code.jump(UNLESS_IS, SCRATCH, half, otherwise);
    }
}

fn finish(code: &mut Code, verdict: u32) {
    code.op(SET, RESULT, 0, 0, verdict);
    code.op(EXIT, 0, 0, 0, 0);
}

fn turning_round(disguise: MacAddr, interface: u32) -> Code {
    let (mut code, mut other) = (Code::default(), Label::default());
    only_to(&mut code, disguise, &mut other);
    code.op(SET, FIRST, 0, 0, interface);
    code.op(SET, SECOND, 0, 0, BPF_F_INGRESS);
    code.op(CALL, 0, 0, 0, REDIRECT);
    code.op(EXIT, 0, 0, 0, 0);
    code.place(other);
    finish(&mut code, TCX_NEXT);
    code
}

fn letting_in(disguise: MacAddr, own: MacAddr, withholds: bool) -> Code {
    let (mut code, mut undisguised, mut other) = Default::default();
    only_to(&mut code, disguise, &mut undisguised);
    halves(own).for_each(|(at, half)| code.op(FILL_HALF, FRAME, 0, at, half));
    code.op(SET, SECOND, 0, 0, libc::PACKET_HOST.into());
    code.op(CALL, 0, 0, 0, SKB_CHANGE_TYPE);
    finish(&mut code, TCX_NEXT);
    code.place(undisguised);
    if withholds {
        only_to(&mut code, own, &mut other);
        finish(&mut code, TCX_DROP);
    }
    code.place(other);
    finish(&mut code, TCX_NEXT);
    code
}
