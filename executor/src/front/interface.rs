//! What a model takes and gives in its own terms, and what it says about itself.
//!
//! A program takes and gives only tensors, so the importer takes each sequence, map and optional value apart into several. An
//! [`Interface`] has both views: the model's values as [`Declaration`]s, and the program's tensors as [`Port`]s.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use oarlock_import::onnx::{self, Description, KEYS, PRESENT, SHAPES};
use oarlock_ir::{DType, Program, Type};

use super::signature::{input_ports, output_ports};
use crate::{Error, Port};

/// What is known of the length of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// It is always this.
    Fixed(usize),
    /// It may vary, and the model calls it this, such as `batch_size`.
    Named(String),
    /// It may vary, and has no name.
    Unknown,
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => write!(f, "{}", name.escape_debug()),
            Self::Unknown => f.write_str("?"),
        }
    }
}

/// Which variant of [`Value`](crate::Value) an input or an output is, when it is not absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueKind {
    /// One tensor.
    Tensor,
    /// Any number of tensors of one element type.
    Sequence,
    /// Keys, each with one number or string.
    Map,
    /// Any number of maps that have the same keys.
    Maps,
}

/// An input or an output as the model declares it. It is displayed as its type, such as `f32[batch_size, 3]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Declaration {
    /// Its name.
    pub name: String,
    /// Whether it is a tensor, a map, or a sequence of either.
    pub kind: ValueKind,
    /// The element type, which is [`Char`](DType::Char) for strings in either layout. For maps, it is that of their values.
    pub dtype: DType,
    /// For maps, the type of their keys: `i64`, or [`Char`](DType::Char) for strings.
    pub key_dtype: Option<DType>,
    /// The axes of the tensor, or of each tensor in the sequence, unless even their number may vary. For strings, the
    /// last axis of a [`Char`](DType::Char) tensor, which runs along their bytes, is left out. Maps have none.
    pub shape: Option<Vec<Dimension>>,
    /// Whether it may be [absent](crate::Value::Absent).
    pub is_optional: bool,
    /// Whether it is an input that has a default.
    pub has_default: bool,
    /// Whether the tensor that has its name is [`PackedChar`](DType::PackedChar).
    pub(super) is_packed: bool,
}

/// What a declaration says of a tensor's element type.
pub(super) fn declared_dtype(dtype: DType) -> DType {
    if dtype.is_text() { DType::Char } else { dtype }
}

impl Declaration {
    /// The names of the tensors that it is made of, in their order.
    pub fn tensor_names(&self) -> impl Iterator<Item = String> {
        let shapes = (self.kind == ValueKind::Sequence).then_some(SHAPES);
        let present = self.is_optional.then_some(PRESENT);
        let keys = self.key_dtype.map(|_| KEYS);
        [Some(""), shapes, keys, present].into_iter().flatten().map(|suffix| format!("{}{suffix}", self.name))
    }

    /// Whether it is always one tensor.
    pub fn is_plain(&self) -> bool {
        self.kind == ValueKind::Tensor && !self.is_optional
    }

    /// The number of axes that each of its tensors has, if that is fixed. For strings, that is one more than `shape` has.
    pub(super) fn tensor_rank(&self) -> Option<usize> {
        Some(self.shape.as_ref()?.len() + usize::from(self.dtype == DType::Char))
    }

    /// Takes over the rank and the sizes that the type of its tensor fixes, which count for more than what is written.
    fn narrow_to(&mut self, ty: &Type) {
        if self.kind != ValueKind::Tensor {
            return;
        }
        let Some(sizes) = ty.dims() else { return };
        let rank = sizes.len().saturating_sub(usize::from(self.dtype == DType::Char));
        let mut shape = match self.shape.take() {
            Some(written) if written.len() == rank => written,
            _ => vec![Dimension::Unknown; rank],
        };
        for (dimension, size) in shape.iter_mut().zip(sizes) {
            if let Some(size) = size {
                *dimension = Dimension::Fixed(*size);
            }
        }
        self.shape = Some(shape);
    }

