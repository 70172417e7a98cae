//! Turns read and write sets into a graph of dependencies.

use std::num::NonZeroU32;
use std::sync::OnceLock;

use crate::extents::Extents;
use crate::lists::Lists;
use crate::memory::Footprints;
use crate::order::sort_by_key;
use crate::reach::Reachability;
use crate::reduce::remove_redundant_edges;
use crate::tiles::TiledHazards;
use crate::{Error, ResourceId, TaskId, Tasks};

/// The dependencies between tasks: hazards on shared bytes, ordered effects and explicit edges.
///
/// Methods that take a task panic if it is not one of the graph's, as indexing a slice does.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(crate) tasks: Tasks,
    pub(crate) upstream: Lists<TaskId>,
    pub(crate) downstream: Lists<TaskId>,
    /// Program order, changed only as far as explicit edges demand.
    pub(crate) topological: Vec<TaskId>,
    pub(crate) extents: Extents,
    /// The tiled roots of which a task reads bytes that nothing has written.
    pub(crate) tiled_inputs: Vec<ResourceId>,
    reachability: OnceLock<Reachability>,
    footprints: OnceLock<Footprints>,
}

impl Graph {
    /// Finds the dependencies, in time near-linear in the number of reads, writes and edges.
    ///
    /// An edge that other edges imply is always dropped if it spans at most 128 tasks. A longer one is dropped if
    /// its source is reached by going back through each task's latest dependency, as with a skip connection.
    pub fn new(tasks: Tasks) -> Result<Self, Error> {
        let extents = Extents::new(&tasks)?;
        let TiledHazards { edges: tiled_edges, inputs: tiled_inputs } = TiledHazards::new(&tasks, &extents)?;
        let required = required_edges(&tasks, &extents, tiled_edges);
        let topological = if tasks.edges.iter().all(|(before, after)| before < after) {
            (0..tasks.len()).collect()
        } else {
            let order = sort_by_key(&required, &required.transpose(), |_| ());
            if order.len() < tasks.len() {
                return Err(Error::Cycle(find_cycle(&required, &order)));
            }
            order
        };
        let upstream = remove_redundant_edges(required, &topological);
        let downstream = upstream.transpose();
        Ok(Self {
            tasks,
            upstream,
            downstream,
            topological,
            extents,
            tiled_inputs,
            reachability: OnceLock::new(),
            footprints: OnceLock::new(),
        })
    }

    /// What the graph was made from, as the checkers take it.
    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    /// The tasks that wait directly for `task`, by rising id.
    pub fn downstream(&self, task: TaskId) -> &[TaskId] {
        &self.downstream[task]
    }

    /// The tasks that `task` waits for directly.
    pub fn upstream(&self, task: TaskId) -> &[TaskId] {
        &self.upstream[task]
    }

    /// Every edge, as `(before, after)`.
    pub fn edges(&self) -> impl Iterator<Item = (TaskId, TaskId)> {
        self.downstream.pairs()
    }

    /// Whether a path leads from `first` to `second`, so that the one ends before the other starts in every run. No task
    /// happens before itself.
    ///
    /// The first call builds an index of about 100 bytes a task, however wide the graph is. That answers most questions at
    /// once, and guides a search of the tasks between the two for the rest.
    pub fn happens_before(&self, first: TaskId, second: TaskId) -> bool {
        self.reachability.get_or_init(|| Reachability::new(self)).has_path(self, first, second)
    }

    /// The cost of all tasks together: the length of a run on one lane.
    pub fn total_cost(&self) -> u64 {
        self.tasks.tasks.iter().fold(0, |sum, task| sum.saturating_add(task.cost))
    }

    /// The cost of the dearest path: no number of lanes gives a shorter run.
    pub fn critical_path_cost(&self) -> u64 {
        self.costs_to_end().into_iter().max().unwrap_or(0)
    }

    /// An order for low memory, its peak and a budget all need these, so they are kept.
    pub(crate) fn footprints(&self) -> &Footprints {
        self.footprints.get_or_init(|| Footprints::new(self))
    }

