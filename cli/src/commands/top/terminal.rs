//! The whole terminal, given back as it was found.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};

use crate::failure::{Failure, Result};

/// The second screen, with no cursor and no wrapping; and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

pub enum Input {
    Quit,
    Scroll(isize),
    Nothing,
}

pub struct Terminal {
    original: Termios,
    stopped: Arc<AtomicBool>,
}

fn send(text: &str) {
    // A terminal that has gone is noticed by `wait`.
    let _ = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
}

impl Terminal {
    /// `None` unless both input and output are a terminal that can move its cursor.
    pub fn open() -> Result<Option<Self>> {
        let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        if dumb || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            return Ok(None);
        }
        let stopped = Arc::new(AtomicBool::new(false));
        let stops = [SIGINT, SIGTERM, SIGHUP].map(|signal| (signal, stopped.clone()));
        // Handling a change of size at all ends the wait, which is enough.
        for (signal, flag) in stops.into_iter().chain([(SIGWINCH, Arc::default())]) {
            signal_hook::flag::register(signal, flag)
                .map_err(|error| Failure::os("handle signals", error))?;
        }
        let failed = |error| Failure::os("set up the terminal", error);
        let original = termios::tcgetattr(io::stdin()).map_err(failed)?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).map_err(failed)?;
        send(ENTER);
        Ok(Some(Self { original, stopped }))
    }

    /// Columns and rows.
    pub fn size(&self) -> (usize, usize) {
        let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
        size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
    }

    pub fn show(&self, lines: &[String], footer: &str) {
        let body: String = lines.iter().map(|line| format!("\x1b[K{line}\r\n")).collect();
        send(&format!("\x1b[H{body}\x1b[J\x1b[999;1H\x1b[7m{footer}\x1b[0m"));
    }

    pub fn wait(&self, longest: Duration) -> Input {
        let (stdin, mut keys) = (io::stdin(), [0; 16]);
        let timeout = Timespec::try_from(longest).unwrap_or_default();
        let ready = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&timeout)) == Ok(1);
        if !ready {
            return if self.stopped.load(Relaxed) { Input::Quit } else { Input::Nothing };
        }
        let count = rustix::io::read(&stdin, &mut keys).unwrap_or(0);
        match &keys[..count] {
            [] | [b'q' | b'Q' | 3 | 4, ..] => Input::Quit,
            [b'k', ..] | [0x1b, _, b'A', ..] => Input::Scroll(-1),
            [b'j', ..] | [0x1b, _, b'B', ..] => Input::Scroll(1),
            [0x1b, b'[', b'5', ..] => Input::Scroll(-10),
            [b' ', ..] | [0x1b, b'[', b'6', ..] => Input::Scroll(10),
            _ => Input::Nothing,
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        send(LEAVE);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original);
    }
}
