//! The executor's pool and contexts, and what a run does when the budget is spent.

use std::sync::{Arc, Mutex, TryLockError, Weak};
use std::time::Duration;

use oarlock_device::{Buffer, ContextPool, Device};
use oarlock_gc::{Allocator, Pool, PoolError, PoolOptions};

use super::{Watch, Workspace};
use crate::Error;

pub(crate) struct OnDevice(pub Device);

impl Allocator for OnDevice {
    type Block = Buffer;
    type Error = oarlock_device::Error;

    fn allocate(&self, bytes: usize) -> Result<Buffer, Self::Error> {
        self.0.allocate(bytes)
    }
}

pub(crate) type Lease = oarlock_gc::Lease<OnDevice>;

/// A tensor's buffer. A result's is no part of the budget, but is offered back to its pool when it is dropped: fresh
/// pages from the system cost more than many a small model's run.
pub(crate) struct Block {
    buffer: Option<Buffer>,
    home: Weak<Pool<OnDevice>>,
}

impl Block {
    pub fn bytes(&self) -> &[u8] {
        self.buffer.as_ref().and_then(Buffer::host_bytes).unwrap_or_default()
    }
}

impl From<Buffer> for Block {
    fn from(buffer: Buffer) -> Self {
        Self { buffer: Some(buffer), home: Weak::new() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some((pool, buffer)) = self.home.upgrade().zip(self.buffer.take()) {
            pool.adopt(buffer.len(), buffer);
        }
    }
}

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

pub(crate) struct Memory {
    pub pool: Arc<Pool<OnDevice>>,
    pub contexts: ContextPool<Workspace>,
    /// Under a budget, runs that hold nothing take memory one at a time, so that small ones cannot starve a large one.
    turn: Option<Mutex<()>>,
}

impl Memory {
    /// `budget` is what the limit leaves beside the weights.
    pub fn new(device: Device, budget: Option<usize>, contexts: ContextPool<Workspace>) -> Self {
        let options = budget.map_or(PoolOptions::default(), |bytes| PoolOptions::default().limit(bytes).exact(true));
        Self { contexts, pool: Arc::new(Pool::new(OnDevice(device), options)), turn: budget.map(|_| Mutex::new(())) }
    }

    pub fn lend_out(&self, lease: Lease) -> Block {
        Block { buffer: Some(lease.detach()), home: Arc::downgrade(&self.pool) }
    }

    pub fn take(&self, bytes: usize) -> Result<Lease, Shortage> {
        self.pool
            .take(bytes)
            .map_err(|error| if matches!(error, PoolError::Limit { .. }) { Shortage::Budget } else { Shortage::System })
    }

    /// Makes the arena at least this large. Its contents are lost.
    pub fn grow(&self, arena: &mut Option<Lease>, bytes: usize) -> Result<(), Shortage> {
        if bytes > arena.as_ref().map_or(0, Lease::capacity) {
            // An arena that was outgrown would only lie idle in the pool.
            drop(arena.take().map(Lease::detach));
            *arena = Some(self.take(bytes)?);
        }
        Ok(())
    }

    fn free_idle(&self, own_arena: &mut Option<Lease>) {
        *own_arena = None;
        self.contexts.for_each_idle(|workspace, _| workspace.tables.arena = None);
        self.pool.trim(0);
    }

    /// Takes a buffer while the run's arena holds nothing.
    pub fn take_between_segments(&self, bytes: usize, arena: &mut Option<Lease>) -> Result<Lease, Shortage> {
        self.take(bytes).or_else(|_| {
            self.free_idle(arena);
            self.take(bytes)
        })
    }

    /// Calls `attempt`, which takes all that a segment needs or nothing, until it succeeds. Idle arenas and cached
    /// buffers go first. Then, if it `can_wait` because it holds nothing, the run waits for others to end.
    /// The caller has checked that it would fit the budget alone.
    pub fn provide(
        &self,
        arena: &mut Option<Lease>,
        can_wait: bool,
        watch: &Watch<'_>,
        mut attempt: impl FnMut(&mut Option<Lease>) -> Result<(), Shortage>,
    ) -> Result<Result<(), Shortage>, Error> {
        let pause = || {
            std::thread::sleep(Duration::from_micros(100));
            watch.check()
        };
        let _turn = loop {
            match self.turn.as_ref().filter(|_| can_wait).map(Mutex::try_lock) {
                Some(Err(TryLockError::WouldBlock)) => *arena = None,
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
