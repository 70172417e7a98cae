//! The CUDA tests on a stand-in for the GPU.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::tools::{Result, cargo, command, python, root, run, target};

const NVRTC: &str = "nvidia-cuda-nvrtc==13.0.88";

/// Runs the CUDA tests with no GPU.
pub fn test_on_stand_in() -> Result<()> {
    if !cfg!(target_os = "linux") {
        eprintln!("skipped: the CUDA tests, whose stand-in for a GPU needs Linux");
        return Ok(());
    }
    let mut tests = cargo();
    // With the features of `cargo xtask test`, so that nothing is built again.
    tests.args(["test", "--workspace", "--lib", "--tests"]).args(crate::mpi::features());
    tests.args(["--", "--ignored", "gpu_tests::", "cuda::"]);
    run(use_stand_in(&mut tests)?)
}

/// Makes a command take the stand-in for its GPU.
pub fn use_stand_in(command: &mut Command) -> Result<&mut Command> {
    let [folder, real] = stand_in()?;
    command.env("STAND_IN", &folder).env("OARLOCK_CUDA_PATH", folder.join("libraries"));
    command.env("LD_LIBRARY_PATH", env::join_paths([folder, real])?);
    Ok(command.env("OARLOCK_CUDA_CACHE", "").env_remove("OARLOCK_CUDNN"))
}

/// Builds the stand-in, unless it is newer than its sources, and gives the folders that the loader needs. The kernels that it has
/// compiled stay with it.
fn stand_in() -> Result<[PathBuf; 2]> {
    let wheel = target()?.join("xtask").join(NVRTC.replace("==", "-"));
    let folder = target()?.join("xtask/stand-in");
    let real = wheel.join("nvidia/cu13/lib");
    let sources = root().join("executor/cuda/tests/stand_in");
    if !real.join("libnvrtc.so.13").exists() {
        run(python()?.args(["-m", "pip", "install", "--quiet", "--no-deps", NVRTC, "--target"]).arg(wheel))?;
    }
    let built = fs::metadata(folder.join("libraries/libcudnn.so.9")).and_then(|last| last.modified()).ok();
    let mut changes = sources.read_dir()?.map(|source| source?.metadata()?.modified());
    if changes.all(|changed| changed.is_ok_and(|changed| Some(changed) < built)) {
        return Ok([folder, real]);
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("libraries"))?;
    let library = folder.join("libcuda.so");
    let mut build = command("g++");
    build.args(["-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-z,nodelete", "-o"]).arg(&library);
    for (name, path) in [("SOURCES", &sources), ("FOLDER", &folder), ("NVRTC", &real.join("libnvrtc.so.13"))] {
        build.arg(format!("-D{name}={path:?}"));
    }
    run(build.args(["driver.cpp", "libraries.cpp"].map(|file| sources.join(file))).arg("-ldl"))?;
    // The loader takes links to one file for one library. Only the driver is on its path, so that PyTorch finds its own others.
    for name in ["libcuda.so.1", "libraries/libnvrtc.so.13", "libraries/libcublasLt.so.13", "libraries/libcudnn.so.9"] {
        fs::hard_link(&library, folder.join(name))?;
    }
    Ok([folder, real])
}
