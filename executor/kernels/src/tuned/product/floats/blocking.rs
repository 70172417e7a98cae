//! Why the blocks of an `f32` product have their sizes.
//!
//! A block's rows are read again for every panel, and a panel is read again for every tile of the block. So both should
//! be found in a cache, and which cache depends on the size of the right-hand side:
//!
//! - **Small weights** take at most half of the second-level cache, and stay there from block to block. Reading them
//!   again is then cheap, so blocks are low enough for their rows to stay in the first-level cache, and there is one pass.
//! - **Large weights** come from memory, once for every block. So blocks are tall, with their rows in half of the
//!   second-level cache. For enough rows to fit there beside a panel or two, the depth is cut into passes.
//!
//! The shares of the caches follow from that. The bounds around them do not: they are tuning, to be changed only with
//! `cargo xtask bench peers` at hand. None of it changes a result's bits.

use std::ops::RangeInclusive;

use super::tiles::TILE_ROWS;
use crate::machine::Caches;
use crate::tuned::product::Panels;
use crate::tuned::walk::even_part;

/// The rows of a block under small weights. Fewer would not repay a strip's setting up.
const LOW_BLOCK_ROWS: RangeInclusive<usize> = 4 * TILE_ROWS..=16 * TILE_ROWS;
/// The rows of a block under large weights. Fewer would wait for memory, and more no longer read less that matters.
const TALL_BLOCK_ROWS: RangeInclusive<usize> = 8 * TILE_ROWS..=44 * TILE_ROWS;
/// A pass stores and loads its partial sums once, which is negligible by this depth.
const MOST_PASS_DEPTH: usize = 1024;
/// Keeps a plan small even for a depth that no memory could hold.
const MOST_PASSES: usize = 1024;

/// The sizes of a product's blocks.
pub struct BlockSizes {
    pub rows: usize,
    pub pass_depth: usize,
    /// Whether the weights are too large to be found in a cache.
    pub is_uncached: bool,
}

impl BlockSizes {
    /// For a product with about `rows` rows on each thread.
    pub fn new(caches: Caches, panels: &Panels, rows: usize) -> Self {
        let depth = panels.depth.max(1);
        let is_uncached = panels.size() > floats_in(caches.second) / 2;
        if !is_uncached {
            return Self { rows: low_block_rows(caches, depth, panels.columns), pass_depth: depth, is_uncached };
        }
        // One row reads each weight once whatever is done, and does best on long streams.
        let deepest = if rows == 1 { depth } else { deepest_pass(caches, panels.width) };
        let pass_depth = even_part(depth, deepest.max(depth / MOST_PASSES));
        let rows = even_part(rows, tall_block_rows(caches, pass_depth)).next_multiple_of(TILE_ROWS);
        Self { rows, pass_depth, is_uncached }
    }
}

fn floats_in(bytes: usize) -> usize {
    bytes / size_of::<f32>()
}

fn within(bounds: RangeInclusive<usize>, rows: usize) -> usize {
    rows.clamp(*bounds.start(), *bounds.end())
}

/// Half of the first-level cache holds the block's rows, of the left-hand side or of the result, whichever are longer.
fn low_block_rows(caches: Caches, depth: usize, columns: usize) -> usize {
    const UNIT: usize = 2 * TILE_ROWS;
    within(LOW_BLOCK_ROWS, floats_in(caches.first) / 2 / depth.max(columns)) / UNIT * UNIT
}

/// A fifth of the second-level cache holds one pass of a panel. The next, which is being fetched, takes another.
fn deepest_pass(caches: Caches, width: usize) -> usize {
    (floats_in(caches.second) / 5 / width).min(MOST_PASS_DEPTH)
}

/// Half of the second-level cache holds one pass of the block's rows.
fn tall_block_rows(caches: Caches, pass_depth: usize) -> usize {
    within(TALL_BLOCK_ROWS, floats_in(caches.second) / 2 / pass_depth)
}
