//! `OrtValue`: what every kind of value can be asked, and the way between one and an executor's.

use std::ffi::c_int;
use std::sync::Arc;

use oarlock_executor::{self as executor, DType, Declaration, Tensor, Type};

use crate::containers::{Map, Sequence};
use crate::dense::{Dense, Lent, Shape};
use crate::pointers::{In, New, Out};
use crate::status::{Outcome, Result, Status, guarded, lacking};
use crate::strings::Strings;
use crate::types::{TensorInfo, TypeInfo};

/// Clones share the elements, as a binding does with the values that it is given.
#[derive(Clone)]
pub enum Value {
    Dense(Arc<Dense>),
    Strings(Arc<Strings>),
    Sequence(Arc<Sequence>),
    Map(Arc<Map>),
    /// An optional output that is not there.
    Absent,
}

impl From<Dense> for Value {
    fn from(dense: Dense) -> Self {
        Self::Dense(dense.into())
    }
}

impl From<Strings> for Value {
    fn from(strings: Strings) -> Self {
        Self::Strings(strings.into())
    }
}

fn not_a_tensor() -> Status {
    Status::invalid("the value is not a tensor")
}

impl Value {
    pub fn from_tensor(tensor: Tensor) -> Result<Self> {
        Ok(if tensor.dtype().is_text() {
            Strings::from_result(&tensor)?.into()
        } else {
            Dense::from_result(tensor)?.into()
        })
    }

    /// What a run has given for this output.
    pub fn from_result(result: executor::Value, output: &Declaration) -> Result<Self> {
        Ok(match result {
            executor::Value::Tensor(tensor) => Self::from_tensor(tensor)?,
            executor::Value::Sequence(items) => Self::Sequence(Sequence::of_tensors(output.dtype, items)?.into()),
            executor::Value::Map { keys, values } => {
                Self::Map(Map::new(&Self::from_tensor(keys)?, &Self::from_tensor(values)?)?.into())
            }
            executor::Value::Maps { keys, values } => Self::Sequence(Sequence::of_maps(keys, values)?.into()),
            executor::Value::Absent => Self::Absent,
            _ => return Err(lacking(format!("the C interface has no value for the output {:?}", output.name))),
        })
    }

    /// What a run is given for it.
    pub fn to_input(&self) -> Result<executor::Value<Lent<'_>>> {
        Ok(match self {
            Self::Dense(_) | Self::Strings(_) => executor::Value::Tensor(self.lend()?),
            Self::Sequence(sequence) => {
                let items = sequence.items.iter().map(|item| item.lend()?.into_tensor());
                executor::Value::Sequence(items.collect::<Result<_>>()?)
            }
            Self::Map(map) => executor::Value::Map {
                keys: map.keys.lend()?.into_tensor()?,
                values: map.values.lend()?.into_tensor()?,
            },
            Self::Absent => executor::Value::Absent,
        })
    }

    /// A tensor as an executor takes it.
    pub fn lend(&self) -> Result<Lent<'_>> {
        match self {
            Self::Dense(dense) => dense.lend(),
            Self::Strings(strings) => Ok(strings.to_tensor()?.into()),
            _ => Err(not_a_tensor()),
        }
    }

    pub fn is_tensor(&self) -> bool {
        matches!(self, Self::Dense(_) | Self::Strings(_))
    }

    /// A tensor's element type, which is `Char` for strings, and its shape.
    pub fn layout(&self) -> Result<(DType, &Shape)> {
        match self {
            Self::Dense(dense) => Ok((dense.dtype, &dense.shape)),
            Self::Strings(strings) => Ok((DType::Char, &strings.shape)),
            _ => Err(not_a_tensor()),
        }
    }

    /// Writes the elements of a tensor of the same type and shape over this one's.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        match (self, source) {
            (Self::Dense(target), Self::Dense(source)) if target.is_like(source) => target.copy_from(source),
            (Self::Strings(target), Self::Strings(source)) if target.shape == source.shape => target.copy_from(source),
            _ => {
                let describe = |value: &Self| value.layout().map(|(dtype, shape)| Type::fixed(dtype, &shape.sizes));
                return Err(Status::invalid(format!("{} cannot be written to {}", describe(source)?, describe(self)?)));
            }
        }
        Ok(())
    }

    pub fn type_info(&self) -> TypeInfo {
        match self {
            Self::Dense(dense) => TypeInfo::Tensor(TensorInfo::new(dense.dtype, Some(&dense.shape.signed))),
            Self::Strings(strings) => TypeInfo::Tensor(TensorInfo::new(DType::Char, Some(&strings.shape.signed))),
            Self::Sequence(sequence) => TypeInfo::Sequence(sequence.item_type.to_info().into()),
            Self::Map(map) => map.ty.to_info(),
            Self::Absent => TypeInfo::Unknown,
        }
    }
}

pub extern "C" fn HasValue(value: In<Value>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write((!matches!(value.get()?, Value::Absent)).into()))
}

pub extern "C" fn IsTensor(value: In<Value>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(value.get()?.is_tensor().into()))
}

pub extern "C" fn IsSparseTensor(value: In<Value>, out: Out<c_int>) -> Outcome {
    guarded(|| value.get().and_then(|_| out.write(0)))
}

pub extern "C" fn GetValueType(value: In<Value>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(value.get()?.type_info().kind()))
}

pub extern "C" fn GetTypeInfo(value: In<Value>, out: New<TypeInfo>) -> Outcome {
    guarded(|| out.give(value.get()?.type_info()))
}
