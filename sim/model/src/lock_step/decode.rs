//! Decodes the x86-64 instructions that can store 8 bytes in a register page.

/// Where the stored bytes come from. Registers have their numbers in the instruction set.
pub enum Operand {
    General(usize),
    /// By `movbe`.
    Swapped(usize),
    /// The low half of a vector register.
    Vector(usize),
}

/// Gives the operand and the length of the store whose bytes `code` reads, one at a time.
pub fn store(code: impl Fn(usize) -> u8) -> Option<(Operand, usize)> {
    // Where the ModRM byte lies, the high bit of its register number, and the kind of operand.
    let (at, high, operand): (usize, bool, fn(usize) -> Operand) = match code(0) {
        vex @ (0xc4 | 0xc5) => {
            let opcode = if vex == 0xc4 { 3 } else { 2 };
            // vmovq in both of its encodings, and vmovlps, vmovlpd and vmovsd.
            matches!(code(opcode), 0xd6 | 0x7e | 0x13 | 0x11).then_some((
                opcode + 1,
                code(1) & 0x80 == 0,
                Operand::Vector as _,
            ))?
        }
        first => {
            let prefixed = usize::from(matches!(first, 0x66 | 0xf2));
            let rex = Some(code(prefixed)).filter(|byte| byte & 0xf0 == 0x40);
            let opcode = prefixed + usize::from(rex.is_some());
            let (wide, high) = rex.map_or((false, false), |rex| (rex & 8 != 0, rex & 4 != 0));
            match (code(opcode), code(opcode + 1)) {
                (0x89, _) if wide => (opcode + 1, high, Operand::General),
                // movnti
                (0x0f, 0xc3) if wide => (opcode + 2, high, Operand::General),
                (0x0f, 0x38) if wide && code(opcode + 2) == 0xf1 => {
                    (opcode + 3, high, Operand::Swapped)
                }
                (0x0f, 0xd6 | 0x7e | 0x11) if prefixed == 1 => (opcode + 2, high, Operand::Vector),
                (0x0f, 0x13) => (opcode + 2, high, Operand::Vector),
                _ => return None,
            }
        }
    };
    let modrm = code(at);
    let indexed = modrm & 7 == 4;
    let base = if indexed { code(at + 1) & 7 } else { modrm & 7 };
    let displacement = match modrm >> 6 {
        0 if base != 5 => 0,
        1 => 1,
        _ => 4,
    };
    let register = usize::from(modrm >> 3 & 7) + 8 * usize::from(high);
    Some((operand(register), at + 1 + usize::from(indexed) + displacement))
}
