//! The runs of a model that is compiled whole, whose inputs may lie on its device.

use std::sync::{Mutex, PoisonError};

use oarlock_executor::device::{Event, Stream};
use oarlock_executor::{self as executor, DeviceTensor, Executor, Outputs, Place, RunOptions};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::dlpack::Borrowed;
use crate::error::{bad_input, raise};
use crate::inputs::{Inputs, Reader};
use crate::model;
use crate::options::Terms;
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

impl Whole {
    pub fn new(executor: Executor) -> PyResult<Self> {
        let is_gpu = matches!(executor.device().place(), Place::Cuda(_));
        let gpu_stream = is_gpu.then(|| executor.device().create_stream()).transpose().map_err(raise)?;
        Ok(Self { executor, gpu_stream, loans: Mutex::default() })
    }

    #[allow(unsafe_code)]
    pub fn callers_stream(&self, terms: &Terms) -> PyResult<Option<Stream>> {
        let device = self.executor.device();
        match terms.stream {
            Some(_) if self.gpu_stream.is_none() => {
                Err(bad_input(format!("a CUDA stream was given, but the executor runs on {}", device.place())))
            }
            // SAFETY: the caller names a stream of this GPU, and keeps it for the length of the call.
            handle => Ok(handle.map(|handle| unsafe { device.borrow_stream(handle) })),
        }
    }

    pub fn reader<'a>(&'a self, stream: Option<&'a Stream>) -> Reader<'a> {
        Reader { device: Some(self.executor.device()), gpu_stream: stream.or(self.gpu_stream.as_ref()) }
    }

    pub fn run(
        &self,
        given: &Bound<'_, PyDict>,
        ports: &[model::Port],
        terms: &Terms,
    ) -> PyResult<Vec<executor::Tensor>> {
        let (py, stream) = (given.py(), self.callers_stream(terms)?);
        let inputs = Inputs::new(given, ports, self.reader(stream.as_ref()))?;
        if !inputs.are_on_host() {
            let queued = self.queue(py, inputs, stream.as_ref(), terms)?;
            let downloaded = py.detach(|| queued.iter().map(DeviceTensor::download).collect::<Result<_, _>>());
            self.settle_loans(None);
            return downloaded.map_err(raise);
        }
        let (views, options) = (inputs.views()?, stream.iter().fold(terms.options(), RunOptions::stream));
        let run = |signal: &_| self.executor.run_with(views, options.cancellation(signal));
        interruptible(py, terms.cancellation.clone(), run).map(Outputs::into_tensors)
    }

    pub fn queue(
        &self,
        py: Python<'_>,
        inputs: Inputs<'_>,
        stream: Option<&Stream>,
        terms: &Terms,
    ) -> PyResult<Vec<DeviceTensor>> {
        let reading = stream.or(self.gpu_stream.as_ref()).filter(|_| inputs.has_foreign());
        let (given, options) =
            (inputs.anywhere()?, stream.or(reading).into_iter().fold(terms.options(), RunOptions::stream));
        let outcome = interruptible(py, terms.cancellation.clone(), |signal| {
            self.executor.queue(given, options.cancellation(signal))
        });
        // A run that failed may have queued work too.
        let ends = reading.map(Stream::record).transpose().map_err(raise)?;
        self.settle_loans(ends.map(|ends| Loan { ends, _memory: inputs.into_borrowed() }));
        outcome.map(Outputs::into_tensors)
    }

    fn settle_loans(&self, new: Option<Loan>) {
        let mut loans = self.loans.lock().unwrap_or_else(PoisonError::into_inner);
        loans.extend(new);
        let ended: Vec<_> = loans.extract_if(.., |loan| loan.ends.is_complete()).collect();
        // A deleter may run Python, and so another call.
        drop(loans);
        drop(ended);
    }
}
