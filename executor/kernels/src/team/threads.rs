//! What the hand-off is built from. Its model check has stand-ins for all of these.

pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

pub use rayon::ThreadPool;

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
    /// Whether a worker has had nothing to do for so long that it should go back to the pool.
    pub fn is_long(&self) -> bool {
        const PATIENCE: Duration = Duration::from_micros(500);
        self.since.is_some_and(|since| self.spins.is_multiple_of(64) && since.elapsed() >= PATIENCE)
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
