//! Writing results and progress. Unlike `println!`, none of this panics when the reader has gone.

use std::fmt::Display;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use unicode_width::UnicodeWidthStr;

use crate::failure::{Failure, Result};

/// A line of progress on standard error, in one write.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn warn(line: impl Display) {
    note(format_args!("warning: {line}"));
}

/// A command's result, on standard output.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::os("write to standard output", error))
        }
        _ => Ok(()),
    }
}

/// A command's result, as one line of JSON on standard output.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value).map_err(|error| Failure::os("write JSON", error))?)
}

/// A result for people. It gives way to JSON, and goes to standard error then.
pub fn print_beside(json: bool, text: impl Display) -> Result<()> {
    if !json {
        return print(text);
    }
    note(text);
    Ok(())
}

fn cannot_write(path: &Path, cause: io::Error) -> String {
    format!("cannot write {}: {cause}; check its folder and the disk", path.display())
}

/// Finds out, before the work, that its result can be kept. It changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    let tried = match path.metadata() {
        // Closing a pipe would tell its reader that all has come.
        Ok(file) if file.file_type().is_fifo() => Ok(()),
        Ok(_) => OpenOptions::new().append(true).open(path).map(drop),
        Err(_) => fs::File::create_new(path).and_then(|_| fs::remove_file(path)),
    };
    tried.map_err(|cause| Failure::Usage(cannot_write(path, cause)))
}

pub fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, contents).map_err(|cause| Failure::Run(cannot_write(path, cause)))
}

/// Rows in columns. The first `text_columns` are aligned left and the rest right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.width()).max().unwrap_or(0)
    };
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            let space = " ".repeat(width - cell.width());
            if column < text_columns { format!("{cell}{space}") } else { space + cell }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
