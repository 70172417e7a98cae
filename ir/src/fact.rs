//! What is known of a value before it is computed.

use std::sync::Arc;

use crate::{DType, Dim, Scalar, Type};

/// What is known of a value: its type and, for a small one such as a shape, some or all of its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    ty: Type,
    elements: Option<Arc<[Option<Scalar>]>>,
}

impl Fact {
    /// The most elements that are tracked for a constant, or for a result of shape arithmetic.
    pub const SMALL: usize = 64;

    /// A value whose elements are all known, from their bytes in row-major order.
    pub fn from_bytes(ty: Type, bytes: &[u8]) -> Self {
        let dtype = ty.dtype();
        Self::with_elements(ty, bytes.chunks_exact(dtype.size()).map(|bytes| Some(dtype.read(bytes))).collect())
    }

    pub(crate) fn with_elements(ty: Type, elements: Arc<[Option<Scalar>]>) -> Self {
        let elements = (ty.element_count() == Some(elements.len())).then_some(elements);
        Self { ty, elements }
    }

    /// A fact with this one's elements, under another shape.
    pub(crate) fn reshaped(&self, ty: Type) -> Self {
        match &self.elements {
            Some(elements) => Self::with_elements(ty, elements.clone()),
            None => ty.into(),
        }
    }

    /// The value's type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The elements in row-major order, if they are tracked. Each may still be unknown.
    pub fn elements(&self) -> Option<&[Option<Scalar>]> {
        self.elements.as_deref()
    }

    /// Whether every element is known.
    pub fn is_known(&self) -> bool {
        self.elements().is_some_and(|elements| elements.iter().all(Option::is_some))
    }

    /// All the elements as integers, if they are known.
    pub fn ints(&self) -> Option<Vec<i64>> {
        self.elements()?.iter().map(|element| element.map(Scalar::to_i64)).collect()
    }

    /// All the elements as floats, if they are known.
    pub fn floats(&self) -> Option<Vec<f64>> {
        self.elements()?.iter().map(|element| element.map(Scalar::to_f64)).collect()
    }

    /// The only element, if there is just one and it is known.
    pub fn scalar(&self) -> Option<Scalar> {
        match self.elements()? {
            [only] => *only,
            _ => None,
        }
    }

    /// The bytes of all the elements, if they are known.
    pub fn to_bytes(&self) -> Option<Vec<u8>> {
        let dtype = self.ty.dtype();
        let elements = self.elements()?;
        let mut bytes = vec![0; elements.len() * dtype.size()];
        for (element, bytes) in elements.iter().zip(bytes.chunks_exact_mut(dtype.size())) {
            dtype.write((*element)?, bytes);
        }
        Some(bytes)
    }

    /// Whether two facts are equal bit for bit, so that a NaN equals itself and the two zeros differ.
    pub(crate) fn is_identical(&self, other: &Self) -> bool {
        let is_same = |pair: (&Option<Scalar>, &Option<Scalar>)| match pair {
            (Some(Scalar::Float(ours)), Some(Scalar::Float(theirs))) => ours.to_bits() == theirs.to_bits(),
            (ours, theirs) => ours == theirs,
        };
        self.ty == other.ty
            && match (self.elements(), other.elements()) {
                (Some(ours), Some(theirs)) => ours.iter().zip(theirs).all(is_same),
                (ours, theirs) => ours.is_none() && theirs.is_none(),
            }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.ty.dtype()
    }

    pub(crate) fn dims(&self) -> Option<&[Dim]> {
        self.ty.dims()
    }
}

impl From<Type> for Fact {
    fn from(ty: Type) -> Self {
        Self { ty, elements: None }
    }
}
