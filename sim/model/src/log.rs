//! The record of broken rules.

use crate::completion::syndrome;
use ringport_sim_protocol::report::{Rule, Violation, violation};

const KEPT: usize = 100;
const PRINTED: usize = 10;

pub struct Log {
    pub lenient: bool,
    pub violations: Vec<Violation>,
    /// Whether a violation has yet to reach the report file.
    pub unsaved: bool,
}

impl Log {
    #[cold]
    pub fn violation(&mut self, rule: Rule, detail: String) {
        let fails_on_hardware =
            matches!(rule, Rule::Lkey | Rule::Bounds | Rule::SendDescriptor | Rule::InlineHeader);
        if (self.lenient && !fails_on_hardware) || self.violations.len() >= KEPT {
            return;
        }
        let violation = violation(rule, detail);
        if self.violations.len() < PRINTED {
            say(&violation.to_string());
        }
        self.violations.push(violation);
        self.unsaved = true;
    }
}

/// Prints one line on standard error, in one write.
pub fn say(message: &str) {
    crate::sys::write(libc::STDERR_FILENO, format!("ringport-sim: {message}\n").as_bytes());
}

/// Why the card cannot execute a descriptor.
pub struct Breach {
    pub rule: Rule,
    pub detail: String,
}

impl Breach {
    #[cold]
    pub fn new(rule: Rule, detail: impl Into<String>) -> Box<Self> {
        Box::new(Self { rule, detail: detail.into() })
    }

    /// What the error completion says.
    pub fn syndrome(&self) -> u8 {
        if matches!(self.rule, Rule::Lkey | Rule::Bounds) {
            syndrome::PROTECTION
        } else {
            syndrome::OPERATION
        }
    }
}
