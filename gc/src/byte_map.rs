//! A map from ranges of bytes to values, in which a later range takes the place of what it covers.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint runs of bytes, by where each starts.
pub(crate) struct ByteMap<T>(BTreeMap<u64, Run<T>>);

#[derive(Clone, Copy)]
struct Run<T> {
    end: u64,
    value: T,
}

impl<T: Copy> ByteMap<T> {
    pub(crate) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// The value of each run that has any of these bytes, from the highest down.
    pub(crate) fn get(&self, bytes: Range<u64>) -> impl Iterator<Item = T> {
        let runs = self.0.range(..bytes.end).rev().map(|(_, run)| run);
        runs.take_while(move |run| run.end > bytes.start && !bytes.is_empty()).map(|run| run.value)
    }

    pub(crate) fn set(&mut self, bytes: Range<u64>, value: T) {
        if bytes.is_empty() {
            return;
        }
        while let Some((&start, &run)) = self.0.range(..bytes.end).next_back()
            && run.end > bytes.start
        {
            if start < bytes.start {
                self.0.insert(start, Run { end: bytes.start, ..run });
            } else {
                self.0.remove(&start);
            }
            if run.end > bytes.end {
                self.0.insert(bytes.end, run);
            }
        }
        self.0.insert(bytes.start, Run { end: bytes.end, value });
    }
}
