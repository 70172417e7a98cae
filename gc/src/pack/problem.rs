//! A packing problem in the form that the algorithms share.

use std::ops::Range;

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use super::Fixed;
use crate::{Error, Options};

/// Bytes to place. Its size is a positive multiple of its alignment, and its span of time is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) size: u64,
    pub(crate) alignment: u64,
}

impl Block {
    pub(crate) fn new(span: Range<usize>, size: u64, alignment: u64, options: Options) -> Result<Self, Error> {
        if !alignment.is_power_of_two() {
            return Err(Error::InvalidAlignment(alignment));
        }
        let alignment = alignment.max(options.alignment);
        let size = size.checked_next_multiple_of(alignment).ok_or(Error::Overflow)?;
        Ok(Self { start: span.start, end: span.end, size, alignment })
    }

    pub(super) fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    pub(super) fn length(&self) -> usize {
        self.end - self.start
    }

    /// The lowest offset that the block may have at or above `floor`.
    pub(super) fn align(&self, floor: u64) -> u64 {
        (floor + (self.alignment - 1)) & !(self.alignment - 1)
    }
}

/// Blocks whose times are sections: one for each largest set of blocks that are live together.
pub(super) struct Problem {
    pub(super) blocks: Vec<Block>,
    /// The live bytes in each section.
    pub(super) loads: Vec<u64>,
    pub(super) fixed: Vec<Fixed>,
}

/// The bytes that start to be live at one time, and those that cease to.
#[derive(Clone, Copy, Default)]
struct Change {
    started: u64,
    ended: u64,
}

impl Problem {
    pub(super) fn new(blocks: &[Block], fixed: Vec<Fixed>) -> Self {
        let times = blocks.iter().map(|block| block.end + 1).max().unwrap_or(0);
        let mut changes = vec![Change::default(); times];
        for block in blocks {
            changes[block.start].started += block.size;
            changes[block.end].ended += block.size;
        }
        // A section closes at the first end after a start. Other times add no constraint.
        let mut loads = Vec::with_capacity(blocks.len());
        let mut sections = Vec::with_capacity(times);
        let mut live = 0;
        let mut is_open = false;
        for Change { started, ended } in changes {
            if ended > 0 && is_open {
                loads.push(live);
                is_open = false;
            }
            live = live - ended + started;
            is_open |= started > 0;
            sections.push(loads.len() as u32);
        }
        let compress = |block: &Block| Block {
            start: sections[block.start] as usize,
            end: sections[block.end] as usize,
            ..*block
        };
        Self { blocks: blocks.iter().map(compress).collect(), loads, fixed }
    }

    pub(super) fn lower_bound(&self) -> u64 {
        self.loads.iter().copied().max().unwrap_or(0)
    }

    /// No placement is lower than the bound, or than the top of a fixed block.
    pub(super) fn least_height(&self) -> u64 {
        self.fixed.iter().map(|fixed| fixed.bytes(&self.blocks).end).fold(self.lower_bound(), u64::max)
    }

    /// A number that divides the height of every placement whose blocks are fixed or rest on each other.
    pub(super) fn granularity(&self) -> u64 {
        let sizes = self.blocks.iter().map(|block| block.size);
        let divisor = sizes.chain(self.fixed.iter().map(|fixed| fixed.offset)).fold(0, greatest_common_divisor);
        // Padding for alignment keeps only the powers of two.
        let is_unpadded = self.blocks.iter().all(|block| divisor.is_multiple_of(block.alignment));
        if is_unpadded { divisor.max(1) } else { 1 << divisor.trailing_zeros() }
    }
}

fn greatest_common_divisor(first: u64, second: u64) -> u64 {
    if second == 0 { first } else { greatest_common_divisor(second, first % second) }
}

/// The end of the highest block.
pub(super) fn height(blocks: &[Block], offsets: &[u64]) -> u64 {
    blocks.iter().zip(offsets).map(|(block, offset)| offset + block.size).max().unwrap_or(0)
}

/// A seeded generator, so that every random choice is the same on every run. Its algorithm is named, and so is the same
/// in every release.
pub(super) struct Random(SplitMix64);

impl Random {
    pub(super) fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    pub(super) fn below(&mut self, bound: usize) -> usize {
        (self.0.next_u64() % bound as u64) as usize
    }
}
