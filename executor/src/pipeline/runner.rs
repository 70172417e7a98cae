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

/// How often a run that waits for another looks at its deadline and its cancellation.
const PATIENCE_INTERVAL: Duration = Duration::from_millis(10);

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

/// How a turn went.
pub(super) enum Outcome {
    Continue,
    /// The source had no step to make, so the run ends with the steps before this one.
    End,
}

/// What one run does. Its first task is a source that may end it.
pub(super) struct Handlers<'a> {
    /// Takes the turns of the first thread, which is the caller's.
    pub on_callers_thread: &'a mut dyn FnMut(&Turn<'_>) -> Result<Outcome, Error>,
    pub on_other_threads: &'a (dyn Fn(&Turn<'_>) -> Result<Outcome, Error> + Sync),
    /// Sees the first failure while the other tasks may still be running.
    pub on_failure: &'a (dyn Fn(&Error) + Sync),
    /// Is given at the first failure.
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
pub(super) struct Reservation<'a>(&'a Runner);

impl Drop for Reservation<'_> {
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
        let take_turn = |turn: &Turn<'_>| match body(turn) {
            Ok(()) => Ok(Outcome::Continue),
            Err(cause) => {
                Err(Error::new(ErrorKind::Task, format!("{} failed: {cause}", self.wiring.name(turn.task.0))))
            }
        };
        let handlers = Handlers {
            on_callers_thread: &mut |turn| take_turn(turn),
            on_other_threads: &take_turn,
            on_failure: &|_| {},
            stop: Cancellation::new(),
        };
        self.reserve(|| Ok(()))?.run(steps, handlers)
    }

    /// Waits for any other run to end, for as long as `may_wait` succeeds.
    pub(super) fn reserve(&self, may_wait: impl Fn() -> Result<(), Error>) -> Result<Reservation<'_>, Error> {
        let caller = std::thread::current().id();
        let mut holder = lock(&self.holder);
        if *holder == Some(caller) || self.pool.as_ref().is_some_and(|pool| pool.current_thread_index().is_some()) {
            return Err(Error::input("a pipeline or a task graph cannot be run from inside its own run"));
        }
        while holder.is_some() {
            may_wait()?;
            holder = self.freed.wait_timeout(holder, PATIENCE_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
        }
        *holder = Some(caller);
        Ok(Reservation(self))
    }
}

impl Reservation<'_> {
    /// Runs up to `steps` steps, which must not deadlock.
    pub fn run(self, steps: usize, handlers: Handlers<'_>) -> Result<(), Error> {
        let Handlers { on_callers_thread, on_other_threads, on_failure, stop } = handlers;
        let Runner { wiring, pool, .. } = self.0;
        let state = Mutex::new(State { progress: wiring.progress(steps), failure: None });
        let wakers = wiring.threads.iter().map(|_| Condvar::new()).collect();
        let shared = Shared { wiring, state, wakers, on_failure, stop };
        let ended = Barrier::new(wiring.threads.len());
        match pool {
            Some(pool) => pool.in_place_scope(|scope| {
                scope.spawn_broadcast(|_, thread| {
                    shared.serve(thread.index() + 1, &mut |turn| on_other_threads(turn));
                    ended.wait();
                });
                shared.serve(0, on_callers_thread);
                // A caller from another rayon pool takes up that pool's jobs as the scope ends, and one of those may run
                // this graph. So the reservation is given up first.
                ended.wait();
                drop(self);
            }),
            None => shared.serve(0, on_callers_thread),
        }
        match shared.state.into_inner().unwrap_or_else(PoisonError::into_inner).failure {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }
}

struct State {
    progress: Progress,
    /// The first failure, which ends the run.
    failure: Option<Error>,
}

/// What the threads of one run share.
struct Shared<'a> {
    wiring: &'a Wiring,
    state: Mutex<State>,
    /// One for each thread, so that a turn wakes only its task's neighbours.
    wakers: Vec<Condvar>,
    on_failure: &'a (dyn Fn(&Error) + Sync),
    stop: Cancellation,
}

impl Shared<'_> {
    /// Takes one thread's turns until it has none left, or a task has failed.
    fn serve(&self, thread: usize, body: &mut dyn FnMut(&Turn<'_>) -> Result<Outcome, Error>) {
        let mut state = lock(&self.state);
        while state.failure.is_none() {
            match self.wiring.next(thread, &state.progress) {
                Next::Run { task, steps } => {
                    drop(state);
                    let turn = Turn { task: TaskId(task), steps, stop: &self.stop };
                    let outcome = guarded(self.wiring.name(task), || body(&turn));
                    state = lock(&self.state);
                    self.note(&mut state, &turn, outcome);
                }
                Next::Wait { .. } => state = self.wakers[thread].wait(state).unwrap_or_else(PoisonError::into_inner),
                Next::Leave => return,
            }
        }
    }

    /// Notes how a turn went, and wakes the threads that this may concern.
    fn note(&self, state: &mut State, turn: &Turn<'_>, outcome: Result<Outcome, Error>) {
        match outcome {
            Ok(Outcome::Continue) => {
                state.progress.ended[turn.task.0] = turn.steps.end;
                for thread in self.wiring.neighbours(turn.task.0) {
                    self.wakers[thread].notify_one();
                }
                return;
            }
            Ok(Outcome::End) => state.progress.steps = turn.steps.start,
            Err(error) if state.failure.is_none() => {
                (self.on_failure)(state.failure.insert(error));
                self.stop.cancel();
            }
            // It may well be the cancellation that the first failure has caused.
            Err(_) => {}
        }
        for waker in &self.wakers {
            waker.notify_one();
        }
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("threads", &self.wiring.threads).finish_non_exhaustive()
    }
}