    /// For each task, the cost of the dearest path that starts with it.
    pub(crate) fn costs_to_end(&self) -> Vec<u64> {
        let mut costs = vec![0_u64; self.tasks.len()];
        for &task in self.topological.iter().rev() {
            let rest = self.downstream[task].iter().map(|&next| costs[next]).max().unwrap_or(0);
            costs[task] = rest.saturating_add(self.tasks.tasks[task].cost);
        }
        costs
    }
}

/// An index that takes four bytes, even in an `Option`.
#[derive(Clone, Copy)]
struct Link(NonZeroU32);

impl Link {
    fn to(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Each task's dependencies, with no repeats.
///
/// One pass in program order keeps, for each resource, its last writer and the tasks that have read it since. A read
/// depends on that writer. A write depends on those readers, and starts a new history. Each read is thus passed on to
/// one later write at most, so there are at most two edges for each access. Resources that are written in tiles have
/// no single history, so their hazards come ready-made, as `(before, after)`.
fn required_edges(tasks: &Tasks, extents: &Extents, tiled_edges: Vec<(TaskId, TaskId)>) -> Lists<TaskId> {
    #[derive(Clone, Copy, Default)]
    struct History {
        writer: Option<Link>,
        /// The newest entry of `reads` since that write.
        newest_read: Option<Link>,
    }

    /// An entry in a linked list of one resource's readers. All the lists share one array.
    #[derive(Clone, Copy)]
    struct Read {
        reader: Link,
        older: Option<Link>,
    }

    let given = tasks.edges.iter().chain(&tiled_edges).map(|&(before, after)| (after, before));
    let given = Lists::group(tasks.len(), given);
    drop(tiled_edges);
    let mut histories = vec![History::default(); tasks.resources.len()];
    let mut reads: Vec<Read> = Vec::with_capacity(tasks.accesses.len());
    let mut last_ordered = None;
    let mut required = Lists::with_capacity(tasks.len(), tasks.accesses.len());
    let mut list = Vec::new();
    for task in 0..tasks.len() {
        for access in extents.touches(tasks, task).filter(|touch| !extents.is_tiled(touch.root)) {
            let history = &mut histories[access.root];
            // Readers already follow the last writer, so a write needs that writer only if there are none.
            if !access.writes || history.newest_read.is_none() {
                list.extend(history.writer.map(Link::index));
            }
            if access.writes {
                while let Some(read) = history.newest_read {
                    let Read { reader, older } = reads[read.index()];
                    list.push(reader.index());
                    history.newest_read = older;
                }
                history.writer = Some(Link::to(task));
            } else {
                let older = history.newest_read.replace(Link::to(reads.len()));
                reads.push(Read { reader: Link::to(task), older });
            }
        }
        if tasks.tasks[task].ordered {
            list.extend(last_ordered.replace(task));
        }
        list.retain(|&other| other != task);
        list.extend(&given[task]);
        list.sort_unstable();
        list.dedup();
        required.push(list.drain(..));
    }
    required
}

/// One cycle among the tasks that a topological sort could not reach.
fn find_cycle(upstream: &Lists<TaskId>, sorted: &[TaskId]) -> Vec<TaskId> {
    let mut stuck = vec![true; upstream.list_count()];
    for &task in sorted {
        stuck[task] = false;
    }
    // Every stuck task waits for another, so walking upstream must come back on itself.
    let mut visited_at = vec![None; stuck.len()];
    let mut path = Vec::new();
    let mut next = stuck.iter().position(|&stuck| stuck);
    while let Some(task) = next {
        if let Some(start) = visited_at[task].replace(path.len()) {
            path.drain(..start);
            break;
        }
        path.push(task);
        next = upstream[task].iter().copied().find(|&before| stuck[before]);
    }
    path.reverse();
    let lowest = (0..path.len()).min_by_key(|&index| path[index]).unwrap_or(0);
    path.rotate_left(lowest);
    path
}
