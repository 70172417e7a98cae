//! Spreads tasks over a bounded number of lanes, and works out the waits between them.
//!
//! [`assign`] gives each task a lane, and a [`budget`] adds earlier tasks that it must follow for memory's sake. The
//! [`schedule`] then turns all that a task must follow into the fewest waits.
//!
//! A task's *rank* is its index in the order that is being scheduled, and its *position* is its index within its lane.

mod assign;
mod budget;
mod schedule;

use assign::{Assignment, assign};
use budget::assign_within;
pub use schedule::{Schedule, Wait};

use crate::lane_set::LaneSet;
use crate::lists::Lists;
use crate::{Error, Graph, TaskId};

/// Which lanes [`Graph::schedule`] may use, what crossing between them costs, and how much memory they may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneOptions {
    lanes: usize,
    reserved: LaneSet,
    wait_cost: u64,
    memory_budget: Option<usize>,
}

impl LaneOptions {
    /// The most lanes that a schedule has. Every task carries a clock with an entry for each.
    pub const MAX_LANES: usize = LaneSet::CAPACITY;

    /// At most this many lanes, brought within 1 to [`MAX_LANES`](Self::MAX_LANES). Waits are free, and so is memory.
    pub fn new(lanes: usize) -> Self {
        Self { lanes: lanes.clamp(1, Self::MAX_LANES), reserved: LaneSet::EMPTY, wait_cost: 0, memory_budget: None }
    }

    /// The delay from the end of a task until another lane can act on it, in the unit of task costs.
    #[must_use]
    pub fn wait_cost(self, wait_cost: u64) -> Self {
        Self { wait_cost, ..self }
    }

    /// Keeps these lanes for the tasks that are [pinned](crate::TaskBuilder::lanes) to them. A task with no pin may take any
    /// lane that is not reserved.
    #[must_use]
    pub fn reserve(self, lanes: impl IntoIterator<Item = usize>) -> Self {
        Self { reserved: lanes.into_iter().fold(self.reserved, LaneSet::with), ..self }
    }

    /// No more than this many bytes are ever live at once, however fast or slow each lane runs. Tasks start later where
    /// they must, and waits keep any lane from running too far ahead.
    ///
    /// Bytes are counted as by [`Graph::peak_bytes`], and the peak of the order that is given is the least budget that it
    /// can meet. The schedule then has an [order](Schedule::order) of its own, which is the one to give a memory planner.
    #[must_use]
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }
}

/// An order, and what each of its tasks must follow. That goes by rank, so that each pass reads from front to back.
struct Ranked {
    order: Vec<TaskId>,
    /// By task.
    ranks: Vec<u32>,
    upstream: Lists<u32>,
}

impl Ranked {
    /// Tasks must keep the graph's edges, and these further `(before, after)` pairs.
    fn new(
        graph: &Graph,
        ranks: Vec<u32>,
        order: Vec<TaskId>,
        further: impl Iterator<Item = (TaskId, TaskId)> + Clone,
    ) -> Self {
        let edges = graph.upstream.pairs().chain(further.map(|(before, after)| (after, before)));
        let upstream = Lists::group(order.len(), edges.map(|(task, before)| (ranks[task] as usize, ranks[before])));
        Self { order, ranks, upstream }
    }
}

impl Graph {
    /// Takes tasks in `order` and gives each to the lane where it can start soonest, of those that its pin allows.
    ///
    /// If one lane can take all the tasks, the schedule uses more only if that makes the run strictly shorter.
    pub fn schedule(&self, order: &[TaskId], options: LaneOptions) -> Result<Schedule, Error> {
        let unreserved = LaneSet::below(options.lanes).difference(options.reserved);
        self.schedule_among(order, options, |task| self.tasks.pin_of(task).unwrap_or(unreserved))
    }

    /// Makes a schedule, with its waits and clocks, from your own choice of a lane for each task. Each lane runs its tasks
    /// as they come in `order`.
    ///
    /// A lane must be one of the options', reserved or not, and one that the task's pin allows.
    pub fn schedule_assigned(
        &self,
        order: &[TaskId],
        options: LaneOptions,
        lane_of: impl Fn(TaskId) -> usize,
    ) -> Result<Schedule, Error> {
        self.schedule_among(order, options, |task| {
            let assigned = LaneSet::EMPTY.with(lane_of(task));
            self.tasks.pin_of(task).map_or(assigned, |pin| pin.intersection(assigned))
        })
    }

    /// Gives each task one of the lanes that are both `allowed` for it and among the options'.
    fn schedule_among(
        &self,
        order: &[TaskId],
        options: LaneOptions,
        allowed: impl Fn(TaskId) -> LaneSet,
    ) -> Result<Schedule, Error> {
        let ranks = self.validate_order(order)?;
        let offered = LaneSet::below(options.lanes);
        let classes: Vec<LaneSet> = order.iter().map(|&task| allowed(task).intersection(offered)).collect();
        if let Some(rank) = classes.iter().position(|&class| class == LaneSet::EMPTY) {
            return Err(Error::NoLane(order[rank]));
        }
        let ranked = Ranked::new(self, ranks, order.to_vec(), std::iter::empty());
        let (ranked, mut assignment) = match options.memory_budget {
            Some(budget) => assign_within(budget, self, ranked, &classes, options)?,
            None => {
                let assignment = assign(self, &ranked, &classes, options);
                (ranked, assignment)
            }
        };
        let serial_cost = self.total_cost();
        if let Some(lane) = classes.into_iter().fold(offered, LaneSet::intersection).lowest()
            && serial_cost <= assignment.makespan
        {
            assignment = Assignment { lanes: vec![lane as u8; order.len()], makespan: serial_cost };
        }
        Ok(Schedule::connect(ranked, &assignment))
    }
}
