//! Starts the threads of executors and task graphs, and takes the locks that they share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oarlock_kernels::Workers;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Error;

/// How many threads the process's affinity and container allow.
pub(crate) fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many threads make `threads` with the caller's.
fn others_among(threads: usize) -> Result<usize, Error> {
    /// More than any machine has cores, so a larger number is a mistake.
    const MOST_THREADS: usize = 1024;
    if threads > MOST_THREADS {
        return Err(Error::input(format!("{threads} threads are more than the limit of {MOST_THREADS}")));
    }
    Ok(threads - 1)
}

fn cannot_start(threads: usize, cause: impl std::fmt::Display) -> Error {
    Error::input(format!("cannot start {threads} threads: {cause}"))
}

/// The workers of runs on `threads` threads, if any are needed.
pub(crate) fn start_workers(threads: usize) -> Result<Option<Arc<Workers>>, Error> {
    match others_among(threads)? {
        0 => Ok(None),
        others => Ok(Some(Arc::new(Workers::start(others).map_err(|cause| cannot_start(threads, cause))?))),
    }
}

/// The threads of a task graph that make `threads` with the caller's, if any are needed.
pub(crate) fn start_pool(threads: usize, name: &'static str) -> Result<Option<ThreadPool>, Error> {
    let others = others_among(threads)?;
    if others == 0 {
        return Ok(None);
    }
    let builder = ThreadPoolBuilder::new().num_threads(others).thread_name(move |at| format!("{name}-{}", at + 1));
    builder.build().map(Some).map_err(|cause| cannot_start(threads, cause))
}

/// An executor is as good as new after a panic in the user's code, so a lock that one has poisoned is taken too.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
