//! The pointers through which kernels read and write `f32` matrices. They carry no lifetime: whoever dereferences one
//! says why that is sound.

use std::ops::Range;

use super::simd::Simd;

/// A place in a matrix.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub row: usize,
    pub column: usize,
}

/// A matrix that is read. Each row is contiguous, or is one element that stands for all its columns.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub start: *const f32,
    pub row_stride: usize,
    /// Whether each row is one repeated element.
    pub repeats: bool,
}

impl Matrix {
    /// Zeros at every row and column.
    pub const ZEROS: Self = Self { start: &0.0, row_stride: 0, repeats: true };

    /// A matrix whose rows are contiguous.
    #[inline(always)]
    pub fn new(start: *const f32, row_stride: usize) -> Self {
        Self { start, row_stride, repeats: false }
    }

    /// The part of the matrix that starts at this row and column.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let across = if self.repeats { 0 } else { column };
        Self { start: self.start.wrapping_add(row * self.row_stride + across), ..self }
    }

    /// Loads `count` elements of a row, which are at most a vector's worth.
    ///
    /// # Safety
    /// The `count` elements from this row and column on must be readable.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, s: S, row: usize, column: usize, count: usize) -> S::Vector {
        // SAFETY: this reads only the elements that the caller vouches for, or the one that stands for them.
        unsafe {
            let start = self.start.add(row * self.row_stride);
            if self.repeats { s.splat(*start) } else { s.load_some(start.add(column), count) }
        }
    }
}

/// A matrix that is written. Its rows are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct MatrixMut {
    pub start: *mut f32,
    pub row_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl MatrixMut {
    /// A matrix with no gaps between its rows.
    #[inline(always)]
    pub fn dense(start: *mut f32, rows: usize, columns: usize) -> Self {
        Self { start, row_stride: columns, rows, columns }
    }

    /// The address of an element.
    #[inline(always)]
    pub fn element(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.row_stride + column)
    }

    /// Some of the columns, of every row.
    #[inline(always)]
    pub fn only_columns(self, columns: Range<usize>) -> Self {
        Self { start: self.element(0, columns.start), columns: columns.len(), ..self }
    }

    /// The matrix, for reading what has been written to it.
    #[inline(always)]
    pub fn as_input(self) -> Matrix {
        Matrix::new(self.start, self.row_stride)
    }
}
