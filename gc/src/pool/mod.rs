//! A pool of blocks for buffers whose sizes or lifetimes are known only at run time.

mod cache;
mod charge;
mod lease;

use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cache::{Cache, Entry, SizeClass};
pub use charge::Charge;
pub use lease::Lease;

/// Names a queue of work that runs in order. Never use one id for two streams: an address will not do.
pub type StreamId = u64;

/// Where a [`Pool`] gets memory.
pub trait Allocator {
    /// Owns its memory, and frees it when dropped.
    type Block;
    /// Why an allocation failed.
    type Error;

    /// A block of at least `bytes` bytes.
    fn allocate(&self, bytes: usize) -> Result<Self::Block, Self::Error>;
}

/// A point in a stream's work, such as an event.
pub trait Fence {
    /// Whether the work before the fence has ended. It must not block or call the pool.
    fn is_reached(&self) -> bool;

    /// Blocks until the work before the fence has ended. It must not call the pool.
    fn wait(&self);
}

/// The fence of a pool whose work is all synchronous. There are no values of it.
#[derive(Clone, Copy, Debug)]
pub struct NoFence(Infallible);

impl Fence for NoFence {
    fn is_reached(&self) -> bool {
        match self.0 {}
    }

    fn wait(&self) {
        match self.0 {}
    }
}

/// The bounds on a [`Pool`]'s memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolOptions {
    limit: Option<usize>,
    idle_limit: Option<usize>,
    exact: bool,
}

impl PoolOptions {
    /// The most bytes that may be live and cached together. By default there is no limit.
    #[must_use]
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// The most bytes that may be cached; the blocks that have been idle longest go first.
    /// By default it is twice the peak of live bytes, and at least 16 MiB.
    #[must_use]
    pub fn idle_limit(self, bytes: usize) -> Self {
        Self { idle_limit: Some(bytes), ..self }
    }

    /// Whether every block is exactly as large as was asked for. Fewer are reused, but requests that add up to the
    /// limit are sure to fit it.
    #[must_use]
    pub fn exact(self, exact: bool) -> Self {
        Self { exact, ..self }
    }
}

/// A [`Pool`]'s figures at one moment. Bytes are those of blocks, which may be an eighth more than was asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Bytes that are leased.
    pub live_bytes: usize,
    /// Bytes that wait for reuse.
    pub cached_bytes: usize,
    /// Bytes that are [charged](Pool::charge) to the pool.
    pub charged_bytes: usize,
    /// The most bytes that were ever leased at once.
    pub peak_bytes: usize,
    /// Requests served from the cache.
    pub hits: u64,
    /// Requests served by the allocator.
    pub misses: u64,
}

/// Why a [`Pool`] has no block to give.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PoolError<E> {
    /// The request does not fit beside the live blocks, even with nothing cached.
    #[error("cannot take {requested} bytes: {live} are in use, and the limit is {limit}")]
    #[non_exhaustive]
    Limit {
        /// The bytes asked for.
        requested: usize,
        /// The bytes leased at the time.
        live: usize,
        /// The pool's limit, or `usize::MAX` if it has none and the sum overflows.
        limit: usize,
    },
    /// The allocator failed, even with nothing cached.
    #[error("cannot allocate {requested} bytes")]
    #[non_exhaustive]
    Allocator {
        /// The bytes asked for.
        requested: usize,
        /// What the allocator said.
        source: E,
    },
}

/// Caches blocks for reuse: at once on the stream that last used them, and behind a fence on any other.
///
/// Clones share one pool. Taking a cached block and giving it back allocate nothing.
pub struct Pool<A: Allocator, F: Fence = NoFence> {
    shared: Arc<Shared<A, F>>,
}

struct Shared<A: Allocator, F: Fence> {
    allocator: A,
    options: PoolOptions,
    state: Mutex<State<A::Block, F>>,
    /// Held while freeing or making room, so that no thread counts on bytes that another has yet to free.
    /// Hits never take it, and so never wait for a fence.
    eviction: Mutex<()>,
}

struct State<Block, F> {
    cache: Cache<Block, F>,
    live: usize,
    /// Bytes promised to allocations that are under way, or charged.
    reserved: usize,
    charged: usize,
    peak: usize,
    hits: u64,
    misses: u64,
}

