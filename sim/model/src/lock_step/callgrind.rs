//! Requests to callgrind. Outside it they do nothing.
#![allow(unsafe_code)]

use std::ffi::CStr;

const BASE: usize = (b'C' as usize) << 24 | (b'T' as usize) << 16;

/// Stops or resumes counting this thread's instructions.
pub fn toggle_counting() {
    request([BASE + 2, 0, 0, 0, 0, 0]);
}

/// Writes the counts since the last dump to a file of their own, marked with `label`.
pub fn dump(label: &CStr) {
    request([BASE + 3, label.as_ptr() as usize, 0, 0, 0, 0]);
}

#[cfg(target_arch = "x86_64")]
fn request(arguments: [usize; 6]) {
    // SAFETY: the rotations add up to 128 bits and the exchange is with itself, so a processor
    // changes nothing. Valgrind knows the sequence, reads the arguments and writes rdx.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") 0usize => _, options(nostack),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn request(_arguments: [usize; 6]) {}
