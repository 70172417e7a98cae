//! What kernels share that work along contiguous rows.

use super::matrix::{Matrix, MatrixMut};
use super::simd::Simd;
use super::walk::share;
use crate::{Call, Machine};

/// Combines `term(column, count)` over a row, in four chains so that their latencies overlap. Lanes beyond `count` are
/// left out.
#[inline(always)]
pub fn fold_row<S: Simd>(
    s: S,
    length: usize,
    identity: f32,
    mut term: impl FnMut(usize, usize) -> S::Vector,
    combine: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> S::Vector {
    let mut chains = [s.splat(identity); 4];
    let mut column = 0;
    while column + 4 * S::LANES <= length {
        for chain in &mut chains {
            *chain = combine(*chain, term(column, S::LANES));
            column += S::LANES;
        }
    }
    let mut total = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
    while column < length {
        let count = S::LANES.min(length - column);
        total = combine(total, s.keep_first(count, term(column, count), s.splat(identity)));
        column += count;
    }
    total
}

/// A dense operand and a result of the same size, as rows that threads share.
pub struct Rows {
    rows: usize,
    columns: usize,
    pub chunks: usize,
}

impl Rows {
    /// For `count` elements in rows of `columns`.
    pub fn new(machine: &Machine, count: usize, columns: usize) -> Self {
        const ELEMENTS_A_NANOSECOND: usize = 2;
        let rows = count / columns;
        Self { rows, columns, chunks: machine.chunks(rows, count / ELEMENTS_A_NANOSECOND) }
    }

    /// Calls `visit` with a few rows of operand 0, the same rows of the result, and the number of the first. Each row is
    /// in one call, which no other thread shares.
    #[inline]
    pub fn for_each(&self, call: &Call<'_>, visit: impl Fn(Matrix, MatrixMut, usize) + Sync) {
        /// This many elements are still in the first-level cache when an epilogue comes to them.
        const ELEMENTS: usize = 4096;
        const LEAST_ROWS: usize = 4;
        let Call { inputs, outputs, .. } = *call;
        let step = (ELEMENTS / self.columns).max(LEAST_ROWS);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let rows = share(self.rows, chunk, self.chunks);
            for row in rows.clone().step_by(step) {
                let x = Matrix::new(inputs[0].pointer(), self.columns).at(row, 0);
                let start = outputs[0].pointer::<f32>().wrapping_add(row * self.columns);
                visit(x, MatrixMut::dense(start, step.min(rows.end - row), self.columns), row);
            }
        });
    }
}
