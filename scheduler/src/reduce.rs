//! Drops edges that other edges imply, in near-linear time.
//!
//! An exact transitive reduction is as hard as multiplying matrices, so two cheap proofs of reachability stand in for
//! it: a bit set of each task's recent ancestors, and a spanning forest for the distant ones.
//!
//! Tasks are taken in topological order, and each one's dependencies from the latest back. A near dependency is dropped
//! if it is in the bit set of one that was kept before it. For the rest, the forest gives each task its latest dependency
//! as its parent. A task's ancestors in that forest are ancestors in the graph too, and numbering it in preorder makes
//! "is an ancestor of" a comparison of ranges. An edge that neither proof covers stays, which costs time but is never wrong.

use std::cmp::Reverse;
use std::ops::Range;

use crate::TaskId;
use crate::lists::Lists;
use crate::order::ranks;

/// How many tasks back the bit sets reach: as many as the widest integer has bits.
const WINDOW: usize = u128::BITS as usize;

pub(crate) fn remove_redundant_edges(mut upstream: Lists<TaskId>, topological: &[TaskId]) -> Lists<TaskId> {
    let count = topological.len();
    // The order is nearly always that of the ids, and then needs no table.
    let ranks = if topological.is_sorted() { None } else { Some(ranks(topological)) };
    let position_of = |task: TaskId| ranks.as_ref().map_or(task, |ranks| ranks[task] as usize);
    let mut has_distant_edges = false;
    for task in 0..count {
        let list = upstream.list_mut(task);
        list.sort_unstable_by_key(|&before| Reverse(position_of(before)));
        has_distant_edges |= list.len() > 1 && position_of(task) - position_of(list[list.len() - 1]) > WINDOW;
    }
    let subtrees = if has_distant_edges { Some(forest_subtrees(&upstream, topological)) } else { None };

    // Bit `i` says that the task `i + 1` positions earlier is an ancestor. Only the last `WINDOW` sets are ever read.
    let mut ancestors = [0_u128; WINDOW];
    let mut kept = Lists::with_capacity(count, upstream.item_count());
    let mut list = Vec::new();
    for (position, &task) in topological.iter().enumerate() {
        let mut reached = 0_u128;
        for &before in &upstream[task] {
            let distance = position - position_of(before);
            if distance > WINDOW {
                list.push(before);
            } else if reached >> (distance - 1) & 1 == 0 {
                reached |= (ancestors[position_of(before) % WINDOW] << 1 | 1) << (distance - 1);
                list.push(before);
            }
        }
        ancestors[position % WINDOW] = reached;
        if let Some(subtrees) = &subtrees {
            // In preorder, a task with a descendant in the list has one right after it.
            list.sort_unstable_by_key(|&before| Reverse(subtrees[before].start));
            list.dedup_by(|earlier, later| subtrees[*earlier].contains(&subtrees[*later].start));
        }
        kept.push(list.drain(..));
    }
    if ranks.is_none() {
        return kept;
    }
    Lists::group(count, kept.pairs().map(|(position, before)| (topological[position], before)))
}

/// The preorder numbers under each task, in the forest where its parent is its latest dependency.
fn forest_subtrees(upstream: &Lists<TaskId>, topological: &[TaskId]) -> Vec<Range<u32>> {
    let mut sizes = vec![1; topological.len()];
    for &task in topological.iter().rev() {
        if let Some(&parent) = upstream[task].first() {
            sizes[parent] += sizes[task];
        }
    }
    // A range grows as children take their numbers from its end.
    let mut subtrees = vec![0..0; topological.len()];
    let mut roots_end = 0;
    for &task in topological {
        let end = upstream[task].first().map_or(&mut roots_end, |&parent| &mut subtrees[parent].end);
        let start = *end;
        *end += sizes[task];
        subtrees[task] = start..start + 1;
    }
    subtrees
}
