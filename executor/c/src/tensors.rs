//! The functions that make tensors, and reach their shapes and elements.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use crate::allocators::Allocator;
use crate::dense::{Dense, Shape};
use crate::elements::{code_of, dtype_of, per_byte};
use crate::environments::Env;
use crate::memory::{HOST, MemoryInfo};
use crate::pointers::{Count, In, List, New, Out};
use crate::status::{Outcome, Result, Status, failure, guarded};
use crate::strings::Strings;
use crate::types::TensorInfo;
use crate::values::Value;

fn numbers<'a>(value: &In<'a, Value>) -> Result<&'a Dense> {
    match value.get()? {
        Value::Dense(dense) => Ok(dense),
        Value::Strings(_) => Err(Status::invalid("the tensor holds strings, which have functions of their own")),
        _ => Err(Status::invalid("the value is not a tensor")),
    }
}

pub extern "C" fn CreateTensorAsOrtValue(
    allocator: Allocator,
    sizes: List<i64>,
    rank: Count,
    element: c_int,
    out: New<Value>,
) -> Outcome {
    guarded(|| {
        // Here alone, ONNX Runtime has the code `ORT_FAIL` for a bad shape.
        let shape = Shape::new(sizes.get(rank)?).map_err(failure)?;
        match dtype_of(element)? {
            dtype if dtype.is_text() => out.give(Strings::empty(shape)?.into()),
            dtype => out.give(Dense::allocate(allocator, dtype, shape)?.into()),
        }
    })
}

pub unsafe extern "C" fn CreateTensorWithDataAsOrtValue(
    memory: In<MemoryInfo>,
    start: *mut c_void,
    capacity: usize,
    sizes: List<i64>,
    rank: Count,
    element: c_int,
    out: New<Value>,
) -> Outcome {
    guarded(|| {
        let memory = memory.get()?.clone();
        let shape = Shape::new(sizes.get(rank)?)?;
        // SAFETY: the header has the caller keep this buffer alive for as long as the value.
        out.give(unsafe { Dense::borrow(memory, start, capacity, dtype_of(element)?, shape) }?.into())
    })
}

/// If it fails, the buffer is still the caller's.
pub unsafe extern "C" fn CreateTensorWithDataAndDeleterAsOrtValue(
    deleter: Allocator,
    start: *mut c_void,
    capacity: usize,
    sizes: List<i64>,
    rank: Count,
    element: c_int,
    out: New<Value>,
) -> Outcome {
    guarded(|| {
        out.check()?;
        let shape = Shape::new(sizes.get(rank)?)?;
        // SAFETY: the buffer is given to the tensor, which keeps it until it is dropped.
        let dense = unsafe { Dense::borrow(deleter.memory()?, start, capacity, dtype_of(element)?, shape) }?;
        // SAFETY: the caller gives up the buffer, and names this allocator as the one that frees it.
        out.give(dense.owning(unsafe { deleter.adopt(start) }?).into())
    })
}

pub extern "C" fn GetTensorMutableData(value: In<Value>, out: Out<*mut u8>) -> Outcome {
    guarded(|| out.write(numbers(&value)?.start()))
}

pub extern "C" fn GetTensorData(value: In<Value>, out: Out<*mut u8>) -> Outcome {
    GetTensorMutableData(value, out)
}

pub extern "C" fn GetTensorSizeInBytes(value: In<Value>, out: Out<usize>) -> Outcome {
    guarded(|| out.write(numbers(&value)?.addresses().len()))
}

pub extern "C" fn TensorAt(value: In<Value>, indices: List<i64>, count: Count, out: Out<*mut u8>) -> Outcome {
    guarded(|| {
        let dense = numbers(&value)?;
        let indices = indices.get(count)?;
        let sizes = &dense.shape.signed;
        let is_inside = indices.iter().zip(sizes).all(|(index, &size)| (0..size).contains(index));
        if indices.len() != sizes.len() || !is_inside {
            return Err(Status::invalid(format!("the shape {sizes:?} has no element {indices:?}")));
        }
        if per_byte(dense.dtype) > 1 {
            return Err(Status::invalid(format!("an element of {} has no address of its own", dense.dtype)));
        }
        let position = indices.iter().zip(sizes).fold(0, |position, (index, size)| position * size + index);
        out.write(dense.start().wrapping_add(position as usize * dense.dtype.size()))
    })
}

pub extern "C" fn GetTensorTypeAndShape(value: In<Value>, out: New<TensorInfo>) -> Outcome {
    guarded(|| {
        let (dtype, shape) = value.get()?.layout()?;
        out.give(TensorInfo::new(dtype, Some(&shape.signed)))
    })
}

/// A scalar's sizes are null.
pub extern "C" fn GetTensorElementTypeAndShapeDataReference(
    value: In<Value>,
    element: Out<c_int>,
    sizes: Out<*const i64>,
    rank: Out<usize>,
) -> Outcome {
    guarded(|| {
        let (dtype, Shape { signed, .. }) = value.get()?.layout()?;
        element.write(code_of(dtype))?;
        sizes.write(if signed.is_empty() { std::ptr::null() } else { signed.as_ptr() })?;
        rank.write(signed.len())
    })
}

pub extern "C" fn GetTensorMemoryInfo(value: In<Value>, out: Out<*const MemoryInfo>) -> Outcome {
    guarded(|| out.write(if let Value::Strings(_) = value.get()? { &HOST } else { &numbers(&value)?.memory }))
}

pub extern "C" fn CopyTensors(
    env: In<Env>,
    sources: List<In<Value>>,
    targets: List<In<Value>>,
    _stream: *const c_void,
    count: Count,
) -> Outcome {
    guarded(|| {
        env.get()?;
        let mut pairs = sources.get(count)?.iter().zip(targets.get(count)?);
        pairs.try_for_each(|(source, target)| target.get()?.copy_from(source.get()?))
    })
}
