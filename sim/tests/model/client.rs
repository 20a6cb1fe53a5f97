//! Calls into client.c and libibverbs, and raw access to rings.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

/// Calls a C function whose arguments are all words, and gives the word that it returns.
macro_rules! word {
    ($name:ident($($argument:expr),*)) => {
        $crate::client::call(stringify!($name), &[$($argument as usize),*])
    };
}

/// The same, for a function that returns an `int`.
macro_rules! int {
    ($name:ident($($argument:expr),*)) => {
        word!($name($($argument),*)) as i32
    };
}

/// The same, for a function that returns an object or sets errno.
macro_rules! object {
    ($name:ident($($argument:expr),*)) => {
        match word!($name($($argument),*)) {
            0 => Err(std::io::Error::last_os_error().raw_os_error().unwrap()),
            object => Ok(object),
        }
    };
}

pub fn call(name: &str, arguments: &[usize]) -> usize {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    let mut words = [0; 6];
    words[..arguments.len()].copy_from_slice(arguments);
    let name = CString::new(name).unwrap();
    // SAFETY: the functions take up to six words, and the tests pass what each one needs.
    unsafe {
        let library =
            *LIBRARY.get_or_init(|| libc::dlopen(compile().as_ptr(), libc::RTLD_NOW) as usize);
        let function = libc::dlsym(library as *mut _, name.as_ptr());
        assert!(library != 0 && !function.is_null(), "no function {name:?}");
        let function: extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize =
            std::mem::transmute(function);
        function(words[0], words[1], words[2], words[3], words[4], words[5])
    }
}

fn compile() -> CString {
    let mut hasher = DefaultHasher::new();
    include_str!("client.c").hash(&mut hasher);
    let library =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("client-{:x}.so", hasher.finish()));
    if !library.exists() {
        let partial = library.with_extension(std::process::id().to_string());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/model/client.c");
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-Wall", source, "-libverbs", "-lmlx5", "-o"])
            .arg(&partial);
        assert!(
            compiler.status().expect("a C compiler").success(),
            "the client needs libibverbs-dev"
        );
        std::fs::rename(partial, &library).unwrap();
    }
    CString::new(library.to_str().unwrap()).unwrap()
}

pub fn peek(address: usize, length: usize) -> Vec<u8> {
    // SAFETY: the tests read only their own buffers and rings.
    unsafe { std::slice::from_raw_parts(address as *const u8, length).to_vec() }
}

pub fn poke(address: usize, bytes: &[u8]) {
    // SAFETY: the tests write only their own buffers, rings and registers.
    unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
}

pub fn map(length: usize) -> usize {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel chooses the address.
    unsafe {
        libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
            as usize
    }
}

pub fn unmap(address: usize, length: usize) {
    // SAFETY: the range is from `map`, and the caller is done with it.
    assert_eq!(unsafe { libc::munmap(address as *mut _, length) }, 0);
}

pub fn is_readable(fd: usize) -> bool {
    let mut entry = libc::pollfd { fd: fd as _, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut entry, 1, 0) == 1 }
}

/// The IPv4 addresses and masks that `getifaddrs` shows on `netdev`.
pub fn addresses_of(netdev: &str) -> Vec<([u8; 4], [u8; 4])> {
    let (mut list, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is walked as libc documents, and then freed.
    unsafe {
        assert_eq!(libc::getifaddrs(&mut list), 0);
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if std::ffi::CStr::from_ptr(entry.ifa_name).to_str() == Ok(netdev) {
                let octets = |address: *mut libc::sockaddr| {
                    (*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes()
                };
                found.push((octets(entry.ifa_addr), octets(entry.ifa_netmask)));
            }
        }
        libc::freeifaddrs(list);
    }
    found
}
