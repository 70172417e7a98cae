//! Tensors of strings. C sets and reads them one at a time, so each has a buffer of its own until a run packs them.

use std::sync::Mutex;

use oarlock_executor::{DType, Tensor};

use crate::dense::Shape;
use crate::pointers::{Count, In, List, Out, Room, Text};
use crate::status::{Outcome, Result, Status, failure, guarded, lock};
use crate::values::Value;

pub struct Strings {
    pub shape: Shape,
    /// In row-major order. They may be any bytes until a run takes them.
    items: Mutex<Vec<Vec<u8>>>,
}

impl Strings {
    /// There must be an item for each element of the shape.
    pub fn new(shape: Shape, items: Vec<Vec<u8>>) -> Self {
        Self { shape, items: items.into() }
    }

    pub fn empty(shape: Shape) -> Result<Self> {
        let mut items = Vec::new();
        items.try_reserve_exact(shape.element_count).map_err(failure)?;
        items.resize(shape.element_count, Vec::new());
        Ok(Self::new(shape, items))
    }

    /// An executor's tensor of strings has one more axis, for their bytes.
    pub fn from_result(tensor: &Tensor) -> Result<Self> {
        let sizes = tensor.shape().split_last().map_or(&[][..], |(_, sizes)| sizes);
        Ok(Self::new(Shape::of(sizes), tensor.strings()?.map(Vec::from).collect()))
    }

    pub fn to_tensor(&self) -> Result<Tensor> {
        let items = lock(&self.items);
        let mut texts = Vec::with_capacity(items.len());
        for (position, item) in items.iter().enumerate() {
            texts.push(str::from_utf8(item).map_err(|_| Status::invalid(format!("string {position} is not UTF-8")))?);
        }
        Ok(Tensor::from_strings_as(DType::PackedChar, &self.shape.sizes, &texts)?)
    }

    pub fn to_vec(&self) -> Vec<Vec<u8>> {
        lock(&self.items).clone()
    }

    /// Takes the strings of another tensor of its shape.
    pub fn copy_from(&self, source: &Self) {
        let items = source.to_vec();
        *lock(&self.items) = items;
    }
}

fn strings<'a>(value: &In<'a, Value>) -> Result<&'a Strings> {
    match value.get()? {
        Value::Strings(strings) => Ok(strings),
        _ => Err(failure("the value is not a tensor of strings")),
    }
}

fn with_item<T>(value: &In<Value>, index: usize, work: impl FnOnce(&mut Vec<u8>) -> Result<T>) -> Result<T> {
    let mut items = lock(&strings(value)?.items);
    let count = items.len();
    work(items.get_mut(index).ok_or_else(|| Status::invalid(format!("there is no string {index} among {count}")))?)
}

fn check_room(needed: usize, capacity: Count) -> Result<()> {
    if capacity.get() < needed {
        return Err(failure(format!("{needed} bytes are needed, and the buffer has {}", capacity.get())));
    }
    Ok(())
}

pub extern "C" fn FillStringTensor(value: In<Value>, texts: List<Text>, count: Count) -> Outcome {
    guarded(|| {
        let strings = strings(&value)?;
        let wanted = strings.shape.element_count;
        if count.get() != wanted {
            return Err(Status::invalid(format!("the tensor has {wanted} strings, and {} were given", count.get())));
        }
        let items = texts.get(count)?.iter().map(|text| Ok(text.c_str()?.to_bytes().into()));
        *lock(&strings.items) = items.collect::<Result<_>>()?;
        Ok(())
    })
}

pub extern "C" fn FillStringTensorElement(value: In<Value>, text: Text, index: usize) -> Outcome {
    guarded(|| with_item(&value, index, |item| text.c_str().map(|text| *item = text.to_bytes().into())))
}

/// Some callers write a NUL after the string, as C++ allows, so there is room for one.
pub extern "C" fn GetResizedStringTensorElementBuffer(
    value: In<Value>,
    index: usize,
    length: usize,
    out: Out<*mut u8>,
) -> Outcome {
    guarded(|| {
        with_item(&value, index, |item| {
            item.try_reserve_exact(length.saturating_add(1).saturating_sub(item.len())).map_err(failure)?;
            item.resize(length, 0);
            out.write(item.as_mut_ptr())
        })
    })
}

pub extern "C" fn GetStringTensorDataLength(value: In<Value>, out: Out<usize>) -> Outcome {
    guarded(|| out.write(lock(&strings(&value)?.items).iter().map(Vec::len).sum()))
}

/// Writes the strings back to back with no NULs, and where each starts.
pub extern "C" fn GetStringTensorContent(
    value: In<Value>,
    bytes: Room<u8>,
    capacity: Count,
    starts: Room<usize>,
    count: Count,
) -> Outcome {
    guarded(|| {
        let items = lock(&strings(&value)?.items);
        if count.get() != items.len() {
            return Err(failure(format!("there are {} strings, and room for {} offsets", items.len(), count.get())));
        }
        check_room(items.iter().map(Vec::len).sum(), capacity)?;
        bytes.fill(capacity, items.iter().flatten().copied())?;
        starts.fill(count, items.iter().scan(0, |next, item| Some(std::mem::replace(next, *next + item.len()))))
    })
}

pub extern "C" fn GetStringTensorElementLength(value: In<Value>, index: usize, out: Out<usize>) -> Outcome {
    guarded(|| with_item(&value, index, |item| out.write(item.len())))
}

pub extern "C" fn GetStringTensorElement(value: In<Value>, capacity: Count, index: usize, bytes: Room<u8>) -> Outcome {
    guarded(|| {
        with_item(&value, index, |item| {
            check_room(item.len(), capacity)?;
            bytes.fill(capacity, item.iter().copied())
        })
    })
}
