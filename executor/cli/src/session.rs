//! The flags that `run`, `bench` and `inspect` share, and the way from them to an executor with its inputs.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::{Executor, Mode, Options, Outputs, Profile, RunOptions};
use oarlock_ir::Program;

use crate::inputs::{self, Declared, InputArgs, Inputs, Offered};
use crate::pipeline::{PipelineArgs, Transport};

#[derive(Clone, Copy, clap::ValueEnum)]
enum ModeArg {
    /// Whichever the instructions' costs favour
    Auto,
    /// One instruction at a time, shared among the threads
    Trace,
    /// Independent branches on different threads
    Parallel,
}

/// The flags that shape an executor.
#[derive(clap::Args)]
#[command(next_help_heading = "Execution")]
pub struct PlanArgs {
    /// CPU threads, the caller's included [default: all that are available]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The order in which instructions run; every mode gives the same bits
    #[arg(long, value_enum, default_value = "auto")]
    mode: ModeArg,
    /// The seed of random operators and of made-up inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Fold and fuse nothing: every node of the model stays its own instructions
    #[arg(long)]
    no_optimize: bool,
    /// A budget for weights and activations, such as 512MiB or 2GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// Give up on a run after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Fail at the first node that makes a NaN, and name it
    #[arg(long)]
    check_finite: bool,
    #[command(flatten)]
    device: crate::device::DeviceArgs,
}

impl PlanArgs {
    pub fn options(&self) -> Options {
        let mode = match self.mode {
            ModeArg::Auto => Mode::Auto,
            ModeArg::Trace => Mode::Trace,
            ModeArg::Parallel => Mode::Parallel,
        };
        let options = Options::default().mode(mode).seed(self.seed).optimize(!self.no_optimize && !self.check_finite);
        let options = self.threads.map(NonZeroUsize::get).into_iter().fold(options, Options::threads);
        self.device.apply(self.memory_limit.into_iter().fold(options, Options::memory_limit))
    }

    pub fn run_options<'a>(&self, profile: Option<&'a Profile>) -> RunOptions<'a> {
        let options = RunOptions::default().check_finite(self.check_finite);
        let options = self.timeout.into_iter().fold(options, RunOptions::timeout);
        profile.into_iter().fold(options, RunOptions::profile)
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("write it as a number of seconds, such as 0.5")
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    const HOW: &str = "write it as a number with a unit: B, KiB, MiB, GiB, TiB, KB, MB, GB or TB";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: u64 = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err(HOW),
    };
    let number = number.trim().parse::<f64>().ok().filter(|&number| number >= 0.0).ok_or(HOW)?;
    Ok((number * unit as f64) as usize)
}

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
    pub plan: PlanArgs,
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
        let (options, start) = (self.plan.options(), Instant::now());
        let program = oarlock_executor::read_model(path, &options)?;
        Ok((program, options, start.elapsed()))
    }

    pub fn open(&self, transport: Transport<'_>) -> Result<Opened> {
        let offered = self.inputs.read()?;
        let (program, options, reading) = self.read()?;
        let declared = inputs::declared(&program);
        let overridden = declared.iter().filter(|input| !input.required && offered.has(&input.name));
        let options = options.overridable(overridden.map(|input| &input.name));
        let pipeline = self.pipeline.options(&options, transport);
        Ok(Opened { program, options, pipeline, declared, offered, seed: self.plan.seed, reading })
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

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
