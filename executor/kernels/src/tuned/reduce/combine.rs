//! Sums and extremes. Partial results are reduced again in the same way, until one group is left.

use oarlock_ir::Reduction;

use super::Groups;
use crate::sequence::{Port, Sequence};
use crate::tuned::math;
use crate::tuned::rows::fold_row;
use crate::tuned::simd::{Simd, tiered};
use crate::{Call, Error, Kernel, Machine, Tier};

/// Columns are combined this many vectors at a time, so that their latencies overlap.
const WIDE_VECTORS: usize = 6;

/// Reduces each group to one row.
struct Level {
    tier: Tier,
    reduction: Reduction,
    groups: Groups,
}

pub fn prepare(machine: &Machine, mut groups: Groups, reduction: Reduction) -> Box<dyn Kernel> {
    let level = |groups| Box::new(Level { tier: machine.tier, reduction, groups });
    let mut sequence = Sequence::default();
    let mut port = Port::Input(0);
    while groups.count() > 1 {
        let partial = sequence.temporary_bytes(size_of::<f32>() * groups.outer * groups.count() * groups.inner);
        sequence.push(level(groups), [port], partial);
        port = partial;
        groups = Groups::new(machine, groups.outer, groups.count(), groups.inner);
    }
    sequence.push(level(groups), [port], Port::Output);
    Box::new(sequence)
}

/// Combines `VECTORS` vectors of so many lanes, from `column` on, over all rows of a group.
///
/// # Safety
/// The group's rows must be as long as the result, and those lanes must lie within it.
#[inline(always)]
unsafe fn combine_columns<S: Simd, const VECTORS: usize>(
    s: S,
    group: &[f32],
    result: &mut [f32],
    column: usize,
    lanes: usize,
    identity: f32,
    combine: &impl Fn(S::Vector, S::Vector) -> S::Vector,
) {
    let mut totals = [s.splat(identity); VECTORS];
    let mut at = column;
    while at < group.len() {
        for (vector, total) in totals.iter_mut().enumerate() {
            // SAFETY: `at` is this column of one of the group's rows.
            *total = combine(*total, unsafe { s.load_some(group.as_ptr().add(at + vector * S::LANES), lanes) });
        }
        at += result.len();
    }
    for (vector, &total) in totals.iter().enumerate() {
        // SAFETY: the caller vouches for these lanes of the result.
        unsafe { s.store_some(result.as_mut_ptr().add(column + vector * S::LANES), lanes, total) };
    }
}

/// # Safety
/// The group must be whole rows that are as long as the result.
#[inline(always)]
unsafe fn combine_group<S: Simd>(
    s: S,
    group: &[f32],
    result: &mut [f32],
    identity: f32,
    combine: impl Fn(S::Vector, S::Vector) -> S::Vector,
    combine_lanes: impl Fn(f32, f32) -> f32,
) {
    if let [only] = result {
        let lanes = fold_row(
            s,
            group.len(),
            identity,
            // SAFETY: `fold_row` stays within the group.
            #[inline(always)]
            |at, count| unsafe { s.load_some(group.as_ptr().add(at), count) },
            combine,
        );
        *only = s.fold(lanes, combine_lanes);
        return;
    }
    let wide = result.len() / (WIDE_VECTORS * S::LANES) * (WIDE_VECTORS * S::LANES);
    for column in (0..wide).step_by(WIDE_VECTORS * S::LANES) {
        // SAFETY: that many whole vectors are left of a row.
        unsafe { combine_columns::<S, WIDE_VECTORS>(s, group, result, column, S::LANES, identity, &combine) };
    }
    for column in (wide..result.len()).step_by(S::LANES) {
        let lanes = S::LANES.min(result.len() - column);
        // SAFETY: so many lanes are left of a row.
        unsafe { combine_columns::<S, 1>(s, group, result, column, lanes, identity, &combine) };
    }
}

tiered!(
    /// # Safety
    /// The group must be whole rows that are as long as the result.
    unsafe fn reduce_group(s: S, reduction: Reduction, group: &[f32], result: &mut [f32]) {
        let least = |a: f32, b: f32| if a < b || a.is_nan() { a } else { b };
        let greatest = |a: f32, b: f32| if a > b || a.is_nan() { a } else { b };
        // SAFETY: each arm demands what this function does.
        unsafe {
            match reduction {
                Reduction::Min => combine_group(
                    s,
                    group,
                    result,
                    f32::INFINITY,
                    #[inline(always)]
                    |a, b| math::min(s, a, b),
                    least,
                ),
                Reduction::Max => combine_group(
                    s,
                    group,
                    result,
                    f32::NEG_INFINITY,
                    #[inline(always)]
                    |a, b| math::max(s, a, b),
                    greatest,
                ),
                _ => combine_group(
                    s,
                    group,
                    result,
                    0.0,
                    #[inline(always)]
                    |a, b| s.add(a, b),
                    |a, b| a + b,
                ),
            }
        }
    }
);

impl Kernel for Level {
    fn chunks(&self) -> usize {
        self.groups.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let input = call.input::<f32>(0);
        let output = call.outputs[0];
        let row_bytes = size_of::<f32>() * self.groups.inner;
        // SAFETY: each group is whole rows, and has its own row of the result.
        self.groups.for_each(call.crew, |group, row| unsafe {
            reduce_group(
                self.tier,
                self.reduction,
                &input[group],
                output.part(row * row_bytes, row_bytes).as_slice_mut(),
            );
        });
        Ok(())
    }
}
