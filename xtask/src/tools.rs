//! Starts cargo and Python in the workspace's root.

use std::env::consts::EXE_SUFFIX;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    command
}

pub fn cargo() -> Command {
    cargo_at(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// The cargo of any toolchain.
pub fn cargo_at(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut cargo = command(program);
    // `cargo run` sets these for xtask itself. Build scripts that watch them would otherwise run again.
    let inherited = ["CARGO_PKG_", "CARGO_MANIFEST_"];
    for (name, _) in env::vars_os() {
        if inherited.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Shows a command and runs it. Its failure is an error.
pub fn run(command: &mut Command) -> Result<()> {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words: Vec<_> = [program].into_iter().chain(command.get_args()).map(|word| word.to_string_lossy()).collect();
    let line = words.join(" ");
    eprintln!("$ {line}");
    let status = command.status().map_err(|cause| format!("cannot start `{line}`: {cause}"))?;
    if status.success() { Ok(()) } else { Err(format!("`{line}` failed with {status}").into()) }
}

/// What cargo knows of the workspace's own packages.
pub fn metadata() -> Result<Value> {
    let output = cargo().args(["metadata", "--format-version=1", "--no-deps"]).stderr(Stdio::inherit()).output()?;
    serde_json::from_slice(&output.stdout).map_err(|_| "`cargo metadata` failed".into())
}

pub fn target() -> Result<PathBuf> {
    Ok(metadata()?["target_directory"].as_str().ok_or("cargo names no target directory")?.into())
}

/// Builds the `oarlock` command for release, and gives its path.
pub fn release_command() -> Result<PathBuf> {
    release_command_with(&[])
}

/// Builds the `oarlock` command for release with more flags for cargo, and gives its path.
pub fn release_command_with(flags: &[&str]) -> Result<PathBuf> {
    run(cargo().args(["build", "--release", "--package", "oarlock-cli"]).args(flags))?;
    Ok(target()?.join(format!("release/oarlock{EXE_SUFFIX}")))
}

/// The Python of a virtual environment under `target/`, which is made or updated as needed. Scripts keep what they
/// download in `$OARLOCK_CACHE`.
pub fn python() -> Result<Command> {
    python_with(&[])
}

/// The [Python](python) that runs the scripts, looking for modules in these folders first.
pub fn python_with(folders: &[&Path]) -> Result<Command> {
    let cache = target()?.join("xtask");
    let requirements = root().join("xtask/python/requirements.txt");
    let environment = cache.join("venv");
    let wanted = fs::read(&requirements)?;
    let (system, own) = if cfg!(windows) { ("python", "Scripts/python.exe") } else { ("python3", "bin/python") };
    let interpreter = environment.join(own);
    let installed = environment.join("requirements.txt");
    if fs::read(&installed).ok().as_ref() != Some(&wanted) {
        run(command(system).args(["-m", "venv"]).arg(&environment))
            .map_err(|cause| format!("{cause}\n  this needs Python 3.11 or newer, with its venv module"))?;
        run(command(&interpreter).args(["-m", "pip", "install", "--quiet", "--requirement"]).arg(requirements))?;
        fs::write(installed, wanted)?;
    }
    let mut module_folders = Vec::from_iter(folders.iter().map(PathBuf::from));
    module_folders.push(root().join("xtask/python"));
    if let Some(inherited) = env::var_os("PYTHONPATH") {
        module_folders.extend(env::split_paths(&inherited));
    }
    let mut python = command(interpreter);
    python.env("PYTHONPATH", env::join_paths(module_folders)?);
    python.env("OARLOCK_CACHE", cache).env("PYTHONDONTWRITEBYTECODE", "1").env("PYTHONUNBUFFERED", "1");
    python.env("HF_HUB_DISABLE_TELEMETRY", "1").env("ORT_DISABLE_TELEMETRY", "1");
    Ok(python)
}

/// A folder under `target/`, with whatever it held removed.
pub fn empty_folder(in_target: &str) -> Result<PathBuf> {
    let folder = target()?.join(in_target);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}
