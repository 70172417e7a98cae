//! Runs one segment: finds its plan, finds the memory that the plan needs, and replays or queues it.

use smallvec::SmallVec;

use super::arena::Arena;
use super::memory::{Shortage, Supply};
use super::{Frame, FrameValue, Run, filled};
use crate::Error;
use crate::base::error::{MemoryUse, out_of_memory};
use crate::compile::{Entering, Leaving, Segment};
use crate::hardware::Side;
use crate::specialize::{Argument, Capacity, Output, Plan, Setting};

/// An entering value that kernels read, and that has no copy on their side yet.
struct Absent<'a> {
    entering: &'a Entering,
    byte_count: usize,
}

/// All the memory that one run of a segment needs. It is taken at once or not at all, so that a run that holds nothing
/// else can wait for it.
struct Demand<'a> {
    segment: &'a Segment,
    plan: &'a Plan,
    absent: &'a [Absent<'a>],
    /// For each leaving value, whether it has memory outside the pool. It is empty if none has.
    placed: &'a [bool],
}

/// The lists that running a segment needs, which a context keeps so that a run allocates none.
#[derive(Default)]
pub(super) struct SegmentLists {
    capacities: Vec<Capacity>,
    placed: Vec<bool>,
}

impl Demand<'_> {
    /// The leaving values that get their memory from the pool.
    fn pooled_outputs(&self) -> impl Iterator<Item = (&Leaving, &Output)> {
        let all = self.segment.leaving.iter().zip(&self.plan.outputs).enumerate();
        all.filter(|&(position, _)| self.placed.get(position) != Some(&true)).map(|(_, pair)| pair)
    }

    /// The bytes outside the arena.
    fn pooled_bytes(&self) -> usize {
        let outputs = self.pooled_outputs().map(|(_, output)| output.byte_count);
        outputs.chain(self.absent.iter().map(|value| value.byte_count)).fold(0, usize::saturating_add)
    }

    /// Puts each leaving value in its slot with room for its elements, gives room to the absent ones, and grows the arena.
    fn take(&self, supply: Supply<'_>, frame: &mut Frame, arena: &mut Arena) -> Result<(), Shortage> {
        for (leaving, output) in self.pooled_outputs() {
            let value = frame[leaving.slot].insert(FrameValue::without_elements(output.shaped.clone()));
            if output.byte_count > 0 {
                value.own(supply.side, supply.take(output.byte_count)?, output.byte_count, supply.end);
            }
        }
        for &Absent { entering, byte_count } in self.absent {
            filled(frame[entering.slot].as_mut()).own(supply.side, supply.take(byte_count)?, byte_count, supply.end);
        }
        supply.grow(arena, self.plan.arena_bytes)
    }

    /// Undoes a [`take`](Self::take) that has failed part of the way.
    fn give_back(&self, frame: &mut Frame) {
        for (leaving, _) in self.pooled_outputs() {
            frame[leaving.slot] = None;
        }
        for value in self.absent {
            filled(frame[value.entering.slot].as_mut()).drop_copy(self.segment.side);
        }
    }
}

