//! `cargo xtask bench`.

use crate::tools::{Result, cargo, python, release_command, release_command_with, run};
use crate::{mpi, planning, wheel};

const PARTS: [&str; 12] = [
    "planning",
    "plans",
    "soak",
    "scale",
    "scaling",
    "shapes",
    "pipelines",
    "peers",
    "families",
    "python",
    "generation",
    "operators",
];

/// Runs the named parts, or all of them. What follows `operators` picks its rows.
pub fn bench(arguments: &[&str]) -> Result<()> {
    let end = arguments.iter().position(|&part| part == "operators").map_or(arguments.len(), |last| last + 1);
    let (parts, patterns) = arguments.split_at(end);
    if let Some(unknown) = parts.iter().find(|part| !PARTS.contains(part)) {
        return Err(format!("bench has no part {unknown:?}; there are {}", PARTS.join(", ")).into());
    }
    for &part in if parts.is_empty() { &PARTS } else { parts } {
        match part {
            "planning" if cfg!(debug_assertions) => {
                run(cargo().args(["run", "--release", "--package", "xtask", "--", "bench", part]))?
            }
            "planning" => planning::report(),
            "plans" | "soak" => run(cargo().args(["bench", "--no-default-features", "--bench", part]))?,
            "pipelines" => match mpi::features() {
                [] => eprintln!("skipped: the part `pipelines`"),
                features => run(python()?
                    .arg("xtask/python/benchmarks/pipelines.py")
                    .env("OARLOCK", release_command_with(features)?))?,
            },
            "python" => run(wheel::python_with_release()?.arg("xtask/python/benchmarks/calls.py"))?,
            "generation" => run(wheel::python_with_release()?.arg("xtask/python/benchmarks/generation.py"))?,
            "operators" => run(python()?
                .arg("xtask/python/benchmarks/operators.py")
                .args(patterns)
                .env("OARLOCK", release_command()?))?,
            script => {
                run(python()?.arg(format!("xtask/python/benchmarks/{script}.py")).env("OARLOCK", release_command()?))?
            }
        }
    }
    Ok(())
}
