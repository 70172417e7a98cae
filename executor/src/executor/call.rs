//! One call of an executor, from its inputs to its results: the scope, the context and the root frame.

#![allow(unsafe_code)]

use oarlock_device::{Binding, Context, Stream};
use oarlock_ir::Type;
use oarlock_kernels::Sizes;
use smallvec::SmallVec;

use super::admit::Sources;
use super::explain::{blame_original, inputs_line, with_inputs};
use super::selection::Selection;
use crate::front::scope::{Variable, Writer};
use crate::front::signature::Inputs;
use crate::hardware::{PerSide, Side};
use crate::memory::{RunEnd, Verdicts};
use crate::optimize::variables::OpenScope;
use crate::run::finite::FiniteCheck;
use crate::run::{ContextState, Deadline, Frame, Inspection, Monitor, OpenCaches, Run, Targets, Values, filled};
use crate::{DeviceTensor, Error, ErrorKind, Executor, Observer, Outputs, RunOptions};

/// What a call gives: the outputs that it returns, and the values of the variables that it writes.
#[derive(Default)]
struct Gathered {
    outputs: Vec<DeviceTensor>,
    stored: Vec<Variable>,
}

impl Gathered {
    /// Whether all of it is outputs on a device. A run that stores a variable must know first that it has not failed.
    fn can_carry_errors(&self) -> bool {
        self.stored.is_empty()
            && !self.outputs.is_empty()
            && self.outputs.iter().all(|output| output.storage.is_on_device())
    }
}

/// What one call is asked to do.
struct Job<'a> {
    monitor: Monitor<'a>,
    finite: Option<&'a FiniteCheck<'a>>,
    /// It has one if it stores its variables.
    writer: Option<&'a Writer<'a>>,
    selection: &'a Selection,
    targets: &'a Targets<'a>,
    seed: u64,
    /// Where the outputs are wanted.
    side: Side,
}

/// The lists that a call borrows from its workspace.
struct Lists {
    /// The root frame.
    slots: Values,
    results: Values,
    input_shapes: Vec<Sizes>,
}

impl Executor {
    /// Runs the model, and gives its outputs on one side. With an `inspection`, it stores no variable.
    pub(crate) fn call(
        &self,
        inputs: &mut Inputs<'_, '_>,
        targets: &Targets<'_>,
        options: RunOptions<'_>,
        side: Side,
        inspection: Option<&mut Inspection>,
    ) -> Result<Outputs<DeviceTensor>, Error> {
        let _timer = options.profile.map(|profile| profile.time_run());
        let finite = options.check_finite.then(|| FiniteCheck::new(options.observer));
        let monitor = Monitor {
            deadline: options.timeout.map(Deadline::from_now),
            cancellation: options.cancellation,
            observer: finite.as_ref().map(|finite| finite as &dyn Observer).or(options.observer),
            profile: options.profile,
        };
        let OpenScope { mut loaded, writer } = self.variables.open(options.scope, inspection.is_none())?;
        let selection = self.select(options.outputs, targets, writer.is_some())?;
        let seed = options.seed.unwrap_or(self.runtime.planner.options.seed);
        let job = Job {
            monitor,
            finite: finite.as_ref(),
            writer: writer.as_ref(),
            selection: &selection,
            targets,
            seed,
            side,
        };
        let sources = Sources { given: inputs, targets, loaded: &mut self.variables.inputs().zip(&mut loaded) };

        let _caller = self.device().keep_callers_context();
        let mut binding = self.runtime.contexts.bind();
        let mut context = self.lease_context(&mut binding, options.stream)?;
        let end = RunEnd::of(context.stream);
        let workspace = &mut context.state.workspace;
        let mut lists = Lists {
            slots: workspace.take_values(selection.variant.compiled.root.slots.len()),
            results: workspace.take_values(0),
            input_shapes: std::mem::take(&mut workspace.input_shapes),
        };
        // SAFETY: the root frame is cleared below, or dropped by a panic, while the inputs and the scope are borrowed.
        let outcome = unsafe { self.attempt(sources, &job, &mut context, &end, &mut lists, inspection) };
        let workspace = &mut context.state.workspace;
        workspace.input_shapes = lists.input_shapes;
        workspace.return_values(lists.results);
        workspace.return_values(lists.slots);
        drop(end);
        self.runtime.end_run(workspace, context.stream);

        let Gathered { outputs, stored } = outcome?;
        if let Some(writer) = writer {
            writer.commit(stored);
        }
        Ok(Outputs { names: selection.names.clone(), tensors: outputs })
    }

