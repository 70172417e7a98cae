//! Trace orders: ways to run a graph's tasks one at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::lists::Lists;
use crate::{Error, Graph, TaskId, memory};

/// How [`Graph::order`] chooses among the tasks that are ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// The highest priority, then the lowest id.
    #[default]
    Program,
    /// The lowest peak of live bytes that a few heuristics find. It is [`Program`](Self::Program) order itself
    /// unless another order is strictly better.
    LowestMemory,
    /// The task with the dearest path still ahead of it, then as [`Program`](Self::Program). This gives the
    /// shortest runs on lanes, but starts many branches at once, and so can need several times the memory.
    CriticalPath,
}

impl Graph {
    /// Every task once, each after all that it depends on.
    pub fn order(&self, strategy: Strategy) -> Vec<TaskId> {
        let tasks = &self.tasks.tasks;
        match strategy {
            Strategy::Program if tasks.windows(2).all(|pair| pair[0].priority == pair[1].priority) => {
                self.topological.clone()
            }
            Strategy::Program => sort_by_key(&self.upstream, &self.downstream, |task| tasks[task].priority),
            Strategy::LowestMemory => memory::lowest_order(self, self.order(Strategy::Program)),
            Strategy::CriticalPath => {
                let costs = self.costs_to_end();
                let key = |task: TaskId| (costs[task], tasks[task].priority);
                if self.edges().any(|(before, after)| costs[before] == costs[after]) {
                    return sort_by_key(&self.upstream, &self.downstream, key);
                }
                // Costs fall along every edge, so a plain sort gives the same order without a large heap's cache misses.
                let entry = |task: TaskId| (Reverse(costs[task]), Reverse(tasks[task].priority), task as u32);
                let mut keys: Vec<_> = (0..tasks.len()).map(entry).collect();
                keys.sort_unstable();
                keys.into_iter().map(|(.., task)| task as usize).collect()
            }
        }
    }

    /// The most bytes that are live at once when tasks run in `order`, saturating at `usize::MAX`.
    ///
    /// A resource is live from its first task to its last, both included, through all its views and parts. It is live from
    /// the start if a read finds none of its bytes written, and to the end if it is [kept](crate::Tasks::keep).
    pub fn peak_bytes(&self, order: &[TaskId]) -> Result<usize, Error> {
        let ranks = self.validate_order(order)?;
        Ok(usize::try_from(self.footprints().peak(&ranks)).unwrap_or(usize::MAX))
    }

    /// Each task's index in `order`, if that is valid.
    pub(crate) fn validate_order(&self, order: &[TaskId]) -> Result<Vec<u32>, Error> {
        // Going through the edges as they lie in memory is much faster than following the order, but names no culprit.
        if order.len() == self.tasks.len() && order.iter().all(|&task| task < order.len()) {
            let ranks = ranks(order);
            let is_complete = ranks.iter().enumerate().all(|(task, &rank)| rank > 0 || order[0] == task);
            if is_complete && self.upstream.pairs().all(|(task, before)| ranks[before] < ranks[task]) {
                return Ok(ranks);
            }
        }
        let mut done = vec![false; self.tasks.len()];
        for &task in order {
            if done.get(task) != Some(&false) || self.upstream[task].iter().any(|&before| !done[before]) {
                return Err(Error::InvalidOrder(task));
            }
            done[task] = true;
        }
        match done.iter().position(|&done| !done) {
            Some(missing) => Err(Error::InvalidOrder(missing)),
            None => Ok(ranks(order)),
        }
    }
}

/// A topological sort that takes the greatest key first, then the lowest id. It omits tasks stuck behind a cycle.
pub(crate) fn sort_by_key<Key: Ord>(
    upstream: &Lists<TaskId>,
    downstream: &Lists<TaskId>,
    key: impl Fn(TaskId) -> Key,
) -> Vec<TaskId> {
    let count = upstream.list_count();
    let entry = |task| (key(task), Reverse(task));
    let mut waiting: Vec<u32> = (0..count).map(|task| upstream[task].len() as u32).collect();
    let mut ready: BinaryHeap<_> = (0..count).filter(|&task| waiting[task] == 0).map(entry).collect();
    let mut order = Vec::with_capacity(count);
    while let Some((_, Reverse(task))) = ready.pop() {
        order.push(task);
        for &next in &downstream[task] {
            waiting[next] -= 1;
            if waiting[next] == 0 {
                ready.push(entry(next));
            }
        }
    }
    order
}

/// Each task's index in `order`, which holds every task once.
pub(crate) fn ranks(order: &[TaskId]) -> Vec<u32> {
    let mut ranks = vec![0; order.len()];
    for (&task, rank) in order.iter().zip(0..) {
        ranks[task] = rank;
    }
    ranks
}
