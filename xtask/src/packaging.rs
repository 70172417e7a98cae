//! Uses the last commit as others would: from outside the checkout, through its git URL.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::c_library::run_clients;
use crate::tools::{Result, cargo, command, python, run};

/// The folders of the crates that can be used with no other part of Oarlock.
const ALONE: [&str; 4] = ["ir", "scheduler", "gc", "device"];

/// A C++, a Node and a Python program, which an installed package must switch.
const CLIENTS: [&str; 3] = ["cpp", "transformers.js", "magika"];

/// A temporary folder with a clone, and one target directory for everything. It must be new: `cargo package` would
/// verify against whatever it had unpacked there before under the same version.
struct Outside {
    folder: tempfile::TempDir,
    clone: PathBuf,
    url: String,
}

pub fn check() -> Result<()> {
    let outside = Outside::new()?;
    let mut outcomes = vec![("cargo package".into(), outside.package()), ("cargo install".into(), outside.install())];
    for name in ["executor"].into_iter().chain(ALONE) {
        outcomes.push((format!("a crate on oarlock-{name}"), outside.depend(name)));
    }
    if cfg!(target_os = "linux") {
        outcomes.push(("a wheel".into(), outside.build_wheel().and_then(|wheel| outside.switch("wheel", &wheel))));
        let address = format!("git+{}#subdirectory=executor/python", outside.url);
        outcomes.push(("pip install from git".into(), outside.switch("git", &address)));
    }
    for (name, outcome) in &outcomes {
        match outcome {
            Ok(()) => println!("ok      {name}"),
            Err(cause) => println!("FAILED  {name}: {cause}"),
        }
    }
    if outcomes.iter().all(|(_, outcome)| outcome.is_ok()) { Ok(()) } else { Err("packaging failed".into()) }
}

impl Outside {
    fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let clone = folder.path().join("oarlock");
        run(command("git").args(["clone", "--quiet", "."]).arg(&clone))?;
        Ok(Self { url: format!("file://{}", clone.display()), folder, clone })
    }

    fn cargo(&self, folder: &Path) -> Command {
        let mut cargo = cargo();
        cargo.current_dir(folder).env("CARGO_TARGET_DIR", self.folder.path().join("target"));
        // With the same profile inside the workspace and outside it, dependencies are built once.
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
        cargo
    }

    fn package(&self) -> Result<()> {
        run(self.cargo(&self.clone).args(["package", "--workspace", "--locked"]))
    }

    /// Installs the command, and runs a model with it.
    fn install(&self) -> Result<()> {
        let folder = self.folder.path();
        let digits = self.clone.join("executor/examples/digits");
        let source = ["--git", &self.url, "oarlock-cli"];
        run(self.cargo(folder).args(["install", "--debug", "--locked", "--root"]).arg(folder).args(source))?;
        let mut oarlock = Command::new(folder.join(format!("bin/oarlock{EXE_SUFFIX}")));
        let images = format!("images={}", digits.join("images.npy").display());
        run(oarlock.current_dir(folder).arg("run").arg(digits.join("digits.onnx")).args(["--input", &images]))
    }

    /// A pip that builds unoptimised, in the one target directory.
    fn pip(&self, mut python: Command) -> Command {
        python.current_dir(self.folder.path()).env("CARGO_TARGET_DIR", self.folder.path().join("target"));
        python.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
        python.env("MATURIN_PEP517_ARGS", "--profile dev").args(["-m", "pip", "--quiet"]);
        python
    }

    /// Builds the wheel, which must be a `manylinux` one, and gives its path.
    fn build_wheel(&self) -> Result<String> {
        let wheels = self.folder.path().join("wheels");
        let package = self.clone.join("executor/python");
        run(self.pip(python()?).args(["wheel", "--no-deps", "--wheel-dir"]).args([&wheels, &package]))?;
        let wheel = fs::read_dir(wheels)?.next().ok_or("pip made no wheel")??.path().display().to_string();
        if wheel.contains("-manylinux") { Ok(wheel) } else { Err(format!("{wheel} is not for manylinux").into()) }
    }

    /// Installs the package in a new environment of this name, and runs clients through that one's `oarlock exec`.
    fn switch(&self, name: &str, requirement: &str) -> Result<()> {
        let environment = self.folder.path().join(name);
        run(command("python3").args(["-m", "venv"]).arg(&environment))?;
        run(self.pip(command(environment.join("bin/python"))).args(["install", requirement]))?;
        run_clients(python()?.env("OARLOCK", environment.join("bin/oarlock")), &CLIENTS)
    }

    /// Makes a crate that depends on one of ours alone, and runs the first example of that one's README.
    fn depend(&self, name: &str) -> Result<()> {
        let folder = self.folder.path().join(format!("uses-{name}"));
        let package = format!("oarlock-{name}");
        run(self.cargo(self.folder.path()).args(["new", "--vcs=none"]).arg(&folder))?;
        run(self.cargo(&folder).args(["add", &package, "--git", &self.url]))?;
        let readme = fs::read_to_string(self.clone.join(name).join("README.md"))?;
        fs::write(folder.join("src/main.rs"), program(&readme).ok_or("its README has no example")?)?;
        // The executor's example looks for its model here.
        let model = Path::new("examples/digits/digits.onnx");
        fs::create_dir_all(folder.join("examples/digits"))?;
        fs::copy(self.clone.join("executor").join(model), folder.join(model))?;
        run(self.cargo(&folder).arg("run"))
    }
}

/// A README's first example, made a program as rustdoc would.
fn program(readme: &str) -> Option<String> {
    let (example, _) = readme.split_once("```rust\n")?.1.split_once("```")?;
    let lines: Vec<_> = example.lines().map(|line| line.strip_prefix("# ").unwrap_or(line)).collect();
    Some(format!("fn main() -> Result<(), impl std::fmt::Debug> {{\n{}\n}}\n", lines.join("\n")))
}
