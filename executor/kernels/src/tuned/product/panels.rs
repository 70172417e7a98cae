//! The layout in which the right-hand side of a product is stored: panels of a few vectors' width, each contiguous.
//! A tile then reads its weights as one stream, whatever the width of the whole matrix.

use std::ops::Range;

use crate::Tier;
use crate::tuned::copy::copy_matrix;
use crate::tuned::walk::Axis;

/// A `depth` by `columns` matrix. The last panel may be narrower, and is padded with zeros to whole vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Panels {
    pub depth: usize,
    pub columns: usize,
    /// The columns of a full panel.
    pub width: usize,
    /// The elements of a vector, which are a power of two.
    pub lanes: usize,
}

/// The distances between the elements of a matrix that is not packed.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    pub row: usize,
    pub column: usize,
}

impl Panels {
    /// The panels that the tier's tiles of `f32` take.
    pub fn new(tier: Tier, depth: usize, columns: usize) -> Self {
        /// From this many vectors on, one slow panel at the end matters less than narrowing all the others would.
        const MANY_VECTORS: usize = 16;
        let lanes = tier.lanes();
        let widest = tier.tile_vectors();
        let vectors = columns.div_ceil(lanes);
        // A panel of one vector runs at half speed, so where one would be left over, panels of three are better.
        let prefers_three = widest > 3 && vectors % widest == 1 && vectors < MANY_VECTORS && vectors % 3 != 1;
        Self { depth, columns, width: lanes * if prefers_three { 3 } else { widest }, lanes }
    }

    /// The number of panels.
    #[inline]
    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// The elements of all panels.
    pub fn size(&self) -> usize {
        self.depth.saturating_mul(self.columns.next_multiple_of(self.lanes))
    }

    /// The columns of some panels.
    #[inline]
    pub fn span(&self, panels: Range<usize>) -> Range<usize> {
        (panels.start * self.width).min(self.columns)..(panels.end * self.width).min(self.columns)
    }

    /// The element at which a panel starts.
    #[inline]
    pub fn start(&self, panel: usize) -> usize {
        panel * self.width * self.depth
    }

    /// The distance between a panel's rows: its columns, rounded up to whole vectors.
    #[inline]
    pub fn stride(&self, panel: usize) -> usize {
        (self.span(panel..panel + 1).len() + self.lanes - 1) & !(self.lanes - 1)
    }

    /// Where an element of the matrix lies.
    #[inline]
    pub fn offset(&self, row: usize, column: usize) -> usize {
        let panel = column / self.width;
        self.start(panel) + row * self.stride(panel) + column % self.width
    }

    /// Packs some rows of some panels. `from` is the first of those rows and columns.
    ///
    /// # Safety
    /// Those elements must be readable, and those rows of those panels writable in the matrix that starts at `to`.
    pub unsafe fn pack(
        &self,
        from: *const f32,
        strides: Strides,
        rows: Range<usize>,
        panels: Range<usize>,
        to: *mut f32,
    ) {
        let first_column = self.span(panels.clone()).start;
        for panel in panels {
            let columns = self.span(panel..panel + 1);
            let stride = self.stride(panel);
            let source = from.wrapping_add((columns.start - first_column) * strides.column);
            let target = to.wrapping_add(self.start(panel) + rows.start * stride);
            if columns.len() < stride {
                // SAFETY: these are the panel's rows with their padding, which the caller lets us write.
                unsafe { target.write_bytes(0, rows.len() * stride) };
            }
            let down = Axis { length: rows.len(), strides: [strides.row as isize, stride as isize] };
            let across = Axis { length: columns.len(), strides: [strides.column as isize, 1] };
            // SAFETY: the axes cover these rows of this one panel, on both sides.
            unsafe { copy_matrix(source, target, down, across) };
        }
    }
}
