//! The C library beside the real one, and other people's programs on both.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::tools::{Result, cargo, command, python, run, target};
use crate::{mpi, wheel};

/// A static hash table is reached only through the middle of its block, so blocks that are "possibly lost" do not count.
const VALGRIND: [&str; 7] = [
    "valgrind",
    "--quiet",
    "--error-exitcode=1",
    "--fair-sched=yes",
    "--leak-check=full",
    "--show-leak-kinds=definite",
    "--errors-for-leak-kinds=definite",
];

/// Builds the command and the library unoptimised, and gives their folder.
fn build() -> Result<PathBuf> {
    // With the features of `cargo xtask test`, so that nothing is built again.
    run(cargo().args(["build", "--workspace", "--lib", "--bin", "oarlock"]).args(mpi::features()))?;
    Ok(target()?.join("debug"))
}

fn compare_calls(built: &Path, runner: &[&str]) -> Result<()> {
    run(python()?.arg("xtask/python/conformance/c_calls.py").arg(built.join("liboarlock.so")).args(runner))
}

/// Runs the differential test, and the C++ client through `oarlock exec`.
pub fn test() -> Result<()> {
    let built = build()?;
    compare_calls(&built, &[])?;
    run_clients(python()?.env("OARLOCK", built.join("oarlock")), &["cpp"])
}

/// Runs [`test`] where it can be: ONNX Runtime's headers come from conda-forge.
pub fn test_if_possible() -> Result<()> {
    if cfg!(target_os = "linux") && command("micromamba").arg("--version").output().is_ok() {
        return test();
    }
    eprintln!("warning: the C library's tests are skipped, since they need Linux and micromamba");
    Ok(())
}

/// Runs the differential test with Oarlock's side under Valgrind, for which a leak is an error too.
pub fn test_under_valgrind() -> Result<()> {
    compare_calls(&build()?, &VALGRIND)
}

/// Runs the named clients, or all, on a release build.
pub fn compare_clients(names: &[&str]) -> Result<()> {
    let mut python = wheel::python_with_release()?;
    // Building the package has built this too.
    python.env("OARLOCK_STATIC_LIBRARY", target()?.join("release/deps/liboarlock.a"));
    run_clients(&mut python, names)
}

/// The Python must have the command to test as `$OARLOCK`.
pub fn run_clients(python: &mut Command, names: &[&str]) -> Result<()> {
    run(python.arg("xtask/python/conformance/clients.py").args(names))
}
