//! The micro-kernel for `f32`.
//!
//! The left-hand side is never packed. It is read in place, as rows that are each made of the same few contiguous
//! parts. A matmul's row has one part, and a convolution's has one for each line of its window.

mod blocking;
pub mod matmul;
mod tiles;

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use blocking::BlockSizes;
pub use tiles::{RowPart, RowStarts, TILE_ROWS, finish_tile};
use tiles::{SINGLE_ROW_VECTORS, TILES, Tiles, UNROLL, single_row};

use super::{MicroKernel, Panels, Strip};
use crate::{Machine, Tier};

/// Multiplies rows of `f32` by panels of `f32`.
#[derive(Clone, Debug)]
pub struct Floats {
    tier: Tier,
    panels: Panels,
    /// The parts of a row, cut where a pass ends.
    parts: SmallVec<[RowPart; 3]>,
    passes: SmallVec<[Pass; 1]>,
    block_rows: usize,
    /// Whether the panels are likely to be out of the caches, so that each strip should fetch the next one's.
    is_uncached: bool,
}

#[derive(Clone, Debug)]
struct Pass {
    /// Its indices in [`Floats::parts`].
    parts: Range<usize>,
    /// The row of the panels at which it starts.
    first_depth: usize,
}

/// Where a block's operands lie.
#[derive(Clone, Copy)]
pub struct FloatOperands<'a> {
    pub left: *const f32,
    pub rows: RowStarts<'a>,
    /// The start of panel 0.
    pub right: *const f32,
}

impl FloatOperands<'static> {
    /// Operands whose left-hand rows lie evenly apart.
    pub fn strided(left: *const f32, row_stride: usize, right: *const f32) -> Self {
        Self { left, rows: RowStarts::Strided(row_stride), right }
    }
}

impl Floats {
    /// For a product with about `rows` rows on each thread. The lengths of `parts` add up to the panels' depth.
    pub fn new(machine: &Machine, panels: Panels, rows: usize, parts: impl IntoIterator<Item = RowPart>) -> Self {
        let mut depth = 0;
        let in_order = parts.into_iter().map(|part| {
            depth += part.length;
            (depth - part.length, part)
        });
        Self::with_gaps(machine, panels, rows, in_order)
    }

    /// For a product that leaves some rows of the panels out. Each part comes with the row at which its weights start, and
    /// each gap ends a pass.
    pub fn with_gaps(
        machine: &Machine,
        panels: Panels,
        rows: usize,
        parts: impl IntoIterator<Item = (usize, RowPart)>,
    ) -> Self {
        let sizes = BlockSizes::new(machine.caches, &panels, rows);
        let mut cut = SmallVec::<[RowPart; 3]>::new();
        let mut passes = SmallVec::new();
        let mut pass = Pass { parts: 0..0, first_depth: 0 };
        let mut filled = 0;
        for (mut depth, RowPart { mut offset, mut length }) in parts {
            while length > 0 {
                if filled == 0 {
                    pass.first_depth = depth;
                } else if filled == sizes.pass_depth || depth != pass.first_depth + filled {
                    let next = Pass { parts: cut.len()..cut.len(), first_depth: depth };
                    passes.push(std::mem::replace(&mut pass, next));
                    filled = 0;
                }
                let taken = length.min(sizes.pass_depth - filled);
                match cut.last_mut() {
                    Some(last) if filled > 0 && last.offset + last.length == offset => last.length += taken,
                    _ => cut.push(RowPart { offset, length: taken }),
                }
                pass.parts.end = cut.len();
                offset += taken;
                depth += taken;
                length -= taken;
                filled += taken;
            }
        }
        passes.push(pass);
        Self { tier: machine.tier, panels, parts: cut, passes, block_rows: sizes.rows, is_uncached: sizes.is_uncached }
    }

    /// For a product whose left-hand rows are contiguous.
    pub fn contiguous(machine: &Machine, panels: Panels, rows: usize) -> Self {
        Self::new(machine, panels, rows, [RowPart { offset: 0, length: panels.depth }])
    }

