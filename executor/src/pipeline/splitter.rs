//! Checks a batch's inputs, and decides how they are split and how the results are joined.

use std::ops::Range;
use std::sync::Mutex;

use indexmap::IndexMap;
use oarlock_ir::{Builder, Fact, Instruction, Op, Program, Type};
use oarlock_kernels::Machine;

use super::rows::{self, Both, Premise, Rows};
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

/// An input of a batch, as a caller gives it.
#[derive(Clone)]
pub(super) enum BatchTensor<'a> {
    Borrowed(TensorView<'a>),
    Owned(Tensor),
}

impl BatchTensor<'_> {
    pub fn view(&self) -> TensorView<'_> {
        match self {
            Self::Borrowed(view) => view.clone(),
            Self::Owned(tensor) => tensor.view(),
        }
    }

    /// One that is owned is shared, and one that is borrowed is copied.
    pub fn to_tensor(&self) -> Result<Tensor, Error> {
        match self {
            Self::Borrowed(view) => view.to_tensor(),
            Self::Owned(tensor) => Ok(tensor.clone()),
        }
    }

    fn ty(&self) -> Type {
        let view = self.view();
        Type::fixed(view.dtype(), view.shape())
    }

    /// Its type and, if they are few, its elements.
    fn fact(&self) -> Fact {
        let ty = self.ty();
        if is_small(&ty) { Fact::from_bytes(ty, self.view().bytes()) } else { ty.into() }
    }
}

/// A batch's inputs, each with its name.
pub(super) type NamedInputs<'a> = Vec<(String, BatchTensor<'a>)>;

pub(super) fn borrowed<'a>(inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>) -> NamedInputs<'a> {
    inputs.into_iter().map(|(name, view)| (name.as_ref().into(), BatchTensor::Borrowed(view))).collect()
}

pub(super) struct SplitInput<'a> {
    pub tensor: BatchTensor<'a>,
    /// The axis along which it is split, unless every micro-batch gets all of it.
    pub axis: Option<usize>,
}

impl SplitInput<'_> {
    /// What the micro-batch that has these rows gets of it.
    pub fn part(&self, rows: &Range<usize>) -> Result<Tensor, Error> {
        match self.axis {
            Some(axis) => batch::take_rows(&self.tensor.view(), axis, rows.clone()),
            None => self.tensor.to_tensor(),
        }
    }

    /// A proof holds whatever is in the rows, but may rely on the elements of a small input that is not split.
    fn premise(&self) -> Premise {
        let fact = if self.axis.is_some() { self.tensor.ty().into() } else { self.tensor.fact() };
        Premise { fact, axis: self.axis }
    }
}

/// A batch that may be run as these micro-batches.
pub(super) struct Split<'a> {
    /// Each of the program's inputs.
    pub inputs: Vec<SplitInput<'a>>,
    /// The rows of each micro-batch. If there is only one, no input is split.
    pub parts: Vec<Range<usize>>,
    /// For each output, its rows, unless the first micro-batch gives all of it.
    pub joins: Vec<Option<Rows>>,
}

impl Split<'_> {
    pub fn input_types(&self) -> Vec<Type> {
        self.inputs.iter().map(|input| input.tensor.ty()).collect()
    }

    /// The facts of the first micro-batch's inputs.
    fn first_facts(&self) -> Vec<Fact> {
        let fact = |input: &SplitInput<'_>| match input.axis {
            Some(axis) => batch::with_rows(&input.tensor.ty(), axis, self.parts[0].len()).into(),
            None => input.tensor.fact(),
        };
        self.inputs.iter().map(fact).collect()
    }
}

/// What a proof took for granted, and what it found.
struct Proved {
    premises: Vec<Premise>,
    joins: Vec<Option<Rows>>,
}

pub(super) struct Splitter {
    /// As the model has it, with its defaults bound, and without its weights. Its last inputs and outputs stand for
    /// the variables that it loads and stores.
    program: Program,
    pub variables: Variables,
    /// The first `store`, as a message names it.
    first_store: Option<String>,
    /// Takes the model's inputs and does nothing, so that they are checked as any executor would.
    pub input_checker: Executor,
    defaults: Vec<Option<Tensor>>,
    machine: Machine,
    pub options: PipelineOptions,
    /// The most recent comes last.
    proofs: Mutex<Vec<Proved>>,
}

