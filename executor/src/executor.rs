//! The front door: compiling a program, and running it.

#![allow(unsafe_code)]

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use indexmap::IndexSet;
use oarlock_device::{Device, Place};
use oarlock_ir::{Op, Program, Type, passes};
use oarlock_kernels::{Machine, Sizes, Team};
use smallvec::SmallVec;

use crate::compile::{Piece, RegionPlan, Weights};
use crate::finite::FiniteCheck;
use crate::model::{bind_defaults, detect, run_passes};
use crate::run::{Frame, Held, Memory, Run, Survey, Tables, Watch, Workspace};
use crate::signature::{Inputs, Signature};
use crate::{
    Error, ErrorKind, Observer, Options, Outputs, Port, Report, RunOptions, Statistics, Tensor, TensorView, read_model,
};

/// Everything that runs and specialisations share.
pub(crate) struct Compiled {
    /// Its large constants are only shapes: their elements are in `weights`.
    pub program: Program,
    pub weights: Weights,
    pub machine: Machine,
    pub options: Options,
    pub memory: Memory,
    misses: Mutex<(u64, Option<String>)>,
}

impl Compiled {
    pub fn note_miss(&self, reason: Option<String>) {
        let (count, last) = &mut *self.misses.lock().unwrap_or_else(PoisonError::into_inner);
        (*count, *last) = (*count + 1, reason.or(last.take()));
    }
}

/// A compiled model. Any number of threads may run it at once, and they share its weights.
pub struct Executor {
    compiled: Compiled,
    plan: RegionPlan,
    /// The program before it was optimised, so that a size that does not fit is reported in the model's own terms.
    original: Option<Program>,
    signature: Signature,
}

fn start_workers(threads: usize) -> Result<Option<Arc<rayon::ThreadPool>>, Error> {
    const MOST_THREADS: usize = 1024;
    if threads > MOST_THREADS {
        return Err(Error::new(
            ErrorKind::Input,
            format!("{threads} threads are more than the limit of {MOST_THREADS}"),
        ));
    }
    let builder =
        rayon::ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(|index| format!("oarlock-{}", index + 1));
    let pool = (threads > 1).then(|| builder.build().map(Arc::new)).transpose();
    pool.map_err(|cause| Error::new(ErrorKind::Input, format!("cannot start {threads} threads: {cause}")))
}

impl Executor {
    /// Reads and compiles a model, as [`read_model`](crate::read_model) takes it. Its files are not used afterwards.
    pub fn load(path: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        Self::new(read_model(path, &options)?, options)
    }

