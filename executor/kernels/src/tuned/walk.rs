//! Walks several strided tensors together, a matrix at a time, and cuts loops into even parts.

use std::ops::Range;

use smallvec::SmallVec;

/// One axis of a walk: its length, and each tensor's stride along it.
#[derive(Clone, Copy, Debug)]
pub struct Axis<const N: usize> {
    pub length: usize,
    pub strides: [isize; N],
}

impl<const N: usize> Axis<N> {
    pub const UNIT: Self = Self { length: 1, strides: [0; N] };
}

/// Axes in row-major order. Those of length 1 are dropped, and neighbours that every tensor runs through are merged.
#[derive(Clone, Debug, Default)]
pub struct Axes<const N: usize>(pub SmallVec<[Axis<N>; 1]>);

impl<const N: usize> Axes<N> {
    pub fn new(axes: impl IntoIterator<Item = Axis<N>>) -> Self {
        let mut merged = SmallVec::<[Axis<N>; 1]>::new();
        for axis in axes.into_iter().filter(|axis| axis.length != 1) {
            match merged.last_mut() {
                Some(last) if last.strides == axis.strides.map(|stride| stride * axis.length as isize) => {
                    *last = Axis { length: last.length * axis.length, ..axis };
                }
                _ => merged.push(axis),
            }
        }
        Self(merged)
    }

    /// The axes of `shape`, for tensors with these strides. Tensors that are not given have strides of 0.
    pub fn over(shape: &[usize], strides: &[impl AsRef<[usize]>]) -> Self {
        let stride = |tensor: usize, axis: usize| strides.get(tensor).map_or(0, |own| own.as_ref()[axis] as isize);
        let axis = |(axis, &length)| Axis { length, strides: std::array::from_fn(|tensor| stride(tensor, axis)) };
        Self::new(shape.iter().enumerate().map(axis))
    }

    /// Takes the innermost axis off.
    pub fn pop(&mut self) -> Axis<N> {
        self.0.pop().unwrap_or(Axis::UNIT)
    }

    /// The number of positions.
    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.length).product()
    }

    /// Each tensor's offset at a position.
    #[inline]
    pub fn offsets(&self, mut position: usize) -> [isize; N] {
        let mut offsets = [0; N];
        for axis in self.0.iter().rev() {
            let index = wrapped(position, axis.length);
            for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
                *offset += index as isize * stride;
            }
            if position < axis.length {
                break;
            }
            position /= axis.length;
        }
        offsets
    }

    /// Each tensor's stride along the innermost axis.
    #[inline]
    pub fn inner_strides(&self) -> [isize; N] {
        self.0.last().map_or([0; N], |axis| axis.strides)
    }

    /// Calls `visit(offsets, count)` for runs along the innermost axis that together cover `positions`.
    #[inline]
    pub fn for_each_run(&self, mut positions: Range<usize>, mut visit: impl FnMut([isize; N], usize)) {
        let inner = self.0.last().map_or(1, |axis| axis.length);
        while !positions.is_empty() {
            let count = (inner - wrapped(positions.start, inner)).min(positions.len());
            visit(self.offsets(positions.start), count);
            positions.start += count;
        }
    }
}

/// `position % length`. Small tensors never need the division, which would be much of their time.
#[inline]
fn wrapped(position: usize, length: usize) -> usize {
    if position < length { position } else { position % length }
}

/// The size of the parts when `total` is cut evenly into the fewest that have at most `most` each.
pub fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most.max(1)).max(1)).max(1)
}

/// Part number `chunk` of `0..total`, cut into `chunks` nearly equal parts.
#[inline]
pub fn share(total: usize, chunk: usize, chunks: usize) -> Range<usize> {
    if chunks == 1 {
        return 0..total;
    }
    let bound = |chunk: usize| total / chunks * chunk + total % chunks * chunk / chunks;
    bound(chunk)..bound(chunk + 1)
}

/// Part number `chunk` of `0..total`, cut at multiples of `unit` into `chunks` nearly equal parts.
#[inline]
pub fn share_by(total: usize, unit: usize, chunk: usize, chunks: usize) -> Range<usize> {
    if chunks == 1 {
        return 0..total;
    }
    let units = share(total.div_ceil(unit), chunk, chunks);
    (units.start * unit).min(total)..(units.end * unit).min(total)
}

/// Contiguous elements are split among threads at multiples of this many, so that even bytes share no cache line.
pub const SHARED_ELEMENTS: usize = 64;

/// Some rows by some columns of a matrix.
pub struct Rectangle {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// The part of a matrix that a chunk takes: whole rows, unless there are too few to go round.
#[inline]
pub fn share_matrix(rows: usize, columns: usize, chunk: usize, chunks: usize) -> Rectangle {
    /// With this many rows each, chunks differ by a quarter at most.
    const ENOUGH_ROWS: usize = 4;
    if rows >= ENOUGH_ROWS * chunks || columns < SHARED_ELEMENTS * chunks {
        Rectangle { rows: share(rows, chunk, chunks), columns: 0..columns }
    } else {
        Rectangle { rows: 0..rows, columns: share_by(columns, SHARED_ELEMENTS, chunk, chunks) }
    }
}
