//! Finds each buffer's last users, and so what each task can release.
//!
//! A last user is one that happens before no other user. Going through a buffer's users from the latest back, each is
//! kept unless it happens before one that was kept. In a sequence that leaves one, and under lanes at most one for each.

use std::cmp::Reverse;

use crate::buffers::Use;
use crate::lists::Lists;
use crate::liveness::{Anchors, Life, Liveness};
use crate::{BufferId, Buffers, Countdown, Error, Order, TaskId};

/// When separately allocated buffers can be given back. All of it is known before the run.
///
/// The lists hold only buffers with bytes of their own: never a view or a part, nor anything external or kept.
/// Methods panic on an id that is out of range, as indexing a slice does.
#[derive(Clone, Debug)]
pub struct Releases {
    anchors: Anchors,
    last_users: Lists<TaskId>,
    lists: Lists<BufferId>,
    unused: Vec<BufferId>,
}

/// A task that uses a buffer, and its position in the order.
#[derive(Clone, Copy, Default)]
struct User {
    position: u32,
    task: u32,
}

impl User {
    /// Whether this user is sure to have ended once `later` has.
    fn is_covered_by(self, later: Self, order: &Order) -> bool {
        self.position == later.position || order.precedes(self.position as usize, later.position as usize)
    }
}

/// A buffer, and one of its last users.
struct Release {
    task: u32,
    buffer: u32,
}

impl Buffers {
    /// Finds last users and release lists. Sizes and in-place offers play no part.
    pub fn releases(&self, order: &Order) -> Result<Releases, Error> {
        let Liveness { anchors, lives } = Liveness::new(self, order)?;
        // Most uses happen before the one that comes last in the sequence. Ruling those out in a loop of its own lets
        // the cache misses overlap.
        let ends: Vec<u32> = lives.iter().map(|life| life.map_or(0, Life::last_use) as u32).collect();
        let may_be_last = |used: &Use| {
            !order.precedes(order.position_of_known(used.task()), ends[anchors.root(used.buffer())] as usize)
        };
        let candidates: Vec<bool> = self.uses.iter().map(may_be_last).collect();
        let uses = self.uses.iter().zip(&candidates).filter(|&(_, &is_candidate)| is_candidate).map(|(used, _)| {
            let user = User { position: order.position_of_known(used.task()) as u32, task: used.task() as u32 };
            (anchors.root(used.buffer()), user)
        });
        let mut uses = Lists::group(self.len(), uses);
        drop((ends, candidates));

        let mut last_users = Lists::with_capacity(self.len(), self.len());
        let mut released: Vec<Release> = Vec::with_capacity(self.len());
        let mut unused = Vec::new();
        let mut latest: Vec<User> = Vec::new();
        for (buffer, life) in lives.iter().enumerate() {
            uses.list_mut(buffer).sort_unstable_by_key(|user| Reverse(user.position));
            // No two of `latest` share a lane. Only untracked tasks make it longer, and those are not all compared.
            for &user in &uses[buffer] {
                if !latest.iter().rev().take(order.lane_count()).any(|&later| user.is_covered_by(later, order)) {
                    latest.push(user);
                }
            }
            match life {
                Some(life) if life.to_end => {}
                Some(_) => {
                    released.extend(latest.iter().map(|user| Release { task: user.task, buffer: buffer as u32 }))
                }
                None if anchors.root(buffer) == buffer => unused.push(buffer),
                None => {}
            }
            last_users.push(latest.drain(..).rev().map(|user| user.task as usize));
        }
        drop((uses, lives));
        let lists =
            Lists::group(order.len(), released.iter().map(|release| (release.task as usize, release.buffer as usize)));
        Ok(Releases { anchors, last_users, lists, unused })
    }
}

impl Releases {
    /// The users of the bytes behind `buffer` that happen before no other user. In a sequence there is at most one.
    ///
    /// In an order that is [not exact](Order::is_exact), it may hold earlier users too. A buffer is then free no later.
    pub fn last_users(&self, buffer: BufferId) -> &[TaskId] {
        &self.last_users[self.anchors.root(buffer)]
    }

    /// The buffers that `task` is a last user of, by rising id.
    ///
    /// In a sequence they are free once it ends. Under lanes, a buffer is free once all its last users have ended,
    /// which a [countdown](Self::countdown) keeps track of.
    pub fn after(&self, task: TaskId) -> &[BufferId] {
        &self.lists[task]
    }

    /// The buffers that no task uses, which are free from the start.
    pub fn unused(&self) -> &[BufferId] {
        &self.unused
    }

    /// Starts one run in which tasks may end on any thread, in any way that the order allows.
    pub fn countdown(&self) -> Countdown<'_> {
        let last_user_counts = (0..self.last_users.list_count()).map(|buffer| self.last_users[buffer].len());
        Countdown::new(self, self.lists.list_count(), last_user_counts)
    }
}
