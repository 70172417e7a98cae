//! `oarlock bench`: warms a model up, then times its runs.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use oarlock_executor::{Ceilings, Profile};
use serde_json::json;

use crate::breakdown::Breakdown;
use crate::output;
use crate::pipeline::Transport;
use crate::session::ModelArgs;
use crate::units::{milliseconds, parse_seconds};

/// However slow the model, a median takes this many runs.
const FEWEST_RUNS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// How long to time runs for, after warming up for a fifth as long
    #[arg(long, value_name = "S", default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,
    /// Time streams of N batches, between which a pipeline is not drained, and give the times for one batch
    #[arg(long, value_name = "N")]
    batches: Option<NonZeroU32>,
    /// Then show where the time goes, by operation and by node, beside what the processor can do
    #[arg(long)]
    by_operation: bool,
    /// Save the time of each kernel in one warm run as a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArgs,
}

pub fn execute(args: &Args, transport: Transport<'_>) -> Result<()> {
    let mut opened = args.model.open(transport)?;
    opened.offered.default_to_fixed_shapes(opened.model.interface());
    let session = opened.start(transport)?;
    let run = |profile: Option<&Profile>| anyhow::Ok(session.run(args.model.execution.run_options(profile))?.time);
    let load = milliseconds(session.loading + run(None)?);
    repeat(args.seconds / 5, 1, || run(None))?;
    let mut times = repeat(args.seconds, FEWEST_RUNS, || match args.batches.map(NonZeroU32::get) {
        Some(count) => Ok(session.stream(count, args.model.execution.run_options(None))? / count),
        None => run(None),
    })?;
    times.sort_unstable();
    let runs = times.len();
    let least = milliseconds(times[0]);
    let median = milliseconds(times[runs / 2]);
    let p90 = milliseconds(times[(runs * 9).div_ceil(10) - 1]);
    let mut report = json!({ "load_ms": load, "median_ms": median, "p90_ms": p90, "min_ms": least, "runs": runs });
    let mut text = format!(
        "median {median:.3} ms, 90th percentile {p90:.3} ms, least {least:.3} ms, over {runs} runs\n\
         first result {load:.1} ms after opening the file\n"
    );
    let counts = session.device_counts();
    report["device"] = counts.iter().map(|(&name, &count)| (name, count)).collect();
    if counts.values().any(|&count| count > 0) {
        let counts = counts.iter().map(|(name, count)| format!("{} {count}", name.replace('_', " ")));
        text += &format!("on the device: {}\n", Vec::from_iter(counts).join(", "));
    }
    // Profiled runs are apart from the timed ones, which reading a clock for each kernel would slow.
    let profile = Profile::new();
    if let Some(path) = &args.profile {
        run(Some(&profile))?;
        output::save_trace(path, &profile.take_spans())?;
    }
    if args.by_operation {
        let mut breakdown = Breakdown::default();
        repeat(args.seconds / 2, FEWEST_RUNS, || run(Some(&profile)).map(|_| breakdown.add_run(profile.take_spans())))?;
        let ceilings = Ceilings::measure()?;
        report["by_operation"] = breakdown.to_json(&ceilings);
        text += &breakdown.to_text(&ceilings);
    }
    if args.model.json { output::print_json(&report) } else { output::print(text) }
}

/// Repeats an action for this long, and at least `fewest` times.
fn repeat<T>(duration: Duration, fewest: usize, mut action: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    let start = Instant::now();
    let mut results = Vec::new();
    while results.len() < fewest || start.elapsed() < duration {
        results.push(action()?);
    }
    Ok(results)
}