    /// A context whose work goes to the caller's stream, or else to its own.
    fn lease_context<'a>(
        &self,
        binding: &'a mut Binding<'_, ContextState>,
        stream: Option<&Stream>,
    ) -> Result<Context<'a, ContextState>, Error> {
        let handle = match stream {
            None => binding.handle(self.device())?,
            Some(stream) if stream.device() == self.device() => binding.switch(stream)?,
            Some(_) => {
                let error = Error::input("the stream belongs to another device than the executor's");
                return Err(error.with_line("make or borrow it through `Executor::device`"));
            }
        };
        Ok(binding.context(handle)?)
    }

    /// The part of a call that can fail while the root frame holds values.
    ///
    /// # Safety
    /// The lists must be cleared while the sources and the executor are still borrowed.
    unsafe fn attempt(
        &self,
        sources: Sources<'_, '_, '_>,
        job: &Job<'_>,
        context: &mut Context<'_, ContextState>,
        end: &RunEnd,
        lists: &mut Lists,
        inspection: Option<&mut Inspection>,
    ) -> Result<Gathered, Error> {
        let variant = &job.selection.variant;
        // An observer is shown dense tensors, so its run works on copies of the caches.
        let appender = job.writer.filter(|_| job.monitor.observer.is_none());
        let mut caches = OpenCaches::new(&variant.compiled.appends, appender, context.stream);
        // SAFETY: `admit` asks of the root frame just what this method's contract gives.
        unsafe { self.signature.admit(sources, &mut caches, context.stream, end, &mut lists.slots) }?;
        lists.input_shapes.clear();
        let mut inherited = Verdicts::default();
        for (port, value) in self.signature.inputs.iter().zip(lists.slots.iter().flatten()) {
            lists.input_shapes.push(value.shaped.shape.clone());
            if let Some(verdicts) = value.verdicts() {
                inherited.inherit(verdicts);
            }
            if let Some(finite) = job.finite {
                finite.check_input(&port.name, &value.view())?;
            }
        }
        if job.monitor.observer.is_some() {
            inherited.wait()?;
        }
        job.monitor.check()?;

        let ContextState { team, workspace } = &mut *context.state;
        team.lead(|crew| {
            let mut run = Run {
                runtime: &self.runtime,
                plans: &variant.plans,
                caches,
                targets: job.targets,
                workspace,
                stream: context.stream,
                own_stream: context.own_stream,
                end,
                inherited,
                crew,
                monitor: job.monitor,
                inspection,
                owned_bytes: PerSide::default(),
                freed_bytes: None,
            };
            let frame = Frame::from_slice_mut(&mut lists.slots);
            let outcome = run.run_region(&variant.compiled.root, frame, job.seed, &mut lists.results);
            let outcome = outcome.and_then(|()| self.gather(&mut run, &mut lists.results, job));
            let gathered = match outcome {
                Ok(gathered) if gathered.can_carry_errors() => {
                    self.leave_errors(&mut run, gathered, &lists.input_shapes)?
                }
                // A kernel that was queued before the host met an error would have been the first to fail on the CPU.
                outcome => {
                    let outcome = run.check_device().and(outcome);
                    // An earlier run's error names that run's inputs.
                    run.check_inputs()?;
                    outcome.map_err(|error| self.explain(error, &lists.input_shapes))?
                }
            };
            self.conclude(job, &gathered)?;
            run.caches.keep_changes();
            Ok(gathered)
        })
    }

    /// Leaves it to a queued run's outputs to say whether its kernels have failed.
    fn leave_errors(&self, run: &mut Run<'_>, gathered: Gathered, shapes: &[Sizes]) -> Result<Gathered, Error> {
        let names = self.signature.inputs.iter().map(|port| port.name.as_str());
        let verdicts =
            run.check_device_later(|| (!shapes.is_empty()).then(|| inputs_line(names, &self.input_types(shapes))))?;
        if !verdicts.is_empty() {
            gathered.outputs.iter().for_each(|output| output.storage.set_verdicts(&verdicts));
        }
        Ok(gathered)
    }

    fn input_types(&self, shapes: &[Sizes]) -> SmallVec<[Type; 4]> {
        self.signature.inputs.iter().zip(shapes).map(|(port, shape)| Type::fixed(port.ty.dtype(), shape)).collect()
    }

    /// The last checks, after which a call cannot fail.
    fn conclude(&self, job: &Job<'_>, gathered: &Gathered) -> Result<(), Error> {
        job.monitor.check()?;
        let Some(finite) = job.finite else { return Ok(()) };
        for (output, target) in job.targets.iter() {
            // SAFETY: the run's kernels have ended.
            finite.check_output(&self.signature.output_names[output], &unsafe { target.view() })?;
        }
        finite.check_named(job.selection.names.iter().map(String::as_str).zip(&gathered.outputs))
    }

    /// Turns the root region's results into tensors. Variables stay where the executor runs. One that is an output on
    /// that side too is shared, not copied.
    fn gather(&self, run: &mut Run<'_>, results: &mut Values, job: &Job<'_>) -> Result<Gathered, Error> {
        let mut gathered = Gathered::default();
        // An inspection that only plans has no results.
        if results.is_empty() {
            return Ok(gathered);
        }
        run.fill_targets(results)?;
        let planner = &self.runtime.planner;
        let home = planner.hardware.home();
        let value_id = |position: usize| planner.program.outputs()[position].value;
        let written = if job.writer.is_some() { &self.variables.written_outputs[..] } else { &[] };

        // An output may be the only copy of a variable, so variables get theirs before outputs are taken away.
        let mut stored = Vec::with_capacity(written.len());
        for (variable, &position) in written.iter().enumerate() {
            let value = filled(results[position].as_mut());
            let mut prefix = run.caches.prefix_of(value);
            if prefix.is_none() {
                match job.selection.variant.compiled.appends.cache_of_variable(variable) {
                    Some(cache) => prefix = run.store_as_cache(value, cache)?,
                    None => run.bring(value, value_id(position), home)?,
                }
            }
            stored.push(prefix.map(Variable::Cache));
        }

        let returned = &job.selection.returned;
        gathered.outputs.reserve_exact(job.selection.names.len());
        for position in (0..returned.len()).filter(|&position| returned[position]) {
            gathered.outputs.push(run.hand_over(filled(results[position].as_mut()), value_id(position), job.side)?);
        }
        for (variable, &position) in written.iter().enumerate() {
            if stored[variable].is_some() {
                continue;
            }
            let is_tensor_of_same =
                |&earlier: &usize| written[earlier] == position && matches!(stored[earlier], Some(Variable::Tensor(_)));
            stored[variable] = if job.side == home && returned.get(position) == Some(&true) {
                let index = job.selection.names.get_index_of(&self.signature.output_names[position]);
                Some(Variable::Tensor(gathered.outputs[filled(index)].clone()))
            } else if let Some(earlier) = (0..variable).find(is_tensor_of_same) {
                stored[earlier].clone()
            } else {
                Some(Variable::Tensor(run.hand_over(filled(results[position].as_mut()), value_id(position), home)?))
            };
        }
        gathered.stored = stored.into_iter().map(filled).collect();
        Ok(gathered)
    }

    /// Puts the error of an instruction, or of memory, in the terms of the model and of the call's inputs.
    fn explain(&self, mut error: Error, shapes: &[Sizes]) -> Error {
        if !matches!(error.kind(), ErrorKind::Instruction | ErrorKind::Memory) || shapes.is_empty() {
            return error;
        }
        let ports = &self.signature.inputs;
        let types = self.input_types(shapes);
        if error.kind() == ErrorKind::Instruction
            && let Some(original) = &self.original
            && let Some(blamed) = blame_original(original, &types)
        {
            error = blamed;
        }
        with_inputs(error, ports.iter().map(|port| port.name.as_str()), &types)
    }
}
