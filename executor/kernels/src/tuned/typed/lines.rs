//! Shares the lines along one axis of a dense tensor among threads.

use std::ops::Range;

use crate::tuned::walk::{SHARED_ELEMENTS, even_part, share};
use crate::{Crew, Machine};

/// The most lines that are followed side by side. A running value for each stays in the first-level cache.
pub const MOST_ABREAST: usize = 1024;

/// A dense tensor `[outer, length, inner]`, as lines along its middle axis. One thread follows each from end to end.
#[derive(Clone, Copy)]
pub struct Lines {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
    /// How many neighbouring lines make a bundle.
    abreast: usize,
    pub chunks: usize,
}

/// Neighbouring lines: some columns of the matrix `[length, inner]` with the number `outer`.
pub struct Bundle {
    pub outer: usize,
    pub columns: Range<usize>,
}

impl Lines {
    /// The lines of a shape that has no empty axis, along these adjacent axes taken as one.
    pub fn new(machine: &Machine, shape: &[usize], axes: Range<usize>) -> Self {
        const ELEMENTS_A_NANOSECOND: usize = 4;
        let outer: usize = shape[..axes.start].iter().product();
        let length: usize = shape[axes.clone()].iter().product();
        let inner: usize = shape[axes.end..].iter().product();
        let most_bundles = outer * inner.div_ceil(SHARED_ELEMENTS);
        let chunks = machine.chunks(most_bundles, outer * length * inner / ELEMENTS_A_NANOSECOND);
        let widest = inner.div_ceil(chunks.div_ceil(outer)).clamp(SHARED_ELEMENTS, MOST_ABREAST);
        Self { outer, length, inner, abreast: even_part(inner, widest), chunks }
    }

    /// Calls `visit` once for each bundle.
    pub fn for_each(&self, crew: Crew<'_>, visit: &(dyn Fn(Bundle) + Sync)) {
        let across = self.inner.div_ceil(self.abreast);
        crew.parallel_for(self.chunks, |chunk, _| {
            for number in share(self.outer * across, chunk, self.chunks) {
                // For short lines, a division would be much of the time.
                let outer = if across == 1 { number } else { number / across };
                let left = (number - outer * across) * self.abreast;
                visit(Bundle { outer, columns: left..self.inner.min(left + self.abreast) });
            }
        });
    }

    /// The elements of a bundle at one position along its lines.
    #[inline(always)]
    pub fn row(&self, bundle: &Bundle, position: usize) -> Range<usize> {
        let start = (bundle.outer * self.length + position) * self.inner;
        start + bundle.columns.start..start + bundle.columns.end
    }

    /// All the elements of a bundle, where `inner` is 1.
    #[inline(always)]
    pub fn contiguous(&self, bundle: &Bundle) -> Range<usize> {
        bundle.outer * self.length..(bundle.outer + 1) * self.length
    }

    /// A bundle's elements in a result that has one for each line.
    #[inline(always)]
    pub fn reduced(&self, bundle: &Bundle) -> Range<usize> {
        bundle.outer * self.inner + bundle.columns.start..bundle.outer * self.inner + bundle.columns.end
    }
}
