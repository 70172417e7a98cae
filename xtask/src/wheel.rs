//! Builds the Python package: unoptimised for its tests, and as users get it for everything else.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::process::Command;

use crate::tools::{Result, cargo, python, python_with, root, run, target};
use crate::{cuda, mpi};

/// Puts the extension and the C library beside the package's sources, and runs pytest there.
pub fn test(arguments: &[&str]) -> Result<()> {
    // With the features of `cargo xtask test`, so that nothing is built again.
    run(cargo().args(["build", "--workspace", "--lib"]).args(mpi::features()))?;
    let folder = root().join("executor/python");
    let built = format!("debug/{DLL_PREFIX}oarlock_python{DLL_SUFFIX}");
    let extension = if cfg!(windows) { "oarlock/_native.pyd" } else { "oarlock/_native.abi3.so" };
    fs::copy(target()?.join(built), folder.join(extension))?;
    let mut pytest = python_with(&[&folder])?;
    pytest.current_dir(&folder).args(["-m", "pytest"]).args(arguments);
    if cfg!(target_os = "linux") {
        fs::copy(target()?.join("debug/liboarlock.so"), folder.join("oarlock/onnxruntime/capi/libonnxruntime.so"))?;
        cuda::use_stand_in(&mut pytest)?;
    }
    run(&mut pytest)
}

/// A Python that imports a release build of the package, with its command as `$OARLOCK`.
pub fn python_with_release() -> Result<Command> {
    let folder = target()?.join("xtask/package");
    let install = ["-m", "pip", "install", "--no-deps", "--upgrade", "./executor/python", "--target"];
    run(python()?.args(install).arg(&folder))?;
    let mut python = python_with(&[&folder])?;
    python.env("OARLOCK", folder.join("bin/oarlock"));
    Ok(python)
}
