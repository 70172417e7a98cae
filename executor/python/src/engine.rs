//! A compiled model, whole or in stages, and its runs.

use std::sync::{Arc, Mutex, PoisonError};

use oarlock_executor::device::{Event, Stream};
use oarlock_executor::pipeline::{Partition, Pipeline, Stage};
use oarlock_executor::{self as executor, DeviceTensor, Executor, Outputs, Place, Port, RunOptions, Statistics};
use oarlock_import::onnx::Description;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::dlpack::Borrowed;
use crate::error::{bad_input, raise};
use crate::flow::Flow;
use crate::inputs::{Inputs, Reader};
use crate::options::{Options, Staging, Terms};
use crate::signals::{interruptible, while_listening};
use crate::tensor::Tensor;
use crate::{array, model};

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

struct Whole {
    executor: Executor,
    /// On a GPU, reads other libraries' tensors for the calls that name no stream.
    gpu_stream: Option<Stream>,
    loans: Mutex<Vec<Loan>>,
}

impl Whole {
    #[allow(unsafe_code)]
    fn callers_stream(&self, terms: &Terms) -> PyResult<Option<Stream>> {
        let device = self.executor.device();
        match terms.stream {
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

    fn run(&self, given: &Bound<'_, PyDict>, ports: &[model::Port], terms: &Terms) -> PyResult<Vec<executor::Tensor>> {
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

    fn queue(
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

/// Those of `oarlock.Stage`.
type StageFields<'a> = (usize, f64, usize, usize, usize, Option<&'a str>);

enum Kind {
    Whole(Box<Whole>),
    Staged(Arc<Pipeline>, Vec<Stage>),
}

/// What `oarlock.Executor` and `oarlock.Pipeline` run on. Results are lists, of the outputs at `positions` or of all.
#[pyclass(module = "oarlock._native")]
pub struct Engine {
    kind: Kind,
    /// With those whose defaults were compiled in.
    #[pyo3(get)]
    inputs: Vec<model::Port>,
    description: Description,
}

fn pick<T: Clone>(all: Vec<T>, positions: Option<&[usize]>) -> PyResult<Vec<T>> {
    let Some(positions) = positions else { return Ok(all) };
    positions
        .iter()
        .map(|&position| all.get(position).cloned().ok_or_else(|| bad_input("there is no such output")))
        .collect()
}

pub fn arrays<'py>(
    py: Python<'py>,
    all: Vec<executor::Tensor>,
    positions: Option<&[usize]>,
) -> PyResult<Bound<'py, PyList>> {
    let list = PyList::empty(py);
    pick(all, positions)?.into_iter().try_for_each(|tensor| list.append(array::from_tensor(py, tensor)?))?;
    Ok(list)
}

impl Engine {
    fn output_ports(&self) -> &[Port] {
        match &self.kind {
            Kind::Whole(whole) => whole.executor.outputs(),
            Kind::Staged(pipeline, _) => pipeline.outputs(),
        }
    }
}

#[pymethods]
impl Engine {
    #[staticmethod]
    fn whole(source: &Bound<'_, PyAny>, options: &Options) -> PyResult<Self> {
        let (program, description) = model::read(source)?;
        let inputs = model::inputs(&program);
        let executor = source.py().detach(|| Executor::new(program, options.0.clone())).map_err(raise)?;
        let is_gpu = matches!(executor.device().place(), Place::Cuda(_));
        let gpu_stream = is_gpu.then(|| executor.device().create_stream()).transpose().map_err(raise)?;
        Ok(Self {
            kind: Kind::Whole(Whole { executor, gpu_stream, loans: Mutex::default() }.into()),
            inputs,
            description,
        })
    }

    #[staticmethod]
    fn staged(source: &Bound<'_, PyAny>, options: &Staging, sample: &Bound<'_, PyDict>) -> PyResult<Self> {
        let (program, description) = model::read(source)?;
        let inputs = model::inputs(&program);
        let sample = Inputs::new(sample, &inputs, Reader::default())?;
        let sample = sample.views()?;
        let build = || {
            let partition = Partition::new(program, options.0.clone(), sample)?;
            let stages = partition.stages().to_vec();
            Pipeline::new(partition).map(|pipeline| Kind::Staged(pipeline.into(), stages))
        };
        Ok(Self { kind: source.py().detach(build).map_err(raise)?, inputs, description })
    }

    #[getter]
    fn outputs(&self) -> Vec<model::Port> {
        self.output_ports().iter().map(|port| model::port(&port.name, &port.ty, false)).collect()
    }

    /// The inputs and the outputs, as the file declares them.
    #[getter]
    fn declared(&self) -> (Vec<model::Declared>, Vec<model::Declared>) {
        (model::declared(&self.description.inputs), model::declared(&self.description.outputs))
    }

    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        model::metadata(py, &self.description)
    }

    #[getter]
    fn stages(&self) -> Vec<StageFields<'_>> {
        let Kind::Staged(_, stages) = &self.kind else { return Vec::new() };
        let fields = stages.iter().map(|stage| {
            let (cost, last_node) = (stage.cost.as_secs_f64(), stage.last_node.as_ref().map(|node| node.name()));
            (stage.instructions, cost, stage.weight_bytes, stage.received_bytes, stage.sent_bytes, last_node)
        });
        fields.collect()
    }

