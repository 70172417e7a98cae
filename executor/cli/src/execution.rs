//! The flags that say how and where a model runs.

use std::num::NonZeroUsize;
use std::time::Duration;

use oarlock_executor::text::parse_size;
use oarlock_executor::{Mode, Options, Place, Precision, Profile, RunOptions};

use crate::units::parse_seconds;

#[derive(Clone, Copy, clap::ValueEnum)]
enum ModeArg {
    /// Whichever the instructions' costs favour
    Auto,
    /// One instruction at a time, shared among the threads
    Trace,
    /// Independent branches on different threads
    Parallel,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Execution")]
pub struct ExecutionArgs {
    /// CPU threads, the caller's included [default: all that are available]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The order in which instructions run; every mode gives the same bits
    #[arg(long, value_enum, default_value = "auto")]
    mode: ModeArg,
    /// The seed of random operators and of made-up inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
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
    device: DeviceArgs,
}

impl ExecutionArgs {
    pub fn options(&self) -> Options {
        let mode = match self.mode {
            ModeArg::Auto => Mode::Auto,
            ModeArg::Trace => Mode::Trace,
            ModeArg::Parallel => Mode::Parallel,
        };
        // A NaN can be traced to its node only if no node has been fused.
        let optimizes = !self.no_optimize && !self.check_finite;
        let mut options = Options::default().mode(mode).seed(self.seed).optimize(optimizes).packed_strings(true);
        if let Some(threads) = self.threads {
            options = options.threads(threads.get());
        }
        if let Some(bytes) = self.memory_limit {
            options = options.memory_limit(bytes);
        }
        self.device.apply(options)
    }

    pub fn run_options<'a>(&self, profile: Option<&'a Profile>) -> RunOptions<'a> {
        let mut options = RunOptions::default().check_finite(self.check_finite);
        if let Some(timeout) = self.timeout {
            options = options.timeout(timeout);
        }
        if let Some(profile) = profile {
            options = options.profile(profile);
        }
        options
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PrecisionArg {
    /// Every bit of every operand counts
    F32,
    /// On CUDA, products may round their operands to 11 bits (unstable)
    Tf32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
struct DeviceArgs {
    /// Where the model runs: cpu, sim (a simulated device that checks for races) or cuda:N (unstable: it has not
    /// yet run on a GPU)
    #[arg(long, value_name = "PLACE", default_value = "cpu")]
    device: Place,
    /// Over how many of the device's streams independent branches are spread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    streams: u8,
    /// How exact matrix products and convolutions are
    #[arg(long, value_enum, default_value = "f32")]
    precision: PrecisionArg,
    /// Run on the host what the device has no kernel for, instead of refusing it (unstable)
    #[arg(long)]
    allow_host: bool,
    /// Launch each kernel by itself, even once its plan has repeated (unstable)
    #[arg(long)]
    no_graphs: bool,
}

impl DeviceArgs {
    fn apply(&self, options: Options) -> Options {
        let precision = match self.precision {
            PrecisionArg::F32 => Precision::F32,
            PrecisionArg::Tf32 => Precision::Tf32,
        };
        let options = options.device(self.device).streams(self.streams.into()).precision(precision);
        options.allow_host(self.allow_host).graphs(!self.no_graphs)
    }
}
