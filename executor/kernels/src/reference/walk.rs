//! Visits the positions of a shape in row-major order, tracking an offset into each of several tensors.

use smallvec::SmallVec;

use crate::Layout;

/// No tensor has more axes longer than 1, since its elements can be counted.
const MOST_AXES: usize = usize::BITS as usize;

/// A shape as rows, with neighbouring axes merged wherever all `N` tensors allow it.
///
/// Offsets wrap, so a stride may be the two's complement of a step backwards.
pub struct Walk<const N: usize> {
    outer: SmallVec<[(usize, [usize; N]); 3]>,
    rows: usize,
    /// The length of a row.
    pub length: usize,
    /// Each tensor's stride along a row.
    pub steps: [usize; N],
}

impl<const N: usize> Walk<N> {
    /// From each axis's length and strides, outermost first.
    pub fn new(axes: impl IntoIterator<Item = (usize, [usize; N])>) -> Self {
        let mut outer = SmallVec::<[(usize, [usize; N]); 3]>::new();
        for (size, strides) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match outer.last_mut() {
                _ if size == 0 => return Self { outer, rows: 0, length: 0, steps: [1; N] },
                Some(last) if last.1 == strides.map(|stride| stride.wrapping_mul(size)) => {
                    *last = (last.0 * size, strides)
                }
                _ => outer.push((size, strides)),
            }
        }
        let (length, steps) = outer.pop().unwrap_or((1, [1; N]));
        Self { rows: outer.iter().map(|(size, _)| size).product(), outer, length, steps }
    }

    /// Over tensors that are broadcast to `shape`.
    pub fn broadcast(shape: &[usize], layouts: [&Layout; N]) -> Self {
        let stride = |layout: &Layout, axis: usize| match (axis + layout.rank()).checked_sub(shape.len()) {
            Some(own) if layout.shape[own] != 1 => layout.strides[own],
            _ => 0,
        };
        Self::new(shape.iter().enumerate().map(|(axis, &size)| (size, layouts.map(|layout| stride(layout, axis)))))
    }

    /// The offsets at which each row starts.
    pub fn rows(&self) -> impl Iterator<Item = [usize; N]> {
        // Most walks have a single row, and need not clear any counters.
        let mut counters = None;
        let mut offsets = [0_usize; N];
        (0..self.rows).map(move |row| {
            if row > 0 {
                let counters = counters.get_or_insert([0; MOST_AXES]);
                for ((size, strides), counter) in self.outer.iter().rev().zip(counters) {
                    *counter = if *counter + 1 == *size { 0 } else { *counter + 1 };
                    let distance = if *counter == 0 { 1_usize.wrapping_sub(*size) } else { 1 };
                    for (offset, stride) in offsets.iter_mut().zip(strides) {
                        *offset = offset.wrapping_add(stride.wrapping_mul(distance));
                    }
                    if *counter != 0 {
                        break;
                    }
                }
            }
            offsets
        })
    }

    /// The offsets of the element that lies `index` along a row.
    pub fn along(&self, row: [usize; N], index: usize) -> [usize; N] {
        std::array::from_fn(|tensor| row[tensor].wrapping_add(self.steps[tensor].wrapping_mul(index)))
    }

    /// The offsets of every element.
    pub fn elements(&self) -> impl Iterator<Item = [usize; N]> {
        self.rows().flat_map(move |row| (0..self.length).map(move |index| self.along(row, index)))
    }
}

/// A dense shape as the axes before one, that axis, and the axes after it.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

impl Lanes {
    pub fn new(shape: &[usize], axis: usize) -> Self {
        Self { outer: shape[..axis].iter().product(), length: shape[axis], inner: shape[axis + 1..].iter().product() }
    }

    /// Where each lane along the axis starts. Its elements are `inner` apart.
    pub fn starts(self) -> impl Iterator<Item = usize> {
        let outer = if self.length == 0 || self.inner == 0 { 0 } else { self.outer };
        (0..outer).flat_map(move |outer| (0..self.inner).map(move |inner| outer * self.length * self.inner + inner))
    }
}