/// A program with the same inputs, and nothing else.
fn inputs_alone(program: &Program) -> Result<Program, Error> {
    let mut builder = Builder::new();
    for input in program.inputs() {
        let ty = program.ty(input.value).clone();
        match &input.default {
            Some(default) => builder.input_with_default(&*input.name, ty, default.clone()),
            None => builder.input(&*input.name, ty),
        };
    }
    Ok(builder.finish()?)
}

impl Splitter {
    /// Also returns the [prepared](prepare) program.
    pub fn new(program: Program, interface: &Interface, options: PipelineOptions) -> Result<(Self, Program), Error> {
        let inputs = inputs_alone(&program)?;
        let first_store = program.instructions().find(|instruction| matches!(instruction.op(), Op::Store { .. }));
        let first_store = first_store.map(Instruction::describe);
        let Prepared { program: prepared, variables, .. } = prepare(program, &options.common)?;

        let plain = Options::default().threads(1).optimize(false).overridable(&options.common.overridable);
        let mut input_checker = Executor::new(inputs, plain)?;
        interface.name_axes(&mut input_checker.signature.inputs);
        for name in options.batch_axes.keys() {
            if input_checker.inputs().iter().all(|port| port.name != *name) {
                return Err(Error::input(format!(
                    "a batch axis is named for {name:?}, but the model has no such input"
                )));
            }
        }

        let defaults = prepared.inputs().iter().map(load_default).collect::<Result<_, Error>>()?;
        let mut program = prepared.clone();
        program.forget_weights();
        let machine = detect_machine(1)?;
        let proofs = Mutex::default();
        Ok((Self { program, variables, first_store, input_checker, defaults, machine, options, proofs }, prepared))
    }

    pub fn inputs(&self) -> &[Port] {
        self.input_checker.inputs()
    }

