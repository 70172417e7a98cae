//! Reductions of `f32` over one run of adjacent axes.
//!
//! The axis is cut into *groups* of a size that the shape alone fixes, and each group gives a partial result. That bounds
//! the rounding error, and lets threads share a reduction without changing its order.

mod combine;
mod mean;

use std::ops::Range;

use oarlock_ir::{Reduce, Reduction, geometry};

use super::walk::share;
use crate::{Crew, Kernel, Machine, Request};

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
pub fn prepare(machine: &Machine, request: &Request<'_>, reduce: &Reduce) -> Option<Box<dyn Kernel>> {
    let shape = &request.operands[0].layout.shape;
    let given = request.operands.get(1).and_then(|axes| axes.fact.ints());
    let mut axes = geometry::reduced_axes(reduce, given.as_deref(), shape.len()).ok()?;
    axes.retain(|&axis| shape[axis] != 1);
    let span = *axes.iter().min()?..axes.iter().max()? + 1;
    let are_adjacent = span.clone().all(|axis| shape[axis] == 1 || axes.contains(&axis));
    if !are_adjacent || shape.contains(&0) {
        return None;
    }
    let count = |sizes: &[usize]| sizes.iter().product();
    let groups =
        Groups::new(machine, count(&shape[..span.start]), count(&shape[span.clone()]), count(&shape[span.end..]));
    match reduce.reduction {
        Reduction::Sum | Reduction::Min | Reduction::Max => Some(combine::prepare(machine, groups, reduce.reduction)),
        Reduction::Mean => Some(mean::prepare(machine, groups)),
        _ => None,
    }
}
