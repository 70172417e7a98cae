//! Follows a run's reads and writes, to learn what an arena held and for how long.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// A result or some scratch space, from the start of the kernel that writes it to the end of the last that uses it.
#[derive(Debug, PartialEq)]
pub struct Block {
    pub bytes: Range<usize>,
    pub time: Range<Duration>,
    /// The span that wrote it.
    pub writer: usize,
    pub is_scratch: bool,
}

/// The first moment at which the most bytes of an arena are in use.
#[derive(Debug, Default, PartialEq)]
pub struct Peak {
    pub time: Duration,
    pub bytes: usize,
}

/// The blocks that an arena has held. It is told of kernels in the order in which they started, and of
/// each one's reads first.
#[derive(Default)]
pub struct Arena {
    pub blocks: Vec<Block>,
    /// The blocks that nothing has overwritten, by offset. They do not overlap.
    intact: BTreeMap<usize, usize>,
}

impl Arena {
    fn overlapping(&self, bytes: &Range<usize>) -> Vec<usize> {
        let below = self.intact.range(..bytes.end).rev().map(|(_, &block)| block);
        below.take_while(|&block| self.blocks[block].bytes.end > bytes.start).collect()
    }

    pub fn read(&mut self, bytes: &Range<usize>, until: Duration) {
        for block in self.overlapping(bytes) {
            let time = &mut self.blocks[block].time;
            time.end = time.end.max(until);
        }
    }

    /// An operand that is overwritten in place, or is part of a concatenation, ends where the result begins.
    pub fn write(&mut self, block: Block) {
        for earlier in self.overlapping(&block.bytes) {
            let Block { bytes, time, .. } = &mut self.blocks[earlier];
            time.end = time.end.min(block.time.start);
            self.intact.remove(&bytes.start);
        }
        self.intact.insert(block.bytes.start, self.blocks.len());
        self.blocks.push(block);
    }

    pub fn peak(&self) -> Peak {
        let ends = |Block { bytes, time, .. }: &Block| {
            [(time.start, bytes.len() as isize), (time.end, -(bytes.len() as isize))]
        };
        let mut changes: Vec<_> = self.blocks.iter().flat_map(ends).collect();
        changes.sort_unstable();
        let mut live = 0;
        let mut peak = Peak::default();
        for (time, change) in changes {
            live += change;
            if live > peak.bytes as isize {
                peak = Peak { time, bytes: live as usize };
            }
        }
        peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_lasts_until_its_last_reader_ends_or_it_is_overwritten() {
        let mut arena = Arena::default();
        let second = Duration::from_secs;
        let kernels = [
            (0..1, None, 0..8),
            (1..2, None, 8..16),
            // A slow reader of a slice, and a quick one on another lane.
            (2..6, Some(2..4), 32..36),
            (3..4, Some(0..8), 40..44),
            // In place, and then a concatenation round both parts.
            (6..7, Some(8..16), 8..16),
            (7..8, Some(8..16), 0..16),
        ];
        for (writer, (time, read, bytes)) in kernels.into_iter().enumerate() {
            read.iter().for_each(|read| arena.read(read, second(time.end)));
            arena.write(Block { bytes, time: second(time.start)..second(time.end), writer, is_scratch: false });
        }
        let lives = arena.blocks.iter().map(|block| block.time.start.as_secs()..block.time.end.as_secs());
        assert_eq!(Vec::from_iter(lives), [0..6, 1..6, 2..6, 3..4, 6..7, 7..8]);
        assert_eq!(arena.peak(), Peak { time: second(3), bytes: 24 });
    }
}
