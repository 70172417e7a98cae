//! A plan as it is given to a device: lanes become streams, and waits become events.
//!
//! Lane 0 is the run's own stream. The others start after it and are joined to it at the end. So between segments, and
//! from one run to the next, recording that one stream covers every use of every buffer.

use oarlock_scheduler::Schedule;

/// One call on a stream. Events are numbered in the order in which they are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    Launch { step: usize, lane: usize },
    Record { lane: usize },
    Wait { lane: usize, event: usize },
}

/// What a plan needs beyond its steps to run on a device.
pub(crate) struct Queueing {
    pub commands: Vec<Command>,
    /// Where in the arena the plan's own values go.
    pub held_offset: usize,
    /// If the plan can be a graph: the offset in the arena and the length of a fixed slot for each value that enters,
    /// and then for each that leaves.
    pub slots: Option<Vec<(usize, usize)>>,
}

/// `step_of` gives each task's position among the plan's steps.
pub fn commands(sequence: &[usize], schedule: Option<&Schedule>, step_of: &[usize]) -> Vec<Command> {
    let Some(schedule) = schedule else {
        return sequence.iter().map(|&task| Command::Launch { step: step_of[task], lane: 0 }).collect();
    };
    let ends = |end: fn(&[usize]) -> Option<&usize>| -> Vec<(usize, usize)> {
        (0..schedule.lane_count()).filter_map(|lane| Some((lane, *end(schedule.lane(lane))?))).collect()
    };
    // A lane whose first task waits for another is after the start already, and one whose last task is before another
    // lane's last is joined through that.
    let forks = ends(<[_]>::first).into_iter().filter(|&(lane, first)| lane > 0 && schedule.waits(first).is_empty());
    let lasts = ends(<[_]>::last);
    let is_final = |last| !lasts.iter().any(|&(_, other)| other != last && schedule.happens_before(last, other));
    let joins = lasts.iter().filter(|&&(lane, last)| lane > 0 && is_final(last));

    let mut commands: Vec<_> = forks.map(|(lane, _)| Command::Wait { lane, event: 0 }).collect();
    let (mut events, mut event_of) = (usize::from(!commands.is_empty()), vec![0; sequence.len()]);
    commands.splice(..0, (events > 0).then_some(Command::Record { lane: 0 }));
    for &task in sequence {
        let lane = schedule.lane_of(task);
        commands.extend(schedule.waits(task).iter().map(|wait| Command::Wait { lane, event: event_of[wait.task] }));
        commands.push(Command::Launch { step: step_of[task], lane });
        if schedule.is_awaited(task) {
            commands.push(Command::Record { lane });
            (event_of[task], events) = (events, events + 1);
        }
    }
    for (&(lane, _), event) in joins.zip(events..) {
        commands.extend([Command::Record { lane }, Command::Wait { lane: 0, event }]);
    }
    commands
}
