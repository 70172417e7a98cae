//! A model's inputs and outputs.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use oarlock_ir::{Constant, Program, Type};

use crate::{Error, Input, Tensor};

/// An input or an output of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type, and as much of its shape as is fixed.
    pub ty: Type,
    /// Whether it is an input that may be left out.
    pub has_default: bool,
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
}

pub(crate) fn load_default(input: &oarlock_ir::Input) -> Result<Option<Tensor>, Error> {
    let Some(default) = input.default.as_ref().map(Constant::load).transpose()? else { return Ok(None) };
    Tensor::from_bytes(default.dtype(), default.shape(), default.bytes().unwrap_or_default()).map(Some)
}

/// All outputs but the last `hidden`, which stand for variables.
pub(crate) fn output_ports(program: &Program, hidden: usize) -> Vec<Port> {
    let shown = program.outputs()[..program.outputs().len() - hidden].iter();
    shown
        .map(|output| Port { name: output.name.clone(), ty: program.ty(output.value).clone(), has_default: false })
        .collect()
}

impl Signature {
    /// The last `hidden` inputs and outputs stand for variables.
    pub fn new(program: &Program, bound: Vec<String>, hidden: (usize, usize)) -> Result<Self, Error> {
        let mut defaults = IndexMap::new();
        for input in program.inputs() {
            defaults.insert(input.name.clone(), load_default(input)?);
        }
        let port = |input: &oarlock_ir::Input| Port {
            name: input.name.clone(),
            ty: program.ty(input.value).clone(),
            has_default: input.default.is_some(),
        };
        let (inputs, outputs) = (program.inputs().iter().map(port).collect(), output_ports(program, hidden.1));
        let output_names = Arc::new(outputs.iter().map(|port| port.name.clone()).collect());
        Ok(Self { defaults, bound, inputs, own_inputs: program.inputs().len() - hidden.0, outputs, output_names })
    }

    /// Replaces each input's name by its position, so that the rest of a call is not generic.
    pub fn positioned<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> impl Iterator<Item = Result<(usize, Input<'a>), Error>> {
        inputs.into_iter().map(|(name, tensor)| match self.defaults.get_index_of(name.as_ref()) {
            Some(position) if position < self.own_inputs => Ok((position, tensor.into())),
            _ => Err(self.unknown_input(name.as_ref())),
        })
    }

    pub fn input_error(&self, message: String) -> Error {
        let ports: Vec<_> = self.inputs[..self.own_inputs]
            .iter()
            .map(|port| format!("{} {}", port.name.escape_debug(), port.ty))
            .collect();
        let ports = if ports.is_empty() { "no inputs".into() } else { ports.join(", ") };
        Error::input(message).with_line(format!("the model takes: {ports}"))
    }

    fn unknown_input(&self, name: &str) -> Error {
        self.input_error(match self.bound.iter().any(|bound| bound == name) {
            true => {
                format!("input {name:?} was compiled in with its default; name it in `Options::overridable` to give it")
            }
            false => format!("the model has no input named {name:?}"),
        })
    }
}
