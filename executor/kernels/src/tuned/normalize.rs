//! Normalisation along contiguous rows.
//!
//! The mean of a row, summed in `f32`, is off by a few roundings. In a row that is flat or nearly so, that error would be
//! all that is left of each element, and dividing by the deviation would blow it up to ±1. So the first mean is only an
//! *estimate*. The second pass sums the distances from it, which are exact for elements near it, and their mean is the
//! *correction*. Each element has the one and then the other taken away, which leaves exactly 0 in a flat row.

use oarlock_ir::{Normalize, geometry};

use super::epilogue::{Epilogue, Finish, TileExtent};
use super::matrix::{Matrix, MatrixMut, Position};
use super::rows::{Rows, fold_row};
use super::simd::{Simd, tiered};
use crate::{Call, Error, Kernel, Machine, Request, Tier};

/// Sums in `f32` run over at most this many elements, and are then added up in `f64`. So their error does not grow with the
/// row. It is a power of two, so dividing by it is exact.
const PIECE: usize = 4096;

/// The result is `(x - estimate - correction) * factor`.
#[derive(Clone, Copy)]
struct Standardization {
    estimate: f32,
    correction: f32,
    factor: f32,
}

/// The sums of some elements' distances from an estimate of their mean, and of those distances' squares.
#[derive(Clone, Copy, Default)]
struct Moments {
    sum: f64,
    squares: f64,
}

#[inline(always)]
fn estimate_mean<S: Simd>(s: S, row: &[f32]) -> f32 {
    let mut total = 0.0;
    for piece in row.chunks(PIECE) {
        let sums = fold_row(
            s,
            piece.len(),
            0.0,
            // The terms are scaled down, so that even the largest floats do not overflow their sum.
            // SAFETY: `fold_row` stays within the piece.
            #[inline(always)]
            |at, count| s.mul(unsafe { s.load_some(piece.as_ptr().add(at), count) }, s.splat(1.0 / PIECE as f32)),
            #[inline(always)]
            |a, b| s.add(a, b),
        );
        total += f64::from(s.sum(sums));
    }
    (total * (PIECE as f64 / row.len() as f64)) as f32
}

#[inline(always)]
fn moments<S: Simd>(s: S, row: &[f32], estimate: f32) -> Moments {
    let estimate = s.splat(estimate);
    let zero = s.splat(0.0);
    let mut moments = Moments::default();
    for piece in row.chunks(PIECE) {
        // Four chains of each, so that their latencies overlap.
        let mut sums = [zero; 4];
        let mut squares = [zero; 4];
        let mut fours = piece.chunks_exact(4 * S::LANES);
        for four in &mut fours {
            for vector in 0..4 {
                // SAFETY: the chunk is four whole vectors.
                let distance = s.sub(unsafe { s.load(four.as_ptr().add(vector * S::LANES)) }, estimate);
                sums[vector] = s.add(sums[vector], distance);
                squares[vector] = s.mul_add(distance, distance, squares[vector]);
            }
        }
        let mut sum = s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]));
        let mut square = s.add(s.add(squares[0], squares[1]), s.add(squares[2], squares[3]));
        for vector in fours.remainder().chunks(S::LANES) {
            // SAFETY: the chunk has this many lanes, which are at most a vector.
            let values = unsafe { s.load_some(vector.as_ptr(), vector.len()) };
            let distance = s.keep_first(vector.len(), s.sub(values, estimate), zero);
            sum = s.add(sum, distance);
            square = s.mul_add(distance, distance, square);
        }
        moments.sum += f64::from(s.sum(sum));
        moments.squares += f64::from(s.sum(square));
    }
    moments
}

/// The moments of a row whose squares are too large for `f32`.
#[cold]
fn wide_moments(row: &[f32], estimate: f32) -> Moments {
    let distances = row.iter().map(|&value| f64::from(value) - f64::from(estimate));
    Moments { sum: distances.clone().sum(), squares: distances.map(|distance| distance * distance).sum() }
}

