//! ONNX's values, which may be sequences, maps or optional, and the IR's values in which they cross into and out of a
//! region or a program.

use oarlock_ir::{Constant, DType, Op, SequenceOp, Type, ValueId};

use super::proto::TypeProto;
use super::tensor;
use crate::emit::Emitter;
use crate::emit::sequence::{Ranks, Sequence};
use crate::error::{Result, invalid, unsupported};

/// What is added to the name of a sequence for the tensor that holds the shapes of its items.
pub const SHAPES: &str = ".shapes";
/// What is added to the name of an optional value for the `bool` that says whether it is there.
pub const PRESENT: &str = ".present";
/// What is added to the name of a map, or of a sequence of maps, for the tensor that holds the keys.
pub const KEYS: &str = ".keys";

#[derive(Clone)]
pub struct Value {
    /// A placeholder, where the value is absent.
    pub content: Content,
    /// For an optional value, a `bool` with no axes.
    pub present: Option<ValueId>,
}

#[derive(Clone)]
pub enum Content {
    Tensor(ValueId),
    Sequence(Sequence),
    Map(Map),
}

/// A map, or a sequence of maps that have the same keys.
#[derive(Clone, Copy)]
pub struct Map {
    /// A vector of integers or of strings.
    pub keys: ValueId,
    /// A vector with one value for each key. For a sequence, it is a matrix with such a row for each map.
    pub values: ValueId,
    pub is_sequence: bool,
}

impl From<ValueId> for Value {
    fn from(tensor: ValueId) -> Self {
        Self { content: Content::Tensor(tensor), present: None }
    }
}

impl From<Sequence> for Value {
    fn from(sequence: Sequence) -> Self {
        Self { content: Content::Sequence(sequence), present: None }
    }
}

impl Value {
    pub fn tensor(&self) -> Result<ValueId> {
        match (&self.content, self.present) {
            (&Content::Tensor(tensor), None) => Ok(tensor),
            (Content::Map(_), None) => Err(invalid!("it has a map where a tensor is needed")),
            (_, None) => Err(invalid!("it has a sequence where a tensor is needed")),
            _ => Err(invalid!("it has an optional value where a tensor is needed")),
        }
    }

    pub fn sequence(&self) -> Result<&Sequence> {
        match (&self.content, self.present) {
            (Content::Sequence(sequence), None) => Ok(sequence),
            (Content::Map(_), None) => Err(unsupported!("maps in the operators for sequences")),
            (_, None) => Err(invalid!("it has a tensor where a sequence is needed")),
            _ => Err(invalid!("it has an optional value where a sequence is needed")),
        }
    }

    /// The one map that it is.
    pub fn map(&self) -> Result<Map> {
        match (&self.content, self.present) {
            (&Content::Map(map), None) if !map.is_sequence => Ok(map),
            _ => Err(invalid!("its input is not a map")),
        }
    }

    /// Makes it optional, or takes its content, which is an error when it runs if there is none.
    pub fn with_optional(self, emitter: &Emitter, optional: bool) -> Result<Self> {
        match (self.present, optional, &self.content) {
            (_, true, Content::Map(_)) => Err(unsupported!("optional maps")),
            (None, true, _) => Ok(Self { present: Some(emitter.scalar(DType::Bool, 1_i64)?), ..self }),
            (Some(present), false, &Content::Tensor(tensor)) => Ok(emitter.provided(tensor, present)?.into()),
            (Some(present), false, Content::Sequence(sequence)) => {
                Ok(emitter.sequence_provided(sequence, present)?.into())
            }
            _ => Ok(self),
        }
    }

    /// Adds its values to `parts`, and returns how to put them together again.
    pub fn take_apart(&self, emitter: &Emitter, parts: &mut Vec<ValueId>) -> Result<Form> {
        let ranks = match &self.content {
            &Content::Tensor(tensor) => {
                parts.push(emitter.packed(tensor)?);
                None
            }
            Content::Sequence(sequence) => {
                parts.push(sequence.value);
                Some(sequence.ranks)
            }
            Content::Map(_) => return Err(unsupported!("a map that a branch gives or a loop carries")),
        };
        parts.extend(self.present);
        Ok(Form { ranks, optional: self.present.is_some() })
    }

    /// Adds it to the program's outputs. Its strings are put in rows, unless they may be packed.
    pub fn output(&self, emitter: &Emitter, name: &str, may_be_packed: bool) -> Result<()> {
        let given = |x| if may_be_packed { Ok(x) } else { emitter.strings_as(x, DType::Char) };
        let mut parts = match &self.content {
            &Content::Tensor(tensor) => vec![("", given(tensor)?)],
            Content::Map(map) => vec![("", given(map.values)?), (KEYS, given(map.keys)?)],
            Content::Sequence(sequence) => {
                let items =
                    emitter.items_as(sequence.value, if may_be_packed { DType::PackedChar } else { DType::Char })?;
                ["", SHAPES].into_iter().zip(emitter.push(Op::Sequence(SequenceOp::Pack), &[items], &[])?).collect()
            }
        };
        parts.extend(self.present.map(|present| (PRESENT, present)));
        for (suffix, part) in parts {
            emitter.builder.borrow_mut().output(format!("{name}{suffix}"), part);
        }
        Ok(())
    }

