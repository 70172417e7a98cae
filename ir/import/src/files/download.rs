//! Recognises what a failed download leaves in a file's place.

use oarlock_ir::WeightFile;

use crate::error::Result;

/// How much of a file's start is looked at.
const TELLING_BYTES: usize = 256;

/// If a file that starts with these bytes is a Git LFS pointer or a server's page: that fact, and what to do about it.
pub fn failed_download(start: &[u8]) -> Option<&'static str> {
    let start = &start[..start.len().min(TELLING_BYTES)];
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    if text.starts_with(b"version https://git-lfs") {
        Some("it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
    } else if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") {
        Some("it is an HTML page; download the raw file, not the page that shows it")
    } else if text.starts_with(b"<?xml ") {
        Some("it is an XML page, such as a server's refusal; download the file again")
    } else {
        None
    }
}

/// As much of a file's start as [`failed_download`] looks at.
pub fn start_of(file: &WeightFile) -> Result<Vec<u8>> {
    let mut start = vec![0; file.length().min(TELLING_BYTES as u64) as usize];
    file.read_at(0, &mut start)?;
    Ok(start)
}
