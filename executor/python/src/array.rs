//! NumPy arrays over our memory, and views over NumPy's.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use oarlock_executor::{DType, OutputBuffer, Tensor, TensorView};
use pyo3::prelude::*;

use crate::error::raise;
use crate::{dtypes, strings};

/// An array that is dense, in row-major order, aligned, and in the machine's byte order.
pub struct Plain<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
}

impl<'py> Plain<'py> {
    /// The array as it is, if its elements can be read in place.
    pub fn new(value: &Bound<'py, PyAny>) -> Option<Self> {
        let array = value.cast::<PyUntypedArray>().ok()?;
        let descriptor = array.dtype();
        let in_place = array.is_c_contiguous() && array.is_aligned() && descriptor.is_native_byteorder() != Some(false);
        if !in_place {
            return None;
        }
        Some(Self { dtype: dtypes::from_numpy(&descriptor)?, array: array.clone() })
    }

    /// These bytes as elements of another type of that size.
    pub fn with_dtype(self, dtype: DType) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Self { dtype, ..self }
    }

    pub fn view(&self) -> PyResult<TensorView<'_>> {
        let bytes = match self.array.len() * self.dtype.size() {
            0 => &[][..],
            // SAFETY: the array is dense, and NumPy neither frees nor moves the elements of one that is referred to. As
            // in NumPy's own routines, it is for the program not to write them from another thread meanwhile.
            length => unsafe { std::slice::from_raw_parts((*self.array.as_array_ptr()).fields.data.cast(), length) },
        };
        TensorView::from_bytes(self.dtype, self.array.shape(), bytes).map_err(raise)
    }

    pub fn is_writable(&self) -> bool {
        // SAFETY: the array is referred to, so its fields can be read.
        unsafe { (*self.array.as_array_ptr()).fields.flags & NPY_ARRAY_WRITEABLE != 0 }
    }

    /// Its elements, for a run to write.
    ///
    /// # Safety
    /// It must be writable, and nothing else may use its memory while the result lives.
    pub unsafe fn output_buffer(&mut self) -> PyResult<OutputBuffer<'_>> {
        let bytes = match self.array.len() * self.dtype.size() {
            0 => &mut [][..],
            // SAFETY: the array is dense and is referred to, and the caller vouches that its elements are ours alone.
            length => unsafe {
                std::slice::from_raw_parts_mut((*self.array.as_array_ptr()).fields.data.cast(), length)
            },
        };
        OutputBuffer::from_bytes(self.dtype, self.array.shape(), bytes).map_err(raise)
    }
}

/// Keeps an array's elements alive.
#[pyclass(frozen, module = "oarlock._native")]
struct Owner(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Send + Sync>);

/// An array over memory that `owner` keeps. `strides` are in bytes, and row-major if there are none.
///
/// # Safety
/// Every element must be valid to read for as long as `owner` lives, and to write if it is `writable`.
pub unsafe fn over<'py>(
    descriptor: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    strides: Option<&[isize]>,
    data: *mut u8,
    writable: bool,
    owner: Box<dyn Send + Sync>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = descriptor.py();
    let owner = Bound::new(py, Owner(owner))?;
    // SAFETY: NumPy copies the shape and the strides, checks the rank and the sizes, and takes over the references to
    // the descriptor and the owner. The caller vouches for the elements.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            strides.map_or(null(), <[isize]>::as_ptr).cast_mut(),
            data.cast(),
            if writable { NPY_ARRAY_WRITEABLE } else { 0 },
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// A writable array that takes the tensor's memory over. A tensor that is shared, as with a scope, is copied.
fn from_tensor(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let Some(data) = tensor.bytes_mut().map(<[u8]>::as_mut_ptr) else {
        return from_tensor(py, tensor.view().to_tensor().map_err(raise)?);
    };
    let descriptor = dtypes::to_numpy(py, tensor.dtype())?;
    let shape = smallvec::SmallVec::<[_; 8]>::from(tensor.shape());
    // SAFETY: the tensor alone has these elements, which do not move with it, and it is never used again.
    unsafe { over(descriptor, &shape, None, data, true, Box::new(tensor)) }
}

/// A writable array of the tensor's elements, which takes its memory over where it can. Strings become `str` objects.
pub fn readable(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    if tensor.dtype().is_text() { strings::to_array(py, &tensor) } else { from_tensor(py, tensor) }
}
