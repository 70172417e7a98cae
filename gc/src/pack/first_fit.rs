//! Places blocks one by one, each in the lowest gap among the blocks that it conflicts with.

use std::ops::Range;

use super::Block;
use super::problem::Problem;
use crate::MOST_ENTRIES;
use crate::lists::Lists;

/// For each block, the blocks that it may not share bytes with.
pub(super) struct Conflicts {
    neighbours: Lists<usize>,
    pair_count: usize,
}

impl Conflicts {
    /// The pairs that overlap in time and that `may_share` does not excuse, asked with the earlier block first.
    /// Gives up if more than `most_pairs` overlap, as their number can be quadratic.
    pub(super) fn new(blocks: &[Block], most_pairs: usize, may_share: impl Fn(usize, usize) -> bool) -> Option<Self> {
        let times = blocks.iter().map(|block| block.end + 1).max().unwrap_or(0);
        let mut started_before = vec![0_u32; times + 1];
        for block in blocks {
            started_before[block.start + 1] += 1;
        }
        for time in 1..=times {
            started_before[time] += started_before[time - 1];
        }
        // Each block overlaps those that start before its end, less itself and those that come before it by start.
        let reached: u128 = blocks.iter().map(|block| u128::from(started_before[block.end])).sum();
        let overlaps = usize::try_from(reached - (1..=blocks.len() as u128).sum::<u128>()).ok()?;
        if overlaps > most_pairs.min(MOST_ENTRIES) {
            return None;
        }
        let mut by_start: Vec<usize> = (0..blocks.len()).collect();
        by_start.sort_by_key(|&block| blocks[block].start);
        let later = |rank: usize| &by_start[rank + 1..started_before[blocks[by_start[rank]].end] as usize];
        let mut pairs = Vec::with_capacity(overlaps);
        for (rank, &block) in by_start.iter().enumerate() {
            pairs.extend(later(rank).iter().filter(|&&other| !may_share(block, other)).map(|&other| (block, other)));
        }
        let both_ways = pairs.iter().flat_map(|&(first, second)| [(first, second), (second, first)]);
        Some(Self { neighbours: Lists::group(blocks.len(), both_ways), pair_count: pairs.len() })
    }

    pub(super) fn of(&self, block: usize) -> &[usize] {
        &self.neighbours[block]
    }

    pub(super) fn pair_count(&self) -> usize {
        self.pair_count
    }
}

/// Places the fixed blocks, and then the others in `order`.
pub(super) fn first_fit(problem: &Problem, conflicts: &Conflicts, order: &[usize]) -> Vec<u64> {
    let blocks = &problem.blocks;
    // A block that has no place yet takes up an empty range.
    let mut extents = vec![0..0; blocks.len()];
    for fixed in &problem.fixed {
        extents[fixed.block] = fixed.bytes(blocks);
    }
    let mut taken: Vec<Range<u64>> = Vec::new();
    for &index in order {
        if !extents[index].is_empty() {
            continue;
        }
        let block = &blocks[index];
        taken.clear();
        taken.extend(
            conflicts.of(index).iter().map(|&other| extents[other].clone()).filter(|extent| !extent.is_empty()),
        );
        taken.sort_unstable_by_key(|extent| extent.start);
        let mut offset = 0;
        for &Range { start, end } in &taken {
            if offset + block.size <= start {
                break;
            }
            offset = offset.max(block.align(end));
        }
        extents[index] = offset..offset + block.size;
    }
    extents.into_iter().map(|extent| extent.start).collect()
}
