//! Idle blocks, kept by size class and by age.
//!
//! A request is rounded up to its class, and looks only in that class's bin. So taking a block costs the same however
//! many are cached, and a small request never keeps a large block in use.

use std::collections::VecDeque;

use super::{Fence, StreamId};

/// One cache line. Smaller blocks would save nothing.
const SMALLEST_CLASS: usize = 64;
/// Each doubling of size has `2^CLASS_BITS` classes, so a block is at most an eighth larger than its request.
const CLASS_BITS: u32 = 3;
/// How many blocks of a class a request looks at from each end, so that a crowd of busy ones cannot slow it down.
const MOST_PROBES: usize = 32;

/// The sizes that share a bin.
pub(super) struct SizeClass {
    bin: usize,
    /// The largest of them, which new blocks are given.
    pub(super) bytes: usize,
}

impl SizeClass {
    /// Sizes are classed like floating-point numbers: by their highest bit and the `CLASS_BITS` bits below it.
    pub(super) fn of(bytes: usize) -> Self {
        let last_byte = bytes.max(SMALLEST_CLASS) - 1;
        let dropped_bits = last_byte.ilog2() - CLASS_BITS;
        Self {
            bin: ((dropped_bits as usize) << CLASS_BITS) + (last_byte >> dropped_bits),
            bytes: (last_byte | ((1 << dropped_bits) - 1)).saturating_add(1),
        }
    }
}

/// A stream that may still be using a block.
struct User<F> {
    stream: StreamId,
    /// Where its use ends. Without one, it may use the block for ever.
    fence: Option<F>,
}

/// A block, and the streams that may still be using it.
pub(super) struct Entry<Block, F> {
    pub(super) block: Block,
    pub(super) bytes: usize,
    /// The list travels with the block, so that reusing a block allocates nothing.
    users: Vec<User<F>>,
}

impl<Block, F: Fence> Entry<Block, F> {
    pub(super) fn new(block: Block, bytes: usize) -> Self {
        Self { block, bytes, users: Vec::new() }
    }

    /// Makes `stream` its only user.
    pub(super) fn hand_to(&mut self, stream: Option<StreamId>) {
        self.users.clear();
        if let Some(stream) = stream {
            self.users.push(User { stream, fence: None });
        }
    }

    pub(super) fn set_fence(&mut self, stream: StreamId, fence: F) {
        self.users.retain(|user| user.stream != stream);
        self.users.push(User { stream, fence: Some(fence) });
    }

    /// Waits for its fences, and drops the block.
    pub(super) fn free(self) {
        for fence in self.users.iter().filter_map(|user| user.fence.as_ref()) {
            fence.wait();
        }
    }

    fn is_usable_on(&self, stream: Option<StreamId>) -> bool {
        self.users.iter().all(|user| Some(user.stream) == stream || user.fence.as_ref().is_some_and(F::is_reached))
    }
}

/// A block in the cache, and when it came back.
struct Idle<Block, F> {
    entry: Entry<Block, F>,
    /// How many blocks had come back by then. It orders the blocks of different bins.
    arrival: u64,
    period: u64,
}

pub(super) struct Cache<Block, F> {
    /// The idle blocks of each size class, oldest first.
    bins: Vec<VecDeque<Idle<Block, F>>>,
    bytes: usize,
    arrivals: u64,
    period: u64,
}

impl<Block, F: Fence> Cache<Block, F> {
    pub(super) fn new() -> Self {
        Self { bins: Vec::new(), bytes: 0, arrivals: 0, period: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn end_period(&mut self) {
        self.period += 1;
    }

    pub(super) fn push(&mut self, entry: Entry<Block, F>, idle_limit: usize) {
        let bin = SizeClass::of(entry.bytes).bin;
        if self.bins.len() <= bin {
            self.bins.resize_with(bin + 1, VecDeque::new);
        }
        self.bytes += entry.bytes;
        self.arrivals += 1;
        if entry.bytes > idle_limit {
            // It can never stay, so it counts as the oldest rather than flushing all the others first.
            self.bins[bin].push_front(Idle { entry, arrival: 0, period: 0 });
        } else {
            self.bins[bin].push_back(Idle { entry, arrival: self.arrivals, period: self.period });
        }
    }

    /// Prefers the newest blocks, which are warm in the caches, then the oldest, whose fences are likeliest reached.
    pub(super) fn pop_usable(
        &mut self,
        stream: Option<StreamId>,
        bytes: usize,
        exact: bool,
    ) -> Option<Entry<Block, F>> {
        let bin = self.bins.get_mut(SizeClass::of(bytes).bin)?;
        let first_new = bin.len().saturating_sub(MOST_PROBES);
        let newest = (first_new..bin.len()).rev();
        let oldest = 0..first_new.min(MOST_PROBES);
        let found = newest.chain(oldest).find(|&position| {
            let entry = &bin[position].entry;
            let fits = if exact { entry.bytes == bytes } else { entry.bytes >= bytes };
            fits && entry.is_usable_on(stream)
        })?;
        let entry = bin.remove(found)?.entry;
        self.bytes -= entry.bytes;
        Some(entry)
    }

    /// The block that came back first, if at least `periods` periods have ended since.
    pub(super) fn pop_oldest(&mut self, periods: u64) -> Option<Entry<Block, F>> {
        let bin = self.bins.iter_mut().filter(|bin| !bin.is_empty()).min_by_key(|bin| bin[0].arrival)?;
        let entry = bin.pop_front_if(|oldest| self.period - oldest.period >= periods)?.entry;
        self.bytes -= entry.bytes;
        Some(entry)
    }
}
