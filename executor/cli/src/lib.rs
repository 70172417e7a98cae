#![doc = include_str!("../README.md")]

mod bench;
mod breakdown;
mod check;
mod dimensions;
#[cfg(target_os = "linux")]
mod exec;
mod execution;
mod html;
mod inputs;
mod inspect;
#[cfg(test)]
mod interface;
mod npy;
mod output;
mod pack;
mod pipeline;
mod run;
mod session;
mod stages;
mod steps;
mod summary;
mod units;
mod values;

use std::ffi::OsString;

use clap::Parser;

const EXAMPLES: &str = "\
Examples:
  oarlock exec -- python app.py
  oarlock inspect model.onnx
  oarlock run model.onnx --inputs in.npz --outputs out.npz
  oarlock run paddle_model/inference.json --shape x=1x3x48x320
  oarlock bench model.onnx --shape image=1x3x224x224 --threads 2 --by-operation
  oarlock run model.onnx --inputs in.npz --stages 2 --micro-batches 8
  oarlock run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim batch_size=1 --dim sequence_length=16

Set OARLOCK_LOG=info or debug to see what is loaded and planned.

Exit status: 0 on success, 1 on a failure, whose cause is on standard error, and 2 on wrong usage.";

/// Runs, times and inspects ONNX and Paddle models.
#[derive(Parser)]
#[command(name = "oarlock", version, after_help = EXAMPLES)]
enum Command {
    /// Run a model once, and summarise or save its outputs
    #[command(after_help = "Example:\n  oarlock run model.onnx --input image=cat.npy --outputs out.npz")]
    Run(run::Args),
    /// Warm a model up, then time its runs
    #[command(after_help = "Example:\n  oarlock bench model.onnx --shape image=1x3x224x224 --threads 1 --by-operation")]
    Bench(bench::Args),
    /// Show a model's inputs, outputs and plan
    #[command(
        after_help = "Examples:\n  oarlock inspect model.onnx\n  oarlock inspect model.onnx --ir\n  oarlock inspect model.onnx --shape image=1x3x224x224 --html report.html"
    )]
    Inspect(inspect::Args),
    /// Compare models' results with those in folders of ONNX test data
    #[command(after_help = "Example:\n  oarlock check onnx-node-tests/test_conv*")]
    Check(check::Args),
    /// Give offsets in one arena to the buffers of a CSV file
    #[command(after_help = "Example:\n  oarlock pack buffers.csv --output packed.csv --capacity 1048576")]
    Pack(pack::Args),
    /// Run a program that uses ONNX Runtime, and whatever it starts, on Oarlock
    #[cfg(target_os = "linux")]
    #[command(
        after_help = "Examples:\n  oarlock exec -- python app.py\n  oarlock exec -- node app.mjs\n\nThe exit status is the program's."
    )]
    Exec(exec::Args),
}

/// Runs the command, and gives its exit status. Help and wrong usage end the process.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    oarlock_executor::show_log();
    let outcome = match Command::parse_from(arguments) {
        Command::Run(args) => pipeline::launch(&args.model, |transport| run::execute(&args, transport)),
        Command::Bench(args) => pipeline::launch(&args.model, |transport| bench::execute(&args, transport)),
        Command::Inspect(args) => inspect::execute(&args),
        Command::Check(args) => check::execute(&args),
        Command::Pack(args) => pack::execute(&args),
        #[cfg(target_os = "linux")]
        Command::Exec(args) => match exec::execute(&args) {
            Ok(status) => return status,
            Err(failure) => Err(failure),
        },
    };
    match outcome {
        Ok(()) => 0,
        Err(failure) => {
            output::tell(format!("error: {failure:#}"));
            1
        }
    }
}
