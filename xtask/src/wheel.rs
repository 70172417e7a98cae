//! Builds the Python package: unoptimised for its tests, and as users get it for everything else.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::tools::{Result, cargo, empty_folder, python, python_with, root, run, target};
use crate::{cuda, mpi};

/// Puts an unoptimised package together, and gives the folder that holds it. Among the sources, maturin would pack its libraries.
pub fn build_dev(features: &[&str]) -> Result<PathBuf> {
    run(cargo().args(["build", "--workspace", "--lib"]).args(features))?;
    let folder = empty_folder("xtask/dev-package")?;
    let copy = "import shutil, sys; shutil.copytree(*sys.argv[1:])";
    run(python()?.args(["-c", copy, "executor/python/oarlock"]).arg(folder.join("oarlock")))?;
    let built = format!("debug/{DLL_PREFIX}oarlock_python{DLL_SUFFIX}");
    let extension = if cfg!(windows) { "oarlock/_native.pyd" } else { "oarlock/_native.abi3.so" };
    fs::copy(target()?.join(built), folder.join(extension))?;
    if cfg!(target_os = "linux") {
        fs::copy(target()?.join("debug/liboarlock.so"), folder.join("oarlock/onnxruntime/capi/libonnxruntime.so"))?;
    }
    Ok(folder)
}

/// Runs pytest on the unoptimised package.
pub fn test(arguments: &[&str]) -> Result<()> {
    // With the features of `cargo xtask test`, so that little is built again.
    let folder = build_dev(mpi::features())?;
    let mut pytest = python_with(&[&folder])?;
    pytest.current_dir(&folder).args(["-m", "pytest"]).arg(root().join("executor/python/tests")).args(arguments);
    if cfg!(target_os = "linux") {
        cuda::use_stand_in(&mut pytest)?;
    }
    run(&mut pytest)
}

/// Installs a release build, and gives the folder that holds the package.
pub fn build_release() -> Result<PathBuf> {
    let folder = target()?.join("xtask/package");
    let install = ["-m", "pip", "install", "--no-deps", "--upgrade", "./executor/python", "--target"];
    run(python()?.args(install).arg(&folder))?;
    Ok(folder)
}

/// A Python that imports a release build of the package, with its command as `$OARLOCK`.
pub fn python_with_release() -> Result<Command> {
    let folder = build_release()?;
    let mut python = python_with(&[&folder])?;
    python.env("OARLOCK", folder.join("bin/oarlock"));
    Ok(python)
}
