//! `oarlock pack`: the offset planner alone, from one CSV file to another.

mod table;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use oarlock_gc::{Effort, Error, Item, Options};
use serde_json::json;
use table::{Buffer, read_buffers, write_buffers};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A CSV file with columns id, lower, upper and size, and optionally alignment. A buffer is live from lower until
    /// just before upper
    #[arg(value_name = "IN.csv")]
    input: PathBuf,
    /// Where to write the buffers with their offsets
    #[arg(long, short, value_name = "OUT.csv")]
    output: PathBuf,
    /// Stop at the first packing that fits in this many bytes, and fail without one. Otherwise, look for the lowest
    #[arg(long, value_name = "BYTES")]
    capacity: Option<u64>,
    /// Make every offset a multiple of this power of two, and round sizes up to it
    #[arg(long, value_name = "BYTES", default_value = "1", value_parser = parse_alignment)]
    alignment: u64,
    /// Millions of steps to search for; a core does a few hundred a second. The same effort gives the same result on
    /// any machine [default: 200, or 8000 with --capacity]
    #[arg(long, value_name = "MILLIONS")]
    effort: Option<u32>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

fn parse_alignment(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|&bytes| u64::is_power_of_two(bytes)).ok_or("write a power of two, such as 64")
}

pub fn execute(args: &Args) -> Result<()> {
    let read = || read_buffers(&std::fs::read(&args.input)?);
    let buffers = read().with_context(|| format!("cannot read {:?}", args.input))?;
    let items: Vec<Item> = buffers.iter().map(Buffer::item).collect();

    let millions = args.effort.unwrap_or(if args.capacity.is_some() { 8000 } else { 200 });
    let mut options =
        Options::default().alignment(args.alignment).effort(Effort::Steps(u64::from(millions) * 1_000_000));
    if let Some(capacity) = args.capacity {
        options = options.capacity(capacity);
    }
    let packing = oarlock_gc::pack(&items, options).map_err(|cause| match cause {
        Error::NotFound { .. } => anyhow!("{cause}\n  raise --capacity, or --effort from {millions}"),
        _ => cause.into(),
    })?;
    oarlock_gc::check_offsets(&items, packing.offsets(), packing.height()).context("the planner made a mistake")?;
    output::write_whole(&args.output, |file| write_buffers(file, &buffers, packing.offsets()))?;

    let count = buffers.len();
    let height = packing.height();
    let bound = packing.lower_bound();
    if args.json {
        return output::print_json(&json!({
            "buffers": count,
            "height_bytes": height,
            "lower_bound_bytes": bound,
            "optimal": packing.is_optimal(),
            "steps": packing.steps(),
        }));
    }
    let verdict = if packing.is_optimal() {
        "the least possible".to_owned()
    } else {
        format!("{:.2}% over the lower bound of {bound}", (height - bound) as f64 / bound as f64 * 100.0)
    };
    output::print(format!("{count} {} in {height} bytes, {verdict}", if count == 1 { "buffer" } else { "buffers" }))
}
