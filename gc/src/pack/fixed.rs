//! Blocks whose offsets are given, and how a placement that ignored them is mended.
//!
//! First fit and the search work round fixed blocks themselves, but need lists of conflicts. The sweep and the skyline scale
//! because they build in one direction, which leaves no room for obstacles. So their placement is *settled* afterwards:
//! from its lowest block up, each is dropped onto those before it, and then raised to the first gap between the fixed ones.
//!
//! Both questions, how high the pile is over a span and which fixed bytes lie over it, go to a segment tree over the
//! sections. A block is noted in the few nodes that make up its span, and in those that hold its ends. Two spans overlap
//! exactly if a node that makes up one of them holds an end of the other.

use std::ops::Range;

use super::Block;
use super::problem::{Problem, height};
use crate::byte_map::ByteMap;
use crate::{BufferId, Error};

/// Fixed blocks that end within one part in this many of a placement's height are not worth settling it for.
const NEGLIGIBLE_DIVISOR: u64 = 200;

/// A block that must lie at an offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fixed {
    pub(crate) block: usize,
    pub(crate) offset: u64,
    /// What an error calls it.
    pub(crate) buffer: BufferId,
}

impl Fixed {
    pub(super) fn bytes(&self, blocks: &[Block]) -> Range<u64> {
        self.offset..self.offset + blocks[self.block].size
    }
}

/// Fails if two fixed blocks share a byte, unless one `precedes` the other. That is transitive, so each block is compared
/// only with the latest holders of its bytes.
pub(super) fn check_fixed(
    blocks: &[Block],
    fixed: &[Fixed],
    precedes: impl Fn(usize, usize) -> bool,
) -> Result<(), Error> {
    let mut by_start: Vec<&Fixed> = fixed.iter().collect();
    by_start.sort_by_key(|fixed| blocks[fixed.block].start);
    let mut holders = ByteMap::<&Fixed>::new();
    for taker in by_start {
        if let Some(holder) = holders.get(taker.bytes(blocks)).find(|holder| !precedes(holder.block, taker.block)) {
            return Err(Error::FixedOverlap(holder.buffer, taker.buffer));
        }
        holders.set(taker.bytes(blocks), taker);
    }
    Ok(())
}

/// Moves the fixed blocks of a placement to their offsets, and the others out of their way. Counts its work into `steps`.
pub(super) fn settle(problem: &Problem, mut offsets: Vec<u64>, steps: &mut u64) -> Vec<u64> {
    if problem.fixed.is_empty() {
        return offsets;
    }
    let mut is_fixed = vec![false; offsets.len()];
    problem.fixed.iter().for_each(|fixed| is_fixed[fixed.block] = true);
    let free = (0..offsets.len()).filter(|&block| !is_fixed[block]);
    let fixed_top = problem.fixed.iter().map(|fixed| fixed.bytes(&problem.blocks).end).fold(0, u64::max);
    let above_fixed = problem.blocks.iter().map(|block| block.align(fixed_top)).fold(0, u64::max);
    if above_fixed <= height(&problem.blocks, &offsets) / NEGLIGIBLE_DIVISOR {
        free.for_each(|block| offsets[block] += above_fixed);
    } else {
        let mut rising: Vec<usize> = free.collect();
        rising.sort_by_cached_key(|&block| offsets[block]);
        drop_in_turn(problem, &rising, fixed_top, &mut offsets, steps);
    }
    problem.fixed.iter().for_each(|fixed| offsets[fixed.block] = fixed.offset);
    offsets
}

/// Drops each of these blocks onto those before it, clear of the fixed ones, which all end by `fixed_top`.
fn drop_in_turn(problem: &Problem, blocks: &[usize], fixed_top: u64, offsets: &mut [u64], steps: &mut u64) {
    let tree = Tree { leaves: problem.loads.len().next_power_of_two() };
    let obstacles = Obstacles::new(problem, &tree);
    let mut tops = vec![0_u64; tree.cell_count()];
    let mut cells = Cells::default();
    for &index in blocks {
        let block = &problem.blocks[index];
        tree.find_cells(block.span(), &mut cells);
        *steps += (cells.to_consult.len() + cells.to_note.len()) as u64;
        let mut offset = block.align(cells.to_consult.iter().map(|&cell| tops[cell]).fold(0, u64::max));
        if offset < fixed_top {
            offset = obstacles.first_gap(block, offset, &cells.to_consult, steps);
        }
        for &cell in &cells.to_note {
            tops[cell] = tops[cell].max(offset + block.size);
        }
        offsets[index] = offset;
    }
}

