//! Memory that counts against a pool's limit without being its own.

use std::fmt;
use std::sync::Weak;

use super::{Allocator, Fence, NoFence, Pool, Shared};

/// Bytes that are [charged](Pool::charge) to a pool until this is dropped. It does not keep the pool alive.
pub struct Charge<A: Allocator, F: Fence = NoFence> {
    pub(super) pool: Weak<Shared<A, F>>,
    pub(super) bytes: usize,
}

impl<A: Allocator, F: Fence> Drop for Charge<A, F> {
    fn drop(&mut self) {
        let Some(shared) = self.pool.upgrade() else { return };
        let pool = Pool { shared };
        let mut state = pool.state();
        state.reserved -= self.bytes;
        state.charged -= self.bytes;
    }
}

impl<A: Allocator, F: Fence> fmt::Debug for Charge<A, F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Charge").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}
