//! The innermost loops of a matrix product: tiles of sums that stay in registers.

use std::ops::Range;

use super::chain::Target;
use super::epilogue::Finish;
use super::simd::{Simd, prefetch, tiered};
use crate::Tier;

/// The steps of depth in one turn of a tile's loop.
pub const UNROLL: usize = 4;
pub const SINGLE_ROW_VECTORS: usize = 8;

/// A contiguous part of every row of the left-hand side.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub offset: usize,
    pub length: usize,
}

/// Where the rows of the left-hand side start.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Strided(usize),
    Listed(&'a [usize]),
}

/// Some rows against one panel, for one pass.
pub struct Strip<'a> {
    pub tier: Tier,
    pub left: *const f32,
    pub rows: Rows<'a>,
    pub pieces: &'a [Piece],
    pub right: *const f32,
    pub panel_stride: usize,
    pub target: Target,
    /// Whether the target holds the sums of earlier passes.
    pub accumulates: bool,
    pub finish: &'a Finish,
    /// The target's row and column in the finish's inputs.
    pub origin: (usize, usize),
    /// What is needed next, and how many bytes of it to fetch for every `UNROLL` steps of depth.
    pub ahead: *const u8,
    pub ahead_step: usize,
}

impl Strip<'_> {
    #[inline(always)]
    fn row(&self, row: usize) -> *const f32 {
        self.left.wrapping_add(match self.rows {
            Rows::Strided(stride) => row * stride,
            Rows::Listed(offsets) => offsets[row],
        })
    }

    /// The sums that a tile starts from.
    #[inline(always)]
    unsafe fn begin<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        row: usize,
    ) -> [[S::Vector; VECTORS]; ROWS] {
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        let tail = self.target.columns - (VECTORS - 1) * S::LANES;
        if self.accumulates {
            for (index, vectors) in sums.iter_mut().enumerate() {
                for (vector, sum) in vectors.iter_mut().enumerate() {
                    let from =
                        self.target.start.wrapping_add((row + index) * self.target.row_stride + vector * S::LANES);
                    // SAFETY: the tile is within the target.
                    *sum = unsafe { s.load_some(from, if vector + 1 == VECTORS { tail } else { S::LANES }) };
                }
            }
        }
        sums
    }

    /// Finishes and stores the first `rows` rows of a tile, whose last vector has `tail` lanes.
    ///
    /// # Safety
    /// The tile must lie within the target, at which the finish's inputs must be readable.
    #[inline(always)]
    pub unsafe fn end<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        row: usize,
        (column, tail): (usize, usize),
        rows: usize,
    ) {
        let Target { start, row_stride, .. } = self.target;
        // SAFETY: the tile is within the target, and so within the epilogue's inputs.
        unsafe {
            self.finish.apply(s, &mut sums, (self.origin.0 + row, self.origin.1 + column), (rows, 1), tail);
            for (index, vectors) in sums.iter().enumerate() {
                for (vector, &sum) in vectors.iter().enumerate() {
                    if index < rows {
                        let to = start.add((row + index) * row_stride + column + vector * S::LANES);
                        s.store_some(to, if vector + 1 == VECTORS { tail } else { S::LANES }, sum);
                    }
                }
            }
        }
    }
}

tiered!(
    /// Ends a low or ragged tile from memory, so that each kind of tile need not have the code for it.
    unsafe fn end_spilled(s: S, strip: &Strip<'_>, sums: *const f32, row: usize, rows: usize, vectors: usize) {
        for column in (0..strip.target.columns).step_by(S::LANES) {
            let mut tile = [[s.splat(0.0)]; 6];
            // SAFETY: `sums` is `rows` rows of `vectors` vectors, for a tile within the target.
            unsafe {
                for (index, [sum]) in tile.iter_mut().enumerate() {
                    *sum = s.load(sums.add(index.min(rows - 1) * vectors * S::LANES + column));
                }
                strip.end(s, tile, row, (column, S::LANES.min(strip.target.columns - column)), rows);
            }
        }
    }
);

/// Adds one step of depth to a tile.
#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: &mut [[S::Vector; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    position: usize,
    right: *const f32,
) {
    // SAFETY: the position is within a piece of each row, and `right` is the panel's row for it.
    unsafe {
        let mut weights = [s.splat(0.0); VECTORS];
        for (vector, weight) in weights.iter_mut().enumerate() {
            *weight = s.load(right.add(vector * S::LANES));
        }
        for (vectors, row) in sums.iter_mut().zip(rows) {
            let value = s.splat(*row.add(position));
            for (sum, &weight) in vectors.iter_mut().zip(&weights) {
                *sum = s.mul_add(value, weight, *sum);
            }
        }
    }
}

