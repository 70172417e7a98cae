//! Looks at the elements of a tensor of any type.

use std::fmt;

use anyhow::Result;
use oarlock_executor::Tensor;
use oarlock_ir::strings::{self, Strings};
use oarlock_ir::{DType, Scalar, Type};

/// One element, with its exact value.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// JSON has no NaN and no infinities, so those become text.
    pub fn to_json(self) -> serde_json::Value {
        let number = match self {
            Self::Integer(value) => serde_json::Number::from_i128(value),
            Self::Float(value) => serde_json::Number::from_f64(value),
        };
        number.map_or_else(|| self.to_string().into(), Into::into)
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) if value == 0.0 || (1e-3..1e5).contains(&value.abs()) => write!(f, "{value:.5}"),
            Self::Float(value) => write!(f, "{value:.4e}"),
        }
    }
}

/// The type that is shown for a tensor. Packed strings are shown as `char`, whose last axis is as long as the longest.
pub fn type_of(tensor: &Tensor) -> Type {
    if tensor.dtype() != DType::PackedChar {
        return Type::fixed(tensor.dtype(), tensor.shape());
    }
    let lengths = Strings::new(tensor.dtype(), tensor.shape(), tensor.bytes()).iter().map(<[u8]>::len);
    Type::fixed(DType::Char, &[shape_of(tensor), &[strings::width(DType::Char, lengths)]].concat())
}

/// The shape, less the axis that runs along strings.
pub fn shape_of(tensor: &Tensor) -> &[usize] {
    &tensor.shape()[..tensor.shape().len().saturating_sub(usize::from(tensor.dtype().is_text()))]
}

fn scalars(tensor: &Tensor) -> impl Iterator<Item = Scalar> {
    tensor.bytes().chunks_exact(tensor.dtype().size()).map(|bytes| tensor.dtype().read(bytes))
}

/// The elements in row-major order.
pub fn numbers(tensor: &Tensor) -> impl Iterator<Item = Number> {
    scalars(tensor).map(|scalar| match tensor.dtype() {
        DType::U64 => Number::Integer(scalar.to_i64().cast_unsigned().into()),
        dtype if dtype.has_fractions() => Number::Float(scalar.to_f64()),
        _ => Number::Integer(scalar.to_i64().into()),
    })
}

/// A tensor whose elements are drawn in turn from `elements`, rounded or wrapped to fit.
pub fn collect(dtype: DType, shape: &[usize], elements: impl Iterator<Item = Scalar>) -> Result<Tensor> {
    let ty = Type::fixed(dtype, shape);
    let length = ty.element_count().and_then(|count| count.checked_mul(dtype.size()));
    let mut bytes = Vec::new();
    let Some(length) = length.filter(|&length| bytes.try_reserve_exact(length).is_ok()) else {
        anyhow::bail!("there is not enough memory for {ty}");
    };
    bytes.resize(length, 0);
    bytes.chunks_exact_mut(dtype.size()).zip(elements).for_each(|(bytes, element)| dtype.write(element, bytes));
    Ok(Tensor::from_bytes(dtype, shape, &bytes)?)
}

/// The type in which NumPy holds every value of this one.
pub fn in_numpy(dtype: DType) -> DType {
    match dtype {
        DType::BF16 => DType::F32,
        _ if !dtype.is_compact() => dtype,
        _ if dtype.has_fractions() => DType::F32,
        _ => DType::I8,
    }
}

pub fn convert(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    collect(dtype, tensor.shape(), scalars(tensor))
}
