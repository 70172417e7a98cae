//! A compiled model, whole or in stages, and its runs.

use std::sync::Arc;

use oarlock_executor::pipeline::{Partition, Pipeline, Stage};
use oarlock_executor::{self as executor, Executor, Port, Statistics};
use oarlock_import::onnx::Description;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::error::{bad_input, raise};
use crate::flow::Flow;
use crate::inputs::{Inputs, Reader};
use crate::options::{Options, Staging, Terms};
use crate::signals::{interruptible, while_listening};
use crate::tensor::Tensor;
use crate::whole::Whole;
use crate::{array, model};

/// Those of `oarlock.Stage`.
#[derive(IntoPyObject)]
struct StageFields {
    instructions: usize,
    cost: f64,
    weight_bytes: usize,
    received_bytes: usize,
    sent_bytes: usize,
    last_node: Option<String>,
}

/// Those of `oarlock.Statistics`.
#[derive(IntoPyObject)]
struct StatisticsFields {
    weight_bytes: usize,
    live_bytes: usize,
    idle_bytes: usize,
    cached_plans: usize,
    plan_misses: u64,
    last_miss: Option<String>,
}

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
        Ok(Self { kind: Kind::Whole(Whole::new(executor)?.into()), inputs, description })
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
    fn stages(&self) -> Vec<StageFields> {
        let Kind::Staged(_, stages) = &self.kind else { return Vec::new() };
        let fields = stages.iter().map(|stage| StageFields {
            instructions: stage.instructions,
            cost: stage.cost.as_secs_f64(),
            weight_bytes: stage.weight_bytes,
            received_bytes: stage.received_bytes,
            sent_bytes: stage.sent_bytes,
            last_node: stage.last_node.as_ref().map(|node| node.name().into()),
        });
        fields.collect()
    }

    /// One for each stage.
    fn statistics(&self) -> Vec<StatisticsFields> {
        let all = match &self.kind {
            Kind::Whole(whole) => vec![whole.executor.statistics()],
            Kind::Staged(pipeline, _) => pipeline.statistics(),
        };
        let fields =
            |Statistics { weight_bytes, live_bytes, idle_bytes, cached_plans, plan_misses, last_miss, .. }| {
                StatisticsFields { weight_bytes, live_bytes, idle_bytes, cached_plans, plan_misses, last_miss }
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
