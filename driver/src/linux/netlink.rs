//! The netlink client: requests, dumps, notifications and attributes, for any protocol.
//!
//! The kernel has each answer ready before it is read, so nothing here waits. It calls the C
//! library, as libibverbs does, so that a preloaded library sees the two alike.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, iter};

use libc::c_int;
use rustix::net::{bind, netlink::SocketAddrNetlink};

use super::sys::{Socket, checked};

const HEADER: usize = size_of::<libc::nlmsghdr>();
const LONGEST_DATAGRAM: usize = 32_768;

/// A netlink socket.
pub struct Netlink(pub(super) Socket);

/// One message of an answer, or one notification.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// Its type.
    pub kind: u16,
    /// Its `NLM_F_` flags.
    pub flags: u16,
    /// What follows its header.
    pub body: &'a [u8],
}

impl Netlink {
    /// One for this protocol, in the calling thread's namespace.
    pub fn open(protocol: c_int) -> io::Result<Self> {
        Socket::new(libc::AF_NETLINK, protocol).map(Self)
    }

    /// Ioctls work on any socket.
    pub(crate) fn socket(&self) -> &Socket {
        &self.0
    }

    /// The body of the one message of the answer.
    pub fn request(&self, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        self.write(kind, libc::NLM_F_REQUEST, body)?;
        let mut answer = None;
        split(self.read(&mut [0; LONGEST_DATAGRAM])?, &mut |it| answer = Some(it.body.into()))?;
        answer.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// Asks for a change.
    pub fn command(&self, kind: u16, flags: c_int, body: &[u8]) -> io::Result<()> {
        self.write(kind, libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags, body)?;
        split(self.read(&mut [0; 1024])?, &mut |_| {}).map(drop)
    }

    /// The body of each message of the answer.
    pub fn dump(&self, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut bodies = Vec::new();
        self.dump_to(kind, body, |message| bodies.push(message.body.into())).map(|()| bodies)
    }

    /// Hands over each message of the answer as it comes.
    pub fn dump_to(
        &self,
        kind: u16,
        body: &[u8],
        mut take: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        self.write(kind, libc::NLM_F_REQUEST | libc::NLM_F_DUMP, body)?;
        let room = &mut [0; LONGEST_DATAGRAM];
        while !split(self.read(room)?, &mut take)? {}
        Ok(())
    }

    /// Joins groups, and asks for `backlog` bytes in which their notifications can wait.
    pub fn subscribe(&self, groups: &[u32], backlog: c_int) -> io::Result<()> {
        bind(&self.0, &SocketAddrNetlink::new(0, 0))?;
        let reserve = |option| self.0.set(libc::SOL_SOCKET, option, backlog);
        reserve(libc::SO_RCVBUFFORCE).or_else(|_| reserve(libc::SO_RCVBUF))?;
        let join = |&group| self.0.set(libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP, group);
        groups.iter().try_for_each(join)
    }

    /// Hands over up to `most` of the notifications that wait. `ENOBUFS` says that some were lost.
    pub fn notifications(&self, most: usize, mut take: impl FnMut(Message<'_>)) -> io::Result<()> {
        let room = &mut [0; LONGEST_DATAGRAM];
        let read = (0..most).try_for_each(|_| split(self.read(room)?, &mut take).map(drop));
        read.or_else(|it| if it.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(it) })
    }

    /// The type and body of the next notification, or `WouldBlock`.
    pub(crate) fn notification(&self) -> io::Result<(u16, Vec<u8>)> {
        first_message(self.read(&mut [0; LONGEST_DATAGRAM])?).map(|it| (it.kind, it.body.into()))
    }

    fn write(&self, kind: u16, flags: c_int, body: &[u8]) -> io::Result<()> {
        let bytes = message(kind, flags as u16, body);
        // SAFETY: the pointer and length are those of a vector.
        checked(unsafe { libc::send(self.0.raw(), bytes.as_ptr().cast(), bytes.len(), 0) })
            .map(drop)
    }

    fn read<'a>(&self, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let (start, flags) = (room.as_mut_ptr().cast(), libc::MSG_DONTWAIT);
        // SAFETY: the pointer and length are those of a slice.
        let len = checked(unsafe { libc::recv(self.0.raw(), start, room.len(), flags) })?;
        Ok(&room[..len as usize])
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let len = (HEADER + body.len()) as u32;
    [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}

fn first_message(datagram: &[u8]) -> io::Result<Message<'_>> {
    let len = field(datagram, 0).map_or(0, u32::from_ne_bytes) as usize;
    let body = datagram.get(HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
    let [kind, flags] = [4, 6].map(|at| u16::from_ne_bytes([datagram[at], datagram[at + 1]]));
    Ok(Message { kind, flags, body })
}

/// Hands over a datagram's messages, and says whether it ends the dump.
fn split(mut datagram: &[u8], take: &mut impl FnMut(Message<'_>)) -> io::Result<bool> {
    loop {
        let message @ Message { kind, body, .. } = first_message(datagram)?;
        if let libc::NLMSG_DONE | libc::NLMSG_ERROR = kind.into() {
            return match field(body, 0).map(i32::from_ne_bytes) {
                Some(code @ -4095..0) => Err(io::Error::from_raw_os_error(-code)),
                _ => Ok(true),
            };
        }
        take(message);
        datagram = datagram.get((HEADER + body.len()).next_multiple_of(4)..).unwrap_or_default();
        if datagram.is_empty() {
            return Ok(false);
        }
    }
}

/// The `N` bytes at an offset.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// An attribute that is a string.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).split('\0').next().unwrap_or_default().into()
}

/// The type and value of each attribute.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(field(bytes, 0)?));
        let kind = u16::from_ne_bytes(field(bytes, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    })
}

/// An attribute for a request.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len() as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The value of the first attribute of a type.
pub fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_ends_in_any_datagram_and_a_cut_one_is_an_error() {
        let message = |kind: i32, body: &[u8]| message(kind as u16, 0, body);
        let (part, mut bodies) = (message(0x1401, b"abcd"), Vec::new());
        let mut split = |datagram: &[u8]| split(datagram, &mut |it| bodies.push(it.body.to_vec()));
        assert!(!split(&part.repeat(2)).unwrap());
        let last = [part.clone(), message(libc::NLMSG_DONE, &[0; 4])].concat();
        assert!(split(&last).unwrap());
        for kind in [libc::NLMSG_DONE, libc::NLMSG_ERROR] {
            let failed = split(&message(kind, &(-libc::EINVAL).to_ne_bytes()));
            assert_eq!(failed.unwrap_err().raw_os_error(), Some(libc::EINVAL));
        }
        assert!((0..part.len()).all(|len| split(&part[..len]).is_err()));
        assert_eq!(bodies, [b"abcd"; 3]);
    }
}
