//! The threads that run kernels.
//!
//! [`Workers`] are threads that sleep until a [`Team`] invites them. A team is one run's view of them, with the caller as its
//! first member. Waking a thread costs more than a small kernel, so a worker stays with its team and spins between kernels,
//! and for a moment after a run, in case another follows. It leaves when there has been nothing to do for a while.
//!
//! The caller can always finish alone: it waits only for chunks that a worker has already claimed.

mod hand_off;
mod job;
mod threads;
mod workers;

pub use hand_off::{Crew, Team};
pub use workers::Workers;
