//! A partial placement, what follows from it, and the trail that undoes it.

use std::ops::Range;

use crate::lists::Lists;
use crate::pack::Block;
use crate::pack::first_fit::Conflicts;
use crate::pack::problem::Problem;

/// The partial placement cannot be completed.
pub(super) struct DeadEnd {
    /// The section that overflowed, if that is the reason.
    pub(super) section: Option<usize>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    /// The block's offset once it is placed, and until then the lowest that it may have.
    pub(super) lowest: u64,
    /// Where it would come to rest on the blocks placed so far.
    pub(super) ground: u64,
    pub(super) placed: bool,
    /// Whether `lowest` and `ground` are its offset from the start.
    pub(super) is_fixed: bool,
}

/// An entry of the trail, with what was there before.
enum Change {
    Bounds(usize, Bounds),
    Floor(usize, u64),
    Placed(usize),
}

pub(super) struct State<'a> {
    pub(super) blocks: &'a [Block],
    conflicts: &'a Conflicts,
    pub(super) capacity: u64,
    /// By section: the blocks that are live in it, and those that start in it.
    pub(super) members: Lists<usize>,
    pub(super) starters: Lists<usize>,
    pub(super) bounds: Vec<Bounds>,
    /// By section: the lowest offset of any unplaced block, and the bytes of them all.
    pub(super) floors: Vec<u64>,
    pub(super) loads: Vec<u64>,
    /// How many unplaced blocks cross the boundary before each section.
    crossings: Vec<usize>,
    trail: Vec<Change>,
    pub(super) steps: u64,
}

impl<'a> State<'a> {
    pub(super) fn new(problem: &'a Problem, conflicts: &'a Conflicts, capacity: u64) -> Self {
        let blocks = &problem.blocks[..];
        let sections = problem.loads.len();
        let mut crossings = vec![0; sections + 1];
        for block in blocks {
            crossings[block.start + 1..block.end].iter_mut().for_each(|count| *count += 1);
        }
        let mut bounds = vec![Bounds::default(); blocks.len()];
        for fixed in &problem.fixed {
            bounds[fixed.block] = Bounds { lowest: fixed.offset, ground: fixed.offset, placed: false, is_fixed: true };
        }
        let memberships = (0..blocks.len()).flat_map(|block| blocks[block].span().map(move |section| (section, block)));
        Self {
            blocks,
            conflicts,
            capacity,
            members: Lists::group(sections, memberships),
            starters: Lists::group(sections, (0..blocks.len()).map(|block| (blocks[block].start, block))),
            bounds,
            floors: vec![0; sections],
            loads: problem.loads.clone(),
            crossings,
            trail: Vec::new(),
            steps: blocks.iter().map(|block| block.length() as u64).sum(),
        }
    }

    pub(super) fn checkpoint(&self) -> usize {
        self.trail.len()
    }

    pub(super) fn undo(&mut self, checkpoint: usize) {
        for change in self.trail.drain(checkpoint..).rev() {
            match change {
                Change::Bounds(block, bounds) => self.bounds[block] = bounds,
                Change::Floor(section, floor) => self.floors[section] = floor,
                Change::Placed(index) => {
                    let block = self.blocks[index];
                    self.bounds[index].placed = false;
                    self.loads[block.span()].iter_mut().for_each(|load| *load += block.size);
                    self.crossings[block.start + 1..block.end].iter_mut().for_each(|count| *count += 1);
                }
            }
        }
    }

    /// The sections that unplaced blocks tie to `section`. What is placed in them affects no others.
    pub(super) fn part_around(&self, section: usize) -> Range<usize> {
        let is_cut = |boundary: &usize| self.crossings[*boundary] == 0;
        let start = (0..=section).rev().find(is_cut).unwrap_or(0);
        start..(section + 1..self.loads.len()).find(is_cut).unwrap_or(self.loads.len())
    }

    /// Whether the block is unplaced and may lie at `level`.
    pub(super) fn is_open_at(&self, block: usize, level: u64) -> bool {
        !self.bounds[block].placed && self.bounds[block].lowest == level
    }

    /// Puts a block at its lowest offset, which must be the floor all along it.
    pub(super) fn place(&mut self, index: usize) -> Result<(), DeadEnd> {
        let block = self.blocks[index];
        self.bounds[index].placed = true;
        self.trail.push(Change::Placed(index));
        self.loads[block.span()].iter_mut().for_each(|load| *load -= block.size);
        self.crossings[block.start + 1..block.end].iter_mut().for_each(|count| *count -= 1);
        self.steps += (self.conflicts.of(index).len() + block.length()) as u64;

        let top = self.bounds[index].lowest + block.size;
        let mut changed = block.span();
        for &other in self.conflicts.of(index) {
            let bounds = self.bounds[other];
            let neighbour = &self.blocks[other];
            let ground = neighbour.align(top);
            if !bounds.placed && ground > bounds.ground {
                if bounds.is_fixed {
                    return Err(DeadEnd { section: None });
                }
                self.trail.push(Change::Bounds(other, bounds));
                self.bounds[other] = Bounds { lowest: bounds.lowest.max(ground), ground, ..bounds };
                if ground > bounds.lowest {
                    changed = changed.start.min(neighbour.start)..changed.end.max(neighbour.end);
                }
            }
        }
        self.raise_floors(changed)
    }

    /// Rules out a block's lowest offset, which must be the floor all along it. It must then rest on an unplaced block.
    pub(super) fn lift(&mut self, index: usize) -> Result<(), DeadEnd> {
        let block = self.blocks[index];
        let neighbours = self.conflicts.of(index);
        self.steps += neighbours.len() as u64;
        let supports = neighbours.iter().filter(|&&other| !self.bounds[other].placed);
        let lowest = supports.map(|&other| block.align(self.bounds[other].lowest + self.blocks[other].size)).min();
        let lowest = lowest.filter(|lowest| lowest + block.size <= self.capacity).ok_or(DeadEnd { section: None })?;
        self.trail.push(Change::Bounds(index, self.bounds[index]));
        self.bounds[index].lowest = lowest;
        self.raise_floors(block.span())
    }

    /// Brings these sections' floors up to date. It fails at one whose unplaced blocks no longer fit above its floor.
    pub(super) fn raise_floors(&mut self, sections: Range<usize>) -> Result<(), DeadEnd> {
        'sections: for section in sections.filter(|&section| self.loads[section] > 0) {
            let mut floor = self.capacity;
            for &block in &self.members[section] {
                self.steps += 1;
                let Bounds { lowest, placed, .. } = self.bounds[block];
                if !placed {
                    floor = floor.min(lowest);
                }
                if floor == self.floors[section] {
                    continue 'sections;
                }
            }
            if floor + self.loads[section] > self.capacity {
                return Err(DeadEnd { section: Some(section) });
            }
            self.trail.push(Change::Floor(section, std::mem::replace(&mut self.floors[section], floor)));
        }
        Ok(())
    }
}
