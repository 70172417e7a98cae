//! The types of tensors and of sequences of them, whose shapes may be partly unknown.

use std::fmt;

use smallvec::SmallVec;

use crate::DType;

/// The length of an axis, if it is known.
pub type Dim = Option<usize>;

pub(crate) type Dims = SmallVec<[Dim; 4]>;

/// An element type, and as much of a shape as is known. It prints as `f32[?, 3]`, or `f32[*]` with no rank.
///
/// A value may also be a [sequence](crate::SequenceOp) of tensors. That prints as `sequence<f32[?, 3]>`, or as
/// `sequence<f32>` if it is sure to be empty. A sequence has no axes of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    dtype: DType,
    kind: Kind,
    /// For a sequence, those of each item.
    dims: Option<Dims>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Tensor,
    Sequence,
    EmptySequence,
}

impl Type {
    /// The most axes that a tensor may have.
    pub const MAX_RANK: usize = 32;

    /// A type of known rank.
    pub fn new(dtype: DType, dims: impl IntoIterator<Item = Dim>) -> Self {
        Self { dtype, kind: Kind::Tensor, dims: Some(dims.into_iter().collect()) }
    }

    /// A type whose whole shape is known.
    pub fn fixed(dtype: DType, shape: &[usize]) -> Self {
        Self::new(dtype, shape.iter().copied().map(Some))
    }

    /// A type of unknown rank.
    pub fn unranked(dtype: DType) -> Self {
        Self { dtype, kind: Kind::Tensor, dims: None }
    }

    /// A sequence of any length, whose items all have this type of tensor.
    pub fn sequence_of(item: Self) -> Self {
        Self { kind: Kind::Sequence, ..item }
    }

    /// A sequence that has no items.
    pub fn empty_sequence(dtype: DType) -> Self {
        Self { dtype, kind: Kind::EmptySequence, dims: None }
    }

    /// Whether it is a sequence, and not a tensor.
    pub fn is_sequence(&self) -> bool {
        self.kind != Kind::Tensor
    }

    /// The type of a sequence's items. For a tensor, it is the type itself.
    pub fn item(&self) -> Self {
        Self { kind: Kind::Tensor, ..self.clone() }
    }

    /// The type of any tensor of this element type or, for a sequence, of any sequence of such tensors.
    pub fn without_shape(&self) -> Self {
        let tensor = Self::unranked(self.dtype);
        if self.is_sequence() { Self::sequence_of(tensor) } else { tensor }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The axes, if the rank is known.
    pub fn dims(&self) -> Option<&[Dim]> {
        if self.is_sequence() { None } else { self.dims.as_deref() }
    }

    /// The number of axes, if it is known.
    pub fn rank(&self) -> Option<usize> {
        self.dims().map(<[Dim]>::len)
    }

    /// The shape, if all of it is known.
    pub fn shape(&self) -> Option<Vec<usize>> {
        self.dims()?.iter().copied().collect()
    }

    /// The number of elements, if it is known and can be counted.
    pub fn element_count(&self) -> Option<usize> {
        self.dims()?.iter().try_fold(1_usize, |count, dim| count.checked_mul((*dim)?))
    }

    /// A type of this shape with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// Whether every value of type `other` has this type too.
    pub fn covers(&self, other: &Self) -> bool {
        self.differs_only_in_shape(other) && self.join(other) == *self
    }

    /// Whether both have one element type, and are both tensors or both sequences.
    pub(crate) fn differs_only_in_shape(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.is_sequence() == other.is_sequence()
    }

    /// Whether a tensor of this type may have this shape.
    pub fn admits(&self, shape: &[usize]) -> bool {
        let fits = |(dim, size): (&Dim, &usize)| dim.is_none_or(|dim| dim == *size);
        self.dims().is_none_or(|dims| dims.len() == shape.len() && dims.iter().zip(shape).all(fits))
    }

    /// The narrowest type that covers both shapes.
    pub(crate) fn join(&self, other: &Self) -> Self {
        match (self.kind, other.kind) {
            (Kind::Tensor, _) => {}
            (_, Kind::EmptySequence) => return self.clone(),
            (Kind::EmptySequence, _) => return other.clone(),
            (Kind::Sequence, _) => return Self::sequence_of(self.item().join(&other.item())),
        }
        match (self.dims(), other.dims()) {
            (Some(ours), Some(theirs)) if ours.len() == theirs.len() => {
                Self::new(self.dtype, ours.iter().zip(theirs).map(|(a, b)| if a == b { *a } else { None }))
            }
            _ => Self::unranked(self.dtype),
        }
    }

    /// The type of the values that have both types, if any do.
    pub(crate) fn meet(&self, other: &Self) -> Option<Self> {
        match (self.dims(), other.dims()) {
            _ if !self.differs_only_in_shape(other) => None,
            _ if [self.kind, other.kind].contains(&Kind::EmptySequence) => Some(Self::empty_sequence(self.dtype)),
            _ if self.is_sequence() => self.item().meet(&other.item()).map(Self::sequence_of),
            (None, _) => Some(other.clone()),
            (_, None) => Some(self.clone()),
            (Some(ours), Some(theirs)) if ours.len() == theirs.len() => {
                let dims: Option<Dims> = ours.iter().zip(theirs).map(|(&a, &b)| unify(a, b)).collect();
                Some(Self::new(self.dtype, dims?))
            }
            _ => None,
        }
    }

    /// The shape alone, as messages print it.
    pub(crate) fn shape_text(&self) -> String {
        self.dims().map_or_else(|| "[*]".into(), dims_text)
    }
}

/// The length of two axes that must be the same. `None` if they differ.
pub(crate) fn unify(a: Dim, b: Dim) -> Option<Dim> {
    (a.is_none() || b.is_none() || a == b).then_some(a.or(b))
}

pub(crate) fn dims_text(dims: &[Dim]) -> String {
    let words: Vec<_> = dims.iter().map(|dim| dim.map_or_else(|| "?".into(), |size| size.to_string())).collect();
    format!("[{}]", words.join(", "))
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Tensor => write!(f, "{}{}", self.dtype, self.shape_text()),
            Kind::Sequence => write!(f, "sequence<{}>", self.item()),
            Kind::EmptySequence => write!(f, "sequence<{}>", self.dtype),
        }
    }
}
