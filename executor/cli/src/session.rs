//! The flags that `run`, `bench` and `inspect` share, and the way from them to an executor with its inputs.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use indexmap::IndexMap;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Executor, Interface, Model, Options, Outputs, RunOptions};

use crate::execution::ExecutionArgs;
use crate::inputs::{InputArgs, Inputs, Offered};
use crate::pipeline::{PipelineArgs, Transport};

/// A model, its inputs, and how to run it.
#[derive(clap::Args)]
pub struct ModelArgs {
    /// An .onnx file, a Paddle model's .json file or its folder, an .oar file, or hf://OWNER/REPO/PATH
    pub model: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    inputs: InputArgs,
    #[command(flatten)]
    pub execution: ExecutionArgs,
    #[command(flatten)]
    pub pipeline: PipelineArgs,
}

/// A model that has been read, and what the user offers as its inputs.
pub struct Opened {
    pub model: Model,
    pub options: Options,
    /// If a flag asks for a pipeline.
    pub pipeline: Option<PipelineOptions>,
    pub offered: Offered,
    pub seed: u64,
    reading: Duration,
}

enum Engine {
    Whole(Box<Executor>),
    Staged(Box<Pipeline>),
}

/// An executor or a pipeline, with inputs that it takes.
pub struct Session {
    engine: Engine,
    inputs: Inputs,
    /// The time from the model's file to the executor, without that spent on the inputs.
    pub loading: Duration,
}

impl ModelArgs {
    pub fn open(&self, transport: Transport<'_>) -> Result<Opened> {
        let offered = self.inputs.read()?;
        let path = oarlock_executor::locate(&self.model)?;
        let options = self.execution.options();
        let start = Instant::now();
        let model = Model::open(path, &options)?;
        let reading = start.elapsed();

        let overridden = model.interface().inputs().filter(|input| input.has_default && offered.has(input));
        let options = options.overridable(overridden.map(|input| &input.name));
        let pipeline = self.pipeline.options(&options, transport);
        Ok(Opened { model, options, pipeline, offered, seed: self.execution.seed, reading })
    }
}

impl Opened {
    /// Fits the inputs first, so that a mistake in them is reported before any weight is read.
    pub fn start(self, transport: Transport<'_>) -> Result<Session> {
        let inputs = self.offered.fit(self.model.interface(), self.seed)?;
        let start = Instant::now();
        let engine = match self.pipeline {
            Some(options) => {
                let partition = Partition::from_model(self.model, options, inputs.views())?;
                Engine::Staged(transport.start(partition)?.into())
            }
            None => Engine::Whole(Executor::from_model(self.model, self.options)?.into()),
        };
        Ok(Session { engine, inputs, loading: self.reading + start.elapsed() })
    }
}

/// What one run gave.
pub struct Outcome {
    pub outputs: Outputs,
    pub time: Duration,
}

impl Session {
    pub fn interface(&self) -> &Interface {
        match &self.engine {
            Engine::Whole(executor) => executor.interface(),
            Engine::Staged(pipeline) => pipeline.interface(),
        }
    }

    pub fn run(&self, options: RunOptions) -> Result<Outcome> {
        let start = Instant::now();
        let outputs = match &self.engine {
            Engine::Whole(executor) => executor.run_with(self.inputs.views(), options)?,
            Engine::Staged(pipeline) => pipeline.run_with(self.inputs.views(), options)?,
        };
        Ok(Outcome { outputs, time: start.elapsed() })
    }

    /// Each count of what has happened on the device, over all of this process's stages.
    pub fn device_counts(&self) -> IndexMap<&'static str, usize> {
        let all = match &self.engine {
            Engine::Whole(executor) => vec![executor.statistics()],
            Engine::Staged(pipeline) => pipeline.statistics(),
        };
        let mut sums = IndexMap::new();
        for (name, count) in all.iter().flat_map(|statistics| statistics.device.named()) {
            *sums.entry(name).or_default() += count;
        }
        sums
    }

    /// How long it takes to run the inputs `count` times, as fast as they are taken.
    pub fn stream(&self, count: u32, options: RunOptions) -> Result<Duration> {
        let start = Instant::now();
        match &self.engine {
            Engine::Whole(_) => (0..count).try_for_each(|_| self.run(options).map(drop))?,
            Engine::Staged(pipeline) => {
                pipeline.stream((0..count).map(|_| self.inputs.0.clone()), options, |_| Ok(()))?
            }
        }
        Ok(start.elapsed())
    }
}
