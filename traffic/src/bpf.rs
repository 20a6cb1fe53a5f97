//! Filters in tcpdump's language, compiled and run by the host's libpcap.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::{fmt, ptr};

use libloading::Library;

use crate::error::{Error, ErrorKind, Result};

/// Debian's name for it, and everyone else's.
const LIBRARIES: [&str; 2] = ["libpcap.so.0.8", "libpcap.so.1"];
const ETHERNET: c_int = 1;
const SNAP_LEN: c_int = 262_144;
/// What tcpdump gives when it reads a file.
const NETMASK: u32 = 0;

#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    operand: u32,
}

#[repr(C)]
struct Program {
    len: c_uint,
    instructions: *const Instruction,
}

type Handle = *mut c_void;
type Run = unsafe extern "C" fn(*const Instruction, *const u8, c_uint, c_uint) -> c_uint;

/// An expression in tcpdump's language, for Ethernet frames.
pub struct Bpf {
    instructions: Vec<Instruction>,
    run: Run,
    /// Keeps `run` loaded.
    _library: Library,
}

impl fmt::Debug for Bpf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bpf").field("instructions", &self.instructions.len()).finish()
    }
}

fn load() -> Result<Library> {
    // SAFETY: libpcap runs nothing of note as it loads.
    let open = |name| unsafe { Library::new(name) };
    open(LIBRARIES[0]).or_else(|cause| open(LIBRARIES[1]).map_err(|_| cause)).map_err(missing)
}

fn missing(cause: libloading::Error) -> Error {
    Error::new(ErrorKind::NoLibpcap, format!("cannot load libpcap: {cause}"))
        .with_remedy("install it, as with `apt install libpcap0.8`")
}

impl Bpf {
    /// Loads libpcap, which looks up any host names in `expression`.
    pub fn compile(expression: &str) -> Result<Self> {
        let refusal = |why: &dyn fmt::Display| {
            Error::config(format!("libpcap says: {why}"), "see `man pcap-filter`")
        };
        let (text, library) = (CString::new(expression).map_err(|it| refusal(&it))?, load()?);
        // SAFETY: the types are those of <pcap/pcap.h>. The handle is used only while it is open,
        // and the program is copied before it is freed.
        unsafe {
            let open = *library
                .get::<unsafe extern "C" fn(c_int, c_int) -> Handle>(b"pcap_open_dead")
                .map_err(missing)?;
            let compile = *library
                .get::<unsafe extern "C" fn(Handle, *mut Program, *const c_char, c_int, u32) -> c_int>(b"pcap_compile")
                .map_err(missing)?;
            let error = *library
                .get::<unsafe extern "C" fn(Handle) -> *const c_char>(b"pcap_geterr")
                .map_err(missing)?;
            let free = *library
                .get::<unsafe extern "C" fn(*mut Program)>(b"pcap_freecode")
                .map_err(missing)?;
            let close =
                *library.get::<unsafe extern "C" fn(Handle)>(b"pcap_close").map_err(missing)?;
            let run = *library.get::<Run>(b"bpf_filter").map_err(missing)?;

            let handle = open(ETHERNET, SNAP_LEN);
            if handle.is_null() {
                return Err(refusal(&"out of memory"));
            }
            let mut program = Program { len: 0, instructions: ptr::null() };
            let compiled =
                match compile(handle, &mut program, text.as_ptr(), 1, NETMASK) {
                    0 => Ok(std::slice::from_raw_parts(program.instructions, program.len as usize)
                        .to_vec()),
                    _ => Err(refusal(&CStr::from_ptr(error(handle)).to_string_lossy())),
                };
            free(&mut program);
            close(handle);
            Ok(Self { instructions: compiled?, run, _library: library })
        }
    }

    /// Whether it keeps a frame of `len` bytes that starts with `captured`.
    pub fn matches(&self, captured: &[u8], len: usize) -> bool {
        let [len, kept] =
            [len, captured.len()].map(|it| c_uint::try_from(it).unwrap_or(c_uint::MAX));
        // SAFETY: libpcap made the program, and reads no more than `kept` bytes of the frame.
        unsafe { (self.run)(self.instructions.as_ptr(), captured.as_ptr(), len, kept) != 0 }
    }
}
