//! Replays a specialisation: a flat loop over its steps, or one such loop for each lane.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use oarlock_ir::Program;
use oarlock_kernels::{Bytes, Call, Crew};

use super::{Held, Run, Watch};
use crate::accelerator::Side;
use crate::specialize::{Shaped, Specialization, Step};
use crate::{Error, TensorView};

/// How far a lane has come.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Cursor {
    /// Whether a thread is running the lane.
    claimed: AtomicBool,
    /// How many of its stretches have ended.
    ended: AtomicUsize,
}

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
            .as_mut()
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
        tables.cursors.clear();
        tables.cursors.resize_with(plan.lanes.len(), Cursor::default);
        replay.lanes(&tables.cursors, self.crew)
    }
}

impl Replay<'_> {
    #[inline(always)]
    fn step(&self, step: &Step, crew: Crew<'_>) -> Result<(), oarlock_kernels::Error> {
        let (inputs, rest) = self.ranges[step.first..].split_at(step.inputs);
        // SAFETY: the guards held, so each range has the layout that the kernel was prepared for. The memory plan keeps
        // what a step writes apart from everything that is live beside it, on any lane.
        step.kernel.run(&unsafe { Call::new(inputs, &rest[..step.outputs], rest[step.outputs], crew, self.seed) })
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
            self.step(step, crew).map_err(|cause| self.failed(index, cause))?;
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
        self.step(step, crew).map_err(|cause| self.failed(index, cause))?;
        let duration = start.elapsed();
        if let Some(profile) = self.watch.profile {
            profile.add(self.plan.describe_step(self.program, index), crew.member(), start, duration);
        }
        Ok(())
    }

    /// Any thread may run any lane, so one thread alone can finish them all.
    fn lanes(&self, cursors: &[Cursor], crew: Crew<'_>) -> Result<(), Error> {
        struct StopOnPanic<'a>(&'a AtomicBool);
        impl Drop for StopOnPanic<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.store(true, Relaxed);
                }
            }
        }
        let (stopped, failure) = (AtomicBool::new(false), Mutex::new(None));
        let lanes = &self.plan.lanes;
        let ready = |lane: usize| {
            let stretch = lanes[lane].get(cursors[lane].ended.load(Acquire))?;
            stretch.waits.iter().all(|&(other, count)| cursors[other].ended.load(Acquire) >= count).then_some(stretch)
        };
        let fail = |error| {
            failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            stopped.store(true, Relaxed);
        };
        crew.cooperate(lanes.len(), |crew| {
            let (_stop, mut progressed) = (StopOnPanic(&stopped), false);
            for lane in (0..lanes.len()).map(|turn| (turn + crew.member()) % lanes.len()) {
                let cursor = &cursors[lane];
                if cursor.claimed.load(Relaxed) || ready(lane).is_none() || cursor.claimed.swap(true, Acquire) {
                    continue;
                }
                while let Some(stretch) = ready(lane).filter(|_| !stopped.load(Relaxed)) {
                    self.stretch(stretch.steps.clone(), crew).map_err(fail).ok()?;
                    cursor.ended.fetch_add(1, Release);
                    progressed = true;
                }
                cursor.claimed.store(false, Release);
            }
            // A cancellation's condition may be one that only the caller's thread can see.
            if !progressed && crew.member() == 0 {
                self.watch.check().map_err(fail).ok()?;
            }
            let finished = cursors.iter().zip(lanes).all(|(cursor, lane)| cursor.ended.load(Acquire) == lane.len());
            (!finished && !stopped.load(Relaxed)).then_some(progressed)
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}
