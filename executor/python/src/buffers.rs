//! The caller's arrays that a run writes outputs into.

#![allow(unsafe_code)]

use std::ops::Range;

use oarlock_executor::{OutputBuffer, Tensor, TensorView};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::array::Plain;
use crate::error::{bad_input, raise};
use crate::inputs::Named;

struct Buffer<'py> {
    output: Bound<'py, PyString>,
    array: Plain<'py>,
    addresses: Range<usize>,
}

/// Arrays that share no memory, in the order of their addresses.
pub struct Buffers<'py>(Vec<Buffer<'py>>);

/// What a run is given, with no input left that overlaps a buffer.
pub struct Separated<'a> {
    pub inputs: Named<'a, TensorView<'a>>,
    /// The inputs that overlapped a buffer without being just that buffer.
    pub copies: Vec<(&'a str, Tensor)>,
    pub buffers: Vec<(&'a str, OutputBuffer<'a>)>,
}

fn addresses_of(tensor: &TensorView<'_>) -> Range<usize> {
    let start = tensor.bytes().as_ptr().addr();
    start..start + tensor.bytes().len()
}

impl<'py> Buffers<'py> {
    pub fn new(given: &Bound<'py, PyDict>) -> PyResult<Self> {
        let mut buffers = Vec::with_capacity(given.len());
        for (name, value) in given {
            let output = name.cast_into::<PyString>().map_err(|_| bad_input("the names of outputs must be strings"))?;
            let Some(array) = Plain::new(&value).filter(Plain::is_writable) else {
                return Err(bad_input(format!(
                    "the buffer of output {output:?} must be a writable, contiguous array of numbers"
                )));
            };
            let addresses = addresses_of(&array.view()?);
            buffers.push(Buffer { output, array, addresses });
        }
        buffers.sort_by_key(|buffer| (buffer.addresses.start, buffer.addresses.end));
        if let Some([first, second]) =
            buffers.array_windows().find(|[first, second]| first.addresses.end > second.addresses.start)
        {
            return Err(bad_input(format!(
                "the buffers of outputs {:?} and {:?} share memory",
                first.output, second.output
            )));
        }
        Ok(Self(buffers))
    }

    /// An input that is just one of the buffers is given as that buffer. Any other that overlaps one is copied.
    pub fn separate<'a>(&'a mut self, given: Named<'a, TensorView<'a>>) -> PyResult<Separated<'a>> {
        let mut inputs = Named::new();
        let mut copies = Vec::new();
        let mut held_inputs = vec![None; self.0.len()];
        for (name, input) in given {
            let addresses = addresses_of(&input);
            let position = self.0.partition_point(|buffer| buffer.addresses.end <= addresses.start);
            let Some(buffer) = self.0.get(position).filter(|buffer| buffer.addresses.start < addresses.end) else {
                inputs.push((name, input));
                continue;
            };
            let own = buffer.array.view()?;
            let is_same = buffer.addresses == addresses && own.dtype() == input.dtype() && own.shape() == input.shape();
            if is_same && held_inputs[position].is_none() {
                held_inputs[position] = Some(name);
            } else {
                copies.push((name, input.to_tensor().map_err(raise)?));
            }
        }
        let mut buffers = Vec::with_capacity(self.0.len());
        for (Buffer { output, array, .. }, input) in self.0.iter_mut().zip(held_inputs) {
            // SAFETY: the array is writable, and neither another buffer nor a view that is kept shares its memory.
            let mut buffer = unsafe { array.output_buffer() }?;
            if let Some(input) = input {
                buffer = buffer.also_input(input);
            }
            buffers.push((output.to_str()?, buffer));
        }
        Ok(Separated { inputs, copies, buffers })
    }
}
