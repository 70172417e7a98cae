//! Element types, and single elements of any of them.

use std::fmt;

use half::{bf16, f16};

use crate::compact::Format;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F32,
    F64,
    F16,
    BF16,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// One byte an element. Anything but 0 is true, and kernels write 0 or 1.
    Bool,
    /// One byte of UTF-8. The last axis runs along a string, which holds no NUL and is filled up with zeros, so six strings
    /// in two rows are `char[2, 3, ?]`. It has no arithmetic. It can be moved, cast to and from its code, and read as
    /// [text](crate::Text).
    Char,
    /// One byte of strings that lie back to back, so that each takes only its own bytes. The shape is that of the strings,
    /// and one more axis that makes room for them all: [`strings`](crate::strings) has the layout. It can be read as
    /// [text](crate::Text), put in a sequence, and reshaped on the other axes. Nothing else can move its bytes.
    PackedChar,
    // The rest are [compact](Self::is_compact), and are named as in ONNX.
    F8E4M3FN,
    F8E4M3FNUZ,
    F8E5M2,
    F8E5M2FNUZ,
    F8E8M0,
    F6E2M3,
    F6E3M2,
    F4E2M1,
    I4,
    U4,
    I2,
    U2,
}

impl DType {
    /// Every element type.
    pub const ALL: &[Self] = {
        use DType::*;
        &[
            F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool, Char, F8E4M3FN, F8E4M3FNUZ, F8E5M2,
            F8E5M2FNUZ, F8E8M0, F6E2M3, F6E3M2, F4E2M1, I4, U4, I2, U2, PackedChar,
        ]
    };

    /// The bytes that one element takes.
    pub fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
            _ => 1,
        }
    }

    /// The bits of an element that count. A type of fewer than 8 has the low ones of a byte.
    pub fn bits(self) -> u32 {
        Format::of(self).map_or(8 * self.size() as u32, Format::bits)
    }

    /// Whether this is a float of 8 bits or fewer, or an integer of 4 or 2. Its elements take a byte each. They can be moved
    /// and cast, but have no arithmetic, so it is neither [a float](Self::is_float) nor [an integer](Self::is_integer).
    pub fn is_compact(self) -> bool {
        Format::of(self).is_some()
    }

    /// Whether this is a float of any size, compact or not.
    pub fn has_fractions(self) -> bool {
        self.is_float() || matches!(Format::of(self), Some(Format::Float { .. } | Format::Power))
    }

    fn format(self) -> Format {
        Format::of(self).expect("every other type is listed")
    }

    /// The name in messages and in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::Bool => "bool",
            Self::Char => "char",
            Self::PackedChar => "packed_char",
            Self::F8E4M3FN => "f8e4m3fn",
            Self::F8E4M3FNUZ => "f8e4m3fnuz",
            Self::F8E5M2 => "f8e5m2",
            Self::F8E5M2FNUZ => "f8e5m2fnuz",
            Self::F8E8M0 => "f8e8m0",
            Self::F6E2M3 => "f6e2m3",
            Self::F6E3M2 => "f6e3m2",
            Self::F4E2M1 => "f4e2m1",
            Self::I4 => "i4",
            Self::U4 => "u4",
            Self::I2 => "i2",
            Self::U2 => "u2",
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        !self.is_float() && !self.is_compact() && !self.is_text() && self != Self::Bool
    }

    /// Whether a tensor of this type holds strings, and has one more axis than they do.
    pub fn is_text(self) -> bool {
        matches!(self, Self::Char | Self::PackedChar)
    }

    /// Whether it is `f16` or `bf16`.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether it is `u8` or `i8`, the types that values are quantised to.
    pub fn is_byte(self) -> bool {
        matches!(self, Self::U8 | Self::I8)
    }

    /// Reads one element from exactly [`size`](Self::size) bytes.
    ///
    /// # Panics
    /// If `bytes` has another length.
    pub fn read(self, bytes: &[u8]) -> Scalar {
        use bytemuck::pod_read_unaligned as get;
        match self {
            Self::F32 => Scalar::Float(get::<f32>(bytes).into()),
            Self::F64 => Scalar::Float(get(bytes)),
            Self::F16 => Scalar::Float(get::<f16>(bytes).into()),
            Self::BF16 => Scalar::Float(get::<bf16>(bytes).into()),
            Self::I8 => Scalar::Int(get::<i8>(bytes).into()),
            Self::I16 => Scalar::Int(get::<i16>(bytes).into()),
            Self::I32 => Scalar::Int(get::<i32>(bytes).into()),
            Self::I64 | Self::U64 => Scalar::Int(get(bytes)),
            Self::U8 | Self::Char | Self::PackedChar => Scalar::Int(get::<u8>(bytes).into()),
            Self::U16 => Scalar::Int(get::<u16>(bytes).into()),
            Self::U32 => Scalar::Int(get::<u32>(bytes).into()),
            Self::Bool => Scalar::Int((get::<u8>(bytes) != 0).into()),
            _ => self.format().decode(get(bytes)),
        }
    }

    /// Writes one element to exactly [`size`](Self::size) bytes. Floats are rounded, and integers wrap.
    ///
    /// # Panics
    /// If `bytes` has another length.
    pub fn write(self, value: Scalar, bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(&(value.to_f64() as f32).to_ne_bytes()),
            Self::F64 => bytes.copy_from_slice(&value.to_f64().to_ne_bytes()),
            Self::F16 => bytes.copy_from_slice(&f16::from_f64(value.to_f64()).to_ne_bytes()),
            Self::BF16 => bytes.copy_from_slice(&bf16::from_f64(value.to_f64()).to_ne_bytes()),
            Self::I8 | Self::U8 | Self::Char | Self::PackedChar => bytes.copy_from_slice(&[value.to_i64() as u8]),
            Self::I16 | Self::U16 => bytes.copy_from_slice(&(value.to_i64() as u16).to_ne_bytes()),
            Self::I32 | Self::U32 => bytes.copy_from_slice(&(value.to_i64() as u32).to_ne_bytes()),
            Self::I64 | Self::U64 => bytes.copy_from_slice(&value.to_i64().to_ne_bytes()),
            Self::Bool => bytes.copy_from_slice(&[u8::from(value.to_f64() != 0.0)]),
            _ => bytes.copy_from_slice(&[self.format().encode(value)]),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that stands for a [`DType`].
pub trait Element: sealed::Sealed + bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync {
    /// The element type that it stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32: F32, f64: F64, f16: F16, bf16: BF16, i8: I8, i16: I16, i32: I32, i64: I64);
elements!(u8: U8, u16: U16, u32: U32, u64: U64, bool: Bool);

/// One element of any type. Booleans are 0 or 1, and a `u64` keeps its bits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Scalar {
    Int(i64),
    Float(f64),
}

impl Scalar {
    /// The value as an integer, rounded towards zero.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// The value as a float.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}
