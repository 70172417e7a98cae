//! The executor, which takes a program through every phase.

mod admit;
mod call;
mod values;

use std::fmt;
use std::sync::{Arc, Mutex};

use indexmap::IndexSet;
use oarlock_device::sim::Simulator;
use oarlock_device::{CallersContext, ContextPool, Device, Place};
use oarlock_ir::{Op, Program};
use oarlock_kernels::Team;
use smallvec::SmallVec;

use crate::base::threads::{lock, start_pool};
use crate::compile::accelerator::{Accelerator, Side, Target};
use crate::compile::{Piece, RegionPlan};
use crate::front::signature::Signature;
use crate::optimize::variables::Variables;
use crate::optimize::{detect, prepare, run_passes};
use crate::run::compiled::Compiled;
use crate::run::{Memory, Survey, Tables, Workspace};
use crate::weights::Weights;
use crate::{
    DeviceTensor, Error, ErrorKind, Input, Options, Outputs, Port, Report, RunOptions, Statistics, Tensor, TensorView,
};

/// A compiled model. Any number of threads may run it at once, and they share its weights.
pub struct Executor {
    pub(crate) compiled: Compiled,
    pub(crate) plan: RegionPlan,
    /// The program before it was optimised, so that a size that does not fit is reported in the model's own terms.
    pub(crate) original: Option<Program>,
    pub(crate) signature: Signature,
    pub(crate) variables: Variables,
    caller: CallersContext,
}

/// Dropping kernels and handles makes the GPU's context current. An executor's last field undoes that.
impl Drop for Executor {
    fn drop(&mut self) {
        self.caller = self.compiled.device.keep_callers_context();
    }
}

fn new_contexts(threads: usize) -> Result<ContextPool<Workspace>, Error> {
    let workers = start_pool(threads, "oarlock")?.map(Arc::new);
    Ok(ContextPool::new(move |_| Ok(Workspace { team: Team::new(workers.clone()), tables: Tables::default() })))
}

impl Executor {
    /// Takes a program through every phase before the run.
    fn compile(program: Program, options: Options) -> Result<Self, Error> {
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
        let contexts = new_contexts(machine.threads())?;
        let device = match (&options.shared_device, options.place) {
            (Some(shared), _) => shared.clone(),
            (None, Place::Sim) => Simulator::new(options.seed).device().clone(),
            (None, place) => Device::open(place)?,
        };
        let _caller = device.keep_callers_context();
        let (accelerator, target) = (Accelerator::open(&device, &options)?, Target(device.place()));
        let bound = (program.inputs().iter())
            .filter(|input| input.default.is_some() && !options.overridable.contains(&input.name))
            .map(|input| input.name.clone())
            .collect();
        let ((mut program, variables), mut original) = (prepare(program, &options)?, None);
        if let Some(optimized) = run_passes(&program, &options, [options.place])? {
            original.insert(std::mem::replace(&mut program, optimized)).forget_weights();
        }

        let plan = RegionPlan::new(&program, &program.count_reads(), target)?;
        if !options.allow_host {
            plan.refuse_host_kernels(&program, target)?;
        }
        let mut memories = Vec::new();
        let sides = [(Side::Host, Device::open(Place::Cpu)?), (Side::Device, device.clone())];
        for (side, device) in sides.into_iter().take(target.home() as usize + 1) {
            let limit = options.memory_limit.filter(|_| side == target.home());
            let packer = Some(&machine).filter(|_| target.uses_cpu_kernels(side));
            let weights = Weights::load(&program, (&plan, side), packer, &device, limit)?;
            memories.push(Memory::new(device, weights, limit));
        }
        let signature = Signature::new(&program, bound, variables.hidden)?;
        program.forget_weights();
        let misses = Mutex::default();
        let compiled = Compiled {
            contexts,
            program,
            machine,
            options,
            target,
            memories,
            accelerator,
            device,
            runs: Default::default(),
            misses,
        };
        Ok(Self { compiled, plan, original, signature, variables, caller: CallersContext::default() })
    }

    /// Gives it new threads in a child process, which inherits none from `fork`. The weights stay shared with the
    /// parent. The old threads are forgotten and not stopped, since stopping takes locks that they may have held.
    pub fn restart_after_fork(&mut self) -> Result<(), Error> {
        let contexts = new_contexts(self.compiled.machine.threads())?;
        self.compiled.contexts.for_each_idle(|workspace, _| workspace.tables = Tables::default());
        std::mem::forget(std::mem::replace(&mut self.compiled.contexts, contexts));
        Ok(())
    }

    /// The inputs, in the model's order.
    pub fn inputs(&self) -> &[Port] {
        &self.signature.inputs[..self.signature.own_inputs]
    }

    /// The device that it runs on, which makes and borrows the streams that it takes.
    pub fn device(&self) -> &Device {
        &self.compiled.device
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
        let tensors = self.call(&mut self.signature.positioned(inputs), options, Side::Host, None)?;
        Ok(Outputs { names: self.signature.output_names.clone(), tensors: tensors.into_iter().map(Tensor).collect() })
    }

    /// Queues a run whose inputs may be on the device already, and whose outputs stay there. Each output carries the event
    /// at which it is ready.
    ///
    /// The host may wait for the upload of an input of its own. Otherwise it waits only where it needs a value: for a
    /// size or a condition, for an instruction of its own, and, at the end, to learn whether an index was out of range or
    /// an integer was divided by zero. A model that has no such instruction returns with its work still queued.
    pub fn queue<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs<DeviceTensor>, Error> {
        let tensors = self.call(&mut self.signature.positioned(inputs), options, self.compiled.target.home(), None)?;
        Ok(Outputs { names: self.signature.output_names.clone(), tensors })
    }

    /// The plan for these inputs. The model runs once on a device or if sizes depend on data, and otherwise not at all.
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
        let plan_only = self.compiled.accelerator.is_none() && matches!(self.plan.pieces[..], [(Piece::Segment(_), _)]);
        let mut survey = Survey::new(plan_only);
        self.call(&mut self.signature.positioned(inputs), options, Side::Host, Some(&mut survey))?;
        Ok(survey.report(&self.compiled))
    }

    /// The executor's memory and caches now.
    pub fn statistics(&self) -> Statistics {
        let (compiled, mut arenas, mut cached_plans) = (&self.compiled, 0, 0);
        compiled.contexts.for_each_idle(|workspace, _| {
            arenas += workspace.tables.arenas.iter().map(|arena| arena.capacity()).sum::<usize>()
        });
        self.plan.for_each_segment(&mut |segment| cached_plans += segment.cache.count());
        let (plan_misses, last_miss) = lock(&self.compiled.misses).clone();
        let pools: SmallVec<[_; 2]> = compiled.memories.iter().map(|memory| memory.pool.statistics()).collect();
        let leased: usize = pools.iter().map(|pool| pool.live_bytes).sum();
        // Another run may have freed idle arenas since they were counted.
        let arenas = arenas.min(leased);
        Statistics {
            weight_bytes: compiled.weight_bytes(),
            live_bytes: leased - arenas,
            idle_bytes: pools.iter().map(|pool| pool.cached_bytes).sum::<usize>() + arenas,
            cached_plans,
            plan_misses,
            last_miss,
        }
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor")
            .field("inputs", &self.inputs())
            .field("outputs", &self.signature.outputs)
            .finish_non_exhaustive()
    }
}
