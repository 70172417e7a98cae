//! A plan as it is given to a device: lanes become streams, and waits become events.
//!
//! The main lane is the run's own stream. The others start after it and are joined to it at the end. So between segments,
//! and from one run to the next, recording that one stream covers every use of every buffer.

use std::ops::Range;

use index_vec::define_index_type;
use oarlock_gc::BufferId;
use oarlock_scheduler::{Schedule, TaskId};

use super::arrange::Arrangement;
use super::lowered::{Lowered, Site};
use super::{LaneId, StepId};

define_index_type! {
    /// An event of one plan. They are numbered in the order in which they are recorded.
    pub(crate) struct EventId = usize;
}

/// One call on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    Launch {
        step: StepId,
        lane: LaneId,
    },
    Record {
        lane: LaneId,
    },
    Wait {
        lane: LaneId,
        event: EventId,
    },
    /// These bytes of the arena have had their last use.
    MarkDead {
        offset: usize,
        length: usize,
    },
}

/// A graph has its addresses built in. So a value that enters or leaves one is copied through a fixed part of the arena.
#[derive(Clone, Copy)]
pub(crate) struct GraphSlot {
    pub offset: usize,
    pub length: usize,
}

/// What a plan needs beyond its steps to run on a device.
pub(crate) struct Queueing {
    pub script: Script,
    /// Where in the arena the plan's literals are uploaded to.
    pub literals_offset: usize,
    /// If the plan can be a graph: a slot for each value that enters, and then for each that leaves.
    pub graph_slots: Option<Vec<GraphSlot>>,
}

/// The calls that run a plan's steps, with no wait that the others imply.
#[derive(Default)]
pub(crate) struct Script {
    /// The lanes that start by waiting for the main one. Any other begins with a wait of its own.
    pub forked: Vec<LaneId>,
    pub commands: Vec<Command>,
    /// The lanes that the main one waits for at the end. Any other is joined through one of those, or has been already.
    pub joined: Vec<LaneId>,
}

/// `step_of` gives each task's step. With `marks_dead_bytes`, the script says when each value in the arena dies.
pub(super) fn script(
    lowered: &Lowered,
    arrangement: &Arrangement,
    step_of: &[StepId],
    marks_dead_bytes: bool,
) -> Script {
    let schedule = arrangement.schedule.as_ref();
    let mut script = Script::default();
    if let Some(schedule) = schedule {
        script.forked = forked_lanes(schedule);
        script.joined = joined_lanes(schedule);
    }
    let dying = if marks_dead_bytes { dying_bytes(lowered, arrangement) } else { Vec::new() };
    let mut event_after = vec![None; arrangement.sequence.len()];
    let mut next_event = EventId::new(0);
    for (position, &task) in arrangement.sequence.iter().enumerate() {
        let lane = schedule.map_or(LaneId::MAIN, |schedule| LaneId::new(schedule.lane_of(task)));
        for wait in schedule.map_or(&[][..], |schedule| schedule.waits(task)) {
            let event = event_after[wait.task].expect("a task comes after those that it waits for");
            script.commands.push(Command::Wait { lane, event });
        }
        script.commands.push(Command::Launch { step: step_of[task], lane });
        if schedule.is_some_and(|schedule| schedule.is_awaited(task)) {
            script.commands.push(Command::Record { lane });
            event_after[task] = Some(next_event);
            next_event += 1;
        }
        for bytes in dying.get(position).into_iter().flatten() {
            script.commands.push(Command::MarkDead { offset: bytes.start, length: bytes.len() });
        }
    }
    script
}

/// The lanes after the main one whose first task waits for no other.
fn forked_lanes(schedule: &Schedule) -> Vec<LaneId> {
    let starts_alone =
        |&lane: &usize| schedule.lane(lane).first().is_some_and(|&first| schedule.waits(first).is_empty());
    (1..schedule.lane_count()).filter(starts_alone).map(LaneId::new).collect()
}

/// The lanes after the main one whose last task is before no other lane's last.
fn joined_lanes(schedule: &Schedule) -> Vec<LaneId> {
    let last_tasks: Vec<TaskId> =
        (0..schedule.lane_count()).filter_map(|lane| schedule.lane(lane).last().copied()).collect();
    let mut joined = Vec::new();
    for &last in &last_tasks {
        let lane = LaneId::new(schedule.lane_of(last));
        if lane != LaneId::MAIN && !last_tasks.iter().any(|&other| schedule.happens_before(last, other)) {
            joined.push(lane);
        }
    }
    joined
}

/// For each position in the sequence, the bytes of the arena that hold nothing once that task has been queued.
///
/// They are those of the buffers whose lives end there, unless the task works in place: its result then lives on in them.
fn dying_bytes(lowered: &Lowered, arrangement: &Arrangement) -> Vec<Vec<Range<usize>>> {
    let memory = &arrangement.memory;
    let in_arena = |buffer: BufferId| {
        let location = memory.location(buffer);
        let length = lowered.buffer_infos[buffer].byte_count;
        (location.external.is_none() && length > 0).then(|| location.offset..location.offset + length)
    };
    let mut dying = vec![Vec::new(); arrangement.sequence.len()];
    for buffer in 0..lowered.buffer_infos.len() {
        let (Some(bytes), Some(life)) = (in_arena(buffer), memory.lifetime(buffer)) else { continue };
        let last_position = life.end - 1;
        let takes_over = |result: BufferId| {
            let lives_on = memory.lifetime(result).is_some_and(|later| later.end > life.end);
            lives_on && in_arena(result).is_some_and(|taken| taken.start < bytes.end && bytes.start < taken.end)
        };
        let results = lowered.steps[arrangement.sequence[last_position]].memory(&lowered.sites).outputs;
        if !results.iter().filter_map(Site::buffer).any(takes_over) {
            dying[last_position].push(bytes);
        }
    }
    dying
}
