//! Reads a callgrind profile of one thread, leaving the model out.
//!
//! Only self costs are summed, since inclusive ones are wrong for the functions that the model's
//! trap interrupts. The model stops the counting while it works, so what it calls costs nothing.

use std::collections::HashMap;

/// Callgrind's options for a profile that this module can read.
pub const OPTIONS: &str = "--separate-threads=yes --dump-instr=yes --compress-pos=no";
/// The x86-64 instruction; lock-step runs nowhere else.
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const MODEL: &str = "libringport_model.so";
/// The way back from the model's trap, in libc.
const TRAP_RETURN: &str = "__restore_rt";
const ALLOCATORS: [&str; 6] =
    ["malloc", "calloc", "realloc", "memalign", "posix_memalign", "aligned_alloc"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Profile {
    /// Instructions by function, the dearest first.
    pub functions: Vec<(String, u64)>,
    pub allocations: u64,
    pub system_calls: u64,
}

/// Callgrind writes `(7) name` the first time, and `(7)` after that.
fn expand<'a>(names: &mut HashMap<&'a str, &'a str>, text: &'a str) -> &'a str {
    let (number, name) = text.split_once(' ').unwrap_or((text, ""));
    names.entry(number).or_insert(name)
}

/// The bytes at a virtual address of a 64-bit ELF file.
fn code_at(elf: &[u8], address: u64) -> Option<&[u8]> {
    const LOAD: u64 = 1;
    let field = |at: u64, width: usize| {
        let bytes = elf.get(at as usize..)?.get(..width)?;
        Some(bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    };
    let (table, stride, count) = (field(32, 8)?, field(54, 2)?, field(56, 2)?);
    (0..count).map(|index| table + index * stride).find_map(|header| {
        let within = address.checked_sub(field(header + 16, 8)?)?;
        let loaded = field(header, 4)? == LOAD && within < field(header + 32, 8)?;
        elf.get((field(header + 8, 8)? + within) as usize..).filter(|_| loaded)
    })
}

impl Profile {
    /// Reads a profile made with [`OPTIONS`]. `load` gives the contents of a program or library.
    ///
    /// System calls are found among the instructions that ran. Callgrind's own count of them takes
    /// in the return from each trap, and other threads' calls.
    pub fn read(text: &str, load: impl Fn(&str) -> Option<Vec<u8>>) -> Option<Self> {
        let (mut objects, mut names, mut files) = (HashMap::new(), HashMap::new(), HashMap::new());
        let (mut object, mut function, mut callee, mut calls) = ("", "", "", None);
        let mut costs: HashMap<&str, u64> = HashMap::new();
        let mut profile = Self::default();
        for line in text.lines() {
            match line.split_once('=') {
                Some(("ob", name)) => object = expand(&mut objects, name),
                Some(("cob", name)) => drop(expand(&mut objects, name)),
                Some(("fn", name)) => function = expand(&mut names, name),
                Some(("cfn", name)) => callee = expand(&mut names, name),
                Some(("calls", count)) => calls = count.split(' ').next()?.parse::<u64>().ok(),
                _ => {}
            }
            let Some(mut fields) = line.strip_prefix("0x").map(|line| line.split(' ')) else {
                continue;
            };
            let address = u64::from_str_radix(fields.next()?, 16).ok()?;
            let cost: u64 = fields.nth(1).map_or(Some(0), |cost| cost.parse().ok())?;
            match calls.take() {
                _ if cost == 0 || object.ends_with(MODEL) || function == TRAP_RETURN => {}
                Some(calls) if ALLOCATORS.contains(&callee) => profile.allocations += calls,
                Some(_) => {}
                None => {
                    *costs.entry(function).or_default() += cost;
                    let file = files.entry(object).or_insert_with(|| load(object)).as_ref()?;
                    if code_at(file, address)?.starts_with(&SYSCALL) {
                        profile.system_calls += cost;
                    }
                }
            }
        }
        profile.functions.extend(costs.into_iter().map(|(name, cost)| (name.into(), cost)));
        profile.functions.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        Some(profile)
    }

    pub fn instructions(&self) -> u64 {
        self.functions.iter().map(|(_, instructions)| instructions).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_allocations_and_system_calls_count_and_the_models_do_not() {
        // One segment, which loads offset 0x80 at address 0x1000, with a system call at 0x1002.
        let mut elf = vec![0; 0x90];
        for (at, byte) in [(32, 64), (54, 56), (56, 1), (64, 1), (72, 0x80), (81, 0x10), (96, 16)] {
            elf[at] = byte;
        }
        elf[0x82..0x84].copy_from_slice(&SYSCALL);
        let text = "ob=(1) /bin/app\nfn=(1) work\n0x1000 10 57\n\
            cob=(2) /lib/libc.so.6\ncfn=(2) malloc\ncalls=3 0x1000 7\n0x1000 10 90\n\
            ob=(2)\nfn=(2)\n0x1000 7 90\nfn=(3) write\n0x1000 1 2\n0x1002 1 2\n\
            fn=(4) __restore_rt\n0x1002 1 20\n\
            ob=(3) /lib/libringport_model.so\nfn=(5) trap\n0x1002 1 900\n\
            cob=(2)\ncfn=(2)\ncalls=8 0x1000 7\n0x1000 1 1\n";
        let functions = [("malloc", 90), ("work", 57), ("write", 4)];
        let functions = functions.map(|(name, cost)| (name.to_owned(), cost)).to_vec();
        let expected = Profile { functions, allocations: 3, system_calls: 2 };
        assert_eq!(Profile::read(text, |_| Some(elf.clone())), Some(expected));
        assert_eq!(Profile::read(text, |_| None), None);
    }
}
