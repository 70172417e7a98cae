//! What an executor's runs share, and what each of them has to itself.
//!
//! A run leases a *context*: a stream, a team of threads and a [`Workspace`]. There are as many contexts as there have
//! ever been runs at once. Everything else is shared, and is behind a lock or never changes.

use std::sync::{Arc, OnceLock};

use oarlock_device::{ContextPool, Stream};
use oarlock_kernels::{Sizes, Team};

use super::Values;
use super::arena::{self, Arena, RunCounter};
use super::failures::FallibleNames;
use super::lanes::Cursors;
use super::memory::SharedMemory;
use super::queue::Queues;
use super::segment::SegmentLists;
use crate::base::threads::start_workers;
use crate::hardware::PerSide;
use crate::memory::Lease;
use crate::specialize::{Planner, Resolved};
use crate::{Error, Options, Statistics};

/// What a context holds beside its stream.
pub(crate) struct ContextState {
    pub team: Team,
    pub workspace: Workspace,
}

/// What is kept from one run to the next, so that a run allocates nothing. It holds no value of any run.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(super) arenas: PerSide<Arena>,
    pub(super) resolved: Resolved,
    pub(super) cursors: Cursors,
    pub(super) segment_lists: SegmentLists,
    /// Made when the context first queues work on a device.
    pub(super) queues: Option<Box<Queues>>,
    /// The shapes of the run's inputs. Error messages need them after the inputs' slots have been released.
    pub input_shapes: Vec<Sizes>,
    /// Empty lists, which keep their capacity.
    spare_values: Vec<Values>,
}

impl Workspace {
    /// A list of `length` empty places.
    pub fn take_values(&mut self, length: usize) -> Values {
        let mut values = self.spare_values.pop().unwrap_or_default();
        values.resize_with(length, || None);
        values
    }

    /// Drops whatever a list still holds, and keeps the list. A panic drops the list instead, to the same effect.
    pub fn return_values(&mut self, mut values: Values) {
        values.clear();
        self.spare_values.push(values);
    }
}

pub(crate) struct Runtime {
    /// First, because dropping it waits for the work that uses the rest.
    pub contexts: ContextPool<ContextState>,
    pub(super) memories: PerSide<SharedMemory>,
    pub planner: Planner,
    /// How errors name the instructions that can fail. They are listed when a run first leaves its error for later.
    pub(super) fallible_names: OnceLock<Arc<FallibleNames>>,
    runs: RunCounter,
}

impl Runtime {
    /// Gives the pool of contexts for runs on `threads` threads, and starts their workers unless the options have some.
    pub fn start_contexts(threads: usize, options: &Options) -> Result<ContextPool<ContextState>, Error> {
        let workers = match &options.thread_pool {
            Some(pool) => pool.workers()?,
            None => start_workers(threads)?,
        };
        Ok(ContextPool::new(move |_| {
            Ok(ContextState { team: Team::new(workers.clone()), workspace: Workspace::default() })
        }))
    }

    pub fn new(planner: Planner, contexts: ContextPool<ContextState>) -> Result<Self, Error> {
        let memories = PerSide::try_new(|side| {
            let limit = planner.hardware.memory_limit(side, &planner.options);
            Ok::<_, Error>(SharedMemory::new(
                planner.hardware.device_of(side).clone(),
                planner.weights[side].byte_count(),
                limit,
            ))
        })?;
        Ok(Self { contexts, memories, planner, fallible_names: OnceLock::new(), runs: RunCounter::default() })
    }

    /// Starts new threads in a child process. The old ones are forgotten and not stopped, since stopping takes locks
    /// that they may have held.
    pub fn restart_after_fork(&mut self) -> Result<(), Error> {
        let contexts = Self::start_contexts(self.planner.hardware.machine.threads(), &self.planner.options)?;
        self.contexts.for_each_idle(|state, _| state.workspace = Workspace::default());
        std::mem::forget(std::mem::replace(&mut self.contexts, contexts));
        Ok(())
    }

    /// Counts a run that used `workspace` and `stream`, and frees the memory that [recent runs](arena) have not needed.
    pub fn end_run(&self, workspace: &mut Workspace, stream: &Stream) {
        let now = self.runs.count_run();
        // They are dropped last, so that no lock is held while the system takes their pages back.
        let mut unneeded = Vec::new();
        for arena in workspace.arenas.iter_mut() {
            arena.end_run(now);
            if arena.is_stale(now) {
                // Work that has failed has ended too.
                let _ = stream.synchronize();
                unneeded.push(arena.take().map(Lease::detach));
            }
        }
        if now.is_time_to_sweep() {
            self.contexts.for_each_idle(|state, work_ended| {
                for arena in state.workspace.arenas.iter_mut() {
                    if arena.is_stale(now) && work_ended.is_done_with(arena.addresses()) {
                        unneeded.push(arena.take().map(Lease::detach));
                    }
                }
            });
            for memory in self.memories.iter() {
                arena::sweep_pool(&memory.pool);
            }
        }
    }

    pub fn statistics(&self, cached_plans: usize) -> Statistics {
        let mut idle_arena_bytes = 0;
        self.contexts.for_each_idle(|state, _| {
            idle_arena_bytes += state.workspace.arenas.iter().map(Arena::capacity).sum::<usize>();
        });
        let mut leased_bytes = 0;
        let mut cached_bytes = 0;
        let mut state_bytes = 0;
        for memory in self.memories.iter() {
            let pool = memory.pool.statistics();
            leased_bytes += pool.live_bytes;
            cached_bytes += pool.cached_bytes;
            state_bytes += pool.charged_bytes;
        }
        // To its pool, an idle arena is leased. Another run may have freed some since they were counted.
        let idle_arena_bytes = idle_arena_bytes.min(leased_bytes);
        let misses = self.planner.misses();
        Statistics {
            weight_bytes: self.planner.weight_bytes(),
            live_bytes: leased_bytes - idle_arena_bytes,
            state_bytes,
            idle_bytes: cached_bytes + idle_arena_bytes,
            cached_plans,
            plan_misses: misses.count,
            last_miss: misses.last_reason,
            device: self.planner.tally.counts(),
        }
    }
}
