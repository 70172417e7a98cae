//! The threads of one run.
//!
//! Waking a pool costs more than a small kernel, so a run recruits its workers once. They spin between kernels, claim
//! chunks atomically, and leave when the run ends or has had nothing for them for a while. The caller can always
//! finish alone: it waits only for chunks that a worker has already claimed.

mod hand_off;
mod threads;

pub use hand_off::{Crew, Team};
