//! Where a tensor's elements lie, counted in elements from its first.

use oarlock_ir::{DType, Type};
use smallvec::SmallVec;

/// One number for each axis.
pub type Sizes = SmallVec<[usize; 6]>;

/// An element type, a shape, and the distance between neighbours along each axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Sizes,
    pub strides: Sizes,
}

impl Layout {
    /// Row-major order with no gaps.
    pub fn dense(dtype: DType, shape: &[usize]) -> Self {
        let mut strides = Sizes::from(shape);
        let mut stride = 1;
        for size in strides.iter_mut().rev() {
            stride *= std::mem::replace(size, stride);
        }
        Self { dtype, shape: shape.into(), strides }
    }

    /// The dense layout of a type whose shape is known.
    pub fn of(ty: &Type) -> Option<Self> {
        Some(Self::dense(ty.dtype(), &ty.dims()?.iter().copied().collect::<Option<Sizes>>()?))
    }

    /// The element type and the shape.
    pub fn ty(&self) -> Type {
        Type::fixed(self.dtype, &self.shape)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes from the start of the first element to the end of the last.
    pub fn extent(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        (self.axes().map(|(size, stride)| (size - 1) * stride).sum::<usize>() + 1) * self.dtype.size()
    }

    /// Each axis's length and stride.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements are in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        let mut axes = self.axes().rev().filter(|&(size, _)| size != 1);
        self.shape.contains(&0)
            || axes.try_fold(1, |next, (size, stride)| (stride == next).then_some(next * size)).is_some()
    }

    /// The strides by which this is read when it is broadcast to `rank` axes: 0 where it is repeated.
    pub fn broadcast_strides(&self, rank: usize) -> Sizes {
        let own = self.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
        std::iter::repeat_n(0, rank - self.rank()).chain(own).collect()
    }

    /// The layout of these elements, in their order, under another shape, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self::dense(self.dtype, shape);
        if self.is_dense() {
            return Some(result);
        }
        let mut old = self.axes().rev().filter(|&(size, _)| size != 1);
        // What is left of the run of old axes that new ones are being cut from.
        let mut left = 1;
        let mut step = 1;
        for (&size, stride) in shape.iter().zip(&mut result.strides).rev() {
            while left % size != 0 {
                let (more, next) = old.next()?;
                if left == 1 {
                    step = next;
                } else if next != step * left {
                    return None;
                }
                left *= more;
            }
            *stride = step;
            step *= size;
            left /= size;
        }
        Some(result)
    }
}
