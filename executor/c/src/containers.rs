//! Sequences and maps. Neither changes once it is made, and a tensor that is taken out of one is a copy.

use std::collections::BTreeMap;
use std::ffi::c_int;

use oarlock_executor::{DType, Tensor};

use crate::allocators::Allocator;
use crate::dense::{Dense, Shape};
use crate::elements::per_byte;
use crate::pointers::{Count, In, List, New, Out};
use crate::status::{Outcome, Result, Status, failure, guarded};
use crate::strings::Strings;
use crate::types::{MAP, SEQUENCE, TensorInfo, TypeInfo};
use crate::values::Value;

/// What all the items of a sequence have in common.
#[derive(Clone, Copy, PartialEq)]
pub enum ItemType {
    Tensor(DType),
    Map { key: DType, value: DType },
}

impl ItemType {
    fn of(value: &Value) -> Result<Self> {
        match value {
            Value::Map(map) => Ok(map.ty),
            Value::Dense(_) | Value::Strings(_) => Ok(Self::Tensor(value.layout()?.0)),
            _ => Err(failure("a sequence holds tensors or maps")),
        }
    }

    pub fn to_info(self) -> TypeInfo {
        match self {
            Self::Tensor(dtype) => TypeInfo::Tensor(TensorInfo::new(dtype, None)),
            Self::Map { key, value } => TypeInfo::map(key, value),
        }
    }
}

pub struct Sequence {
    pub item_type: ItemType,
    pub items: Vec<Value>,
}

impl Sequence {
    pub fn of_tensors(dtype: DType, tensors: Vec<Tensor>) -> Result<Self> {
        let items = tensors.into_iter().map(Value::from_tensor).collect::<Result<_>>()?;
        Ok(Self { item_type: ItemType::Tensor(dtype), items })
    }

    /// Maps that have the same keys, which are in order, from a matrix with a row of values for each.
    pub fn of_maps(keys: Tensor, values: Tensor) -> Result<Self> {
        let keys = Value::from_tensor(keys)?;
        let values = Value::from_tensor(values)?;
        let (key, key_shape) = keys.layout()?;
        let (value, value_shape) = values.layout()?;
        let ty = ItemType::Map { key, value };
        let elements = elements_of(&values)?;
        let width = key_shape.element_count;
        let mut items = Vec::new();
        for row in 0..value_shape.sizes[0] {
            let values = vector(value, elements[row * width..][..width].to_vec())?;
            items.push(Value::Map(Map { ty, keys: keys.clone(), values }.into()));
        }
        Ok(Self { item_type: ty, items })
    }
}

/// Two vectors of one length, in the order of the keys.
pub struct Map {
    pub ty: ItemType,
    pub keys: Value,
    pub values: Value,
}

/// A key as it is ordered.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Number(i64),
    Text(Vec<u8>),
}

impl Map {
    /// Copies the entries. Of those with the same key, the first counts.
    pub fn new(keys: &Value, values: &Value) -> Result<Self> {
        let (key, key_shape) = keys.layout()?;
        let (value, value_shape) = values.layout()?;
        if !matches!(key, DType::I64 | DType::Char) {
            return Err(failure(format!("a map's keys are {key}, but must be i64 or strings")));
        }
        if key_shape.element_count != value_shape.element_count {
            return Err(failure("a map needs as many values as keys"));
        }
        let mut entries = BTreeMap::new();
        for entry in elements_of(keys)?.into_iter().zip(elements_of(values)?) {
            let order = match entry.0[..].try_into() {
                Ok(bytes) if key == DType::I64 => Key::Number(i64::from_ne_bytes(bytes)),
                _ => Key::Text(entry.0.clone()),
            };
            entries.entry(order).or_insert(entry);
        }
        let (keys, values) = entries.into_values().unzip();
        Ok(Self { ty: ItemType::Map { key, value }, keys: vector(key, keys)?, values: vector(value, values)? })
    }
}

/// The bytes of each element of a tensor.
fn elements_of(tensor: &Value) -> Result<Vec<Vec<u8>>> {
    match tensor {
        Value::Strings(strings) => Ok(strings.to_vec()),
        Value::Dense(dense) if per_byte(dense.dtype) == 1 => {
            Ok(dense.bytes().chunks(dense.dtype.size()).map(Vec::from).collect())
        }
        _ => Err(failure("a map holds strings, or numbers of a byte or more")),
    }
}

/// A vector, from the bytes of each element.
fn vector(dtype: DType, elements: Vec<Vec<u8>>) -> Result<Value> {
    let shape = Shape::of(&[elements.len()]);
    if dtype.is_text() {
        return Ok(Strings::new(shape, elements).into());
    }
    Ok(Dense::with_bytes(Allocator::own(), dtype, shape, &elements.concat())?.into())
}

fn copy_of(value: &Value, allocator: Allocator) -> Result<Value> {
    Ok(match value {
        Value::Dense(dense) => Dense::with_bytes(allocator, dense.dtype, dense.shape.clone(), dense.bytes())?.into(),
        Value::Strings(strings) => Strings::new(strings.shape.clone(), strings.to_vec()).into(),
        unchanging => unchanging.clone(),
    })
}

fn not_a_container() -> Status {
    failure("the value is neither a sequence nor a map")
}

/// A sequence shares its tensors with the values that it is made of.
pub extern "C" fn CreateValue(parts: List<In<Value>>, count: Count, kind: c_int, out: New<Value>) -> Outcome {
    guarded(|| {
        let parts = parts.get(count)?.iter().map(|part| part.get().cloned()).collect::<Result<Vec<_>>>()?;
        match (kind, &parts[..]) {
            (MAP, [keys, values]) => out.give(Value::Map(Map::new(keys, values)?.into())),
            (MAP, _) => Err(failure("a map is made of two tensors: its keys and its values")),
            (SEQUENCE, [first, others @ ..]) => {
                let item_type = ItemType::of(first)?;
                if others.iter().any(|other| ItemType::of(other).ok() != Some(item_type)) {
                    return Err(failure("the items of a sequence must all be of one type"));
                }
                out.give(Value::Sequence(Sequence { item_type, items: parts }.into()))
            }
            (SEQUENCE, []) => Err(failure("a sequence is made of at least one item, which gives it its type")),
            _ => Err(not_a_container()),
        }
    })
}

/// A map has two parts: its keys and its values.
pub extern "C" fn GetValueCount(value: In<Value>, out: Out<usize>) -> Outcome {
    guarded(|| match value.get()? {
        Value::Sequence(sequence) => out.write(sequence.items.len()),
        Value::Map(_) => out.write(2),
        _ => Err(not_a_container()),
    })
}

pub extern "C" fn GetValue(value: In<Value>, index: c_int, allocator: Allocator, out: New<Value>) -> Outcome {
    guarded(|| {
        let position = usize::try_from(index).ok();
        let part = match value.get()? {
            Value::Sequence(sequence) => position.and_then(|position| sequence.items.get(position)),
            Value::Map(map) => position.and_then(|position| [&map.keys, &map.values].get(position).copied()),
            _ => return Err(not_a_container()),
        };
        out.give(copy_of(part.ok_or_else(|| failure(format!("the value has no part {index}")))?, allocator)?)
    })
}
