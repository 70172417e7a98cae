//! A node as its lowering sees it: inputs as values, and attributes by name and kind.

use std::cell::Cell;
use std::ops::Deref;

use oarlock_ir::{Constant, DType, Op, Source, ValueId};

use super::graph::{Importer, Scope};
use super::proto::{AttributeProto, AttributeType, GraphProto, NodeProto, TypeProto};
use super::tensor;
use super::value::Value;
use crate::emit::Emitter;
use crate::error::{Result, invalid};

pub struct Node<'a> {
    pub importer: &'a Importer<'a>,
    pub scope: &'a Scope<'a>,
    pub proto: &'a NodeProto,
    pub source: &'a Source,
    pub inputs: Vec<Option<Value>>,
    pub attributes: &'a [Given<'a>],
    /// How many leading inputs the lowering has asked for. Any other would be ignored, so it is refused.
    pub inputs_read: &'a Cell<usize>,
}

/// One of a node's attributes.
pub struct Given<'a> {
    pub name: &'a str,
    /// In a function's body, the value that the call gives, if the attribute refers to one.
    pub value: &'a AttributeProto,
    /// Whether the lowering has asked for it.
    pub is_read: Cell<bool>,
}

impl Deref for Node<'_> {
    type Target = Emitter;

    fn deref(&self) -> &Emitter {
        &self.importer.emitter
    }
}

impl<'a> Node<'a> {
    /// This node with other inputs. What a lowering reads of it counts as read of this one.
    pub fn with_inputs(&self, inputs: Vec<Option<Value>>) -> Self {
        Self { inputs, ..*self }
    }

    pub fn optional_value(&self, position: usize) -> Option<&Value> {
        self.inputs_read.update(|count| count.max(position + 1));
        self.inputs.get(position)?.as_ref()
    }

    pub fn value(&self, position: usize) -> Result<&Value> {
        self.optional_value(position).ok_or_else(|| invalid!("its input at position {position} is missing"))
    }

    pub fn values_from(&self, first: usize) -> Result<Vec<Value>> {
        (first..self.inputs.len()).map(|position| self.value(position).cloned()).collect()
    }

    pub fn optional_tensor(&self, position: usize) -> Result<Option<ValueId>> {
        self.optional_value(position).map(Value::tensor).transpose()
    }

    /// For a lowering that is only ever given tensors.
    pub fn optional(&self, position: usize) -> Option<ValueId> {
        self.optional_value(position)?.tensor().ok()
    }

    pub fn input(&self, position: usize) -> Result<ValueId> {
        self.value(position)?.tensor()
    }

    /// The inputs from this position on, none of which may be left out.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<ValueId>> {
        (first..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    /// Applies an operation to the node's first `count` inputs.
    pub fn forward(&self, op: Op, count: usize) -> Result<ValueId> {
        self.apply(op, &(0..count).map(|position| self.input(position)).collect::<Result<Vec<_>>>()?)
    }

    /// Whether the node names its output at this position.
    pub fn wants(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&'a AttributeProto> {
        let given = self.attributes.iter().find(|given| given.name == name)?;
        given.is_read.set(true);
        Some(given.value)
    }

    fn of_kind(&self, name: &str, kind: AttributeType) -> Result<Option<&'a AttributeProto>> {
        match self.attribute(name) {
            Some(value) if value.r#type() != kind => {
                Err(invalid!("the attribute {name:?} is of kind {:?}, not {kind:?}", value.r#type()))
            }
            value => Ok(value),
        }
    }

    /// An attribute that must be there, read by one of the methods below.
    pub fn required<T>(&self, name: &str, read: impl FnOnce(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, name)?.ok_or_else(|| invalid!("the attribute {name:?} is missing"))
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.of_kind(name, AttributeType::Int)?.map(|value| value.i))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// An integer that is not negative.
    pub fn size(&self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|value| to_size(name, value)).transpose()
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'a [i64]>> {
        Ok(self.of_kind(name, AttributeType::Ints)?.map(|value| &value.ints[..]))
    }

    /// Integers that are not negative.
    pub fn sizes(&self, name: &str) -> Result<Option<Vec<usize>>> {
        self.ints(name)?.map(|values| values.iter().map(|&value| to_size(name, value)).collect()).transpose()
    }

    pub fn float(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.of_kind(name, AttributeType::Float)?.map(|value| value.f))
    }

    pub fn float_or(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'a [f32]>> {
        Ok(self.of_kind(name, AttributeType::Floats)?.map(|value| &value.floats[..]))
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>> {
        self.of_kind(name, AttributeType::String)?.map(|value| to_text(name, &value.s)).transpose()
    }

    pub fn texts(&self, name: &str) -> Result<Option<Vec<&'a str>>> {
        let all = |value: &'a AttributeProto| value.strings.iter().map(|text| to_text(name, text)).collect();
        self.of_kind(name, AttributeType::Strings)?.map(all).transpose()
    }

    /// The one of `choices` whose name the attribute holds.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[T], name_of: fn(T) -> &'static str) -> Result<Option<T>> {
        let find = |text| choices.iter().copied().find(|&choice| name_of(choice) == text);
        self.text(name)?.map(|text| find(text).ok_or_else(|| invalid!("{text:?} is no {name}"))).transpose()
    }

    pub fn element_type(&self, name: &str) -> Result<Option<DType>> {
        match self.attribute(name) {
            Some(value) if value.r#type() == AttributeType::String => tensor::named_dtype(&value.s).map(Some),
            _ => self.int(name)?.map(tensor::dtype).transpose(),
        }
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Constant>> {
        let value = self.of_kind(name, AttributeType::Tensor)?.and_then(|value| value.t.as_deref());
        value.map(|value| tensor::dense(value, self.importer.model.storage)).transpose()
    }

    pub fn sparse_tensor(&self, name: &str) -> Result<Option<Constant>> {
        let value = self.of_kind(name, AttributeType::SparseTensor)?.and_then(|value| value.sparse_tensor.as_deref());
        value.map(|value| tensor::sparse(value, self.importer.model.storage)).transpose()
    }

    pub fn declared(&self, name: &str) -> Result<Option<&'a TypeProto>> {
        Ok(self.of_kind(name, AttributeType::TypeProto)?.and_then(|value| value.tp.as_deref()))
    }

    pub fn graph(&self, name: &str) -> Result<Option<&'a GraphProto>> {
        Ok(self.of_kind(name, AttributeType::Graph)?.and_then(|value| value.g.as_deref()))
    }

    /// A list of integers that was the attribute `name` until `opset` made it the input at `position`.
    pub fn moved_list(&self, name: &str, opset: i64, position: usize) -> Result<Option<ValueId>> {
        if self.since(opset) { Ok(self.optional(position)) } else { Ok(self.ints(name)?.map(|list| self.list(list))) }
    }
}

fn to_size(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| invalid!("the attribute {name:?} cannot hold {value}"))
}

fn to_text<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a str> {
    std::str::from_utf8(bytes).map_err(|_| invalid!("the attribute {name:?} is not UTF-8"))
}
