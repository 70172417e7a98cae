//! The runs of a model that is compiled whole, whose inputs may lie on its device.

use std::sync::{Mutex, PoisonError};

use oarlock_executor::device::{Event, Stream};
use oarlock_executor::{DeviceTensor, Executor, Outputs, Place};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::buffers::{Buffers, Separated};
use crate::dlpack::Borrowed;
use crate::error::{bad_input, raise};
use crate::inputs::{Inputs, Reader};
use crate::options::RunOptions;
use crate::signals::interruptible;

/// Other libraries' device memory that queued work may still read.
struct Loan {
    ends: Event,
    _memory: Vec<Borrowed>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // Work that has failed has ended too.
        let _ = self.ends.synchronize();
    }
}

pub struct Whole {
    pub executor: Executor,
    /// On a GPU, reads other libraries' tensors for the calls that name no stream.
    gpu_stream: Option<Stream>,
    loans: Mutex<Vec<Loan>>,
}

fn run_options<'a>(
    options: &'a RunOptions,
    names: Option<&'a [&'a str]>,
    stream: Option<&'a Stream>,
) -> oarlock_executor::RunOptions<'a> {
    let mut common = options.common();
    if let Some(names) = names {
        common = common.outputs(names);
    }
    if let Some(stream) = stream {
        common = common.stream(stream);
    }
    common
}

impl Whole {
    pub fn new(executor: Executor) -> PyResult<Self> {
        let is_gpu = matches!(executor.device().place(), Place::Cuda(_));
        let gpu_stream = is_gpu.then(|| executor.device().create_stream()).transpose().map_err(raise)?;
        Ok(Self { executor, gpu_stream, loans: Mutex::default() })
    }

    #[allow(unsafe_code)]
    fn callers_stream(&self, options: &RunOptions) -> PyResult<Option<Stream>> {
        let device = self.executor.device();
        match options.stream {
            Some(_) if self.gpu_stream.is_none() => {
                Err(bad_input(format!("a CUDA stream was given, but the executor runs on {}", device.place())))
            }
            // SAFETY: the caller names a stream of this GPU, and keeps it for the length of the call.
            handle => Ok(handle.map(|handle| unsafe { device.borrow_stream(handle) })),
        }
    }

    fn reader<'a>(&'a self, stream: Option<&'a Stream>) -> Reader<'a> {
        Reader { device: Some(self.executor.device()), gpu_stream: stream.or(self.gpu_stream.as_ref()) }
    }

    /// Runs the model, and gives the outputs of these names, or else all, on the host.
    pub fn run(&self, given: &Bound<'_, PyDict>, names: Option<&[&str]>, options: &RunOptions) -> PyResult<Outputs> {
        let py = given.py();
        let stream = self.callers_stream(options)?;
        let inputs = Inputs::new(given, self.executor.interface(), self.reader(stream.as_ref()))?;
        if !inputs.are_on_host() {
            let queued = self.queue_inputs(py, inputs, names, stream.as_ref(), options)?;
            let downloaded = py.detach(|| queued.download());
            self.settle_loans(None);
            return downloaded.map_err(raise);
        }
        let views = inputs.views()?;
        let common = run_options(options, names, stream.as_ref());
        let run = |signal: &_| self.executor.run_with(views, common.cancellation(signal));
        interruptible(py, options.cancellation.clone(), run)
    }

    /// Runs the model, writes some outputs into the arrays of `out`, and gives the others of these names.
    pub fn run_into(
        &self,
        given: &Bound<'_, PyDict>,
        out: &Bound<'_, PyDict>,
        names: &[&str],
        options: &RunOptions,
    ) -> PyResult<Outputs> {
        let stream = self.callers_stream(options)?;
        let given = Inputs::new(given, self.executor.interface(), Reader::default())?;
        let mut buffers = Buffers::new(out)?;
        let Separated { inputs, copies, buffers } = buffers.separate(given.views()?)?;
        let mut views = Vec::from_iter(inputs);
        views.extend(copies.iter().map(|(name, copy)| (*name, copy.view())));
        let common = run_options(options, Some(names), stream.as_ref());
        let run = |signal: &_| self.executor.run_into(views, buffers, common.cancellation(signal));
        interruptible(out.py(), options.cancellation.clone(), run)
    }

    /// Queues a run, whose outputs stay on the executor's device.
    pub fn queue(
        &self,
        given: &Bound<'_, PyDict>,
        names: Option<&[&str]>,
        options: &RunOptions,
    ) -> PyResult<Outputs<DeviceTensor>> {
        let stream = self.callers_stream(options)?;
        let inputs = Inputs::new(given, self.executor.interface(), self.reader(stream.as_ref()))?;
        self.queue_inputs(given.py(), inputs, names, stream.as_ref(), options)
    }

    fn queue_inputs(
        &self,
        py: Python<'_>,
        inputs: Inputs<'_>,
        names: Option<&[&str]>,
        stream: Option<&Stream>,
        options: &RunOptions,
    ) -> PyResult<Outputs<DeviceTensor>> {
        // The stream that reads other libraries' memory, if any is read.
        let reading = if inputs.has_foreign() { stream.or(self.gpu_stream.as_ref()) } else { None };
        let given = inputs.anywhere()?;
        let common = run_options(options, names, stream.or(reading));
        let queue = |signal: &_| self.executor.queue(given, common.cancellation(signal));
        let outcome = interruptible(py, options.cancellation.clone(), queue);
        // A run that failed may have queued work too.
        let ends = reading.map(Stream::record).transpose().map_err(raise)?;
        self.settle_loans(ends.map(|ends| Loan { ends, _memory: inputs.into_borrowed() }));
        outcome
    }

    /// Adds a loan, and gives back the memory of those whose work has ended.
    fn settle_loans(&self, new: Option<Loan>) {
        let mut loans = self.loans.lock().unwrap_or_else(PoisonError::into_inner);
        loans.extend(new);
        let ended: Vec<_> = loans.extract_if(.., |loan| loan.ends.is_complete()).collect();
        // A deleter may run Python, and so another call.
        drop(loans);
        drop(ended);
    }
}