impl<Block, F> State<Block, F> {
    fn add_live(&mut self, bytes: usize) {
        self.live += bytes;
        self.peak = self.peak.max(self.live);
    }
}

/// Bytes counted against the limit while the allocator runs, and given up even if it panics.
struct Reservation<'a, A: Allocator, F: Fence> {
    pool: &'a Pool<A, F>,
    bytes: usize,
}

impl<A: Allocator, F: Fence> Drop for Reservation<'_, A, F> {
    fn drop(&mut self) {
        self.pool.state().reserved -= self.bytes;
    }
}

impl<A: Allocator, F: Fence> Pool<A, F> {
    /// An empty pool.
    pub fn new(allocator: A, options: PoolOptions) -> Self {
        let state =
            Mutex::new(State { cache: Cache::new(), live: 0, reserved: 0, charged: 0, peak: 0, hits: 0, misses: 0 });
        Self { shared: Arc::new(Shared { allocator, options, state, eviction: Mutex::new(()) }) }
    }

    /// A block of at least `bytes` bytes that no stream is still using. It holds whatever was last written to it.
    pub fn take(&self, bytes: usize) -> Result<Lease<A, F>, PoolError<A::Error>> {
        self.lease(None, bytes)
    }

    /// A block of at least `bytes` bytes for work on `stream`, which may still have earlier work queued on it.
    ///
    /// No other stream gets the block afterwards unless it is given a [fence](Lease::set_fence) that is reached.
    pub fn take_on(&self, stream: StreamId, bytes: usize) -> Result<Lease<A, F>, PoolError<A::Error>> {
        self.lease(Some(stream), bytes)
    }

    /// Counts memory that lies elsewhere against the limit, until the result is dropped. Cached blocks are freed to make room.
    pub fn charge(&self, bytes: usize) -> Result<Charge<A, F>, PoolError<A::Error>> {
        let mut reservation = self.reserve(bytes, bytes)?;
        self.state().charged += std::mem::take(&mut reservation.bytes);
        Ok(Charge { pool: Arc::downgrade(&self.shared), bytes })
    }

    /// Caches a block of `bytes` bytes that no stream is using, such as one that was [detached](Lease::detach).
    /// If the limit leaves no room for it, it is freed.
    pub fn adopt(&self, bytes: usize, block: A::Block) {
        self.adopt_behind(bytes, block, []);
    }

    /// [Adopts](Self::adopt) a block that each of these streams is done with at its fence. Freeing it waits for them.
    pub fn adopt_behind(&self, bytes: usize, block: A::Block, fences: impl IntoIterator<Item = (StreamId, F)>) {
        let mut entry = Entry::new(block, bytes);
        for (stream, fence) in fences {
            entry.set_fence(stream, fence);
        }
        let mut state = self.state();
        let held = state.live + state.reserved + state.cache.bytes();
        let fits = bytes <= self.shared.options.limit.unwrap_or(usize::MAX) - held;
        if !fits {
            drop(state);
            return entry.free();
        }
        // It comes back as a lease's block does.
        state.live += bytes;
        drop(state);
        self.give_back(entry);
    }

    /// Frees cached blocks, idle longest first, until at most `keep` bytes are cached. It waits for their fences.
    pub fn trim(&self, keep: usize) {
        self.evict(0, keep);
    }

    /// Ends a period of the caller's choosing, such as a number of runs or of seconds, and frees the cached blocks that
    /// have been idle through the last `periods` whole periods. It stops early once at most `keep` bytes are cached,
    /// and waits for the fences of what it frees.
    pub fn end_period(&self, periods: u64, keep: usize) {
        self.state().cache.end_period();
        // The period in which a block came back is not a whole one.
        self.evict(periods.saturating_add(1), keep);
    }

    /// The pool's figures now.
    pub fn statistics(&self) -> Statistics {
        let state = self.state();
        Statistics {
            live_bytes: state.live,
            cached_bytes: state.cache.bytes(),
            charged_bytes: state.charged,
            peak_bytes: state.peak,
            hits: state.hits,
            misses: state.misses,
        }
    }

