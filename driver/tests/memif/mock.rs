//! A peer that says and writes whatever a test tells it to. It shares no code with the port.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::*;

use crate::{End, until};

pub const ACK: u8 = 1;
pub const HELLO: u8 = 2;
pub const CONNECT: u8 = 6;
pub const CONNECTED: u8 = 7;
pub const DISCONNECT: u8 = 8;
pub const NEXT: u16 = 1;

/// The mock client's memory: two rings of `SLOTS`, then room for buffers.
pub const SLOTS: u16 = 16;
pub const BUFFERS: u32 = 4096;
pub const REGION_SIZE: u32 = 128 << 10;

pub type Message = (Vec<u8>, Option<OwnedFd>);

/// Each field is an offset, a width and a value.
pub fn message(kind: u8, fields: &[(usize, usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; 128];
    bytes[0] = kind;
    fields.iter().for_each(|&field| set(&mut bytes, field));
    bytes
}

pub fn set(bytes: &mut [u8], (at, width, value): (usize, usize, u64)) {
    bytes[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
}

pub fn memory(size: u32, sealed: bool) -> File {
    let file =
        File::from(memfd_create("mock", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap());
    file.set_len(size.into()).unwrap();
    if sealed {
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    }
    for ring in [0, 1024] {
        file.write_all_at(&0x3e31f20u32.to_le_bytes(), ring).unwrap();
    }
    file
}

/// All that a well-behaved client says, in order.
pub fn client_script(memory: &File) -> Vec<Message> {
    let ring = |to_server, offset| {
        let fields = [(2, 2, to_server), (8, 4, offset), (12, 1, SLOTS.ilog2().into())];
        (message(5, &fields), Some(eventfd(0, EventfdFlags::CLOEXEC).unwrap()))
    };
    vec![
        (message(3, &[(2, 2, 0x200)]), None),
        (message(4, &[(4, 8, REGION_SIZE.into())]), Some(memory.try_clone().unwrap().into())),
        ring(1, 0),
        ring(0, 1024),
        (message(CONNECT, &[]), None),
    ]
}

pub fn hello() -> Vec<u8> {
    message(HELLO, &[(34, 2, 0x200), (36, 2, 0x200), (38, 2, 255), (44, 1, SLOTS.ilog2().into())])
}

pub struct Socket(pub OwnedFd);

impl Socket {
    fn new() -> Self {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Self(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap())
    }

    pub fn connect(path: &Path) -> Self {
        let socket = Self::new();
        connect(&socket.0, &SocketAddrUnix::new(path).unwrap()).unwrap();
        socket
    }

    pub fn listen(path: &Path) -> Self {
        let socket = Self::new();
        bind(&socket.0, &SocketAddrUnix::new(path).unwrap()).unwrap();
        listen(&socket.0, 8).unwrap();
        socket
    }

    pub fn accept(&self, port: &End) -> Self {
        let mut accepted = None;
        until("a client", || {
            port.is_up();
            accepted = accept_with(&self.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok();
            accepted.is_some()
        });
        Self(accepted.unwrap())
    }

    /// The port may have hung up already, so a failure is no error.
    pub fn say(&self, (bytes, file): &Message) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, file) =
            (SendAncillaryBuffer::new(&mut space), file.as_ref().map(AsFd::as_fd));
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let _ = sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
    }

    /// Keeps `port` going until it says something.
    pub fn hear(&self, port: &End) -> Message {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), vec![0; 128]);
        until("a message", || {
            port.is_up();
            let into = &mut [IoSliceMut::new(&mut bytes)];
            let heard = recvmsg(&self.0, into, &mut control, RecvFlags::CMSG_CLOEXEC);
            heard.inspect(|heard| assert_eq!(heard.bytes, 128)).is_ok()
        });
        let file = control.drain().find_map(|item| match item {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        (bytes, file)
    }

    /// Says each message in turn, and returns the first answer that is not ACK.
    pub fn ask(&self, port: &End, script: &[Message]) -> Vec<u8> {
        assert_eq!(self.hear(port).0[0], HELLO);
        let answer = |message| {
            self.say(message);
            self.hear(port).0
        };
        script.iter().map(answer).find(|answer| answer[0] != ACK).unwrap_or(message(ACK, &[]))
    }
}

/// The end of a connection that other tests' children cannot hold open while they start.
impl Drop for Socket {
    fn drop(&mut self) {
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// A ring, reached through its file.
pub struct Ring {
    memory: File,
    offset: u64,
}

impl Ring {
    pub fn set_head(&self, value: u16) {
        self.memory.write_all_at(&value.to_le_bytes(), self.offset + 6).unwrap();
    }

    pub fn set_tail(&self, value: u16) {
        self.memory.write_all_at(&value.to_le_bytes(), self.offset + 64).unwrap();
    }

    fn number(&self, at: u64, width: usize) -> u32 {
        let mut bytes = [0; 4];
        self.memory.read_exact_at(&mut bytes[..width], self.offset + at).unwrap();
        u32::from_le_bytes(bytes)
    }

    pub fn flags(&self) -> u16 {
        self.number(4, 2) as u16
    }

    pub fn head(&self) -> u16 {
        self.number(6, 2) as u16
    }

    pub fn tail(&self) -> u16 {
        self.number(64, 2) as u16
    }

    pub fn describe(&self, position: u16, (flags, region, len, offset): (u16, u16, u32, u32)) {
        let mut bytes = [0; 16];
        let fields = [
            (0, 2, flags.into()),
            (2, 2, region.into()),
            (4, 4, len.into()),
            (8, 4, offset.into()),
        ];
        fields.into_iter().for_each(|field| set(&mut bytes, field));
        let at = self.offset + 128 + 16 * u64::from(position % SLOTS);
        self.memory.write_all_at(&bytes, at).unwrap();
    }

    /// Flags, region, length and offset.
    pub fn descriptor(&self, position: u16) -> (u16, u16, u32, u32) {
        let field =
            |at: u64, width| self.number(128 + 16 * u64::from(position % SLOTS) + at, width);
        (field(0, 2) as u16, field(2, 2) as u16, field(4, 4), field(8, 4))
    }
}

/// A mock that has finished its handshake.
pub struct Peer {
    pub socket: Socket,
    /// The last region.
    pub memory: File,
    pub to_server: Ring,
    pub to_client: Ring,
}

impl Peer {
    /// Connects to our server, with all counters at `start`.
    pub fn client(server: &End, path: &Path, start: u16) -> Self {
        let (socket, memory) = (Socket::connect(path), memory(REGION_SIZE, true));
        let [to_server, to_client] = [0, 1024].map(|offset| {
            let ring = Ring { memory: memory.try_clone().unwrap(), offset };
            ring.set_head(start);
            ring.set_tail(start);
            ring
        });
        assert_eq!(socket.ask(server, &client_script(&memory))[0], CONNECTED);
        Self { socket, memory, to_server, to_client }
    }

    /// Accepts our client.
    pub fn server(client: &End, listener: &Socket) -> Self {
        let (socket, mut regions, mut offsets) = (listener.accept(client), Vec::new(), Vec::new());
        socket.say(&(hello(), None));
        loop {
            match socket.hear(client) {
                (bytes, _) if bytes[0] == CONNECT => break,
                (bytes, Some(file)) if bytes[0] == 4 => regions.push(File::from(file)),
                (bytes, Some(_)) => {
                    offsets.push(u32::from_le_bytes(bytes[8..12].try_into().unwrap()))
                }
                _ => {}
            }
            socket.say(&(message(ACK, &[]), None));
        }
        socket.say(&(message(CONNECTED, &[]), None));
        assert!(client.is_up());
        let ring = |at: usize| Ring {
            memory: regions[0].try_clone().unwrap(),
            offset: offsets[at].into(),
        };
        Self { to_server: ring(0), to_client: ring(1), socket, memory: regions.pop().unwrap() }
    }

    pub fn write(&self, offset: u32, bytes: &[u8]) {
        self.memory.write_all_at(bytes, offset.into()).unwrap();
    }

    pub fn read(&self, offset: u32, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.memory.read_exact_at(&mut bytes, offset.into()).unwrap();
        bytes
    }
}

pub fn reason(answer: &[u8]) -> String {
    assert_eq!(answer[0], DISCONNECT);
    String::from_utf8_lossy(&answer[6..]).trim_end_matches('\0').into()
}
