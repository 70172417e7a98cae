//! `oarlock.Profile`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oarlock_executor as executor;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

/// Collects the time of every kernel in the runs that it is given to as `profile`. Its clock starts when it is made.
#[pyclass(frozen, module = "oarlock")]
pub struct Profile {
    pub collector: Arc<executor::Profile>,
    collected: Mutex<Vec<executor::Span>>,
}

/// One run of one kernel, or one copy between devices.
#[pyclass(frozen, get_all, module = "oarlock")]
pub struct Span {
    /// The name of the operation.
    operation: &'static str,
    /// The names of the model's nodes that it computes.
    nodes: Vec<String>,
    /// The thread that led it, where the caller's is 0.
    thread: usize,
    /// Its stage, which is 0 outside a pipeline.
    stage: usize,
    /// Its micro-batch, counted from the start of a pipeline's run or stream.
    micro_batch: usize,
    /// When it started, in seconds since the profile was made.
    start: f64,
    /// How many seconds it took.
    duration: f64,
    /// The multiplications and additions in the operation's definition.
    operations: u64,
    /// The bytes that it reads and writes.
    bytes: u64,
}

#[pymethods]
impl Span {
    fn __repr__(&self) -> String {
        format!("<oarlock.Span {} of {:?}, {:.3} ms>", self.operation, self.nodes, self.duration * 1e3)
    }
}

impl Profile {
    /// A profile whose runs are collected for another owner too.
    pub fn sharing(collector: Arc<executor::Profile>) -> Self {
        Self { collector, collected: Mutex::default() }
    }

    fn collected(&self) -> MutexGuard<'_, Vec<executor::Span>> {
        let mut collected = self.collected.lock().unwrap_or_else(PoisonError::into_inner);
        collected.extend(self.collector.take_spans());
        collected
    }
}

#[pymethods]
impl Profile {
    #[new]
    fn new() -> Self {
        Self::sharing(Arc::default())
    }

    /// Every kernel so far, in the order in which they ended.
    fn spans(&self) -> Vec<Span> {
        let span = |executor::Span { step, thread, stage, micro_batch, start, duration, .. }: &executor::Span| Span {
            operation: step.operation,
            nodes: step.sources.iter().map(|source| source.name().into()).collect(),
            thread: *thread,
            stage: *stage,
            micro_batch: *micro_batch,
            start: start.as_secs_f64(),
            duration: duration.as_secs_f64(),
            operations: step.operations,
            bytes: step.bytes,
        };
        self.collected().iter().map(span).collect()
    }

    /// Writes them as a JSON trace that Perfetto opens.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| executor::save_trace(&path, &self.collected()))
            .map_err(|cause| PyOSError::new_err(format!("cannot write {path:?}: {cause}")))
    }
}
