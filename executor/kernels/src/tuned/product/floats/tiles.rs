//! The innermost loops of an `f32` product: tiles of sums that stay in registers.
//!
//! Each step of depth loads one row of the panel, broadcasts one element of each left-hand row, and adds all their
//! products. A tile of 6 rows by 2 vectors thus makes 12 multiply-adds of 8 loads, and one of 4 vectors 24 of 10.

use std::ops::Range;

use crate::Tier;
use crate::tuned::epilogue::TileExtent;
use crate::tuned::matrix::Position;
use crate::tuned::product::Strip;
use crate::tuned::simd::{LINE_BYTES, LINE_FLOATS, MOST_TILE_VECTORS, Simd, prefetch_far, prefetch_near, tiered};

/// The rows of a full tile: the most whose sums fit the registers beside a row of the panel and a broadcast element.
/// That is 6 × 2 + 2 + 1 of 16 registers, or 6 × 4 + 4 + 1 of 32.
pub const TILE_ROWS: usize = 6;
/// The steps of depth in one turn of a tile's loop.
pub const UNROLL: usize = 4;
/// The sums of a product with one row: enough for two multiply-adds a cycle that each take four cycles.
pub const SINGLE_ROW_VECTORS: usize = 8;
/// Only tiles of at least this many rows have their own code for finishing. Lower ones are rare, and share theirs.
const LEAST_ROWS_FINISHED_IN_PLACE: usize = 4;

/// A contiguous part of every row of the left-hand side, counted from the row's start.
#[derive(Clone, Copy, Debug)]
pub struct RowPart {
    pub offset: usize,
    pub length: usize,
}

/// Where the rows of the left-hand side start.
#[derive(Clone, Copy)]
pub enum RowStarts<'a> {
    Strided(usize),
    Listed(&'a [usize]),
}

/// What the tiles of one strip read.
pub struct Tiles<'a> {
    pub tier: Tier,
    pub strip: &'a Strip<'a>,
    pub left: *const f32,
    pub rows: RowStarts<'a>,
    /// The parts of each row that this pass sums.
    pub parts: &'a [RowPart],
    /// Where this pass starts in the strip's first panel.
    pub right: *const f32,
    /// The distance from one full panel to the next.
    pub panel_stride: usize,
    /// What is needed next, and how many bytes of it to fetch for every [`UNROLL`] steps of depth.
    pub ahead: *const u8,
    pub ahead_step: usize,
}

impl Tiles<'_> {
    #[inline(always)]
    fn row_start(&self, row: usize) -> *const f32 {
        self.left.wrapping_add(match self.rows {
            RowStarts::Strided(stride) => row * stride,
            RowStarts::Listed(offsets) => offsets[row],
        })
    }
}

/// The sums that a tile starts from: zeros, or what the earlier passes stored.
///
/// # Safety
/// `ROWS` rows from `row` on must lie within the strip, whose columns must end in the last of `VECTORS` vectors.
#[inline(always)]
unsafe fn begin_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    strip: &Strip<'_>,
    row: usize,
) -> [[S::Vector; VECTORS]; ROWS] {
    let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
    let tail = strip.target.columns - (VECTORS - 1) * S::LANES;
    if strip.pass > 0 {
        for (index, vectors) in sums.iter_mut().enumerate() {
            for (vector, sum) in vectors.iter_mut().enumerate() {
                let lanes = if vector + 1 == VECTORS { tail } else { S::LANES };
                // SAFETY: these lanes lie within the target, which the pass before has written.
                *sum = unsafe { s.load_some(strip.target.element(row + index, vector * S::LANES), lanes) };
            }
        }
    }
    sums
}

/// Applies the strip's finish to the first `rows` rows of a tile, whose last vector has `tail` lanes, and stores them.
///
/// # Safety
/// That much of the tile, from `corner` on, must lie within the strip, which must be as
/// [`MicroKernel::multiply`](crate::tuned::product::MicroKernel::multiply) demands.
#[inline(always)]
pub unsafe fn finish_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    strip: &Strip<'_>,
    mut sums: [[S::Vector; VECTORS]; ROWS],
    corner: Position,
    rows: usize,
    tail: usize,
) {
    let target = strip.target;
    let origin = Position { row: strip.origin.row + corner.row, column: strip.origin.column + corner.column };
    // SAFETY: the tile lies within the strip, at which the finish's inputs are readable.
    unsafe { strip.finish.apply(s, &mut sums, origin, TileExtent { rows, row_step: 1, tail }) };
    for (index, vectors) in sums.iter().enumerate() {
        for (vector, &sum) in vectors.iter().enumerate() {
            if index < rows {
                let to = target.element(corner.row + index, corner.column + vector * S::LANES);
                // SAFETY: these lanes lie within the target, which is this thread's.
                unsafe { s.store_some(to, if vector + 1 == VECTORS { tail } else { S::LANES }, sum) };
            }
        }
    }
}

