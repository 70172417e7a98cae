//! An operation as its lowering sees it: operands as values, and attributes by name and kind.

use std::cell::Cell;
use std::ops::Deref;

use oarlock_ir::{DType, Op, Scalar, Source, Type, ValueId};

use super::graph::{Binding, Importer, Item};
use super::schema::{Attribute, Declared, Operation};
use crate::emit::Emitter;
use crate::error::{Result, invalid, unsupported};

pub struct Node<'a> {
    pub importer: &'a Importer<'a>,
    pub operation: &'a Operation,
    pub source: &'a Source,
    /// Whether the lowering has asked for each operand. Any other would be ignored, so it is refused.
    pub is_read: Vec<Cell<bool>>,
    /// Whether it has asked for each attribute.
    pub attributes_read: Vec<Cell<bool>>,
}

impl Deref for Node<'_> {
    type Target = Emitter;

    fn deref(&self) -> &Emitter {
        &self.importer.emitter
    }
}

impl<'a> Node<'a> {
    /// An operand as it stands, unless it is left out.
    pub fn operand(&self, position: usize) -> Result<Option<Binding>> {
        let Some(&Some(id)) = self.operation.operands.get(position) else { return Ok(None) };
        self.is_read[position].set(true);
        self.importer.binding(id).map(Some)
    }

    /// Says that an operand does not matter to the results.
    pub fn ignore(&self, position: usize) {
        self.is_read.get(position).inspect(|is_read| is_read.set(true));
    }

    /// A tensor. Where its rank is not known the declared one serves, and any other is refused when the model runs.
    pub fn optional(&self, position: usize) -> Result<Option<ValueId>> {
        match self.operand(position)? {
            None => Ok(None),
            Some(Binding { item: Item::Tensor(x), rank: Some(rank), .. }) if self.ty(x).rank().is_none() => {
                self.with_rank(x, rank).map(Some)
            }
            Some(Binding { item: Item::Tensor(x), .. }) => Ok(Some(x)),
            Some(_) => Err(invalid!("its operand at position {position} is not a tensor")),
        }
    }

    pub fn input(&self, position: usize) -> Result<ValueId> {
        self.optional(position)?.ok_or_else(|| invalid!("its operand at position {position} is missing"))
    }

    /// Applies an operation to the first `count` operands.
    pub fn forward(&self, op: Op, count: usize) -> Result<ValueId> {
        self.apply(op, &(0..count).map(|position| self.input(position)).collect::<Result<Vec<_>>>()?)
    }

    /// A list of one or more tensors.
    pub fn inputs(&self, position: usize) -> Result<Vec<ValueId>> {
        match self.operand(position)? {
            Some(Binding { item: Item::List(values), .. }) if !values.is_empty() => Ok(values),
            _ => Err(invalid!("its operand at position {position} is not a list of tensors")),
        }
    }

    /// A tensor of one element, in this type and with no axes. What is known of its value stays known.
    pub fn single_input(&self, position: usize, dtype: DType) -> Result<ValueId> {
        let x = self.input(position)?;
        match self.fact(x).scalar() {
            Some(number) => self.scalar(dtype, number),
            None => self.single(self.cast(x, dtype)?),
        }
    }

    /// Sizes, axes or positions, given as one tensor or as a list of them: a vector of `i64`.
    pub fn vector_input(&self, position: usize) -> Result<ValueId> {
        let vector = |x| {
            let x = self.cast(x, DType::I64)?;
            if self.ty(x).rank() == Some(1) { Ok(x) } else { self.flat(x) }
        };
        match self.operand(position)? {
            Some(Binding { item: Item::List(parts), .. }) if parts.is_empty() => Ok(self.list(&[])),
            Some(Binding { item: Item::List(parts), .. }) => {
                self.concat(&parts.into_iter().map(vector).collect::<Result<Vec<_>>>()?, 0)
            }
            _ => vector(self.input(position)?),
        }
    }

    /// The numbers of a [vector input](Self::vector_input), for a lowering that needs them at load.
    pub fn known_ints(&self, position: usize) -> Result<Vec<i64>> {
        let vector = self.vector_input(position)?;
        let empty = (self.ty(vector).element_count() == Some(0)).then(Vec::new);
        empty.or_else(|| self.fact(vector).ints()).ok_or_else(|| unknown(position))
    }

    pub fn known_number(&self, position: usize) -> Result<Scalar> {
        self.fact(self.input(position)?).scalar().ok_or_else(|| unknown(position))
    }

    /// The length of a vector, which is at most a rank.
    pub fn known_length(&self, vector: ValueId) -> Result<usize> {
        let length = self.ty(vector).element_count().filter(|&length| length <= Type::MAX_RANK);
        length.ok_or_else(|| unsupported!("a shape whose length is not known until the model runs"))
    }

