//! The memory in which a segment's values lie, and when memory that runs no longer need goes back to the system.
//!
//! Fresh pages cost more than many a small model's run, so arenas and pooled buffers are kept from run to run. But one
//! large request must not fix the size of the process for good. So an executor counts its runs, and frees an arena or
//! a pooled buffer that none of the last [`RECENT_RUNS`] has needed. A steady load frees nothing, and neither does one
//! that alternates between sizes more often than that. Runs are counted, not timed, so the outcome is repeatable.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use oarlock_device::Stream;
use oarlock_kernels::Bytes;

use crate::memory::{Lease, Pool};

/// Memory is kept for this many runs after it was last needed. The number is a judgement: large enough that taking the
/// memory again is a small part of those runs' time, and small enough that a server recovers within moments.
const RECENT_RUNS: u64 = 64;
/// The pools, and the arenas of idle contexts, are looked through once in this many runs, since that takes their locks.
const RUNS_BETWEEN_SWEEPS: u64 = 16;
/// An arena or a pool's cache of at most this size is always kept: freeing it would gain next to nothing.
const ALWAYS_KEPT_BYTES: usize = 1 << 20;

/// Counts the runs of one executor that have ended.
#[derive(Default)]
pub(crate) struct RunCounter(AtomicU64);

/// How many runs had ended at some moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunCount(u64);

impl RunCounter {
    pub fn count_run(&self) -> RunCount {
        RunCount(self.0.fetch_add(1, Ordering::Relaxed) + 1)
    }
}

impl RunCount {
    pub fn is_time_to_sweep(self) -> bool {
        self.0.is_multiple_of(RUNS_BETWEEN_SWEEPS)
    }
}

/// Frees the cached buffers that recent runs have not taken. It is called whenever it [is time](RunCount::is_time_to_sweep).
pub(crate) fn sweep_pool(pool: &Pool) {
    pool.end_period(RECENT_RUNS / RUNS_BETWEEN_SWEEPS, ALWAYS_KEPT_BYTES);
}

/// One context's arena on one side. Segments use it in turn, and it holds no value between them.
#[derive(Default)]
pub(crate) struct Arena {
    lease: Option<Lease>,
    /// Whether the run in progress has needed it, which is to say more than half of it.
    is_needed: bool,
    last_needed: RunCount,
}

impl Arena {
    pub fn capacity(&self) -> usize {
        self.lease.as_ref().map_or(0, Lease::capacity)
    }

    /// Where its memory lies.
    pub fn addresses(&self) -> Range<usize> {
        self.lease.as_ref().map_or(0..0, |buffer| buffer.addresses())
    }

    /// Tells a device that checks for it that nothing in the arena may be read any more.
    pub fn mark_dead(&mut self, stream: &Stream) -> Result<(), oarlock_device::Error> {
        self.lease.as_mut().map_or(Ok(()), |buffer| stream.mark_dead(&mut **buffer))
    }

    /// All its memory, as its side's kernels address it.
    pub fn bytes(&mut self) -> Bytes {
        let Some(buffer) = &mut self.lease else { return Bytes::EMPTY };
        match buffer.host_bytes_mut() {
            Some(bytes) => Bytes::of_mut(bytes),
            None => Bytes { start: std::ptr::with_exposed_provenance_mut(buffer.address()), length: buffer.len() },
        }
    }

    /// Gives up its memory. On a device, the work that uses that must have ended before the lease is dropped.
    pub fn take(&mut self) -> Option<Lease> {
        self.lease.take()
    }

    pub fn set(&mut self, lease: Lease) {
        self.lease = Some(lease);
    }

    /// Notes that a segment of the run in progress uses this many of its bytes.
    pub fn note_use(&mut self, bytes: usize) {
        self.is_needed |= bytes > self.capacity() / 2;
    }

    /// Its need is dated from the end of a run, since many short runs may have passed during a long one.
    pub fn end_run(&mut self, now: RunCount) {
        if std::mem::take(&mut self.is_needed) {
            self.last_needed = now;
        }
    }

    /// Whether it is worth freeing, and recent runs have not needed it. The next run then takes one of its own size.
    pub fn is_stale(&self, now: RunCount) -> bool {
        now.0.saturating_sub(self.last_needed.0) >= RECENT_RUNS && self.capacity() > ALWAYS_KEPT_BYTES
    }
}
