//! Replays a specialisation: a flat loop over its steps, or one such loop for each lane.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use oarlock_ir::Program;
use oarlock_kernels::{Bytes, Call, Crew};

use super::{Held, Run, Watch};
use crate::compile::accelerator::Side;
use crate::specialize::{Shaped, Specialization, Step};
use crate::{Error, TensorView};

struct Replay<'a> {
    program: &'a Program,
    plan: &'a Specialization,
    ranges: &'a [Bytes],
    watch: Watch<'a>,
    seed: u64,
}

impl Run<'_> {
    /// `values` are those that enter the segment and then those that leave it. The arena is large enough.
    pub(super) fn replay<'a>(
        &mut self,
        plan: &Specialization,
        values: impl Iterator<Item = &'a Held>,
        seed: u64,
    ) -> Result<(), Error> {
        let tables = &mut *self.tables;
        let arena = tables.arenas[Side::Host as usize]
            .lease()
            .and_then(|arena| arena.host_bytes_mut())
            .map_or(Bytes::EMPTY, Bytes::of_mut);
        assert!(arena.length >= plan.arena_bytes, "the arena is too small");
        tables.bases.clear();
        tables.bases.extend([arena.start.expose_provenance(), 0, plan.held.as_ptr().expose_provenance()]);
        tables.bases.extend(values.map(|value| value.bytes(Side::Host).start.expose_provenance()));
        plan.resolve(&tables.bases, &mut tables.ranges);
        let replay = Replay { program: &self.compiled.program, plan, ranges: &tables.ranges, watch: self.watch, seed };
        if let [stretches] = &plan.lanes[..] {
            let crew = if plan.wants_help { self.crew } else { Crew::ALONE };
            return stretches.iter().try_for_each(|stretch| replay.stretch(stretch.steps.clone(), crew));
        }
        // A cancellation's condition may be one that only the caller's thread can see.
        tables.cursors.run(&plan.lanes, self.crew, |steps, crew| replay.stretch(steps, crew), || replay.watch.check())
    }
}

impl Replay<'_> {
    #[inline(always)]
    fn step(&self, index: usize, step: &Step, crew: Crew<'_>) -> Result<(), Error> {
        let (inputs, rest) = self.ranges[step.first..].split_at(step.inputs);
        // SAFETY: the guards held, so each range has the layout that the kernel was prepared for. The memory plan keeps
        // what a step writes apart from everything that is live beside it, on any lane.
        let call = unsafe { Call::new(inputs, &rest[..step.outputs], rest[step.outputs], crew, self.seed) };
        if step.is_long {
            return self.long_step(index, step, call);
        }
        step.kernel.run(&call).map_err(|cause| self.failed(index, cause))
    }

    /// The first reason to stop is kept, since a cancellation's condition need not go on holding.
    #[cold]
    fn long_step(&self, index: usize, step: &Step, call: Call<'_>) -> Result<(), Error> {
        let reason = OnceLock::new();
        let is_due = || reason.get().is_some() || self.watch.check().map_err(|error| reason.set(error)).is_err();
        let outcome = step.kernel.run(&call.until(&is_due));
        reason.into_inner().map_or_else(|| outcome.map_err(|cause| self.failed(index, cause)), Err)
    }

    fn failed(&self, step: usize, cause: impl std::fmt::Display) -> Error {
        Error::in_instruction(self.program.instruction(self.plan.details[step].instruction), cause)
    }

    fn stretch(&self, steps: Range<usize>, crew: Crew<'_>) -> Result<(), Error> {
        self.watch.check()?;
        if self.watch.observer.is_some() || self.watch.profile.is_some() {
            return steps.into_iter().try_for_each(|step| self.watched_step(step, crew));
        }
        for (index, step) in steps.clone().zip(&self.plan.steps[steps]) {
            self.step(index, step, crew)?;
        }
        Ok(())
    }

    fn watched_step(&self, index: usize, crew: Crew<'_>) -> Result<(), Error> {
        let (step, detail) = (&self.plan.steps[index], &self.plan.details[index]);
        if let Some((shown, observer)) = detail.shown.as_ref().zip(self.watch.observer) {
            let view = |(Shaped { dtype, shape }, range): (&Shaped, &Bytes)| {
                // SAFETY: the step reads this range, so it has been written, and stays as it is until the step ends.
                let bytes = unsafe { std::slice::from_raw_parts(range.start, range.length) };
                TensorView { dtype: *dtype, shape: shape.clone(), bytes }
            };
            let results: Vec<_> = shown.iter().zip(&self.ranges[step.first..]).map(view).collect();
            return observer
                .observe(self.program.instruction(detail.instruction), &results)
                .map_err(|cause| self.failed(index, cause));
        }
        let start = Instant::now();
        self.step(index, step, crew)?;
        let duration = start.elapsed();
        if let Some(profile) = self.watch.profile {
            profile.add(self.plan.describe_step(self.program, index), crew.member(), start, duration);
        }
        Ok(())
    }
}
