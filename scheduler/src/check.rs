//! Judges orders, lanes and edges against the declared tasks, knowing nothing of how they were made.
//!
//! A plan is right if it runs each task once, cannot deadlock, and keeps these pairs in program order: two tasks that
//! touch one byte when either writes it, and two tasks with ordered effects. It must also keep each explicit edge, and
//! lanes must keep each pin.

use crate::extents::Extents;
use crate::lists::Lists;
use crate::tasks::MOST_ENTRIES;
use crate::writers::Writers;
use crate::{Error, TaskId, Tasks};

/// The first fault that a checker found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// The tasks themselves are wrongly declared.
    #[error(transparent)]
    Declaration(#[from] Error),
    /// The plan names a task that does not exist.
    #[error("task {0} is not declared")]
    Unknown(TaskId),
    /// The plan leaves a task out.
    #[error("task {0} never runs")]
    Missing(TaskId),
    /// The plan holds a task twice.
    #[error("task {0} runs twice")]
    Repeated(TaskId),
    /// The plan's waits form a cycle.
    #[error("task {0} waits for ever")]
    Deadlock(TaskId),
    /// The plan puts a task on a lane that its pin does not allow.
    #[error("task {task} is on lane {lane}, which its pin does not allow")]
    #[non_exhaustive]
    WrongLane {
        /// The task that is pinned.
        task: TaskId,
        /// The lane that the plan gives it.
        lane: usize,
    },
    /// The plan lets two tasks run in the wrong order, or at once.
    #[error("task {before} must end before task {after} starts, and nothing makes it")]
    #[non_exhaustive]
    Unordered {
        /// The task that must run first.
        before: TaskId,
        /// The task that must run second.
        after: TaskId,
    },
}

/// Where a plan puts a task. They are ordered by lane, and then within it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    lane: usize,
    position: usize,
}

/// A run in which each task starts once the edges allow it.
struct Rehearsal {
    /// The tasks that wait directly for each task.
    followers: Lists<TaskId>,
    order: Vec<TaskId>,
}

/// Checks a trace order, in near-linear time. It has no lanes, so pins play no part.
pub fn check_order(tasks: &Tasks, order: &[TaskId]) -> Result<(), Violation> {
    let slots = locate(tasks, &[order])?;
    require(obligations(tasks)?, |before, after| slots[before] < slots[after])
}

/// Checks lanes of tasks with waits given as `(before, after)`, in time linear in their size times the lanes.
///
/// A lane's number, which pins name, is its index in `lanes`.
pub fn check_lanes(
    tasks: &Tasks,
    lanes: &[impl AsRef<[TaskId]>],
    waits: impl IntoIterator<Item = (TaskId, TaskId)>,
) -> Result<(), Violation> {
    let slots = locate(tasks, lanes)?;
    let obligations = obligations(tasks)?;
    for (task, &Slot { lane, .. }) in slots.iter().enumerate() {
        if tasks.pin_of(task).is_some_and(|pin| !pin.contains(lane)) {
            return Err(Violation::WrongLane { task, lane });
        }
    }
    let within_lanes = lanes.iter().flat_map(|lane| lane.as_ref().windows(2).map(|pair| (pair[0], pair[1])));
    let Rehearsal { followers, order } = rehearse(tasks.len(), within_lanes.chain(waits))?;
    let width = lanes.len();
    // For each task and lane, how many of the lane's tasks are sure to have ended when the task starts.
    let mut ended = vec![0; tasks.len() * width];
    for task in order {
        for &follower in &followers[task] {
            for lane in 0..width {
                let known =
                    if lane == slots[task].lane { slots[task].position + 1 } else { ended[task * width + lane] };
                ended[follower * width + lane] = known.max(ended[follower * width + lane]);
            }
        }
    }
    require(obligations, |before, after| slots[before].position < ended[after * width + slots[before].lane])
}

