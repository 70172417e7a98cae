//! Recognises what a failed download leaves in a file's place, for every reader of files.

/// How much of a file tells.
pub const TELLING_BYTES: usize = 256;

/// What a file that starts with these bytes is instead, and what to do about it.
pub fn impostor(start: &[u8]) -> Option<&'static str> {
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
