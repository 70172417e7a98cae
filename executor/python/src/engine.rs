//! A compiled model, whole or in stages, and its runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use oarlock_executor::pipeline::{Partition, Pipeline, Stage};
use oarlock_executor::{Executor, Interface, Model, ModelFiles, Statistics};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::error::{bad_input, raise};
use crate::flow::Flow;
use crate::inputs::{Inputs, Reader};
use crate::interface::{metadata_fields, port_fields};
use crate::model::{self, Files};
use crate::options::{Options, RunOptions, Staging};
use crate::outputs::Wanted;
use crate::signals::{interruptible, while_listening};
use crate::tensor::Tensor;
use crate::whole::Whole;

/// The fields of `oarlock.Stage`.
#[derive(IntoPyObject)]
struct StageFields {
    instructions: usize,
    cost: f64,
    weight_bytes: usize,
    received_bytes: usize,
    sent_bytes: usize,
    last_node: Option<String>,
}

/// The fields of `oarlock.Statistics`.
#[derive(IntoPyObject)]
struct StatisticsFields {
    weight_bytes: usize,
    live_bytes: usize,
    state_bytes: usize,
    idle_bytes: usize,
    cached_plans: usize,
    plan_misses: u64,
    last_miss: Option<String>,
    device: BTreeMap<&'static str, usize>,
}

enum Kind {
    Whole(Box<Whole>),
    Staged { pipeline: Arc<Pipeline>, stages: Vec<Stage> },
}

/// What `oarlock.Executor` and `oarlock.Pipeline` run on.
#[pyclass(module = "oarlock._native")]
pub struct Engine {
    kind: Kind,
    files: ModelFiles,
}

fn files_of(model: &Model) -> ModelFiles {
    model.files().expect("a model that was read has files").clone()
}

impl Engine {
    fn interface(&self) -> &Interface {
        match &self.kind {
            Kind::Whole(whole) => whole.executor.interface(),
            Kind::Staged { pipeline, .. } => pipeline.interface(),
        }
    }
}

#[pymethods]
impl Engine {
    #[staticmethod]
    fn whole(source: &Bound<'_, PyAny>, options: &Options) -> PyResult<Self> {
        let model = model::read(source)?;
        let files = files_of(&model);
        let executor = source.py().detach(|| Executor::from_model(model, options.0.clone())).map_err(raise)?;
        Ok(Self { kind: Kind::Whole(Whole::new(executor)?.into()), files })
    }

    #[staticmethod]
    fn staged(source: &Bound<'_, PyAny>, options: &Staging, sample: &Bound<'_, PyDict>) -> PyResult<Self> {
        let model = model::read(source)?;
        let files = files_of(&model);
        let sample = Inputs::new(sample, model.interface(), Reader::default())?;
        let sample = sample.views()?;
        let build = || {
            let partition = Partition::from_model(model, options.0.clone(), sample)?;
            let stages = partition.stages().to_vec();
            Pipeline::new(partition).map(|pipeline| Kind::Staged { pipeline: pipeline.into(), stages })
        };
        Ok(Self { kind: source.py().detach(build).map_err(raise)?, files })
    }

