//! The flags that make a pipeline, and the way to start one on threads or on MPI ranks.

use std::num::NonZeroUsize;

use anyhow::Result;
use oarlock_executor::pipeline::{Partition, Pipeline, PipelineOptions};
use oarlock_executor::text::parse_size;
use oarlock_executor::{Options, Place};

use crate::session::ModelArgs;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum TransportArg {
    /// Every stage in this process
    Threads,
    /// One stage to each rank; start the command with mpirun or srun
    Mpi,
}

/// Any of these makes the model run as a pipeline.
#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Pipeline")]
pub struct PipelineArgs {
    /// Cut the model into N stages; --threads and --memory-limit are then for each
    #[arg(long, value_name = "N")]
    stages: Option<NonZeroUsize>,
    /// Split each batch into N parts, so that the stages work at once [default: 1]
    #[arg(long, value_name = "N")]
    micro_batches: Option<NonZeroUsize>,
    /// Where the stages run [default: threads]
    #[arg(long, value_enum)]
    transport: Option<TransportArg>,
    /// End a stage after this node; any other cuts are chosen by cost
    #[arg(long, value_name = "NODE")]
    cut_after: Vec<String>,
    /// The axis along which an input is split, or `none` to give it whole [default: 0]
    #[arg(long, value_name = "NAME=AXIS", value_parser = parse_axis)]
    batch_axis: Vec<(String, Option<usize>)>,
    /// How many micro-batches a stage may be ahead of the next [default: 4]
    #[arg(long, value_name = "N")]
    credits: Option<NonZeroUsize>,
    /// One stage's place, as for --device, such as 1=sim; stages are numbered from 0
    #[arg(long, value_name = "STAGE=PLACE", value_parser = |text: &str| for_stage(text, str::parse::<Place>))]
    stage_device: Vec<(usize, Place)>,
    /// One stage's memory limit, such as 0=2GiB
    #[arg(long, value_name = "STAGE=SIZE", value_parser = |text: &str| for_stage(text, parse_size))]
    stage_memory_limit: Vec<(usize, usize)>,
}

fn parse_axis(text: &str) -> Result<(String, Option<usize>), &'static str> {
    const HOW: &str = "write it as NAME=1, or as NAME=none";
    let (name, axis) = text.rsplit_once('=').ok_or(HOW)?;
    if axis == "none" {
        return Ok((name.into(), None));
    }
    Ok((name.into(), Some(axis.parse().map_err(|_| HOW)?)))
}

fn for_stage<T, E: ToString>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<(usize, T), String> {
    const HOW: &str = "start it with a stage's number and an equals sign, such as 0=";
    let (stage, value) = text.split_once('=').ok_or(HOW)?;
    Ok((stage.parse().map_err(|_| HOW)?, parse(value).map_err(|cause| cause.to_string())?))
}

impl PipelineArgs {
    /// `None` if no flag asks for a pipeline.
    pub fn options(&self, common: &Options, transport: Transport<'_>) -> Option<PipelineOptions> {
        if *self == Self::default() {
            return None;
        }
        let mut options = PipelineOptions::new(common.clone());
        if let Some(stages) = self.stages.map(NonZeroUsize::get).or(transport.ranks()) {
            options = options.stages(stages);
        }
        if let Some(micro_batches) = self.micro_batches {
            options = options.micro_batches(micro_batches.get());
        }
        if let Some(credits) = self.credits {
            options = options.credits(credits.get());
        }
        for node in &self.cut_after {
            options = options.cut_after(node);
        }
        for (name, axis) in &self.batch_axis {
            options = options.batch_axis(name, *axis);
        }
        for &(stage, place) in &self.stage_device {
            options = options.stage(stage, |own| own.device(place));
        }
        for &(stage, bytes) in &self.stage_memory_limit {
            options = options.stage(stage, |own| own.memory_limit(bytes));
        }
        Some(options)
    }
}

/// Where stages run.
#[derive(Clone, Copy)]
pub enum Transport<'a> {
    Threads,
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    Mpi(&'a Job),
}

#[cfg(feature = "mpi")]
use oarlock_executor::pipeline::Job;
#[cfg(not(feature = "mpi"))]
pub enum Job {}

impl Transport<'_> {
    fn ranks(self) -> Option<usize> {
        match self {
            #[cfg(feature = "mpi")]
            Self::Mpi(job) => Some(job.ranks()),
            _ => None,
        }
    }

    pub fn start(self, partition: Partition) -> Result<Pipeline> {
        Ok(match self {
            #[cfg(feature = "mpi")]
            Self::Mpi(job) => job.lead(partition)?,
            _ => Pipeline::new(partition)?,
        })
    }
}

/// Calls `command`, unless this process is a rank other than 0: that one serves its stage instead.
pub fn launch(model: &ModelArgs, command: impl FnOnce(Transport<'_>) -> Result<()>) -> Result<()> {
    if model.pipeline.transport != Some(TransportArg::Mpi) {
        return command(Transport::Threads);
    }
    #[cfg(not(feature = "mpi"))]
    anyhow::bail!("this oarlock was built without the `mpi` feature, which --transport mpi needs");
    #[cfg(feature = "mpi")]
    {
        let serve = |job: &Job| {
            let options = model.execution.options();
            let program = oarlock_executor::read_model(&model.model, &options)?;
            let options = model.pipeline.options(&options, Transport::Mpi(job)).unwrap_or_default();
            Ok(job.serve(program, options)?)
        };
        Ok(Job::run(|job| {
            let outcome = if job.rank() == 0 { command(Transport::Mpi(job)) } else { serve(job) };
            outcome.map_err(|failure| oarlock_executor::text::escape_lines(&format!("{failure:#}")))
        })?)
    }
}
