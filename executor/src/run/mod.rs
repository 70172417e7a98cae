//! One call: its frames, and the walk through each region's pieces.

mod arena;
pub(crate) mod compiled;
mod control;
pub(crate) mod finite;
mod frame;
mod launcher;
mod memory;
mod queue;
mod replay;
mod survey;
mod transfer;

use std::time::{Duration, Instant};

use oarlock_device::Stream;
use oarlock_kernels::{Bytes, Crew, Cursors, Team};
use smallvec::SmallVec;

pub(crate) use arena::RunCounter;
pub(crate) use frame::{Frame, Held};
pub(crate) use memory::Memory;
pub(crate) use survey::Survey;
use survey::Surveyed;

use crate::base::error::out_of_memory;
use crate::compile::accelerator::Side;
use crate::compile::{Entering, Origin, Piece, RegionPlan, Segment};
use crate::run::compiled::Compiled;
use crate::specialize::Shaped;
use crate::{Cancellation, Error, Observer, Profile};

/// What is kept from one run to the next, so that a run allocates nothing. It holds no value of any run.
pub(crate) struct Workspace {
    pub team: Team,
    pub tables: Tables,
}

#[derive(Default)]
pub(crate) struct Tables {
    /// By side.
    pub arenas: [arena::Arena; 2],
    queues: Option<Box<queue::Queues>>,
    /// Kept for error messages, as the inputs' slots are released during the run.
    pub input_shapes: Vec<oarlock_kernels::Sizes>,
    /// Empty frames.
    spare: Vec<Frame>,
    bases: Vec<usize>,
    ranges: Vec<Bytes>,
    cursors: Cursors,
}

impl Tables {
    pub fn take_frame(&mut self, slots: usize) -> Frame {
        let mut frame = self.spare.pop().unwrap_or_default();
        frame.resize_with(slots, || None);
        frame
    }

    /// Gives up whatever the frame still holds. A panic drops the frame instead, to the same effect.
    pub fn return_frame(&mut self, mut frame: Frame) {
        frame.clear();
        self.spare.push(frame);
    }
}

/// What may stop a run or watch it. Every lane of the run shares it.
#[derive(Clone, Copy)]
pub(crate) struct Watch<'a> {
    pub deadline: Option<(Instant, Duration)>,
    pub cancellation: Option<&'a Cancellation>,
    pub observer: Option<&'a dyn Observer>,
    pub profile: Option<&'a Profile>,
}

impl Watch<'_> {
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.cancellation.is_some_and(Cancellation::is_cancelled) {
            return Err(Error::cancelled());
        }
        match self.deadline {
            Some((start, limit)) if start.elapsed() >= limit => Err(Error::timed_out(limit)),
            _ => Ok(()),
        }
    }
}

pub(crate) struct Run<'a> {
    pub compiled: &'a Compiled,
    pub tables: &'a mut Tables,
    /// Where the device's work goes, and the stream that the context owns.
    pub stream: &'a Stream,
    pub own_stream: &'a Stream,
    pub crew: Crew<'a>,
    pub watch: Watch<'a>,
    pub survey: Option<&'a mut Survey>,
    /// The bytes of the values that this run's frames own, by side.
    pub owned: [usize; 2],
}