impl Run<'_> {
    pub(super) fn run_segment(&mut self, segment: &Segment, frame: &mut Frame, seed: u64) -> Result<(), Error> {
        if segment.appends.is_empty() && self.targets.is_empty() {
            return self.run_segment_with(segment, frame, seed, &mut SegmentLists::default());
        }
        let mut lists = std::mem::take(&mut self.workspace.segment_lists);
        lists.capacities.clear();
        lists.placed.clear();
        let outcome = self.run_segment_with(segment, frame, seed, &mut lists);
        self.workspace.segment_lists = lists;
        outcome
    }

    fn run_segment_with(
        &mut self,
        segment: &Segment,
        frame: &mut Frame,
        seed: u64,
        SegmentLists { capacities, placed }: &mut SegmentLists,
    ) -> Result<(), Error> {
        let planner = &self.runtime.planner;
        self.choose_capacities(segment, frame, capacities)?;
        let mut absent = SmallVec::new();
        if planner.hardware.accelerator.is_some() || self.caches.are_in_scope() {
            self.download_sizes(segment, frame)?;
            absent = absent_values(segment, frame);
        }
        let setting = Setting { is_observed: self.monitor.observer.is_some(), capacities };
        let mut plan = planner.plan(self.plans, segment, arguments(segment, frame), setting)?;
        if !(self.only_plans() || (segment.appends.is_empty() && self.targets.is_empty())) {
            self.place_appends(segment, &plan, frame)?;
            self.place_in_targets(segment, &plan, frame)?;
            placed.extend(segment.leaving.iter().map(|leaving| frame[leaving.slot].is_some()));
        }
        // Lanes are planned to fit the limit, but not beside what this run already holds.
        if plan.lanes.len() > 1 && self.exceeds_limit(&Demand { segment, plan: &plan, absent: &absent, placed }) {
            plan = planner.leanest_plan(segment, arguments(segment, frame), setting, &plan)?;
        }

        let demand = Demand { segment, plan: &plan, absent: &absent, placed };
        let pooled_bytes = self.pooled_bytes(&demand);
        self.check_limit(&demand, pooled_bytes)?;
        if !self.only_plans() {
            self.take_memory(&demand, pooled_bytes, frame)?;
            for &Absent { entering, .. } in &absent {
                self.transfer(filled(frame[entering.slot].as_mut()), entering.value, segment.side)?;
            }
        }
        if let Some(inspection) = &mut self.inspection {
            inspection.note_plan(segment.id, &plan, pooled_bytes);
            if inspection.only_plans {
                return Ok(());
            }
        }

        self.fill_appends(segment, &plan, frame)?;
        if plan.queueing.is_some() {
            self.store_known_outputs(segment, &plan, frame)?;
            self.queue(segment, &plan, boundary_values(segment, frame), seed)?;
        } else {
            self.replay(&plan, boundary_values(segment, frame), seed)?;
        }
        self.finish_appends(segment, &plan, frame);
        Ok(())
    }

    /// Puts each leaving value in its slot that the plan can write straight into the caller's memory.
    fn place_in_targets(&self, segment: &Segment, plan: &Plan, frame: &mut Frame) -> Result<(), Error> {
        for (leaving, output) in segment.leaving.iter().zip(&plan.outputs) {
            if let Some(position) = leaving.output
                && segment.side == Side::Host
                && output.byte_count > 0
                && frame[leaving.slot].is_none()
                && self.targets.get(position).is_some_and(|target| target.input.is_none())
                && segment.appends.iter().all(|append| segment.leaving[append.leaving].slot != leaving.slot)
            {
                frame[leaving.slot] = Some(self.value_in_target(position, output.shaped.clone())?);
            }
        }
        Ok(())
    }

    /// Brings to the host the values whose elements the plan depends on.
    fn download_sizes(&mut self, segment: &Segment, frame: &mut Frame) -> Result<(), Error> {
        for entering in segment.entering.iter().filter(|entering| entering.is_guarded) {
            self.bring(filled(frame[entering.slot].as_mut()), entering.value, Side::Host)?;
        }
        Ok(())
    }

    /// The bytes that the run holds outside its arena while a segment runs.
    fn pooled_bytes(&self, demand: &Demand<'_>) -> usize {
        self.owned_bytes[demand.segment.side].saturating_add(demand.pooled_bytes())
    }

    fn exceeds_limit(&self, demand: &Demand<'_>) -> bool {
        let limit = self.runtime.memories[demand.segment.side].limit;
        limit.is_some_and(|limit| self.needed_bytes(demand, self.pooled_bytes(demand)) > limit)
    }

    /// The bytes that count against the memory limit while a segment runs, if the run is alone.
    fn needed_bytes(&self, demand: &Demand<'_>, pooled_bytes: usize) -> usize {
        let lasting_bytes = self.runtime.memories[demand.segment.side].lasting_bytes();
        pooled_bytes.saturating_add(demand.plan.arena_bytes).saturating_add(lasting_bytes)
    }

    fn memory_uses(&self, demand: &Demand<'_>) -> Vec<MemoryUse> {
        let mut uses = demand.plan.memory_uses(self.program());
        uses.extend(self.runtime.memories[demand.segment.side].lasting_uses());
        uses
    }

    /// Refuses a segment that could never fit the limit, however long it waited.
    fn check_limit(&self, demand: &Demand<'_>, pooled_bytes: usize) -> Result<(), Error> {
        let Some(limit) = self.runtime.memories[demand.segment.side].limit else { return Ok(()) };
        let needed = self.needed_bytes(demand, pooled_bytes);
        if needed > limit {
            return Err(out_of_memory(needed, Some(limit), self.memory_uses(demand)));
        }
        Ok(())
    }

    /// Afterwards the run owns `pooled_bytes` on the segment's side.
    fn take_memory(&mut self, demand: &Demand<'_>, pooled_bytes: usize, frame: &mut Frame) -> Result<(), Error> {
        let side = demand.segment.side;
        let supply = self.supply(side);
        let patience =
            self.patience(side, (pooled_bytes - self.owned_bytes[side]).saturating_add(demand.plan.arena_bytes));
        let attempt = |arena: &mut Arena| {
            let outcome = demand.take(supply, frame, arena);
            if outcome.is_err() {
                demand.give_back(frame);
            }
            outcome
        };
        if let Err(shortage) = supply.provide(&mut self.workspace.arenas[side], patience, &self.monitor, attempt)? {
            let needed = self.needed_bytes(demand, pooled_bytes);
            return Err(supply.memory.refusal(shortage, needed, self.memory_uses(demand)));
        }
        self.owned_bytes[side] = pooled_bytes;
        Ok(())
    }

    /// Puts the results that the plan knows already in their slots, on the host.
    fn store_known_outputs(&mut self, segment: &Segment, plan: &Plan, frame: &mut Frame) -> Result<(), Error> {
        for (leaving, output) in segment.leaving.iter().zip(&plan.outputs) {
            if let Some(known) = &output.known {
                let borrowed = FrameValue::over(output.shaped.clone(), oarlock_kernels::Bytes::of(known.as_slice()));
                frame[leaving.slot] = Some(self.duplicate(&borrowed)?);
            }
        }
        Ok(())
    }
}

fn arguments<'a>(segment: &'a Segment, frame: &'a Frame) -> impl Iterator<Item = Argument<'a>> + Clone {
    segment.entering.iter().map(|entering| filled(frame[entering.slot].as_ref()).argument())
}

fn absent_values<'a>(segment: &'a Segment, frame: &Frame) -> SmallVec<[Absent<'a>; 4]> {
    let mut absent = SmallVec::new();
    for entering in &segment.entering {
        let value = filled(frame[entering.slot].as_ref());
        if entering.is_read && value.must_be_brought_to(segment.side) {
            absent.push(Absent { entering, byte_count: value.shaped.byte_count() });
        }
    }
    absent
}

/// The values that enter a segment, and then those that leave it.
fn boundary_values<'a>(segment: &'a Segment, frame: &'a Frame) -> impl Iterator<Item = &'a FrameValue> + Clone {
    let entering = segment.entering.iter().map(|value| value.slot);
    let leaving = segment.leaving.iter().map(|value| value.slot);
    entering.chain(leaving).map(|slot| filled(frame[slot].as_ref()))
}