    /// Does [`Emitter::note_spans`] for a tensor.
    pub fn note_spans(&self, emitter: &Emitter) -> Result<()> {
        if let Content::Tensor(tensor) = self.content { emitter.note_spans(tensor) } else { Ok(()) }
    }
}

/// What a value is, besides its parts.
#[derive(Clone, Copy)]
pub struct Form {
    /// For a sequence.
    pub ranks: Option<Ranks>,
    pub optional: bool,
}

impl Form {
    /// Takes a value's parts from the front of `parts`, which holds what [`Value::take_apart`] added.
    pub fn put_together(self, parts: &mut &[ValueId]) -> Value {
        let (own, rest) = parts.split_at(1 + usize::from(self.optional));
        *parts = rest;
        let content = match self.ranks {
            Some(ranks) => Content::Sequence(Sequence::new(own[0], ranks)),
            None => Content::Tensor(own[0]),
        };
        Value { content, present: if self.optional { own.last().copied() } else { None } }
    }

    /// The form that both have, given a way to join ranks.
    pub fn join(self, other: Self, join: impl FnOnce(Ranks, Ranks) -> Ranks) -> Result<Self> {
        if self.optional != other.optional || self.ranks.is_some() != other.ranks.is_some() {
            return Err(invalid!("a value is a sequence, or optional, on only some of the ways to it"));
        }
        Ok(Self { ranks: self.ranks.zip(other.ranks).map(|(ours, theirs)| join(ours, theirs)), ..self })
    }
}

/// The declared type of a value.
pub struct Declared {
    /// That of each tensor, for a sequence, and that of the vector of values, for a map.
    pub tensor: Type,
    /// That of the vector of keys, for a map.
    keys: Option<Type>,
    pub sequence: bool,
    pub optional: bool,
}

impl Declared {
    pub fn new(whole: &TypeProto) -> Result<Self> {
        let content = whole.optional_type.as_ref().map_or(whole, |optional| &optional.elem_type);
        let item = content.sequence_type.as_ref().map_or(content, |sequence| &sequence.elem_type);
        if item.sequence_type.is_some() || item.optional_type.is_some() {
            return Err(unsupported!("sequences and optional values inside others, but for an optional sequence"));
        }
        let sequence = content.sequence_type.is_some();
        let optional = whole.optional_type.is_some();
        Ok(Self { tensor: tensor::declared_type(item)?, keys: None, sequence, optional })
    }

    /// The type of one of the model's inputs, which may be a map too.
    pub fn of_input(whole: &TypeProto) -> Result<Self> {
        let Some(map) = &whole.map_type else { return Self::new(whole) };
        let vector = |dtype| Type::new(dtype, vec![None; 1 + usize::from(dtype == DType::Char)]);
        let keys = match tensor::dtype(map.key_type.into())? {
            dtype @ (DType::I64 | DType::Char) => vector(dtype),
            other => return Err(unsupported!("maps whose keys are {other}")),
        };
        let tensor = vector(tensor::declared_type(&map.value_type)?.dtype());
        Ok(Self { tensor, keys: Some(keys), sequence: false, optional: false })
    }

    /// The type with any strings in it packed.
    pub fn with_packed_strings(self) -> Self {
        let packed = |ty: Type| if ty.dtype().is_text() { ty.with_dtype(DType::PackedChar) } else { ty };
        Self { tensor: packed(self.tensor), keys: self.keys.map(packed), ..self }
    }

    /// What stands in for the content of a value that is absent: it has no elements, unless it has no axes.
    pub fn placeholder(&self) -> Result<Constant> {
        let rank = if self.sequence { 1 } else { self.tensor.rank().unwrap_or(1) };
        Ok(Constant::filled_by(self.tensor.dtype(), &vec![0; rank], |_| Ok(()))?)
    }

    pub fn absent(&self, emitter: &Emitter) -> Result<Value> {
        let content = if self.sequence {
            Content::Sequence(emitter.sequence(self.tensor.dtype(), &[])?)
        } else {
            Content::Tensor(emitter.constant(self.placeholder()?))
        };
        Ok(Value { content, present: Some(emitter.scalar(DType::Bool, 0_i64)?) })
    }

    /// Adds the program's inputs for a value of this type.
    pub fn input(&self, emitter: &Emitter, name: &str) -> Result<Value> {
        let input = |suffix, ty| emitter.builder.borrow_mut().input(format!("{name}{suffix}"), ty);
        if let Some(keys) = &self.keys {
            let values = input("", self.tensor.clone());
            let map = Map { keys: input(KEYS, keys.clone()), values, is_sequence: false };
            return Ok(Value { content: Content::Map(map), present: None });
        }
        let dtype = self.tensor.dtype();
        let rank = self.tensor.rank();
        let content = match (self.sequence, rank) {
            (true, _) => {
                let elements = input("", Type::new(dtype, vec![None; 1 + usize::from(dtype == DType::PackedChar)]));
                let shapes = input(SHAPES, Type::new(DType::I64, [None, None]));
                Content::Sequence(emitter.given_sequence(elements, shapes, rank)?)
            }
            (false, Some(rank)) if self.optional => Content::Tensor(input("", Type::new(dtype, vec![None; rank]))),
            (false, _) => Content::Tensor(input("", self.tensor.clone())),
        };
        Ok(Value { content, present: self.optional.then(|| input(PRESENT, Type::fixed(DType::Bool, &[]))) })
    }
}
