//! Python's strings to packed tensors and back. Each costs its own bytes.

use numpy::{PyArray1, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use oarlock_executor::ir::strings::Strings;
use oarlock_executor::{DType, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::error::{bad_input, raise};

/// Whether an array holds objects, or any of NumPy's kinds of string.
pub fn may_hold_strings(array: &Bound<'_, PyUntypedArray>) -> bool {
    b"OSTU".contains(&array.dtype().kind())
}

/// Copies an array of `str`, or of `bytes` in UTF-8. `what` names it in messages.
pub fn to_tensor(what: &str, array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    let list: Bound<'_, PyList> = array.call_method0("ravel")?.call_method0("tolist")?.cast_into()?;
    let items: Vec<_> = list.iter().collect();
    let texts = items.iter().map(|item| text_of(what, item)).collect::<PyResult<Vec<_>>>()?;
    Tensor::from_strings_as(DType::PackedChar, array.shape(), &texts).map_err(|error| {
        if texts.iter().any(|text| text.contains('\0')) {
            bad_input(format!("{what} holds a string with a NUL character"))
        } else {
            raise(error)
        }
    })
}

fn text_of<'a>(what: &str, item: &'a Bound<'_, PyAny>) -> PyResult<&'a str> {
    let invalid = |cause: String| bad_input(format!("{what} holds a string that is not valid Unicode: {cause}"));
    if let Ok(text) = item.cast::<PyString>() {
        return text.to_str().map_err(|cause| invalid(cause.value(item.py()).to_string()));
    }
    if let Ok(bytes) = item.cast::<PyBytes>() {
        return str::from_utf8(bytes.as_bytes()).map_err(|cause| invalid(cause.to_string()));
    }
    let kind = item.get_type().name()?;
    Err(bad_input(format!("{what} holds {kind} objects, and is no array of numbers or of strings")))
}

/// An array of `str` objects, from a tensor of strings in either layout.
pub fn to_array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let strings = Strings::new(tensor.dtype(), tensor.shape(), tensor.bytes()).iter();
    let mut objects = Vec::new();
    for string in strings {
        // Only a program that treats `char` as plain bytes can give what is not UTF-8.
        let text =
            PyString::from_bytes(py, string).unwrap_or_else(|_| PyString::new(py, &String::from_utf8_lossy(string)));
        objects.push(text.into_any().unbind());
    }
    let shape = &tensor.shape()[..tensor.shape().len().saturating_sub(1)];
    PyArray1::from_slice(py, &objects).call_method1("reshape", (shape,))
}
