//! The tensors that a compiled program takes and gives, and the checks on a call's names.

use std::fmt;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use oarlock_ir::{Constant, Program, Type};

use crate::{Error, Input, Interface, Tensor};

/// A tensor that a model takes or gives. It is displayed as its type, such as `f32[batch_size, 3]`.
///
/// A sequence or an optional value is made of several. The [`Interface`] has those values whole.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type, and as much of its shape as is fixed.
    pub ty: Type,
    /// Whether it is an input that may be left out.
    pub has_default: bool,
    pub(super) axis_names: Vec<Option<String>>,
}

impl Port {
    fn unnamed(name: &str, ty: &Type, has_default: bool) -> Self {
        Self { name: name.into(), ty: ty.clone(), has_default, axis_names: Vec::new() }
    }

    /// What the model calls an axis whose length may vary, such as `batch_size`.
    pub fn axis_name(&self, axis: usize) -> Option<&str> {
        self.axis_names.get(axis)?.as_deref()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(sizes) = self.ty.dims() else { return self.ty.fmt(f) };
        let describe = |(axis, size): (usize, &Option<usize>)| match size {
            Some(size) => size.to_string(),
            None => self.axis_name(axis).unwrap_or("?").escape_debug().to_string(),
        };
        let axes: Vec<String> = sizes.iter().enumerate().map(describe).collect();
        write!(f, "{}[{}]", self.ty.dtype(), axes.join(", "))
    }
}

/// A call's inputs, by position.
pub(crate) type Inputs<'list, 'a> = dyn Iterator<Item = Result<(usize, Input<'a>), Error>> + 'list;

pub(crate) struct Signature {
    /// Each input's default.
    pub defaults: IndexMap<String, Option<Tensor>>,
    /// Inputs whose defaults were compiled in.
    bound: Vec<String>,
    /// The model's own, and then those that stand for variables.
    pub inputs: Vec<Port>,
    pub own_inputs: usize,
    pub outputs: Vec<Port>,
    pub output_names: Arc<IndexSet<String>>,
    pub interface: Arc<Interface>,
}

pub(crate) fn load_default(input: &oarlock_ir::Input) -> Result<Option<Tensor>, Error> {
    let Some(default) = input.default.as_ref().map(Constant::load).transpose()? else { return Ok(None) };
    Tensor::from_bytes(default.dtype(), default.shape(), default.bytes().unwrap_or_default()).map(Some)
}

pub(super) fn input_ports(program: &Program) -> Vec<Port> {
    let port = |input: &oarlock_ir::Input| Port::unnamed(&input.name, program.ty(input.value), input.default.is_some());
    program.inputs().iter().map(port).collect()
}

/// All outputs but the last `hidden`, which stand for variables.
pub(crate) fn output_ports(program: &Program, hidden: usize) -> Vec<Port> {
    let shown = &program.outputs()[..program.outputs().len() - hidden];
    shown.iter().map(|output| Port::unnamed(&output.name, program.ty(output.value), false)).collect()
}

impl Signature {
    /// The hidden inputs and outputs are the last ones, and stand for variables.
    pub fn new(
        program: &Program,
        bound: Vec<String>,
        hidden_inputs: usize,
        hidden_outputs: usize,
    ) -> Result<Self, Error> {
        let mut defaults = IndexMap::new();
        for input in program.inputs() {
            defaults.insert(input.name.clone(), load_default(input)?);
        }
        let outputs = output_ports(program, hidden_outputs);
        Ok(Self {
            defaults,
            bound,
            inputs: input_ports(program),
            own_inputs: program.inputs().len() - hidden_inputs,
            output_names: Arc::new(outputs.iter().map(|port| port.name.clone()).collect()),
            outputs,
            interface: Arc::default(),
        })
    }

    /// Takes on the model's own account of its values, from which the tensors get the names of their axes.
    pub fn adopt(&mut self, interface: Interface) {
        interface.name_axes(&mut self.inputs[..self.own_inputs]);
        self.interface = Arc::new(interface.with_outputs(&mut self.outputs));
    }

    /// Replaces each input's name by its position, so that the rest of a call is not generic.
    pub fn positioned<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> impl Iterator<Item = Result<(usize, Input<'a>), Error>> {
        inputs.into_iter().map(|(name, tensor)| Ok((self.input_position(name.as_ref())?, tensor.into())))
    }

    pub fn input_position(&self, name: &str) -> Result<usize, Error> {
        match self.defaults.get_index_of(name) {
            Some(position) if position < self.own_inputs => Ok(position),
            _ => Err(self.unknown_input(name)),
        }
    }

    pub fn input_error(&self, message: String) -> Error {
        let ports: Vec<_> =
            self.inputs[..self.own_inputs].iter().map(|port| format!("{} {port}", port.name.escape_debug())).collect();
        let ports = if ports.is_empty() { "no inputs".into() } else { ports.join(", ") };
        Error::input(message).with_line(format!("the model takes: {ports}"))
    }

    fn unknown_input(&self, name: &str) -> Error {
        if self.bound.iter().any(|bound| bound == name) {
            let advice = "name it in `Options::overridable` to give it";
            return self.input_error(format!("input {name:?} was compiled in with its default; {advice}"));
        }
        self.input_error(format!("the model has no input named {name:?}"))
    }
}
