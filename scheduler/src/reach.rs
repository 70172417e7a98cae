//! Answers whether a path leads from one task to another, exactly, with a fixed number of bytes for each task.
//!
//! No index of that size answers every question in constant time. So each task has a label that settles most of them, and a
//! search settles the rest. It goes on only through the tasks whose labels leave the question open. A label has two parts.
//!
//! - **Chains.** A few long paths are chosen. For each, a task knows the last member that leads to it and the first that
//!   it leads to. If `a` leads to a member that leads to `b`, there is a path. If a member leads to `a` but not to `b`, or
//!   `b` leads to one that `a` does not, there is none. That settles every question about a member, and so all of a
//!   narrow graph, and any two tasks with a join between them.
//! - **Walks.** Two depth-first walks take each task's followers in opposite orders, and number a task as they leave it.
//!   All that `a` leads to is numbered before it, and no lower than its lowest descendant. What the walk first reached
//!   through `a` is a range of numbers. That settles trees, and branches side by side, however many there are.

use std::collections::HashSet;

use crate::{Graph, TaskId};

/// So many chains make their part of a label one cache line.
const CHAINS: usize = 8;

/// How a task stands to one walk.
#[derive(Clone, Copy, Debug, Default)]
struct Visit {
    /// Its number, from 1. It is 0 until the walk has left it.
    number: u32,
    /// The tasks numbered from this up to its own were reached through it.
    first_below: u32,
    /// The lowest number that it leads to, its own included.
    lowest: u32,
}

#[derive(Clone, Copy, Debug)]
struct Label {
    visits: [Visit; 2],
    /// For each chain, how many of its members lead to the task or are the task.
    members_before: [u32; CHAINS],
    /// For each chain, the index of the first member that the task leads to or is. Without one it is above every index.
    first_after: [u32; CHAINS],
    /// Its index in the graph's topological order.
    position: u32,
}

impl Label {
    /// Whether a path leads from this task to another, if their labels tell.
    fn leads_to(&self, other: &Self) -> Option<bool> {
        if self.position >= other.position {
            return Some(false);
        }
        for (from, to) in self.visits.iter().zip(&other.visits) {
            if to.number > from.number || to.lowest < from.lowest {
                return Some(false);
            }
            if to.number >= from.first_below {
                return Some(true);
            }
        }
        for chain in 0..CHAINS {
            if self.first_after[chain] < other.members_before[chain] {
                return Some(true);
            }
            if self.members_before[chain] > other.members_before[chain]
                || self.first_after[chain] > other.first_after[chain]
            {
                return Some(false);
            }
        }
        None
    }
}

/// A label for each task.
#[derive(Clone, Debug)]
pub(crate) struct Reachability(Vec<Label>);

impl Reachability {
    pub(crate) fn new(graph: &Graph) -> Self {
        let blank = Label {
            visits: [Visit::default(); 2],
            members_before: [0; CHAINS],
            first_after: [u32::MAX; CHAINS],
            position: 0,
        };
        let mut index = Self(vec![blank; graph.tasks.len()]);
        for (&task, position) in graph.topological.iter().zip(0..) {
            index.0[task].position = position;
        }
        index.choose_chains(graph);
        index.spread_chains(graph);
        index.walk(graph, 0, |tasks| tasks.iter());
        index.walk(graph, 1, |tasks| tasks.iter().rev());
        index
    }

    pub(crate) fn has_path(&self, graph: &Graph, first: TaskId, second: TaskId) -> bool {
        let target = &self.0[second];
        if let Some(answer) = self.0[first].leads_to(target) {
            return answer;
        }
        let mut seen = HashSet::new();
        let mut open = vec![first];
        while let Some(task) = open.pop() {
            if graph.downstream[task].binary_search(&second).is_ok() {
                return true;
            }
            for &next in &graph.downstream[task] {
                match self.0[next].leads_to(target) {
                    Some(true) => return true,
                    None if seen.insert(next) => open.push(next),
                    _ => {}
                }
            }
        }
        false
    }

    /// Each chain in turn is made of the tasks that are on no chain yet, along the path that has the most of them.
    fn choose_chains(&mut self, graph: &Graph) {
        let mut is_free = vec![true; self.0.len()];
        // For each task, the most free tasks on a path that starts with it.
        let mut lengths = vec![0_u32; self.0.len()];
        for chain in 0..CHAINS {
            for &task in graph.topological.iter().rev() {
                let rest = graph.downstream[task].iter().map(|&next| lengths[next]).max().unwrap_or(0);
                lengths[task] = rest + u32::from(is_free[task]);
            }
            let mut members = 0;
            let mut next = (0..lengths.len()).max_by_key(|&task| lengths[task]);
            while let Some(task) = next {
                if std::mem::take(&mut is_free[task]) {
                    self.0[task].first_after[chain] = members;
                    members += 1;
                    self.0[task].members_before[chain] = members;
                }
                next = graph.downstream[task].iter().copied().max_by_key(|&next| lengths[next]);
            }
            if members == 0 {
                break;
            }
        }
    }

    /// Passes what the chains' members know of themselves down every edge, and then up every edge.
    fn spread_chains(&mut self, graph: &Graph) {
        for &task in &graph.topological {
            for &before in &graph.upstream[task] {
                let known = self.0[before].members_before;
                for (own, known) in self.0[task].members_before.iter_mut().zip(known) {
                    *own = known.max(*own);
                }
            }
        }
        for &task in graph.topological.iter().rev() {
            for &next in &graph.downstream[task] {
                let known = self.0[next].first_after;
                for (own, known) in self.0[task].first_after.iter_mut().zip(known) {
                    *own = known.min(*own);
                }
            }
        }
    }

    /// Makes one of the walks. `in_turn` goes through a list of tasks in that walk's direction.
    fn walk<'a, Turns>(&mut self, graph: &'a Graph, walk: usize, in_turn: impl Fn(&'a [TaskId]) -> Turns)
    where
        Turns: Iterator<Item = &'a TaskId>,
    {
        // A walk has a table to itself, since its steps are scattered and a label is large.
        let mut visits = vec![Visit::default(); self.0.len()];
        let mut next_number = 1;
        let mut stack = Vec::new();
        for &source in in_turn(&graph.topological).filter(|&&task| graph.upstream[task].is_empty()) {
            visits[source].first_below = next_number;
            stack.push((source, in_turn(&graph.downstream[source])));
            while let Some((task, followers)) = stack.last_mut() {
                if let Some(&next) = followers.find(|&&next| visits[next].number == 0) {
                    visits[next].first_below = next_number;
                    stack.push((next, in_turn(&graph.downstream[next])));
                    continue;
                }
                let below = graph.downstream[*task].iter().map(|&next| visits[next].lowest);
                visits[*task].lowest = below.fold(next_number, u32::min);
                visits[*task].number = next_number;
                next_number += 1;
                stack.pop();
            }
        }
        for (label, visit) in self.0.iter_mut().zip(visits) {
            label.visits[walk] = visit;
        }
    }
}
