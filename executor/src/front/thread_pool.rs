//! Threads that several executors share.

use std::fmt;
use std::sync::{Arc, Mutex};

use oarlock_kernels::Workers;

use crate::Error;
use crate::base::threads::{available_threads, lock, start_workers};

/// Threads that several executors [share](crate::Options::thread_pool), so that a process with many models does not have
/// many threads for each core. Clones are the same pool, and its threads end when it and all its executors are dropped.
///
/// A worker helps with one run at a time. A run never waits for one: its caller does whatever no worker takes.
///
/// ```
/// use oarlock_executor::ir::Program;
/// use oarlock_executor::{Executor, Options, ThreadPool};
///
/// let program = Program::parse("oarlock 1\ninput %x: f32[?]\n%y = neg %x\noutput %y")?;
/// let options = Options::default().thread_pool(&ThreadPool::new(4)?);
/// let first = Executor::new(program.clone(), options.clone())?;
/// let second = Executor::new(program, options)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct ThreadPool {
    threads: usize,
    workers: Arc<Mutex<Option<Arc<Workers>>>>,
}

impl ThreadPool {
    /// A pool with which each run may use so many threads, its caller's included. With 0, that is as many as the process's
    /// affinity and container allow.
    pub fn new(threads: usize) -> Result<Self, Error> {
        let threads = if threads == 0 { available_threads() } else { threads };
        Ok(Self { threads, workers: Arc::new(Mutex::new(start_workers(threads)?)) })
    }

    /// The threads that one run may use, the caller's included.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Its workers. In a forked child, the first executor to ask starts new ones for all.
    pub(crate) fn workers(&self) -> Result<Option<Arc<Workers>>, Error> {
        let mut workers = lock(&self.workers);
        if workers.as_ref().is_some_and(|workers| workers.are_inherited()) {
            *workers = start_workers(self.threads)?;
        }
        Ok(workers.clone())
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool").field("threads", &self.threads).finish_non_exhaustive()
    }
}
