//! Writes lowered steps and their arrangement down as a plan.
//!
//! This is where tasks, which are numbered in program order, become steps, which are numbered lane after lane. A thread
//! that runs a lane then goes straight through memory.

use std::sync::OnceLock;

use index_vec::IndexVec;
use oarlock_device::Place;
use oarlock_ir::Effects;
use oarlock_scheduler::TaskId;

use super::arrange::{Arrangement, WAKING_COST};
use super::lowered::{Cost, Holder, Lowered, Site};
use super::plan::{Address, BaseId, LaneId, Plan, StepId};
use super::stretches::cut_into_stretches;
use super::{GraphSlot, Planner, Queueing, streams};
use crate::hardware::Side;

/// What CUDA's own allocations are aligned to.
const DEVICE_ALIGNMENT: usize = 256;

pub(super) fn assemble(planner: &Planner, mut lowered: Lowered, arrangement: &Arrangement) -> Plan {
    let lanes = arrangement.lanes();
    let mut task_of = IndexVec::<StepId, TaskId>::with_capacity(lowered.steps.len());
    let mut step_of = vec![StepId::new(0); lowered.steps.len()];
    for (lane, tasks) in lanes.iter().enumerate() {
        for &task in *tasks {
            step_of[task] = task_of.push(task);
            lowered.details[task].lane = LaneId::new(lane);
        }
    }

    let mut arena = ArenaEnd(arrangement.memory.arena_size());
    let mut place = Place::Cpu;
    let mut queueing = None;
    if lowered.side == Side::Device {
        place = planner.hardware.device.place();
        let marks_dead_bytes = planner.hardware.accelerator.as_ref().is_some_and(|device| device.tracks_dead_bytes());
        queueing = Some(Queueing {
            script: streams::script(&lowered, arrangement, &step_of, marks_dead_bytes),
            literals_offset: arena.reserve(size_of_val(&lowered.literals[..])),
            graph_slots: graph_slots(planner, &lowered, &mut arena),
        });
    }

    let total = Cost::total(&lowered.costs);
    Plan {
        place,
        addresses: lowered.sites.iter().map(|site| address(site, &lowered, &arrangement.memory)).collect(),
        steps: reorder(lowered.steps, &task_of),
        details: reorder(lowered.details, &task_of),
        lanes: cut_into_stretches(&lanes, arrangement.schedule.as_ref(), &lowered.costs),
        trace_order: arrangement.sequence.iter().map(|&task| step_of[task]).collect(),
        outputs: lowered.outputs,
        appends: lowered.appends,
        arena_bytes: arena.0,
        lower_bound_bytes: arrangement.memory.lower_bound(),
        wants_help: total.alone - total.shared > WAKING_COST,
        literals: lowered.literals,
        queueing,
        leanest: OnceLock::new(),
    }
}

fn address(site: &Site, lowered: &Lowered, memory: &oarlock_gc::Plan) -> Address {
    let &Site { holder, offset, length } = site;
    let buffer = match holder {
        Holder::Base(base) => return Address { base, offset, length },
        Holder::Buffer(buffer) => buffer,
    };
    let location = memory.location(buffer);
    let base = match location.external {
        Some(external) => lowered.buffer_infos[external].external.expect("an external buffer leaves"),
        None => BaseId::ARENA,
    };
    Address { base, offset: location.offset + offset, length }
}

/// A table by step, from one by task.
fn reorder<T>(by_task: Vec<T>, task_of: &IndexVec<StepId, TaskId>) -> IndexVec<StepId, T> {
    if task_of.raw.is_sorted() {
        return IndexVec::from_vec(by_task);
    }
    let mut by_task: Vec<Option<T>> = by_task.into_iter().map(Some).collect();
    task_of.iter().map(|&task| by_task[task].take().expect("each task is on one lane")).collect()
}

/// The size of an arena, to which a device's needs are added. It saturates, and is then refused as too large.
struct ArenaEnd(usize);

impl ArenaEnd {
    /// Sets `bytes` aside, and gives their offset.
    fn reserve(&mut self, bytes: usize) -> usize {
        if bytes == 0 {
            return self.0;
        }
        let offset = self.0.checked_next_multiple_of(DEVICE_ALIGNMENT).unwrap_or(usize::MAX);
        self.0 = offset.saturating_add(bytes);
        offset
    }
}

/// A slot for each value that enters and then each that leaves, if the plan is worth capturing as a graph.
fn graph_slots(planner: &Planner, lowered: &Lowered, arena: &mut ArenaEnd) -> Option<Vec<GraphSlot>> {
    let mut effects = lowered.details.iter().map(|detail| planner.program.instruction(detail.instruction).effects());
    // A graph would keep its first run's seed.
    let is_random = effects.any(|effects| effects.contains(Effects::RANDOM));
    // A slot would not hold the old rows of a cache.
    if !planner.options.graphs || lowered.is_observed || is_random || !lowered.appends.is_empty() {
        return None;
    }
    let lengths = lowered.entering_bytes.iter().copied().chain(lowered.outputs.iter().map(|output| output.byte_count));
    // It saves nothing unless it has more kernels than slots to copy.
    if lowered.steps.len() <= lengths.clone().filter(|&length| length > 0).count() {
        return None;
    }
    Some(lengths.map(|length| GraphSlot { offset: arena.reserve(length), length }).collect())
}
