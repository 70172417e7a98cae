//! Runs a task graph on threads that sleep until an edge lets them go on, and are kept from run to run.

use std::fmt;
use std::ops::Range;
use std::sync::{Barrier, Condvar, Mutex, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

use super::graph::{Next, Progress, TaskGraph, TaskId, Wiring};
use crate::base::error::catch_panic;
use crate::base::threads::{lock, start_pool};
use crate::{Cancellation, Error, ErrorKind, Failure};

/// One run of one task.
#[derive(Debug)]
#[non_exhaustive]
pub struct Turn<'a> {
    /// The task.
    pub task: TaskId,
    /// The steps that it is for: one, unless the task runs [every few](super::Task::every).
    pub steps: Range<usize>,
    /// Given once another task has failed. A long turn should look at it, or pass it on to an executor.
    pub stop: &'a Cancellation,
}

/// Whether there was a step for a source to make.
#[derive(PartialEq)]
pub(super) enum Flow {
    Continue,
    End,
}

/// What one run does. Its first task is a source that may end it.
pub(super) struct Drive<'a> {
    /// The turns of the first thread, which is the caller's.
    pub first: &'a mut dyn FnMut(&Turn<'_>) -> Result<Flow, Error>,
    pub others: &'a (dyn Fn(&Turn<'_>) -> Result<Flow, Error> + Sync),
    /// Sees the first failure while the other tasks may still be running.
    pub failed: &'a (dyn Fn(&Error) + Sync),
    pub stop: Cancellation,
}

/// A [`TaskGraph`] with its threads. Runs from several threads take turns.
pub struct Runner {
    wiring: Wiring,
    /// Every thread but the first.
    pool: Option<rayon::ThreadPool>,
    /// The caller whose run is under way.
    holder: Mutex<Option<ThreadId>>,
    freed: Condvar,
}

/// The right to use a runner's threads.
pub(super) struct Claim<'a>(&'a Runner);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        *lock(&self.0.holder) = None;
        self.0.freed.notify_all();
    }
}

/// Turns a panic into an error that names `who`.
pub(super) fn guarded<T>(who: &str, call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_panic(who, call).map_err(|message| Error::new(ErrorKind::Task, message))?
}

impl TaskGraph {
    /// Starts the graph's threads. The first task's thread is that of whoever runs it.
    pub fn start(&self) -> Result<Runner, Error> {
        let wiring = Wiring::new(self)?;
        wiring.check(1)?;
        let pool = start_pool(wiring.threads.len(), "oarlock-task")?;
        Ok(Runner { wiring, pool, holder: Mutex::default(), freed: Condvar::new() })
    }
}

impl Runner {
    /// Takes every task through `steps` steps, calling `body` for each turn. A run that would deadlock is refused
    /// before any turn, by a rehearsal of every step. The first error or panic stops all tasks, and comes back with its
    /// task's name.
    pub fn run(&self, steps: usize, body: impl Fn(&Turn<'_>) -> Result<(), Failure> + Sync) -> Result<(), Error> {
        self.wiring.check(steps)?;
        let others = |turn: &Turn<'_>| {
            let named = |cause| format!("{} failed: {cause}", self.wiring.name(turn.task.0));
            body(turn).map(|()| Flow::Continue).map_err(|cause| Error::new(ErrorKind::Task, named(cause)))
        };
        let drive =
            Drive { first: &mut |turn| others(turn), others: &others, failed: &|_| {}, stop: Cancellation::new() };
        self.claim(|| Ok(()))?.drive(steps, drive)
    }

    /// Waits for any other run to end, for as long as `patience` allows.
    pub(super) fn claim(&self, patience: impl Fn() -> Result<(), Error>) -> Result<Claim<'_>, Error> {
        let (caller, mut holder) = (std::thread::current().id(), lock(&self.holder));
        if *holder == Some(caller) || self.pool.as_ref().is_some_and(|pool| pool.current_thread_index().is_some()) {
            return Err(Error::input("a pipeline or a task graph cannot be run from inside its own run"));
        }
        while holder.is_some() {
            patience()?;
            holder =
                self.freed.wait_timeout(holder, Duration::from_millis(10)).unwrap_or_else(PoisonError::into_inner).0;
        }
        *holder = Some(caller);
        Ok(Claim(self))
    }
}

impl Claim<'_> {
    /// Runs up to `steps` steps, which must not deadlock.
    pub fn drive(self, steps: usize, Drive { first, others, failed, stop }: Drive<'_>) -> Result<(), Error> {
        let Runner { wiring, pool, .. } = self.0;
        let wakers = wiring.threads.iter().map(|_| Condvar::new()).collect();
        let run = Shared { wiring, state: Mutex::new((wiring.progress(steps), None)), wakers, failed, stop };
        let ended = Barrier::new(wiring.threads.len());
        match pool {
            Some(pool) => pool.in_place_scope(|scope| {
                scope.spawn_broadcast(|_, thread| {
                    run.serve(thread.index() + 1, &mut |turn| others(turn));
                    ended.wait();
                });
                run.serve(0, first);
                // A caller from another rayon pool takes up that pool's jobs as the scope ends, and one may run this.
                ended.wait();
                drop(self);
            }),
            None => run.serve(0, first),
        }
        lock(&run.state).1.take().map_or(Ok(()), Err)
    }
}

struct Shared<'a> {
    wiring: &'a Wiring,
    /// With the first failure.
    state: Mutex<(Progress, Option<Error>)>,
    wakers: Vec<Condvar>,
    failed: &'a (dyn Fn(&Error) + Sync),
    stop: Cancellation,
}

impl Shared<'_> {
    fn serve(&self, thread: usize, body: &mut dyn FnMut(&Turn<'_>) -> Result<Flow, Error>) {
        let mut state = lock(&self.state);
        while state.1.is_none() {
            let (task, steps) = match self.wiring.next(thread, &state.0) {
                Next::Run(task, steps) => (task, steps),
                Next::Wait(..) => {
                    state = self.wakers[thread].wait(state).unwrap_or_else(PoisonError::into_inner);
                    continue;
                }
                Next::Leave => return,
            };
            drop(state);
            let turn = Turn { task: TaskId(task), steps, stop: &self.stop };
            let outcome = guarded(self.wiring.name(task), || body(&turn));
            state = lock(&self.state);
            match outcome {
                Ok(Flow::Continue) => {
                    state.0.ended[task] = turn.steps.end;
                    self.wiring.neighbours(task).for_each(|thread| self.wakers[thread].notify_one());
                    continue;
                }
                Ok(Flow::End) => state.0.steps = turn.steps.start,
                Err(error) if state.1.is_none() => {
                    (self.failed)(state.1.insert(error));
                    self.stop.cancel();
                }
                Err(_) => {}
            }
            self.wakers.iter().for_each(Condvar::notify_one);
        }
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("threads", &self.wiring.threads).finish_non_exhaustive()
    }
}
