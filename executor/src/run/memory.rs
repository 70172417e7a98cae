//! How a run gets memory, and what it does when there is none.
//!
//! Arenas and pooled values all come from one pool for each side, which enforces the memory limit. If the pool refuses, the
//! run frees what is idle: its own arena, the arenas of idle contexts, and the pool's cache. If that is not enough,
//! other runs are using the budget. A run that holds nothing then waits for them. One that holds something fails instead,
//! since two such runs could wait for each other. The caches in scopes count against the limit too, but no run waits for those.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use oarlock_device::{ContextPool, Device, Stream};
use oarlock_gc::{PoolError, PoolOptions};

use super::arena::Arena;
use super::{ContextState, Monitor, Run};
use crate::Error;
use crate::base::error::{MemoryUse, out_of_memory};
use crate::hardware::Side;
use crate::memory::{DeviceAllocator, Lease, Pool, RunEnd};

/// How long a run sleeps between two tries. It is short beside a run that fills a budget, and costs next to no processor time.
const RETRY_INTERVAL: Duration = Duration::from_micros(100);

/// A run that holds no more than this, in the few numbers that say where its appends go, still waits for memory.
const PROLOGUE_BYTES: usize = 4096;

/// A run's leave to wait for memory.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// The bytes that it holds meanwhile, and those that it waits for.
    held: usize,
    wanted: usize,
}

/// Counts the bytes that a run holds while it waits, until it is dropped.
struct Waiting<'a> {
    memory: &'a SharedMemory,
    held: usize,
}

impl<'a> Waiting<'a> {
    fn begin(memory: &'a SharedMemory, held: usize) -> Self {
        memory.waiting_bytes.fetch_add(held, Ordering::Relaxed);
        Self { memory, held }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.memory.waiting_bytes.fetch_sub(self.held, Ordering::Relaxed);
    }
}

/// Who refused memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shortage {
    Budget,
    System,
}

impl<E> From<PoolError<E>> for Shortage {
    fn from(error: PoolError<E>) -> Self {
        if matches!(error, PoolError::Limit { .. }) { Self::Budget } else { Self::System }
    }
}

/// The memory of one side that an executor's runs share.
pub(super) struct SharedMemory {
    pub pool: Arc<Pool>,
    pub weight_bytes: usize,
    /// The budget for the weights and the pool together.
    pub limit: Option<usize>,
    /// Under a budget, runs that hold nothing take memory one at a time, so that small ones cannot starve a large one.
    turn: Mutex<()>,
    /// What the runs that wait for memory hold already.
    waiting_bytes: AtomicUsize,
}

impl SharedMemory {
    /// The weights fit the limit.
    pub fn new(device: Device, weight_bytes: usize, limit: Option<usize>) -> Self {
        let mut options = PoolOptions::default();
        if let Some(limit) = limit {
            options = options.limit(limit - weight_bytes).exact(true);
        }
        let pool = Arc::new(Pool::new(DeviceAllocator(device), options));
        Self { pool, weight_bytes, limit, turn: Mutex::new(()), waiting_bytes: AtomicUsize::new(0) }
    }

    /// The bytes that no run will give back: those of the weights, and of the caches in scopes.
    pub fn lasting_bytes(&self) -> usize {
        self.weight_bytes + self.pool.statistics().charged_bytes
    }

    /// The [lasting bytes](Self::lasting_bytes), for a message.
    pub fn lasting_uses(&self) -> Vec<MemoryUse> {
        let mut uses = vec![MemoryUse { bytes: self.weight_bytes, what: "the weights".into() }];
        let bytes = self.pool.statistics().charged_bytes;
        if bytes > 0 {
            uses.push(MemoryUse { bytes, what: "the caches in scopes".into() });
        }
        uses
    }

    /// Whether so many more bytes would fit, once every run has ended that is not waiting itself.
    fn could_ever_spare(&self, bytes: usize) -> bool {
        let staying = self.lasting_bytes() + self.waiting_bytes.load(Ordering::Relaxed);
        self.limit.is_some_and(|limit| staying.saturating_add(bytes) <= limit)
    }

    /// The error of a run that needed `needed` bytes in all, for these uses among others.
    pub fn refusal(&self, shortage: Shortage, needed: usize, uses: Vec<MemoryUse>) -> Error {
        match shortage {
            Shortage::Budget if self.limit.is_some_and(|limit| needed > limit) => {
                out_of_memory(needed, self.limit, uses)
            }
            Shortage::Budget => out_of_memory(needed, self.limit, uses)
                .with_line("the limit is shared with other runs, and a run that holds memory cannot wait for more"),
            Shortage::System => out_of_memory(needed, None, uses),
        }
    }
}

