//! Measures an order's peak of live bytes, and looks for an order with a low one.
//!
//! The best order is NP-hard to find. A greedy order suits graphs whose branches shrink their data at once; a
//! depth-first one suits branches that swell before they shrink. Both are measured against program order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::lists::Lists;
use crate::order::ranks;
use crate::{Graph, TaskId};

/// An order within one part in this many of the bound is not worth another pass over the graph.
const TOLERANCE: u64 = 1000;

/// A resource, and its users that have yet to run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Users {
    /// What the last of them releases: nothing, if the resource is kept.
    pub(crate) bytes: u64,
    pub(crate) count: u32,
    /// Their ids XORed together, which is the id itself once one is left.
    combined: u32,
}

/// What each task does to the live bytes. Sums saturate, which happens only in orders that no memory could hold.
#[derive(Clone, Debug)]
pub(crate) struct Footprints {
    /// The bytes that are live before any task runs.
    pub(crate) initial: u64,
    /// By resource: what its first user brings to life. That is nothing if it is live from the start.
    pub(crate) allocations: Vec<u64>,
    /// The bytes that each task brings to life in program order. Hazards make that so in every valid order, except that
    /// any writer of a tile may be the first.
    allocated: Vec<u64>,
    /// The roots that each task uses, each once.
    pub(crate) used: Lists<u32>,
    pub(crate) users: Vec<Users>,
}

impl Footprints {
    pub(crate) fn new(graph: &Graph) -> Self {
        let Graph { tasks, extents, .. } = graph;
        let size = |root: usize| tasks.resources[root].bytes as u64;
        let mut initial = 0_u64;
        let mut is_touched = vec![false; tasks.resources.len()];
        for &root in &graph.tiled_inputs {
            is_touched[root] = true;
            initial = initial.saturating_add(size(root));
        }
        let mut allocations = vec![0_u64; tasks.resources.len()];
        let mut allocated = vec![0_u64; tasks.len()];
        let mut used = Lists::with_capacity(tasks.len(), tasks.accesses.len());
        let mut list = Vec::new();
        for (task, allocated) in allocated.iter_mut().enumerate() {
            let touches = extents.touches(tasks, task);
            // Reads go first, so that updating a resource that nothing wrote counts it from the start.
            for touch in touches.clone().filter(|touch| !touch.writes).chain(touches.clone()) {
                if std::mem::replace(&mut is_touched[touch.root], true) {
                    continue;
                }
                if touch.writes {
                    allocations[touch.root] = size(touch.root);
                    *allocated = allocated.saturating_add(size(touch.root));
                } else {
                    initial = initial.saturating_add(size(touch.root));
                }
            }
            list.extend(touches.map(|touch| touch.root as u32));
            list.sort_unstable();
            list.dedup();
            used.push(list.drain(..));
        }

        let mut is_kept = vec![false; tasks.resources.len()];
        for resource in (0..tasks.resources.len()).filter(|&resource| tasks.resources[resource].kept) {
            is_kept[extents.of(resource).root] = true;
        }
        let mut users = Vec::with_capacity(tasks.resources.len());
        for (root, (is_touched, is_kept)) in is_touched.into_iter().zip(is_kept).enumerate() {
            if is_kept && !is_touched {
                initial = initial.saturating_add(size(root));
            }
            users.push(Users { bytes: if is_touched && !is_kept { size(root) } else { 0 }, count: 0, combined: 0 });
        }
        used.pairs().for_each(|(task, resource)| {
            users[resource as usize].count += 1;
            users[resource as usize].combined ^= task as u32;
        });
        Self { initial, allocations, allocated, used, users }
    }

    /// The most bytes that are live at once, given each task's index in an order. No branch here depends on a scattered
    /// load, so cache misses overlap.
    pub(crate) fn peak(&self, ranks: &[u32]) -> u64 {
        /// The ranks of a resource's first and last users.
        #[derive(Clone, Copy)]
        struct Life {
            first: u32,
            last: u32,
        }

        #[derive(Clone, Copy, Default)]
        struct Change {
            allocated: u64,
            released: u64,
        }

        let mut changes = vec![Change::default(); ranks.len().max(1)];
        let mut lives = vec![Life { first: changes.len() as u32 - 1, last: 0 }; self.users.len()];
        self.used.pairs().for_each(|(task, resource)| {
            let life = &mut lives[resource as usize];
            *life = Life { first: life.first.min(ranks[task]), last: life.last.max(ranks[task]) };
        });
        for ((life, users), &allocation) in lives.iter().zip(&self.users).zip(&self.allocations) {
            let allocated = &mut changes[life.first as usize].allocated;
            *allocated = allocated.saturating_add(allocation);
            let released = &mut changes[life.last as usize].released;
            *released = released.saturating_add(users.bytes);
        }
        let mut live = self.initial;
        let mut peak = self.initial;
        for change in changes {
            live = live.saturating_add(change.allocated);
            peak = peak.max(live);
            live = live.saturating_sub(change.released);
        }
        peak
    }

    /// The bytes that are live while `task` runs, whatever the order.
    fn touched(&self, task: TaskId) -> u64 {
        let sizes = self.used[task].iter().map(|&resource| self.users[resource as usize].bytes);
        sizes.fold(0, u64::saturating_add).max(self.allocated[task])
    }
}

