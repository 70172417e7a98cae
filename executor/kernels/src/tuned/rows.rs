//! Softmax and normalisation along contiguous rows.

use oarlock_ir::{Normalize, geometry};

use super::chain::{Source, Target};
use super::epilogue::{Epilogue, Finish};
use super::image::channels_first;
use super::math;
use super::simd::{Arithmetic, Four, Simd, tiered};
use super::walk::share;
use crate::{Call, Error, Kernel, Layout, Machine, Request, Tier};

/// Calls `visit(column, count)` for each vector of a row: the full ones, then the tail.
#[inline(always)]
pub fn each_vector<S: Simd>(length: usize, mut visit: impl FnMut(usize, usize)) {
    let full = length / S::LANES * S::LANES;
    for column in (0..full).step_by(S::LANES) {
        visit(column, S::LANES);
    }
    if full < length {
        visit(full, length - full);
    }
}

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
    let (mut chains, mut column) = ([s.splat(identity); 4], 0);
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

/// What a softmax takes, and how it ends.
#[derive(Clone, Copy)]
pub struct Softening {
    /// The softmax is of `x * scale + mask`.
    pub scale: f32,
    pub mask: Source,
    pub log: bool,
    pub zero_nan: bool,
}

tiered!(
    /// # Safety
    /// `x` and the mask must be readable at the target's rows and columns. `x` may be the target.
    pub unsafe fn soften(s: S, x: Source, softening: &Softening, target: Target) {
        let (Softening { scale, mask, log, zero_nan }, length) = (*softening, target.columns);
        // SAFETY: passed on to the caller.
        unsafe {
            // Each pass goes over a few rows, so that one row's last steps overlap the next one's first.
            for first in (0..target.rows).step_by(4) {
                let (rows, mut figures) = (first..target.rows.min(first + 4), [0.0; 4]);
                for (row, largest) in rows.clone().zip(&mut figures) {
                    let to = target.start.add(row * target.row_stride);
                    let lanes = fold_row(
                        s,
                        length,
                        f32::NEG_INFINITY,
                        #[inline(always)]
                        |column, count| {
                            let score = s.mul_add(
                                x.load(s, row, column, count),
                                s.splat(scale),
                                mask.load(s, row, column, count),
                            );
                            s.store_some(to.add(column), count, score);
                            score
                        },
                        #[inline(always)]
                        |a, b| s.at_least(a, b),
                    );
                    // A NaN may be missed here, and still reaches the sum below.
                    *largest = s.fold(lanes, |a, b| if a > b { a } else { b });
                }
                for (row, figure) in rows.clone().zip(&mut figures) {
                    let (to, largest) = (target.start.add(row * target.row_stride), s.splat(*figure));
                    let (four, mut totals) = (Four(s), [s.splat(0.0); 4]);
                    let wide = if log { 0 } else { length / (4 * S::LANES) * (4 * S::LANES) };
                    for column in (0..wide).step_by(4 * S::LANES) {
                        let mut scores = totals;
                        for (vector, score) in scores.iter_mut().enumerate() {
                            *score = s.sub(s.load(to.add(column + vector * S::LANES)), largest);
                        }
                        let weights = math::exp_bounded(four, scores);
                        for (vector, &weight) in weights.iter().enumerate() {
                            s.store(to.add(column + vector * S::LANES), weight);
                        }
                        totals = four.add(totals, weights);
                    }
                    let (to, body) = (to.add(wide), s.add(s.add(totals[0], totals[1]), s.add(totals[2], totals[3])));
                    let rest = fold_row(
                        s,
                        length - wide,
                        0.0,
                        #[inline(always)]
                        |column, count| {
                            let shifted = s.sub(s.load_some(to.add(column), count), largest);
                            let weight = math::exp_bounded(s, shifted);
                            s.store_some(to.add(column), count, if log { shifted } else { weight });
                            // The largest terms are counted apart, so that a logarithm near 0 keeps its digits.
                            if log { s.if_equal(shifted, s.splat(0.0), shifted, weight) } else { weight }
                        },
                        #[inline(always)]
                        |a, b| s.add(a, b),
                    );
                    *figure = s.sum(s.add(body, rest));
                }
                for (row, total) in rows.zip(figures) {
                    let to = target.start.add(row * target.row_stride);
                    let largest =
                        || std::slice::from_raw_parts(to, length).iter().filter(|&&shifted| shifted == 0.0).count();
                    let (factor, offset) =
                        if log { (1.0, -(total + (largest() as f32 - 1.0)).ln_1p()) } else { (total.recip(), 0.0) };
                    each_vector::<S>(
                        length,
                        #[inline(always)]
                        |column, count| {
                            s.store_some(
                                to.add(column),
                                count,
                                s.mul_add(s.load_some(to.add(column), count), s.splat(factor), s.splat(offset)),
                            );
                        },
                    );
                    if zero_nan && total.is_nan() {
                        to.write_bytes(0, length);
                    }
                }
            }
        }
    }
);