    /// For a product with only some of the panels' rows, and the same columns of the left-hand side. It is one pass over
    /// operands that are in a cache. Making it allocates nothing, so a kernel may do that while it runs.
    #[inline]
    pub fn over_depth(tier: Tier, panels: Panels, depth: Range<usize>) -> Self {
        let parts = smallvec![RowPart { offset: depth.start, length: depth.len() }];
        let passes = smallvec![Pass { parts: 0..1, first_depth: depth.start }];
        Self { tier, panels, parts, passes, block_rows: TILE_ROWS, is_uncached: false }
    }

    /// Says whether the panels are likely to be out of the caches, whatever their size.
    pub fn uncached(self, is_uncached: bool) -> Self {
        Self { is_uncached, ..self }
    }

    /// For a model's weights, in a product of so many rows. If one block takes them all, the weights were last read a
    /// whole run ago, and are out of the caches however small they are.
    pub fn for_weights(self, rows: usize) -> Self {
        if rows <= self.block_rows { self.uncached(true) } else { self }
    }

    /// The most rows that a block should have.
    pub fn block_rows(&self) -> usize {
        self.block_rows
    }

    /// Where a pass starts in a panel.
    #[inline]
    fn pass_start(&self, right: *const f32, pass: usize, panel: usize) -> *const f32 {
        right.wrapping_add(self.panels.start(panel) + self.passes[pass].first_depth * self.panels.stride(panel))
    }
}

impl MicroKernel for Floats {
    type Operands<'a> = FloatOperands<'a>;

    const TILE_ROWS: usize = TILE_ROWS;

    #[inline]
    fn panels(&self) -> &Panels {
        &self.panels
    }

    #[inline]
    fn passes(&self) -> usize {
        self.passes.len()
    }

    /// One row does too little with a panel to keep the processor busy, so it takes several, if they are full.
    #[inline]
    fn strip_panels(&self, rows: usize, remaining: Range<usize>) -> usize {
        let Panels { columns, width, lanes, .. } = self.panels;
        if rows > 1 || width != self.tier.tile_vectors() * lanes {
            return 1;
        }
        let wanted = SINGLE_ROW_VECTORS / self.tier.tile_vectors();
        if wanted <= remaining.len() && (remaining.start + wanted) * width <= columns { wanted } else { 1 }
    }

    #[inline]
    unsafe fn multiply(&self, operands: &FloatOperands<'_>, strip: &Strip<'_>) {
        let mut tiles = Tiles {
            tier: self.tier,
            strip,
            left: operands.left,
            rows: operands.rows,
            parts: &self.parts[self.passes[strip.pass].parts.clone()],
            right: self.pass_start(operands.right, strip.pass, strip.panels.start),
            panel_stride: self.panels.start(1),
            ahead: self.pass_start(operands.right, strip.next_pass, strip.next_panel).cast(),
            ahead_step: 0,
        };
        if strip.panels.len() > 1 {
            // SAFETY: `strip_panels` gives several panels only to one row, and then as many full ones as this takes.
            return unsafe { single_row(self.tier, &tiles) };
        }

        // The rows are covered by tiles of two heights, as equal as they can be. Dividing is quicker in 32 bits.
        let rows = strip.target.rows;
        let count = rows.div_ceil(TILE_ROWS) as u32;
        let height = (rows as u32 / count) as usize;
        let taller_rows = (rows as u32 % count) as usize * (height + 1);
        let stride = self.panels.stride(strip.panels.start);
        if self.is_uncached {
            // The next panel is fetched evenly over all the tiles of this one.
            tiles.ahead_step = ((size_of::<f32>() * UNROLL * stride) as u32).div_ceil(count) as usize;
        }
        let by_height = &TILES[stride / self.panels.lanes - 1];
        if taller_rows > 0 {
            // SAFETY: these are whole tiles of `height + 1` rows of the strip, for which the caller vouches.
            unsafe { by_height[height](self.tier, &mut tiles, 0..taller_rows) };
        }
        // SAFETY: the rest of the strip is whole tiles of `height` rows.
        unsafe { by_height[height - 1](self.tier, &mut tiles, taller_rows..rows) };
    }
}