/// One run's way to one side's memory.
#[derive(Clone, Copy)]
pub(super) struct Supply<'a> {
    pub side: Side,
    pub memory: &'a SharedMemory,
    contexts: &'a ContextPool<ContextState>,
    /// The run's stream. Between segments, all its work on others has been joined to this.
    pub stream: &'a Stream,
    pub end: &'a RunEnd,
}

impl<'a> Run<'a> {
    pub(super) fn supply(&self, side: Side) -> Supply<'a> {
        Supply {
            side,
            memory: &self.runtime.memories[side],
            contexts: &self.runtime.contexts,
            stream: self.stream,
            end: self.end,
        }
    }

    /// The run's leave to wait for `wanted` more bytes, if there is a limit and it holds next to nothing.
    pub(super) fn patience(&self, side: Side, wanted: usize) -> Option<Patience> {
        let held = self.owned_bytes[side];
        let most_held = if self.caches.appends.has_prologue() { PROLOGUE_BYTES } else { 0 };
        (self.runtime.memories[side].limit.is_some() && held <= most_held).then_some(Patience { held, wanted })
    }
}

impl<'a> Supply<'a> {
    /// Takes a buffer from the pool, and frees nothing for it but the pool's cache.
    pub fn take(self, bytes: usize) -> Result<Lease, Shortage> {
        if self.side == Side::Host {
            return Ok(self.memory.pool.take(bytes)?);
        }
        let mut lease = self.memory.pool.take_on(self.stream.id(), bytes)?;
        // What it holds is an earlier value's. Only a buffer that is not the device's could be refused.
        let _ = self.stream.mark_dead(&mut *lease);
        Ok(lease)
    }

    /// Makes the arena at least this large. Its contents are lost.
    pub fn grow(self, arena: &mut Arena, bytes: usize) -> Result<(), Shortage> {
        if bytes > arena.capacity() {
            // An arena that was outgrown would only lie idle in the pool.
            drop(self.surrender(arena).map(Lease::detach));
            arena.set(self.memory.pool.take(bytes)?);
        }
        arena.note_use(bytes);
        Ok(())
    }

    /// Takes a buffer while the run's arena holds nothing, so that it can be given up too. This never waits.
    pub fn take_between_segments(self, bytes: usize, arena: &mut Arena) -> Result<Lease, Shortage> {
        if let Ok(lease) = self.take(bytes) {
            return Ok(lease);
        }
        self.free_idle(arena);
        self.take(bytes)
    }

    /// Calls `attempt`, which takes all that a segment needs or nothing, until it succeeds or there is no hope.
    /// The outer error is the monitor's, during a wait.
    pub fn provide(
        self,
        arena: &mut Arena,
        patience: Option<Patience>,
        monitor: &Monitor<'_>,
        mut attempt: impl FnMut(&mut Arena) -> Result<(), Shortage>,
    ) -> Result<Result<(), Shortage>, Error> {
        let _waiting = patience.map(|patience| Waiting::begin(self.memory, patience.held));
        let _turn = if patience.is_some() { Some(self.await_turn(arena, monitor)?) } else { None };
        if attempt(arena).is_ok() {
            return Ok(Ok(()));
        }
        loop {
            self.free_idle(arena);
            match attempt(arena) {
                Err(Shortage::Budget)
                    if patience.is_some_and(|patience| self.memory.could_ever_spare(patience.wanted)) =>
                {
                    pause(monitor)?
                }
                outcome => return Ok(outcome),
            }
        }
    }

    /// The run gives its arena up while it waits, since the run whose turn it is may need the room.
    fn await_turn(self, arena: &mut Arena, monitor: &Monitor<'_>) -> Result<MutexGuard<'a, ()>, Error> {
        loop {
            match self.memory.turn.try_lock() {
                Ok(turn) => return Ok(turn),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => drop(self.surrender(arena)),
            }
            pause(monitor)?;
        }
    }

    /// An arena has no fence, since it stays with its context. So it is given up only once its work has ended.
    fn surrender(self, arena: &mut Arena) -> Option<Lease> {
        if arena.capacity() > 0 && self.side == Side::Device {
            // Work that has failed has ended too.
            let _ = self.stream.synchronize();
        }
        arena.take()
    }

    fn free_idle(self, own_arena: &mut Arena) {
        self.surrender(own_arena);
        self.contexts.for_each_idle(|state, work_ended| {
            let _ = work_ended.synchronize();
            state.workspace.arenas[self.side].take();
        });
        self.memory.pool.trim(0);
    }
}

fn pause(monitor: &Monitor<'_>) -> Result<(), Error> {
    std::thread::sleep(RETRY_INTERVAL);
    monitor.check()
}
