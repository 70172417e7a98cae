//! Blocks whose offsets are given, and how a placement that ignored them is mended.
//!
//! First fit and the search work round fixed blocks themselves, but need lists of conflicts. The sweep and the skyline scale
//! because they build in one direction, which leaves no room for obstacles. So their placement is *settled* afterwards:
//! from its lowest block up, each is dropped onto those before it, and then raised to the first gap between the fixed ones.
//!
//! Both questions, how high the pile is over a span and which fixed bytes lie over it, go to a segment tree over the
//! sections. A block is noted in the few nodes that make up its span, and in the nodes above those. Two spans overlap
//! exactly if a node that makes up one of them makes up the other too, or lies above a node that does.

use std::ops::Range;

use super::Block;
use super::problem::Problem;
use crate::byte_map::ByteMap;
use crate::{BufferId, Error};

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
    let tree = Tree { leaves: problem.loads.len().next_power_of_two() };
    let obstacles = Obstacles::new(problem, &tree);
    let mut is_fixed = vec![false; offsets.len()];
    for fixed in &problem.fixed {
        is_fixed[fixed.block] = true;
        offsets[fixed.block] = fixed.offset;
    }
    let mut rising: Vec<usize> = (0..offsets.len()).filter(|&block| !is_fixed[block]).collect();
    rising.sort_by_key(|&block| offsets[block]);

    let mut tops = vec![0_u64; tree.cell_count()];
    let mut cells = Cells::default();
    for index in rising {
        let block = &problem.blocks[index];
        tree.find_cells(block.span(), &mut cells);
        let floor = cells.to_consult.iter().map(|&cell| tops[cell]).fold(0, u64::max);
        offsets[index] = obstacles.first_gap(block, floor, &cells.to_consult, steps);
        for &cell in &cells.to_note {
            tops[cell] = tops[cell].max(offsets[index] + block.size);
        }
    }
    offsets
}

/// A segment tree in a binary heap's layout. Each node has two *cells*: one for the blocks whose spans it helps to make up,
/// and one for all the blocks that are noted in it or below it.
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

    fn find_cells(&self, span: Range<usize>, cells: &mut Cells) {
        cells.to_note.clear();
        cells.to_consult.clear();
        Self::descend(1, 0..self.leaves, &span, cells);
    }

    /// It recurses only as deep as the tree is.
    fn descend(node: usize, sections: Range<usize>, span: &Range<usize>, cells: &mut Cells) {
        if span.end <= sections.start || sections.end <= span.start {
            return;
        }
        let own = 2 * node;
        let below = 2 * node + 1;
        cells.to_note.push(below);
        if span.start <= sections.start && sections.end <= span.end {
            cells.to_note.push(own);
            cells.to_consult.push(below);
            return;
        }
        cells.to_consult.push(own);
        let middle = sections.start.midpoint(sections.end);
        Self::descend(2 * node, sections.start..middle, span, cells);
        Self::descend(2 * node + 1, middle..sections.end, span, cells);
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

    /// The lowest offset from `floor` on at which a block meets no obstacle of these cells.
    fn first_gap(&self, block: &Block, floor: u64, cells: &[usize], steps: &mut u64) -> u64 {
        let mut offset = block.align(floor);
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
