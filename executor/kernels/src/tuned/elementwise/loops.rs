//! One loop over a matrix for each element-wise function.

use oarlock_ir::{BinaryOp, UnaryOp};

use super::chain::Action;
use crate::reference;
use crate::tuned::math;
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::simd::{Arithmetic, Four, Simd, tiered};
use crate::tuned::typed::{Width, series};

/// Whether [`run_link`] has a vector version of a function.
pub fn is_vectorized(op: UnaryOp) -> bool {
    use UnaryOp::*;
    series::on_floats(op).is_some()
        || matches!(
            op,
            Neg | Abs
                | Floor
                | Ceil
                | Round
                | Reciprocal
                | Sqrt
                | Exp
                | Sin
                | Cos
                | Tan
                | Asin
                | Acos
                | Atan
                | Tanh
                | Erf
                | Sigmoid
                | Silu
                | HardSwish
                | Gelu
                | GeluTanh
        )
}

/// A function of one element, for where no vector version serves.
#[inline]
pub fn scalar(op: UnaryOp, x: f32) -> f32 {
    match op {
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tan => x.tan(),
        _ => reference::unary(op, x.into()) as f32,
    }
}

/// Writes `function` of the first `N` sources. A row's tail goes through the same arithmetic as its body.
///
/// # Safety
/// As for [`run_link`].
#[inline(always)]
unsafe fn each<S: Simd, const N: usize>(
    s: S,
    sources: &[Matrix; 3],
    target: &MatrixMut,
    function: impl Fn([S::Vector; N]) -> S::Vector,
    on_four: impl Fn([[S::Vector; 4]; N]) -> [S::Vector; 4],
) {
    let sources = *sources;
    let mut target = *target;
    let runs_on = |source: &Matrix| source.row_stride == if source.repeats { 0 } else { target.columns };
    if target.row_stride == target.columns && sources[..N].iter().all(runs_on) {
        // Nothing has gaps between its rows, so one long row has the fewest tails.
        target.columns *= target.rows;
        target.rows = 1;
    }
    for row in 0..target.rows {
        let mut column = 0;
        while column + 4 * S::LANES <= target.columns {
            let mut fours = [[s.splat(0.0); 4]; N];
            for (four, source) in fours.iter_mut().zip(sources) {
                for (vector, argument) in four.iter_mut().enumerate() {
                    // SAFETY: four whole vectors are left of the row.
                    *argument = unsafe { source.load(s, row, column + vector * S::LANES, S::LANES) };
                }
            }
            for (vector, &result) in on_four(fours).iter().enumerate() {
                // SAFETY: four whole vectors are left of the row.
                unsafe { s.store(target.element(row, column + vector * S::LANES), result) };
            }
            column += 4 * S::LANES;
        }
        while column < target.columns {
            let count = S::LANES.min(target.columns - column);
            let mut arguments = [s.splat(0.0); N];
            for (argument, source) in arguments.iter_mut().zip(sources) {
                // SAFETY: `count` elements are left of the row.
                *argument = unsafe { source.load(s, row, column, count) };
            }
            // SAFETY: `count` elements are left of the row.
            unsafe { s.store_some(target.element(row, column), count, function(arguments)) };
            column += count;
        }
    }
}

/// The few angles that are too large for the vector version go one at a time.
#[inline(always)]
fn of_angles<S: Simd, const N: usize>(s: S, angles: [S::Vector; N], op: UnaryOp) -> [S::Vector; N] {
    let limit = s.splat(math::MOST_ANGLE);
    let mut results = angles;
    let mut large = s.splat(0.0);
    for (result, &x) in results.iter_mut().zip(&angles) {
        *result = if op == UnaryOp::Tan { math::tangent(s, x) } else { math::sine(s, x, op == UnaryOp::Cos) };
        large = s.if_less(math::abs(s, x), limit, large, limit);
    }
    if s.sum(large) > 0.0 {
        for (result, &x) in results.iter_mut().zip(&angles) {
            *result = s.if_less(math::abs(s, x), limit, *result, s.map(x, |x| scalar(op, x)));
        }
    }
    results
}

/// Applies one of the [`series`] to a block of each source at a time. It leaves its results in the first. Short rows share a block, so
/// that they fill its vectors too.
///
/// # Safety
/// As for [`run_link`].
unsafe fn each_by_series(in_place: &dyn Fn(&mut [f32], &[f32]), sources: &[Matrix], target: &MatrixMut) {
    const BLOCK: usize = 256;
    let mut blocks = [[0.0; BLOCK]; 2];
    let height = (BLOCK / target.columns.max(1)).max(1);
    for top in (0..target.rows).step_by(height) {
        for left in (0..target.columns).step_by(BLOCK) {
            let columns = BLOCK.min(target.columns - left);
            let length = height.min(target.rows - top) * columns;
            for (source, block) in sources.iter().zip(&mut blocks) {
                for (row, elements) in (top..).zip(block[..length].chunks_exact_mut(columns)) {
                    let first = source.at(row, left).start;
                    if source.repeats {
                        // SAFETY: this is the element that stands for the row.
                        elements.fill(unsafe { *first });
                    } else {
                        // SAFETY: the source is readable at each of the target's rows and columns.
                        elements.copy_from_slice(unsafe { std::slice::from_raw_parts(first, columns) });
                    }
                }
            }
            let [results, others] = &mut blocks;
            in_place(&mut results[..length], others);
            for (row, elements) in (top..).zip(results[..length].chunks_exact(columns)) {
                // SAFETY: these are elements of the target.
                unsafe { target.element(row, left).copy_from_nonoverlapping(elements.as_ptr(), columns) };
            }
        }
    }
}

