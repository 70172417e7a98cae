//! Reads the small parts of a file that lie between its weights.

use std::ops::Range;

use oarlock_ir::WeightFile;

use crate::error::Result;

/// How much is read at a time: two pages, so that many small fields take one system call and a header wastes little.
const WINDOW_BYTES: u64 = 8 << 10;

/// A file with a window on the part of it that was read last.
pub struct Reader<'a> {
    pub file: &'a WeightFile,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a WeightFile) -> Self {
        Self { file, window: Vec::new(), window_start: 0 }
    }

    /// The bytes in a range, which must lie within the file.
    pub fn bytes(&mut self, range: Range<u64>) -> Result<&[u8]> {
        if range.start < self.window_start || range.end > self.window_start + self.window.len() as u64 {
            let end = (range.start + WINDOW_BYTES).min(self.file.length()).max(range.end);
            let length = (end - range.start) as usize;
            let mut window = std::mem::take(&mut self.window);
            window.clear();
            window.try_reserve(length).map_err(|_| oarlock_ir::Error::OutOfMemory(length))?;
            window.resize(length, 0);
            self.file.read_at(range.start, &mut window)?;
            self.window = window;
            self.window_start = range.start;
        }
        Ok(&self.window[(range.start - self.window_start) as usize..(range.end - self.window_start) as usize])
    }
}
