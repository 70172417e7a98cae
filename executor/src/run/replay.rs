//! Replays a plan on the host: a flat loop over its steps, or one such loop for each lane.
//!
//! This is the path that every instruction of every run takes. It allocates nothing, and takes no lock.

#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::time::Instant;

use oarlock_ir::Program;
use oarlock_kernels::{Bytes, Call, Crew};

use super::lanes::Cursors;
use super::{FrameValue, Monitor, Run};
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::specialize::{Plan, Step, StepId, Stretch};
use crate::{Error, Observer, TensorView};

struct Replay<'a> {
    program: &'a Program,
    plan: &'a Plan,
    /// The memory at each of the plan's addresses.
    ranges: &'a [Bytes],
    monitor: Monitor<'a>,
    seed: u64,
}

impl Run<'_> {
    /// `values` are those that enter the segment and then those that leave it. The arena is large enough.
    pub(super) fn replay<'a>(
        &mut self,
        plan: &Plan,
        values: impl Iterator<Item = &'a FrameValue>,
        seed: u64,
    ) -> Result<(), Error> {
        let program = self.program();
        let arena = self.workspace.arenas.host.bytes();
        assert!(arena.length >= plan.arena_bytes, "the arena is too small");
        let literals = plan.literals.as_ptr().expose_provenance();
        let values = values.map(|value| value.bytes(Side::Host).start.expose_provenance());
        let ranges = self.workspace.resolved.resolve(plan, arena.start.expose_provenance(), literals, values);

        let replay = Replay { program, plan, ranges, monitor: self.monitor, seed };
        if let [stretches] = &plan.lanes.raw[..] {
            let crew = if plan.wants_help { self.crew } else { Crew::ALONE };
            return stretches.iter().try_for_each(|stretch| replay.run_stretch(stretch, crew));
        }
        replay.run_lanes(&mut self.workspace.cursors, self.crew)
    }
}

impl Replay<'_> {
    /// A thread that finds no lane to run helps with the kernels of the others.
    fn run_lanes(&self, cursors: &mut Cursors, crew: Crew<'_>) -> Result<(), Error> {
        let progress = cursors.start(&self.plan.lanes);
        crew.cooperate(self.plan.lanes.len(), |crew| {
            let has_progressed = progress.take_turn(crew.member(), |stretch| self.run_stretch(stretch, crew));
            // A cancellation's condition may be one that only the caller's thread can see.
            if !has_progressed && crew.member() == 0 {
                progress.stop_unless(|| self.monitor.check());
            }
            if progress.is_over() { None } else { Some(has_progressed) }
        });
        progress.finish()
    }

    fn run_stretch(&self, stretch: &Stretch, crew: Crew<'_>) -> Result<(), Error> {
        self.monitor.check()?;
        let is_watched = self.monitor.observer.is_some() || self.monitor.profile.is_some();
        let steps = self.plan.steps[stretch.steps.clone()].iter().enumerate();
        if is_watched {
            for (position, step) in steps {
                self.run_watched_step(stretch.steps.start + position, step, crew)?;
            }
        } else {
            for (position, step) in steps {
                self.run_step(stretch.steps.start + position, step, crew)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn run_step(&self, id: StepId, step: &Step, crew: Crew<'_>) -> Result<(), Error> {
        let memory = step.memory(self.ranges);
        // SAFETY: the guards held, so each range has the layout that the kernel was prepared for. The memory plan keeps
        // what a step writes apart from everything that is live beside it, on any lane.
        let call = unsafe { Call::new(memory.inputs, memory.outputs, *memory.scratch, crew, self.seed) };
        if step.is_long {
            return self.run_long_step(id, step, call);
        }
        step.kernel.run(&call).map_err(|cause| self.failure(id, cause))
    }

    /// Lets the kernel stop early. The first reason to stop is kept, since a cancellation's condition need not go on holding.
    #[cold]
    fn run_long_step(&self, id: StepId, step: &Step, call: Call<'_>) -> Result<(), Error> {
        let reason = OnceLock::new();
        let must_stop = || {
            if reason.get().is_none()
                && let Err(error) = self.monitor.check()
            {
                reason.get_or_init(|| error);
            }
            reason.get().is_some()
        };
        let outcome = step.kernel.run(&call.until(&must_stop));
        match reason.into_inner() {
            Some(error) => Err(error),
            None => outcome.map_err(|cause| self.failure(id, cause)),
        }
    }

    fn run_watched_step(&self, id: StepId, step: &Step, crew: Crew<'_>) -> Result<(), Error> {
        if let Some(shown) = &self.plan.details[id].shown
            && let Some(observer) = self.monitor.observer
        {
            return self.show(id, shown, observer);
        }
        let start = Instant::now();
        self.run_step(id, step, crew)?;
        let duration = start.elapsed();
        if let Some(profile) = self.monitor.profile {
            profile.add(self.plan.describe_step(self.program, id), crew.member(), start, duration);
        }
        Ok(())
    }

    /// Shows a marker step's inputs, which are an instruction's results, to the observer.
    fn show(&self, id: StepId, shown: &[Shaped], observer: &dyn Observer) -> Result<(), Error> {
        let mut results = Vec::with_capacity(shown.len());
        for (shaped, range) in shown.iter().zip(self.plan.steps[id].memory(self.ranges).inputs) {
            // SAFETY: the step reads this range, so it has been written, and stays as it is until the step ends.
            let bytes = unsafe { std::slice::from_raw_parts(range.start, range.length) };
            results.push(TensorView { dtype: shaped.dtype, shape: shaped.shape.clone(), bytes });
        }
        let instruction = self.program.instruction(self.plan.details[id].instruction);
        observer.observe(instruction, &results).map_err(|cause| self.failure(id, cause))
    }

    fn failure(&self, step: StepId, cause: impl std::fmt::Display) -> Error {
        Error::in_instruction(self.program.instruction(self.plan.details[step].instruction), cause)
    }
}
