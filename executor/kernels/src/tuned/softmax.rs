//! Softmax along contiguous rows, in three passes: for the largest score, for the exponentials and their sum, and to divide.

use super::image::channels_first;
use super::math;
use super::matrix::{Matrix, MatrixMut};
use super::rows::{Rows, fold_row};
use super::simd::{Arithmetic, Four, Simd, tiered};
use crate::{Call, Error, Kernel, Layout, Machine, Tier};

/// Each pass goes over this many rows, so that one row's last steps overlap the next one's first.
const ROWS_TOGETHER: usize = 4;

/// The softmax of `x * scale + mask`.
#[derive(Clone, Copy)]
pub struct Softmax {
    pub scale: f32,
    pub mask: Matrix,
    /// Whether the results are logarithms.
    pub log: bool,
    /// Whether a row that would be NaN is zeros.
    pub zero_nan: bool,
}

/// Writes one row's scores, and returns the largest. A NaN may be missed here, and still reaches the sum.
///
/// # Safety
/// `x` and the mask must be readable at this row, for as many columns as `to` can take, which is `length`.
#[inline(always)]
pub unsafe fn score<S: Simd>(s: S, x: Matrix, softmax: &Softmax, row: usize, to: *mut f32, length: usize) -> f32 {
    let Softmax { scale, mask, .. } = *softmax;
    let lanes = fold_row(
        s,
        length,
        f32::NEG_INFINITY,
        // SAFETY: `fold_row` stays within the row.
        #[inline(always)]
        |column, count| unsafe {
            let score = s.mul_add(x.load(s, row, column, count), s.splat(scale), mask.load(s, row, column, count));
            s.store_some(to.add(column), count, score);
            score
        },
        #[inline(always)]
        |a, b| s.at_least(a, b),
    );
    s.fold(lanes, |a, b| if a > b { a } else { b })
}

/// Turns scores into the exponentials of their distances from the largest, and returns the sum of those.
///
/// With `log`, it stores the distances, and leaves the terms that are exactly 1 out of the sum, so that a logarithm near 0
/// keeps its digits.
#[inline(always)]
pub fn exponentiate<S: Simd>(s: S, scores: &mut [f32], largest: f32, log: bool) -> f32 {
    let largest = s.splat(largest);
    let wide = scores.len() / (4 * S::LANES) * (4 * S::LANES);
    let (body, tail) = scores.split_at_mut(wide);
    let mut totals = [s.splat(0.0); 4];
    for four in body.chunks_exact_mut(4 * S::LANES) {
        let mut distances = totals;
        for (vector, distance) in distances.iter_mut().enumerate() {
            // SAFETY: the chunk is four whole vectors.
            *distance = s.sub(unsafe { s.load(four.as_ptr().add(vector * S::LANES)) }, largest);
        }
        let mut weights = math::exp_flushed(Four(s), distances);
        for (vector, &stored) in if log { &distances } else { &weights }.iter().enumerate() {
            // SAFETY: the chunk is four whole vectors.
            unsafe { s.store(four.as_mut_ptr().add(vector * S::LANES), stored) };
        }
        if log {
            weights = Four(s).if_equal(distances, Four(s).splat(0.0), distances, weights);
        }
        totals = Four(s).add(totals, weights);
    }
    let start = tail.as_mut_ptr();
    let rest = fold_row(
        s,
        tail.len(),
        0.0,
        #[inline(always)]
        |column, count| {
            // SAFETY: `fold_row` stays within the tail.
            let distance = s.sub(unsafe { s.load_some(start.add(column), count) }, largest);
            let weight = math::exp_flushed(s, distance);
            // SAFETY: these are the lanes that were just loaded.
            unsafe { s.store_some(start.add(column), count, if log { distance } else { weight }) };
            if log { s.if_equal(distance, s.splat(0.0), distance, weight) } else { weight }
        },
        #[inline(always)]
        |a, b| s.add(a, b),
    );
    s.sum(s.add(s.add(s.add(totals[0], totals[1]), s.add(totals[2], totals[3])), rest))
}

