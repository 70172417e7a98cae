//! Where results go: the terminal, and files that appear whole or not at all.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// Whether a terminal may obey it: a control, or a mark that breaks a line or turns the direction of writing.
fn is_obeyed(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text that cannot move the cursor or change the terminal's state. Line breaks stay if `keep_lines`.
pub fn escaped(text: &str, keep_lines: bool) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match is_obeyed(character) && !(keep_lines && character == '\n') {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
    }
    safe
}

/// A name from a model, made to stay on its line.
pub fn one_line(name: &str) -> String {
    escaped(name, false)
}

/// Prints a result. A reader that has gone away, as `head` does, is no failure.
pub fn print(text: impl AsRef<str>) -> Result<()> {
    let text = escaped(text.as_ref().trim_end_matches('\n'), true);
    match writeln!(std::io::stdout().lock(), "{text}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause).context("cannot write to standard output"),
        _ => Ok(()),
    }
}

/// One line of JSON that a terminal can show. JSON itself escapes only the lowest controls.
pub fn json_text(value: &serde_json::Value) -> String {
    let mut safe = String::new();
    for character in value.to_string().chars() {
        match is_obeyed(character) {
            true => safe += &format!("\\u{:04x}", u32::from(character)),
            false => safe.push(character),
        }
    }
    safe
}

/// Prints a result as one line of JSON.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(json_text(value))
}

/// Tells the user something that is not a result.
pub fn tell(text: impl AsRef<str>) {
    // There is nowhere left to report that standard error is closed.
    let _ = writeln!(std::io::stderr().lock(), "{}", escaped(text.as_ref(), true));
}

/// Writes a file whole or not at all, through any link to it.
pub fn write_whole(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    oarlock_ir::draft::write_whole(&target, Into::into, write).with_context(|| format!("cannot write {path:?}"))
}

/// Lines up rows under each other. The first `text_columns` go to the left, and the rest, numbers, to the right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| one_line(cell)).collect()).collect();
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max();
    // One very long name should not push every other row off the screen.
    let widths: Vec<_> = (0..).map_while(width).map(|width| width.min(60)).collect();
    let line = |row: &Vec<String>| {
        let pad = |(column, (cell, &width))| match column < text_columns {
            true => format!("  {cell:<width$}"),
            false => format!("  {cell:>width$}"),
        };
        row.iter().zip(&widths).enumerate().map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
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
