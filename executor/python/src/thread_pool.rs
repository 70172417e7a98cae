//! Threads that several executors share.

use oarlock_executor as executor;
use pyo3::prelude::*;

use crate::error::raise;
use crate::options::count;

/// Threads that several executors share. Give it to any number of them as `threads`.
#[pyclass(frozen, module = "oarlock")]
pub struct ThreadPool(pub executor::ThreadPool);

#[pymethods]
impl ThreadPool {
    #[new]
    #[pyo3(signature = (threads = None))]
    fn new(threads: Option<i64>) -> PyResult<Self> {
        executor::ThreadPool::new(count("threads", threads.unwrap_or(0))?).map(Self).map_err(raise)
    }

    /// The threads that one run may use, the caller's included.
    #[getter]
    fn threads(&self) -> usize {
        self.0.threads()
    }
}
