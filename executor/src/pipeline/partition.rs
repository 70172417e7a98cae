//! A program cut into stages, before any weight is read.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use indexmap::IndexSet;
use oarlock_ir::{InstructionId, Op, Program, Source};

use super::PipelineOptions;
use super::costs::Costs;
use super::cuts::Balancer;
use super::extract::{Extracted, extract};
use super::lifetimes::Groups;
use super::splitter::{NamedInputs, Splitter, borrowed};
use super::worker::Worker;
use crate::front::signature::output_ports;
use crate::optimize::run_passes;
use crate::{Error, Interface, Model, Port, Report, RunOptions, Scope, TensorView};

/// What one stage of a [`Partition`] takes, for one micro-batch of the sample inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stage {
    /// Its instructions, in all regions, constants aside.
    pub instructions: usize,
    /// A rough time on one thread, from its arithmetic and its memory traffic. Only ratios matter.
    pub cost: Duration,
    /// About how many bytes its weights take.
    pub weight_bytes: usize,
    /// The bytes that reach it, with those that it only passes on.
    pub received_bytes: usize,
    /// The bytes that go on from it to later stages, or to the caller.
    pub sent_bytes: usize,
    /// The node after which it ends.
    pub last_node: Option<Source>,
}

/// A program cut into stages of about equal cost.
pub struct Partition {
    pub(super) splitter: Splitter,
    pub(super) extracted: Extracted,
    pub(super) outputs: Vec<Port>,
    pub(super) interface: Interface,
    /// The optimised program.
    pub(super) whole: Program,
    /// The stage of each instruction of its root region, which other ranks are told.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    pub(super) stage_of: Groups,
    stages: Vec<Stage>,
}

impl Partition {
    /// Optimises a program and cuts it. Costs are balanced for the shapes of `sample`, and for guessed ones where
    /// it lacks an input or the model loads a variable; other shapes can be run too. If a whole sample cannot be split
    /// into micro-batches, that is an error here.
    pub fn new<'a>(
        program: Program,
        options: PipelineOptions,
        sample: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Self, Error> {
        Self::from_model(program.into(), options, sample)
    }

    /// Cuts a model as [`new`](Self::new) cuts a program, and keeps its [interface](Model::interface).
    pub fn from_model<'a>(
        model: Model,
        options: PipelineOptions,
        sample: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Self, Error> {
        Self::cut(model, options, borrowed(sample))
    }

    fn cut(model: Model, options: PipelineOptions, sample: NamedInputs<'_>) -> Result<Self, Error> {
        check_options(&options)?;
        let (program, interface) = model.into_parts();
        let (splitter, prepared) = Splitter::new(program, &interface, options)?;
        let options = &splitter.options;
        let sample_facts = splitter.sample_facts(sample)?;
        let whole = run_passes(&prepared, &options.common, options.places())?.unwrap_or(prepared);

        let costs = Costs::new(&whole, splitter.inference(), sample_facts)?;
        let unit_ranges = choose_units(&whole, &costs, options)?;
        let mut stage_of = Groups::new();
        for (stage, units) in unit_ranges.iter().enumerate() {
            for unit in &costs.units[units.clone()] {
                stage_of.extend(unit.instructions.iter().map(|&id| (id, stage)));
            }
        }
        let extracted = extract(&whole, &stage_of, unit_ranges.len())?;

        let stages = unit_ranges.into_iter().zip(&extracted.stages);
        let stages = stages.map(|(units, stage)| describe(&whole, &costs, units, &stage.program)).collect();
        let mut outputs = output_ports(&whole, splitter.variables.hidden_outputs);
        let interface = interface.with_outputs(&mut outputs);
        Ok(Self { splitter, extracted, outputs, interface, whole, stage_of, stages })
    }

    /// Each stage's share.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Each stage's program. Values that cross are its inputs and outputs.
    pub fn programs(&self) -> impl ExactSizeIterator<Item = &Program> {
        self.extracted.stages.iter().map(|stage| &stage.program)
    }

