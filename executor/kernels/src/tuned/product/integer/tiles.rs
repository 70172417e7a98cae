//! Tiles of 8-bit products, written once over an instruction that adds a group of products into each 32-bit lane.

use super::instructions::GROUP_BYTES;
use crate::tuned::matrix::MatrixMut;
use crate::tuned::simd::{LINE_BYTES, prefetch_far, prefetch_near, tiered};

/// The rows of a full tile, whose sums take as many registers as those of `f32` do.
pub const TILE_ROWS: usize = 6;

/// What a row multiplies each column's sum and zero point by, to take the zero points out of its raw products.
#[derive(Clone, Copy)]
pub struct RowFactors {
    pub of_column_sum: i32,
    pub of_column_zero: i32,
}

/// Where packed rows and packed columns start.
#[derive(Clone, Copy)]
pub struct IntegerOperands {
    pub left: *const u8,
    pub row_factors: *const RowFactors,
    pub right: *const u8,
    pub column_sums: *const i32,
    pub column_zeros: *const i32,
}

/// What the tiles of one strip read and write.
pub struct Tiles {
    /// The operands, at the strip's first row and at its panel.
    pub operands: IntegerOperands,
    pub row_bytes: usize,
    /// The depth, in groups.
    pub groups: usize,
    /// Its elements are `i32`, unless `as_floats`.
    pub target: MatrixMut,
    pub as_floats: bool,
}

tiered!(
    /// Copies a row, with `flip` XORed in, at the width that groups of this size want. Returns its sum.
    pub unsafe fn pack_row(_s: S, group: usize, row: &[u8], flip: u8, to: &mut [u8]) -> i32 {
        let width = GROUP_BYTES / group;
        if width == 1 {
            for (slot, &value) in to.iter_mut().zip(row) {
                *slot = value ^ flip;
            }
        } else {
            for (slot, &value) in to.as_chunks_mut::<2>().0.iter_mut().zip(row) {
                *slot = u16::from(value ^ flip).to_ne_bytes();
            }
        }
        to[width * row.len()..].fill(0);
        row.iter().fold(0_i32, |sum, &value| sum.wrapping_add((value ^ flip).into()))
    }
);

/// An instruction that multiplies groups of bytes. Every method needs the processor to have it.
pub trait Dot {
    /// A vector of `i32`.
    type Sums: Copy;
    /// One group of weights for each lane.
    type Weights: Copy;
    /// The products in a group.
    const GROUP: usize;
    /// The most rows whose sums fit the registers: [`TILE_ROWS`], or one less.
    const ROWS: usize = TILE_ROWS;

    unsafe fn zero() -> Self::Sums;

    /// A group must be readable for each lane.
    unsafe fn load(weights: *const u8) -> Self::Weights;

    /// Adds the products of one group of a row, which must be readable and aligned, with each lane's group of weights.
    unsafe fn add(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums;
}

/// Plain loops, for the compiler to vectorise.
pub struct Plain<const LANES: usize, const GROUP: usize>;

impl<const LANES: usize, const GROUP: usize> Dot for Plain<LANES, GROUP> {
    type Sums = [i32; LANES];
    type Weights = [[i8; GROUP]; LANES];
    const GROUP: usize = GROUP;

    unsafe fn zero() -> Self::Sums {
        [0; LANES]
    }

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> Self::Weights {
        // SAFETY: the caller gives a group for each lane, and bytes need no alignment.
        unsafe { weights.cast::<Self::Weights>().read() }
    }

