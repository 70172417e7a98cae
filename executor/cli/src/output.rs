//! Where results go: the terminal, and files that appear whole or not at all.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use oarlock_executor::Span;
use oarlock_executor::text::{escape_json, escape_line, escape_lines};

/// Prints a result. A reader that has gone away, as `head` does, is no failure.
pub fn print(text: impl AsRef<str>) -> Result<()> {
    let text = escape_lines(text.as_ref().trim_end_matches('\n'));
    match writeln!(std::io::stdout().lock(), "{text}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause).context("cannot write to standard output"),
        _ => Ok(()),
    }
}

/// Prints a result as one line of JSON.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(escape_json(&value.to_string()))
}

/// Tells the user something that is not a result.
pub fn tell(text: impl AsRef<str>) {
    // There is nowhere left to report that standard error is closed.
    let _ = writeln!(std::io::stderr().lock(), "{}", escape_lines(text.as_ref()));
}

/// Writes a file whole or not at all, through any link to it.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    oarlock_import::files::write_whole(&target, write).with_context(|| format!("cannot write {path:?}"))
}

/// Saves the times of kernels as a trace that Perfetto opens.
pub fn save_trace(path: &Path, spans: &[Span]) -> Result<()> {
    oarlock_executor::save_trace(path, spans).with_context(|| format!("cannot write {path:?}"))
}

/// Lines up rows under each other. The first `text_columns` go to the left, and the rest, numbers, to the right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    /// One very long name should not push every other row off the screen.
    const WIDEST_COLUMN: usize = 60;

    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| escape_line(cell)).collect()).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, WIDEST_COLUMN);
        }
    }
    let mut text = String::new();
    for row in &rows {
        let mut line = String::new();
        for (column, cell) in row.iter().enumerate() {
            let width = widths[column];
            line += &if column < text_columns { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") };
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_earlier_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("result");
        std::fs::write(&path, "earlier").unwrap();
        let outcome = write_whole(&path, |file| {
            file.write_all(&[0; 100_000])?;
            assert!(!cfg!(target_os = "linux") || folder.path().read_dir()?.count() == 1, "Ctrl-C would leave a draft");
            anyhow::bail!("the disk is full")
        });
        assert!(outcome.is_err());
        assert_eq!(std::fs::read(&path).unwrap(), b"earlier");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