/// Checks a downstream map given as `(before, after)` edges.
///
/// Dependencies with no edge of their own are traced 64 at a time over the tasks between their ends, so a graph
/// with very many long ones takes more than linear time.
pub fn check_edges(tasks: &Tasks, edges: impl IntoIterator<Item = (TaskId, TaskId)>) -> Result<(), Violation> {
    let Rehearsal { mut followers, order } = rehearse(tasks.len(), edges.into_iter())?;
    let mut positions = vec![0; order.len()];
    for (position, &task) in order.iter().enumerate() {
        positions[task] = position;
        followers.list_mut(task).sort_unstable();
    }
    let mut indirect = obligations(tasks)?;
    require(indirect.iter().copied(), |before, after| positions[before] < positions[after])?;
    indirect.retain(|(before, after)| followers[*before].binary_search(after).is_err());
    indirect.sort_unstable_by_key(|&(before, after)| (positions[before], after));

    // Each task of a batch has a bit, which flows down the edges. A pair is ordered if its first's bit reaches its second.
    let by_source: Vec<_> = indirect.chunk_by(|left, right| left.0 == right.0).collect();
    for batch in by_source.chunks(u64::BITS as usize) {
        let start = positions[batch[0][0].0];
        let end = batch.iter().copied().flatten().map(|&(_, after)| positions[after]).fold(start, usize::max);
        let mut sources = vec![0_u64; end - start + 1];
        for (bit, pairs) in batch.iter().enumerate() {
            sources[positions[pairs[0].0] - start] = 1 << bit;
        }
        for position in start..end {
            for &follower in followers[order[position]].iter().filter(|&&follower| positions[follower] <= end) {
                sources[positions[follower] - start] |= sources[position - start];
            }
        }
        for (bit, pairs) in batch.iter().enumerate() {
            require(pairs.iter().copied(), |_, after| sources[positions[after] - start] >> bit & 1 == 1)?;
        }
    }
    Ok(())
}

fn require(
    pairs: impl IntoIterator<Item = (TaskId, TaskId)>,
    ordered: impl Fn(TaskId, TaskId) -> bool,
) -> Result<(), Violation> {
    for (before, after) in pairs {
        if !ordered(before, after) {
            return Err(Violation::Unordered { before, after });
        }
    }
    Ok(())
}

/// Pairs that must be ordered, from which all other such pairs follow: each access with the nearest write of each of
/// its bytes, on either side of it.
fn obligations(tasks: &Tasks) -> Result<Vec<(TaskId, TaskId)>, Error> {
    let extents = Extents::new(tasks)?;
    let histories = extents.histories(tasks, |_| true);
    let mut pairs = Vec::new();
    let mut writers = Writers::default();
    for root in 0..histories.list_count() {
        for touch in &histories[root] {
            writers.visit(touch, |previous| pairs.push((previous, touch.task)));
        }
        writers.clear();
        for touch in histories[root].iter().rev() {
            writers.visit(touch, |next| pairs.push((touch.task, next)));
        }
        writers.clear();
    }
    pairs.retain(|(before, after)| before != after);
    let ordered = (0..tasks.len()).filter(|&task| tasks.tasks[task].ordered);
    pairs.extend(ordered.clone().zip(ordered.skip(1)));
    pairs.extend(&tasks.edges);
    Ok(pairs)
}

/// Each task's slot, if each has exactly one.
fn locate(tasks: &Tasks, lanes: &[impl AsRef<[TaskId]>]) -> Result<Vec<Slot>, Violation> {
    let mut slots = vec![None; tasks.len()];
    for (lane, members) in lanes.iter().enumerate() {
        for (position, &task) in members.as_ref().iter().enumerate() {
            if slots.get_mut(task).ok_or(Violation::Unknown(task))?.replace(Slot { lane, position }).is_some() {
                return Err(Violation::Repeated(task));
            }
        }
    }
    slots.into_iter().enumerate().map(|(task, slot)| slot.ok_or(Violation::Missing(task))).collect()
}

/// Runs tasks as `edges` release them. It fails if some task is never released.
fn rehearse(count: usize, edges: impl Iterator<Item = (TaskId, TaskId)>) -> Result<Rehearsal, Violation> {
    let edges: Vec<_> = edges.collect();
    if edges.len() > 2 * MOST_ENTRIES {
        return Err(Error::TooLarge.into());
    }
    let mut blockers = vec![0_usize; count];
    for &(before, after) in &edges {
        if before.max(after) >= count {
            return Err(Violation::Unknown(before.max(after)));
        }
        blockers[after] += 1;
    }
    let followers = Lists::group(count, edges.iter().copied());
    let mut order: Vec<TaskId> = (0..count).filter(|&task| blockers[task] == 0).collect();
    let mut done = 0;
    while let Some(&task) = order.get(done) {
        done += 1;
        for &follower in &followers[task] {
            blockers[follower] -= 1;
            if blockers[follower] == 0 {
                order.push(follower);
            }
        }
    }
    match blockers.iter().position(|&blockers| blockers > 0) {
        Some(task) => Err(Violation::Deadlock(task)),
        None => Ok(Rehearsal { followers, order }),
    }
}