    pub fn inference(&self) -> Inference<'_> {
        Inference { machine: &self.machine }
    }

    /// The names of the model's inputs, and then of those that stand for variables.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.program.inputs().iter().map(|input| input.name.as_str())
    }

    /// What is known of the first micro-batch's inputs. If they are all there, this also shows that they can be split.
    pub fn sample_facts(&self, sample: NamedInputs<'_>) -> Result<Vec<Fact>, Error> {
        let find = |name: &str| sample.iter().find(|(other, _)| other == name).map(|(_, tensor)| tensor);
        if self.program.inputs().iter().all(|input| input.default.is_some() || find(&input.name).is_some()) {
            return Ok(self.split(sample, Vec::new())?.first_facts());
        }
        let fact = |input: &oarlock_ir::Input| {
            let declared = self.program.fact(input.value);
            match find(&input.name) {
                Some(tensor) if declared.ty().covers(&tensor.ty()) => tensor.fact(),
                _ => declared.clone(),
            }
        };
        Ok(self.program.inputs().iter().map(fact).collect())
    }

    /// `loaded` has what comes from the scope, by its input's position. An input that is given goes before that.
    pub fn split<'a>(&self, given: NamedInputs<'a>, loaded: Vec<(usize, DeviceTensor)>) -> Result<Split<'a>, Error> {
        let mut inputs = self.complete(given, loaded)?;
        let rows = if self.options.micro_batches > 1 { self.count_rows(&inputs)? } else { 0 };
        let parts: Vec<_> = batch::shares(rows, self.options.micro_batches.min(rows).max(1)).collect();
        if parts.len() == 1 {
            for input in &mut inputs {
                input.axis = None;
            }
            return Ok(Split { inputs, parts, joins: vec![None; self.program.outputs().len()] });
        }
        let joins = self.find_joins(&inputs, &parts)?;
        Ok(Split { inputs, parts, joins })
    }

    /// Checks what is given, and gives every input of the program a tensor and a batch axis.
    fn complete<'a>(
        &self,
        mut given: NamedInputs<'a>,
        loaded: Vec<(usize, DeviceTensor)>,
    ) -> Result<Vec<SplitInput<'a>>, Error> {
        // A carried value counts as given, and so is split. The model's own variables are not.
        let mut variables = IndexMap::new();
        for (position, value) in loaded {
            let name = self.program.inputs()[position].name.as_str();
            if position >= self.inputs().len() {
                variables.insert(name, value.download()?);
            } else if given.iter().all(|(other, _)| other != name) {
                given.push((name.into(), BatchTensor::Owned(value.download()?)));
            }
        }
        self.input_checker.run(given.iter().map(|(name, tensor)| (name, tensor.view())))?;

        let mut given: IndexMap<_, _> = given.into_iter().collect();
        for port in self.inputs() {
            if let Some(tensor) = given.get_mut(&port.name)
                && let Some(converted) = tensor.view().in_other_layout(port.ty.dtype())?
            {
                *tensor = BatchTensor::Owned(converted);
            }
        }
        let mut inputs = Vec::with_capacity(self.defaults.len());
        for (name, default) in self.input_names().zip(&self.defaults) {
            let mut input = match given.swap_remove(name) {
                Some(tensor) if tensor.view().shape().is_empty() => SplitInput { tensor, axis: None },
                Some(tensor) => SplitInput { tensor, axis: Some(0) },
                None => {
                    let tensor =
                        variables.swap_remove(name).or(default.clone()).expect("a missing input has been refused");
                    SplitInput { tensor: BatchTensor::Owned(tensor), axis: None }
                }
            };
            if let Some(&named) = self.options.batch_axes.get(name) {
                input.axis = named;
            }
            let shape = input.tensor.view().shape;
            if let Some(axis) = input.axis
                && axis >= shape.len()
            {
                return Err(Error::input(format!(
                    "input {name:?} has shape {shape:?}, so it has no axis {axis} to split"
                )));
            }
            inputs.push(input);
        }
        Ok(inputs)
    }

    /// The number of rows that all the inputs that are split have, or 0 if none is.
    fn count_rows(&self, inputs: &[SplitInput<'_>]) -> Result<usize, Error> {
        struct Count<'a> {
            name: &'a str,
            axis: usize,
            rows: usize,
        }

        let mut counts = self.inputs().iter().zip(inputs).filter_map(|(port, input)| {
            let axis = input.axis?;
            Some(Count { name: &port.name, axis, rows: input.tensor.view().shape()[axis] })
        });
        let Some(first) = counts.next() else { return Ok(0) };
        let Some(other) = counts.find(|other| other.rows != first.rows) else { return Ok(first.rows) };
        let error = Error::input(format!(
            "cannot split the batch: input {:?} has {} rows along axis {}, and {:?} has {} along axis {}",
            first.name, first.rows, first.axis, other.name, other.rows, other.axis
        ));
        Err(error.with_line("name each input's batch axis, or none for one that is not to be split"))
    }

    /// Where each output's rows lie, by an earlier proof from the same premises or else by a new one.
    fn find_joins(&self, inputs: &[SplitInput<'_>], parts: &[Range<usize>]) -> Result<Vec<Option<Rows>>, Error> {
        let premises: Vec<Premise> = inputs.iter().map(SplitInput::premise).collect();
        if let Some(proved) = lock(&self.proofs).iter().rfind(|proved| proved.premises == premises) {
            return Ok(proved.joins.clone());
        }
        let joins = self.prove(&premises, parts)?;
        let mut proofs = lock(&self.proofs);
        if proofs.len() >= self.options.common.cache_capacity {
            proofs.remove(0);
        }
        proofs.push(Proved { premises, joins: joins.clone() });
        Ok(joins)
    }

    /// Micro-batches come in at most two sizes, those of the first and of the last, and each size needs a proof.
    fn prove(&self, premises: &[Premise], parts: &[Range<usize>]) -> Result<Vec<Option<Rows>>, Error> {
        let refusal = |cause: String| rows::refusal(&format!("{} micro-batches", parts.len()), cause);
        if let Some(store) = &self.first_store {
            return Err(refusal(format!("at {store}, each micro-batch would store the same variable")));
        }
        for (Port { name, ty, .. }, premise) in self.inputs().iter().zip(premises) {
            if let Some(axis) = premise.axis
                && ty.dims().is_some_and(|dims| dims[axis].is_some())
            {
                return Err(refusal(format!("the model fixes axis {axis} of input {name:?}, which is {ty}")));
            }
        }
        let first = &parts[0];
        let last = &parts[parts.len() - 1];
        let prove =
            |part: usize| rows::prove(&self.program, self.inference(), premises, Both { whole: last.end, part });
        let joins = prove(first.len())?;
        if last.len() != first.len() && prove(last.len())? != joins {
            return Err(refusal("the outputs' rows lie differently in parts of different sizes".into()));
        }
        Ok(joins)
    }

    /// If a batch's shapes alone break a node of the model, that is said rather than what a stage met.
    pub fn explain(&self, error: Error, stage: usize, input_types: &[Type]) -> Error {
        if error.kind() == ErrorKind::Instruction
            && let Some(blamed) = blame_original(&self.program, input_types)
        {
            return in_stage(stage, with_inputs(blamed, self.input_names(), input_types));
        }
        error
    }
}
