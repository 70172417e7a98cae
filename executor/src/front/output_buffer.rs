//! The caller's own memory for an output.

use std::fmt;

use oarlock_ir::{DType, Element, Type};

use super::tensor::Shaped;
use crate::{Error, TensorView};

/// Memory that [a run writes an output into](crate::Executor::run_into). It has exactly the output's type and shape.
pub struct OutputBuffer<'a> {
    pub(crate) shaped: Shaped,
    pub(crate) bytes: &'a mut [u8],
    pub(crate) input: Option<&'a str>,
}

impl<'a> OutputBuffer<'a> {
    /// Borrows elements, which must be as many as the shape has. For `bool`, use [`from_bytes`](Self::from_bytes).
    pub fn new<T: Element + bytemuck::Pod>(shape: &[usize], elements: &'a mut [T]) -> Result<Self, Error> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice_mut(elements))
    }

    /// Borrows bytes, which must be aligned for the element type. That cannot be one of text.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a mut [u8]) -> Result<Self, Error> {
        if dtype.is_text() {
            return Err(Error::input("strings cannot be written into a buffer"));
        }
        let shape = TensorView::from_bytes(dtype, shape, bytes)?.shape;
        Ok(Self { shaped: Shaped { dtype, shape }, bytes, input: None })
    }

    /// Gives what the buffer holds now to the run, as the input of this name.
    ///
    /// If the output is that input with rows appended, as a decoder's cache is, the run writes those rows and nothing else.
    /// Any other output is computed apart, and replaces the input when the run has ended.
    #[must_use]
    pub fn also_input(self, name: &'a str) -> Self {
        Self { input: Some(name), ..self }
    }
}

impl fmt::Debug for OutputBuffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OutputBuffer({})", Type::fixed(self.shaped.dtype, &self.shaped.shape))
    }
}