    /// The fields of `oarlock.Statistics`, for each stage.
    fn statistics(&self) -> Vec<(usize, usize, usize, usize, u64, Option<String>)> {
        let all = match &self.kind {
            Kind::Whole(whole) => vec![whole.executor.statistics()],
            Kind::Staged(pipeline, _) => pipeline.statistics(),
        };
        let fields = |one: Statistics| {
            (one.weight_bytes, one.live_bytes, one.idle_bytes, one.cached_plans, one.plan_misses, one.last_miss)
        };
        all.into_iter().map(fields).collect()
    }

    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        positions: Option<Vec<usize>>,
        terms: &Terms,
    ) -> PyResult<Bound<'py, PyList>> {
        let results = match &self.kind {
            Kind::Whole(whole) => whole.run(inputs, &self.inputs, terms)?,
            Kind::Staged(pipeline, _) => {
                let given = Inputs::new(inputs, &self.inputs, Reader::default())?;
                let (views, options) = (given.views()?, terms.options());
                let run =
                    |signal: &_| while_listening(signal, || pipeline.run_with(views, options.cancellation(signal)));
                interruptible(inputs.py(), terms.cancellation.clone(), run)?.into_tensors()
            }
        };
        arrays(inputs.py(), results, positions.as_deref())
    }

    fn queue(&self, inputs: &Bound<'_, PyDict>, positions: Option<Vec<usize>>, terms: &Terms) -> PyResult<Vec<Tensor>> {
        let Kind::Whole(whole) = &self.kind else { return Err(bad_input("a pipeline's runs cannot be queued")) };
        let stream = whole.callers_stream(terms)?;
        let given = Inputs::new(inputs, &self.inputs, whole.reader(stream.as_ref()))?;
        let results = whole.queue(inputs.py(), given, stream.as_ref(), terms)?;
        let tensor = |elements| Tensor { elements, device: whole.executor.device().clone() };
        Ok(pick(results, positions.as_deref())?.into_iter().map(tensor).collect())
    }

    fn stream(&self, terms: Py<Terms>) -> PyResult<Flow> {
        let Kind::Staged(pipeline, _) = &self.kind else { return Err(bad_input("only a pipeline streams batches")) };
        Flow::start(pipeline.clone(), self.inputs.clone(), terms)
    }

    /// In a forked child, keeps it from ever being dropped, which would wait on the parent's threads.
    fn inherit(slf: Py<Self>) {
        std::mem::forget(slf);
    }

    /// In a forked child, gives it threads of its own. That cannot be done for a pipeline, nor if a run was under way.
    fn restart(slf: &Bound<'_, Self>) -> PyResult<bool> {
        match slf.try_borrow_mut().as_deref_mut() {
            Ok(Self { kind: Kind::Whole(whole), .. }) => {
                whole.executor.restart_after_fork().map(|()| true).map_err(raise)
            }
            _ => Ok(false),
        }
    }
}
