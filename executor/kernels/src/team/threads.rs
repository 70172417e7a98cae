//! What the hand-off is built from. Its model check has stand-ins for all of these.

pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
pub use std::sync::{Condvar, Mutex};
pub use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

/// A cell whose every access is a call, so that a model checker can see it.
#[derive(Default)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Waits by spinning, and now and then lets another thread have the core.
#[derive(Default)]
pub struct Idle {
    spins: usize,
    since: Option<Instant>,
}

impl Idle {
    /// Whether it has waited for about this long.
    pub fn has_lasted(&self, patience: Duration) -> bool {
        self.since.is_some_and(|since| self.spins.is_multiple_of(64) && since.elapsed() >= patience)
    }

    pub fn pause(&mut self) {
        self.spins += 1;
        if self.spins.is_multiple_of(1024) {
            self.since.get_or_insert_with(Instant::now);
            std::thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
    }
}
