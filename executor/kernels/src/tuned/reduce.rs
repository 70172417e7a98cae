//! Sums, means and extremes of `f32` over one run of adjacent axes.

use oarlock_ir::{Reduce, Reduction, geometry};

use super::math;
use super::rows::fold_row;
use super::simd::{Simd, tiered};
use super::walk::share;
use crate::sequence::{Port, Sequence};
use crate::{Call, Error, Kernel, Machine, Request, Tier};

/// How many elements go into one partial result. Partial results bound the rounding error, and let threads share a
/// reduction without changing its order.
const GROUP: usize = 256;

/// Reduces `[outer, length, inner]` to `[outer, groups, inner]`, and divides.
#[derive(Clone, Copy)]
struct Pass {
    tier: Tier,
    reduction: Reduction,
    outer: usize,
    length: usize,
    inner: usize,
    group: usize,
    divisor: f32,
    chunks: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, reduce: &Reduce) -> Option<Box<dyn Kernel>> {
    let shape = &request.operands[0].layout.shape;
    let given = request.operands.get(1).and_then(|axes| axes.fact.ints());
    let mut axes = geometry::reduced_axes(reduce, given.as_deref(), shape.len()).ok()?;
    axes.retain(|&axis| shape[axis] != 1);
    let span = *axes.iter().min()?..axes.iter().max()? + 1;
    let known = matches!(reduce.reduction, Reduction::Sum | Reduction::Mean | Reduction::Min | Reduction::Max);
    if !known || shape.contains(&0) || span.clone().any(|axis| shape[axis] != 1 && !axes.contains(&axis)) {
        return None;
    }
    let [outer, total, inner] =
        [&shape[..span.start], &shape[span.clone()], &shape[span.end..]].map(|sizes| sizes.iter().product::<usize>());
    let (mut sequence, mut port, mut length) = (Sequence::default(), Port::Input(0), total);
    loop {
        let group = if inner == 1 { 16 * GROUP } else { GROUP };
        let groups = length.div_ceil(group);
        let divisor = if groups == 1 && reduce.reduction == Reduction::Mean { total as f32 } else { 1.0 };
        let chunks = machine.chunks(outer * groups, outer * length * inner / 8);
        let pass = Box::new(Pass {
            tier: machine.tier,
            reduction: reduce.reduction,
            outer,
            length,
            inner,
            group,
            divisor,
            chunks,
        });
        let target = if groups == 1 { Port::Output } else { sequence.temporary_bytes(4 * outer * groups * inner) };
        sequence.push(pass, [port], target);
        if groups == 1 {
            return Some(Box::new(sequence));
        }
        (port, length) = (target, groups);
    }
}

#[inline(always)]
unsafe fn combine_columns<S: Simd, const VECTORS: usize>(
    s: S,
    pass: &Pass,
    (from, length, to): (*const f32, usize, *mut f32),
    lanes: usize,
    identity: f32,
    combine: &impl Fn(S::Vector, S::Vector) -> S::Vector,
) {
    let mut totals = [s.splat(identity); VECTORS];
    // SAFETY: as for `reduce_group`.
    unsafe {
        for row in 0..length {
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = combine(*total, s.load_some(from.add(row * pass.inner + vector * S::LANES), lanes));
            }
        }
        for (vector, &total) in totals.iter().enumerate() {
            s.store_some(to.add(vector * S::LANES), lanes, s.div(total, s.splat(pass.divisor)));
        }
    }
}

#[inline(always)]
unsafe fn combine_group<S: Simd>(
    s: S,
    pass: &Pass,
    (from, length, to): (*const f32, usize, *mut f32),
    identity: f32,
    combine: impl Fn(S::Vector, S::Vector) -> S::Vector,
    combine_lanes: impl Fn(f32, f32) -> f32,
) {
    // SAFETY: as for `reduce_group`.
    unsafe {
        if pass.inner == 1 {
            let lanes = fold_row(
                s,
                length,
                identity,
                #[inline(always)]
                |column, count| s.load_some(from.add(column), count),
                combine,
            );
            return *to = s.fold(lanes, combine_lanes) / pass.divisor;
        }
        let wide = pass.inner / (6 * S::LANES) * (6 * S::LANES);
        for column in (0..wide).step_by(6 * S::LANES) {
            combine_columns::<S, 6>(s, pass, (from.add(column), length, to.add(column)), S::LANES, identity, &combine);
        }
        for column in (wide..pass.inner).step_by(S::LANES) {
            combine_columns::<S, 1>(
                s,
                pass,
                (from.add(column), length, to.add(column)),
                S::LANES.min(pass.inner - column),
                identity,
                &combine,
            );
        }
    }
}

tiered!(
    /// # Safety
    /// `group` must be that many readable rows of `inner` elements, and one writable row.
    unsafe fn reduce_group(s: S, pass: &Pass, group: (*const f32, usize, *mut f32)) {
        let keep_first = |first: bool, a: f32, b: f32| if first || a.is_nan() { a } else { b };
        // SAFETY: passed on to the caller.
        unsafe {
            match pass.reduction {
                Reduction::Min => combine_group(
                    s,
                    pass,
                    group,
                    f32::INFINITY,
                    #[inline(always)]
                    |a, b| math::min(s, a, b),
                    |a, b| keep_first(a < b, a, b),
                ),
                Reduction::Max => combine_group(
                    s,
                    pass,
                    group,
                    f32::NEG_INFINITY,
                    #[inline(always)]
                    |a, b| math::max(s, a, b),
                    |a, b| keep_first(a > b, a, b),
                ),
                _ => combine_group(
                    s,
                    pass,
                    group,
                    0.0,
                    #[inline(always)]
                    |a, b| s.add(a, b),
                    |a, b| a + b,
                ),
            }
        }
    }
);

impl Kernel for Pass {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (input, output, groups) = (call.inputs[0], call.outputs[0], self.length.div_ceil(self.group));
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for task in share(self.outer * groups, chunk, self.chunks) {
                let (outer, first) = if groups == 1 { (task, 0) } else { (task / groups, task % groups * self.group) };
                let from = input.pointer::<f32>().wrapping_add((outer * self.length + first) * self.inner);
                let to = output.pointer::<f32>().wrapping_add(task * self.inner);
                // SAFETY: the group is within the operand, and its row of the result is this task's.
                unsafe { reduce_group(self.tier, self, (from, self.group.min(self.length - first), to)) }
            }
        });
        Ok(())
    }
}