/// The order with the lowest peak among `program` and those of the heuristics. On a tie, the earlier one wins.
pub(crate) fn lowest_order(graph: &Graph, program: Vec<TaskId>) -> Vec<TaskId> {
    let is_only_order = program.windows(2).all(|pair| graph.upstream[pair[1]].contains(&pair[0]));
    if is_only_order {
        return program;
    }
    let footprints = graph.footprints();
    let bound = (0..program.len()).map(|task| footprints.touched(task)).fold(footprints.initial, u64::max);
    let mut lowest = footprints.peak(&ranks(&program));
    let mut best = program;
    for heuristic in [depth_first, greedy] {
        if lowest <= bound.saturating_add(bound / TOLERANCE) {
            break;
        }
        let order = heuristic(graph, footprints);
        let peak = footprints.peak(&ranks(&order));
        if peak < lowest {
            lowest = peak;
            best = order;
        }
    }
    best
}

/// Runs the ready task that grows the live bytes least.
///
/// A task's growth is what it allocates, less what it is the last user of. That falls whenever a resource is left with one
/// user, and [`Users::combined`] names that user with no list to search. So each use of a resource costs at most one entry
/// in the heap of ready tasks.
fn greedy(graph: &Graph, footprints: &Footprints) -> Vec<TaskId> {
    struct Candidate {
        growth: i64,
        /// How many of its dependencies have yet to run.
        waiting: u32,
        done: bool,
    }

    let count = graph.tasks.len();
    let mut users = footprints.users.clone();
    let candidate = |task: TaskId| Candidate {
        growth: 0_i64.saturating_add_unsigned(footprints.allocated[task]),
        waiting: graph.upstream[task].len() as u32,
        done: false,
    };
    let mut candidates: Vec<Candidate> = (0..count).map(candidate).collect();
    for users in users.iter().filter(|users| users.count == 1) {
        let only = &mut candidates[users.combined as usize];
        only.growth = only.growth.saturating_sub_unsigned(users.bytes);
    }
    let sources = (0..count).filter(|&task| candidates[task].waiting == 0);
    let mut ready: BinaryHeap<_> = sources.map(|task| Reverse((candidates[task].growth, task))).collect();
    let mut order = Vec::with_capacity(count);
    while let Some(Reverse((_, task))) = ready.pop() {
        // A task is queued again each time its growth falls, which leaves stale entries.
        if std::mem::replace(&mut candidates[task].done, true) {
            continue;
        }
        order.push(task);
        // Counting down everything before acting on any of it lets the cache misses overlap.
        let used = &footprints.used[task];
        let downstream = &graph.downstream[task];
        for &resource in used {
            users[resource as usize].count -= 1;
            users[resource as usize].combined ^= task as u32;
        }
        for &next in downstream {
            candidates[next].waiting -= 1;
        }
        for &resource in used {
            if let Users { bytes: bytes @ 1.., count: 1, combined } = users[resource as usize] {
                let last = &mut candidates[combined as usize];
                last.growth = last.growth.saturating_sub_unsigned(bytes);
                // A task that has just become ready is queued below.
                if last.waiting == 0 && downstream.binary_search(&(combined as usize)).is_err() {
                    ready.push(Reverse((last.growth, combined as usize)));
                }
            }
        }
        for &next in downstream {
            if candidates[next].waiting == 0 {
                ready.push(Reverse((candidates[next].growth, next)));
            }
        }
    }
    order
}

/// Finishes one operand before starting the next, first the one whose peak most exceeds what it leaves behind.
/// That is Sethi and Ullman's rule with sizes; shared operands make the peaks estimates.
///
/// A task's *surplus* is that excess: the peak of computing it, less its own results. A first pass in topological order
/// sorts each task's operands by falling surplus and works out its own. A second walks back from each task that nothing
/// waits for, and runs each task once its operands have run.
fn depth_first(graph: &Graph, footprints: &Footprints) -> Vec<TaskId> {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Operand {
        surplus: Reverse<u64>,
        task: u32,
        allocated: u64,
    }

    let count = graph.tasks.len();
    let mut operands = graph.upstream.map(|task| task as u32);
    let mut surpluses = vec![0_u64; count];
    let mut sorted = Vec::new();
    for &task in &graph.topological {
        let list = operands.list_mut(task);
        sorted.extend(list.iter().map(|&before| Operand {
            surplus: Reverse(surpluses[before as usize]),
            task: before,
            allocated: footprints.allocated[before as usize],
        }));
        sorted.sort_unstable();
        let mut held = 0_u64;
        let mut peak = 0;
        for (place, operand) in list.iter_mut().zip(sorted.drain(..)) {
            *place = operand.task;
            held = held.saturating_add(operand.allocated);
            peak = operand.surplus.0.saturating_add(held).max(peak);
        }
        surpluses[task] = peak.saturating_sub(footprints.allocated[task]).max(held);
    }

    let mut sinks: Vec<TaskId> = (0..count).filter(|&task| graph.downstream[task].is_empty()).collect();
    sinks.sort_by_cached_key(|&task| Reverse(surpluses[task]));
    let mut visited = vec![false; count];
    let mut order = Vec::with_capacity(count);
    let mut stack = Vec::new();
    for sink in sinks {
        stack.push((sink, operands[sink].iter()));
        while let Some((task, unvisited)) = stack.last_mut() {
            if let Some(before) = unvisited.map(|&before| before as usize).find(|&before| !visited[before]) {
                visited[before] = true;
                stack.push((before, operands[before].iter()));
            } else {
                order.push(*task);
                stack.pop();
            }
        }
    }
    order
}
