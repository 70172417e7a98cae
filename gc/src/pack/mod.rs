//! The offset planner: places blocks with known lifetimes so that the highest ends as low as possible.
//!
//! Picture time running across and addresses running up. Each block is a rectangle that can only slide up and down, and
//! the arena's size is the height of the pile. The most bytes that are live at one time are a lower bound. Finding the
//! lowest pile is NP-hard, but networks nearly always reach the bound, so the [`solver`] starts with what is cheap: a
//! [`sweep`] through time, [`first_fit`] and the [`skyline`]. Only then does it [`search`]. Some blocks may be
//! [`fixed`], and cannot slide at all.

mod concurrency;
mod first_fit;
mod fixed;
mod problem;
mod search;
mod skyline;
mod solver;
mod sweep;
mod waiting;

use std::ops::Range;

pub(crate) use concurrency::Concurrency;
pub(crate) use fixed::Fixed;
pub(crate) use problem::Block;
pub(crate) use solver::pack_blocks;

use crate::{Error, Options};

/// A buffer for [`pack`]: a size, and the times at which it is live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub(crate) lower: u64,
    pub(crate) upper: u64,
    pub(crate) size: u64,
    pub(crate) alignment: u64,
    pub(crate) offset: Option<u64>,
}

impl Item {
    /// `size` bytes that are live over a half-open range of times, with no alignment of their own.
    pub fn new(lifetime: Range<u64>, size: u64) -> Self {
        Self { lower: lifetime.start, upper: lifetime.end, size, alignment: 1, offset: None }
    }

    /// A power of two that the offset must be a multiple of. The item takes up its size rounded up to it.
    #[must_use]
    pub fn alignment(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// Fixes the item at this offset, which must suit its own alignment. The others are placed around it.
    #[must_use]
    pub fn offset(self, offset: u64) -> Self {
        Self { offset: Some(offset), ..self }
    }
}

/// An offset for every item.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    offsets: Vec<u64>,
    height: u64,
    lower_bound: u64,
    optimal: bool,
    steps: u64,
}

impl Packing {
    /// The offsets, in the order of the items. An item that is empty or never live is at zero, unless it is fixed.
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// The bytes that the packing needs.
    pub fn height(&self) -> u64 {
        self.height
    }

    /// The most bytes that are live at one time. No packing is lower, and there may be none so low.
    pub fn lower_bound(&self) -> u64 {
        self.lower_bound
    }

    /// Whether it is proven that no packing is lower.
    pub fn is_optimal(&self) -> bool {
        self.optimal
    }

    /// The work that it took, in the unit of [`Effort::Steps`](crate::Effort::Steps).
    pub fn steps(&self) -> u64 {
        self.steps
    }
}

/// Gives each item an offset, so that no two that are live at one time overlap.
pub fn pack(items: &[Item], options: Options) -> Result<Packing, Error> {
    let mut starts: Vec<u64> = items.iter().map(|item| item.lower).collect();
    starts.sort_unstable();
    starts.dedup();
    let rank = |time| starts.partition_point(|&start| start < time);
    let mut blocks = Vec::new();
    let mut fixed = Vec::new();
    let mut indices = Vec::new();
    for (index, item) in items.iter().enumerate() {
        if item.upper < item.lower {
            return Err(Error::InvalidLifetime(index));
        }
        let options = if item.offset.is_some() { options.alignment(1) } else { options };
        let block = Block::new(rank(item.lower)..rank(item.upper), item.size, item.alignment, options)?;
        if item.offset.is_some_and(|offset| !offset.is_multiple_of(item.alignment)) {
            return Err(Error::InvalidOffset(index));
        }
        if item.size > 0 && item.lower < item.upper {
            fixed.extend(item.offset.map(|offset| Fixed { block: blocks.len(), offset, buffer: index }));
            blocks.push(block);
            indices.push(index);
        }
    }
    let packing = pack_blocks(&blocks, fixed, None, options)?;
    let mut offsets: Vec<u64> = items.iter().map(|item| item.offset.unwrap_or(0)).collect();
    for (index, &offset) in indices.into_iter().zip(&packing.offsets) {
        offsets[index] = offset;
    }
    Ok(Packing { offsets, ..packing })
}
