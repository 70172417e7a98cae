//! Which of a compiled program's inputs come from the run's scope, and which outputs go back to it.

use std::sync::Arc;

use indexmap::IndexSet;
use oarlock_ir::{Program, Type};

use crate::front::scope::{Names, Writer};
use crate::{DeviceTensor, Error, Options, Scope};

#[derive(Default)]
pub(crate) struct Variables {
    /// How many inputs and outputs, at the end, stand for `load`s and `store`s.
    pub hidden: (usize, usize),
    read: Vec<String>,
    /// For each of those, its input's position and type.
    inputs: Vec<(usize, Type)>,
    written: Names,
    /// For each of those, its output's position.
    pub outputs: Vec<usize>,
}

/// What a run has of its scope.
#[derive(Default)]
pub(crate) struct Opened<'a> {
    /// By their inputs' positions.
    pub loaded: Vec<(usize, DeviceTensor)>,
    pub writer: Option<Writer<'a>>,
}

impl Variables {
    /// The program's last inputs and outputs stand for the variables `loaded` and `stored`.
    pub fn new(program: &Program, loaded: Vec<String>, stored: Vec<String>, options: &Options) -> Result<Self, Error> {
        let (inputs, outputs, hidden) = (program.inputs(), program.outputs(), (loaded.len(), stored.len()));
        let (own_inputs, own_outputs) = (inputs.len() - hidden.0, outputs.len() - hidden.1);
        let (mut read, mut written) = (loaded, IndexSet::from_iter(stored));
        let (mut sources, mut targets): (Vec<_>, Vec<_>) =
            ((own_inputs..inputs.len()).collect(), (own_outputs..outputs.len()).collect());
        for (output, input) in &options.carried {
            let refuse = |why: &str| Error::input(format!("cannot carry {output:?} to {input:?}: {why}"));
            let from = outputs[..own_outputs].iter().position(|port| port.name == *output);
            let to = inputs[..own_inputs].iter().position(|port| port.name == *input);
            let from = from.ok_or_else(|| refuse("the model has no such output"))?;
            let to = to.ok_or_else(|| refuse("the model has no such input"))?;
            if program.ty(outputs[from].value).dtype() != program.ty(inputs[to].value).dtype() {
                return Err(refuse("their element types differ"));
            }
            if !written.insert(input.clone()) {
                return Err(refuse("something else writes that variable"));
            }
            read.push(input.clone());
            sources.push(to);
            targets.push(from);
        }
        let inputs = sources.into_iter().map(|at| (at, program.ty(inputs[at].value).clone())).collect();
        Ok(Self { hidden, read, inputs, written: Arc::new(written), outputs: targets })
    }

    /// Claims what the run will store, if it `writes` at all, and then reads what it loads.
    #[inline]
    pub fn open<'a>(&'a self, scope: Option<&'a Scope>, writes: bool) -> Result<Opened<'a>, Error> {
        match scope {
            Some(scope) if !self.read.is_empty() || !self.written.is_empty() => self.open_scope(scope, writes),
            None if self.hidden.0 > 0 || (writes && self.hidden.1 > 0) => {
                let name = self.read.first().filter(|_| self.hidden.0 > 0).unwrap_or_else(|| &self.written[0]);
                let message = format!("the model uses variable {name:?}, so its run needs a scope");
                Err(Error::input(message))
            }
            _ => Ok(Opened::default()),
        }
    }

    fn open_scope<'a>(&'a self, scope: &'a Scope, writes: bool) -> Result<Opened<'a>, Error> {
        let writer = (writes && !self.written.is_empty()).then(|| scope.claim(&self.written)).transpose()?;
        let mut loaded = Vec::new();
        for (index, value) in scope.look_up(&self.read).into_iter().enumerate() {
            let (name, (position, ty)) = (&self.read[index], &self.inputs[index]);
            let refuse = |what: String| Err(Error::input(format!("variable {name:?} {what}")));
            match value {
                // A carried input is checked as an input, since the caller may give it instead.
                Some(value) if index >= self.hidden.0 || (value.dtype == ty.dtype() && ty.admits(&value.shape)) => {
                    loaded.push((*position, value))
                }
                Some(value) => {
                    return refuse(format!("is {}, but must be {ty}", Type::fixed(value.dtype, &value.shape)));
                }
                None if index < self.hidden.0 => return refuse(format!("is not in the scope; set it to a {ty} first")),
                None => {}
            }
        }
        Ok(Opened { loaded, writer })
    }
}
