//! One call of an executor, from its inputs to its results: the context, the root frame and the scope.

#![allow(unsafe_code)]

use std::time::Instant;

use oarlock_ir::{Type, passes};
use oarlock_kernels::Sizes;
use smallvec::SmallVec;

use crate::compile::accelerator::Side;
use crate::front::signature::Inputs;
use crate::run::finite::FiniteCheck;
use crate::run::{Frame, Held, Run, Survey, Watch, Workspace};
use crate::{DeviceTensor, Error, ErrorKind, Executor, Observer, RunOptions};

/// What a call gives: the model's outputs, and the values of the variables that it writes.
#[derive(Default)]
struct Gathered {
    outputs: Vec<DeviceTensor>,
    stored: Vec<DeviceTensor>,
}

impl Executor {
    /// Runs the model, and gives its outputs on one side. A `survey` gives none, and stores nothing.
    pub(crate) fn call(
        &self,
        inputs: &mut Inputs<'_, '_>,
        options: RunOptions<'_>,
        side: Side,
        survey: Option<&mut Survey>,
    ) -> Result<Vec<DeviceTensor>, Error> {
        let compiled = &self.compiled;
        let finite = options.check_finite.then(|| FiniteCheck::new(options.observer));
        let watch = Watch {
            deadline: options.timeout.map(|limit| (Instant::now(), limit)),
            cancellation: options.cancellation,
            observer: finite.as_ref().map(|finite| finite as &dyn Observer).or(options.observer),
            profile: options.profile,
        };
        let scope = self.variables.open(options.scope, survey.is_none())?;
        let _caller = compiled.device.keep_callers_context();
        let mut binding = compiled.contexts.bind();
        let handle = match options.stream {
            None => binding.handle(&compiled.device)?,
            Some(stream) if *stream.device() == compiled.device => binding.switch(stream)?,
            Some(_) => {
                let error = Error::input("the stream belongs to another device than the executor's");
                return Err(error.with_line("make or borrow it through `Executor::device`"));
            }
        };
        let context = binding.context(handle)?;
        let (stream, own_stream, Workspace { team, tables }) = (context.stream, context.own_stream, context.state);

        let (mut frame, mut results) = (tables.take_frame(self.plan.slots.len()), tables.take_frame(0));
        let mut shapes = std::mem::take(&mut tables.input_shapes);
        let attempt = || {
            // SAFETY: the frame is cleared below, or dropped by a panic, while the inputs are still borrowed.
            unsafe { self.signature.admit(inputs, &scope.loaded, stream, &mut frame) }?;
            shapes.clear();
            for (port, value) in self.signature.inputs.iter().zip(frame.iter().flatten()) {
                shapes.push(value.shaped.shape.clone());
                finite.as_ref().map_or(Ok(()), |finite| finite.check_input(&port.name, &value.view()))?;
            }
            watch.check()?;
            let seed = options.seed.unwrap_or(compiled.options.seed);
            let gathered = team.lead(|crew| {
                let mut run = Run { compiled, tables, stream, own_stream, crew, watch, survey, owned: [0; 2] };
                let outcome = run.region(&self.plan, &mut frame, seed, &mut results);
                let outcome = outcome.and_then(|()| self.gather(&mut run, &mut results, side, scope.writer.is_some()));
                // A kernel that was queued before the host met an error would have been the first to fail on the CPU.
                run.check_device().and(outcome)
            });
            let gathered = gathered.map_err(|error| self.explain(error, &shapes))?;
            watch.check()?;
            let named = self.signature.output_names.iter().map(String::as_str).zip(&gathered.outputs);
            finite.as_ref().map_or(Ok(()), |finite| finite.check_named(named))?;
            Ok::<_, Error>(gathered)
        };
        let outcome = attempt();
        tables.input_shapes = shapes;
        tables.return_frame(results);
        tables.return_frame(frame);
        compiled.end_run(tables, stream);
        let Gathered { outputs, stored } = outcome?;
        if let Some(writer) = scope.writer {
            writer.commit(stored);
        }
        Ok(outputs)
    }

    /// Variables stay where the executor runs. One that is an output on that side too is shared, not copied.
    fn gather(&self, run: &mut Run<'_>, results: &mut Frame, side: Side, stores: bool) -> Result<Gathered, Error> {
        let (program, home) = (&self.compiled.program, self.compiled.target.home());
        let (shown, mut gathered) = (self.signature.output_names.len(), Gathered::default());
        let written = if stores { &self.variables.outputs[..] } else { &[] };
        let id = |position: usize| program.outputs()[position].value;

        for &position in written {
            run.bring(Held::at_mut(results, position), id(position), home)?;
        }
        gathered.outputs.reserve_exact(shown);
        for (position, value) in results.iter_mut().flatten().take(shown).enumerate() {
            gathered.outputs.push(run.hand_over(value, id(position), side)?);
        }
        let mut handed = SmallVec::<[usize; 4]>::new();
        for &position in written {
            let earlier = handed.iter().position(|&other| other == position).map(|index| &gathered.stored[index]);
            let value = match gathered.outputs.get(position).filter(|_| side == home).or(earlier) {
                Some(shared) => shared.clone(),
                None => run.hand_over(Held::at_mut(results, position), id(position), home)?,
            };
            gathered.stored.push(value);
            handed.push(position);
        }
        Ok(gathered)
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
        let ports = self.signature.inputs.iter().zip(shapes);
        let given: Vec<_> = ports.map(|(port, shape)| format!("{} {shape:?}", port.name.escape_debug())).collect();
        error.with_line(format!("inputs were: {}", given.join(", ")))
    }
}