tiered!(
    /// Computes `rows`, a multiple of `ROWS`, against a panel of `VECTORS` vectors.
    ///
    /// # Safety
    /// As for [`Gemm::multiply`](super::gemm::Gemm::multiply).
    unsafe fn multiply_tiles<const ROWS: usize, const VECTORS: usize>(s: S, strip: &mut Strip<'_>, rows: Range<usize>) {
        if const { VECTORS > S::TILE_VECTORS } {
            unreachable!("the tile does not fit the registers");
        }
        let (width, tail) = (VECTORS * S::LANES, strip.target.columns - (VECTORS - 1) * S::LANES);
        let ahead_step = strip.ahead_step;
        let mut ahead = if ahead_step == 0 { strip.right.cast() } else { strip.ahead };
        for row in rows.step_by(ROWS) {
            let mut starts = [strip.left; ROWS];
            for (index, start) in starts.iter_mut().enumerate() {
                *start = strip.row(row + index);
                for line in (0..width).step_by(16) {
                    prefetch::<true>(
                        strip.target.start.wrapping_add((row + index) * strip.target.row_stride + line).cast(),
                    );
                }
            }
            for residual in strip.finish.residuals() {
                for index in 0..ROWS {
                    for line in (0..width).step_by(16) {
                        prefetch::<true>(
                            residual.from(strip.origin.0 + row + index, strip.origin.1 + line).start.cast(),
                        );
                    }
                }
            }
            // SAFETY: as for `Gemm::multiply`. `right` moves on by one row of the panel for each position of a piece.
            unsafe {
                let (mut sums, mut right) = (strip.begin::<S, ROWS, VECTORS>(s, row), strip.right);
                for piece in strip.pieces {
                    let (mut position, end) = (piece.offset, piece.offset + piece.length);
                    while position + UNROLL <= end {
                        prefetch::<false>(ahead);
                        if ahead_step > 64 {
                            for line in 1..(UNROLL * width).div_ceil(32) {
                                prefetch::<false>(ahead.wrapping_add(64 * line));
                            }
                        }
                        ahead = ahead.wrapping_add(ahead_step);
                        for index in 0..UNROLL {
                            step(s, &mut sums, &starts, position + index, right.add(index * width));
                        }
                        (position, right) = (position + UNROLL, right.add(UNROLL * width));
                    }
                    while position < end {
                        step(s, &mut sums, &starts, position, right);
                        (position, right) = (position + 1, right.add(width));
                    }
                }
                if tail == S::LANES && const { ROWS > 3 } {
                    strip.end(s, sums, row, (0, S::LANES), ROWS);
                } else {
                    let spilled = sums;
                    end_spilled(strip.tier, strip, spilled.as_ptr().cast(), row, ROWS, VECTORS);
                }
            }
        }
        strip.ahead = ahead;
    }
);

tiered!(
    /// Computes one row against as many full panels as make `SINGLE_ROW_VECTORS` vectors.
    ///
    /// # Safety
    /// As for [`Gemm::multiply`](super::gemm::Gemm::multiply).
    pub unsafe fn single_row(s: S, strip: &Strip<'_>) {
        /// How many rows ahead each panel is fetched. More only crowds the first-level cache.
        const DISTANCE: usize = 5;
        // SAFETY: as for `Gemm::multiply`.
        unsafe {
            let (mut sums, left, mut right) =
                (strip.begin::<S, 1, SINGLE_ROW_VECTORS>(s, 0), strip.row(0), strip.right);
            for piece in strip.pieces {
                for position in piece.offset..piece.offset + piece.length {
                    let value = s.splat(*left.add(position));
                    for (vector, sum) in sums[0].iter_mut().enumerate() {
                        let within = vector % S::TILE_VECTORS * S::LANES;
                        let from = right.add(vector / S::TILE_VECTORS * strip.panel_stride + within);
                        if within.is_multiple_of(16) {
                            prefetch::<true>(from.wrapping_add(DISTANCE * S::TILE_VECTORS * S::LANES).cast());
                        }
                        *sum = s.mul_add(value, s.load(from), *sum);
                    }
                    right = right.add(S::TILE_VECTORS * S::LANES);
                }
            }
            strip.end(s, sums, 0, (0, S::LANES), 1);
        }
    }
);

macro_rules! by_height {
    ($vectors:literal) => {
        [
            multiply_tiles::<1, $vectors>,
            multiply_tiles::<2, $vectors>,
            multiply_tiles::<3, $vectors>,
            multiply_tiles::<4, $vectors>,
            multiply_tiles::<5, $vectors>,
            multiply_tiles::<6, $vectors>,
        ]
    };
}

type Tiles = unsafe fn(Tier, &mut Strip<'_>, Range<usize>);
/// By the vectors of the panel, and then by the rows of a tile, each less one.
pub const TILES: [[Tiles; 6]; 4] = [by_height!(1), by_height!(2), by_height!(3), by_height!(4)];
