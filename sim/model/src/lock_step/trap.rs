//! The fault handler that stands in for the doorbell registers.
#![allow(unsafe_code)]

use super::callgrind;
use super::stopwatch::{self, Trap};
use crate::card::Card;
use crate::hooks::next;
use crate::{runtime, sys};
use libc::{c_int, c_void, siginfo_t, ucontext_t};
use std::sync::{Mutex, PoisonError};

/// What the program wants done on a fault, once the trap is installed.
static PROGRAM_ACTION: Mutex<Option<libc::sigaction>> = Mutex::new(None);

fn exchange_action(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    let real = next!(sigaction: fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int);
    // SAFETY: every caller in this file passes null or valid actions.
    unsafe { real(signal, new, old) }
}

pub fn install() {
    // SAFETY: all zeros is a valid action.
    let (mut ours, mut theirs) =
        unsafe { std::mem::zeroed::<(libc::sigaction, libc::sigaction)>() };
    (ours.sa_sigaction, ours.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO);
    // SAFETY: the set is ours. No handler of the program may run while the card is locked.
    unsafe { libc::sigfillset(&mut ours.sa_mask) };
    PROGRAM_ACTION.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(|| {
        exchange_action(libc::SIGSEGV, &ours, &mut theirs);
        theirs
    });
}

/// Keeps the trap in place when the program installs a fault handler of its own.
#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    if signal == libc::SIGSEGV
        && let Some(kept) = PROGRAM_ACTION.lock().unwrap_or_else(PoisonError::into_inner).as_mut()
    {
        // SAFETY: the caller passes null or valid actions.
        unsafe {
            let before = std::mem::replace(kept, new.as_ref().copied().unwrap_or(*kept));
            old.as_mut().into_iter().for_each(|old| *old = before);
        }
        return 0;
    }
    exchange_action(signal, new, old)
}

extern "C" fn on_fault(_signal: c_int, information: *mut siginfo_t, context: *mut c_void) {
    let entered = cycle_counter();
    callgrind::toggle_counting();
    let errno = sys::errno();
    // SAFETY: the kernel passes both, and they are this handler's alone.
    let (address, context) =
        unsafe { ((*information).si_addr() as usize, &mut *context.cast::<ucontext_t>()) };
    match stopwatch::enter(entered) {
        Trap::Doorbell(cycles) => on_store(address, cycles, context),
        Trap::Repeat => {}
        Trap::Resume(next) => *program_counter(context) = next,
    }
    sys::set_errno(errno);
    callgrind::toggle_counting();
    stopwatch::leave(cycle_counter());
}

fn on_store(address: usize, cycles: i64, context: &mut ucontext_t) {
    let store = *program_counter(context);
    let written = |card: &mut Card| card.write_register(address, cycles, || step_over(context));
    if runtime::with_card(written) != Some(true) {
        // A real fault: give the signal back, and let the instruction fault again.
        if let Some(action) = PROGRAM_ACTION.lock().unwrap_or_else(PoisonError::into_inner).take() {
            exchange_action(libc::SIGSEGV, &action, std::ptr::null_mut());
        }
    } else if runtime::config().and_then(|config| config.lock_step).is_some_and(|is| is.cycles) {
        stopwatch::calibrate(std::mem::replace(program_counter(context), store));
    }
}

fn cycle_counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

#[cfg(target_arch = "x86_64")]
fn program_counter(context: &mut ucontext_t) -> &mut u64 {
    // SAFETY: the two types differ only in sign.
    unsafe { &mut *(&raw mut context.uc_mcontext.gregs[libc::REG_RIP as usize]).cast() }
}

#[cfg(target_arch = "aarch64")]
fn program_counter(context: &mut ucontext_t) -> &mut u64 {
    &mut context.uc_mcontext.pc
}

/// Gives the bytes that the faulting instruction stores, and moves on to the next one.
#[cfg(target_arch = "x86_64")]
fn step_over(context: &mut ucontext_t) -> [u8; 8] {
    use super::decode::{self, Operand};
    use libc::*;
    const GENERAL: [c_int; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let machine = &mut context.uc_mcontext;
    let code = machine.gregs[REG_RIP as usize] as *const u8;
    // SAFETY: the decoder reads no further than the instruction, which was just fetched.
    let Some((operand, length)) = decode::store(|offset| unsafe { code.add(offset).read() }) else {
        crate::log::say(&format!(
            "the instruction at {code:p} writes a doorbell, and is not an 8-byte store that lock-step knows"
        ));
        std::process::abort();
    };
    machine.gregs[REG_RIP as usize] += length as i64;
    match operand {
        Operand::General(number) => machine.gregs[GENERAL[number] as usize].to_le_bytes(),
        Operand::Swapped(number) => machine.gregs[GENERAL[number] as usize].to_be_bytes(),
        Operand::Vector(number) => {
            // SAFETY: the kernel saves the vector registers with every signal.
            let [low, high, ..] = unsafe { (*machine.fpregs)._xmm[number].element };
            (u64::from(high) << 32 | u64::from(low)).to_le_bytes()
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn step_over(_context: &mut ucontext_t) -> [u8; 8] {
    crate::log::say("lock-step works only on x86-64");
    std::process::abort()
}