/// Turns what [`exponentiate`] stored into the results, given the sum that it returned.
#[inline(always)]
fn divide<S: Simd>(s: S, row: &mut [f32], total: f32, log: bool) {
    let mut factor = total.recip();
    let mut offset = 0.0;
    if log {
        // Counting in 32 bits keeps the vectors full.
        let ones = row.iter().fold(0_u32, |ones, &distance| ones.wrapping_add((distance == 0.0).into()));
        factor = 1.0;
        offset = -(total + (ones as f32 - 1.0)).ln_1p();
    }
    let mut vectors = row.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        // SAFETY: the chunk is one whole vector.
        unsafe { s.store(vector.as_mut_ptr(), s.mul_add(s.load(vector.as_ptr()), s.splat(factor), s.splat(offset))) };
    }
    let tail = vectors.into_remainder();
    if !tail.is_empty() {
        // SAFETY: the tail has this many lanes, which are less than a vector.
        unsafe {
            let values = s.load_first(tail.as_ptr(), tail.len());
            s.store_first(tail.as_mut_ptr(), tail.len(), s.mul_add(values, s.splat(factor), s.splat(offset)));
        }
    }
}

tiered!(
    /// # Safety
    /// `x` and the mask must be readable at the target's rows and columns, which must be this thread's. `x` may be the target.
    pub unsafe fn softmax_rows(s: S, x: Matrix, softmax: &Softmax, target: MatrixMut) {
        // SAFETY: the row is the target's, and is used only after its scores are written, through one slice at a time.
        let scores = |row: usize| unsafe { std::slice::from_raw_parts_mut(target.element(row, 0), target.columns) };
        for first in (0..target.rows).step_by(ROWS_TOGETHER) {
            let rows = first..target.rows.min(first + ROWS_TOGETHER);
            let mut largest = [0.0; ROWS_TOGETHER];
            for (row, largest) in rows.clone().zip(&mut largest) {
                // SAFETY: the caller vouches for this row of all three.
                *largest = unsafe { score(s, x, softmax, row, target.element(row, 0), target.columns) };
            }
            let mut totals = [0.0; ROWS_TOGETHER];
            for (index, row) in rows.clone().enumerate() {
                totals[index] = exponentiate(s, scores(row), largest[index], softmax.log);
            }
            for (row, total) in rows.zip(totals) {
                if softmax.zero_nan && total.is_nan() {
                    scores(row).fill(0.0);
                } else {
                    divide(s, scores(row), total, softmax.log);
                }
            }
        }
    }
);

struct AlongRows {
    tier: Tier,
    log: bool,
    rows: Rows,
}

/// The softmax along an axis. Any but the innermost is transposed there and back.
pub fn prepare(machine: &Machine, x: &Layout, axis: usize, log: bool) -> Option<Box<dyn Kernel>> {
    let length = x.shape[axis];
    let inner: usize = x.shape[axis + 1..].iter().product();
    let kernel = Box::new(AlongRows { tier: machine.tier, log, rows: Rows::new(machine, x.count(), length) });
    if inner == 1 {
        return Some(kernel);
    }
    let image = Layout::dense(x.dtype, &[x.count() / (length * inner), length, inner]);
    channels_first(machine, &image, &image, 1, |_, _| Some(kernel))
}

impl Kernel for AlongRows {
    fn works_in_place(&self, input: usize) -> bool {
        input == 0
    }

    fn chunks(&self) -> usize {
        self.rows.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        self.rows.for_each(call, |x, target, _| {
            let softmax = Softmax { scale: 1.0, mask: Matrix::ZEROS, log: self.log, zero_nan: false };
            // SAFETY: these are rows of the call's operand and result, and this thread's alone.
            unsafe { softmax_rows(self.tier, x, &softmax, target) }
        });
        Ok(())
    }
}
