//! Turns the `mpi` feature on where Open MPI is installed, and tests it over a network.

use std::process::Command;

use crate::tools::{Result, cargo, python, run, target};

fn is_installed() -> bool {
    let says = |program: &str, flag: &str| Command::new(program).arg(flag).output().ok();
    let is_open_mpi = |output: std::process::Output| String::from_utf8_lossy(&output.stdout).contains("Open MPI");
    says("mpirun", "--version").is_some_and(is_open_mpi) && says("mpicc", "--version").is_some()
}

/// Cargo's flags. One build with the feature serves every test, where a second would compile most crates again.
pub fn features() -> &'static [&'static str] {
    if is_installed() {
        return &["--features", "oarlock-cli/mpi"];
    }
    eprintln!("skipped: the `mpi` feature, as Open MPI's mpirun and mpicc are not both on the path");
    &[]
}

/// `cargo xtask hosts`.
pub fn test_across_hosts() -> Result<()> {
    if !is_installed() {
        return Err("this needs Open MPI; on Debian, install libopenmpi-dev openmpi-bin libclang-dev".into());
    }
    run(cargo().args(["build", "--workspace", "--bins"]).args(features()))?;
    run(python()?.arg("xtask/python/conformance/hosts.py").env("OARLOCK", target()?.join("debug/oarlock")))
}
