//! Specialising: a segment and the values that enter it become a [`Plan`], a flat list of prepared kernels at fixed offsets.
//!
//! A plan is made in three moves. [`lower`] walks the segment with known shapes, and gives steps and buffers. [`arrange`]
//! asks the scheduler for their order and the collector for their offsets. [`assemble`] writes the outcome down in the
//! form that a run replays. Plans are kept in a [`cache`], behind guards on everything that they were made from.

mod arrange;
mod assemble;
mod cache;
mod lower;
mod lowered;
mod plan;
mod streams;
mod stretches;
mod views;

use std::sync::{Arc, Mutex};

use index_vec::IndexVec;
use indexmap::IndexSet;
use oarlock_ir::{InstructionId, Program};
use tracing::Level;

use arrange::Aim;
use cache::Cache;
pub(crate) use plan::{LaneId, Plan, Resolved, Step, StepId};
pub(crate) use streams::{Command, EventId, GraphSlot, Queueing};
pub(crate) use stretches::Stretch;
#[cfg(test)]
pub(crate) use stretches::Wait;

use crate::base::threads::lock;
use crate::compile::{CompiledRegion, Segment, SegmentId};
use crate::front::tensor::Shaped;
use crate::hardware::{Hardware, PerSide};
use crate::weights::Weights;
use crate::{Error, Options, Weight};

/// What specialising sees of a value that enters a segment.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    pub shaped: &'a Shaped,
    /// Its copy on the host. It has one if the segment [guards](crate::compile::Entering::is_guarded) its elements.
    pub host_bytes: &'a [u8],
}

/// How often a plan had to be made, and why.
#[derive(Clone, Default)]
pub(crate) struct Misses {
    pub count: u64,
    /// Which guard failed the last time that a segment had plans and none of them fitted.
    pub last_reason: Option<String>,
}

/// Makes and keeps the plans of one compiled program.
pub(crate) struct Planner {
    /// Its large constants are only shapes: their elements are in the weights.
    pub program: Program,
    pub options: Options,
    pub weights: PerSide<Weights>,
    pub hardware: Hardware,
    caches: IndexVec<SegmentId, Cache>,
    misses: Mutex<Misses>,
    /// The instructions whose reference kernels the log has named.
    logged_as_slow: Mutex<IndexSet<InstructionId>>,
}

impl Planner {
    pub fn new(
        mut program: Program,
        root: &CompiledRegion,
        weights: PerSide<Weights>,
        hardware: Hardware,
        options: Options,
    ) -> Self {
        program.forget_weights();
        let mut caches = IndexVec::new();
        root.for_each_segment(&mut |_| _ = caches.push(Cache::default()));
        Self { program, options, weights, hardware, caches, misses: Mutex::default(), logged_as_slow: Mutex::default() }
    }

    /// The plan of a segment for the values that enter it. In one that `is_observed`, every result is shown.
    pub fn plan<'a>(
        &self,
        segment: &Segment,
        arguments: impl Iterator<Item = Argument<'a>> + Clone,
        is_observed: bool,
    ) -> Result<Arc<Plan>, Error> {
        match self.caches[segment.id].find(arguments.clone(), is_observed) {
            Some(plan) => Ok(plan),
            None => self.make_plan(segment, &arguments.collect::<Vec<_>>(), is_observed),
        }
    }

    /// The plan in trace order for the same arguments as a plan on lanes, for a run that has no room for that one's arena.
    #[cold]
    pub fn leanest_plan<'a>(
        &self,
        segment: &Segment,
        arguments: impl Iterator<Item = Argument<'a>>,
        on_lanes: &Plan,
    ) -> Result<Arc<Plan>, Error> {
        if let Some(plan) = on_lanes.leanest.get() {
            return Ok(plan.clone());
        }
        let plan = self.specialize(segment, &arguments.collect::<Vec<_>>(), false, Aim::Memory)?;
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

    /// The number of plans that are kept, over all segments.
    pub fn cached_plans(&self) -> usize {
        self.caches.iter().map(Cache::count).sum()
    }

    pub fn misses(&self) -> Misses {
        lock(&self.misses).clone()
    }

    /// No lock is held meanwhile, so other runs go on with the plans that they have.
    #[cold]
    fn make_plan(&self, segment: &Segment, arguments: &[Argument<'_>], is_observed: bool) -> Result<Arc<Plan>, Error> {
        let cache = &self.caches[segment.id];
        let reason = cache.explain_miss(&self.program, segment, arguments, is_observed);
        self.count_miss(reason.as_deref());

        let plan = self.specialize(segment, arguments, is_observed, Aim::Speed)?;
        self.log_plan(segment, &plan, reason.as_deref());
        cache.insert(segment, arguments, is_observed, plan.clone(), self.options.cache_capacity);
        Ok(plan)
    }

    fn specialize(
        &self,
        segment: &Segment,
        arguments: &[Argument<'_>],
        is_observed: bool,
        aim: Aim,
    ) -> Result<Arc<Plan>, Error> {
        let mut lowered = lower::lower(self, segment, arguments, is_observed)?;
        let arrangement = arrange::arrange(self, &mut lowered, aim)?;
        Ok(Arc::new(assemble::assemble(self, lowered, &arrangement)))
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
