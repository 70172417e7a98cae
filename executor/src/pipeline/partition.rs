//! A program cut into stages, before any weight is read.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use indexmap::IndexSet;
use oarlock_ir::{InstructionId, Op, Program, Source};
use slotmap::SecondaryMap;

use super::costs::Costs;
use super::cuts::Cutter;
use super::extract::{Piece, Pieces, extract};
use super::splitter::{Named, Splitter, borrowed};
use super::worker::Worker;
use super::{PipelineOptions, batch};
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
    pub(super) pieces: Pieces,
    pub(super) outputs: Vec<Port>,
    pub(super) interface: Interface,
    /// The optimised program, and the stage of each instruction of its root region.
    pub(super) whole: Program,
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    pub(super) homes: Vec<Option<usize>>,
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

    fn cut(model: Model, options: PipelineOptions, sample: Named<'_>) -> Result<Self, Error> {
        let count = options.stage_count();
        check(&options, count)?;
        let (program, interface) = model.into_parts();
        let (splitter, mut program) = Splitter::new(program, &interface, options)?;
        let (options, inputs) = (&splitter.options, splitter.sample(sample)?);
        if let Some(optimized) = run_passes(&program, &options.common, options.places())? {
            program = optimized;
        }
        let costs = Costs::new(&program, &splitter.inference(), inputs);
        if count > costs.units.len() {
            let units = costs.units.len();
            return Err(Error::input(format!("cannot make {count} stages: the model has work for {units} at most")));
        }
        let limits: Vec<_> = (0..count).map(|stage| options.of_stage(stage).memory_limit).collect();
        let ends = Cutter::new(&costs, &named_cuts(&program, &costs, &options.cuts)?).cut(&limits);
        let ranges: Vec<Range<usize>> = [0].iter().chain(&ends).zip(&ends).map(|(&start, &end)| start..end).collect();

        let mut stage_of = SecondaryMap::<InstructionId, usize>::new();
        for (stage, units) in ranges.iter().enumerate() {
            stage_of
                .extend(costs.units[units.clone()].iter().flat_map(|unit| &unit.instructions).map(|&id| (id, stage)));
        }
        let root = program.region(program.root()).instructions();
        let homes: Vec<_> = root.iter().map(|&id| stage_of.get(id).copied()).collect();
        let pieces = extract(&program, &homes, count)?;
        let describe = |(units, piece): (Range<usize>, &Piece)| describe(&program, &costs, units, &piece.program);
        let stages = ranges.into_iter().zip(&pieces.stages).map(describe).collect();
        let mut outputs = output_ports(&program, splitter.variables.hidden_outputs);
        Ok(Self {
            interface: interface.with_outputs(&mut outputs),
            outputs,
            whole: program,
            splitter,
            pieces,
            homes,
            stages,
        })
    }

    /// Each stage's share.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Each stage's program. Values that cross are its inputs and outputs.
    pub fn programs(&self) -> impl ExactSizeIterator<Item = &Program> {
        self.pieces.stages.iter().map(|piece| &piece.program)
    }

    /// Each stage's plan for the first micro-batch of these inputs, which is run through all stages but the last. Only
    /// one stage is compiled at a time.
    pub fn inspect<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Vec<Report>, Error> {
        let loaded = self.splitter.variables.open(options.scope, false)?.loaded;
        let (split, scope) = (self.splitter.split(borrowed(inputs), loaded)?, Scope::new());
        for (name, (tensor, axis)) in self.splitter.names().zip(&split.inputs) {
            let rows = |axis| batch::take_rows(&tensor.view(), axis, split.parts[0].clone());
            scope.set(name, axis.map_or_else(|| tensor.to_tensor(), rows)?)?;
        }
        let count = self.stages.len();
        let report = |(stage, piece): (usize, &Piece)| {
            Worker::new(stage, piece.clone(), &self.splitter.options, count)?.inspect(
                &scope,
                options,
                stage + 1 < count,
            )
        };
        self.pieces.stages.iter().enumerate().map(report).collect()
    }
}

fn check(options: &PipelineOptions, count: usize) -> Result<(), Error> {
    const MOST_STAGES: usize = 512;
    let stray = options.own.keys().find(|&&stage| stage >= count);
    Err(Error::input(match stray {
        _ if !(1..=MOST_STAGES).contains(&count) => {
            format!("a pipeline has from 1 to {MOST_STAGES} stages, not {count}")
        }
        _ if options.micro_batches == 0 || options.credits == 0 => "a pipeline needs a micro-batch and a credit".into(),
        _ if options.cuts.len() >= count => format!("{} cuts are too many for {count} stages", options.cuts.len()),
        Some(stage) => format!("options are given for stage {stage}, but the stages are numbered 0 to {}", count - 1),
        None => return Ok(()),
    }))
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

fn describe(whole: &Program, costs: &Costs, range: Range<usize>, own: &Program) -> Stage {
    let (units, narrow) = (&costs.units[range.clone()], |bytes: u64| bytes.try_into().unwrap_or(usize::MAX));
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