/// A function that is not written in vectors by hand.
///
/// # Safety
/// As for [`run_link`].
#[inline(never)]
unsafe fn each_plain(width: Width, action: Action, [a, b, _]: &[Matrix; 3], target: &MatrixMut) {
    if let Action::Unary(op) = action
        && let Some(in_place) = series::on_floats(op)
    {
        // SAFETY: this demands what the caller vouches for.
        return unsafe { each_by_series(&|block, _| in_place(width, block), &[*a], target) };
    }
    if let Action::Binary(BinaryOp::Pow) = action {
        // SAFETY: this demands what the caller vouches for.
        return unsafe {
            each_by_series(&|bases, exponents| series::raise(width, bases, exponents), &[*a, *b], target)
        };
    }
    for row in 0..target.rows {
        for column in 0..target.columns {
            // SAFETY: the sources are readable at each of the target's rows and columns.
            let [a, b] = [a, b].map(|source| unsafe { *source.at(row, column).start });
            let result = match action {
                Action::Unary(op) => scalar(op, a),
                Action::Binary(op) => reference::binary(op, a.into(), b.into()) as f32,
                Action::Copy | Action::MulAdd | Action::Clamp => unreachable!("these have vector versions"),
            };
            // SAFETY: this is one of the target's elements.
            unsafe { *target.element(row, column) = result };
        }
    }
}

tiered!(
    /// # Safety
    /// As for [`Chain::run`](super::chain::Chain::run).
    pub unsafe fn run_link(s: S, action: Action, sources: &[Matrix; 3], target: &MatrixMut) {
        macro_rules! each {
            (|$simd:ident, $($argument:ident),*| $result:expr) => {
                each(
                    s,
                    sources,
                    target,
                    #[inline(always)] |[$($argument),*]| { let $simd = s; $result },
                    #[inline(always)] |[$($argument),*]| { let $simd = Four(s); $result },
                )
            };
        }
        macro_rules! lane_wise {
            ($function:expr) => {
                each(
                    s,
                    sources,
                    target,
                    #[inline(always)]
                    |[x]| s.map(x, $function),
                    #[inline(always)]
                    |[[a, b, c, d]]| {
                        [s.map(a, $function), s.map(b, $function), s.map(c, $function), s.map(d, $function)]
                    },
                )
            };
        }
        // SAFETY: every arm is one loop over the sources and the target, for which the caller vouches.
        unsafe {
            match action {
                Action::Copy => each!(|_s, x| x),
                Action::MulAdd => each!(|s, a, b, c| s.mul_add(a, b, c)),
                Action::Clamp => each!(|s, x, low, high| s.at_most(high, s.at_least(low, x))),
                Action::Binary(BinaryOp::Add) => each!(|s, a, b| s.add(a, b)),
                Action::Binary(BinaryOp::Sub) => each!(|s, a, b| s.sub(a, b)),
                Action::Binary(BinaryOp::Mul) => each!(|s, a, b| s.mul(a, b)),
                Action::Binary(BinaryOp::Div) => each!(|s, a, b| s.div(a, b)),
                Action::Binary(BinaryOp::Min) => each!(|s, a, b| math::min(s, a, b)),
                Action::Binary(BinaryOp::Max) => each!(|s, a, b| math::max(s, a, b)),
                Action::Binary(BinaryOp::PRelu) => each!(|s, x, slope| math::prelu(s, x, slope)),
                Action::Unary(UnaryOp::Neg) => each!(|s, x| math::neg(s, x)),
                Action::Unary(UnaryOp::Abs) => each!(|s, x| math::abs(s, x)),
                Action::Unary(UnaryOp::Floor) => lane_wise!(f32::floor),
                Action::Unary(UnaryOp::Ceil) => lane_wise!(f32::ceil),
                Action::Unary(UnaryOp::Round) => lane_wise!(f32::round_ties_even),
                Action::Unary(UnaryOp::Sqrt) => each!(|s, x| s.sqrt(x)),
                Action::Unary(UnaryOp::Reciprocal) => each!(|s, x| s.div(s.splat(1.0), x)),
                Action::Unary(UnaryOp::Exp) => each!(|s, x| math::exp(s, x)),
                Action::Unary(op @ (UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan)) => each(
                    s,
                    sources,
                    target,
                    #[inline(always)]
                    |[x]| of_angles(s, [x], op)[0],
                    #[inline(always)]
                    |[four]| of_angles(s, four, op),
                ),
                Action::Unary(op @ (UnaryOp::Asin | UnaryOp::Acos)) => {
                    each!(|s, x| math::arcsine(s, x, op == UnaryOp::Acos))
                }
                Action::Unary(UnaryOp::Atan) => each!(|s, x| math::arctangent(s, x)),
                Action::Unary(UnaryOp::Tanh) => each!(|s, x| math::tanh(s, x)),
                Action::Unary(UnaryOp::Erf) => each!(|s, x| math::erf(s, x)),
                Action::Unary(UnaryOp::Sigmoid) => each!(|s, x| math::sigmoid(s, x)),
                Action::Unary(UnaryOp::Silu) => each!(|s, x| math::silu(s, x)),
                Action::Unary(UnaryOp::HardSwish) => each!(|s, x| math::hard_swish(s, x)),
                Action::Unary(UnaryOp::Gelu) => each!(|s, x| math::gelu(s, x)),
                Action::Unary(UnaryOp::GeluTanh) => each!(|s, x| math::gelu_tanh(s, x)),
                Action::Unary(_) | Action::Binary(_) => each_plain(Width::new(S::LANES), action, sources, target),
            }
        }
    }
);
