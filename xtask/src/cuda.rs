//! The CUDA tests: on a stand-in for the GPU, on a real one, or packed for another machine.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;

use crate::tools::{Result, cargo, command, python, release_command, root, run, target};

const NVRTC: &str = "nvidia-cuda-nvrtc==13.0.88";
const MOST_BUNDLE_BYTES: u64 = 50 << 20;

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
    let libraries = env::join_paths(stand_in()?)?;
    Ok(command.env("LD_LIBRARY_PATH", libraries).env("OARLOCK_CUDA_CACHE", "").env_remove("OARLOCK_CUDNN"))
}

/// Builds the stand-in afresh, and gives the folders that the loader needs.
fn stand_in() -> Result<[PathBuf; 2]> {
    let wheel = target()?.join("xtask").join(NVRTC.replace("==", "-"));
    let folder = target()?.join("xtask/stand-in");
    let real = wheel.join("nvidia/cu13/lib");
    let sources = root().join("executor/cuda/tests/stand_in");
    if !real.join("libnvrtc.so.13").exists() {
        run(python()?.args(["-m", "pip", "install", "--quiet", "--no-deps", NVRTC, "--target"]).arg(wheel))?;
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let library = folder.join("libcuda.so");
    let mut build = command("g++");
    build.args(["-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-z,nodelete", "-o"]).arg(&library);
    for (name, path) in [("SOURCES", &sources), ("FOLDER", &folder), ("NVRTC", &real.join("libnvrtc.so.13"))] {
        build.arg(format!("-D{name}={path:?}"));
    }
    run(build.args(["driver.cpp", "libraries.cpp"].map(|file| sources.join(file))).arg("-ldl"))?;
    // The loader takes links to one file for one library.
    for name in ["libnvrtc.so", "libcublasLt.so", "libcudnn.so"] {
        fs::hard_link(&library, folder.join(name))?;
    }
    Ok([folder, real])
}

/// Runs the suite and the benchmark on this machine's GPU, with the Python on the path, which must have PyTorch.
pub fn run_on_gpu(arguments: &[&str]) -> Result<()> {
    run(command("python3").arg(gather(false)?.join("gpu.py")).args(arguments))
}

/// Packs them for a machine with no network or Rust toolchain. A `dev` bundle only tries out the packing.
pub fn bundle(dev: bool) -> Result<()> {
    let folder = gather(dev)?;
    let target = target()?;
    let archive = folder.with_extension("tar.gz");
    run(command("tar").arg("-czf").arg(&archive).arg("-C").arg(&target).arg(folder.strip_prefix(&target)?))?;
    let bytes = fs::metadata(&archive)?.len();
    println!("{}: {:.1} MiB", archive.display(), bytes as f64 / f64::from(1 << 20));
    println!("Unpack it on the machine with the GPU, and run: python3 oarlock-gpu/gpu.py");
    if bytes < MOST_BUNDLE_BYTES { Ok(()) } else { Err("the bundle is not under 50 MiB".into()) }
}

/// Puts the command, the test programs and the script in one folder.
fn gather(dev: bool) -> Result<PathBuf> {
    let oarlock = if dev { executable(&["build", "--package", "oarlock-cli"])? } else { release_command()? };
    let programs = [
        ("oarlock", oarlock),
        ("kernel-tests", executable(&["test", "--no-run", "--package", "oarlock-cuda", "--lib"])?),
        ("executor-tests", executable(&["test", "--no-run", "--package", "oarlock-executor", "--test", "runs"])?),
    ];
    let folder = target()?.join("oarlock-gpu");
    fs::create_dir_all(&folder)?;
    for (name, program) in programs {
        run(command("strip").arg("--strip-debug").arg(program).arg("-o").arg(folder.join(name)))?;
    }
    fs::copy(root().join("xtask/python/benchmarks/gpu.py"), folder.join("gpu.py"))?;
    Ok(folder)
}

/// The one program that a cargo command builds.
fn executable(arguments: &[&str]) -> Result<PathBuf> {
    let mut build = cargo();
    let output =
        build.args(arguments).arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output()?;
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map_while(|line| line.ok());
    let built = messages.filter_map(|message| Some(Path::new(message["executable"].as_str()?).to_owned())).last();
    built.filter(|_| output.status.success()).ok_or_else(|| format!("`cargo {}` failed", arguments.join(" ")).into())
}