    #[inline(always)]
    unsafe fn add(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums {
        // SAFETY: the index stays below `GROUP`, and a group is four bytes or two aligned 16-bit numbers.
        let value = |index| unsafe {
            if GROUP == GROUP_BYTES { i32::from(*left.add(index)) } else { i32::from(*left.cast::<i16>().add(index)) }
        };
        std::array::from_fn(|lane| {
            (0..GROUP).fold(sums[lane], |sum, index| sum.wrapping_add(value(index) * i32::from(weights[lane][index])))
        })
    }
}

/// Computes all rows of a strip against its panel of `VECTORS` vectors.
///
/// # Safety
/// The processor must have `D`. The target's rows must be readable in the operands, with a full panel and a sum and a
/// zero point for each of its columns. No other thread may use the target meanwhile.
#[inline(always)]
pub unsafe fn multiply_strip<D: Dot, const LANES: usize, const VECTORS: usize>(tiles: &Tiles) {
    let rows = tiles.target.rows;
    let panel_bytes = tiles.groups * D::GROUP * LANES * VECTORS;
    // Each tile fetches its share of the next panel.
    let share = panel_bytes.div_ceil(rows.div_ceil(D::ROWS));
    let step = share.div_ceil(tiles.groups).min(LINE_BYTES);
    let mut ahead = tiles.operands.right.wrapping_add(panel_bytes);
    let mut row = 0;
    while row < rows {
        // Seven or eight rows start with a tile of four, since a full one would leave a very low one.
        // SAFETY: no tile has more rows than are left of the strip.
        row += unsafe {
            match rows - row {
                5 | 9.. if const { D::ROWS == 5 } => tile::<D, LANES, VECTORS, 5>(tiles, row, ahead, step),
                6 | 9.. if const { D::ROWS == 6 } => tile::<D, LANES, VECTORS, 6>(tiles, row, ahead, step),
                4.. => tile::<D, LANES, VECTORS, 4>(tiles, row, ahead, step),
                2.. => tile::<D, LANES, VECTORS, 2>(tiles, row, ahead, step),
                _ => tile::<D, LANES, VECTORS, 1>(tiles, row, ahead, step),
            }
        };
        ahead = ahead.wrapping_add(share);
    }
}

/// Computes `ROWS` rows, and returns that number. It fetches `step` bytes from `ahead` on for every group.
///
/// # Safety
/// As [`multiply_strip`] demands, and the rows must lie within the strip.
#[inline(always)]
unsafe fn tile<D: Dot, const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    tiles: &Tiles,
    row: usize,
    mut ahead: *const u8,
    step: usize,
) -> usize {
    const { assert!(size_of::<D::Sums>() == size_of::<[i32; LANES]>()) };
    let IntegerOperands { left, right, .. } = tiles.operands;
    let mut starts = [left; ROWS];
    for (index, start) in starts.iter_mut().enumerate() {
        // Opaque, or the compiler works each row's address out again on every step.
        *start = std::hint::black_box(start.wrapping_add((row + index) * tiles.row_bytes));
        prefetch_near(tiles.target.element(row + index, 0));
    }
    // SAFETY: the processor has `D`.
    let mut sums = [[unsafe { D::zero() }; VECTORS]; ROWS];
    for group in 0..tiles.groups {
        prefetch_far(ahead);
        ahead = ahead.wrapping_add(step);
        // SAFETY: the panel holds `VECTORS` vectors of weights for each group, and each packed row holds every group.
        unsafe {
            let mut weights = [D::load(right); VECTORS];
            for (vector, weight) in weights.iter_mut().enumerate() {
                *weight = D::load(right.add((group * VECTORS + vector) * LANES * D::GROUP));
            }
            for (vectors, start) in sums.iter_mut().zip(starts) {
                for (sum, &weight) in vectors.iter_mut().zip(&weights) {
                    *sum = D::add(*sum, start.add(GROUP_BYTES * group), weight);
                }
            }
        }
    }
    // SAFETY: a vector of sums is `LANES` integers, as asserted above, and the rows lie within the strip.
    unsafe { store_tile::<LANES, VECTORS, ROWS>(tiles, row, std::mem::transmute_copy(&sums)) };
    ROWS
}

/// Takes the zero points out of a tile's raw sums, and stores it.
///
/// # Safety
/// As [`multiply_strip`] demands, and the rows must lie within the strip.
#[inline(always)]
unsafe fn store_tile<const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    tiles: &Tiles,
    row: usize,
    sums: [[[i32; LANES]; VECTORS]; ROWS],
) {
    // SAFETY: there is a sum for each column of a full panel.
    let column_sums = unsafe { tiles.operands.column_sums.cast::<[[i32; LANES]; VECTORS]>().read() };
    // SAFETY: there is a zero point for each column of a full panel.
    let column_zeros = unsafe { tiles.operands.column_zeros.cast::<[[i32; LANES]; VECTORS]>().read() };
    for (index, mut line) in sums.into_iter().enumerate() {
        // SAFETY: each of the strip's rows has its factors.
        let factors = unsafe { *tiles.operands.row_factors.add(row + index) };
        let line = line.as_flattened_mut();
        for ((value, sum), zero) in line.iter_mut().zip(column_sums.as_flattened()).zip(column_zeros.as_flattened()) {
            let exact = value
                .wrapping_add(sum.wrapping_mul(factors.of_column_sum))
                .wrapping_add(zero.wrapping_mul(factors.of_column_zero));
            *value = if tiles.as_floats { (exact as f32).to_bits().cast_signed() } else { exact };
        }
        let to = tiles.target.element(row + index, 0).cast::<i32>();
        // SAFETY: either way this writes the target's columns, which are at most the line's.
        unsafe {
            if tiles.target.columns == line.len() {
                // A length that is a constant becomes a few vector stores, and not a call.
                to.copy_from_nonoverlapping(line.as_ptr(), LANES * VECTORS);
            } else {
                to.copy_from_nonoverlapping(line.as_ptr(), tiles.target.columns);
            }
        }
    }
}