    /// Each stage's plan for the first micro-batch of these inputs, which is run through all stages but the last. Only
    /// one stage is compiled at a time.
    pub fn inspect<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Vec<Report>, Error> {
        let loaded = self.splitter.variables.open(options.scope, false)?.loaded;
        let split = self.splitter.split(borrowed(inputs), self.splitter.variables.tensors(loaded)?)?;
        let scope = Scope::new();
        for (name, input) in self.splitter.input_names().zip(&split.inputs) {
            scope.set(name, input.part(&split.parts[0])?)?;
        }
        let count = self.stages.len();
        let mut reports = Vec::with_capacity(count);
        for (stage, program) in self.extracted.stages.iter().enumerate() {
            let worker = Worker::new(stage, program.clone(), &self.splitter.options, count)?;
            reports.push(worker.inspect(&scope, options, stage + 1 < count)?);
        }
        Ok(reports)
    }
}

fn check_options(options: &PipelineOptions) -> Result<(), Error> {
    /// Each stage has a thread, and with the feeder and the collector they must stay under the limit on those.
    const MOST_STAGES: usize = 512;
    let count = options.stage_count();
    let fault = if !(1..=MOST_STAGES).contains(&count) {
        format!("a pipeline has from 1 to {MOST_STAGES} stages, not {count}")
    } else if options.micro_batches == 0 || options.credits == 0 {
        "a pipeline needs a micro-batch and a credit".into()
    } else if options.cuts.len() >= count {
        format!("{} cuts are too many for {count} stages", options.cuts.len())
    } else if let Some(stage) = options.own.keys().find(|&&stage| stage >= count) {
        format!("options are given for stage {stage}, but the stages are numbered 0 to {}", count - 1)
    } else {
        return Ok(());
    };
    Err(Error::input(fault))
}

/// The units of each stage.
fn choose_units(program: &Program, costs: &Costs, options: &PipelineOptions) -> Result<Vec<Range<usize>>, Error> {
    let count = options.stage_count();
    if count > costs.units.len() {
        let units = costs.units.len();
        return Err(Error::input(format!("cannot make {count} stages: the model has work for {units} at most")));
    }
    let limits: Vec<_> = (0..count).map(|stage| options.of_stage(stage).memory_limit).collect();
    let ends = Balancer::new(costs, &named_cuts(program, costs, &options.cuts)?).cut(&limits);
    let starts = std::iter::once(0).chain(ends.iter().copied());
    Ok(starts.zip(&ends).map(|(start, &end)| start..end).collect())
}

/// The position after the last unit that has part of each node, in order.
fn named_cuts(program: &Program, costs: &Costs, nodes: &[String]) -> Result<Vec<usize>, Error> {
    let mut cuts = IndexSet::new();
    for node in nodes {
        let is_part =
            |&id: &InstructionId| program.instruction(id).sources().iter().any(|source| source.name() == node);
        let fault = match costs.units.iter().rposition(|unit| unit.instructions.iter().any(is_part)) {
            None => "the model has no such node outside branches and loops, or it has been folded away",
            Some(unit) if unit + 1 == costs.units.len() => "nothing is left to do after it",
            Some(unit) if !cuts.insert(unit + 1) => "another cut is at the same place",
            Some(_) => continue,
        };
        return Err(Error::input(format!("cannot cut after node {node:?}: {fault}")));
    }
    cuts.sort_unstable();
    Ok(cuts.into_iter().collect())
}

/// What a stage of these units takes. `own` is its program.
fn describe(whole: &Program, costs: &Costs, range: Range<usize>, own: &Program) -> Stage {
    let units = &costs.units[range.clone()];
    let narrow = |bytes: u64| bytes.try_into().unwrap_or(usize::MAX);
    let weights: IndexSet<usize> = units.iter().flat_map(|unit| &unit.weights).copied().collect();
    let last = units[units.len() - 1].instructions.iter().find_map(|&id| whole.instruction(id).sources().first());
    Stage {
        instructions: own.instructions().filter(|instruction| !matches!(instruction.op(), Op::Constant(_))).count(),
        cost: Duration::from_nanos(units.iter().map(|unit| unit.nanoseconds).fold(0, u64::saturating_add)),
        weight_bytes: narrow(weights.iter().map(|&weight| costs.weights[weight].bytes).fold(0, u64::saturating_add)),
        received_bytes: narrow(costs.crossings[range.start].bytes),
        sent_bytes: narrow(costs.crossings[range.end].bytes),
        last_node: last.cloned(),
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition").field("stages", &self.stages).finish_non_exhaustive()
    }
}
