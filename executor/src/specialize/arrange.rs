//! Orders a segment's steps, spreads them over lanes, and gives every buffer its offset in the arena.
//!
//! The scheduler knows only tasks and the collector only buffers, and this is where they meet: the order that the one
//! chooses tells the other which buffers can never be live at once.

use oarlock_gc::{Buffers, Order};
use oarlock_scheduler::{Graph, LaneOptions, Schedule, Strategy, TaskId};

use super::Planner;
use super::lowered::{CACHE_LINE, Cost, Lowered};
use crate::hardware::Side;
use crate::{Error, ErrorKind, Mode};

/// Nanoseconds from the end of a step until another thread can use its results: a few cache lines change cores.
const WAIT_COST: u64 = 500;
/// Nanoseconds that threads must save before they are worth waking. It is an estimate: waking one takes about twice as
/// long, but the caller works meanwhile.
pub(super) const WAKING_COST: u64 = 30_000;
/// Lanes must save one part in this many of the time in trace order. The costs are rough, and lanes take more memory.
const LEAST_SAVING_DIVISOR: u64 = 5;

/// When each step runs, and where each buffer lies.
pub(super) struct Arrangement {
    /// An order in which one thread could run all the tasks.
    pub sequence: Vec<TaskId>,
    /// Their lanes, if there are several.
    pub schedule: Option<Schedule>,
    pub memory: oarlock_gc::Plan,
}

impl Arrangement {
    /// Each lane's tasks.
    pub fn lanes(&self) -> Vec<&[TaskId]> {
        match &self.schedule {
            Some(schedule) => (0..schedule.lane_count()).map(|lane| schedule.lane(lane)).collect(),
            None => vec![&self.sequence],
        }
    }
}

/// It takes the segment's [tasks](Lowered::tasks), which nothing needs afterwards.
pub(super) fn arrange(planner: &Planner, lowered: &mut Lowered) -> Result<Arrangement, Error> {
    let unschedulable = |cause| Error::new(ErrorKind::Model, cause);
    let graph = Graph::new(std::mem::take(&mut lowered.tasks)).map_err(unschedulable)?;
    let arrangement = if lowered.is_observed {
        in_program_order(&lowered.buffers, lowered.steps.len())
    } else if let Some(schedule) = choose_lanes(planner, lowered, &graph).map_err(unschedulable)? {
        on_lanes(&lowered.buffers, schedule)
    } else {
        in_leanest_order(&lowered.buffers, &graph)
    };
    let unplaceable = |cause| Error::new(ErrorKind::Memory, format!("cannot lay out the run's memory: {cause}"));
    let arrangement = arrangement.map_err(unplaceable)?;
    debug_assert_eq!(oarlock_scheduler::check_order(graph.tasks(), &arrangement.sequence), Ok(()));
    Ok(arrangement)
}

/// A schedule of several lanes, if the mode asks for one or the costs favour it.
fn choose_lanes(
    planner: &Planner,
    lowered: &Lowered,
    graph: &Graph,
) -> Result<Option<Schedule>, oarlock_scheduler::Error> {
    let mode = planner.options.mode;
    let most_lanes = match lowered.side {
        Side::Host => planner.hardware.machine.threads(),
        Side::Device => planner.options.streams,
    };
    if most_lanes == 1 || mode == Mode::Trace {
        return Ok(None);
    }
    // The costs are the CPU's, so on a device the user's number of streams decides.
    let is_forced = mode == Mode::Parallel || lowered.side == Side::Device;
    let total = Cost::total(&lowered.costs);
    let time_to_beat = total.shared / LEAST_SAVING_DIVISOR * (LEAST_SAVING_DIVISOR - 1);
    let is_worthwhile = |time: u64| is_forced || time.saturating_add(WAKING_COST) < time_to_beat;
    // No schedule beats a perfect split, so most plans are spared making one.
    if !is_worthwhile(total.alone / most_lanes as u64) {
        return Ok(None);
    }
    let order = graph.order(Strategy::CriticalPath);
    let schedule = graph.schedule(&order, LaneOptions::new(most_lanes).wait_cost(WAIT_COST))?;
    debug_assert_eq!(schedule.check(graph), Ok(()));
    Ok(if schedule.lane_count() > 1 && is_worthwhile(schedule.makespan()) { Some(schedule) } else { None })
}

fn on_lanes(buffers: &Buffers, schedule: Schedule) -> Result<Arrangement, oarlock_gc::Error> {
    let sequence = schedule.order().to_vec();
    let happens_before = |first, second| schedule.happens_before(first, second);
    let memory = place_buffers(buffers, &Order::lanes(&sequence, |task| schedule.lane_of(task), happens_before)?)?;
    Ok(Arrangement { sequence, schedule: Some(schedule), memory })
}

fn in_program_order(buffers: &Buffers, task_count: usize) -> Result<Arrangement, oarlock_gc::Error> {
    let memory = place_buffers(buffers, &Order::program(task_count))?;
    Ok(Arrangement { sequence: (0..task_count).collect(), schedule: None, memory })
}

/// The scheduler knows nothing of in-place reuse, so its order for low memory is kept only if the arena really shrinks.
fn in_leanest_order(buffers: &Buffers, graph: &Graph) -> Result<Arrangement, oarlock_gc::Error> {
    let sequence = graph.order(Strategy::LowestMemory);
    let as_written = in_program_order(buffers, sequence.len())?;
    if sequence == as_written.sequence {
        return Ok(as_written);
    }
    let memory = place_buffers(buffers, &Order::sequence(&sequence)?)?;
    if memory.arena_size() < as_written.memory.arena_size() {
        Ok(Arrangement { sequence, schedule: None, memory })
    } else {
        Ok(as_written)
    }
}

fn place_buffers(buffers: &Buffers, order: &Order) -> Result<oarlock_gc::Plan, oarlock_gc::Error> {
    let memory = buffers.plan(order, oarlock_gc::Options::default().alignment(CACHE_LINE as u64))?;
    debug_assert_eq!(memory.check(buffers, order), Ok(()));
    Ok(memory)
}
