//! A reader-writer lock on ranges of addresses.
//!
//! Safe code can queue two pieces of work on the same bytes and forget the wait between them. Where both run on the
//! host's threads, that would be a data race. So each claims its ranges while it runs. The mistake then gives one of
//! two results, and nothing worse. Work that is rightly ordered never waits here.
//!
//! A piece of work takes all its claims at once or none, so two cannot wait for each other.

use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

/// The wish to read or to write some addresses.
#[derive(Clone, PartialEq)]
pub(crate) struct Claim {
    pub addresses: Range<usize>,
    pub writes: bool,
}

/// Whether two ranges have an address in common.
pub(crate) fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl Claim {
    fn excludes(&self, other: &Self) -> bool {
        (self.writes || other.writes) && overlap(&self.addresses, &other.addresses)
    }
}

#[derive(Default)]
pub(crate) struct RangeLock {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    /// The claims of the work that is running now: a few for each thread.
    granted: Vec<Claim>,
    /// Waking nobody would still cost a call to the system.
    waiting_threads: usize,
}

/// Gives its claims up when it is dropped.
pub(crate) struct Granted<'a> {
    lock: &'a RangeLock,
    claims: SmallVec<[Claim; 4]>,
}

impl RangeLock {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks until no one else's claim excludes any of these. With no claims, it takes no lock at all.
    pub fn lock(&self, claims: impl IntoIterator<Item = Claim>) -> Granted<'_> {
        let claims: SmallVec<[Claim; 4]> = claims.into_iter().collect();
        if !claims.is_empty() {
            let mut state = self.state();
            while state.granted.iter().any(|granted| claims.iter().any(|claim| claim.excludes(granted))) {
                state.waiting_threads += 1;
                state = self.released.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.waiting_threads -= 1;
            }
            state.granted.extend_from_slice(&claims);
        }
        Granted { lock: self, claims }
    }
}

impl Drop for Granted<'_> {
    fn drop(&mut self) {
        if self.claims.is_empty() {
            return;
        }
        let mut state = self.lock.state();
        for claim in &self.claims {
            let position = state.granted.iter().position(|granted| granted == claim).expect("the claim was granted");
            state.granted.swap_remove(position);
        }
        if state.waiting_threads > 0 {
            self.lock.released.notify_all();
        }
    }
}
