//! The two products of attention for a few queries, on keys and values that are read where they lie, as contiguous rows.
//!
//! Memory bounds these loops. So each key or value is loaded once for up to three queries, and each loop fetches rows that will
//! be needed *next*. A query's arithmetic is the same whatever others go with it.

use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::simd::{LINE_FLOATS, Simd, prefetch_near, tiered};

/// The queries of a tile. Each has this many vectors of sums, which makes 12 registers.
const TILE_ROWS: usize = 3;
const TILE_VECTORS: usize = 4;

/// Stands for the next rows where none are worth fetching.
pub const NOTHING_NEXT: Matrix = Matrix::ZEROS;

tiered!(
    /// Each query's product with each key, where both are rows of `depth` elements.
    ///
    /// # Safety
    /// There must be a readable query for each row of the scores, and a readable key for each column.
    pub unsafe fn score_keys(s: S, queries: Matrix, keys: Matrix, depth: usize, scores: MatrixMut, next: Matrix) {
        for row in (0..scores.rows).step_by(TILE_ROWS) {
            let queries = queries.at(row, 0);
            let tile = MatrixMut { start: scores.element(row, 0), ..scores };
            // SAFETY: each arm has no more rows than are left.
            unsafe {
                match scores.rows - row {
                    1 => score_rows::<S, 1>(s, queries, keys, depth, tile, next),
                    2 => score_rows::<S, 2>(s, queries, keys, depth, tile, next),
                    _ => score_rows::<S, TILE_ROWS>(s, queries, keys, depth, tile, next),
                }
            }
        }
    }
);

/// # Safety
/// As [`score_keys`] demands, for the first `ROWS` rows.
#[inline(always)]
unsafe fn score_rows<S: Simd, const ROWS: usize>(
    s: S,
    queries: Matrix,
    keys: Matrix,
    depth: usize,
    scores: MatrixMut,
    next: Matrix,
) {
    let whole = depth / S::LANES * S::LANES;
    for first in (0..scores.columns).step_by(TILE_VECTORS) {
        // The last tile repeats the last key.
        let columns: [usize; TILE_VECTORS] = std::array::from_fn(|index| (first + index).min(scores.columns - 1));
        let starts = columns.map(|column| keys.at(column, 0).start);
        for line in (0..depth).step_by(LINE_FLOATS) {
            columns.iter().for_each(|&column| prefetch_near(next.at(column, line).start));
        }
        let mut sums = [[s.splat(0.0); TILE_VECTORS]; ROWS];
        for at in (0..whole).step_by(S::LANES) {
            // SAFETY: a whole vector is left of each query and each key.
            unsafe { add_products(s, &mut sums, queries, starts, at, S::LANES) };
        }
        if whole < depth {
            // SAFETY: so many lanes are left of each query and each key.
            unsafe { add_products(s, &mut sums, queries, starts, whole, depth - whole) };
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let totals = s.sum_each(sums);
            if first + TILE_VECTORS <= scores.columns {
                // SAFETY: these are four of the row's scores.
                unsafe { scores.element(row, first).cast::<[f32; TILE_VECTORS]>().write(totals) };
            } else {
                for (column, total) in columns.into_iter().zip(totals) {
                    // SAFETY: the column is capped to the row's scores.
                    unsafe { *scores.element(row, column) = total };
                }
            }
        }
    }
}

/// # Safety
/// So many lanes must be readable from `at` on, in `ROWS` queries and in each key.
#[inline(always)]
unsafe fn add_products<S: Simd, const ROWS: usize>(
    s: S,
    sums: &mut [[S::Vector; TILE_VECTORS]; ROWS],
    queries: Matrix,
    keys: [*const f32; TILE_VECTORS],
    at: usize,
    lanes: usize,
) {
    let mut parts = [s.splat(0.0); ROWS];
    for (row, part) in parts.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these lanes of the query.
        *part = unsafe { s.load_some(queries.at(row, 0).start.add(at), lanes) };
    }
    for (index, key) in keys.into_iter().enumerate() {
        // SAFETY: the caller vouches for these lanes of the key.
        let key = unsafe { s.load_some(key.add(at), lanes) };
        for (sums, &part) in sums.iter_mut().zip(&parts) {
            sums[index] = s.mul_add(part, key, sums[index]);
        }
    }
}

tiered!(
    /// The sums of the values, which are rows, by each row of weights.
    ///
    /// # Safety
    /// There must be a row of weights for each of the result's, and a value as wide as the result for each of their columns.
    pub unsafe fn mix_values(s: S, weights: MatrixMut, values: Matrix, result: MatrixMut, next: Matrix) {
        for row in (0..result.rows).step_by(TILE_ROWS) {
            let weights = MatrixMut { start: weights.element(row, 0), ..weights };
            let tile = MatrixMut { start: result.element(row, 0), ..result };
            // SAFETY: each arm has no more rows than are left.
            unsafe {
                match result.rows - row {
                    1 => mix_rows::<S, 1>(s, weights, values, tile, next),
                    2 => mix_rows::<S, 2>(s, weights, values, tile, next),
                    _ => mix_rows::<S, TILE_ROWS>(s, weights, values, tile, next),
                }
            }
        }
    }
);

/// # Safety
/// As [`mix_values`] demands, for the first `ROWS` rows.
#[inline(always)]
unsafe fn mix_rows<S: Simd, const ROWS: usize>(
    s: S,
    weights: MatrixMut,
    values: Matrix,
    result: MatrixMut,
    next: Matrix,
) {
    let step = TILE_VECTORS * S::LANES;
    let wide = result.columns / step * step;
    for column in (0..wide).step_by(step) {
        let tile = result.only_columns(column..column + step);
        // SAFETY: a whole tile's vectors are left of the values and of the result.
        unsafe {
            mix_tile::<S, ROWS, TILE_VECTORS>(s, weights, values.at(0, column), tile, S::LANES, next.at(0, column))
        };
    }
    for column in (wide..result.columns).step_by(S::LANES) {
        let lanes = S::LANES.min(result.columns - column);
        let tile = result.only_columns(column..column + lanes);
        // SAFETY: so many lanes are left of the values and of the result.
        unsafe { mix_tile::<S, ROWS, 1>(s, weights, values.at(0, column), tile, lanes, next.at(0, column)) };
    }
}

/// # Safety
/// The result's first `ROWS` rows, and a value for each weight, must have `VECTORS` vectors of so many lanes.
#[inline(always)]
unsafe fn mix_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    weights: MatrixMut,
    values: Matrix,
    result: MatrixMut,
    lanes: usize,
    next: Matrix,
) {
    let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
    for key in 0..weights.columns {
        for line in (0..VECTORS * S::LANES).step_by(LINE_FLOATS) {
            prefetch_near(next.at(key, 0).start.wrapping_add(line));
        }
        let mut factors = [s.splat(0.0); ROWS];
        for (row, factor) in factors.iter_mut().enumerate() {
            // SAFETY: each row has a weight for this key.
            *factor = s.splat(unsafe { *weights.element(row, key) });
        }
        for vector in 0..VECTORS {
            // SAFETY: this is one of the value's vectors.
            let value = unsafe { s.load_some(values.at(key, 0).start.add(vector * S::LANES), lanes) };
            for (sums, &factor) in sums.iter_mut().zip(&factors) {
                sums[vector] = s.mul_add(factor, value, sums[vector]);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        for (vector, &sum) in sums.iter().enumerate() {
            // SAFETY: this is one of the result's vectors.
            unsafe { s.store_some(result.element(row, vector * S::LANES), lanes, sum) };
        }
    }
}
