//! The flags that say where a model runs.

use oarlock_executor::{Options, Place, Precision};

#[derive(Clone, Copy, clap::ValueEnum)]
enum PrecisionArg {
    /// Every bit of every operand counts
    F32,
    /// On CUDA, products may round their operands to 11 bits
    Tf32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// Where the model runs: cpu, sim (a simulated device that checks for races) or cuda:N
    #[arg(long, value_name = "PLACE", default_value = "cpu")]
    device: Place,
    /// Over how many of the device's streams independent branches are spread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    streams: u8,
    /// How exact matrix products and convolutions are
    #[arg(long, value_enum, default_value = "f32")]
    precision: PrecisionArg,
    /// Run on the host what the device has no kernel for, instead of refusing it
    #[arg(long)]
    allow_host: bool,
    /// Launch each kernel by itself, even once its plan has repeated
    #[arg(long)]
    no_graphs: bool,
}

impl DeviceArgs {
    pub fn apply(&self, options: Options) -> Options {
        let precision = match self.precision {
            PrecisionArg::F32 => Precision::F32,
            PrecisionArg::Tf32 => Precision::Tf32,
        };
        let options = options.device(self.device).streams(self.streams.into()).precision(precision);
        options.allow_host(self.allow_host).graphs(!self.no_graphs)
    }
}
