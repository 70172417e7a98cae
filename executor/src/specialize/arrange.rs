//! Orders a segment's steps, spreads them over lanes, and gives every buffer its offset in the arena.
//!
//! The scheduler knows only tasks and the collector only buffers, and this is where they meet: the order that the one
//! chooses tells the other which buffers can never be live at once.

mod lanes;

use lanes::LaneChoice;
pub(super) use lanes::WAKING_COST;
use oarlock_gc::{Buffers, Order};
use oarlock_scheduler::{Graph, Schedule, Strategy, TaskId};

use super::Planner;
use super::lowered::{CACHE_LINE, Lowered};
use crate::{Error, ErrorKind};

/// What an arrangement is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    /// The shortest run that the mode allows, at a fair price in memory.
    Speed,
    /// The smallest arena, in trace order.
    Memory,
}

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

    fn arena_bytes(&self) -> usize {
        self.memory.arena_size()
    }
}

/// It takes the segment's [tasks](Lowered::tasks), which nothing needs afterwards.
pub(super) fn arrange(planner: &Planner, lowered: &mut Lowered, aim: Aim) -> Result<Arrangement, Error> {
    let graph = Graph::new(std::mem::take(&mut lowered.tasks)).map_err(unschedulable)?;
    let arrangement = if lowered.is_observed {
        in_program_order(&lowered.buffers, lowered.steps.len())?
    } else if aim == Aim::Speed
        && let Some(choice) = LaneChoice::new(planner, lowered, &graph)
    {
        choice.arrange()?
    } else {
        in_leanest_order(&lowered.buffers, &graph.order(Strategy::LowestMemory))?
    };
    debug_assert_eq!(oarlock_scheduler::check_order(graph.tasks(), &arrangement.sequence), Ok(()));
    Ok(arrangement)
}

fn on_lanes(buffers: &Buffers, schedule: Schedule) -> Result<Arrangement, Error> {
    let sequence = schedule.order().to_vec();
    let happens_before = |first, second| schedule.happens_before(first, second);
    let order = Order::lanes(&sequence, |task| schedule.lane_of(task), happens_before).map_err(unplaceable)?;
    Ok(Arrangement { sequence, schedule: Some(schedule), memory: place_buffers(buffers, &order)? })
}

fn in_program_order(buffers: &Buffers, task_count: usize) -> Result<Arrangement, Error> {
    let memory = place_buffers(buffers, &Order::program(task_count))?;
    Ok(Arrangement { sequence: (0..task_count).collect(), schedule: None, memory })
}

/// The scheduler knows nothing of in-place reuse, so its order for low memory is kept only if the arena really shrinks.
fn in_leanest_order(buffers: &Buffers, lean_order: &[TaskId]) -> Result<Arrangement, Error> {
    let as_written = in_program_order(buffers, lean_order.len())?;
    if lean_order == as_written.sequence {
        return Ok(as_written);
    }
    let memory = place_buffers(buffers, &Order::sequence(lean_order).map_err(unplaceable)?)?;
    if memory.arena_size() < as_written.arena_bytes() {
        Ok(Arrangement { sequence: lean_order.to_vec(), schedule: None, memory })
    } else {
        Ok(as_written)
    }
}

fn place_buffers(buffers: &Buffers, order: &Order) -> Result<oarlock_gc::Plan, Error> {
    let options = oarlock_gc::Options::default().alignment(CACHE_LINE as u64);
    let memory = buffers.plan(order, options).map_err(unplaceable)?;
    debug_assert_eq!(memory.check(buffers, order), Ok(()));
    Ok(memory)
}

fn unschedulable(cause: oarlock_scheduler::Error) -> Error {
    Error::new(ErrorKind::Model, cause)
}

fn unplaceable(cause: oarlock_gc::Error) -> Error {
    Error::new(ErrorKind::Memory, format!("cannot lay out the run's memory: {cause}"))
}
