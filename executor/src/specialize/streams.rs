//! A plan as it is given to a device: lanes become streams, and waits become events.
//!
//! The main lane is the run's own stream. The others start after it and are joined to it at the end. So between segments,
//! and from one run to the next, recording that one stream covers every use of every buffer.

use index_vec::define_index_type;
use oarlock_scheduler::{Schedule, TaskId};

use super::{LaneId, StepId};

define_index_type! {
    /// An event of one plan. They are numbered in the order in which they are recorded.
    pub(crate) struct EventId = usize;
}

/// One call on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    Launch { step: StepId, lane: LaneId },
    Record { lane: LaneId },
    Wait { lane: LaneId, event: EventId },
}

/// A graph has its addresses built in. So a value that enters or leaves one is copied through a fixed part of the arena.
#[derive(Clone, Copy)]
pub(crate) struct GraphSlot {
    pub offset: usize,
    pub length: usize,
}

/// What a plan needs beyond its steps to run on a device.
pub(crate) struct Queueing {
    pub commands: Vec<Command>,
    /// Where in the arena the plan's literals are uploaded to.
    pub literals_offset: usize,
    /// If the plan can be a graph: a slot for each value that enters, and then for each that leaves.
    pub graph_slots: Option<Vec<GraphSlot>>,
}

/// The calls that run these tasks. `step_of` gives each task's step.
pub(super) fn commands(sequence: &[TaskId], schedule: Option<&Schedule>, step_of: &[StepId]) -> Vec<Command> {
    let Some(schedule) = schedule else {
        return sequence.iter().map(|&task| Command::Launch { step: step_of[task], lane: LaneId::MAIN }).collect();
    };
    let mut script = Script { commands: Vec::new(), next_event: EventId::new(0) };
    script.fork(schedule);
    let mut event_after = vec![None; sequence.len()];
    for &task in sequence {
        let lane = LaneId::new(schedule.lane_of(task));
        for wait in schedule.waits(task) {
            script.wait(lane, event_after[wait.task].expect("a task comes after those that it waits for"));
        }
        script.commands.push(Command::Launch { step: step_of[task], lane });
        if schedule.is_awaited(task) {
            event_after[task] = Some(script.record(lane));
        }
    }
    script.join(schedule);
    script.commands
}

struct Script {
    commands: Vec<Command>,
    next_event: EventId,
}

impl Script {
    fn record(&mut self, lane: LaneId) -> EventId {
        self.commands.push(Command::Record { lane });
        self.next_event += 1;
        self.next_event - 1
    }

    fn wait(&mut self, lane: LaneId, event: EventId) {
        self.commands.push(Command::Wait { lane, event });
    }

    /// Starts the other lanes after the main one. A lane whose first task waits for another is after it already.
    fn fork(&mut self, schedule: &Schedule) {
        let mut start = None;
        for lane in 1..schedule.lane_count() {
            if schedule.lane(lane).first().is_some_and(|&first| schedule.waits(first).is_empty()) {
                let event = *start.get_or_insert_with(|| self.record(LaneId::MAIN));
                self.wait(LaneId::new(lane), event);
            }
        }
    }

    /// Ends the main lane after the others. One whose last task is before another lane's last is joined through that.
    fn join(&mut self, schedule: &Schedule) {
        let last_tasks: Vec<TaskId> =
            (0..schedule.lane_count()).filter_map(|lane| schedule.lane(lane).last().copied()).collect();
        for &last in &last_tasks {
            let lane = LaneId::new(schedule.lane_of(last));
            if lane != LaneId::MAIN && !last_tasks.iter().any(|&other| schedule.happens_before(last, other)) {
                let event = self.record(lane);
                self.wait(LaneId::MAIN, event);
            }
        }
    }
}
