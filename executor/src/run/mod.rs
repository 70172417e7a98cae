//! Running: one call's walk through a region's sections.
//!
//! A run keeps the values that pass between sections in a [frame]. For each [segment] it looks up a plan and finds the
//! [memory] that the plan needs: the [arena] for values that stay inside, and pooled buffers for those that leave. Then it
//! [replays](replay) the plan on the host's threads, or [queues](queue) it on a device. [Control flow](control) gets a
//! frame for each branch and trip, and [transfer]s bring values to the side that needs them. Operations on
//! [sequences](sequence) run between segments too, and so do [measures](measure) of inputs. A run holds the [caches] that it
//! [appends](append) to, and may write outputs into the caller's [targets](target). A device's kernels report their
//! [failures] later.

mod append;
mod arena;
mod caches;
mod control;
mod failures;
pub(crate) mod finite;
mod frame;
mod inspection;
mod lanes;
mod measure;
mod memory;
mod monitor;
mod queue;
mod replay;
mod runtime;
mod segment;
mod sequence;
mod target;
mod timer;
mod transfer;

use oarlock_device::Stream;
use oarlock_ir::Program;
use oarlock_kernels::Crew;

pub(crate) use caches::OpenCaches;
pub(crate) use frame::{Frame, FrameValue, Values, filled};
pub(crate) use inspection::Inspection;
pub(crate) use monitor::{Deadline, Monitor};
pub(crate) use runtime::{ContextState, Runtime, Workspace};
pub(crate) use target::{Target, Targets};

use self::sequence::FreedBytes;
use crate::Error;
use crate::compile::{CompiledRegion, Origin, RegionResult, Section};
use crate::front::tensor::Shaped;
use crate::hardware::{PerSide, Side};
use crate::memory::{RunEnd, Verdicts};
use crate::specialize::Plans;

/// One call in progress.
pub(crate) struct Run<'a> {
    pub runtime: &'a Runtime,
    pub plans: &'a Plans,
    pub caches: OpenCaches<'a>,
    pub targets: &'a Targets<'a>,
    pub workspace: &'a mut Workspace,
    /// Where the device's work goes: the caller's stream, or else the context's own.
    pub stream: &'a Stream,
    /// The stream that the context owns.
    pub own_stream: &'a Stream,
    pub end: &'a RunEnd,
    /// Those on the queued runs that made its inputs, until it has waited for them.
    pub inherited: Verdicts,
    pub crew: Crew<'a>,
    pub monitor: Monitor<'a>,
    pub inspection: Option<&'a mut Inspection>,
    /// The bytes of the values that this run's frames own. A run that owns none can safely wait for memory.
    pub owned_bytes: PerSide<usize>,
    /// Made with the first item of a sequence.
    pub freed_bytes: Option<FreedBytes>,
}

impl<'a> Run<'a> {
    fn program(&self) -> &'a Program {
        &self.runtime.planner.program
    }

    /// Runs a region in a frame that holds its parameters and captures, and appends its results, which borrow nothing
    /// from that frame.
    pub fn run_region(
        &mut self,
        region: &CompiledRegion,
        frame: &mut Frame,
        seed: u64,
        results: &mut Values,
    ) -> Result<(), Error> {
        for (section, releases) in region.sections.iter().zip(&region.releases) {
            match section {
                Section::Segment(segment) => self.run_segment(segment, frame, seed)?,
                Section::Control(control) => self.run_control(control, region, frame, seed)?,
            }
            for &slot in releases {
                self.release(frame[slot].take());
            }
        }
        if self.only_plans() {
            return Ok(());
        }
        for result in &region.results {
            results.push(result.as_ref().map(|result| self.take_result(result, frame)).transpose()?);
        }
        Ok(())
    }

    /// Whether the run is an inspection that needs no kernel to run.
    fn only_plans(&self) -> bool {
        self.inspection.as_ref().is_some_and(|inspection| inspection.only_plans)
    }

    /// Moves a result out of its frame if the frame owns it and has no more use for it. Otherwise it is copied, unless it
    /// lies in memory that lasts as long as the run.
    fn take_result(&mut self, result: &RegionResult, frame: &mut Frame) -> Result<FrameValue, Error> {
        if let Origin::Slot(slot) = result.origin
            && let Some(value) = &frame[slot]
            && let Some(cache) = value.cache()
        {
            return Ok(FrameValue::of_cache(value.shaped.clone(), cache));
        }
        if result.is_last_use
            && let Origin::Slot(slot) = result.origin
            && let Some(value) = frame[slot].take_if(FrameValue::make_independent)
        {
            return Ok(value);
        }
        let value = self.borrow(result.origin, frame);
        if value.outlives_the_run() && value.nearest_copy(Side::Device) != Some(Side::Device) {
            return Ok(value);
        }
        self.duplicate(&value)
    }

    /// Drops a value, whose buffers go back to their pools.
    fn release(&mut self, value: Option<FrameValue>) {
        let Some(value) = value else { return };
        for side in Side::BOTH {
            self.owned_bytes[side] -= value.owned_bytes(side);
        }
        drop(value);
        self.count_freed_items();
    }

    /// Lends `body` a list of `length` empty places, and releases what is left in it however `body` ends.
    fn with_values(
        &mut self,
        length: usize,
        body: impl FnOnce(&mut Self, &mut Values) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut values = self.workspace.take_values(length);
        let outcome = body(self, &mut values);
        for value in values.drain(..) {
            self.release(value);
        }
        self.workspace.return_values(values);
        outcome
    }

    /// A value that stays valid only while its origin is not released.
    fn borrow(&self, origin: Origin, frame: &Frame) -> FrameValue {
        match origin {
            Origin::Slot(slot) => filled(frame[slot].as_ref()).borrowed(),
            Origin::Constant(value) => {
                let constant = self.program().constant(value).expect("the origin is a constant");
                let shaped = Shaped { dtype: constant.dtype(), shape: constant.shape().into() };
                let bytes = self.runtime.planner.weights.host.plain(value);
                FrameValue::lasting(shaped, bytes.expect("what a frame reads is stored plainly"))
            }
        }
    }
}
