//! Works out the waits between lanes, and answers questions about the outcome.

use super::{Assignment, Ranked};
use crate::lists::Lists;
use crate::{Graph, TaskId, Violation, check_lanes, check_order};

/// A task on another lane that must end before the waiting task starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// The task waited for.
    pub task: TaskId,
    /// Its lane.
    pub lane: usize,
    /// Its index within that lane.
    pub position: usize,
}

/// Where a task stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Slot {
    /// Its index in the order.
    rank: u32,
    /// Its index within its lane.
    position: u32,
    lane: u8,
}

/// Tasks on lanes. Each lane runs its tasks in order, and holds before a task until that task's waits are over.
///
/// Methods panic on a task or lane that the schedule does not have, as indexing a slice does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    order: Vec<TaskId>,
    lanes: Lists<TaskId>,
    slots: Vec<Slot>,
    /// By rank, as are `awaited` and `clocks`, so that following the order goes straight through memory.
    waits: Lists<Wait>,
    awaited: Vec<bool>,
    /// For each task and lane, how many of the lane's tasks are sure to have ended when the task starts.
    clocks: Vec<usize>,
    makespan: u64,
}

/// A task on another lane that the task in hand may have to wait for.
#[derive(Clone, Copy)]
struct Candidate {
    rank: usize,
    wait: Wait,
}

impl Schedule {
    /// Adds the fewest waits that make an assignment respect the graph.
    ///
    /// Each lane has a vector clock: for every lane, how many of its tasks are sure to have ended by now. Tasks are taken
    /// in order, and each is given its waits in two sieves.
    ///
    /// 1. An input that the lane's clock already covers needs no wait. Of the others, only the latest on each lane is a
    ///    candidate, since a lane runs in order.
    /// 2. A candidate that had ended before another candidate started is implied by that one, and is dropped.
    ///
    /// The clock then takes in those of the tasks waited for. What is left cannot be implied by anything else, so no
    /// wait can be spared. Say that `d` reads `a`, `b` and `c`, which are on three other lanes, and that `b` waited for
    /// `a`. If `d`'s lane has waited before for a task after `c`, the first sieve drops `c`. The second drops `a`, which
    /// `b`'s clock covers. So `d` waits for `b` alone.
    pub(super) fn connect(Ranked { order, ranks, upstream }: Ranked, assignment: &Assignment) -> Self {
        let count = order.len();
        let width = assignment.lanes.iter().max().map_or(0, |&last| usize::from(last) + 1);
        let lane_at = |rank: usize| usize::from(assignment.lanes[rank]);
        let lanes = Lists::group(width, (0..count).map(|rank| (lane_at(rank), order[rank])));

        let mut positions: Vec<u32> = Vec::with_capacity(count);
        let mut clocks = Vec::with_capacity(count * width);
        let mut awaited = vec![false; count];
        let mut waits = Lists::with_capacity(count, 0);
        let mut lane_clocks = vec![0; width * width];
        // For each pair of lanes, the rank after the latest task that the first has needed from the second.
        let mut lane_horizons = vec![0; width * width];
        let mut candidates: Vec<Candidate> = Vec::with_capacity(width);
        let mut kept = Vec::with_capacity(width);
        for rank in 0..count {
            let own_lane = lane_at(rank);
            let clock = &mut lane_clocks[own_lane * width..][..width];
            let horizons = &mut lane_horizons[own_lane * width..][..width];
            horizons[own_lane] = rank;

            for before in upstream[rank].iter().map(|&before| before as usize) {
                let lane = lane_at(before);
                // The horizon rules out most distant inputs without a look at their positions, which would miss the cache.
                if horizons[lane] <= before && clock[lane] <= positions[before] as usize {
                    let wait = Wait { task: order[before], lane, position: positions[before] as usize };
                    horizons[lane] = before + 1;
                    clock[lane] = wait.position + 1;
                    candidates.retain(|other| other.wait.lane != lane);
                    candidates.push(Candidate { rank: before, wait });
                }
            }

            for &Candidate { rank: before, wait } in &candidates {
                let is_implied = candidates.iter().any(|other| clocks[other.rank * width + wait.lane] > wait.position);
                if !is_implied {
                    for (entry, &seen) in clock.iter_mut().zip(&clocks[before * width..]) {
                        *entry = usize::max(seen, *entry);
                    }
                    awaited[before] = true;
                    kept.push(wait);
                }
            }
            candidates.clear();
            waits.push(kept.drain(..));
            clocks.extend_from_slice(clock);
            positions.push(clock[own_lane] as u32);
            clock[own_lane] += 1;
        }
        let slot =
            |&rank: &u32| Slot { rank, position: positions[rank as usize], lane: assignment.lanes[rank as usize] };
        let slots = ranks.iter().map(slot).collect();
        Self { order, lanes, slots, waits, awaited, clocks, makespan: assignment.makespan }
    }

    fn rank_of(&self, task: TaskId) -> usize {
        self.slots[task].rank as usize
    }

    /// An order that every lane and every wait agrees with. It is the one that the schedule was made from, except under a
    /// [memory budget](crate::LaneOptions::memory_budget), where tasks are in the order of their planned starts.
    pub fn order(&self) -> &[TaskId] {
        &self.order
    }

    /// One more than the highest lane in use. A lower one is empty only if pins, reserved lanes or an assignment made it so.
    pub fn lane_count(&self) -> usize {
        self.lanes.list_count()
    }

    /// A lane's tasks, in the order that it runs them.
    pub fn lane(&self, lane: usize) -> &[TaskId] {
        &self.lanes[lane]
    }

    /// The lane that runs `task`.
    #[inline]
    pub fn lane_of(&self, task: TaskId) -> usize {
        self.slots[task].lane.into()
    }

    /// The index of `task` within its lane.
    pub fn position_of(&self, task: TaskId) -> usize {
        self.slots[task].position as usize
    }

    /// What `task` must wait for on other lanes. No wait is implied by lane order and the other waits.
    pub fn waits(&self, task: TaskId) -> &[Wait] {
        &self.waits[self.rank_of(task)]
    }

    /// Whether another lane waits for `task`, so that its end must be signalled.
    pub fn is_awaited(&self, task: TaskId) -> bool {
        self.awaited[self.rank_of(task)]
    }

    /// The vector clock of `task`, at `lane`: how many of that lane's tasks are sure to have ended when `task` starts.
    #[inline]
    pub fn clock(&self, task: TaskId, lane: usize) -> usize {
        self.clocks[self.rank_of(task) * self.lane_count()..][..self.lane_count()][lane]
    }

    /// Whether `first` ends before `second` starts in every run. No task happens before itself.
    #[inline]
    pub fn happens_before(&self, first: TaskId, second: TaskId) -> bool {
        self.position_of(first) < self.clock(second, self.lane_of(first))
    }

    /// When the last task ends, if tasks and waits take what their costs say.
    pub fn makespan(&self) -> u64 {
        self.makespan
    }

    /// Gives this schedule to [`check_order`] and [`check_lanes`].
    pub fn check(&self, graph: &Graph) -> Result<(), Violation> {
        check_order(&graph.tasks, &self.order)?;
        let lanes: Vec<_> = (0..self.lane_count()).map(|lane| self.lane(lane)).collect();
        check_lanes(&graph.tasks, &lanes, self.waits.pairs().map(|(rank, wait)| (wait.task, self.order[rank])))
    }
}
