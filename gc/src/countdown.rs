//! Follows one run on many threads, and says when each buffer has lost its last user.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::{BufferId, Releases, TaskId};

/// For each buffer, how many of its last users have yet to end. Threads share it, and it takes no lock.
///
/// ```
/// use oarlock_gc::{Buffers, Order};
///
/// let mut buffers = Buffers::new();
/// let image = buffers.add(1024, 1);
/// buffers.write(0, image);
/// buffers.read(1, image);
/// buffers.read(2, image);
/// let releases = buffers.releases(&Order::from_edges(&[0, 1, 2], [(0, 1), (0, 2)])?)?;
///
/// let countdown = releases.countdown();
/// let mut freed = Vec::new();
/// for task in [0, 2, 1] {
///     countdown.end_task(task, |buffer| freed.push((task, buffer)));
/// }
/// assert_eq!(freed, [(1, image)]);
/// # Ok::<(), oarlock_gc::Error>(())
/// ```
#[derive(Debug)]
pub struct Countdown<'a> {
    releases: &'a Releases,
    users_left: Vec<AtomicU32>,
    has_ended: Vec<AtomicBool>,
}

impl<'a> Countdown<'a> {
    pub(crate) fn new(releases: &'a Releases, tasks: usize, last_user_counts: impl Iterator<Item = usize>) -> Self {
        Self {
            releases,
            users_left: last_user_counts.map(|count| AtomicU32::new(count as u32)).collect(),
            has_ended: (0..tasks).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    /// Says that `task` has ended, and calls `free` with each buffer that no task will use again.
    ///
    /// Each buffer is freed once, on the thread that ends the last of its users, which then sees all that the others did
    /// to it. Call this before the task's followers may start, and memory is never held longer than it must be.
    ///
    /// It panics if the task has ended already, since that could free a buffer that is in use.
    pub fn end_task(&self, task: TaskId, mut free: impl FnMut(BufferId)) {
        assert!(!self.has_ended[task].swap(true, Relaxed), "task {task} has ended twice");
        for &buffer in self.releases.after(task) {
            if self.users_left[buffer].fetch_sub(1, AcqRel) == 1 {
                free(buffer);
            }
        }
    }
}