    /// The names of the axes of the tensor that has its own name.
    fn axis_names(&self) -> Vec<Option<String>> {
        if self.kind != ValueKind::Tensor {
            return Vec::new();
        }
        let name = |dimension: &Dimension| match dimension {
            Dimension::Named(name) => Some(name.clone()),
            Dimension::Fixed(_) | Dimension::Unknown => None,
        };
        self.shape.iter().flatten().map(name).collect()
    }
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_optional {
            f.write_str("optional ")?;
        }
        if let Some(keys) = self.key_dtype {
            let name = |dtype: DType| if dtype == DType::Char { "string" } else { dtype.name() };
            let what = if self.kind == ValueKind::Maps { "sequence of maps" } else { "map" };
            return write!(f, "{what} from {} to {}", name(keys), name(self.dtype));
        }
        if self.kind == ValueKind::Sequence {
            f.write_str("sequence of ")?;
        }
        let Some(shape) = &self.shape else { return write!(f, "{}[*]", self.dtype) };
        let mut axes: Vec<String> = shape.iter().map(Dimension::to_string).collect();
        if self.dtype == DType::Char {
            axes.push(Dimension::Unknown.to_string());
        }
        write!(f, "{}[{}]", self.dtype, axes.join(", "))
    }
}

/// What an ONNX file says about itself. Other formats leave it empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The program that wrote the file.
    pub producer: String,
    /// The model's namespace, such as `org.example`.
    pub domain: String,
    /// The version that its authors gave it.
    pub version: Option<i64>,
    /// Their documentation of the model.
    pub documentation: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// Their documentation of that graph.
    pub graph_documentation: String,
    /// Keys and values, which often hold labels or a vocabulary.
    pub properties: Vec<(String, String)>,
}

impl Metadata {
    /// The value of the property with this key.
    pub fn property(&self, key: &str) -> Option<&str> {
        self.properties.iter().rfind(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }
}

/// For each tensor that a program gives, whether it is in the set. Those of most models need no allocation.
pub(crate) type OutputSet = smallvec::SmallVec<[bool; 256]>;

/// A model's inputs, outputs and metadata.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub(super) inputs: IndexMap<String, Declaration>,
    pub(super) outputs: Vec<Declaration>,
    pub(super) output_names: Arc<IndexSet<String>>,
    output_order: Vec<usize>,
    is_plain: bool,
    input_ports: Vec<Port>,
    output_ports: Vec<Port>,
    metadata: Metadata,
}

impl Interface {
    pub(crate) fn new(program: &Program, description: Description) -> Self {
        let mut input_ports = input_ports(program);
        let mut output_ports = output_ports(program, 0);
        let inputs = declare(&mut input_ports, &description.inputs);
        let outputs = declare(&mut output_ports, &description.outputs);
        let output_names: IndexSet<String> = outputs.iter().map(|output| output.name.clone()).collect();
        let output_order = if description.outputs.is_empty() {
            (0..outputs.len()).collect()
        } else {
            description.outputs.iter().filter_map(|output| output_names.get_index_of(&output.name)).collect()
        };
        Self {
            is_plain: inputs.iter().chain(&outputs).all(Declaration::is_plain),
            output_order,
            inputs: inputs.into_iter().map(|input| (input.name.clone(), input)).collect(),
            output_names: Arc::new(output_names),
            outputs,
            input_ports,
            output_ports,
            metadata: Metadata {
                producer: description.producer,
                domain: description.domain,
                version: description.version,
                documentation: description.documentation,
                graph_name: description.graph_name,
                graph_documentation: description.graph_documentation,
                properties: description.metadata,
            },
        }
    }

    /// Learns the sizes that compiling has fixed for the outputs, and gives the compiled tensors their axes' names.
    pub(crate) fn with_outputs(mut self, compiled: &mut [Port]) -> Self {
        for port in compiled.iter_mut() {
            if let Some(position) = self.output_names.get_index_of(&port.name) {
                self.outputs[position].narrow_to(&port.ty);
                port.axis_names = self.outputs[position].axis_names();
            }
        }
        self.output_ports = compiled.to_vec();
        self
    }

    /// Gives the tensors that a compiled model takes their axes' names.
    pub(crate) fn name_axes(&self, compiled: &mut [Port]) {
        for port in compiled {
            port.axis_names = self.input(&port.name).map(Declaration::axis_names).unwrap_or_default();
        }
    }

    /// The inputs, in the model's order. One that has a default can be given only if it is
    /// [overridable](crate::Options::overridable).
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &Declaration> + Clone {
        self.inputs.values()
    }

    /// The input of this name.
    pub fn input(&self, name: &str) -> Option<&Declaration> {
        self.inputs.get(name)
    }

