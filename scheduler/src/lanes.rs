//! Spreads tasks over a bounded number of lanes, and works out the waits between them.

use crate::rows::Rows;
use crate::{Error, Graph, TaskId, Violation, check_lanes, check_order};

/// How many lanes [`Graph::schedule`] may use, and what crossing between them costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneOptions {
    lanes: usize,
    wait_cost: u64,
}

impl LaneOptions {
    /// The most lanes that a schedule has. Every task carries a clock with an entry for each.
    pub const MAX_LANES: usize = 64;

    /// At most this many lanes, brought within 1 to [`MAX_LANES`](Self::MAX_LANES). Waits are free.
    pub fn new(lanes: usize) -> Self {
        Self { lanes: lanes.clamp(1, Self::MAX_LANES), wait_cost: 0 }
    }

    /// The delay from the end of a task until another lane can act on it, in the unit of task costs.
    #[must_use]
    pub fn wait_cost(self, wait_cost: u64) -> Self {
        Self { wait_cost, ..self }
    }
}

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
    lanes: Rows<TaskId>,
    slots: Vec<Slot>,
    /// By rank, as are `awaited` and `clocks`, so that following the order goes straight through memory.
    waits: Rows<Wait>,
    awaited: Vec<bool>,
    /// For each task and lane, how many of the lane's tasks are sure to have ended when the task starts.
    clocks: Vec<usize>,
    makespan: u64,
}

impl Graph {
    /// Takes tasks in `order` and gives each to the lane where it can start soonest.
    ///
    /// The schedule has no empty lane, and a single lane unless more make the run strictly shorter.
    pub fn schedule(&self, order: &[TaskId], options: LaneOptions) -> Result<Schedule, Error> {
        let ranks = self.validate_order(order)?;
        // From here on tasks go by rank, so that each pass reads its tables from front to back.
        let edges = self.upstream.pairs().map(|(task, before)| (ranks[task] as usize, ranks[before]));
        let upstream = Rows::group(order.len(), edges);
        let serial = self.total_cost();
        let (assignment, makespan) = (options.lanes > 1)
            .then(|| assign(&upstream, order.iter().map(|&task| self.tasks.tasks[task].cost).collect(), options))
            .filter(|&(_, makespan)| makespan < serial)
            .unwrap_or_else(|| (vec![0; order.len()], serial));
        Ok(Schedule::connect(&upstream, order, &ranks, &assignment, makespan))
    }
}

/// Each task's lane, and when the last task ends. Tasks go by rank.
fn assign(upstream: &Rows<u32>, costs: Vec<u64>, options: LaneOptions) -> (Vec<u8>, u64) {
    let mut assignment = vec![0_u8; costs.len()];
    // A task's cost gives way to its end once it has a lane.
    let mut ends = costs;
    let mut lane_ends = vec![0_u64; options.lanes];
    for task in 0..ends.len() {
        let inputs = upstream[task].iter().map(|&before| {
            (ends[before as usize].saturating_add(options.wait_cost), usize::from(assignment[before as usize]))
        });
        // Only the lane of the input that arrives last can do better than waiting for that input.
        let latest = inputs.clone().max_by_key(|&(arrival, _)| arrival);
        let (away_start, home) = latest.map_or((0, None), |(arrival, lane)| (arrival, Some(lane)));
        let home_start = inputs.filter(|&(_, lane)| Some(lane) != home).map(|(arrival, _)| arrival).max().unwrap_or(0);
        let choices = lane_ends.iter().enumerate().map(|(lane, &lane_end)| {
            let away = Some(lane) != home;
            let start = lane_end.max(if away { away_start } else { home_start });
            // On a tie, avoid a wait, then leave the smallest idle gap, which also keeps unused lanes unused.
            (start, away, start - lane_end, lane)
        });
        let (start, _, _, lane) = choices.min().unwrap_or_default();
        assignment[task] = lane as u8;
        ends[task] = start.saturating_add(ends[task]);
        lane_ends[lane] = ends[task];
    }
    (assignment, lane_ends.into_iter().max().unwrap_or(0))
}

impl Schedule {
    /// Adds the fewest waits that make an assignment respect the graph. `upstream` and `assignment` go by rank.
    fn connect(upstream: &Rows<u32>, order: &[TaskId], ranks: &[u32], assignment: &[u8], makespan: u64) -> Self {
        let count = order.len();
        let width = assignment.iter().max().map_or(0, |&last| usize::from(last) + 1);
        let lane_at = |rank: usize| usize::from(assignment[rank]);
        let lanes = Rows::group(width, (0..count).map(|rank| (lane_at(rank), order[rank])));

        let mut positions: Vec<u32> = Vec::with_capacity(count);
        let mut clocks = Vec::with_capacity(count * width);
        let mut awaited = vec![false; count];
        let mut waits = Rows::with_capacity(count, 0);
        let mut lane_clocks = vec![0; width * width];
        // For each pair of lanes, the rank after the latest task that the first has needed from the second.
        let mut lane_horizons = vec![0; width * width];
        let mut needed: Vec<(usize, Wait)> = Vec::with_capacity(width);
        let mut row = Vec::with_capacity(width);
        for rank in 0..count {
            let own_lane = lane_at(rank);
            let clock = &mut lane_clocks[own_lane * width..][..width];
            let horizons = &mut lane_horizons[own_lane * width..][..width];
            horizons[own_lane] = rank;
            for before in upstream[rank].iter().map(|&before| before as usize) {
                let lane = lane_at(before);
                // The horizon rules out most distant inputs without a look at their positions.
                if horizons[lane] <= before && clock[lane] <= positions[before] as usize {
                    let wait = Wait { task: order[before], lane, position: positions[before] as usize };
                    (horizons[lane], clock[lane]) = (before + 1, wait.position + 1);
                    needed.retain(|(_, other)| other.lane != lane);
                    needed.push((before, wait));
                }
            }
            for &(before, wait) in &needed {
                if needed.iter().all(|(other, _)| clocks[other * width + wait.lane] <= wait.position) {
                    for (entry, &seen) in clock.iter_mut().zip(&clocks[before * width..]) {
                        *entry = usize::max(seen, *entry);
                    }
                    awaited[before] = true;
                    row.push(wait);
                }
            }
            needed.clear();
            waits.push_row(row.drain(..));
            clocks.extend_from_slice(clock);
            positions.push(clock[own_lane] as u32);
            clock[own_lane] += 1;
        }
        let slot = |&rank: &u32| Slot { rank, position: positions[rank as usize], lane: assignment[rank as usize] };
        Self { order: order.to_vec(), lanes, slots: ranks.iter().map(slot).collect(), waits, awaited, clocks, makespan }
    }

    fn rank_of(&self, task: TaskId) -> usize {
        self.slots[task].rank as usize
    }

    /// The order that the schedule was made from. Every lane and every wait agrees with it.
    pub fn order(&self) -> &[TaskId] {
        &self.order
    }

    /// The number of lanes in use.
    pub fn lane_count(&self) -> usize {
        self.lanes.row_count()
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
