//! The flags that `run`, `bench` and `inspect` share, and the way from them to an executor with its inputs.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Executor, Options, Outputs, RunOptions};
use oarlock_ir::Program;

use crate::execution::ExecutionArgs;
use crate::inputs::{self, Declared, InputArgs, Inputs, Offered};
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
    pub program: Program,
    pub options: Options,
    /// If a flag asks for a pipeline.
    pub pipeline: Option<PipelineOptions>,
    pub declared: Vec<Declared>,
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
    /// The model alone, and how long it took to read.
    pub fn read(&self) -> Result<(Program, Options, Duration)> {
        let path = crate::locate(&self.model)?;
        let (options, start) = (self.execution.options(), Instant::now());
        let program = oarlock_executor::read_model(path, &options)?;
        Ok((program, options, start.elapsed()))
    }

    pub fn open(&self, transport: Transport<'_>) -> Result<Opened> {
        let offered = self.inputs.read()?;
        let (program, options, reading) = self.read()?;
        let declared = inputs::declared(&program);
        let overridden = declared.iter().filter(|input| input.has_default && offered.has(&input.name));
        let options = options.overridable(overridden.map(|input| &input.name));
        let pipeline = self.pipeline.options(&options, transport);
        Ok(Opened { program, options, pipeline, declared, offered, seed: self.execution.seed, reading })
    }
}

impl Opened {
    /// Fits the inputs first, so that a mistake in them is reported before any weight is read.
    pub fn start(self, transport: Transport<'_>) -> Result<Session> {
        let inputs = self.offered.fit(&self.declared, self.seed)?;
        let start = Instant::now();
        let engine = match self.pipeline {
            Some(options) => {
                Engine::Staged(transport.start(Partition::new(self.program, options, inputs.views())?)?.into())
            }
            None => Engine::Whole(Executor::new(self.program, self.options)?.into()),
        };
        Ok(Session { engine, inputs, loading: self.reading + start.elapsed() })
    }
}

impl Session {
    /// One run, and how long it took.
    pub fn run(&self, options: RunOptions) -> Result<(Outputs, Duration)> {
        let start = Instant::now();
        let outputs = match &self.engine {
            Engine::Whole(executor) => executor.run_with(self.inputs.views(), options)?,
            Engine::Staged(pipeline) => pipeline.run_with(self.inputs.views(), options)?,
        };
        Ok((outputs, start.elapsed()))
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
