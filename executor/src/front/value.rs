//! A model's values, and the way between them and the tensors that its program takes and gives.
//!
//! A sequence `x` is two tensors: `x` has the elements of one item after another, and `x.shapes` has a row for each
//! item, which is its shape filled up with -1. For packed strings, those are a vector of strings and the strings'
//! shapes. An optional value has the `bool` `x.present` as well. If that is false,
//! its other tensors are placeholders.
//!
//! A map `x` is two tensors too: `x` has its values, and `x.keys` its keys. For a sequence of maps, `x` has a row for each.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use oarlock_import::onnx::{KEYS, PRESENT, SHAPES};
use oarlock_ir::DType;
use oarlock_ir::strings::Strings;

use super::interface::declared_dtype;
use crate::{Declaration, Error, Interface, Outputs, Tensor, TensorView, ValueKind};

/// An input or an output of a model.
///
/// `T` is for bindings to other languages, which have their own way to lend a tensor without copying it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value<T = Tensor> {
    /// One tensor.
    Tensor(T),
    /// Tensors of one element type, whose shapes may differ.
    Sequence(Vec<Tensor>),
    /// Keys, each with one value.
    Map {
        /// A vector of `i64` or of strings, in any order. None may be there twice.
        keys: Tensor,
        /// A vector of as many numbers or strings.
        values: Tensor,
    },
    /// A sequence of maps that have the same keys, such as the probabilities of a classifier's labels for each sample.
    Maps {
        /// A vector of `i64` or of strings, in ascending order.
        keys: Tensor,
        /// A matrix with a row for each map, and a column for each key.
        values: Tensor,
    },
    /// An optional value that is not there. As an input, it is the same as leaving that input out.
    Absent,
}

impl<T> Value<T> {
    /// The tensor, if it is one.
    pub fn as_tensor(&self) -> Option<&T> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The items, if it is a sequence.
    pub fn as_sequence(&self) -> Option<&[Tensor]> {
        match self {
            Self::Sequence(items) => Some(items),
            _ => None,
        }
    }

