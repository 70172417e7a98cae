//! Reductions, one run of adjacent axes at a time. Those of `f32` are here, and the other types' are [`typed`].
//!
//! The axis is cut into *groups* of a size that the shape alone fixes, and each group gives a partial result. That bounds
//! the rounding error, and lets threads share a reduction without changing its order.

mod combine;
mod mean;

use std::ops::Range;

use oarlock_ir::{DType, Reduce, Reduction, geometry};

use super::copy::densify;
use super::typed;
use super::walk::share;
use crate::sequence::{Port, Sequence};
use crate::{Crew, Kernel, Layout, Machine, Request};

/// A dense tensor `[outer, length, inner]` whose middle axis is reduced, a group at a time.
#[derive(Clone, Copy)]
struct Groups {
    outer: usize,
    length: usize,
    inner: usize,
    /// The rows of a full group.
    size: usize,
    chunks: usize,
}

impl Groups {
    fn new(machine: &Machine, outer: usize, length: usize, inner: usize) -> Self {
        /// About how many elements go into one lane's sum.
        const TERMS: usize = 256;
        /// A contiguous group is spread over at least this many lanes.
        const LANES: usize = 16;
        const ELEMENTS_A_NANOSECOND: usize = 8;
        let size = if inner == 1 { LANES * TERMS } else { TERMS };
        let chunks = machine.chunks(outer * length.div_ceil(size), outer * length * inner / ELEMENTS_A_NANOSECOND);
        Self { outer, length, inner, size, chunks }
    }

    /// The groups along the axis.
    fn count(&self) -> usize {
        self.length.div_ceil(self.size)
    }

    /// Calls `visit` once for each group, with its elements in the tensor and its row in `[outer, groups, inner]`.
    #[inline]
    fn for_each(&self, crew: Crew<'_>, visit: impl Fn(Range<usize>, usize) + Sync) {
        let count = self.count();
        crew.parallel_for(self.chunks, |chunk, _| {
            for group in share(self.outer * count, chunk, self.chunks) {
                // Most reductions have one group, and for short rows a division would be much of the time.
                let outer = if count == 1 { group } else { group / count };
                let first = (group - outer * count) * self.size;
                let start = (outer * self.length + first) * self.inner;
                visit(start..start + self.size.min(self.length - first) * self.inner, group);
            }
        });
    }
}

/// The reduction, unless only the reference kernel can do it.
///
/// Axes that are not adjacent are reduced a run at a time, from the last. A mean of means of equal counts is the mean,
/// unless they are integers, which are rounded.
pub fn prepare(machine: &Machine, request: &Request<'_>, reduce: &Reduce) -> Option<Box<dyn Kernel>> {
    let mut x = request.operands[0].layout.clone();
    if x.count() == 0 {
        return None;
    }
    let given = request.operands.get(1).and_then(|axes| axes.fact.ints());
    let axes = geometry::reduced_axes(reduce, given.as_deref(), x.rank()).ok()?;
    let mut run = last_run(&x.shape, &axes)?;
    let mut sequence = Sequence::default();
    let mut port = Port::Input(0);
    loop {
        let kernel = prepare_run(machine, &x, run.clone(), reduce.reduction)?;
        x.shape[run].fill(1);
        x = Layout::dense(x.dtype, &x.shape);
        let Some(next) = last_run(&x.shape, &axes) else {
            if matches!(port, Port::Input(_)) {
                return Some(kernel);
            }
            sequence.push(kernel, [port], Port::Output);
            return Some(Box::new(sequence));
        };
        if reduce.reduction == Reduction::Mean && !x.dtype.is_float() {
            return None;
        }
        let partial = sequence.temporary(&x);
        sequence.push(kernel, [port], partial);
        port = partial;
        run = next;
    }
}

/// The last adjacent axes that are still to be reduced. Axes of one element do not part them.
fn last_run(shape: &[usize], reduced: &[usize]) -> Option<Range<usize>> {
    let last = (0..shape.len()).rfind(|axis| shape[*axis] != 1 && reduced.contains(axis))?;
    let kept = (0..last).rfind(|axis| shape[*axis] != 1 && !reduced.contains(axis));
    Some(kept.map_or(0, |kept| kept + 1)..last + 1)
}

fn prepare_run(machine: &Machine, x: &Layout, run: Range<usize>, reduction: Reduction) -> Option<Box<dyn Kernel>> {
    /// Up to this length, starting on a row takes longer than transposing it.
    const SHORT_ROW: usize = 8;
    const MANY_ROWS: usize = 256;
    let count = |sizes: &[usize]| sizes.iter().product();
    let outer = count(&x.shape[..run.start]);
    let length = count(&x.shape[run.clone()]);
    let inner = count(&x.shape[run.end..]);
    if inner == 1 && length <= SHORT_ROW && outer >= MANY_ROWS {
        return prepare_transposed(machine, &Layout::dense(x.dtype, &[outer, length]), reduction);
    }
    if x.dtype != DType::F32 {
        return typed::reduce_lines(machine, x, run, reduction);
    }
    let groups = Groups::new(machine, outer, length, inner);
    match reduction {
        Reduction::Sum | Reduction::Min | Reduction::Max => Some(combine::prepare(machine, groups, reduction)),
        Reduction::Mean => Some(mean::prepare(machine, groups)),
        _ => None,
    }
}

/// Reduces the rows of a matrix as the columns of its transpose, so that a vector holds many. That is cut into blocks, which
/// threads can share, if its size allows.
fn prepare_transposed(machine: &Machine, x: &Layout, reduction: Reduction) -> Option<Box<dyn Kernel>> {
    const BLOCK_ROWS: Range<usize> = 64..1024;
    let [rows, length] = x.shape[..] else { unreachable!("it is a matrix") };
    let block = BLOCK_ROWS.rev().find(|&block| rows.is_multiple_of(block)).unwrap_or(rows);
    let transposed = Layout::dense(x.dtype, &[rows / block, length, block]);
    let view = Layout { strides: [block * length, 1, length][..].into(), ..transposed.clone() };
    let mut sequence = Sequence::default();
    let columns = sequence.temporary(&transposed);
    sequence.push(densify(machine, &view), [Port::Input(0)], columns);
    sequence.push(prepare_run(machine, &transposed, 1..2, reduction)?, [columns], Port::Output);
    Some(Box::new(sequence))
}