impl<'a> Run<'a> {
    fn claim(&self, side: Side) -> memory::Claim<'a> {
        let compiled = self.compiled;
        memory::Claim { side, memory: compiled.memory(side), contexts: &compiled.contexts, stream: self.stream }
    }

    /// Runs a region in a frame that holds its parameters and captures, and appends its results, which own their bytes.
    pub fn region(
        &mut self,
        plan: &RegionPlan,
        frame: &mut Frame,
        seed: u64,
        results: &mut Frame,
    ) -> Result<(), Error> {
        for (piece, releases) in &plan.pieces {
            match piece {
                Piece::Segment(segment) => self.segment(segment, frame, seed)?,
                Piece::Control(control) => self.control(control, plan, frame, seed)?,
            }
            releases.iter().for_each(|&slot| self.release(&mut frame[slot]));
        }
        if self.survey.as_ref().is_some_and(|survey| survey.plan_only) {
            return Ok(());
        }
        for &(origin, is_last) in &plan.results {
            let moved = match origin {
                Origin::Slot(slot) if is_last => frame[slot].take_if(Held::make_independent),
                _ => None,
            };
            results.push(Some(moved.map_or_else(|| self.duplicate(&self.borrow(origin, frame)), Ok)?));
        }
        Ok(())
    }

    fn release(&mut self, slot: &mut Option<Held>) {
        if let Some(value) = slot.take() {
            [Side::Host, Side::Device]
                .into_iter()
                .for_each(|side| self.owned[side as usize] -= value.owned_bytes(side));
        }
    }

    fn return_frame(&mut self, mut frame: Frame) {
        frame.iter_mut().for_each(|slot| self.release(slot));
        self.tables.return_frame(frame);
    }

    /// A value that stays valid only while its origin is not released.
    fn borrow(&self, origin: Origin, frame: &Frame) -> Held {
        match origin {
            Origin::Slot(slot) => Held::at(frame, slot).borrowed(),
            Origin::Constant(value) => {
                let constant = self.compiled.program.constant(value).expect("the origin is a constant");
                let shaped = Shaped { dtype: constant.dtype(), shape: constant.shape().into() };
                let bytes = self.compiled.memory(Side::Host).weights.plain(value);
                Held::over(shaped, bytes.expect("what a frame reads is stored plainly"))
            }
        }
    }

    fn segment(&mut self, segment: &Segment, frame: &mut Frame, seed: u64) -> Result<(), Error> {
        let (compiled, side) = (self.compiled, segment.side);
        // Room for these is taken with the rest, so that a run that holds nothing else can wait for it.
        let mut missing = SmallVec::<[(&Entering, usize); 4]>::new();
        for entering in segment.entering.iter().filter(|_| compiled.accelerator.is_some()) {
            let value = Held::at_mut(frame, entering.slot);
            if entering.guarded {
                self.bring(value, entering.value, Side::Host)?;
            }
            if entering.read && value.is_missing_from(side) {
                missing.push((entering, value.shaped.byte_count()));
            }
        }
        let plan = segment.specialization(compiled, frame, self.watch.observer.is_some())?;
        let (claim, owned) = (self.claim(side), self.owned[side as usize]);
        let (weight_bytes, limit) = (claim.memory.weights.byte_count(), claim.memory.limit);
        let wanted = plan.leaving.iter().map(|&(_, bytes)| bytes).chain(missing.iter().map(|&(_, bytes)| bytes));
        let pooled = wanted.fold(owned, usize::saturating_add);
        let needed = pooled.saturating_add(plan.arena_bytes).saturating_add(weight_bytes);
        let refuse = |limit| {
            let mut values = plan.values(&compiled.program);
            values.push((weight_bytes, "the weights".into()));
            out_of_memory(needed, limit, values)
        };
        if limit.is_some_and(|limit| needed > limit) {
            return Err(refuse(limit));
        }
        if let Some(survey) = self.survey.as_mut().filter(|survey| survey.plan_only) {
            survey.note_plan(segment, &plan, pooled);
            return Ok(());
        }

        let taken = claim.provide(&mut self.tables.arenas[side as usize], owned == 0, &self.watch, |arena| {
            let outcome = segment.leaving.iter().zip(&plan.leaving).try_for_each(|(leaving, (shaped, bytes))| {
                let value = frame[leaving.slot].insert(Held::over(shaped.clone(), Bytes::EMPTY));
                if *bytes > 0 {
                    value.own(side, claim.take(*bytes)?, *bytes, claim.stream);
                }
                Ok(())
            });
            let outcome = outcome.and_then(|()| {
                for &(entering, bytes) in &missing {
                    Held::at_mut(frame, entering.slot).own(side, claim.take(bytes)?, bytes, claim.stream);
                }
                claim.grow(arena, plan.arena_bytes)
            });
            outcome.inspect_err(|_| {
                segment.leaving.iter().for_each(|leaving| frame[leaving.slot] = None);
                missing.iter().for_each(|(entering, _)| Held::at_mut(frame, entering.slot).drop_copy(side));
            })
        })?;
        taken.map_err(|shortage| shortage.explain(refuse(shortage.limit(limit))))?;
        self.owned[side as usize] = pooled;
        for (entering, _) in missing {
            self.transfer(Held::at_mut(frame, entering.slot), entering.value, side)?;
        }
        if let Some(survey) = &mut self.survey {
            survey.note_plan(segment, &plan, pooled);
        }
        for (position, bytes) in &plan.early {
            let known = Held::over(plan.leaving[*position].0.clone(), Bytes::of(bytes.as_slice()));
            frame[segment.leaving[*position].slot] = Some(self.duplicate(&known)?);
        }

        let slots =
            segment.entering.iter().map(|value| value.slot).chain(segment.leaving.iter().map(|value| value.slot));
        let values = slots.map(|slot| Held::at(frame, slot));
        match &plan.queueing {
            Some(queueing) => self.queue((segment, &plan), queueing, values, seed),
            None => self.replay(&plan, values, seed),
        }
    }
}
