//! Which of a compiled program's inputs come from the run's scope, and which outputs go back to it.
//!
//! A pass turns each variable that the model loads into a *hidden* input, after the model's own, and each that it stores
//! into a hidden output. A [carried](Options::carry) value is a variable too, whose input and output are the model's own.

use std::sync::Arc;

use indexmap::IndexSet;
use oarlock_ir::{DType, Program, Type};

use crate::front::scope::{Found, Names, Variable, Writer};
use crate::{DeviceTensor, Error, Options, Scope};

#[derive(Default)]
pub(crate) struct Variables {
    /// How many inputs, at the end, stand for `load`s.
    pub hidden_inputs: usize,
    /// How many outputs, at the end, stand for `store`s.
    pub hidden_outputs: usize,
    /// The variables that a run reads: those that are loaded, and then those that are carried.
    read_names: Vec<String>,
    /// The input that each of `read_names` goes to.
    readers: Vec<Reader>,
    /// The variables that a run writes: those that are stored, and then those that are carried.
    written_names: Names,
    /// The position of the output that each written variable comes from.
    pub written_outputs: Vec<usize>,
}

/// An input that a variable goes to.
struct Reader {
    position: usize,
    ty: Type,
    is_hidden: bool,
}

/// The positions of an output, and of the input that it is carried to.
pub(super) struct Carry {
    from: usize,
    to: usize,
}

impl Carry {
    pub fn find(program: &Program, output: &str, input: &str) -> Result<Self, Error> {
        let lacks = |what| Error::input(format!("cannot carry {output:?} to {input:?}: the model has no such {what}"));
        let from = program.outputs().iter().position(|port| port.name == output).ok_or_else(|| lacks("output"))?;
        let to = program.inputs().iter().position(|port| port.name == input).ok_or_else(|| lacks("input"))?;
        Ok(Self { from, to })
    }
}

/// Whether an input of one element type takes a tensor of the other. Strings are converted between their layouts.
fn is_alike(first: DType, second: DType) -> bool {
    first == second || (first.is_text() && second.is_text())
}

/// What a run has of its scope.
#[derive(Default)]
pub(crate) struct OpenScope<'a> {
    /// What the scope has of the variables that it reads, in the order of their [inputs](Variables::inputs).
    pub loaded: Vec<Option<Found>>,
    pub writer: Option<Writer<'a>>,
}

/// A variable that a run both reads and writes.
pub(crate) struct Link {
    /// Its position among those that are written.
    pub variable: usize,
    pub input: usize,
    pub output: usize,
}

impl Variables {
    /// The program's last inputs and outputs stand for the variables `loaded` and `stored`.
    pub fn new(program: &Program, loaded: Vec<String>, stored: Vec<String>, options: &Options) -> Result<Self, Error> {
        let inputs = program.inputs();
        let outputs = program.outputs();
        let hidden_inputs = loaded.len();
        let hidden_outputs = stored.len();
        let own_inputs = inputs.len() - hidden_inputs;
        let reader = |position: usize| Reader {
            position,
            ty: program.ty(inputs[position].value).clone(),
            is_hidden: position >= own_inputs,
        };

        let mut read_names = loaded;
        let mut readers: Vec<Reader> = (own_inputs..inputs.len()).map(reader).collect();
        let mut written_names = IndexSet::from_iter(stored);
        let mut written_outputs: Vec<usize> = (outputs.len() - hidden_outputs..outputs.len()).collect();
        for (output, input) in &options.carried {
            let refusal = |why: &str| Error::input(format!("cannot carry {output:?} to {input:?}: {why}"));
            let Carry { from, to } = Carry::find(program, output, input)?;
            if !is_alike(program.ty(outputs[from].value).dtype(), program.ty(inputs[to].value).dtype()) {
                return Err(refusal("their element types differ"));
            }
            if !written_names.insert(input.clone()) {
                return Err(refusal("something else writes that variable"));
            }
            read_names.push(input.clone());
            readers.push(reader(to));
            written_outputs.push(from);
        }
        let written_names = Arc::new(written_names);
        Ok(Self { hidden_inputs, hidden_outputs, read_names, readers, written_names, written_outputs })
    }

    /// The position of the input that each variable goes to, of those that are read.
    pub fn inputs(&self) -> impl Iterator<Item = usize> {
        self.readers.iter().map(|reader| reader.position)
    }

    pub fn links(&self) -> impl Iterator<Item = Link> {
        self.read_names.iter().zip(self.inputs()).filter_map(|(name, input)| {
            let variable = self.written_names.get_index_of(name)?;
            Some(Link { variable, input, output: self.written_outputs[variable] })
        })
    }

    /// What has been [loaded](OpenScope::loaded) as tensors, each with its input's position.
    pub fn tensors(&self, loaded: Vec<Option<Found>>) -> Result<Vec<(usize, DeviceTensor)>, Error> {
        let found = self.inputs().zip(loaded).filter_map(|(position, found)| Some((position, found?)));
        found.map(|(position, found)| Ok((position, found.value.to_tensor()?.into()))).collect()
    }

    /// Claims what the run will store, if it `writes` at all, and then reads what it loads.
    #[inline]
    pub fn open<'a>(&'a self, scope: Option<&'a Scope>, writes: bool) -> Result<OpenScope<'a>, Error> {
        if self.read_names.is_empty() && self.written_names.is_empty() {
            return Ok(OpenScope::default());
        }
        let Some(scope) = scope else { return self.open_without_scope(writes) };
        let mut writer = None;
        if writes && !self.written_names.is_empty() {
            writer = Some(scope.claim(&self.written_names)?);
        }
        Ok(OpenScope { loaded: self.load(scope)?, writer })
    }

    /// Carried values need no scope, as the caller can give them. The model's own variables do.
    fn open_without_scope(&self, writes: bool) -> Result<OpenScope<'_>, Error> {
        let name = if self.hidden_inputs > 0 {
            &self.read_names[0]
        } else if writes && self.hidden_outputs > 0 {
            &self.written_names[0]
        } else {
            return Ok(OpenScope::default());
        };
        Err(Error::input(format!("the model uses variable {name:?}, so its run needs a scope")))
    }

    fn load(&self, scope: &Scope) -> Result<Vec<Option<Found>>, Error> {
        let loaded = scope.look_up(&self.read_names)?;
        for ((name, reader), found) in self.read_names.iter().zip(&self.readers).zip(&loaded) {
            // A carried input is checked as an input, since the caller may give it instead.
            if reader.is_hidden {
                check_variable(name, found.as_ref().map(|found| &found.value), &reader.ty)?;
            }
        }
        Ok(loaded)
    }
}

fn check_variable(name: &str, value: Option<&Variable>, ty: &Type) -> Result<(), Error> {
    let Some(value) = value else {
        return Err(Error::input(format!("variable {name:?} is not in the scope; set it to a {ty} first")));
    };
    if !is_alike(value.dtype(), ty.dtype()) || !ty.admits(&value.shape()) {
        let found = Type::fixed(value.dtype(), &value.shape());
        return Err(Error::input(format!("variable {name:?} is {found}, but must be {ty}")));
    }
    Ok(())
}