#[inline(always)]
fn standardization<S: Simd>(s: S, row: &[f32], center: bool, epsilon: f32) -> Standardization {
    let estimate = if center { estimate_mean(s, row) } else { 0.0 };
    let mut moments = moments(s, row, estimate);
    if moments.squares.is_infinite() {
        moments = wide_moments(row, estimate);
    }
    let share = (row.len() as f64).recip();
    let correction = if center { moments.sum * share } else { 0.0 };
    let variance = moments.squares * share - correction * correction;
    // Rounding may take it below 0. NaN stays.
    let variance = if variance < 0.0 { 0.0 } else { variance };
    Standardization {
        estimate,
        correction: correction as f32,
        factor: (variance + f64::from(epsilon)).sqrt().recip() as f32,
    }
}

/// Writes `VECTORS` vectors of results from `at` on, the last of which has `tail` lanes.
///
/// # Safety
/// Those elements must lie within a row of `x`, of the finish's inputs and of the target. `tail` must be a whole vector
/// unless there is only one.
#[inline(always)]
unsafe fn write_vectors<S: Simd, const VECTORS: usize>(
    s: S,
    x: Matrix,
    by: Standardization,
    finish: &Finish,
    target: MatrixMut,
    at: Position,
    tail: usize,
) {
    let from = x.at(at.row, at.column).start;
    let mut tile = [[s.splat(0.0); VECTORS]];
    for (vector, slot) in tile[0].iter_mut().enumerate() {
        // SAFETY: the caller vouches for these elements of `x`.
        let values = unsafe { s.load_some(from.add(vector * S::LANES), tail) };
        *slot = s.mul(s.sub(s.sub(values, s.splat(by.estimate)), s.splat(by.correction)), s.splat(by.factor));
    }
    // SAFETY: the caller vouches for these elements of the finish's inputs.
    unsafe { finish.apply(s, &mut tile, at, TileExtent { rows: 1, row_step: 1, tail }) };
    for (vector, &value) in tile[0].iter().enumerate() {
        // SAFETY: the caller vouches for these elements of the target.
        unsafe { s.store_some(target.element(at.row, at.column + vector * S::LANES), tail, value) };
    }
}

tiered!(
    /// # Safety
    /// `x` and the finish's inputs must be readable at the target's rows and columns, which must be this thread's. `x` may
    /// be the target.
    pub unsafe fn normalize_rows(s: S, x: Matrix, center: bool, epsilon: f32, finish: Finish, target: MatrixMut) {
        let length = target.columns;
        let wide = length / (4 * S::LANES) * (4 * S::LANES);
        for row in 0..target.rows {
            // SAFETY: the row is readable, and the slice is gone before the target is written.
            let by =
                standardization(s, unsafe { std::slice::from_raw_parts(x.at(row, 0).start, length) }, center, epsilon);
            for column in (0..wide).step_by(4 * S::LANES) {
                // SAFETY: four whole vectors are left of the row.
                unsafe { write_vectors::<S, 4>(s, x, by, &finish, target, Position { row, column }, S::LANES) };
            }
            for column in (wide..length).step_by(S::LANES) {
                let lanes = S::LANES.min(length - column);
                // SAFETY: so many lanes are left of the row.
                unsafe { write_vectors::<S, 1>(s, x, by, &finish, target, Position { row, column }, lanes) };
            }
        }
    }
);

struct AlongRows {
    tier: Tier,
    center: bool,
    epsilon: f32,
    epilogue: Epilogue,
    rows: Rows,
}

/// The normalisation, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, normalize: &Normalize) -> Option<Box<dyn Kernel>> {
    let result = &request.results[0];
    let row_shape = &result.shape[geometry::axis(normalize.axis, result.rank()).ok()?..];
    Some(Box::new(AlongRows {
        tier: machine.tier,
        center: normalize.center,
        epsilon: normalize.epsilon,
        epilogue: Epilogue::new(machine.tier, request, row_shape.len())?,
        rows: Rows::new(machine, result.count(), row_shape.iter().product()),
    }))
}

impl Kernel for AlongRows {
    fn works_in_place(&self, input: usize) -> bool {
        input == 0
    }

    fn chunks(&self) -> usize {
        self.rows.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let epilogue = self.epilogue.bind(call.inputs);
        // SAFETY: these are rows of the call's operands and result, and this thread's alone.
        self.rows.for_each(call, |x, target, row| unsafe {
            normalize_rows(self.tier, x, self.center, self.epsilon, epilogue.finish.at(row, 0), target);
            epilogue.complete(target, row, 0);
        });
        Ok(())
    }
}
