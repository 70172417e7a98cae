//! Starts the threads of executors and task graphs, and takes the locks that they share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Error;

/// How many threads the process's affinity and container allow.
pub(crate) fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The threads that make `threads` with the caller's, if any are needed.
pub(crate) fn start_pool(threads: usize, name: &'static str) -> Result<Option<ThreadPool>, Error> {
    /// More than any machine has cores, so a larger number is a mistake.
    const MOST_THREADS: usize = 1024;
    if threads > MOST_THREADS {
        return Err(Error::input(format!("{threads} threads are more than the limit of {MOST_THREADS}")));
    }
    if threads == 1 {
        return Ok(None);
    }
    let builder = ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(move |at| format!("{name}-{}", at + 1));
    builder.build().map(Some).map_err(|cause| Error::input(format!("cannot start {threads} threads: {cause}")))
}

/// An executor is as good as new after a panic in the user's code, so a lock that one has poisoned is taken too.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