tiered!(
    /// Finishes a low or ragged tile from memory, so that each kind of tile need not have the code for it.
    ///
    /// # Safety
    /// `sums` must be `rows` rows of `vectors` vectors, for a tile that [`finish_tile`] would take at this row.
    unsafe fn finish_spilled(s: S, strip: &Strip<'_>, sums: *const f32, row: usize, rows: usize, vectors: usize) {
        for column in (0..strip.target.columns).step_by(S::LANES) {
            let mut tile = [[s.splat(0.0)]; TILE_ROWS];
            for (index, [sum]) in tile.iter_mut().enumerate() {
                // SAFETY: the row is capped to those of `sums`, whose vectors cover the strip's columns.
                *sum = unsafe { s.load(sums.add(index.min(rows - 1) * vectors * S::LANES + column)) };
            }
            let lanes = S::LANES.min(strip.target.columns - column);
            // SAFETY: this is one vector's width of the caller's tile.
            unsafe { finish_tile(s, strip, tile, Position { row, column }, rows, lanes) };
        }
    }
);

/// Adds one step of depth to a tile.
///
/// # Safety
/// Each row must be readable at `position`, and `VECTORS` vectors at `right`.
#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: &mut [[S::Vector; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    position: usize,
    right: *const f32,
) {
    let mut weights = [s.splat(0.0); VECTORS];
    for (vector, weight) in weights.iter_mut().enumerate() {
        // SAFETY: this is one of the `VECTORS` vectors at `right`.
        *weight = unsafe { s.load(right.add(vector * S::LANES)) };
    }
    for (vectors, row) in sums.iter_mut().zip(rows) {
        // SAFETY: the caller vouches for each row at this position.
        let value = s.splat(unsafe { *row.add(position) });
        for (sum, &weight) in vectors.iter_mut().zip(&weights) {
            *sum = s.mul_add(value, weight, *sum);
        }
    }
}

/// Asks for the lines that a tile will touch at its end, so that they arrive while it sums.
#[inline(always)]
fn prefetch_ends(strip: &Strip<'_>, rows: Range<usize>, width: usize) {
    for row in rows.clone() {
        for column in (0..width).step_by(LINE_FLOATS) {
            prefetch_near(strip.target.element(row, column));
        }
    }
    for residual in strip.finish.residuals() {
        for row in rows.clone() {
            for column in (0..width).step_by(LINE_FLOATS) {
                prefetch_near(residual.at(strip.origin.row + row, strip.origin.column + column).start);
            }
        }
    }
}

