//! Python's keyword arguments, as the executor's options.

use std::collections::BTreeMap;
use std::time::Duration;

use oarlock_executor::pipeline::PipelineOptions;
use oarlock_executor::{self as executor, Mode, Precision};
use pyo3::prelude::*;

use crate::error::bad_input;
use crate::profile::Profile;
use crate::scope::Scope;
use crate::signals::Cancellation;
use crate::thread_pool::ThreadPool;

/// How an executor is built. `oarlock.Options` describes the arguments.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Options(pub executor::Options);

fn choose<T: Copy>(option: &str, given: &str, choices: &[(&str, T)]) -> PyResult<T> {
    if let Some(&(_, chosen)) = choices.iter().find(|(name, _)| *name == given) {
        return Ok(chosen);
    }
    let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
    Err(bad_input(format!("{option} is {given:?}, but must be one of {names:?}")))
}

fn seed_of(given: &Bound<'_, PyAny>) -> PyResult<u64> {
    given.extract().map_err(|_| bad_input(format!("seed is {given:?}, but must be a whole number from 0 to 2**64 - 1")))
}

pub fn count(option: &str, given: i64) -> PyResult<usize> {
    given.try_into().map_err(|_| bad_input(format!("{option} is {given}, but may not be negative")))
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (
        *, threads = None, device = "cpu", streams = 1, graphs = true, precision = "f32", allow_host = false,
        optimize = true, mode = "auto", memory_limit = None, seed = None, cache_capacity = None, carry = None,
        overridable = None,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        threads: Option<&Bound<'_, PyAny>>,
        device: &str,
        streams: i64,
        graphs: bool,
        precision: &str,
        allow_host: bool,
        optimize: bool,
        mode: &str,
        memory_limit: Option<&Bound<'_, PyAny>>,
        seed: Option<&Bound<'_, PyAny>>,
        cache_capacity: Option<i64>,
        carry: Option<BTreeMap<String, String>>,
        overridable: Option<Vec<String>>,
    ) -> PyResult<Self> {
        let mut options = executor::Options::default()
            .device(device.parse().map_err(bad_input)?)
            .streams(count("streams", streams)?)
            .graphs(graphs)
            .precision(choose("precision", precision, &[("f32", Precision::F32), ("tf32", Precision::Tf32)])?)
            .allow_host(allow_host)
            .optimize(optimize)
            .mode(choose("mode", mode, &[("auto", Mode::Auto), ("trace", Mode::Trace), ("parallel", Mode::Parallel)])?)
            .seed(seed.map_or(Ok(0), seed_of)?)
            .overridable(overridable.unwrap_or_default());
        if let Some(threads) = threads {
            options = match threads.cast::<ThreadPool>() {
                Ok(pool) => options.thread_pool(&pool.get().0),
                Err(_) => options.threads(count("threads", threads.extract()?)?),
            };
        }
        if let Some(limit) = memory_limit {
            let refuse = |how| bad_input(format!("memory_limit is {limit:?}: {how}"));
            options = options.memory_limit(executor::text::parse_size(limit.str()?.to_str()?).map_err(refuse)?);
        }
        if let Some(plans) = cache_capacity {
            options = options.cache_capacity(count("cache_capacity", plans)?);
        }
        for (output, input) in carry.unwrap_or_default() {
            options = options.carry(output, input);
        }
        Ok(Self(options))
    }
}

/// How a pipeline is built. `oarlock.Pipeline` describes the arguments.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Staging(pub PipelineOptions);

#[pymethods]
impl Staging {
    #[new]
    fn new(
        common: &Options,
        stages: Option<i64>,
        micro_batches: i64,
        credits: i64,
        cut_after: Vec<String>,
        batch_axes: BTreeMap<String, Option<i64>>,
        stage_options: BTreeMap<i64, Py<Options>>,
    ) -> PyResult<Self> {
        let mut options = PipelineOptions::new(common.0.clone())
            .micro_batches(count("micro_batches", micro_batches)?)
            .credits(count("credits", credits)?);
        if let Some(stages) = stages {
            options = options.stages(count("stages", stages)?);
        }
        for node in cut_after {
            options = options.cut_after(node);
        }
        for (input, axis) in batch_axes {
            options = options.batch_axis(input, axis.map(|axis| count("a batch axis", axis)).transpose()?);
        }
        for (stage, own) in stage_options {
            options = options.stage(count("a stage's number", stage)?, |_| own.get().0.clone());
        }
        Ok(Self(options))
    }
}

/// How one run goes. `oarlock.Executor.run` describes the arguments.
#[pyclass(frozen, module = "oarlock._native")]
pub struct RunOptions {
    scope: Option<executor::Scope>,
    timeout: Option<Duration>,
    seed: Option<u64>,
    pub cancellation: Option<executor::Cancellation>,
    profile: Option<Py<Profile>>,
    check_finite: bool,
    /// A `CUstream`.
    pub stream: Option<usize>,
}

/// A stream's handle, from a number or from an object of PyTorch, CuPy or `cuda.core`.
fn stream_handle(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    if let Some(describe) = stream.getattr_opt("__cuda_stream__")? {
        return describe.call0()?.get_item(1)?.extract();
    }
    let handle = stream.getattr_opt("cuda_stream")?.or(stream.getattr_opt("ptr")?);
    handle
        .as_ref()
        .unwrap_or(stream)
        .extract()
        .map_err(|_| bad_input(format!("{stream:?} is not a CUDA stream or the handle of one")))
}

#[pymethods]
impl RunOptions {
    #[new]
    #[pyo3(signature = (
        scope = None, timeout = None, seed = None, cancellation = None, profile = None, check_finite = false,
        stream = None,
    ))]
    fn new(
        scope: Option<&Scope>,
        timeout: Option<f64>,
        seed: Option<&Bound<'_, PyAny>>,
        cancellation: Option<&Cancellation>,
        profile: Option<Py<Profile>>,
        check_finite: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let duration = |seconds| {
            Duration::try_from_secs_f64(seconds)
                .map_err(|_| bad_input(format!("a timeout of {seconds} seconds is not valid")))
        };
        Ok(Self {
            scope: scope.map(|scope| scope.0.clone()),
            timeout: timeout.filter(|&seconds| seconds != f64::INFINITY).map(duration).transpose()?,
            seed: seed.map(seed_of).transpose()?,
            cancellation: cancellation.map(|signal| signal.0.clone()),
            profile,
            check_finite,
            stream: stream.map(stream_handle).transpose()?,
        })
    }
}

impl RunOptions {
    /// The executor's options for all but the cancellation and the stream, which depend on how the run is made.
    pub fn common(&self) -> executor::RunOptions<'_> {
        let mut options = executor::RunOptions::default().check_finite(self.check_finite);
        if let Some(scope) = &self.scope {
            options = options.scope(scope);
        }
        if let Some(timeout) = self.timeout {
            options = options.timeout(timeout);
        }
        if let Some(seed) = self.seed {
            options = options.seed(seed);
        }
        if let Some(profile) = &self.profile {
            options = options.profile(&profile.get().collector);
        }
        options
    }
}
