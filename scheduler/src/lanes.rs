//! Spreads tasks over a bounded number of lanes, and works out the waits between them.
//!
//! A task's *rank* is its index in the order that is being scheduled, and its *position* is its index within its lane.

use crate::lists::Lists;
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
    lanes: Lists<TaskId>,
    slots: Vec<Slot>,
    /// By rank, as are `awaited` and `clocks`, so that following the order goes straight through memory.
    waits: Lists<Wait>,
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
        let upstream = Lists::group(order.len(), edges);
        let mut assignment = Assignment { lanes: vec![0; order.len()], makespan: self.total_cost() };
        if options.lanes > 1 {
            let costs = order.iter().map(|&task| self.tasks.tasks[task].cost).collect();
            let spread = assign(&upstream, costs, options);
            if spread.makespan < assignment.makespan {
                assignment = spread;
            }
        }
        Ok(Schedule::connect(&upstream, order, &ranks, &assignment))
    }
}

/// A lane for each task, by rank.
struct Assignment {
    lanes: Vec<u8>,
    /// When the last task ends.
    makespan: u64,
}

/// A lane that a task could take. The least is the best: the earliest start, then no wait, then the smallest idle gap,
/// which also keeps unused lanes unused.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Choice {
    start: u64,
    is_away: bool,
    idle_gap: u64,
    lane: usize,
}

/// List scheduling: each task in turn takes the lane where it can start soonest. Tasks go by rank.
///
/// An input from another lane arrives a wait's cost after it ends. So the task can start no sooner than its latest input
/// arrives, on every lane but that input's own, its *home*. There, only the inputs from other lanes count. Two times
/// thus serve for all lanes, and a task costs its inputs plus the lanes rather than their product.
fn assign(upstream: &Lists<u32>, costs: Vec<u64>, options: LaneOptions) -> Assignment {
    #[derive(Clone, Copy)]
    struct Input {
        arrival: u64,
        lane: usize,
    }

    let mut lanes = vec![0_u8; costs.len()];
    // A task's cost gives way to its end once it has a lane.
    let mut ends = costs;
    let mut lane_ends = vec![0_u64; options.lanes];
    for task in 0..ends.len() {
        let inputs = upstream[task].iter().map(|&before| Input {
            arrival: ends[before as usize].saturating_add(options.wait_cost),
            lane: usize::from(lanes[before as usize]),
        });
        let latest = inputs.clone().max_by_key(|input| input.arrival);
        let home = latest.map(|input| input.lane);
        let away_start = latest.map_or(0, |input| input.arrival);
        let home_start = inputs.filter(|input| Some(input.lane) != home).map(|input| input.arrival).max().unwrap_or(0);
        let choices = lane_ends.iter().enumerate().map(|(lane, &lane_end)| {
            let is_away = Some(lane) != home;
            let start = lane_end.max(if is_away { away_start } else { home_start });
            Choice { start, is_away, idle_gap: start - lane_end, lane }
        });
        let best = choices.min().unwrap_or_default();
        lanes[task] = best.lane as u8;
        ends[task] = best.start.saturating_add(ends[task]);
        lane_ends[best.lane] = ends[task];
    }
    Assignment { lanes, makespan: lane_ends.into_iter().max().unwrap_or(0) }
}

/// A task on another lane that the task in hand may have to wait for.
#[derive(Clone, Copy)]
struct Candidate {
    rank: usize,
    wait: Wait,
}

impl Schedule {
    /// Adds the fewest waits that make an assignment respect the graph. `upstream` goes by rank.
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
    fn connect(upstream: &Lists<u32>, order: &[TaskId], ranks: &[u32], assignment: &Assignment) -> Self {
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
        Self { order: order.to_vec(), lanes, slots, waits, awaited, clocks, makespan: assignment.makespan }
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