/// A segment tree in a binary heap's layout. Each node has two *cells*: one for the blocks whose spans it helps to make up,
/// and one for the blocks with an end among its sections.
struct Tree {
    leaves: usize,
}

/// The cells of one span.
#[derive(Default)]
struct Cells {
    /// Where a block with the span is noted.
    to_note: Vec<usize>,
    /// Where every block that overlaps it is noted, and no other.
    to_consult: Vec<usize>,
}

impl Tree {
    fn cell_count(&self) -> usize {
        4 * self.leaves
    }

    /// It climbs from both ends of the span. At each level, `inner` is the nodes within it that no lower one has covered.
    fn find_cells(&self, span: Range<usize>, cells: &mut Cells) {
        let covering = |node: usize| 2 * node;
        let ending = |node: usize| 2 * node + 1;
        cells.to_note.clear();
        cells.to_consult.clear();
        let mut inner = self.leaves + span.start..self.leaves + span.end;
        let mut first = inner.start;
        let mut last = inner.end - 1;
        while first > 0 {
            let mut make_up = |node: usize| {
                cells.to_note.push(covering(node));
                cells.to_consult.push(ending(node));
            };
            if !inner.is_empty() && inner.start % 2 == 1 {
                make_up(inner.start);
                inner.start += 1;
            }
            if !inner.is_empty() && inner.end % 2 == 1 {
                inner.end -= 1;
                make_up(inner.end);
            }
            cells.to_note.push(ending(first));
            cells.to_consult.push(covering(first));
            if last != first {
                cells.to_note.push(ending(last));
                cells.to_consult.push(covering(last));
            }
            inner = inner.start / 2..inner.end / 2;
            first /= 2;
            last /= 2;
        }
    }
}

/// Fixed bytes that are noted in a cell.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Obstacle {
    cell: usize,
    start: u64,
    end: u64,
}

struct Obstacles {
    /// Within a cell they rise, and no two touch.
    sorted: Vec<Obstacle>,
    /// Where each cell's obstacles start, and then where the last cell's end.
    bounds: Vec<usize>,
}

impl Obstacles {
    fn new(problem: &Problem, tree: &Tree) -> Self {
        let mut sorted = Vec::new();
        let mut cells = Cells::default();
        for fixed in &problem.fixed {
            let Range { start, end } = fixed.bytes(&problem.blocks);
            tree.find_cells(problem.blocks[fixed.block].span(), &mut cells);
            sorted.extend(cells.to_note.iter().map(|&cell| Obstacle { cell, start, end }));
        }
        sorted.sort_unstable();
        sorted.dedup_by(|upper, lower| {
            let touches = upper.cell == lower.cell && upper.start <= lower.end;
            if touches {
                lower.end = lower.end.max(upper.end);
            }
            touches
        });
        let mut bounds = vec![0; tree.cell_count() + 1];
        for obstacle in &sorted {
            bounds[obstacle.cell + 1] += 1;
        }
        for cell in 0..tree.cell_count() {
            bounds[cell + 1] += bounds[cell];
        }
        Self { sorted, bounds }
    }

    /// The lowest offset, from one that suits the block on, at which a block meets no obstacle of these cells.
    fn first_gap(&self, block: &Block, mut offset: u64, cells: &[usize], steps: &mut u64) -> u64 {
        loop {
            *steps += cells.len() as u64;
            let tried = offset;
            for &cell in cells {
                let obstacles = &self.sorted[self.bounds[cell]..self.bounds[cell + 1]];
                let above = obstacles.partition_point(|obstacle| obstacle.end <= offset);
                if let Some(obstacle) = obstacles.get(above).filter(|obstacle| obstacle.start < offset + block.size) {
                    offset = block.align(obstacle.end);
                }
            }
            if offset == tried {
                return offset;
            }
        }
    }
}
