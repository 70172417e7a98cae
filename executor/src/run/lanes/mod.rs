//! Runs a plan's lanes on whichever of the run's threads turn up.

mod progress;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicBool, AtomicUsize};

pub(super) use progress::Cursors;