    #[getter]
    fn files(&self) -> Files {
        Files(self.files.clone())
    }

    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        self.interface().inputs().map(|input| port_fields(py, input)).collect()
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let outputs: Vec<_> = self.interface().outputs().collect();
        self.interface().output_order().iter().map(|&position| port_fields(py, outputs[position])).collect()
    }

    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        metadata_fields(py, self.interface().metadata())
    }

    #[getter]
    fn stages(&self) -> Vec<StageFields> {
        let Kind::Staged { stages, .. } = &self.kind else { return Vec::new() };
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
            Kind::Staged { pipeline, .. } => pipeline.statistics(),
        };
        let fields = |statistics: Statistics| StatisticsFields {
            weight_bytes: statistics.weight_bytes,
            live_bytes: statistics.live_bytes,
            state_bytes: statistics.state_bytes,
            idle_bytes: statistics.idle_bytes,
            cached_plans: statistics.cached_plans,
            plan_misses: statistics.plan_misses,
            last_miss: statistics.last_miss,
            device: statistics.device.named().collect(),
        };
        all.into_iter().map(fields).collect()
    }

    /// Gives the outputs with these names, or all of them.
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        names: Option<&Bound<'py, PyAny>>,
        options: &RunOptions,
    ) -> PyResult<Bound<'py, PyList>> {
        let wanted = Wanted::new(self.interface(), names)?;
        let outputs = match &self.kind {
            Kind::Whole(whole) => whole.run(inputs, wanted.names(self.interface()).as_deref(), options)?,
            Kind::Staged { pipeline, .. } => {
                let given = Inputs::new(inputs, pipeline.interface(), Reader::default())?;
                let views = given.views()?;
                let common = options.common();
                let run =
                    |signal: &_| while_listening(signal, || pipeline.run_with(views, common.cancellation(signal)));
                interruptible(inputs.py(), options.cancellation.clone(), run)?
            }
        };
        wanted.pick(inputs.py(), self.interface(), outputs)
    }

    /// Writes some outputs into the arrays of `out`, and gives those with these names, which are others.
    fn run_into<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        out: &Bound<'py, PyDict>,
        names: &Bound<'py, PyAny>,
        options: &RunOptions,
    ) -> PyResult<Bound<'py, PyList>> {
        let Kind::Whole(whole) = &self.kind else { return Err(bad_input("a pipeline cannot write into buffers")) };
        let wanted = Wanted::new(self.interface(), Some(names))?;
        let names = wanted.all_names(self.interface());
        wanted.pick(inputs.py(), self.interface(), whole.run_into(inputs, out, &names, options)?)
    }

    /// Gives the tensors that those outputs are made of, by name. They stay on the executor's device.
    fn queue<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        names: Option<&Bound<'py, PyAny>>,
        options: &RunOptions,
    ) -> PyResult<Bound<'py, PyDict>> {
        let Kind::Whole(whole) = &self.kind else { return Err(bad_input("a pipeline's runs cannot be queued")) };
        let wanted = Wanted::new(self.interface(), names)?;
        let results = whole.queue(inputs, wanted.names(self.interface()).as_deref(), options)?;
        let outputs: Vec<_> = self.interface().outputs().collect();
        let tensors = PyDict::new(inputs.py());
        for name in wanted.0.iter().flat_map(|&position| outputs[position].tensor_names()) {
            let tensor = Tensor { elements: results[&name].clone(), device: whole.executor.device().clone() };
            tensors.set_item(name, tensor)?;
        }
        Ok(tensors)
    }

    fn stream(&self, names: Option<&Bound<'_, PyAny>>, options: Py<RunOptions>) -> PyResult<Flow> {
        let Kind::Staged { pipeline, .. } = &self.kind else {
            return Err(bad_input("only a pipeline streams batches"));
        };
        Flow::start(pipeline.clone(), Wanted::new(pipeline.interface(), names)?, options)
    }

    /// In a forked child, keeps it from ever being dropped, which would wait on the parent's threads.
    fn inherit(slf: Py<Self>) {
        std::mem::forget(slf);
    }

    /// In a forked child, gives it threads of its own, and says whether it could. It cannot if a run or a stream was
    /// under way at the fork, since that may have left its locks held.
    fn restart(slf: &Bound<'_, Self>) -> PyResult<bool> {
        let Ok(mut engine) = slf.try_borrow_mut() else { return Ok(false) };
        match &mut engine.kind {
            Kind::Whole(whole) => whole.executor.restart_after_fork().map_err(raise)?,
            Kind::Staged { pipeline, .. } => match Arc::get_mut(pipeline) {
                Some(idle) => idle.restart_after_fork().map_err(raise)?,
                None => return Ok(false),
            },
        }
        Ok(true)
    }
}