    /// Whether anything reads the result at this position.
    pub fn wants(&self, position: usize) -> bool {
        self.operation.results.get(position).is_some_and(|result| result.is_read)
    }

    pub fn declared(&self) -> Result<&'a Declared> {
        self.operation.results.first().map(|result| &result.declared).ok_or_else(|| invalid!("it has no result"))
    }

    /// The rank that the graph declares for the first result.
    pub fn declared_rank(&self) -> Result<usize> {
        let rank = if let Declared::Tensor(ty) = self.declared()? { ty.rank() } else { None };
        rank.ok_or_else(|| invalid!("its result is not a tensor"))
    }

    /// The element type of the first result. It stands for every `dtype` attribute, and for Paddle's promotions.
    pub fn result_dtype(&self) -> Result<DType> {
        self.given("dtype");
        self.given("out_dtype");
        match self.declared()? {
            Declared::Tensor(ty) => Ok(ty.dtype()),
            Declared::Array(dtype) => Ok(*dtype),
            _ => Err(invalid!("its result is not a tensor")),
        }
    }

    /// An operand in the element type of the first result.
    pub fn promoted(&self, position: usize) -> Result<ValueId> {
        self.cast(self.input(position)?, self.result_dtype()?)
    }

    /// An attribute as it stands, which from now on counts as read.
    pub fn given(&self, name: &str) -> Option<&'a Attribute> {
        let position = self.operation.attributes.iter().position(|(given, _)| given == name)?;
        self.attributes_read[position].set(true);
        Some(&self.operation.attributes[position].1)
    }

    fn attribute<T>(&self, name: &str, read: impl FnOnce(&'a Attribute) -> Option<T>) -> Result<Option<T>> {
        let read = |value| read(value).ok_or_else(|| invalid!("the attribute {name:?} is of the wrong kind"));
        self.given(name).map(read).transpose()
    }

    fn required<T>(&self, name: &str, read: impl FnOnce(&'a Attribute) -> Option<T>) -> Result<T> {
        self.attribute(name, read)?.ok_or_else(|| invalid!("the attribute {name:?} is missing"))
    }

    pub fn number(&self, name: &str) -> Result<Scalar> {
        self.required(name, as_number)
    }

    pub fn int(&self, name: &str) -> Result<i64> {
        self.number(name).map(Scalar::to_i64)
    }

    pub fn float(&self, name: &str) -> Result<f64> {
        self.number(name).map(Scalar::to_f64)
    }

    /// For an attribute that older versions do not have.
    pub fn float_or(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.attribute(name, as_number)?.map_or(default, Scalar::to_f64))
    }

    /// A flag that is left out is not set.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.float_or(name, 0.0)? != 0.0)
    }

    /// A list that is left out is empty.
    pub fn numbers(&self, name: &str) -> Result<Vec<Scalar>> {
        let all = |value: &Attribute| match value {
            Attribute::List(members) => members.iter().map(as_number).collect(),
            _ => None,
        };
        Ok(self.attribute(name, all)?.unwrap_or_default())
    }

    pub fn ints(&self, name: &str) -> Result<Vec<i64>> {
        Ok(self.numbers(name)?.into_iter().map(Scalar::to_i64).collect())
    }

    pub fn sizes(&self, name: &str) -> Result<Vec<usize>> {
        sizes(&self.ints(name)?)
    }

    pub fn text(&self, name: &str) -> Result<&'a str> {
        self.required(name, |_| self.operation.text(name))
    }

    pub fn optional_text(&self, name: &str) -> Option<&'a str> {
        self.given(name).and(self.operation.text(name))
    }

    /// Whether the `data_format` puts channels last.
    pub fn channels_last(&self) -> bool {
        self.optional_text("data_format").is_some_and(|format| format.ends_with("WC") || format == "NLC")
    }

    /// Applies a function that takes and gives channels first to the first operand, whichever its `data_format`.
    pub fn with_channels_first(&self, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let x = self.input(0)?;
        if self.channels_last() { self.via_channels_first(x, function) } else { function(x) }
    }
}

/// Numbers that are sizes, and small enough that sums and products of a few do not overflow.
pub fn sizes(numbers: &[i64]) -> Result<Vec<usize>> {
    let size = |&number: &i64| (0..1 << 31).contains(&number).then_some(number as usize);
    numbers.iter().map(|number| size(number).ok_or_else(|| invalid!("{number} is not a valid size"))).collect()
}

fn as_number(attribute: &Attribute) -> Option<Scalar> {
    if let Attribute::Number(number) = attribute { Some(*number) } else { None }
}

fn unknown(position: usize) -> crate::ErrorKind {
    unsupported!("an operand at position {position} whose value is not known until the model runs")
}