    /// Whether it is an optional value that is not there.
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    /// What a message calls it.
    fn description(&self) -> &'static str {
        match self {
            Self::Tensor(_) => "a tensor",
            Self::Sequence(_) => "a sequence",
            Self::Map { .. } => "a map",
            Self::Maps { .. } => "a sequence of maps",
            Self::Absent => "absent",
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Vec<Tensor>> for Value {
    fn from(items: Vec<Tensor>) -> Self {
        Self::Sequence(items)
    }
}

impl<V: Into<Self>> From<Option<V>> for Value {
    fn from(optional: Option<V>) -> Self {
        optional.map_or(Self::Absent, Into::into)
    }
}

impl Interface {
    /// Takes inputs apart into the named tensors that a run is given. Optional ones that are left out become absent.
    ///
    /// Tensors are passed on as they are, and the run checks their names and types. So is a value that is given as its
    /// [tensors](Declaration::tensor_names) already.
    pub fn split_inputs<T: From<Tensor>>(
        &self,
        values: impl IntoIterator<Item = (impl AsRef<str>, Value<T>)>,
    ) -> Result<Vec<(String, T)>, Error> {
        let mut given = IndexMap::new();
        for (name, value) in values {
            let name = name.as_ref();
            if !value.is_absent() && given.insert(name.to_owned(), value).is_some() {
                return Err(Error::input(format!("input {name:?} is given twice")));
            }
        }
        let mut tensors = Vec::new();
        for input in self.inputs().filter(|input| !input.is_plain()) {
            let is_split_already = input.tensor_names().skip(1).any(|part| given.contains_key(&part));
            if !is_split_already {
                split(input, given.shift_remove(&input.name).unwrap_or(Value::Absent), &mut tensors)?;
            }
        }
        for (name, value) in given {
            match (value, self.input(&name)) {
                (Value::Tensor(tensor), _) => tensors.push((name, tensor)),
                (other, Some(input)) => return Err(wrong_kind(input, other.description())),
                (_, None) => return Err(Error::input(format!("the model has no input named {name:?}"))),
            }
        }
        Ok(tensors)
    }

    /// Calls `run` with the tensors that these inputs are made of, and puts its results together.
    pub(crate) fn run_values(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
        run: impl FnOnce(Vec<(&str, TensorView<'_>)>) -> Result<Outputs, Error>,
    ) -> Result<Outputs<Value>, Error> {
        let tensors = self.split_inputs(inputs.into_iter().map(|(name, value)| (name, value.into())))?;
        self.join_outputs(run(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect())?)
    }

    /// Puts the tensors that a run of this model gave together into its outputs: all of them, or those that were
    /// [asked for](crate::RunOptions::outputs). A tensor that was asked for without the rest of its value is left out.
    pub fn join_outputs(&self, tensors: Outputs) -> Result<Outputs<Value>, Error> {
        if tensors.names.len() == self.output_ports().len() {
            return Self::join(self.outputs.iter(), tensors.tensors, self.output_names.clone());
        }
        let mut given = Vec::new();
        let mut parts = Vec::new();
        for (name, tensor) in tensors.names.iter().zip(tensors.tensors) {
            if let Some(output) = self.output(name) {
                given.push(output);
                parts.push(tensor);
            } else if given.last().is_some_and(|output| output.tensor_names().any(|part| part == *name)) {
                parts.push(tensor);
            } else if self.output_ports().iter().all(|port| port.name != *name) {
                return Err(foreign_outputs());
            }
        }
        let mut names = tensors.names;
        if names.len() != given.len() {
            names = Arc::new(given.iter().map(|output| output.name.clone()).collect());
        }
        Self::join(given.into_iter(), parts, names)
    }

    /// Makes each of these outputs, which have these names, of as many of the tensors as it takes.
    fn join<'a>(
        outputs: impl Iterator<Item = &'a Declaration>,
        tensors: Vec<Tensor>,
        names: Arc<IndexSet<String>>,
    ) -> Result<Outputs<Value>, Error> {
        let mut tensors = tensors.into_iter();
        let mut next = || tensors.next().ok_or_else(foreign_outputs);
        let mut values = Vec::with_capacity(names.len());
        for output in outputs {
            let first = next()?;
            let second = if output.kind == ValueKind::Tensor { None } else { Some(next()?) };
            let is_present = !output.is_optional || next()?.as_slice::<bool>()? == [true];
            values.push(match (output.kind, second) {
                _ if !is_present => Value::Absent,
                (ValueKind::Map, Some(keys)) => Value::Map { keys, values: first },
                (ValueKind::Maps, Some(keys)) => Value::Maps { keys, values: first },
                (_, Some(shapes)) => Value::Sequence(unpack(&first, &shapes)?),
                (_, None) => Value::Tensor(first),
            });
        }
        Ok(Outputs { names, tensors: values })
    }
}

fn wrong_kind(input: &Declaration, given: &str) -> Error {
    Error::input(format!("input {:?} is {given}, but must be {input}", input.name))
}

fn foreign_outputs() -> Error {
    Error::input("the tensors are not the outputs of this model")
}

/// Adds the tensors of one input that is more than a tensor.
fn split<T: From<Tensor>>(input: &Declaration, value: Value<T>, tensors: &mut Vec<(String, T)>) -> Result<(), Error> {
    let name = &input.name;
    if input.is_optional {
        tensors.push((format!("{name}{PRESENT}"), Tensor::new(&[], &[!value.is_absent()])?.into()));
    }
    let mut items = match (input.kind, value) {
        (_, Value::Absent) if !input.is_optional => {
            return Err(Error::input(format!("input {name:?} is missing, and must be {input}")));
        }
        (ValueKind::Map, Value::Map { keys, values }) => {
            check_entries(input, &keys, &values)?;
            tensors.extend([(name.clone(), values.into()), (format!("{name}{KEYS}"), keys.into())]);
            return Ok(());
        }
        (ValueKind::Tensor, Value::Tensor(tensor)) => {
            tensors.push((name.clone(), tensor));
            return Ok(());
        }
        (ValueKind::Tensor, Value::Absent) => {
            let rank = input.tensor_rank().unwrap_or(1);
            let placeholder = Tensor::filled(input.dtype, &vec![0; rank], |bytes| bytes.fill(0))?;
            tensors.push((name.clone(), placeholder.into()));
            return Ok(());
        }
        (ValueKind::Sequence, Value::Sequence(items)) => items,
        (ValueKind::Sequence, Value::Absent) => Vec::new(),
        (_, other) => return Err(wrong_kind(input, other.description())),
    };
    check_items(input, &items)?;
    if input.dtype == DType::Char && !input.is_packed {
        for item in &mut items {
            if let Some(rows) = item.view().in_other_layout(DType::Char)? {
                *item = rows;
            }
        }
    }
    tensors.push((name.clone(), pack_elements(input, &items)?.into()));
    tensors.push((format!("{name}{SHAPES}"), pack_shapes(input, &items)?.into()));
    Ok(())
}

/// A map must have the declared types, as many values as keys, and no key twice.
fn check_entries(input: &Declaration, keys: &Tensor, values: &Tensor) -> Result<(), Error> {
    let name = &input.name;
    let length = |tensor: &Tensor| match (tensor.dtype(), tensor.shape()) {
        (dtype, &[length, _]) if dtype.is_text() => Some(length),
        (dtype, &[length]) if !dtype.is_text() => Some(length),
        _ => None,
    };
    let has_types =
        Some(declared_dtype(keys.dtype())) == input.key_dtype && declared_dtype(values.dtype()) == input.dtype;
    let Some(count) = length(keys).filter(|&count| has_types && length(values) == Some(count)) else {
        let [keys, values] = [keys, values].map(|tensor| oarlock_ir::Type::fixed(tensor.dtype(), tensor.shape()));
        return Err(Error::input(format!(
            "input {name:?} has the keys {keys} and the values {values}, but must be a {input}, as two vectors of one length"
        )));
    };
    let size = keys.dtype().size();
    let key = |position: usize| match keys.dtype() {
        dtype if dtype.is_text() => Strings::new(dtype, keys.shape(), keys.bytes()).get(position),
        _ => &keys.bytes()[position * size..][..size],
    };
    let mut seen = HashSet::with_capacity(count);
    match (0..count).find(|&position| !seen.insert(key(position))) {
        Some(position) => Err(Error::input(format!("key {position} of input {name:?} repeats an earlier one"))),
        None => Ok(()),
    }
}

/// Items must have the declared element type and rank. As in ONNX Runtime, their sizes may be any.
fn check_items(input: &Declaration, items: &[Tensor]) -> Result<(), Error> {
    let rank = input.tensor_rank();
    for (position, item) in items.iter().enumerate() {
        if declared_dtype(item.dtype()) != input.dtype || rank.is_some_and(|rank| rank != item.shape().len()) {
            let ty = oarlock_ir::Type::fixed(item.dtype(), item.shape());
            return Err(Error::input(format!(
                "item {position} of input {:?} is {ty}, but the input must be {input}",
                input.name
            )));
        }
    }
    Ok(())
}

fn pack_elements(input: &Declaration, items: &[Tensor]) -> Result<Tensor, Error> {
    if input.is_packed {
        let mut strings = Vec::new();
        for item in items {
            strings.extend(item.strings()?);
        }
        return Tensor::from_strings_as(DType::PackedChar, &[strings.len()], &strings);
    }
    let dtype = input.dtype;
    let bytes: usize = items.iter().map(|item| item.bytes().len()).sum();
    Tensor::filled(dtype, &[bytes / dtype.size()], |target| {
        let mut start = 0;
        for bytes in items.iter().map(Tensor::bytes) {
            target[start..][..bytes.len()].copy_from_slice(bytes);
            start += bytes.len();
        }
    })
}

fn pack_shapes(input: &Declaration, items: &[Tensor]) -> Result<Tensor, Error> {
    let rank = |item: &Tensor| item.shape().len().saturating_sub(usize::from(input.is_packed));
    let highest_rank = items.iter().map(rank).max().unwrap_or(0);
    let mut rows = Vec::with_capacity(items.len() * highest_rank);
    for item in items {
        let sizes = item.shape()[..rank(item)].iter().map(|&size| size as i64);
        rows.extend(sizes.chain(std::iter::repeat(-1)).take(highest_rank));
    }
    Tensor::new(&[items.len(), highest_rank], &rows)
}

fn unpack(elements: &Tensor, shapes: &Tensor) -> Result<Vec<Tensor>, Error> {
    let &[count, highest_rank] = shapes.shape() else { return Err(foreign_outputs()) };
    let rows = shapes.as_slice::<i64>()?;
    let mut rest = elements.bytes();
    let mut strings = if elements.dtype() == DType::PackedChar { Some(elements.strings()?) } else { None };
    let mut items = Vec::new();
    for item in 0..count {
        let row = &rows[item * highest_rank..][..highest_rank];
        let shape: Vec<usize> = row.iter().filter_map(|&size| size.try_into().ok()).collect();
        let length = shape.iter().fold(elements.dtype().size(), |length, &size| length.saturating_mul(size));
        if let Some(strings) = &mut strings {
            items.push(Tensor::from_strings_as(DType::PackedChar, &shape, &Vec::from_iter(strings.take(length)))?);
            continue;
        }
        let bytes = rest.split_off(..length).ok_or_else(foreign_outputs)?;
        items.push(Tensor::from_bytes(elements.dtype(), &shape, bytes)?);
    }
    Ok(items)
}
