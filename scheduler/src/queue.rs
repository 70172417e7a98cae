//! Hands tasks to any number of threads as their upstream ends.
//!
//! One lock guards a count for each task, of the tasks that it still waits for, and a heap of those that are ready. No
//! caller's code runs under it. Taking and finishing both pass through it, so a task sees all that its upstream wrote.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Error, Graph, TaskId};

/// One run of a graph, in which threads take each task once all that it depends on has finished.
///
/// Any thread may take any task: pins and memory budgets belong to a [`Schedule`](crate::Schedule).
///
/// ```
/// use oarlock_scheduler::{Graph, Strategy, Tasks, TryTakeError};
///
/// let mut tasks = Tasks::new();
/// let file = tasks.add_resource(0);
/// tasks.add_task().writes([file]);
/// tasks.add_task().reads([file]);
/// let graph = Graph::new(tasks)?;
///
/// let queue = graph.ready_queue(&graph.order(Strategy::Program))?;
/// let writer = queue.try_take()?;
/// assert_eq!(queue.try_take().unwrap_err(), TryTakeError::NotReady);
/// writer.finish();
/// while let Some(claim) = queue.take() {
///     assert_eq!(claim.task(), 1);
///     claim.finish();
/// }
/// assert!(queue.is_finished());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct ReadyQueue<'a> {
    graph: &'a Graph,
    /// Each task's index in the order of preference.
    ranks: Vec<u32>,
    state: Mutex<State>,
    /// Signalled when a task becomes ready, and when the queue closes.
    changed: Condvar,
}

/// A task that is ready. The least is the one to take first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ready {
    rank: u32,
    task: u32,
}

#[derive(Debug)]
struct State {
    /// By task: how many of its upstream tasks have yet to finish.
    waiting: Vec<u32>,
    ready: BinaryHeap<Reverse<Ready>>,
    untaken: usize,
    unfinished: usize,
    /// The threads that are blocked in [`ReadyQueue::take`]. Signalling costs a system call even if there are none.
    sleepers: usize,
    is_stopped: bool,
}

/// Why [`ReadyQueue::try_take`] gave no task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TryTakeError {
    /// Each task that is left waits for one that has not finished.
    #[error("no task is ready yet")]
    NotReady,
    /// There will never be another: all have been taken, or the queue was stopped.
    #[error("the queue has no more tasks")]
    Closed,
}

/// A task that a thread has taken, and must [finish](Self::finish).
///
/// Dropping it unfinished, as an early return or a panic does, [stops](ReadyQueue::stop) the queue. So no other thread
/// waits for ever for a task that has failed.
#[derive(Debug)]
#[must_use = "dropping a claim that is not finished stops the queue"]
pub struct Claim<'a> {
    queue: &'a ReadyQueue<'a>,
    task: TaskId,
    is_finished: bool,
}

impl Graph {
    /// Starts a run on threads. Of the tasks that are ready, the earliest in `order` is handed out first.
    pub fn ready_queue(&self, order: &[TaskId]) -> Result<ReadyQueue<'_>, Error> {
        let ranks = self.validate_order(order)?;
        let count = order.len();
        let waiting: Vec<u32> = (0..count).map(|task| self.upstream[task].len() as u32).collect();
        let sources = (0..count).filter(|&task| waiting[task] == 0);
        let ready = sources.map(|task| Reverse(Ready { rank: ranks[task], task: task as u32 })).collect();
        let state = State { waiting, ready, untaken: count, unfinished: count, sleepers: 0, is_stopped: false };
        Ok(ReadyQueue { graph: self, ranks, state: Mutex::new(state), changed: Condvar::new() })
    }
}

impl ReadyQueue<'_> {
    /// Waits until a task is ready, and takes it. It gives `None` once all have been taken, or the queue is stopped.
    ///
    /// A thread that calls this while it holds a claim may wait for itself. Use [`try_take`](Self::try_take) there.
    pub fn take(&self) -> Option<Claim<'_>> {
        let mut state = self.lock();
        loop {
            match self.claim(&mut state) {
                Ok(claim) => return Some(claim),
                Err(TryTakeError::Closed) => return None,
                Err(TryTakeError::NotReady) => {
                    state.sleepers += 1;
                    state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                    state.sleepers -= 1;
                }
            }
        }
    }

    /// Takes a task if one is ready now.
    pub fn try_take(&self) -> Result<Claim<'_>, TryTakeError> {
        self.claim(&mut self.lock())
    }

    /// Hands out no more tasks, and wakes every thread that waits for one. Tasks that were taken may still finish.
    pub fn stop(&self) {
        self.lock().is_stopped = true;
        self.changed.notify_all();
    }

    /// Whether every task has finished.
    pub fn is_finished(&self) -> bool {
        self.lock().unfinished == 0
    }

    /// Takes tasks on this many threads, the caller's among them, and gives each to `work`. It returns when all of those
    /// calls have. If the system refuses a thread, the others do its share.
    ///
    /// An error or a panic stops the queue. The first error is returned, and a panic is passed on.
    pub fn run<E: Send>(&self, threads: usize, work: impl Fn(TaskId) -> Result<(), E> + Sync) -> Result<(), E> {
        let first_error = Mutex::new(None);
        let serve = || {
            while let Some(claim) = self.take() {
                match work(claim.task()) {
                    Ok(()) => claim.finish(),
                    Err(error) => _ = first_error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error),
                }
            }
        };
        std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, serve).ok();
            let workers: Vec<_> = (1..threads.min(self.ranks.len())).map_while(spawn).collect();
            serve();
            for worker in workers {
                if let Err(panic) = worker.join() {
                    std::panic::resume_unwind(panic);
                }
            }
        });
        match first_error.into_inner().unwrap_or_else(PoisonError::into_inner) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn claim(&self, state: &mut State) -> Result<Claim<'_>, TryTakeError> {
        if state.is_stopped || state.untaken == 0 {
            return Err(TryTakeError::Closed);
        }
        let Reverse(Ready { task, .. }) = state.ready.pop().ok_or(TryTakeError::NotReady)?;
        state.untaken -= 1;
        if state.untaken == 0 && state.sleepers > 0 {
            self.changed.notify_all();
        }
        Ok(Claim { queue: self, task: task as usize, is_finished: false })
    }

    fn finish(&self, task: TaskId) {
        let mut state = self.lock();
        state.unfinished -= 1;
        let were_ready = state.ready.len();
        for &next in &self.graph.downstream[task] {
            state.waiting[next] -= 1;
            if state.waiting[next] == 0 {
                state.ready.push(Reverse(Ready { rank: self.ranks[next], task: next as u32 }));
            }
        }
        let to_wake = state.sleepers.min(state.ready.len() - were_ready);
        drop(state);
        for _ in 0..to_wake {
            self.changed.notify_one();
        }
    }
}

impl Claim<'_> {
    /// The task to run.
    pub fn task(&self) -> TaskId {
        self.task
    }

    /// Says that the task has ended, so that those that waited only for it become ready.
    pub fn finish(mut self) {
        self.queue.finish(self.task);
        self.is_finished = true;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.queue.stop();
        }
    }
}
