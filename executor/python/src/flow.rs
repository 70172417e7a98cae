//! A stream of batches through a pipeline. Its threads never run Python, so the interpreter may exit while they work.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use oarlock_executor::pipeline::Pipeline;
use oarlock_executor::{Cancellation, Error, Interface, Outputs, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::error::{CancelledError, raise};
use crate::inputs::{Inputs, Reader};
use crate::options::RunOptions;
use crate::outputs::Wanted;
use crate::signals::NAP;

type Batch = Vec<(String, Tensor)>;

/// One thread feeds it, and another takes its results. Both wait for the stages.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Flow {
    interface: Interface,
    wanted: Wanted,
    batches: Mutex<Option<SyncSender<Batch>>>,
    /// Closes once the pipeline is free.
    results: Mutex<Receiver<Result<Outputs, Error>>>,
    stop: Cancellation,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Flow {
    pub fn start(pipeline: Arc<Pipeline>, wanted: Wanted, options: Py<RunOptions>) -> PyResult<Self> {
        let interface = pipeline.interface().clone();
        let (feed, batches) = sync_channel(0);
        let (deliver, results) = sync_channel(0);
        let callers = options.get().cancellation.clone();
        let stop = Cancellation::when(move || callers.as_ref().is_some_and(Cancellation::is_cancelled));
        let signal = stop.clone();
        thread::Builder::new().name("oarlock-stream".into()).spawn(move || {
            // A failure drops the consumer, and with it this sender, which ends the wait for a batch.
            let consumers = Arc::new(deliver.clone());
            let consumer_lives = Arc::downgrade(&consumers);
            let source = std::iter::from_fn(|| {
                loop {
                    match batches.recv_timeout(NAP) {
                        Err(RecvTimeoutError::Timeout)
                            if consumer_lives.strong_count() > 0 && !signal.is_cancelled() => {}
                        received => return received.ok(),
                    }
                }
            });
            let consumer = move |outputs| consumers.send(Ok(outputs)).map_err(|_| "nobody takes them".into());
            let outcome = pipeline.stream(source, options.get().common().cancellation(&signal), consumer);
            if let Err(error) = outcome {
                // Only a flow that was dropped does not take it.
                let _ = deliver.send(Err(error));
            }
        })?;
        Ok(Self { interface, wanted, batches: Some(feed).into(), results: results.into(), stop })
    }
}

#[pymethods]
impl Flow {
    /// Copies a batch and waits until there is room for it. Says whether the stream still runs.
    fn feed(&self, batch: &Bound<'_, PyDict>) -> PyResult<bool> {
        let tensors = Inputs::new(batch, &self.interface, Reader::default())?.to_tensors()?;
        let sender = lock(&self.batches).clone();
        Ok(batch.py().detach(|| sender.is_some_and(|sender| sender.send(tensors).is_ok())))
    }

    /// Says that no more batches will come.
    fn end(&self) {
        lock(&self.batches).take();
    }

    /// Waits for the next batch's results. There are none after the last.
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyList>>> {
        loop {
            match py.detach(|| lock(&self.results).recv_timeout(NAP)) {
                Ok(outputs) => return self.wanted.pick(py, &self.interface, outputs.map_err(raise)?).map(Some),
                // One that was cancelled while it was idle must not seem to have reached its end.
                Err(RecvTimeoutError::Disconnected) if self.stop.is_cancelled() => {
                    return Err(CancelledError::new_err("the run was cancelled"));
                }
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            }
        }
    }

    /// Stops the stages, and waits until the pipeline is free.
    fn close(&self, py: Python<'_>) {
        self.stop.cancel();
        py.detach(|| lock(&self.results).iter().for_each(drop));
    }
}