    /// Compiles a program.
    pub fn new(program: Program, options: Options) -> Result<Self, Error> {
        let unregistered: IndexSet<&str> = (program.instructions())
            .filter_map(
                |instruction| if let Op::Custom(call) = instruction.op() { Some(call.name.as_str()) } else { None },
            )
            .filter(|name| !options.kernels.contains_key(*name))
            .collect();
        if !unregistered.is_empty() {
            return Err(Error::new(ErrorKind::Model, format!("no kernel is registered for {unregistered:?}")));
        }
        let machine =
            detect(options.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)))?;
        let workers = start_workers(machine.threads())?;
        let bound = (program.inputs().iter())
            .filter(|input| input.default.is_some() && !options.overridable.contains(&input.name))
            .map(|input| input.name.clone())
            .collect();
        let (mut program, mut original) = (bind_defaults(program, &options)?, None);
        if options.optimize {
            let optimized = run_passes(&program)?;
            original.insert(std::mem::replace(&mut program, optimized)).forget_weights();
        }

        let device = Device::open(Place::Cpu).map_err(|cause| Error::new(ErrorKind::Input, cause))?;
        let plan = RegionPlan::new(&program, &program.count_reads())?;
        let weights = Weights::load(&program, &plan, &machine, &device, options.memory_limit)?;
        let signature = Signature::new(&program, bound)?;
        program.forget_weights();
        let contexts = oarlock_device::ContextPool::new(move |_| {
            Ok(Workspace { team: Team::new(workers.clone()), tables: Tables::default() })
        });
        let memory = Memory::new(device, options.memory_limit.map(|limit| limit - weights.byte_count()), contexts);
        let compiled = Compiled { program, weights, machine, options, memory, misses: Mutex::default() };
        Ok(Self { compiled, plan, original, signature })
    }

    /// The inputs, in the model's order.
    pub fn inputs(&self) -> &[Port] {
        &self.signature.inputs
    }

    /// The outputs, in the model's order.
    pub fn outputs(&self) -> &[Port] {
        &self.signature.outputs
    }

    /// Runs the model on named inputs, which are borrowed and not copied.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Outputs, Error> {
        self.run_with(inputs, RunOptions::default())
    }

    /// The same, with a deadline, an observer or other options.
    pub fn run_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        self.call(&mut self.signature.positioned(inputs), options, None)
    }

    /// The plan for these inputs. The model runs once if sizes depend on data, and otherwise not at all.
    pub fn inspect<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Report, Error> {
        self.inspect_with(inputs, RunOptions::default())
    }

    /// The same, with a deadline or other options for that run.
    pub fn inspect_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Report, Error> {
        let plan_only = matches!(self.plan.pieces[..], [(Piece::Segment(_), _)]);
        let mut survey = Survey { plan_only, ..Survey::default() };
        self.call(&mut self.signature.positioned(inputs), options, Some(&mut survey))?;
        let (program, plans) = (&self.compiled.program, || survey.plans.values());
        Ok(Report {
            instructions: program
                .instructions()
                .filter(|instruction| !matches!(instruction.op(), Op::Constant(_)))
                .count(),
            weight_bytes: self.compiled.weights.byte_count(),
            arena_bytes: plans().map(|plan| plan.arena_bytes).max().unwrap_or(0),
            lower_bound_bytes: plans().map(|plan| plan.lower_bound_bytes).max().unwrap_or(0),
            pooled_bytes: survey.pooled_bytes,
            segments: plans().len(),
            lanes: plans().map(|plan| plan.lanes.len()).max().unwrap_or(1),
            steps: plans().flat_map(|plan| plan.order.iter().map(|&step| plan.describe_step(program, step))).collect(),
        })
    }

    /// The executor's memory and caches now.
    pub fn statistics(&self) -> Statistics {
        let (memory, mut arenas, mut cached_plans) = (&self.compiled.memory, 0, 0);
        memory.contexts.for_each_idle(|workspace, _| {
            arenas += workspace.tables.arena.as_ref().map_or(0, |arena| arena.capacity())
        });
        self.plan.for_each_segment(&mut |segment| cached_plans += segment.cache.count());
        let (plan_misses, last_miss) = self.compiled.misses.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let pool = memory.pool.statistics();
        Statistics {
            weight_bytes: self.compiled.weights.byte_count(),
            live_bytes: pool.live_bytes.saturating_sub(arenas),
            idle_bytes: pool.cached_bytes + arenas,
            cached_plans,
            plan_misses,
            last_miss,
        }
    }

    fn call(
        &self,
        inputs: &mut Inputs<'_, '_>,
        options: RunOptions<'_>,
        survey: Option<&mut Survey>,
    ) -> Result<Outputs, Error> {
        let compiled = &self.compiled;
        let finite = options.check_finite.then(|| FiniteCheck::new(options.observer));
        let watch = Watch {
            deadline: options.timeout.map(|limit| (Instant::now(), limit)),
            cancellation: options.cancellation,
            observer: finite.as_ref().map(|finite| finite as &dyn Observer).or(options.observer),
            profile: options.profile,
        };
        let device_failed = |cause| Error::new(ErrorKind::Memory, cause);
        let mut binding = compiled.memory.contexts.bind();
        let handle = binding.handle(&compiled.memory.pool.allocator().0).map_err(device_failed)?;
        let Workspace { team, tables } = binding.context(handle).map_err(device_failed)?.state;

        let (mut frame, mut results) = (tables.take_frame(self.plan.slots.len()), tables.take_frame(0));
        let mut shapes = std::mem::take(&mut tables.input_shapes);
        let attempt = || {
            // SAFETY: the frame is cleared below, or dropped by a panic, while the inputs are still borrowed.
            unsafe { self.signature.admit(inputs, &mut frame) }?;
            shapes.clear();
            for (port, value) in self.signature.inputs.iter().zip(frame.iter().flatten()) {
                shapes.push(value.shaped.shape.clone());
                finite.as_ref().map_or(Ok(()), |finite| finite.check_input(&port.name, &value.view()))?;
            }
            watch.check()?;
            let seed = options.seed.unwrap_or(compiled.options.seed);
            team.lead(|crew| {
                Run { compiled, tables, crew, watch, survey, owned: 0 }.region(
                    &self.plan,
                    &mut frame,
                    seed,
                    &mut results,
                )
            })
            .map_err(|error| self.explain(error, &shapes))?;
            watch.check()?;
            let outputs = self.collect(&mut results)?;
            finite.as_ref().map_or(Ok(()), |finite| finite.check_outputs(&outputs))?;
            Ok(outputs)
        };
        let outcome = attempt();
        tables.input_shapes = shapes;
        tables.return_frame(results);
        tables.return_frame(frame);
        outcome
    }

    fn collect(&self, results: &mut Frame) -> Result<Outputs, Error> {
        let mut tensors = Vec::with_capacity(results.len());
        for (shaped, buffer) in results.drain(..).flatten().map(Held::into_parts) {
            tensors.push(match buffer {
                Some(block) => Tensor::from_block(shaped.dtype, shaped.shape, self.compiled.memory.lend_out(block)),
                None => Tensor::from_bytes(shaped.dtype, &shaped.shape, &[])?,
            });
        }
        Ok(Outputs { names: self.signature.output_names.clone(), tensors })
    }

    /// Adds the inputs' shapes to an instruction's error. If those shapes alone break a node of the original program,
    /// that node is named rather than whatever it was fused into.
    fn explain(&self, error: Error, shapes: &[Sizes]) -> Error {
        if !matches!(error.kind(), ErrorKind::Instruction | ErrorKind::Memory) || shapes.is_empty() {
            return error;
        }
        let types: SmallVec<[Type; 4]> =
            self.signature.inputs.iter().zip(shapes).map(|(port, shape)| Type::fixed(port.ty.dtype(), shape)).collect();
        let original = self.original.as_ref().filter(|_| error.kind() == ErrorKind::Instruction);
        let error = match original.map(|original| passes::narrow_inputs(original, &types)) {
            Some(Err(oarlock_ir::Error::Rule { node, cause, .. })) => Error::in_node(&node, cause),
            _ => error,
        };
        let given: Vec<_> = self
            .signature
            .inputs
            .iter()
            .zip(shapes)
            .map(|(port, shape)| format!("{} {shape:?}", port.name.escape_debug()))
            .collect();
        error.with_line(format!("inputs were: {}", given.join(", ")))
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor")
            .field("inputs", &self.signature.inputs)
            .field("outputs", &self.signature.outputs)
            .finish_non_exhaustive()
    }
}
