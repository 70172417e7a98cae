//! What is known of the tasks that an order has no chain left for.
//!
//! An untracked task has a clock like any other, so every tracked task that precedes it is known. For what follows it, it has
//! a *proxy*: the earliest tracked task that it precedes. All that follows the proxy follows it too. That is all that the
//! planner uses, and it is enough for wide stages with a join between them. If the order came from edges, those of the
//! untracked tasks are kept as well, so that a checker can settle any pair by a search.

use std::collections::HashSet;

use super::Order;
use crate::lists::Lists;

/// Tasks go by position here.
#[derive(Clone, Debug)]
pub(super) struct Untracked {
    /// A tracked task is its own proxy.
    proxies: Vec<Option<u32>>,
    /// The tasks that wait directly for each untracked task, by rising position.
    followers: Option<Lists<u32>>,
}

impl Untracked {
    /// `lanes` has the lane of each tracked task, and `members` each lane's tasks.
    pub(super) fn from_relation(
        lanes: &[Option<u32>],
        members: &Lists<u32>,
        precedes: impl Fn(u32, u32) -> bool,
    ) -> Self {
        let proxy = |(lane, position): (&Option<u32>, u32)| {
            if lane.is_some() {
                return Some(position);
            }
            let first_after = |members: &[u32]| {
                members
                    .get(members.partition_point(|&member| member < position || !precedes(position, member)))
                    .copied()
            };
            (0..members.list_count()).filter_map(|lane| first_after(&members[lane])).min()
        };
        Self { proxies: lanes.iter().zip(0..).map(proxy).collect(), followers: None }
    }

    /// `lanes` has the lane of each tracked task, and `upstream` the tasks that each waits for directly.
    pub(super) fn from_edges(lanes: &[Option<u32>], upstream: &Lists<u32>) -> Self {
        let edges =
            (0..lanes.len()).flat_map(|task| upstream[task].iter().map(move |&before| (before as usize, task as u32)));
        let followers = Lists::group(lanes.len(), edges.filter(|&(before, _)| lanes[before].is_none()));
        let mut proxies = vec![None; lanes.len()];
        for (task, lane) in lanes.iter().enumerate().rev() {
            proxies[task] = match lane {
                Some(_) => Some(task as u32),
                None => followers[task].iter().filter_map(|&next| proxies[next as usize]).min(),
            };
        }
        Self { proxies, followers: Some(followers) }
    }

    pub(super) fn proxy(&self, task: usize) -> Option<usize> {
        self.proxies[task].map(|proxy| proxy as usize)
    }

    /// Whether an untracked task's proxy, or one of its edges, shows that it precedes another task.
    pub(super) fn surely_precedes(&self, order: &Order, first: usize, second: usize) -> bool {
        self.proxy(first).is_some_and(|proxy| proxy == second || order.precedes(proxy, second))
            || self.followers.as_ref().is_some_and(|followers| followers[first].binary_search(&(second as u32)).is_ok())
    }

    /// Whether any path leads from an untracked task to another task, if the edges are known. The search ends at each
    /// tracked task, for which the clocks are exact.
    pub(super) fn search(&self, order: &Order, first: usize, second: usize) -> Option<bool> {
        let followers = self.followers.as_ref()?;
        let mut seen = HashSet::new();
        let mut open = vec![first];
        while let Some(task) = open.pop() {
            for next in followers[task].iter().map(|&next| next as usize).take_while(|&next| next < second) {
                if order.precedes(next, second) {
                    return Some(true);
                }
                if seen.insert(next) {
                    open.push(next);
                }
            }
        }
        Some(false)
    }
}