    /// The allocator that the pool was made with.
    pub fn allocator(&self) -> &A {
        &self.shared.allocator
    }

    /// Frees blocks that have been idle for the ends of at least `periods` periods, until `keep` bytes are left.
    fn evict(&self, periods: u64, keep: usize) {
        let _evicting = self.evicting();
        loop {
            let mut state = self.state();
            if state.cache.bytes() <= keep {
                return;
            }
            let Some(entry) = state.cache.pop_oldest(periods) else { return };
            drop(state);
            entry.free();
        }
    }

    fn lease(&self, stream: Option<StreamId>, bytes: usize) -> Result<Lease<A, F>, PoolError<A::Error>> {
        let exact = self.shared.options.exact;
        let mut state = self.state();
        let mut entry = if let Some(entry) = state.cache.pop_usable(stream, bytes, exact) {
            state.hits += 1;
            state.add_live(entry.bytes);
            drop(state);
            entry
        } else {
            drop(state);
            match self.allocate(bytes, if exact { bytes } else { SizeClass::of(bytes).bytes }) {
                Err(PoolError::Allocator { .. }) => {
                    self.trim(0);
                    self.allocate(bytes, bytes)?
                }
                outcome => outcome?,
            }
        };
        entry.hand_to(stream);
        Ok(Lease::new(self.clone(), entry))
    }

    fn allocate(&self, requested: usize, preferred: usize) -> Result<Entry<A::Block, F>, PoolError<A::Error>> {
        let mut reservation = self.reserve(requested, preferred)?;
        let allocated = self.shared.allocator.allocate(reservation.bytes);
        let block = allocated.map_err(|source| PoolError::Allocator { requested, source })?;
        let mut state = self.state();
        let bytes = std::mem::take(&mut reservation.bytes);
        state.reserved -= bytes;
        state.misses += 1;
        state.add_live(bytes);
        drop(state);
        Ok(Entry::new(block, bytes))
    }

    /// Makes room under the limit for `preferred` bytes, or for `requested` if rounding up would not fit.
    fn reserve(&self, requested: usize, preferred: usize) -> Result<Reservation<'_, A, F>, PoolError<A::Error>> {
        let limit = self.shared.options.limit.unwrap_or(usize::MAX);
        let _evicting = self.evicting();
        loop {
            let mut state = self.state();
            let live = state.live + state.reserved;
            let room = limit - live;
            if requested > room {
                return Err(PoolError::Limit { requested, live, limit });
            }
            let bytes = if preferred <= room { preferred } else { requested };
            if state.cache.bytes() <= room - bytes {
                state.reserved += bytes;
                return Ok(Reservation { pool: self, bytes });
            }
            let oldest = state.cache.pop_oldest(0);
            drop(state);
            if let Some(entry) = oldest {
                entry.free();
            }
        }
    }

    fn give_back(&self, entry: Entry<A::Block, F>) {
        /// So that a small peak does not make the pool free and allocate in every run.
        const LEAST_DEFAULT_IDLE_LIMIT: usize = 16 << 20;
        let mut state = self.state();
        state.live -= entry.bytes;
        let default = state.peak.saturating_mul(2).max(LEAST_DEFAULT_IDLE_LIMIT);
        let idle_limit = self.shared.options.idle_limit.unwrap_or(default);
        state.cache.push(entry, idle_limit);
        if state.cache.bytes() > idle_limit {
            drop(state);
            self.trim(idle_limit);
        }
    }

    // A panic in a caller's fence or block leaves the figures consistent, so poisoning is ignored.
    fn state(&self) -> MutexGuard<'_, State<A::Block, F>> {
        self.shared.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn evicting(&self) -> MutexGuard<'_, ()> {
        self.shared.eviction.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<A: Allocator, F: Fence> Drop for Shared<A, F> {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        while let Some(entry) = state.cache.pop_oldest(0) {
            entry.free();
        }
    }
}

impl<A: Allocator, F: Fence> Clone for Pool<A, F> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared) }
    }
}

impl<A: Allocator, F: Fence> fmt::Debug for Pool<A, F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Pool").field(&self.shared.options).field(&self.statistics()).finish()
    }
}
