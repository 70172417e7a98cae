//! A kernel for the simulated device: a host function, and the bytes that it may touch.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::memory::Heap;
use crate::Buffer;

/// A function that runs when its turn comes, with the ranges of device [addresses](Buffer::address) that it uses.
#[derive(Clone)]
#[must_use]
pub struct Work {
    pub(super) name: Arc<str>,
    reads: Vec<Range<usize>>,
    writes: Vec<Range<usize>>,
    body: Arc<dyn Fn(&mut Memory<'_>) + Send + Sync>,
}

/// The bytes that a piece of [`Work`] declared, while it runs.
pub struct Memory<'a> {
    heap: &'a mut Heap,
    work: &'a Work,
}

impl Work {
    /// `name` is what faults call it. `body` runs on whichever thread next uses the device, and must not use it itself.
    pub fn new(name: impl Into<Arc<str>>, body: impl Fn(&mut Memory<'_>) + Send + Sync + 'static) -> Self {
        Self { name: name.into(), reads: Vec::new(), writes: Vec::new(), body: Arc::new(body) }
    }

    /// Adds a range that it reads.
    pub fn reads(mut self, addresses: Range<usize>) -> Self {
        self.reads.push(addresses);
        self
    }

    /// Adds a range that it writes. If it uses what was there before, it [reads](Self::reads) the range too.
    pub fn writes(mut self, addresses: Range<usize>) -> Self {
        self.writes.push(addresses);
        self
    }

    /// Each range that is not empty, and whether it is written.
    pub(super) fn accesses(&self) -> impl Iterator<Item = (&Range<usize>, bool)> {
        let all = self.reads.iter().map(|range| (range, false)).chain(self.writes.iter().map(|range| (range, true)));
        all.filter(|(range, _)| !range.is_empty())
    }

    pub(super) fn run(&self, heap: &mut Heap) {
        (self.body)(&mut Memory { heap, work: self });
    }
}

impl Memory<'_> {
    /// The bytes of the range that was added as a read in this position, counting from 0.
    pub fn read(&mut self, position: usize) -> &[u8] {
        self.heap.bytes(&self.work.reads[position])
    }

    /// The bytes of the range that was added as a write in this position, counting from 0.
    pub fn write(&mut self, position: usize) -> &mut [u8] {
        self.heap.bytes(&self.work.writes[position])
    }

    /// Where the host finds a range of one of the work's buffers while it runs, for code that needs several at once.
    ///
    /// The pointer is valid until the work's body returns. The simulator judges only what the work has declared, so
    /// read through it only the ranges that were added as reads, and write only those that were added as writes. For an
    /// empty range it dangles, and is aligned to [`Buffer::ALIGNMENT`].
    pub fn pointer(&mut self, addresses: Range<usize>) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.heap.host_address(&addresses).unwrap_or(Buffer::ALIGNMENT))
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Memory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(self.work).finish()
    }
}