tiered!(
    /// # Safety
    /// As for `soften`, with the finish's inputs in the mask's place.
    unsafe fn normalize(s: S, x: Source, center: bool, epsilon: f32, finish: &Finish, target: Target) {
        let (length, finish) = (target.columns, *finish);
        // SAFETY: passed on to the caller.
        unsafe {
            for row in 0..target.rows {
                let (from, to) = (x.from(row, 0).start, target.start.add(row * target.row_stride));
                let mut mean = s.splat(0.0);
                if center {
                    let sums = fold_row(
                        s,
                        length,
                        0.0,
                        #[inline(always)]
                        |column, count| s.load_some(from.add(column), count),
                        #[inline(always)]
                        |a, b| s.add(a, b),
                    );
                    mean = s.splat(s.sum(sums) / length as f32);
                }
                let squares = fold_row(
                    s,
                    length,
                    0.0,
                    #[inline(always)]
                    |column, count| {
                        let deviation = s.sub(s.load_some(from.add(column), count), mean);
                        s.mul(deviation, deviation)
                    },
                    #[inline(always)]
                    |a, b| s.add(a, b),
                );
                let factor = s.splat((s.sum(squares) / length as f32 + epsilon).sqrt().recip());
                let wide = length / (4 * S::LANES) * (4 * S::LANES);
                for column in (0..wide).step_by(4 * S::LANES) {
                    scale_vectors::<S, 4>(s, from, to, (mean, factor), &finish, (row, column), S::LANES);
                }
                for column in (wide..length).step_by(S::LANES) {
                    scale_vectors::<S, 1>(
                        s,
                        from,
                        to,
                        (mean, factor),
                        &finish,
                        (row, column),
                        S::LANES.min(length - column),
                    );
                }
            }
        }
    }
);

#[inline(always)]
unsafe fn scale_vectors<S: Simd, const VECTORS: usize>(
    s: S,
    from: *const f32,
    to: *mut f32,
    (mean, factor): (S::Vector, S::Vector),
    finish: &Finish,
    (row, column): (usize, usize),
    count: usize,
) {
    let mut tile = [[mean; VECTORS]];
    // SAFETY: the vectors are within the row, and `count` is below a full vector only if there is one.
    unsafe {
        for (vector, slot) in tile[0].iter_mut().enumerate() {
            *slot = s.mul(s.sub(s.load_some(from.add(column + vector * S::LANES), count), mean), factor);
        }
        finish.apply(s, &mut tile, (row, column), (1, 1), count);
        for (vector, &value) in tile[0].iter().enumerate() {
            s.store_some(to.add(column + vector * S::LANES), count, value);
        }
    }
}

enum Function {
    Softmax { log: bool },
    Normalize { center: bool, epsilon: f32, epilogue: Epilogue },
}

struct RowWise {
    tier: Tier,
    function: Function,
    rows: usize,
    columns: usize,
    chunks: usize,
}

fn row_wise(machine: &Machine, count: usize, function: Function, columns: usize) -> Box<dyn Kernel> {
    Box::new(RowWise {
        tier: machine.tier,
        function,
        rows: count / columns,
        columns,
        chunks: machine.chunks(count / columns, count / 2),
    })
}

/// Any axis but the innermost is transposed there and back.
pub fn prepare_softmax(machine: &Machine, x: &Layout, axis: usize, log: bool) -> Box<dyn Kernel> {
    let (length, inner) = (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>());
    let along_rows = || row_wise(machine, x.count(), Function::Softmax { log }, length);
    if inner == 1 {
        return along_rows();
    }
    let image = Layout::dense(x.dtype, &[x.count() / (length * inner), length, inner]);
    channels_first(machine, &image, &image, 1, |_, _| Some(along_rows())).expect("the inner kernel is given")
}

pub fn prepare_normalize(machine: &Machine, request: &Request<'_>, normalize: &Normalize) -> Option<Box<dyn Kernel>> {
    let shape = &request.results[0].shape;
    let columns = &shape[geometry::axis(normalize.axis, shape.len()).ok()?..];
    let epilogue = Epilogue::new(machine.tier, request, columns.len())?;
    let function = Function::Normalize { center: normalize.center, epsilon: normalize.epsilon, epilogue };
    Some(row_wise(machine, request.results[0].count(), function, columns.iter().product()))
}

impl Kernel for RowWise {
    fn works_in_place(&self, input: usize) -> bool {
        input == 0
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (inputs, output, columns) = (call.inputs, call.outputs[0], self.columns);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let (rows, step) = (share(self.rows, chunk, self.chunks), (4096 / columns).max(4));
            for row in rows.clone().step_by(step) {
                let x = Source { start: inputs[0].pointer(), row_stride: columns, repeats: false }.from(row, 0);
                let start = output.pointer::<f32>().wrapping_add(row * columns);
                let target = Target { start, row_stride: columns, rows: step.min(rows.end - row), columns };
                // SAFETY: the rows are within the operands, and this chunk's alone.
                unsafe {
                    match self.function {
                        Function::Softmax { log } => soften(
                            self.tier,
                            x,
                            &Softening { scale: 1.0, mask: Source::NONE, log, zero_nan: false },
                            target,
                        ),
                        Function::Normalize { center, epsilon, ref epilogue } => {
                            let epilogue = epilogue.bind(inputs);
                            normalize(self.tier, x, center, epsilon, &epilogue.finish.from(row, 0), target);
                            epilogue.complete(target, row, 0);
                        }
                    }
                }
            }
        });
        Ok(())
    }
}
