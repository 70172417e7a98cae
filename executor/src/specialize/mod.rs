//! Specialising: a segment and the values that enter it become a [`Plan`], a flat list of prepared kernels at fixed offsets.
//!
//! A plan is made in three moves. [`lower`] walks the segment with known shapes, and gives steps and buffers. [`arrange`]
//! asks the scheduler for their order and the collector for their offsets. [`assemble`] writes the outcome down in the
//! form that a run replays. Plans are kept in a [`cache`], behind guards on everything that they were made from.

mod arrange;
mod assemble;
mod cache;
mod capacity;
mod lower;
mod lowered;
mod plan;
mod streams;
mod stretches;
mod tally;
mod views;

use std::sync::{Arc, Mutex};

use index_vec::IndexVec;
use indexmap::IndexSet;
use oarlock_ir::{InstructionId, Program};
use tracing::Level;

use arrange::Aim;
use cache::Cache;
pub(crate) use capacity::Capacity;
pub(crate) use plan::{LaneId, Output, Plan, PlannedAppend, Resolved, Step, StepId};
pub(crate) use streams::{Command, EventId, GraphSlot, Queueing};
pub(crate) use stretches::Stretch;
#[cfg(test)]
pub(crate) use stretches::Wait;
pub(crate) use tally::Tally;

use crate::base::threads::lock;
use crate::compile::{CompiledRegion, Segment, SegmentId};
use crate::front::tensor::Shaped;
use crate::hardware::{Hardware, PerSide, Side};
use crate::weights::Weights;
use crate::{Error, Options, Weight};

/// What specialising sees of a value that enters a segment.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    pub shaped: &'a Shaped,
    /// Its copy on the host. It has one if the segment [guards](crate::compile::Entering::is_guarded) its elements.
    pub host_bytes: &'a [u8],
}

/// What a plan is made for, beside the values that enter its segment.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    /// Whether every result is shown to an observer.
    pub is_observed: bool,
    /// One for each of the segment's appends.
    pub capacities: &'a [Capacity],
}

/// The plans of each segment of one compiled region.
pub(crate) struct Plans(IndexVec<SegmentId, Cache>);

impl Plans {
    pub fn new(root: &CompiledRegion) -> Self {
        let mut caches = IndexVec::new();
        root.for_each_segment(&mut |_| _ = caches.push(Cache::default()));
        Self(caches)
    }

    /// The number of plans that are kept, over all segments.
    pub fn count(&self) -> usize {
        self.0.iter().map(Cache::count).sum()
    }
}

/// How often a plan had to be made, and why.
#[derive(Clone, Default)]
pub(crate) struct Misses {
    pub count: u64,
    /// Which guard failed the last time that a segment had plans and none of them fitted.
    pub last_reason: Option<String>,
}

/// Makes the plans of one program.
pub(crate) struct Planner {
    /// Its large constants are only shapes: their elements are in the weights.
    pub program: Program,
    pub options: Options,
    pub weights: PerSide<Weights>,
    pub hardware: Hardware,
    pub tally: Tally,
    misses: Mutex<Misses>,
    /// The instructions whose reference kernels the log has named.
    logged_as_slow: Mutex<IndexSet<InstructionId>>,
}

impl Planner {
    pub fn new(mut program: Program, weights: PerSide<Weights>, hardware: Hardware, options: Options) -> Self {
        program.forget_weights();
        Self {
            program,
            options,
            weights,
            hardware,
            tally: Tally::default(),
            misses: Mutex::default(),
            logged_as_slow: Mutex::default(),
        }
    }

    /// The plan of a segment for the values that enter it, which is kept among the `plans` of its region.
    pub fn plan<'a>(
        &self,
        plans: &Plans,
        segment: &Segment,
        arguments: impl Iterator<Item = Argument<'a>> + Clone,
        setting: Setting<'_>,
    ) -> Result<Arc<Plan>, Error> {
        let cache = &plans.0[segment.id];
        match cache.find(arguments.clone(), setting) {
            Some(plan) => Ok(plan),
            None => self.make_plan(cache, segment, &arguments.collect::<Vec<_>>(), setting),
        }
    }

    /// The plan in trace order for the same arguments as a plan on lanes, for a run that has no room for that one's arena.
    #[cold]
    pub fn leanest_plan<'a>(
        &self,
        segment: &Segment,
        arguments: impl Iterator<Item = Argument<'a>>,
        setting: Setting<'_>,
        on_lanes: &Plan,
    ) -> Result<Arc<Plan>, Error> {
        if let Some(plan) = on_lanes.leanest.get() {
            return Ok(plan.clone());
        }
        let plan = self.specialize(segment, &arguments.collect::<Vec<_>>(), setting, Aim::Memory)?;
        self.log_plan(segment, &plan, Some("its lanes would not fit the memory limit"));
        Ok(on_lanes.leanest.get_or_init(|| plan).clone())
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.iter().map(Weights::byte_count).sum()
    }

    /// The largest weights of both sides, the largest first.
    pub fn largest_weights(&self) -> Vec<Weight> {
        Weight::largest_of(self.weights.iter().flat_map(Weights::largest))
    }

    pub fn misses(&self) -> Misses {
        lock(&self.misses).clone()
    }

    /// No lock is held meanwhile, so other runs go on with the plans that they have.
    #[cold]
    fn make_plan(
        &self,
        cache: &Cache,
        segment: &Segment,
        arguments: &[Argument<'_>],
        setting: Setting<'_>,
    ) -> Result<Arc<Plan>, Error> {
        let reason = cache.explain_miss(&self.program, segment, arguments, setting);
        self.count_miss(reason.as_deref());

        let plan = self.specialize(segment, arguments, setting, Aim::Speed)?;
        self.log_plan(segment, &plan, reason.as_deref());
        cache.insert(segment, arguments, setting, plan.clone(), self.options.cache_capacity);
        Ok(plan)
    }

    fn specialize(
        &self,
        segment: &Segment,
        arguments: &[Argument<'_>],
        setting: Setting<'_>,
        aim: Aim,
    ) -> Result<Arc<Plan>, Error> {
        let mut lowered = lower::lower(self, segment, arguments, setting)?;
        let arrangement = arrange::arrange(self, &mut lowered, aim)?;
        let plan = assemble::assemble(self, lowered, &arrangement);
        if segment.side == Side::Device {
            self.tally.note_plan(&self.program, &plan);
        }
        Ok(Arc::new(plan))
    }

    fn count_miss(&self, reason: Option<&str>) {
        let mut misses = lock(&self.misses);
        misses.count += 1;
        if let Some(reason) = reason {
            misses.last_reason = Some(reason.into());
        }
    }

    /// Logs a new plan, and each of its reference kernels that no earlier plan had.
    fn log_plan(&self, segment: &Segment, plan: &Plan, reason: Option<&str>) {
        if !tracing::event_enabled!(Level::INFO) {
            return;
        }
        tracing::info!(
            segment = segment.id.index(),
            kernels = plan.steps.len(),
            lanes = plan.lanes.len(),
            arena_bytes = plan.arena_bytes,
            "made a plan, because {}",
            reason.unwrap_or("the segment had none"),
        );
        for (step, detail) in plan.steps.iter().zip(&plan.details) {
            if step.kernel.is_reference() && lock(&self.logged_as_slow).insert(detail.instruction) {
                tracing::info!(
                    operation = self.program.instruction(detail.instruction).op().name(),
                    result = detail.result.as_ref().map(tracing::field::display),
                    "{} runs a reference kernel, which is slow",
                    self.program.instruction(detail.instruction).describe(),
                );
            }
        }
    }
}
