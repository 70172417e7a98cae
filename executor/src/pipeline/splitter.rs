//! Checks a batch's inputs, and decides how they are split and how the results are joined.

use std::ops::Range;
use std::sync::Mutex;

use indexmap::IndexMap;
use oarlock_ir::{Builder, Fact, Instruction, Op, Program, Type};
use oarlock_kernels::Machine;

use super::rows::{self, Rows};
use super::worker::in_stage;
use super::{PipelineOptions, batch};
use crate::base::threads::lock;
use crate::executor::explain::{blame_original, with_inputs};
use crate::front::signature::load_default;
use crate::hardware::detect_machine;
use crate::optimize::inference::{Inference, is_small};
use crate::optimize::variables::Variables;
use crate::optimize::{Prepared, prepare};
use crate::{DeviceTensor, Error, ErrorKind, Executor, Interface, Options, Port, Tensor, TensorView};

/// An input as a caller gives it.
#[derive(Clone)]
pub(super) enum Given<'a> {
    Borrowed(TensorView<'a>),
    Owned(Tensor),
}

impl Given<'_> {
    pub fn view(&self) -> TensorView<'_> {
        match self {
            Self::Borrowed(view) => view.clone(),
            Self::Owned(tensor) => tensor.view(),
        }
    }

    pub fn to_tensor(&self) -> Result<Tensor, Error> {
        match self {
            Self::Borrowed(view) => view.to_tensor(),
            Self::Owned(tensor) => Ok(tensor.clone()),
        }
    }
}

pub(super) type Named<'a> = Vec<(String, Given<'a>)>;

pub(super) fn borrowed<'a>(inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>) -> Named<'a> {
    inputs.into_iter().map(|(name, view)| (name.as_ref().into(), Given::Borrowed(view))).collect()
}

/// An input's type and, if they are few, its elements.
fn fact_of(tensor: &TensorView<'_>) -> Fact {
    let ty = Type::fixed(tensor.dtype(), tensor.shape());
    if is_small(&ty) { Fact::from_bytes(ty, tensor.bytes()) } else { ty.into() }
}

/// A batch that may be run as these micro-batches.
pub(super) struct Split<'a> {
    /// Each of the model's inputs, and the axis along which it is split.
    pub inputs: Vec<(Given<'a>, Option<usize>)>,
    /// The rows of each micro-batch. If there is only one, no input is split.
    pub parts: Vec<Range<usize>>,
    /// For each output, its rows, unless the first micro-batch gives all of it.
    pub joins: Vec<Option<Rows>>,
}

/// What a proof took for granted, and what it found.
type Proved = (Vec<(Fact, Option<usize>)>, Vec<Option<Rows>>);

pub(super) struct Splitter {
    /// As the model has it, with its defaults bound, and without its weights. Its last inputs and outputs stand for
    /// the variables that it loads and stores.
    program: Program,
    pub variables: Variables,
    /// The first `store`, as a message names it.
    store: Option<String>,
    /// Takes the model's inputs and does nothing, so that they are checked as any executor would.
    door: Executor,
    defaults: Vec<Option<Tensor>>,
    machine: Machine,
    pub options: PipelineOptions,
    /// The most recent comes last.
    proofs: Mutex<Vec<Proved>>,
}

impl Splitter {
    /// Also returns the [prepared](prepare) program.
    pub fn new(program: Program, interface: &Interface, options: PipelineOptions) -> Result<(Self, Program), Error> {
        let mut door = Builder::new();
        for input in program.inputs() {
            let (name, ty) = (input.name.clone(), program.ty(input.value).clone());
            match input.default.clone() {
                Some(default) => door.input_with_default(name, ty, default),
                None => door.input(name, ty),
            };
        }
        let plain = Options::default().threads(1).optimize(false).overridable(&options.common.overridable);
        let store = program.instructions().find(|instruction| matches!(instruction.op(), Op::Store { .. }));
        let store = store.map(Instruction::describe);
        let Prepared { program: bound, variables, .. } = prepare(program, &options.common)?;
        let mut door = Executor::new(door.finish()?, plain)?;
        interface.name_axes(&mut door.signature.inputs);
        if let Some(name) = options.batch_axes.keys().find(|&name| door.inputs().iter().all(|port| port.name != *name))
        {
            return Err(Error::input(format!("a batch axis is named for {name:?}, but the model has no such input")));
        }
        let defaults = bound.inputs().iter().map(load_default).collect::<Result<_, Error>>()?;
        let mut program = bound.clone();
        program.forget_weights();
        Ok((
            Self {
                program,
                variables,
                store,
                door,
                defaults,
                machine: detect_machine(1)?,
                options,
                proofs: Mutex::default(),
            },
            bound,
        ))
    }

    pub fn inputs(&self) -> &[Port] {
        self.door.inputs()
    }

