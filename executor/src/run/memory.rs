//! Each side's weights and pool, and what a run does when the budget is spent.

use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use oarlock_device::{ContextPool, Device, Stream};
use oarlock_gc::{PoolError, PoolOptions};

use super::arena::Arena;
use super::{Watch, Workspace};
use crate::Error;
use crate::compile::accelerator::Side;
use crate::memory::{Lease, OnDevice, Pool};
use crate::weights::Weights;

/// Who refused memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shortage {
    Budget,
    System,
}

impl Shortage {
    pub fn limit(self, limit: Option<usize>) -> Option<usize> {
        limit.filter(|_| self == Self::Budget)
    }

    pub fn explain(self, error: Error) -> Error {
        match self {
            Self::Budget => {
                error.with_line("the limit is shared with other runs, and a run that holds memory cannot wait for more")
            }
            Self::System => error,
        }
    }
}

impl<E> From<PoolError<E>> for Shortage {
    fn from(error: PoolError<E>) -> Self {
        if matches!(error, PoolError::Limit { .. }) { Self::Budget } else { Self::System }
    }
}

/// The executor's memory on one side.
pub(crate) struct Memory {
    pub weights: Weights,
    pub pool: Arc<Pool>,
    /// The budget for both.
    pub limit: Option<usize>,
    /// Under a budget, runs that hold nothing take memory one at a time, so that small ones cannot starve a large one.
    turn: Option<Mutex<()>>,
}

impl Memory {
    /// The weights fit the limit.
    pub fn new(device: Device, weights: Weights, limit: Option<usize>) -> Self {
        let budgeted = |limit| PoolOptions::default().limit(limit - weights.byte_count()).exact(true);
        let pool = Arc::new(Pool::new(OnDevice(device), limit.map_or(PoolOptions::default(), budgeted)));
        Self { weights, pool, limit, turn: limit.map(|_| Mutex::new(())) }
    }
}

/// One run's way to one side's memory.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub side: Side,
    pub memory: &'a Memory,
    pub contexts: &'a ContextPool<Workspace>,
    /// The run's stream. Between segments, all its work on others has been joined to this.
    pub stream: &'a Stream,
}

impl Claim<'_> {
    pub fn take(self, bytes: usize) -> Result<Lease, Shortage> {
        Ok(match self.side {
            Side::Host => self.memory.pool.take(bytes),
            Side::Device => self.memory.pool.take_on(self.stream.id(), bytes),
        }?)
    }

    /// An arena has no fence, since it stays with its context. So it is given up only once its work has ended.
    fn surrender(self, arena: &mut Arena) -> Option<Lease> {
        if arena.capacity() > 0 && self.side == Side::Device {
            let _ = self.stream.synchronize();
        }
        arena.take()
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

    fn free_idle(self, own_arena: &mut Arena) {
        self.surrender(own_arena);
        self.contexts.for_each_idle(|workspace, returned| {
            let _ = returned.synchronize();
            workspace.tables.arenas[self.side as usize].take();
        });
        self.memory.pool.trim(0);
    }

    /// Takes a buffer while the run's arena holds nothing.
    pub fn take_between_segments(self, bytes: usize, arena: &mut Arena) -> Result<Lease, Shortage> {
        self.take(bytes).or_else(|_| {
            self.free_idle(arena);
            self.take(bytes)
        })
    }

    /// Calls `attempt`, which takes all that a segment needs or nothing, until it succeeds. Idle arenas and cached
    /// buffers go first. Then, if it `can_wait` because it holds nothing, the run waits for others to end.
    /// The caller has checked that it would fit the budget alone.
    pub fn provide(
        self,
        arena: &mut Arena,
        can_wait: bool,
        watch: &Watch<'_>,
        mut attempt: impl FnMut(&mut Arena) -> Result<(), Shortage>,
    ) -> Result<Result<(), Shortage>, Error> {
        let pause = || {
            std::thread::sleep(Duration::from_micros(100));
            watch.check()
        };
        let _turn = loop {
            match self.memory.turn.as_ref().filter(|_| can_wait).map(Mutex::try_lock) {
                Some(Err(TryLockError::WouldBlock)) => drop(self.surrender(arena)),
                turn => break turn,
            }
            pause()?;
        };
        if attempt(arena).is_ok() {
            return Ok(Ok(()));
        }
        loop {
            self.free_idle(arena);
            match attempt(arena) {
                Err(Shortage::Budget) if can_wait => pause()?,
                outcome => return Ok(outcome),
            }
        }
    }
}
