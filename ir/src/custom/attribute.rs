//! The attributes of a user's operation.

use super::Custom;
use crate::Error;

/// What a call of a user's operation fixes besides its operands.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
}

impl Attribute {
    /// Whether two attributes are equal bit for bit.
    pub(super) fn is_identical(&self, other: &Self) -> bool {
        let bits = |value: &f32| value.to_bits();
        match (self, other) {
            (Self::Float(ours), Self::Float(theirs)) => bits(ours) == bits(theirs),
            (Self::Floats(ours), Self::Floats(theirs)) => ours.iter().map(bits).eq(theirs.iter().map(bits)),
            _ => self == other,
        }
    }
}

macro_rules! conversions {
    ($($rust:ty: $variant:ident),*) => {$(
        impl From<$rust> for Attribute {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
conversions!(i64: Int, f32: Float, String: Text, &str: Text, Vec<i64>: Ints, Vec<f32>: Floats);

impl Custom {
    /// The attribute of this name, which must be an integer.
    pub fn int(&self, name: &str) -> Result<i64, Error> {
        match self.attributes.get(name) {
            Some(Attribute::Int(value)) => Ok(*value),
            _ => Err(self.lacks(name, "an integer")),
        }
    }

    /// The attribute of this name, which must be an integer that is not negative.
    pub fn size(&self, name: &str) -> Result<usize, Error> {
        let size = self.int(name).ok().and_then(|value| usize::try_from(value).ok());
        size.ok_or_else(|| self.lacks(name, "an integer that is not negative"))
    }

    /// The attribute of this name, which must be a float.
    pub fn float(&self, name: &str) -> Result<f32, Error> {
        match self.attributes.get(name) {
            Some(Attribute::Float(value)) => Ok(*value),
            _ => Err(self.lacks(name, "a float")),
        }
    }

    /// The attribute of this name, which must be a text.
    pub fn text(&self, name: &str) -> Result<&str, Error> {
        match self.attributes.get(name) {
            Some(Attribute::Text(value)) => Ok(value),
            _ => Err(self.lacks(name, "a text")),
        }
    }

    /// The attribute of this name, which must be a list of integers.
    pub fn ints(&self, name: &str) -> Result<&[i64], Error> {
        match self.attributes.get(name) {
            Some(Attribute::Ints(values)) => Ok(values),
            _ => Err(self.lacks(name, "a list of integers")),
        }
    }

    /// The attribute of this name, which must be a list of floats.
    pub fn floats(&self, name: &str) -> Result<&[f32], Error> {
        match self.attributes.get(name) {
            Some(Attribute::Floats(values)) => Ok(values),
            _ => Err(self.lacks(name, "a list of floats")),
        }
    }

    fn lacks(&self, name: &str, kind: &str) -> Error {
        Error::Malformed(format!("{} needs the attribute {name:?}, as {kind}", self.name.escape_debug()))
    }
}