    pub fn inference(&self) -> Inference<'_> {
        Inference { machine: &self.machine, options: &self.options.common }
    }

    /// Those of the inputs, and then those that stand for variables.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.program.inputs().iter().map(|input| &input.name)
    }

    /// What is known of the first micro-batch's inputs. If they are all there, this also shows that they can be split.
    pub fn sample(&self, given: Named<'_>) -> Result<Vec<Fact>, Error> {
        let position = |name: &String| given.iter().position(|(other, _)| other == name);
        if self.program.inputs().iter().all(|input| input.default.is_some() || position(&input.name).is_some()) {
            return Ok(self.split(given, Vec::new())?.sample());
        }
        let fact = |input: &oarlock_ir::Input| {
            let (declared, known) = (self.program.fact(input.value), position(&input.name));
            let known = known.map(|position| fact_of(&given[position].1.view()));
            known.filter(|known| declared.ty().covers(known.ty())).unwrap_or_else(|| declared.clone())
        };
        Ok(self.program.inputs().iter().map(fact).collect())
    }

    /// `loaded` has what comes from the scope, by its input's position. An input that is given goes before that.
    pub fn split<'a>(&self, mut given: Named<'a>, loaded: Vec<(usize, DeviceTensor)>) -> Result<Split<'a>, Error> {
        let mut variables = IndexMap::new();
        for (position, value) in loaded {
            let name = &self.program.inputs()[position].name;
            if position >= self.inputs().len() {
                variables.insert(name, value.download()?);
            } else if given.iter().all(|(other, _)| other != name) {
                given.push((name.clone(), Given::Owned(value.download()?)));
            }
        }
        self.door.run(given.iter().map(|(name, tensor)| (name, tensor.view())))?;
        let mut given: IndexMap<_, _> = given.into_iter().collect();
        let mut inputs = Vec::with_capacity(self.defaults.len());
        for (name, default) in self.names().zip(&self.defaults) {
            let (tensor, default) = (given.swap_remove(name), variables.swap_remove(name).or(default.clone()));
            let first = tensor.as_ref().filter(|tensor| !tensor.view().shape().is_empty()).map(|_| 0);
            let tensor = tensor.or(default.map(Given::Owned)).expect("a missing input has been refused");
            let (axis, shape) = (self.options.batch_axes.get(name).copied().unwrap_or(first), tensor.view().shape);
            if let Some(axis) = axis.filter(|&axis| axis >= shape.len()) {
                return Err(Error::input(format!(
                    "input {name:?} has shape {shape:?}, so it has no axis {axis} to split"
                )));
            }
            inputs.push((tensor, axis));
        }
        let rows = if self.options.micro_batches > 1 { self.count_rows(&inputs)? } else { 0 };
        let parts: Vec<_> = batch::shares(rows, self.options.micro_batches.min(rows).max(1)).collect();
        if parts.len() == 1 {
            inputs.iter_mut().for_each(|(_, axis)| *axis = None);
            return Ok(Split { inputs, parts, joins: vec![None; self.program.outputs().len()] });
        }
        let joins = self.prove(&inputs, &parts)?;
        Ok(Split { inputs, parts, joins })
    }

    fn count_rows(&self, inputs: &[(Given<'_>, Option<usize>)]) -> Result<usize, Error> {
        let mut split = (self.inputs().iter().zip(inputs))
            .filter_map(|(port, (tensor, axis))| Some((&port.name, (*axis)?, tensor.view().shape()[(*axis)?])));
        let Some((name, axis, rows)) = split.next() else { return Ok(0) };
        match split.find(|&(.., length)| length != rows) {
            Some((other, its_axis, length)) => Err(Error::input(format!(
                "cannot split the batch: input {name:?} has {rows} rows along axis {axis}, and {other:?} has {length} \
                 along axis {its_axis}\n  name each input's batch axis, or none for one that is not to be split"
            ))),
            None => Ok(rows),
        }
    }

    fn prove(&self, inputs: &[(Given<'_>, Option<usize>)], parts: &[Range<usize>]) -> Result<Vec<Option<Rows>>, Error> {
        let fact = |(tensor, axis): &(Given<'_>, Option<usize>)| match (tensor.view(), axis) {
            (view, Some(_)) => (Type::fixed(view.dtype(), view.shape()).into(), *axis),
            (view, None) => (fact_of(&view), None),
        };
        let facts: Vec<(Fact, Option<usize>)> = inputs.iter().map(fact).collect();
        if let Some((_, joins)) = lock(&self.proofs).iter().rfind(|(known, _)| *known == facts) {
            return Ok(joins.clone());
        }
        let (how, last) = (format!("{} micro-batches", parts.len()), &parts[parts.len() - 1]);
        if let Some(store) = &self.store {
            return Err(rows::refusal(&how, format!("at {store}, each micro-batch would store the same variable")));
        }
        for (Port { name, ty, .. }, (_, axis)) in self.inputs().iter().zip(inputs) {
            if let Some(axis) = axis.filter(|&axis| ty.dims().is_some_and(|dims| dims[axis].is_some())) {
                return Err(rows::refusal(
                    &how,
                    format!("the model fixes axis {axis} of input {name:?}, which is {ty}"),
                ));
            }
        }
        let prove = |rows: usize| rows::prove(&self.program, &self.inference(), &facts, [last.end, rows]);
        let joins = prove(parts[0].len())?;
        if last.len() != parts[0].len() && prove(last.len())? != joins {
            return Err(rows::refusal(&how, "the outputs' rows lie differently in parts of different sizes"));
        }
        let mut proofs = lock(&self.proofs);
        if proofs.len() >= self.options.common.cache_capacity {
            proofs.remove(0);
        }
        proofs.push((facts, joins.clone()));
        Ok(joins)
    }

    /// If a batch's shapes alone break a node of the model, that is said rather than what a stage met.
    pub fn explain(&self, error: Error, stage: usize, types: &[Type]) -> Error {
        if error.kind() == ErrorKind::Instruction
            && let Some(blamed) = blame_original(&self.program, types)
        {
            return in_stage(stage, with_inputs(blamed, self.names().map(String::as_str), types));
        }
        error
    }
}

impl Split<'_> {
    /// The facts of the first micro-batch's inputs.
    fn sample(&self) -> Vec<Fact> {
        let fact = |(tensor, axis): &(Given<'_>, Option<usize>)| match (fact_of(&tensor.view()), *axis) {
            (fact, Some(axis)) => batch::with_rows(fact.ty(), axis, self.parts[0].len()).into(),
            (fact, None) => fact,
        };
        self.inputs.iter().map(fact).collect()
    }
}