tiered!(
    /// Computes `rows`, a multiple of `ROWS`, against a panel of `VECTORS` vectors.
    ///
    /// # Safety
    /// The rows must lie within the strip, which must be as
    /// [`MicroKernel::multiply`](crate::tuned::product::MicroKernel::multiply) demands.
    unsafe fn multiply_tiles<const ROWS: usize, const VECTORS: usize>(s: S, tiles: &mut Tiles<'_>, rows: Range<usize>) {
        if const { VECTORS > S::TILE_VECTORS } {
            unreachable!("the tile does not fit the registers");
        }
        let strip = tiles.strip;
        let width = VECTORS * S::LANES;
        let ahead_step = tiles.ahead_step;
        // With nothing to fetch, asking again for a line that is there costs less than a branch.
        let mut ahead = if ahead_step == 0 { tiles.right.cast() } else { tiles.ahead };
        for row in rows.step_by(ROWS) {
            let mut starts = [tiles.left; ROWS];
            for (index, start) in starts.iter_mut().enumerate() {
                *start = tiles.row_start(row + index);
            }
            prefetch_ends(strip, row..row + ROWS, width);

            // SAFETY: the tile lies within the strip, whose panel has `VECTORS` vectors.
            let mut sums = unsafe { begin_tile::<S, ROWS, VECTORS>(s, strip, row) };
            let mut right = tiles.right;
            for part in tiles.parts {
                let mut position = part.offset;
                let end = part.offset + part.length;
                while position + UNROLL <= end {
                    prefetch_far(ahead);
                    if ahead_step > LINE_BYTES {
                        // A strip of few tiles must fetch faster: here, half as much as it reads.
                        for line in 1..(UNROLL * width).div_ceil(2 * LINE_FLOATS) {
                            prefetch_far(ahead.wrapping_add(LINE_BYTES * line));
                        }
                    }
                    ahead = ahead.wrapping_add(ahead_step);
                    for index in 0..UNROLL {
                        // SAFETY: the position lies within a part, and `right` has moved one row for each before it.
                        unsafe { step(s, &mut sums, &starts, position + index, right.add(index * width)) };
                    }
                    position += UNROLL;
                    right = right.wrapping_add(UNROLL * width);
                }
                while position < end {
                    // SAFETY: the position lies within a part, and `right` has moved one row for each before it.
                    unsafe { step(s, &mut sums, &starts, position, right) };
                    position += 1;
                    right = right.wrapping_add(width);
                }
            }

            if strip.target.columns == width && const { ROWS >= LEAST_ROWS_FINISHED_IN_PLACE } {
                // SAFETY: the tile is whole, and lies within the strip.
                unsafe { finish_tile(s, strip, sums, Position { row, column: 0 }, ROWS, S::LANES) };
            } else {
                // A copy, because taking the address of the sums would keep them out of the registers.
                let spilled = sums;
                // SAFETY: `spilled` is the tile's `ROWS` rows of `VECTORS` vectors.
                unsafe { finish_spilled(tiles.tier, strip, spilled.as_ptr().cast(), row, ROWS, VECTORS) };
            }
        }
        tiles.ahead = ahead;
    }
);

tiered!(
    /// Computes one row against several panels.
    ///
    /// # Safety
    /// The strip must be as [`MicroKernel::multiply`](crate::tuned::product::MicroKernel::multiply) demands, with as
    /// many panels of the tier's full width as make [`SINGLE_ROW_VECTORS`] vectors.
    pub unsafe fn single_row(s: S, tiles: &Tiles<'_>) {
        /// How many rows ahead each panel is fetched. More only crowds the first-level cache.
        const ROWS_AHEAD: usize = 5;
        let width = S::TILE_VECTORS * S::LANES;
        let left = tiles.row_start(0);
        let mut right = tiles.right;
        // SAFETY: the strip is one row of exactly these vectors.
        let mut sums = unsafe { begin_tile::<S, 1, SINGLE_ROW_VECTORS>(s, tiles.strip, 0) };
        for part in tiles.parts {
            for position in part.offset..part.offset + part.length {
                // SAFETY: the position lies within a part of the row.
                let value = s.splat(unsafe { *left.add(position) });
                for (vector, sum) in sums[0].iter_mut().enumerate() {
                    let column = vector % S::TILE_VECTORS * S::LANES;
                    let from = right.wrapping_add(vector / S::TILE_VECTORS * tiles.panel_stride + column);
                    if column.is_multiple_of(LINE_FLOATS) {
                        prefetch_near(from.wrapping_add(ROWS_AHEAD * width));
                    }
                    // SAFETY: this is a vector of one of the strip's full panels, in the row for this position.
                    *sum = s.mul_add(value, unsafe { s.load(from) }, *sum);
                }
                right = right.wrapping_add(width);
            }
        }
        // SAFETY: the sums are the whole strip.
        unsafe { finish_tile(s, tiles.strip, sums, Position::default(), 1, S::LANES) };
    }
);

type MultiplyTiles = unsafe fn(Tier, &mut Tiles<'_>, Range<usize>);

const fn by_height<const VECTORS: usize>() -> [MultiplyTiles; TILE_ROWS] {
    [
        multiply_tiles::<1, VECTORS>,
        multiply_tiles::<2, VECTORS>,
        multiply_tiles::<3, VECTORS>,
        multiply_tiles::<4, VECTORS>,
        multiply_tiles::<5, VECTORS>,
        multiply_tiles::<6, VECTORS>,
    ]
}

/// The loop for each kind of tile: by the vectors of its panel, and then by its rows, each less one.
pub static TILES: [[MultiplyTiles; TILE_ROWS]; MOST_TILE_VECTORS] =
    [by_height::<1>(), by_height::<2>(), by_height::<3>(), by_height::<4>()];