    /// The outputs, in the model's order. One that the file lists twice is here once.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &Declaration> + Clone {
        self.outputs.iter()
    }

    /// The output of this name.
    pub fn output(&self, name: &str) -> Option<&Declaration> {
        self.output_names.get_index_of(name).map(|position| &self.outputs[position])
    }

    /// Where the output of this name stands among the [outputs](Self::outputs). The error lists those that there are.
    pub fn output_position(&self, name: &str) -> Result<usize, Error> {
        self.output_names.get_index_of(name).ok_or_else(|| self.unknown_output(name))
    }

    /// Which of the [output ports](Self::output_ports) these names stand for. `ports` has the names of them all. The name of
    /// a value stands for each of its tensors.
    pub(crate) fn select(&self, ports: &IndexSet<String>, names: &[&str]) -> Result<OutputSet, Error> {
        let mut selected = OutputSet::from_elem(false, ports.len());
        for name in names {
            let first = self.port_position(ports, name)?;
            let whole = self.output(name).filter(|output| !output.is_plain());
            selected[first..][..whole.map_or(1, |output| output.tensor_names().count())].fill(true);
        }
        Ok(selected)
    }

    /// Where a name stands among `ports`, which are the names of the [output ports](Self::output_ports).
    pub(crate) fn port_position(&self, ports: &IndexSet<String>, name: &str) -> Result<usize, Error> {
        ports.get_index_of(name).ok_or_else(|| self.unknown_output(name))
    }

    fn unknown_output(&self, name: &str) -> Error {
        let names: Vec<String> = self.output_names.iter().map(|name| name.escape_debug().to_string()).collect();
        let error = Error::input(format!("the model has no output named {name:?}"));
        error.with_line(format!("the model gives: {}", names.join(", ")))
    }

    /// The position of each output as the file lists them, repeats included. ONNX Runtime gives its results so.
    pub fn output_order(&self) -> &[usize] {
        &self.output_order
    }

    /// Whether every input and output is one tensor, so that values and tensors are the same.
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// The tensors that the inputs are made of.
    pub fn input_ports(&self) -> &[Port] {
        &self.input_ports
    }

    /// The tensors that the outputs are made of.
    pub fn output_ports(&self) -> &[Port] {
        &self.output_ports
    }

    /// What the model's file says about itself.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }
}

/// The values that these tensors make up, and the names of the tensors' axes.
///
/// The other parts of a value come right after the tensor that has its name. A tensor is such a part if the file
/// declares the value, and does not declare the tensor. That holds even for an output whose type is not written.
fn declare(ports: &mut [Port], written: &[onnx::Declaration]) -> Vec<Declaration> {
    let written: HashMap<&str, &onnx::Declaration> = written.iter().map(|value| (value.name.as_str(), value)).collect();
    let mut declarations = Vec::new();
    let mut ports = ports.iter_mut().peekable();
    while let Some(port) = ports.next() {
        let own = written.get(port.name.as_str());
        let mut take_part = |suffix: &str| {
            let is_part = |next: &&mut Port| {
                next.name.strip_suffix(suffix) == Some(&port.name) && !written.contains_key(next.name.as_str())
            };
            own.and_then(|_| ports.next_if(is_part)).map(|part| declared_dtype(part.ty.dtype()))
        };
        let is_sequence = take_part(SHAPES).is_some();
        let key_dtype = take_part(KEYS);
        let is_optional = take_part(PRESENT).is_some();
        let vector_rank = 1 + usize::from(port.ty.dtype().is_text());
        let kind = match key_dtype {
            Some(_) if port.ty.rank() == Some(vector_rank) => ValueKind::Map,
            Some(_) => ValueKind::Maps,
            None if is_sequence => ValueKind::Sequence,
            None => ValueKind::Tensor,
        };
        let axes = if key_dtype.is_some() { None } else { own.and_then(|own| own.axes.as_ref()) };
        let mut declaration = Declaration {
            name: port.name.clone(),
            kind,
            dtype: declared_dtype(port.ty.dtype()),
            key_dtype,
            shape: axes.map(|axes| axes.iter().map(dimension).collect()),
            is_optional,
            has_default: port.has_default,
            is_packed: port.ty.dtype() == DType::PackedChar,
        };
        declaration.narrow_to(&port.ty);
        port.axis_names = declaration.axis_names();
        declarations.push(declaration);
    }
    declarations
}

/// Exporters write 0 for a size that may vary.
fn dimension(axis: &onnx::Axis) -> Dimension {
    match (axis.size, &axis.name) {
        (Some(size @ 1..), _) => Dimension::Fixed(size),
        (_, Some(name)) => Dimension::Named(name.clone()),
        (_, None) => Dimension::Unknown,
    }
}
