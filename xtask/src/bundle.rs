//! The CUDA suite and benchmark for real hardware: on this machine, or packed for one with no network or Rust toolchain.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::Value;

use crate::tools::{Result, cargo, command, empty_folder, python, root, run, target};
use crate::{cuda, wheel};

const MOST_BYTES: u64 = 50 << 20;

/// Runs the suite and the benchmark on this machine's GPU, with the Python on the path, which must have PyTorch.
pub fn run_on_gpu(arguments: &[&str]) -> Result<()> {
    run(command("python3").arg(gather(false)?.join("gpu.py")).args(arguments))
}

/// Gives the archive. A `dev` bundle is not optimised.
pub fn pack(dev: bool) -> Result<PathBuf> {
    let folder = gather(dev)?;
    let target = target()?;
    let archive = folder.with_extension("tar.gz");
    run(command("tar").arg("-czf").arg(&archive).arg("-C").arg(&target).arg(folder.strip_prefix(&target)?))?;
    let bytes = fs::metadata(&archive)?.len();
    println!("{}: {:.1} MiB", archive.display(), bytes as f64 / f64::from(1 << 20));
    println!("Unpack it on the machine with the GPU, and run `python3 oarlock-gpu/gpu.py suite`, and then `bench`.");
    if bytes < MOST_BYTES { Ok(archive) } else { Err("the bundle is not under 50 MiB".into()) }
}

/// Unpacks a `dev` bundle, and runs both of its commands on the stand-in, with the Python on the path.
pub fn rehearse() -> Result<()> {
    let archive = pack(true)?;
    let folder = empty_folder("xtask/rehearsal")?;
    run(command("tar").arg("-xzf").arg(archive).current_dir(&folder))?;
    let outcomes = ["suite", "bench"].map(|part| {
        let mut script = command("python3");
        run(cuda::use_stand_in(script.current_dir(&folder).args(["oarlock-gpu/gpu.py", part, "--rehearse"]))?)
    });
    outcomes.into_iter().collect()
}

/// Puts the test programs, the Python package with its tests and pytest, and the scripts in one folder.
fn gather(dev: bool) -> Result<PathBuf> {
    let folder = empty_folder("oarlock-gpu")?;
    for (name, program) in test_programs()? {
        run(command("strip").arg(program).arg("-o").arg(folder.join(name)))?;
    }
    let packages = folder.join("packages");
    let install = ["-m", "pip", "install", "--quiet", "--no-compile", "--constraint=xtask/python/requirements.txt"];
    run(python()?.args(install).args(["pytest", "--target"]).arg(&packages))?;
    let package = if dev { wheel::build_dev(&[])? } else { wheel::build_release()? };
    run(command("cp").arg("-r").arg(package.join("oarlock")).arg(&packages))?;
    // No test here uses the C library.
    fs::remove_file(packages.join("oarlock/onnxruntime/capi/libonnxruntime.so"))?;
    run(command("strip").arg(packages.join("oarlock/_native.abi3.so")))?;
    let tests = folder.join("python/tests");
    fs::create_dir_all(&tests)?;
    for file in ["helpers.py", "test_cuda.py", "test_cuda_models.py", "test_cuda_torch.py"] {
        fs::copy(root().join("executor/python/tests").join(file), tests.join(file))?;
    }
    for script in ["gpu.py", "gpu_model.py"] {
        fs::copy(root().join("xtask/python/benchmarks").join(script), folder.join(script))?;
    }
    Ok(folder)
}

/// The programs that have CUDA's tests, with their names in the bundle.
fn test_programs() -> Result<Vec<(&'static str, PathBuf)>> {
    let mut build = cargo();
    // Without MPI, which the other machine may lack.
    build.args(["test", "--no-run", "--package=oarlock-cuda", "--package=oarlock-executor", "--lib", "--test=runs"]);
    let output = build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err("the tests did not build".into());
    }
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let program = |message: Value| {
        let name = match message["target"]["name"].as_str()? {
            "oarlock_cuda" => "kernel-tests",
            "runs" => "executor-tests",
            _ => return None,
        };
        Some((name, Path::new(message["executable"].as_str()?).to_owned()))
    };
    Ok(messages.map_while(|message| message.ok()).filter_map(program).collect())
}
