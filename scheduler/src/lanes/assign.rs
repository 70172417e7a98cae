//! List scheduling: each task in turn takes the lane where it can start soonest. Tasks go by rank.

use super::{LaneOptions, Ranked};
use crate::lane_set::LaneSet;
use crate::{Graph, TaskId};

/// A lane for each task, by rank.
pub(super) struct Assignment {
    pub(super) lanes: Vec<u8>,
    /// When the last task ends.
    pub(super) makespan: u64,
}

/// Where and when the tasks so far run.
pub(super) struct Timeline {
    entries: Vec<Entry>,
    lane_ends: Vec<u64>,
    wait_cost: u64,
}

/// One task. A later one looks up both fields together.
#[derive(Clone, Copy)]
struct Entry {
    /// Its cost, which gives way to its end once it has a lane.
    end: u64,
    lane: u8,
}

/// A lane that a task could take. The least is the best: the earliest start, then no wait, then the smallest idle gap,
/// which also keeps unused lanes unused.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Choice {
    pub(super) start: u64,
    is_away: bool,
    idle_gap: u64,
    lane: usize,
}

impl Timeline {
    pub(super) fn new(graph: &Graph, order: &[TaskId], options: LaneOptions) -> Self {
        Self {
            entries: order.iter().map(|&task| Entry { end: graph.tasks.tasks[task].cost, lane: 0 }).collect(),
            lane_ends: vec![0; options.lanes],
            wait_cost: options.wait_cost,
        }
    }

    /// The best lane of a class, for a task that must follow these inputs and cannot start before `earliest`.
    ///
    /// An input from another lane arrives a wait's cost after it ends. So the task can start no sooner than its latest input
    /// arrives, on every lane but that input's own, its *home*. There, only the inputs from other lanes count. Two times
    /// thus serve for all lanes, and a task costs its inputs plus the lanes rather than their product.
    pub(super) fn choose(&self, inputs: &[u32], class: LaneSet, earliest: u64) -> Choice {
        #[derive(Clone, Copy)]
        struct Input {
            arrival: u64,
            lane: usize,
        }

        let inputs = inputs.iter().map(|&before| Input {
            arrival: self.entries[before as usize].end.saturating_add(self.wait_cost),
            lane: usize::from(self.entries[before as usize].lane),
        });
        let latest = inputs.clone().max_by_key(|input| input.arrival);
        let home = latest.map(|input| input.lane);
        let away_start = latest.map_or(0, |input| input.arrival);
        let home_start = inputs.filter(|input| Some(input.lane) != home).map(|input| input.arrival).max().unwrap_or(0);
        let allowed = self.lane_ends.iter().enumerate().filter(|&(lane, _)| class.contains(lane));
        let choices = allowed.map(|(lane, &lane_end)| {
            let is_away = Some(lane) != home;
            let start = lane_end.max(if is_away { away_start } else { home_start }).max(earliest);
            Choice { start, is_away, idle_gap: start - lane_end, lane }
        });
        choices.min().expect("every task has a lane to run on")
    }

    /// Puts a task where it was chosen to go, and gives its end.
    pub(super) fn place(&mut self, task: usize, choice: Choice) -> u64 {
        let end = choice.start.saturating_add(self.entries[task].end);
        self.entries[task] = Entry { end, lane: choice.lane as u8 };
        self.lane_ends[choice.lane] = end;
        end
    }

    pub(super) fn finish(self) -> Assignment {
        let lanes = self.entries.iter().map(|entry| entry.lane).collect();
        Assignment { lanes, makespan: self.lane_ends.into_iter().max().unwrap_or(0) }
    }
}

/// Gives each task a lane of its class.
pub(super) fn assign(graph: &Graph, ranked: &Ranked, classes: &[LaneSet], options: LaneOptions) -> Assignment {
    let mut timeline = Timeline::new(graph, &ranked.order, options);
    for (task, &class) in classes.iter().enumerate() {
        timeline.place(task, timeline.choose(&ranked.upstream[task], class, 0));
    }
    timeline.finish()
}
