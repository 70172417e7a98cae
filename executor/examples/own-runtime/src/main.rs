//! A whole small runtime for an image language. `docs/own-runtime.md` walks through it.
//!
//! It runs one script in trace order, on threads and on three streams, and checks that all show the same.

mod compiler;
mod glue;
mod operations;
mod steps;
#[cfg(test)]
mod tests;
mod workers;

use std::process::ExitCode;
use std::sync::Arc;

use oarlock_device::sim::Simulator;
use oarlock_device::{Device, Place, conformance};
use oarlock_scheduler::LaneOptions;

use operations::World;
use steps::Step;
use workers::Workers;

type Result<T, E = oarlock_ir::Failure> = std::result::Result<T, E>;

const SCRIPT: &str = include_str!("outline.txt");
/// The lane of every step that touches the camera or the screen, as a GPU would have a stream for its copies.
const OUTSIDE_LANE: usize = 0;
/// Each way of running goes through the script twice, so that the second run meets what the first left in memory.
const RUNS: usize = 2;
/// Each seed makes the simulated device interleave its streams in another way.
const SEEDS: u64 = 20;

fn main() -> ExitCode {
    if let Err(error) = demonstrate() {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn demonstrate() -> Result<()> {
    let workers = Device::new(Workers)?;
    conformance::check(&workers)?;
    println!("{}", compiler::compile(SCRIPT, &operations::definitions(&Arc::default()))?);
    print!("{}", run_every_way(SCRIPT, &workers)?);
    println!("Trace order, 4 threads, 3 streams of our own device and 3 simulated ones on {SEEDS} seeds all agree.");
    Ok(())
}

/// What the script shows. It is an error if any way of running it shows something else.
fn run_every_way(script: &str, workers: &Device) -> Result<String> {
    let traced = screen_after(script, |steps| run_on_device(steps, workers, 1))?;
    let require_same = |way: &str, screen: String| -> Result<()> {
        if screen == traced { Ok(()) } else { Err(format!("{way} show another picture:\n{screen}").into()) }
    };

    let cpu = Device::open(Place::Cpu)?;
    let on_threads = screen_after(script, |steps| (0..RUNS).try_for_each(|_| glue::run_on_threads(steps, 4, &cpu)))?;
    require_same("threads", on_threads)?;

    let on_three_streams = |device: &Device| screen_after(script, |steps| run_on_device(steps, device, 3));
    for seed in 0..SEEDS {
        // A missing wait, or an image that is overwritten too soon, would be an error here.
        require_same("simulated streams", on_three_streams(Simulator::new(seed).device())?)?;
    }
    require_same("our own streams", on_three_streams(workers)?)?;
    Ok(traced)
}

/// Compiles a script for a new world, runs it, and gives that world's screen.
fn screen_after(script: &str, run: impl FnOnce(&[Arc<Step>]) -> Result<()>) -> Result<String> {
    let world = Arc::new(World::default());
    let program = compiler::compile(script, &operations::definitions(&world))?;
    run(&steps::steps(&program)?)?;
    Ok(world.screen())
}

/// Gives each run another caller's stream, so the runtime must switch between them while the first is still at work.
fn run_on_device(steps: &[Arc<Step>], device: &Device, lanes: usize) -> Result<()> {
    let streams = |count| (0..count).map(|_| device.create_stream()).collect::<Result<Vec<_>, _>>();
    let mut options = LaneOptions::new(lanes);
    if lanes > 1 {
        options = options.reserve([OUTSIDE_LANE]);
    }
    glue::run_on_streams(steps, options, &streams(RUNS)?, &streams(lanes - 1)?)
}
