//! The memory that an evaluator is given: dense tensors in row-major order, which its caller owns.

use std::fmt;

use smallvec::SmallVec;

use crate::{Constant, DType, Element, Error, Type};

/// Enough axes that an evaluation allocates nothing for any usual tensor.
type Shape = SmallVec<[usize; 6]>;

/// An operand for an [evaluator](crate::Definition::evaluator) to read.
#[derive(Clone)]
pub struct TensorRef<'a> {
    dtype: DType,
    shape: Shape,
    bytes: &'a [u8],
}

/// A result for an [evaluator](crate::Definition::evaluator) to write. It holds zeros at first.
pub struct TensorMut<'a> {
    dtype: DType,
    shape: Shape,
    bytes: &'a mut [u8],
}

/// The shape of a tensor of this type, if these bytes can hold its elements.
fn shape_of(ty: &Type, bytes: &[u8]) -> Result<Shape, Error> {
    let size = ty.dtype().size();
    let (Some(dims), Some(count)) = (ty.dims(), ty.element_count()) else {
        return Err(Error::Malformed(format!("every size of a tensor must be known, unlike those of {ty}")));
    };
    if count.checked_mul(size) != Some(bytes.len()) {
        return Err(Error::Malformed(format!("{ty} does not take {} bytes", bytes.len())));
    }
    if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(size) {
        return Err(Error::Malformed(format!("the bytes are not aligned for {}", ty.dtype())));
    }
    Ok(dims.iter().flatten().copied().collect())
}

fn check_dtype<T: Element>(dtype: DType) -> Result<(), Error> {
    if T::DTYPE == dtype {
        Ok(())
    } else {
        Err(Error::Malformed(format!("the tensor holds {dtype}, not {}", T::DTYPE)))
    }
}

fn invalid_elements(cause: bytemuck::checked::CheckedCastError) -> Error {
    Error::Malformed(format!("the tensor's bytes are not valid elements: {cause}"))
}

impl<'a> TensorRef<'a> {
    /// Borrows the bytes of a tensor whose shape is known. They must be aligned for the element type.
    pub fn new(ty: &Type, bytes: &'a [u8]) -> Result<Self, Error> {
        Ok(Self { dtype: ty.dtype(), shape: shape_of(ty, bytes)?, bytes })
    }

    /// Borrows a constant that is [in memory](Constant::load).
    pub(super) fn of_constant(constant: &'a Constant) -> Result<Self, Error> {
        Self::new(&constant.ty(), constant.bytes().unwrap_or_default())
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, which must be of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T], Error> {
        check_dtype::<T>(self.dtype)?;
        if self.bytes.is_empty() {
            return Ok(&[]);
        }
        bytemuck::checked::try_cast_slice(self.bytes).map_err(invalid_elements)
    }
}

impl<'a> TensorMut<'a> {
    /// Borrows the bytes of a tensor whose shape is known. They must be aligned for the element type.
    pub fn new(ty: &Type, bytes: &'a mut [u8]) -> Result<Self, Error> {
        Ok(Self { dtype: ty.dtype(), shape: shape_of(ty, bytes)?, bytes })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes, for a type such as [`Char`](DType::Char) that Rust lacks.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// The elements, which must be of type `T`.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], Error> {
        check_dtype::<T>(self.dtype)?;
        if self.bytes.is_empty() {
            return Ok(&mut []);
        }
        bytemuck::checked::try_cast_slice_mut(self.bytes).map_err(invalid_elements)
    }
}

impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorRef({})", Type::fixed(self.dtype, &self.shape))
    }
}

impl fmt::Debug for TensorMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({})", Type::fixed(self.dtype, &self.shape))
    }
}
