//! The matrix product under every matmul, convolution and attention, for every element type.
//!
//! The words, from the smallest unit to the largest:
//!
//! | Word | What it is | Where it should stay |
//! |---|---|---|
//! | Tile | The sums of a few rows by one panel | In registers |
//! | Panel | A few vectors' width of the right-hand side's columns, stored contiguously ([`Panels`]) | In a cache, while a block's tiles use it |
//! | Strip | All rows of a block by one panel, for one pass | |
//! | Pass | A stretch of the depth, which is the axis that is summed | |
//! | Block | Some rows by some panels ([`Block`]) | Its rows stay in a cache while the panels go by |
//! | Task | One thread's share of the rows and panels ([`Grid`]) | |
//!
//! A [`MicroKernel`] knows the element types and the instructions, and computes one strip. All the rest is written once:
//! [`Block::multiply`] walks the passes and panels and applies the epilogue, and [`driver`] cuts a whole matmul into
//! tasks and blocks. Convolutions and attention cut their own blocks, and share the former. Products of [`integer`]s share
//! the latter's cuts, but walk their own blocks, because their result may be too narrow to hold the sums.
//!
//! A result's terms are summed in an order that no choice of blocks or threads changes, so its bits stay the same.

mod block;
pub mod codes;
pub mod compact;
mod driver;
pub mod floats;
mod grid;
pub mod integer;
mod panels;
pub mod rounded;

use std::ops::Range;

pub use block::{Block, Placed};
pub use grid::{Grid, SINGLE_ROW_PANELS};
pub use panels::{Panels, Strides};

use super::epilogue::Finish;
use super::matrix::{MatrixMut, Position};

/// The innermost loops of a product, for one pair of element types.
pub trait MicroKernel: Send + Sync {
    /// Where a block's rows and the panels lie in one run, in the forms that this kernel reads.
    type Operands<'a>;

    /// The rows of a full tile. Blocks are cut at multiples of it, so that only a product's last block has low tiles.
    const TILE_ROWS: usize;

    /// How the result's columns are cut into panels.
    fn panels(&self) -> &Panels;

    /// Into how many passes the depth is cut. Between passes, the result holds partial sums.
    fn passes(&self) -> usize {
        1
    }

    /// How many of the `remaining` panels the next strip of so many rows should take.
    fn strip_panels(&self, _rows: usize, _remaining: Range<usize>) -> usize {
        1
    }

    /// Computes a strip, applies its finish, and stores it.
    ///
    /// # Safety
    /// The operands must be readable at the strip's rows and panels, and the finish's inputs at its origin. No other
    /// thread may use the strip's target meanwhile.
    unsafe fn multiply(&self, operands: &Self::Operands<'_>, strip: &Strip<'_>);
}

/// One call of a [`MicroKernel`].
pub struct Strip<'a> {
    pub pass: usize,
    pub panels: Range<usize>,
    /// The block's rows of the result, at these panels' columns.
    pub target: MatrixMut,
    /// What to apply to the sums while they are in registers. Before the last pass, that is nothing.
    pub finish: &'a Finish,
    /// Where the target lies in the finish's inputs.
    pub origin: Position,
    /// The pass and the panel of the strip that follows, for prefetching. The panel may lie past the last.
    pub next_pass: usize,
    pub next_panel: usize,
}

/// A product with fewer rows takes about as long as one with this many, because reading the weights is then the limit.
pub const MEMORY_BOUND_ROWS: usize = 8;

/// A rough time on one thread for so many multiply-adds of `f32`. It only decides how far work is split among threads.
pub fn nanoseconds(multiply_adds: usize) -> usize {
    /// 100 GFLOP/s, which is about what one core with AVX2 reaches.
    const MULTIPLY_ADDS_A_NANOSECOND: usize = 50;
    multiply_adds / MULTIPLY_ADDS_A_NANOSECOND
}
